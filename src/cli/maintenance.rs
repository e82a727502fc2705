//! `erase`, `archive`, `backup` and `restore`. Their duration depends on the store's size, so they have no timeout.

use super::args::{self, IdOrStdin};
use super::{CommandContext, input, results, submit};
use crate::client::{Client, MAX_PAGE_SIZE, WorkerMode};
use crate::error::{CliError, Result};
use crate::view;
use jiff::Timestamp;
use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::IsTerminal;
use std::path::PathBuf;
use turno_dispatcher::audit::wire::{self, ArchiveResponse, EraseResponse, RestoreResponse};
use turno_types::id::TaskId;

/// Permanently remove the text of finished tasks from the store
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno erase TASK --reason \"Erasure request 4711.\"")]
pub struct EraseArgs {
    /// Ids of tasks, or - for those on standard input
    #[arg(required = true, value_name = "TASK")]
    tasks: Vec<IdOrStdin<TaskId>>,
    /// The reason; it stays in the audit log, so it should not name the customer
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

/// Move finished tasks out of the store, to a signed file on the server
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno archive --before 2027-01-01\n  turno archive --before 90d")]
pub struct ArchiveArgs {
    /// Archive tasks that ended before this: a date in UTC, an RFC 3339 time, or an age such as 90d
    #[arg(long, value_name = "DATE", value_parser = args::parse_timestamp)]
    before: Timestamp,
}

/// Copy the whole store to a file, while tasks keep running
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno backup turno.backup")]
pub struct BackupArgs {
    /// The file to write atomically, or - for standard output
    file: PathBuf,
}

/// Restore a backup into an empty store, and leave the cluster paused
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno restore turno.backup")]
pub struct RestoreArgs {
    /// A backup of either back end, or - for standard input
    file: PathBuf,
}

impl EraseArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let mut combined = EraseResponse { tasks: Vec::new(), problem: None };
        for tasks in input::read_ids(self.tasks).await?.chunks(MAX_PAGE_SIZE) {
            let request = wire::EraseRequest { tasks: tasks.into(), reason: self.reason.clone() };
            let erased = post_without_timeout(context.get_client(WorkerMode::Disabled)?, "/v1/erase", &request).await;
            let EraseResponse { tasks, problem } = erased.inspect_err(|_| {
                if !combined.tasks.is_empty() {
                    view::eprint_line(format_args!(
                        "Erased the first {}.",
                        view::format_count(combined.tasks.len(), "task")
                    ));
                }
            })?;
            combined.tasks.extend(tasks);
            combined.problem = problem;
        }
        context
            .print_output(&combined, format_args!("Erased {}.", view::format_count(combined.tasks.len(), "task")))?;
        combined.problem.map_or(Ok(()), |problem| Err(CliError::failed(problem)))
    }
}

impl ArchiveArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let response: ArchiveResponse = post_without_timeout(
            context.get_client(WorkerMode::Disabled)?,
            "/v1/archive",
            &wire::ArchiveRequest { before: self.before },
        )
        .await?;
        let text = response
            .file
            .as_ref()
            .map(|file| format!("Moved {} to {file}.", view::format_count(response.tasks, "task")));
        context.print_output(
            &response,
            view::escape_multiline(text.as_deref().unwrap_or("There is nothing to archive.")),
        )?;
        if response.unread > 0 {
            view::eprint_line(format_args!(
                "Kept {} that a feed reader has yet to read.",
                view::format_count(response.unread, "task")
            ));
        }
        if response.fault_count > 0 {
            let faults = view::format_count(response.fault_count, "fault");
            return Err(CliError::failed(format!(
                "the audit log has {faults}, and the affected tasks were not archived; see `turno audit verify`"
            )));
        }
        Ok(())
    }
}

impl BackupArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        if self.file == *"-" && std::io::stdout().is_terminal() {
            return Err(CliError::usage("a backup cannot be written to a terminal; name a file"));
        }
        let response = context.get_client(WorkerMode::Disabled)?.send_request(Method::POST, "/v1/backup", Ok).await?;
        let omitted = response.get_header(wire::OMITTED_HEADER).map(String::from);
        if self.file == *"-" {
            results::copy_response(response, view::print_bytes).await?;
        } else {
            results::save_response(response, &self.file).await?;
            view::eprint_line(view::escape_multiline(&format!(
                "Wrote {}. The signing key is not in it.",
                self.file.display()
            )));
        }
        if let Some(omitted) = omitted {
            view::eprint_line(view::escape_multiline(&format!(
                "The store is corrupt. The backup leaves out: {omitted}."
            )));
        }
        Ok(())
    }
}

impl RestoreArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let file = input::open_seekable_file(&self.file, u64::MAX - 1).await?;
        let build = |request| submit::attach_file(request, &file, &self.file);
        let response: RestoreResponse = context
            .get_client(WorkerMode::Disabled)?
            .send_request(Method::POST, "/v1/restore", build)
            .await?
            .read_json()
            .await?;
        let open = view::format_count(response.open, "open task");
        let doubts = view::format_count(response.doubts, "doubt");
        let text = format!("Restored, with {open} and {doubts}. Everything is paused: {}.", response.pause);
        context.print_output(&response, view::escape_multiline(&text))?;
        response
            .problem
            .iter()
            .for_each(|problem| view::eprint_line(view::escape_multiline(&format!("Note that {problem}."))));
        Ok(())
    }
}

async fn post_without_timeout<T: DeserializeOwned>(client: &Client, path: &str, body: &impl Serialize) -> Result<T> {
    client.send_request(Method::POST, path, |request| Ok(request.json(body))).await?.read_json().await
}
