//! `tasks` and `show`.

use super::{CommandContext, args};
use crate::client::WorkerMode;
use crate::error::Result;
use crate::view;
use turno_types::api::{Outcome, Reason, State, Task, TaskFilter};
use turno_types::id::{BatchId, TaskId};

/// List tasks
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno tasks --batch BATCH --state failed
  turno tasks --tool refund_order --outcome denied
  turno tasks --reason max_turns --ids | turno retry -")]
pub struct TasksArgs {
    /// Only tasks in this state
    #[arg(long, value_parser = args::build_enum_parser::<State>())]
    state: Option<State>,
    /// Only tasks that are waiting or failed for this reason
    #[arg(long, value_parser = args::build_enum_parser::<Reason>())]
    reason: Option<Reason>,
    /// Only tasks of this agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only tasks of this batch
    #[arg(long)]
    batch: Option<BatchId>,
    /// Only the task with this key
    #[arg(long)]
    key: Option<String>,
    /// Only tasks with this agent snapshot (model, system prompt and tools)
    #[arg(long, value_name = "DIGEST")]
    pin: Option<String>,
    /// Only tasks that called this tool
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Only tasks that have a call with this outcome
    #[arg(long, value_parser = args::build_enum_parser::<Outcome>())]
    outcome: Option<Outcome>,
    /// List at most N tasks
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print only the ids
    #[arg(long)]
    ids: bool,
}

impl TasksArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let Self { state, reason, agent, batch, key, pin, tool, outcome, limit, ids } = self;
        let filter = TaskFilter { state, reason, agent, batch, key, pin, tool, outcome, limit: None, after: None };
        let pages = context.get_client(WorkerMode::Disabled)?.list_pages("/v1/tasks", filter).with_limit(limit);
        let mut table = view::task::create_table();
        context
            .print_list(pages, "No tasks.", |tasks: &[Task]| match ids {
                true => view::join_items(tasks.iter().map(|task| task.id), "\n"),
                false => table.format_page(tasks.iter().map(view::task::format_row)),
            })
            .await
    }
}

/// Show a task: its prompt, turns, calls and answer
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno show TASK\n  turno show TASK --follow")]
pub struct ShowArgs {
    /// The task's id
    task: TaskId,
    /// Show its text and calls as they happen, until it ends
    #[arg(long, short)]
    follow: bool,
}

impl ShowArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let client = context.get_client(WorkerMode::Disabled)?;
        let task = client.get_task(self.task).await?;
        if self.follow && (task.state.is_final() || !client.is_idle().await) {
            return context.follow_task(task.id, 0).await;
        }
        context.print_output(&task, view::task::format_details(&task))?;
        if !task.state.is_final() {
            context.warn_if_idle().await;
        }
        Ok(())
    }
}
