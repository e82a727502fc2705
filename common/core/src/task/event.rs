//! The events of a task's journal. They are stored, so variants and fields may be added but never changed.

use crate::stored::{self, is_default};
use crate::task::Tombstone;
use crate::wait_queue::{Permit, WaitQueue};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;
use turno_types::api::{Outcome, Reason, Verdict};
use turno_types::digest::Digest;
use turno_types::id::MessageBatchJobId;
use turno_types::json::Json;
use turno_types::money::{Usage, Usd};
use turno_types::time::Time;
use turno_types::tool::{Effect, ToolError, ToolOutput};

/// `call` is an index in the task's list of calls. The actor and the time are in the entry's envelope.
#[derive(Clone, Debug, Serialize, Deserialize, strum::EnumDiscriminants)]
#[serde(rename_all = "snake_case")]
#[strum_discriminants(name(EventKind), derive(strum::EnumString, strum::IntoStaticStr, strum::VariantArray))]
#[strum_discriminants(strum(serialize_all = "snake_case"))]
pub enum Event {
    Submitted(Box<Submission>),
    /// Its file was submitted again with a key column, so the task takes the key of its row.
    #[serde(rename = "keyed")]
    #[strum_discriminants(strum(serialize = "keyed"))]
    KeyAssigned {
        key: String,
        #[serde(rename = "blinded")]
        key_hash: String,
    },

    /// A worker claimed the task, and is its only executor until it is suspended, its lease expires or it ends.
    /// `number` distinguishes this claim from the worker's others.
    Claimed {
        number: u64,
    },
    /// The worker released its claim. If `wait` is `None`, the task is queued again.
    #[serde(rename = "parked")]
    #[strum_discriminants(strum(serialize = "parked"))]
    Suspended {
        wait: Option<Wait>,
    },
    /// The worker died or panicked.
    #[serde(rename = "abandoned")]
    #[strum_discriminants(strum(serialize = "abandoned"))]
    LeaseExpired {},
    /// The wait is over.
    #[serde(rename = "woken")]
    #[strum_discriminants(strum(serialize = "woken"))]
    WaitEnded {},
    /// The task reached the front of a wait queue and acquired the permit.
    Admitted(Permit),

    #[serde(rename = "pinned")]
    #[strum_discriminants(strum(serialize = "pinned"))]
    SnapshotTaken {
        #[serde(rename = "pin")]
        snapshot: Digest,
    },
    /// The result of `count_tokens` for the next request, or `None` if the server cannot count tokens. Recorded only
    /// if the upper bound on that request's cost exceeds a budget.
    TokensCounted {
        prompt_tokens: Option<u64>,
    },
    /// Reserves the maximum cost of the next model request. Recorded only under a budget.
    #[serde(rename = "reserved")]
    #[strum_discriminants(strum(serialize = "reserved"))]
    BudgetReserved {
        amount: Usd,
        max_tokens: u32,
        daily: bool,
    },
    /// In an `economy` batch, reserves the maximum cost of the next request and releases the claim.
    #[serde(rename = "deferred")]
    #[strum_discriminants(strum(serialize = "deferred"))]
    RequestDeferred {
        amount: Usd,
        max_tokens: u32,
        daily: bool,
    },
    /// The deferred request is about to be sent in a Message Batch. Any worker may record its result.
    #[serde(rename = "posted")]
    #[strum_discriminants(strum(serialize = "posted"))]
    RequestBatched {
        #[serde(rename = "parcel")]
        job: MessageBatchJobId,
    },
    /// The model responded. The response's `tool_use` blocks become proposed calls.
    #[serde(rename = "answered")]
    #[strum_discriminants(strum(serialize = "answered"))]
    ModelResponded(Box<ModelResponse>),
    #[serde(rename = "unanswered")]
    #[strum_discriminants(strum(serialize = "unanswered"))]
    ModelRequestFailed(Box<ModelError>),
    /// The model's answer was empty or violated the output schema, so it is prompted once more.
    #[serde(rename = "nudged")]
    #[strum_discriminants(strum(serialize = "nudged"))]
    Reprompted {
        text: Arc<str>,
    },
    /// The model's last turn was empty, so `text`, from an earlier turn, is its answer.
    AnswerRecovered {
        text: String,
    },

    /// The policy requires approval for a call.
    #[serde(rename = "requested")]
    #[strum_discriminants(strum(serialize = "requested"))]
    ApprovalRequested {
        call: u32,
        #[serde(rename = "question")]
        request: Box<ApprovalRequest>,
    },
    Decided {
        call: u32,
        #[serde(rename = "ruling")]
        decision: Box<DecisionRecord>,
    },
    /// The call will not run. `effect` is absent for a tool that does not exist.
    #[serde(rename = "refused")]
    #[strum_discriminants(strum(serialize = "refused"))]
    CallRefused {
        call: u32,
        #[serde(default, with = "stored::optional_name")]
        effect: Option<Effect>,
        #[serde(with = "stored::name")]
        outcome: Outcome,
        message: String,
        rules: Option<String>,
        /// The index of the earlier call that this one repeats.
        #[serde(default, skip_serializing_if = "is_default")]
        duplicate_of: Option<u32>,
    },
    /// The approval of a user who has since been removed, or has lost the required role, no longer counts.
    ApprovalRevoked {
        call: u32,
        approver: String,
    },
    /// The call is authorized. This event is durable before the request's first byte is sent.
    #[serde(rename = "started")]
    #[strum_discriminants(strum(serialize = "started"))]
    CallStarted {
        call: u32,
        start: Box<CallStart>,
    },
    #[serde(rename = "returned")]
    #[strum_discriminants(strum(serialize = "returned"))]
    CallSucceeded {
        call: u32,
        attempt: u32,
        output: ToolOutput,
    },
    #[serde(rename = "faulted")]
    #[strum_discriminants(strum(serialize = "faulted"))]
    CallFailed {
        call: u32,
        attempt: u32,
        #[serde(rename = "fault")]
        error: ToolError,
        #[serde(default, skip_serializing_if = "is_default")]
        scope: Option<FailureScope>,
    },

    Completed {},
    Failed {
        #[serde(with = "stored::name")]
        reason: Reason,
        detail: String,
    },

    Paused {
        reason: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        key: Option<String>,
    },
    Resumed {
        reason: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        key: Option<String>,
    },
    Cancelled {
        reason: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        key: Option<String>,
    },
    Retried {
        fresh: bool,
        reason: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        key: Option<String>,
    },
    /// A user asked for the next attempt now. It ignores the backoff and an open circuit breaker.
    Expedited {
        reason: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        key: Option<String>,
    },
    Replied {
        text: Arc<str>,
        key: Option<String>,
    },

    /// The store was restored from a backup, so this unstarted write may have run since. If it was authorized, it holds
    /// the charges and the `once` value in `start` until a reviewer confirms that it did not run.
    Restored {
        call: u32,
        start: Option<Box<CallStart>>,
    },
    /// The content of all earlier events was erased.
    Erased {
        reason: Option<String>,
        #[serde(rename = "remains")]
        tombstone: Box<Tombstone>,
    },
}

/// What a failure is attributed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureScope {
    /// The tool or model has an outage, so the failure uses up no attempt.
    Receiver,
    /// The tool or model works for other requests.
    Request,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Submission {
    pub agent: String,
    /// The submitter's roles at the time of submission.
    pub roles: Vec<String>,
    pub prompt: Arc<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<Json>,
    #[serde(skip_serializing_if = "is_default")]
    pub key: Option<String>,
    /// The keyed hash of `key`, if the task owns it. A dry run does not.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "owned_key")]
    pub key_hash: Option<String>,
    /// The keyed hash of the `serial_by` value.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "serial")]
    pub serial_hash: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub traceparent: Option<String>,
    /// Makes the task one manual call, with no model.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "manual")]
    pub manual_call: Option<ManualCall>,
    /// The number of the task's row in the uploaded file.
    #[serde(skip_serializing_if = "is_default")]
    pub source_row: Option<u32>,
    /// The keyed hash of the agent and the row's content, by which later files skip the row.
    #[serde(skip_serializing_if = "is_default")]
    pub row_identity: Option<String>,
    /// Whether the task was past its batch's `limit` when it was submitted.
    #[serde(skip_serializing_if = "is_default")]
    pub is_beyond_limit: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManualCall {
    pub tool: Arc<str>,
    pub input: Json,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    /// For the open reviews to be decided.
    #[serde(rename = "people")]
    Decision,
    Until {
        time: Time,
        #[serde(with = "stored::name")]
        reason: Reason,
        detail: String,
    },
    /// For `permit`. The task keeps its permits in `retained_queues`, the narrower queues that it has already waited
    /// in.
    #[serde(rename = "line")]
    Queue {
        #[serde(rename = "need")]
        permit: Permit,
        #[serde(rename = "keeping")]
        retained_queues: Vec<WaitQueue>,
        detail: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelResponse {
    pub id: String,
    #[serde(rename = "asked_at")]
    pub requested_at: Time,
    pub max_tokens: u32,
    pub content: Json,
    /// The tools that it calls and was not offered.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "made_up")]
    pub unknown_tools: Vec<String>,
    pub stop_reason: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub explanation: Option<String>,
    /// The counts of input, output, cache read and cache creation tokens.
    pub tokens: [u64; 4],
    pub cost: Usd,
}

impl ModelResponse {
    pub fn get_usage(&self) -> Usage {
        let [input_tokens, output_tokens, cache_read_input_tokens, cache_creation_input_tokens] = self.tokens;
        Usage { input_tokens, output_tokens, cache_read_input_tokens, cache_creation_input_tokens }
    }
}

/// A failed model request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelError {
    #[serde(rename = "asked_at")]
    pub requested_at: Time,
    pub message: String,
    /// `retry` or `model` if the error is transient. Otherwise, the reason with which the task fails.
    #[serde(with = "stored::name")]
    pub reason: Reason,
    pub retry_after: Option<Duration>,
    /// What it may have cost.
    pub cost: Usd,
    /// Whether `cost` is an upper bound. Entries without this field were charged their whole reservation.
    #[serde(default = "return_true")]
    pub cost_is_estimate: bool,
}

fn return_true() -> bool {
    true
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ApprovalRequest {
    #[serde(with = "stored::name")]
    pub effect: Effect,
    #[serde(rename = "why")]
    pub reason: String,
    pub summary: Option<String>,
    #[serde(rename = "terms")]
    pub policy: ApprovalPolicy,
    #[serde(rename = "expires")]
    pub expires_at: Time,
    /// The rate limits that the call would exceed. An approval waives them.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "over")]
    pub exceeded_limits: Vec<String>,
    #[serde(rename = "rules")]
    pub rules_digest: String,
}

/// The required role and number of approvers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ApprovalPolicy {
    #[serde(rename = "approvers")]
    pub approver_count: u32,
    pub role: String,
    pub not_submitter: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DecisionRecord {
    /// The `seq` of the event that opened the review.
    #[serde(rename = "request")]
    pub review_seq: u32,
    #[serde(with = "stored::name")]
    pub verdict: Verdict,
    /// The reviewer's roles at the time of the decision.
    pub roles: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: Option<Json>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub result: Option<Arc<str>>,
    /// The idempotency key of the decision.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallStart {
    #[serde(with = "stored::name")]
    pub effect: Effect,
    /// The digest of the rules that authorized the call.
    #[serde(rename = "rules")]
    pub rules_digest: String,
    pub timeout_ms: u64,
    /// The keyed hash of the `once` value.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "once")]
    pub once_hash: Option<String>,
    /// Whether it counts against `max_concurrent`.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "counted")]
    pub is_concurrency_limited: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "tolls")]
    pub charges: Vec<RateLimitCharge>,
}

/// The amount that a call's start charges against one rate limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateLimitCharge {
    #[serde(rename = "need")]
    pub permit: Permit,
    #[serde(rename = "lasts_ms")]
    pub ttl_ms: u64,
    /// True for a limit that throttles traffic. A limit on side effects counts a call once, and only if it may have had
    /// an effect.
    #[serde(rename = "each_attempt")]
    pub counts_each_attempt: bool,
    /// Whether a call that the tool rejected also counts. Otherwise, failed guesses would be unlimited.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "despite_error")]
    pub counts_errors: bool,
}

#[cfg(test)]
mod tests {
    use super::{Event, EventKind};
    use strum::VariantArray;

    #[test]
    fn event_kinds_are_spelled_as_they_are_stored() {
        for kind in EventKind::VARIANTS {
            let name: &str = kind.into();
            let error = serde_json::from_str::<Event>(&format!(r#"{{"{name}":0}}"#)).unwrap_err();
            assert!(!error.to_string().contains("unknown variant"), "{error}");
        }
    }
}
