//! Records the results of a Message Batch in its tasks' journals. Idempotent, since a task accepts only one result.

use super::context::MessageBatchContext;
use super::error::PollError;
use super::job::MessageBatchJob;
use crate::model_events::{build_error_event, build_response_event, record_usage_metrics, report_account_error};
use crate::providers::batches::MessageBatchResultStream;
use crate::providers::{Billing, Pricing, ProviderError, ProviderErrorKind, ProviderResponse};
use futures_util::future::try_join_all;
use std::collections::BTreeMap;
use turno_core::journal::Journal;
use turno_core::keys::BatchedRequestMember;
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_store::{self as store, StoreError};
use turno_types::id::TaskId;

const CHUNK_SIZE: usize = 64;

type OutcomesByTask = BTreeMap<TaskId, Result<ProviderResponse, ProviderError>>;

pub async fn deliver_results(
    context: &MessageBatchContext,
    job: &MessageBatchJob,
    mut results: MessageBatchResultStream<'_>,
) -> Result<(), PollError> {
    let mut outcomes = OutcomesByTask::new();
    while let Some(result) = results.read_result().await? {
        outcomes.extend(job.parse_custom_id(&result.custom_id).map(|task| (task, result.response)));
        if outcomes.len() == CHUNK_SIZE {
            record_results(context, job, std::mem::take(&mut outcomes)).await?;
        }
    }
    Ok(record_results(context, job, outcomes).await?)
}

/// Records `error` in the tasks that have received no result, and deletes the job.
pub async fn close_job(
    context: &MessageBatchContext,
    job: &MessageBatchJob,
    error: &ProviderError,
) -> store::Result<()> {
    // Cancellation moves a task within the index range, possibly behind the scan position. The second pass finds it.
    for _pass in 0..2 {
        let mut remaining_range = BatchedRequestMember::get_job_range(job.id);
        while let members = context.repository.scan_index(remaining_range.clone().scan_first(CHUNK_SIZE)).await?
            && let Some(last) = members.last()
        {
            let tasks = members.iter().filter_map(|member| BatchedRequestMember::parse_task_id(member));
            record_results(context, job, tasks.map(|task| (task, Err(error.clone()))).collect()).await?;
            remaining_range = remaining_range.start_after(last);
        }
    }
    job.delete_record(&context.repository).await
}

async fn record_results(
    context: &MessageBatchContext,
    job: &MessageBatchJob,
    outcomes: OutcomesByTask,
) -> store::Result<()> {
    let mut pages = context.repository.page_tasks(outcomes.keys().copied());
    while let Some(tasks) = pages.next_page().await? {
        let updates = tasks.into_iter().map(|task| record_result(context, job, &outcomes[&task.id], task));
        try_join_all(updates.collect::<Vec<_>>()).await?;
    }
    Ok(())
}

async fn record_result(
    context: &MessageBatchContext,
    job: &MessageBatchJob,
    outcome: &Result<ProviderResponse, ProviderError>,
    task: Journal<Task>,
) -> store::Result<()> {
    let Some(deferral) = task.deferral else { return Ok(()) };
    let snapshot = context.repository.get_snapshot(&deferral.snapshot).await?;
    let pricing = Pricing::new(&context.config, &snapshot).with_economy_discount();
    let build_event = |task: &Task| -> Option<Event> {
        let deferral = task.deferral.filter(|deferral| deferral.job == Some(job.id))?;
        let reservation = task.reservation?;
        let build_outdated_error = |billing| ProviderError {
            billing,
            ..ProviderErrorKind::Transient
                .with_message("the conversation changed while its request was in a Message Batch")
        };
        let error = match (outcome.clone(), deferral.is_outdated) {
            (Ok(response), false) => {
                let cost = pricing.price_usage(&response.get_billed_usage());
                return Some(build_response_event(
                    response,
                    &snapshot,
                    deferral.deferred_at,
                    reservation.max_tokens,
                    cost,
                ));
            }
            (Err(error), false) => error,
            (Ok(response), true) => build_outdated_error(Billing::Exact(response.get_billed_usage().into())),
            (Err(error), true) => build_outdated_error(error.billing),
        };
        let cost = pricing.price_failure(&error.billing, reservation.amount, u64::MAX);
        Some(build_error_event(error, deferral.deferred_at, cost, task.conversation.get_retry_reason()))
    };
    let initial_event = build_event(&task);
    if let Err(error) = outcome
        && initial_event.is_some()
    {
        report_account_error(&context.outages, &snapshot.model, error).await;
    }
    let task = context
        .repository
        .update_journal(task, &context.worker_name, |task| Ok::<_, StoreError>(build_event(task)))
        .await?;
    if let Some(event) = initial_event {
        context.attempts.record_model_request(outcome.is_ok());
        record_usage_metrics(&task.submission.agent, event);
    }
    Ok(())
}
