//! Replays a task's journal into its messages, turns, commands and decisions.

use super::Result;
use super::lookup::build_task_view;
use jiff::Timestamp;
use std::ops::Range;
use turno_core::journal::{Entry, Journal};
use turno_core::repository::Repository;
use turno_core::task::Task;
use turno_core::task::event::{DecisionRecord, Event, EventKind};
use turno_core::timeline::{self, Span};
use turno_types::api::{self, Approval, Verdict};
use turno_types::id::{ReviewId, TaskId};

pub struct TaskHistory {
    pub task: Journal<Task>,
    pub view: api::Task,
    pub spans: Vec<Span>,
    pub steps: Vec<HistoryStep>,
    pub decisions: Vec<ReviewDecision>,
    /// Every review of the task, as it was when opened.
    reviews: Vec<ReviewRecord>,
}

pub enum HistoryStep {
    /// The prompt, or a reply.
    UserMessage { actor: String, time: Timestamp, text: String },
    /// `turn` and `calls` are indexes into the task's lists. A manual call has no turn.
    Turn { time: Timestamp, turn: Option<usize>, calls: Range<usize> },
    /// A user paused, resumed, cancelled, retried, expedited or erased the task.
    Command { actor: String, time: Timestamp, command: String, reason: Option<String> },
}

/// One user's decision on one review.
#[derive(Clone)]
pub struct ReviewDecision {
    pub call: usize,
    /// The sequence number of the event that opened the review.
    pub review_seq: u32,
    pub actor: String,
    pub time: Timestamp,
    pub verdict: Verdict,
    pub is_edit: bool,
    pub reason: Option<String>,
}

pub(super) struct ReviewRecord {
    pub review: Approval,
    pub call_index: usize,
    /// How many calls the task had proposed by then.
    pub call_count: usize,
}

impl TaskHistory {
    pub(super) fn find_review_record(&self, id: ReviewId) -> Option<&ReviewRecord> {
        self.reviews.iter().find(|reviews| reviews.review.id == id)
    }
}

pub async fn replay_task_history(repository: &Repository, id: TaskId) -> Result<TaskHistory> {
    let mut task = Journal::<Task>::new(id.to_log_id());
    let mut steps = Vec::new();
    let mut decisions = Vec::new();
    let mut reviews = Vec::new();
    let entries = repository.store.read_logs(&[(id.to_log_id(), 0)]).await?.concat();
    for entry in &entries {
        let entry = Entry::decode(entry)?;
        let turns = task.turns.len();
        let calls = task.calls.len();
        task.replay_entry(&entry)?;
        let actor = entry.actor.to_owned();
        let time = entry.time.to_timestamp();
        // An erased entry keeps its kind and has no event. The replay has rejected any event that does not parse.
        let parse_event = || entry.parse_event::<Event>().and_then(|event| event.ok());
        let kind = entry.kind.parse::<EventKind>().ok();
        match kind {
            Some(EventKind::Submitted | EventKind::Replied) if entry.body.is_some() => {
                let text = task.conversation.get_last_user_message().into();
                steps.push(HistoryStep::UserMessage { actor, time, text });
            }
            Some(
                EventKind::Paused
                | EventKind::Resumed
                | EventKind::Cancelled
                | EventKind::Retried
                | EventKind::Expedited
                | EventKind::Erased,
            ) => {
                let reason = parse_event().and_then(into_command_reason);
                steps.push(HistoryStep::Command { actor, time, command: entry.kind.into(), reason });
            }
            Some(EventKind::Decided) if let Some(Event::Decided { call, decision }) = parse_event() => {
                let DecisionRecord { review_seq, verdict, input, reason, .. } = *decision;
                let is_edit = input.is_some();
                decisions.push(ReviewDecision {
                    call: call as usize,
                    review_seq,
                    actor,
                    time,
                    verdict,
                    is_edit,
                    reason,
                });
            }
            _ => {}
        }
        let turn = (matches!(kind, Some(EventKind::ModelResponded)) && task.turns.len() > turns).then_some(turns);
        if turn.is_some() || task.calls.len() > calls {
            steps.push(HistoryStep::Turn { time, turn, calls: calls..task.calls.len() });
        }
        for (call, review) in task.iter_open_reviews().filter(|(_, review)| review.seq == entry.seq) {
            reviews.push(ReviewRecord {
                review: task.to_review_view(call, review),
                call_index: call as usize,
                call_count: task.calls.len(),
            });
        }
    }
    Ok(TaskHistory {
        view: build_task_view(repository, &task).await?,
        task,
        spans: timeline::build_spans(id, &entries)?,
        steps,
        decisions,
        reviews,
    })
}

fn into_command_reason(event: Event) -> Option<String> {
    match event {
        Event::Paused { reason, .. }
        | Event::Resumed { reason, .. }
        | Event::Cancelled { reason, .. }
        | Event::Retried { reason, .. }
        | Event::Expedited { reason, .. }
        | Event::Erased { reason, .. } => reason,
        _ => None,
    }
}
