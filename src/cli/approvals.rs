//! `approvals`.

use super::{CommandContext, args};
use crate::client::WorkerMode;
use crate::error::{CliError, Result};
use crate::follow::{self, ApprovalMode, ReviewPrompter};
use crate::view;
use turno_types::api::{Approval, ApprovalFilter, ReviewKind};
use turno_types::id::{BatchId, ReviewId, TaskId};

const EMPTY_MESSAGE: &str = "Nothing waits for a decision.";

/// List the calls that await a decision, or decide them interactively
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno approvals --step
  turno approvals --short --older-than 4h
  turno approvals --batch BATCH --tool send_email --ids | turno approve -")]
pub struct ApprovalsArgs {
    /// Show only this request
    #[arg(conflicts_with_all = ["FilterArgs", "style"])]
    request: Option<ReviewId>,
    #[command(flatten)]
    filter: FilterArgs,
    /// List at most N requests
    #[arg(long, value_name = "N", conflicts_with = "step")]
    limit: Option<usize>,
    /// Prompt for a decision on each request
    #[arg(long, short = 'i', alias = "interactive", group = "style")]
    step: bool,
    /// Print one line for each request
    #[arg(long, group = "style")]
    short: bool,
    /// Print only the ids
    #[arg(long, group = "style")]
    ids: bool,
}

#[derive(clap::Args)]
struct FilterArgs {
    /// Only approvals, or only in-doubt writes
    #[arg(long, value_parser = args::build_enum_parser::<ReviewKind>())]
    kind: Option<ReviewKind>,
    /// Only calls to this tool
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Only requests of this agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only requests of this batch
    #[arg(long)]
    batch: Option<BatchId>,
    /// Only requests of this task
    #[arg(long)]
    task: Option<TaskId>,
    /// Only requests at least this old: 30m, 4h, 2d
    #[arg(long, value_name = "AGE", value_parser = args::parse_seconds)]
    older_than: Option<u64>,
}

impl ApprovalsArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let client = context.get_client(WorkerMode::Disabled)?;
        if let Some(id) = self.request {
            let request: Approval = client.get_json(&format!("/v1/approvals/{id}"), &()).await?;
            return context.print_output(&request, view::approval::format_details(&request));
        }
        let FilterArgs { kind, tool, agent, batch, task, older_than } = self.filter;
        let filter = ApprovalFilter { kind, tool, agent, batch, task, older_than, limit: None, after: None };
        if self.step {
            return prompt_reviews(context, filter).await;
        }

        let mut table = view::approval::create_table();
        let pages = client.list_pages("/v1/approvals", filter).with_limit(self.limit);
        context
            .print_list(pages, EMPTY_MESSAGE, |reviews: &[Approval]| {
                if self.ids {
                    view::join_items(reviews.iter().map(|request| request.id), "\n")
                } else if self.short {
                    table.format_page(reviews.iter().map(view::approval::format_row))
                } else {
                    view::join_items(reviews.iter().map(view::approval::format_details), "\n\n") + "\n"
                }
            })
            .await
    }
}

async fn prompt_reviews(context: &CommandContext, filter: ApprovalFilter) -> Result {
    if !follow::is_interactive() {
        return Err(CliError::usage("--step needs a terminal; a script can use --json, `approve` and `reject`"));
    }
    let client = context.get_client(WorkerMode::Disabled)?;
    // `ReviewPrompter` ignores a permission error, which this command must report.
    client.list_pages("/v1/approvals", &filter).with_limit(Some(1)).next_page::<Approval>().await?;
    let mut prompter = ReviewPrompter::new(client, ApprovalMode::Interactive, filter);
    let mut has_prompted = false;
    while prompter.prompt_new_reviews().await? {
        has_prompted = true;
    }
    view::eprint_line(if prompter.has_skipped_reviews() { "The rest still wait." } else { EMPTY_MESSAGE });
    if has_prompted {
        context.warn_if_idle().await;
    }
    Ok(())
}
