//! Erasure removes customer text, and keeps counts, hashes and deduplication state.

use super::{CONFIG, export_audit_log, find_and_refund, parse_events, run_refund, verify_file, verify_store};
use crate::e2e::assertions::assert_contains;
use crate::support::backends::{BackendKind, get_amqp_url, on_both_backends};
use crate::support::servers::ServiceProcess;
use crate::support::{ADMIN, APPROVER, Harness, SUBMITTER, respond_with};
use serde_json::{Value, json};
use std::path::Path;
use std::process::Command;
use turno_types::api::{Outcome, Removal, State};

on_both_backends!(
    erasure_removes_text_and_keeps_hashes_and_limits,
    batch_keeps_its_counts_and_does_not_retry_erased_tasks
);

fn directory_contains(directory: &Path, text: &str) -> bool {
    let status = Command::new("grep").args(["-rqaF", text]).arg(directory).status().unwrap();
    assert!(matches!(status.code(), Some(0 | 1)));
    status.success()
}

async fn erasure_removes_text_and_keeps_hashes_and_limits(backend: BackendKind) {
    let redis_directory = tempfile::tempdir().unwrap();
    let redis_args = ["--dir", redis_directory.path().to_str().unwrap(), "--rdbcompression", "no"];
    let redis = (backend == BackendKind::Cluster).then(|| ServiceProcess::start_redis(&redis_args));
    let builder = Harness::builder(backend, CONFIG).worker_count(1);
    let harness = if let Some(redis) = &redis { builder.urls(&redis.url, &get_amqp_url()) } else { builder }
        .start_processes(find_and_refund)
        .await;
    let directory = if redis.is_some() { redis_directory.path().into() } else { harness.resolve_path("turno-data") };
    harness.tools.set_script("find", |call| respond_with(&call.body));
    let task_before = run_refund(&harness, "big-canary").await;
    let other_task = run_refund(&harness, "bystander").await;
    let api = harness.create_client(SUBMITTER);
    let id = task_before.id.to_string();
    let open_task = api.submit_task("big-open").await.id;
    harness.create_client(APPROVER).wait_for_review(open_task).await;

    harness.run_cli(SUBMITTER, &["erase", &id]).await.assert_exit_code(2);
    assert_contains(
        &harness.run_cli(ADMIN, &["erase", &id, &open_task.to_string()]).await.assert_exit_code(2).stderr,
        "cannot be erased yet",
    );
    assert!(directory_contains(&directory, "canary"));
    let list_hashes = |file: &str| Vec::from_iter(parse_events(file).iter().map(|line| line["hash"].clone()));
    let earlier_export = export_audit_log(&harness, &["--task", &id]).await;
    for _ in 0..2 {
        harness.run_cli(ADMIN, &["erase", &id, "--reason", "Request 4711"]).await.assert_exit_code(0);
    }
    assert!(
        !directory_contains(&directory, "canary")
            && directory_contains(&directory, "bystander")
            && !harness.read_logs().contains("canary")
    );

    let task_after = api.get_task(task_before.id).await;
    assert_eq!(
        (task_after.state, task_after.removed, task_after.answer.as_ref()),
        (State::Completed, Some(Removal::Erased), None)
    );
    assert_eq!(
        (task_after.cost, task_after.usage, task_after.created_at, task_after.ended_at),
        (task_before.cost, task_before.usage, task_before.created_at, task_before.ended_at)
    );
    assert_eq!((&*task_after.calls[1].tool, task_after.calls[1].outcome), ("refund", Outcome::Ok));
    assert_eq!(task_after.calls[1].approvers, [APPROVER]);
    assert_eq!(api.get_task(other_task.id).await.answer, other_task.answer);

    let file = export_audit_log(&harness, &["--task", &id]).await;
    let erasures: Vec<_> = parse_events(&file).into_iter().filter(|line| line["kind"] == "erased").collect();
    assert!(
        matches!(&erasures[..], [erasure] if erasure["actor"] == ADMIN && erasure["content"]["reason"] == "Request 4711")
    );
    assert!(
        !file.contains("canary") && list_hashes(&earlier_export).iter().all(|hash| list_hashes(&file).contains(hash))
    );
    verify_file(&harness, &file).await.assert_exit_code(0);
    verify_store(&harness).await.assert_exit_code(0);

    assert_eq!(api.post(&format!("/v1/tasks/{id}/reply"), json!({ "text": "More" })).await.status, 409);
    assert_contains(
        &api.post("/v1/tasks", json!({ "prompt": "x", "key": "big-canary" })).await.to_text(),
        "has been erased",
    );
    let resubmitted = api.submit_task("big-canary").await.id;
    assert_contains(api.wait_for_task_end(resubmitted).await.calls[1].result.as_ref().unwrap(), "only once");
    // The erased task's refund still counts towards the limit of 3 per hour.
    assert_eq!(run_refund(&harness, "third").await.calls[1].outcome, Outcome::Ok);
    assert_eq!(run_refund(&harness, "fourth").await.calls[1].outcome, Outcome::Denied);
}

async fn batch_keeps_its_counts_and_does_not_retry_erased_tasks(backend: BackendKind) {
    let harness = Harness::builder(backend, &format!("agents.support.max_turns = 1\n{CONFIG}"))
        .worker_count(1)
        .start_processes(find_and_refund)
        .await;
    let api = harness.create_client(SUBMITTER);
    let id = api.submit_batch(["fails", "hello"]).await.id;
    let get_batch_and_cost = async || {
        (
            json!(api.wait_for_batch_end(id).await),
            harness.create_client(ADMIN).get("/v1/status").await.parse_json::<Value>()["cost"].take(),
        )
    };
    let mut before = get_batch_and_cost().await;
    assert_eq!(before.0["counts"]["failed"], 1);
    harness
        .run_cli(ADMIN, &["erase", &id.get_task_id(1).to_string(), &id.get_task_id(2).to_string()])
        .await
        .assert_exit_code(0);
    api.post(&format!("/v1/batches/{id}/retry"), json!({})).await.assert_success();
    assert_eq!(api.post(&format!("/v1/tasks/{}/retry", id.get_task_id(1)), json!({})).await.status, 409);
    before.0["version"] = 1.into();
    assert_eq!(get_batch_and_cost().await, before);
    assert_contains(
        &harness.run_cli(SUBMITTER, &["results", &id.to_string()]).await.assert_exit_code(0).stdout,
        "failed,max_turns,(erased)",
    );
}
