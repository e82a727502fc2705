//! `run`, `reply` and `tool`.

use super::args::{self, WaitArgs};
use super::submit::{self, BatchOptions};
use super::{CommandContext, input};
use crate::client::WorkerMode;
use crate::error::{CliError, Result};
use crate::follow::{self, ApprovalMode, FollowOutcome};
use crate::view;
use std::path::{Path, PathBuf};
use turno_types::api::{self, ManualCall, NewTask, Outcome, Task};
use turno_types::id::TaskId;
use turno_types::json::Json;

/// Run a prompt or a file of tasks to completion; no running server is needed
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno run \"Send a summary of her latest orders to mariana@example.com\"
  turno run --file tickets.csv")]
pub struct RunArgs {
    /// What the agent should do, or - for standard input
    #[arg(required_unless_present = "file", conflicts_with_all = ["file", "BatchOptions"])]
    prompt: Option<String>,
    /// Run a task for each row, as `submit --wait` does
    #[arg(long)]
    file: Option<PathBuf>,
    /// The agent, if there are several
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// An idempotency key: a second run with it returns the same task
    #[arg(long, conflicts_with = "file")]
    key: Option<String>,
    #[command(flatten, next_help_heading = "With --file")]
    batch: BatchOptions,
}

impl RunArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let Some(prompt) = self.prompt else {
            let file = self.file.unwrap_or_default();
            return submit::submit_file(context, &file, self.batch.into_new_batch(self.agent), WaitArgs { wait: true })
                .await;
        };
        let new_task =
            NewTask { agent: self.agent, prompt: Some(read_text_argument(prompt).await?), fields: None, key: self.key };
        let task: Task = context.get_client(WorkerMode::Enabled)?.post_json("/v1/tasks", &new_task).await?;
        context.follow_task(task.id, 0).await
    }
}

/// Continue a finished task's conversation
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno reply TASK \"It was the other kettle.\" --wait")]
pub struct ReplyArgs {
    /// The task's id
    task: TaskId,
    /// The next user message, or - for standard input
    text: String,
    /// An idempotency key: a second reply with it has no effect
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    wait: WaitArgs,
}

impl ReplyArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let reply = api::Reply { text: read_text_argument(self.text).await?, key: self.key, if_version: None };
        let task: Task = context
            .get_client(self.wait.to_worker_mode())?
            .post_json(&format!("/v1/tasks/{}/reply", self.task), &reply)
            .await?;
        if self.wait.wait {
            return context.follow_task(task.id, task.turns.len()).await;
        }
        context.print_output(&task, format_args!("{}  {}", task.id, view::task::format_state(&task)))?;
        context.warn_if_idle().await;
        Ok(())
    }
}

/// Call one tool directly. Rules, approvals and limits apply, and the call is audited
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno tool search_user '{\"email\": \"mariana@example.com\"}'")]
pub struct ToolArgs {
    /// The tool's name, as the model sees it
    name: String,
    /// The tool's input
    #[arg(value_name = "JSON", value_parser = args::parse_json, default_value = "{}")]
    input: Json,
}

impl ToolArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        if self.name.is_empty() || !self.name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
            return Err(CliError::usage(format!(
                "{:?} is not the name of a tool; `turno check` lists them",
                self.name
            )));
        }
        let client = context.get_client(WorkerMode::ToolsOnly)?;
        let task: Task =
            client.post_json(&format!("/v1/tools/{}/call", self.name), &ManualCall { input: self.input }).await?;
        let FollowOutcome { last_state: task, result } =
            follow::follow_task(client, task.id, 0, ApprovalMode::interactive_or(ApprovalMode::Disabled)).await?;
        let call = task.calls.last();
        let output = call.and_then(|call| call.result.as_deref()).unwrap_or_default();
        let outcome = call.map(|call| call.outcome);
        if context.is_json_output || outcome == Some(Outcome::Ok) {
            context.print_output(&task, view::escape_multiline(output))?;
        }
        match outcome {
            None | Some(Outcome::Ok | Outcome::Pending | Outcome::InDoubt) => result,
            Some(outcome) => Err(CliError::failed(format!("the call ended as {outcome}: {output}"))),
        }
    }
}

async fn read_text_argument(argument: String) -> Result<String> {
    if argument == "-" { input::read_text(Path::new("-")).await } else { Ok(argument) }
}
