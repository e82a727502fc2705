//! The command line. Each command is a variant of [`Command`], with an argument struct that has a `run_command` method.

mod approvals;
mod args;
mod audit;
mod check;
mod context;
mod control;
mod decide;
mod input;
mod maintenance;
mod results;
mod run;
mod serve;
mod setup;
mod status;
mod submit;
mod tasks;

use crate::error::{CliError, ExitReason, Result};
use crate::node::NodeOptions;
use clap::{Parser, Subcommand};
use context::CommandContext;
use std::path::PathBuf;
use tokio_util::sync::CancellationToken;

/// Queue-based workers for Claude agents whose tools have consequences
#[derive(Parser)]
#[command(name = "turno", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,

    /// The configuration file [default: turno.toml]
    #[arg(long, short, global = true, env = "TURNO_CONFIG", value_name = "FILE", help_heading = "Global options")]
    config: Option<PathBuf>,

    /// Print the API response as JSON
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
}

const AFTER_HELP: &str = "\
Examples:
  turno demo
  turno init shop

Commands find the server by TURNO_URL and TURNO_TOKEN, else by the configuration.
Exit status: 0 success, 1 a task or a check failed, 2 bad usage, configuration or input,
3 left waiting for a person, 4 a service is unavailable.";

#[derive(Subcommand)]
enum Command {
    Demo(setup::DemoArgs),
    Init(setup::InitArgs),
    Check(check::CheckArgs),
    Run(run::RunArgs),
    Submit(submit::SubmitArgs),
    Status(status::StatusArgs),
    Results(results::ResultsArgs),
    Tasks(tasks::TasksArgs),
    Show(tasks::ShowArgs),
    Reply(run::ReplyArgs),
    Approvals(approvals::ApprovalsArgs),
    Approve(decide::ApproveArgs),
    Reject(decide::RejectArgs),
    Resolve(decide::ResolveArgs),
    Pause(control::PauseArgs),
    Resume(control::ResumeArgs),
    Cancel(control::CancelArgs),
    Retry(control::RetryArgs),
    Tool(run::ToolArgs),
    Audit(audit::AuditArgs),
    Erase(maintenance::EraseArgs),
    Archive(maintenance::ArchiveArgs),
    Backup(maintenance::BackupArgs),
    Restore(maintenance::RestoreArgs),
    /// Run the API and the workers in one process
    #[command(after_help = "Examples:\n  turno serve\n  TURNO_LOG_FORMAT=json turno serve")]
    Serve,
    /// Run a cluster's API, with no workers
    #[command(after_help = "Examples:\n  turno dispatcher --config cluster.toml")]
    Dispatcher,
    /// Run a cluster's worker, with no API
    #[command(after_help = "Examples:\n  turno worker --config cluster.toml")]
    Worker,
    Schema(setup::SchemaArgs),
    Completions(setup::CompletionsArgs),
}

impl Cli {
    pub fn is_service(&self) -> bool {
        self.command.get_node_options().is_some()
    }

    pub async fn run_command(self, shutdown: CancellationToken) -> Result {
        let context = CommandContext::new(self.config, self.json);
        if let Some(options) = self.command.get_node_options() {
            return serve::run_server(context.load_config()?, options, shutdown).await;
        }
        let result = shutdown.run_until_cancelled(self.command.run_command(&context)).await;
        context.close_client().await;
        result.unwrap_or(Err(CliError::without_message(ExitReason::Interrupted)))
    }
}

impl Command {
    /// Returns the node options of a long-running service, and `None` for a client command.
    fn get_node_options(&self) -> Option<NodeOptions> {
        let (dispatcher, worker) = match self {
            Self::Serve => (true, true),
            Self::Dispatcher => (true, false),
            Self::Worker => (false, true),
            _ => return None,
        };
        Some(NodeOptions {
            runs_dispatcher: dispatcher,
            runs_worker: worker,
            allows_missing_api_key: false,
            uses_ephemeral_port: false,
        })
    }

    async fn run_command(self, context: &CommandContext) -> Result {
        match self {
            Self::Demo(args) => args.run_command(context).await,
            Self::Init(args) => args.run_command(),
            Self::Check(args) => args.run_command(context).await,
            Self::Run(args) => args.run_command(context).await,
            Self::Submit(args) => args.run_command(context).await,
            Self::Status(args) => args.run_command(context).await,
            Self::Results(args) => args.run_command(context).await,
            Self::Tasks(args) => args.run_command(context).await,
            Self::Show(args) => args.run_command(context).await,
            Self::Reply(args) => args.run_command(context).await,
            Self::Approvals(args) => args.run_command(context).await,
            Self::Approve(args) => args.run_command(context).await,
            Self::Reject(args) => args.run_command(context).await,
            Self::Resolve(args) => args.run_command(context).await,
            Self::Pause(args) => args.run_command(context).await,
            Self::Resume(args) => args.run_command(context).await,
            Self::Cancel(args) => args.run_command(context).await,
            Self::Retry(args) => args.run_command(context).await,
            Self::Tool(args) => args.run_command(context).await,
            Self::Audit(args) => args.run_command(context).await,
            Self::Erase(args) => args.run_command(context).await,
            Self::Archive(args) => args.run_command(context).await,
            Self::Backup(args) => args.run_command(context).await,
            Self::Restore(args) => args.run_command(context).await,
            Self::Schema(args) => args.run_command(),
            Self::Completions(args) => args.run_command(),
            Self::Serve | Self::Dispatcher | Self::Worker => unreachable!("`Cli::run_command` starts services"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    #[test]
    fn every_command_has_examples_that_parse() {
        let cli = Cli::command();
        for command in cli.get_subcommands() {
            let name = command.get_name();
            let help = command.get_after_help().map(ToString::to_string);
            let help = help.unwrap_or_else(|| panic!("{name} has no examples"));
            assert!(help.contains(&format!("turno {name}")), "{name} is not in its own examples");
            for example in help.lines().flat_map(|line| line.split('|')).filter_map(|part| part.split_once("turno ")) {
                let line = example.1.split(" > ").next().unwrap();
                let line = line.replace("BATCH", &format!("batch_{0:1<24}", 1));
                let line = line.replace("TASK", &format!("task_{0:1<24}_1", 1));
                let line = line.replace("REQUEST", &format!("request_{0:1<24}_1_4", 1));
                let words = shlex::split(&format!("turno {line}")).unwrap();
                Cli::try_parse_from(words).map(drop).unwrap_or_else(|error| panic!("{line}: {error}"));
            }
        }
    }
}
