//! The approval of a user who has been removed from `[users]` does not count.

use super::*;
use crate::support::SECOND_APPROVER;
use crate::support::backends::on_both_backends;
use serde_json::json;
use turno_types::api::Verdict;

on_both_backends!(removed_user_does_not_count_towards_a_quorum, unstarted_call_approved_by_a_removed_user_asks_again);

const POLICIES: &str = "tools = { pay.approval.approvers = 2, refund.approval = 'always' }";
const CONTRACTOR: &str = "contractor";

async fn start_with_contractor(backend: BackendKind) -> Harness {
    start_harness(backend, &format!("users.{CONTRACTOR}.roles = ['approve']\n{POLICIES}")).await
}

async fn remove_contractor(harness: &Harness) {
    harness.write_config(&build_config(POLICIES));
    harness.restart_all().await;
}

async fn removed_user_does_not_count_towards_a_quorum(backend: BackendKind) {
    let harness = start_with_contractor(backend).await;
    let review = run_until_review(&harness, "pay").await;
    harness.create_client(CONTRACTOR).decide_review(review.id, Verdict::Approve).await;
    remove_contractor(&harness).await;

    assert!(harness.create_client(APPROVER).wait_for_review(review.task).await.signed_by.is_empty());
    assert_eq!(harness.create_client(APPROVER).decide_review(review.id, Verdict::Approve).await.open, Some(review.id));
    assert_eq!(harness.create_client(SECOND_APPROVER).decide_review(review.id, Verdict::Approve).await.open, None);
    assert_eq!(wait_for_completion(&harness, review.task).await.calls[0].approvers, [APPROVER, SECOND_APPROVER]);
}

async fn unstarted_call_approved_by_a_removed_user_asks_again(backend: BackendKind) {
    let harness = start_with_contractor(backend).await;
    let review = run_until_review(&harness, "refund").await;
    harness.create_client(ADMIN).post("/v1/pause", json!({ "tool": "refund" })).await.assert_success();
    harness.create_client(CONTRACTOR).decide_review(review.id, Verdict::Approve).await;
    harness.create_client(ADMIN).wait_for_reason(review.task, Reason::Paused).await;
    remove_contractor(&harness).await;

    harness.create_client(ADMIN).post("/v1/resume", json!({ "tool": "refund" })).await.assert_success();
    assert_ne!(harness.create_client(APPROVER).wait_for_review(review.task).await.id, review.id);
    assert!(list_request_bodies(&harness, "refund").is_empty());
}
