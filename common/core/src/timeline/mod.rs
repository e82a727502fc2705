//! Derives spans from a task's journal, for both the trace exporter and the dashboard.
//!
//! The task's fold interprets each event, and this module only observes the changes. A span never changes once it has
//! ended, so exporting it twice is harmless.

mod span;
#[cfg(test)]
mod tests;

pub use span::{
    CallAttempt, CallSpan, ModelRequestSpan, ReviewSpan, RunSpan, Span, SpanDetail, SpanEnd, SpanId, WaitCause,
};

use crate::journal::{Aggregate, Entry, EventMetadata, InvalidTransition, Journal};
use crate::task::event::{Event, EventKind, Wait};
use crate::task::{Call, Message, NextAction, Task};
use bytes::Bytes;
use turno_store as store;
use turno_types::api::{Outcome, Reason, State, Verdict};
use turno_types::id::{LogId, TaskId};
use turno_types::time::Time;
use turno_types::tool::ToolError;

// One event can begin several spans. Part 0 is its own, and the calls that it proposes count from 1.
const WAIT_PART: u32 = u32::MAX;
const LEASE_EXPIRED_PART: u32 = u32::MAX - 1;
const REVIEW_PART: u32 = 1 << 31;
const LATE_RESULT_PART: u32 = 1 << 30;

/// The spans of a task's stored entries, each after its parent. An erased task has none.
pub fn build_spans(task: TaskId, entries: &[Bytes]) -> store::Result<Vec<Span>> {
    Ok(Timeline::from_entries(task, entries)?.spans)
}

pub struct Timeline {
    /// The task's state after the same entries.
    pub task: Task,
    /// Each comes after its parent.
    pub spans: Vec<Span>,
    /// The index in `spans` of the latest run.
    run_index: usize,
    /// The index in `spans` of the open wait of the whole task.
    wait_index: Option<usize>,
    calls: Vec<CallSpanIndexes>,
    last_event_at: Time,
}

#[derive(Clone, Copy)]
struct CallSpanIndexes {
    call: usize,
    review_index: Option<usize>,
    has_late_result: bool,
}

/// The data of an event that the task's state does not retain.
enum EventDetail {
    None,
    Run(RunSpan),
    ModelRequest(Time, ModelRequestSpan),
    Verdict(u32, Verdict),
    Result { call: u32, attempt: u32, error: Option<ToolError> },
    LeaseExpired(String),
}

impl Aggregate for Timeline {
    type Event = Event;

    fn new_empty(log: LogId) -> Self {
        let spans = Vec::with_capacity(16);
        let calls = Vec::new();
        Self {
            task: Task::new_empty(log),
            spans,
            run_index: 0,
            wait_index: None,
            calls,
            last_event_at: Time::default(),
        }
    }

    fn apply_event(&mut self, metadata: EventMetadata, event: Event) -> Result<(), InvalidTransition> {
        let event_detail = self.extract_detail(metadata, &event);
        let first_of_turn = self.task.first_call_of_turn;
        let status = self.task.get_status();
        let usage = self.task.usage;
        let cost = self.task.cost;
        let result_index = if let EventDetail::Result { call, .. } = event_detail { Some(call as usize) } else { None };
        self.task.apply_event(metadata, event)?;
        self.apply_detail(metadata, event_detail);
        // The calls of earlier turns have finished, and only a late result can still change them.
        for index in (first_of_turn..self.task.calls.len()).chain(result_index.filter(|call| *call < first_of_turn)) {
            self.update_call_span(metadata, index);
        }
        if metadata.seq == 0 || self.task.get_status() != status {
            self.update_wait_span(metadata);
        }
        let task = &self.task;
        let span = &mut self.spans[self.run_index];
        if let (SpanDetail::Run(run), None) = (&mut span.detail, span.end) {
            run.usage += task.usage - usage;
            run.cost = run.cost + (task.cost - cost);
            run.status = task.get_status();
            if run.status.state.is_final() {
                run.answer = task.get_answer().map(String::from);
                run.end_reason = task.get_end().and_then(|end| end.detail.clone());
                span.set_end(metadata);
            }
        }
        self.last_event_at = metadata.time;
        Ok(())
    }
}

impl Timeline {
    pub fn from_entries(task: TaskId, entries: &[Bytes]) -> store::Result<Self> {
        let is_erased =
            entries.first().map(|entry| Entry::decode(entry)).transpose()?.is_some_and(|entry| entry.body.is_none());
        let mut timeline =
            Journal::<Self>::from_entries(task.to_log_id(), if is_erased { &[] } else { entries })?.into_state();
        // A model request is recorded only when it ends, so one is inferred for a claimed task with no unfinished call.
        let task = &timeline.task;
        let is_idle = !task.has_ended() && task.iter_turn_calls().all(|(_, call)| call.get_output().is_some());
        if task.is_claimed()
            && is_idle
            && matches!(task.conversation.next_action, NextAction::CallModel)
            && task.snapshot.is_some()
        {
            let id = task.id.get_span_id(entries.len() as u32, 0);
            let request_span = SpanDetail::ModelRequest(timeline.build_request_span(None));
            timeline.open_span(id, timeline.run_index, timeline.last_event_at, request_span);
        }
        Ok(timeline)
    }

    fn extract_detail(&self, metadata: EventMetadata, event: &Event) -> EventDetail {
        let run = |text| EventDetail::Run(RunSpan::new(EventKind::from(event).into(), metadata.actor, text));
        match event {
            Event::Submitted(submission) => run(Some(submission.prompt.clone())),
            Event::Replied { text, .. } => run(Some(text.clone())),
            Event::Retried { .. } => run(None),
            Event::ModelResponded(response) => {
                EventDetail::ModelRequest(response.requested_at, self.build_request_span(Some(Ok(response.clone()))))
            }
            Event::ModelRequestFailed(error) => {
                EventDetail::ModelRequest(error.requested_at, self.build_request_span(Some(Err(error.clone()))))
            }
            Event::Decided { call, decision } => EventDetail::Verdict(*call, decision.verdict),
            &Event::CallSucceeded { call, attempt, .. } => EventDetail::Result { call, attempt, error: None },
            &Event::CallFailed { call, attempt, ref error, .. } => {
                EventDetail::Result { call, attempt, error: Some(error.clone()) }
            }
            Event::LeaseExpired {} => self
                .task
                .get_claim()
                .cloned()
                .map_or(EventDetail::None, |claim| EventDetail::LeaseExpired(claim.worker)),
            _ => EventDetail::None,
        }
    }

    fn build_request_span(&self, result: Option<span::ModelResult>) -> ModelRequestSpan {
        let history = &self.task.conversation.history;
        let last_turn = history.iter().rposition(|message| matches!(message, Message::Assistant { .. }));
        ModelRequestSpan {
            snapshot: self.task.snapshot,
            new_messages: history[last_turn.unwrap_or(0)..].to_vec(),
            result,
        }
    }

    fn apply_detail(&mut self, metadata: EventMetadata, event_detail: EventDetail) {
        let task = self.task.id;
        match event_detail {
            EventDetail::None => {}
            EventDetail::Run(run) => {
                // The root span may have been exported already, so later runs become its children.
                let id = task.get_span_id(metadata.seq, 0);
                let parent = self.spans.first().map(|root| root.id);
                self.run_index = self.spans.len();
                self.spans.push(Span { id, parent, start: metadata.time, end: None, detail: SpanDetail::Run(run) });
            }
            EventDetail::ModelRequest(requested_at, request_span) => {
                self.add_ended_span(metadata, 0, self.run_index, requested_at, SpanDetail::ModelRequest(request_span))
            }
            EventDetail::LeaseExpired(name) => {
                self.add_ended_span(
                    metadata,
                    LEASE_EXPIRED_PART,
                    self.run_index,
                    self.last_event_at,
                    SpanDetail::Wait(WaitCause::LeaseExpired(name)),
                );
            }
            EventDetail::Verdict(call, verdict) => {
                let open = self.calls[call as usize].review_index;
                if let Some(SpanDetail::Review(review_span)) = open.map(|span_index| &mut self.spans[span_index].detail)
                {
                    review_span.verdicts.push((metadata.actor.into(), verdict));
                }
            }
            EventDetail::Result { call, attempt, error } => {
                let span = &mut self.spans[self.calls[call as usize].call];
                if let (SpanDetail::Call(call), None) = (&mut span.detail, span.end)
                    && let Some(attempt) = call.attempts.get_mut((attempt as usize).wrapping_sub(1))
                {
                    attempt.end = Some(metadata.time);
                    attempt.error = error;
                }
            }
        }
    }

    fn update_call_span(&mut self, metadata: EventMetadata, index: usize) {
        let number = index as u32;
        if index == self.calls.len() {
            let detail = SpanDetail::Call(CallSpan::new(self.task.get_call_id(number), &self.task.calls[index]));
            let call = self.open_span(self.task.get_call_span_id(number), self.run_index, metadata.time, detail);
            self.calls.push(CallSpanIndexes { call, review_index: None, has_late_result: false });
        }
        let earlier = &self.spans[self.calls[index].call];
        if let (SpanDetail::Call(call_span), Some(_), None) =
            (&earlier.detail, earlier.end, self.task.calls[index].get_output())
        {
            // A retry has reset the call. Its first span may have been exported, so it gets a new one.
            self.calls[index].call = self.open_span(
                self.task.get_call_span_id(number),
                self.run_index,
                metadata.time,
                SpanDetail::Call(call_span.clone()),
            );
        }
        self.update_review_span(metadata, index);
        let call = &self.task.calls[index];
        let indexes = &mut self.calls[index];
        let span = &mut self.spans[indexes.call];
        let SpanDetail::Call(call_span) = &mut span.detail else { unreachable!("a call index refers to a call span") };
        if span.end.is_none() {
            call_span.update_from_call(metadata, call);
            if call.get_output().is_some() {
                span.set_end(metadata);
            }
        } else if call.get_outcome() == Outcome::Ok && call_span.outcome != Outcome::Ok && !indexes.has_late_result {
            let late = CallSpan { outcome: Outcome::Ok, output: call.get_output().cloned(), ..call_span.clone() };
            indexes.has_late_result = true;
            self.add_ended_span(
                metadata,
                LATE_RESULT_PART | number,
                self.calls[index].call,
                metadata.time,
                SpanDetail::LateResult(late),
            );
        }
    }

    fn update_review_span(&mut self, metadata: EventMetadata, index: usize) {
        let call = &self.task.calls[index];
        let indexes = &mut self.calls[index];
        let review = call.get_open_review();
        if let Some(span_index) =
            indexes.review_index.take_if(|_| review.is_none_or(|review| review.seq == metadata.seq))
        {
            self.spans[span_index].set_end(metadata);
        }
        if let Some(review) = review.filter(|_| indexes.review_index.is_none()) {
            let id = self.task.get_review_id(review);
            let cause = review.cause.clone();
            let review_span =
                ReviewSpan { id, kind: review.get_kind(), tool: call.tool.clone(), cause, verdicts: Vec::new() };
            let id = self.task.id.get_span_id(metadata.seq, REVIEW_PART | index as u32);
            let parent = indexes.call;
            self.calls[index].review_index =
                Some(self.open_span(id, parent, metadata.time, SpanDetail::Review(review_span)));
        }
    }

    fn update_wait_span(&mut self, metadata: EventMetadata) {
        if let Some(span_index) = self.wait_index.take() {
            self.spans[span_index].set_end(metadata);
        }
        let status = self.task.get_status();
        let to_cause = |reason, queue, detail| WaitCause::Suspended { reason, queue, detail };
        let cause = match (status.state, status.reason, self.task.get_wait().cloned()) {
            (State::Queued, ..) => WaitCause::Queue { is_resumed: self.task.has_started },
            (State::Waiting, Some(Reason::Paused), _) if self.task.is_paused => to_cause(Reason::Paused, None, None),
            (State::Waiting, Some(reason), Some(Wait::Until { detail, .. })) => to_cause(reason, None, Some(detail)),
            (State::Waiting, Some(reason), Some(Wait::Queue { permit, detail, .. })) => {
                to_cause(reason, Some(permit.queue), Some(detail))
            }
            // A wait for a decision appears as a review span under each affected call.
            _ => return,
        };
        let unfinished_calls: Vec<_> =
            self.task.iter_turn_calls().filter(|(_, call)| call.get_output().is_none()).collect();
        let parent = match unfinished_calls[..] {
            [(only, _)] => self.calls[only as usize].call,
            _ => self.run_index,
        };
        self.wait_index = Some(self.open_span(
            self.task.id.get_span_id(metadata.seq, WAIT_PART),
            parent,
            metadata.time,
            SpanDetail::Wait(cause),
        ));
    }

    fn open_span(&mut self, id: SpanId, parent: usize, start: Time, detail: SpanDetail) -> usize {
        self.spans.push(Span { id, parent: Some(self.spans[parent].id), start, end: None, detail });
        self.spans.len() - 1
    }

    /// Adds a span that is recorded only when it ends.
    fn add_ended_span(&mut self, metadata: EventMetadata, part: u32, parent: usize, start: Time, detail: SpanDetail) {
        let span_index = self.open_span(self.task.id.get_span_id(metadata.seq, part), parent, start, detail);
        self.spans[span_index].set_end(metadata);
    }
}

impl CallSpan {
    fn update_from_call(&mut self, metadata: EventMetadata, call: &Call) {
        // An attempt that ends without a result was interrupted by the loss of its worker.
        if let Some(last) = self.attempts.last_mut().filter(|_| !call.is_running()) {
            last.end.get_or_insert(metadata.time);
        }
        if self.attempts.len() < call.attempt_count as usize {
            self.attempts.push(CallAttempt { start: metadata.time, end: None, error: None });
        }
        self.effect = call.effect;
        self.outcome = call.get_outcome();
        self.output = call.get_output().cloned();
        self.input = call.input.clone();
        self.is_edited = call.proposed_input.is_some();
        self.approvers = call.approvers.iter().map(|approver| approver.name.clone()).collect();
    }
}
