//! Brings the derived data of a store written by release 0.1.0 up to date, once, while work continues.
//!
//! It adds each task to the search indexes, and then subtracts archived tasks from the counters. Every step is saved,
//! so it resumes after a crash or a change of leader.

use super::CHUNK_SIZE;
use crate::audit::archive_index;
use crate::index_scans::merge_index_scans;
use futures_util::future::try_join_all;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use turno_core::journal::Journal;
use turno_core::keys::{self, TaskStatus};
use turno_core::repository::Repository;
use turno_core::search_index::BackfillState;
use turno_core::task::Task;
use turno_store::{self as store, Commit, CommitOutcome, Guard, IndexRange, Write};
use turno_types::api::Outcome;
use turno_types::id::TaskId;
use turno_types::time::Time;

const RECOUNT_PAGE_SIZE: usize = 10_000;
const MAX_RECOUNT_DELAY: Duration = Duration::from_secs(60);

pub async fn run_backfill(repository: &Repository) -> store::Result<Infallible> {
    loop {
        let state = repository.load_backfill_state().await?;
        let mut writes = Vec::new();
        let next_state = match state {
            None => BackfillState::Indexing { started_at: repository.now(), cursor: None },
            Some(BackfillState::Indexing { started_at, cursor }) => {
                match index_chunk(repository, started_at, cursor).await? {
                    None => BackfillState::Recounting,
                    cursor => BackfillState::Indexing { started_at, cursor },
                }
            }
            Some(BackfillState::Recounting) => {
                writes = compute_counter_corrections(repository).await?;
                BackfillState::Complete
            }
            Some(BackfillState::Complete) => return std::future::pending().await,
        };
        // The guard keeps two dispatchers from applying the corrections twice.
        let key = repository.get_backfill_key();
        let guards = vec![Guard::Value { key: key.clone(), expected: state.as_ref().map(BackfillState::encode) }];
        writes.push(Write::Set { key, value: Some(next_state.encode()) });
        repository.commit(Arc::new(Commit { guards, writes })).await?;
    }
}

/// Indexes the newest tasks below `cursor`. Returns the last of them, or `None` if there was none.
async fn index_chunk(
    repository: &Repository,
    started_at: Time,
    cursor: Option<TaskId>,
) -> store::Result<Option<TaskId>> {
    // A scan of several indexes is not atomic, and misses a task that changes state during it. So there are two.
    let mut ids = list_task_ids(repository, cursor).await?;
    ids.extend(list_task_ids(repository, cursor).await?);
    ids.sort_by(|left, permission| permission.cmp(left));
    ids.dedup();
    ids.truncate(CHUNK_SIZE);
    let last_id = ids.last().copied();
    let mut pages = repository.page_tasks(ids);
    while let Some(tasks) = pages.next_page().await? {
        try_join_all(tasks.into_iter().map(|task| index_task(repository, task, started_at))).await?;
    }
    Ok(last_id)
}

async fn list_task_ids(repository: &Repository, cursor: Option<TaskId>) -> store::Result<Vec<TaskId>> {
    let names = repository.get_counters(keys::TASKS).await?.into_keys();
    let ranges: Vec<_> =
        names.map(|name| IndexRange::from_index(keys::format_counter_index(keys::TASKS, &name))).collect();
    merge_index_scans(repository, &ranges, cursor, CHUNK_SIZE, true).await
}

async fn index_task(repository: &Repository, mut task: Journal<Task>, started_at: Time) -> store::Result<()> {
    // A task that ended after the upgrade is already in the right latency bucket.
    let is_latency_outdated = |task: &Task| task.get_end().is_some_and(|end| end.time < started_at);
    let mut is_already_corrected = false;
    loop {
        let mut commit = Commit { guards: vec![task.get_length_guard()], writes: task.get_search_index_writes() };
        let corrections = task.get_latency_corrections();
        if !is_already_corrected && is_latency_outdated(&task) && !corrections.is_empty() {
            // Counter writes are not idempotent. The submitter index shows whether this commit has been applied.
            let submitter_index = keys::format_submitter_index(&task.facts.submitter.name);
            commit.guards.push(Guard::Empty(IndexRange::from_prefix(submitter_index, &task.id.to_bytes())));
            commit.writes.extend(corrections);
        }
        match repository.commit(Arc::new(commit)).await? {
            CommitOutcome::Applied => return Ok(()),
            CommitOutcome::GuardFailed(0) => match repository.load_tasks([task.id]).await?.pop() {
                Some(reloaded) => task = reloaded,
                None => return Ok(()),
            },
            CommitOutcome::GuardFailed(_) => is_already_corrected = true,
        }
    }
}

/// Release 0.1.0 removed archived tasks from the indexes and left them in the counters.
async fn compute_counter_corrections(repository: &Repository) -> store::Result<Vec<Write>> {
    let mut writes = Vec::new();
    if archive_index::load_archive_cutoff(repository).await?.is_none() {
        return Ok(writes);
    }
    for name in repository.get_counters(keys::TASKS).await?.into_keys() {
        if TaskStatus::parse_counter_name(&name).is_some_and(|(_, status)| status.state.is_final()) {
            let excess =
                measure_excess(repository, keys::TASKS, &name, keys::format_counter_index(keys::TASKS, &name)).await?;
            writes.push(Write::Add { group: keys::TASKS.into(), name, amount: -excess });
            writes.push(archive_index::add_to_archived_count(excess));
        }
    }
    for name in repository.get_counters(keys::CALLS).await?.into_keys() {
        let Some((tool, outcome)) = keys::parse_call_counter(&name) else {
            continue;
        };
        if !matches!(outcome, Outcome::Pending | Outcome::InDoubt) {
            // The counter's own index has one member for each task, and this one has one for each call.
            let index = keys::format_call_index(tool, outcome);
            let excess = measure_excess(repository, keys::CALLS, &name, index).await?;
            writes.push(Write::Add { group: keys::CALLS.into(), name, amount: -excess });
        }
    }
    writes.retain(|write| !matches!(write, Write::Add { amount: 0, .. }));
    Ok(writes)
}

/// Returns how far a counter exceeds the size of `index`. Live work does not change that difference, but it does
/// disturb the scan, so a result counts only if the counter was constant during it and the next scan agrees.
async fn measure_excess(repository: &Repository, group: &str, name: &str, index: String) -> store::Result<i64> {
    let read_counter =
        async || store::Result::Ok(repository.get_counters(group).await?.get(name).copied().unwrap_or_default());
    let mut previous_excess = None;
    let mut delay = Duration::from_millis(100);
    loop {
        let counter = read_counter().await?;
        let excess = counter - count_members(repository, &index).await?;
        if read_counter().await? != counter {
            tokio::time::sleep(delay).await;
            delay = (delay * 2).min(MAX_RECOUNT_DELAY);
        } else if previous_excess.replace(excess) == Some(excess) {
            return Ok(excess.max(0));
        }
    }
}

async fn count_members(repository: &Repository, index: &str) -> store::Result<i64> {
    let mut range = IndexRange::from_index(index);
    let mut member_count = 0;
    while let members = repository.scan_index(range.clone().scan_first(RECOUNT_PAGE_SIZE)).await?
        && let Some(last_member) = members.last()
    {
        member_count += members.len() as i64;
        range = range.start_after(last_member);
    }
    Ok(member_count)
}
