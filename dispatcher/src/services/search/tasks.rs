//! Lists tasks, newest first.

use super::MAX_SKIPPED_JOURNALS;
use super::SearchService;
use super::task_query::{IdPage, intersect_sets, matches_task};
use crate::auth::Caller;
use crate::services::validation::{to_cursor_error, validate_page_size};
use crate::services::{Permission, Result};
use turno_types::api::{self, Page, TaskFilter};
use turno_types::id::TaskId;

impl SearchService {
    pub async fn list_tasks(&self, caller: &Caller, filter: &TaskFilter) -> Result<Page<api::Task>> {
        caller.require_permission(Permission::View)?;
        let limit = validate_page_size(filter.limit)?;
        let mut after = filter.after.as_deref().map(str::parse).transpose().map_err(to_cursor_error)?;
        let mut items = Vec::new();
        let mut skipped_count = 0;
        let sets = self.plan_task_query(caller, filter).await?;
        while items.len() < limit && skipped_count < MAX_SKIPPED_JOURNALS {
            // The step grows with the number of skipped tasks.
            let shown_count = items.len();
            let step = (limit - shown_count).max(skipped_count.min(200));
            let IdPage { ids, cursor } = intersect_sets(&self.repository, &sets, after, step).await?;
            let id_count = ids.len();
            let last_id = ids.last().copied();
            after = match self.collect_matches(caller, filter, ids, limit, &mut items).await? {
                Some(stopped_at) if Some(stopped_at) != last_id => Some(stopped_at),
                _ => cursor,
            };
            // With a cursor, a short step means that the intersection reached its scan limit.
            if after.is_none() || id_count < step && after == cursor {
                break;
            }
            skipped_count += id_count - (items.len() - shown_count);
        }
        Ok(Page { items, next: after.map(|id| id.to_string()) })
    }

    /// Adds the matching tasks to `items`. Returns the cursor if it stopped early, or `None` after the last of `ids`.
    async fn collect_matches(
        &self,
        caller: &Caller,
        filter: &TaskFilter,
        ids: Vec<TaskId>,
        limit: usize,
        items: &mut Vec<api::Task>,
    ) -> Result<Option<TaskId>> {
        let mut pages = self.repository.page_tasks(ids);
        while let Some(task) = pages.next_task().await? {
            let batch = self.repository.get_batch_of_task(task.id).await?;
            if let Some(hidden) = batch.as_ref().filter(|batch| !batch.is_open || !caller.can_view(&batch.submitter)) {
                return Ok(Some(hidden.id.get_task_id(1)));
            }
            let batch = batch.as_ref().map(|batch| &***batch);
            if caller.can_view(&task.facts.submitter.name) && matches_task(filter, &task, batch) {
                items.push(task.to_view(batch));
                if items.len() == limit {
                    return Ok(Some(task.id));
                }
            }
        }
        Ok(None)
    }
}
