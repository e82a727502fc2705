//! Reports the cluster's status, and pauses or resumes it.

use super::archived::count_archived_tasks;
use super::lookup::list_holding_batches;
use super::unreadable::list_unreadable_ids;
use super::validation::{check_version, require_known_tool, validate_text};
use super::{Permission, Result, ServiceError};
use crate::auth::Caller;
use crate::availability::Availability;
use crate::scheduler::unreadable::CorruptionScanner;
use std::sync::Arc;
use turno_config::Config;
use turno_core::batch::StatusCounts;
use turno_core::cluster::{ClusterEvent, ClusterState};
use turno_core::journal::Journal;
use turno_core::keys::{self, TaskStatus};
use turno_core::repository::Repository;
use turno_core::repository::heartbeat::Heartbeat;
use turno_core::wait_queue::WaitQueueKind;
use turno_types::api::{self, ControlOptions, Status};
use turno_types::money::Usd;

#[derive(Clone)]
pub struct ClusterService {
    pub(crate) config: Arc<Config>,
    pub(crate) repository: Arc<Repository>,
    pub(crate) availability: Arc<Availability>,
    pub(crate) corruption_scanner: CorruptionScanner,
}

impl ClusterService {
    /// Every caller sees the suspensions. Each count requires permission to view what it counts.
    pub async fn get_cluster_status(&self, caller: &Caller) -> Result<Status> {
        let counters = async |group: &str, permission: Permission| match caller.has_permission(permission) {
            true => self.repository.get_counters(group).await,
            false => Ok(Default::default()),
        };
        let (tasks, usage, requests, cluster_state, heartbeats) = tokio::try_join!(
            counters(keys::TASKS, Permission::ViewAll),
            counters(keys::USAGE, Permission::ViewAll),
            counters(keys::REVIEWS, Permission::ViewReviews),
            self.repository.get_cluster_state(),
            Heartbeat::load_all(&self.repository),
        )?;
        let mut status_counts = StatusCounts::default();
        for (name, count) in &tasks {
            TaskStatus::parse_counter_name(name)
                .into_iter()
                .for_each(|(_, status)| status_counts.add_status(status, *count as u32));
        }
        if !tasks.is_empty() {
            let holding = list_holding_batches(&self.repository).await?;
            let groups: Vec<_> = holding.iter().map(|batch| keys::format_batch_group(batch.id)).collect();
            for (batch, counters) in holding.iter().zip(self.repository.store.get_counters(&groups).await?) {
                batch.adjust_counts(&mut status_counts, &counters);
            }
        }
        let costs = usage.iter().filter(|(name, _)| name.rsplit('/').next() == Some(keys::COST));
        Ok(Status {
            counts: status_counts.counts,
            archived: count_archived_tasks(&self.repository, caller).await?,
            reasons: status_counts.reasons,
            cost: Usd(costs.map(|(_, cost)| cost).sum()),
            requests: requests.iter().filter_map(|(kind, count)| Some((kind.parse().ok()?, *count as u32))).collect(),
            stops: self.repository.list_suspensions().await?,
            version: cluster_state.commands.version,
            workers: heartbeats
                .into_iter()
                .map(|(id, heartbeat)| api::Worker { id, slots: heartbeat.slot_count, busy: heartbeat.busy_slot_count })
                .collect(),
            agents: self.config.agents.keys().cloned().collect(),
            unreadable: list_unreadable_ids(&self.corruption_scanner, &self.repository, caller).await?,
        })
    }

    /// Stops or allows new starts: of one tool, or of every tool and the model.
    pub async fn set_paused(&self, caller: &Caller, paused: bool, options: ControlOptions) -> Result<Status> {
        caller.require_permission(Permission::Administer)?;
        self.availability.require_not_restoring()?;
        let queue = WaitQueueKind::Pause.to_queue(options.tool.as_deref().unwrap_or_default());
        let reason = validate_text("reason", options.reason)?;
        let cluster_state = self.repository.load_cluster_journal().await?;
        let key = validate_text("key", options.key)?;
        let has_reason = reason.is_some();
        // A tool that was paused and has since left the configuration can still be resumed.
        if let Some(tool) =
            options.tool.filter(|tool| tool.is_empty() || !cluster_state.suspensions.contains_key(&queue))
        {
            require_known_tool(&self.config, &tool)?;
        }
        let scope = if queue.resource.is_empty() { "everything" } else { &queue.resource };
        let detail = format!("{} {} {scope}", caller.name, if paused { "paused" } else { "resumed" });
        let detail = reason.map_or(detail.clone(), |reason| format!("{detail}: {reason}"));
        let plan_event = |cluster_state: &Journal<ClusterState>| {
            if cluster_state.commands.contains_key(key.as_deref()) {
                return Ok(None);
            }
            check_version("the cluster's pause state", cluster_state.commands.version, options.if_version)?;
            let queue = queue.clone();
            let detail = detail.clone();
            let key = key.clone();
            Ok::<_, ServiceError>(match cluster_state.suspensions.get(&queue) {
                Some(pause) if paused && (!has_reason || pause.detail.contains(&detail)) => None,
                _ if paused => Some(ClusterEvent::Paused { queue, detail, key }),
                Some(_) => Some(ClusterEvent::Resumed { queue, detail, key }),
                None => None,
            })
        };
        self.repository.update_journal(cluster_state, &caller.name, plan_event).await?;
        if !paused && !queue.resource.is_empty() {
            // The operator reports the tool as repaired, which spares the wait for the next probe.
            let queue = WaitQueueKind::ToolOutage.to_queue(&queue.resource);
            self.repository.update_circuit_breakers(|breakers| _ = breakers.0.remove(&queue)).await?;
        }
        self.get_cluster_status(caller).await
    }
}
