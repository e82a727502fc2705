//! Webhooks. The mock tool server acts as their receivers.

use super::*;
use crate::support::backends::on_both_backends;
use crate::support::mock_api::{Latch, reply_with_error};
use crate::support::servers::{capture_stdout, install_program};
use crate::support::{RecordedCall, respond_with, wait_until};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::process::Command;
use turno_types::api::Verdict;

on_both_backends!(
    each_event_type_is_signed_and_delivered,
    batch_event_is_sent_once_each_time_it_finishes,
    failing_receiver_delays_only_itself
);

const SECRET: &str = "whsec_dGhpcyBzaWducyB0ZXN0cyBhbmQgbm90aGluZyBlbHNl";

/// Builds policies with one webhook for each name and extra TOML keys in `hooks`.
fn build_policies(hooks: &[(&str, &str)]) -> String {
    let format_hook = |(name, extra_keys): &(&str, &str)| {
        format!("[webhooks.{name}]\nurl = '{{tools}}/{name}?key=hunter2'\nsecret = '{SECRET}'\n{extra_keys}\n")
    };
    "tools = { refund = {}, mail.approval = 'never' }\n".to_owned() + &hooks.iter().map(format_hook).collect::<String>()
}

fn get_webhook_id(delivery: &RecordedCall) -> &str {
    delivery.get_header("webhook-id").unwrap()
}

/// Verifies each delivery with the Standard Webhooks reference library, and returns the payloads. Panics on a wrong
/// signature.
fn verify_deliveries(deliveries: &[RecordedCall]) -> Vec<Value> {
    const VERIFY: &str = "import json, sys, standardwebhooks
hook = standardwebhooks.Webhook(sys.argv[1])
print(json.dumps([hook.verify(body, headers) for body, headers in json.loads(sys.argv[2])]))";
    let to_signed_message = |delivery: &RecordedCall| {
        let headers =
            ["webhook-id", "webhook-timestamp", "webhook-signature"].map(|name| (name, delivery.get_header(name)));
        json!([delivery.body, Value::from_iter(headers)])
    };
    let deliveries = Value::from_iter(deliveries.iter().map(to_signed_message)).to_string();
    let mut python = Command::new(install_program("standardwebhooks").join("python"));
    serde_json::from_str(&capture_stdout(python.args(["-c", VERIFY, SECRET, &deliveries]))).unwrap()
}

async fn each_event_type_is_signed_and_delivered(backend: BackendKind) {
    let harness = start_harness(backend, &build_policies(&[("all", ""), ("doubts", "events = ['doubt']")])).await;
    let api = harness.create_client(ADMIN);
    harness.tools.set_response("refund", respond_with("").drop_connection());
    let batch = api.submit_batch([r#"refund {"for":"Zoë"}"#]).await.id;
    let mut reviews = Vec::new();
    for verdict in [Verdict::Approve, Verdict::Done] {
        api.decide_review(reviews.push_mut(api.wait_for_review(batch.get_task_id(1)).await).id, verdict).await;
    }

    let mut payloads = verify_deliveries(&harness.tools.wait_for_calls("all", 4).await);
    payloads.sort_by_key(|payload| payload["type"].to_string());
    let expected = [
        ("approval.opened", json!(reviews[0])),
        ("batch.finished", json!(api.get_batch(batch).await)),
        ("doubt.opened", json!(reviews[1])),
        ("task.finished", json!(api.get_task(batch.get_task_id(1)).await)),
    ];
    for (payload, (kind, data)) in payloads.iter().zip(expected) {
        assert_eq!((&payload["type"], &payload["data"]), (&json!(kind), &data));
    }
    assert_eq!(
        harness.tools.wait_for_calls("doubts", 1).await.iter().map(get_webhook_id).collect::<Vec<_>>(),
        [reviews[1].id.to_string()]
    );
}

async fn batch_event_is_sent_once_each_time_it_finishes(backend: BackendKind) {
    let harness = start_harness(backend, &build_policies(&[("hook", "events = ['batch']")])).await;
    let api = harness.create_client(ADMIN);
    let send_command = async |path: String| api.post(&path, json!({})).await.assert_success();
    harness.model.set_script(|request| {
        if request.get_prompt() == "fail" {
            reply_with_error(400, "invalid_request_error", "no")
        } else {
            call_listed_tools(request)
        }
    });
    let batch = api.submit_batch(["fail"].iter().chain(&["mail"; 99])).await.id;
    harness.tools.wait_for_calls("hook", 1).await;
    // The task fails again in the same way, so the batch finishes a second time with identical counts.
    send_command(format!("/v1/tasks/{}/retry", batch.get_task_id(1))).await;
    harness.tools.wait_for_calls("hook", 2).await;

    let cancelled = api.submit_batch(["refund"; 3]).await.id;
    send_command(format!("/v1/batches/{cancelled}/cancel")).await;
    harness.tools.wait_for_calls("hook", 3).await;
    let keyed = json!({ "tasks": [{ "prompt": "mail", "key": "k" }], "again": true });
    api.post("/v1/tasks", &keyed["tasks"][0]).await.assert_success();
    api.post("/v1/batches", keyed).await.assert_success();

    let deliveries = harness.tools.wait_for_calls("hook", 4).await;
    assert_eq!(deliveries.iter().map(get_webhook_id).collect::<BTreeSet<_>>().len(), 4);
    let summaries = deliveries
        .iter()
        .map(RecordedCall::parse_json)
        .map(|payload| json!([payload["data"]["state"], payload["data"]["total"]]));
    assert_eq!(
        Value::from_iter(summaries),
        json!([["finished", 100], ["finished", 100], ["cancelled", 3], ["finished", 0]])
    );
}

async fn failing_receiver_delays_only_itself(backend: BackendKind) {
    let harness = start_harness(
        backend,
        &build_policies(&["down", "silent", "selective"].map(|name| (name, "events = ['task']"))),
    )
    .await;
    harness.tools.set_response("down", respond_with("").status(307).header("location", "/elsewhere"));
    harness.tools.set_response("silent", respond_with("").wait_for_latch(&Latch::new()));
    harness.tools.set_script("selective", |delivery| {
        respond_with("").status(if delivery.body.contains("poison") { 500 } else { 204 })
    });
    run_turns(&harness, r#"mail {"to":"poison"}"#).await;
    let rejected = harness.tools.wait_for_calls("selective", 1).await.remove(0);
    harness.create_client(ADMIN).submit_batch(["mail"; 10]).await;

    let partition_deliveries = || {
        harness
            .tools
            .list_calls("selective")
            .into_iter()
            .partition::<Vec<_>, _>(|delivery| get_webhook_id(delivery) == get_webhook_id(&rejected))
    };
    wait_until("the other deliveries, and a third attempt", async || {
        partition_deliveries().0.len() >= 3 && partition_deliveries().1.len() >= 10
    })
    .await;
    assert!(partition_deliveries().0.iter().all(|delivery| delivery.body == rejected.body));
    assert_eq!(partition_deliveries().1.len(), 10, "none is sent again because another failed");
    let wait_for_stalled_gauge = async |name: &str, value: u8| {
        let series = format!("turno_feed_held_up{{reader=\"webhook/{name}\"}} {value}");
        wait_until(&series, async || harness.create_client(ADMIN).get("/metrics").await.to_text().contains(&series))
            .await;
    };
    wait_for_stalled_gauge("down", 1).await;

    harness.kill_all();
    let missed_count = harness.tools.list_calls("down").len();
    harness.tools.set_response("down", respond_with(""));
    harness.start_all().await;
    let has_caught_up = async || {
        harness.tools.list_calls("down")[missed_count..].iter().map(get_webhook_id).collect::<BTreeSet<_>>().len() == 11
    };
    wait_until("the receiver to catch up", has_caught_up).await;
    wait_for_stalled_gauge("down", 0).await;
    assert!(harness.tools.list_calls("elsewhere").is_empty());
    assert!(harness.read_logs().contains("307") && !harness.read_logs().contains("hunter2"));
}

#[tokio::test]
async fn invalid_secret_prevents_startup() {
    let config = build_policies(&[("hook", "")]).replace(SECRET, "open sesame!");
    let harness = Harness::builder(BackendKind::Embedded, &build_config(&config)).build(call_listed_tools);
    harness.get_server().spawn();
    assert!(!harness.get_server().wait_for_exit().await.success());
    assert!(
        harness.read_logs().contains("not base64") && !harness.read_logs().contains("sesame"),
        "{}",
        harness.read_logs()
    );
}
