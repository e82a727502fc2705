//! Approvals: who can decide, edits to the input, and expiry.

use super::*;
use crate::support::backends::on_both_backends;
use crate::support::{SECOND_APPROVER, wait_until};
use futures_util::future::join_all;
use serde_json::{Value, json};
use turno_types::api::Outcome::{Denied, Expired, Invalid, Ok, Rejected, Skipped};
use turno_types::api::{Decided, Page, Verdict};
use turno_types::id::ReviewId;

on_both_backends!(
    review_shows_the_input_and_accepts_one_verdict,
    edited_input_is_authorized_again_and_resets_approvals,
    approvals_require_distinct_users_with_the_role,
    expired_review_never_runs_its_call,
    decisions_apply_in_any_order_and_one_wins_a_race,
    stricter_rules_apply_to_reviews_that_were_already_open,
    review_list_is_filtered_and_paged,
);

async fn get_decision_status(harness: &Harness, user: &str, id: ReviewId, verdict: &str) -> u16 {
    harness.create_client(user).try_decide_review(id, json!({ "verdict": verdict })).await.status
}

fn build_edit(input: Value) -> Value {
    json!({ "verdict": "approve", "input": input })
}

async fn review_shows_the_input_and_accepts_one_verdict(backend: BackendKind) {
    let policies = r#"
        [tools.refund]
        approval = { when = "input.amount > 20" }
        summary = "Refund {{ input.amount }} to {{ input.to }}"
    "#;
    let harness = start_harness(backend, policies).await;
    assert_eq!(run_turns(&harness, r#"refund {"amount":20}"#).await, [Ok]);
    let input = r#"{"to":"a\u202eb\u001b","amount":20.5,"id":9007199254740993123}"#;
    let prompt = format!("refund {input}");
    let approver = harness.create_client(APPROVER);
    let review = run_until_review(&harness, &prompt).await;
    assert_eq!(review.summary.as_deref(), Some(r"Refund 20.5 to a\u202eb\u001b"));
    assert_eq!((review.input.as_str(), &*review.prompt), (input, &*prompt));
    assert_contains(&review.why, "input.amount > 20");

    let id = review.id;
    assert_eq!(approver.get(&format!("/v1/approvals/{id}/decision?verdict=approve")).await.status, 405);
    assert_eq!(get_decision_status(&harness, APPROVER, id, "done").await, 400);
    assert_eq!(get_decision_status(&harness, APPROVER, id, "maybe").await, 400);
    assert_eq!(get_decision_status(&harness, APPROVER, ReviewId { seq: id.seq + 1, ..id }, "approve").await, 404);
    approver.try_decide_review(id, json!({ "verdict": "reject", "reason": "Offer a voucher." })).await.assert_success();
    assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [Rejected]);
    assert_contains(&get_last_tool_result(&harness), "Offer a voucher.");
    assert_eq!(get_decision_status(&harness, APPROVER, id, "approve").await, 409);

    let cancelled = run_until_review(&harness, &prompt).await;
    harness
        .create_client(SUBMITTER)
        .post(&format!("/v1/tasks/{}/cancel", cancelled.task), json!({}))
        .await
        .assert_success();
    assert_eq!(get_decision_status(&harness, APPROVER, cancelled.id, "approve").await, 409);
    assert_eq!((harness.tools.list_calls("refund").len(), approver.list_reviews().await.len()), (1, 0));
}

async fn edited_input_is_authorized_again_and_resets_approvals(backend: BackendKind) {
    let policies = r#"
        [tools.refund]
        input_schema = { type = "object", required = ["amount"] }
        allow = "input.amount <= 100"
        approval = { approvers = 2 }
        summary = "Refund {{ input.amount }}"
    "#;
    let harness = start_harness(backend, policies).await;
    let first_approver = harness.create_client(APPROVER);
    let second_approver = harness.create_client(SECOND_APPROVER);
    let review = run_until_review(&harness, r#"refund {"amount":90}"#).await;
    assert_eq!(first_approver.decide_review(review.id, Verdict::Approve).await.open, Some(review.id));
    for (input, expected_error) in [(json!({}), "schema"), (json!({ "amount": 101 }), "input.amount <= 100")] {
        let response = second_approver.try_decide_review(review.id, build_edit(input)).await;
        assert_eq!(response.status, 400);
        assert_contains(&response.to_text(), expected_error);
    }
    assert_eq!(
        first_approver.wait_for_review(review.task).await.signed_by,
        [APPROVER],
        "a rejected edit changes nothing"
    );

    let decided: Decided = second_approver
        .try_decide_review(review.id, build_edit(json!({ "amount": 40 })))
        .await
        .assert_success()
        .parse_json();
    let edited_review = first_approver.wait_for_review(review.task).await;
    assert_eq!((decided.open, edited_review.summary.as_deref()), (Some(edited_review.id), Some("Refund 40")));
    assert_eq!(edited_review.signed_by, [SECOND_APPROVER]);
    assert_eq!(
        get_decision_status(&harness, APPROVER, review.id, "approve").await,
        409,
        "that review id refers to the unedited input"
    );

    first_approver.decide_review(edited_review.id, Verdict::Approve).await;
    let call = wait_for_completion(&harness, review.task).await.calls.remove(0);
    assert_eq!((call.input.as_str(), call.proposed.unwrap().as_str()), (r#"{"amount":40}"#, r#"{"amount":90}"#));
    assert_eq!(list_request_bodies(&harness, "refund"), [r#"{"amount":40}"#]);
    assert_contains(&get_last_tool_result(&harness), r#"{"amount":40}"#);
}

async fn approvals_require_distinct_users_with_the_role(backend: BackendKind) {
    let policies = r#"
        users.fay.roles = ["submit", "approve", "finance"]
        users.finn.roles = ["approve", "finance"]
        tools.refund.approval = { approvers = 2, role = "finance", not_submitter = true }
    "#;
    let harness = start_harness(backend, policies).await;
    let task = harness.create_client("fay").submit_task("refund").await.id;
    let id = harness.create_client(APPROVER).wait_for_review(task).await.id;
    for (user, verdict, expected) in [
        (APPROVER, "approve", 403),
        (APPROVER, "reject", 403),
        ("fay", "approve", 403),
        (ADMIN, "approve", 200),
        (ADMIN, "approve", 409),
    ] {
        assert_eq!(get_decision_status(&harness, user, id, verdict).await, expected, "user {user}, verdict {verdict}");
    }
    assert_eq!(harness.create_client("fay").try_decide_review(id, build_edit(json!({ "n": 1 }))).await.status, 403);
    assert!(harness.tools.list_all_calls().is_empty());
    assert_eq!(harness.create_client("finn").decide_review(id, Verdict::Approve).await.open, None);
    assert_eq!(wait_for_completion(&harness, task).await.calls[0].approvers, [ADMIN, "finn"]);
    assert_eq!(harness.tools.list_calls("refund").len(), 1);
}

async fn expired_review_never_runs_its_call(backend: BackendKind) {
    let harness =
        start_harness(backend, r#"tools = { refund.approval.expires = "3s", mail.approval = "never" }"#).await;
    let review = run_until_review(&harness, "mail & refund").await;
    harness.restart_all().await;
    assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [Skipped, Expired]);
    assert_contains(&get_last_tool_result(&harness), "in time");
    assert_eq!(get_decision_status(&harness, ADMIN, review.id, "approve").await, 409);
    assert!(
        harness.tools.list_all_calls().is_empty() && harness.create_client(APPROVER).list_reviews().await.is_empty()
    );
}

async fn decisions_apply_in_any_order_and_one_wins_a_race(backend: BackendKind) {
    let harness = Harness::builder(backend, &build_config("tools.refund = {}"))
        .dispatcher_count(2)
        .start_processes(call_listed_tools)
        .await;
    let api = harness.create_client(APPROVER);
    let dispatchers = harness.list_dispatchers();
    let task = run_until_review(&harness, r#"refund {"n":0} & refund {"n":1} & refund {"n":2}"#).await.task;
    let reviews = api.list_reviews().await;
    for (index, verdict) in [(2, Verdict::Approve), (1, Verdict::Reject), (0, Verdict::Approve)] {
        assert!(harness.tools.list_all_calls().is_empty());
        api.decide_review(reviews[index].id, verdict).await;
    }
    assert_eq!(list_outcomes(&wait_for_completion(&harness, task).await), [Ok, Rejected, Ok]);
    assert_eq!(list_request_bodies(&harness, "refund"), [r#"{"n":0}"#, r#"{"n":2}"#]);

    let mut approved_count = 2;
    for _ in 0..4 {
        let review = run_until_review(&harness, "refund").await;
        let decisions = [(APPROVER, "approve"), (SECOND_APPROVER, "reject"), (ADMIN, "approve"), (APPROVER, "reject")];
        let race = decisions.iter().zip(dispatchers.iter().cycle()).map(async |((user, verdict), dispatcher)| {
            (
                dispatcher.create_client(user).try_decide_review(review.id, json!({ "verdict": verdict })).await.status,
                *verdict,
            )
        });
        let mut responses = join_all(race).await;
        responses.sort();
        assert_eq!(responses.iter().map(|(status, _)| *status).collect::<Vec<_>>(), [200, 409, 409, 409]);
        let is_approved = responses[0].1 == "approve";
        assert_eq!(
            list_outcomes(&wait_for_completion(&harness, review.task).await),
            [if is_approved { Ok } else { Rejected }]
        );
        approved_count += usize::from(is_approved);
    }
    assert_eq!(harness.tools.list_calls("refund").len(), approved_count);
}

async fn stricter_rules_apply_to_reviews_that_were_already_open(backend: BackendKind) {
    let harness = start_harness(backend, "tools = { rule = {}, schema = {}, gone = {}, role = {}, two = {} }").await;
    let [rule, schema, removed, role, two] =
        join_all(["rule", "schema", "gone", "role", "two"].map(|tool| run_until_review(&harness, tool)))
            .await
            .try_into()
            .unwrap();
    harness.write_config(&build_config(
        r#"
        users.finn.roles = ["approve", "finance"]
        [tools]
        rule.allow = "has(input.order)"
        schema.input_schema = { type = "object", required = ["order"] }
        role.approval.role = "finance"
        two.approval.approvers = 2
        "#,
    ));
    harness.restart_all().await;
    let api = harness.create_client(APPROVER);
    for (review, outcome) in [(rule, Denied), (schema, Invalid), (removed, Invalid)] {
        api.decide_review(review.id, Verdict::Approve).await;
        assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [outcome]);
    }
    assert_eq!(get_decision_status(&harness, APPROVER, role.id, "approve").await, 403);
    api.decide_review(two.id, Verdict::Approve).await;
    let reopened_review = api.wait_for_review(two.task).await;
    assert_eq!(
        (reopened_review.approvers, get_decision_status(&harness, APPROVER, reopened_review.id, "approve").await),
        (2, 409)
    );
    assert!(harness.tools.list_all_calls().is_empty());

    for review in [role, reopened_review] {
        harness.create_client("finn").decide_review(review.id, Verdict::Approve).await;
        assert_eq!(list_outcomes(&wait_for_completion(&harness, review.task).await), [Ok]);
    }
}

async fn review_list_is_filtered_and_paged(backend: BackendKind) {
    let harness = start_harness(backend, "tools = { refund = {}, mail = {} }").await;
    let api = harness.create_client(APPROVER);
    let oldest = run_until_review(&harness, "mail").await;
    let batch =
        harness.create_client(SUBMITTER).submit_batch(["refund", "mail", "refund", "refund & mail", "refund"]).await.id;
    wait_until("7 reviews", async || api.list_reviews().await.len() == 7).await;

    let list_ids = async |query: &str| -> Vec<_> {
        api.list_all::<Approval>(&format!("/v1/approvals?{query}")).await.iter().map(|review| review.id).collect()
    };
    let all_ids = list_ids("").await;
    assert_eq!((all_ids[0], &list_ids("limit=2").await), (oldest.id, &all_ids));
    assert_eq!(api.get("/v1/approvals?limit=2").await.parse_json::<Page<Approval>>().items.len(), 2);
    for (query, count) in [
        ("tool=mail&limit=1", 3),
        (&format!("batch={batch}"), 6),
        (&format!("batch={batch}&tool=mail"), 2),
        (&format!("task={}", batch.get_task_id(4)), 2),
        (&format!("task={}&agent=sales", batch.get_task_id(4)), 0),
        ("agent=support&kind=approval&older_than=0", 7),
        ("agent=sales", 0),
        ("kind=doubt", 0),
        ("older_than=3600", 0),
    ] {
        assert_eq!(list_ids(query).await.len(), count, "{query}");
    }
    for query in ["limit=0", "limit=1001", "after=nonsense", "colour=red"] {
        assert_eq!(api.get(&format!("/v1/approvals?{query}")).await.status, 400, "{query}");
    }

    api.decide_review(oldest.id, Verdict::Reject).await;
    let decided: Vec<Decided> = api
        .post("/v1/approvals/decisions", json!({ "ids": all_ids, "verdict": "approve" }))
        .await
        .assert_success()
        .parse_json();
    let problems: Vec<_> =
        decided.iter().filter_map(|decision| Some((decision.id, decision.problem.as_ref()?.status))).collect();
    assert_eq!(problems, [(oldest.id, 409)]);
    harness.create_client(ADMIN).wait_for_batch_end(batch).await;
    assert_eq!(harness.tools.list_all_calls().len(), 6);
}
