//! Parses the API's error responses, and classifies them by whether and when a retry can succeed.

use super::{Billing, ProviderError, ProviderErrorKind};
use crate::resilience::retry_after;
use reqwest::header::HeaderMap;
use reqwest::{Response, StatusCode};
use serde_json::Value;
use std::fmt;
use std::time::Duration;
use turno_config::ConfigError;
use turno_types::text::describe_root_cause;

const MAX_BODY_BYTES: usize = 64 << 10;

const SPEND_LIMIT_CODES: [&str; 3] =
    ["enforced_spend_limit_reached", "contract_spend_limit_reached", "linked_organization_spend_limit_reached"];
/// Prefixes of billing errors that have status 400, like an invalid request.
const BILLING_ERROR_PREFIXES: [&str; 2] = ["You have reached your specified", "Your credit balance is too low"];
/// Values of `error_code` that describe the key, its workspace or its organization, whatever the status.
const ACCOUNT_ERROR_CODES: [&str; 11] = [
    "claude_code_key_creator_not_member",
    "cmek_key_disabled",
    "cmek_key_network_blocked",
    "cmek_not_approved",
    "inference_geo_required",
    "linked_billing_required",
    "linked_organization_billing_unavailable",
    "organization_on_hold",
    "organization_type_not_supported",
    "user_profile_billing_not_authorized",
    "user_profile_not_billable",
];
/// Prefixes of account-wide errors that have status 400 and no `error_code`.
const ACCOUNT_ERROR_PREFIXES: [&str; 2] = ["anthropic-workspace-id", "This organization has been disabled"];
/// Values of `error_code` that the API documents as retryable, whatever the status.
const TRANSIENT_ERROR_CODES: [&str; 3] = ["cmek_context_unavailable", "cmek_key_unreachable", "storage_not_ready"];
/// Two messages of the Anthropic API, and that of llama-server.
const CONTEXT_OVERFLOW_MESSAGES: [&str; 3] =
    ["prompt is too long", "exceed context limit", "exceeds the available context size"];

impl fmt::Display for ProviderError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.server_message {
            Some(server_message) => write!(formatter, "{}, saying: {server_message}", self.summary),
            None => formatter.write_str(&self.summary),
        }
    }
}

impl std::error::Error for ProviderError {}

impl ProviderErrorKind {
    /// Returns an error of this kind for a request that is not billed.
    pub fn with_message(self, summary: impl Into<String>) -> ProviderError {
        ProviderError {
            kind: self,
            summary: summary.into(),
            server_message: None,
            retry_after: None,
            billing: Billing::Free,
        }
    }

    /// Returns an error of this kind for a request that the model may have processed, and so may be billed.
    pub fn with_possible_cost(self, message: impl Into<String>) -> ProviderError {
        ProviderError { billing: Billing::Unknown, ..self.with_message(message) }
    }
}

/// Occurs when the file of a secret has been emptied or removed since startup.
impl From<ConfigError> for ProviderError {
    fn from(error: ConfigError) -> Self {
        ProviderErrorKind::Account.with_message(error.0)
    }
}

/// An error response of the API, or an `error` event in a stream.
pub struct ApiErrorResponse {
    /// `None` inside a stream.
    status: Option<StatusCode>,
    headers: HeaderMap,
    /// Empty when the body is not the API's own, as with a proxy's error page.
    kind: String,
    code: String,
    message: String,
}

impl ApiErrorResponse {
    pub async fn from_response(mut response: Response) -> Self {
        let status = response.status();
        let headers = std::mem::take(response.headers_mut());
        Self {
            status: Some(status),
            headers,
            ..Self::parse(&String::from_utf8_lossy(&read_body_prefix(response).await))
        }
    }

    pub fn parse(body: &str) -> Self {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        let error = json.get("error").unwrap_or(&json);
        let to_text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Self {
            status: None,
            headers: HeaderMap::new(),
            kind: to_text(&error["type"]),
            code: to_text(&error["details"]["error_code"]),
            message: error["message"].as_str().unwrap_or(body.trim()).to_owned(),
        }
    }

    pub fn is_unknown_model(&self, model: &str) -> bool {
        self.kind == "not_found_error" && self.message.contains(model) && !self.message.contains("/models/")
    }

    pub fn is_unsupported_route(&self) -> bool {
        matches!(self.get_status(), 400 | 404 | 405 | 501)
    }

    /// Whether the server may have processed the request despite the error.
    pub fn is_ambiguous(&self) -> bool {
        matches!(self.get_status(), 408 | 500..) && !matches!(self.get_status(), 501 | 529)
    }

    pub fn is_not_found(&self) -> bool {
        self.get_status() == 404
    }

    pub fn is_forbidden(&self) -> bool {
        self.classify_error() == ProviderErrorKind::Forbidden
    }

    /// Whether this is a 400 that matches no known account-wide error, and so may or may not be specific to the request.
    pub fn is_unrecognized_bad_request(&self) -> bool {
        self.get_status() == 400 && self.classify_error() == ProviderErrorKind::InvalidRequest
    }

    pub fn is_same_error(&self, other: &Self) -> bool {
        self.status == other.status && self.code == other.code && self.message == other.message
    }

    /// Whether the error itself states that every request with this key fails.
    pub fn is_account_wide(&self) -> bool {
        matches!(self.get_status(), 401 | 402 | 407) || self.has_account_error_text()
    }

    fn has_account_error_text(&self) -> bool {
        self.is_billing_error()
            || ACCOUNT_ERROR_CODES.contains(&&*self.code)
            || ACCOUNT_ERROR_PREFIXES.iter().any(|prefix| self.message.starts_with(prefix))
    }

    /// A constant hint for `turno status`, which never shows the server's message.
    fn get_hint(&self) -> Option<&'static str> {
        let [workspace_prefix, organization_prefix] = ACCOUNT_ERROR_PREFIXES;
        if self.is_wrong_base_url() {
            Some("(check model.base_url)")
        } else if self.is_billing_error() {
            Some("(the credit balance or a spend limit is used up)")
        } else if self.message.starts_with(workspace_prefix) {
            Some("(check model.workspace_id)")
        } else if self.message.starts_with(organization_prefix) {
            Some("(the organization is disabled)")
        } else {
            None
        }
    }

    /// For an error among the results of a Message Batch, which is not billed.
    pub fn into_batch_error(self) -> ProviderError {
        let hint = self.get_hint().map(|hint| format!(" {hint}")).unwrap_or_default();
        let error = self.classify_error().with_message(format!("the Message Batch answered {}{hint}", self.kind));
        ProviderError { server_message: Some(self.message), ..error }
    }

    fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Returns the HTTP status or, for an `error` event, the status that corresponds to its type.
    fn get_status(&self) -> u16 {
        match (self.status, &*self.kind) {
            (Some(status), _) => status.as_u16(),
            (None, "invalid_request_error") => 400,
            (None, "authentication_error") => 401,
            (None, "billing_error") => 402,
            (None, "permission_error") => 403,
            (None, "not_found_error") => 404,
            (None, "request_too_large") => 413,
            (None, _) => 500,
        }
    }

    /// Whether this is a redirect or an unknown route, either of which would fail every request.
    pub fn is_wrong_base_url(&self) -> bool {
        let is_generic_not_found = self.kind.is_empty() || matches!(&*self.message, "Not Found" | "File Not Found");
        matches!(self.get_status(), 300..400) || matches!(self.get_status(), 404 | 405) && is_generic_not_found
    }

    fn is_billing_error(&self) -> bool {
        SPEND_LIMIT_CODES.contains(&&*self.code)
            || BILLING_ERROR_PREFIXES.iter().any(|prefix| self.message.starts_with(prefix))
    }

    pub fn classify_error(&self) -> ProviderErrorKind {
        match (self.get_status(), self.get_header("x-should-retry")) {
            _ if self.has_account_error_text() || self.is_wrong_base_url() => ProviderErrorKind::Account,
            _ if TRANSIENT_ERROR_CODES.contains(&&*self.code) => ProviderErrorKind::Transient,
            (_, Some("true")) => ProviderErrorKind::Transient,
            _ if self.is_account_wide() => ProviderErrorKind::Account,
            (403, _) => ProviderErrorKind::Forbidden,
            (413, _) => ProviderErrorKind::ContextOverflow,
            _ if CONTEXT_OVERFLOW_MESSAGES.iter().any(|fragment| self.message.contains(fragment)) => {
                ProviderErrorKind::ContextOverflow
            }
            (_, Some("false")) => ProviderErrorKind::InvalidRequest,
            (408 | 409 | 429 | 500.., _) => ProviderErrorKind::Transient,
            _ => ProviderErrorKind::InvalidRequest,
        }
    }

    fn parse_retry_after(&self) -> Option<Duration> {
        let precise_delay = self
            .get_header("retry-after-ms")
            .and_then(|millis| retry_after::from_seconds(millis.parse::<f64>().ok()? / 1000.0));
        precise_delay.or_else(|| retry_after::parse(self.get_header("retry-after")?))
    }
}

impl From<ApiErrorResponse> for ProviderError {
    fn from(api_error: ApiErrorResponse) -> Self {
        let mut summary = match api_error.status {
            Some(status) => format!("the model's API answered {}", status.as_u16()),
            None => "the model's stream ended with".to_owned(),
        };
        let request_id = api_error.get_header("request-id").map(|id| format!("(request {id})"));
        let details = [Some(&*api_error.kind), Some(&*api_error.code), request_id.as_deref(), api_error.get_hint()];
        summary
            .extend(details.into_iter().flatten().filter(|detail| !detail.is_empty()).flat_map(|detail| [" ", detail]));
        Self {
            kind: api_error.classify_error(),
            summary,
            retry_after: api_error.parse_retry_after(),
            server_message: Some(api_error.message).filter(|message| !message.is_empty()),
            billing: Billing::Free,
        }
    }
}

/// Reads about `MAX_BODY_BYTES` of the body at most. A connection error ends the read and is not reported.
pub async fn read_body_prefix(mut response: Response) -> Vec<u8> {
    let mut body = Vec::new();
    while body.len() < MAX_BODY_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    body
}

pub fn describe_transport_error(error: reqwest::Error) -> String {
    describe_root_cause(&error.without_url())
}
