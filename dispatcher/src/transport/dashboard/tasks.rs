//! The list of tasks.

use super::filters::Filters;
use super::format::*;
use super::layout::HtmlPage;
use crate::auth::Caller;
use crate::services::{Permission, Result};
use crate::transport::http::DispatcherState;
use askama::Template;
use strum::VariantArray;
use turno_types::api::{self, Outcome, Reason, State, Status, TaskFilter};

pub const ROWS_PER_PAGE: usize = 40;

#[derive(Template)]
#[template(path = "tasks.html")]
struct TaskListPage<'a> {
    user: &'a Caller,
    filters: &'a Filters,
    status: Status,
    tools: &'a [String],
    list: api::Page<api::Task>,
    archive_notice: Option<String>,
}

pub async fn render_task_list(dispatcher: DispatcherState, caller: Caller, filters: Filters) -> Result<HtmlPage> {
    let filters = filters.select_known::<TaskFilter>();
    let filter = TaskFilter { limit: Some(ROWS_PER_PAGE), ..filters.parse()? };
    let (list, status) = tokio::try_join!(
        dispatcher.search.list_tasks(&caller, &filter),
        dispatcher.cluster.get_cluster_status(&caller)
    )?;
    let archive_notice = dispatcher.search.get_archive_notice(&caller, filter.batch).await?;
    let page = TaskListPage {
        user: &caller,
        filters: &filters,
        status,
        tools: &dispatcher.config.get_tool_names(),
        list,
        archive_notice,
    };
    HtmlPage::new("Tasks", &page)?.with_refresh_url(filters.to_url("/tasks"))
}

impl TaskListPage<'_> {
    /// Returns `None` if another filter is set, because the counters cover the whole cluster.
    fn get_state_count(&self, state: &State) -> Option<u32> {
        let is_unfiltered =
            self.user.has_permission(Permission::ViewAll) && self.filters.with_value("state", "").is_empty();
        self.status.counts.get(state).copied().filter(|_| is_unfiltered)
    }
}
