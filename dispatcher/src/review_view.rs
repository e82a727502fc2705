//! Builds the API views of a task's open reviews, for the services and the feed consumers.

use turno_config::Config;
use turno_core::planner::policy;
use turno_core::repository::Repository;
use turno_core::task::event::ApprovalPolicy;
use turno_core::task::{Call, Review, Task};
use turno_store::Result;
use turno_types::api::{Approval, ReviewKind};

/// Returns the open reviews of `task` whose sequence number satisfies `matches_seq`.
pub async fn list_open_task_reviews(
    config: &Config,
    repository: &Repository,
    task: &Task,
    matches_seq: impl Fn(u32) -> bool,
) -> Result<Vec<Approval>> {
    let now = repository.now();
    let batch = repository.get_batch_of_task(task.id).await?;
    let is_cancelled = batch.is_some_and(|batch| batch.cancelled_at.is_some());
    let is_open =
        |review: &Review| review.get_approval_request().is_none_or(|request| request.expires_at > now && !is_cancelled);
    let view = |(index, review): (u32, &Review)| {
        let mut view = task.to_review_view(index, review);
        view.signed_by.retain(|name| config.users.is_empty() || config.users.contains_key(name));
        if view.kind == ReviewKind::Doubt {
            view.summary = render_summary(config, repository, task, index);
            view.role = get_current_approval_policy(config, &task.calls[index as usize])
                .map_or(view.role, |approval_policy| approval_policy.role);
        }
        view
    };
    Ok(task.iter_open_reviews().filter(|(_, review)| matches_seq(review.seq) && is_open(review)).map(view).collect())
}

/// Renders the tool's current `summary` template for the current input of the call at `index`.
pub fn render_summary(config: &Config, repository: &Repository, task: &Task, index: u32) -> Option<String> {
    let tool = config.find_tool(None, &task.calls[index as usize].tool)?;
    policy::render_summary(tool, task, index, repository.now(), config)
}

pub fn get_current_approval_policy(config: &Config, call: &Call) -> Option<ApprovalPolicy> {
    config.find_tool(None, &call.tool).map(policy::get_approval_policy)
}
