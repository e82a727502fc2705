//! Describes the outcome of a closed review.

use super::ReviewService;
use crate::auth::Caller;
use crate::review_view::{list_open_task_reviews, render_summary};
use crate::services::history::replay_task_history;
use crate::services::{Permission, Result, ReviewDecision, TaskHistory};
use indexmap::IndexSet;
use turno_types::api::{self, Approval, Outcome, Verdict};
use turno_types::id::ReviewId;

/// Follows the review's call to its current state, through any later reviews of it.
pub struct ReviewResolution {
    review_id: ReviewId,
    pub call: api::Call,
    /// Every decision on the call, oldest first.
    pub decisions: Vec<ReviewDecision>,
}

/// A review, with a resolution if it is closed.
pub type ReviewState = (Approval, Option<ReviewResolution>);

impl ReviewService {
    /// Returns the reviews with these `ids`, open or closed. Unknown ids are omitted.
    pub async fn get_reviews(&self, caller: &Caller, ids: &[ReviewId]) -> Result<Vec<ReviewState>> {
        caller.require_permission(Permission::ViewReviews)?;
        self.load_reviews(ids).await
    }

    pub(super) async fn load_reviews(&self, ids: &[ReviewId]) -> Result<Vec<ReviewState>> {
        let mut reviews = Vec::new();
        for task_id in ids.iter().map(|id| id.task).collect::<IndexSet<_>>() {
            let history = replay_task_history(&self.repository, task_id).await?;
            for id in ids.iter().filter(|id| id.task == task_id) {
                reviews.extend(self.find_review(&history, *id).await?);
            }
        }
        Ok(reviews)
    }

    /// A closed review gets the call's current input and summary, so that it shows what ran.
    pub(super) async fn find_review(&self, history: &TaskHistory, id: ReviewId) -> Result<Option<ReviewState>> {
        if let Some(review) =
            list_open_task_reviews(&self.config, &self.repository, &history.task, |seq| seq == id.seq).await?.pop()
        {
            return Ok(Some((review, None)));
        }
        let Some(record) = history.find_review_record(id) else { return Ok(None) };
        let call = history.view.calls[record.call_index].clone();
        let mut review = record.review.clone();
        if review.input != call.input || review.summary.is_none() {
            review.input = call.input.clone();
            review.summary = render_summary(&self.config, &self.repository, &history.task, record.call_index as u32);
        }
        let decisions =
            history.decisions.iter().filter(|decision| decision.call == record.call_index).cloned().collect();
        Ok(Some((review, Some(ReviewResolution { review_id: id, call, decisions }))))
    }
}

impl ReviewResolution {
    /// For example, "edited and approved by ana, then rejected by rui".
    pub fn describe_decisions(&self) -> String {
        let describe = |decision: &ReviewDecision| format!("{} by {}", decision.describe_action(), decision.actor);
        let descriptions: Vec<_> = self.decisions.iter().map(describe).collect();
        if descriptions.is_empty() { "nobody decided it".into() } else { descriptions.join(", then ") }
    }

    pub fn get_label(&self) -> &'static str {
        self.get_outcome_texts().0
    }

    pub fn describe_outcome(&self) -> &'static str {
        self.get_outcome_texts().1
    }

    /// Returns a label and a sentence.
    fn get_outcome_texts(&self) -> (&'static str, &'static str) {
        match (self.call.outcome, self.call.request) {
            (Outcome::Ok, _) => ("succeeded", "the call succeeded"),
            (Outcome::Error, _) => ("failed", "the call failed"),
            (Outcome::Invalid | Outcome::Denied, _) => ("denied", "a rule stopped the call, so it did not run"),
            (Outcome::Rejected, _) => ("rejected", "the call was rejected, so it did not run"),
            (Outcome::Expired, _) => ("expired", "the call was not approved in time, so it did not run"),
            (Outcome::Cancelled, _) => ("cancelled", "the task was stopped before the call ran"),
            (Outcome::Skipped, _) => ("skipped", "the call was skipped, so it did not run"),
            (Outcome::InDoubt, _) => ("in doubt", "the call was sent, and its outcome is unknown"),
            // The scheduler has not recorded the expiry or the cancellation yet.
            (Outcome::Pending, Some(id)) if id == self.review_id => {
                ("will not run", "the request has expired, or its batch was cancelled")
            }
            (Outcome::Pending, Some(_)) => ("needs approval", "the call needs another approval"),
            (Outcome::Pending, None) => ("not finished", "the call has not finished yet"),
        }
    }
}

impl ReviewDecision {
    pub fn describe_action(&self) -> &'static str {
        match self.verdict {
            Verdict::Approve if self.is_edit => "edited and approved",
            Verdict::Approve => "approved",
            Verdict::Reject => "rejected",
            Verdict::Done => "confirmed as done",
            Verdict::Failed => "confirmed as failed",
            Verdict::Retry => "sent again",
        }
    }
}
