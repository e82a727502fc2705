//! Batches: uploads, commands, duplicate detection, costs and results.

mod browser;
mod commands;
mod control;
mod costs;
mod downloads;
mod duplicate_rows;
mod message_batches;
mod resubmission;
mod results;
mod scheduling;
mod task_queries;
mod uploads;

use crate::e2e::assertions::assert_contains;
use crate::support::mock_api::{MockReply, RecordedRequest, reply_with_call, reply_with_text};
use crate::support::{Harness, TestClient, TestResponse, wait_until};
use reqwest::Method;
use serde_json::{Value, json};
use std::fmt::Display;
use turno_types::api::{Batch, Problem, Reason, State};
use turno_types::id::BatchId;
use turno_types::money::Usd;

/// The cost of a default mock reply: 100 input tokens at $2 per million, and 20 output tokens at $10 per million.
const TURN_COST: Usd = Usd(400_000);

/// Appends `extra_config` to the base configuration. That ends with the agent's table, so a test can add keys to it.
fn build_config(extra_config: &str) -> String {
    let base = r#"
        [tools.find]
        description = "Find a customer."
        input_schema = '{ "type": "object" }'
        effect = "read"
        http = { url = "{tools}/find" }

        [tools.mail]
        description = "Send an email."
        input_schema = '{ "type": "object" }'
        approval = "never"
        http = { url = "{tools}/mail" }

        [tools.refund]
        description = "Refund an order."
        input_schema = '{ "type": "object" }'
        once = "input.order"
        http = { url = "{tools}/refund" }

        [agents.support]
        tools = ["find", "mail", "refund"]
        prompt = "{{ body }}"
    "#;
    format!("{base}\n{extra_config}")
}

/// Model script: calls `mail` once with the prompt as `about`, and then responds with the prompt.
fn send_one_mail(request: &RecordedRequest) -> MockReply {
    match request.get_turn_index() {
        0 => reply_with_call("mail", json!({ "about": request.get_prompt() })),
        _ => reply_with_text(request.get_prompt()),
    }
}

/// Returns the `about` input of each `mail` call, sorted.
fn list_mail_subjects(harness: &Harness) -> Vec<String> {
    let mut subjects: Vec<_> = harness
        .tools
        .list_calls("mail")
        .iter()
        .map(|call| call.parse_json()["about"].as_str().unwrap().into())
        .collect();
    subjects.sort();
    subjects
}

fn format_ticket(number: u32) -> String {
    format!("Ticket {number:05}")
}

fn format_tickets(numbers: impl IntoIterator<Item = u32>) -> Vec<String> {
    numbers.into_iter().map(format_ticket).collect()
}

fn build_csv(numbers: impl IntoIterator<Item = u32>) -> String {
    numbers.into_iter().fold("id,body\n".into(), |file, number| format!("{file}{number},{}\n", format_ticket(number)))
}

fn to_usd(amount: f64) -> Usd {
    amount.try_into().unwrap()
}

async fn try_upload_file(api: &TestClient, query: &str, file: impl Into<reqwest::Body>) -> TestResponse {
    TestClient::send_request(api.build_request(Method::POST, &format!("/v1/batches/upload?{query}")).body(file))
        .await
        .unwrap()
}

async fn upload_file(api: &TestClient, query: &str, file: impl Into<reqwest::Body>) -> Batch {
    try_upload_file(api, query, file).await.assert_success().parse_json()
}

/// Pauses, resumes, cancels or retries a task or a batch.
async fn try_send_command(api: &TestClient, id: impl Display, command: &str, options: Value) -> TestResponse {
    let collection = if id.to_string().starts_with("batch") { "batches" } else { "tasks" };
    api.post(&format!("/v1/{collection}/{id}/{command}"), options).await
}

async fn send_command(api: &TestClient, id: impl Display, command: &str) {
    try_send_command(api, id, command, json!({})).await.assert_success();
}

async fn wait_for_batch(api: &TestClient, id: BatchId, description: &str, predicate: impl Fn(&Batch) -> bool) -> Batch {
    wait_until(&format!("{id} to be {description}"), async || {
        let batch = api.get_batch(id).await;
        if predicate(&batch) { Ok(batch) } else { Err(batch) }
    })
    .await
}

/// Waits until `count` tasks of the batch are waiting or have failed with `reason`.
async fn wait_for_reason_count(api: &TestClient, id: BatchId, reason: Reason, count: u32) -> Batch {
    wait_for_batch(api, id, &format!("stopped by {reason}"), |batch| batch.reasons.get(&reason) == Some(&count)).await
}

/// Waits for the batch to end, and asserts that all of its tasks completed.
async fn wait_for_completion(api: &TestClient, id: BatchId) -> Batch {
    let batch = api.wait_for_batch_end(id).await;
    assert_eq!(batch.counts[&State::Completed], batch.total, "{:#?}", api.get_batch_results(id).await);
    batch
}

#[track_caller]
fn assert_problem(response: TestResponse, status: u16, expected_detail: &str) {
    assert_eq!(response.status, status, "{}", response.to_text());
    assert_contains(&response.parse_json::<Problem>().detail, expected_detail);
}
