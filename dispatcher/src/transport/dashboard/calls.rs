//! The list of calls.

use super::filters::Filters;
use super::format::*;
use super::input::ToFields;
use super::layout::HtmlPage;
use super::tasks::ROWS_PER_PAGE;
use crate::auth::Caller;
use crate::services::{Permission, Result, ServiceError};
use crate::transport::http::DispatcherState;
use askama::Template;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use strum::VariantArray;
use turno_types::api::{self, CallDecision, CallFilter, CallRecord, Outcome, Verdict};
use utoipa::IntoParams;

/// The selectable time zones besides UTC: those with a geographic IANA name.
static TIME_ZONE_NAMES: LazyLock<BTreeSet<String>> = LazyLock::new(|| {
    let regions =
        ["Africa", "America", "Antarctica", "Arctic", "Asia", "Atlantic", "Australia", "Europe", "Indian", "Pacific"];
    let names = jiff::tz::db().available().map(|name| name.to_string());
    names.filter(|name| name.split_once('/').is_some_and(|(region, _)| regions.contains(&region))).collect()
});

/// Whole days in a time zone. Both ends are inclusive.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct DateFilter {
    #[param(value_type = Option<String>)]
    from: Option<Date>,
    #[param(value_type = Option<String>)]
    to: Option<Date>,
    /// An IANA name. The default is UTC.
    zone: Option<String>,
}

#[derive(Template)]
#[template(path = "calls.html")]
struct CallsPage<'a> {
    filters: &'a Filters,
    agents: Vec<&'a String>,
    tools: BTreeSet<String>,
    counts: BTreeMap<String, BTreeMap<Outcome, i64>>,
    list: api::Page<CallRecord>,
    time_zone: TimeZone,
    export_url: String,
    archive_notice: Option<String>,
    is_indexing: bool,
}

pub async fn render_call_list(dispatcher: DispatcherState, caller: Caller, filters: Filters) -> Result<HtmlPage> {
    let filters = filters.select_known::<CallFilter>().merge(filters.select_known::<DateFilter>());
    let dates: DateFilter = filters.parse()?;
    let time_zone = dates.load_time_zone()?;
    let mut filter: CallFilter = filters.parse()?;
    dates.apply_bounds(&time_zone, &mut filter)?;
    let export_query = serde_urlencoded::to_string(CallFilter { after: None, ..filter.clone() });
    let export_url =
        format!("{}/v1/calls/export?{}", super::API_PREFIX, export_query.expect("every field is a scalar"));

    filter.limit = Some(ROWS_PER_PAGE);
    let list = dispatcher.search.list_calls(&caller, &filter).await?;
    let counts = if caller.has_permission(Permission::ViewAll) {
        dispatcher.search.count_calls(&caller).await?
    } else {
        BTreeMap::new()
    };
    let page = CallsPage {
        filters: &filters,
        agents: dispatcher.config.agents.keys().collect(),
        tools: dispatcher.config.tools.keys().chain(counts.keys()).cloned().collect(),
        counts,
        list,
        time_zone,
        export_url,
        archive_notice: dispatcher.search.get_archive_notice(&caller, filter.batch).await?,
        is_indexing: dispatcher.search.is_indexing().await?,
    };
    HtmlPage::new("Calls", &page)?.with_refresh_url(filters.to_url("/calls"))
}

impl DateFilter {
    fn load_time_zone(&self) -> Result<TimeZone> {
        let Some(name) = &self.zone else { return Ok(TimeZone::UTC) };
        TimeZone::get(name).map_err(|_| {
            ServiceError::InvalidRequest(format!("`zone` is {name:?}; give an IANA time zone, such as Europe/Lisbon"))
        })
    }

    fn apply_bounds(&self, time_zone: &TimeZone, filter: &mut CallFilter) -> Result<()> {
        if let (Some(from), Some(to)) = (self.from, self.to)
            && from > to
        {
            return Err(ServiceError::InvalidRequest(format!("`from` is {from}, which is after `to`, {to}")));
        }
        let get_start = |date: Date| date.to_zoned_datetime(time_zone.clone()).map(|start| start.timestamp());
        let to_error =
            |error: jiff::Error| ServiceError::InvalidRequest(format!("`from` or `to` is out of range: {error}"));
        if let Some(from) = self.from {
            filter.since = Some(get_start(from).map_err(to_error)?);
        }
        if let Some(to) = self.to {
            filter.until = Some(to.tomorrow().and_then(get_start).map_err(to_error)?);
        }
        Ok(())
    }
}

impl CallsPage<'_> {
    /// Returns the outcomes that any call has had.
    fn list_outcomes(&self) -> BTreeSet<&Outcome> {
        self.counts.values().flat_map(BTreeMap::keys).collect()
    }

    fn get_zone_name(&self) -> &str {
        self.time_zone.iana_name().unwrap_or("UTC")
    }

    fn format_time(&self, time: &Timestamp) -> String {
        time.to_zoned_datetime(self.time_zone.clone()).strftime("%Y-%m-%d %H:%M:%S").to_string()
    }

    fn describe_decision(&self, decision: &CallDecision) -> String {
        let action = match decision.verdict {
            Verdict::Approve if decision.edited => "Edited and approved",
            Verdict::Approve => "Approved",
            Verdict::Reject => "Rejected",
            Verdict::Done => "Marked done",
            Verdict::Failed => "Marked failed",
            Verdict::Retry => "Resent",
        };
        format!("{action} by {}", decision.user)
    }
}
