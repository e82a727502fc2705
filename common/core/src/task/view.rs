//! Converts a task and its reviews to API types.

use super::{Call, NextAction, Review, ReviewCause, Task, TranscriptMessage, Turn};
use crate::batch::Batch;
use crate::keys::TaskStatus;
use crate::task::event::Wait;
use turno_types::api::{self, Role, State};
use turno_types::time::Time;

impl Task {
    /// Returns the task's status, taking the pause, limit or cancel of `batch` into account.
    pub fn get_effective_status(&self, batch: Option<&Batch>) -> TaskStatus {
        batch.map_or(self.get_status(), |batch| batch.get_effective_status(self.id.row, self.get_status()))
    }

    pub fn get_answer(&self) -> Option<&str> {
        match &self.conversation.next_action {
            _ if self.get_state() != State::Completed || self.is_erased => None,
            NextAction::Complete(text) => Some(text),
            _ => Some(&self.calls.last()?.get_output()?.text),
        }
    }

    pub fn to_view(&self, batch: Option<&Batch>) -> api::Task {
        let status = self.get_effective_status(batch);
        let detail = match (self.get_end(), self.get_wait()) {
            (Some(end), _) => end.detail.clone(),
            (_, Some(Wait::Until { detail, .. } | Wait::Queue { detail, .. })) if !self.is_paused => {
                Some(detail.clone())
            }
            _ if self.deferral.is_some() && !self.is_paused => Some("its turn goes through a Message Batch".into()),
            _ => None,
        };
        api::Task {
            id: self.id,
            key: self.submission.key.clone(),
            agent: self.submission.agent.clone(),
            batch: self.id.get_batch_id(),
            source_row: self.submission.source_row,
            submitter: self.facts.submitter.name.clone(),
            prompt: self.submission.prompt.to_string(),
            fields: self.facts.fields.clone(),
            state: status.state,
            reason: status.reason,
            detail: detail.filter(|_| status == self.get_status()),
            answer: self.get_answer().map(String::from),
            messages: self.messages.iter().map(TranscriptMessage::to_view).collect(),
            calls: (0..).zip(&self.calls).map(|(index, call)| self.to_call_view(index, call)).collect(),
            turns: self.turns.iter().map(Turn::to_view).collect(),
            usage: self.usage,
            cost: self.cost,
            cost_is_estimate: self.has_estimated_cost(),
            trace_id: hex::encode(self.id.get_trace_id()),
            pin: self.snapshot.map(|digest| digest.to_string()),
            created_at: self.created_at.to_timestamp(),
            ended_at: self.get_end().filter(|_| status.state.is_final()).map(|end| end.time.to_timestamp()),
            removed: self.is_erased.then_some(api::Removal::Erased),
            version: self.commands.version,
        }
    }

    fn to_call_view(&self, index: u32, call: &Call) -> api::Call {
        api::Call {
            id: self.get_call_id(index),
            turn: call.turn,
            tool: call.tool.to_string(),
            effect: call.effect,
            input: call.input.clone(),
            proposed: call.proposed_input.clone(),
            outcome: call.get_outcome(),
            may_have_written: call.may_have_acted && !call.is_read(),
            result: call.get_output().map(|output| output.text.to_string()),
            approvers: call.approvers.iter().map(|approver| approver.name.clone()).collect(),
            request: call.get_open_review().map(|review| self.get_review_id(review)),
        }
    }

    /// `review` is the open review of the call at `index`.
    pub fn to_review_view(&self, index: u32, review: &Review) -> api::Approval {
        let call = &self.calls[index as usize];
        let request = review.get_approval_request();
        let sent_call = (request.is_none() && call.attempt_count > 0).then_some(call);
        let last_user_message = self.messages.iter().rfind(|message| message.role == Role::User);
        api::Approval {
            id: self.get_review_id(review),
            kind: review.get_kind(),
            task: self.id,
            agent: self.submission.agent.clone(),
            batch: self.id.get_batch_id(),
            submitter: self.facts.submitter.name.clone(),
            tool: call.tool.to_string(),
            input: call.input.clone(),
            summary: request.and_then(|request| request.summary.clone()),
            why: match &review.cause {
                ReviewCause::Approval(request) => request.reason.clone(),
                ReviewCause::UnknownOutcome(cause) => format!("The outcome is unknown: {cause}"),
            },
            prompt: last_user_message.map_or(&self.submission.prompt, |message| &message.text).clone(),
            messages: self.messages.iter().map(TranscriptMessage::to_view).collect(),
            role: request.map_or("approve", |request| &request.policy.role).into(),
            approvers: request.map_or(1, |request| request.policy.approver_count),
            signed_by: call
                .approvers
                .iter()
                .filter(|_| request.is_some())
                .map(|approver| approver.name.clone())
                .collect(),
            idempotency_key: self.get_call_id(index),
            created_at: review.time.to_timestamp(),
            expires_at: request.map(|request| request.expires_at.to_timestamp()),
            sent_at: sent_call.and_then(|call| Some(call.start.as_ref()?.0.to_timestamp())),
            settles_at: sent_call.and_then(Call::get_attempt_deadline).map(Time::to_timestamp),
        }
    }
}

impl Turn {
    fn to_view(&self) -> api::Turn {
        let Self { text, stop_reason, usage, cost, cost_is_estimate, time } = self.clone();
        api::Turn { text, stop_reason, usage, cost, cost_is_estimate, time: time.to_timestamp() }
    }
}

impl TranscriptMessage {
    fn to_view(&self) -> api::Message {
        api::Message { role: self.role, text: self.text.clone(), time: self.time.to_timestamp() }
    }
}
