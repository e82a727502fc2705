//! `audit export`, `audit verify` and `audit key`.

use super::{CommandContext, args, input, results};
use crate::client::WorkerMode;
use crate::error::{CliError, Result};
use crate::view;
use jiff::Timestamp;
use reqwest::Method;
use std::io::{BufReader, IsTerminal};
use std::path::{Path, PathBuf};
use turno_dispatcher::audit::wire::{AuditKeyResponse, AuditReport, ExportFilter};
use turno_dispatcher::audit::{self, PublicKey, TrustedKeys};
use turno_types::id::{BatchId, TaskId};

/// Export the audit log, and verify its integrity
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno audit export --tool refund_order --since 30d > refunds.jsonl
  turno audit verify refunds.jsonl
  turno audit verify
  turno audit key")]
pub struct AuditArgs {
    #[command(subcommand)]
    command: AuditCommand,
}

#[derive(clap::Subcommand)]
enum AuditCommand {
    Export(ExportArgs),
    Verify(VerifyArgs),
    /// Print the public key that verifies the audit log's signatures
    #[command(after_help = "Examples:\n  turno audit key")]
    Key,
}

/// Write the audit log as signed JSON Lines, one event on each line
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  turno audit export > all.jsonl\n  turno audit export --person ops --since 2027-01-01"
)]
struct ExportArgs {
    /// Only events from this time on: a date in UTC, an RFC 3339 time, or an age such as 30d
    #[arg(long, value_name = "TIME", value_parser = args::parse_timestamp)]
    since: Option<Timestamp>,
    /// Only events before this time
    #[arg(long, value_name = "TIME", value_parser = args::parse_timestamp)]
    until: Option<Timestamp>,
    /// Only events of this batch and its tasks
    #[arg(long)]
    batch: Option<BatchId>,
    /// Only events of this task
    #[arg(long)]
    task: Option<TaskId>,
    /// Only events of calls to this tool
    #[arg(long)]
    tool: Option<String>,
    /// Only actions of this user
    #[arg(long, value_name = "USER")]
    person: Option<String>,
}

/// Verify the store, or verify an export or an archive offline
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno audit verify\n  turno audit verify all.jsonl --key \"$(cat turno.pub)\"")]
struct VerifyArgs {
    /// The file, or - for standard input [default: the store]
    file: Option<PathBuf>,
    /// Trust this public key instead of the configured ones. May be repeated
    #[arg(long = "key", visible_alias = "public-key", value_name = "HEX", requires = "file")]
    keys: Vec<PublicKey>,
}

impl AuditArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        match self.command {
            AuditCommand::Export(args) => args.run_command(context).await,
            AuditCommand::Verify(args) => args.run_command(context).await,
            AuditCommand::Key => {
                let key: AuditKeyResponse =
                    context.get_client(WorkerMode::Disabled)?.get_json("/v1/audit/key", &()).await?;
                context.print_output(&key, view::escape_multiline(&key.public_key))
            }
        }
    }
}

impl ExportArgs {
    async fn run_command(self, context: &CommandContext) -> Result {
        let Self { since, until, batch, task, tool, person } = self;
        let filter = ExportFilter { since, until, batch, task, tool, person };
        let response = context
            .get_client(WorkerMode::Disabled)?
            .send_request(Method::GET, "/v1/audit/export", |request| Ok(request.query(&filter)))
            .await?;
        match std::io::stdout().is_terminal() {
            true => results::print_response(response).await,
            false => results::copy_response(response, view::print_bytes).await,
        }
    }
}

impl VerifyArgs {
    async fn run_command(self, context: &CommandContext) -> Result {
        let report: AuditReport = match &self.file {
            Some(path) => verify_file(path, self.load_trusted_keys(context)?).await?,
            // No timeout, since the server reads the whole store.
            None => {
                context
                    .get_client(WorkerMode::Disabled)?
                    .send_request(Method::GET, "/v1/audit/verify", Ok)
                    .await?
                    .read_json()
                    .await?
            }
        };
        context.print_output(&report, view::escape_multiline(&format_report(&report)))?;
        match report.fault_count {
            0 => Ok(()),
            count => Err(CliError::failed(format!("the audit log has {}", view::format_count(count, "fault")))),
        }
    }

    /// Never trusts the key inside the file, which a forger could replace too.
    fn load_trusted_keys(&self, context: &CommandContext) -> Result<TrustedKeys> {
        let trusted_keys = match self.keys.is_empty() && context.get_config_path().exists() {
            true => TrustedKeys::from_config(&context.load_config()?.audit)?,
            false => TrustedKeys(self.keys.clone()),
        };
        let remedy = "give it with --key, as `turno audit key` prints it, or under `audit.public_keys`";
        if trusted_keys.0.is_empty() {
            Err(CliError::usage(format!("no public key is known; {remedy}")))
        } else {
            Ok(trusted_keys)
        }
    }
}

async fn verify_file(path: &Path, trusted_keys: TrustedKeys) -> Result<AuditReport> {
    input::read_with(path, move |file| audit::verify_file(BufReader::with_capacity(1 << 18, file), &trusted_keys)).await
}

fn format_report(report: &AuditReport) -> String {
    let mut lines = Vec::new();
    if let Some(file) = &report.file {
        let mut filter = serde_json::json!(file.filter).as_object().cloned().unwrap_or_default();
        filter.retain(|_, value| !value.is_null());
        let scope = if filter.is_empty() { "everything".into() } else { view::format_json(&filter) };
        let kind = if file.archive { "An archive" } else { "An export" };
        lines.push(format!("{kind} of {scope}, made by {} at {:.0}.", file.by, file.time));
    }
    lines.extend(report.sealed_since.map(|since| format!("The store has been sealed since {since:.0}.")));
    lines.extend(report.faults.iter().map(|fault| match &fault.journal {
        Some(journal) => format!("{journal}: {}", fault.problem),
        None => fault.problem.clone(),
    }));
    if report.fault_count == 0 {
        lines.push(format!(
            "Intact: {} in {}.",
            view::format_count(report.events, "event"),
            view::format_count(report.journals, "journal")
        ));
    }
    lines.join("\n")
}
