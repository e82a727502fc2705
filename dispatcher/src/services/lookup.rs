//! Reads of tasks and batches that several services share.

use super::archived::explain_missing_task;
use super::{Permission, Result, ServiceError};
use crate::auth::Caller;
use turno_config::Config;
use turno_core::batch::Batch;
use turno_core::journal::Journal;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_core::task::Task;
use turno_store::IndexRange;
use turno_types::api;
use turno_types::id::TaskId;

const MAX_HOLDING_BATCHES: usize = 1000;

pub async fn load_authorized_task(
    repository: &Repository,
    caller: &Caller,
    permission: Permission,
    id: TaskId,
) -> Result<Journal<Task>> {
    let task = repository.load_journal::<Task>(id.to_log_id()).await?;
    let batch = repository.get_batch_of_task(id).await?;
    if let Some(batch) = batch.as_ref().filter(|batch| !task.exists() && id.row <= batch.total) {
        caller.authorize_access(permission, id, Some(&batch.submitter))?;
        return Err(ServiceError::TaskArchived(format!("{id} has been archived")));
    }
    let exists = task.exists() && batch.is_none_or(|batch| batch.is_open);
    match caller.authorize_access(permission, id, exists.then_some(&task.facts.submitter.name)) {
        Ok(()) => Ok(task),
        Err(error) => Err(explain_missing_task(repository, caller, id, error).await?),
    }
}

pub async fn build_task_view(repository: &Repository, task: &Task) -> Result<api::Task> {
    Ok(task.to_view(repository.get_batch_of_task(task.id).await?.as_ref().map(|batch| &***batch)))
}

pub fn hash_task_key(repository: &Repository, agent: &str, key: &str) -> String {
    repository.hasher.hash_parts(&["key", agent, key])
}

/// The tasks that own this key, under one agent or under any.
pub async fn find_tasks_by_key(
    config: &Config,
    repository: &Repository,
    agent: Option<&str>,
    key: &str,
) -> Result<Vec<TaskId>> {
    let agents = agent.map_or_else(|| config.agents.keys().map(String::as_str).collect(), |agent| vec![agent]);
    let store_keys: Vec<_> =
        agents.iter().map(|agent| keys::format_task_key(&hash_task_key(repository, agent, key))).collect();
    Ok(repository
        .store
        .get_values(&store_keys)
        .await?
        .iter()
        .filter_map(|owner| keys::parse_owner(owner.as_ref()?))
        .collect())
}

/// Returns the newest batches in [`keys::HOLDING_BATCHES`].
pub async fn list_holding_batches(repository: &Repository) -> Result<Vec<Journal<Batch>>> {
    let members =
        repository.scan_index(IndexRange::from_index(keys::HOLDING_BATCHES).scan_last(MAX_HOLDING_BATCHES)).await?;
    let logs: Vec<_> = members.iter().filter_map(|member| keys::parse_log_id(member)).collect();
    Ok(repository.load_readable_journals(&logs).await?)
}
