//! Resolves an id, a short id, a trace id or a key to what the caller may see of it.

use super::SearchService;
use crate::auth::Caller;
use crate::services::lookup::{build_task_view, find_tasks_by_key};
use crate::services::{Permission, Result};
use turno_core::keys;
use turno_core::search_index::{self, ShortId};
use turno_core::task::Task;
use turno_store::IndexRange;
use turno_types::api;
use turno_types::id::{BatchId, CallId, JournalOwner, ReviewId, TaskId};

const SCAN_SIZE: usize = 10_000;
/// A short id is looked up in this many of the newest batches.
const MAX_BATCHES: usize = 100_000;
/// A short id has 24 bits and a row, so more than a few tasks never share one by chance.
const MAX_SHORT_ID_MATCHES: usize = 100;

#[derive(Default)]
pub struct SearchResults {
    pub tasks: Vec<api::Task>,
    /// The requests of the matching tasks that the caller may not see, open or closed.
    pub reviews: Vec<ReviewMatch>,
}

pub struct ReviewMatch {
    pub id: ReviewId,
    pub tool: String,
    pub is_open: bool,
}

impl SearchService {
    pub async fn search_tasks(&self, caller: &Caller, text: &str) -> Result<SearchResults> {
        if !caller.has_permission(Permission::ViewReviews) {
            caller.require_permission(Permission::View)?;
        }
        let call_index = text.parse::<CallId>().ok().map(|id| id.index);
        let mut results = SearchResults::default();
        for task in self.repository.load_tasks(self.resolve_task_ids(text).await?).await? {
            if self.repository.get_batch_of_task(task.id).await?.is_some_and(|batch| !batch.is_open) {
                continue;
            }
            if caller.can_view(&task.facts.submitter.name) {
                results.tasks.push(build_task_view(&self.repository, &task).await?);
            } else if caller.has_permission(Permission::ViewReviews) && !task.is_erased {
                results.reviews.extend(list_review_matches(&task, call_index));
            }
        }
        Ok(results)
    }

    /// Returns candidates, newest first. They may not exist.
    async fn resolve_task_ids(&self, text: &str) -> Result<Vec<TaskId>> {
        let mut ids = find_tasks_by_key(&self.config, &self.repository, None, text).await?;
        ids.extend(text.parse::<TaskId>().ok());
        ids.extend(text.parse::<CallId>().ok().map(|id| id.task));
        if let Some(short_id) = ShortId::parse(text) {
            ids.extend(self.resolve_short_id(short_id).await?);
        }
        if let Some(trace_id) = parse_trace_id(text) {
            ids.extend(self.resolve_trace_id(trace_id).await?);
        }
        ids.sort_by(|left, permission| permission.cmp(left));
        ids.dedup();
        Ok(ids)
    }

    async fn resolve_short_id(&self, short_id: ShortId) -> Result<Vec<TaskId>> {
        if short_id.row == 0 {
            let range = IndexRange::from_prefix(keys::BY_SHORT_ID, &short_id.suffix);
            let members = self.repository.scan_index(range.scan_last(MAX_SHORT_ID_MATCHES)).await?;
            return Ok(members.iter().filter_map(|member| read_trailing_id(member)).collect());
        }
        let members = self.repository.scan_index(IndexRange::from_index(keys::BATCHES).scan_last(MAX_BATCHES)).await?;
        let ids = members.iter().filter_map(|member| Some(read_batch_id(member)?.get_task_id(short_id.row)));
        Ok(ids.filter(|id| ShortId::from_task(*id) == short_id).take(MAX_SHORT_ID_MATCHES).collect())
    }

    async fn resolve_trace_id(&self, trace_id: [u8; 16]) -> Result<Option<TaskId>> {
        let mut range = search_index::get_trace_range(&trace_id);
        while let members = self.repository.scan_index(range.clone().scan_last(SCAN_SIZE)).await?
            && let Some(last_member) = members.last()
        {
            let mut ids = members.iter().filter_map(|member| read_trailing_id(member));
            if let Some(id) = ids.find(|id| id.get_trace_id() == trace_id) {
                return Ok(Some(id));
            }
            range = range.end_before(last_member);
        }
        Ok(None)
    }
}

/// Accepts 32 hexadecimal digits, alone or in a W3C `traceparent`.
fn parse_trace_id(text: &str) -> Option<[u8; 16]> {
    hex::FromHex::from_hex(text.split('-').nth(1).unwrap_or(text)).ok()
}

fn read_trailing_id(member: &[u8]) -> Option<TaskId> {
    member.last_chunk().copied().map(TaskId::from_bytes)
}

fn read_batch_id(member: &[u8]) -> Option<BatchId> {
    match JournalOwner::from_log_id(keys::parse_log_id(member)?) {
        JournalOwner::Batch(id) => Some(id),
        _ => None,
    }
}

/// Returns the requests about the call at `call_index`, or about any call, newest first.
fn list_review_matches(task: &Task, call_index: Option<u32>) -> Vec<ReviewMatch> {
    let mut matches = Vec::new();
    for (_, call) in (0..).zip(&task.calls).filter(|(index, _)| call_index.is_none_or(|expected| expected == *index)) {
        matches.extend(call.review_seqs.iter().map(|&seq| ReviewMatch {
            id: ReviewId { task: task.id, seq },
            tool: call.tool.to_string(),
            is_open: call.get_open_review().is_some_and(|review| review.seq == seq),
        }));
    }
    matches.reverse();
    matches
}
