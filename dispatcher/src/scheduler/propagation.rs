//! Propagates a batch command to each of its tasks, and removes batches whose staging was abandoned.

use super::{CHUNK_SIZE, SCHEDULER_ACTOR, record_for_each_task};
use crate::index_scans::merge_index_scans;
use crate::supervisor::wait_for_notification;
use bytes::Bytes;
use futures_util::future::try_join_all;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use turno_core::batch::{Batch, BatchCommand, BatchEvent, Propagation};
use turno_core::journal::Journal;
use turno_core::keys::{self, TaskStatus};
use turno_core::repository::{Notification, Repository};
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_store::{self as store, IndexRange, StoreError, Write};
use turno_types::api::State;
use turno_types::id::LogId;
use turno_types::id::{JournalOwner, TaskId};

/// A staging batch that makes no progress for this long is discarded, since its dispatcher has failed.
const STAGING_TIMEOUT: Duration = Duration::from_secs(20);

/// The progress of a propagation. It may restart at any time, since tasks that already have the command are skipped.
#[derive(Default)]
pub struct PropagationCursor {
    /// The batch's version during this pass. A new command restarts the pass.
    version: u32,
    after: Option<TaskId>,
    /// Whether this pass found a task that the command had not been applied to.
    has_found_pending_task: bool,
}

pub async fn run_propagation(repository: &Repository) -> store::Result<Infallible> {
    let mut notifications = repository.notifications.subscribe();
    let mut cursors = BTreeMap::<LogId, PropagationCursor>::new();
    let mut staging_progress = BTreeMap::new();
    loop {
        let logs = list_pending_batches(repository).await?;
        cursors.retain(|log, _| logs.contains(log));
        staging_progress.retain(|log, _| logs.contains(log));
        let mut is_busy = false;
        for batch in repository.load_readable_journals::<Batch>(&logs).await? {
            let log = batch.get_log_id();
            if batch.is_staging() {
                discard_if_abandoned(repository, batch, staging_progress.entry(log).or_insert((None, Instant::now())))
                    .await?;
            } else {
                is_busy |= propagate_chunk(repository, &batch, cursors.entry(log).or_default()).await?;
            }
        }
        if !is_busy {
            let is_relevant = |item: &Notification| matches!(item, Notification::JournalChanged(log) if matches!(JournalOwner::from_log_id(*log), JournalOwner::Batch(_)));
            wait_for_notification(&mut notifications, Duration::from_secs(2), is_relevant).await;
        }
    }
}

async fn discard_if_abandoned(
    repository: &Repository,
    batch: Journal<Batch>,
    last_progress: &mut (Option<Bytes>, Instant),
) -> store::Result<()> {
    let progress = repository.get_value(keys::format_progress_key(batch.id)).await?;
    if progress != last_progress.0 {
        *last_progress = (progress, Instant::now());
    } else if last_progress.1.elapsed() >= STAGING_TIMEOUT {
        discard_batch(repository, batch, SCHEDULER_ACTOR).await?;
    }
    Ok(())
}

/// For an exclusive store, where the process that was staging has certainly exited.
pub async fn discard_staging_batches(repository: &Repository) -> store::Result<()> {
    for batch in repository.load_readable_journals(&list_pending_batches(repository).await?).await? {
        discard_batch(repository, batch, SCHEDULER_ACTOR).await?;
    }
    Ok(())
}

async fn list_pending_batches(repository: &Repository) -> store::Result<Vec<LogId>> {
    let members = repository.scan_index(IndexRange::from_index(keys::PENDING_BATCHES).scan_first(CHUNK_SIZE)).await?;
    Ok(members.iter().filter_map(|member| keys::parse_log_id(member)).collect())
}

pub async fn discard_batch(
    repository: &Repository,
    batch: Journal<Batch>,
    actor: &str,
) -> store::Result<Journal<Batch>> {
    repository.update_journal(batch, actor, |batch| Ok(batch.is_staging().then_some(BatchEvent::Discarded {}))).await
}

/// Propagates up to `chunk_count` chunks, so that a command on a small batch is complete before the response.
pub async fn propagate_chunks(
    repository: &Repository,
    batch: &Journal<Batch>,
    chunk_count: usize,
) -> store::Result<()> {
    let mut progress = PropagationCursor::default();
    for _ in 0..chunk_count {
        if !propagate_chunk(repository, batch, &mut progress).await? {
            break;
        }
    }
    Ok(())
}

/// Propagates the command to one chunk of tasks. Returns whether more remain.
async fn propagate_chunk(
    repository: &Repository,
    batch: &Journal<Batch>,
    progress: &mut PropagationCursor,
) -> store::Result<bool> {
    let Some(propagation) = &batch.propagation else { return Ok(false) };
    if progress.version != batch.commands.version {
        *progress = PropagationCursor { version: batch.commands.version, ..PropagationCursor::default() };
    }
    if propagation.command == BatchCommand::Discard && remove_skipped_rows(repository, batch).await? {
        return Ok(true);
    }
    let applies_to = |state: State| match propagation.command {
        BatchCommand::Discard | BatchCommand::Cancel => !state.is_final(),
        BatchCommand::Retry { failed_calls, .. } => state.is_final() && (failed_calls || state != State::Completed),
    };
    let counters = repository.get_counters(keys::format_batch_group(batch.id)).await?;
    let statuses = counters.keys().filter(|name| TaskStatus::parse(name).is_some_and(|item| applies_to(item.state)));
    let indexes = statuses.map(|name| keys::format_counter_index(keys::TASKS, &format!("{}/{name}", batch.spec.agent)));
    let ranges: Vec<_> = indexes.map(|index| keys::get_batch_range(index, batch.id)).collect();
    let ids = merge_index_scans(repository, &ranges, progress.after, CHUNK_SIZE, false).await?;

    progress.after = ids.last().copied();
    // A task may move between indexes behind the cursor, so only a pass that finds nothing completes the propagation.
    if ids.is_empty() && !std::mem::take(&mut progress.has_found_pending_task) {
        repository.apply_writes(vec![Write::Set { key: keys::format_progress_key(batch.id), value: None }]).await?;
        let is_same_command =
            |now: &Journal<Batch>| now.propagation.as_ref().is_some_and(|item| item.time == propagation.time);
        let plan_completion =
            |now: &Journal<Batch>| Ok::<_, StoreError>(is_same_command(now).then_some(BatchEvent::Propagated {}));
        repository
            .update_journal(repository.load_journal(batch.get_log_id()).await?, SCHEDULER_ACTOR, plan_completion)
            .await?;
        return Ok(false);
    }
    let mut pages = repository.page_tasks(ids);
    while let Some(tasks) = pages.next_page().await? {
        if propagation.command == BatchCommand::Discard {
            progress.has_found_pending_task |= !tasks.is_empty();
            try_join_all(
                tasks.iter().map(|task| repository.commit(Arc::new(task.build_delete_commit()))).collect::<Vec<_>>(),
            )
            .await?;
        } else {
            let tasks = exclude_resubmitted_rows(repository, tasks).await?;
            progress.has_found_pending_task |=
                tasks.iter().any(|task| plan_task_event(task, batch, propagation).is_some());
            let decide =
                |task: &Task| Some((plan_task_event(task, batch, propagation)?, vec![batch.get_length_guard()]));
            record_for_each_task(repository, tasks, &propagation.actor, decide).await?;
        }
    }
    Ok(true)
}

/// Removes one chunk of a discarded batch's list of skipped rows, and returns whether there was any.
async fn remove_skipped_rows(repository: &Repository, batch: &Batch) -> store::Result<bool> {
    let index = keys::format_skipped_rows_index(batch.id);
    let members = repository.scan_index(IndexRange::from_index(&index).scan_first(CHUNK_SIZE)).await?;
    if members.is_empty() {
        return Ok(false);
    }
    repository
        .apply_writes(
            members.iter().map(|member| Write::Remove { index: index.clone(), member: member.to_vec() }).collect(),
        )
        .await?;
    Ok(true)
}

/// Drops each cancelled task whose row a later batch has run instead, since retrying it would repeat that batch's writes.
pub async fn exclude_resubmitted_rows(
    repository: &Repository,
    tasks: Vec<Journal<Task>>,
) -> store::Result<Vec<Journal<Task>>> {
    let (released, mut kept): (Vec<_>, Vec<_>) = tasks
        .into_iter()
        .partition(|task| task.submission.row_identity.is_some() && task.is_cancelled() && !task.may_have_written());
    if released.is_empty() {
        return Ok(kept);
    }
    let identities = released.iter().filter_map(|task| task.submission.row_identity.as_deref());
    let groups: Vec<_> = identities.map(keys::format_row_group).collect();
    for (task, counters) in released.into_iter().zip(repository.store.get_counters(&groups).await?) {
        let mut owners = counters.keys().filter_map(|owner| owner.parse::<TaskId>().ok());
        if !owners.any(|owner| owner.get_batch_id() > task.id.get_batch_id()) {
            kept.push(task);
        }
    }
    Ok(kept)
}

fn plan_task_event(task: &Task, batch: &Batch, propagation: &Propagation) -> Option<Event> {
    let reason = propagation.reason.clone();
    match (propagation.command, task.get_end()) {
        (BatchCommand::Cancel, None) => Some(Event::Cancelled { reason, key: None }),
        (BatchCommand::Retry { fresh, failed_calls }, Some(end))
            if end.time <= propagation.time && !task.has_in_doubt_call() && !task.is_erased =>
        {
            match task.get_state() {
                State::Failed => Some(Event::Retried { fresh, reason, key: None }),
                State::Cancelled if batch.was_cancelled_at(end.time) => {
                    Some(Event::Retried { fresh, reason, key: None })
                }
                State::Completed if failed_calls && task.has_completed_with_failed_call() => {
                    Some(task.build_failed_call_retry(fresh, reason, None))
                }
                _ => None,
            }
        }
        _ => None,
    }
}
