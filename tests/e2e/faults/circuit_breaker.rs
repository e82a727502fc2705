//! A failing tool opens its circuit breaker, and a failing input does not.

use super::{build_config, call_named_tool, submit_mails};
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, Harness, TestClient, respond_with, wait_until};
use serde_json::json;
use std::collections::BTreeSet;
use turno_types::api::{Outcome, Reason, State};
use turno_types::id::BatchId;

on_both_backends!(
    server_errors_leave_few_writes_in_doubt,
    reads_use_no_attempts_during_an_outage,
    one_unauthorized_input_fails_alone,
    many_failing_inputs_end_once_another_call_succeeds,
    breaker_closes_when_its_last_waiter_is_cancelled,
    retry_sends_a_waiting_call_at_once,
);

async fn wait_until_all_waiting(api: &TestClient, id: BatchId) {
    wait_until("every task to wait", async || {
        let batch = api.get_batch(id).await;
        let count_reason = |reason| batch.reasons.get(&reason).copied().unwrap_or(0);
        if count_reason(Reason::Tool) + count_reason(Reason::Doubt) == batch.total { Ok(()) } else { Err(batch) }
    })
    .await;
}

async fn wait_until_breaker_is(api: &TestClient, is_open: bool) {
    wait_until("the breaker to change", async || api.get_status().await.stops.is_empty() != is_open).await;
}

async fn server_errors_leave_few_writes_in_doubt(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), call_named_tool).await;
    let api = harness.create_client(ADMIN);
    harness.tools.set_response("mail", respond_with("unavailable").status(503));
    let batch = submit_mails(&api, "outage", 150).await;
    wait_until_all_waiting(&api, batch.id).await;
    assert_eq!(api.get_status().await.stops[0].tool.as_deref(), Some("mail"));

    harness.tools.set_response("mail", respond_with("sent"));
    let in_doubt_count = wait_until("the backlog to complete", async || {
        let batch = api.get_batch(batch.id).await;
        let in_doubt_count = batch.reasons.get(&Reason::Doubt).copied().unwrap_or(0);
        if in_doubt_count + batch.counts[&State::Completed] == batch.total { Ok(in_doubt_count) } else { Err(batch) }
    })
    .await;
    // Each worker's initial window of 8 writes, and the probes of at most one minute.
    assert!(
        (5..=8 * harness.list_workers().len() as u32 + 4).contains(&in_doubt_count),
        "{in_doubt_count} writes are in doubt"
    );
    let bodies: Vec<_> = harness.tools.list_calls("mail").into_iter().map(|call| call.body).collect();
    assert_eq!((bodies.len(), bodies.iter().collect::<BTreeSet<_>>().len()), (150, 150));
    assert!(api.get_status().await.stops.is_empty());
}

async fn reads_use_no_attempts_during_an_outage(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), call_named_tool).await;
    let api = harness.create_client(ADMIN);
    harness.tools.set_response("find", respond_with("bad gateway").status(502));
    let batch = api.submit_batch((0..12).map(|number| format!("find {number}"))).await;
    wait_until_breaker_is(&api, true).await;
    wait_until_all_waiting(&api, batch.id).await;
    // Three more failures would exhaust the attempts of this read if they counted.
    let task = batch.id.get_task_id(1);
    let count_attempts =
        || harness.tools.list_calls("find").iter().filter(|call| call.parse_json()["about"] == "find 0").count();
    let expected_count = count_attempts() + 3;
    wait_until("three more attempts", async || {
        api.post(&format!("/v1/tasks/{task}/retry"), json!({})).await;
        count_attempts() >= expected_count
    })
    .await;

    harness.tools.set_response("find", respond_with("found"));
    api.wait_for_batch_end(batch.id).await;
    let outcomes: Vec<_> = api.get_batch_results(batch.id).await.iter().map(|task| task.calls[0].outcome).collect();
    assert_eq!(outcomes, [Outcome::Ok; 12]);
}

async fn one_unauthorized_input_fails_alone(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), call_named_tool).await;
    let api = harness.create_client(ADMIN);
    harness
        .tools
        .set_script("mail", |call| respond_with("").status(if call.body.contains("foreign") { 401 } else { 200 }));
    // With no success yet, this is indistinguishable from invalid credentials.
    let rejected = api.submit_task("mail foreign account").await.id;
    wait_until_breaker_is(&api, true).await;

    let batch = submit_mails(&api, "valid", 20).await;
    assert_eq!(api.wait_for_batch_end(batch.id).await.counts[&State::Completed], 20);
    let second = api.submit_task("mail foreign again").await.id;
    for id in [rejected, second] {
        let task = wait_until("the rejected task to end", async || {
            assert!(api.get_status().await.stops.is_empty(), "the breaker opened again");
            Some(api.get_task(id).await).filter(|task| task.state.is_final())
        });
        assert_eq!(task.await.calls[0].outcome, Outcome::Error);
    }
}

async fn many_failing_inputs_end_once_another_call_succeeds(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), call_named_tool).await;
    let api = harness.create_client(ADMIN);
    harness.tools.set_script("find", |call| respond_with("").status(if call.body.contains("bad") { 500 } else { 200 }));
    let batch = api.submit_batch((0..12).map(|number| format!("find bad {number}"))).await;
    wait_until_breaker_is(&api, true).await;

    // Tasks that had not been tried yet can open the breaker again, so the valid calls continue.
    wait_until("the failing tasks to end", async || {
        api.wait_for_state(api.submit_task("find valid").await.id, State::Completed).await;
        api.get_batch(batch.id).await.counts[&State::Completed] == batch.total
    })
    .await;
    wait_until_breaker_is(&api, false).await;
}

async fn breaker_closes_when_its_last_waiter_is_cancelled(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), call_named_tool).await;
    let api = harness.create_client(ADMIN);
    harness.tools.set_response("mail", respond_with("").status(401));
    let task = api.submit_task("mail").await.id;
    wait_until_breaker_is(&api, true).await;
    api.post(&format!("/v1/tasks/{task}/cancel"), json!({})).await.assert_success();
    wait_until_breaker_is(&api, false).await;
}

async fn retry_sends_a_waiting_call_at_once(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), call_named_tool).await;
    let api = harness.create_client(ADMIN);
    harness.tools.set_response("mail", respond_with("").status(429).header("retry-after", 3600));
    let task = api.submit_task("mail").await.id;
    api.wait_for_reason(task, Reason::Retry).await;
    harness.tools.set_response("mail", respond_with("sent"));
    api.post(&format!("/v1/tasks/{task}/retry"), json!({})).await.assert_success();
    assert_eq!(api.wait_for_state(task, State::Completed).await.calls[0].outcome, Outcome::Ok);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn timeouts_open_the_breaker_without_journaling_and_resume_closes_it() {
    let harness =
        Harness::start_processes(BackendKind::Embedded, &build_config("tools.mail.timeout = '1s'"), call_named_tool)
            .await;
    let api = harness.create_client(ADMIN);
    harness.tools.set_response("mail", respond_with("").wait_for_latch(&crate::support::mock_api::Latch::new()));
    let batch = submit_mails(&api, "timeout", 40).await;
    wait_until_breaker_is(&api, true).await;
    wait_until_all_waiting(&api, batch.id).await;
    assert!(harness.tools.list_calls("mail").len() <= 12);

    harness.tools.set_response("mail", respond_with("sent"));
    harness.run_cli(ADMIN, &["resume", "--tool", "mail"]).await.assert_exit_code(0);
    assert!(api.get_status().await.stops.is_empty());
    harness.tools.wait_for_calls("mail", 40).await;
    let export = harness.run_cli(ADMIN, &["audit", "export"]).await.assert_exit_code(0).stdout;
    assert!(export.contains(r#""kind":"started""#) && !export.contains(r#""kind":"stopped""#));
}
