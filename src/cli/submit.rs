//! `submit`. The file goes to the server as it is, and only the server parses it.

use super::args::{self, TargetId, WaitArgs};
use super::{CommandContext, input};
use crate::client::{ApiResponse, Client};
use crate::error::{CliError, Result};
use crate::view;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, RequestBuilder};
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use tokio_util::io::ReaderStream;
use turno_types::api::{Batch, BatchState, NewBatch, Preview};
use turno_types::money::Usd;

/// Submit a file as a batch, with a task for each row
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turno submit tickets.csv --preview
  turno submit tickets.csv --limit 20 --wait
  turno submit export.xlsx --key-column ticket_id --budget 25")]
pub struct SubmitArgs {
    /// CSV, TSV, JSON Lines, a JSON array or XLSX, or - for standard input
    file: PathBuf,
    /// The agent, if there are several
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    #[command(flatten)]
    batch: BatchOptions,
    /// Show the first prompts, the count and an estimate of the cost, and submit nothing
    #[arg(long, conflicts_with = "wait")]
    preview: bool,
    #[command(flatten)]
    wait: WaitArgs,
}

#[derive(clap::Args)]
pub struct BatchOptions {
    /// Use this model instead of the agent's
    #[arg(long)]
    model: Option<String>,
    /// A name for the batch [default: the file name]
    #[arg(long)]
    name: Option<String>,
    /// Skip rows whose value in this column was submitted before
    #[arg(long, value_name = "COLUMN")]
    key_column: Option<String>,
    /// Run rows even if they were submitted before, or are repeated in the file
    #[arg(long)]
    again: bool,
    /// Run the first N rows, and hold the rest until `resume`
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    /// The batch's scheduling weight relative to other batches, from 1 (the default) to 1000
    #[arg(long, value_name = "N")]
    priority: Option<u32>,
    /// The batch's maximum model cost
    #[arg(long, value_name = "USD", value_parser = args::parse_usd)]
    budget: Option<Usd>,
    /// Run the reads, and only record what the writes would have sent
    #[arg(long)]
    dry_run: bool,
    /// Use the Message Batches API: half the price, and up to a day for each turn
    #[arg(long)]
    economy: bool,
}

impl BatchOptions {
    pub fn into_new_batch(self, agent: Option<String>) -> NewBatch {
        let Self { model, name, key_column, again, limit, priority, budget, dry_run, economy } = self;
        let defaults = NewBatch::default();
        NewBatch { agent, model, name, key_column, again, limit, priority, budget, dry_run, economy, ..defaults }
    }
}

impl SubmitArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        submit_file(
            context,
            &self.file,
            NewBatch { preview: self.preview, ..self.batch.into_new_batch(self.agent) },
            self.wait,
        )
        .await
    }
}

pub async fn submit_file(context: &CommandContext, path: &Path, options: NewBatch, wait: WaitArgs) -> Result {
    let is_preview = options.preview;
    let file = open_batch_file(path).await?;
    let response = upload_batch(context.get_client(wait.to_worker_mode())?, &file, path, options).await?;
    if is_preview {
        let preview: Preview = response.read_json().await?;
        return context.print_output(&preview, view::batch::format_preview(&preview));
    }

    let batch: Batch = response.read_json().await?;
    view::eprint_line(view::batch::describe_submission(&batch));
    if wait.wait {
        return context.follow_targets([TargetId::Batch(batch.id)]).await;
    }
    context.print_output(&batch, batch.id)?;
    if batch.state == BatchState::Running {
        context.warn_if_idle().await;
    }
    Ok(())
}

pub async fn open_batch_file(path: &Path) -> Result<File> {
    input::open_seekable_file(path, turno_dispatcher::files::import::MAX_FILE_BYTES).await
}

pub async fn upload_batch(client: &Client, file: &File, path: &Path, options: NewBatch) -> Result<ApiResponse> {
    let filename = path.file_name().filter(|name| *name != "-").map(|name| name.to_string_lossy().into());
    let options = NewBatch { filename, ..options };
    client
        .send_request(Method::POST, "/v1/batches/upload", |request| attach_file(request.query(&options), file, path))
        .await
}

/// Makes the whole file the request's body, however much of it an earlier attempt has read.
pub fn attach_file(request: RequestBuilder, file: &File, path: &Path) -> Result<RequestBuilder> {
    let clone_and_rewind = || {
        let mut file = file.try_clone()?;
        file.rewind()?;
        Ok::<_, std::io::Error>((file.metadata()?.len(), tokio::fs::File::from_std(file)))
    };
    let (length, file) = clone_and_rewind().map_err(CliError::map_file_error("read", path))?;
    let request = request.header(CONTENT_TYPE, "application/octet-stream").header(CONTENT_LENGTH, length);
    Ok(request.body(Body::wrap_stream(ReaderStream::with_capacity(file, 1 << 18))))
}
