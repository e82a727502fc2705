//! The cached state that planning depends on: cluster pauses, batches and agent snapshots.

use super::{Guarded, Repository};
use crate::batch::Batch;
use crate::circuit_breaker::CircuitBreakers;
use crate::cluster::ClusterState;
use crate::journal::Journal;
use crate::keys;
use crate::planner::PlanContext;
use crate::task::Task;
use crate::task::snapshot::AgentSnapshot;
use std::sync::Arc;
use turno_config::Config;
use turno_store::{self as store, Guard, StoreError, Write};
use turno_types::digest::Digest;
use turno_types::id::{BatchId, TaskId};

/// The parts of a task's [`PlanContext`] that come from the store.
pub struct TaskContext {
    pub cluster: Arc<Guarded<ClusterState>>,
    pub circuit_breakers: Arc<CircuitBreakers>,
    pub batch: Option<Arc<Guarded<Batch>>>,
    pub snapshot: Option<Arc<AgentSnapshot>>,
}

impl TaskContext {
    pub fn to_plan_context<'a>(&'a self, repository: &'a Repository, config: &'a Config) -> PlanContext<'a> {
        let batch = self.batch.as_ref().map(|batch| &***batch);
        let snapshot = self.snapshot.as_deref();
        PlanContext {
            now: repository.now(),
            config,
            config_loaded_at: repository.opened_at,
            cluster: &self.cluster,
            circuit_breakers: &self.circuit_breakers,
            batch,
            snapshot,
            hasher: &repository.hasher,
        }
    }

    /// Returns guards that pass unless the cluster or the batch has had a command since the context was loaded.
    pub fn list_guards(&self) -> Vec<Guard> {
        [&self.cluster.guard].into_iter().chain(self.batch.as_ref().map(|batch| &batch.guard)).cloned().collect()
    }
}

impl Repository {
    pub async fn get_cluster_state(&self) -> store::Result<Arc<Guarded<ClusterState>>> {
        let cluster_state = self.cluster_state.get(&*self.store, keys::CLUSTER_LOG).await?;
        // A restore ends with a pause, and every start is guarded by the cluster journal, so no start uses the old hash
        // key.
        if *self.hash_key_guard.lock() != cluster_state.guard {
            self.reload_hash_key().await?;
            *self.hash_key_guard.lock() = cluster_state.guard.clone();
        }
        Ok(cluster_state)
    }

    /// Returns the up-to-date journal of pauses, for [`Repository::update_journal`].
    pub async fn load_cluster_journal(&self) -> store::Result<Journal<ClusterState>> {
        self.cluster_state.get_latest(&*self.store, keys::CLUSTER_LOG).await
    }

    /// The result is up to 500 ms old. A batch that does not exist is returned as unopened.
    pub async fn get_batch(&self, id: BatchId) -> store::Result<Arc<Guarded<Batch>>> {
        self.batches.get(&*self.store, id.to_log_id()).await.map_err(|error| match error {
            StoreError::Corrupt(cause) => self.corruption.report_log(id.to_log_id(), &cause),
            error => error,
        })
    }

    pub async fn get_batch_of_task(&self, task: TaskId) -> store::Result<Option<Arc<Guarded<Batch>>>> {
        match task.get_batch_id() {
            Some(id) => self.get_batch(id).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn load_task_context(&self, task: &Task) -> store::Result<TaskContext> {
        let snapshot = match &task.snapshot {
            Some(digest) => Some(self.get_snapshot(digest).await?),
            None => None,
        };
        Ok(TaskContext {
            cluster: self.get_cluster_state().await?,
            circuit_breakers: self.get_circuit_breakers().await?,
            batch: self.get_batch_of_task(task.id).await?,
            snapshot,
        })
    }

    pub async fn get_snapshot(&self, digest: &Digest) -> store::Result<Arc<AgentSnapshot>> {
        if let Some(snapshot) = self.snapshots.lock().get(digest) {
            return Ok(snapshot.clone());
        }
        let bytes = self.get_value(keys::format_snapshot_key(digest)).await?;
        let snapshot =
            AgentSnapshot::decode(&bytes.ok_or_else(|| {
                StoreError::Corrupt(format!("the agent snapshot {digest} is missing from the store"))
            })?)?;
        Ok(self.snapshots.lock().entry(*digest).or_insert(Arc::new(snapshot)).clone())
    }

    pub async fn save_snapshot(&self, snapshot: &AgentSnapshot) -> store::Result<Digest> {
        let (digest, bytes) = snapshot.encode();
        self.apply_writes(vec![Write::Set { key: keys::format_snapshot_key(&digest), value: Some(bytes) }]).await?;
        Ok(digest)
    }
}
