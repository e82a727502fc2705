//! Rate limits, `max_concurrent` and pauses, verified by the calls that the tool server receives.

use super::*;
use crate::support::backends::on_both_backends;
use crate::support::mock_api::Latch;
use crate::support::{RecordedCall, respond_with, wait_until};
use serde_json::json;
use std::time::Duration;
use turno_types::api::Outcome::{Denied, Error, Ok, Rejected};
use turno_types::api::{Status, Verdict};
use turno_types::id::BatchId;

on_both_backends!(
    limits_are_keyed_shared_and_acquired_atomically,
    totals_are_exact_and_deny_invalid_amounts,
    call_over_a_limit_can_require_approval,
    no_window_is_exceeded_even_across_a_restart,
    unsent_attempt_is_not_counted,
    waiters_are_admitted_in_order_and_woken_once,
    limit_of_one_call_keeps_strict_order,
    waiters_follow_a_changed_limit,
    max_concurrent_applies_across_the_cluster,
    pauses_stop_new_starts_and_survive_a_restart,
);

async fn wait_for_reason_count(harness: &Harness, batch: BatchId, reason: Reason, count: u32) {
    wait_until(&format!("{count} tasks to wait for {reason}"), async || {
        let batch = harness.create_client(ADMIN).get_batch(batch).await;
        if batch.reasons.get(&reason) == Some(&count) { Result::Ok(()) } else { Err(batch) }
    })
    .await;
}

/// Asserts that no interval of length `period` contains more than `max_count` of `calls`.
#[track_caller]
fn assert_max_rate(max_count: usize, period: Duration, calls: &[RecordedCall]) {
    for window in calls.windows(max_count + 1) {
        assert!(
            window[max_count].received_at - window[0].received_at >= period,
            "{} calls came within {:?}",
            max_count + 1,
            window[max_count].received_at - window[0].received_at
        );
    }
}

async fn limits_are_keyed_shared_and_acquired_atomically(backend: BackendKind) {
    let policies = r#"
        limits.shop = { calls = 4, per = "1h", over = "deny" }
        [tools]
        find = { effect = "read", rate_limit = ["shop"] }
        mail = { approval = "never", allow_duplicates = true, rate_limit = ["shop", { calls = 1, per = "1h", by = "input.to", over = "deny" }] }
        pin = { effect = "read", rate_limit = [{ calls = 2, per = "1h", by = "task.id", over = "deny" }] }
        sms = { approval = "never", rate_limit = [{ calls = 1, per = "1h", by = "input.to" }, { calls = 2, per = "1h" }] }
    "#;
    let harness = start_harness(backend, policies).await;
    let ann = r#"mail {"to":"ann"}"#;
    let bob = r#"mail {"to":"bob"}"#;
    assert_eq!(run_turns(&harness, &[ann, ann, ann, "mail", bob].join("\n")).await, [Ok, Denied, Denied, Denied, Ok]);
    assert_eq!(
        run_turns(&harness, "find & find & find").await,
        [Ok, Ok, Denied],
        "a denied call is not charged to `shop`"
    );
    assert_contains(&get_last_tool_result(&harness), "4 calls per 1h on shop");

    harness.tools.set_response("pin", respond_with("wrong").status(403));
    assert_eq!(
        run_turns(&harness, "pin\npin\npin").await,
        [Error, Error, Denied],
        "a call that the tool rejected counts"
    );
    harness.tools.set_script("pin", |call| respond_with("").status(if call.call_index < 4 { 429 } else { 200 }));
    assert_eq!(
        run_turns(&harness, "pin\npin\npin").await,
        [Ok, Ok, Denied],
        "a call counts once, however often it is sent"
    );

    let waiter =
        run_until_reason(&harness, "sms {\"to\":\"ann\"}\nsms {\"to\":\"ann\",\"n\":2}", Reason::RateLimit).await;
    assert_contains(&waiter.detail.unwrap(), "for each input.to");
    assert_eq!(
        run_turns(&harness, r#"sms {"to":"bob"}"#).await,
        [Ok],
        "a waiting call is not charged, and blocks no other key"
    );
    assert_contains(
        &run_until_reason(&harness, r#"sms {"to":"cat"}"#, Reason::RateLimit).await.detail.unwrap(),
        "2 calls",
    );
    assert_eq!(harness.tools.list_calls("sms").len(), 2);
}

async fn totals_are_exact_and_deny_invalid_amounts(backend: BackendKind) {
    let policies = r#"
        [tools]
        refund = { approval = "never", rate_limit = [{ total = 0.3, of = "input.amount", per = "1h", over = "deny" }] }
        pay = { approval = "never", allow_duplicates = true, rate_limit = [{ total = 100, of = "input.amount", per = "1s" }] }
    "#;
    let harness = start_harness(backend, policies).await;
    let build_turns = |tool: &str, amounts: &[&str]| -> String {
        amounts.iter().map(|amount| format!("{tool} {{\"amount\":{amount}}}\n")).collect()
    };
    let invalid_turns = build_turns("pay", &["-1", "null", "\"5\"", "1e30", "100.01"]);
    assert_eq!(run_turns(&harness, &format!("pay\n{invalid_turns}")).await, [Denied; 6]);
    assert_contains(&get_last_tool_result(&harness), "alone exceeds");

    harness.tools.set_script("refund", |call| respond_with("").status(if call.call_index == 0 { 422 } else { 200 }));
    let amounts = build_turns("refund", &["0.3", "0.1", "0.25", "0.2", "0.0000001", "0"]);
    assert_eq!(run_turns(&harness, &amounts).await, [Error, Ok, Denied, Ok, Denied, Ok]);

    assert_eq!(run_turns(&harness, &build_turns("pay", &["60", "60"])).await, [Ok, Ok]);
    assert_max_rate(1, Duration::from_secs(1), &harness.tools.list_calls("pay"));
}

async fn call_over_a_limit_can_require_approval(backend: BackendKind) {
    let policies = r#"
        [tools.refund]
        approval = { when = "input.amount > 100" }
        rate_limit = [{ total = 50, of = "input.amount", per = "1h", over = "ask" }]
    "#;
    let harness = start_harness(backend, policies).await;
    assert_eq!(run_turns(&harness, r#"refund {"amount":30}"#).await, [Ok]);
    for (amount, verdict, outcome) in
        [(30, Verdict::Reject, Rejected), (500, Verdict::Approve, Ok), (1, Verdict::Approve, Ok)]
    {
        let review = run_until_review(&harness, &format!(r#"refund {{"amount":{amount}}}"#)).await;
        assert_contains(&review.why, "50 of input.amount per 1h");
        assert_eq!(review.why.contains("input.amount > 100"), amount > 100, "one review lists every reason");
        harness.create_client(APPROVER).decide_review(review.id, verdict).await;
        assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [outcome]);
    }
    assert_eq!(harness.tools.list_calls("refund").len(), 3);
}

async fn no_window_is_exceeded_even_across_a_restart(backend: BackendKind) {
    let policies = r#"
        limits.shop = { calls = 10, per = "1s" }
        [tools]
        find = { effect = "read", rate_limit = ["shop"] }
        tag = { effect = "idempotent", approval = "never", rate_limit = ["shop", { calls = 4, per = "1s" }] }
        rare = { effect = "read", rate_limit = [{ calls = 1, per = "1h" }] }
    "#;
    let harness = start_harness(backend, policies).await;
    assert_eq!(run_turns(&harness, "rare").await, [Ok]);
    harness.tools.set_script("find", |call| respond_with("").status(if call.call_index % 8 == 7 { 429 } else { 200 }));
    let batch = harness
        .create_client(ADMIN)
        .submit_batch((0..32).map(|number| if number % 3 == 0 { "tag" } else { "find" }))
        .await;
    harness.tools.wait_for_calls("tag", 5).await;
    harness.restart_all().await;

    assert_eq!(harness.create_client(ADMIN).wait_for_batch_end(batch.id).await.counts[&State::Completed], 32);
    // The limit applies when a call is sent. Under load, the tool server may record it up to 250 ms later.
    let window = Duration::from_secs(1) - Duration::from_millis(250);
    assert_max_rate(10, window, &harness.tools.list_all_calls()[1..]);
    assert_max_rate(4, window, &harness.tools.list_calls("tag"));
    run_until_reason(&harness, "rare", Reason::RateLimit).await;
}

async fn unsent_attempt_is_not_counted(backend: BackendKind) {
    let policies = r#"tools.find = { effect = "read", rate_limit = [{ calls = 1, per = "1h" }] }"#;
    // Bound and not listening, so that it refuses connections and nobody else can take it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let unreachable_config =
        build_config(policies).replace("{tools}", &format!("http://{}", socket.local_addr().unwrap()));
    let harness = Harness::start_processes(backend, &unreachable_config, call_listed_tools).await;
    let task = run_until_reason(&harness, "find", Reason::Retry).await.id;

    // Shuts down gracefully, because an attempt that a crash interrupts counts as possibly sent.
    harness.write_config(&build_config(policies));
    harness.list_workers().iter().for_each(|worker| worker.send_sigterm());
    for worker in harness.list_workers() {
        worker.wait_for_exit().await;
    }
    harness.start_all().await;
    assert_eq!(list_outcomes(&wait_for_completion(&harness, task).await), [Ok]);
}

async fn waiters_are_admitted_in_order_and_woken_once(backend: BackendKind) {
    let policies =
        r#"tools.mail = { approval = "never", max_concurrent = 1, rate_limit = [{ calls = 8, per = "1s" }] }"#;
    let harness = start_harness(backend, policies).await;
    let api = harness.create_client(ADMIN);
    let latch = Latch::new();
    harness.tools.set_response("mail", respond_with("").wait_for_latch(&latch));
    submit_turns(&harness, "mail").await;
    harness.tools.wait_for_calls("mail", 1).await;
    let batch = api.submit_batch((0..20).map(|number| format!(r#"mail {{"n":{number}}}"#))).await.id;
    wait_for_reason_count(&harness, batch, Reason::RateLimit, 20).await;
    latch.release();

    api.wait_for_batch_end(batch).await;
    let mails = &list_request_bodies(&harness, "mail")[1..];
    assert_eq!(mails.len(), 20);
    for number in 0..20_usize {
        // The first seven are admitted one at a time. Later the window admits up to eight together, and those race.
        let index = mails.iter().position(|body| *body == format!(r#"{{"n":{number}}}"#));
        let tolerance = if number < 7 { 0 } else { 7 };
        assert!(index.is_some_and(|index| index.abs_diff(number) <= tolerance), "{mails:?}");
    }
    for row in 1..=20 {
        let journal = api.get(&format!("/v1/tasks/{}/events", batch.get_task_id(row))).await.to_text();
        let wakeup_count = journal.matches(r#""kind":"claimed""#).count() - 1;
        assert!((1..=3).contains(&wakeup_count), "row {row} was woken {wakeup_count} times");
    }
}

async fn limit_of_one_call_keeps_strict_order(backend: BackendKind) {
    let harness =
        start_harness(backend, r#"tools.mail = { approval = "never", rate_limit = [{ calls = 1, per = "1s" }] }"#)
            .await;
    let api = harness.create_client(ADMIN);
    let mails = (0..5).map(|number| format!(r#"{{"n":{number}}}"#));
    let batch = api.submit_batch(mails.clone().map(|mail| format!("mail {mail}"))).await.id;
    api.wait_for_batch_end(batch).await;
    // The first task to be authorized gets the permit, and may be any of them. The others wait.
    let bodies = list_request_bodies(&harness, "mail");
    assert_eq!(bodies[1..], mails.filter(|mail| *mail != bodies[0]).collect::<Vec<_>>());
}

async fn waiters_follow_a_changed_limit(backend: BackendKind) {
    let build_policies = |total: u32, find_policy: &str| {
        let limit = format!(r#"{{ total = {total}, of = "input.n", per = "1h" }}"#);
        format!(
            r#"tools = {{ pay = {{ effect = "read", rate_limit = [{limit}] }}, find = {{ effect = "read", {find_policy} }} }}"#
        )
    };
    let harness = start_harness(backend, &build_policies(10, r#"rate_limit = [{ calls = 1, per = "1h" }]"#)).await;
    assert_eq!(run_turns(&harness, r#"pay {"n":3} & find"#).await, [Ok, Ok]);
    let large_task = run_until_reason(&harness, r#"pay {"n":9}"#, Reason::RateLimit).await;
    let small_task = run_until_reason(&harness, r#"pay {"n":2}"#, Reason::RateLimit).await;
    let find = run_until_reason(&harness, "find", Reason::RateLimit).await;

    harness.write_config(&build_config(&build_policies(5, "rate_limit = []")));
    harness.restart_all().await;
    for (task, outcome) in [(large_task, Denied), (small_task, Ok), (find, Ok)] {
        assert_eq!(list_outcomes(&wait_for_completion(&harness, task.id).await), [outcome]);
    }
    run_until_reason(&harness, r#"pay {"n":1}"#, Reason::RateLimit).await;
}

async fn max_concurrent_applies_across_the_cluster(backend: BackendKind) {
    let harness = start_harness(backend, r#"tools.find = { effect = "read", max_concurrent = 3 }"#).await;
    let latch = Latch::new();
    let delay = Duration::from_millis(50);
    harness.tools.set_response("find", respond_with("").wait_for_latch(&latch));
    let batch = harness.create_client(ADMIN).submit_batch(["find"; 20]).await.id;
    wait_for_reason_count(&harness, batch, Reason::RateLimit, 17).await;
    assert_eq!(harness.tools.wait_for_calls("find", 3).await.len(), 3);

    // The permits of calls whose workers were killed are released.
    harness.kill_all();
    harness.tools.set_response("find", respond_with("").delay(delay));
    harness.start_all().await;
    assert_eq!(harness.create_client(ADMIN).wait_for_batch_end(batch).await.counts[&State::Completed], 20);
    assert_eq!(run_turns(&harness, &["find"; 7].join(" & ")).await, [Ok; 7]);
    assert_max_rate(3, delay, &harness.tools.list_calls("find")[3..]);
}

async fn pauses_stop_new_starts_and_survive_a_restart(backend: BackendKind) {
    let harness = start_harness(backend, r#"tools = { find.effect = "read", refund = {} }"#).await;
    let send_command = async |path: &str, body| {
        harness.create_client(ADMIN).post(path, body).await.assert_success().parse_json::<Status>().stops
    };
    assert_eq!(harness.create_client(ADMIN).post("/v1/pause", json!({ "tool": "refnd" })).await.status, 404);
    let review = run_until_review(&harness, "refund").await;
    send_command("/v1/pause", json!({ "tool": "refund", "reason": "fraud" })).await;
    harness.create_client(APPROVER).decide_review(review.id, Verdict::Approve).await;
    assert_contains(
        &harness.create_client(ADMIN).wait_for_reason(review.task, Reason::Paused).await.detail.unwrap(),
        "fraud",
    );
    assert_eq!(run_turns(&harness, "find").await, [Ok]);

    // A call in flight completes, and its task starts no further call.
    let latch = Latch::new();
    harness.tools.set_response("find", respond_with("").wait_for_latch(&latch));
    let in_flight_task = submit_turns(&harness, "find\nfind").await;
    harness.tools.wait_for_calls("find", 2).await;
    send_command("/v1/pause", json!({})).await;
    latch.release();
    harness.create_client(ADMIN).wait_for_reason(in_flight_task, Reason::Paused).await;

    harness.restart_all().await;
    let request_count = harness.model.list_requests().len();
    let new_task = run_until_reason(&harness, "find", Reason::Paused).await;
    assert_eq!((harness.model.list_requests().len(), harness.tools.list_all_calls().len()), (request_count, 2));
    assert_eq!(send_command("/v1/resume", json!({})).await[0].tool.as_deref(), Some("refund"));
    wait_for_completion(&harness, in_flight_task).await;
    wait_for_completion(&harness, new_task.id).await;
    assert!(harness.tools.list_calls("refund").is_empty());
    assert!(send_command("/v1/resume", json!({ "tool": "refund" })).await.is_empty());
    assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [Ok]);
}
