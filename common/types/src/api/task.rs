//! API types of tasks and their calls.

use super::{Message, Outcome, Reason, State};
use crate::id::{BatchId, CallId, ReviewId, TaskId};
use crate::json::Json;
use crate::money::{Usage, Usd};
use crate::tool::Effect;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

define_enum! {
    pub enum Removal { Erased, Archived }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTask {
    /// May be left out when there is one agent.
    pub agent: Option<String>,
    pub prompt: Option<String>,
    /// An object, which the agent's `prompt` template turns into the prompt when none is given.
    #[schema(value_type = Option<Object>)]
    pub fields: Option<Json>,
    /// A second submission with the same key gives the first one's task.
    pub key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Task {
    pub id: TaskId,
    pub key: Option<String>,
    pub agent: String,
    pub batch: Option<BatchId>,
    /// The number of its row in the uploaded file, as a spreadsheet shows it.
    pub source_row: Option<u32>,
    pub submitter: String,
    pub prompt: String,
    pub fields: Json,
    pub state: State,
    pub reason: Option<Reason>,
    /// The reason, in a sentence.
    pub detail: Option<String>,
    pub answer: Option<String>,
    /// The prompt, then each answer and reply, oldest first.
    pub messages: Vec<Message>,
    pub calls: Vec<Call>,
    pub turns: Vec<Turn>,
    pub usage: Usage,
    pub cost: Usd,
    /// Whether `cost` includes a turn whose cost is an estimate.
    #[serde(default)]
    pub cost_is_estimate: bool,
    pub trace_id: String,
    /// The digest of the agent snapshot: the model, system prompt and tool definitions.
    pub pin: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ended_at: Option<Timestamp>,
    /// Why the task's text is missing, if it is.
    pub removed: Option<Removal>,
    /// How many commands and replies it has had. Pass it as `if_version` to act only on this state.
    pub version: u32,
}

impl Task {
    /// `cost` for display, with a `~` prefix if it is an estimate.
    pub fn format_cost(&self) -> String {
        format!("{}{}", if self.cost_is_estimate { "~" } else { "" }, self.cost)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Call {
    pub id: CallId,
    /// The index in the task's `turns` of the turn that proposed it.
    pub turn: usize,
    pub tool: String,
    /// Null until the policy has evaluated the call.
    pub effect: Option<Effect>,
    /// What ran or would run, an approver's edit included.
    pub input: Json,
    /// What the model asked for, if an approver changed it.
    #[schema(value_type = Value, required = false)]
    pub proposed: Option<Json>,
    pub outcome: Outcome,
    /// Whether it has had a side effect, or may have: a command that fails can have done part of its work.
    pub may_have_written: bool,
    /// The tool's output, or what the model was told instead.
    pub result: Option<String>,
    pub approvers: Vec<String>,
    /// The open review of this call.
    pub request: Option<ReviewId>,
}

/// One model request that was answered or charged for.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Turn {
    pub text: String,
    pub stop_reason: Option<String>,
    pub usage: Usage,
    pub cost: Usd,
    /// Whether `cost` is an upper bound, because the request ended without a final usage report.
    #[serde(default)]
    pub cost_is_estimate: bool,
    /// When the request ended.
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TaskFilter {
    pub state: Option<State>,
    pub reason: Option<Reason>,
    pub agent: Option<String>,
    pub batch: Option<BatchId>,
    pub key: Option<String>,
    /// The digest of the agent snapshot.
    pub pin: Option<String>,
    /// Tasks that called this tool.
    pub tool: Option<String>,
    /// Tasks with a call that has this outcome.
    pub outcome: Option<Outcome>,
    /// The default is 100.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
    pub after: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reply {
    pub text: String,
    /// A second reply with the same key changes nothing.
    pub key: Option<String>,
    /// The task's `version` that the caller saw. If it has changed, the response is 409.
    pub if_version: Option<u32>,
}

/// The body of `POST /v1/tools/NAME/call`, which makes a task of one call.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ManualCall {
    pub input: Json,
}
