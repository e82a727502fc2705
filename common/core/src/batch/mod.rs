//! A batch's journal. Its tasks' commits are guarded by its length, so one event pauses or cancels them all.

use crate::command_history::CommandHistory;
use crate::journal::{Aggregate, EventMetadata, InvalidTransition, Projection};
use crate::keys::{self, TaskStatus};
use crate::stored::StoredName;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use strum::VariantArray;
use turno_types::api::{self, BatchState, Outcome, Reason, State};
use turno_types::id::{BatchId, JournalOwner, LogId};
use turno_types::money::{Usage, Usd};
use turno_types::time::Time;

/// `key` is the keyed hash of a command's idempotency key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BatchEvent {
    /// Its tasks are about to be written. They are neither visible nor runnable until it is opened.
    Staged(Box<BatchSpec>),
    Opened {
        total: u32,
        skipped: u32,
    },
    /// It will never be opened.
    Discarded {},
    Paused {
        reason: Option<String>,
        key: Option<String>,
    },
    Resumed {
        budget: Option<Usd>,
        #[serde(default)]
        keeps_limit: bool,
        reason: Option<String>,
        key: Option<String>,
    },
    Cancelled {
        reason: Option<String>,
        key: Option<String>,
    },
    Retried {
        fresh: bool,
        #[serde(default)]
        failed_calls: bool,
        reason: Option<String>,
        key: Option<String>,
    },
    /// A command had no effect. Its key is recorded so that a resent copy has none either, whatever happens meanwhile.
    Unchanged {
        key: String,
    },
    /// The latest command has been applied to each of its tasks.
    #[serde(rename = "swept")]
    Propagated {},
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BatchSpec {
    pub name: String,
    pub agent: String,
    pub model: Option<String>,
    pub columns: Vec<String>,
    /// The keyed hash of its rows, if submitting them again should return this batch.
    pub rows: Option<String>,
    /// Whether its tasks have keys or row identities. Such batches are staged one at a time for each agent.
    pub keyed: bool,
    pub key_column: Option<String>,
    pub limit: Option<u32>,
    pub priority: u32,
    pub budget: Option<Usd>,
    pub dry_run: bool,
    pub economy: bool,
    pub idempotency: Option<Idempotency>,
    /// Whether its tasks maintain [`keys::format_beyond_limit_counter`]. Batches stored by the first release do not.
    #[serde(default)]
    pub has_beyond_limit_counters: bool,
}

/// Keyed hashes that identify the request which submitted a batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Idempotency {
    /// Of the submitter and the idempotency key.
    pub key: String,
    /// Of the rows and the options.
    pub request: String,
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub id: BatchId,
    pub spec: BatchSpec,
    pub submitter: String,
    pub created_at: Time,
    pub is_open: bool,
    pub total: u32,
    pub skipped: u32,
    pub limit: Option<u32>,
    pub budget: Option<Usd>,
    pub is_paused: bool,
    pub cancelled_at: Option<Time>,
    /// The command that is still being applied to each of its tasks.
    pub propagation: Option<Propagation>,
    pub commands: CommandHistory,
    /// From each cancel to the retry after it. All are kept, because a cancel can interrupt a retry's propagation.
    cancelled_periods: Vec<RangeInclusive<Time>>,
    is_staging: bool,
}

#[derive(Clone, Debug)]
pub struct Propagation {
    pub command: BatchCommand,
    pub actor: String,
    pub time: Time,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchCommand {
    Discard,
    Cancel,
    /// Applies to failed tasks, to those that were cancelled with the batch and, with `failed_calls`, to those that
    /// completed with a failed call.
    Retry {
        fresh: bool,
        failed_calls: bool,
    },
}

impl Batch {
    pub fn is_staging(&self) -> bool {
        self.is_staging
    }

    /// Whether a task that was cancelled at `time` was cancelled with the batch, which has been retried since.
    pub fn was_cancelled_at(&self, time: Time) -> bool {
        self.cancelled_periods.iter().any(|period| period.contains(&time))
    }

    /// Returns the last row whose task may start.
    pub fn get_last_startable_row(&self) -> u32 {
        if self.is_paused || self.cancelled_at.is_some() { 0 } else { self.limit.unwrap_or(u32::MAX).min(self.total) }
    }

    fn holds_tasks(&self) -> bool {
        if self.cancelled_at.is_some() {
            self.propagation.is_some()
        } else {
            self.get_last_startable_row() < self.total
        }
    }

    /// Returns the status of the task in `row`, given `own_status` and the batch's pause, limit or cancel.
    pub fn get_effective_status(&self, row: u32, own_status: TaskStatus) -> TaskStatus {
        match own_status.state {
            State::Queued | State::Waiting if self.cancelled_at.is_some() => State::Cancelled.into(),
            State::Queued if row > self.get_last_startable_row() => HELD_STATUS,
            _ => own_status,
        }
    }

    /// Returns the number of unstarted tasks past the limit whose own status is `status`.
    fn count_beyond_limit(&self, status: TaskStatus, counters: &BTreeMap<String, i64>) -> u32 {
        let read_counter = |name: String| counters.get(&name).map_or(0, |count| *count as u32);
        match self.limit {
            Some(_) if self.cancelled_at.is_some() => 0,
            Some(_) if self.spec.has_beyond_limit_counters => read_counter(keys::format_beyond_limit_counter(status)),
            Some(limit) if status.state == State::Queued => {
                read_counter(status.to_key()).min(self.total.saturating_sub(limit))
            }
            _ => 0,
        }
    }

    /// Moves this batch's tasks in `totals` from their own statuses to their effective statuses.
    pub fn adjust_counts(&self, totals: &mut StatusCounts, counters: &BTreeMap<String, i64>) {
        for (own_status, count) in iter_status_counts(counters) {
            let held_count = self.count_beyond_limit(own_status, counters).min(count);
            totals.remove_status(own_status, count);
            totals.add_status(HELD_STATUS, held_count);
            totals.add_status(self.get_effective_status(1, own_status), count - held_count);
        }
    }

    /// `counters` is the group [`keys::format_batch_group`].
    pub fn to_view(&self, counters: &BTreeMap<String, i64>) -> api::Batch {
        let mut totals = StatusCounts::default();
        iter_status_counts(counters).for_each(|(own_status, count)| totals.add_status(own_status, count));
        self.adjust_counts(&mut totals, counters);
        let open_count: u32 = totals.counts.iter().filter(|(state, _)| !state.is_final()).map(|(_, count)| count).sum();
        let open_beyond_limit_count: u32 =
            iter_status_counts(counters).map(|(own_status, _)| self.count_beyond_limit(own_status, counters)).sum();
        let read_measure = |name: &str| counters.get(name).copied().unwrap_or_default();
        let parse_unsuccessful = |(name, count): (&String, &i64)| {
            Some((Outcome::from_stored_name(name.strip_prefix(keys::UNSUCCESSFUL_CALLS_PREFIX)?)?, *count as u32))
        };
        api::Batch {
            id: self.id,
            name: self.spec.name.clone(),
            agent: self.spec.agent.clone(),
            model: self.spec.model.clone(),
            submitter: self.submitter.clone(),
            state: match open_count {
                _ if self.cancelled_at.is_some() => BatchState::Cancelled,
                0 if self.propagation.is_none() => BatchState::Finished,
                _ if self.is_paused => BatchState::Paused,
                1.. if open_count <= open_beyond_limit_count => BatchState::Held,
                _ => BatchState::Running,
            },
            version: self.commands.version,
            total: self.total,
            skipped: self.skipped,
            skipped_rows: Vec::new(),
            existing: false,
            counts: totals.counts,
            reasons: totals.reasons,
            unsuccessful_calls: counters.iter().filter_map(parse_unsuccessful).collect(),
            usage: Usage::from_counters(read_measure),
            cost: Usd(read_measure(keys::COST)),
            budget: self.budget,
            exhausted_budget: None,
            limit: self.limit,
            held: self.count_beyond_limit(State::Queued.into(), counters),
            priority: self.spec.priority,
            dry_run: self.spec.dry_run,
            economy: self.spec.economy,
            created_at: self.created_at.to_timestamp(),
        }
    }
}

fn iter_status_counts(counters: &BTreeMap<String, i64>) -> impl Iterator<Item = (TaskStatus, u32)> {
    counters.iter().filter_map(|(name, count)| Some((TaskStatus::parse(name)?, *count as u32)))
}

const HELD_STATUS: TaskStatus = TaskStatus { state: State::Waiting, reason: Some(Reason::Paused) };

/// Tasks counted by state, every state included, and by reason.
pub struct StatusCounts {
    pub counts: BTreeMap<State, u32>,
    pub reasons: BTreeMap<Reason, u32>,
}

impl Default for StatusCounts {
    fn default() -> Self {
        Self { counts: State::VARIANTS.iter().map(|state| (*state, 0)).collect(), reasons: BTreeMap::new() }
    }
}

impl StatusCounts {
    pub fn add_status(&mut self, status: TaskStatus, count: u32) {
        *self.counts.entry(status.state).or_default() += count;
        if let Some(reason) = status.reason.filter(|_| count > 0) {
            *self.reasons.entry(reason).or_default() += count;
        }
    }

    /// Saturates at 0, because the two counts may have been read at different times.
    fn remove_status(&mut self, status: TaskStatus, count: u32) {
        let subtract = |total: &mut u32| *total = total.saturating_sub(count);
        self.counts.entry(status.state).and_modify(subtract);
        status.reason.and_then(|reason| self.reasons.get_mut(&reason)).map(subtract);
        self.reasons.retain(|_, count| *count > 0);
    }
}

impl Aggregate for Batch {
    type Event = BatchEvent;

    fn new_empty(log: LogId) -> Self {
        let JournalOwner::Batch(id) = JournalOwner::from_log_id(log) else {
            panic!("{log:?} is not the log of a batch")
        };
        Self {
            id,
            spec: BatchSpec::default(),
            submitter: String::new(),
            created_at: Time::default(),
            is_open: false,
            total: 0,
            skipped: 0,
            limit: None,
            budget: None,
            is_paused: false,
            cancelled_at: None,
            propagation: None,
            commands: CommandHistory::default(),
            cancelled_periods: Vec::new(),
            is_staging: false,
        }
    }

    fn apply_event(&mut self, metadata: EventMetadata, event: BatchEvent) -> Result<(), InvalidTransition> {
        let build_propagation =
            |command, reason| Some(Propagation { command, actor: metadata.actor.into(), time: metadata.time, reason });
        match event {
            BatchEvent::Staged(spec) if metadata.seq == 0 => {
                self.submitter = metadata.actor.into();
                self.created_at = metadata.time;
                self.is_staging = true;
                self.limit = spec.limit;
                self.budget = spec.budget;
                self.spec = *spec;
            }
            BatchEvent::Opened { total, skipped } if self.is_staging => {
                self.is_staging = false;
                self.is_open = true;
                self.total = total;
                self.skipped = skipped;
            }
            BatchEvent::Discarded {} if self.is_staging => {
                self.is_staging = false;
                self.propagation = build_propagation(BatchCommand::Discard, None);
            }
            BatchEvent::Staged(_) | BatchEvent::Opened { .. } | BatchEvent::Discarded {} => {
                return Err(InvalidTransition("a batch is staged once, and then opened or discarded"));
            }
            BatchEvent::Paused { key, .. } => {
                self.commands.record_command(key);
                self.is_paused = true;
            }
            BatchEvent::Resumed { budget, keeps_limit, key, .. } => {
                self.commands.record_command(key);
                self.is_paused = false;
                self.limit = self.limit.filter(|_| keeps_limit);
                self.budget = budget.or(self.budget);
            }
            BatchEvent::Cancelled { reason, key } => {
                self.commands.record_command(key);
                self.cancelled_at = Some(metadata.time);
                self.is_paused = false;
                self.propagation = build_propagation(BatchCommand::Cancel, reason);
            }
            BatchEvent::Retried { fresh, failed_calls, reason, key } => {
                self.commands.record_command(key);
                self.cancelled_periods.extend(self.cancelled_at.take().map(|start| start..=metadata.time));
                self.propagation = build_propagation(BatchCommand::Retry { fresh, failed_calls }, reason);
            }
            BatchEvent::Unchanged { key } => self.commands.record_key(Some(key)),
            BatchEvent::Propagated {} => self.propagation = None,
        }
        Ok(())
    }

    fn project(&self, projection: &mut Projection) {
        if self.is_staging || self.propagation.is_some() {
            projection.add_member(keys::PENDING_BATCHES, self.id.to_log_id().0);
        }
        if self.is_open && self.holds_tasks() {
            projection.add_member(keys::HOLDING_BATCHES, self.id.to_log_id().0);
        }
        if self.is_open {
            projection.add_member(keys::BATCHES, self.id.to_log_id().0);
            self.spec.rows.iter().for_each(|rows| projection.set_owner(keys::format_rows_key(rows), self.id));
            if let Some(idempotency) = &self.spec.idempotency {
                projection.set_owner(keys::format_batch_idempotency_key(&idempotency.key), self.id);
            }
        } else if self.spec.keyed && (self.is_staging || self.propagation.is_some()) {
            // Held until a discarded batch is deleted, so that the next batch does not conflict with its task keys.
            projection.set_owner(keys::format_staging_key(&self.spec.agent), self.id);
        }
    }
}
