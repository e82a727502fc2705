//! Token prices, `max_cost` and budgets.

use super::*;
use crate::support::ADMIN;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::reply_with_error;
use turno_types::api::Status;

on_both_backends!(
    tokens_are_priced_by_kind,
    max_cost_is_never_exceeded,
    batch_budget_is_exhausted_but_never_exceeded,
    daily_budget_is_shared_and_never_exceeded,
    small_budget_lowers_max_tokens,
    interrupted_stream_is_charged,
);

/// Gives `reply` the highest token usage that `request` allows.
fn with_max_usage(request: &RecordedRequest, reply: MockReply) -> MockReply {
    reply.tokens(200, request.get_max_tokens())
}

/// Returns what the API would bill for replies from `with_max_usage`, independently of what Turno recorded.
fn compute_billed_cost(harness: &Harness) -> Usd {
    Usd(harness
        .model
        .list_requests()
        .iter()
        .map(|request| 200 * 2_000 + request.get_max_tokens() as i64 * 10_000)
        .sum())
}

async fn wait_until_out_of_budget(api: &TestClient, id: BatchId) -> Batch {
    let is_exhausted = |batch: &Batch| {
        batch.counts[&State::Completed] + batch.reasons.get(&Reason::Budget).unwrap_or(&0) == batch.total
    };
    wait_for_batch(api, id, "out of budget", is_exhausted).await
}

async fn tokens_are_priced_by_kind(backend: BackendKind) {
    let prices = "[prices]\nclaude-opus-5-6 = { output = 100 }\nlocal = { input = 1, output = 3 }";
    let usage = json!({
        "input_tokens": 100, "output_tokens": 20, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 500,
        "cache_creation": { "ephemeral_5m_input_tokens": 400, "ephemeral_1h_input_tokens": 100 },
    });
    let harness = Harness::start_processes(backend, &build_config(prices), move |request| {
        send_one_mail(request).usage(usage.clone())
    })
    .await;
    let api = harness.create_client(ADMIN);
    // In microdollars: input, output, cache reads, and the two kinds of cache writes.
    let models = [
        ("claude-sonnet-5-6", 200 + 200 + 100 + 1000 + 400),
        ("claude-opus-5-6", 400 + 2000 + 200 + 2000 + 800),
        ("local", 100 + 60 + 100 + 500 + 200),
        ("unpriced", 0),
    ];
    for (model, microdollars) in models {
        let batch = wait_for_completion(
            &api,
            upload_file(&api, &format!("again=true&model={model}"), build_csv(1..=2)).await.id,
        )
        .await;
        let task = api.get_task(batch.id.get_task_id(1)).await;
        let turn_cost = microdollars * 1000;
        assert_eq!(
            [task.turns[0].cost, task.cost, batch.cost],
            [turn_cost, 2 * turn_cost, 4 * turn_cost].map(Usd),
            "{model}"
        );
        assert_eq!(batch.usage.list_counters().map(|(_, tokens)| tokens), [400, 80, 4000, 2000]);
        if model == "unpriced" {
            assert_problem(try_send_command(&api, batch.id, "resume", json!({ "budget": 1 })).await, 400, "[prices]");
        }
    }
    assert_eq!(api.get("/v1/status").await.parse_json::<Status>().cost, Usd(4000 * (1900 + 5400 + 960)));
    assert_problem(try_upload_file(&api, "model=unpriced&budget=1", build_csv([3])).await, 400, "[prices]");
}

async fn max_cost_is_never_exceeded(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config("max_cost = 0.2"), |request| {
        with_max_usage(request, reply_with_call("find", "{}"))
    })
    .await;
    let api = harness.create_client(ADMIN);
    let task = api.wait_for_reason(api.submit_task("Go").await.id, Reason::MaxCost).await;
    assert_eq!((task.state, task.turns.len(), task.cost), (State::Failed, 4, compute_billed_cost(&harness)));
    assert!(task.cost <= to_usd(0.2), "{}", task.cost);
}

async fn batch_budget_is_exhausted_but_never_exceeded(backend: BackendKind) {
    let script = |request: &RecordedRequest| with_max_usage(request, send_one_mail(request));
    let harness =
        Harness::builder(backend, &build_config("max_tokens = 2000")).worker_count(3).start_processes(script).await;
    let api = harness.create_client(ADMIN);
    let batch = upload_file(&api, "budget=1", build_csv(1..=60)).await;
    wait_for_batch(&api, batch.id, "near its budget", |batch| batch.cost > to_usd(0.97)).await;
    assert!(wait_until_out_of_budget(&api, batch.id).await.counts[&State::Completed] < 60);
    let detail = api.get_batch_results(batch.id).await.into_iter().find_map(|task| task.detail).unwrap();
    assert!(
        detail.contains("budget of $1.00") && compute_billed_cost(&harness) <= to_usd(1.0),
        "{detail}, {}",
        compute_billed_cost(&harness)
    );

    try_send_command(&api, batch.id, "resume", json!({ "budget": 3 })).await.assert_success();
    let batch = wait_for_completion(&api, batch.id).await;
    assert_eq!((batch.cost, batch.budget), (compute_billed_cost(&harness), Some(to_usd(3.0))));
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=60));
}

async fn daily_budget_is_shared_and_never_exceeded(backend: BackendKind) {
    let config = build_config("max_tokens = 2000\ndaily_budget = 0.5");
    let harness = Harness::builder(backend, &config)
        .worker_count(3)
        .start_processes(|request| with_max_usage(request, reply_with_text("Fine.")))
        .await;
    let api = harness.create_client(ADMIN);
    let batches =
        [upload_file(&api, "budget=0.4", build_csv(1..=30)).await, upload_file(&api, "", build_csv(31..=60)).await];
    wait_until("the day's budget to be spent", async || compute_billed_cost(&harness) > to_usd(0.47)).await;
    for batch in batches {
        wait_until_out_of_budget(&api, batch.id).await;
    }
    harness.restart_all().await;
    api.wait_for_reason(api.submit_task("One more").await.id, Reason::Budget).await;
    assert!(compute_billed_cost(&harness) <= to_usd(0.5), "{}", compute_billed_cost(&harness));
}

async fn small_budget_lowers_max_tokens(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config("[agents.sales]\ndaily_budget = 0.03"), |request| {
        match &*request.get_prompt() {
            "Long" if request.get_max_tokens() < 8192 => reply_with_text("Cut").stop_reason("max_tokens"),
            _ => reply_with_text("Fine."),
        }
    })
    .await;
    let api = harness.create_client(ADMIN);
    let batch = upload_file(&api, "agent=support&budget=0.03", build_csv(1..=10)).await;
    assert_eq!(wait_for_completion(&api, batch.id).await.cost, Usd(10 * TURN_COST.0));
    wait_for_completion(&api, upload_file(&api, "agent=sales", "prompt\na\nb\nc\n").await.id).await;
    assert!(harness.model.list_requests().iter().all(|request| (256..3000).contains(&request.get_max_tokens())));

    let long_batch = upload_file(&api, "agent=support&budget=0.03", "body\nLong\n").await.id;
    wait_for_batch(&api, long_batch, "cut off", |batch| {
        batch.cost == TURN_COST && batch.reasons.contains_key(&Reason::Budget)
    })
    .await;
    try_send_command(&api, long_batch, "resume", json!({ "budget": 1 })).await.assert_success();
    assert_eq!(
        wait_for_completion(&api, long_batch).await.cost,
        Usd(2 * TURN_COST.0),
        "a turn is sent with reduced `max_tokens` only once"
    );
}

async fn interrupted_stream_is_charged(backend: BackendKind) {
    let harness =
        Harness::start_processes(backend, &build_config("max_tokens = 1000"), |request| match request.attempt {
            0 => reply_with_error(529, "overloaded_error", "Overloaded"),
            1 => reply_with_text("Half").then_drop_connection(),
            _ => reply_with_text("Fine."),
        })
        .await;
    let api = harness.create_client(ADMIN);
    for (query, row) in [("", 1), ("budget=1", 2)] {
        let batch = wait_for_completion(&api, upload_file(&api, query, build_csv([row])).await.id).await;
        let costs: Vec<_> = api.get_task(batch.id.get_task_id(1)).await.turns.iter().map(|turn| turn.cost).collect();
        assert!(
            matches!(costs[..], [interrupted_cost, TURN_COST] if interrupted_cost == Usd(100 * 2_000 + 29 * 10_000) && batch.cost == interrupted_cost + TURN_COST),
            "{costs:?}"
        );
    }
}
