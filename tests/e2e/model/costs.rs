//! What failed requests, images, long prompts and US inference cost, and how budgets treat them.

use super::parse_config;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{
    MockReply, RecordedRequest, reply_empty, reply_with_call, reply_with_error, reply_with_stream_error,
    reply_with_text, script_turns,
};
use crate::support::servers::install_program;
use crate::support::{ADMIN, Harness, TestClient};
use serde_json::{Value, json};
use turno_core::task::event::ModelError;
use turno_types::api::{Batch, Reason, State, Task};
use turno_types::money::{Usage, Usd};

/// The mock's default reply at the default model's price: 100 input tokens at $2, and 20 output tokens at $10.
const TURN_COST: Usd = Usd(400_000);
const CONFIG: &str = "agents.support.max_cost = 0.50";

on_both_backends!(
    overload_before_message_start_is_free,
    interrupted_stream_is_charged_a_marked_estimate,
    long_prompt_is_counted_before_a_budget_stops_it,
    count_tokens_errors_fail_a_task_only_if_permanent,
    image_is_budgeted_by_its_tokens,
    us_inference_is_charged_and_stays_within_max_cost,
);

async fn run_task(client: &TestClient, prompt: &str) -> Task {
    client.wait_for_task_end(client.submit_task(prompt).await.id).await
}

/// Runs `prompt` as a batch of one task, with `options` as the batch's other fields.
async fn run_batch_task(client: &TestClient, prompt: &str, mut options: Value) -> Task {
    options["tasks"] = json!([{ "prompt": prompt }]);
    options["again"] = true.into();
    let batch: Batch = client.post("/v1/batches", options).await.assert_success().parse_json();
    client.wait_for_task_end(batch.id.get_task_id(1)).await
}

fn reply_with_counted_usage(request: &RecordedRequest) -> MockReply {
    reply_with_text("Done.").tokens(request.count_prompt_tokens(), 20)
}

async fn overload_before_message_start_is_free(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |request| match request.attempt {
        0..6 => reply_with_stream_error("overloaded_error", "Overloaded").header("retry-after", 0),
        _ => reply_with_text("Done."),
    })
    .await;
    let task = run_task(&harness.create_client(ADMIN), "Hello").await;
    assert_eq!((task.state, task.cost, task.cost_is_estimate), (State::Completed, TURN_COST, false));
    assert_eq!(harness.model.list_requests().len(), 7);
}

async fn interrupted_stream_is_charged_a_marked_estimate(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |request| match request.attempt {
        0 => reply_with_text("x".repeat(300)).then_error("overloaded_error", "Overloaded"),
        1 => reply_with_text("x".repeat(300)).tokens(0, 20).then_end(),
        _ => reply_with_text("Done."),
    })
    .await;
    let client = harness.create_client(ADMIN);
    let task = run_task(&client, "Hello").await;
    assert_eq!(task.turns.iter().map(|turn| turn.cost_is_estimate).collect::<Vec<_>>(), [true, true, false]);
    // 100 input tokens as reported, and an output token for each of the block's 325 bytes.
    assert_eq!(task.turns[0].cost, Usd(100 * 2_000 + 325 * 10_000));
    let prompt_cost = Usd(harness.model.list_requests()[1].count_prompt_tokens() as i64 * 2_000);
    let unreported_prompt_cost = task.turns[1].cost - Usd(325 * 11_000);
    assert!((prompt_cost..Usd(1_000_000)).contains(&unreported_prompt_cost), "{:?}", task.turns);
    assert!(task.cost_is_estimate);

    let task_id = task.id.to_string();
    assert!(harness.run_cli(ADMIN, &["show", &task_id]).await.assert_exit_code(0).stdout.contains("estimate"));
    assert!(harness.run_cli(ADMIN, &["tasks"]).await.assert_exit_code(0).stdout.contains(&format!("~{}", task.cost)));
    harness.run_cli(ADMIN, &["erase", &task_id]).await.assert_exit_code(0);
    assert!(client.get_task(task.id).await.cost_is_estimate);
}

#[test]
fn failed_request_from_format_1_has_an_estimated_cost() {
    let stored = r#"{"asked_at":1,"message":"broke","reason":"retry","retry_after":null,"cost":0.09}"#;
    assert!(serde_json::from_str::<ModelError>(stored).unwrap().cost_is_estimate);
}

async fn long_prompt_is_counted_before_a_budget_stops_it(backend: BackendKind) {
    let config = format!("{CONFIG}\nagents.support.request.metadata.user_id = 'rejected by count_tokens'");
    let harness = Harness::start_processes(backend, &config, reply_with_counted_usage).await;
    let client = harness.create_client(ADMIN);
    assert_eq!(run_task(&client, "Hello").await.state, State::Completed);
    assert_eq!(harness.model.get_count_tokens_request_count(), 0, "a request that fits is not counted");

    let task = run_task(&client, &"word ".repeat(50_000)).await;
    assert_eq!((task.state, task.usage.input_tokens), (State::Completed, 62_502));
    let task = run_batch_task(&client, &"word ".repeat(50_000), json!({ "economy": true })).await;
    assert_eq!(task.state, State::Completed);
    let task = run_batch_task(&client, &"word ".repeat(10_000), json!({ "budget": 0.1 })).await;
    assert_eq!(task.state, State::Completed);
    assert_eq!(harness.model.get_count_tokens_request_count(), 3);

    let task = run_task(&client, &"word ".repeat(100_000)).await;
    assert_eq!((task.reason, task.cost), (Some(Reason::MaxCost), Usd(0)));
    assert_eq!(harness.model.get_count_tokens_request_count(), 4);
}

async fn count_tokens_errors_fail_a_task_only_if_permanent(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, reply_with_counted_usage).await;
    let client = harness.create_client(ADMIN);
    let prompt = "word ".repeat(50_000);
    harness.model.fail_count_tokens([
        reply_with_error(429, "rate_limit_error", "Slow down"),
        reply_with_error(400, "invalid_request_error", "Your credit balance is too low"),
    ]);
    let task = run_task(&client, &prompt).await;
    assert_eq!((task.state, task.turns.len()), (State::Completed, 1));

    harness.model.fail_count_tokens([reply_empty().status(404, "Not Found")]);
    assert_eq!(run_task(&client, &prompt).await.reason, Some(Reason::MaxCost));
}

async fn image_is_budgeted_by_its_tokens(backend: BackendKind) {
    let python = install_program("mcp-python").join("python");
    let server = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/model/screenshot_server.py");
    let config = format!(
        "{CONFIG}
        agents.support.tools = ['capture']
        mcp.screen.command = [{python:?}, {server:?}]
        tools.capture = {{ effect = 'read', mcp = {{ server = 'screen', tool = 'capture' }} }}"
    );
    let harness = Harness::builder(backend, &config)
        .worker_count(1)
        .start_processes(script_turns([reply_with_call("capture", "{}"), reply_with_text("Done.")]))
        .await;
    assert_eq!(run_task(&harness.create_client(ADMIN), "Look").await.state, State::Completed);
    let request = &harness.model.list_requests()[1];
    assert!(request.body.len() > 150_000 && request.count_prompt_tokens() < 5000, "the request holds the image");
    assert_eq!((request.get_max_tokens(), harness.model.get_count_tokens_request_count()), (8192, 0));
}

async fn us_inference_is_charged_and_stays_within_max_cost(backend: BackendKind) {
    let config = "agents.support = { max_cost = 0.50, max_tokens = 128000 }";
    let harness = Harness::start_processes(backend, config, |request| {
        reply_with_text("Done.").tokens(100, request.get_max_tokens())
    })
    .await;
    harness.model.set_default_inference_geo("us");
    let client = harness.create_client(ADMIN);
    for (is_economy, divisor) in [(false, 1), (true, 2)] {
        let task = run_batch_task(&client, "Hello", json!({ "economy": is_economy })).await;
        assert_eq!(task.cost, Usd((100 * 2_200 + task.usage.output_tokens as i64 * 11_000) / divisor));
        assert!((Usd(490_000_000)..=Usd(500_000_000)).contains(&task.cost), "{}", task.cost);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn batch_budget_is_not_spent_at_an_unpriced_speed() {
    let harness = Harness::start_processes(BackendKind::Embedded, "agents.support.request.speed = 'fast'", |_| {
        reply_with_text("Done.")
    })
    .await;
    let task = run_batch_task(&harness.create_client(ADMIN), "Hello", json!({ "budget": 1 })).await;
    assert_eq!(task.reason, Some(Reason::MaxCost));
    assert!(task.detail.unwrap().contains("[prices]"));
    assert!(harness.model.list_requests().is_empty());
}

#[test]
fn current_models_have_prices() {
    let config = parse_config("max_cost = 1\nrequest.inference_geo = 'us'", "");
    // Input, output and cache reads, in cents for a million tokens, and the percentage for US inference.
    let expected_prices = [
        ("opus-4-5", [500, 2500, 50], 100),
        ("opus-4-7", [500, 2500, 50], 110),
        ("opus-4-8", [500, 2500, 50], 110),
        ("opus-5", [500, 2500, 50], 110),
        ("sonnet-5", [200, 1000, 20], 110),
        ("fable-5", [1000, 5000, 100], 110),
        ("mythos-5", [1000, 5000, 100], 110),
        ("fable-5-1", [1000, 5000, 25], 110),
        ("mythos-5-1", [1000, 5000, 25], 110),
        ("mythos-5-2", [800, 4000, 20], 110),
        ("haiku-4-5", [100, 500, 10], 100),
    ];
    let usages = [
        Usage { input_tokens: 1, ..Usage::default() },
        Usage { output_tokens: 1, ..Usage::default() },
        Usage { cache_read_input_tokens: 1, ..Usage::default() },
    ];
    for (model, cents, us_percentage) in expected_prices {
        let price = config.get_price(&format!("claude-{model}")).unwrap();
        assert_eq!(usages.map(|usage| price.compute_cost(&usage, 0)), cents.map(|cents| Usd(cents * 10)), "{model}");
        assert_eq!(
            price.with_us_surcharge().compute_cost(&usages[0], 0),
            Usd(cents[0] * us_percentage / 10),
            "{model}"
        );
    }
}
