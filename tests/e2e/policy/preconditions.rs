//! A repeated or stale command changes nothing.

use super::*;
use crate::support::backends::on_both_backends;
use serde_json::json;

on_both_backends!(task_command_honours_key_and_version, cluster_pause_honours_key_and_version);

const POLICIES: &str = "tools.refund.approval = 'always'";

async fn task_command_honours_key_and_version(backend: BackendKind) {
    let harness = start_harness(backend, POLICIES).await;
    let api = harness.create_client(ADMIN);
    let id = run_until_review(&harness, "refund").await.task;
    let send_command = async |command: &str, body| api.post(&format!("/v1/tasks/{id}/{command}"), body).await;
    let cancelled: Task =
        send_command("cancel", json!({ "key": "first", "if_version": 0 })).await.assert_success().parse_json();

    send_command("retry", json!({})).await.assert_success();
    let repeated: Task =
        send_command("cancel", json!({ "key": "first", "if_version": 0 })).await.assert_success().parse_json();
    assert_ne!(repeated.state, State::Cancelled);

    send_command("cancel", json!({})).await.assert_success();
    assert_eq!(send_command("retry", json!({ "if_version": cancelled.version })).await.status, 409);
    assert_eq!(send_command("reply", json!({ "text": "Hello", "if_version": cancelled.version })).await.status, 409);
    assert_eq!(api.get_task(id).await.state, State::Cancelled);
}

async fn cluster_pause_honours_key_and_version(backend: BackendKind) {
    let harness = start_harness(backend, POLICIES).await;
    let api = harness.create_client(ADMIN);
    api.post("/v1/pause", json!({ "reason": "Deploying" })).await.assert_success();
    let seen_version = api.get_status().await.version;
    api.post("/v1/pause", json!({ "reason": "Fraud alert" })).await.assert_success();
    assert_eq!(api.post("/v1/resume", json!({ "if_version": seen_version })).await.status, 409);
    let detail = api.get_status().await.stops.remove(0).detail;
    assert!(detail.contains("Deploying") && detail.contains("Fraud alert"), "{detail}");

    api.post("/v1/resume", json!({ "key": "first" })).await.assert_success();
    api.post("/v1/pause", json!({})).await.assert_success();
    api.post("/v1/resume", json!({ "key": "first" })).await.assert_success();
    assert_eq!(api.get_status().await.stops.len(), 1);
}
