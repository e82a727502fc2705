//! `/metrics`: who may read it, what it counts, and that Prometheus's own checker accepts it.

use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{Latch, reply_with_call, reply_with_text};
use crate::support::servers;
use crate::support::{ADMIN, APPROVER, Harness, SUBMITTER, TestClient, VIEWER, run_command, wait_until};
use serde_json::json;
use turno_types::api::{Reason, State, Verdict};

const SHOP: &str = r#"
    worker.concurrency = 1
    agents.support.tools = ["refund"]

    [tools.refund]
    description = "Refund an order."
    input_schema = '{ "type": "object" }'
    http = { url = "{tools}/refund" }
"#;

on_both_backends!(metrics_say_how_the_fleet_stands);

#[track_caller]
pub fn get_metric_value(metrics: &str, series: &str) -> f64 {
    let found = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
    found.unwrap_or_else(|| panic!("no {series} in\n{metrics}"))
}

async fn scrape(api: &TestClient) -> String {
    let metrics = api.get("/metrics").await.assert_success().to_text();
    let mut promtool = tokio::process::Command::new(servers::install_program("promtool").join("promtool"));
    promtool.args(["check", "metrics"]);
    run_command(promtool, &metrics).await.assert_exit_code(0);
    assert!(!metrics.contains("teleport"), "a label holds the model's own text");
    metrics
}

async fn metrics_say_how_the_fleet_stands(backend: BackendKind) {
    let latch = Latch::new();
    let held = latch.clone();
    let rig = Harness::builder(backend, SHOP).worker_count(1).start_processes(move |request| {
        match (&*request.get_prompt(), request.get_turn_index()) {
            ("Refund", 0) => reply_with_call("teleport", "{}"),
            ("Refund", 1) => reply_with_call("refund", "{}"),
            _ => reply_with_text("Done.").wait_for_latch(&held),
        }
    });
    let rig = rig.await;
    let (api, viewer) = (rig.create_client(ADMIN), rig.create_client(VIEWER));
    assert_eq!(rig.create_client(SUBMITTER).get("/metrics").await.status, 403);
    assert_eq!(TestClient::new(&rig.get_server().get_url(), "wrong").get("/metrics").await.status, 401);

    let refund = api.submit_task("Refund").await;
    api.wait_for_reason(refund.id, Reason::Approval).await;
    let rows: Vec<_> = (0..5).map(|n| json!({ "prompt": format!("Ticket {n}") })).collect();
    api.post("/v1/batches", json!({ "tasks": rows, "limit": 3 })).await.assert_success();
    wait_until("the one slot to be taken", async || rig.model.list_requests().len() == 3).await;
    api.post("/v1/pause", json!({ "tool": "refund" })).await.assert_success();

    let metrics = scrape(&viewer).await;
    for (series, expected) in [
        (r#"turno_tasks{agent="support",state="waiting",reason="approval"}"#, 1),
        (r#"turno_tasks{agent="support",state="queued",reason=""}"#, 4),
        (r#"turno_tasks{agent="support",state="completed",reason=""}"#, 0),
        ("turno_backlog_tasks", 2),
        ("turno_slots", 1),
        (r#"turno_open_requests{kind="approval"}"#, 1),
        (r#"turno_open_requests{kind="doubt"}"#, 0),
        (r#"turno_calls{tool="(unknown)",outcome="invalid"}"#, 1),
        (r#"turno_tokens{agent="support",kind="output"}"#, 40),
        (r#"turno_stops{reason="paused",tool="refund"}"#, 1),
        (r#"turno_stops{reason="model",tool=""}"#, 0),
    ] {
        assert_eq!(get_metric_value(&metrics, series), f64::from(expected), "{series}");
    }
    let queued = get_metric_value(&metrics, "turno_oldest_queued_task_age_seconds");
    assert!(
        0.0 < queued
            && queued < get_metric_value(&metrics, r#"turno_oldest_open_request_age_seconds{kind="approval"}"#)
    );
    assert_eq!(
        get_metric_value(&metrics, r#"turno_cost_usd{agent="support"}"#),
        f64::from(api.get_task(refund.id).await.cost)
    );

    latch.release();
    api.post("/v1/resume", json!({ "tool": "refund" })).await.assert_success();
    api.decide_review(rig.create_client(APPROVER).wait_for_review(refund.id).await.id, Verdict::Approve).await;
    api.wait_for_state(refund.id, State::Completed).await;
    let (worker, ended) =
        (rig.list_workers()[0].create_client(VIEWER), r#"seconds_count{agent="support",state="completed"} 4"#);
    wait_until("four tasks to end", async || worker.get("/metrics").await.to_text().contains(ended)).await;
    let metrics = scrape(&worker).await;
    for (series, expected) in [
        (r#"turno_call_duration_seconds_count{tool="refund",result="ok"}"#, 1),
        (r#"turno_model_request_duration_seconds_count{agent="support",result="ok"}"#, 6),
        (r#"turno_wait_duration_seconds_count{reason="approval"}"#, 1),
        (r#"turno_model_tokens_total{agent="support",kind="input"}"#, 600),
    ] {
        assert_eq!(get_metric_value(&metrics, series), f64::from(expected), "{series}");
    }
    let metrics = scrape(&viewer).await;
    assert_eq!(
        get_metric_value(&metrics, "turno_backlog_tasks"),
        0.0,
        "rows that their batch holds back are no backlog"
    );
    assert_eq!(get_metric_value(&metrics, "turno_oldest_queued_task_age_seconds"), 0.0);
}
