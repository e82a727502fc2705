//! `pause`, `resume`, `cancel` and `retry`.

use super::args::{self, IdOrStdin, TargetId, WaitArgs};
use super::{CommandContext, input};
use crate::client::{Client, WorkerMode};
use crate::error::{CliError, ExitReason, Result};
use crate::{follow, view};
use std::collections::BTreeSet;
use std::io::IsTerminal;
use turno_types::api::{Batch, Control, ControlOptions, State, Status, Task, TaskFilter};
use turno_types::id::TaskId;
use turno_types::money::Usd;

/// Pause batches, tasks, one tool or the whole cluster; calls in flight finish
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno pause BATCH
  turno pause --tool refund_order --reason \"The payment provider is down.\"
  turno pause --all")]
pub struct PauseArgs {
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    reason_args: ReasonArgs,
}

/// Resume what is paused, held by --limit, or out of budget
///
/// A batch that is paused or out of budget keeps its --limit. Otherwise this lifts it, and runs the remaining rows.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno resume BATCH --wait
  turno resume BATCH --budget 50
  turno resume --tool refund_order")]
#[command(mut_arg("wait", |wait| wait.conflicts_with_all(["tool", "all"])))]
pub struct ResumeArgs {
    #[command(flatten)]
    scope: ScopeArgs,
    /// The batch's new total budget
    #[arg(long, value_name = "USD", value_parser = args::parse_usd, conflicts_with_all = ["tool", "all"])]
    budget: Option<Usd>,
    /// Never lift the batch's --limit
    #[arg(long, conflicts_with_all = ["tool", "all"])]
    keep_limit: bool,
    #[command(flatten)]
    reason_args: ReasonArgs,
    #[command(flatten)]
    wait: WaitArgs,
}

/// Cancel batches or tasks, and close their open requests
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno cancel BATCH --reason \"Wrong file.\"")]
pub struct CancelArgs {
    /// Ids of batches or tasks, or - for those on standard input
    #[arg(required = true, value_name = "ID")]
    ids: Vec<IdOrStdin<TargetId>>,
    #[command(flatten)]
    reason_args: ReasonArgs,
}

/// Continue failed tasks from where they stopped, without repeating any write
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  turno retry BATCH --wait\n  turno retry BATCH --failed-calls\n  turno retry TASK --fresh"
)]
pub struct RetryArgs {
    /// Ids of batches or tasks, or - for those on standard input
    #[arg(required = true, value_name = "ID")]
    ids: Vec<IdOrStdin<TargetId>>,
    /// Restart from the prompt; first lists the writes that already happened, which may be repeated
    #[arg(long)]
    fresh: bool,
    /// Also retry a batch's tasks that completed with a failed call
    #[arg(long)]
    failed_calls: bool,
    /// Skip the confirmation of --fresh
    #[arg(long, short, requires = "fresh")]
    yes: bool,
    #[command(flatten)]
    reason_args: ReasonArgs,
    #[command(flatten)]
    wait: WaitArgs,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct ScopeArgs {
    /// Ids of batches or tasks, or - for those on standard input
    #[arg(value_name = "ID")]
    ids: Vec<IdOrStdin<TargetId>>,
    /// Every call to this tool, on all workers
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Everything, on all workers
    #[arg(long)]
    all: bool,
}

#[derive(clap::Args)]
struct ReasonArgs {
    /// The reason, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl ReasonArgs {
    fn into_options(self) -> ControlOptions {
        ControlOptions { reason: self.reason, ..Default::default() }
    }
}

impl PauseArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        self.scope.apply_control(context, Control::Pause, self.reason_args.into_options(), WaitArgs::default()).await
    }
}

impl ResumeArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let options =
            ControlOptions { budget: self.budget, keep_limit: self.keep_limit, ..self.reason_args.into_options() };
        self.scope.apply_control(context, Control::Resume, options, self.wait).await
    }
}

impl CancelArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        apply_control(
            context,
            input::read_ids(self.ids).await?,
            Control::Cancel,
            self.reason_args.into_options(),
            WaitArgs::default(),
        )
        .await
    }
}

impl RetryArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let targets = input::read_ids(self.ids).await?;
        let may_repeat = self.fresh
            && print_previous_writes(context.get_client(self.wait.to_worker_mode())?, &targets, self.failed_calls)
                .await?;
        if may_repeat && !self.yes && std::io::stderr().is_terminal() {
            if !follow::is_interactive() {
                return Err(CliError::usage("nothing was retried, since there is no way to ask; to go on, add --yes"));
            }
            if !follow::prompt_confirmation("Start over?").await? {
                return Err(CliError::failed("nothing was retried"));
            }
        }
        let options =
            ControlOptions { fresh: self.fresh, failed_calls: self.failed_calls, ..self.reason_args.into_options() };
        apply_control(context, targets, Control::Retry, options, self.wait).await
    }
}

impl ScopeArgs {
    async fn apply_control(
        self,
        context: &CommandContext,
        control: Control,
        options: ControlOptions,
        wait: WaitArgs,
    ) -> Result {
        if !self.ids.is_empty() {
            return apply_control(context, input::read_ids(self.ids).await?, control, options, wait).await;
        }
        let options = ControlOptions { tool: self.tool, ..options };
        let status: Status =
            context.get_client(WorkerMode::Disabled)?.post_json(&format!("/v1/{control}"), &options).await?;
        let suspensions = status
            .stops
            .iter()
            .map(|suspension| view::wrap_with_indent("", "  ", &view::batch::describe_suspension(suspension)));
        context.print_output(
            &status,
            if status.stops.is_empty() {
                "Resumed. Nothing is paused now.".into()
            } else {
                view::join_items(suspensions, "\n")
            },
        )
    }
}

/// Applies `control` to each target, and continues after a rejection.
async fn apply_control(
    context: &CommandContext,
    targets: Vec<TargetId>,
    control: Control,
    options: ControlOptions,
    wait: WaitArgs,
) -> Result {
    let client = context.get_client(wait.to_worker_mode())?;
    let mut applied = Vec::new();
    let mut result = Ok(());
    for target in targets {
        let path = format!("{}/{control}", target.to_api_path());
        let reply = match target {
            TargetId::Task(_) => client
                .post_json(&path, &options)
                .await
                .map(|task: Task| (view::format_json(&task), view::task::format_state(&task))),
            TargetId::Batch(_) => client
                .post_json(&path, &options)
                .await
                .map(|batch: Batch| (view::format_json(&batch), view::batch::format_state(&batch))),
        };
        match reply {
            Ok(_) if wait.wait => applied.push(target),
            Ok((json, state)) => {
                view::print_line(if context.is_json_output { json } else { format!("{target}  {state}") })?;
                applied.push(target);
            }
            Err(error) if error.exit_reason == ExitReason::Unavailable => return Err(error),
            Err(error) => {
                view::print_error(&error);
                result = result.and(Err(CliError::without_message(error.exit_reason)));
            }
        }
    }
    if control == Control::Cancel {
        print_unreadable_tasks(client, &applied).await?;
    }
    if wait.wait {
        return context.follow_targets(applied).await.and(result);
    }
    if matches!(control, Control::Resume | Control::Retry) && !applied.is_empty() {
        context.warn_if_idle().await;
    }
    result
}

/// Prints the writes that a fresh retry may repeat. Returns whether there were any.
async fn print_previous_writes(client: &Client, targets: &[TargetId], includes_failed_calls: bool) -> Result<bool> {
    let mut has_printed = false;
    let mut seen_task_ids = BTreeSet::new();
    let mut print_writes = |task: &Task| {
        if !seen_task_ids.insert(task.id) {
            return;
        }
        for call in task.calls.iter().filter(|call| call.may_have_written) {
            if !std::mem::replace(&mut has_printed, true) {
                view::eprint_line("These writes already happened, or may have. Starting over can repeat them:");
            }
            let prefix = format!("  {}  {}  ", task.id, view::task::format_outcome(call.outcome));
            view::eprint_line(view::wrap_with_indent(
                &prefix,
                "    ",
                &format!("{} {}", call.tool, call.input.to_compact()),
            ));
        }
    };
    for target in targets {
        match *target {
            TargetId::Task(id) => print_writes(&client.get_task(id).await?),
            TargetId::Batch(id) => {
                let batch = client.get_batch(id).await?;
                let build_filter =
                    |state, outcome| TaskFilter { batch: Some(id), state: Some(state), outcome, ..Default::default() };
                let mut filters = vec![build_filter(State::Failed, None), build_filter(State::Cancelled, None)];
                if includes_failed_calls {
                    let outcomes = batch.unsuccessful_calls.into_keys();
                    filters.extend(outcomes.map(|outcome| build_filter(State::Completed, Some(outcome))));
                }
                for filter in filters {
                    let mut pages = client.list_pages("/v1/tasks", filter);
                    while let Some(tasks) = pages.next_page::<Task>().await? {
                        tasks.iter().for_each(&mut print_writes);
                    }
                }
            }
        }
    }
    Ok(has_printed)
}

/// Prints the tasks of the batches in `targets` that a command cannot reach, because their journals are corrupt.
async fn print_unreadable_tasks(client: &Client, targets: &[TargetId]) -> Result {
    let is_in_targets = |task: TaskId| {
        targets.iter().any(|target| matches!(target, TargetId::Batch(id) if task.get_batch_id() == Some(*id)))
    };
    let mut ids = client.get_json::<Status>("/v1/status", &()).await?.unreadable;
    ids.retain(|id| id.parse::<TaskId>().is_ok_and(is_in_targets));
    if !ids.is_empty() {
        view::eprint_line(view::escape_multiline(&format!(
            "Left out as unreadable, and will not run: {}.",
            ids.join(", ")
        )));
    }
    Ok(())
}
