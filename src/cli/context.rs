//! What commands share: the configuration, the client and the output format.

use super::args::TargetId;
use crate::client::{Client, Paginator, WorkerMode};
use crate::error::Result;
use crate::follow::{self, ApprovalMode, FollowOutcome};
use crate::view;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::cell::OnceCell;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use turno_config::Config;
use turno_types::api::{Batch, BatchState};
use turno_types::id::TaskId;

pub struct CommandContext {
    config_path: Option<PathBuf>,
    pub is_json_output: bool,
    client: OnceCell<Client>,
}

impl CommandContext {
    pub fn new(config_path: Option<PathBuf>, is_json_output: bool) -> Self {
        Self { config_path, is_json_output, client: OnceCell::new() }
    }

    pub fn get_config_path(&self) -> &Path {
        self.config_path.as_deref().unwrap_or(Path::new("turno.toml"))
    }

    pub fn load_config(&self) -> Result<Arc<Config>> {
        Ok(Config::from_file(self.get_config_path())?.into())
    }

    /// Only the first call uses `worker_mode`; later calls return the same client.
    pub fn get_client(&self, worker_mode: WorkerMode) -> Result<&Client> {
        match self.client.get() {
            Some(client) => Ok(client),
            None => Ok(self.register_client(Client::from_environment(|| self.load_config(), worker_mode)?)),
        }
    }

    /// Registers `client`, so that its embedded node is drained however the command ends.
    pub fn register_client(&self, client: Client) -> &Client {
        self.client.get_or_init(|| client)
    }

    pub async fn close_client(&self) {
        if let Some(client) = self.client.get() {
            client.stop_embedded_node().await;
        }
    }

    /// Prints `response` with `--json`, and otherwise `text`.
    pub fn print_output(&self, response: &impl Serialize, text: impl Display) -> Result {
        if self.is_json_output { view::print_line(view::format_json(response)) } else { view::print_line(text) }
    }

    /// Prints pages as they arrive: merged into one JSON page with `--json`, and otherwise through `format_page`.
    pub async fn print_list<T: Serialize + DeserializeOwned>(
        &self,
        mut pages: Paginator<'_, impl Serialize>,
        empty_message: &str,
        mut format_page: impl FnMut(&[T]) -> String,
    ) -> Result {
        let mut is_empty = true;
        while let Some(items) = pages.next_page::<T>().await? {
            if items.is_empty() {
                continue;
            }
            if self.is_json_output {
                let items: Vec<_> = items.iter().map(view::format_json).collect();
                let prefix = if is_empty { r#"{"items":["# } else { "," };
                view::print_bytes((prefix.to_owned() + &items.join(",")).as_bytes())?;
            } else {
                view::print_line(format_page(&items))?;
            }
            is_empty = false;
        }
        if self.is_json_output {
            let prefix = if is_empty { r#"{"items":["# } else { "" };
            view::print_line(format_args!(r#"{prefix}],"next":{}}}"#, view::format_json(&pages.get_next_cursor())))?;
        } else if is_empty {
            view::eprint_line(empty_message);
        }
        Ok(())
    }

    /// Warns if no worker is running to execute what was just accepted.
    pub async fn warn_if_idle(&self) {
        if let Some(client) = self.client.get()
            && client.is_idle().await
        {
            view::eprint_line(view::format_dim("No server is running, so the work awaits `turno serve`."));
        }
    }

    /// Follows each target from its current state. The first error determines the exit status.
    pub async fn follow_targets(&self, targets: impl IntoIterator<Item = TargetId>) -> Result {
        let mut result = Ok(());
        for target in targets {
            let target_result = match target {
                TargetId::Task(id) => {
                    let turn_count = self.get_client(WorkerMode::Enabled)?.get_task(id).await?.turns.len();
                    self.follow_task(id, turn_count).await
                }
                TargetId::Batch(id) => {
                    let approver = ApprovalMode::interactive_or(ApprovalMode::Disabled);
                    let FollowOutcome { last_state: batch, result } =
                        follow::follow_batch(self.get_client(WorkerMode::Enabled)?, id, approver).await?;
                    self.print_batch(&batch)?;
                    result
                }
            };
            result = result.and(target_result);
        }
        result
    }

    /// Follows a task from `first_turn`, and prints its answer.
    pub async fn follow_task(&self, id: TaskId, first_turn: usize) -> Result {
        let approver = ApprovalMode::interactive_or(ApprovalMode::Disabled);
        let FollowOutcome { last_state: task, result } =
            follow::follow_task(self.get_client(WorkerMode::Enabled)?, id, first_turn, approver).await?;
        let is_answer_printed = first_turn < task.turns.len() && view::is_stdout_same_as_stderr();
        match &task.answer {
            _ if self.is_json_output => view::print_line(view::format_json(&task))?,
            Some(answer) if result.is_ok() && !is_answer_printed => view::print_line(view::escape_multiline(answer))?,
            _ => {}
        }
        if result.is_ok() {
            view::eprint_line(view::format_dim(format_args!(
                "{id}  {}  {}",
                view::format_count(task.turns.len(), "turn"),
                task.format_cost()
            )));
        }
        result
    }

    pub fn print_batch(&self, batch: &Batch) -> Result {
        self.print_output(batch, view::batch::format_details(batch))?;
        if batch.state == BatchState::Held {
            view::eprint_line(view::format_dim(format_args!(
                "The other rows are held until `turno resume {}`.",
                batch.id
            )));
        }
        Ok(())
    }
}
