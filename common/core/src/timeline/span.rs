//! The span types. Fields that can hold customer text are marked as such.

use crate::journal::EventMetadata;
use crate::keys::TaskStatus;
use crate::task::event::{ModelError, ModelResponse};
use crate::task::{Call, Message, ReviewCause};
use crate::wait_queue::WaitQueue;
use std::sync::Arc;
use turno_types::api::{Outcome, Reason, ReviewKind, State, Verdict};
use turno_types::digest::Digest;
use turno_types::id::{CallId, ReviewId};
use turno_types::json::Json;
use turno_types::money::{Usage, Usd};
use turno_types::time::Time;
use turno_types::tool::{Effect, ToolError, ToolOutput};

pub type SpanId = [u8; 8];

#[derive(Clone, Debug)]
pub struct Span {
    pub id: SpanId,
    /// `None` for the root alone.
    pub parent: Option<SpanId>,
    pub start: Time,
    /// `None` while the span is open.
    pub end: Option<SpanEnd>,
    pub detail: SpanDetail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanEnd {
    /// Never before the start.
    pub time: Time,
    /// The entry that closed the span.
    pub seq: u32,
}

impl Span {
    pub(super) fn set_end(&mut self, metadata: EventMetadata) {
        // The two ends may have been timed by different processes.
        self.end = Some(SpanEnd { time: metadata.time.max(self.start), seq: metadata.seq });
    }
}

#[derive(Clone, Debug)]
pub enum SpanDetail {
    /// From the submission, a reply or a retry to the end that follows. The first is the root and parent of the others.
    Run(RunSpan),
    /// One model request.
    ModelRequest(ModelRequestSpan),
    /// From a call's proposal to its outcome, waits included.
    Call(CallSpan),
    /// The parent call awaits a decision.
    Review(ReviewSpan),
    /// The whole task waits. If exactly one call is unfinished, its span is the parent.
    Wait(WaitCause),
    /// The parent call succeeded after it had been given another outcome.
    LateResult(CallSpan),
}

#[derive(Clone, Debug)]
pub struct RunSpan {
    /// The kind of the entry that began it: `submitted`, `replied` or `retried`.
    pub start_event_kind: &'static str,
    pub actor: String,
    pub status: TaskStatus,
    /// Of this run alone.
    pub usage: Usage,
    pub cost: Usd,
    /// The prompt or the reply. Customer text.
    pub input: Option<Arc<str>>,
    /// Customer text.
    pub answer: Option<String>,
    /// Why it failed or was cancelled. Customer text.
    pub end_reason: Option<String>,
}

impl RunSpan {
    pub(super) fn new(start_event_kind: &'static str, actor: &str, input: Option<Arc<str>>) -> Self {
        let status = State::Queued.into();
        let usage = Usage::default();
        let cost = Usd(0);
        Self { start_event_kind, actor: actor.into(), status, usage, cost, input, answer: None, end_reason: None }
    }
}

pub(super) type ModelResult = Result<Box<ModelResponse>, Box<ModelError>>;

#[derive(Clone, Debug)]
pub struct ModelRequestSpan {
    /// The digest of the agent snapshot, which names the model.
    pub snapshot: Option<Digest>,
    /// The end of the history that was sent, from the model's previous turn on. Customer text.
    pub new_messages: Vec<Message>,
    /// `None` while the request is in flight. Its content, explanation and message are customer text.
    pub result: Option<ModelResult>,
}

#[derive(Clone, Debug)]
pub struct CallSpan {
    pub id: CallId,
    /// The id of the model's `tool_use` block.
    pub tool_use_id: Arc<str>,
    /// Customer text, if it differs from `indexed_tool_name`.
    pub tool: Arc<str>,
    pub indexed_tool_name: String,
    pub effect: Option<Effect>,
    pub outcome: Outcome,
    pub approvers: Vec<String>,
    pub is_edited: bool,
    /// The intervals in which it was running.
    pub attempts: Vec<CallAttempt>,
    /// Customer text.
    pub input: Json,
    /// Customer text.
    pub output: Option<ToolOutput>,
}

impl CallSpan {
    pub(super) fn new(id: CallId, call: &Call) -> Self {
        Self {
            id,
            tool_use_id: call.tool_use_id.clone(),
            tool: call.tool.clone(),
            indexed_tool_name: call.get_indexed_tool_name().into(),
            effect: None,
            outcome: Outcome::Pending,
            approvers: Vec::new(),
            is_edited: false,
            attempts: Vec::new(),
            input: call.input.clone(),
            output: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct CallAttempt {
    pub start: Time,
    pub end: Option<Time>,
    /// Its message is customer text.
    pub error: Option<ToolError>,
}

#[derive(Clone, Debug)]
pub struct ReviewSpan {
    pub id: ReviewId,
    pub kind: ReviewKind,
    pub tool: Arc<str>,
    /// Customer text, except for the approval policy.
    pub cause: ReviewCause,
    /// Each reviewer's name and verdict. Empty if the review expired, was cancelled, or was resolved by a late result.
    pub verdicts: Vec<(String, Verdict)>,
}

#[derive(Clone, Debug)]
pub enum WaitCause {
    /// For a worker.
    Queue { is_resumed: bool },
    /// For a limit, a budget, a retry, a pause or an outage. `detail` is customer text.
    Suspended { reason: Reason, queue: Option<WaitQueue>, detail: Option<String> },
    /// From this worker's last entry until its lease expired.
    LeaseExpired(String),
}
