//! `allow`, `once`, and the writes that are skipped when another call of their turn is refused.

use super::*;
use crate::support::backends::on_both_backends;
use crate::support::{respond_with, wait_until};
use serde_json::json;
use turno_types::api::Outcome::{Denied, Error, Invalid, Ok, Rejected, Skipped};
use turno_types::api::Verdict;

on_both_backends!(
    rules_see_the_input_the_task_and_its_results,
    once_applies_across_concurrent_tasks,
    once_value_is_released_only_by_a_call_without_effect,
    refused_call_skips_the_other_writes_of_its_turn,
    manual_call_is_subject_to_policy,
);

async fn rules_see_the_input_the_task_and_its_results(backend: BackendKind) {
    let policies = r#"
        tools.find = { effect = "read" }
        tools.mail = { approval = "never", allow = "results.find.exists(user, user.email == input.to)" }
        tools.note = { approval = "never", allow = "input.ticket == task.fields.ticket && 'submit' in task.submitter.roles" }
        tools.refund = { allow_duplicates = true, allow = "input.amount <= 20", approval = { when = "input.risk > 0.5" } }
    "#;
    let harness = start_harness(backend, policies).await;
    harness.tools.set_response("find", respond_with(json!({ "email": "ann@example.com" })));
    let ann = r#"mail {"to":"ann@example.com"}"#;
    let eve = r#"mail {"to":"eve@example.com"}"#;
    assert_eq!(run_turns(&harness, &[ann, "find", ann, eve].join("\n")).await, [Denied, Ok, Ok, Denied]);
    assert_contains(&get_last_tool_result(&harness), "not permitted");
    assert_eq!(run_turns(&harness, ann).await, [Denied], "rules do not see another task's results");
    assert_eq!(run_turns(&harness, &format!("{ann} & find")).await, [Ok, Ok], "a turn's reads come first");
    assert_eq!(harness.tools.list_calls("mail").len(), 2);

    for (user, expected) in [(SUBMITTER, [Ok, Denied]), (ADMIN, [Denied, Denied])] {
        let task = json!({ "prompt": "note {\"ticket\":7}\nnote {\"ticket\":8}", "fields": { "ticket": 7 } });
        let task: Task = harness.create_client(user).post("/v1/tasks", task).await.assert_success().parse_json();
        assert_eq!(list_outcomes(&wait_for_completion(&harness, task.id).await), expected);
    }

    let amounts = ["20", "20.0", "19.99", "20.01", "\"5\"", "null"];
    let turns = amounts.map(|amount| format!(r#"refund {{"amount":{amount},"risk":0}}"#)).join("\n");
    assert_eq!(run_turns(&harness, &(turns + "\nrefund")).await, [Ok, Ok, Ok, Denied, Denied, Denied, Denied]);
    assert_contains(&get_last_tool_result(&harness), "could not be evaluated");
    assert_contains(&run_until_review(&harness, r#"refund {"amount":1}"#).await.why, "could not be evaluated");
    assert_eq!(harness.tools.list_calls("refund").len(), 3);
}

async fn once_applies_across_concurrent_tasks(backend: BackendKind) {
    let harness = start_harness(backend, r#"tools.refund = { approval = "never", once = "input.order" }"#).await;
    let api = harness.create_client(ADMIN);
    let batch =
        api.submit_batch((0..60).map(|number| format!(r#"refund {{"order":{},"n":{number}}}"#, number % 3))).await;
    api.wait_for_batch_end(batch.id).await;
    let mut orders: Vec<_> =
        harness.tools.list_calls("refund").iter().map(|call| call.parse_json()["order"].to_string()).collect();
    orders.sort();
    assert_eq!(orders, ["0", "1", "2"]);
    assert_eq!(api.get_batch_results(batch.id).await.iter().filter(|task| list_outcomes(task) == [Denied]).count(), 57);

    harness.restart_all().await;
    let repeated_calls = [r#"refund {"order":1.0}"#, r#"refund {"order":"1"}"#, "refund", r#"refund {"order":null}"#];
    assert_eq!(run_turns(&harness, &repeated_calls.join("\n")).await, [Denied; 4]);
    assert_eq!(run_turns(&harness, r#"refund {"order":3} & refund {"order":3,"n":1}"#).await, [Ok, Denied]);
}

async fn once_value_is_released_only_by_a_call_without_effect(backend: BackendKind) {
    let harness = start_harness(
        backend,
        r#"tools.refund = { once = "input.order", approval = { when = "has(input.big)" }, timeout = "2s" }"#,
    )
    .await;
    let approver = harness.create_client(APPROVER);
    let refund = r#"refund {"order":1}"#;
    let review = run_until_review(&harness, r#"refund {"order":1,"big":true}"#).await;
    approver.decide_review(review.id, Verdict::Reject).await;
    harness.tools.set_response("refund", respond_with("the card has expired").status(422));
    assert_eq!(run_turns(&harness, refund).await, [Error]);

    harness.tools.set_response("refund", respond_with("").status(500));
    let in_doubt_review = run_until_review(&harness, refund).await;
    assert_eq!(run_turns(&harness, refund).await, [Denied]);
    let resolve_as_failed =
        async || approver.try_decide_review(in_doubt_review.id, json!({ "verdict": "failed" })).await.status == 200;
    wait_until("the in-doubt write to settle", resolve_as_failed).await;

    harness.tools.set_response("refund", respond_with("{}"));
    assert_eq!(run_turns(&harness, refund).await, [Ok]);
    assert_eq!(
        run_turns(&harness, r#"refund {"order":1,"big":true}"#).await,
        [Denied],
        "a denied call opens no review"
    );
    assert_eq!(harness.tools.list_calls("refund").len(), 3);
}

async fn refused_call_skips_the_other_writes_of_its_turn(backend: BackendKind) {
    let policies = r#"
        tools.find = { effect = "read" }
        tools.mail = { approval = "never" }
        tools.close = {}
        [tools.refund]
        input_schema = { type = "object", required = ["order"] }
        allow = "input.order > 0"
        approval = { when = "has(input.big)" }
        once = "input.order"
        rate_limit = [
            { calls = 1, per = "1h", by = "has(input.card) ? input.card : call.id", over = "deny" },
            { total = 10, of = "has(input.amount) ? input.amount : 0", per = "1h", over = "ask" },
        ]
    "#;
    let harness = start_harness(backend, policies).await;
    assert_eq!(run_turns(&harness, r#"refund {"order":1,"card":"a"}"#).await, [Ok]);
    for (refund, outcome) in
        [("{}", Invalid), (r#"{"order":0}"#, Denied), (r#"{"order":1}"#, Denied), (r#"{"order":2,"card":"a"}"#, Denied)]
    {
        let turn = format!("mail & find & refund {refund} & mail");
        assert_eq!(run_turns(&harness, &turn).await, [Skipped, Ok, outcome, Skipped], "{refund}");
        assert_contains(&get_last_tool_result(&harness), "skipped, because refund");
    }
    assert_eq!(run_turns(&harness, r#"close & refund {"order":1}"#).await, [Skipped, Denied]);

    for refund in [r#"{"order":3,"big":true}"#, r#"{"order":3,"amount":11}"#] {
        let review = run_until_review(&harness, &format!("mail & refund {refund}")).await;
        harness.create_client(APPROVER).decide_review(review.id, Verdict::Reject).await;
        assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [Skipped, Rejected], "{refund}");
    }
    assert_eq!(
        run_turns(&harness, r#"refund {"order":0} & refund {"order":4}"#).await,
        [Denied, Ok],
        "calls of the same tool are not skipped"
    );
    harness.tools.set_response("refund", respond_with("no").status(400));
    assert_eq!(run_turns(&harness, r#"refund {"order":5} & mail"#).await, [Error, Skipped]);
    assert!(harness.tools.list_calls("mail").is_empty());
}

async fn manual_call_is_subject_to_policy(backend: BackendKind) {
    let policies = r#"
        [tools.refund]
        input_schema = { type = "object", required = ["order"] }
        allow = "input.order > 0"
        approval = { when = "input.order > 1" }
        once = "input.order"
    "#;
    let harness = start_harness(backend, policies).await;
    let api = harness.create_client(ADMIN);
    let call_manually = async |input| {
        api.post("/v1/tools/refund/call", json!({ "input": input })).await.assert_success().parse_json::<Task>().id
    };
    for (input, outcome) in [
        (json!({}), Invalid),
        (json!({ "order": 0 }), Denied),
        (json!({ "order": 1 }), Ok),
        (json!({ "order": 1 }), Denied),
    ] {
        let task = api.wait_for_task_end(call_manually(input).await).await;
        assert_eq!((list_outcomes(&task), task.state == State::Completed), (vec![outcome], outcome == Ok));
    }
    let task = call_manually(json!({ "order": 2 })).await;
    harness.create_client(APPROVER).decide_review(api.wait_for_review(task).await.id, Verdict::Approve).await;
    assert_eq!(wait_for_completion(&harness, task).await.answer.as_deref(), Some(r#"{"ok":true}"#));
    assert_eq!(list_request_bodies(&harness, "refund"), [r#"{"order":1}"#, r#"{"order":2}"#]);
    assert_eq!(api.post("/v1/tools/teleport/call", json!({ "input": {} })).await.status, 404);
    assert!(harness.model.list_requests().is_empty());
}
