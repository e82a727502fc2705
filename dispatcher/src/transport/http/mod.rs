//! The HTTP API. Each route parses a request, calls one service method and serializes the result.

mod approvals;
mod audit;
mod batches;
mod calls;
mod cluster;
mod extract;
mod tasks;

pub(crate) use batches::upload_batch;
pub(crate) use extract::{JsonBody, PathParams, QueryParams, authenticate_token};

use crate::Dispatcher;
use crate::services::ServiceError;
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, Uri};
use axum::routing::get;
use axum::{Json, Router};
use std::sync::{Arc, LazyLock};
use turno_types::api::{Problem, ProblemCode};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Info, OpenApi, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

const MAX_BODY_BYTES: usize = 32 << 20;

pub(crate) type DispatcherState = axum::extract::State<Arc<Dispatcher>>;
pub(crate) type JsonResult<T> = Result<Json<T>, ServiceError>;

fn build_routes() -> OpenApiRouter<Arc<Dispatcher>> {
    OpenApiRouter::new()
        .routes(routes!(tasks::submit_task, tasks::list_tasks))
        .routes(routes!(tasks::get_task))
        .routes(routes!(tasks::stream_task_events))
        .routes(routes!(tasks::reply_to_task))
        .routes(routes!(tasks::control_task))
        .routes(routes!(tasks::submit_manual_call))
        .routes(routes!(calls::list_calls))
        .routes(routes!(calls::export_calls))
        .routes(routes!(batches::submit_batch, batches::list_batches))
        .routes(routes!(batches::upload_batch))
        .routes(routes!(batches::get_batch))
        .routes(routes!(batches::download_results))
        .routes(routes!(batches::list_skipped_rows))
        .routes(routes!(batches::control_batch))
        .routes(routes!(approvals::list_reviews))
        .routes(routes!(approvals::get_review))
        .routes(routes!(approvals::decide_review))
        .routes(routes!(approvals::decide_reviews))
        .routes(routes!(audit::export_audit_log))
        .routes(routes!(audit::verify_audit_log))
        .routes(routes!(audit::get_audit_key))
        .routes(routes!(audit::erase_tasks))
        .routes(routes!(audit::archive_tasks))
        .routes(routes!(audit::create_backup))
        .routes(routes!(audit::restore_backup))
        .routes(routes!(cluster::get_status))
        .routes(routes!(cluster::pause_cluster))
        .routes(routes!(cluster::resume_cluster))
        .routes(routes!(cluster::get_metrics))
        .routes(routes!(cluster::check_liveness))
        .routes(routes!(cluster::check_readiness))
}

pub fn build_router(dispatcher: Arc<Dispatcher>) -> Router {
    static DOCUMENT: LazyLock<OpenApi> = LazyLock::new(build_openapi_document);
    let reject_method = async |method: Method, uri: Uri| {
        let detail = format!("{} does not take {method}", uri.path());
        extract::build_problem_response(Problem::new(ProblemCode::MethodNotAllowed, detail))
    };
    Router::from(build_routes())
        .route("/openapi.json", get(async || Json(&*DOCUMENT)))
        .fallback(async |uri: Uri| {
            ServiceError::NotFound(format!("there is no route {}; see /openapi.json", uri.path()))
        })
        .method_not_allowed_fallback(reject_method)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(dispatcher)
}

/// Builds the document from the routes' annotations, and adds the security scheme and error response that they share.
fn build_openapi_document() -> OpenApi {
    let mut document = build_routes().into_openapi();
    document.info = Info::new("Turno", env!("CARGO_PKG_VERSION"));
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.schemas.insert("Problem".into(), <Problem as utoipa::PartialSchema>::schema());
    let content = Content::new(Some(Ref::from_schema_name("Problem")));
    let problem = ResponseBuilder::new().description("An error").content("application/problem+json", content).build();
    for operation in document.paths.paths.values_mut().flat_map(|path| [&mut path.get, &mut path.post]).flatten() {
        operation.responses.responses.insert("default".into(), problem.clone().into());
    }
    document
}
