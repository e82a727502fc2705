//! Every signed journal head, sorted by journal. Checkpoints are in time order and there may be millions, so a
//! temporary database does the sorting.

use super::AuditContext;
use super::checkpoint::{Checkpoint, CheckpointKind, JournalHead, StoredCheckpoint};
use super::signer::describe_verification_error;
use super::wire::AuditReport;
use rusqlite::{Connection, Row, Statement, params};
use std::ops::{Range, RangeInclusive};
use turno_core::journal::ChangeRecord;
use turno_core::keys;
use turno_store::{FeedCursor, Result};
use turno_types::id::LogId;

const PAGE_SIZE: u64 = 32;

const SCHEMA: &str = "
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -16384;
    CREATE TABLE heads (
        log BLOB, length INT, hash BLOB, is_archived INT, is_in_feed INT, PRIMARY KEY (log, length, hash)
    ) WITHOUT ROWID;
    BEGIN;
";

/// A journal head, and where it was found.
pub struct IndexedHead {
    pub head: JournalHead,
    pub is_archived: bool,
    /// Whether it was found in the feed, where some consumer has yet to read it.
    pub is_in_feed: bool,
}

pub struct HeadIndex<'a> {
    context: &'a AuditContext,
    connection: Connection,
    /// Heads of journals outside these ranges are ignored.
    scope: Vec<RangeInclusive<LogId>>,
    feed_cursor: FeedCursor,
    /// The numbers of the loaded checkpoints. Earlier ones have been compacted.
    pub loaded_checkpoints: Range<u64>,
    /// The highest number of a checkpoint that is expected but missing.
    missing_number: Option<u64>,
    recent_errors: Vec<String>,
}

impl<'a> HeadIndex<'a> {
    /// The index is empty until [`Self::load_new_heads`]. The checkpoint consumer must have read the feed up to
    /// `feed_cursor`.
    pub fn new(context: &'a AuditContext, scope: Vec<RangeInclusive<LogId>>, feed_cursor: FeedCursor) -> Result<Self> {
        let connection = Connection::open("").map_err(to_store_error)?;
        connection.execute_batch(SCHEMA).map_err(to_store_error)?;
        Ok(Self {
            context,
            connection,
            scope,
            feed_cursor,
            loaded_checkpoints: 0..0,
            missing_number: None,
            recent_errors: Vec::new(),
        })
    }

    /// On return, the index has a head for every commit that preceded the call.
    pub async fn load_new_heads(&mut self, report: &mut AuditReport) -> Result<()> {
        // A change record is a head that is about to be signed. Read the feed first, because a record is trimmed from
        // it only after it is signed.
        loop {
            let entries = self.context.repository.store.read_feed(self.feed_cursor, PAGE_SIZE as usize).await?;
            for (cursor, records) in &entries {
                ChangeRecord::decode_all(records)?
                    .iter()
                    .try_for_each(|record| self.insert_head(record.into(), false, true))?;
                self.feed_cursor = *cursor;
            }
            if entries.len() < PAGE_SIZE as usize {
                break;
            }
        }
        let tip = self.context.signer.load_chain_tip(&self.context.repository).await?;
        tip.chain_error.into_iter().for_each(|chain_error| self.report_chain_error(report, chain_error));
        let Some(high_water_mark) = tip.high_water_mark else { return Ok(()) };
        report.sealed_since = Some(high_water_mark.epoch.to_timestamp());
        self.load_checkpoints_backwards(high_water_mark.number.saturating_add(1), report).await
    }

    /// Loads from the latest to the earliest, because only later checkpoints state where the chain now starts.
    async fn load_checkpoints_backwards(&mut self, end: u64, report: &mut AuditReport) -> Result<()> {
        let mut next_number = end;
        let mut expected_hash = None;
        while next_number > self.loaded_checkpoints.start.max(self.loaded_checkpoints.end) {
            let numbers = (next_number.saturating_sub(PAGE_SIZE).max(self.loaded_checkpoints.end)..next_number).rev();
            let values = self
                .context
                .repository
                .store
                .get_values(&Vec::from_iter(numbers.clone().map(keys::format_checkpoint_key)))
                .await?;
            for (number, value) in numbers.zip(&values) {
                next_number = number;
                match value
                    .as_ref()
                    .and_then(|value| Checkpoint::decode_signed(number, value, &self.context.signer.trusted_keys))
                {
                    _ if number < self.loaded_checkpoints.start => {}
                    None => {
                        self.missing_number = self.missing_number.max(Some(number));
                        expected_hash = None;
                    }
                    Some(stored) => {
                        if expected_hash
                            .replace(stored.checkpoint.previous_hash)
                            .is_some_and(|hash| hash != stored.hash.0)
                        {
                            self.report_chain_error(
                                report,
                                format!("checkpoint {number} does not match the hash in the next checkpoint"),
                            );
                        }
                        self.process_checkpoint(stored, report)?;
                    }
                }
            }
            if values.iter().all(Option::is_none) {
                break;
            }
        }
        self.loaded_checkpoints.end = self.loaded_checkpoints.end.max(end);
        Ok(())
    }

    fn process_checkpoint(
        &mut self,
        StoredCheckpoint { checkpoint, verification, .. }: StoredCheckpoint,
        report: &mut AuditReport,
    ) -> Result<()> {
        if let Err(error) = verification {
            self.report_chain_error(report, describe_verification_error("a checkpoint", error));
        }
        if let Some(chain_error) = checkpoint.chain_error {
            self.report_chain_error(report, format!("at {:.0}, {chain_error}", checkpoint.created_at.to_timestamp()));
        }
        if let (CheckpointKind::Compacted(start), Ok(())) = (checkpoint.kind, verification) {
            self.loaded_checkpoints.start = self.loaded_checkpoints.start.max(start);
        }
        // Heads signed by an untrusted key are still used, so that the error is not repeated for every journal.
        checkpoint
            .heads
            .into_iter()
            .try_for_each(|head| self.insert_head(head, checkpoint.kind == CheckpointKind::Archived, false))
    }

    /// Reports a gap in the chain, unless an archive made it while the chain was being read.
    pub async fn report_chain_gap(&mut self, report: &mut AuditReport) -> Result<()> {
        if self.missing_number.is_some() {
            self.load_new_heads(report).await?;
        }
        if let Some(number) = self.missing_number.take().filter(|number| *number >= self.loaded_checkpoints.start) {
            self.report_chain_error(report, format!("checkpoint {number} is missing or corrupt"));
        }
        Ok(())
    }

    /// Includes `log` in the scan even if it has no signed head.
    pub fn add_log(&self, log: LogId) -> Result<()> {
        self.insert_head(JournalHead { log, length: 0, hash: [0; 32] }, false, false)
    }

    pub fn get_last_log(&self) -> Result<Option<LogId>> {
        let log = self.connection.query_row("SELECT max(log) FROM heads", [], |row| row.get::<_, Option<_>>(0));
        Ok(log.map_err(to_store_error)?.map(LogId))
    }

    pub fn list_logs(&self, after: Option<LogId>, last: LogId, limit: usize) -> Result<Vec<LogId>> {
        let sql = "SELECT DISTINCT log FROM heads WHERE log > ? AND log <= ? ORDER BY 1";
        let after = after.map(|log| log.0.to_vec()).unwrap_or_default();
        self.run_statement(sql, |query| {
            query.query_map(params![after, last.0], |row| row.get(0).map(LogId))?.take(limit).collect()
        })
    }

    /// Returns the heads of `log` in ascending order of length.
    pub fn list_heads(&self, log: LogId) -> Result<Vec<IndexedHead>> {
        let sql = "SELECT length, hash, is_archived, is_in_feed FROM heads WHERE log = ? AND length > 0 ORDER BY 1";
        let parse_row = |row: &Row| {
            let (length, hash, is_archived, is_in_feed) = row.try_into()?;
            Ok(IndexedHead { head: JournalHead { log, length, hash }, is_archived, is_in_feed })
        };
        self.run_statement(sql, |query| query.query_map([log.0], parse_row)?.collect())
    }

    fn insert_head(&self, head: JournalHead, is_archived: bool, is_in_feed: bool) -> Result<()> {
        if self.scope.iter().any(|range| range.contains(&head.log)) {
            let sql = "INSERT INTO heads VALUES (?1, ?2, ?3, ?4, ?5)
                       ON CONFLICT DO UPDATE SET is_archived = is_archived OR ?4, is_in_feed = is_in_feed OR ?5";
            let values = params![head.log.0, head.length, head.hash, is_archived, is_in_feed];
            self.run_statement(sql, |statement| statement.execute(values))?;
        }
        Ok(())
    }

    fn run_statement<T>(&self, sql: &str, run: impl FnOnce(&mut Statement) -> rusqlite::Result<T>) -> Result<T> {
        self.connection.prepare_cached(sql).and_then(|mut statement| run(&mut statement)).map_err(to_store_error)
    }

    /// Reports `problem` unless it is among the last 16 reported.
    fn report_chain_error(&mut self, report: &mut AuditReport, problem: String) {
        if !self.recent_errors.contains(&problem) {
            report.add_violation(None, &problem);
            self.recent_errors.insert(0, problem);
            self.recent_errors.truncate(16);
        }
    }
}

fn to_store_error(error: rusqlite::Error) -> turno_store::StoreError {
    turno_store::StoreError::Unavailable(format!("cannot use a temporary database: {error}; check TMPDIR"))
}
