//! Classifies an HTTP response that is not a 2xx, by its status and headers.

use super::response::DecodedResponse;
use crate::resilience::retry_after;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use turno_types::tool::{Effect, RetryAfter, ToolError, ToolErrorKind};

/// Stripe sets it to `false` on a stored result, which it replays for every request with the same idempotency key.
const STRIPE_SHOULD_RETRY: &str = "stripe-should-retry";

pub fn convert_error_response(response: DecodedResponse, effect: Effect) -> ToolError {
    let DecodedResponse { status, headers, body, .. } = response;
    let kind = classify_status(status.as_u16(), &headers, effect);
    let notice = if status.is_redirection() { ", which is not followed; point `url` at its target" } else { "" };
    let message = format!("HTTP {status}{notice}\n{}", body.into_error_text());
    ToolError { retry_after: parse_retry_after(&headers), ..kind.with_message(message.trim_end()) }
}

pub fn parse_retry_after(headers: &HeaderMap) -> Option<RetryAfter> {
    retry_after::parse(headers.get(RETRY_AFTER)?.to_str().ok()?).map(RetryAfter::Delay)
}

pub fn classify_status(status: u16, headers: &HeaderMap, effect: Effect) -> ToolErrorKind {
    let has_retry_after = headers.contains_key(RETRY_AFTER);
    let should_retry = headers.get(STRIPE_SHOULD_RETRY).and_then(|value| value.to_str().ok()?.parse::<bool>().ok());
    match (status, should_retry) {
        (401, _) => ToolErrorKind::Unauthorized,
        (408 | 425 | 429, _) => ToolErrorKind::RateLimited,
        // GitHub, among others, throttles this way.
        (403, _) if has_retry_after => ToolErrorKind::RateLimited,
        (400..500, Some(true)) => ToolErrorKind::Deferred,
        // For an idempotent call, 409 means that an earlier request with its key is still running.
        (409, None) if effect == Effect::Idempotent || has_retry_after => ToolErrorKind::Deferred,
        (400..500, _) => ToolErrorKind::Rejected,
        // Many servers redirect a write after they have executed it.
        (300..400, _) if effect == Effect::Read => ToolErrorKind::Rejected,
        (_, Some(false)) => ToolErrorKind::Indeterminate,
        _ => ToolErrorKind::Unknown,
    }
}
