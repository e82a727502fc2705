//! Converts the result of a model request to a task event, for both streamed requests and Message Batches.

use crate::providers::{Billing, ProviderError, ProviderErrorKind, ProviderResponse};
use crate::resilience::circuit_breaker::OutageDetector;
use turno_core::task::event::{Event, ModelError, ModelResponse};
use turno_core::task::list_unknown_tools;
use turno_core::task::snapshot::AgentSnapshot;
use turno_core::telemetry::metrics::WORKER_METRICS;
use turno_core::wait_queue::WaitQueueKind;
use turno_types::api::Reason;
use turno_types::money::Usd;
use turno_types::time::Time;

/// Opens the circuit breaker of `model` if `error` is account-wide.
pub async fn report_account_error(outages: &OutageDetector, model: &str, error: &ProviderError) {
    if error.kind == ProviderErrorKind::Account {
        outages.open_breaker(&WaitQueueKind::ModelOutage.to_queue(model), &error.summary, false).await;
    }
}

pub fn build_response_event(
    response: ProviderResponse,
    snapshot: &AgentSnapshot,
    requested_at: Time,
    max_tokens: u32,
    cost: Usd,
) -> Event {
    let ProviderResponse { id, content, stop_reason, explanation, usage, .. } = response;
    let tokens = usage.list_counters().map(|(_, tokens)| tokens as u64);
    let unknown_tools = list_unknown_tools(&content, snapshot);
    let response =
        ModelResponse { id, requested_at, max_tokens, content, unknown_tools, stop_reason, explanation, tokens, cost };
    Event::ModelResponded(Box::new(response))
}

/// `retry_reason` is how the previous attempt at this request failed, if it did.
pub fn build_error_event(error: ProviderError, requested_at: Time, cost: Usd, retry_reason: Option<Reason>) -> Event {
    let message = error.to_string();
    let ProviderError { kind, retry_after, billing, .. } = error;
    let reason = match kind {
        ProviderErrorKind::Transient => Reason::Retry,
        ProviderErrorKind::Account => Reason::Model,
        ProviderErrorKind::ContextOverflow => Reason::Context,
        // Retried once, because access may have been restored between the request and the probe that classified it.
        ProviderErrorKind::Forbidden if retry_reason != Some(Reason::Retry) => Reason::Retry,
        ProviderErrorKind::InvalidRequest if retry_reason == Some(Reason::Model) => Reason::Retry,
        ProviderErrorKind::Forbidden | ProviderErrorKind::InvalidRequest => Reason::ModelError,
    };
    let cost_is_estimate = matches!(billing, Billing::AtMost(_) | Billing::Unknown);
    Event::ModelRequestFailed(Box::new(ModelError {
        requested_at,
        message,
        reason,
        retry_after,
        cost,
        cost_is_estimate,
    }))
}

/// Adds the usage and cost in `event` to this process's metrics.
pub fn record_usage_metrics(agent: &str, event: Event) -> Event {
    match &event {
        Event::ModelResponded(response) => WORKER_METRICS.record_usage(agent, response.get_usage(), response.cost),
        Event::ModelRequestFailed(error) => WORKER_METRICS.record_usage(agent, Default::default(), error.cost),
        _ => {}
    }
    event
}
