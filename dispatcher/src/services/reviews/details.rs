//! One review, open or closed, with the context needed to decide it.

use super::ReviewService;
use super::decide::check_verdict;
use crate::auth::Caller;
use crate::services::history::replay_task_history;
use crate::services::{Permission, Result, ReviewDecision, ReviewResolution, ServiceError, TaskHistory};
use strum::VariantArray;
use turno_core::keys::{self, ReviewTopic};
use turno_types::api::{self, Approval, ReviewKind, Verdict};
use turno_types::id::ReviewId;

/// An approver needs no `view` for this, so it holds nothing that the task proposed after the request.
pub struct ReviewDetails {
    pub request: Approval,
    pub is_open: bool,
    /// Set if the review is closed.
    pub resolution: Option<ReviewResolution>,
    /// Whether any attempt of the call has started.
    pub was_sent: bool,
    /// The current state of the reviewed call.
    pub call: api::Call,
    /// The task's other calls when the review opened, each with its index.
    pub other_calls: Vec<(usize, api::Call)>,
    pub call_index: usize,
    /// On this call and the others.
    pub decisions: Vec<ReviewDecision>,
    /// The verdicts that the caller may currently give.
    pub allowed_verdicts: Vec<Verdict>,
    pub can_edit: bool,
    /// Why the caller may not approve or retry the call, if they may not.
    pub denial_reason: Option<String>,
}

impl ReviewService {
    pub async fn get_review_details(&self, caller: &Caller, id: ReviewId) -> Result<ReviewDetails> {
        caller.require_permission(Permission::ViewReviews)?;
        let history = replay_task_history(&self.repository, id.task).await?;
        let review = self.find_review(&history, id).await?;
        let (record, (request, resolution)) = history
            .find_review_record(id)
            .zip(review)
            .ok_or_else(|| ServiceError::NotFound(format!("there is no {id}")))?;
        let call_index = record.call_index;
        let call_count = record.call_count;
        let TaskHistory { task, view, mut decisions, .. } = history;
        let call = &task.calls[call_index];
        let mut other_calls: Vec<_> = view.calls.into_iter().enumerate().take(call_count).collect();
        decisions.retain(|decision| decision.call < call_count);
        let mut details = ReviewDetails {
            is_open: resolution.is_none(),
            request,
            resolution,
            was_sent: call.attempt_count > 0,
            call: other_calls.remove(call_index).1,
            other_calls,
            call_index,
            decisions,
            allowed_verdicts: Vec::new(),
            can_edit: false,
            denial_reason: None,
        };
        if let Some(request) = call.get_open_review().filter(|_| details.is_open) {
            let task_context = self.repository.load_task_context(&task).await?;
            let plan_context = task_context.to_plan_context(&self.repository, &self.config);
            let check = |verdict, is_edit| {
                caller.require_permission(Permission::Decide)?;
                self.check_approver(caller, &task, call, request, verdict, is_edit)?;
                check_verdict(&task, call, request, verdict, &plan_context)
            };
            let affirmative_verdict =
                if request.get_kind() == ReviewKind::Approval { Verdict::Approve } else { Verdict::Retry };
            details.allowed_verdicts =
                Verdict::VARIANTS.iter().copied().filter(|verdict| check(*verdict, false).is_ok()).collect();
            details.can_edit = check(Verdict::Approve, true).is_ok();
            details.denial_reason = check(affirmative_verdict, false).err().map(|error| error.to_string());
        }
        Ok(details)
    }

    /// Counts the open reviews of `kind`, by agent and tool.
    pub async fn count_reviews_by_topic(
        &self,
        caller: &Caller,
        kind: ReviewKind,
    ) -> Result<Vec<(String, String, i64)>> {
        caller.require_permission(Permission::ViewReviews)?;
        let counters = self.repository.get_counters(keys::REVIEW_TOPICS).await?;
        let topics = counters.iter().filter_map(|(name, count)| Some((ReviewTopic::parse(name)?, *count)));
        let matching = topics.filter(|(topic, _)| topic.kind == kind);
        Ok(matching.map(|(topic, count)| (topic.agent.into(), topic.tool.into(), count)).collect())
    }
}
