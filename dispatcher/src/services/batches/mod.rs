//! Reads batches. The submodules control them, and list their skipped rows and results.

mod budget;
mod control;
mod download;
mod preview;
mod repeat;
mod row_filter;
mod skipped;
mod stage;

pub use stage::SubmitBatchResponse;

use super::validation::{to_cursor_error, validate_page_size};
use super::{Permission, Result};
use crate::auth::Caller;
use crate::availability::Availability;
use crate::scheduler::unreadable::CorruptionScanner;
use futures_util::future::try_join_all;
use skipped::MAX_INLINE_SKIPPED_ROWS;
use std::collections::BTreeMap;
use std::sync::Arc;
use turno_config::Config;
use turno_core::batch::Batch;
use turno_core::journal::Journal;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_store::IndexRange;
use turno_types::api::{self, BatchState, Page, Paging, Reason};
use turno_types::id::BatchId;

/// After reading this many batches, a page is returned short, with a `next`.
const MAX_SCANNED_BATCHES: usize = 1000;

#[derive(Clone)]
pub struct BatchService {
    pub(crate) config: Arc<Config>,
    pub(crate) repository: Arc<Repository>,
    pub(crate) availability: Arc<Availability>,
    pub(crate) corruption_scanner: CorruptionScanner,
}

impl BatchService {
    pub async fn get_batch(&self, caller: &Caller, id: BatchId) -> Result<api::Batch> {
        self.build_batch_view_with_skipped_rows(
            caller,
            &*self.load_authorized_batch(caller, Permission::View, id).await?,
        )
        .await
    }

    /// Newest first.
    pub async fn list_batches(&self, caller: &Caller, paging: &Paging) -> Result<Page<api::Batch>> {
        caller.require_permission(Permission::View)?;
        let limit = validate_page_size(paging.limit)?;
        let mut cursor = paging.after.as_deref().map(str::parse::<BatchId>).transpose().map_err(to_cursor_error)?;
        let mut batches: Vec<Journal<Batch>> = Vec::new();
        let mut scanned_count = 0;
        // Other users' batches are skipped, so one scan may not fill the page.
        while batches.len() < limit && scanned_count < MAX_SCANNED_BATCHES {
            let scan_count = limit - batches.len();
            let range =
                cursor.iter().fold(IndexRange::from_index(keys::BATCHES), |all, id| all.end_before(&id.to_log_id().0));
            let members = self.repository.scan_index(range.scan_last(scan_count)).await?;
            let logs: Vec<_> = members.iter().filter_map(|member| keys::parse_log_id(member)).collect();
            let page = self.repository.load_readable_journals::<Batch>(&logs).await?;
            cursor = page.last().filter(|_| logs.len() == scan_count).map(|batch| batch.id);
            scanned_count += logs.len();
            batches.extend(page.into_iter().filter(|batch| caller.can_view(&batch.submitter)));
            if cursor.is_none() {
                break;
            }
        }
        let next = cursor.map(|id| id.to_string());
        let groups: Vec<_> = batches.iter().map(|batch| keys::format_batch_group(batch.id)).collect();
        let counters = self.repository.store.get_counters(&groups).await?;
        let views: Vec<_> =
            batches.iter().zip(&counters).map(|(batch, counters)| self.build_view(batch, counters)).collect();
        Ok(Page { items: try_join_all(views).await?, next })
    }

    pub(crate) async fn load_authorized_batch(
        &self,
        caller: &Caller,
        permission: Permission,
        id: BatchId,
    ) -> Result<Journal<Batch>> {
        let batch = self.repository.load_journal::<Batch>(id.to_log_id()).await?;
        caller.authorize_access(permission, id, batch.is_open.then_some(&batch.submitter))?;
        Ok(batch)
    }

    pub(crate) async fn build_batch_view(&self, batch: &Batch) -> Result<api::Batch> {
        self.build_view(batch, &self.repository.get_counters(keys::format_batch_group(batch.id)).await?).await
    }

    pub(super) async fn build_batch_view_with_skipped_rows(
        &self,
        caller: &Caller,
        batch: &Batch,
    ) -> Result<api::Batch> {
        let mut view = self.build_batch_view(batch).await?;
        if view.skipped > 0 {
            view.skipped_rows = self.read_skipped_rows(caller, batch.id, 0, MAX_INLINE_SKIPPED_ROWS).await?;
        }
        Ok(view)
    }

    async fn build_view(&self, batch: &Batch, counters: &BTreeMap<String, i64>) -> Result<api::Batch> {
        let mut view = batch.to_view(counters);
        if view.reasons.contains_key(&Reason::Budget) {
            view.exhausted_budget = self.find_exhausted_budget(batch).await?;
        }
        if view.exhausted_budget.is_some() && view.state == BatchState::Running {
            view.state = BatchState::OutOfBudget;
        }
        Ok(view)
    }
}
