//! Routes about batches.

use super::{DispatcherState, JsonBody, JsonResult, PathParams, QueryParams};
use crate::auth::Caller;
use crate::files::import::{ImportError, MAX_FILE_BYTES};
use crate::services::{RequestContext, Result, ServiceError, SubmitBatchResponse};
use axum::Json;
use axum::body::HttpBody;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use turno_types::api::{Batch, Control, ControlOptions, Format, NewBatch, Page, Paging, SkippedRow};
use turno_types::id::BatchId;

/// Submit a batch
#[utoipa::path(post, path = "/v1/batches", operation_id = "submit_batch", request_body = NewBatch, responses((status = 200, body = SubmitBatchResponse)))]
pub async fn submit_batch(
    dispatcher: DispatcherState,
    context: RequestContext,
    JsonBody(new): JsonBody<NewBatch>,
) -> JsonResult<SubmitBatchResponse> {
    dispatcher.batches.submit_batch(context, new, None).await.map(Json)
}

/// Submit a file as a batch
#[utoipa::path(
    post, path = "/v1/batches/upload", operation_id = "upload", params(NewBatch),
    request_body(content = String, content_type = "application/octet-stream", description = "CSV, TSV, JSON Lines, a JSON array or XLSX"),
    responses((status = 200, body = SubmitBatchResponse))
)]
pub async fn upload_batch(
    dispatcher: DispatcherState,
    context: RequestContext,
    QueryParams(new): QueryParams<NewBatch>,
    body: axum::body::Body,
) -> JsonResult<SubmitBatchResponse> {
    dispatcher.batches.validate_batch_request(&context, &new)?;
    dispatcher.batches.submit_batch(context, new, Some(receive_upload(body).await?)).await.map(Json)
}

/// Writes an upload to an anonymous temporary file, so that a failure leaves nothing on disk.
pub async fn receive_upload(body: axum::body::Body) -> Result<std::fs::File> {
    receive_upload_with_limit(MAX_FILE_BYTES, body).await
}

pub(super) async fn receive_upload_with_limit(max_bytes: u64, body: axum::body::Body) -> Result<std::fs::File> {
    let too_large = || ServiceError::TooLarge(format!("the file is larger than the limit of {} GiB", max_bytes >> 30));
    let mut remaining_bytes = max_bytes;
    if body.size_hint().lower() > remaining_bytes {
        return Err(too_large());
    }
    let mut file = tokio::fs::File::from_std(tempfile::tempfile().map_err(ImportError::Io)?);
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| {
            ServiceError::InvalidRequest(format!("the upload was interrupted, and nothing was submitted: {error}"))
        })?;
        remaining_bytes = remaining_bytes.checked_sub(chunk.len() as u64).ok_or_else(too_large)?;
        file.write_all(&chunk).await.map_err(ImportError::Io)?;
    }
    file.flush().await.and(file.rewind().await).map_err(ImportError::Io)?;
    Ok(file.into_std().await)
}

/// List batches, newest first
#[utoipa::path(get, path = "/v1/batches", operation_id = "list_batches", params(Paging), responses((status = 200, body = Page<Batch>)))]
pub async fn list_batches(
    dispatcher: DispatcherState,
    caller: Caller,
    QueryParams(paging): QueryParams<Paging>,
) -> JsonResult<Page<Batch>> {
    dispatcher.batches.list_batches(&caller, &paging).await.map(Json)
}

/// Get a batch
#[utoipa::path(get, path = "/v1/batches/{id}", operation_id = "get_batch", params(("id" = BatchId, Path)), responses((status = 200, body = Batch)))]
pub async fn get_batch(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<BatchId>,
) -> JsonResult<Batch> {
    dispatcher.batches.get_batch(&caller, id).await.map(Json)
}

/// List the rows that a batch skipped, with their earlier tasks
#[utoipa::path(
    get, path = "/v1/batches/{id}/skipped", operation_id = "list_skipped_rows", params(("id" = BatchId, Path), Paging),
    responses((status = 200, body = Page<SkippedRow>))
)]
pub async fn list_skipped_rows(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<BatchId>,
    QueryParams(paging): QueryParams<Paging>,
) -> JsonResult<Page<SkippedRow>> {
    dispatcher.batches.list_skipped_rows(&caller, id, &paging).await.map(Json)
}

#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DownloadParams {
    /// The default is `jsonl`.
    #[param(inline)]
    format: Option<Format>,
}

const XLSX: &str = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet";

/// Download a batch's results, in the order submitted
#[utoipa::path(
    get, path = "/v1/batches/{id}/results", operation_id = "results", params(("id" = BatchId, Path), DownloadParams),
    responses((status = 200, content(("application/x-ndjson"), ("text/csv"), ("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"))))
)]
pub async fn download_results(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<BatchId>,
    QueryParams(download): QueryParams<DownloadParams>,
) -> Result<impl IntoResponse> {
    let format = download.format.unwrap_or(Format::Jsonl);
    let kind = match format {
        Format::Jsonl => "application/x-ndjson",
        Format::Csv => "text/csv; charset=utf-8",
        Format::Xlsx => XLSX,
    };
    let name = format_content_disposition(&dispatcher.batches.get_batch(&caller, id).await?.name, format);
    let body = axum::body::Body::from_stream(dispatcher.batches.stream_batch_results(&caller, id, format).await?);
    Ok(([(header::CONTENT_TYPE, kind.to_owned()), (header::CONTENT_DISPOSITION, name)], body))
}

/// Names a download after its batch: `tickets.xlsx` gives `tickets-results.csv`.
fn format_content_disposition(batch_name: &str, format: Format) -> String {
    const MAX_STEM_CHARS: usize = 60;
    const INPUT_EXTENSIONS: [&str; 7] = ["csv", "tsv", "txt", "json", "jsonl", "ndjson", "xlsx"];

    let split =
        batch_name.rsplit_once('.').filter(|(_, extension)| INPUT_EXTENSIONS.contains(&&*extension.to_lowercase()));
    let stem: String = split.map_or(batch_name, |(stem, _)| stem).chars().take(MAX_STEM_CHARS).collect();
    let words =
        stem.split(|character: char| !character.is_alphanumeric() && character != '_').filter(|word| !word.is_empty());
    let filename = format!("{}.{format}", words.chain(["results"]).collect::<Vec<_>>().join("-"));
    let ascii_filename = filename.replace(|character: char| !character.is_ascii(), "_");
    // With no spaces in the name, form encoding is the percent-encoding of RFC 8187.
    let encoded_pair = serde_urlencoded::to_string([("", &filename)]).expect("a pair of strings is serializable");
    format!("attachment; filename=\"{ascii_filename}\"; filename*=UTF-8''{}", encoded_pair.trim_start_matches('='))
}

/// Pause, resume, cancel or retry a batch
#[utoipa::path(
    post, path = "/v1/batches/{id}/{order}", operation_id = "control_batch",
    params(("id" = BatchId, Path), ("order" = inline(Control), Path)), request_body = Option<ControlOptions>,
    responses((status = 200, body = Batch))
)]
pub async fn control_batch(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams((id, control)): PathParams<(BatchId, Control)>,
    JsonBody(options): JsonBody<ControlOptions>,
) -> JsonResult<Batch> {
    dispatcher.batches.control_batch(&caller, id, control, options).await.map(Json)
}
