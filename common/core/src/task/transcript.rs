//! The turns and messages that a task keeps for display.

use std::sync::Arc;
use turno_types::api::Role;
use turno_types::money::{Usage, Usd};
use turno_types::time::Time;

/// One model request that got a response or was billed.
#[derive(Clone, Debug)]
pub struct Turn {
    pub text: String,
    pub stop_reason: Option<String>,
    pub usage: Usage,
    pub cost: Usd,
    /// Whether `cost` is an upper bound, because the request ended without a final usage report.
    pub cost_is_estimate: bool,
    /// When the request ended.
    pub time: Time,
}

/// The prompt, a reply, or an answer with which the task completed.
#[derive(Clone, Debug)]
pub struct TranscriptMessage {
    pub role: Role,
    pub text: Arc<str>,
    pub time: Time,
}
