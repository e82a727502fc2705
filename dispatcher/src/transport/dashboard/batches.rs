//! The batch list, the upload form with its preview, and the batch page.

use super::filters::Filters;
use super::format::*;
use super::layout::HtmlPage;
use super::tasks::ROWS_PER_PAGE;
use crate::auth::Caller;
use crate::services::{Permission, RequestContext, Result, ServiceError, SubmitBatchResponse};
use crate::transport::http::{DispatcherState, PathParams, QueryParams, upload_batch};
use askama::Template;
use axum::body::Body;
use axum::response::Html;
use futures_util::future::try_join_all;
use turno_types::api::{self, BatchState, BudgetKind, NewBatch, Outcome, Paging, Reason, State, TaskFilter};
use turno_types::id::BatchId;

/// The order of a progress bar's segments.
const SEGMENT_STATES: [State; 5] = [State::Completed, State::Failed, State::Cancelled, State::Running, State::Waiting];

#[derive(Template)]
#[template(path = "batches.html")]
struct BatchListPage<'a> {
    user: &'a Caller,
    filters: &'a Filters,
    list: api::Page<api::Batch>,
}

#[derive(Template)]
#[template(path = "batch_new.html")]
struct BatchFormPage<'a> {
    agents: Vec<&'a String>,
}

#[derive(Template)]
#[template(path = "batch_preview.html")]
struct PreviewFragment {
    preview: api::Preview,
}

#[derive(Template)]
#[template(path = "batch.html")]
struct BatchPage<'a> {
    user: &'a Caller,
    batch: api::Batch,
    causes: Vec<FailureCause>,
    latest: Vec<api::Task>,
    archive_notice: Option<String>,
}

/// The tasks that failed for one reason.
struct FailureCause {
    reason: Reason,
    count: u32,
    examples: Vec<api::Task>,
}

pub async fn render_batch_list(dispatcher: DispatcherState, caller: Caller, filters: Filters) -> Result<HtmlPage> {
    let list =
        dispatcher.batches.list_batches(&caller, &Paging { limit: Some(ROWS_PER_PAGE), ..filters.parse()? }).await?;
    HtmlPage::new("Batches", &BatchListPage { user: &caller, filters: &filters, list })?
        .with_refresh_url(filters.to_url("/batches"))
}

pub async fn render_batch_form(dispatcher: DispatcherState, caller: Caller) -> Result<HtmlPage> {
    caller.require_permission(Permission::Submit)?;
    HtmlPage::new("New batch", &BatchFormPage { agents: dispatcher.config.agents.keys().collect() })
}

pub async fn render_batch_preview(
    dispatcher: DispatcherState,
    context: RequestContext,
    QueryParams(new_batch): QueryParams<NewBatch>,
    file: Body,
) -> Result<Html<String>> {
    match upload_batch(dispatcher, context, QueryParams(NewBatch { preview: true, ..new_batch }), file).await?.0 {
        SubmitBatchResponse::Preview(preview) => Ok(Html(PreviewFragment { preview }.render()?)),
        SubmitBatchResponse::Batch(batch) => {
            Err(ServiceError::Internal(format!("a preview created the batch {}", batch.id)))
        }
    }
}

pub async fn render_batch(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<BatchId>,
) -> Result<HtmlPage> {
    let batch = dispatcher.batches.get_batch(&caller, id).await?;
    let list_batch_tasks = async |state, reason, limit| {
        let filter = TaskFilter { batch: Some(id), state, reason, limit: Some(limit), ..TaskFilter::default() };
        dispatcher.search.list_tasks(&caller, &filter).await.map(|page| page.items)
    };
    let mut causes = Vec::new();
    for (&reason, &count) in batch.reasons.iter().filter(|(reason, _)| reason.state() == State::Failed) {
        let examples = list_batch_tasks(Some(State::Failed), Some(reason), 3);
        causes.push(async move { Ok::<_, ServiceError>(FailureCause { reason, count, examples: examples.await? }) });
    }
    let (mut causes, latest) =
        tokio::try_join!(try_join_all(causes), list_batch_tasks(Some(State::Completed), None, 10))?;
    causes.sort_by_key(|cause| std::cmp::Reverse(cause.count));
    let archive_notice = dispatcher.search.get_archive_notice(&caller, Some(id)).await?;
    HtmlPage::new(batch.name.to_excerpt(), &BatchPage { user: &caller, batch, causes, latest, archive_notice })?
        .with_refresh_url(format!("/batches/{id}"))
}

pub trait BatchProgress {
    fn count_in_state(&self, state: State) -> u32;

    fn count_ended(&self) -> u32;

    /// Excludes rejections, which are an approver's decision and cannot be retried.
    fn count_retryable_calls(&self) -> u32;

    fn has_failures(&self) -> bool;

    /// Returns each segment's state, offset and width, in percent.
    fn list_segments(&self) -> Vec<(State, f32, f32)>;
}

impl BatchProgress for api::Batch {
    fn count_in_state(&self, state: State) -> u32 {
        self.counts.get(&state).copied().unwrap_or_default()
    }

    fn count_ended(&self) -> u32 {
        self.counts.iter().filter(|(state, _)| state.is_final()).map(|(_, count)| count).sum()
    }

    fn count_retryable_calls(&self) -> u32 {
        self.count_failed_calls() - self.unsuccessful_calls.get(&Outcome::Rejected).copied().unwrap_or_default()
    }

    fn has_failures(&self) -> bool {
        self.count_in_state(State::Failed) > 0 || self.count_retryable_calls() > 0
    }

    fn list_segments(&self) -> Vec<(State, f32, f32)> {
        let to_segment = |start: &mut f32, state| {
            let width = 100.0 * self.count_in_state(state) as f32 / self.total.max(1) as f32;
            Some((state, std::mem::replace(start, *start + width), width))
        };
        SEGMENT_STATES.into_iter().scan(0.0, to_segment).collect()
    }
}

impl BatchPage<'_> {
    fn is_open(&self) -> bool {
        !matches!(self.batch.state, BatchState::Finished | BatchState::Cancelled)
    }

    /// Returns the batch's limit while it holds rows back.
    fn get_trial_limit(&self) -> Option<u32> {
        self.batch.limit.filter(|_| self.batch.held > 0)
    }

    fn has_retryable_tasks(&self) -> bool {
        self.batch.count_in_state(State::Failed) > 0 || self.batch.state == BatchState::Cancelled
    }

    fn has_retryable_calls(&self) -> bool {
        self.batch.count_in_state(State::Completed) > 0 && self.batch.count_retryable_calls() > 0
    }

    /// Returns the number of waiting tasks by reason, without the held rows, which the API counts as paused.
    fn list_wait_reasons(&self) -> Vec<(Reason, u32)> {
        let counts = self.batch.reasons.iter().map(|(&reason, &count)| match reason {
            Reason::Paused => (reason, count.saturating_sub(self.batch.held)),
            _ => (reason, count),
        });
        counts.filter(|(reason, count)| reason.state() == State::Waiting && *count > 0).collect()
    }
}
