//! The cluster's journal of archives, backups and restores, which adds them to the audit log.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use turno_core::journal::{Aggregate, EventMetadata, InvalidTransition};
use turno_core::keys;
use turno_core::repository::Repository;
use turno_store as store;
use turno_types::digest::Digest;
use turno_types::id::LogId;

/// Each `sha256` is that of the whole file.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MaintenanceEvent {
    Archived {
        file: String,
        sha256: Digest,
        #[serde(rename = "tasks")]
        task_count: u64,
        before: Timestamp,
    },
    BackedUp {
        sha256: Digest,
    },
    Restored {
        sha256: Digest,
        taken_at: Timestamp,
    },
}

/// Has no state, because nothing is derived from these events.
struct MaintenanceHistory;

impl Aggregate for MaintenanceHistory {
    type Event = MaintenanceEvent;

    fn new_empty(_log: LogId) -> Self {
        Self
    }

    fn apply_event(&mut self, _metadata: EventMetadata, _event: MaintenanceEvent) -> Result<(), InvalidTransition> {
        Ok(())
    }
}

impl MaintenanceEvent {
    pub async fn record_event(self, repository: &Repository, actor: &str) -> store::Result<()> {
        repository
            .update_journal(repository.load_journal::<MaintenanceHistory>(keys::MAINTENANCE_LOG).await?, actor, |_| {
                Ok(Some(self.clone()))
            })
            .await
            .map(drop)
    }
}
