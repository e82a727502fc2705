//! Routes about tasks.

use super::{DispatcherState, JsonBody, JsonResult, PathParams, QueryParams};
use crate::auth::Caller;
use crate::services::{RequestContext, Result};
use axum::Json;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::StreamExt;
use turno_types::api::{Control, ControlOptions, ManualCall, NewTask, Page, Reply, Task, TaskFilter, TaskUpdate};
use turno_types::id::TaskId;

/// Submit one task
#[utoipa::path(post, path = "/v1/tasks", operation_id = "submit_task", request_body = NewTask, responses((status = 200, body = Task)))]
pub async fn submit_task(
    dispatcher: DispatcherState,
    context: RequestContext,
    JsonBody(new): JsonBody<NewTask>,
) -> JsonResult<Task> {
    dispatcher.tasks.submit_task(&context, new).await.map(Json)
}

/// List tasks, newest first
#[utoipa::path(get, path = "/v1/tasks", operation_id = "list_tasks", params(TaskFilter), responses((status = 200, body = Page<Task>)))]
pub async fn list_tasks(
    dispatcher: DispatcherState,
    caller: Caller,
    QueryParams(filter): QueryParams<TaskFilter>,
) -> JsonResult<Page<Task>> {
    dispatcher.search.list_tasks(&caller, &filter).await.map(Json)
}

/// Get a task
#[utoipa::path(get, path = "/v1/tasks/{id}", operation_id = "get_task", params(("id" = TaskId, Path)), responses((status = 200, body = Task)))]
pub async fn get_task(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<TaskId>,
) -> JsonResult<Task> {
    dispatcher.tasks.get_task(&caller, id).await.map(Json)
}

/// Follow a task
///
/// Server-sent events named `journal`, `text` and `task`, until the task is final. `Last-Event-ID` is honoured.
#[utoipa::path(
    get, path = "/v1/tasks/{id}/events", operation_id = "follow_task", params(("id" = TaskId, Path)),
    responses((status = 200, content_type = "text/event-stream", body = String))
)]
pub async fn stream_task_events(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<TaskId>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let last_seq: Option<u32> = headers.get("last-event-id").and_then(|value| value.to_str().ok()?.parse().ok());
    let events = dispatcher
        .tasks
        .stream_task_updates(&caller, id, last_seq.map_or(0, |last_seq| last_seq.saturating_add(1)))
        .await?
        .map(|update| match update {
            TaskUpdate::Journal(entry) => Event::default().event("journal").id(entry.seq.to_string()).json_data(entry),
            TaskUpdate::Text(text) => Event::default().event("text").json_data(text),
            TaskUpdate::Task(task) => Event::default().event("task").json_data(task),
        });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()))
}

/// Continue a finished task's conversation
#[utoipa::path(
    post, path = "/v1/tasks/{id}/reply", operation_id = "reply", params(("id" = TaskId, Path)), request_body = Reply,
    responses((status = 200, body = Task))
)]
pub async fn reply_to_task(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams(id): PathParams<TaskId>,
    JsonBody(reply): JsonBody<Reply>,
) -> JsonResult<Task> {
    dispatcher.tasks.reply_to_task(&caller, id, reply).await.map(Json)
}

/// Pause, resume, cancel or retry a task
#[utoipa::path(
    post, path = "/v1/tasks/{id}/{order}", operation_id = "control_task",
    params(("id" = TaskId, Path), ("order" = inline(Control), Path)), request_body = Option<ControlOptions>,
    responses((status = 200, body = Task))
)]
pub async fn control_task(
    dispatcher: DispatcherState,
    caller: Caller,
    PathParams((id, control)): PathParams<(TaskId, Control)>,
    JsonBody(options): JsonBody<ControlOptions>,
) -> JsonResult<Task> {
    dispatcher.tasks.control_task(&caller, id, control, options).await.map(Json)
}

/// Call one tool directly
///
/// Rules, approvals and limits apply, and the call is audited.
#[utoipa::path(
    post, path = "/v1/tools/{name}/call", operation_id = "call_by_hand", params(("name" = String, Path)), request_body = ManualCall,
    responses((status = 200, body = Task))
)]
pub async fn submit_manual_call(
    dispatcher: DispatcherState,
    context: RequestContext,
    PathParams(name): PathParams<String>,
    JsonBody(call): JsonBody<ManualCall>,
) -> JsonResult<Task> {
    dispatcher.tasks.submit_manual_call(&context, &name, call.input).await.map(Json)
}
