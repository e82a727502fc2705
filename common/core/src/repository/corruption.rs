//! Tracks the journals that are corrupt in the store. The dispatcher fails their tasks as `unreadable`.

use crate::journal::{Aggregate, Entry, Journal};
use bytes::Bytes;
use parking_lot::RwLock;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use turno_store::{self as store, Commit, Guard, StoreError};
use turno_types::id::{JournalOwner, LogId};

#[derive(Default)]
pub struct CorruptionTracker {
    /// This process neither loads nor changes these journals, nor those of the tasks of these batches. A worker that
    /// loaded one before it was corrupted would otherwise update index entries and counters that are gone.
    fenced_logs: RwLock<BTreeSet<LogId>>,
    /// Whether a corrupt journal has been met that is not fenced.
    needs_scan: AtomicBool,
}

impl CorruptionTracker {
    pub fn is_fenced(&self, log: LogId) -> bool {
        let fenced_logs = self.fenced_logs.read();
        let batch =
            if let JournalOwner::Task(task) = JournalOwner::from_log_id(log) { task.get_batch_id() } else { None };
        fenced_logs.contains(&log) || batch.is_some_and(|batch| fenced_logs.contains(&batch.to_log_id()))
    }

    /// Returns whether any of `logs` was not fenced before.
    pub fn fence_logs(&self, logs: impl IntoIterator<Item = LogId>) -> bool {
        let mut fenced_logs = self.fenced_logs.write();
        let previous_count = fenced_logs.len();
        fenced_logs.extend(logs);
        fenced_logs.len() > previous_count
    }

    pub fn list_fenced_logs(&self) -> Vec<LogId> {
        self.fenced_logs.read().iter().copied().collect()
    }

    pub fn request_scan(&self) {
        self.needs_scan.store(true, Ordering::Relaxed);
    }

    pub fn take_scan_request(&self) -> bool {
        self.needs_scan.swap(false, Ordering::Relaxed)
    }

    /// Requests a scan unless `log` is known, and returns an error that names its subject.
    pub(super) fn report_log(&self, log: LogId, cause: &str) -> StoreError {
        if !self.is_fenced(log) && !matches!(JournalOwner::from_log_id(log), JournalOwner::Cluster(_)) {
            self.request_scan();
        }
        StoreError::Corrupt(format!("the journal of {}: {cause}", JournalOwner::from_log_id(log)))
    }

    pub(super) fn fold_log<A: Aggregate>(&self, log: LogId, entries: &[Bytes]) -> store::Result<Journal<A>> {
        self.check_log(log)?;
        Journal::from_entries(log, entries).map_err(|error| match error {
            StoreError::Corrupt(cause) if is_journal_corrupt(log, entries) => self.report_log(log, &cause),
            error => error,
        })
    }

    pub(super) fn check_commit(&self, commit: &Commit) -> store::Result<()> {
        match commit.guards.first() {
            Some(Guard::Length { log, .. }) => self.check_log(*log),
            _ => Ok(()),
        }
    }

    fn check_log(&self, log: LogId) -> store::Result<()> {
        match self.is_fenced(log) {
            true => Err(self.report_log(log, "it was set aside as unreadable, and no further step of it will run")),
            false => Ok(()),
        }
    }
}

/// Whether `entries` differ from what was written. A journal that only a newer release can fold is not corrupt.
pub fn is_journal_corrupt(log: LogId, entries: &[Bytes]) -> bool {
    let mut head = Entry::compute_initial_hash(log).0;
    entries.iter().any(|bytes| {
        let Ok(entry) = Entry::decode(bytes) else { return true };
        let previous = std::mem::replace(&mut head, entry.compute_hash().0);
        entry.previous != previous || entry.body.is_some_and(|body| body.compute_digest().0 != entry.digest)
    })
}
