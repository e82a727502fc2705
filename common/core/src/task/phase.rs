//! The mutually exclusive part of a task's state.

use super::event::Wait;
use crate::keys::TaskStatus;
use turno_types::time::Time;

/// Two things overlap a phase, and so are fields of the task: `is_paused`, which preserves the claim or the wait, and
/// `deferral`, because a request in a Message Batch is billed even after a cancel.
#[derive(Clone, Debug)]
pub enum TaskPhase {
    /// Queued for a worker, unless the task is paused or has a deferred request.
    Idle,
    Claimed(Claim),
    Waiting(Wait),
    /// `claim` outlives a cancel until the worker has recorded its in-flight work, or its lease has expired.
    Ended {
        end: TaskEnd,
        claim: Option<Claim>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub worker: String,
    pub number: u64,
}

#[derive(Clone, Debug)]
pub struct TaskEnd {
    pub status: TaskStatus,
    pub detail: Option<String>,
    pub time: Time,
}

impl TaskPhase {
    /// Starts, replaces or ends the wait. It has no effect on a claimed or ended task.
    pub(super) fn set_wait(&mut self, wait: Option<Wait>) {
        if matches!(self, Self::Idle | Self::Waiting(_)) {
            *self = wait.map_or(Self::Idle, Self::Waiting);
        }
    }

    pub(super) fn clear_claim(&mut self) {
        match self {
            Self::Claimed(_) => *self = Self::Idle,
            Self::Ended { claim, .. } => *claim = None,
            Self::Idle | Self::Waiting(_) => {}
        }
    }
}
