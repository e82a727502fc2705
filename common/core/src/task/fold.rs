//! Applies each event to a task.

use super::{
    Call, Claim, Conversation, Deferral, Message, NextAction, Reservation, Task, TaskEnd, TaskPhase, TranscriptMessage,
    Turn,
};
use crate::journal::{Aggregate, ChangeFlags, EventMetadata, InvalidTransition, Projection};
use crate::keys::TaskStatus;
use crate::task::event::{Event, Submission, Wait};
use crate::wait_queue::{Permit, WaitQueueKind};
use std::sync::{Arc, LazyLock};
use turno_config::rules::{Submitter, TaskAttributes};
use turno_types::api::{Outcome, Role, State};
use turno_types::id::{LogId, TaskId};
use turno_types::money::{Usage, Usd};
use turno_types::time::Time;

impl Aggregate for Task {
    type Event = Event;

    fn new_empty(log: LogId) -> Self {
        static EMPTY_ATTRIBUTES: LazyLock<Arc<TaskAttributes>> =
            LazyLock::new(|| build_attributes(TaskId::from_bytes([0; 16]), "", &Submission::default()));
        Self {
            id: TaskId::from_bytes(log.0),
            submission: Submission::default(),
            facts: EMPTY_ATTRIBUTES.clone(),
            created_at: Time::default(),
            opened_at: Time::default(),
            status_changed_at: Time::default(),
            last_wait: None,
            snapshot: None,
            conversation: Conversation::default(),
            calls: Vec::new(),
            first_call_of_turn: 0,
            first_call_since_message: 0,
            messages: Vec::new(),
            turns: Vec::new(),
            usage: Usage::default(),
            cost: Usd::default(),
            reservation: None,
            deferral: None,
            phase: TaskPhase::Idle,
            permits: Vec::new(),
            crash_count: 0,
            is_paused: false,
            has_started: false,
            reply_keys: Vec::new(),
            decision_keys: Vec::new(),
            commands: Default::default(),
            is_expedited: false,
            is_erased: false,
            reopen_count: 0,
            superseded_call_count: 0,
            assigned_key_hashes: Vec::new(),
            daily_spend: Vec::new(),
            reported_totals: Default::default(),
            state_seq: 0,
        }
    }

    fn apply_event(&mut self, metadata: EventMetadata, event: Event) -> Result<(), InvalidTransition> {
        let previous_status = self.get_status();
        self.check_transition(metadata, &event)?;
        self.apply_change(metadata, event)?;
        self.enforce_invariants(metadata);
        let status = self.get_status();
        if status.state != previous_status.state {
            self.state_seq = metadata.seq;
        }
        if status != previous_status || metadata.seq == 0 {
            let reason = previous_status.reason.filter(|_| previous_status.state == State::Waiting);
            self.last_wait = reason.map(|reason| (reason, metadata.time.duration_since(self.status_changed_at)));
            self.status_changed_at = metadata.time;
        }
        Ok(())
    }

    fn project(&self, projection: &mut Projection) {
        self.project_task(projection);
    }

    fn get_change_flags(&self, seq: u32) -> ChangeFlags {
        let has_opened_review = self.iter_open_reviews().any(|(_, review)| review.seq >= seq);
        ChangeFlags { has_opened_review, has_ended_task: self.get_state().is_final() && self.state_seq >= seq }
    }
}

fn build_attributes(id: TaskId, submitter: &str, submission: &Submission) -> Arc<TaskAttributes> {
    let submitter = Submitter { name: submitter.into(), roles: submission.roles.clone() };
    let fields = submission.fields.clone().unwrap_or_default();
    Arc::new(TaskAttributes { id, agent: submission.agent.clone(), fields, submitter })
}

impl Task {
    /// Checks that the task's state and the actor permit `event`.
    fn check_transition(&self, metadata: EventMetadata, event: &Event) -> Result<(), InvalidTransition> {
        let is_claim_holder = self.get_claim().is_some_and(|claim| claim.worker == metadata.actor);
        let (is_valid, violation) = match event {
            Event::Submitted(_) => (metadata.seq == 0, "`submitted` is only valid as the first event"),
            _ if metadata.seq == 0 => (false, "the first event must be `submitted`"),
            Event::Claimed { .. } => (self.get_state() == State::Queued, "the task is not queued"),
            Event::LeaseExpired {} => (self.is_claimed(), "the task is not claimed"),
            Event::RequestBatched { .. } => {
                (self.is_awaiting_message_batch(), "no deferred request awaits a Message Batch")
            }
            Event::ModelResponded(_) | Event::ModelRequestFailed(_) if self.get_message_batch_job().is_some() => {
                (true, "")
            }
            Event::ModelResponded(_) | Event::ModelRequestFailed(_) | Event::Suspended { .. } => {
                (is_claim_holder, "the actor has no claim")
            }
            Event::SnapshotTaken { .. }
            | Event::BudgetReserved { .. }
            | Event::RequestDeferred { .. }
            | Event::Reprompted { .. }
            | Event::TokensCounted { .. }
            | Event::AnswerRecovered { .. }
            | Event::CallStarted { .. }
            | Event::Completed {}
            | Event::Failed { .. } => (is_claim_holder && !self.has_ended(), "the actor has no claim on an open task"),
            Event::Retried { .. } | Event::Replied { .. } => (
                self.get_state().is_final() && !self.has_in_doubt_call() && !self.is_erased,
                "the task is unfinished or erased",
            ),
            // When an erased journal is replayed, this is the first event that has content.
            Event::Erased { .. } => (
                self.is_quiescent() || self.created_at == Time::default(),
                "the task is unfinished, claimed, deferred or in doubt",
            ),
            Event::WaitEnded {}
            | Event::Admitted(_)
            | Event::ApprovalRequested { .. }
            | Event::CallRefused { .. }
            | Event::ApprovalRevoked { .. }
            | Event::Expedited { .. }
            | Event::Restored { .. }
            | Event::Paused { .. }
            | Event::Resumed { .. }
            | Event::Cancelled { .. } => (!self.has_ended(), "the task has ended"),
            Event::KeyAssigned { .. } => (!self.is_erased, "the task is erased"),
            // An in-doubt write outlives a cancel, and a call's result is accepted however late it arrives.
            Event::Decided { .. } | Event::CallSucceeded { .. } | Event::CallFailed { .. } => (true, ""),
        };
        is_valid.then_some(()).ok_or(InvalidTransition(violation))
    }

    fn apply_change(&mut self, metadata: EventMetadata, event: Event) -> Result<(), InvalidTransition> {
        match &event {
            Event::Paused { key, .. }
            | Event::Resumed { key, .. }
            | Event::Cancelled { key, .. }
            | Event::Retried { key, .. }
            | Event::Expedited { key, .. } => self.commands.record_command(key.clone()),
            Event::Replied { .. } => self.commands.record_command(None),
            Event::CallStarted { .. } | Event::ModelResponded(_) | Event::ModelRequestFailed(_) => {
                self.is_expedited = false
            }
            _ => {}
        }
        match event {
            Event::Submitted(submission) => self.apply_submission(metadata, *submission),
            Event::KeyAssigned { key, key_hash } => {
                self.submission.key.get_or_insert(key);
                self.assigned_key_hashes.push(key_hash);
            }

            Event::Claimed { number } => {
                self.phase = TaskPhase::Claimed(Claim { worker: metadata.actor.into(), number });
                self.has_started = true;
            }
            Event::Suspended { wait } => {
                self.release_claim(metadata);
                match &wait {
                    Some(Wait::Queue { retained_queues, .. }) => {
                        self.retain_permits(|permit| retained_queues.contains(&permit.queue))
                    }
                    Some(_) => self.retain_permits(|_| false),
                    None => {}
                }
                self.phase.set_wait(wait);
            }
            Event::LeaseExpired {} => {
                self.release_claim(metadata);
                self.crash_count += 1;
                self.permits.retain(|permit| permit.queue.kind != WaitQueueKind::Quarantine);
                let wait = self.has_in_doubt_call().then_some(Wait::Decision);
                self.phase.set_wait(wait);
            }
            Event::WaitEnded {} => {
                self.phase.set_wait(None);
                self.withdraw_deferral();
            }
            Event::Admitted(permit) => {
                self.permits.retain(|held| held.queue != permit.queue);
                self.permits.push(permit);
                self.phase.set_wait(None);
            }

            Event::SnapshotTaken { snapshot } => self.snapshot = Some(snapshot),
            Event::TokensCounted { prompt_tokens } => self.conversation.set_prompt_count(prompt_tokens),
            Event::BudgetReserved { amount, max_tokens, daily } => {
                self.reservation = Some(Reservation { amount, max_tokens, is_daily: daily });
                self.permits.retain(|permit| !permit.queue.kind.is_budget());
            }
            Event::RequestDeferred { amount, max_tokens, daily } => {
                let snapshot = self.snapshot.ok_or(InvalidTransition("the task has no agent snapshot"))?;
                self.release_claim(metadata);
                self.retain_permits(|_| false);
                self.reservation = Some(Reservation { amount, max_tokens, is_daily: daily });
                self.deferral = Some(Deferral { deferred_at: metadata.time, snapshot, job: None, is_outdated: false });
            }
            Event::RequestBatched { job } => self.deferral.iter_mut().for_each(|deferral| deferral.job = Some(job)),
            Event::ModelResponded(response) => {
                self.deferral = None;
                self.first_call_of_turn = self.calls.len();
                let text = self.conversation.apply_response(metadata, &response, &mut self.calls)?;
                self.calls[self.first_call_of_turn..].iter_mut().for_each(|call| call.turn = self.turns.len());
                let usage = response.get_usage();
                let cost = response.cost;
                self.record_turn(
                    metadata,
                    Turn {
                        text,
                        stop_reason: Some(response.stop_reason),
                        usage,
                        cost,
                        cost_is_estimate: false,
                        time: metadata.time,
                    },
                );
                self.record_progress();
            }
            Event::ModelRequestFailed(error) => {
                self.deferral = None;
                self.record_failed_request(metadata, error.cost, error.cost_is_estimate);
                self.conversation.apply_error(metadata, *error);
                self.retain_permits(|_| false);
            }
            Event::Reprompted { text } => self.conversation.apply_reprompt(text),
            Event::AnswerRecovered { text } => self.conversation.next_action = NextAction::Complete(text),

            Event::ApprovalRequested { call, request } => {
                self.get_call_mut(call)?.apply_approval_request(metadata, *request)?;
                if self.get_wait().is_none() {
                    self.phase.set_wait(Some(Wait::Decision));
                }
            }
            Event::Decided { call, decision } => {
                let attributes = self.facts.clone();
                self.decision_keys.extend(decision.key.clone());
                self.get_call_mut(call)?.apply_decision(metadata, *decision, &attributes.submitter.name)?;
            }
            Event::ApprovalRevoked { call, approver } => {
                self.get_call_mut(call)?.approvers.retain(|existing| existing.name != approver)
            }
            Event::CallRefused { call, effect, outcome, message, duplicate_of, .. } => {
                let call = Some(self.get_call_mut(call)?).filter(|call| call.is_unstarted());
                let call = call.ok_or(InvalidTransition("the call has started"))?;
                call.effect = call.effect.or(effect);
                call.duplicate_of = duplicate_of;
                call.end_unsuccessfully(metadata, outcome, &message);
            }
            Event::CallStarted { call, start } => {
                let tool = self.get_call_mut(call)?.tool.clone();
                let is_used = |permit: &Permit| match permit.queue.kind {
                    WaitQueueKind::RateLimit => start.charges.iter().any(|charge| charge.permit.queue == permit.queue),
                    WaitQueueKind::Concurrency | WaitQueueKind::Bulkhead | WaitQueueKind::ToolOutage => {
                        permit.queue.resource == *tool
                    }
                    _ => false,
                };
                self.permits.retain(|permit| !is_used(permit));
                self.get_call_mut(call)?.apply_start(metadata, *start)?;
            }
            Event::CallSucceeded { call, attempt, output } => {
                self.get_call_mut(call)?.apply_success(metadata, attempt, output);
                self.crash_count = 0;
            }
            Event::CallFailed { call, attempt, error, scope } => {
                self.get_call_mut(call)?.apply_failure(metadata, attempt, error, scope)
            }

            Event::Completed {} => {
                self.release_and_end(metadata, State::Completed.into(), None);
                let answer = self.get_answer().unwrap_or_default().into();
                self.add_message(metadata, Role::Assistant, answer);
            }
            Event::Failed { reason, detail } => {
                self.release_and_end(metadata, TaskStatus { state: State::Failed, reason: Some(reason) }, Some(detail));
            }

            Event::Paused { .. } => {
                self.is_paused = true;
                self.withdraw_deferral();
                self.retain_permits(|_| false);
            }
            Event::Resumed { .. } => self.is_paused = false,
            // The claim is kept until the worker records its in-flight work or its lease expires.
            Event::Cancelled { reason, .. } => self.record_end(metadata, State::Cancelled.into(), reason),
            Event::Retried { fresh, .. } => {
                let was_completed = self.get_state() == State::Completed;
                if was_completed {
                    self.superseded_call_count = self.calls.len();
                }
                self.reopen_task(metadata);
                if fresh {
                    self.mark_deferral_outdated();
                    self.restart_conversation(metadata);
                } else if was_completed {
                    self.conversation.apply_reprompt(super::batch_row::RETRY_FAILED_CALLS_PROMPT.into());
                } else if self.submission.manual_call.is_some() || self.conversation.awaits_results() {
                    self.calls[self.first_call_of_turn..]
                        .iter_mut()
                        .for_each(|call| call.reset_cancelled_call(metadata));
                }
            }
            Event::Expedited { .. } => {
                self.phase.set_wait(None);
                self.is_expedited = true;
                self.conversation.retry = None;
                self.calls[self.first_call_of_turn..].iter_mut().for_each(Call::clear_backoff);
            }
            Event::Replied { text, key } => {
                self.add_message(metadata, Role::User, text.clone());
                self.first_call_since_message = self.calls.len();
                self.reopen_task(metadata);
                self.mark_deferral_outdated();
                self.conversation.reset_counters();
                self.conversation.history.push(Message::User(text));
                self.reply_keys.extend(key);
            }

            Event::Restored { call, start } => {
                self.get_call_mut(call)?.apply_restore(metadata, start.map(|start| *start))?;
                self.retain_permits(|_| false);
                self.phase.set_wait(Some(Wait::Decision));
            }
            Event::Erased { tombstone, .. } => self.apply_tombstone(metadata, *tombstone),
        }
        Ok(())
    }

    /// Runs after every event.
    fn enforce_invariants(&mut self, metadata: EventMetadata) {
        if self.has_ended() {
            for call in self.calls[self.first_call_of_turn..].iter_mut().filter(|call| call.is_unstarted()) {
                call.end_unsuccessfully(metadata, Outcome::Cancelled, "The task was stopped before this call ran.");
            }
        }
        if self.get_wait() == Some(&Wait::Decision) && self.iter_open_reviews().next().is_none() {
            self.phase.set_wait(None);
        }
        if !self.is_claimed() {
            self.reported_totals = (self.usage, self.cost);
        }
    }

    pub(super) fn apply_submission(&mut self, metadata: EventMetadata, submission: Submission) {
        self.facts = build_attributes(self.id, metadata.actor, &submission);
        self.created_at = metadata.time;
        self.opened_at = metadata.time;
        self.conversation.history.push(Message::User(submission.prompt.clone()));
        self.submission = submission;
        self.add_message(metadata, Role::User, self.submission.prompt.clone());
        self.restart_conversation(metadata);
    }

    /// A manual call has no conversation.
    fn add_message(&mut self, metadata: EventMetadata, role: Role, text: Arc<str>) {
        if self.submission.manual_call.is_none() {
            self.messages.push(TranscriptMessage { role, text, time: metadata.time });
        }
    }

    fn restart_conversation(&mut self, metadata: EventMetadata) {
        self.conversation.reset_counters();
        self.conversation.retain_user_messages();
        self.snapshot = None;
        self.first_call_of_turn = self.calls.len();
        self.first_call_since_message = self.calls.len();
        if let Some(manual) = &self.submission.manual_call {
            self.calls.push(Call::new_proposal(metadata, "".into(), manual.tool.clone(), manual.input.clone()));
        }
    }

    fn get_call_mut(&mut self, index: u32) -> Result<&mut Call, InvalidTransition> {
        self.calls.get_mut(index as usize).ok_or(InvalidTransition("the call index is out of range"))
    }

    /// Releases the permits for which `should_retain` is false, except the `serial_by` permit, which lasts until the
    /// task ends.
    fn retain_permits(&mut self, should_retain: impl Fn(&Permit) -> bool) {
        self.permits.retain(|permit| permit.queue.kind == WaitQueueKind::Serial || should_retain(permit));
    }

    fn record_progress(&mut self) {
        self.crash_count = 0;
        self.retain_permits(|_| false);
    }

    fn record_turn(&mut self, metadata: EventMetadata, turn: Turn) {
        if self.reservation.take().is_some_and(|reservation| reservation.is_daily) && !turn.cost.is_zero() {
            self.daily_spend.push((metadata.seq, turn.cost));
        }
        self.usage += turn.usage;
        self.cost = self.cost + turn.cost;
        self.turns.push(turn);
    }

    /// Ends the reservation of a model request that produced no turn, and records `cost` if it is not zero.
    fn record_failed_request(&mut self, metadata: EventMetadata, cost: Usd, cost_is_estimate: bool) {
        if !cost.is_zero() {
            self.record_turn(
                metadata,
                Turn {
                    text: String::new(),
                    stop_reason: None,
                    usage: Usage::default(),
                    cost,
                    cost_is_estimate,
                    time: metadata.time,
                },
            );
        }
        self.reservation = None;
    }

    /// Withdraws a deferred request that has not been sent, at no cost.
    fn withdraw_deferral(&mut self) {
        if self.is_awaiting_message_batch() {
            self.deferral = None;
            self.reservation = None;
        }
    }

    fn mark_deferral_outdated(&mut self) {
        self.deferral.iter_mut().for_each(|deferral| deferral.is_outdated = true);
    }

    /// Ends the claim. An in-flight model request is charged its whole reservation, and running calls are interrupted.
    fn release_claim(&mut self, metadata: EventMetadata) {
        self.phase.clear_claim();
        if self.deferral.is_none() {
            self.record_failed_request(
                metadata,
                self.reservation.map_or_else(Usd::default, |reservation| reservation.amount),
                true,
            );
        }
        self.calls[self.first_call_of_turn..]
            .iter_mut()
            .filter(|call| call.is_running())
            .for_each(|call| call.apply_interruption(metadata));
    }

    fn record_end(&mut self, metadata: EventMetadata, status: TaskStatus, detail: Option<String>) {
        let end = TaskEnd { status, detail, time: metadata.time };
        self.phase = TaskPhase::Ended { end, claim: self.get_claim().cloned() };
        self.is_paused = false;
        self.withdraw_deferral();
        self.permits.retain(|permit| permit.queue.kind == WaitQueueKind::Serial);
    }

    fn release_and_end(&mut self, metadata: EventMetadata, status: TaskStatus, detail: Option<String>) {
        self.release_claim(metadata);
        self.record_end(metadata, status, detail);
    }

    fn reopen_task(&mut self, metadata: EventMetadata) {
        // The worker of a cancelled task may still await the model or a read.
        self.release_claim(metadata);
        self.enforce_invariants(metadata);
        let next_action = std::mem::take(&mut self.conversation.next_action);
        self.conversation.reset_counters();
        if let NextAction::Complete(_) = next_action {
            // The answer is validated again, because a request cannot end with an assistant message.
            self.conversation.next_action = next_action;
        }
        self.phase = TaskPhase::Idle;
        self.crash_count = 0;
        self.opened_at = metadata.time;
        self.reopen_count += 1;
        self.permits.clear();
    }
}
