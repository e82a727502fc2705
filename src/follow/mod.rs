//! Follows a task or a batch until it ends or is blocked on a person.

mod batch;
mod review;
mod stall;
mod transcript;

pub use batch::follow_batch;
pub use review::{ApprovalMode, ReviewPrompter, is_interactive, prompt_confirmation};

use crate::client::{Client, TaskEventStream};
use crate::error::{CliError, ExitReason, Result};
use crate::view;
use stall::{StallDetector, WaitSummary};
use std::time::{Duration, Instant};
use transcript::Transcript;
use turno_types::api::{ApprovalFilter, State, Task, TaskUpdate};
use turno_types::id::TaskId;

/// Long enough for a server to restart.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The last observed state of a task or batch, and the result that determines the exit status.
pub struct FollowOutcome<T> {
    pub last_state: T,
    pub result: Result,
}

/// Prints the task's turns and calls to stderr as they happen, starting at `first_turn`.
pub async fn follow_task(
    client: &Client,
    id: TaskId,
    first_turn: usize,
    approval_mode: ApprovalMode,
) -> Result<FollowOutcome<Task>> {
    let mut task = client.get_task(id).await?;
    let mut transcript = Transcript::from_turn(&task, first_turn);
    let mut prompter =
        ReviewPrompter::new(client, approval_mode, ApprovalFilter { task: Some(id), ..Default::default() });
    let mut stream = ResumableStream { client, id, events: None, last_seq: None };
    let mut stall_detector = StallDetector::default();
    let result = loop {
        transcript.print_new_turns(&task);
        match task.state {
            State::Completed => break Ok(()),
            State::Failed | State::Cancelled => break Err(build_task_error(&task)),
            State::Queued | State::Running | State::Waiting => {}
        }
        if task.calls.iter().any(|call| call.request.is_some()) && prompter.prompt_new_reviews().await? {
            // The buffered events predate the decision.
            task = retry_while_unavailable(|| client.get_task(id)).await?;
            stream.events = None;
            stall_detector.reset_timer();
            continue;
        }
        match stall_detector.check_stall(client, WaitSummary::from_task(&task)).await {
            Ok(Some(notice)) => transcript.print_notice(&notice),
            Ok(None) => {}
            Err(error) => break Err(error),
        }
        let latest = loop {
            match stream.next_update().await? {
                Some(TaskUpdate::Journal(_)) => {}
                Some(TaskUpdate::Text(text)) => transcript.print_live_text(&text),
                Some(TaskUpdate::Task(latest)) => break *latest,
                // Pausing or cancelling the batch produces no event on the task.
                None => break retry_while_unavailable(|| client.get_task(id)).await?,
            }
        };
        if (latest.state, latest.reason, latest.turns.len()) != (task.state, task.reason, task.turns.len()) {
            stall_detector.reset_timer();
        }
        task = latest;
    };
    transcript.end_line();
    if result.as_ref().is_err_and(|error| error.exit_reason == ExitReason::Waiting) {
        prompter.print_unprompted_reviews().await?;
    }
    Ok(FollowOutcome { last_state: task, result })
}

fn build_task_error(task: &Task) -> CliError {
    let reason = task.reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
    let detail = task.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    let verb = if task.state == State::Failed { "failed" } else { "was cancelled" };
    CliError::failed(format!("{} {verb}{reason}{detail}", task.id))
}

/// A task's event stream, which reconnects and resumes after `last_seq`.
struct ResumableStream<'a> {
    client: &'a Client,
    id: TaskId,
    events: Option<TaskEventStream>,
    last_seq: Option<u32>,
}

impl ResumableStream<'_> {
    /// Returns `None` if no event arrives within twice [`POLL_INTERVAL`], or if the connection closes.
    async fn next_update(&mut self) -> Result<Option<TaskUpdate>> {
        let events = match &mut self.events {
            Some(events) => events,
            None => self
                .events
                .insert(retry_while_unavailable(|| self.client.stream_task_events(self.id, self.last_seq)).await?),
        };
        let Ok(update) = tokio::time::timeout(2 * POLL_INTERVAL, events.next_update()).await else { return Ok(None) };
        let update = update?;
        match &update {
            Some(TaskUpdate::Journal(entry)) => self.last_seq = Some(entry.seq),
            Some(_) => {}
            None => {
                self.events = None;
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
        Ok(update)
    }
}

/// Retries `read` for up to [`OUTAGE_TIMEOUT`] while the server is unavailable, since tasks survive a restart.
async fn retry_while_unavailable<T, F: Future<Output = Result<T>>>(read: impl Fn() -> F) -> Result<T> {
    let mut outage_start = None;
    loop {
        match read().await {
            Err(error)
                if error.exit_reason == ExitReason::Unavailable
                    && outage_start.is_none_or(|outage_start: Instant| outage_start.elapsed() < OUTAGE_TIMEOUT) =>
            {
                if outage_start.is_none() {
                    view::eprint_line(view::format_dim(view::escape_multiline(&format!(
                        "{}; trying again",
                        error.message
                    ))));
                    outage_start = Some(Instant::now());
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            result => return result,
        }
    }
}
