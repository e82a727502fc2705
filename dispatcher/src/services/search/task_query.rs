//! Selects the ids of the tasks that may match a filter, by intersecting indexes that are ordered by task id.

use super::SearchService;
use crate::auth::Caller;
use crate::index_scans::merge_index_scans;
use crate::services::lookup::{find_tasks_by_key, list_holding_batches};
use crate::services::validation::matches_filter;
use crate::services::{Permission, Result, ServiceError};
use futures_util::future::try_join_all;
use turno_core::batch::Batch;
use turno_core::keys::{self, ClaimMember, TaskStatus};
use turno_core::repository::Repository;
use turno_core::task::{Call, Task};
use turno_store::{self as store, IndexRange};
use turno_types::api::{Outcome, TaskFilter};
use turno_types::digest::Digest;
use turno_types::id::TaskId;

/// An intersection returns a short page, with a cursor, after this many scans of [`SCAN_SIZE`] ids from each set.
const MAX_SCAN_ROUNDS: usize = 64;
const SCAN_SIZE: usize = 500;
/// How many claims are listed, and with `outcome=pending` how many of their journals are read.
const MAX_CLAIMS: usize = 10_000;
/// How many claimed journals are read without `outcome=pending`. The oldest tasks come first.
const MAX_CLAIMS_UNFILTERED: usize = 256;
pub(super) const JOURNALS_PER_READ: usize = 64;

/// The union of some index ranges and some ids.
#[derive(Default)]
pub(super) struct TaskSet {
    ranges: Vec<IndexRange>,
    ids: Vec<TaskId>,
}

/// Task ids, newest first.
pub(super) struct IdPage {
    pub ids: Vec<TaskId>,
    /// Further ids are below this one. `None` if there are none.
    pub cursor: Option<TaskId>,
}

/// A pending call of a claimed task. It is in no index, which saves two writes for each call.
pub(super) struct InFlightCall {
    pub task: TaskId,
    pub tool: String,
}

impl SearchService {
    /// Returns at least one set. Their intersection has every task that matches `filter` and that `caller` may see.
    pub(super) async fn plan_task_query(&self, caller: &Caller, filter: &TaskFilter) -> Result<Vec<TaskSet>> {
        if let Some(key) = &filter.key {
            let ids = find_tasks_by_key(&self.config, &self.repository, filter.agent.as_deref(), key).await?;
            return Ok(vec![TaskSet { ids, ..TaskSet::default() }]);
        }
        let select_index = |index| TaskSet { ranges: vec![get_range(filter, index)], ..TaskSet::default() };
        let mut sets = Vec::new();
        if !caller.has_permission(Permission::ViewAll) && self.repository.is_search_index_complete().await? {
            sets.push(select_index(keys::format_submitter_index(&caller.name)));
        }
        if let Some(pin) = &filter.pin {
            let pin: Digest = pin.parse().map_err(|_| {
                ServiceError::InvalidRequest("pin must be a task's `pin`: 64 hexadecimal digits".into())
            })?;
            sets.push(select_index(keys::format_snapshot_index(&pin)));
        }
        if filter.tool.is_some() || filter.outcome.is_some() {
            sets.push(self.select_by_call(filter).await?);
        }
        if sets.is_empty() || filter.state.is_some() || filter.reason.is_some() || filter.agent.is_some() {
            sets.push(self.select_by_status(filter).await?);
        }
        Ok(sets)
    }

    async fn select_by_status(&self, filter: &TaskFilter) -> Result<TaskSet> {
        let counters = self.repository.get_counters(keys::TASKS).await?;
        // A batch's pause, limit or cancel changes how its tasks read before it changes their journals, if ever.
        let has_status_filter = filter.state.is_some() || filter.reason.is_some();
        let holding_batches =
            if has_status_filter { list_holding_batches(&self.repository).await? } else { Vec::new() };
        let mut set = TaskSet::default();
        for name in counters.keys() {
            let Some((agent, stored_status)) = TaskStatus::parse_counter_name(name) else { continue };
            let index = keys::format_counter_index(keys::TASKS, name);
            if matches_status(filter, agent, stored_status) {
                set.ranges.push(get_range(filter, index));
                continue;
            }
            for batch in holding_batches.iter().filter(|batch| matches_filter(&filter.batch, &batch.id)) {
                if agent == batch.spec.agent
                    && matches_status(filter, agent, batch.get_effective_status(batch.total, stored_status))
                {
                    set.ranges.push(keys::get_batch_range(index.clone(), batch.id));
                }
            }
        }
        Ok(set)
    }

    async fn select_by_call(&self, filter: &TaskFilter) -> Result<TaskSet> {
        // Claims are read first: a call that ends in between is then in an index.
        let ids = self.list_in_flight_calls(filter).await?.iter().map(|call| call.task).collect();
        let counters = self.list_call_counters(filter).await?;
        let ranges = counters.iter().map(|(tool, outcome, _)| {
            get_range(filter, keys::format_counter_index(keys::CALLS, &keys::format_call_counter(tool, *outcome)))
        });
        Ok(TaskSet { ranges: ranges.collect(), ids })
    }

    /// Returns each tool and outcome that matches `filter`, with its number of indexed calls.
    pub(super) async fn list_call_counters(&self, filter: &TaskFilter) -> Result<Vec<(String, Outcome, i64)>> {
        let counters = self.repository.get_counters(keys::CALLS).await?;
        let matching = counters.iter().filter_map(|(name, count)| {
            let (tool, outcome) = keys::parse_call_counter(name)?;
            matches_tool_and_outcome(filter, tool, outcome).then(|| (tool.to_owned(), outcome, *count))
        });
        Ok(matching.collect())
    }

    /// The cost depends on the number of worker slots, and not on the number of tasks.
    pub(super) async fn list_in_flight_calls(&self, filter: &TaskFilter) -> Result<Vec<InFlightCall>> {
        let max_task_count = match filter.outcome {
            Some(Outcome::Pending) => MAX_CLAIMS,
            Some(_) => return Ok(Vec::new()),
            None => MAX_CLAIMS_UNFILTERED,
        };
        let claims = self.repository.scan_index(IndexRange::from_index(keys::CLAIMS).scan_first(MAX_CLAIMS)).await?;
        let mut ids: Vec<_> = claims.iter().filter_map(|member| Some(ClaimMember::parse(member)?.task)).collect();
        ids.retain(|id| matches_filter(&filter.batch.map(Some), &id.get_batch_id()));
        ids.sort();
        ids.truncate(max_task_count);
        let mut calls = Vec::new();
        for chunk in ids.chunks(JOURNALS_PER_READ) {
            let mut pages = self.repository.page_tasks(chunk.to_vec());
            while let Some(task) = pages.next_task().await? {
                if !task.is_claimed() {
                    continue;
                }
                let pending = task.calls.iter().filter(|call| call.get_outcome() == Outcome::Pending);
                let matching = pending.filter(|call| matches_call(filter, call));
                calls.extend(
                    matching.map(|call| InFlightCall { task: task.id, tool: call.get_indexed_tool_name().into() }),
                );
            }
        }
        Ok(calls)
    }
}

fn get_range(filter: &TaskFilter, index: String) -> IndexRange {
    match filter.batch {
        Some(batch) => keys::get_batch_range(index, batch),
        None => IndexRange::from_index(index),
    }
}

/// Returns up to `limit` ids below `cursor` that are in all of `sets`. It reads no journal.
pub(super) async fn intersect_sets(
    repository: &Repository,
    sets: &[TaskSet],
    cursor: Option<TaskId>,
    limit: usize,
) -> store::Result<IdPage> {
    let mut page = IdPage { ids: Vec::new(), cursor };
    for round in 0..MAX_SCAN_ROUNDS {
        let scan_size = if round == 0 { limit + 1 } else { SCAN_SIZE };
        let scans = sets.iter().map(|set| set.scan_ids(repository, page.cursor, scan_size));
        let chunks = try_join_all(scans.collect::<Vec<_>>()).await?;
        let intersection = intersect_chunks(&chunks, scan_size);
        page.ids.extend(intersection.ids);
        page.cursor = intersection.cursor;
        if page.ids.len() > limit {
            page.ids.truncate(limit);
            page.cursor = page.ids.last().copied();
        }
        if page.ids.len() == limit || page.cursor.is_none() {
            break;
        }
    }
    Ok(page)
}

/// One step of a leapfrog join. Each chunk is descending, and ends its set if it is shorter than `scan_size`.
fn intersect_chunks(chunks: &[Vec<TaskId>], scan_size: usize) -> IdPage {
    let is_in_all = |id: &TaskId| chunks.iter().all(|chunk| chunk.binary_search_by(|probe| id.cmp(probe)).is_ok());
    let ids = chunks.first().into_iter().flatten().copied().filter(is_in_all).collect();
    // Every set has been read down to here.
    let Some(boundary) = chunks.iter().filter_map(|chunk| chunk.get(scan_size - 1)).max().copied() else {
        return IdPage { ids, cursor: None };
    };
    let mut cursor = boundary;
    for chunk in chunks {
        match chunk.iter().find(|id| **id < boundary) {
            // No id between that one and the boundary can be in the intersection.
            Some(id) => cursor = cursor.min(TaskId::from_bytes((u128::from_be_bytes(id.to_bytes()) + 1).to_be_bytes())),
            None if chunk.len() < scan_size => return IdPage { ids, cursor: None },
            None => {}
        }
    }
    IdPage { ids, cursor: Some(cursor) }
}

impl TaskSet {
    async fn scan_ids(
        &self,
        repository: &Repository,
        cursor: Option<TaskId>,
        limit: usize,
    ) -> store::Result<Vec<TaskId>> {
        let mut ids = merge_index_scans(repository, &self.ranges, cursor, limit, true).await?;
        ids.extend(self.ids.iter().filter(|id| cursor.is_none_or(|cursor| **id < cursor)));
        ids.sort_by(|left, permission| permission.cmp(left));
        ids.dedup();
        ids.truncate(limit);
        Ok(ids)
    }
}

fn matches_status(filter: &TaskFilter, agent: &str, status: TaskStatus) -> bool {
    matches_filter(&filter.agent.as_deref(), &agent)
        && matches_filter(&filter.state, &status.state)
        && matches_filter(&filter.reason.map(Some), &status.reason)
}

fn matches_tool_and_outcome(filter: &TaskFilter, tool: &str, outcome: Outcome) -> bool {
    matches_filter(&filter.tool.as_deref(), &tool) && matches_filter(&filter.outcome, &outcome)
}

/// Compares the tool's name as it is indexed and counted, which is `(unknown)` for one that was not offered.
pub(super) fn matches_call(filter: &TaskFilter, call: &Call) -> bool {
    matches_tool_and_outcome(filter, call.get_indexed_tool_name(), call.get_outcome())
}

/// Checks every condition but `key`, which the plan has applied exactly.
pub(super) fn matches_task(filter: &TaskFilter, task: &Task, batch: Option<&Batch>) -> bool {
    let has_call_filter = filter.tool.is_some() || filter.outcome.is_some();
    matches_status(filter, &task.submission.agent, task.get_effective_status(batch))
        && matches_filter(&filter.batch.map(Some), &task.id.get_batch_id())
        && filter.pin.as_ref().is_none_or(|expected| task.snapshot.is_some_and(|pin| pin.to_string() == *expected))
        && (!has_call_filter || task.calls.iter().any(|call| matches_call(filter, call)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    fn make_id(number: u8) -> TaskId {
        TaskId::from_bytes(u128::from(number).to_be_bytes())
    }

    proptest! {
        #[test]
        fn leapfrog_join_equals_set_intersection(
            sets in prop::collection::vec(prop::collection::btree_set(0..60u8, 0..50), 1..4),
            scan_size in 1..8usize,
        ) {
            let mut found = Vec::new();
            let mut cursor = Some(make_id(u8::MAX));
            while let Some(bound) = cursor {
                let scan = |set: &BTreeSet<u8>| {
                    set.iter().rev().copied().map(make_id).filter(|id| *id < bound).take(scan_size).collect()
                };
                let page = intersect_chunks(&sets.iter().map(scan).collect::<Vec<_>>(), scan_size);
                found.extend(page.ids);
                cursor = page.cursor;
            }
            let common = sets[0].iter().rev().filter(|number| sets.iter().all(|set| set.contains(number)));
            prop_assert_eq!(found, common.copied().map(make_id).collect::<Vec<_>>());
        }
    }
}
