//! Lists of tasks, and the event stream of one task.

use super::*;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::Latch;
use crate::support::{ADMIN, SUBMITTER};
use turno_types::api::{LiveText, Status, Task};

on_both_backends!(tasks_are_filtered_and_paged, event_stream_includes_live_text);

async fn tasks_are_filtered_and_paged(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config("[agents.sales]"), |request| {
        match (&*request.get_prompt(), request.get_turn_index()) {
            ("refund", _) => reply_with_call("refund", r#"{"order":1}"#),
            ("refuse", _) => reply_with_text("No.").refusal("No."),
            ("mail", 0) => reply_with_call("mail", "{}"),
            _ => reply_with_text("Fine."),
        }
    })
    .await;
    let api = harness.create_client(ADMIN);
    let file = "id,body\n1,refund\n2,refuse\n3,mail\n4,plain\n5,held\n6,held\n";
    let batch = upload_file(&api, "agent=support&key_column=id&limit=4", file).await;
    let sale = json!({ "agent": "sales", "prompt": "sale" });
    let sale: Task = harness.create_client(SUBMITTER).post("/v1/tasks", sale).await.assert_success().parse_json();
    let snapshot_id = api.wait_for_state(sale.id, State::Completed).await.pin.unwrap();
    api.wait_for_reason(batch.id.get_task_id(1), Reason::Approval).await;
    for row in 2..=4 {
        api.wait_for_task_end(batch.id.get_task_id(row)).await;
    }

    let batch_filter = format!("batch={}", batch.id);
    let cases = [
        ("", "sale held held plain mail refuse refund"),
        (&batch_filter, "held held plain mail refuse refund"),
        ("agent=sales", "sale"),
        ("state=completed", "sale plain mail"),
        ("state=completed&agent=support", "plain mail"),
        ("state=queued", ""),
        ("state=waiting", "held held refund"),
        (&format!("state=waiting&{batch_filter}"), "held held refund"),
        ("reason=paused", "held held"),
        ("reason=refusal", "refuse"),
        ("key=3", "mail"),
        ("key=3&state=failed", ""),
        ("tool=refund", "refund"),
        ("outcome=ok", "mail"),
        (&format!("pin={snapshot_id}"), "sale"),
    ];
    for (query, expected) in cases {
        for limit in [1, 2, 100] {
            let tasks = api.list_all::<Task>(&format!("/v1/tasks?limit={limit}&{query}")).await;
            assert_eq!(tasks.iter().map(|task| &*task.prompt).collect::<Vec<_>>().join(" "), expected, "{query}");
        }
    }
    let status: Status = api.get("/v1/status").await.assert_success().parse_json();
    let paused_count = status.reasons[&Reason::Paused];
    assert_eq!((status.counts[&State::Queued], status.counts[&State::Waiting], paused_count), (0, 3, 2));
    assert_eq!(
        harness.create_client(SUBMITTER).list_all::<Task>("/v1/tasks?limit=1").await.len(),
        1,
        "a submitter sees their own"
    );
    for query in ["limit=0", "limit=1001", "after=x", "state=done", "pin=x", "colour=red"] {
        assert_eq!(api.get(&format!("/v1/tasks?{query}")).await.status, 400, "{query}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn pending_call_is_listed_under_its_tool_and_unknown_tool_names_are_hidden() {
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), |_| {
        reply_with_call("find", "{}").call("for_mariana", "{}")
    })
    .await;
    let api = harness.create_client(ADMIN);
    api.post("/v1/pause", json!({ "tool": "find" })).await.assert_success();
    let task = api.wait_for_reason(api.submit_task("Anything").await.id, Reason::Paused).await;
    assert_eq!(api.list_all::<Task>("/v1/tasks?tool=find&outcome=pending").await[0].id, task.id);
    let metrics = api.get("/metrics").await.assert_success().to_text();
    assert!(metrics.contains(r#"tool="(unknown)""#) && !metrics.contains("mariana"), "{metrics}");
}

async fn event_stream_includes_live_text(backend: BackendKind) {
    let start_latch = Latch::new();
    let end_latch = Latch::new();
    let reply = reply_with_text("Grüße aus dem Café").wait_for_latch(&start_latch).then_wait_for_latch(&end_latch);
    let harness = Harness::start_processes(backend, &build_config(""), move |_| reply.clone()).await;
    let api = harness.create_client(SUBMITTER);
    let path = format!("/v1/tasks/{}/events", api.submit_task("Hello").await.id);
    let mut stream = api.build_request(Method::GET, &path).send().await.unwrap();
    let mut bytes = Vec::new();
    let parse_events = |bytes: &[u8], name: &str| -> Vec<Value> {
        let text = String::from_utf8_lossy(bytes);
        let frames = text
            .split_inclusive("\n\n")
            .filter(|frame| frame.ends_with("\n\n") && frame.starts_with(&format!("event: {name}\n")));
        frames.map(|frame| serde_json::from_str(frame.split_once("data: ").unwrap().1).unwrap()).collect()
    };
    let join_live_text = |bytes: &[u8]| -> String {
        parse_events(bytes, "text")
            .into_iter()
            .map(|event| serde_json::from_value::<LiveText>(event).unwrap().text)
            .collect()
    };
    while !parse_events(&bytes, "task").iter().any(|task| task["state"] == "running") {
        bytes.extend(stream.chunk().await.unwrap().unwrap());
    }
    // There is no observable signal that the worker has been notified of the subscriber.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    start_latch.release();
    while join_live_text(&bytes) != "Grüße aus dem Café" {
        bytes.extend(stream.chunk().await.unwrap().unwrap());
    }
    end_latch.release();
    bytes.extend(stream.bytes().await.unwrap());

    let list_kinds =
        |bytes: &[u8]| parse_events(bytes, "journal").iter().map(|entry| entry["kind"].clone()).collect::<Vec<_>>();
    assert_eq!(list_kinds(&bytes), ["submitted", "claimed", "pinned", "answered", "completed"]);
    assert_eq!(parse_events(&bytes, "task").last().unwrap()["answer"], "Grüße aus dem Café");
    let resumed =
        TestClient::send_request(api.build_request(Method::GET, &path).header("last-event-id", "2")).await.unwrap();
    assert_eq!(list_kinds(&resumed.body), ["answered", "completed"]);
}
