//! Turns that go through the Message Batches API.

use super::*;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{
    InjectedError, Latch, MOCK_API_KEY, reply_empty, reply_with_error, reply_with_thinking, script_turns,
};
use crate::support::{ADMIN, APPROVER};
use turno_types::api::{Status, Verdict};

on_both_backends!(
    turns_are_subject_to_policy_and_cost_half_price,
    each_result_type_is_handled,
    rejected_create_request_is_not_charged,
    unconfirmed_create_is_reconciled_among_foreign_batches,
    undelivered_create_request_is_resent,
    workers_can_be_killed_at_any_stage,
    missing_results_are_charged_and_requested_again,
    cancel_is_forwarded_to_the_api,
    response_to_an_outdated_turn_is_charged_and_discarded,
    pause_keeps_pending_turns_from_being_submitted,
    batch_budget_is_never_exceeded,
);

const HALF_TURN_COST: Usd = Usd(TURN_COST.0 / 2);

async fn wait_for_batched_requests(harness: &Harness, request_count: usize) {
    wait_until("turns to be in Message Batches", async || {
        harness.model.list_batches().iter().map(|batch| batch.request_count).sum::<usize>() >= request_count
    })
    .await;
}

/// Uploads one task, so that each of its turns is a separate Message Batch.
async fn upload_one_ticket(harness: &Harness) -> Batch {
    upload_file(&harness.create_client(ADMIN), "economy=true", build_csv([1])).await
}

async fn turns_are_subject_to_policy_and_cost_half_price(backend: BackendKind) {
    let latch = Latch::new();
    let input = r#"{"order":9007199254740993123}"#;
    let script_latch = latch.clone();
    let harness = Harness::start_processes(backend, &build_config("[worker]\nconcurrency = 8"), move |request| {
        match request.get_turn_index() {
            _ if request.get_prompt() == "Urgent" => reply_with_text("Done."),
            0 if request.get_prompt() == format_ticket(7) => {
                reply_with_thinking("Hm.").text("").call("refund", input).wait_for_latch(&script_latch)
            }
            _ => send_one_mail(request).wait_for_latch(&script_latch),
        }
    })
    .await;
    let api = harness.create_client(ADMIN);
    harness.model.interrupt_downloads(1);
    let batch = upload_file(&api, "economy=true", build_csv(1..=150)).await;
    wait_for_batched_requests(&harness, 150).await;
    assert_eq!(wait_for_reason_count(&api, batch.id, Reason::Model, 150).await.counts[&State::Running], 0);
    let urgent = api.wait_for_state(api.submit_task("Urgent").await.id, State::Completed).await;
    assert_eq!(urgent.cost, TURN_COST, "other tasks get the slots and use the Messages API");

    latch.release();
    let approval = harness.create_client(APPROVER).wait_for_review(batch.id.get_task_id(7)).await;
    assert_eq!(approval.input.as_str(), input);
    harness.create_client(APPROVER).decide_review(approval.id, Verdict::Approve).await;
    let batch = wait_for_completion(&api, batch.id).await;
    assert_eq!((batch.cost, batch.usage.output_tokens), (Usd(300 * HALF_TURN_COST.0), 300 * 20));
    assert_eq!(
        api.get_batch_results(batch.id).await.into_iter().flat_map(|task| task.answer).collect::<Vec<_>>(),
        format_tickets(1..=150)
    );
    assert_eq!(list_mail_subjects(&harness), format_tickets((1..=150).filter(|number| *number != 7)));
    assert_eq!(harness.model.list_batches().iter().map(|batch| batch.request_count).sum::<usize>(), 300);
}

async fn each_result_type_is_handled(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config("max_tokens = 1000"), |request| {
        match (&*request.get_prompt(), request.attempt) {
            ("expired", 0) => reply_empty().drop_connection(),
            ("overloaded", 0) => reply_with_error(529, "overloaded_error", "Overloaded"),
            ("invalid", _) => reply_with_error(400, "invalid_request_error", &format!("no good, {MOCK_API_KEY}")),
            ("too long", _) => reply_with_error(400, "invalid_request_error", "prompt is too long"),
            ("refusal", _) => reply_with_text("Well,").refusal("Not this."),
            ("cut off", _) if request.get_max_tokens() == 1000 => {
                reply_with_call("mail", "{}").stop_reason("max_tokens")
            }
            _ => reply_with_text("Fine."),
        }
    })
    .await;
    let api = harness.create_client(ADMIN);
    let batch =
        upload_file(&api, "economy=true", "body\nexpired\noverloaded\ninvalid\ntoo long\nrefusal\ncut off\n").await;
    api.wait_for_batch_end(batch.id).await;
    let tasks = api.get_batch_results(batch.id).await;
    let expected = [
        (None, HALF_TURN_COST),
        (None, HALF_TURN_COST),
        (Some(Reason::ModelError), Usd(0)),
        (Some(Reason::Context), Usd(0)),
        (Some(Reason::Refusal), HALF_TURN_COST),
        (None, TURN_COST),
    ];
    assert_eq!(tasks.iter().map(|task| (task.reason, task.cost)).collect::<Vec<_>>(), expected);
    assert!(tasks[2].detail.as_ref().unwrap().ends_with("no good, [secret]"), "{:?}", tasks[2].detail);
    assert!(harness.tools.list_all_calls().is_empty());
}

async fn rejected_create_request_is_not_charged(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), |_| reply_with_text("Fine.")).await;
    let api = harness.create_client(ADMIN);
    let rejections = [
        reply_with_error(429, "rate_limit_error", "Too many"),
        reply_with_error(400, "billing_error", "Your credit balance is too low"),
    ];
    harness.model.inject_errors(rejections.map(InjectedError::Rejected));
    assert_eq!(wait_for_completion(&api, upload_one_ticket(&harness).await.id).await.cost, HALF_TURN_COST);
    assert!(api.get("/v1/status").await.parse_json::<Status>().stops.is_empty());

    harness.model.inject_errors([InjectedError::Rejected(reply_empty().status(404, "Not Found"))]);
    let batch = upload_file(&api, "economy=true", build_csv([2])).await;
    let task = api.wait_for_reason(batch.id.get_task_id(1), Reason::ModelError).await;
    assert!(task.detail.unwrap().contains("has no Message Batches API"));
    assert!(
        api.get("/v1/status").await.parse_json::<Status>().stops.is_empty(),
        "the Messages API may still work, so the model is not suspended"
    );
}

async fn unconfirmed_create_is_reconciled_among_foreign_batches(backend: BackendKind) {
    let unreleased_latch = Latch::new();
    let own_latch = Latch::new();
    let released_latch = Latch::new();
    let harness = Harness::start_processes(
        backend,
        &build_config(""),
        script_turns([reply_with_call("find", "{}").wait_for_latch(&own_latch), reply_with_text("Fine.")]),
    )
    .await;
    harness.model.inject_errors(
        [reply_empty().drop_connection(), reply_with_error(504, "timeout_error", "Timeout")]
            .map(InjectedError::Unconfirmed),
    );
    let batch = upload_one_ticket(&harness).await;
    wait_for_batched_requests(&harness, 1).await;
    released_latch.release();
    [(1, &released_latch), (1, &unreleased_latch), (2, &unreleased_latch)]
        .into_iter()
        .for_each(|(size, latch)| harness.model.create_foreign_batch(size, latch));

    own_latch.release();
    assert_eq!(wait_for_completion(&harness.create_client(ADMIN), batch.id).await.cost, TURN_COST);
    assert_eq!(harness.model.list_requests().len(), 2, "no turn was paid for twice");
    assert!(harness.model.list_batches().iter().all(|batch| !batch.is_cancelled));
}

async fn undelivered_create_request_is_resent(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), |_| reply_with_text("Fine.")).await;
    let released_latch = Latch::new();
    released_latch.release();
    harness.model.create_foreign_batch(1, &released_latch);
    harness.model.inject_errors([InjectedError::Rejected(reply_empty().drop_connection())]);
    assert_eq!(
        wait_for_completion(&harness.create_client(ADMIN), upload_one_ticket(&harness).await.id).await.cost,
        HALF_TURN_COST
    );
    assert_eq!(harness.model.list_requests().len(), 1);
}

async fn workers_can_be_killed_at_any_stage(backend: BackendKind) {
    let latch = Latch::new();
    let harness = Harness::start_processes(
        backend,
        &build_config(""),
        script_turns([reply_with_call("mail", "{}"), reply_with_text("Fine.").wait_for_latch(&latch)]),
    )
    .await;
    harness
        .model
        .inject_errors([InjectedError::Unconfirmed(reply_empty().drop_connection().wait_for_latch(&Latch::new()))]);
    let batch = upload_one_ticket(&harness).await;
    // Restarts twice: before the API has returned the Message Batch's id, and while the next one is in progress.
    for request_count in [1, 2] {
        wait_for_batched_requests(&harness, request_count).await;
        harness.restart_all().await;
    }
    latch.release();
    assert_eq!(wait_for_completion(&harness.create_client(ADMIN), batch.id).await.cost, TURN_COST);
    assert_eq!((harness.model.list_requests().len(), harness.tools.list_calls("mail").len()), (2, 1));
}

async fn missing_results_are_charged_and_requested_again(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), |request| match request.attempt {
        0 => reply_with_text("Lost.").wait_for_latch(&Latch::new()),
        _ => reply_with_text("Fine."),
    })
    .await;
    let batch = upload_one_ticket(&harness).await;
    wait_for_batched_requests(&harness, 1).await;
    harness.model.clear_batches();
    let task = harness.create_client(ADMIN).wait_for_state(batch.id.get_task_id(1), State::Completed).await;
    assert!(task.turns[0].cost > Usd(8192 * 5_000), "expected the maximum possible cost: {:?}", task.turns);
    assert_eq!(task.turns[1].cost, HALF_TURN_COST);
}

async fn cancel_is_forwarded_to_the_api(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), |_| {
        reply_with_text("Never.").wait_for_latch(&Latch::new())
    })
    .await;
    let api = harness.create_client(ADMIN);
    let batch = upload_file(&api, "economy=true", build_csv([2, 3])).await;
    wait_for_batched_requests(&harness, 2).await;
    send_command(&api, batch.id, "cancel").await;
    assert_eq!(api.get_batch(batch.id).await.counts[&State::Cancelled], 2);
    wait_until("the cancel", async || harness.model.list_batches().iter().all(|batch| batch.is_cancelled)).await;

    harness.model.set_script(send_one_mail);
    send_command(&api, batch.id, "retry").await;
    assert_eq!(
        wait_for_completion(&api, batch.id).await.cost,
        Usd(4 * HALF_TURN_COST.0),
        "a cancelled request is not billed"
    );
    assert_eq!(list_mail_subjects(&harness), format_tickets([2, 3]));
}

async fn response_to_an_outdated_turn_is_charged_and_discarded(backend: BackendKind) {
    let first_latch = Latch::new();
    let second_latch = Latch::new();
    let harness =
        Harness::start_processes(backend, &build_config(""), script_turns([reply_with_call("mail", "{}")])).await;
    let api = harness.create_client(ADMIN);
    // Each Message Batch has ended by the time that a worker learns of it, so a cancel comes too late.
    harness.model.inject_errors(
        [&first_latch, &second_latch]
            .map(|latch| InjectedError::Unconfirmed(reply_empty().drop_connection().wait_for_latch(latch))),
    );
    let cancelled = upload_one_ticket(&harness).await.id.get_task_id(1);
    wait_for_batched_requests(&harness, 1).await;
    send_command(&api, cancelled, "cancel").await;
    first_latch.release();
    let task =
        wait_until("the cost", async || Some(api.get_task(cancelled).await).filter(|task| task.cost == HALF_TURN_COST))
            .await;
    assert_eq!(task.state, State::Cancelled);

    let replied = upload_file(&api, "economy=true", build_csv([2])).await.id.get_task_id(1);
    wait_for_batched_requests(&harness, 2).await;
    harness.model.set_script(|request| reply_with_text(request.get_last_text()));
    send_command(&api, replied, "cancel").await;
    api.post(&format!("/v1/tasks/{replied}/reply"), json!({ "text": "Never mind." })).await.assert_success();
    second_latch.release();
    let task = api.wait_for_state(replied, State::Completed).await;
    assert_eq!((task.answer.as_deref(), task.cost, task.calls.len()), (Some("Never mind."), TURN_COST, 0));
    assert!(harness.tools.list_all_calls().is_empty());
}

async fn pause_keeps_pending_turns_from_being_submitted(backend: BackendKind) {
    let harness = Harness::builder(backend, &build_config(""))
        .worker_count(1)
        .start_processes(|_| reply_with_text("Fine."))
        .await;
    let api = harness.create_client(ADMIN);
    let latch = Latch::new();
    // The only worker is blocked creating a Message Batch, so the next turns stay queued.
    harness.model.inject_errors([InjectedError::Unconfirmed(reply_empty().drop_connection().wait_for_latch(&latch))]);
    let first = upload_one_ticket(&harness).await;
    wait_for_batched_requests(&harness, 1).await;
    let batch = upload_file(&api, "economy=true", build_csv(2..=4)).await;
    wait_for_reason_count(&api, batch.id, Reason::Model, 3).await;
    send_command(&api, batch.id.get_task_id(3), "cancel").await;
    send_command(&api, batch.id, "pause").await;

    latch.release();
    wait_for_completion(&api, first.id).await;
    wait_for_reason_count(&api, batch.id, Reason::Paused, 2).await;
    assert_eq!(harness.model.list_requests().len(), 1);
    send_command(&api, batch.id, "resume").await;
    assert_eq!(api.wait_for_batch_end(batch.id).await.cost, TURN_COST);
}

async fn batch_budget_is_never_exceeded(backend: BackendKind) {
    let use_max_tokens = |request: &RecordedRequest| reply_with_text("Fine.").tokens(100, request.get_max_tokens());
    let harness = Harness::start_processes(backend, &build_config("max_tokens = 4000"), use_max_tokens).await;
    let api = harness.create_client(ADMIN);
    let batch = upload_file(&api, "economy=true&budget=0.1", build_csv(1..=10)).await;
    let is_exhausted =
        |batch: &Batch| batch.counts[&State::Completed] == 5 && batch.reasons.get(&Reason::Budget) == Some(&5);
    let exhausted_batch = wait_for_batch(&api, batch.id, "out of budget", is_exhausted).await;
    assert!((to_usd(0.095)..=to_usd(0.1)).contains(&exhausted_batch.cost), "{exhausted_batch:#?}");

    try_send_command(&api, batch.id, "resume", json!({ "budget": 1 })).await.assert_success();
    wait_for_completion(&api, batch.id).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn command_line_waits_for_a_slow_message_batch() {
    let slow_reply = reply_with_text("Fine.").delay(std::time::Duration::from_secs(12));
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), move |_| slow_reply.clone()).await;
    harness.write_file("tickets.csv", build_csv([1]));
    harness.run_cli(ADMIN, &["submit", "tickets.csv", "--economy", "--wait"]).await.assert_exit_code(0);
    assert_eq!(harness.model.list_batches().len(), 1);
}
