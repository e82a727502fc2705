//! API types of the list of calls.

use super::{Outcome, Reason, State, TaskFilter, Verdict};
use crate::id::{BatchId, CallId, TaskId};
use crate::json::Json;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// A call, with the task that made it and the decisions on it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CallRecord {
    pub id: CallId,
    /// When its latest attempt started or, if none did, when it was proposed.
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub tool: String,
    /// What ran or would run, an approver's edit included.
    pub input: Json,
    pub outcome: Outcome,
    /// The tool's output, or what the model was told instead.
    pub result: Option<String>,
    /// Oldest first.
    pub decisions: Vec<CallDecision>,
    pub task: TaskId,
    /// The task's key.
    pub key: Option<String>,
    pub agent: String,
    pub submitter: String,
}

/// One person's decision on a call.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CallDecision {
    pub user: String,
    pub verdict: Verdict,
    /// Whether the decision replaced the input.
    pub edited: bool,
    pub reason: Option<String>,
}

/// A call must meet every condition that is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CallFilter {
    /// `(unknown)` selects the calls to tools that the model was not offered.
    pub tool: Option<String>,
    pub outcome: Option<Outcome>,
    /// Calls whose `time` is this or later.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    /// Calls whose `time` is before this.
    #[param(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
    pub agent: Option<String>,
    pub batch: Option<BatchId>,
    /// The task's key.
    pub key: Option<String>,
    /// The task's state.
    pub state: Option<State>,
    /// Why the task waits or failed.
    pub reason: Option<Reason>,
    /// The digest of the task's agent snapshot.
    pub pin: Option<String>,
    /// The default is 100. An export has no default.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
    pub after: Option<String>,
}

impl CallFilter {
    /// Returns the filter of the tasks that may have a matching call.
    pub fn to_task_filter(&self) -> TaskFilter {
        let Self { tool, outcome, agent, batch, key, state, reason, pin, .. } = self.clone();
        TaskFilter { tool, outcome, agent, batch, key, state, reason, pin, ..TaskFilter::default() }
    }
}
