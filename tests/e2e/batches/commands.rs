//! Commands on a batch: the trial limit, budgets, preconditions, and which tasks a retry applies to.

use super::*;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, respond_with};
use turno_types::api::{BatchState, BudgetKind, ExhaustedBudget, Outcome, Status, Task};

on_both_backends!(
    resume_after_a_pause_or_budget_wait_keeps_the_limit,
    exhausted_daily_budget_is_reported,
    individually_cancelled_held_rows_are_counted_exactly,
    resent_or_stale_command_changes_nothing,
    cancel_during_a_retry_leaves_no_task_stuck,
    tasks_that_completed_with_a_failed_call_can_be_retried,
    dry_run_sends_no_webhook,
);

async fn apply_command(api: &TestClient, id: BatchId, command: &str, options: Value) -> Batch {
    try_send_command(api, id, command, options).await.assert_success().parse_json()
}

async fn wait_for_batch_state(api: &TestClient, id: BatchId, expected: BatchState) -> Batch {
    wait_for_batch(api, id, expected.into(), |batch| batch.state == expected).await
}

async fn resume_after_a_pause_or_budget_wait_keeps_the_limit(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let id = upload_file(&api, "limit=2&budget=0.000001", build_csv(1..=6)).await.id;
    let expected = ExhaustedBudget { kind: BudgetKind::Batch, amount: to_usd(0.000001) };
    assert_eq!(wait_for_batch_state(&api, id, BatchState::OutOfBudget).await.exhausted_budget, Some(expected));
    assert_eq!(api.list_all::<Batch>("/v1/batches").await[0].state, BatchState::OutOfBudget);
    assert_eq!(apply_command(&api, id, "resume", json!({})).await.limit, Some(2));
    assert_eq!(apply_command(&api, id, "resume", json!({ "budget": 5 })).await.limit, Some(2));
    assert_eq!(wait_for_batch_state(&api, id, BatchState::Held).await.exhausted_budget, None);

    send_command(&api, id, "pause").await;
    assert_eq!(apply_command(&api, id, "resume", json!({})).await.state, BatchState::Held);
    let raised_batch = apply_command(&api, id, "resume", json!({ "budget": 9, "keep_limit": true })).await;
    assert_eq!((raised_batch.state, raised_batch.budget, raised_batch.held), (BatchState::Held, Some(to_usd(9.0)), 4));
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=2));

    assert_eq!(apply_command(&api, id, "resume", json!({})).await.limit, None);
    wait_for_completion(&api, id).await;
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=6));
}

async fn exhausted_daily_budget_is_reported(backend: BackendKind) {
    let config = build_config("max_tokens = 2000\ndaily_budget = 0.05");
    let harness = Harness::start_processes(backend, &config, |request| {
        reply_with_text("Fine.").tokens(200, request.get_max_tokens())
    })
    .await;
    let api = harness.create_client(ADMIN);
    let batch = upload_file(&api, "budget=50", build_csv(1..=8)).await;
    let expected = ExhaustedBudget { kind: BudgetKind::Daily, amount: to_usd(0.05) };
    assert_eq!(wait_for_batch_state(&api, batch.id, BatchState::OutOfBudget).await.exhausted_budget, Some(expected));
}

async fn individually_cancelled_held_rows_are_counted_exactly(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), |request| {
        reply_with_call("refund", json!({ "order": request.get_prompt() }))
    })
    .await;
    let api = harness.create_client(ADMIN);
    let id = upload_file(&api, "limit=1", build_csv(1..=4)).await.id;
    wait_for_reason_count(&api, id, Reason::Approval, 1).await;
    send_command(&api, id.get_task_id(4), "cancel").await;
    let batch = api.get_batch(id).await;
    assert_eq!((batch.state, batch.held), (BatchState::Running, 2), "the trial row still awaits approval");

    // In a cluster with no worker the retried trial row stays queued, and must not be counted as held.
    send_command(&api, id.get_task_id(1), "cancel").await;
    assert_eq!(api.get_batch(id).await.state, BatchState::Held);
    harness.list_workers().iter().filter(|_| backend == BackendKind::Cluster).for_each(|worker| worker.kill());
    send_command(&api, id.get_task_id(1), "retry").await;
    let batch = api.get_batch(id).await;
    assert_eq!((batch.state, batch.held, batch.reasons[&Reason::Paused]), (BatchState::Running, 2, 2));
    assert_eq!(api.get("/v1/status").await.parse_json::<Status>().reasons[&Reason::Paused], 2);

    for row in 1..=3 {
        send_command(&api, id.get_task_id(row), "cancel").await;
    }
    assert_eq!(wait_for_batch_state(&api, id, BatchState::Finished).await.held, 0);
}

async fn resent_or_stale_command_changes_nothing(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let id = upload_file(&api, "limit=1", build_csv(1..=3)).await.id;
    assert_eq!(wait_for_batch_state(&api, id, BatchState::Held).await.version, 0);
    let pause = json!({ "key": "first", "if_version": 0 });
    let resume = json!({ "key": "second" });
    for _ in 0..2 {
        assert_eq!(apply_command(&api, id, "pause", pause.clone()).await.version, 1);
    }
    apply_command(&api, id, "pause", json!({ "key": "redundant" })).await;
    for _ in 0..2 {
        let resumed = apply_command(&api, id, "resume", resume.clone()).await;
        assert_eq!((resumed.version, resumed.limit), (2, Some(1)));
    }
    assert_eq!(apply_command(&api, id, "pause", json!({ "key": "redundant" })).await.state, BatchState::Held);
    assert_problem(
        try_send_command(&api, id, "resume", json!({ "if_version": 1 })).await,
        409,
        "version 2, `if_version` 1",
    );

    send_command(&api, id, "pause").await;
    harness.restart_all().await;
    assert_eq!(apply_command(&api, id, "resume", resume).await.state, BatchState::Paused);
    send_command(&api, id, "cancel").await;
    assert_problem(try_send_command(&api, id, "retry", json!({ "if_version": 3 })).await, 409, "has changed");
    assert_eq!(api.get_batch(id).await.state, BatchState::Cancelled);
    assert_eq!(list_mail_subjects(&harness), format_tickets([1]));
}

async fn cancel_during_a_retry_leaves_no_task_stuck(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let id = upload_file(&api, "limit=1", build_csv(1..=4000)).await.id;
    wait_for_batch_state(&api, id, BatchState::Held).await;
    let retry = async || {
        wait_until("the retry to be accepted", async || {
            try_send_command(&api, id, "retry", json!({})).await.status == 200
        })
        .await
    };
    send_command(&api, id.get_task_id(4000), "cancel").await;
    send_command(&api, id, "cancel").await;
    // The second cancel is sent as soon as the retry is recorded, long before it has reached every task.
    tokio::join!(retry(), async {
        wait_for_batch(&api, id, "retried", |batch| batch.version == 2).await;
        send_command(&api, id, "cancel").await;
    });
    retry().await;
    let batch = wait_for_batch(&api, id, "restored", |batch| batch.held == 3998).await;
    assert_eq!(batch.counts[&State::Cancelled], 1, "only the task that was cancelled individually");
}

async fn tasks_that_completed_with_a_failed_call_can_be_retried(backend: BackendKind) {
    // Row 2 makes a successful write before the one that is refused.
    let harness = Harness::start_processes(backend, &build_config(""), |request| {
        let mail = || reply_with_call("mail", json!({ "about": request.get_prompt() }));
        match (request.get_prompt() == format_ticket(2), request.get_turn_index()) {
            (true, 0) => reply_with_call("mail", json!({ "about": "Receipt" })),
            (true, 1) | (false, 0) => mail(),
            _ if request.get_last_text().contains("try again the tool calls") => mail(),
            _ => reply_with_text("Done."),
        }
    })
    .await;
    harness.tools.set_script("mail", |mail| match mail.parse_json()["about"].as_str() {
        Some("Receipt" | "Ticket 00004") => respond_with("sent"),
        _ => respond_with("no such mailbox").status(422),
    });
    let api = harness.create_client(ADMIN);
    let id = upload_file(&api, "", build_csv(1..=4)).await.id;
    assert_eq!(wait_for_completion(&api, id).await.unsuccessful_calls, [(Outcome::Error, 3)].into());
    let results_csv = api.get(&format!("/v1/batches/{id}/results?format=csv")).await.assert_success().to_text();
    assert_eq!(results_csv.matches("no such mailbox").count(), 3, "{results_csv}");

    harness.tools.set_response("mail", respond_with("sent"));
    assert_eq!(apply_command(&api, id, "retry", json!({})).await.counts[&State::Completed], 4);
    let retried: Task =
        try_send_command(&api, id.get_task_id(3), "retry", json!({})).await.assert_success().parse_json();
    api.wait_for_state(retried.id, State::Completed).await;
    apply_command(&api, id, "retry", json!({ "failed_calls": true })).await;
    assert_eq!(wait_for_completion(&api, id).await.unsuccessful_calls, [].into());
    assert_eq!(list_mail_subjects(&harness), [vec!["Receipt".into()], format_tickets([1, 1, 2, 2, 3, 3, 4])].concat());
    assert_problem(try_send_command(&api, id.get_task_id(1), "retry", json!({})).await, 409, "completed");
}

async fn dry_run_sends_no_webhook(backend: BackendKind) {
    let webhook =
        "[webhooks.hook]\nurl = '{tools}/hook'\nsecret = 'whsec_dGhpcyBzaWducyB0ZXN0cyBhbmQgbm90aGluZyBlbHNl'";
    let harness = Harness::start_processes(backend, &build_config(webhook), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    wait_for_completion(&api, upload_file(&api, "dry_run=true", build_csv(1..=20)).await.id).await;
    // The outbox is ordered, so the dry run's entries are processed before those of this batch.
    let real_batch = wait_for_completion(&api, upload_file(&api, "", build_csv([1])).await.id).await;
    let deliveries = harness.tools.wait_for_calls("hook", 2).await;
    let mut ids: Vec<_> = deliveries.iter().map(|delivery| delivery.parse_json()["data"]["id"].to_string()).collect();
    ids.sort();
    assert_eq!(ids, [json!(real_batch.id).to_string(), json!(real_batch.id.get_task_id(1)).to_string()]);
}
