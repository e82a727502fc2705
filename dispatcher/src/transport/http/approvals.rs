//! Routes for reviews: approvals and in-doubt writes.

use super::{DispatcherState, JsonBody, JsonResult, PathParams, QueryParams};
use crate::auth::Caller;
use crate::services::limit_page_bytes;
use axum::Json;
use turno_types::api::{Approval, ApprovalFilter, Decided, Decision, Decisions, Page};
use turno_types::id::ReviewId;

/// List open approvals and in-doubt writes, oldest first
///
/// A page ends early, with a `next`, once it holds 8 MiB of text.
#[utoipa::path(
    get, path = "/v1/approvals", operation_id = "list_approvals", params(ApprovalFilter),
    responses((status = 200, body = Page<Approval>))
)]
pub async fn list_reviews(
    dispatcher: DispatcherState,
    caller: Caller,
    QueryParams(filter): QueryParams<ApprovalFilter>,
) -> JsonResult<Page<Approval>> {
    dispatcher.reviews.list_reviews(&caller, &filter).await.map(limit_page_bytes).map(Json)
}

/// Get an open approval or in-doubt write
#[utoipa::path(
    get, path = "/v1/approvals/{id}", operation_id = "get_approval", params(("id" = ReviewId, Path)),
    responses((status = 200, body = Approval))
)]
pub async fn get_review(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<ReviewId>,
) -> JsonResult<Approval> {
    dispatcher.reviews.get_review(&caller, id).await.map(Json)
}

/// Decide a review
///
/// Returns 409 once the review is closed, unless this repeats a decision with the same `key`.
#[utoipa::path(
    post, path = "/v1/approvals/{id}/decision", operation_id = "decide", params(("id" = ReviewId, Path)), request_body = Decision,
    responses((status = 200, body = Decided))
)]
pub async fn decide_review(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<ReviewId>,
    JsonBody(decision): JsonBody<Decision>,
) -> JsonResult<Decided> {
    dispatcher.reviews.decide_review(&caller, id, &decision).await.map(Json)
}

/// Apply one verdict to many reviews
#[utoipa::path(post, path = "/v1/approvals/decisions", operation_id = "decide_all", request_body = Decisions, responses((status = 200, body = Vec<Decided>)))]
pub async fn decide_reviews(
    dispatcher: DispatcherState,
    caller: Caller,
    JsonBody(decisions): JsonBody<Decisions>,
) -> JsonResult<Vec<Decided>> {
    dispatcher.reviews.decide_reviews(&caller, decisions).await.map(Json)
}
