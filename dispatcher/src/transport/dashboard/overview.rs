//! The overview: what requires attention, and the cluster's status.

use super::chart::{self, Chart};
use super::filters::Filters;
use super::format::*;
use super::layout::HtmlPage;
use crate::auth::Caller;
use crate::services::{ComponentHealth, Gauge, HealthStatus, Permission, Result, UnsuccessfulCalls};
use crate::transport::http::DispatcherState;
use askama::Template;
use axum::response::{IntoResponse, Redirect, Response};
use turno_core::time_series::Resolution;
use turno_types::api::{Approval, ApprovalFilter, Outcome, Reason, ReviewKind, State, Status};

struct TimeRange {
    key: &'static str,
    name: &'static str,
    /// The name as it reads after "the last".
    window_label: &'static str,
    bar_label: &'static str,
    resolution: Resolution,
    slots_per_bar: i64,
    bar_count: i64,
}

const TIME_RANGES: &[TimeRange] = &[
    TimeRange {
        key: "",
        name: "1 hour",
        window_label: "hour",
        bar_label: "minute",
        resolution: Resolution::Minute,
        slots_per_bar: 1,
        bar_count: 60,
    },
    TimeRange {
        key: "day",
        name: "24 hours",
        window_label: "24 hours",
        bar_label: "hour",
        resolution: Resolution::Hour,
        slots_per_bar: 1,
        bar_count: 24,
    },
    TimeRange {
        key: "week",
        name: "7 days",
        window_label: "7 days",
        bar_label: "4 hours",
        resolution: Resolution::Hour,
        slots_per_bar: 4,
        bar_count: 42,
    },
];

const MAX_UNSUCCESSFUL_ROWS: usize = 8;

#[derive(Template)]
#[template(path = "overview.html")]
struct OverviewPage<'a> {
    user: &'a Caller,
    filters: &'a Filters,
    status: Status,
    oldest: Option<Approval>,
    range: &'static TimeRange,
    charts: [Chart; 4],
    gauges: Vec<Gauge>,
    health: Vec<ComponentHealth>,
    unsuccessful_calls: Vec<UnsuccessfulCalls>,
    archive_notice: Option<String>,
    tools: &'a [String],
}

pub async fn render_overview(dispatcher: DispatcherState, caller: Caller, filters: Filters) -> Result<Response> {
    // A user without `ViewAll` is redirected to a page that they may view.
    match [Permission::ViewAll, Permission::ViewReviews, Permission::View]
        .map(|permission| caller.has_permission(permission))
    {
        [false, true, _] => return Ok(Redirect::to("/inbox").into_response()),
        [false, _, true] => return Ok(Redirect::to("/batches").into_response()),
        _ => {}
    }
    let range = TIME_RANGES.iter().find(|range| range.key == filters.get("span")).unwrap_or(&TIME_RANGES[0]);
    let oldest_filter =
        ApprovalFilter { kind: Some(ReviewKind::Approval), limit: Some(1), ..ApprovalFilter::default() };
    let (periods, status, mut oldest, gauges, health) = tokio::try_join!(
        dispatcher.monitoring.get_time_series(&caller, range.resolution, range.slots_per_bar, range.bar_count),
        dispatcher.cluster.get_cluster_status(&caller),
        dispatcher.reviews.list_reviews(&caller, &oldest_filter),
        dispatcher.monitoring.list_gauges(&caller),
        dispatcher.monitoring.check_health(&caller),
    )?;
    let oldest = oldest.items.pop();
    let charts = chart::build_charts(&periods);
    let tools = &dispatcher.config.get_tool_names();
    let unsuccessful_calls = dispatcher.search.count_unsuccessful_calls(&caller, periods[0].start).await?;
    let archive_notice = dispatcher.search.get_archive_notice(&caller, None).await?;
    let page = OverviewPage {
        user: &caller,
        filters: &filters,
        status,
        oldest,
        range,
        charts,
        gauges,
        health,
        unsuccessful_calls,
        archive_notice,
        tools,
    };
    Ok(HtmlPage::new("Overview", &page)?.with_refresh_url(filters.to_url("/"))?.into_response())
}

impl OverviewPage<'_> {
    fn get_review_count(&self, kind: ReviewKind) -> u32 {
        self.status.requests.get(&kind).copied().unwrap_or_default()
    }

    fn get_task_count(&self, state: State) -> u32 {
        self.status.counts.get(&state).copied().unwrap_or_default()
    }

    /// A rejection is an approver's decision, not a failure.
    fn has_recent_failed_calls(&self) -> bool {
        self.unsuccessful_calls.iter().any(|row| row.recent_count > 0 && row.outcome != Outcome::Rejected)
    }

    /// Returns the number of unsuccessful calls in the range, with "+" if a count reached its cap.
    fn format_unsuccessful_count(&self) -> String {
        let counts = || self.unsuccessful_calls.iter().map(|row| row.recent_count);
        let suffix = if counts().any(|count| count == UnsuccessfulCalls::MAX_RECENT_COUNT) { "+" } else { "" };
        counts().sum::<usize>().format_thousands() + suffix
    }

    /// The cluster's counts do not distinguish paused tasks from the rows that a trial holds.
    fn format_reason(&self, reason: &Reason) -> String {
        if *reason == Reason::Paused { "paused or held".into() } else { reason.to_words() }
    }

    fn exports_traces(&self) -> bool {
        self.health.iter().any(|health| health.component == ComponentHealth::TRACE_EXPORT)
    }

    fn count_out_of_budget(&self) -> u32 {
        self.status.reasons.get(&Reason::Budget).copied().unwrap_or_default()
    }

    fn list_reasons(&self, state: &State) -> Vec<(&Reason, &u32)> {
        self.status.reasons.iter().filter(|(reason, _)| reason.state() == *state).collect()
    }
}

impl ComponentHealth {
    /// Returns the CSS class of its status.
    fn get_class(&self) -> &'static str {
        match self.status {
            HealthStatus::Ok => "ok",
            HealthStatus::Idle => "plain",
            HealthStatus::Paused | HealthStatus::Degraded => "waiting",
            HealthStatus::Failing => "failed",
        }
    }
}

impl Gauge {
    /// Returns the usage in percent and as text.
    fn describe_usage(&self) -> Option<(f64, String)> {
        let round = |amount: f64| (amount * 100.0).round() / 100.0;
        self.used.map(|used| (100.0 * used / self.capacity, format!("{} of {}", round(used), round(self.capacity))))
    }
}
