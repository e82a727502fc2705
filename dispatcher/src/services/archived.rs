//! What counts, lists and lookups report about archived tasks.

use super::{Permission, Result, ServiceError};
use crate::audit::archive_index::load_archive_cutoff;
use crate::auth::Caller;
use jiff::Timestamp;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_store::{self as store, IndexRange};
use turno_types::id::TaskId;
use turno_types::time::Time;

pub fn describe_cutoff(cutoff: Timestamp) -> String {
    format!("that ended before {}", cutoff.strftime("%Y-%m-%d %H:%M:%S UTC"))
}

/// Returns 0 to a caller who may not see the cluster's counts.
pub async fn count_archived_tasks(repository: &Repository, caller: &Caller) -> store::Result<u32> {
    if !caller.has_permission(Permission::ViewAll) {
        return Ok(0);
    }
    Ok(repository.get_counters(keys::ARCHIVE).await?.get(keys::ARCHIVED_TASK_COUNT).map_or(0, |count| *count as u32))
}

/// Returns the error for a task that `caller` cannot reach, with what is known of the archive added to it.
pub async fn explain_missing_task(
    repository: &Repository,
    caller: &Caller,
    id: TaskId,
    error: ServiceError,
) -> Result<ServiceError> {
    let ServiceError::NotFound(message) = &error else { return Ok(error) };
    let tombstone =
        repository.scan_index(IndexRange::from_prefix(keys::ARCHIVED_TASKS, &id.to_bytes()).scan_first(1)).await?.pop();
    let submitter = tombstone.as_deref().and_then(|member| str::from_utf8(member.get(id.to_bytes().len()..)?).ok());
    if submitter.is_some_and(|submitter| caller.can_view(submitter)) {
        return Ok(ServiceError::TaskArchived(format!(
            "{id} has been archived; its events are in `audit.archive_dir`"
        )));
    }
    // Release 0.1.0 left no tombstones. The first 48 bits of an id are its creation time in milliseconds.
    let created_at = Time((u128::from_be_bytes(id.to_bytes()) >> 80) as i64 * 1000).to_timestamp();
    Ok(match load_archive_cutoff(repository).await?.filter(|cutoff| created_at < *cutoff) {
        Some(cutoff) => ServiceError::NotFound(format!(
            "{message} in the store; tasks {} have been archived, and it may be one of them",
            describe_cutoff(cutoff)
        )),
        None => error,
    })
}
