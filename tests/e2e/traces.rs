//! Spans and logs: their content, that no span is lost, and that they contain no customer text by default.

use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::collector::{MockCollector, Span, convert_attributes};
use crate::support::mock_api::{LoopbackServer, reply_with_call, reply_with_error, reply_with_text, script_turns};
use crate::support::{
    ADMIN, APPROVER, Harness, HarnessBuilder, SUBMITTER, TestClient, VIEWER, respond_with, run_command, wait_until,
};
use bytes::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use prost::Message;
use reqwest::Method;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use turno_types::api::{Reason, State, Task, Verdict};

const CONFIG: &str = r#"
    agents.support.tools = ["find", "mail", "refund"]

    [tools.find]
    description = "Find a customer."
    input_schema = '{ "type": "object", "properties": { "n": { "type": "integer" } } }'
    effect = "read"
    allow = "!has(input.secret)"
    http = { url = "{tools}/find" }

    [tools.mail]
    description = "Send an email."
    input_schema = '{ "type": "object" }'
    approval = "never"
    allow_duplicates = true
    rate_limit = [{ calls = 1, per = "1s", by = "task.id" }]
    http = { url = "{tools}/mail" }

    [tools.refund]
    description = "Refund an order."
    input_schema = '{ "type": "object" }'
    http = { url = "{tools}/refund" }
"#;

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

on_both_backends!(
    task_is_one_trace,
    no_span_is_lost_to_an_outage_or_a_crash,
    rejected_span_blocks_no_other,
    customer_text_is_exported_only_if_enabled,
);

fn configure_tracing(backend: BackendKind, config: &str, collector: &MockCollector) -> HarnessBuilder {
    Harness::builder(backend, config).env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.get_url())
}

fn list_attribute_values(spans: &[Span], key: &str) -> Vec<Value> {
    spans.iter().map(|span| convert_attributes(&span.attributes)[key].clone()).collect()
}

async fn wait_for_metric(harness: &Harness, prefix: &str) {
    let has_line = async || {
        harness.create_client(VIEWER).get("/metrics").await.to_text().lines().any(|line| line.starts_with(prefix))
    };
    wait_until(prefix, has_line).await;
}

async fn task_is_one_trace(backend: BackendKind) {
    let collector = MockCollector::start_server();
    let script = [
        reply_with_call("find", "{}")
            .call("teleport", "{}")
            .call("find", r#"{"n":"x"}"#)
            .call("find", r#"{"secret":1}"#),
        reply_with_call("refund", "{}").call("mail", "{}"),
        reply_with_call("refund", r#"{"amount":5}"#),
        reply_with_call("mail", "{}").call("mail", "{}"),
        reply_with_text("Done."),
    ];
    let builder = configure_tracing(backend, CONFIG, &collector).env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b");
    let harness = builder.env("OTEL_RESOURCE_ATTRIBUTES", "region=eu").start_processes(script_turns(script)).await;
    let api = harness.create_client(SUBMITTER);
    let approver = harness.create_client(APPROVER);
    let submission = api.build_request(Method::POST, "/v1/tasks").header("traceparent", TRACEPARENT);
    let id = TestClient::send_request(submission.json(&json!({ "prompt": "Go" })))
        .await
        .unwrap()
        .assert_success()
        .parse_json::<Task>()
        .id;

    let first = approver.wait_for_review(id).await;
    collector.wait_for_spans(id, "execute_tool", 4).await;
    api.wait_for_reason(id, Reason::Approval).await;
    harness.restart_all().await;
    approver.decide_review(first.id, Verdict::Reject).await;
    approver.decide_review(approver.wait_for_review(id).await.id, Verdict::Approve).await;
    let task = api.wait_for_state(id, State::Completed).await;
    let root = collector.wait_for_spans(id, "invoke_agent support", 1).await.remove(0);
    assert_eq!(hex::encode(&root.trace_id), task.trace_id);
    assert_eq!(
        format!("00-{}-{}-01", hex::encode(&root.links[0].trace_id), hex::encode(&root.links[0].span_id)),
        TRACEPARENT
    );
    assert_eq!(convert_attributes(&root.attributes)["turno.run.cost_usd"], f64::from(task.cost));

    let mut calls = collector.wait_for_spans(id, "execute_tool", 9).await;
    calls.sort_by_key(|span| convert_attributes(&span.attributes)["turno.call.id"].to_string());
    let outcomes = ["ok", "invalid", "invalid", "denied", "rejected", "skipped", "ok", "ok", "ok"];
    assert_eq!(list_attribute_values(&calls, "turno.call.outcome"), outcomes);
    assert_eq!(calls[1].name, "execute_tool (unknown)");
    assert_eq!(list_attribute_values(&calls, "turno.call.approvers")[6], json!([APPROVER]));
    let traceparent = format!("00-{}-{}-01", task.trace_id, hex::encode(&calls[6].span_id));
    assert_eq!(harness.tools.list_calls("refund")[0].get_header("traceparent"), Some(&*traceparent));

    let approvals = collector.wait_for_spans(id, "wait approval", 2).await;
    assert_eq!(list_attribute_values(&approvals, "turno.request.verdict"), ["reject", "approve"]);
    assert_eq!(approvals[1].parent_span_id, calls[6].span_id);
    assert_eq!(
        list_attribute_values(&collector.wait_for_spans(id, "chat claude-", 5).await, "gen_ai.usage.input_tokens"),
        [100; 5]
    );
    assert_eq!(collector.wait_for_spans(id, "wait rate_limit", 1).await[0].parent_span_id, calls[8].span_id);
    let system = if backend == BackendKind::Cluster { json!("rabbitmq") } else { Value::Null };
    assert_eq!(
        list_attribute_values(&collector.wait_for_spans(id, "wait queue", 1).await, "messaging.system")[0],
        system
    );

    api.post(&format!("/v1/tasks/{id}/reply"), json!({ "text": "Thanks" })).await.assert_success();
    let runs = collector.wait_for_spans(id, "invoke_agent", 2).await;
    assert_eq!((&runs[0], &runs[1].parent_span_id), (&root, &root.span_id));
    let spans = collector.list_spans(id);
    let ids: BTreeSet<_> = spans.iter().map(|span| &span.span_id).collect();
    assert_eq!(Vec::from_iter(spans.iter().filter(|span| !ids.contains(&span.parent_span_id))), [&root]);
    assert_eq!(collector.get_headers()["x-team"], "a b");
    assert_eq!([&collector.get_resource()["service.name"], &collector.get_resource()["region"]], ["turno", "eu"]);
}

async fn no_span_is_lost_to_an_outage_or_a_crash(backend: BackendKind) {
    let collector = MockCollector::start_server();
    collector.set_script(|_| 503);
    let harness = configure_tracing(backend, CONFIG, &collector)
        .dispatcher_count(2)
        .start_processes(script_turns([reply_with_call("find", "{}"), reply_with_text("Done.")]))
        .await;
    let batch = harness.create_client(ADMIN).submit_batch((0..150).map(|number| format!("Ticket {number}"))).await;
    harness.create_client(ADMIN).wait_for_batch_end(batch.id).await;
    wait_for_metric(&harness, r#"turno_feed_held_up{reader="spans"} 1"#).await;
    for dispatcher in harness.list_dispatchers() {
        let metrics = dispatcher.create_client(VIEWER).get("/metrics").await.to_text();
        assert!(crate::e2e::metrics::get_metric_value(&metrics, r#"turno_feed_lag_seconds{reader="spans"}"#) > 0.0);
    }

    harness.kill_all();
    collector.set_script(|_| 200);
    harness.start_all().await;
    for task in (1..=150).map(|row| batch.id.get_task_id(row)) {
        for (name, count) in [("invoke_agent", 1), ("chat", 2), ("execute_tool find", 1)] {
            assert_eq!(collector.wait_for_spans(task, name, count).await.len(), count);
        }
    }
    wait_for_metric(&harness, r#"turno_feed_held_up{reader="spans"} 0"#).await;
}

async fn rejected_span_blocks_no_other(backend: BackendKind) {
    let collector = MockCollector::start_server();
    // A misconfigured proxy rejects every request with 400. No span may be dropped for that.
    collector.set_script(|_| 400);
    let harness = configure_tracing(backend, CONFIG, &collector)
        .start_processes(script_turns([reply_with_call("find", "{}"), reply_with_text("Done.")]))
        .await;
    let id = harness.create_client(SUBMITTER).submit_task("Go").await.id;
    harness.create_client(SUBMITTER).wait_for_state(id, State::Completed).await;
    wait_for_metric(&harness, r#"turno_feed_held_up{reader="spans"} 1"#).await;

    collector.set_script(|spans| match spans {
        [_, _, _, ..] => 413,
        _ if spans.iter().any(|span| span.name == "execute_tool find") => 400,
        _ => 200,
    });
    for (name, count) in [("invoke_agent", 1), ("chat", 2), ("wait queue", 1)] {
        collector.wait_for_spans(id, name, count).await;
    }
    wait_for_metric(&harness, "turno_refused_spans_total 1").await;
}

#[tokio::test]
async fn spans_rejected_in_a_partial_success_are_counted_and_not_resent() {
    let received_count = Arc::new(AtomicUsize::new(0));
    let counter = received_count.clone();
    let reject_chat_spans = async move |body: Bytes| {
        let request = ExportTraceServiceRequest::decode(body).unwrap();
        let spans = request.resource_spans.iter().flat_map(|part| &part.scope_spans).flat_map(|scope| &scope.spans);
        let chat_count = spans.filter(|span| span.name.starts_with("chat")).count();
        counter.fetch_add(chat_count, Ordering::Relaxed);
        let partial_success =
            ExportTracePartialSuccess { rejected_spans: chat_count as i64, error_message: "over quota".into() };
        ExportTraceServiceResponse { partial_success: Some(partial_success) }.encode_to_vec()
    };
    let collector =
        LoopbackServer::serve_routes(axum::Router::new().route("/v1/traces", axum::routing::post(reject_chat_spans)));
    let builder = Harness::builder(BackendKind::Embedded, CONFIG).env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
    let harness =
        builder.start_processes(script_turns([reply_with_call("find", "{}"), reply_with_text("Done.")])).await;
    harness.create_client(SUBMITTER).submit_task("Go").await;

    wait_for_metric(&harness, "turno_refused_spans_total 2").await;
    assert_eq!(received_count.load(Ordering::Relaxed), 2);
    assert!(harness.read_logs().contains("in a partial success: over quota"));
}

async fn customer_text_is_exported_only_if_enabled(backend: BackendKind) {
    for content in [false, true] {
        let collector = MockCollector::start_server();
        let has_failed = AtomicBool::new(false);
        let config = format!("telemetry.content = {content}\n{CONFIG}");
        let builder =
            configure_tracing(backend, &config, &collector).env("TURNO_LOG", "trace").env("TURNO_LOG_FORMAT", "json");
        let harness = builder.worker_count(1).start_processes(move |request| match request.get_turn_index() {
            0 if !has_failed.swap(true, Ordering::Relaxed) => {
                reply_with_error(401, "authentication_error", "canary-outage")
            }
            0 => reply_with_text("canary-text").call("canary-tool", "{}").call("find", r#"{"a":"canary-input"}"#),
            1 => reply_with_call("find", r#"{"n":"canary-invalid"}"#).call("find", "{}").call("refund", "{}"),
            _ => reply_with_error(400, "invalid_request_error", "canary-model"),
        });
        let harness = harness.await;
        harness.tools.set_script("find", |call| match call.call_index {
            0 => respond_with("canary-result"),
            _ => respond_with("canary-fault").status(404),
        });
        let api = harness.create_client(ADMIN);
        let task: Task =
            api.post("/v1/tasks", json!({ "prompt": "canary-prompt", "key": "canary-key" })).await.parse_json();
        let rejection = json!({ "verdict": "reject", "reason": "canary-reason" });
        api.try_decide_review(api.wait_for_review(task.id).await.id, rejection).await.assert_success();
        api.wait_for_state(task.id, State::Failed).await;
        collector.wait_for_spans(task.id, "invoke_agent", 1).await;

        let spans = format!("{:?}", collector.list_spans(task.id));
        let logs = harness.read_logs();
        for source in "outage text tool input invalid model result fault prompt key reason".split(' ') {
            assert_eq!(spans.contains(&format!("canary-{source}")), content, "{source} in {spans}");
        }
        for secret in ["canary", crate::support::mock_api::MOCK_API_KEY, &crate::support::get_token(ADMIN)] {
            assert_eq!(logs.lines().find(|line| line.contains(secret)), None);
        }
        let lines: Vec<Value> = logs.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
        for (message, level, key, value) in
            [("task decided", "INFO", "by", ADMIN), ("task failed", "WARN", "reason", "model_error")]
        {
            let line = lines.iter().find(|line| line["message"] == message).expect(message);
            let expected = [level, value, &task.id.to_string(), &task.trace_id];
            assert_eq!([&line["level"], &line[key], &line["task"], &line["trace_id"]], expected);
        }
    }
}

#[tokio::test]
async fn command_exports_its_spans_before_it_exits() {
    let collector = MockCollector::start_server();
    let builder = configure_tracing(BackendKind::Embedded, CONFIG, &collector).env("OTEL_SERVICE_NAME", "desk");
    let harness = builder.env("TRACEPARENT", TRACEPARENT).build(script_turns([reply_with_text("Done.")]));
    let task: Task = harness.run_cli(ADMIN, &["run", "--json", "Go"]).await.assert_exit_code(0).parse_json();
    let root = collector.list_spans(task.id).into_iter().find(|span| span.name == "invoke_agent support").unwrap();
    assert!(TRACEPARENT.contains(&hex::encode(&root.links[0].span_id)));
    assert_eq!(collector.get_resource()["service.name"], "desk");
}

#[tokio::test]
async fn command_without_a_collector_leaves_the_feed_to_the_server() {
    let collector = MockCollector::start_server();
    let harness = configure_tracing(BackendKind::Embedded, CONFIG, &collector)
        .start_processes(script_turns([reply_with_text("Done.")]))
        .await;
    collector.set_script(|_| 503);
    let first = harness.create_client(ADMIN).submit_task("Go").await;
    wait_for_metric(&harness, r#"turno_feed_held_up{reader="spans"} 1"#).await;
    harness.kill_all();

    // The delay keeps the command running long enough for several feed trims.
    harness.model.set_script(|_| reply_with_text("Done.").delay(std::time::Duration::from_millis(2500)));
    let mut command = harness.build_command(ADMIN, &["run", "--json", "Go on"]);
    command.env_remove("OTEL_EXPORTER_OTLP_ENDPOINT");
    let second: Task = run_command(command, "").await.assert_exit_code(0).parse_json();

    collector.set_script(|_| 200);
    harness.start_all().await;
    for task in [first.id, second.id] {
        collector.wait_for_spans(task, "wait queue", 1).await;
        collector.wait_for_spans(task, "invoke_agent", 1).await;
    }
}

#[tokio::test]
async fn standard_otel_variables_are_applied_or_rejected() {
    let collector = MockCollector::start_server();
    let harness =
        configure_tracing(BackendKind::Embedded, CONFIG, &collector).build(script_turns([reply_with_text("Done.")]));
    let run_with = async |name: &str, value: &str| {
        let mut command = harness.build_command(ADMIN, &["run", "--json", "Go"]);
        command.env(name, value);
        run_command(command, "").await
    };
    for (name, value) in [("OTEL_SDK_DISABLED", "TRUE"), ("OTEL_TRACES_EXPORTER", "none")] {
        run_with(name, value).await.assert_exit_code(0);
        assert!(collector.get_headers().is_empty(), "{name}");
    }
    let invalid_variables = [
        ("PROTOCOL", "grpc"),
        ("TRACES_ENDPOINT", collector.get_url().trim_start_matches("http://")),
        ("TIMEOUT", "5s"),
    ];
    for (name, value) in invalid_variables.map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value)) {
        assert!(run_with(&name, value).await.assert_exit_code(2).stderr.contains(&name));
    }
}
