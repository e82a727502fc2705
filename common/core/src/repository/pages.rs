//! Loads many journals a page at a time, so that memory depends on the page size and not on their number.

use super::Repository;
use crate::journal::{Aggregate, Journal};
use crate::task::Task;
use bytes::Bytes;
use tokio::sync::SemaphorePermit;
use turno_store::{self as store, StoreError};
use turno_types::id::{LogId, TaskId};

/// A page ends with the journal at which its stored entries reach this size.
pub const PAGE_BYTES: usize = 4 << 20;
/// The bytes that all [`TaskPages`] of a process hold together, not counting the last journal of each full page.
pub(super) const PAGE_BUDGET_BYTES: usize = 8 * PAGE_BYTES;

impl Repository {
    /// Reads the entries of a prefix of `logs`, which has at least one item unless `logs` is empty. A corrupt log is an
    /// error only at its own index.
    pub async fn read_log_page(&self, logs: &[(LogId, u32)]) -> store::Result<Vec<store::Result<Vec<Bytes>>>> {
        self.read_logs_isolated(logs, Some(PAGE_BYTES)).await
    }

    /// Like [`Repository::load_journals`], for the prefix of `logs` that makes one page.
    pub async fn load_page<A: Aggregate>(&self, logs: &[LogId]) -> store::Result<Vec<store::Result<Journal<A>>>> {
        let page = self.read_log_page(&start_at_zero(logs)).await?;
        Ok(self.fold_logs(logs, page).collect())
    }

    /// Like [`Repository::load_tasks`], a page at a time.
    pub fn page_tasks(&self, ids: impl IntoIterator<Item = TaskId>) -> TaskPages<'_> {
        TaskPages {
            repository: self,
            remaining_logs: ids.into_iter().map(TaskId::to_log_id).collect(),
            page: Vec::new().into_iter(),
            permit: None,
        }
    }

    pub(super) async fn read_logs_isolated(
        &self,
        logs: &[(LogId, u32)],
        max_bytes: Option<usize>,
    ) -> store::Result<Vec<store::Result<Vec<Bytes>>>> {
        let result = match max_bytes {
            Some(max_bytes) => self.store.read_logs_up_to(logs, max_bytes).await,
            None => self.store.read_logs(logs).await,
        };
        match result {
            Err(StoreError::Corrupt(_)) => self.read_logs_singly(logs, max_bytes.unwrap_or(usize::MAX)).await,
            result => Ok(result?.into_iter().map(Ok).collect()),
        }
    }

    async fn read_logs_singly(
        &self,
        logs: &[(LogId, u32)],
        max_bytes: usize,
    ) -> store::Result<Vec<store::Result<Vec<Bytes>>>> {
        let mut page = Vec::new();
        let mut byte_count = 0;
        for (log, offset) in logs {
            let entries = match self.store.read_logs(&[(*log, *offset)]).await {
                Err(StoreError::Corrupt(cause)) => Err(self.corruption.report_log(*log, &cause)),
                result => Ok(result?.concat()),
            };
            byte_count += count_bytes(&entries);
            page.push(entries);
            if byte_count >= max_bytes {
                break;
            }
        }
        Ok(page)
    }

    pub(super) fn fold_logs<A: Aggregate>(
        &self,
        logs: &[LogId],
        stored_logs: Vec<store::Result<Vec<Bytes>>>,
    ) -> impl Iterator<Item = store::Result<Journal<A>>> {
        logs.iter().zip(stored_logs).map(|(log, entries)| self.corruption.fold_log(*log, &entries?))
    }
}

/// Each page holds a share of a process-wide budget until the next is requested. So do not wait for a client, or for
/// other pages, while holding one: use [`Repository::load_page`] there.
pub struct TaskPages<'a> {
    repository: &'a Repository,
    remaining_logs: Vec<LogId>,
    /// The tasks of the current page that [`TaskPages::next_task`] has not yet returned.
    page: std::vec::IntoIter<Journal<Task>>,
    permit: Option<SemaphorePermit<'a>>,
}

impl TaskPages<'_> {
    /// For a caller that handles one task at a time, in place of [`TaskPages::next_page`].
    pub async fn next_task(&mut self) -> store::Result<Option<Journal<Task>>> {
        while self.page.as_slice().is_empty()
            && let Some(tasks) = self.next_page().await?
        {
            self.page = tasks.into_iter();
        }
        Ok(self.page.next())
    }

    /// The tasks of the next page that exist and can be read, in the order of the ids.
    pub async fn next_page(&mut self) -> store::Result<Option<Vec<Journal<Task>>>> {
        self.permit = None;
        if self.remaining_logs.is_empty() {
            return Ok(None);
        }
        let mut permit =
            self.repository.page_budget.acquire_many(PAGE_BYTES as u32).await.expect("the page budget is never closed");
        let page = self.repository.read_log_page(&start_at_zero(&self.remaining_logs)).await?;
        self.permit = permit.split(page.iter().map(count_bytes).sum::<usize>().min(PAGE_BYTES));
        drop(permit);
        let logs = Vec::from_iter(self.remaining_logs.drain(..page.len()));
        Ok(Some(keep_readable(self.repository.fold_logs(&logs, page))))
    }
}

pub(super) fn start_at_zero(logs: &[LogId]) -> Vec<(LogId, u32)> {
    logs.iter().map(|log| (*log, 0)).collect()
}

pub(super) fn keep_readable<A: Aggregate>(
    journals: impl IntoIterator<Item = store::Result<Journal<A>>>,
) -> Vec<Journal<A>> {
    let log_error = |error: &StoreError| {
        if crate::telemetry::log::acquire_log_permit("unreadable journal").is_some() {
            tracing::error!("{error}");
        }
    };
    journals.into_iter().filter_map(|journal| journal.inspect_err(log_error).ok()).filter(Journal::exists).collect()
}

fn count_bytes(entries: &store::Result<Vec<Bytes>>) -> usize {
    entries.iter().flatten().map(Bytes::len).sum()
}
