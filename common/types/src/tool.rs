//! Tool definitions, effects, outputs and errors.

use crate::json::Json;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ToolDefinition {
    pub name: String,
    pub description: String,
    pub input_schema: Json,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    schemars::JsonSchema,
    utoipa::ToSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Effect {
    /// Changes nothing, so it may be repeated.
    Read,
    /// Changes something once, however often it is sent with the same `Idempotency-Key`.
    Idempotent,
    /// Changes something each time. When its outcome is unknown, a person decides.
    #[default]
    Write,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolOutput {
    pub text: Arc<str>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
}

impl<T: Into<Arc<str>>> From<T> for ToolOutput {
    fn from(text: T) -> Self {
        Self { text: text.into(), images: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub media_type: String,
    /// In base64.
    pub data: Arc<str>,
}

/// A call that did not succeed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ToolError {
    pub kind: ToolErrorKind,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<RetryAfter>,
}

/// When to retry a failed call, in place of the default backoff. Stored as a duration, which is zero for `Immediate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Duration", into = "Duration")]
pub enum RetryAfter {
    /// The cause was local and has passed, such as a missed send deadline or an expired access token. The failure does
    /// not count towards the tool's error rate or circuit breaker.
    Immediate,
    /// The delay that the receiver requested.
    Delay(Duration),
}

impl From<Duration> for RetryAfter {
    fn from(delay: Duration) -> Self {
        if delay.is_zero() { Self::Immediate } else { Self::Delay(delay) }
    }
}

impl From<RetryAfter> for Duration {
    fn from(retry_after: RetryAfter) -> Self {
        match retry_after {
            RetryAfter::Immediate => Self::ZERO,
            RetryAfter::Delay(delay) => delay,
        }
    }
}

/// Classifies a failure by what is known of its side effect. A tool that cannot tell returns `Unknown`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ToolErrorKind {
    /// The request was certainly not sent: a refused connection, or a missed send deadline.
    #[serde(rename = "unsent")]
    #[strum(serialize = "unsent")]
    NotSent,
    /// The receiver did nothing and requests a delay: 429.
    #[serde(rename = "busy")]
    #[strum(serialize = "busy")]
    RateLimited,
    /// The receiver did nothing because it does not accept our credentials: 401.
    Unauthorized,
    /// A permanent rejection that certainly changed nothing: another 4xx, or a statement that was rolled back.
    #[serde(rename = "refused")]
    #[strum(serialize = "refused")]
    Rejected,
    /// It ran and reported a failure, perhaps after changing something: an exit status, an MCP `isError`.
    Failed,
    /// The outcome is unknown: a timeout, a broken connection, a 5xx, or a crash.
    Unknown,
    /// The receiver did nothing and asks to retry this particular request later: an SMTP 4xx for one recipient.
    Deferred,
    /// The outcome is unknown and a retry would get the same response: a stored 500 with `Stripe-Should-Retry: false`.
    Indeterminate,
}

impl ToolErrorKind {
    pub fn with_message(self, message: impl ToString) -> ToolError {
        ToolError { kind: self, message: message.to_string(), retry_after: None }
    }

    pub fn had_no_effect(self) -> bool {
        self != Self::Failed && !self.is_outcome_unknown()
    }

    pub fn is_outcome_unknown(self) -> bool {
        matches!(self, Self::Unknown | Self::Indeterminate)
    }

    /// Returns whether a call with `effect` that fails this way becomes an in-doubt write.
    pub fn needs_decision(self, effect: Effect) -> bool {
        match effect {
            Effect::Read => false,
            Effect::Idempotent => self == Self::Indeterminate,
            Effect::Write => self.is_outcome_unknown(),
        }
    }
}
