//! Applies a group of operations in one transaction.
//!
//! All guards of a commit are checked before its first write, so a failed guard needs no savepoint or rollback.

use super::read;
use super::to_store_error;
use parking_lot::RwLock;
use rusqlite::{Connection, Params, Result, params};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use turno_store::{Charge, Commit, CommitOutcome, FeedCursor, Guard, METERS, StoreError, Write};
use turno_types::id::LogId;
use turno_types::time::Time;

/// The cache of log lengths is cleared when it exceeds this size.
const MAX_CACHED_LENGTHS: usize = 16_384;

pub enum WriteOperation {
    Commit(Arc<Commit>),
    TrimFeed(FeedCursor),
    /// Writes and deletes 256 KiB, to test whether the disk has free space again.
    Probe,
    /// Erases deleted data from the files, which cannot be done in a transaction.
    PurgeDeleted,
}

pub struct SqliteWriter {
    pub connection: Connection,
    /// A cache that stays valid across transactions, because there is no other writer.
    log_lengths: HashMap<LogId, u32>,
    /// No charge expires before this time.
    pub next_expiry_at: Option<Time>,
    /// Whether the write-ahead log may hold the text of a log that was dropped.
    pub has_dropped_logs: bool,
    /// Long reads hold this lock in shared mode. The write-ahead log cannot be truncated until they end, and commits
    /// must not wait for that.
    pub long_read_lock: Arc<RwLock<()>>,
    /// Set when the last page of `bodies` is corrupt. New rows then take descending ids, at the table's other end.
    prepends_bodies: bool,
}

/// Writes that are merged and applied at the end of the transaction.
#[derive(Default)]
struct DeferredWrites<'a> {
    counters: BTreeMap<(&'a str, &'a str), i64>,
    records: Vec<u8>,
}

impl SqliteWriter {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            log_lengths: HashMap::new(),
            next_expiry_at: Some(Time::default()),
            has_dropped_logs: false,
            long_read_lock: Arc::default(),
            prepends_bodies: false,
        }
    }

    pub fn apply_operations(
        &mut self,
        operations: &[WriteOperation],
        now: Time,
    ) -> turno_store::Result<Vec<CommitOutcome>> {
        let previous_expiry_at = self.next_expiry_at;
        let outcomes = self.run_transaction(operations, now).map_err(to_store_error);
        if outcomes.is_err() || self.log_lengths.len() > MAX_CACHED_LENGTHS {
            self.log_lengths.clear();
        }
        if outcomes.is_err() {
            self.next_expiry_at = previous_expiry_at;
            if !self.connection.is_autocommit() {
                self.execute_statement("ROLLBACK", []).map_err(to_store_error)?;
            }
        }
        if let Err(StoreError::Corrupt(_)) = outcomes {
            let last_id = self.connection.query_row("SELECT max(id) FROM bodies", [], |_| Ok(()));
            self.prepends_bodies |= last_id.is_err();
        }
        outcomes
    }

    fn run_transaction(&mut self, operations: &[WriteOperation], now: Time) -> Result<Vec<CommitOutcome>> {
        self.execute_statement("BEGIN IMMEDIATE", [])?;
        self.delete_expired_charges(now)?;
        let mut deferred = DeferredWrites::default();
        let outcomes = operations
            .iter()
            .map(|operation| self.apply_operation(operation, &mut deferred, now))
            .collect::<Result<_>>()?;
        for ((group, name), amount) in deferred.counters.into_iter().filter(|(_, amount)| *amount != 0) {
            self.execute_statement(
                "INSERT INTO counters VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = CAST(value + ?3 AS INTEGER)",
                params![group, name, amount],
            )?;
            self.execute_statement(
                "DELETE FROM counters WHERE group_name = ? AND name = ? AND value = 0",
                [group, name],
            )?;
        }
        if !deferred.records.is_empty() {
            self.execute_statement("INSERT INTO feed (notes) VALUES (?)", [deferred.records])?;
        }
        self.execute_statement("COMMIT", [])?;
        Ok(outcomes)
    }

    fn delete_expired_charges(&mut self, now: Time) -> Result<()> {
        if self.next_expiry_at.is_some_and(|expires_at| expires_at <= now) {
            self.execute_statement("DELETE FROM charges WHERE ends <= ?", [now.0])?;
            let mut query = self.connection.prepare_cached("SELECT min(ends) FROM charges")?;
            self.next_expiry_at = query.query_row([], |row| row.get::<_, Option<i64>>(0))?.map(Time);
        }
        Ok(())
    }

    fn apply_operation<'a>(
        &mut self,
        operation: &'a WriteOperation,
        deferred: &mut DeferredWrites<'a>,
        now: Time,
    ) -> Result<CommitOutcome> {
        match operation {
            WriteOperation::Commit(commit) => {
                for (index, guard) in commit.guards.iter().enumerate() {
                    if !self.check_guard(guard, deferred, now)? {
                        return Ok(CommitOutcome::GuardFailed(index));
                    }
                }
                commit.writes.iter().try_for_each(|write| self.apply_write(write, deferred, now))?;
            }
            WriteOperation::TrimFeed(cursor) => {
                let cursor = [read::to_row_id(*cursor)];
                self.execute_statement(
                    "DELETE FROM feed WHERE cursor <= min(?, (SELECT max(cursor) FROM feed) - 1)",
                    cursor,
                )?;
                self.execute_statement("UPDATE feed SET notes = NULL WHERE cursor <= ?", cursor)?;
            }
            WriteOperation::PurgeDeleted => {}
            WriteOperation::Probe => {
                self.execute_statement("INSERT INTO bodies VALUES (0, zeroblob(256 * 1024))", [])?;
                self.execute_statement("DELETE FROM bodies WHERE id = 0", [])?;
            }
        }
        Ok(CommitOutcome::Applied)
    }

    fn check_guard(&mut self, guard: &Guard, deferred: &DeferredWrites, now: Time) -> Result<bool> {
        Ok(match guard {
            Guard::Length { log, expected } => match self.log_lengths.get(log) {
                Some(length) => length == expected,
                None => {
                    let length = read::get_log_length(&self.connection, *log)?;
                    self.log_lengths.insert(*log, length);
                    length == *expected
                }
            },
            Guard::Value { key, expected } => read::get_value(&self.connection, key)? == *expected,
            Guard::Capacity { meter, amount, limit } => {
                let deferred_amount = deferred.counters.get(&(METERS, meter.as_str())).copied().unwrap_or(0);
                let parts = [read::read_meter(&self.connection, meter, now)?.used, deferred_amount, *amount];
                parts.into_iter().map(i128::from).sum::<i128>() <= i128::from(*limit)
            }
            Guard::Empty(range) => read::scan_index(&self.connection, range, 1, false)?.is_empty(),
        })
    }

    fn apply_write<'a>(&mut self, write: &'a Write, deferred: &mut DeferredWrites<'a>, now: Time) -> Result<()> {
        match write {
            Write::Append { entries, .. } if entries.is_empty() => {}
            Write::Append { log, offset, entries } => {
                let buffer = Vec::with_capacity(entries.iter().map(|entry| entry.len() + 8).sum());
                let body = postcard::to_extend(entries, buffer).expect("bytes can be serialized");
                let length = offset + entries.len() as u32;
                let insert_body = match self.prepends_bodies {
                    true => "INSERT INTO bodies VALUES (min(0, (SELECT min(id) FROM bodies)) - 1, ?)",
                    false => "INSERT INTO bodies (entries) VALUES (?)",
                };
                self.execute_statement(insert_body, [body])?;
                self.execute_statement("INSERT INTO logs VALUES (?, ?, last_insert_rowid())", params![log.0, length])?;
                self.log_lengths.insert(*log, length);
            }
            Write::Drop { log } => {
                self.execute_statement(
                    "DELETE FROM bodies WHERE id IN (SELECT body FROM logs WHERE log = ?)",
                    [log.0],
                )?;
                self.execute_statement("DELETE FROM logs WHERE log = ?", [log.0])?;
                self.log_lengths.remove(log);
                self.has_dropped_logs = true;
            }
            Write::Set { key, value: Some(value) } => self.execute_statement(
                "INSERT INTO cells VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
                params![key, &value[..]],
            )?,
            Write::Set { key, value: None } => self.execute_statement("DELETE FROM cells WHERE key = ?", [key])?,
            Write::Insert { index, member } => {
                self.execute_statement("INSERT OR IGNORE INTO members VALUES (?, ?)", params![index, member])?;
            }
            Write::Remove { index, member } => {
                self.execute_statement(
                    "DELETE FROM members WHERE set_name = ? AND member = ?",
                    params![index, member],
                )?;
            }
            Write::Add { group, name, amount } => {
                let sum = deferred.counters.entry((group, name)).or_default();
                *sum = sum.saturating_add(*amount);
            }
            Write::Charge(charge @ Charge { meter, tag, amount, ttl }) => {
                let expires_at = now + *ttl;
                self.delete_charge(charge)?;
                self.execute_statement(
                    "INSERT INTO charges VALUES (?, ?, ?, ?)",
                    params![meter, tag, amount, expires_at.0],
                )?;
                self.next_expiry_at =
                    Some(self.next_expiry_at.map_or(expires_at, |expires_at| expires_at.min(expires_at)));
            }
            Write::Refund(charge) => self.delete_charge(charge)?,
            Write::AppendFeed(records) => deferred.records.extend(records),
        }
        Ok(())
    }

    fn delete_charge(&self, charge: &Charge) -> Result<()> {
        self.execute_statement("DELETE FROM charges WHERE meter = ? AND tag = ?", params![charge.meter, charge.tag])
    }

    fn execute_statement(&self, sql: &str, values: impl Params) -> Result<()> {
        self.connection.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }
}
