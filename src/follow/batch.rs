//! Follows a batch by polling its counts, whose cost does not depend on its size.

use super::stall::{StallDetector, WaitSummary};
use super::{ApprovalMode, FollowOutcome, POLL_INTERVAL, ReviewPrompter, retry_while_unavailable};
use crate::client::Client;
use crate::error::{CliError, Result};
use crate::view::{self, batch::count_in_state};
use console::Term;
use std::time::{Duration, Instant};
use turno_types::api::{ApprovalFilter, Batch, BatchState, Reason, State};
use turno_types::id::BatchId;

/// The interval between progress lines when stderr is not a terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub async fn follow_batch(client: &Client, id: BatchId, approval_mode: ApprovalMode) -> Result<FollowOutcome<Batch>> {
    let mut batch = client.get_batch(id).await?;
    let mut prompter =
        ReviewPrompter::new(client, approval_mode, ApprovalFilter { batch: Some(id), ..Default::default() });
    let mut progress = ProgressLine::new(&batch);
    let mut stall_detector = StallDetector::default();
    let result = loop {
        if let Some(result) = get_final_result(&batch) {
            break result;
        }
        if prompter.is_enabled()
            && [Reason::Approval, Reason::Doubt].iter().any(|reason| batch.reasons.get(reason) > Some(&0))
        {
            progress.clear_line();
            if prompter.prompt_new_reviews().await? {
                stall_detector.reset_timer();
            }
        }
        match stall_detector.check_stall(client, WaitSummary::from_batch(&batch)).await {
            Ok(Some(notice)) => {
                progress.clear_line();
                view::eprint_line(view::format_dim(view::escape_multiline(&notice)));
            }
            Ok(None) => progress.print_progress(&batch),
            Err(error) => break Err(error),
        }
        // The interval grows with the elapsed time: low latency for a short batch, few requests for a long one.
        tokio::time::sleep((progress.started_at.elapsed() / 10).clamp(POLL_INTERVAL / 25, POLL_INTERVAL)).await;
        let latest = retry_while_unavailable(|| client.get_batch(id)).await?;
        if (&latest.counts, &latest.reasons, latest.usage) != (&batch.counts, &batch.reasons, batch.usage) {
            stall_detector.reset_timer();
        }
        batch = latest;
    };
    Ok(FollowOutcome { last_state: batch, result })
}

fn get_final_result(batch: &Batch) -> Option<Result> {
    let id = batch.id;
    Some(match (batch.state, count_in_state(batch, State::Failed)) {
        // `StallDetector` ends the wait for a budget, after its grace period.
        (BatchState::Running | BatchState::OutOfBudget, _) => return None,
        (BatchState::Paused, _) => Err(CliError::waiting(format!("the batch is paused until `turno resume {id}`"))),
        (BatchState::Cancelled, _) => Err(CliError::failed("the batch was cancelled")),
        (BatchState::Finished | BatchState::Held, 0) => Ok(()),
        (BatchState::Finished | BatchState::Held, failed) => Err(CliError::failed(format!(
            "{} failed: see `turno tasks --batch {id} --state failed`",
            view::format_count(failed, "task")
        ))),
    })
}

/// The progress on stderr: redrawn in place on a terminal, and otherwise appended every [`LOG_INTERVAL`].
struct ProgressLine {
    terminal: Term,
    started_at: Instant,
    initial_ended_count: u32,
    logged_at: Instant,
}

impl ProgressLine {
    fn new(batch: &Batch) -> Self {
        let now = Instant::now();
        Self {
            terminal: Term::stderr(),
            started_at: now,
            initial_ended_count: view::batch::count_ended(batch),
            logged_at: now,
        }
    }

    fn print_progress(&mut self, batch: &Batch) {
        let ended_count = view::batch::count_ended(batch).saturating_sub(self.initial_ended_count);
        let remaining = view::batch::estimate_remaining_time(batch, ended_count, self.started_at.elapsed());
        let remaining = remaining.map(|remaining| format!("  {remaining:#} left")).unwrap_or_default();
        let counts = view::batch::format_counts(&batch.counts, &batch.reasons);
        let line = format!("{}  {}{remaining}  {counts}", view::batch::format_progress_bar(batch, 16), batch.cost);
        if self.terminal.is_term() {
            self.clear_line();
            view::eprint_text(view::truncate_to_terminal(&line));
        } else if self.logged_at.elapsed() >= LOG_INTERVAL {
            self.logged_at = Instant::now();
            view::eprint_line(line);
        }
    }

    fn clear_line(&self) {
        if self.terminal.is_term() {
            let _ = self.terminal.clear_line();
        }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        self.clear_line();
    }
}
