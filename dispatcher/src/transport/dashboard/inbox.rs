//! The inbox: a list of reviews, with one of them shown beside it.

use super::filters::Filters;
use super::format::*;
use super::input::{self, EmailInput, InputField, ToFields};
use super::layout::HtmlPage;
use crate::Dispatcher;
use crate::auth::Caller;
use crate::services::{Permission, Result, ReviewDetails, ReviewResolution, ReviewState};
use crate::transport::http::{DispatcherState, PathParams};
use askama::Template;
use axum::http::HeaderMap;
use jiff::Timestamp;
use std::collections::{BTreeMap, BTreeSet};
use turno_types::api::{self, Approval, ApprovalFilter, Outcome, ReviewKind, Role, Verdict};
use turno_types::id::ReviewId;

const REVIEWS_PER_PAGE: usize = 40;
/// The comma-separated ids of the rows that the browser shows.
const ROWS_HEADER: &str = "turno-rows";
const MAX_RETAINED_ROWS: usize = 100;

#[derive(Template)]
#[template(path = "inbox.html")]
struct InboxPage<'a> {
    user: &'a Caller,
    filters: &'a Filters,
    kind: ReviewKind,
    counts: BTreeMap<ReviewKind, u32>,
    agents: BTreeSet<String>,
    tools: BTreeSet<String>,
    list: api::Page<Approval>,
    retained_rows: Vec<ReviewState>,
    details: Option<ReviewDetails>,
    /// Whether the URL names a review. A narrow screen shows either the list or the review.
    is_review_selected: bool,
    editable_fields: Vec<InputField>,
    /// Set while the in-doubt write of the open review may still be in flight.
    attempt_deadline: Option<Timestamp>,
}

pub async fn render_inbox(
    dispatcher: DispatcherState,
    caller: Caller,
    filters: Filters,
    headers: HeaderMap,
) -> Result<HtmlPage> {
    render_page(&dispatcher, &caller, filters, &headers, None).await
}

pub async fn render_review(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<ReviewId>,
    filters: Filters,
    headers: HeaderMap,
) -> Result<HtmlPage> {
    render_page(
        &dispatcher,
        &caller,
        filters,
        &headers,
        Some(dispatcher.reviews.get_review_details(&caller, id).await?),
    )
    .await
}

/// Returns the reviews that the browser shows and `list` lacks, so that their rows can say what became of them.
async fn load_retained_rows(
    dispatcher: &Dispatcher,
    caller: &Caller,
    headers: &HeaderMap,
    list: &[Approval],
) -> Result<Vec<ReviewState>> {
    let header = headers.get(ROWS_HEADER).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let ids = header.split(',').take(MAX_RETAINED_ROWS).filter_map(|id| id.parse::<ReviewId>().ok());
    let ids: Vec<_> = ids.filter(|id| list.iter().all(|review| review.id != *id)).collect();
    dispatcher.reviews.get_reviews(caller, &ids).await
}

/// Returns the deadline of the call's last attempt, if only that deadline prevents the verdict `failed`.
async fn load_attempt_deadline(dispatcher: &Dispatcher, details: &ReviewDetails) -> Result<Option<Timestamp>> {
    if !details.allows_verdict(Verdict::Done) || details.allows_verdict(Verdict::Failed) {
        return Ok(None);
    }
    let tasks = dispatcher.repository.load_tasks(vec![details.request.task]).await?;
    let deadline = tasks.first().and_then(|task| task.calls.get(details.call_index)?.get_attempt_deadline());
    Ok(deadline.map(|deadline| deadline.to_timestamp()))
}

async fn render_page(
    dispatcher: &Dispatcher,
    caller: &Caller,
    mut filters: Filters,
    headers: &HeaderMap,
    mut details: Option<ReviewDetails>,
) -> Result<HtmlPage> {
    let is_in_doubt = details.as_ref().is_some_and(|details| details.request.kind == ReviewKind::Doubt);
    if is_in_doubt && filters.get("kind").is_empty() {
        filters = filters.with_value("kind", ReviewKind::Doubt);
    }
    let filter: ApprovalFilter = filters.parse()?;
    let kind = filter.kind.unwrap_or(ReviewKind::Approval);
    let filter = ApprovalFilter { kind: Some(kind), limit: Some(REVIEWS_PER_PAGE), ..filter };
    let (mut list, topics, status) = tokio::try_join!(
        dispatcher.reviews.list_reviews(caller, &filter),
        dispatcher.reviews.count_reviews_by_topic(caller, kind),
        dispatcher.cluster.get_cluster_status(caller)
    )?;
    // Every review of a later page may have been decided while earlier pages still have some.
    if list.items.is_empty() && list.next.is_none() && filter.after.is_some() {
        filters = filters.with_value("after", "");
        list = dispatcher.reviews.list_reviews(caller, &ApprovalFilter { after: None, ..filter }).await?;
    }
    let retained_rows = load_retained_rows(dispatcher, caller, headers, &list.items).await?;
    let is_review_selected = details.is_some();
    if let Some(first) = list.items.first().filter(|_| !is_review_selected) {
        details = Some(dispatcher.reviews.get_review_details(caller, first.id).await?);
    }
    let attempt_deadline = match &details {
        Some(details) => load_attempt_deadline(dispatcher, details).await?,
        None => None,
    };
    let editable_fields = details.iter().flat_map(|ReviewDetails { request, .. }| {
        let schema = dispatcher.config.find_tool(None, &request.tool).and_then(|tool| tool.input_schema.as_ref());
        input::list_editable_fields(&request.input, schema.map(|schema| schema.get_source()))
    });
    // The refresh URL names the displayed review, so that a refresh never replaces it with another.
    let refresh_url =
        filters.to_url(&details.as_ref().map_or("/inbox".into(), |details| format!("/inbox/{}", details.request.id)));
    let (agents, tools) = topics.into_iter().map(|(agent, tool, _)| (agent, tool)).unzip();
    let counts = status.requests;
    let editable_fields = editable_fields.collect();
    let inbox = InboxPage {
        user: caller,
        filters: &filters,
        kind,
        counts,
        agents,
        tools,
        list,
        retained_rows,
        details,
        is_review_selected,
        editable_fields,
        attempt_deadline,
    };
    HtmlPage::new("Inbox", &inbox)?.with_refresh_url(refresh_url)
}

impl InboxPage<'_> {
    fn get_review_count(&self, kind: ReviewKind) -> u32 {
        self.counts.get(&kind).copied().unwrap_or_default()
    }

    fn list_rows(&self) -> Vec<(&Approval, Option<&ReviewResolution>)> {
        let retained = self.retained_rows.iter().map(|(review, resolution)| (review, resolution.as_ref()));
        self.list.items.iter().map(|review| (review, None)).chain(retained).collect()
    }

    fn get_first_message<'a>(&self, review: &'a Approval) -> &'a str {
        review.messages.first().map_or("", |message| &message.text)
    }

    fn get_review_url(&self, id: &ReviewId) -> String {
        self.filters.to_url(&format!("/inbox/{id}"))
    }

    fn is_shown(&self, id: &ReviewId) -> bool {
        self.details.as_ref().is_some_and(|details| details.request.id == *id)
    }

    fn allows_bulk_decisions(&self) -> bool {
        self.kind == ReviewKind::Approval && self.user.has_permission(Permission::Decide)
    }
}

impl ReviewDetails {
    fn allows_verdict(&self, verdict: Verdict) -> bool {
        self.allowed_verdicts.contains(&verdict)
    }
}

pub trait Headline {
    fn format_headline(&self) -> String;
}

impl Headline for Approval {
    fn format_headline(&self) -> String {
        self.summary.clone().unwrap_or_else(|| match EmailInput::from_input(&self.input) {
            Some(email) => format!("Email to {}: {}", email.get_header("to"), email.get_header("subject")),
            None => format!("{}: {}", self.tool, self.input.format_summary().to_excerpt()),
        })
    }
}
