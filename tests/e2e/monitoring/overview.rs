//! Health, unsuccessful calls, latency, and unknown query parameters.

use super::seed::{build_reopened_task, save_tasks};
use super::{build_harness, get_page, get_page_text, start_harness, wait_for_page_text};
use crate::e2e::assertions::assert_contains;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, SUBMITTER, VIEWER, respond_with};
use serde_json::json;

on_both_backends!(health_shows_recent_error_rates, time_spent_finished_is_neither_latency_nor_waiting);

async fn health_shows_recent_error_rates(backend: BackendKind) {
    let harness = build_harness(backend);
    harness.tools.set_response("mail", respond_with("no such mailbox").status(422));
    start_harness(&harness).await;
    let idle = get_page_text(&harness, VIEWER, "/").await;
    assert_contains(&idle, "Model No requests in the last hour idle Tools No calls in the last hour idle");

    // One failure is too few for an outage.
    let api = harness.create_client(SUBMITTER);
    api.wait_for_task_end(api.submit_task("invalid request").await.id).await;
    wait_for_page_text(&harness, "/", "Model 1 of 1 request failed in the last hour failing").await;

    // These tasks complete, although their calls fail.
    api.wait_for_batch_end(api.submit_batch(["mail a", "mail b", "mail c"]).await.id).await;
    let expected = "Model 1 of 7 requests failed in the last hour degraded \
                    mail 3 of 3 attempts failed in the last hour failing";
    let overview = wait_for_page_text(&harness, "/", expected).await;
    assert_contains(&overview, "3 unsuccessful Calls in the last hour");
    assert_contains(&overview, "In all mail error 3 3");

    harness.restart_all().await;
    assert_contains(&get_page_text(&harness, VIEWER, "/").await, expected);
    harness.create_client(ADMIN).post("/v1/pause", json!({ "tool": "refund" })).await.assert_success();
    wait_for_page_text(&harness, "/", "refund No attempts in the last hour paused").await;
}

async fn time_spent_finished_is_neither_latency_nor_waiting(backend: BackendKind) {
    let harness = build_harness(backend);
    let task = build_reopened_task();
    let id = task.id;
    save_tasks(&harness, &[task]).await;
    start_harness(&harness).await;

    assert_contains(&get_page_text(&harness, VIEWER, "/").await, "Latency ≈ 2.9 s");
    let page = get_page_text(&harness, VIEWER, &format!("/tasks/{id}")).await;
    assert_contains(&page, "In all 3.0 s At work 3.0 s Waiting 0.0 ms Finished, until reopened 30 days");

    harness.create_client(ADMIN).post("/v1/erase", json!({ "tasks": [id] })).await.assert_success();
    assert_contains(&get_page_text(&harness, VIEWER, "/").await, "Latency ≈ 2.9 s");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn pages_ignore_unknown_query_parameters() {
    let harness = build_harness(BackendKind::Embedded);
    start_harness(&harness).await;
    let api = harness.create_client(ADMIN);
    let batch = api.submit_batch(["refund me"]).await.id;
    let review = api.wait_for_review(batch.get_task_id(1)).await;
    let item_paths = [format!("/inbox/{}", review.id), format!("/tasks/{}", review.task), format!("/batches/{batch}")];
    let list_paths = ["/", "/inbox", "/tasks", "/calls", "/batches", "/batches/new", "/find"].map(String::from);
    for path in list_paths.iter().chain(&item_paths) {
        assert_eq!(get_page(&harness, ADMIN, &format!("{path}?utm_source=mail")).await.status, 200, "{path}");
    }
    assert_contains(&get_page_text(&harness, ADMIN, "/tasks?utm_source=mail&state=failed").await, "No task matches");
    assert_contains(&get_page_text(&harness, ADMIN, "/tasks?utm_source=mail").await, "Failed 0");
    // In a script, a misspelled filter must not select every task.
    assert_eq!(api.get("/v1/tasks?stat=failed").await.status, 400);
}
