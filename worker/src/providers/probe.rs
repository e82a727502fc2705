//! Distinguishes an account-wide error from one that is specific to a request, by sending a minimal request that holds
//! no customer text. The result does not depend on how many tasks are running.

use super::api::ApiSession;
use super::error::{ApiErrorResponse, read_body_prefix};
use super::{Billing, ProviderError, ProviderErrorKind, ProviderRequest, stream};
use reqwest::{Method, Response};
use serde_json::json;
use turno_types::json::Json;

/// A probe has no side effect, so it may be resent on a stale connection.
const MAX_RESENDS: u32 = 2;

/// Returns a request for one token, with the parameters in `request_template`.
pub fn build_request(request_template: Json) -> ProviderRequest {
    ProviderRequest { request_template, max_tokens: 1, messages: r#"[{"role":"user","content":"ping"}]"#.into() }
}

fn build_model_request(model: &str) -> ProviderRequest {
    build_request(Json::from_value(&json!({ "model": model })))
}

/// Sends `request` to `count_tokens`, which is not billed.
pub async fn send_count(
    session: &ApiSession<'_>,
    request: ProviderRequest,
) -> Result<Result<Response, ApiErrorResponse>, ProviderError> {
    let url = session.get_url(&["messages", "count_tokens"]);
    session.send_request(Method::POST, &url, Some(request.into_count_body().into()), MAX_RESENDS).await
}

pub async fn send_minimal_count(
    session: &ApiSession<'_>,
    model: &str,
) -> Result<Result<Response, ApiErrorResponse>, ProviderError> {
    send_count(session, build_model_request(model)).await
}

/// Classifies the error response to a request for a message.
pub async fn diagnose_message_error(
    session: &ApiSession<'_>,
    model: &str,
    api_error: ApiErrorResponse,
) -> ProviderError {
    if !api_error.is_forbidden() {
        return diagnose_bad_request(session, model, api_error).await;
    }
    // Permissions can differ by route and by model, so only the same route and model are conclusive.
    let body = build_model_request(model).into_body(false);
    let error = ProviderError::from(api_error);
    match session.send_request(Method::POST, &session.get_url(&["messages"]), Some(body.into()), MAX_RESENDS).await {
        Ok(Ok(response)) => {
            let message = stream::parse_complete_message(&String::from_utf8_lossy(&read_body_prefix(response).await));
            let billing = message.map_or(Billing::Free, |message| Billing::Exact(message.get_billed_usage().into()));
            ProviderError { billing, ..error }
        }
        Ok(Err(probe_error)) if probe_error.is_forbidden() || probe_error.is_account_wide() => {
            ProviderError { kind: ProviderErrorKind::Account, ..error }
        }
        Ok(Err(probe_error)) if probe_error.classify_error() != ProviderErrorKind::Transient => error,
        Ok(Err(_)) | Err(_) => ProviderError { kind: ProviderErrorKind::Transient, ..error },
    }
}

/// Classifies the error response to the creation of a Message Batch.
pub async fn diagnose_batch_error(session: &ApiSession<'_>, model: &str, api_error: ApiErrorResponse) -> ProviderError {
    if !api_error.is_forbidden() {
        return diagnose_bad_request(session, model, api_error).await;
    }
    // A gateway may block either of these routes for a valid key, so one success is enough.
    let listing =
        session.send_request(Method::GET, &session.get_url(&["messages", "batches"]), None, MAX_RESENDS).await;
    let kind = match listing {
        Ok(Ok(_)) => ProviderErrorKind::Forbidden,
        _ if matches!(send_minimal_count(session, model).await, Ok(Ok(_))) => ProviderErrorKind::Forbidden,
        Ok(Err(probe_error)) if probe_error.classify_error() != ProviderErrorKind::Transient => {
            ProviderErrorKind::Account
        }
        Ok(Err(_)) | Err(_) => ProviderErrorKind::Transient,
    };
    ProviderError { kind, ..api_error.into() }
}

/// A 400 is account-wide if a valid request to another route gets the same error.
async fn diagnose_bad_request(session: &ApiSession<'_>, model: &str, api_error: ApiErrorResponse) -> ProviderError {
    if api_error.is_unrecognized_bad_request()
        && let Ok(Err(probe_error)) = send_minimal_count(session, model).await
        && probe_error.is_same_error(&api_error)
    {
        return ProviderError { kind: ProviderErrorKind::Account, ..api_error.into() };
    }
    api_error.into()
}
