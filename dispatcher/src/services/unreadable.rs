//! Names the tasks and batches that were set aside because their journals are corrupt.

use super::{Permission, Result};
use crate::auth::Caller;
use crate::scheduler::unreadable::{CorruptionScanner, list_logs};
use std::time::Duration;
use turno_core::batch::Batch;
use turno_core::journal::Journal;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_core::stored::StoredName;
use turno_core::task::Task;
use turno_store::IndexRange;
use turno_types::api::{self, Reason, State};
use turno_types::id::{JournalOwner, TaskId};

/// Health names this many ids. `status` has all of them.
const MAX_HEALTH_IDS: usize = 10;
const SCAN_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the ids that `caller` may view. Waits up to `SCAN_TIMEOUT` for a pending scan, so that corruption just
/// detected is included.
pub async fn list_unreadable_ids(
    scanner: &CorruptionScanner,
    repository: &Repository,
    caller: &Caller,
) -> Result<Vec<String>> {
    // The scheduler repeats a failed scan, and logs its error.
    _ = tokio::time::timeout(SCAN_TIMEOUT, scanner.isolate_reported_journals()).await;
    let mut ids = Vec::new();
    for log in list_logs(repository, IndexRange::from_index(keys::UNREADABLE)).await? {
        let subject = JournalOwner::from_log_id(log);
        let is_visible = match subject {
            _ if caller.has_permission(Permission::ViewAll) => true,
            JournalOwner::Task(task) => repository
                .get_batch_of_task(task)
                .await
                .ok()
                .flatten()
                .is_some_and(|batch| caller.can_view(&batch.submitter)),
            _ => false,
        };
        if is_visible {
            ids.push(subject.to_string());
        }
    }
    Ok(ids)
}

/// `None` if every journal is readable.
pub async fn describe_unreadable(
    scanner: &CorruptionScanner,
    repository: &Repository,
    caller: &Caller,
) -> Result<Option<String>> {
    let ids = list_unreadable_ids(scanner, repository, caller).await?;
    let mut detail = format!("{} unreadable and set aside: ", ids.len());
    detail += &ids[..ids.len().min(MAX_HEALTH_IDS)].join(", ");
    if ids.len() > MAX_HEALTH_IDS {
        detail += ", and others that `turno status` names";
    }
    Ok((!ids.is_empty()).then_some(detail))
}

/// The row of results for a task of `batch` whose journal cannot be loaded, or `None` if it is not corrupt. A
/// completed task stays completed.
pub async fn build_unreadable_task_view(
    scanner: &CorruptionScanner,
    repository: &Repository,
    batch: &Batch,
    id: TaskId,
) -> Result<Option<api::Task>> {
    scanner.isolate_reported_journals().await?;
    if repository.scan_index(IndexRange::from_prefix(keys::UNREADABLE, &id.to_bytes()).scan_first(1)).await?.is_empty()
    {
        return Ok(None);
    }
    let completed_index =
        keys::format_counter_index(keys::TASKS, &format!("{}/{}", batch.spec.agent, State::Completed.to_stored_name()));
    let is_completed = !repository
        .scan_index(IndexRange::from_prefix(completed_index, &id.to_bytes()).scan_first(1))
        .await?
        .is_empty();
    Ok(Some(api::Task {
        agent: batch.spec.agent.clone(),
        submitter: batch.submitter.clone(),
        state: if is_completed { State::Completed } else { State::Failed },
        reason: Some(Reason::Unreadable),
        detail: Some("its journal is corrupt in the store".into()),
        created_at: batch.created_at.to_timestamp(),
        ..Journal::<Task>::new(id.to_log_id()).to_view(None)
    }))
}
