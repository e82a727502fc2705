//! Routes about calls.

use super::{DispatcherState, JsonResult, QueryParams};
use crate::auth::Caller;
use crate::services::Result;
use axum::Json;
use axum::http::header;
use axum::response::IntoResponse;
use turno_types::api::{CallFilter, CallRecord, Page};

/// List calls by their own time, newest first
#[utoipa::path(get, path = "/v1/calls", operation_id = "list_calls", params(CallFilter), responses((status = 200, body = Page<CallRecord>)))]
pub async fn list_calls(
    dispatcher: DispatcherState,
    caller: Caller,
    QueryParams(filter): QueryParams<CallFilter>,
) -> JsonResult<Page<CallRecord>> {
    dispatcher.search.list_calls(&caller, &filter).await.map(Json)
}

/// Download every matching call as CSV, newest first
#[utoipa::path(get, path = "/v1/calls/export", operation_id = "export_calls", params(CallFilter), responses((status = 200, content(("text/csv")))))]
pub async fn export_calls(
    dispatcher: DispatcherState,
    caller: Caller,
    QueryParams(filter): QueryParams<CallFilter>,
) -> Result<impl IntoResponse> {
    let body = axum::body::Body::from_stream(dispatcher.search.export_calls(&caller, filter).await?);
    let headers = [
        (header::CONTENT_TYPE, "text/csv; charset=utf-8"),
        (header::CONTENT_DISPOSITION, "attachment; filename=\"calls.csv\""),
    ];
    Ok((headers, body))
}
