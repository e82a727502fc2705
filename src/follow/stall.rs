//! Reports why a task or batch makes no progress, and ends a wait that cannot succeed.

use crate::client::Client;
use crate::error::{CliError, Result};
use crate::view;
use std::time::{Duration, Instant};
use turno_types::api::{Batch, Reason, State, Status, Task};

/// A shorter wait may be only the interval between two commits.
const GRACE_PERIOD: Duration = Duration::from_millis(500);
/// Applies only before the first model response, when a misconfiguration is more likely than an outage.
const FIRST_RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

/// The states and wait reasons of the open tasks being followed.
pub struct WaitSummary {
    id: String,
    reasons: Vec<Reason>,
    detail: Option<String>,
    is_queued: bool,
    is_running: bool,
    has_responses: bool,
}

impl WaitSummary {
    pub fn from_task(task: &Task) -> Self {
        Self {
            id: task.id.to_string(),
            reasons: task.reason.into_iter().collect(),
            detail: task.detail.clone(),
            is_queued: task.state == State::Queued,
            is_running: task.state == State::Running,
            has_responses: task.turns.iter().any(|turn| turn.stop_reason.is_some()),
        }
    }

    pub fn from_batch(batch: &Batch) -> Self {
        let waiting = batch.reasons.iter().filter(|(reason, _)| reason.state() == State::Waiting);
        Self {
            id: batch.id.to_string(),
            reasons: waiting.filter(|(_, task_count)| **task_count > 0).map(|(reason, _)| *reason).collect(),
            detail: None,
            is_queued: view::batch::count_in_state(batch, State::Queued) > 0,
            is_running: view::batch::count_in_state(batch, State::Running) > 0,
            has_responses: batch.usage.output_tokens > 0,
        }
    }

    /// Returns what a person must do, if nothing else can unblock the tasks.
    fn describe_required_action(&self) -> Option<String> {
        use Reason::*;
        let first_reason = *self.reasons.first()?;
        // Rows that are queued behind a budget stay queued.
        let is_blocked = !self.is_queued || self.reasons.contains(&Budget);
        if !is_blocked
            || !self.reasons.iter().all(|reason| matches!(reason, Approval | Doubt | Budget | Paused | Serial))
        {
            return None;
        }
        let id = &self.id;
        match first_reason {
            Approval => Some(format!("{id} needs approval: see `turno approvals`, then `turno approve ID --wait`")),
            Doubt => Some(format!("{id} has a write in doubt: see `turno approvals`, then `turno resolve`")),
            Budget => Some(format!("{id} is out of budget: see `turno resume --help`")),
            Paused => Some(format!("{id} or one of its tools is paused: see `turno status`, then `turno resume`")),
            _ => None,
        }
    }
}

pub struct StallDetector {
    started_at: Instant,
    checked_at: Instant,
    reported_cause: Option<String>,
}

impl Default for StallDetector {
    fn default() -> Self {
        Self { started_at: Instant::now(), checked_at: Instant::now(), reported_cause: None }
    }
}

impl StallDetector {
    /// Restarts the grace period after progress.
    pub fn reset_timer(&mut self) {
        self.checked_at = Instant::now();
    }

    /// Returns a notice if the cause of the wait changed, or an error if the caller should stop waiting.
    pub async fn check_stall(&mut self, client: &Client, summary: WaitSummary) -> Result<Option<String>> {
        if summary.is_running || self.checked_at.elapsed() < GRACE_PERIOD {
            return Ok(None);
        }
        self.checked_at = Instant::now();
        if let Some(required_action) = summary.describe_required_action() {
            return Err(CliError::waiting(required_action));
        }

        // The cluster status is optional, because not every role may read it.
        let status: Option<Status> = client.get_json("/v1/status", &()).await.ok();
        let suspensions = status.as_ref().map_or(&[][..], |status| &status.stops);
        if suspensions.iter().any(|suspension| suspension.reason == Reason::Paused && suspension.tool.is_none()) {
            return Err(CliError::waiting("everything is paused until `turno resume --all`"));
        }
        let suspension = suspensions
            .iter()
            .find(|suspension| suspension.reason == Reason::Model || summary.reasons.contains(&suspension.reason));
        // A task also waits for the model, and for hours, while its turn is in a Message Batch.
        let is_model_unavailable = suspension.is_some_and(|suspension| suspension.reason == Reason::Model);
        let has_no_workers = summary.is_queued && status.as_ref().is_some_and(|status| status.workers.is_empty());
        let cause = suspension.map(view::batch::describe_suspension).or(summary.detail);
        let cause = cause.or_else(|| has_no_workers.then(|| "no worker is running".into()));

        if is_model_unavailable && !summary.has_responses && self.started_at.elapsed() >= FIRST_RESPONSE_TIMEOUT {
            let cause = cause.as_deref().unwrap_or("the model does not answer");
            return Err(CliError::unavailable(format!(
                "{cause}\n{} is kept, and continues once that is fixed",
                summary.id
            )));
        }
        let new_cause = cause.filter(|cause| self.reported_cause.as_ref() != Some(cause));
        Ok(new_cause.map(|cause| format!("waiting: {}", self.reported_cause.insert(cause))))
    }
}
