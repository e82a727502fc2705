//! Log lines about tasks. Most are derived from the entries that a process commits, so no writer can omit one.

use crate::batch::BatchEvent;
use crate::cluster::ClusterEvent;
use crate::journal::Entry;
use crate::task::event::{Event, EventKind};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use tracing::field::display;
use turno_types::id::{BatchId, JournalOwner, TaskId};

#[doc(hidden)]
pub use hex::encode as hex;

/// Applies to each kind. Further lines are logged at `debug`, so that a large batch does not flood the log.
const MAX_LINES_PER_SECOND: u32 = 10;

/// Logs at a level such as `WARN`, with the task id and the trace id. Neither is computed if the level is disabled.
#[macro_export]
macro_rules! log_task {
    ($level:ident, $task:expr, $($rest:tt)+) => {
        tracing::event!(
            tracing::Level::$level,
            task = %$task,
            trace_id = %$crate::telemetry::log::hex($task.get_trace_id()),
            $($rest)+
        )
    };
}

/// Logs a committed entry of the journal of `owner`. No customer text is logged.
pub(crate) fn log_entry(owner: JournalOwner, entry: &Entry) {
    match owner {
        JournalOwner::Task(task) => log_task_entry(task, entry),
        JournalOwner::Batch(batch) => log_batch_entry(batch, entry),
        JournalOwner::Cluster(_) => log_cluster_entry(entry),
    }
}

fn log_task_entry(task: TaskId, entry: &Entry) {
    let Entry { kind, actor, seq, .. } = *entry;
    // Most entries are logged without parsing their content, which can be large.
    let event_kind = kind.parse::<EventKind>().ok().filter(|kind| is_notable(*kind) && entry.body.is_some());
    let Some(event_kind) = event_kind else { return log_task!(DEBUG, task, seq, by = actor, "task {kind}") };
    let event = match event_kind {
        EventKind::Failed | EventKind::Decided => entry.parse_event::<Event>().and_then(Result::ok),
        _ => None,
    };
    let (reason, verdict) = match event {
        Some(Event::Failed { reason, .. }) => (Some(display(reason)), None),
        Some(Event::Decided { decision, .. }) => (None, Some(display(decision.verdict))),
        _ => (None, None),
    };
    match acquire_log_permit(event_kind.into()).map(|count| (count > 0).then_some(count)) {
        None => log_task!(DEBUG, task, seq, by = actor, reason, verdict, "task {kind}"),
        Some(unlogged) if event_kind == EventKind::Failed => {
            log_task!(WARN, task, by = actor, reason, unlogged, "task {kind}");
        }
        Some(unlogged) => log_task!(INFO, task, by = actor, verdict, unlogged, "task {kind}"),
    }
}

/// Returns whether `kind` is a final event or a user's action.
fn is_notable(kind: EventKind) -> bool {
    use EventKind::{Cancelled, Completed, Decided, Erased, Expedited, Failed, Paused, Replied, Resumed, Retried};
    matches!(kind, Completed | Failed | Cancelled | Decided | Paused | Resumed | Retried | Expedited | Replied | Erased)
}

fn log_batch_entry(batch: BatchId, entry: &Entry) {
    let Entry { kind, actor, .. } = *entry;
    match entry.parse_event::<BatchEvent>() {
        Some(Ok(BatchEvent::Staged(_) | BatchEvent::Propagated {})) => {
            tracing::debug!(%batch, by = actor, "batch {kind}");
        }
        _ => tracing::info!(%batch, by = actor, "batch {kind}"),
    }
}

fn log_cluster_entry(entry: &Entry) {
    let Entry { kind, actor, .. } = *entry;
    let (queue, new_state) = match entry.parse_event::<ClusterEvent>() {
        Some(Ok(ClusterEvent::Paused { queue, .. })) => (queue, "paused"),
        Some(Ok(ClusterEvent::Resumed { queue, .. })) => (queue, "resumed"),
        _ => return tracing::debug!(by = actor, "cluster {kind}"),
    };
    let subject = if queue.resource.is_empty() { "everything" } else { &queue.resource };
    tracing::info!(by = actor, "{subject} is {new_state}");
}

/// Returns `None` if the rate limit for lines of `kind` is reached, and otherwise the number of lines that were
/// suppressed since the previous permit.
pub fn acquire_log_permit(kind: &'static str) -> Option<u64> {
    struct Window {
        started_at: Instant,
        line_count: u32,
        suppressed_count: u64,
    }
    static WINDOWS: Mutex<BTreeMap<&str, Window>> = Mutex::new(BTreeMap::new());

    let mut windows = WINDOWS.lock();
    let now = Instant::now();
    let window = windows.entry(kind).or_insert(Window { started_at: now, line_count: 0, suppressed_count: 0 });
    if now - window.started_at >= Duration::from_secs(1) {
        window.started_at = now;
        window.line_count = 0;
    }
    if window.line_count == MAX_LINES_PER_SECOND {
        window.suppressed_count += 1;
        return None;
    }
    window.line_count += 1;
    Some(std::mem::take(&mut window.suppressed_count))
}
