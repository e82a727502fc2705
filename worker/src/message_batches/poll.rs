//! Polls one Message Batch until each of its tasks has received a result or an error.

use super::context::MessageBatchContext;
use super::deliver;
use super::error::PollError;
use super::job::MessageBatchJob;
use super::reconcile::{ReconcileOutcome, Reconciler};
use crate::providers::{ProviderError, ProviderErrorKind};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use turno_core::keys::BatchedRequestMember;

/// Between these bounds, the interval is a quarter of the job's age.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// A Message Batch that the API has not shown for this many leases does not exist.
const MISSING_TIMEOUT_LEASES: u32 = 2;

pub async fn poll_batch(context: Arc<MessageBatchContext>, job: MessageBatchJob, download_permits: Arc<Semaphore>) {
    let mut poller = Poller {
        context: &context,
        download_permits: &download_permits,
        job,
        reconciler: Reconciler::default(),
        missing_since: None,
        is_cancelled: false,
    };
    let mut has_warned = false;
    loop {
        let result = poller.poll_once().await;
        match &result {
            Ok(true) => return,
            Err(error) if !has_warned => {
                tracing::warn!("cannot poll the Message Batch of job {}: {error}", poller.job.id)
            }
            _ => {}
        }
        has_warned = result.is_err();
        let age = context.repository.now().duration_since(poller.job.submitted_at);
        sleep((age / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
    }
}

struct Poller<'a> {
    context: &'a MessageBatchContext,
    download_permits: &'a Semaphore,
    job: MessageBatchJob,
    reconciler: Reconciler,
    missing_since: Option<Instant>,
    is_cancelled: bool,
}

impl Poller<'_> {
    /// Returns whether the job is closed.
    async fn poll_once(&mut self) -> Result<bool, PollError> {
        let repository = &self.context.repository;
        let client = self.context.get_client();
        let Some(remote_id) = self.job.remote_id.clone() else {
            return match self.reconciler.reconcile_batch(self.context, &self.job).await? {
                ReconcileOutcome::Found(remote_id) => {
                    self.job.remote_id = Some(remote_id);
                    self.missing_since = None;
                    Ok(repository.apply_writes(self.job.build_writes()).await.map(|()| false)?)
                }
                ReconcileOutcome::Inconclusive => Ok(false),
                ReconcileOutcome::NotFound => {
                    self.handle_missing_batch(
                        ProviderErrorKind::Transient
                            .with_message("the API did not create the Message Batch of this request"),
                    )
                    .await
                }
                ReconcileOutcome::ListingUnsupported => self.handle_missing_batch(build_missing_result_error()).await,
            };
        };
        match client.get_batch(&remote_id).await? {
            Some(batch) if batch.has_ended() => {
                let _download_permit = self.download_permits.acquire().await;
                if let Some(results) = client.stream_results(&remote_id).await? {
                    deliver::deliver_results(self.context, &self.job, results).await?;
                    return self.close_job(build_missing_result_error()).await;
                }
            }
            Some(_) => {
                self.missing_since = None;
                if !self.is_cancelled
                    && repository
                        .scan_index(BatchedRequestMember::get_needed_range(self.job.id).scan_first(1))
                        .await?
                        .is_empty()
                {
                    self.is_cancelled = client.cancel_batch(&remote_id).await?.is_some();
                }
                return Ok(false);
            }
            None => {}
        }
        self.handle_missing_batch(build_missing_result_error()).await
    }

    /// Records that the API does not show the Message Batch. Closes the job with `error` only once that has lasted for
    /// `MISSING_TIMEOUT_LEASES` leases.
    async fn handle_missing_batch(&mut self, error: ProviderError) -> Result<bool, PollError> {
        let missing_duration = self.missing_since.get_or_insert_with(Instant::now).elapsed();
        if missing_duration < self.context.get_lease() * MISSING_TIMEOUT_LEASES {
            Ok(false)
        } else {
            self.close_job(error).await
        }
    }

    async fn close_job(&self, error: ProviderError) -> Result<bool, PollError> {
        deliver::close_job(self.context, &self.job, &error).await?;
        Ok(true)
    }
}

fn build_missing_result_error() -> ProviderError {
    ProviderErrorKind::Transient.with_possible_cost("the Message Batches API has no result for this request")
}
