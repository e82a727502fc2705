//! Lists the open reviews.

mod decide;
mod details;
mod resolution;

pub use details::ReviewDetails;
pub use resolution::{ReviewResolution, ReviewState};

use super::validation::{matches_filter, to_cursor_error, validate_page_size};
use super::{Permission, Result, ServiceError};
use crate::auth::Caller;
use crate::availability::Availability;
use crate::review_view::list_open_task_reviews;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;
use strum::VariantArray;
use turno_config::Config;
use turno_core::keys::{self, ReviewMember, ReviewTopic};
use turno_core::repository::Repository;
use turno_core::task::Task;
use turno_store::IndexRange;
use turno_types::api::{Approval, ApprovalFilter, Page, ReviewKind};
use turno_types::id::ReviewId;

const MAX_PAGE_BYTES: usize = 8 << 20;
/// A page may come back short, with a `next`, rather than look at more index entries than this.
const MAX_SCANNED_MEMBERS: usize = 10_000;

#[derive(Clone)]
pub struct ReviewService {
    pub(crate) config: Arc<Config>,
    pub(crate) repository: Arc<Repository>,
    pub(crate) availability: Arc<Availability>,
}

impl ReviewService {
    /// Oldest first.
    pub async fn list_reviews(&self, caller: &Caller, filter: &ApprovalFilter) -> Result<Page<Approval>> {
        caller.require_permission(Permission::ViewReviews)?;
        let limit = validate_page_size(filter.limit)?;
        let mut after = filter.after.as_deref().map(hex::decode).transpose().map_err(to_cursor_error)?;
        let now = self.repository.now();
        let min_age = Duration::from_secs(filter.older_than.unwrap_or(0));
        let is_match = |open: &ReviewMember| {
            filter.tool.as_deref().is_none_or(|tool| tool == open.tool)
                && filter.agent.as_deref().is_none_or(|agent| agent == open.agent)
                && matches_filter(&filter.batch.map(Some), &open.id.task.get_batch_id())
                && now.duration_since(open.opened_at) >= min_age
        };
        if let Some(task) = filter.task {
            let task = self.repository.load_journal::<Task>(task.to_log_id()).await?;
            let mut items = list_open_task_reviews(&self.config, &self.repository, &task, |_| true).await?;
            items.retain(|review| {
                let entry = get_index_entry(review);
                let is_after_cursor = after.as_ref().is_none_or(|after| entry.encode() > *after);
                matches_filter(&filter.kind, &review.kind) && is_match(&entry) && is_after_cursor
            });
            items.sort_by_cached_key(|review| get_index_entry(review).encode());
            let mut page = Page { items, next: None };
            truncate_page(&mut page, filter.limit.unwrap_or(usize::MAX));
            return Ok(page);
        }

        let indexes = self.select_indexes(filter).await?;
        let mut ids = Vec::new();
        let mut scanned_count = 0;
        loop {
            let scan_size = (limit + 1).max(scanned_count.min(5000));
            let ranges = indexes.iter().map(IndexRange::from_index);
            let scans: Vec<_> = ranges
                .map(|all| after.iter().fold(all, |all, after| all.start_after(after)).scan_first(scan_size))
                .collect();
            let mut members = self.repository.store.scan_indexes(&scans).await?.concat();
            members.sort();
            let mut remaining = members.iter().take(scan_size);
            let is_last = members.len() < scan_size;
            while ids.len() < limit
                && let Some(member) = remaining.next()
            {
                ids.extend(ReviewMember::parse(member).filter(is_match).map(|open| open.id));
                after = Some(member.to_vec());
                scanned_count += 1;
            }
            let is_exhausted = is_last && remaining.next().is_none();
            if is_exhausted || ids.len() == limit || scanned_count >= MAX_SCANNED_MEMBERS {
                return Ok(Page {
                    items: self.load_open_reviews(&ids).await?,
                    next: after.filter(|_| !is_exhausted).map(hex::encode),
                });
            }
        }
    }

    /// Returns indexes whose union has every review that matches `filter`, and few others.
    async fn select_indexes(&self, filter: &ApprovalFilter) -> Result<Vec<String>> {
        let kinds = ReviewKind::VARIANTS.iter().copied().filter(|kind| matches_filter(&filter.kind, kind));
        if let Some(batch) = filter.batch {
            return Ok(kinds.map(|kind| ReviewMember::format_batch_index(kind, batch)).collect());
        }
        if filter.tool.is_none() && filter.agent.is_none() {
            return Ok(kinds.map(ReviewMember::format_index).collect());
        }
        let is_match = |topic: ReviewTopic| {
            matches_filter(&filter.kind, &topic.kind)
                && matches_filter(&filter.agent.as_deref(), &topic.agent)
                && matches_filter(&filter.tool.as_deref(), &topic.tool)
        };
        let topics = self.repository.get_counters(keys::REVIEW_TOPICS).await?.into_keys();
        let matching = topics.filter(|name| ReviewTopic::parse(name).is_some_and(is_match));
        Ok(matching.map(|name| keys::format_counter_index(keys::REVIEW_TOPICS, &name)).collect())
    }

    pub async fn get_review(&self, caller: &Caller, id: ReviewId) -> Result<Approval> {
        caller.require_permission(Permission::ViewReviews)?;
        let task = self.repository.load_journal::<Task>(id.task.to_log_id()).await?;
        list_open_task_reviews(&self.config, &self.repository, &task, |seq| seq == id.seq)
            .await?
            .pop()
            .ok_or_else(|| build_not_open_error(&task, id))
    }

    /// Returns those of `ids` that are still open, in the same order. Loads each task's journal once.
    pub(crate) async fn load_open_reviews(&self, ids: &[ReviewId]) -> Result<Vec<Approval>> {
        let requested: HashSet<_> = ids.iter().copied().collect();
        let task_ids: HashSet<_> = ids.iter().map(|id| id.task).collect();
        let mut reviews = HashMap::new();
        let mut pages = self.repository.page_tasks(task_ids);
        while let Some(task) = pages.next_task().await? {
            let open = list_open_task_reviews(&self.config, &self.repository, &task, |seq| {
                requested.contains(&ReviewId { task: task.id, seq })
            })
            .await?;
            reviews.extend(open.into_iter().map(|review| (review.id, review)));
        }
        Ok(ids.iter().filter_map(|id| reviews.remove(id)).collect())
    }
}

/// Shortens `page` to at most `MAX_PAGE_BYTES` of text, but at least one review.
///
/// The reviews of one task share its conversation in memory, while a response repeats it in each.
pub fn limit_page_bytes(mut page: Page<Approval>) -> Page<Approval> {
    let mut byte_count = 0;
    let first_excess = page.items.iter().position(|review| {
        byte_count += review.input.as_str().len() + review.prompt.len();
        byte_count += review.messages.iter().map(|message| message.text.len()).sum::<usize>();
        byte_count > MAX_PAGE_BYTES
    });
    if let Some(index) = first_excess {
        truncate_page(&mut page, index.max(1));
    }
    page
}

fn truncate_page(page: &mut Page<Approval>, item_count: usize) {
    if page.items.len() > item_count {
        page.items.truncate(item_count);
        page.next = page.items.last().map(|review| hex::encode(get_index_entry(review).encode()));
    }
}

fn get_index_entry(review: &Approval) -> ReviewMember<'_> {
    ReviewMember { opened_at: review.created_at.into(), id: review.id, agent: &review.agent, tool: &review.tool }
}

/// Returns the error for `id`, which is not an open review of `task`.
pub(super) fn build_not_open_error(task: &Task, id: ReviewId) -> ServiceError {
    if task.calls.iter().any(|call| call.review_seqs.contains(&id.seq)) {
        ServiceError::ReviewClosed(format!("{id} is closed: it was decided, edited, cancelled or left to expire"))
    } else {
        ServiceError::NotFound(format!("there is no {id}"))
    }
}
