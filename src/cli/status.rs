//! `status`.

use super::CommandContext;
use super::args::{TargetId, WaitArgs};
use crate::client::Client;
use crate::error::Result;
use crate::view;
use turno_types::api::{self, Batch, BatchState};
use turno_types::id::BatchId;

const MAX_LISTED_BATCHES: usize = 10;

/// Show the progress and wait reasons of a batch, or of the whole cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno status\n  turno status BATCH --wait")]
#[command(mut_arg("wait", |wait| wait.requires("batch")))]
pub struct StatusArgs {
    /// The batch's id
    batch: Option<BatchId>,
    #[command(flatten)]
    wait: WaitArgs,
}

impl StatusArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let client = context.get_client(self.wait.to_worker_mode())?;
        match self.batch {
            Some(id) if self.wait.wait => context.follow_targets([TargetId::Batch(id)]).await,
            Some(id) => print_batch_status(context, client, id).await,
            None => print_cluster_status(context, client).await,
        }
    }
}

async fn print_batch_status(context: &CommandContext, client: &Client, id: BatchId) -> Result {
    let batch = client.get_batch(id).await?;
    if context.is_json_output || batch.state != BatchState::Running {
        return context.print_batch(&batch);
    }
    let mut details = view::batch::format_details(&batch);
    let age = batch.created_at.duration_until(jiff::Timestamp::now()).unsigned_abs();
    let remaining = view::batch::estimate_remaining_time(&batch, view::batch::count_ended(&batch), age);
    details.add_optional_row("left", remaining.map(|remaining| format!("about {remaining}")));
    // Not every role may read the cluster status.
    if let Ok(status) = client.get_json::<api::Status>("/v1/status", &()).await {
        view::batch::add_suspension_rows(&mut details, &status.stops);
    }
    view::print_line(details)?;
    context.warn_if_idle().await;
    Ok(())
}

async fn print_cluster_status(context: &CommandContext, client: &Client) -> Result {
    let status: api::Status = client.get_json("/v1/status", &()).await?;
    let mut details = view::batch::format_cluster_status(&status);
    details.add_optional_row("archived", (status.archived > 0).then(|| view::format_count(status.archived, "task")));
    context.print_output(&status, details)?;
    if context.is_json_output {
        return Ok(());
    }
    let batches: Vec<Batch> = client
        .list_pages("/v1/batches", ())
        .with_limit(Some(MAX_LISTED_BATCHES))
        .next_page()
        .await?
        .unwrap_or_default();
    if batches.is_empty() {
        return Ok(());
    }
    view::print_line(format_args!(
        "\n{}",
        view::batch::create_table().format_page(batches.iter().map(view::batch::format_row))
    ))
}
