//! Isolates the tasks whose journals are corrupt, so that they block no index, limit or batch.
//!
//! A corrupt journal has no projection to subtract. So one pass over a snapshot of the store finds the index members
//! that name such a task, and the capacity that no readable task accounts for. An open task then counts as failed with
//! the reason `unreadable`. No journal is changed.
//!
//! The fence that keeps those journals from changing meanwhile is in memory, so this needs an exclusive store.

use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use turno_core::journal::Journal;
use turno_core::keys::{
    self, BatchedRequestMember, ClaimMember, ReadyMember, ReviewMember, TaskStatus, TimerMember, WaiterMember,
};
use turno_core::repository::{Notification, Repository, is_journal_corrupt};
use turno_core::task::Task;
use turno_core::wait_queue::{WaitQueue, WaitQueueKind};
use turno_store::{self as store, DumpOmission, DumpSink, IndexRange, METERS, StoreError, Write};
use turno_types::api::{Reason, State};
use turno_types::id::LogId;
use turno_types::id::{JournalOwner, TaskId};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const SCAN_LIMIT: usize = 1024;
const UNREADABLE: TaskStatus = TaskStatus { state: State::Failed, reason: Some(Reason::Unreadable) };

#[derive(Clone)]
pub struct CorruptionScanner {
    repository: Arc<Repository>,
    /// Held during a scan.
    scan_lock: Arc<tokio::sync::Mutex<()>>,
}

impl CorruptionScanner {
    pub fn new(repository: Arc<Repository>) -> Self {
        Self { repository, scan_lock: Arc::default() }
    }

    pub async fn run_corruption_scan(&self) -> store::Result<Infallible> {
        if !self.repository.store.is_exclusive() {
            return std::future::pending().await;
        }
        loop {
            self.isolate_reported_journals().await?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// When this returns, every corrupt journal that this process had met before the call has been set aside.
    pub async fn isolate_reported_journals(&self) -> store::Result<()> {
        let repository = self.repository.clone();
        let scan_guard = self.scan_lock.clone().lock_owned().await;
        if !repository.store.is_exclusive() || !repository.corruption.take_scan_request() {
            return Ok(());
        }
        // On its own task, so that it neither delays the scheduler nor ends with a request.
        let scan = tokio::spawn(async move {
            let _scan_guard = scan_guard;
            isolate_all_journals(&repository).await.inspect_err(|_| repository.corruption.request_scan())
        });
        scan.await.map_err(|error| StoreError::Unavailable(error.to_string()))?
    }
}

/// Fences the journals that an earlier process set aside.
pub async fn restore_fence(repository: &Repository) -> store::Result<()> {
    repository.corruption.fence_logs(list_logs(repository, IndexRange::from_index(keys::UNREADABLE)).await?);
    Ok(())
}

async fn isolate_all_journals(repository: &Arc<Repository>) -> store::Result<()> {
    loop {
        // Commits that passed the fence before it was extended are then in the snapshot.
        repository.apply_writes(Vec::new()).await?;
        let mut scan = SnapshotScan::run(repository).await?;
        if repository.corruption.fence_logs(std::mem::take(&mut scan.corrupt_logs)) {
            continue;
        }
        let logs = repository.corruption.list_fenced_logs();
        if logs.is_empty() {
            return Ok(());
        }
        scan.writes
            .extend(logs.iter().map(|log| Write::Insert { index: keys::UNREADABLE.into(), member: log.0.into() }));
        repository.apply_writes(scan.writes).await?;
        repository.notifications.publish(Notification::SlotFreed);
        tracing::error!("{} journals are corrupt and were set aside; `turno status` names them", logs.len());
        return Ok(());
    }
}

#[derive(Default)]
struct SnapshotScan {
    corrupt_logs: BTreeSet<LogId>,
    /// What the tasks outside the fence add to the counters of open tasks, by group and name.
    held_amounts: BTreeMap<(String, String), i64>,
    /// The writes that set the fenced tasks aside.
    writes: Vec<Write>,
}

impl SnapshotScan {
    async fn run(repository: &Arc<Repository>) -> store::Result<Self> {
        let (sender, mut pages) = mpsc::channel(2);
        let store = repository.store.clone();
        let dump = AbortOnDropHandle::new(tokio::spawn(async move { store.dump_snapshot(DumpSink(sender)).await }));
        let mut scan = Self::default();
        while let Some(writes) = pages.recv().await {
            for write in writes {
                match write {
                    Write::Append { log, entries, .. } if !repository.corruption.is_fenced(log) => {
                        scan.visit_log(log, &entries)
                    }
                    Write::Insert { index, member } => scan.visit_member(repository, index, member),
                    Write::Add { group, name, amount } => scan.visit_counter(group, name, amount),
                    _ => {}
                }
            }
        }
        for omission in dump.await.map_err(|error| StoreError::Unavailable(error.to_string()))?? {
            if let DumpOmission::Logs(range) = omission {
                scan.corrupt_logs.extend(list_indexed_logs(repository, &range).await?);
            }
        }
        Ok(scan)
    }

    fn visit_log(&mut self, log: LogId, entries: &[Bytes]) {
        match JournalOwner::from_log_id(log) {
            JournalOwner::Cluster(_) => {}
            _ if is_journal_corrupt(log, entries) => _ = self.corrupt_logs.insert(log),
            JournalOwner::Batch(_) => {}
            JournalOwner::Task(_) => {
                let amounts =
                    Journal::<Task>::from_entries(log, entries).map(|task| task.compute_projection().counters);
                for (counter, amount) in amounts.into_iter().flatten() {
                    if is_open_task_counter(&counter.0, &counter.1) {
                        *self.held_amounts.entry(counter).or_default() += amount;
                    }
                }
            }
        }
    }

    fn visit_member(&mut self, repository: &Repository, index: String, member: Vec<u8>) {
        let Some(task) =
            parse_open_task(&index, &member).filter(|task| repository.corruption.is_fenced(task.to_log_id()))
        else {
            return;
        };
        match index.split_once('/') {
            Some((keys::TASKS, name)) => self.move_to_failed(task, name),
            // The index of a batch's open requests has no counter.
            Some((keys::REVIEWS, name)) if name.contains('/') => {}
            Some((group, name)) => self.add_amount(group, name, -1),
            None => {}
        }
        self.writes.push(Write::Remove { index, member });
    }

    fn move_to_failed(&mut self, task: TaskId, counter_name: &str) {
        let Some((agent, status)) = TaskStatus::parse_counter_name(counter_name) else { return };
        let failed_name = format!("{agent}/{}", UNREADABLE.to_key());
        self.add_amount(keys::TASKS, counter_name, -1);
        self.add_amount(keys::TASKS, &failed_name, 1);
        let index = keys::format_counter_index(keys::TASKS, &failed_name);
        self.writes.push(Write::Insert { index, member: task.to_bytes().into() });
        if let Some(batch) = task.get_batch_id() {
            self.add_amount(&keys::format_batch_group(batch), &status.to_key(), -1);
            self.add_amount(&keys::format_batch_group(batch), &UNREADABLE.to_key(), 1);
        }
    }

    fn visit_counter(&mut self, group: String, name: String, amount: i64) {
        if is_open_task_counter(&group, &name) {
            let counter = (group, name);
            let excess = amount - self.held_amounts.get(&counter).unwrap_or(&0);
            if excess > 0 {
                self.add_amount(&counter.0, &counter.1, -excess);
            }
        }
    }

    fn add_amount(&mut self, group: &str, name: &str, amount: i64) {
        self.writes.push(Write::Add { group: group.into(), name: name.into(), amount });
    }
}

/// Whether only open tasks contribute to this counter, so that the readable ones account for all of it.
///
/// A batch's budget meter also has what its tasks have spent, so an unreadable task's reservation stays in it as spent.
fn is_open_task_counter(group: &str, name: &str) -> bool {
    let is_open_beyond_limit = name
        .split_once('/')
        .and_then(|(_, status)| TaskStatus::parse(status))
        .is_some_and(|status| !status.state.is_final() && name == keys::format_beyond_limit_counter(status));
    is_open_beyond_limit
        || group == keys::RESERVED
        || group == METERS && name.parse().is_ok_and(|queue: WaitQueue| queue.kind != WaitQueueKind::Budget)
}

/// The task that `member` names, if `index` lists work that is still to be done.
fn parse_open_task(index: &str, member: &[u8]) -> Option<TaskId> {
    match index.split_once('/').unwrap_or((index, "")) {
        (keys::READY, _) => ReadyMember::parse(member).map(|ready| ready.task),
        (keys::CLAIMS, _) => ClaimMember::parse(member).map(|claim| claim.task),
        (keys::TIMERS, _) => TimerMember::parse(member).map(|timer| timer.task),
        (keys::WAITING | keys::SERIAL_PENDING, _) => WaiterMember::parse(member).map(|waiter| waiter.task),
        (keys::DEFERRED, _) => keys::parse_task_id(member),
        (keys::BATCHED_REQUESTS, _) => BatchedRequestMember::parse_task_id(member),
        (keys::REVIEWS | keys::REVIEW_TOPICS, _) => ReviewMember::parse(member).map(|open| open.id.task),
        (keys::TASKS, name) if !TaskStatus::parse_counter_name(name)?.1.state.is_final() => keys::parse_task_id(member),
        _ => None,
    }
}

/// The tasks and batches in `range` that the indexes know of.
async fn list_indexed_logs(repository: &Repository, range: &RangeInclusive<LogId>) -> store::Result<Vec<LogId>> {
    let task_indexes = repository
        .get_counters(keys::TASKS)
        .await?
        .into_keys()
        .map(|name| keys::format_counter_index(keys::TASKS, &name));
    let mut logs = Vec::new();
    for index in Vec::from_iter(task_indexes.chain([keys::BATCHES.into(), keys::PENDING_BATCHES.into()])) {
        logs.extend(
            list_logs(
                repository,
                IndexRange { index, start: range.start().0.into(), end: IndexRange::get_prefix_end(&range.end().0) },
            )
            .await?,
        );
    }
    Ok(logs)
}

pub async fn list_logs(repository: &Repository, mut range: IndexRange) -> store::Result<Vec<LogId>> {
    let mut logs = Vec::new();
    loop {
        let members = repository.scan_index(range.clone().scan_first(SCAN_LIMIT)).await?;
        logs.extend(members.iter().filter_map(|member| keys::parse_log_id(member)));
        match members.get(SCAN_LIMIT - 1) {
            Some(last) => range = range.start_after(last),
            None => return Ok(logs),
        }
    }
}
