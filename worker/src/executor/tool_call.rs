//! Sends one tool call, and converts its result to an event.

use crate::resilience::bulkhead::Bulkhead;
use crate::resilience::circuit_breaker::{OutageDetector, RequestFailure};
use crate::tools::{Invocation, ToolExecutor};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use turno_config::Config;
use turno_core::error_rate::AttemptBuffer;
use turno_core::log_task;
use turno_core::repository::Repository;
use turno_core::task::event::{Event, FailureScope};
use turno_core::task::{SEND_DEADLINE, Task};
use turno_core::telemetry::log::acquire_log_permit;
use turno_core::telemetry::metrics::WORKER_METRICS;
use turno_core::wait_queue::{WaitQueue, WaitQueueKind};
use turno_types::id::TaskId;
use turno_types::time::Time;
use turno_types::tool::{Effect, RetryAfter, ToolError, ToolErrorKind};

pub struct ToolCaller {
    pub config: Arc<Config>,
    pub repository: Arc<Repository>,
    pub tools: Arc<dyn ToolExecutor>,
    pub bulkhead: Arc<Bulkhead>,
    pub outages: Arc<OutageDetector>,
    pub attempts: Arc<AttemptBuffer>,
}

impl ToolCaller {
    /// Sends the call at `index`, whose start is committed. `commit_started_at` precedes that commit, and the planner
    /// chose the call at `planned_at`.
    pub fn send_call(
        self: Arc<Self>,
        task: &Task,
        index: u32,
        commit_started_at: Instant,
        planned_at: Time,
    ) -> impl Future<Output = Event> + use<> {
        let call = &task.calls[index as usize];
        let (started_at, start) = call.start.as_ref().expect("the call has started");
        let attempt = call.attempt_count;
        let sent = SentCall {
            task: task.id,
            queue: WaitQueueKind::ToolOutage.to_queue(&call.tool),
            effect: start.effect,
            started_at: *started_at,
            first_failed_at: call.first_failed_at,
        };
        let invocation = Invocation {
            tool: call.tool.to_string(),
            effect: start.effect,
            scope: task.build_scope(index, *started_at, self.config.get_tool_names()),
            traceparent: task.format_traceparent(index),
            timeout: Duration::from_millis(start.timeout_ms),
            // Nothing depends on when a read is sent, unless a limit counts it.
            send_deadline: (start.effect != Effect::Read || !start.charges.is_empty())
                .then_some(commit_started_at + SEND_DEADLINE),
        };
        async move {
            let to_event = |error, scope| Event::CallFailed { call: index, attempt, error, scope };
            if invocation.send_deadline.is_some_and(|deadline| Instant::now() > deadline) {
                let elapsed = commit_started_at.elapsed();
                let message =
                    format!("request not sent: committing the start took {elapsed:.0?} (limit {SEND_DEADLINE:?})");
                return to_event(ToolErrorKind::NotSent.with_message(message), None);
            }
            if self.outages.has_tripped_since(&sent.queue, planned_at) {
                let error = ToolErrorKind::NotSent.with_message("request not sent: the tool's circuit breaker opened");
                return to_event(error, Some(FailureScope::Receiver));
            }
            let result = self.tools.call_tool(invocation).await;
            let tool = &sent.queue.resource;
            let label = result.as_ref().map_or_else(|error| error.kind.into(), |_| "ok");
            WORKER_METRICS.record_tool_call(tool, label, self.repository.now().duration_since(sent.started_at));
            log_task!(DEBUG, sent.task, %tool, attempt, result = label, "a call ended");
            match result {
                Ok(output) => {
                    self.attempts.record_tool_call(tool, true);
                    self.record_response(&sent).await;
                    Event::CallSucceeded { call: index, attempt, output }
                }
                Err(error) => {
                    let scope = Box::pin(self.record_error(&sent, &error)).await;
                    to_event(error, scope)
                }
            }
        }
    }

    async fn record_response(&self, sent: &SentCall) {
        self.bulkhead.record_success(&sent.queue.resource);
        self.outages.record_success(&sent.queue, sent.started_at).await;
    }

    async fn record_error(&self, sent: &SentCall, error: &ToolError) -> Option<FailureScope> {
        let tool = &sent.queue.resource;
        // A missed send deadline or an expired token says nothing about the tool.
        if error.retry_after == Some(RetryAfter::Immediate) {
            return None;
        }
        self.attempts.record_tool_call(tool, false);
        let symptom = match error.kind {
            ToolErrorKind::Rejected | ToolErrorKind::Failed | ToolErrorKind::Deferred => {
                self.record_response(sent).await;
                return None;
            }
            ToolErrorKind::Unauthorized => "does not accept its credentials",
            ToolErrorKind::NotSent | ToolErrorKind::RateLimited => "is unreachable or overloaded",
            ToolErrorKind::Unknown | ToolErrorKind::Indeterminate => {
                self.bulkhead.record_unknown_outcome(tool);
                if acquire_log_permit("unknown outcome").is_some() {
                    log_task!(WARN, sent.task, %tool, "a call's outcome is unknown");
                }
                "fails with server errors, timeouts or broken connections"
            }
        };
        let failure = RequestFailure {
            first_failed_at: sent.first_failed_at,
            task: sent.task,
            detail: &format!("{tool} {symptom}"),
            is_authentication: error.kind == ToolErrorKind::Unauthorized,
            is_in_doubt: error.kind.needs_decision(sent.effect),
        };
        self.outages.record_failure(&sent.queue, failure).await
    }
}

/// What the circuit breaker and the bulkhead need to know about a call.
struct SentCall {
    task: TaskId,
    queue: WaitQueue,
    effect: Effect,
    started_at: Time,
    first_failed_at: Option<Time>,
}
