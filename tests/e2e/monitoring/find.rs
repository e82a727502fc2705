//! Find, and what is reported about archived tasks.

use super::{build_harness, get_page, get_page_text, start_harness};
use crate::e2e::assertions::assert_contains;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, APPROVER, Harness, SUBMITTER, VIEWER};
use serde_json::json;
use turno_types::api::{State, Status, Task, Verdict};
use turno_types::id::TaskId;

on_both_backends!(find_resolves_every_id_within_the_role, counts_and_lists_agree_after_an_archive);

/// Returns the path that Find redirects to, if it does.
pub async fn find_destination(harness: &Harness, user: &str, text: &str) -> Option<String> {
    let response = get_page(harness, user, &format!("/find?q={text}")).await;
    assert!(matches!(response.status, 200 | 303), "{}", response.to_text());
    Some(response.headers.get("location")?.to_str().unwrap().into())
}

/// Returns the short id as the list of tasks shows it.
async fn read_short_id(harness: &Harness, id: TaskId) -> String {
    let page = get_page_text(harness, VIEWER, "/tasks").await;
    let is_short_id = |word: &&str| word.strip_prefix('…').is_some_and(|suffix| id.to_string().ends_with(suffix));
    page.split(' ').find(is_short_id).unwrap().into()
}

async fn find_resolves_every_id_within_the_role(backend: BackendKind) {
    let harness = build_harness(backend);
    start_harness(&harness).await;
    let api = harness.create_client(ADMIN);
    let batch = api.submit_batch(["hello there", "refund row"]).await.id;
    let single = api.submit_task("refund single").await.id;

    for id in [single, batch.get_task_id(2)] {
        let review = api.wait_for_review(id).await;
        let short_id = read_short_id(&harness, id).await;
        let trace_id = api.get_task(id).await.trace_id;
        let traceparent = format!("00-{trace_id}-00f067aa0ba902b7-01");
        for text in [&short_id, &short_id.replace('…', ""), &trace_id, &traceparent] {
            assert_eq!(find_destination(&harness, VIEWER, text).await, Some(format!("/tasks/{id}")), "{text}");
            assert_eq!(find_destination(&harness, SUBMITTER, text).await, None, "{text}");
        }
        for text in [short_id, trace_id, id.to_string(), review.idempotency_key.to_string(), review.id.to_string()] {
            assert_eq!(
                find_destination(&harness, APPROVER, &text).await,
                Some(format!("/inbox/{}", review.id)),
                "{text}"
            );
        }
    }
    assert_eq!(find_destination(&harness, APPROVER, &batch.to_string()).await, Some(format!("/inbox?batch={batch}")));
    let without_review = get_page_text(&harness, APPROVER, &format!("/find?q={}", batch.get_task_id(1))).await;
    assert_contains(&without_review, "No request matches");
    assert!(!without_review.contains("hello there"));

    let keyed_task: Task =
        api.post("/v1/tasks", json!({ "prompt": "refund keyed", "key": "T-1" })).await.assert_success().parse_json();
    let closed_review_id = api.decide_review(api.wait_for_review(keyed_task.id).await.id, Verdict::Reject).await.id;
    assert_eq!(find_destination(&harness, APPROVER, "T-1").await, Some(format!("/inbox/{closed_review_id}")));
    assert_eq!(find_destination(&harness, VIEWER, "T-1").await, Some("/tasks?key=T-1".into()));
}

async fn counts_and_lists_agree_after_an_archive(backend: BackendKind) {
    let harness = build_harness(backend);
    start_harness(&harness).await;
    let api = harness.create_client(SUBMITTER);
    let own_id = api.wait_for_task_end(api.submit_task("mail first").await.id).await.id;
    let foreign_id = harness
        .create_client(ADMIN)
        .wait_for_task_end(harness.create_client(ADMIN).submit_task("mail second").await.id)
        .await
        .id;
    let batch = api.wait_for_batch_end(api.submit_batch(["mail row"]).await.id).await.id;
    let kept_task = api.wait_for_task_end(api.submit_task("mail kept").await.id).await;
    assert!(!get_page_text(&harness, VIEWER, "/tasks").await.contains("archived"));
    harness.run_cli(ADMIN, &["archive", "--before", &kept_task.created_at.to_string()]).await.assert_exit_code(0);

    let status: Status = harness.create_client(VIEWER).get("/v1/status").await.assert_success().parse_json();
    assert_eq!(status.counts[&State::Completed], 1);
    assert_eq!(status.archived, 3);
    assert_eq!(harness.create_client(VIEWER).list_all::<Task>("/v1/tasks?state=completed").await.len(), 1);
    assert_contains(&get_page_text(&harness, VIEWER, "/calls").await, "ok mail 1 ");
    for path in ["/", "/tasks", "/calls", "/find?q=anything"] {
        assert_contains(&get_page_text(&harness, VIEWER, path).await, "3 tasks that ended before");
    }
    assert_contains(&get_page_text(&harness, SUBMITTER, &format!("/tasks?batch={batch}")).await, "have been archived");
    let summary = harness.run_cli(VIEWER, &["status"]).await.assert_exit_code(0).stdout;
    assert_contains(summary.lines().find(|line| line.contains("archived")).unwrap(), "3 tasks");

    let stderr = harness.run_cli(SUBMITTER, &["show", &own_id.to_string()]).await.assert_exit_code(2).stderr;
    assert_contains(&stderr, format!("{own_id} has been archived"));
    // Another user's archived task reads like one that never existed.
    let absent_id = TaskId::from_bytes((u128::from_be_bytes(foreign_id.to_bytes()) ^ 1 << 70).to_be_bytes());
    let get_problem =
        async |id: TaskId| api.get(&format!("/v1/tasks/{id}")).await.to_text().replace(&id.to_string(), "");
    assert_eq!(get_problem(foreign_id).await, get_problem(absent_id).await);
}
