//! A backup restores to either back end, and a restored store repeats no write.

use super::{
    CONFIG, apply_writes, export_audit_log, find_and_refund, parse_events, run_refund, start_harness,
    stop_and_open_store, verify_store,
};
use crate::e2e::assertions::assert_contains;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::Latch;
use crate::support::{ADMIN, APPROVER, Harness, SUBMITTER, VIEWER, respond_with};
use serde_json::json;
use sha2::{Digest, Sha256};
use std::os::unix::fs::PermissionsExt;
use turno_dispatcher::audit::wire::RestoreResponse;
use turno_store::Write;
use turno_types::api::{Outcome, ReviewKind, State, Task, Verdict};

on_both_backends!(backup_restores_to_the_other_back_end, restore_rolls_back_and_an_interrupted_one_can_be_repeated);

async fn backup_restores_to_the_other_back_end(backend: BackendKind) {
    let source = start_harness(backend).await;
    let api = source.create_client(SUBMITTER);
    let approver = source.create_client(APPROVER);
    let completed_task = run_refund(&source, "done").await;
    let unreleased_latch = Latch::new();
    source.tools.set_response("refund", respond_with("{}").wait_for_latch(&unreleased_latch));
    let sent_id = api.submit_task("sent").await.id;
    source.tools.wait_for_calls("refund", 2).await;
    let approved_id = api.submit_task("big-approved").await.id;
    let undecided_id = api.submit_task("big-asking").await.id;
    let review_id = approver.wait_for_review(approved_id).await.id;
    approver.wait_for_review(undecided_id).await;
    source.create_client(ADMIN).post("/v1/pause", json!({ "tool": "refund" })).await.assert_success();
    approver.decide_review(review_id, Verdict::Approve).await;
    source.run_cli(VIEWER, &["backup", "copy"]).await.assert_exit_code(2);
    source.run_cli(ADMIN, &["backup", "copy"]).await.assert_exit_code(0);
    assert_eq!(source.resolve_path("copy").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_contains(&source.run_cli(ADMIN, &["restore", "copy"]).await.assert_exit_code(2).stderr, "not empty");
    source.kill_all();

    let target_backend = if backend == BackendKind::Cluster { BackendKind::Embedded } else { BackendKind::Cluster };
    let config = format!("audit.key_file = {:?}\n{CONFIG}", source.resolve_path("turno-data/audit-key"));
    let target = Harness::builder(target_backend, &config).worker_count(1).start_processes(find_and_refund).await;
    let backup = std::fs::read(source.resolve_path("copy")).unwrap();
    let mut damaged = backup.clone();
    damaged[backup.len() / 2] ^= 1;
    for (bytes, expected_error) in [
        (&backup[..backup.len() - 1], "cut off"),
        (&backup[..20], "cut off"),
        (&damaged, "damaged"),
        (CONFIG.as_bytes(), "not a backup"),
    ] {
        target.write_file("copy", bytes);
        assert_contains(&target.run_cli(ADMIN, &["restore", "copy"]).await.assert_exit_code(2).stderr, expected_error);
    }
    target.write_file("copy", backup);
    let restored: RestoreResponse =
        target.run_cli(ADMIN, &["restore", "copy", "--json"]).await.assert_exit_code(0).parse_json();
    assert_eq!((restored.open, restored.doubts, restored.problem), (3, 2, None));
    assert_contains(
        &target.create_client(VIEWER).get("/v1/status").await.to_text(),
        "does not know what happened since",
    );
    let api = target.create_client(SUBMITTER);
    let approver = target.create_client(APPROVER);
    assert_eq!(json!(api.get_task(completed_task.id).await), json!(completed_task));
    verify_store(&target).await.assert_exit_code(0);

    for args in [&["resume", "--all"][..], &["resume", "--tool", "refund"]] {
        target.run_cli(ADMIN, args).await.assert_exit_code(0);
    }
    assert_eq!(
        api.post("/v1/tasks", json!({ "prompt": "done", "key": "done" })).await.parse_json::<Task>().id,
        completed_task.id
    );
    assert_contains(
        api.wait_for_task_end(api.submit_task("done").await.id).await.calls[1].result.as_ref().unwrap(),
        "only once",
    );
    assert_contains(&approver.wait_for_review(undecided_id).await.why, "may have run");
    assert_eq!(approver.wait_for_review(sent_id).await.kind, ReviewKind::Doubt);
    let in_doubt_review = approver.wait_for_review(approved_id).await;
    assert_eq!((in_doubt_review.kind, target.tools.list_calls("refund").len()), (ReviewKind::Doubt, 0));
    assert_contains(
        api.wait_for_task_end(api.submit_task("big-approved").await.id).await.calls[1].result.as_ref().unwrap(),
        "only once",
    );
    approver.decide_review(in_doubt_review.id, Verdict::Retry).await;
    assert_eq!(api.wait_for_state(approved_id, State::Completed).await.calls[1].outcome, Outcome::Ok);
    // The backup includes 2 of the 3 refunds that the hourly rate limit allows.
    assert_eq!(run_refund(&target, "fourth").await.calls[1].outcome, Outcome::Denied);
}

async fn restore_rolls_back_and_an_interrupted_one_can_be_repeated(backend: BackendKind) {
    let harness = start_harness(backend).await;
    let kept_id = run_refund(&harness, "kept").await.id;
    harness.run_cli(ADMIN, &["backup", "copy"]).await.assert_exit_code(0);
    let lost_id = run_refund(&harness, "lost").await.id;
    drop(stop_and_open_store(&harness).await);

    // Deletes the store, but keeps the audit key and the checkpoint high-water mark.
    for file in ["store.sqlite", "store.sqlite-wal", "store.sqlite-shm"]
        .into_iter()
        .filter(|_| backend == BackendKind::Embedded)
    {
        _ = std::fs::remove_file(harness.resolve_path("turno-data").join(file));
    }
    if backend == BackendKind::Cluster {
        crate::support::cleanup::remove_namespace(&harness.namespace);
    }
    harness.start_all().await;
    let store = stop_and_open_store(&harness).await;
    let sha256 = Sha256::digest(std::fs::read(harness.resolve_path("copy")).unwrap());
    let restore_marker = json!({ "sha256": hex::encode(sha256), "attempt": 0, "is_loaded": false }).to_string().into();
    let partial_append = Write::Append { log: kept_id.to_log_id(), offset: 0, entries: vec!["half".into()] };
    apply_writes(&*store, vec![Write::Set { key: "restoring".into(), value: Some(restore_marker) }, partial_append])
        .await;
    drop(store);

    harness.start_all().await;
    assert_contains(
        &harness.create_client(SUBMITTER).post("/v1/tasks", json!({ "prompt": "early" })).await.to_text(),
        "was interrupted",
    );
    let decision_path = format!("/v1/approvals/{}_1/decision", kept_id.to_string().replace("task", "request"));
    for (path, body) in [("/v1/pause", json!({})), (&decision_path, json!({ "verdict": "approve" }))] {
        assert_contains(&harness.create_client(ADMIN).post(path, body).await.to_text(), "was interrupted");
    }
    assert_contains(&harness.run_cli(ADMIN, &["restore", "copy"]).await.assert_exit_code(0).stdout, "paused");
    assert_eq!(harness.create_client(SUBMITTER).get_task(kept_id).await.state, State::Completed);
    assert_eq!(harness.create_client(SUBMITTER).get(&format!("/v1/tasks/{lost_id}")).await.status, 404);
    harness.restart_all().await;
    verify_store(&harness).await.assert_exit_code(0);
    assert!(
        parse_events(&export_audit_log(&harness, &["--person", ADMIN]).await)
            .iter()
            .any(|line| line["kind"] == "restored")
    );
}
