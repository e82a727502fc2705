//! The state machine of one tool call, from its proposal to its outcome.

use super::compute_backoff;
use crate::journal::{EventMetadata, InvalidTransition};
use crate::search_index::CallPosition;
use crate::task::event::{ApprovalPolicy, ApprovalRequest, CallStart, DecisionRecord, FailureScope, RateLimitCharge};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use turno_config::rules::digest_canonical_json;
use turno_types::api::{Outcome, Reason, ReviewKind, Verdict};
use turno_types::digest::Digest;
use turno_types::id::CallId;
use turno_types::json::Json;
use turno_types::time::Time;
use turno_types::tool::{Effect, ToolError, ToolErrorKind, ToolOutput};

/// A request must be sent within this time of its recorded start, or it is not sent.
pub const SEND_DEADLINE: Duration = Duration::from_millis(500);

/// Replaces the name of a tool that was not offered, because that name is text written by the model.
const UNKNOWN_TOOL: &str = "(unknown)";
const MAX_READ_ATTEMPTS: u32 = 3;
/// The maximum number of attempts of a call that the tool declines while it accepts other calls.
const MAX_DECLINED_ATTEMPTS: u32 = 5;

#[derive(Clone, Debug)]
pub struct Call {
    /// The id of the model's `tool_use` block.
    pub tool_use_id: Arc<str>,
    pub tool: Arc<str>,
    pub input: Json,
    /// The model's original input, if an approver edited it.
    pub proposed_input: Option<Json>,
    pub proposed_at: Time,
    /// The `seq` of the event that proposed it, or that reset it after a cancel.
    pub seq: u32,
    /// The index in the task's `turns` of the turn that proposed it.
    pub turn: usize,
    pub effect: Option<Effect>,
    pub state: CallState,
    /// The `seq` of each event that opened a review of it.
    pub review_seqs: Vec<u32>,
    pub approvers: Vec<Approver>,
    /// The rate limits that approvers have been asked to waive.
    pub exceeded_limits: Vec<String>,
    pub attempt_count: u32,
    /// The latest start, and its time.
    pub start: Option<(Time, CallStart)>,
    /// The per-attempt charges of the attempts that may have been sent, each with its attempt number.
    pub attempt_charges: Vec<(u32, RateLimitCharge)>,
    pub first_failed_at: Option<Time>,
    /// Whether any attempt may have had a side effect.
    pub may_have_acted: bool,
    /// The start time of an idempotent call's first attempt with an unknown outcome.
    pub unknown_since: Option<Time>,
    /// The output of a success that arrived after its worker's lease had expired.
    pub late_output: Option<ToolOutput>,
    /// The index of the earlier call that it repeated, if it was not sent for that reason.
    pub duplicate_of: Option<u32>,
    /// Whether the model was offered no such tool.
    pub(super) is_unknown_tool: bool,
    failure_count: u32,
    unknown_outcome_count: u32,
    declined_count: u32,
    input_digests: OnceLock<InputDigests>,
}

/// Digests of the canonical forms of a call's input.
#[derive(Clone, Copy, Debug)]
pub struct InputDigests {
    pub current: Digest,
    /// Of the model's input, if an approver edited it.
    pub proposed: Option<Digest>,
}

#[derive(Clone, Debug)]
pub enum CallState {
    /// Awaits authorization, either immediately or after a backoff.
    Ready(Option<ScheduledRetry>),
    InReview(Box<Review>),
    Running,
    Finished {
        outcome: Outcome,
        output: ToolOutput,
        time: Time,
    },
}

#[derive(Clone, Debug)]
pub struct ScheduledRetry {
    pub time: Time,
    pub reason: Reason,
    pub detail: String,
}

#[derive(Clone, Debug)]
pub struct Review {
    pub seq: u32,
    pub time: Time,
    pub cause: ReviewCause,
}

#[derive(Clone, Debug)]
pub enum ReviewCause {
    Approval(ApprovalRequest),
    /// Why the outcome is unknown.
    UnknownOutcome(String),
}

impl Review {
    pub fn get_kind(&self) -> ReviewKind {
        if self.get_approval_request().is_some() { ReviewKind::Approval } else { ReviewKind::Doubt }
    }

    pub fn get_approval_request(&self) -> Option<&ApprovalRequest> {
        match &self.cause {
            ReviewCause::Approval(request) => Some(request),
            ReviewCause::UnknownOutcome(_) => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Approver {
    pub name: String,
    pub roles: Vec<String>,
    pub time: Time,
}

impl ApprovalPolicy {
    pub fn admits_user(&self, name: &str, roles: &[String], submitter: &str) -> bool {
        roles.iter().any(|role| *role == self.role || role == "admin") && !(self.not_submitter && name == submitter)
    }

    pub fn is_satisfied_by(&self, approvers: &[Approver], submitter: &str) -> bool {
        approvers.iter().filter(|approver| self.admits_user(&approver.name, &approver.roles, submitter)).count()
            >= self.approver_count as usize
    }
}

impl Call {
    pub(super) fn new_proposal(metadata: EventMetadata, tool_use_id: Arc<str>, tool: Arc<str>, input: Json) -> Self {
        Self {
            tool_use_id,
            tool,
            input,
            proposed_input: None,
            proposed_at: metadata.time,
            seq: metadata.seq,
            turn: 0,
            effect: None,
            state: CallState::Ready(None),
            review_seqs: Vec::new(),
            approvers: Vec::new(),
            exceeded_limits: Vec::new(),
            attempt_count: 0,
            start: None,
            attempt_charges: Vec::new(),
            first_failed_at: None,
            may_have_acted: false,
            unknown_since: None,
            late_output: None,
            is_unknown_tool: false,
            failure_count: 0,
            unknown_outcome_count: 0,
            duplicate_of: None,
            declined_count: 0,
            input_digests: OnceLock::new(),
        }
    }

    pub fn get_input_digests(&self) -> InputDigests {
        *self.input_digests.get_or_init(|| InputDigests {
            current: digest_canonical_json(&self.input),
            proposed: self.proposed_input.as_ref().map(digest_canonical_json),
        })
    }

    /// Returns the tool's name for use where model-written text is not allowed: indexes, metric labels and tombstones.
    pub fn get_indexed_tool_name(&self) -> &str {
        if self.is_unknown_tool { UNKNOWN_TOOL } else { &self.tool }
    }

    /// Returns the call's sort key in lists, given its `id`.
    pub fn get_position(&self, id: CallId) -> CallPosition {
        CallPosition { time: self.get_latest_time(), id }
    }

    /// Returns when the latest attempt started or, if there was none, when the call was proposed.
    pub(super) fn get_latest_time(&self) -> Time {
        self.start.as_ref().map_or(self.proposed_at, |(time, _)| *time)
    }

    pub fn get_outcome(&self) -> Outcome {
        match &self.state {
            CallState::Finished { .. } if self.late_output.is_some() => Outcome::Ok,
            CallState::Finished { outcome, .. } => *outcome,
            CallState::InReview(review) if review.get_kind() == ReviewKind::Doubt => Outcome::InDoubt,
            _ => Outcome::Pending,
        }
    }

    pub fn get_output(&self) -> Option<&ToolOutput> {
        match &self.state {
            CallState::Finished { output, .. } => Some(self.late_output.as_ref().unwrap_or(output)),
            _ => None,
        }
    }

    pub fn get_open_review(&self) -> Option<&Review> {
        match &self.state {
            CallState::InReview(review) => Some(review),
            _ => None,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, CallState::Running)
    }

    pub fn is_read(&self) -> bool {
        self.effect == Some(Effect::Read)
    }

    /// Returns the time until which the latest attempt may still be in flight.
    pub fn get_attempt_deadline(&self) -> Option<Time> {
        self.start.as_ref().map(|(time, start)| *time + SEND_DEADLINE + Duration::from_millis(start.timeout_ms))
    }

    pub(super) fn apply_approval_request(
        &mut self,
        metadata: EventMetadata,
        request: ApprovalRequest,
    ) -> Result<(), InvalidTransition> {
        self.require_ready()?;
        if request.exceeded_limits.iter().any(|limit| !self.exceeded_limits.contains(limit)) {
            // The earlier approvers were not told about this limit.
            self.approvers.clear();
        }
        self.effect = Some(request.effect);
        self.exceeded_limits = request.exceeded_limits.clone();
        self.open_review(metadata, ReviewCause::Approval(request));
        Ok(())
    }

    pub(super) fn apply_decision(
        &mut self,
        metadata: EventMetadata,
        decision: DecisionRecord,
        submitter: &str,
    ) -> Result<(), InvalidTransition> {
        let review = self.get_open_review().filter(|review| review.seq == decision.review_seq);
        let policy = review
            .ok_or(InvalidTransition("the review is not open"))?
            .get_approval_request()
            .map(|request| request.policy.clone());
        let reason_suffix = decision.reason.map(|reason| format!(" Their reason: {reason}")).unwrap_or_default();
        match (decision.verdict, policy) {
            (Verdict::Approve, Some(policy)) => {
                let is_edited = decision.input.is_some();
                if let Some(input) = decision.input {
                    let previous_input = std::mem::replace(&mut self.input, input);
                    self.proposed_input.get_or_insert(previous_input);
                    self.input_digests.take();
                    self.approvers.clear();
                }
                self.approvers.retain(|approver| approver.name != metadata.actor);
                self.approvers.push(Approver {
                    name: metadata.actor.into(),
                    roles: decision.roles,
                    time: metadata.time,
                });
                // An edited input must be authorized again.
                if is_edited || policy.is_satisfied_by(&self.approvers, submitter) {
                    self.state = CallState::Ready(None);
                }
            }
            (Verdict::Reject, Some(_)) => {
                self.end_unsuccessfully(
                    metadata,
                    Outcome::Rejected,
                    &format!("A person rejected this call, so it did not run.{reason_suffix}"),
                );
            }
            (Verdict::Done, None) => {
                let result = decision.result.unwrap_or_else(|| "A person confirmed that this call succeeded.".into());
                self.record_outcome(metadata, Outcome::Ok, result.into());
            }
            (Verdict::Failed, None) => {
                self.may_have_acted = false;
                self.record_outcome(
                    metadata,
                    Outcome::Error,
                    format!("A person confirmed that this call failed.{reason_suffix}").into(),
                );
            }
            (Verdict::Retry, None) => {
                self.may_have_acted = false;
                self.unknown_since = None;
                self.state = CallState::Ready(None);
            }
            _ => return Err(InvalidTransition("the verdict is invalid for this kind of review")),
        }
        Ok(())
    }

    pub(super) fn apply_start(&mut self, metadata: EventMetadata, start: CallStart) -> Result<(), InvalidTransition> {
        self.require_ready()?;
        self.attempt_count += 1;
        let attempt_charges = start.charges.iter().filter(|charge| charge.counts_each_attempt);
        self.attempt_charges.extend(attempt_charges.map(|charge| (self.attempt_count, charge.clone())));
        self.effect = Some(start.effect);
        self.may_have_acted = true;
        self.state = CallState::Running;
        self.start = Some((metadata.time, start));
        Ok(())
    }

    pub(super) fn apply_success(&mut self, metadata: EventMetadata, attempt: u32, output: ToolOutput) {
        match &self.state {
            CallState::Finished { outcome: Outcome::Ok, .. } => return,
            CallState::Finished { .. } if self.is_read() => return,
            // The result that the model received must not change, but the audit log shows the success.
            CallState::Finished { .. } => self.late_output = Some(output),
            CallState::Running if attempt < self.attempt_count => self.late_output = Some(output),
            _ => self.record_outcome(metadata, Outcome::Ok, output),
        }
        self.may_have_acted = true;
    }

    /// Decides from the error's kind and the call's effect whether to retry, fail, or open an in-doubt review.
    pub(super) fn apply_failure(
        &mut self,
        metadata: EventMetadata,
        attempt: u32,
        error: ToolError,
        scope: Option<FailureScope>,
    ) {
        if error.kind == ToolErrorKind::NotSent {
            self.attempt_charges.retain(|(charged_attempt, _)| *charged_attempt != attempt);
        }
        let is_in_doubt = self.get_outcome() == Outcome::InDoubt;
        if attempt != self.attempt_count || !(self.is_running() || is_in_doubt && !error.kind.is_outcome_unknown()) {
            return;
        }
        if let Some(output) = self.late_output.take() {
            return self.record_outcome(metadata, Outcome::Ok, output);
        }
        self.failure_count += 1;
        self.first_failed_at.get_or_insert(metadata.time);
        if error.kind.had_no_effect() && self.unknown_since.is_none() {
            self.may_have_acted = false;
        }
        let effect = self.effect.unwrap_or_default();
        let is_outage = scope == Some(FailureScope::Receiver);
        let has_attempts_left = match error.kind {
            kind if kind.needs_decision(effect) => {
                return self.open_review(metadata, ReviewCause::UnknownOutcome(error.message));
            }
            ToolErrorKind::Rejected | ToolErrorKind::Failed | ToolErrorKind::Indeterminate => false,
            ToolErrorKind::NotSent | ToolErrorKind::RateLimited => true,
            ToolErrorKind::Unauthorized if scope != Some(FailureScope::Request) => true,
            ToolErrorKind::Unauthorized | ToolErrorKind::Deferred => {
                self.declined_count += 1;
                self.declined_count < MAX_DECLINED_ATTEMPTS
            }
            ToolErrorKind::Unknown if effect == Effect::Read => {
                self.unknown_outcome_count += u32::from(!is_outage);
                self.unknown_outcome_count < MAX_READ_ATTEMPTS
            }
            ToolErrorKind::Unknown => {
                self.unknown_since = self.unknown_since.or(self.start.as_ref().map(|(time, _)| *time));
                true
            }
        };
        if !has_attempts_left {
            self.end_unsuccessfully(metadata, Outcome::Error, &error.message);
        } else if is_outage && error.retry_after.is_none() {
            // The circuit breaker paces the next attempt.
            self.state = CallState::Ready(None);
        } else {
            self.schedule_retry(
                metadata,
                if error.kind == ToolErrorKind::Unauthorized { Reason::Tool } else { Reason::Retry },
                error,
            );
        }
    }

    pub(super) fn clear_backoff(&mut self) {
        if let CallState::Ready(retry) = &mut self.state {
            *retry = None;
        }
    }

    /// Handles the loss of the call's worker. The tool did not fail, so a read does not use up an attempt.
    pub(super) fn apply_interruption(&mut self, metadata: EventMetadata) {
        if self.is_read() {
            self.may_have_acted = false;
            self.state = CallState::Ready(None);
        } else {
            self.apply_failure(
                metadata,
                self.attempt_count,
                ToolErrorKind::Unknown.with_message("the worker stopped while the call was in flight"),
                None,
            );
        }
    }

    /// Tells the next reviewer that the call may have run after the restored backup was taken.
    pub(super) fn apply_restore(
        &mut self,
        metadata: EventMetadata,
        start: Option<CallStart>,
    ) -> Result<(), InvalidTransition> {
        const RESTORE_NOTICE: &str =
            "the store was restored from a backup, and this call may have run since it was taken";
        match &mut self.state {
            CallState::Ready(_) => {
                // No attempt is in flight, so reviewers need not wait for a timeout.
                let start = start.map(|start| (self.proposed_at, CallStart { timeout_ms: 0, ..start }));
                self.start = start.or(self.start.take());
                self.may_have_acted = true;
                self.open_review(metadata, ReviewCause::UnknownOutcome(RESTORE_NOTICE.into()));
            }
            CallState::InReview(review) => {
                if let ReviewCause::Approval(ApprovalRequest { reason, .. }) = &mut review.cause {
                    *reason = format!("Check first: {RESTORE_NOTICE}. {reason}");
                }
            }
            _ => return Err(InvalidTransition("the call has started")),
        }
        Ok(())
    }

    /// Ends the call with `outcome`, or opens an in-doubt review if an earlier attempt may have succeeded.
    pub(super) fn end_unsuccessfully(&mut self, metadata: EventMetadata, outcome: Outcome, message: &str) {
        match self.unknown_since {
            Some(_) => self.open_review(
                metadata,
                ReviewCause::UnknownOutcome(format!("an earlier attempt may have succeeded, and then: {message}")),
            ),
            None => self.record_outcome(metadata, outcome, message.into()),
        }
    }

    /// Makes a call that was cancelled with its task ready again. Earlier approvals are discarded.
    pub(super) fn reset_cancelled_call(&mut self, metadata: EventMetadata) {
        if self.get_outcome() == Outcome::Cancelled {
            self.state = CallState::Ready(None);
            self.seq = metadata.seq;
            self.approvers = Vec::new();
            self.exceeded_limits = Vec::new();
        }
    }

    /// Returns whether the call is neither in flight, in doubt nor finished, so that it can still be cancelled.
    pub fn is_unstarted(&self) -> bool {
        matches!(self.state, CallState::Ready(_))
            || self.get_open_review().is_some_and(|review| review.get_approval_request().is_some())
    }

    fn require_ready(&self) -> Result<(), InvalidTransition> {
        matches!(self.state, CallState::Ready(_)).then_some(()).ok_or(InvalidTransition("the call is not ready"))
    }

    fn schedule_retry(&mut self, metadata: EventMetadata, reason: Reason, error: ToolError) {
        let time = metadata.time + compute_backoff(metadata, self.failure_count, error.retry_after.map(Into::into));
        self.state = CallState::Ready(Some(ScheduledRetry {
            time,
            reason,
            detail: format!("{}: {}", self.tool, error.message),
        }));
    }

    fn open_review(&mut self, metadata: EventMetadata, cause: ReviewCause) {
        self.review_seqs.push(metadata.seq);
        self.state = CallState::InReview(Box::new(Review { seq: metadata.seq, time: metadata.time, cause }));
    }

    fn record_outcome(&mut self, metadata: EventMetadata, outcome: Outcome, output: ToolOutput) {
        self.state = CallState::Finished { outcome, output, time: metadata.time };
    }
}
