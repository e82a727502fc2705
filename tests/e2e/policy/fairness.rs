//! One slow or unavailable tool does not starve the tasks that use others.

use super::*;
use crate::support::backends::on_both_backends;
use crate::support::mock_api::Latch;
use crate::support::{respond_with, wait_until};
use turno_types::api::Status;

on_both_backends!(
    slow_tool_leaves_slots_for_others,
    unavailable_tool_receives_only_probes,
    two_slow_tools_leave_slots_for_others
);

const POLICIES: &str = r#"
    worker.concurrency = 4
    tools = { quick.effect = "read", ailing = { effect = "read", timeout = "5m" } }
"#;

async fn slow_tool_leaves_slots_for_others(backend: BackendKind) {
    let harness = start_harness(backend, POLICIES).await;
    let api = harness.create_client(ADMIN);
    for turn in ["ailing", "quick & ailing"] {
        let latch = Latch::new();
        harness.tools.set_response("ailing", respond_with("").wait_for_latch(&latch));
        let slow_batch = api.submit_batch([turn; 20]).await.id;
        wait_until("slow tasks to be suspended", async || {
            api.get_batch(slow_batch).await.reasons.contains_key(&Reason::Tool)
        })
        .await;
        for _ in 0..5 {
            assert_eq!(run_turns(&harness, "quick").await, [Outcome::Ok]);
        }
        latch.release();
        assert_eq!(api.wait_for_batch_end(slow_batch).await.counts[&State::Completed], 20);
    }
    assert_eq!(harness.tools.list_calls("ailing").len(), 40);
}

async fn two_slow_tools_leave_slots_for_others(backend: BackendKind) {
    let policies = r#"
        worker.concurrency = 16
        tools.quick.effect = "read"
        tools.first = { effect = "read", timeout = "5m" }
        tools.second = { effect = "read", timeout = "5m" }
    "#;
    let harness = start_harness(backend, policies).await;
    let api = harness.create_client(ADMIN);
    let latch = Latch::new();
    harness.tools.set_response("first", respond_with("").wait_for_latch(&latch));
    harness.tools.set_response("second", respond_with("").wait_for_latch(&latch));
    let batch = api.submit_batch(["first", "second"].repeat(30)).await.id;
    wait_until("slow tasks to be suspended", async || api.get_batch(batch).await.reasons.contains_key(&Reason::Tool))
        .await;
    for _ in 0..3 {
        assert_eq!(run_turns(&harness, "quick").await, [Outcome::Ok]);
    }
    latch.release();
    assert_eq!(api.wait_for_batch_end(batch).await.counts[&State::Completed], 60);
}

async fn unavailable_tool_receives_only_probes(backend: BackendKind) {
    let harness = start_harness(backend, POLICIES).await;
    let api = harness.create_client(ADMIN);
    let list_suspensions = async || api.get("/v1/status").await.parse_json::<Status>().stops;
    harness.tools.set_response("ailing", respond_with("").status(429));
    let batch = api.submit_batch(["ailing"; 60]).await.id;
    assert_eq!(wait_until("an outage", async || list_suspensions().await.pop()).await.tool.as_deref(), Some("ailing"));
    wait_until("its tasks to wait", async || api.get_batch(batch).await.counts[&State::Waiting] == 60).await;
    assert_eq!(run_turns(&harness, "quick").await, [Outcome::Ok]);
    assert!(harness.tools.list_calls("ailing").len() < 60, "most tasks must not call the tool");

    harness.tools.set_response("ailing", respond_with(""));
    assert_eq!(api.wait_for_batch_end(batch).await.counts[&State::Completed], 60);
    assert!(list_suspensions().await.is_empty());
}
