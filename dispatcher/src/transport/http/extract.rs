//! Request extractors whose rejections are problem responses.

use crate::Dispatcher;
use crate::auth::Caller;
use crate::consumers::spans::parse_traceparent;
use crate::services::{RequestContext, Result, ServiceError};
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use std::sync::Arc;
use turno_types::api::Problem;
use turno_types::json::replace_lone_surrogates;

impl IntoResponse for ServiceError {
    fn into_response(self) -> Response {
        if let Self::Internal(error) = &self {
            tracing::error!("{error}");
        }
        let mut response = build_problem_response(self.to_problem());
        let extra_header = match self {
            Self::Unauthenticated(_) => Some((header::WWW_AUTHENTICATE, "Bearer")),
            Self::Unavailable(_) => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(extra_header.map(|(name, value)| (name, header::HeaderValue::from_static(value))));
        response
    }
}

pub fn build_problem_response(problem: Problem) -> Response {
    let status = StatusCode::from_u16(problem.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    (status, [(header::CONTENT_TYPE, "application/problem+json")], axum::Json(problem)).into_response()
}

impl FromRequestParts<Arc<Dispatcher>> for Caller {
    type Rejection = ServiceError;

    async fn from_request_parts(parts: &mut Parts, dispatcher: &Arc<Dispatcher>) -> Result<Self> {
        // The dashboard has already authenticated the caller by their session.
        if let Some(caller) = parts.extensions.get::<Self>() {
            return Ok(caller.clone());
        }
        authenticate_token(dispatcher, &parts.headers)
    }
}

pub fn authenticate_token(dispatcher: &Dispatcher, headers: &HeaderMap) -> Result<Caller> {
    let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, token)) = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
        return Err(ServiceError::Unauthenticated("send a user's token as `Authorization: Bearer TOKEN`".into()));
    };
    let caller = dispatcher.users.find_by_token(token.trim());
    caller.ok_or_else(|| ServiceError::Unauthenticated("the token is not that of any user".into()))
}

impl FromRequestParts<Arc<Dispatcher>> for RequestContext {
    type Rejection = ServiceError;

    async fn from_request_parts(parts: &mut Parts, dispatcher: &Arc<Dispatcher>) -> Result<Self> {
        // Every task stores it, so nothing longer than version 00 is taken.
        let is_valid = |text: &&str| text.len() == 55 && parse_traceparent(text).is_some();
        let traceparent = parts.headers.get("traceparent").and_then(|value| value.to_str().ok()).filter(is_valid);
        let traceparent = traceparent.map(String::from);
        Ok(Self { caller: Caller::from_request_parts(parts, dispatcher).await?, traceparent })
    }
}

/// The path parameters. A malformed one gives 404.
pub struct PathParams<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for PathParams<T> {
    type Rejection = ServiceError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(value)| Self(value))
            .map_err(|error| ServiceError::NotFound(error.body_text().replace("Invalid URL: ", "")))
    }
}

pub struct QueryParams<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for QueryParams<T> {
    type Rejection = ServiceError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(value)| Self(value))
            .map_err(|error| ServiceError::InvalidRequest(error.body_text()))
    }
}

/// A JSON body. The content type is ignored, since `curl -d` sends a form type. An empty or null body is the empty
/// object.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = ServiceError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let bytes = Bytes::from_request(request, state).await.map_err(|error| match error.status() {
            StatusCode::PAYLOAD_TOO_LARGE => ServiceError::TooLarge(format!(
                "the body is larger than the limit of {} MiB; upload a large batch as a file",
                super::MAX_BODY_BYTES >> 20
            )),
            _ => ServiceError::InvalidRequest(error.body_text()),
        })?;
        let json = if matches!(bytes.trim_ascii(), b"" | b"null") { b"{}" } else { &bytes[..] };
        // Serde would take an array for a struct, field by field.
        if json.trim_ascii_start().first() != Some(&b'{') {
            return Err(ServiceError::InvalidRequest("the body must be a JSON object".into()));
        }
        let json = str::from_utf8(json)
            .map_err(|error| ServiceError::InvalidRequest(format!("the body is not UTF-8: {error}")))?;
        serde_json::from_str(&replace_lone_surrogates(json))
            .map(Self)
            .map_err(|error| ServiceError::InvalidRequest(format!("the body is not as expected: {error}")))
    }
}
