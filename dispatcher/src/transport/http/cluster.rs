//! Routes for cluster status, metrics and health probes.

use super::{DispatcherState, JsonBody, JsonResult};
use crate::auth::Caller;
use crate::services::Result;
use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use turno_core::telemetry;
use turno_types::api::{ControlOptions, Status};

/// Get the cluster's status
#[utoipa::path(get, path = "/v1/status", operation_id = "status", responses((status = 200, body = Status)))]
pub async fn get_status(dispatcher: DispatcherState, caller: Caller) -> JsonResult<Status> {
    dispatcher.cluster.get_cluster_status(&caller).await.map(Json)
}

/// Stop new starts of one tool, or of everything
#[utoipa::path(post, path = "/v1/pause", operation_id = "pause", request_body = Option<ControlOptions>, responses((status = 200, body = Status)))]
pub async fn pause_cluster(
    dispatcher: DispatcherState,
    caller: Caller,
    JsonBody(options): JsonBody<ControlOptions>,
) -> JsonResult<Status> {
    dispatcher.cluster.set_paused(&caller, true, options).await.map(Json)
}

/// End a pause
#[utoipa::path(post, path = "/v1/resume", operation_id = "resume", request_body = Option<ControlOptions>, responses((status = 200, body = Status)))]
pub async fn resume_cluster(
    dispatcher: DispatcherState,
    caller: Caller,
    JsonBody(options): JsonBody<ControlOptions>,
) -> JsonResult<Status> {
    dispatcher.cluster.set_paused(&caller, false, options).await.map(Json)
}

/// Get Prometheus metrics
#[utoipa::path(get, path = "/metrics", operation_id = "metrics", responses((status = 200, body = String, content_type = "text/plain")))]
pub async fn get_metrics(dispatcher: DispatcherState, caller: Caller) -> Result<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, telemetry::metrics::CONTENT_TYPE)], dispatcher.monitoring.get_metrics(&caller).await?))
}

/// Check that the process is running
#[utoipa::path(get, path = "/healthz", operation_id = "healthz", security(()), responses((status = 200, body = String, content_type = "text/plain")))]
pub async fn check_liveness() -> &'static str {
    "ok\n"
}

/// Check that the process has capacity, and that the store and the broker are available
#[utoipa::path(get, path = "/readyz", operation_id = "readyz", security(()), responses((status = 200, body = String, content_type = "text/plain")))]
pub async fn check_readiness(dispatcher: DispatcherState) -> Result<&'static str> {
    dispatcher.check_readiness().await.map(|()| "ready\n")
}
