//! Lists calls by their own time, newest first.

use super::MAX_SKIPPED_JOURNALS;
use super::SearchService;
use super::task_query::{JOURNALS_PER_READ, intersect_sets, matches_call, matches_task};
use crate::auth::Caller;
use crate::services::validation::{matches_filter, to_cursor_error, validate_page_size};
use crate::services::{Permission, Result};
use std::collections::{BTreeMap, BTreeSet};
use turno_core::journal::{Entry, Journal};
use turno_core::keys;
use turno_core::search_index::{CallEntry, CallPosition};
use turno_core::task::Task;
use turno_core::task::event::{DecisionRecord, Event, EventKind};
use turno_store::{IndexRange, StoreError};
use turno_types::api::{CallDecision, CallFilter, CallRecord, Outcome, Page, TaskFilter, Verdict};
use turno_types::id::TaskId;
use turno_types::time::Time;

/// If a filter selects at most this many tasks, their journals are read instead of the call indexes. The calls of a
/// small batch or an occasional submitter are then on the first page, however many newer calls there are.
const MAX_SELECTED_TASKS: usize = 500;
/// A page may come back short, with a `next`, rather than scan more index members than this.
const MAX_SCANNED_MEMBERS: usize = 100_000;
const MAX_SCAN_SIZE: usize = 2000;

/// The calls of one tool that ended with one outcome other than `ok`.
pub struct UnsuccessfulCalls {
    pub tool: String,
    pub outcome: Outcome,
    /// Counted up to [`Self::MAX_RECENT_COUNT`].
    pub recent_count: usize,
    pub total_count: i64,
}

impl UnsuccessfulCalls {
    pub const MAX_RECENT_COUNT: usize = 500;
}

pub(super) struct CallPage {
    pub page: Page<CallRecord>,
    /// Set if a journal that may have matching calls is unreadable.
    pub read_error: Option<StoreError>,
}

/// The state of one request for a page.
struct CallQuery<'a> {
    service: &'a SearchService,
    caller: &'a Caller,
    filter: TaskFilter,
    /// The encoded positions that the page may contain. The index name is unused.
    bounds: IndexRange,
    limit: usize,
    /// The newest matches so far: at most `limit + 1`.
    records: BTreeMap<CallPosition, CallRecord>,
    loaded_tasks: BTreeSet<TaskId>,
    read_error: Option<StoreError>,
}

impl SearchService {
    pub async fn list_calls(&self, caller: &Caller, filter: &CallFilter) -> Result<Page<CallRecord>> {
        Ok(self.query_calls(caller, filter).await?.page)
    }

    pub(super) async fn query_calls(&self, caller: &Caller, filter: &CallFilter) -> Result<CallPage> {
        caller.require_permission(Permission::View)?;
        let mut query = CallQuery {
            service: self,
            caller,
            filter: filter.to_task_filter(),
            bounds: get_bounds(filter)?,
            limit: validate_page_size(filter.limit)?,
            records: BTreeMap::new(),
            loaded_tasks: BTreeSet::new(),
            read_error: None,
        };
        let boundary = match query.select_few_tasks().await? {
            Some(ids) => query.load_tasks(ids).await.map(|()| None)?,
            None => query.scan_call_indexes().await?,
        };
        Ok(query.into_page(boundary))
    }

    /// Counts every call in the store, by tool and outcome.
    pub async fn count_calls(&self, caller: &Caller) -> Result<BTreeMap<String, BTreeMap<Outcome, i64>>> {
        caller.require_permission(Permission::ViewAll)?;
        let mut counts = BTreeMap::<String, BTreeMap<_, _>>::new();
        for (tool, outcome, count) in self.list_call_counters(&TaskFilter::default()).await? {
            counts.entry(tool).or_default().insert(outcome, count);
        }
        for call in self.list_in_flight_calls(&TaskFilter::default()).await? {
            *counts.entry(call.tool).or_default().entry(Outcome::Pending).or_default() += 1;
        }
        Ok(counts)
    }

    /// Those with the most calls since `since` come first.
    ///
    /// It leaves out in-doubt calls, which have not ended, and skipped ones, which repeat or follow another call.
    pub async fn count_unsuccessful_calls(&self, caller: &Caller, since: Time) -> Result<Vec<UnsuccessfulCalls>> {
        caller.require_permission(Permission::ViewAll)?;
        let mut counters = self.list_call_counters(&TaskFilter::default()).await?;
        counters.retain(|(_, outcome, _)| {
            !matches!(outcome, Outcome::Ok | Outcome::Pending | Outcome::InDoubt | Outcome::Skipped)
        });
        let scans = counters.iter().map(|(tool, outcome, _)| {
            let index = keys::format_call_index(tool, *outcome);
            let range = IndexRange { index, start: CallPosition::encode_time(since).into(), end: None };
            range.scan_first(UnsuccessfulCalls::MAX_RECENT_COUNT)
        });
        let recent_calls = self.repository.store.scan_indexes(&scans.collect::<Vec<_>>()).await?;
        let mut rows = Vec::new();
        for ((tool, outcome, total_count), recent) in counters.into_iter().zip(recent_calls) {
            rows.push(UnsuccessfulCalls { tool, outcome, recent_count: recent.len(), total_count });
        }
        rows.sort_by_key(|row| std::cmp::Reverse((row.recent_count, row.total_count)));
        Ok(rows)
    }
}

fn get_bounds(filter: &CallFilter) -> Result<IndexRange> {
    let encode = |time: jiff::Timestamp| CallPosition::encode_time(time.into()).to_vec();
    let from = filter.since.map(encode).unwrap_or_default();
    let bounds = IndexRange { index: String::new(), start: from, end: filter.until.map(encode) };
    let Some(after) = &filter.after else { return Ok(bounds) };
    let cursor =
        CallPosition::parse(&hex::decode(after).map_err(to_cursor_error)?).ok_or_else(|| to_cursor_error(()))?;
    Ok(bounds.end_before(&cursor.encode()))
}

impl CallQuery<'_> {
    /// Returns every task that may have a matching call, unless there are more than [`MAX_SELECTED_TASKS`].
    async fn select_few_tasks(&self) -> Result<Option<Vec<TaskId>>> {
        let TaskFilter { agent, batch, key, state, reason, pin, .. } = &self.filter;
        let has_task_filter =
            agent.is_some() || batch.is_some() || key.is_some() || state.is_some() || reason.is_some() || pin.is_some();
        if !has_task_filter && self.caller.has_permission(Permission::ViewAll) {
            return Ok(None);
        }
        let sets = self.service.plan_task_query(self.caller, &self.filter).await?;
        let page = intersect_sets(&self.service.repository, &sets, None, MAX_SELECTED_TASKS).await?;
        Ok(page.cursor.is_none().then_some(page.ids))
    }

    /// Returns the position down to which every match has been collected, or `None` if all have been.
    async fn scan_call_indexes(&mut self) -> Result<Option<CallPosition>> {
        let in_flight_calls = self.service.list_in_flight_calls(&self.filter).await?;
        self.load_tasks(in_flight_calls.iter().map(|call| call.task).collect()).await?;
        let max_task_count = self.loaded_tasks.len() + self.limit + MAX_SKIPPED_JOURNALS;
        let counters = self.service.list_call_counters(&self.filter).await?;
        let indexes: Vec<_> =
            counters.iter().map(|(tool, outcome, _)| keys::format_call_index(tool, *outcome)).collect();
        let mut bounds = self.bounds.clone();
        let mut scanned_count = 0;
        loop {
            let scan_size = (self.limit + 1).max(scanned_count.min(MAX_SCAN_SIZE));
            let scans =
                indexes.iter().map(|index| IndexRange { index: index.clone(), ..bounds.clone() }.scan_last(scan_size));
            let chunks = self.service.repository.store.scan_indexes(&scans.collect::<Vec<_>>()).await?;
            scanned_count += chunks.iter().map(Vec::len).sum::<usize>();
            // Every index has been read down to here.
            let boundary = chunks.iter().filter_map(|chunk| CallPosition::parse(chunk.get(scan_size - 1)?)).max();
            let entries = chunks.iter().flatten().filter_map(|member| CallEntry::parse(member));
            let matching = entries.filter(|entry| self.matches_entry(entry)).map(|entry| entry.position);
            let mut positions: Vec<_> = matching.filter(|position| Some(*position) >= boundary).collect();
            positions.sort_by(|left, permission| permission.cmp(left));

            for chunk in positions.chunks(self.limit + 1) {
                self.load_tasks(chunk.iter().map(|position| position.id.task).collect()).await?;
                let last_position = chunk[chunk.len() - 1];
                if self.records.range(last_position..).count() > self.limit || self.loaded_tasks.len() > max_task_count
                {
                    return Ok(Some(last_position));
                }
            }
            match boundary {
                Some(boundary) if scanned_count < MAX_SCANNED_MEMBERS => bounds = bounds.end_before(&boundary.encode()),
                _ => return Ok(boundary),
            }
        }
    }

    fn matches_entry(&self, entry: &CallEntry) -> bool {
        self.caller.can_view(entry.submitter)
            && matches_filter(&self.filter.agent.as_deref(), &entry.agent)
            && matches_filter(&self.filter.batch.map(Some), &entry.position.id.task.get_batch_id())
    }

    /// Collects the matching calls of `ids` from their journals, so a stale index member cannot add a wrong row.
    async fn load_tasks(&mut self, mut ids: Vec<TaskId>) -> Result<()> {
        let repository = &self.service.repository;
        ids.retain(|id| self.loaded_tasks.insert(*id));
        for chunk in ids.chunks(JOURNALS_PER_READ) {
            let logs: Vec<_> = chunk.iter().map(|id| (id.to_log_id(), 0)).collect();
            for (id, entries) in chunk.iter().zip(repository.store.read_logs(&logs).await?) {
                let task = match Journal::<Task>::from_entries(id.to_log_id(), &entries) {
                    Ok(task) => task,
                    Err(error) => {
                        tracing::error!("{error}");
                        self.read_error = Some(error);
                        continue;
                    }
                };
                let batch = repository.get_batch_of_task(*id).await?;
                if self.caller.can_view(&task.facts.submitter.name)
                    && matches_task(&self.filter, &task, batch.as_ref().map(|batch| &***batch))
                {
                    self.collect_calls(&task, &entries);
                }
            }
        }
        Ok(())
    }

    fn collect_calls(&mut self, task: &Task, entries: &[bytes::Bytes]) {
        let mut decisions = read_decisions(task, entries);
        for (index, call) in (0..).zip(&task.calls) {
            let position = call.get_position(task.get_call_id(index));
            let encoded = position.encode();
            let is_in_bounds = self.bounds.start <= encoded && self.bounds.end.as_ref().is_none_or(|to| encoded < *to);
            if !is_in_bounds || !matches_call(&self.filter, call) {
                continue;
            }
            let record = CallRecord {
                id: position.id,
                time: position.time.to_timestamp(),
                tool: call.tool.to_string(),
                input: call.input.clone(),
                outcome: call.get_outcome(),
                result: call.get_output().map(|output| output.text.to_string()),
                decisions: decisions.remove(&index).unwrap_or_default(),
                task: task.id,
                key: task.submission.key.clone(),
                agent: task.submission.agent.clone(),
                submitter: task.facts.submitter.name.clone(),
            };
            self.records.insert(position, record);
            if self.records.len() > self.limit + 1 {
                self.records.pop_first();
            }
        }
    }

    /// Matches below `boundary` are left to the next page, because others may lie between them.
    fn into_page(mut self, boundary: Option<CallPosition>) -> CallPage {
        self.records.retain(|position, _| Some(*position) >= boundary);
        let mut cursor = boundary;
        if self.records.len() > self.limit {
            self.records.pop_first();
            cursor = self.records.keys().next().copied();
        }
        let items = self.records.into_values().rev().collect();
        let next = cursor.map(|position| hex::encode(position.encode()));
        CallPage { page: Page { items, next }, read_error: self.read_error }
    }
}

/// Returns the decisions by call index. The fold keeps only current approvals, so they are read from the entries.
fn read_decisions(task: &Task, entries: &[bytes::Bytes]) -> BTreeMap<u32, Vec<CallDecision>> {
    let mut decisions = BTreeMap::<u32, Vec<_>>::new();
    if task.is_erased {
        // Erasure keeps the names of the approvers, and no other part of a decision.
        for (index, call) in (0..).zip(&task.calls) {
            let users = call.approvers.iter().map(|approver| approver.name.clone());
            let approvals =
                users.map(|user| CallDecision { user, verdict: Verdict::Approve, edited: false, reason: None });
            decisions.insert(index, approvals.collect());
        }
        return decisions;
    }
    for entry in entries
        .iter()
        .flat_map(|bytes| Entry::decode(bytes))
        .filter(|entry| matches!(entry.kind.parse(), Ok(EventKind::Decided)))
    {
        if let Some(Ok(Event::Decided { call, decision })) = entry.parse_event() {
            let DecisionRecord { verdict, input, reason, .. } = *decision;
            let decision = CallDecision { user: entry.actor.into(), verdict, edited: input.is_some(), reason };
            decisions.entry(call).or_default().push(decision);
        }
    }
    decisions
}
