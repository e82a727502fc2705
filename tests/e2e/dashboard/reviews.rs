//! What a review contains and how a decision is recorded, through the API and the CLI.

use super::shop::{BULK_CALL_COUNT, start_shop};
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, APPROVER, Harness, SECOND_APPROVER, SUBMITTER, respond_with, wait_until};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use turno_types::api::{Approval, Decided, Outcome, Page, Problem, Role, State, Verdict};

on_both_backends!(
    review_and_task_show_the_whole_conversation,
    edit_that_breaks_once_or_a_limit_is_refused,
    resent_decision_succeeds_and_changes_nothing,
    bulk_decision_names_the_cause_of_each_refusal,
    reviews_of_one_task_share_one_journal_load,
    long_conversation_shortens_pages,
);

async fn submit_for_review(harness: &Harness, prompt: &str) -> Approval {
    let task = harness.create_client(SUBMITTER).submit_task(prompt).await;
    harness.create_client(APPROVER).wait_for_review(task.id).await
}

#[track_caller]
fn assert_contains_in_order(text: &str, parts: &[&str]) {
    parts.iter().fold(text, |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in {text}")).1);
}

async fn review_and_task_show_the_whole_conversation(backend: BackendKind) {
    let harness = start_shop(backend).await;
    let api = harness.create_client(ADMIN);
    let task_id = api.submit_task("ask A-1").await.id;
    api.wait_for_state(task_id, State::Completed).await;
    api.post(&format!("/v1/tasks/{task_id}/reply"), json!({ "text": "Yes please cancel it" })).await.assert_success();

    let review = api.wait_for_review(task_id).await;
    let messages: Vec<_> = review.messages.iter().map(|message| (message.role, &*message.text)).collect();
    let question = "Shall I cancel order A-1?";
    assert_eq!(messages, [(Role::User, "ask A-1"), (Role::Assistant, question), (Role::User, "Yes please cancel it")]);
    assert_eq!(&*review.prompt, "Yes please cancel it");
    assert_eq!(api.get_task(task_id).await.messages, review.messages);
    let output = harness.run_cli(APPROVER, &["approvals"]).await.assert_exit_code(0).stdout;
    assert_contains_in_order(&output, &["Refund 49.90 EUR", "ask A-1", question, "Yes please cancel it"]);

    api.decide_review(review.id, Verdict::Approve).await;
    api.wait_for_state(task_id, State::Completed).await;
    let output = harness.run_cli(ADMIN, &["show", &task_id.to_string()]).await.assert_exit_code(0).stdout;
    assert_contains_in_order(&output, &["ask A-1", question, "Yes please cancel it", "refunded", "Done."]);
}

async fn edit_that_breaks_once_or_a_limit_is_refused(backend: BackendKind) {
    let harness = start_shop(backend).await;
    let api = harness.create_client(ADMIN);
    let build_edit = |order, amount| json!({ "verdict": "approve", "input": { "order": order, "amount": amount } });
    let first = submit_for_review(&harness, "refund A-1").await;
    api.try_decide_review(first.id, build_edit("A-1", 99_000)).await.assert_success();
    api.wait_for_state(first.task, State::Completed).await;

    let second = submit_for_review(&harness, "refund A-2").await;
    for (edit, cause) in [(build_edit("A-1", 5), "only once"), (build_edit("A-2", 2000), "exceed the limit")] {
        let problem: Problem = api.try_decide_review(second.id, edit).await.parse_json();
        assert_eq!(problem.status, 400);
        assert_contains_in_order(&problem.detail, &["the edit was not taken", cause]);
        let review = api.wait_for_review(second.task).await;
        assert_eq!((review.id, &review.input), (second.id, &second.input));
    }
    api.try_decide_review(second.id, build_edit("A-2", 1000)).await.assert_success();
    assert_eq!(api.wait_for_state(second.task, State::Completed).await.calls[0].outcome, Outcome::Ok);
}

async fn resent_decision_succeeds_and_changes_nothing(backend: BackendKind) {
    let harness = start_shop(backend).await;
    let approver = harness.create_client(APPROVER);
    let review = submit_for_review(&harness, "wire now").await;
    let edit = json!({ "verdict": "approve", "input": { "amount": 5 }, "key": "k" });
    let first: Decided = approver.try_decide_review(review.id, &edit).await.assert_success().parse_json();
    let second: Decided = approver.try_decide_review(review.id, &edit).await.assert_success().parse_json();
    assert_eq!(second.open, first.open);
    let successor = approver.wait_for_review(review.task).await;
    assert_eq!(Some(successor.id), first.open);
    assert_eq!(successor.signed_by, [APPROVER]);

    // A key identifies one decision by one user.
    assert_eq!(harness.create_client(SECOND_APPROVER).try_decide_review(review.id, &edit).await.status, 409);
    assert_eq!(approver.try_decide_review(review.id, json!({ "verdict": "reject", "key": "k" })).await.status, 409);
    assert_eq!(approver.try_decide_review(review.id, json!({ "verdict": "approve", "key": "k" })).await.status, 409);

    let bulk = json!({ "ids": [successor.id], "verdict": "approve", "key": "k" });
    for _ in 0..2 {
        let results: Vec<Decided> = harness
            .create_client(SECOND_APPROVER)
            .post("/v1/approvals/decisions", &bulk)
            .await
            .assert_success()
            .parse_json();
        assert!(results[0].problem.is_none(), "{results:?}");
        harness.create_client(ADMIN).wait_for_state(review.task, State::Completed).await;
    }
    assert_eq!(harness.tools.list_calls("wire").len(), 1);
}

async fn bulk_decision_names_the_cause_of_each_refusal(backend: BackendKind) {
    let harness = start_shop(backend).await;
    let rejected = submit_for_review(&harness, "refund A-1").await;
    let open = submit_for_review(&harness, "refund A-2").await;
    let in_doubt = submit_for_review(&harness, "ship ana").await;
    assert_eq!(in_doubt.summary.as_deref(), Some("Ship a parcel to ana"));
    harness.create_client(ADMIN).decide_review(rejected.id, Verdict::Reject).await;

    let ids = [rejected.id, open.id, in_doubt.id, open.id];
    let body = json!({ "ids": ids, "verdict": "approve" });
    let results: Vec<Decided> =
        harness.create_client(APPROVER).post("/v1/approvals/decisions", body).await.assert_success().parse_json();
    assert_eq!(results.iter().map(|result| result.id).collect::<Vec<_>>(), ids);
    assert!(results[1].problem.is_none());
    for (index, cause) in [(0, "closed: rejected by admin"), (2, "is a doubt"), (3, "closed: approved by approver")] {
        assert_contains_in_order(&results[index].problem.as_ref().unwrap().detail, &[cause]);
    }
}

/// Submits a `bulk` task and waits for all of its reviews. Returns the task's id.
async fn submit_bulk_task(harness: &Harness, prompt: &str) -> String {
    let api = harness.create_client(ADMIN);
    let task: Value = api.post("/v1/tasks", json!({ "prompt": prompt })).await.assert_success().parse_json();
    wait_until("all reviews to open", async || {
        api.get("/v1/status").await.parse_json::<Value>()["requests"]["approval"] == BULK_CALL_COUNT
    })
    .await;
    task["id"].as_str().unwrap().into()
}

fn read_peak_memory_bytes(harness: &Harness) -> usize {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", harness.get_server().get_pid().unwrap().as_raw_nonzero()));
    let line = status.unwrap().lines().find_map(|line| line.strip_prefix("VmHWM:").map(String::from)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

async fn reviews_of_one_task_share_one_journal_load(backend: BackendKind) {
    const RESULT_BYTES: usize = 1 << 20;
    let harness = start_shop(backend).await;
    let api = harness.create_client(ADMIN);
    harness.tools.set_response("export", respond_with("x".repeat(RESULT_BYTES)));
    submit_bulk_task(&harness, "bulk mail").await;

    let initial_bytes = read_peak_memory_bytes(&harness);
    let page: Page<Value> = api.get("/v1/approvals?limit=1000").await.assert_success().parse_json();
    assert_eq!(page.items.len(), BULK_CALL_COUNT);
    let listing_bytes = read_peak_memory_bytes(&harness) - initial_bytes;

    let ids: Vec<_> = page.items.iter().map(|review| &review["id"]).collect();
    let body = json!({ "ids": ids, "verdict": "reject" });
    let results: Vec<Decided> = api.post("/v1/approvals/decisions", body).await.assert_success().parse_json();
    assert!(results.iter().all(|result| result.problem.is_none()));
    let total_bytes = read_peak_memory_bytes(&harness) - initial_bytes;
    println!("peak memory grew by {listing_bytes} bytes for the list, and by {total_bytes} with the decisions");
    assert!(total_bytes < RESULT_BYTES * BULK_CALL_COUNT / 4, "{listing_bytes} bytes, then {total_bytes}");
}

async fn long_conversation_shortens_pages(backend: BackendKind) {
    let harness = start_shop(backend).await;
    let api = harness.create_client(ADMIN);
    let task_id = submit_bulk_task(&harness, &format!("bulk {}", "x".repeat(50_000))).await;

    for path in ["/v1/approvals?limit=1000".into(), format!("/v1/approvals?task={task_id}")] {
        let first_page_bytes = api.get(&path).await.assert_success().body.len();
        assert!(first_page_bytes < 9 << 20, "{path} returned {first_page_bytes} bytes");
        let reviews: Vec<Approval> = api.list_all(&path).await;
        assert_eq!(reviews.len(), BULK_CALL_COUNT);
        assert_eq!(reviews.iter().map(|review| review.id.seq).collect::<BTreeSet<_>>().len(), BULK_CALL_COUNT);
    }
}
