//! The name of every index, counter group and key in the store, and the encodings of index members.
//!
//! No name contains customer text.

mod members;

pub use members::{
    ArchivedRow, BatchedRequestMember, ClaimMember, Partition, ReadyMember, ReviewMember, ReviewTopic, TimerMember,
    WaiterMember, get_batch_range, parse_log_id, parse_task_id,
};

use crate::stored::StoredName;
use turno_types::api::{Outcome, Reason, State};
use turno_types::digest::Digest;
use turno_types::id::{BatchId, JournalOwner, LogId, MessageBatchJobId};

/// Index of [`ReadyMember`]: the queued tasks.
pub const READY: &str = "ready";
/// Index of [`ClaimMember`]: the claimed tasks.
pub const CLAIMS: &str = "claims";
/// Index of [`TimerMember`].
pub const TIMERS: &str = "timers";
/// Index of [`WaiterMember`]: the waiters of all wait queues, grouped by queue.
pub const WAITING: &str = "waiting";
/// Index of [`WaiterMember`]: the unfinished tasks that lack their `serial_by` permit, whether or not they wait yet.
pub const SERIAL_PENDING: &str = "upcoming";
/// Index of the ids of the tasks whose deferred request is not yet part of a Message Batch.
pub const DEFERRED: &str = "deferred";
/// Index of [`BatchedRequestMember`].
pub const BATCHED_REQUESTS: &str = "posted";
/// Index of the ids of the Message Batch jobs whose results are pending.
pub const MESSAGE_BATCH_JOBS: &str = "parcels";
/// Index of the log ids of opened batches.
pub const BATCHES: &str = "batches";
/// Index of the log ids of batches that are being staged, or whose latest command is still being propagated.
pub const PENDING_BATCHES: &str = "unsettled";
/// Index of the log ids of batches whose pause, limit or cancel overrides the status of their tasks.
pub const HOLDING_BATCHES: &str = "holding";
/// Index of the names of workers.
pub const WORKERS: &str = "workers";
/// Index of [`ArchivedRow`].
pub const ARCHIVED: &str = "archived";
/// Index of the archived tasks outside batches: the task id, then the submitter's name.
pub const ARCHIVED_TASKS: &str = "archived_tasks";
/// Index of the log ids of the tasks and batches that are fenced because their journals are corrupt.
pub const UNREADABLE: &str = "unreadable";
/// Index of the dashboard sessions that were signed out and have not expired.
pub const REVOKED_SESSIONS: &str = "signed-out";
/// Index of the first byte of a trace id, then the task id. With only 256 prefixes, inserts stay nearly sequential; a
/// lookup hashes 1/256 of the task ids.
pub const BY_TRACE_ID: &str = "by_trace_id";
/// Index of a `ShortId::suffix`, then the task id. It omits the tasks of batches, whose suffix is in [`BATCHES`].
pub const BY_SHORT_ID: &str = "by_short_id";

/// Counters named `AGENT/STATUS`. Each has an index of task ids; see [`format_counter_index`].
pub const TASKS: &str = "tasks";
/// Counters named `TOOL/OUTCOME`. Each has an index of task ids; see [`format_counter_index`].
pub const CALLS: &str = "calls";
/// Counters of open reviews, named by kind. Each has an index of [`ReviewMember`].
pub const REVIEWS: &str = "requests";
/// Counters of open reviews, named by [`ReviewTopic`]. Each has an index of [`ReviewMember`].
pub const REVIEW_TOPICS: &str = "topics";
/// Counters named `AGENT/MEASURE`.
pub const USAGE: &str = "usage";
/// Counters named by a budget's wait queue: the part of its meter that is reserved and may still be released.
pub const RESERVED: &str = "reserved";
/// The group of the counter [`ARCHIVED_TASK_COUNT`].
pub const ARCHIVE: &str = "archive";
/// The counter of archived tasks, in the group [`ARCHIVE`].
pub const ARCHIVED_TASK_COUNT: &str = "tasks";

/// The measure name for cost. The other measures are the fields of `Usage`.
pub const COST: &str = "cost";

/// A batch's counter of retries of and replies to its tasks, which distinguishes one completion from the next.
pub const REOPENED: &str = "reopened";

/// Holds the leader lease: a value that the leading dispatcher changes on each renewal.
pub const LEADER: &str = "leader";
/// Holds the circuit breakers that are not closed.
pub const CIRCUIT_BREAKERS: &str = "circuit-breakers";
/// Holds the name of each feed consumer, with a recent time at which it ran.
pub const FEED_CONSUMERS: &str = "readers";
/// Holds the key of the keyed hasher. It is created with the store and never changes, or stored hashes would not match.
pub const HASH_KEY: &str = "blinding-key";
/// Holds the high-water mark of the latest audit checkpoint.
pub const LATEST_CHECKPOINT: &str = "checkpoint/latest";
/// Holds the progress of a restore, while one is unfinished.
pub const RESTORE_PROGRESS: &str = "restoring";

/// The prefix of a batch's counters of unsuccessful calls. The outcome follows it.
pub const UNSUCCESSFUL_CALLS_PREFIX: &str = "calls/";

/// The journal of pauses.
pub const CLUSTER_LOG: LogId = JournalOwner::get_cluster_log_id(0);
/// The journal of archives, backups and restores.
pub const MAINTENANCE_LOG: LogId = JournalOwner::get_cluster_log_id(1);

pub fn format_counter_index(group: &str, counter: &str) -> String {
    [group, "/", counter].concat()
}

/// Returns the name of the group of `batch`, whose counters are named by status and by measure.
pub fn format_batch_group(batch: BatchId) -> String {
    batch.to_string()
}

/// Returns the name of a batch's counter of the unstarted tasks past its `limit` that have `status`.
pub fn format_beyond_limit_counter(status: TaskStatus) -> String {
    format!("beyond_limit/{}", status.to_key())
}

/// Counters named by task id: the tasks that were made of the row whose keyed hash is `identity`.
pub fn format_row_group(identity: &str) -> String {
    format!("row/{identity}")
}

/// Index of the rows of a batch's file that were skipped.
pub fn format_skipped_rows_index(batch: BatchId) -> String {
    format!("skipped/{batch}")
}

/// Holds the id of the batch that was submitted with this idempotency key.
pub fn format_batch_idempotency_key(hash: &str) -> String {
    format!("batch_key/{hash}")
}

/// Index of the tasks that use the agent snapshot `digest`.
pub fn format_snapshot_index(digest: &Digest) -> String {
    format!("pinned/{}", digest.to_short_hex())
}

pub fn format_snapshot_key(digest: &Digest) -> String {
    format!("pin/{digest}")
}

/// Holds the id of the task that has the key.
pub fn format_task_key(hash: &str) -> String {
    format!("key/{hash}")
}

/// Holds the id of the call that used the value.
pub fn format_once_key(hash: &str) -> String {
    format!("once/{hash}")
}

/// Holds the id of the batch whose rows have the keyed hash `hash`.
pub fn format_rows_key(hash: &str) -> String {
    format!("rows/{hash}")
}

/// Holds the id of the only batch that may currently acquire task keys for `agent`.
pub fn format_staging_key(agent: &str) -> String {
    format!("staging/{agent}")
}

/// Holds a value that keeps changing while `batch` is being staged.
pub fn format_progress_key(batch: BatchId) -> String {
    format!("progress/{batch}")
}

pub fn format_job_key(job: MessageBatchJobId) -> String {
    format!("parcel/{job}")
}

pub fn format_worker_key(worker: &str) -> String {
    format!("worker/{worker}")
}

/// Holds the feed position of `consumer`.
pub fn format_cursor_key(consumer: &str) -> String {
    format!("cursor/{consumer}")
}

/// Holds the latest error of `consumer`.
pub fn format_consumer_error_key(consumer: &str) -> String {
    format!("fault/{consumer}")
}

/// Returns the name of the index of the ids of the tasks that `submitter` submitted.
pub fn format_submitter_index(submitter: &str) -> String {
    ["by_submitter/", submitter].concat()
}

/// Returns the name of the index of `CallEntry` for `tool` and `outcome`.
pub fn format_call_index(tool: &str, outcome: Outcome) -> String {
    ["by_call_time/", tool, "/", outcome.to_stored_name()].concat()
}

/// Returns the key of the search index backfill's state. `store_hash` is a keyed hash that identifies the store.
pub fn format_backfill_key(store_hash: &str) -> String {
    format!("backfill/{store_hash}")
}

/// Returns the name of a group of counters of finished tasks, named `SLOT/STATE/BUCKET` and `SLOT/cost`.
pub fn format_time_series_group(slot_seconds: i64, group_number: i64) -> String {
    format!("ended/{slot_seconds}/{group_number}")
}

/// Returns the name of a group of counters of attempts, named `MINUTE/RESULT/TOOL`. `TOOL` is empty for the model.
pub fn format_attempts_group(group_number: i64) -> String {
    format!("attempts/{group_number}")
}

/// Returns the key of the signed audit checkpoint `number`.
pub fn format_checkpoint_key(number: u64) -> String {
    format!("checkpoint/{number:012}")
}

/// Returns the name of the index of the pending deliveries of `webhook`, which is also its feed consumer's name.
pub fn format_webhook_index(webhook: &str) -> String {
    format!("webhook/{webhook}")
}

/// Returns the key of the id of the latest event about `subject` that was added to `webhook_index`.
pub fn format_webhook_event_key(webhook_index: &str, subject: impl std::fmt::Display) -> String {
    format!("{webhook_index}/{subject}")
}

/// Returns whether `key` describes the store's processes or feed, and so is meaningless in a backup.
pub fn is_transient(key: &str) -> bool {
    [LEADER, FEED_CONSUMERS, CIRCUIT_BREAKERS].contains(&key)
        || [format_worker_key, format_cursor_key, format_consumer_error_key]
            .iter()
            .any(|format_key| key.starts_with(&format_key("")))
}

/// Parses the id in the value of an ownership key.
pub fn parse_owner<Id: std::str::FromStr>(value: &[u8]) -> Option<Id> {
    str::from_utf8(value).ok()?.parse().ok()
}

pub fn format_call_counter(tool: &str, outcome: Outcome) -> String {
    [tool, "/", outcome.to_stored_name()].concat()
}

/// Returns the tool and the outcome in the name of a [`CALLS`] counter.
pub fn parse_call_counter(name: &str) -> Option<(&str, Outcome)> {
    let (tool, outcome) = name.rsplit_once('/')?;
    Some((tool, Outcome::from_stored_name(outcome)?))
}

/// A task's state with its reason, written `waiting/approval` or `queued`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskStatus {
    pub state: State,
    pub reason: Option<Reason>,
}

impl TaskStatus {
    pub fn to_key(self) -> String {
        let state = self.state.to_stored_name();
        self.reason.map_or_else(|| state.to_owned(), |reason| [state, "/", reason.to_stored_name()].concat())
    }

    pub fn parse(name: &str) -> Option<Self> {
        Some(match name.split_once('/') {
            Some((state, reason)) => {
                Self { state: State::from_stored_name(state)?, reason: Some(Reason::from_stored_name(reason)?) }
            }
            None => Self { state: State::from_stored_name(name)?, reason: None },
        })
    }

    /// Returns the agent and the status in the name of a [`TASKS`] counter.
    pub fn parse_counter_name(name: &str) -> Option<(&str, Self)> {
        let (agent, status) = name.split_once('/')?;
        Some((agent, Self::parse(status)?))
    }
}

impl From<State> for TaskStatus {
    fn from(state: State) -> Self {
        Self { state, reason: None }
    }
}
