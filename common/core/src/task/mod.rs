//! A task, as the fold of its journal.

mod batch_row;
mod call;
mod conversation;
pub mod event;
mod fold;
mod phase;
mod projection;
pub mod snapshot;
mod tombstone;
mod transcript;
mod view;

pub use call::{Approver, Call, CallState, Review, ReviewCause, SEND_DEADLINE, ScheduledRetry};
pub use conversation::{Conversation, LastText, Message, NextAction, list_unknown_tools};
pub use phase::{Claim, TaskEnd, TaskPhase};
pub use tombstone::{ERASED, Tombstone};
pub use transcript::{TranscriptMessage, Turn};

use crate::command_history::CommandHistory;
use crate::journal::EventMetadata;
use crate::keys::TaskStatus;
use crate::task::event::{Event, Submission, Wait};
use crate::wait_queue::{Permit, WaitQueue, WaitQueueKind};
use std::sync::Arc;
use std::time::Duration;
use turno_config::rules::{PreviousCall, Scope, TaskAttributes};
use turno_types::api::{Outcome, Reason, ReviewKind, State};
use turno_types::digest::Digest;
use turno_types::id::{CallId, MessageBatchJobId, ReviewId, TaskId};
use turno_types::money::{Usage, Usd};
use turno_types::time::Time;

/// The agent name of a task that consists of one manual call. This value is stored.
pub const MANUAL_CALL_AGENT: &str = "(by hand)";

#[derive(Clone, Debug)]
pub struct Task {
    pub id: TaskId,
    pub submission: Submission,
    pub facts: Arc<TaskAttributes>,
    pub created_at: Time,
    /// When it was submitted, or last replied to or retried.
    pub opened_at: Time,
    /// When it entered its current status.
    pub status_changed_at: Time,
    /// The reason and duration of the wait that ended at `status_changed_at`, if any.
    pub last_wait: Option<(Reason, Duration)>,
    pub snapshot: Option<Digest>,
    pub conversation: Conversation,
    /// Every call that the model has proposed, in order.
    pub calls: Vec<Call>,
    /// The index in `calls` of the first call of the latest turn.
    pub first_call_of_turn: usize,
    /// The index of the first call since the last user message or fresh retry.
    pub first_call_since_message: usize,
    pub messages: Vec<TranscriptMessage>,
    pub turns: Vec<Turn>,
    pub usage: Usage,
    pub cost: Usd,
    pub reservation: Option<Reservation>,
    pub deferral: Option<Deferral>,
    pub phase: TaskPhase,
    /// The permits that it has acquired and not yet used.
    pub permits: Vec<Permit>,
    /// The number of leases that have expired on it since it last made progress.
    pub crash_count: u32,
    pub is_paused: bool,
    /// Whether a worker has ever claimed it.
    pub has_started: bool,
    pub reply_keys: Vec<String>,
    pub decision_keys: Vec<String>,
    pub commands: CommandHistory,
    /// Whether its next request ignores an open circuit breaker, because a user asked for it.
    pub is_expedited: bool,
    pub is_erased: bool,
    reopen_count: u32,
    /// The length of `calls` when the task was last retried after completing. Those calls no longer count as failures.
    pub superseded_call_count: usize,
    /// The keyed hashes of the keys that were assigned to it after submission.
    assigned_key_hashes: Vec<String>,
    /// The amounts charged to its agent's daily budget, each with the `seq` of its event.
    daily_spend: Vec<(u32, Usd)>,
    /// Usage and cost when a claim was last released. Counters use these values, which saves writes on each turn.
    reported_totals: (Usage, Usd),
    /// The `seq` of the event that put it in its current state.
    state_seq: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    pub amount: Usd,
    pub max_tokens: u32,
    is_daily: bool,
}

/// A model request that uses the Message Batches API. The task's reservation lasts as long as the deferral.
#[derive(Clone, Copy, Debug)]
pub struct Deferral {
    pub deferred_at: Time,
    pub snapshot: Digest,
    /// Once this is set, the request may be billed.
    pub job: Option<MessageBatchJobId>,
    /// A reply or a fresh retry has since changed the conversation, so only the response's cost is recorded.
    pub is_outdated: bool,
}

impl Task {
    pub fn get_status(&self) -> TaskStatus {
        let waiting = |reason| TaskStatus { state: State::Waiting, reason: Some(reason) };
        match &self.phase {
            // A cancel takes effect only once the result of the in-flight write is recorded.
            TaskPhase::Ended { .. } if self.is_writing() => State::Running.into(),
            TaskPhase::Ended { end, .. } => end.status,
            TaskPhase::Claimed(_) => State::Running.into(),
            _ if self.is_paused => waiting(Reason::Paused),
            _ if self.deferral.is_some() => waiting(Reason::Model),
            TaskPhase::Waiting(Wait::Decision) if self.has_in_doubt_call() => waiting(Reason::Doubt),
            TaskPhase::Waiting(Wait::Decision) => waiting(Reason::Approval),
            TaskPhase::Waiting(Wait::Until { reason, .. }) => waiting(*reason),
            TaskPhase::Waiting(Wait::Queue { permit, .. }) => waiting(permit.queue.get_wait_reason()),
            TaskPhase::Idle => State::Queued.into(),
        }
    }

    pub fn get_claim(&self) -> Option<&Claim> {
        match &self.phase {
            TaskPhase::Claimed(claim) => Some(claim),
            TaskPhase::Ended { claim, .. } => claim.as_ref(),
            TaskPhase::Idle | TaskPhase::Waiting(_) => None,
        }
    }

    pub fn get_wait(&self) -> Option<&Wait> {
        if let TaskPhase::Waiting(wait) = &self.phase { Some(wait) } else { None }
    }

    pub fn get_end(&self) -> Option<&TaskEnd> {
        if let TaskPhase::Ended { end, .. } = &self.phase { Some(end) } else { None }
    }

    pub fn is_claimed(&self) -> bool {
        self.get_claim().is_some()
    }

    /// Returns whether a final event is recorded. The state is still `running` while a write is in flight.
    pub fn has_ended(&self) -> bool {
        self.get_end().is_some()
    }

    pub fn get_state(&self) -> State {
        self.get_status().state
    }

    pub fn is_cancelled(&self) -> bool {
        self.get_end().is_some_and(|end| end.status.state == State::Cancelled)
    }

    pub fn has_estimated_cost(&self) -> bool {
        self.turns.iter().any(|turn| turn.cost_is_estimate)
    }

    pub fn get_message_batch_job(&self) -> Option<MessageBatchJobId> {
        self.deferral?.job
    }

    /// Returns whether its request is deferred and not yet part of a Message Batch.
    pub fn is_awaiting_message_batch(&self) -> bool {
        self.deferral.is_some_and(|deferral| deferral.job.is_none())
    }

    pub fn is_writing(&self) -> bool {
        self.iter_turn_calls().any(|(_, call)| call.is_running() && !call.is_read())
    }

    pub fn has_in_doubt_call(&self) -> bool {
        self.iter_open_reviews().any(|(_, review)| review.get_kind() == ReviewKind::Doubt)
    }

    /// Iterates over the calls of the latest turn, with their indexes in `calls`. All earlier calls have finished.
    pub fn iter_turn_calls(&self) -> impl Iterator<Item = (u32, &Call)> + Clone {
        (self.first_call_of_turn as u32..).zip(&self.calls[self.first_call_of_turn..])
    }

    /// Iterates over the open reviews, each with the index of its call.
    pub fn iter_open_reviews(&self) -> impl Iterator<Item = (u32, &Review)> {
        self.iter_turn_calls().filter_map(|(index, call)| Some((index, call.get_open_review()?)))
    }

    pub fn get_call_id(&self, index: u32) -> CallId {
        CallId { task: self.id, index }
    }

    /// Returns the span id of the call at `index`, which is the parent of the tool's own spans.
    pub fn get_call_span_id(&self, index: u32) -> [u8; 8] {
        self.id.get_span_id(self.calls[index as usize].seq, index + 1)
    }

    /// Returns the W3C `traceparent` header for the call at `index`.
    pub fn format_traceparent(&self, index: u32) -> String {
        format!("00-{}-{}-01", hex::encode(self.id.get_trace_id()), hex::encode(self.get_call_span_id(index)))
    }

    pub fn get_review_id(&self, review: &Review) -> ReviewId {
        ReviewId { task: self.id, seq: review.seq }
    }

    pub fn get_permit_amount(&self, queue: &WaitQueue) -> Option<i64> {
        self.permits.iter().find(|permit| permit.queue == *queue).map(|permit| permit.amount)
    }

    /// Returns the `serial_by` queue whose permit the task still needs, if any.
    pub fn get_pending_serial_queue(&self) -> Option<WaitQueue> {
        let queue = WaitQueueKind::Serial.to_queue(self.submission.serial_hash.as_ref()?);
        (!self.has_ended() && self.get_permit_amount(&queue).is_none()).then_some(queue)
    }

    /// Builds the variables that rules can read for the call at `index`.
    pub fn build_scope(&self, index: u32, now: Time, tools: Arc<[String]>) -> Scope {
        let to_previous_call = |call: &Call| PreviousCall {
            tool: call.tool.clone(),
            input: call.input.clone(),
            outcome: call.get_outcome(),
            time: call.get_latest_time(),
            result: call.get_output().filter(|_| call.get_outcome() == Outcome::Ok).map(|output| output.text.clone()),
        };
        // A turn's reads run before its writes, so a finished call counts as previous even if its index is higher.
        let is_earlier = |(call_index, call): &(u32, &Call)| {
            *call_index < index || *call_index > index && call.get_output().is_some()
        };
        Scope {
            task: self.facts.clone(),
            now,
            call: Some(self.get_call_id(index)),
            input: self.calls[index as usize].input.clone(),
            previous_calls: (0..).zip(&self.calls).filter(is_earlier).map(|(_, call)| to_previous_call(call)).collect(),
            tools,
        }
    }

    /// Returns the earliest time at which an approval request expires or the wait ends.
    pub fn get_next_timer(&self) -> Option<Time> {
        let expiries =
            self.iter_open_reviews().filter_map(|(_, review)| Some(review.get_approval_request()?.expires_at));
        let wait_end = if let Some(Wait::Until { time, .. }) = self.get_wait() { Some(*time) } else { None };
        expiries.chain(wait_end).min()
    }

    /// Returns the event of a timer that is due at `now`, if any.
    pub fn get_timer_event(&self, now: Time) -> Option<Event> {
        let mut requests =
            self.iter_open_reviews().filter_map(|(call, review)| Some((call, review.get_approval_request()?)));
        match requests.find(|(_, request)| request.expires_at <= now) {
            Some((call, request)) => Some(Event::CallRefused {
                call,
                effect: Some(request.effect),
                outcome: Outcome::Expired,
                message: "Nobody approved this call in time, so it did not run.".into(),
                rules: Some(request.rules_digest.clone()),
                duplicate_of: None,
            }),
            None => {
                matches!(self.get_wait(), Some(Wait::Until { time, .. }) if *time <= now).then_some(Event::WaitEnded {})
            }
        }
    }
}

/// Returns the delay after `failure_count` consecutive failures. It doubles up to 10 s, then grows linearly to 60 s.
/// `retry_after` overrides it, within 250 ms to 1 h.
fn compute_backoff(metadata: EventMetadata, failure_count: u32, retry_after: Option<Duration>) -> Duration {
    const STEP: Duration = Duration::from_millis(250);
    let delay = (STEP * 2u32.pow(failure_count.min(8))).min((STEP * failure_count).clamp(STEP * 40, STEP * 240));
    // The fold must be deterministic, so the jitter comes from the failure's timestamp.
    let jittered_delay = delay * (750 + metadata.time.0.rem_euclid(251) as u32) / 1000;
    retry_after.map_or(jittered_delay, |retry_after| retry_after.clamp(STEP, Duration::from_hours(1)))
}
