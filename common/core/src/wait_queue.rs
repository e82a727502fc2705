//! Wait queues: one mechanism for every limit, budget, pause and outage.
//!
//! When a guard fails, the task joins that guard's queue, and the scheduler admits waiters in order as capacity becomes
//! available. An admitted task holds a permit on the queue's meter until it uses it, so no other task can take that
//! capacity before the task reaches a worker.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;
use turno_store::Guard;
use turno_types::api::Reason;
use turno_types::id::BatchId;

/// The capacity shared by the tasks that are suspected of crashing workers.
pub const QUARANTINE_CAPACITY: i64 = 16;

/// Written `KIND/RESOURCE`, which is also the name of its meter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct WaitQueue {
    pub kind: WaitQueueKind,
    #[serde(rename = "of")]
    pub resource: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum WaitQueueKind {
    /// The resource is a rate limit's name, followed for a keyed limit by `/` and the keyed hash of the key.
    #[strum(serialize = "limit")]
    RateLimit,
    /// The resource is a tool with `max_concurrent`.
    #[strum(serialize = "concurrent")]
    Concurrency,
    /// The resource is a tool that is slow enough to occupy every worker slot.
    #[strum(serialize = "crowd")]
    Bulkhead,
    /// The resource is a batch id.
    Budget,
    /// The resource is an agent.
    DailyBudget,
    /// The resource is the keyed hash of a `serial_by` value.
    Serial,
    #[strum(serialize = "suspects")]
    Quarantine,
    /// The resource is a tool, or empty for a cluster-wide pause.
    Pause,
    BatchPause,
    ModelOutage,
    ToolOutage,
}

impl WaitQueueKind {
    pub fn is_budget(self) -> bool {
        matches!(self, Self::Budget | Self::DailyBudget)
    }

    /// Returns whether the queue belongs to a circuit breaker.
    pub fn is_outage(self) -> bool {
        matches!(self, Self::ModelOutage | Self::ToolOutage)
    }

    pub fn to_queue(self, resource: impl ToString) -> WaitQueue {
        WaitQueue { kind: self, resource: resource.to_string() }
    }
}

impl WaitQueue {
    pub fn get_batch_id(&self) -> Option<BatchId> {
        matches!(self.kind, WaitQueueKind::Budget | WaitQueueKind::BatchPause).then(|| self.resource.parse().ok())?
    }

    pub fn get_limit_name(&self) -> &str {
        self.resource.split_once('/').map_or(&self.resource, |(name, _key)| name)
    }

    pub fn get_wait_reason(&self) -> Reason {
        match self.kind {
            WaitQueueKind::RateLimit | WaitQueueKind::Concurrency => Reason::RateLimit,
            WaitQueueKind::Budget | WaitQueueKind::DailyBudget => Reason::Budget,
            WaitQueueKind::Serial => Reason::Serial,
            WaitQueueKind::Quarantine => Reason::Retry,
            WaitQueueKind::Pause | WaitQueueKind::BatchPause => Reason::Paused,
            WaitQueueKind::ModelOutage => Reason::Model,
            WaitQueueKind::Bulkhead | WaitQueueKind::ToolOutage => Reason::Tool,
        }
    }

    pub fn to_permit(self, amount: i64) -> Permit {
        Permit { queue: self, amount }
    }

    pub fn build_capacity_guard(&self, amount: i64, limit: i64) -> Guard {
        Guard::Capacity { meter: self.to_string(), amount, limit }
    }
}

impl fmt::Display for WaitQueue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.resource)
    }
}

impl FromStr for WaitQueue {
    type Err = strum::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, resource) = text.split_once('/').ok_or(strum::ParseError::VariantNotFound)?;
        Ok(kind.parse::<WaitQueueKind>()?.to_queue(resource))
    }
}

impl From<WaitQueue> for String {
    fn from(queue: WaitQueue) -> Self {
        queue.to_string()
    }
}

impl TryFrom<String> for WaitQueue {
    type Error = strum::ParseError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// An amount of a wait queue's capacity. It is 0 for a pause or an outage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    #[serde(rename = "line")]
    pub queue: WaitQueue,
    pub amount: i64,
}
