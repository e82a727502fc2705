//! Lists the rows of a batch's file that did not become tasks.

use super::BatchService;
use crate::auth::Caller;
use crate::services::validation::{to_cursor_error, validate_page_size};
use crate::services::{Permission, Result};
use turno_core::keys;
use turno_store::{IndexRange, Write};
use turno_types::api::{Page, Paging, SkippedRow};
use turno_types::id::{BatchId, TaskId};

/// How many skipped rows a batch or a preview includes.
pub const MAX_INLINE_SKIPPED_ROWS: usize = 100;

/// Returns the write that lists `skipped_row`. Members sort by row number, and 0 encodes `None`.
pub fn insert_skipped_row(batch_id: BatchId, skipped_row: &SkippedRow) -> Write {
    let mut member = skipped_row.row.to_be_bytes().to_vec();
    member.extend(skipped_row.duplicate_of_row.unwrap_or(0).to_be_bytes());
    member.extend(skipped_row.task.into_iter().flat_map(TaskId::to_bytes));
    Write::Insert { index: keys::format_skipped_rows_index(batch_id), member }
}

fn parse_skipped_row(member: &[u8]) -> Option<SkippedRow> {
    let (row, rest) = member.split_first_chunk()?;
    let (duplicate_of_row, task) = rest.split_first_chunk()?;
    Some(SkippedRow {
        row: u32::from_be_bytes(*row),
        task: keys::parse_task_id(task),
        duplicate_of_row: Some(u32::from_be_bytes(*duplicate_of_row)).filter(|row| *row > 0),
    })
}

impl BatchService {
    /// In file order. The cursor is a row number.
    pub async fn list_skipped_rows(&self, caller: &Caller, id: BatchId, paging: &Paging) -> Result<Page<SkippedRow>> {
        self.load_authorized_batch(caller, Permission::View, id).await?;
        let limit = validate_page_size(paging.limit)?;
        let after_row = paging.after.as_deref().map_or(Ok(0), str::parse).map_err(to_cursor_error)?;
        let items = self.read_skipped_rows(caller, id, after_row, limit).await?;
        let next = items.last().filter(|_| items.len() == limit).map(|last| last.row.to_string());
        Ok(Page { items, next })
    }

    pub(super) async fn read_skipped_rows(
        &self,
        caller: &Caller,
        id: BatchId,
        after_row: u32,
        limit: usize,
    ) -> Result<Vec<SkippedRow>> {
        let from = after_row.saturating_add(1).to_be_bytes().to_vec();
        let members = self
            .repository
            .scan_index(
                IndexRange { start: from, ..IndexRange::from_index(keys::format_skipped_rows_index(id)) }
                    .scan_first(limit),
            )
            .await?;
        let mut skipped_rows: Vec<_> = members.iter().filter_map(|member| parse_skipped_row(member)).collect();
        self.redact_skipped_rows(caller, &mut skipped_rows).await?;
        Ok(skipped_rows)
    }

    /// Removes the id of each earlier task that `caller` may not see.
    pub(super) async fn redact_skipped_rows(&self, caller: &Caller, rows: &mut [SkippedRow]) -> Result<()> {
        if caller.has_permission(Permission::ViewAll) {
            return Ok(());
        }
        for row in rows {
            let Some(task_id) = row.task else { continue };
            let is_visible = match self.repository.get_batch_of_task(task_id).await? {
                Some(batch) => caller.can_view(&batch.submitter),
                None => self
                    .repository
                    .load_tasks([task_id])
                    .await?
                    .iter()
                    .any(|task| caller.can_view(&task.facts.submitter.name)),
            };
            row.task.take_if(|_| !is_visible);
        }
        Ok(())
    }
}
