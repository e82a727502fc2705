//! Search: redirects to the only match of a query, or lists the matches.

use super::filters::Filters;
use super::format::*;
use super::layout::HtmlPage;
use crate::auth::Caller;
use crate::services::{Permission, Result, SearchResults};
use crate::transport::http::DispatcherState;
use askama::Template;
use axum::response::{IntoResponse, Redirect, Response};
use turno_types::id::{BatchId, CallId, ReviewId, TaskId};

#[derive(Template)]
#[template(path = "find.html")]
struct FindPage<'a> {
    user: &'a Caller,
    text: &'a str,
    results: SearchResults,
    archive_notice: Option<String>,
    is_indexing: bool,
}

pub async fn render_search_results(dispatcher: DispatcherState, caller: Caller, filters: Filters) -> Result<Response> {
    let text = filters.get("q").trim();
    let results = dispatcher.search.search_tasks(&caller, text).await?;
    if let Some(url) = choose_destination(&dispatcher, &caller, text, &results).await {
        return Ok(Redirect::to(&url).into_response());
    }
    let archive_notice = dispatcher.search.get_archive_notice(&caller, None).await?;
    let is_indexing = dispatcher.search.is_indexing().await?;
    Ok(HtmlPage::new("Find", &FindPage { user: &caller, text, results, archive_notice, is_indexing })?.into_response())
}

async fn choose_destination(
    dispatcher: &DispatcherState,
    caller: &Caller,
    text: &str,
    results: &SearchResults,
) -> Option<String> {
    if let Ok(id) = text.parse::<BatchId>() {
        let is_approver = caller.has_permission(Permission::ViewReviews) && !caller.has_permission(Permission::ViewAll);
        let can_view_only_reviews = is_approver && dispatcher.batches.get_batch(caller, id).await.is_err();
        return Some(if can_view_only_reviews { format!("/inbox?batch={id}") } else { format!("/batches/{id}") });
    }
    if let Ok(id) = text.parse::<ReviewId>() {
        return Some(if caller.has_permission(Permission::ViewReviews) {
            format!("/inbox/{id}")
        } else {
            format!("/tasks/{}", id.task)
        });
    }
    let call_url = text.parse::<CallId>().ok().map(|id| format!("/tasks/{}#{id}", id.task));
    let url_from_id = call_url.or_else(|| Some(format!("/tasks/{}", text.parse::<TaskId>().ok()?)));
    match (&results.tasks[..], &results.reviews[..]) {
        // The task's page says why it is missing, for example that it has been archived.
        ([], []) => url_from_id.filter(|_| caller.has_permission(Permission::View)),
        ([], [review]) => Some(format!("/inbox/{}", review.id)),
        (tasks, []) if tasks.iter().all(|task| task.key.as_deref() == Some(text)) => {
            Some(Filters::default().with_value("key", text).to_url("/tasks"))
        }
        ([task], []) => url_from_id.or_else(|| Some(format!("/tasks/{}", task.id))),
        _ => None,
    }
}
