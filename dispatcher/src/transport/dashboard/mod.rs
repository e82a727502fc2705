//! The dashboard.
//!
//! Pages are rendered from the services' results and have no side effects. Their script sends each action to the HTTP
//! API, which is mounted again under [`API_PREFIX`] and authenticated by a session instead of a token.

mod assets;
mod batches;
mod calls;
mod chart;
mod filters;
mod find;
mod format;
mod inbox;
mod input;
mod layout;
mod overview;
mod session;
mod task;
mod tasks;
mod waterfall;

pub(crate) use format::HtmlEscaper;
pub(crate) use session::has_session;

use crate::Dispatcher;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderValue, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::{get, post};
use std::sync::Arc;

const API_PREFIX: &str = "/ui";
/// The sign-in body is unauthenticated, so its size is limited.
const MAX_SIGN_IN_BYTES: usize = 16 << 10;

const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

/// Returns `api` merged with the dashboard's routes.
pub fn add_dashboard_routes(api: Router, dispatcher: Arc<Dispatcher>) -> Router {
    let pages = Router::new()
        .route("/", get(overview::render_overview))
        .route("/inbox", get(inbox::render_inbox))
        .route("/inbox/{id}", get(inbox::render_review))
        .route("/tasks", get(tasks::render_task_list))
        .route("/tasks/{id}", get(task::render_task))
        .route("/calls", get(calls::render_call_list))
        .route("/find", get(find::render_search_results))
        .route("/batches", get(batches::render_batch_list))
        .route("/batches/new", get(batches::render_batch_form))
        .route("/batches/{id}", get(batches::render_batch))
        .route_layer(from_fn_with_state(dispatcher.clone(), layout::wrap_in_layout));
    let authenticated = Router::new()
        .route("/batches/preview", post(batches::render_batch_preview))
        .route("/sign-out", post(session::revoke_session))
        .nest_service(API_PREFIX, api.clone())
        .route_layer(from_fn_with_state(dispatcher.clone(), session::require_session));
    let public = Router::new()
        .route("/sign-in", post(session::create_session).get(layout::render_sign_in))
        .route_layer(DefaultBodyLimit::max(MAX_SIGN_IN_BYTES));
    let assets = Router::new().route("/assets/{version}/{name}", get(assets::serve_asset));
    api.merge(
        pages
            .merge(authenticated)
            .merge(public)
            .merge(assets)
            .route_layer(map_response(add_security_headers))
            .with_state(dispatcher),
    )
}

async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
