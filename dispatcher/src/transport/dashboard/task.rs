//! One task: its trace beside its conversation.

use super::format::*;
use super::input::{EmailInput, ToFields};
use super::layout::HtmlPage;
use super::waterfall::{Waterfall, WaterfallRow};
use crate::auth::Caller;
use crate::services::{HistoryStep, Permission, Result, TaskHistory};
use crate::transport::http::{DispatcherState, PathParams};
use askama::Template;
use turno_core::task::event::Wait;
use turno_types::api::{self, Reason, State};
use turno_types::id::TaskId;

#[derive(Template)]
#[template(path = "task.html")]
struct TaskPage<'a> {
    user: &'a Caller,
    task: &'a api::Task,
    history: &'a TaskHistory,
    waterfall: Waterfall,
    trace_url: Option<String>,
}

pub async fn render_task(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<TaskId>,
) -> Result<HtmlPage> {
    let history = dispatcher.tasks.get_task_history(&caller, id).await?;
    let task = &history.view;
    let trace_url = dispatcher.config.telemetry.trace_url.as_ref().map(|url| url.replace("{trace_id}", &task.trace_id));
    let waterfall = Waterfall::from_spans(&history.spans, dispatcher.repository.now());
    let page = TaskPage { user: &caller, task, history: &history, waterfall, trace_url };
    HtmlPage::new(format!("Task {}", id.format_short()), &page)?.with_refresh_url(format!("/tasks/{id}"))
}

impl TaskPage<'_> {
    fn has_ended(&self) -> bool {
        self.task.state.is_final()
    }

    /// Tasks from before `source_row` was stored have only their index in the batch.
    fn get_row_number(&self) -> u32 {
        self.task.source_row.unwrap_or(self.task.id.row)
    }

    /// Whether a trial limit holds the task. Unlike `is_held_by_trial`, this is exact.
    fn is_held(&self) -> bool {
        self.task.reason == Some(Reason::Paused) && self.history.task.get_state() == State::Queued
    }

    fn can_retry(&self) -> bool {
        matches!(self.task.state, State::Failed | State::Cancelled) && self.can_reopen()
    }

    fn can_retry_now(&self) -> bool {
        matches!(self.history.task.get_wait(), Some(Wait::Until { .. }))
    }

    fn can_reply(&self) -> bool {
        self.has_ended() && self.history.task.submission.manual_call.is_none() && self.can_reopen()
    }

    /// Only an erased task has no spans.
    fn can_reopen(&self) -> bool {
        !self.history.task.has_in_doubt_call() && !self.history.spans.is_empty()
    }

    /// Returns the axis breaks that lie inside the row's first bar.
    fn list_axis_breaks(&self, row: &WaterfallRow) -> Vec<f64> {
        let is_inside_bar = |position: &f64| {
            row.bars.first().is_some_and(|bar| bar.x + 1.0 < *position && *position < bar.x + bar.width - 1.0)
        };
        self.waterfall.axis_breaks.iter().copied().filter(is_inside_bar).collect()
    }

    fn list_calls(&self, indexes: &std::ops::Range<usize>) -> Vec<(usize, &api::Call)> {
        self.task.calls.iter().enumerate().filter(|(index, _)| indexes.contains(index)).collect()
    }

    fn get_turn(&self, index: &Option<usize>) -> Option<&api::Turn> {
        self.task.turns.get((*index)?)
    }
}
