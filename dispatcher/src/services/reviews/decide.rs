//! Records decisions on reviews.

use super::ReviewService;
use super::build_not_open_error;
use crate::auth::Caller;
use crate::review_view::get_current_approval_policy;
use crate::services::validation::validate_text;
use crate::services::{Permission, Result, ServiceError};
use futures_util::future::join_all;
use indexmap::IndexMap;
use std::sync::Arc;
use std::time::Duration;
use turno_core::journal::Journal;
use turno_core::planner::{Check, PlanContext, build_edit_checks, policy};
use turno_core::repository::RetryPolicy;
use turno_core::task::event::{DecisionRecord, Event};
use turno_core::task::{Approver, Call, Review, Task};
use turno_store::CommitOutcome;
use turno_types::api::{Decided, Decision, Decisions, Verdict};
use turno_types::digest::Digest;
use turno_types::id::{ReviewId, TaskId};
use turno_types::json::Json;

const MAX_DECISIONS: usize = 1000;

impl ReviewService {
    pub async fn decide_review(&self, caller: &Caller, id: ReviewId, decision: &Decision) -> Result<Decided> {
        self.decide_review_with_retry_policy(RetryPolicy::Once, caller, id, decision).await
    }

    pub(crate) async fn decide_review_with_retry_policy(
        &self,
        retry_policy: RetryPolicy,
        caller: &Caller,
        id: ReviewId,
        decision: &Decision,
    ) -> Result<Decided> {
        let mut results = self.decide_in_task(retry_policy, caller, &[id], decision).await?;
        results.pop().expect("there is one result for each id")
    }

    /// Each decision succeeds or fails independently, and they share a group commit.
    pub async fn decide_reviews(&self, caller: &Caller, decisions: Decisions) -> Result<Vec<Decided>> {
        caller.require_permission(Permission::Decide)?;
        let Decisions { ids, verdict, reason, key } = decisions;
        if ids.len() > MAX_DECISIONS {
            return Err(ServiceError::TooLarge(format!(
                "{} ids are more than the limit of {MAX_DECISIONS}",
                ids.len()
            )));
        }
        let decision = &Decision { verdict, input: None, reason, result: None, key };
        let mut ids_by_task = IndexMap::<TaskId, Vec<ReviewId>>::new();
        for id in &ids {
            ids_by_task.entry(id.task).or_default().push(*id);
        }
        let groups = ids_by_task.values().map(|ids| self.decide_in_task(RetryPolicy::Once, caller, ids, decision));
        let mut groups: Vec<_> = join_all(groups).await.into_iter().map(|group| group.map(Vec::into_iter)).collect();
        let take_result = |id: ReviewId| match &mut groups[ids_by_task.get_index_of(&id.task).expect("was grouped")] {
            Ok(results) => {
                let result = results.next().expect("there is one result for each id");
                result.unwrap_or_else(|error| error.to_failed_decision(id, verdict))
            }
            Err(error) => error.to_failed_decision(id, verdict),
        };
        Ok(ids.into_iter().map(take_result).collect())
    }

    /// Decides `ids`, which belong to one task, with one load and one commit. An edit must have exactly one id.
    async fn decide_in_task(
        &self,
        retry_policy: RetryPolicy,
        caller: &Caller,
        ids: &[ReviewId],
        decision: &Decision,
    ) -> Result<Vec<Result<Decided>>> {
        caller.require_permission(Permission::Decide)?;
        self.availability.require_not_restoring()?;
        let decision = &normalize_decision(decision)?;
        loop {
            let mut task = self.repository.load_journal::<Task>(ids[0].task.to_log_id()).await?;
            let task_context = self.repository.load_task_context(&task).await?;
            let plan_context = task_context.to_plan_context(&self.repository, &self.config);
            let mut results = Vec::with_capacity(ids.len());
            let mut checks = Vec::new();
            for id in ids {
                let result = self.record_decision(caller, &mut task, *id, decision, &plan_context);
                if let Ok(Some(edited_index)) = result {
                    checks = authorize_edit(caller, &mut task, edited_index, &plan_context)?;
                }
                results.push(result.map(|_| build_response(&task, *id, decision.verdict)));
            }

            let mut guards = task_context.list_guards();
            // The commit's first guard is the journal's length.
            let first_check_index = 1 + guards.len();
            guards.extend(checks.iter().map(|check| check.guard.clone()));
            match self.repository.save_journal(&mut task, guards, retry_policy).await? {
                CommitOutcome::Applied => {
                    self.explain_closed_reviews(&task, ids, &mut results).await;
                    return Ok(results);
                }
                CommitOutcome::GuardFailed(index) if index >= first_check_index => {
                    if let Event::CallRefused { message, .. } = &checks[index - first_check_index].fallback {
                        return Err(build_edit_error(message));
                    }
                }
                CommitOutcome::GuardFailed(_) => {}
            }
        }
    }

    /// Records the decision unless its idempotency key is known. Returns the call's index if its input was edited.
    fn record_decision(
        &self,
        caller: &Caller,
        task: &mut Journal<Task>,
        id: ReviewId,
        decision: &Decision,
        plan_context: &PlanContext,
    ) -> Result<Option<u32>> {
        let key = derive_idempotency_key(caller, id, decision);
        if key.as_ref().is_some_and(|key| task.decision_keys.contains(key)) {
            return Ok(None);
        }
        let (index, _) = find_open_review(task, id)?;
        for event in policy::list_revocations(task, index, &self.config, plan_context.config_loaded_at) {
            task.record_event(plan_context.now, crate::scheduler::SCHEDULER_ACTOR, event)?;
        }
        let (_, review) = find_open_review(task, id)?;
        let call = &task.calls[index as usize];
        let input = decision.input.clone().filter(|input| *input != call.input.to_compact());
        let is_edit = input.is_some();
        check_verdict(task, call, review, decision.verdict, plan_context)?;
        self.check_approver(caller, task, call, review, decision.verdict, is_edit)?;

        let to_text = |json: &Json| Arc::<str>::from(json.parse::<String>().unwrap_or_else(|_| json.to_string()));
        let result = decision.result.as_ref().map(to_text);
        if let (Some(result), Some(tool)) = (&result, self.config.find_tool(None, &call.tool))
            && result.len() > tool.max_output
        {
            let limit = tool.max_output;
            return Err(ServiceError::TooLarge(format!(
                "the result is longer than the tool's max_output of {limit} bytes"
            )));
        }
        let record = DecisionRecord {
            review_seq: id.seq,
            verdict: decision.verdict,
            roles: caller.roles.clone(),
            input,
            reason: decision.reason.clone(),
            result,
            key,
        };
        task.record_event(plan_context.now, &caller.name, Event::Decided { call: index, decision: Box::new(record) })?;
        Ok(is_edit.then_some(index))
    }

    /// Replaces the error of each closed review with one that names who decided it, which only the journal records.
    async fn explain_closed_reviews(&self, task: &Task, ids: &[ReviewId], results: &mut [Result<Decided>]) {
        let is_closed = |id, result: &Result<_>| {
            matches!(
                result,
                Err(ServiceError::ReviewClosed(_) | ServiceError::AlreadyApproved(_) | ServiceError::Conflict(_))
            ) && find_open_review(task, id).is_err()
        };
        let closed_ids = ids.iter().zip(&*results).filter(|(id, result)| is_closed(**id, result)).map(|(id, _)| *id);
        let closed_ids: Vec<_> = closed_ids.collect();
        // The other decisions are committed, so a failed read must not fail the request.
        let reviews = self.load_reviews(&closed_ids).await.unwrap_or_default();
        for (id, result) in ids.iter().zip(results).filter(|(_, result)| result.is_err()) {
            if let Some((_, Some(resolution))) = reviews.iter().find(|(review, _)| review.id == *id) {
                let decisions = resolution.describe_decisions();
                *result = Err(ServiceError::ReviewClosed(format!(
                    "{id} is closed: {decisions}; {}",
                    resolution.describe_outcome()
                )));
            }
        }
    }

    /// `caller` must satisfy both the policy recorded in `review` and the currently configured one.
    pub(super) fn check_approver(
        &self,
        caller: &Caller,
        task: &Task,
        call: &Call,
        review: &Review,
        verdict: Verdict,
        is_edit: bool,
    ) -> Result<()> {
        let submitter = &task.facts.submitter.name;
        let requested_policy = review.get_approval_request().map(|approval_request| approval_request.policy.clone());
        for mut approval_policy in requested_policy.into_iter().chain(get_current_approval_policy(&self.config, call)) {
            // Rejecting one's own task, or reporting its call's outcome, authorizes no new call.
            approval_policy.not_submitter &= matches!(verdict, Verdict::Approve | Verdict::Retry);
            if !approval_policy.admits_user(&caller.name, &caller.roles, submitter) {
                return Err(ServiceError::Forbidden(if approval_policy.not_submitter && caller.name == *submitter {
                    format!("{} submitted this task, so somebody else must decide", caller.name)
                } else {
                    format!(
                        "a call to {} needs the role {}, which {} does not have",
                        call.tool, approval_policy.role, caller.name
                    )
                }));
            }
        }
        let is_counted_approval = |approver: &Approver| {
            approver.name == caller.name
                && review
                    .get_approval_request()
                    .is_some_and(|request| request.policy.admits_user(&approver.name, &approver.roles, submitter))
        };
        if verdict == Verdict::Approve && !is_edit && call.approvers.iter().any(is_counted_approval) {
            return Err(ServiceError::AlreadyApproved(format!(
                "{} has already approved this call, which needs another approver",
                caller.name
            )));
        }
        Ok(())
    }
}

pub(super) fn check_verdict(
    task: &Task,
    call: &Call,
    review: &Review,
    verdict: Verdict,
    plan_context: &PlanContext,
) -> Result<()> {
    let id = task.get_review_id(review);
    let is_cancelled = task.is_cancelled() || plan_context.batch.is_some_and(|batch| batch.cancelled_at.is_some());
    let in_flight_for =
        call.get_attempt_deadline().map_or(Duration::ZERO, |time| time.duration_since(plan_context.now));
    Err(match (review.get_approval_request(), verdict) {
        (Some(_), Verdict::Done | Verdict::Failed | Verdict::Retry) => {
            ServiceError::InvalidRequest(format!("{id} is an approval, which takes approve or reject"))
        }
        (None, Verdict::Approve | Verdict::Reject) => {
            ServiceError::InvalidRequest(format!("{id} is a doubt, which takes done, failed or retry"))
        }
        (Some(approval_request), _) if approval_request.expires_at <= plan_context.now => {
            ServiceError::ReviewClosed(format!("{id} has expired"))
        }
        (Some(_), _) if is_cancelled => ServiceError::ReviewClosed(format!("{id} is closed: its batch was cancelled")),
        (None, Verdict::Retry) if is_cancelled => {
            ServiceError::Conflict(format!("{} is cancelled; the verdict must be `done` or `failed`", task.id))
        }
        (None, Verdict::Failed | Verdict::Retry) if !in_flight_for.is_zero() => ServiceError::Conflict(format!(
            "the call may still be on its way, so {verdict} is taken only in {:.1} s; check again then",
            in_flight_for.as_secs_f64().max(0.1)
        )),
        _ => return Ok(()),
    })
}

/// Validates `decision`, compacts its input, and drops a blank reason or key.
fn normalize_decision(decision: &Decision) -> Result<Decision> {
    if decision.input.is_some() && decision.verdict != Verdict::Approve {
        return Err(ServiceError::InvalidRequest("only `approve` takes an `input`".into()));
    }
    if decision.result.is_some() && decision.verdict != Verdict::Done {
        return Err(ServiceError::InvalidRequest("only `done` takes a `result`".into()));
    }
    Ok(Decision {
        verdict: decision.verdict,
        input: decision.input.as_ref().map(Json::to_compact),
        reason: validate_text("reason", decision.reason.clone())?,
        result: decision.result.clone(),
        key: validate_text("key", decision.key.clone())?,
    })
}

/// Scopes the client's key, so that its reuse by another user or for another decision is not taken for a resend.
fn derive_idempotency_key(caller: &Caller, id: ReviewId, decision: &Decision) -> Option<String> {
    let scope = Json::from_value(&(decision.key.as_ref()?, &caller.name, id, decision.verdict, &decision.input));
    Some(hex::encode(Digest::from_parts(&[scope.as_str().as_bytes()]).get_prefix::<16>()))
}

fn find_open_review(task: &Task, id: ReviewId) -> Result<(u32, &Review)> {
    task.iter_open_reviews().find(|(_, review)| review.seq == id.seq).ok_or_else(|| build_not_open_error(task, id))
}

/// Applies the tool's rules to the edited call at `index`. Returns the checks that only the store can evaluate.
fn authorize_edit(
    caller: &Caller,
    task: &mut Journal<Task>,
    index: u32,
    plan_context: &PlanContext,
) -> Result<Vec<Check>> {
    let permit =
        policy::authorize_call(task, index, plan_context).map_err(|refusal| build_edit_error(&refusal.message))?;
    let checks = build_edit_checks(task, index, &permit, plan_context);
    if permit.needs_approval {
        let event = permit.build_approval_request(task, index, None, plan_context);
        task.record_event(plan_context.now, &caller.name, event)?;
    }
    Ok(checks)
}

fn build_edit_error(cause: &str) -> ServiceError {
    ServiceError::InvalidRequest(format!("the edit was not taken. {cause}"))
}

fn build_response(task: &Task, id: ReviewId, verdict: Verdict) -> Decided {
    let call = task.calls.iter().find(|call| call.review_seqs.contains(&id.seq));
    // After a resend, the call may since have been sent and be in doubt, which needs no further approval.
    let open = call.and_then(Call::get_open_review).filter(|review| review.get_approval_request().is_some());
    Decided { id, verdict, open: open.map(|review| task.get_review_id(review)), problem: None }
}
