//! The types sent over HTTP and AMQP, shared by the server and the client.

use crate::money::Usd;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// Defines an enumeration that is spelled in snake case, both in JSON and on the command line.
macro_rules! define_enum {
    ($(#[$meta:meta])* pub enum $name:ident $variants:tt) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
        #[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, strum::VariantArray, strum::VariantNames)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum $name $variants
    };
}

mod batch;
mod call;
mod live;
mod message;
mod problem;
mod review;
mod status;
mod task;

pub use batch::*;
pub use call::*;
pub use live::*;
pub use message::*;
pub use problem::*;
pub use review::*;
pub use status::*;
pub use task::*;

define_enum! {
    pub enum State { Queued, Running, Waiting, Completed, Failed, Cancelled }
}

impl State {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled)
    }
}

define_enum! {
    /// Why a task waits, or why it failed.
    pub enum Reason {
        Approval, Doubt, RateLimit, Retry, Model, Tool, Budget, Paused, Serial,
        MaxTurns, MaxTokens, MaxCost, Refusal, Context, ModelError, Crashed, BadAnswer, UnknownAgent, CallFailed,
        Unreadable,
    }
}

impl Reason {
    /// The state of a task that has this reason.
    pub fn state(self) -> State {
        use Reason::*;
        match self {
            Approval | Doubt | RateLimit | Retry | Model | Tool | Budget | Paused | Serial => State::Waiting,
            MaxTurns | MaxTokens | MaxCost | Refusal | Context | ModelError | Crashed | BadAnswer | UnknownAgent
            | CallFailed | Unreadable => State::Failed,
        }
    }
}

define_enum! {
    pub enum Outcome { Pending, Ok, Error, Invalid, Denied, Rejected, Expired, InDoubt, Skipped, Cancelled }
}

define_enum! {
    pub enum Control { Pause, Resume, Cancel, Retry }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass it as `after` to get the next page. Null on the last page.
    pub next: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The default is 100.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
    pub after: Option<String>,
}

/// The optional body of `pause`, `resume`, `cancel` and `retry`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ControlOptions {
    pub reason: Option<String>,
    /// With `resume` on a batch: its new total budget.
    pub budget: Option<Usd>,
    /// With `resume` on a batch: never lift its `limit`.
    pub keep_limit: bool,
    /// With `retry`: start the conversation over.
    pub fresh: bool,
    /// With `retry` on a batch: also retry the tasks that completed with a failed call.
    pub failed_calls: bool,
    /// With `pause` or `resume` on the cluster: apply it to this tool only.
    pub tool: Option<String>,
    /// An idempotency key. Repeating the request with the same key succeeds and changes nothing.
    pub key: Option<String>,
    /// The `version` of the task, batch or status that the caller saw. If it has changed, the response is 409.
    pub if_version: Option<u32>,
}
