//! The journal of cluster-wide pauses. Every start is guarded by its length, so a pause stops them all at once.

use crate::command_history::CommandHistory;
use crate::journal::{Aggregate, EventMetadata, InvalidTransition};
use crate::stored::is_default;
use crate::wait_queue::{WaitQueue, WaitQueueKind};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use turno_types::api;
use turno_types::id::LogId;
use turno_types::time::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClusterEvent {
    #[serde(rename = "stopped")]
    Paused {
        #[serde(rename = "line")]
        queue: WaitQueue,
        detail: String,
        #[serde(default, skip_serializing_if = "is_default")]
        key: Option<String>,
    },
    #[serde(rename = "cleared")]
    Resumed {
        #[serde(rename = "line")]
        queue: WaitQueue,
        detail: String,
        #[serde(default, skip_serializing_if = "is_default")]
        key: Option<String>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct ClusterState {
    pub suspensions: BTreeMap<WaitQueue, Suspension>,
    pub commands: CommandHistory,
}

#[derive(Clone, Debug)]
pub struct Suspension {
    pub detail: String,
    pub since: Time,
}

impl ClusterState {
    pub fn find_suspension(&self, kind: WaitQueueKind, resource: &str) -> Option<(&WaitQueue, &Suspension)> {
        self.suspensions.iter().find(|(queue, _)| queue.kind == kind && queue.resource == resource)
    }

    pub fn to_view(&self) -> Vec<api::SuspensionView> {
        let to_view = |(queue, suspension): (&WaitQueue, &Suspension)| api::SuspensionView {
            reason: queue.get_wait_reason(),
            tool: Some(queue.resource.clone()).filter(|resource| !resource.is_empty()),
            detail: suspension.detail.clone(),
            since: suspension.since.to_timestamp(),
        };
        self.suspensions.iter().map(to_view).collect()
    }
}

impl Aggregate for ClusterState {
    type Event = ClusterEvent;

    fn new_empty(_log: LogId) -> Self {
        Self::default()
    }

    fn apply_event(&mut self, metadata: EventMetadata, event: ClusterEvent) -> Result<(), InvalidTransition> {
        match event {
            // Format 1 also journaled outages here. The next failure opens the circuit breaker again.
            ClusterEvent::Paused { queue, .. } | ClusterEvent::Resumed { queue, .. }
                if queue.kind != WaitQueueKind::Pause => {}
            ClusterEvent::Paused { queue, detail, key } => {
                let add_note =
                    |suspension: &mut Suspension| suspension.detail = format!("{}; {detail}", suspension.detail);
                self.suspensions
                    .entry(queue)
                    .and_modify(add_note)
                    .or_insert(Suspension { detail, since: metadata.time });
                self.commands.record_command(key);
            }
            ClusterEvent::Resumed { queue, key, .. } => {
                self.suspensions.remove(&queue);
                self.commands.record_command(key);
            }
        }
        Ok(())
    }
}
