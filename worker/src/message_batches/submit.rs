//! Submits the deferred model requests of one batch of tasks as a Message Batch.
//!
//! One commit stores the job and marks its tasks before the request is sent. Only the worker that made that commit
//! sends the request, and only once.

use super::context::MessageBatchContext;
use super::deliver;
use super::job::MessageBatchJob;
use crate::providers::batches::MessageBatchBody;
use crate::providers::{Billing, ProviderError, ProviderErrorKind, ProviderRequest};
use futures_util::future::try_join_all;
use std::collections::BTreeSet;
use tokio::time::Instant;
use turno_core::journal::Journal;
use turno_core::keys;
use turno_core::repository::RetryPolicy;
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_core::wait_queue::WaitQueueKind;
use turno_store::{self as store, Commit, CommitOutcome, StoreError};
use turno_types::id::{BatchId, MessageBatchJobId, TaskId};

/// Far below the API's limits. They bound a worker's memory, and how long one commit blocks the store.
pub const MAX_REQUESTS: usize = 1000;
const MAX_BODY_BYTES: usize = 16 << 20;
const TASK_CHUNK_SIZE: usize = 32;

pub struct SubmitOutcome {
    /// `None` if the Message Batch was certainly not created.
    pub job: Option<MessageBatchJob>,
    pub error: Option<ProviderError>,
    pub is_full: bool,
    pub request_count: usize,
}

/// Returns `None` if nothing was sent, because of a pause, a cancellation or a concurrent change to a task.
pub async fn submit_batch(
    context: &MessageBatchContext,
    batch: BatchId,
    max_requests: usize,
) -> store::Result<Option<SubmitOutcome>> {
    let repository = &context.repository;
    let members =
        repository.scan_index(keys::get_batch_range(keys::DEFERRED.into(), batch).scan_first(max_requests)).await?;
    let task_ids: Vec<_> = members.iter().filter_map(|member| keys::parse_task_id(member)).collect();
    let cluster_state = repository.get_cluster_state().await?;
    let batch_state = repository.get_batch(batch).await?;
    if batch_state.is_paused
        || batch_state.cancelled_at.is_some()
        || cluster_state.find_suspension(WaitQueueKind::Pause, "").is_some()
    {
        return withdraw_requests(context, &task_ids).await.map(|()| None);
    }

    let id = MessageBatchJobId(repository.generate_id_prefix());
    let worker_name = context.worker_name.clone();
    let mut job = MessageBatchJob {
        id,
        batch,
        request_count: 0,
        submitted_at: repository.now(),
        worker: worker_name,
        remote_id: None,
    };
    let PreparedBatch { mut commit, body, models } = prepare_batch(context, &mut job, &task_ids).await?;
    let is_full = task_ids.len() == max_requests || body.get_byte_count() >= MAX_BODY_BYTES;
    commit.guards.extend([cluster_state.guard.clone(), batch_state.guard.clone()]);
    commit.writes.extend(job.build_writes());
    let commit_started_at = Instant::now();
    if job.request_count == 0 || repository.commit_append(commit, RetryPolicy::Forever).await? != CommitOutcome::Applied
    {
        return Ok(None);
    }

    // After a whole lease this worker may have been declared dead, and another may be reconciling the job.
    let result = match commit_started_at.elapsed() < context.get_lease() {
        true => context.get_client().create_batch(body, models.first().map_or("", String::as_str)).await,
        false => Err(ProviderErrorKind::Transient
            .with_message("Message Batch not sent: committing its job took longer than worker.lease")),
    };
    let outage_queues = models.iter().map(|model| WaitQueueKind::ModelOutage.to_queue(model));
    let request_count = job.request_count as usize;
    match result {
        Ok(remote_id) => {
            job.remote_id = Some(remote_id);
            // If this write fails, the worker that adopts the job finds the id in the API's list.
            _ = repository.apply_writes(job.build_writes()).await;
            for outage_queue in outage_queues {
                context.outages.record_success(&outage_queue, job.submitted_at).await;
            }
            Ok(Some(SubmitOutcome { job: Some(job), error: None, is_full, request_count }))
        }
        Err(error) if error.billing == Billing::Unknown => {
            Ok(Some(SubmitOutcome { job: Some(job), error: Some(error), is_full, request_count }))
        }
        Err(error) => {
            // Any one request can cause a 403 for all. They are resubmitted in smaller groups until it is alone.
            let is_shared = error.kind == ProviderErrorKind::Forbidden && request_count > 1;
            let kind = if is_shared { ProviderErrorKind::Transient } else { error.kind };
            deliver::close_job(context, &job, &ProviderError { kind, ..error.clone() }).await?;
            Ok(Some(SubmitOutcome { job: None, error: Some(error), is_full, request_count }))
        }
    }
}

#[derive(Default)]
struct PreparedBatch {
    commit: Commit,
    body: MessageBatchBody,
    models: BTreeSet<String>,
}

async fn prepare_batch(
    context: &MessageBatchContext,
    job: &mut MessageBatchJob,
    task_ids: &[TaskId],
) -> store::Result<PreparedBatch> {
    let repository = &context.repository;
    let mut prepared = PreparedBatch::default();
    for task_ids in task_ids.chunks(TASK_CHUNK_SIZE) {
        let mut pages = repository.page_tasks(task_ids.to_vec());
        while let Some(mut task) = pages.next_task().await? {
            if !task.is_awaiting_message_batch() {
                continue;
            }
            if prepared.body.get_byte_count() >= MAX_BODY_BYTES {
                return Ok(prepared);
            }
            let (Some(deferral), Some(reservation)) = (task.deferral, task.reservation) else { continue };
            let snapshot = repository.get_snapshot(&deferral.snapshot).await?;
            let messages = task.conversation.serialize_messages(&task.calls);
            let request = ProviderRequest {
                request_template: snapshot.request_template.clone(),
                max_tokens: reservation.max_tokens,
                messages,
            };
            prepared.body.add_request(&job.format_custom_id(task.id), request);
            prepared.models.insert(snapshot.model.clone());

            task.record_event(job.submitted_at, &context.worker_name, Event::RequestBatched { job: job.id })?;
            let Commit { guards, writes } = task.prepare_commit().commit;
            prepared.commit.guards.extend(guards);
            prepared.commit.writes.extend(writes);
            job.request_count += 1;
        }
    }
    Ok(prepared)
}

/// Releases the tasks' reservations and wakes them, so that the planner applies the pause or cancellation.
async fn withdraw_requests(context: &MessageBatchContext, task_ids: &[TaskId]) -> store::Result<()> {
    for task_ids in task_ids.chunks(TASK_CHUNK_SIZE) {
        let wake_task = |task| {
            context.repository.update_journal(task, &context.worker_name, |task: &Journal<Task>| {
                Ok::<_, StoreError>(task.is_awaiting_message_batch().then_some(Event::WaitEnded {}))
            })
        };
        try_join_all(context.repository.load_tasks(task_ids.to_vec()).await?.into_iter().map(wake_task)).await?;
    }
    Ok(())
}
