//! `results`.

use super::{CommandContext, args};
use crate::client::{ApiResponse, Client, WorkerMode};
use crate::error::{CliError, Result};
use crate::view;
use reqwest::Method;
use std::fs::{self, File};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use turno_dispatcher::audit::draft::{create_draft, name_draft};
use turno_types::api::{BatchState, Format};
use turno_types::id::BatchId;

/// Write a batch's rows with their answers, in the order submitted
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno results BATCH --output answers.xlsx\n  turno results BATCH --format jsonl")]
pub struct ResultsArgs {
    /// The batch's id
    batch: BatchId,
    /// The output format [default: by the extension of --output, else csv]
    #[arg(long, value_parser = args::build_enum_parser::<Format>())]
    format: Option<Format>,
    /// Write to this file, atomically
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl ResultsArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let output = self.output.as_deref().filter(|path| *path != "-");
        let format = match (self.format, output.and_then(Path::extension)) {
            (Some(format), _) => format,
            (None, None) if context.is_json_output => Format::Jsonl,
            (None, None) => Format::Csv,
            (None, Some(extension)) => extension.to_string_lossy().to_lowercase().parse().map_err(|_| {
                CliError::usage(format!("no format ends in .{}; add --format csv, jsonl or xlsx", extension.display()))
            })?,
        };
        let is_terminal_output = output.is_none() && std::io::stdout().is_terminal();
        if is_terminal_output && format == Format::Xlsx {
            return Err(CliError::usage("XLSX is not for a terminal; add --output FILE"));
        }

        let client = context.get_client(WorkerMode::Disabled)?;
        let batch = client.get_batch(self.batch).await?;
        let response = download_results(client, self.batch, format).await?;
        match output {
            Some(path) => {
                save_response(response, path).await?;
                view::eprint_line(view::escape_multiline(&format!(
                    "Wrote {} to {}.",
                    view::format_count(batch.total, "row"),
                    path.display()
                )));
            }
            None if is_terminal_output => print_response(response).await?,
            None => copy_response(response, view::print_bytes).await?,
        }
        if !matches!(batch.state, BatchState::Finished | BatchState::Cancelled) {
            let open_count = batch.total.saturating_sub(view::batch::count_ended(&batch));
            view::eprint_line(view::format_dim(format_args!(
                "The batch is not finished: {} had not ended.",
                view::format_count(open_count, "task")
            )));
        }
        Ok(())
    }
}

pub async fn download_results(client: &Client, batch: BatchId, format: Format) -> Result<ApiResponse> {
    client
        .send_request(Method::GET, &format!("/v1/batches/{batch}/results"), |request| {
            Ok(request.query(&[("format", format)]))
        })
        .await
}

/// Writes a file that only its owner can read, since it holds customer text. An existing file is replaced atomically.
/// A device or a pipe is written to directly.
pub async fn save_response(response: ApiResponse, path: &Path) -> Result {
    let to_write_error = || CliError::map_file_error::<std::io::Error>("write", path);
    if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        let mut device = File::create(path).map_err(to_write_error())?;
        return copy_response(response, |bytes| device.write_all(bytes).map_err(to_write_error())).await;
    }

    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(to_write_error())?;
    let directory = target.with_file_name("");
    // The error of `tempfile` names the temporary file, so only its kind is reported.
    let mut draft = create_draft(&directory).map_err(|error| to_write_error()(error.kind().into()))?;
    copy_response(response, |bytes| draft.write_all(bytes).map_err(to_write_error())).await?;
    let draft = name_draft(draft, &directory).map_err(to_write_error())?;
    draft.path.persist(target).map_err(|error| to_write_error()(error.error))
}

pub async fn copy_response(mut response: ApiResponse, mut write: impl FnMut(&[u8]) -> Result) -> Result {
    while let Some(chunk) = response.read_chunk().await? {
        write(&chunk)?;
    }
    Ok(())
}

/// Prints complete lines only, since a chunk may end inside a UTF-8 character.
pub async fn print_response(response: ApiResponse) -> Result {
    let mut partial_line = Vec::new();
    copy_response(response, |chunk| {
        let Some(end) = chunk.iter().rposition(|byte| *byte == b'\n') else {
            partial_line.extend(chunk);
            return Ok(());
        };
        let lines = [&std::mem::replace(&mut partial_line, chunk[end + 1..].to_vec()), &chunk[..=end]].concat();
        view::print_line(view::escape_multiline(String::from_utf8_lossy(&lines).trim_start_matches('\u{feff}')))
    })
    .await
}
