//! API types of reviews and decisions.

use super::{Message, Problem};
use crate::id::{BatchId, CallId, ReviewId, TaskId};
use crate::json::Json;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};

define_enum! {
    pub enum ReviewKind { Approval, Doubt }
}

define_enum! {
    /// `approve` or `reject` decides an approval. `done`, `failed` or `retry` decides an in-doubt write (`doubt`).
    pub enum Verdict { Approve, Reject, Done, Failed, Retry }
}

/// An open review: an approval request or an in-doubt write.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    pub id: ReviewId,
    pub kind: ReviewKind,
    pub task: TaskId,
    pub agent: String,
    pub batch: Option<BatchId>,
    pub submitter: String,
    pub tool: String,
    /// The exact input that will run or, for an in-doubt write, that was sent.
    pub input: Json,
    pub summary: Option<String>,
    /// The reason why a decision is needed.
    pub why: String,
    /// The task's prompt, or the latest reply to it.
    #[schema(value_type = String)]
    pub prompt: Arc<str>,
    /// The whole conversation up to this request, oldest first.
    pub messages: Vec<Message>,
    /// The role that a reviewer must have.
    pub role: String,
    /// The number of distinct approvers required.
    pub approvers: u32,
    pub signed_by: Vec<String>,
    pub idempotency_key: CallId,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// For an in-doubt write, when the call was sent.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub sent_at: Option<Timestamp>,
    /// For an in-doubt write, the time until which the call may be in flight. Before it, only `done` is accepted.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub settles_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ApprovalFilter {
    pub kind: Option<ReviewKind>,
    pub tool: Option<String>,
    pub agent: Option<String>,
    pub batch: Option<BatchId>,
    pub task: Option<TaskId>,
    /// Only requests that have waited at least this many seconds.
    #[param(format = "uint64")]
    pub older_than: Option<u64>,
    /// The default is 100.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
    pub after: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Decision {
    pub verdict: Verdict,
    /// With `approve`: the input to run instead.
    #[schema(value_type = Value, required = false)]
    pub input: Option<Json>,
    /// With `reject` or `failed`, the model reads it.
    pub reason: Option<String>,
    /// With `done`: the result to give the model, as text or JSON.
    #[schema(value_type = Value, required = false)]
    pub result: Option<Json>,
    /// An idempotency key. Repeating the decision with the same key succeeds and changes nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

/// One verdict on up to 1000 requests.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Decisions {
    pub ids: Vec<ReviewId>,
    pub verdict: Verdict,
    pub reason: Option<String>,
    /// An idempotency key. Repeating the decision with the same key succeeds and changes nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Decided {
    pub id: ReviewId,
    pub verdict: Verdict,
    /// The review that remains open because the call needs more approvals. After an edit it has a new id.
    pub open: Option<ReviewId>,
    /// In the response to several decisions, why this one was not applied.
    pub problem: Option<Problem>,
}
