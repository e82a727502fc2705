//! Sends one model request, and converts its result to an event.

use crate::model_events::{build_error_event, build_response_event, record_usage_metrics, report_account_error};
use crate::providers::{ModelProvider, Pricing, ProviderErrorKind, ProviderRequest};
use crate::resilience::circuit_breaker::{OutageDetector, RequestFailure};
use std::sync::Arc;
use turno_config::Config;
use turno_core::error_rate::AttemptBuffer;
use turno_core::log_task;
use turno_core::repository::{Notification, Repository};
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_core::task::snapshot::AgentSnapshot;
use turno_core::telemetry::metrics::WORKER_METRICS;
use turno_core::wait_queue::WaitQueueKind;
use turno_types::api::LiveText;
use turno_types::money::Usd;

pub struct ModelRequester {
    pub config: Arc<Config>,
    pub repository: Arc<Repository>,
    pub provider: Arc<dyn ModelProvider>,
    pub outages: Arc<OutageDetector>,
    pub attempts: Arc<AttemptBuffer>,
}

impl ModelRequester {
    /// Requests the task's next turn. The future does not borrow `task`, so that it can be spawned.
    pub fn send_request(
        self: Arc<Self>,
        task: &Task,
        snapshot: Arc<AgentSnapshot>,
        max_tokens: u32,
    ) -> impl Future<Output = Event> + use<> {
        let request = ProviderRequest {
            request_template: snapshot.request_template.clone(),
            max_tokens,
            messages: task.conversation.serialize_messages(&task.calls),
        };
        let task_id = task.id;
        let turn = task.turns.len();
        let reserved_amount = task.reservation.map(|reservation| reservation.amount);
        let prompt_bytes = (request.request_template.as_str().len() + request.messages.len()) as u64;
        let facts = task.facts.clone();
        let retry_reason = task.conversation.get_retry_reason();
        async move {
            let requested_at = self.repository.now();
            let notifications = &self.repository.notifications;
            let pricing = Pricing::new(&self.config, &snapshot);
            // Text is buffered while nobody watches, so that a watcher who joins during the turn receives all of it.
            let mut unpublished_text = String::new();
            let mut offset = 0;
            let mut on_text = |text: &str| {
                unpublished_text.push_str(text);
                if notifications.is_watched(task_id) {
                    let live_text = LiveText { turn, offset, text: std::mem::take(&mut unpublished_text) };
                    offset += live_text.text.len();
                    notifications.publish(Notification::Text(task_id, live_text));
                }
            };
            let result = self.provider.send_request(request, &mut on_text).await;
            let outage_queue = WaitQueueKind::ModelOutage.to_queue(&snapshot.model);
            self.attempts.record_model_request(result.is_ok());
            WORKER_METRICS.record_model_request(
                &facts.agent,
                if result.is_ok() { "ok" } else { "error" },
                self.repository.now().duration_since(requested_at),
            );
            let error = match result {
                Ok(response) => {
                    self.outages.record_success(&outage_queue, requested_at).await;
                    let cost = pricing.price_usage(&response.get_billed_usage());
                    return record_usage_metrics(
                        &facts.agent,
                        build_response_event(response, &snapshot, requested_at, max_tokens, cost),
                    );
                }
                Err(error) => error,
            };
            log_task!(DEBUG, task_id, kind = ?error.kind, "a model request failed");
            match error.kind {
                ProviderErrorKind::Transient => {
                    let failure = RequestFailure {
                        first_failed_at: None,
                        task: task_id,
                        detail: &error.summary,
                        is_authentication: false,
                        is_in_doubt: false,
                    };
                    self.outages.record_failure(&outage_queue, failure).await;
                }
                ProviderErrorKind::Account => self.outages.open_breaker(&outage_queue, &error.summary, false).await,
                ProviderErrorKind::Forbidden
                | ProviderErrorKind::ContextOverflow
                | ProviderErrorKind::InvalidRequest => {}
            }
            let max_cost = reserved_amount.unwrap_or_else(|| pricing.get_max_cost(prompt_bytes, max_tokens.into()));
            let cost = pricing.price_failure(&error.billing, max_cost, prompt_bytes);
            record_usage_metrics(&facts.agent, build_error_event(error, requested_at, cost, retry_reason))
        }
    }

    /// Asks the API for the size of the task's next prompt.
    pub fn count_tokens(
        self: Arc<Self>,
        task: &Task,
        snapshot: Arc<AgentSnapshot>,
    ) -> impl Future<Output = Event> + use<> {
        let request = ProviderRequest {
            request_template: snapshot.request_template.clone(),
            max_tokens: 0,
            messages: task.conversation.serialize_messages(&task.calls),
        };
        async move {
            let requested_at = self.repository.now();
            let error = match self.provider.count_tokens(request).await {
                Ok(prompt_tokens) => return Event::TokensCounted { prompt_tokens },
                Err(error) => error,
            };
            // This route has its own rate limit, so only an account-wide error says anything about messages.
            report_account_error(&self.outages, &snapshot.model, &error).await;
            build_error_event(error, requested_at, Usd(0), None)
        }
    }
}
