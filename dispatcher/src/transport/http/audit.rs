//! Routes for the audit log, erasure, archives and backups.

use super::batches::receive_upload_with_limit;
use super::{DispatcherState, JsonBody, JsonResult, QueryParams};
use crate::audit::wire::{
    ArchiveRequest, ArchiveResponse, AuditKeyResponse, AuditReport, EraseRequest, EraseResponse, ExportFilter,
    OMITTED_HEADER, RestoreResponse,
};
use crate::auth::Caller;
use crate::services::{Permission, Result};
use axum::Json;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::IntoResponse;

/// Keeps the response headers under the 4 KiB that proxies accept by default.
const MAX_OMITTED_NAMES: usize = 80;

/// Download the audit log as signed JSON Lines
#[utoipa::path(
    get, path = "/v1/audit/export", operation_id = "export", params(ExportFilter),
    responses((status = 200, body = String, content_type = "application/x-ndjson"))
)]
pub async fn export_audit_log(
    dispatcher: DispatcherState,
    caller: Caller,
    QueryParams(filter): QueryParams<ExportFilter>,
) -> Result<impl IntoResponse> {
    Ok((
        [(CONTENT_TYPE, "application/x-ndjson")],
        axum::body::Body::from_stream(dispatcher.audit.export_audit_log(&caller, filter)?),
    ))
}

/// Verify every journal in the store against the signed checkpoints
#[utoipa::path(get, path = "/v1/audit/verify", operation_id = "verify", responses((status = 200, body = AuditReport)))]
pub async fn verify_audit_log(dispatcher: DispatcherState, caller: Caller) -> JsonResult<AuditReport> {
    dispatcher.audit.verify_audit_log(&caller).await.map(Json)
}

/// Get the public key that verifies the audit log
#[utoipa::path(get, path = "/v1/audit/key", operation_id = "audit_key", responses((status = 200, body = AuditKeyResponse)))]
pub async fn get_audit_key(dispatcher: DispatcherState, caller: Caller) -> JsonResult<AuditKeyResponse> {
    dispatcher.audit.get_audit_key(&caller).map(Json)
}

/// Erase the text of finished tasks
#[utoipa::path(post, path = "/v1/erase", operation_id = "erase", request_body = EraseRequest, responses((status = 200, body = EraseResponse)))]
pub async fn erase_tasks(
    dispatcher: DispatcherState,
    caller: Caller,
    JsonBody(erase): JsonBody<EraseRequest>,
) -> JsonResult<EraseResponse> {
    dispatcher.audit.erase_tasks(&caller, erase).await.map(Json)
}

/// Move finished tasks to a file on the dispatcher's machine
#[utoipa::path(post, path = "/v1/archive", operation_id = "archive", request_body = ArchiveRequest, responses((status = 200, body = ArchiveResponse)))]
pub async fn archive_tasks(
    dispatcher: DispatcherState,
    caller: Caller,
    JsonBody(archive): JsonBody<ArchiveRequest>,
) -> JsonResult<ArchiveResponse> {
    dispatcher.audit.archive_tasks(&caller, archive).await.map(Json)
}

/// Download a copy of the whole store
#[utoipa::path(
    post, path = "/v1/backup", operation_id = "backup", responses((status = 200, body = String, content_type = "application/octet-stream"))
)]
pub async fn create_backup(dispatcher: DispatcherState, caller: Caller) -> Result<impl IntoResponse> {
    let backup = dispatcher.backups.create_backup(&caller).await?;
    let headers = [(CONTENT_TYPE, "application/octet-stream".into()), (CONTENT_LENGTH, backup.byte_count.to_string())];
    let mut omitted = backup.omitted;
    if omitted.len() > MAX_OMITTED_NAMES {
        let unnamed_count = omitted.split_off(MAX_OMITTED_NAMES).len();
        omitted.push(format!("{unnamed_count} more (see `turno status`)"));
    }
    let omitted_header = (!omitted.is_empty()).then(|| [(OMITTED_HEADER, omitted.join(", "))]);
    Ok((headers, omitted_header, axum::body::Body::from_stream(backup.chunks)))
}

/// Put a backup into an empty store, which is left paused
#[utoipa::path(
    post, path = "/v1/restore", operation_id = "restore", request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, body = RestoreResponse))
)]
pub async fn restore_backup(
    dispatcher: DispatcherState,
    caller: Caller,
    body: axum::body::Body,
) -> JsonResult<RestoreResponse> {
    caller.require_permission(Permission::Administer)?;
    dispatcher.backups.restore_backup(&caller, receive_upload_with_limit(u64::MAX, body).await?).await.map(Json)
}
