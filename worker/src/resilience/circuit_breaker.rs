//! Decides from this worker's results when a tool or a model has an outage, and opens or closes its circuit breaker.

use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use turno_core::circuit_breaker::{CircuitBreaker, CircuitBreakers};
use turno_core::repository::Repository;
use turno_core::repository::heartbeat::Heartbeat;
use turno_core::task::event::FailureScope;
use turno_core::wait_queue::WaitQueue;
use turno_types::id::TaskId;
use turno_types::time::Time;

/// One task can fail because of its own input. Failures of this many tasks with no success in between are an outage.
const FAILING_TASK_THRESHOLD: usize = 5;
/// A success this recent shows that the credentials are valid, so a rejection of them is specific to its request.
const RECENT_SUCCESS_WINDOW: Duration = Duration::from_mins(1);

pub struct OutageDetector {
    repository: Arc<Repository>,
    /// By the wait queue of the tool or model.
    histories: Mutex<BTreeMap<WaitQueue, History>>,
}

#[derive(Default)]
struct History {
    /// When the latest request that succeeded was sent.
    last_success_at: Option<Time>,
    /// When this worker last decided to open the breaker.
    tripped_at: Option<Time>,
    /// The tasks that failed since the last success.
    failing_tasks: BTreeSet<TaskId>,
}

/// A request that failed in a way that could be an outage.
pub struct RequestFailure<'a> {
    pub task: TaskId,
    /// When the same call first failed, if this is a later attempt.
    pub first_failed_at: Option<Time>,
    /// Shown in `status`. It must contain no text from the receiver.
    pub detail: &'a str,
    /// Whether the receiver rejected the credentials.
    pub is_authentication: bool,
    /// Whether the call became an in-doubt write.
    pub is_in_doubt: bool,
}

impl OutageDetector {
    pub fn new(repository: Arc<Repository>) -> Self {
        Self { repository, histories: Mutex::default() }
    }

    /// Records that the receiver answered a request that was sent at `sent_at`.
    pub async fn record_success(&self, queue: &WaitQueue, sent_at: Time) {
        self.update_history(queue, |history| {
            history.last_success_at = history.last_success_at.max(Some(sent_at));
            history.failing_tasks.clear();
        });
        let close = |breakers: &mut CircuitBreakers| {
            breakers.0.retain(|other, breaker| other != queue || breaker.opened_at > sent_at);
        };
        if self.repository.get_circuit_breakers().await.is_ok_and(|breakers| breakers.0.contains_key(queue))
            && self.update_breakers(close).await
        {
            tracing::info!("{} responds again; its circuit breaker is closed", queue.resource);
        }
    }

    /// Returns what the failure is attributed to, or `None` if that is not known yet.
    pub async fn record_failure(&self, queue: &WaitQueue, failure: RequestFailure<'_>) -> Option<FailureScope> {
        if let Some(first_failed_at) = failure.first_failed_at
            && self.has_success(queue, |sent_at| sent_at > first_failed_at).await
        {
            return Some(FailureScope::Request);
        }
        let (is_repeat, is_threshold_reached) = self.update_history(queue, |history| {
            let is_repeat = !history.failing_tasks.insert(failure.task);
            let is_threshold_reached = history.failing_tasks.len() >= FAILING_TASK_THRESHOLD;
            if is_threshold_reached {
                history.tripped_at = Some(self.repository.now());
                // The count restarts, because another worker may observe the recovery.
                history.failing_tasks.clear();
            }
            (is_repeat, is_threshold_reached)
        });
        let is_outage = is_threshold_reached
            || self.repository.get_circuit_breakers().await.is_ok_and(|breakers| breakers.0.contains_key(queue));
        if !is_outage {
            if !failure.is_authentication {
                return None;
            }
            if self
                .has_success(queue, |sent_at| self.repository.now().duration_since(sent_at) < RECENT_SUCCESS_WINDOW)
                .await
            {
                return Some(FailureScope::Request);
            }
            // With little traffic, one task that keeps being rejected is the only evidence of invalid credentials.
            if !is_repeat {
                return None;
            }
        }
        self.open_breaker(queue, failure.detail, failure.is_in_doubt).await;
        Some(FailureScope::Receiver)
    }

    /// Opens the breaker at once, for a failure that is known to affect every request.
    pub async fn open_breaker(&self, queue: &WaitQueue, detail: &str, has_unsafe_probes: bool) {
        let open = |breakers: &mut CircuitBreakers| {
            let breaker = breakers.0.entry(queue.clone()).or_insert_with(|| CircuitBreaker {
                opened_at: self.repository.now(),
                detail: detail.into(),
                has_unsafe_probes,
                is_half_open: false,
            });
            breaker.is_half_open = false;
            if has_unsafe_probes && !breaker.has_unsafe_probes {
                breaker.has_unsafe_probes = true;
                breaker.detail = detail.into();
            }
        };
        if self.update_breakers(open).await {
            tracing::warn!("{} is failing, so its circuit breaker is open; see `turno status`", queue.resource);
        }
    }

    /// Returns whether this worker detected an outage after `time`.
    pub fn has_tripped_since(&self, queue: &WaitQueue, time: Time) -> bool {
        self.histories.lock().get(queue).is_some_and(|history| history.tripped_at >= Some(time))
    }

    /// Returns the time of each receiver's latest success, for the heartbeat.
    pub fn list_last_successes(&self) -> BTreeMap<WaitQueue, Time> {
        let histories = self.histories.lock();
        histories.iter().filter_map(|(queue, history)| Some((queue.clone(), history.last_success_at?))).collect()
    }

    /// Returns whether the send time of any worker's latest success satisfies `predicate`.
    async fn has_success(&self, queue: &WaitQueue, predicate: impl Fn(Time) -> bool) -> bool {
        let matches = |successes: &BTreeMap<WaitQueue, Time>| successes.get(queue).copied().is_some_and(&predicate);
        if matches(&self.list_last_successes()) {
            return true;
        }
        let heartbeats = Heartbeat::load_all(&self.repository).await.unwrap_or_default();
        heartbeats.values().any(|heartbeat| matches(&heartbeat.last_successes))
    }

    fn update_history<T>(&self, queue: &WaitQueue, modify: impl FnOnce(&mut History) -> T) -> T {
        modify(self.histories.lock().entry(queue.clone()).or_default())
    }

    /// A store error is only logged, because the next result repeats the update.
    async fn update_breakers(&self, modify: impl Fn(&mut CircuitBreakers)) -> bool {
        let result = Box::pin(self.repository.update_circuit_breakers(modify)).await;
        result.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default()
    }
}
