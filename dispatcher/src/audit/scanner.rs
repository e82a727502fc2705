//! Scans the store's journals in id order, and verifies each against its signed heads.

use super::AuditContext;
use super::checkpoint::JournalHead;
use super::head_index::{HeadIndex, IndexedHead};
use super::wire::{AuditReport, ExportFilter};
use bytes::Bytes;
use turno_core::batch::Batch;
use turno_core::journal::Entry;
use turno_core::keys;
use turno_core::task::event::Event;
use turno_store::{FeedCursor, IndexRange, Result};
use turno_types::id::{BatchId, JournalOwner, LogId, TaskId};

const PAGE_SIZE: usize = 64;
/// The kind of the event that accounts for missing content.
pub const ERASED_EVENT_KIND: &str = "erased";

pub struct JournalScanner<'a> {
    context: &'a AuditContext,
    pub(super) head_index: HeadIndex<'a>,
    pub report: AuditReport,
    after: Option<LogId>,
    /// Journals created during the scan are excluded, so that it terminates.
    last_log: Option<LogId>,
}

pub struct ScannedJournal {
    pub log: LogId,
    /// The signed entries, or all stored entries if verification failed.
    pub entries: Vec<Bytes>,
    /// The longest signed head, unless verification failed.
    pub(super) verified_head: Option<IndexedHead>,
}

impl<'a> JournalScanner<'a> {
    /// Covers every commit that preceded the call. The checkpoint consumer must have read the feed up to `feed_cursor`.
    pub async fn start_scan(context: &'a AuditContext, filter: &ExportFilter, feed_cursor: FeedCursor) -> Result<Self> {
        let to_range = |log: LogId| log..=log;
        let scope = match (filter.task, filter.batch) {
            // The batch's journal is needed to tell a discarded task from a removed one.
            (Some(task), _) => [task.to_log_id()]
                .into_iter()
                .chain(task.get_batch_id().map(BatchId::to_log_id))
                .map(to_range)
                .collect(),
            (None, Some(batch)) => vec![batch.get_task_id(1).to_log_id()..=batch.to_log_id()],
            (None, None) => vec![LogId([0; 16])..=LogId([u8::MAX; 16])],
        };
        let mut head_index = HeadIndex::new(context, scope.clone(), feed_cursor)?;
        let mut report = AuditReport::default();
        head_index.load_new_heads(&mut report).await?;

        // An injected journal has no signed head, but must be in an index to be listed or run.
        let statuses = context.repository.get_counters(keys::TASKS).await?.into_keys();
        for index in statuses.map(|name| keys::format_counter_index(keys::TASKS, &name)).chain([keys::BATCHES.into()]) {
            for logs in &scope {
                let mut range = IndexRange {
                    index: index.clone(),
                    start: logs.start().0.into(),
                    end: IndexRange::get_prefix_end(&logs.end().0),
                };
                while let members = context.repository.scan_index(range.clone().scan_first(1024)).await?
                    && let Some(last) = members.last()
                {
                    members
                        .iter()
                        .filter_map(|member| keys::parse_task_id(member))
                        .try_for_each(|task_id| head_index.add_log(task_id.to_log_id()))?;
                    range = range.start_after(last);
                }
            }
        }
        [keys::CLUSTER_LOG, keys::MAINTENANCE_LOG].into_iter().try_for_each(|log| head_index.add_log(log))?;
        Ok(Self { context, last_log: head_index.get_last_log()?, head_index, report, after: None })
    }

    /// Returns the next page of journals that exist in the store, or `None` at the end.
    pub async fn next_page(&mut self) -> Result<Option<Vec<ScannedJournal>>> {
        let mut logs = self
            .last_log
            .map(|last| self.head_index.list_logs(self.after, last, PAGE_SIZE))
            .transpose()?
            .unwrap_or_default();
        if logs.is_empty() {
            return self.head_index.report_chain_gap(&mut self.report).await.map(|()| None);
        }
        let mut journals = Vec::new();
        let page = self.context.repository.read_log_page(&Vec::from_iter(logs.iter().map(|log| (*log, 0)))).await?;
        self.after = Some(logs[page.len() - 1]);
        for (log, entries) in std::mem::take(&mut logs).into_iter().zip(page) {
            match entries {
                Ok(entries) => {
                    logs.push(log);
                    journals.push(entries);
                }
                Err(error) => self.report.add_violation(Some(log), error.to_string()),
            }
        }

        let store = &self.context.repository.store;
        let read_requests = Vec::from_iter(logs.iter().map(|log| (*log, 0)));
        let mut lengths: Vec<_> = journals.iter().map(Vec::len).collect();
        let mut heads = self.list_heads(&logs)?;
        // Commits continue during the scan. Heads loaded after a read cover all that was read, and a second read
        // contains all that those heads cover.
        let mut is_consistent = heads.iter().zip(&lengths).all(|(heads, length)| *length == get_expected_length(heads));
        while !is_consistent {
            self.head_index.load_new_heads(&mut self.report).await?;
            let later = store.read_logs(&read_requests).await?;
            is_consistent = later.iter().zip(&journals).all(|(later, earlier)| later.starts_with(earlier));
            lengths = journals.iter().map(Vec::len).collect();
            heads = self.list_heads(&logs)?;
            journals = later;
        }

        let mut page = Vec::new();
        for (((log, mut entries), length), mut heads) in logs.into_iter().zip(journals).zip(lengths).zip(heads) {
            if length == 0 && (heads.is_empty() || entries.is_empty()) {
                if get_expected_length(&heads) > 0 && !self.was_discarded(log).await? {
                    self.report.add_violation(Some(log), "it has been removed from the store");
                }
                continue;
            }
            let violation = verify_journal(log, &entries, length, &heads).err();
            let verified_head = heads.pop().filter(|_| violation.is_none());
            entries.truncate(verified_head.as_ref().map_or(usize::MAX, |indexed| indexed.head.length as usize));
            violation.into_iter().for_each(|violation| self.report.add_violation(Some(log), violation.to_string()));
            self.report.journals += 1;
            self.report.events += entries.len() as u64;
            page.push(ScannedJournal { log, entries, verified_head });
        }
        Ok(Some(page))
    }

    fn list_heads(&self, logs: &[LogId]) -> Result<Vec<Vec<IndexedHead>>> {
        logs.iter().map(|log| self.head_index.list_heads(*log)).collect()
    }

    async fn was_discarded(&self, log: LogId) -> Result<bool> {
        let JournalOwner::Task(task) = JournalOwner::from_log_id(log) else { return Ok(false) };
        let Some(batch) = TaskId::get_batch_id(task) else { return Ok(false) };
        let batch = self.context.repository.load_journals::<Batch>(&[batch.to_log_id()]).await?.remove(0);
        Ok(batch.is_ok_and(|batch| batch.exists() && !batch.is_open && !batch.is_staging()))
    }
}

fn get_expected_length(heads: &[IndexedHead]) -> usize {
    heads.last().filter(|indexed| !indexed.is_archived).map_or(0, |indexed| indexed.head.length as usize)
}

#[derive(Debug, thiserror::Error)]
enum JournalViolation {
    #[error("event {seq} is unreadable")]
    Unreadable { seq: u32 },
    #[error("event {seq} is out of order, or the one before it has been changed")]
    BrokenChain { seq: u32 },
    #[error("event {seq} has been changed")]
    ContentChanged { seq: u32 },
    #[error("its events up to {seq} are not those that were sealed")]
    HeadMismatch { seq: u32 },
    #[error("it has {length} of the {signed_length} events that were sealed")]
    Truncated { length: usize, signed_length: usize },
    #[error("its events from {signed_length} on were never sealed")]
    Unsigned { signed_length: usize },
    #[error("event {seq} has lost its content, and no erasure is in the audit log")]
    ContentMissing { seq: u32 },
}

/// Verifies `entries` against `heads`, which must cover at least `min_signed_length` entries.
fn verify_journal(
    log: LogId,
    entries: &[Bytes],
    min_signed_length: usize,
    heads: &[IndexedHead],
) -> std::result::Result<(), JournalViolation> {
    let signed_length = heads.last().map_or(0, |indexed| indexed.head.length as usize);
    let mut hash = Entry::compute_initial_hash(log).0;
    let mut remaining_heads = heads.iter().map(|indexed| indexed.head).peekable();
    let mut first_seq_without_content = None;
    for (seq, bytes) in (0..).zip(entries.iter().take(signed_length)) {
        let entry = Entry::decode(bytes).map_err(|_| JournalViolation::Unreadable { seq })?;
        if entry.seq != seq || entry.previous != hash {
            return Err(JournalViolation::BrokenChain { seq });
        }
        match entry.body {
            Some(body) if body.compute_digest().0 != entry.digest => {
                return Err(JournalViolation::ContentChanged { seq });
            }
            Some(_) => _ = first_seq_without_content.take_if(|_| is_erasure(&entry)),
            None => _ = first_seq_without_content.get_or_insert(seq),
        }
        hash = entry.compute_hash().0;
        while let Some(JournalHead { hash: signed_hash, .. }) = remaining_heads.next_if(|head| head.length == seq + 1) {
            if signed_hash != hash {
                return Err(JournalViolation::HeadMismatch { seq });
            }
        }
    }
    match first_seq_without_content {
        _ if entries.len() < signed_length => Err(JournalViolation::Truncated { length: entries.len(), signed_length }),
        _ if signed_length < min_signed_length => Err(JournalViolation::Unsigned { signed_length }),
        Some(seq) => Err(JournalViolation::ContentMissing { seq }),
        None => Ok(()),
    }
}

fn is_erasure(entry: &Entry) -> bool {
    matches!(entry.parse_event(), Some(Ok(Event::Erased { .. })))
}
