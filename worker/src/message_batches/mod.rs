//! Sends the model requests of economy batches through the Message Batches API.
//!
//! A task defers its model request and releases its claim. A worker submits the deferred requests of one batch as a
//! `MessageBatchJob`, polls it until it has ended, and records each result in its task like any other response. The
//! jobs of a worker without a heartbeat are adopted by the next worker that scans them.

mod context;
mod deliver;
mod error;
mod job;
mod poll;
mod reconcile;
mod submit;

pub use context::MessageBatchContext;

use crate::providers::ProviderErrorKind;
use job::MessageBatchJob;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use turno_core::keys;
use turno_core::repository::heartbeat::Heartbeat;
use turno_store::{self as store, IndexRange};
use turno_types::id::{BatchId, MessageBatchJobId};

/// Requests are collected until none has arrived for this long, or for `MAX_DEBOUNCE_DURATION` in total.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(250);
const MAX_DEBOUNCE_DURATION: Duration = Duration::from_secs(5);
/// The bounds of the exponential backoff after a failed submission.
const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// The number of Message Batches whose results one worker downloads concurrently.
const MAX_CONCURRENT_DOWNLOADS: usize = 2;
/// How long a reduced size limit applies after the last 403. It exceeds the longest backoff of a task.
const SIZE_LIMIT_TTL: Duration = Duration::from_mins(2);

/// Submits deferred requests, and spawns a poller for each job that this worker owns.
pub struct Coordinator {
    context: Arc<MessageBatchContext>,
    /// Notified when a task of this worker defers its model request.
    request_deferred: Arc<Notify>,
    stopping: CancellationToken,
    download_permits: Arc<Semaphore>,
    pollers: BTreeMap<MessageBatchJobId, AbortOnDropHandle<()>>,
    /// Bisects the requests of a batch whose Message Batch got a 403, to isolate the request that causes it.
    size_limits: BTreeMap<BatchId, SizeLimit>,
    /// The delay before the next round, after a submission failed.
    backoff: Duration,
}

struct SizeLimit {
    max_requests: usize,
    expires_at: Instant,
}

impl Coordinator {
    pub fn new(context: Arc<MessageBatchContext>, request_deferred: Arc<Notify>, stopping: CancellationToken) -> Self {
        Self {
            context,
            request_deferred,
            stopping,
            download_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_DOWNLOADS)),
            pollers: BTreeMap::new(),
            size_limits: BTreeMap::new(),
            backoff: Duration::ZERO,
        }
    }

    /// Returns once the worker is stopping. Its jobs need no handover, since they are all in the store.
    pub async fn run_until_stopped(mut self, drain_expired: &CancellationToken) {
        if self.context.provider.get_batch_client().is_none() {
            return;
        }
        while self.stopping.run_until_cancelled(self.wait_for_requests()).await.is_some() {
            // A submission in progress may finish during the drain, so that the next worker need not reconcile it.
            if let Some(Err(error)) = drain_expired.run_until_cancelled(Box::pin(self.run_round())).await {
                tracing::warn!("cannot submit economy requests: {error}");
            }
        }
    }

    /// Waits until this worker defers a request, or for a third of a lease, to find what other workers left unfinished.
    async fn wait_for_requests(&self) {
        sleep(self.backoff).await;
        let deferred = &self.request_deferred;
        if timeout(self.context.get_lease() / 3, deferred.notified()).await.is_ok() {
            let deadline = Instant::now() + MAX_DEBOUNCE_DURATION;
            while Instant::now() < deadline && timeout(DEBOUNCE_INTERVAL, deferred.notified()).await.is_ok() {}
        }
    }

    async fn run_round(&mut self) -> store::Result<()> {
        let previous_backoff = std::mem::take(&mut self.backoff);
        self.pollers.retain(|_, poller| !poller.is_finished());
        self.size_limits.retain(|_, limit| limit.expires_at > Instant::now());
        let first_member_ranges =
            [keys::MESSAGE_BATCH_JOBS, keys::DEFERRED].map(|index| IndexRange::from_index(index).scan_first(1));
        if self.context.repository.store.scan_indexes(&first_member_ranges).await?.iter().all(Vec::is_empty) {
            return Ok(());
        }
        // Submits one job per batch in round-robin order, for as long as any batch fills its job.
        let mut has_more = true;
        while std::mem::take(&mut has_more) {
            self.adopt_jobs().await?;
            let mut previous_batch = None;
            while !self.stopping.is_cancelled()
                && let Some(batch) = self.find_next_batch(previous_batch).await?
            {
                previous_batch = Some(batch);
                let max_requests =
                    self.size_limits.get(&batch).map_or(submit::MAX_REQUESTS, |limit| limit.max_requests);
                let Some(outcome) = submit::submit_batch(&self.context, batch, max_requests).await? else {
                    self.request_deferred.notify_one();
                    continue;
                };
                outcome.job.into_iter().for_each(|job| self.spawn_poller(job));
                if outcome.error.as_ref().is_some_and(|error| error.kind == ProviderErrorKind::Forbidden) {
                    let max_requests = outcome.request_count.div_ceil(2);
                    self.size_limits
                        .insert(batch, SizeLimit { max_requests, expires_at: Instant::now() + SIZE_LIMIT_TTL });
                } else if let Some(error) = outcome.error {
                    tracing::warn!("the API did not confirm a Message Batch: {error}");
                    self.backoff = error.retry_after.unwrap_or(previous_backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
                    return Ok(());
                } else if let Some(limit) = self.size_limits.get_mut(&batch) {
                    limit.max_requests = (limit.max_requests * 2).min(submit::MAX_REQUESTS);
                }
                has_more |= outcome.is_full;
            }
        }
        Ok(())
    }

    async fn find_next_batch(&self, previous_batch: Option<BatchId>) -> store::Result<Option<BatchId>> {
        let range = previous_batch
            .iter()
            .fold(IndexRange::from_index(keys::DEFERRED), |range, batch| range.start_after(&batch.to_log_id().0));
        let members = self.context.repository.scan_index(range.scan_first(1)).await?;
        Ok(members.first().and_then(|member| keys::parse_task_id(member)?.get_batch_id()))
    }

    async fn adopt_jobs(&mut self) -> store::Result<()> {
        let context = self.context.clone();
        let repository = &context.repository;
        let worker_name = &context.worker_name;
        let jobs = MessageBatchJob::load_all(repository).await?;
        let heartbeats = Heartbeat::load_all(repository).await?;
        for mut job in jobs {
            let is_own_job = job.worker == *worker_name;
            if !self.pollers.contains_key(&job.id)
                && (is_own_job
                    || !heartbeats.contains_key(&job.worker) && job.assign_worker(repository, worker_name).await?)
            {
                self.spawn_poller(job);
            }
        }
        Ok(())
    }

    fn spawn_poller(&mut self, job: MessageBatchJob) {
        let id = job.id;
        let poller = tokio::spawn(poll::poll_batch(self.context.clone(), job, self.download_permits.clone()));
        self.pollers.insert(id, AbortOnDropHandle::new(poller));
    }
}
