//! The worker: claims tasks, sends their model requests and calls their tools. It serves no API.

mod executor;
mod message_batches;
mod model_events;
pub mod providers;
mod redaction;
pub mod resilience;
pub mod tools;

use executor::{ClaimLoop, ExecutorContext, ModelRequester, SnapshotCache, ToolCaller};
use futures_util::future::join;
use message_batches::{Coordinator, MessageBatchContext};
use providers::ModelProvider;
use resilience::bulkhead::Bulkhead;
use resilience::circuit_breaker::OutageDetector;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tools::ToolExecutor;
use turno_config::Config;
use turno_core::error_rate::AttemptBuffer;
use turno_core::repository::Repository;
use turno_core::repository::heartbeat::Heartbeat;
use turno_core::telemetry::metrics::WORKER_METRICS;
use turno_store::queue::Queue;

/// Wires up and runs the services of one worker, publishes its heartbeat, and drains it on shutdown.
pub struct Worker {
    name: String,
    config: Arc<Config>,
    repository: Arc<Repository>,
    claim_loop: ClaimLoop,
    message_batch_context: Arc<MessageBatchContext>,
    request_deferred: Arc<Notify>,
    bulkhead: Arc<Bulkhead>,
    outages: Arc<OutageDetector>,
    attempts: Arc<AttemptBuffer>,
    stopping: CancellationToken,
    /// Cancelled `worker.drain` after `stopping`.
    drain_expired: CancellationToken,
}

impl Worker {
    pub fn new(
        config: Arc<Config>,
        repository: Arc<Repository>,
        queue: Arc<dyn Queue>,
        provider: Arc<dyn ModelProvider>,
        tools: Arc<dyn ToolExecutor>,
        stopping: CancellationToken,
    ) -> Arc<Self> {
        let slot_count = config.worker.concurrency as usize;
        WORKER_METRICS.slot_count.set(slot_count as i64);
        let name = format!("worker:{}", &repository.generate_id_prefix().to_string()[12..]);
        let bulkhead = Bulkhead::new(slot_count, config.tools.len() > 1 || !config.mcp.is_empty());
        let outages = Arc::new(OutageDetector::new(repository.clone()));
        let attempts = Arc::new(AttemptBuffer::default());
        let request_deferred = Arc::new(Notify::new());
        let drain_expired = CancellationToken::new();

        let model_requester = Arc::new(ModelRequester {
            config: config.clone(),
            repository: repository.clone(),
            provider: provider.clone(),
            outages: outages.clone(),
            attempts: attempts.clone(),
        });
        let tool_caller = Arc::new(ToolCaller {
            config: config.clone(),
            repository: repository.clone(),
            tools: tools.clone(),
            bulkhead: bulkhead.clone(),
            outages: outages.clone(),
            attempts: attempts.clone(),
        });
        let context = Arc::new(ExecutorContext {
            worker_name: name.clone(),
            config: config.clone(),
            repository: repository.clone(),
            model_requester,
            tool_caller,
            snapshots: SnapshotCache::new(config.clone(), repository.clone(), tools),
            bulkhead: bulkhead.clone(),
            claim_count: AtomicU64::new(0),
            request_deferred: request_deferred.clone(),
            stopping: stopping.clone(),
            drain_expired: drain_expired.clone(),
        });
        let claim_loop = ClaimLoop { queue, slots: Semaphore::new(slot_count).into(), context };
        let message_batch_context = Arc::new(MessageBatchContext {
            worker_name: name.clone(),
            config: config.clone(),
            repository: repository.clone(),
            provider,
            outages: outages.clone(),
            attempts: attempts.clone(),
        });
        Arc::new(Self {
            name,
            config,
            repository,
            claim_loop,
            message_batch_context,
            request_deferred,
            bulkhead,
            outages,
            attempts,
            stopping,
            drain_expired,
        })
    }

    /// Executes tasks until `stopping` is cancelled, then awaits the in-flight requests and releases its tasks.
    pub async fn run_until_stopped(self: Arc<Self>) {
        let coordinator =
            Coordinator::new(self.message_batch_context.clone(), self.request_deferred.clone(), self.stopping.clone());
        tokio::select! {
            biased;
            _ = join(self.claim_loop.run_until_stopped(), coordinator.run_until_stopped(&self.drain_expired)) => {
                self.repository.flush_attempts(&self.attempts).await;
                _ = Heartbeat::publish(&self.repository, &self.name, None).await;
            }
            never = self.repository.flush_attempts_periodically(&self.attempts) => match never {},
            never = self.publish_heartbeats() => match never {},
            () = self.await_shutdown_timeout() => {
                tracing::error!("shutdown timed out before all tasks were released; their leases will expire");
            }
        }
    }

    async fn publish_heartbeats(&self) -> Infallible {
        let lease = self.config.worker.lease;
        let concurrency = self.config.worker.concurrency;
        let mut sequence = 0;
        loop {
            sequence += 1;
            let busy_slot_count = concurrency - self.claim_loop.slots.available_permits() as u32;
            WORKER_METRICS.busy_slot_count.set(busy_slot_count.into());
            let slot_count = if self.stopping.is_cancelled() { 0 } else { concurrency };
            let heartbeat = Heartbeat {
                sequence,
                lease,
                slot_count,
                busy_slot_count,
                tool_capacities: self.bulkhead.list_capacities(),
                last_successes: self.outages.list_last_successes(),
            };
            let result = Heartbeat::publish(&self.repository, &self.name, Some(&heartbeat)).await;
            sleep(Duration::from_millis(50)).await;
            if result.is_ok() {
                _ = timeout(lease / 5, self.bulkhead.capacity_changed.notified()).await;
            }
        }
    }

    /// Cancels `drain_expired` when the drain period ends. Returns after every write must have timed out, so the caller
    /// observes the return only if the store is unavailable.
    async fn await_shutdown_timeout(&self) {
        self.stopping.cancelled().await;
        sleep(self.config.worker.drain).await;
        self.drain_expired.cancel();
        let max_tool_timeout = self.config.tools.values().map(|tool| tool.timeout).max().unwrap_or_default();
        sleep(max_tool_timeout.max(Duration::from_secs(30)) + Duration::from_secs(5)).await;
    }
}
