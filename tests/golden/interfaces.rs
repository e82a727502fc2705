//! The OpenAPI document, the configuration schema, and the names of metrics and spans.

use super::assert_matches_golden;
use crate::support::backends::BackendKind;
use crate::support::collector::MockCollector;
use crate::support::mock_api::{reply_with_call, reply_with_text, script_turns};
use crate::support::{ADMIN, Harness, respond_with, wait_until};
use serde_json::Value;
use std::collections::BTreeSet;
use turno_types::api::{State, Verdict};

const CONFIG: &str = r#"
    agents.support.tools = ["find", "refund"]
    tools.find = { effect = "read", http.url = "{tools}/find" }
    tools.refund = { http.url = "{tools}/refund" }
"#;

/// Lists each leaf of `value` with its path, without prose. A reference shows as the digest of what it refers to, so
/// that the names of internal types do not matter.
fn flatten_schema(root: &Value, value: &Value, path: &str, lines: &mut BTreeSet<String>) {
    match value {
        Value::Object(members) => {
            for (name, member) in members {
                let is_prose = member.is_string() && ["description", "summary", "title"].contains(&name.as_str());
                if let Some(pointer) = member.as_str().filter(|_| name == "$ref") {
                    let mut definition = BTreeSet::new();
                    flatten_schema(root, root.pointer(&pointer[1..]).unwrap(), "", &mut definition);
                    let digest =
                        turno_types::digest::Digest::from_parts(&[format!("{definition:?}").as_bytes()]).to_short_hex();
                    for line in definition {
                        lines.insert(if line.starts_with('#') { line } else { format!("#{}{line}", &digest[..6]) });
                    }
                    lines.insert(format!("{path} = #{}", &digest[..6]));
                } else if !is_prose && !["definitions", "schemas"].contains(&name.as_str()) {
                    flatten_schema(root, member, &format!("{path}.{name}"), lines);
                }
            }
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            for (index, item) in items.iter().enumerate() {
                flatten_schema(root, item, &format!("{path}[{index}]"), lines);
            }
        }
        leaf => _ = lines.insert(format!("{path} = {leaf}")),
    }
}

fn assert_lines_match(name: &str, lines: BTreeSet<String>) {
    assert_matches_golden(name, &lines.into_iter().map(|line| line + "\n").collect::<String>());
}

#[tokio::test]
async fn openapi_document_and_configuration_schema_are_unchanged() {
    let harness =
        Harness::start_processes(BackendKind::Embedded, CONFIG, script_turns([reply_with_text("Done.")])).await;
    let mut document: Value = harness.create_client(ADMIN).get("/openapi.json").await.assert_success().parse_json();
    document["info"]["version"].take();
    let schema: Value = harness.run_cli(ADMIN, &["schema"]).await.assert_exit_code(0).parse_json();
    for (name, root) in [("openapi.txt", document), ("configuration-schema.txt", schema)] {
        let mut lines = BTreeSet::new();
        flatten_schema(&root, &root, "", &mut lines);
        assert_lines_match(name, lines);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn metric_and_span_names_are_unchanged() {
    let collector = MockCollector::start_server();
    let plan = Harness::builder(BackendKind::Embedded, CONFIG).env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.get_url());
    let harness = plan
        .start_processes(script_turns([
            reply_with_call("find", "{}"),
            reply_with_call("refund", "{}"),
            reply_with_text("Done."),
        ]))
        .await;
    harness.tools.set_script("find", |call| respond_with("{}").status(if call.call_index == 0 { 429 } else { 200 }));
    harness.tools.set_response("refund", respond_with("").status(500));
    let api = harness.create_client(ADMIN);
    let task = api.submit_task("Refund my order").await.id;
    for (reason, verdict) in
        [(turno_types::api::Reason::Approval, Verdict::Approve), (turno_types::api::Reason::Doubt, Verdict::Done)]
    {
        api.wait_for_reason(task, reason).await;
        api.decide_review(api.wait_for_review(task).await.id, verdict).await;
    }
    api.wait_for_state(task, State::Completed).await;
    collector.wait_for_spans(task, "invoke_agent support", 1).await;
    collector.wait_for_spans(task, "chat", 3).await;

    let mut span_lines = BTreeSet::new();
    for span in collector.list_spans(task) {
        span_lines.extend(span.attributes.iter().map(|attribute| format!("{}: {}", span.name, attribute.key)));
    }
    assert_lines_match("spans.txt", span_lines);

    let metrics = wait_until("the worker to count the task", async || {
        Some(api.get("/metrics").await.to_text()).filter(|text| text.contains("turno_task_duration_seconds_count"))
    });
    let to_names = |line: &str| {
        let series = line.rsplit_once(' ').unwrap().0;
        series.split('"').step_by(2).collect::<String>().replace('=', "")
    };
    assert_lines_match(
        "metrics.txt",
        metrics.await.lines().filter(|line| !line.starts_with('#')).map(to_names).collect(),
    );
}
