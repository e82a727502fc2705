//! The store's record of archived tasks: their count, their tombstones and the latest cutoff time.

use super::maintenance::MaintenanceEvent;
use jiff::Timestamp;
use turno_core::journal::{Aggregate, EventMetadata, InvalidTransition, Journal};
use turno_core::keys;
use turno_core::repository::Repository;
use turno_core::task::Task;
use turno_store::{self as store, Write};
use turno_types::id::LogId;

/// Returns the writes that accompany the removal of `task`. They move it from the status counters to the archived
/// count, and add a tombstone unless it is in a batch.
pub fn get_archival_writes(task: &Journal<Task>) -> Vec<Write> {
    let mut writes = vec![add_to_archived_count(1)];
    for ((group, name), amount) in task.compute_projection().counters {
        if group == keys::TASKS || group == keys::CALLS {
            writes.push(Write::Add { group, name, amount: -amount });
        }
    }
    if task.id.get_batch_id().is_none() {
        let member = [&task.id.to_bytes(), task.facts.submitter.name.as_bytes()].concat();
        writes.push(Write::Insert { index: keys::ARCHIVED_TASKS.into(), member });
    }
    writes
}

pub fn add_to_archived_count(amount: i64) -> Write {
    Write::Add { group: keys::ARCHIVE.into(), name: keys::ARCHIVED_TASK_COUNT.into(), amount }
}

/// The latest time before which finished tasks were archived.
struct ArchiveCutoff(Option<Timestamp>);

impl Aggregate for ArchiveCutoff {
    type Event = MaintenanceEvent;

    fn new_empty(_log: LogId) -> Self {
        Self(None)
    }

    fn apply_event(
        &mut self,
        metadata: EventMetadata,
        event: MaintenanceEvent,
    ) -> std::result::Result<(), InvalidTransition> {
        if let MaintenanceEvent::Archived { before, .. } = event {
            self.0 = self.0.max(Some(before.min(metadata.time.to_timestamp())));
        }
        Ok(())
    }
}

/// Returns `None` if nothing was ever archived.
pub async fn load_archive_cutoff(repository: &Repository) -> store::Result<Option<Timestamp>> {
    // An unreadable journal is logged, and must not break the lists that only mention the archive.
    Ok(repository
        .load_readable_journals::<ArchiveCutoff>(&[keys::MAINTENANCE_LOG])
        .await?
        .pop()
        .and_then(|journal| journal.into_state().0))
}
