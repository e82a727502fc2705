//! The outcome of each tool failure for each `effect`, and the verdicts on an in-doubt write.

use super::{build_config, call_named_tool};
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::Latch;
use crate::support::{ADMIN, APPROVER, Harness, RecordedCall, respond_with, wait_until};
use futures_util::future::join_all;
use serde_json::json;
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::net::TcpSocket;
use turno_types::api::{Outcome, Reason, ReviewKind, State, Task, Verdict};

on_both_backends!(each_failure_has_the_expected_outcome_for_each_effect, approver_resolves_an_in_doubt_write);

fn is_settled(task: &Task) -> bool {
    task.state.is_final() || task.reason == Some(Reason::Doubt)
}

fn list_attempts(harness: &Harness, prompt: &str) -> Vec<RecordedCall> {
    harness.tools.list_all_calls().into_iter().filter(|call| call.parse_json()["about"] == prompt).collect()
}

/// Starts a harness in which a prompt is a tool name followed by the failure of each attempt. Later attempts succeed.
async fn start_harness(backend: BackendKind, timeout: &str) -> Harness {
    let timeouts = ["find", "tag", "mail"].map(|tool| format!("tools.{tool}.timeout = '{timeout}'"));
    let harness = Harness::start_processes(backend, &build_config(&timeouts.join("\n")), call_named_tool).await;
    for tool in ["find", "tag", "mail"] {
        let seen_prompts = parking_lot::Mutex::new(Vec::new());
        harness.tools.set_script(tool, move |call| {
            let prompt = call.parse_json()["about"].as_str().unwrap().to_owned();
            let mut seen_prompts = seen_prompts.lock();
            seen_prompts.push(prompt.clone());
            match prompt.split(' ').nth(seen_prompts.iter().filter(|other| **other == prompt).count()) {
                None => respond_with("sent"),
                Some("cut") => respond_with("").drop_connection(),
                Some("stall") => respond_with("").wait_for_latch(&Latch::new()),
                Some(status) => respond_with("no").status(status.parse().unwrap()),
            }
        });
    }
    harness
}

async fn each_failure_has_the_expected_outcome_for_each_effect(backend: BackendKind) {
    use Outcome::{Error, InDoubt, Ok};
    let cases = [
        ("find 500 cut", Ok, 3),
        ("find 500 500 500", Error, 3),
        ("find 429 429 429", Ok, 4),
        ("find 401", Ok, 2),
        ("find 404", Error, 1),
        ("tag 500 cut 503", Ok, 4),
        ("tag 500 404", InDoubt, 2),
        ("tag 429", Ok, 2),
        ("tag 401", Ok, 2),
        ("tag 404", Error, 1),
        ("mail 500", InDoubt, 1),
        ("mail cut", InDoubt, 1),
        ("mail 429", Ok, 2),
        ("mail 401", Ok, 2),
        ("mail 404", Error, 1),
    ];
    assert_outcomes(start_harness(backend, "1m").await, &cases).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn timeout_leaves_the_outcome_unknown() {
    let cases = [("find stall", Outcome::Ok, 2), ("tag stall", Outcome::Ok, 2), ("mail stall", Outcome::InDoubt, 1)];
    assert_outcomes(start_harness(BackendKind::Embedded, "4s").await, &cases).await;
}

/// Each case is a prompt, the expected outcome of its call, and the number of attempts that reach the tool.
async fn assert_outcomes(harness: Harness, cases: &[(&str, Outcome, usize)]) {
    let api = harness.create_client(ADMIN);
    join_all(cases.iter().map(async |&(prompt, outcome, attempt_count)| {
        let task = api.wait_for_task(api.submit_task(prompt).await.id, "settled", is_settled).await;
        let attempts = list_attempts(&harness, prompt);
        assert_eq!((task.calls[0].outcome, attempts.len()), (outcome, attempt_count), "{prompt}");
        if !prompt.starts_with("find") {
            let keys: BTreeSet<_> = attempts.iter().map(|attempt| attempt.get_header("idempotency-key")).collect();
            assert_eq!(keys, [Some(&*task.calls[0].id.to_string())].into(), "{prompt}");
        }
    }))
    .await;
}

async fn approver_resolves_an_in_doubt_write(backend: BackendKind) {
    let harness = start_harness(backend, "4s").await;
    let api = harness.create_client(ADMIN);
    let approver = harness.create_client(APPROVER);
    let cases = [
        ("mail 500", json!({ "verdict": "done", "result": "message 7" }), Outcome::Ok, "message 7", 1),
        ("mail 502", json!({ "verdict": "failed", "reason": "not in the log" }), Outcome::Error, "not in the log", 1),
        ("mail 503", json!({ "verdict": "retry" }), Outcome::Ok, "sent", 2),
    ];
    join_all(cases.map(async |(prompt, decision, outcome, result, attempt_count)| {
        let task = api.submit_task(prompt).await;
        let review = approver.wait_for_review(task.id).await;
        let first_attempt = list_attempts(&harness, prompt).remove(0);
        assert_eq!((review.kind, review.input.as_str()), (ReviewKind::Doubt, &*first_attempt.body));
        let key = review.idempotency_key.to_string();
        let settles_at = review.settles_at.unwrap();
        assert_eq!(review.sent_at.unwrap() + Duration::from_millis(4500), settles_at);

        wait_until("the verdict to be accepted", async || {
            approver.try_decide_review(review.id, &decision).await.status == 200
        })
        .await;
        // The store's clock equals this machine's to within one round trip.
        let is_early = jiff::Timestamp::now() + Duration::from_secs(1) < settles_at;
        assert!(
            !is_early || decision["verdict"] == "done",
            "{decision} was accepted while the call could still be in flight"
        );

        let call = api.wait_for_state(task.id, State::Completed).await.calls.remove(0);
        assert!(call.outcome == outcome && call.result.as_ref().unwrap().contains(result), "{call:?}");
        let key_matches: Vec<_> = list_attempts(&harness, prompt)
            .iter()
            .map(|attempt| attempt.get_header("idempotency-key") == Some(&key))
            .collect();
        assert_eq!(key_matches, vec![true; attempt_count]);
        assert_eq!(approver.try_decide_review(review.id, json!({ "verdict": Verdict::Retry })).await.status, 409);
    }))
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn unsent_write_is_retried_until_its_tool_is_reachable() {
    // Bound and not listening, so that connections are refused and nobody else can take the port.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let config = build_config("").replace("{tools}", &format!("http://{}", socket.local_addr().unwrap()));
    let harness = Harness::start_processes(BackendKind::Embedded, &config, call_named_tool).await;
    let task = harness.create_client(ADMIN).submit_task("mail").await;
    assert_eq!(
        harness.create_client(ADMIN).wait_for_reason(task.id, Reason::Retry).await.calls[0].outcome,
        Outcome::Pending
    );

    let tool = axum::Router::new().fallback(async |_body: String| "sent");
    tokio::spawn(axum::serve(socket.listen(16).unwrap(), tool).into_future());
    assert_eq!(
        harness.create_client(ADMIN).wait_for_state(task.id, State::Completed).await.calls[0].result.as_deref(),
        Some("sent")
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn status_401_suspends_a_tool_until_it_recovers() {
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), call_named_tool).await;
    let api = harness.create_client(ADMIN);
    harness.tools.set_response("mail", respond_with("who are you?").status(401));
    let suspended_task = api.submit_task("mail").await;
    api.wait_for_reason(suspended_task.id, Reason::Tool).await;
    let suspension = wait_until("the breaker to open", async || api.get_status().await.stops.pop()).await;
    assert_eq!(suspension.tool.as_deref(), Some("mail"));
    api.wait_for_state(api.submit_task("find").await.id, State::Completed).await;

    harness.tools.set_response("mail", respond_with("sent"));
    assert_eq!(api.wait_for_state(suspended_task.id, State::Completed).await.calls[0].outcome, Outcome::Ok);
}
