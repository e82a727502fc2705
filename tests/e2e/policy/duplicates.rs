//! A write is not sent twice because the model proposed it twice, or spelled its `once` value differently.

use super::*;
use crate::support::backends::on_both_backends;
use crate::support::respond_with;
use Outcome::{Denied, Error, Ok, Rejected, Skipped};
use serde_json::json;
use turno_backends::sqlite::SqliteStore;
use turno_core::keys::format_once_key;
use turno_core::repository::Repository;
use turno_store::Write;
use turno_types::api::Verdict;

on_both_backends!(identical_write_is_skipped_until_the_user_writes_again, once_ignores_spacing_and_numeric_spelling);

const POLICIES: &str = r#"
    tools.mail.approval = "never"
    tools.tick = { approval = "never", allow_duplicates = true }
    tools.find.effect = "read"
    tools.refund.approval = "always"
    tools.credit = { approval = "never", once = "input.id" }
"#;

async fn identical_write_is_skipped_until_the_user_writes_again(backend: BackendKind) {
    let harness = start_harness(backend, POLICIES).await;
    harness.tools.set_response("mail", respond_with("message 7"));
    let turns = [r#"mail {"to":"a","n":1} & mail {"to":"a","n":1}"#, "find", r#"mail {"n": 1.0, "to": "a"}"#];
    let task = submit_turns(&harness, &turns.join("\n")).await;
    assert_eq!(list_outcomes(&wait_for_completion(&harness, task).await), [Ok, Skipped, Ok, Skipped]);
    assert_contains(&get_last_tool_result(&harness), "already succeeded. Its result:\nmessage 7");
    assert_eq!(list_request_bodies(&harness, "mail").len(), 1);

    harness.model.set_script(|request| match request.get_turn_index() {
        4 => reply_empty().call("mail", r#"{"to":"a","n":1}"#),
        _ => reply_with_text("Done."),
    });
    harness
        .create_client(SUBMITTER)
        .post(&format!("/v1/tasks/{task}/reply"), json!({ "text": "Send it again." }))
        .await
        .assert_success();
    assert_eq!(list_outcomes(&wait_for_completion(&harness, task).await)[4..], [Ok]);
}

#[tokio::test]
async fn only_a_write_that_may_still_be_in_effect_is_a_duplicate() {
    let harness = start_harness(BackendKind::Embedded, POLICIES).await;
    assert_eq!(run_turns(&harness, "tick & tick\ntick\nfind & find").await, [Ok; 5]);
    let toggles = [r#"mail {"on":true}"#, r#"mail {"on":false}"#, r#"mail {"on":true}"#];
    for separator in ["\n", " & "] {
        assert_eq!(run_turns(&harness, &toggles.join(separator)).await, [Ok; 3]);
    }

    harness.tools.set_script("mail", |call| respond_with("").status(if call.body.contains("bad") { 404 } else { 200 }));
    assert_eq!(run_turns(&harness, "mail {\"bad\":1}\nmail {\"bad\":1}").await, [Error, Error]);
    assert_eq!(run_turns(&harness, "mail\nmail {\"bad\":1}\nmail").await, [Ok, Error, Skipped]);
}

#[tokio::test]
async fn duplicate_of_a_failure_that_may_have_acted_skips_its_turn() {
    let policies = r#"
        tools.mail.approval = "never"
        tools.refund = { approval = "never", http = { url = "{tools}/refund", error_when = "true" } }
    "#;
    let harness = start_harness(BackendKind::Embedded, policies).await;
    assert_eq!(run_turns(&harness, "refund\nrefund & mail").await, [Error, Skipped, Skipped]);
    assert_eq!((list_request_bodies(&harness, "refund").len(), list_request_bodies(&harness, "mail").len()), (1, 0));
}

#[tokio::test]
async fn retry_of_a_completed_task_resends_only_its_failed_call() {
    let harness = start_harness(BackendKind::Embedded, POLICIES).await;
    harness.tools.set_script("mail", |call| respond_with(json!({ "ok": call.body.contains("first") })));
    let calls = r#"mail {"first":1} & mail {"second":1}"#;
    let task = submit_turns(&harness, calls).await;
    assert_eq!(list_outcomes(&wait_for_completion(&harness, task).await), [Ok, Error]);

    harness.tools.set_script("mail", |_| respond_with("sent"));
    harness.model.set_script(|request| match request.get_turn_index() {
        2 => crate::support::mock_api::reply_with_call("mail", r#"{"first":1}"#).call("mail", r#"{"second":1}"#),
        _ => crate::support::mock_api::reply_with_text("Done."),
    });
    harness.create_client(ADMIN).post(&format!("/v1/tasks/{task}/retry"), json!({})).await.assert_success();
    assert_eq!(list_outcomes(&wait_for_completion(&harness, task).await), [Ok, Error, Skipped, Ok]);
}

#[tokio::test]
async fn duplicate_opens_no_second_review() {
    let harness = start_harness(BackendKind::Embedded, POLICIES).await;
    let approver = harness.create_client(APPROVER);

    let review = run_until_review(&harness, "refund & refund\nrefund").await;
    assert_eq!(approver.list_reviews().await.len(), 1);
    approver
        .try_decide_review(review.id, json!({ "verdict": Verdict::Reject, "reason": "Too late" }))
        .await
        .assert_success();
    assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [Rejected; 3]);
    assert_contains(&get_last_tool_result(&harness), "Too late");

    let review = run_until_review(&harness, "refund\nrefund {\"other\":1} & refund").await;
    approver.try_decide_review(review.id, json!({ "verdict": Verdict::Reject })).await.assert_success();
    harness.create_client(ADMIN).wait_for_state(review.task, State::Waiting).await;
    let [other] = approver.list_reviews().await.try_into().unwrap();
    approver.try_decide_review(other.id, json!({ "verdict": Verdict::Reject })).await.assert_success();
    assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [Rejected; 3]);

    let review =
        run_until_review(&harness, "refund {\"amount\":80}\nrefund {\"amount\":80}\nrefund {\"amount\":40}").await;
    approver
        .try_decide_review(review.id, json!({ "verdict": Verdict::Approve, "input": { "amount": 40 } }))
        .await
        .assert_success();
    assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [Ok, Skipped, Skipped]);
    assert_eq!(list_request_bodies(&harness, "refund"), [r#"{"amount":40}"#]);
}

async fn run_credit(harness: &Harness, id: &str) -> Outcome {
    run_turns(harness, &format!(r#"credit {{"id":{id}}}"#)).await[0]
}

async fn once_ignores_spacing_and_numeric_spelling(backend: BackendKind) {
    let harness = start_harness(backend, POLICIES).await;
    assert_eq!(run_credit(&harness, r#""0101""#).await, Ok);
    for id in [r#""101""#, r#""0101""#, r#""101.0""#, r#"" 101""#, r#""+101""#, "101"] {
        assert_eq!(run_credit(&harness, id).await, Denied, "{id}");
    }
    for (id, expected) in [(r#""a-1""#, Ok), (r#""A-1""#, Ok), (r#""A-1 ""#, Denied)] {
        assert_eq!(run_credit(&harness, id).await, expected, "{id}");
    }
}

#[tokio::test]
async fn once_value_stored_verbatim_by_format_1_still_denies() {
    let harness =
        Harness::builder(BackendKind::Embedded, &format!("backend.data_dir = 'data'\n{}", build_config(POLICIES)))
            .build(call_listed_tools);
    let repository =
        Repository::open(std::sync::Arc::new(SqliteStore::open(&harness.resolve_path("data")).unwrap()), 0)
            .await
            .unwrap();
    let key = format_once_key(&repository.hasher.hash_parts(&["once", "credit", "007"]));
    repository.apply_writes(vec![Write::Set { key, value: Some("an earlier call".into()) }]).await.unwrap();
    drop(repository);
    harness.start_all().await;
    assert_eq!(run_credit(&harness, r#""007""#).await, Denied);
}
