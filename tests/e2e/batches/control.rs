//! Pause, resume, cancel, retry and reply.

use super::*;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{Latch, reply_with_error, script_turns};
use crate::support::{ADMIN, APPROVER, SUBMITTER, respond_with};
use turno_types::api::{BatchState, Outcome, ReviewKind, Task, Verdict};

on_both_backends!(
    pause_stops_the_next_call,
    trial_limit_holds_the_remaining_rows,
    cancel_closes_open_approvals,
    cancel_keeps_the_outcome_of_writes_in_flight,
    retry_repeats_no_write,
    large_batch_is_cancelled_and_retried,
    reply_continues_a_completed_conversation,
);

async fn pause_stops_the_next_call(backend: BackendKind) {
    let latch = Latch::new();
    let script_latch = latch.clone();
    let harness = Harness::start_processes(backend, &build_config(""), move |request| {
        send_one_mail(request).wait_for_latch(&script_latch)
    })
    .await;
    let api = harness.create_client(SUBMITTER);
    let batch = upload_file(&api, "", build_csv(1..=5)).await;
    let single_task = api.submit_task(&format_ticket(9)).await;
    wait_until("every task's first model request", async || harness.model.list_requests().len() == 6).await;
    send_command(&api, batch.id, "pause").await;
    send_command(&api, batch.id.get_task_id(5), "pause").await;
    send_command(&api, single_task.id, "pause").await;
    latch.release();
    assert_eq!(wait_for_reason_count(&api, batch.id, Reason::Paused, 5).await.state, BatchState::Paused);
    api.wait_for_reason(single_task.id, Reason::Paused).await;

    harness.restart_all().await;
    assert!(list_mail_subjects(&harness).is_empty());
    send_command(&api, batch.id, "resume").await;
    wait_for_batch(&api, batch.id, "complete except for one task", |batch| batch.counts[&State::Completed] == 4).await;
    assert_eq!(
        list_mail_subjects(&harness),
        format_tickets(1..=4),
        "resuming a batch does not resume an individually paused task"
    );
    for task in [batch.id.get_task_id(5), single_task.id] {
        send_command(&api, task, "resume").await;
        api.wait_for_state(task, State::Completed).await;
    }
    assert_eq!(harness.model.list_requests().len(), 12, "no turn was discarded");
    assert_problem(try_send_command(&api, single_task.id, "pause", json!({})).await, 409, "too late");
}

async fn trial_limit_holds_the_remaining_rows(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(SUBMITTER);
    let batch = upload_file(&api, "limit=20", build_csv(1..=50)).await;
    let held_batch = wait_for_batch(&api, batch.id, "held", |batch| batch.state == BatchState::Held).await;
    assert_eq!((held_batch.counts[&State::Completed], held_batch.reasons[&Reason::Paused]), (20, 30));
    assert_eq!(api.get_task(batch.id.get_task_id(21)).await.reason, Some(Reason::Paused));
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=20));

    try_send_command(&api, batch.id, "resume", json!({ "budget": 10 })).await.assert_success();
    assert_eq!(wait_for_completion(&api, batch.id).await.state, BatchState::Finished);
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=50));
}

async fn cancel_closes_open_approvals(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), |request| {
        reply_with_call("refund", json!({ "order": request.get_prompt() }))
    })
    .await;
    let api = harness.create_client(SUBMITTER);
    let approver = harness.create_client(APPROVER);
    let batch = upload_file(&api, "limit=3", build_csv(1..=5)).await;
    wait_for_reason_count(&api, batch.id, Reason::Approval, 3).await;
    let open_reviews = approver.list_reviews().await;
    send_command(&api, batch.id.get_task_id(1), "cancel").await;
    assert_eq!(approver.list_reviews().await.len(), 2);

    let cancelled: Batch = try_send_command(&api, batch.id, "cancel", json!({ "reason": "Wrong file" }))
        .await
        .assert_success()
        .parse_json();
    assert_eq!((cancelled.state, cancelled.counts[&State::Cancelled]), (BatchState::Cancelled, 5));
    assert!(approver.list_reviews().await.is_empty());
    assert_eq!(api.get_batch(batch.id).await.unsuccessful_calls, [(Outcome::Cancelled, 3)].into());
    for approval in open_reviews {
        assert_eq!(approver.try_decide_review(approval.id, json!({ "verdict": "approve" })).await.status, 409);
    }
    let task = api.get_task(batch.id.get_task_id(2)).await;
    assert_eq!((task.calls[0].outcome, task.detail.as_deref()), (Outcome::Cancelled, Some("Wrong file")));
    assert_problem(try_send_command(&api, batch.id, "resume", json!({})).await, 409, "retry");
    assert_problem(try_send_command(&api, task.id, "retry", json!({})).await, 409, "retry the batch");
    assert!(harness.tools.list_all_calls().is_empty());

    harness.model.set_script(|_| reply_with_text("Done."));
    send_command(&api, batch.id, "retry").await;
    approver.decide_review(approver.wait_for_review(task.id).await.id, Verdict::Approve).await;
    assert_eq!(
        api.wait_for_state(task.id, State::Completed).await.calls[0].outcome,
        Outcome::Ok,
        "a retry requests approval again"
    );
    assert_eq!(harness.tools.list_all_calls().len(), 1);
}

async fn cancel_keeps_the_outcome_of_writes_in_flight(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let latch = Latch::new();
    let script_latch = latch.clone();
    harness.tools.set_script("mail", move |mail| {
        if mail.parse_json()["about"] == format_ticket(1) {
            respond_with("sent")
        } else {
            respond_with("").drop_connection()
        }
        .wait_for_latch(&script_latch)
    });
    let batch = upload_file(&api, "", build_csv(1..=2)).await;
    harness.tools.wait_for_calls("mail", 2).await;
    send_command(&api, batch.id, "cancel").await;
    assert_eq!(api.get_batch(batch.id).await.counts[&State::Running], 2);

    latch.release();
    api.wait_for_batch_end(batch.id).await;
    let final_states: Vec<_> =
        api.get_batch_results(batch.id).await.iter().map(|task| (task.state, task.calls[0].outcome)).collect();
    assert_eq!(final_states, [(State::Cancelled, Outcome::Ok), (State::Cancelled, Outcome::InDoubt)]);
    let review = api.wait_for_review(batch.id.get_task_id(2)).await;
    assert_eq!(review.kind, ReviewKind::Doubt);
    api.decide_review(review.id, Verdict::Done).await;

    send_command(&api, batch.id, "retry").await;
    wait_for_completion(&api, batch.id).await;
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=2));
}

async fn retry_repeats_no_write(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), |request| match request.get_turn_index() {
        1 if request.get_prompt() != format_ticket(1) => reply_with_error(400, "invalid_request_error", "No good"),
        _ => send_one_mail(request),
    })
    .await;
    let api = harness.create_client(SUBMITTER);
    let batch = upload_file(&api, "", build_csv(1..=5)).await;
    assert_eq!(api.wait_for_batch_end(batch.id).await.reasons[&Reason::ModelError], 4);
    assert_problem(
        try_send_command(&api, batch.id.get_task_id(1), "retry", json!({})).await,
        409,
        "only a failed or cancelled",
    );

    harness.model.set_script(send_one_mail);
    send_command(&api, batch.id.get_task_id(2), "retry").await;
    try_send_command(&api, batch.id.get_task_id(3), "retry", json!({ "fresh": true })).await.assert_success();
    send_command(&api, batch.id, "retry").await;
    wait_for_completion(&api, batch.id).await;
    assert_eq!(
        list_mail_subjects(&harness),
        format_tickets([1, 2, 3, 3, 4, 5]),
        "only a `fresh` retry repeats a write"
    );
}

async fn large_batch_is_cancelled_and_retried(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(SUBMITTER);
    let batch = upload_file(&api, "limit=2", build_csv(1..=2500)).await;
    wait_for_batch(&api, batch.id, "held", |batch| batch.state == BatchState::Held).await;
    send_command(&api, batch.id.get_task_id(3), "cancel").await;
    let cancelled: Batch = try_send_command(&api, batch.id, "cancel", json!({})).await.assert_success().parse_json();
    assert_eq!(
        cancelled.counts[&State::Cancelled],
        2498,
        "tasks count as cancelled before the propagation reaches them"
    );

    wait_until("the retry to be accepted", async || {
        try_send_command(&api, batch.id, "retry", json!({})).await.status == 200
    })
    .await;
    let restored = wait_for_batch(&api, batch.id, "restored", |batch| batch.counts[&State::Cancelled] == 1).await;
    assert_eq!((restored.state, restored.counts[&State::Waiting]), (BatchState::Held, 2497));
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=2));
}

async fn reply_continues_a_completed_conversation(backend: BackendKind) {
    let latch = Latch::new();
    let script = script_turns([
        reply_with_call("find", "{}").wait_for_latch(&latch),
        reply_with_text("First."),
        reply_with_call("find", "{}"),
        reply_with_text("Second."),
    ]);
    let harness = Harness::start_processes(backend, &build_config("max_turns = 2"), script).await;
    let api = harness.create_client(SUBMITTER);
    let batch = upload_file(&api, "", build_csv([1])).await;
    let id = batch.id.get_task_id(1);
    let reply = json!({ "text": "And also", "key": "mail-2" });
    let path = format!("/v1/tasks/{id}/reply");
    assert_problem(api.post(&path, &reply).await, 409, "only a finished conversation");
    latch.release();
    api.wait_for_state(id, State::Completed).await;

    assert_problem(api.post(&path, json!({ "text": " " })).await, 400, "empty");
    api.post(&path, &reply).await.assert_success();
    assert_eq!(api.wait_for_state(id, State::Completed).await.answer.as_deref(), Some("Second."));
    assert_eq!(
        api.post(&path, &reply).await.assert_success().parse_json::<Task>().state,
        State::Completed,
        "a reply with a known `key` is ignored"
    );
    assert_eq!(harness.model.list_requests()[2].get_last_text(), "And also");
    assert_eq!(api.get_batch(batch.id).await.cost, Usd(4 * TURN_COST.0));
}
