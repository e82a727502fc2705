//! Lists and searches tasks and calls.

mod call_export;
mod calls;
mod find;
mod task_query;
mod tasks;

pub use calls::UnsuccessfulCalls;
pub use find::{ReviewMatch, SearchResults};

use super::Result;
use super::archived::count_archived_tasks;
use super::archived::describe_cutoff;
use crate::audit::archive_index::load_archive_cutoff;
use crate::auth::Caller;
use std::sync::Arc;
use turno_config::Config;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_types::id::BatchId;

/// A page may come back short, with a `next`, rather than read more journals than this beyond those that it shows.
const MAX_SKIPPED_JOURNALS: usize = 500;

#[derive(Clone)]
pub struct SearchService {
    pub(crate) config: Arc<Config>,
    pub(crate) repository: Arc<Repository>,
}

impl SearchService {
    /// Returns the sentence that a list shows about the tasks it lacks: those of `batch`, or of the whole store.
    pub async fn get_archive_notice(&self, caller: &Caller, batch: Option<BatchId>) -> Result<Option<String>> {
        let Some(cutoff) = load_archive_cutoff(&self.repository).await? else { return Ok(None) };
        let cutoff = describe_cutoff(cutoff);
        if let Some(batch) = batch {
            let archived_rows =
                self.repository.scan_index(keys::get_batch_range(keys::ARCHIVED.into(), batch).scan_first(1)).await?;
            let notification = format!(
                "This batch's tasks {cutoff} have been archived. Its counts and results include them; lists do not."
            );
            return Ok((!archived_rows.is_empty()).then_some(notification));
        }
        let subject = match count_archived_tasks(&self.repository, caller).await? {
            0 => format!("Tasks {cutoff} have"),
            1 => format!("1 task {cutoff} has"),
            task_count => format!("{task_count} tasks {cutoff} have"),
        };
        Ok(Some(format!("{subject} been archived. Lists, totals and Find leave out archived tasks and their calls.")))
    }

    /// Whether older calls are still missing from lists, after an upgrade.
    pub async fn is_indexing(&self) -> Result<bool> {
        Ok(!self.repository.is_search_index_complete().await?)
    }
}
