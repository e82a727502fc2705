//! Errors that affect every request with a key, and the 403 that affects only one request.

use super::{connect_to_mock, create_provider, send_greeting};
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{
    self, InjectedError, MockApi, MockReply, reply_empty, reply_with_error, reply_with_text, script_turns,
};
use crate::support::{ADMIN, Harness, TestClient, wait_until};
use serde_json::json;
use turno_types::api::{Batch, Reason, State, Status, SuspensionView};
use turno_types::money::Usd;
use turno_worker::providers::ProviderErrorKind;

const CONFIG: &str = "agents.support.max_cost = 0.50";
const MODEL: &str = "claude-sonnet-5-6";

on_both_backends!(
    account_error_suspends_a_single_streaming_task,
    account_error_suspends_a_single_economy_task,
    account_error_in_batch_results_shows_in_status,
    filtered_request_fails_alone,
    filtered_request_fails_alone_in_a_message_batch,
    missing_results_do_not_exclude_a_message_batch,
);

/// Each comes with the text that `status` shows for it.
fn list_account_errors() -> [(MockReply, &'static str); 5] {
    let build_400 = |message| reply_with_error(400, "invalid_request_error", message);
    [
        (reply_with_error(403, "permission_error", "This key may not use the API"), "403"),
        (reply_with_error(401, "authentication_error", "invalid x-api-key"), "401"),
        (build_400("Your credit balance is too low"), "credit balance"),
        (build_400("This organization has been disabled."), "organization is disabled"),
        (build_400("An account-wide error with undocumented wording"), "400"),
    ]
}

async fn submit_batch(client: &TestClient, prompts: &[String], is_economy: bool) -> Batch {
    let tasks: Vec<_> = prompts.iter().map(|prompt| json!({ "prompt": prompt })).collect();
    client.post("/v1/batches", json!({ "tasks": tasks, "economy": is_economy })).await.assert_success().parse_json()
}

async fn list_suspensions(client: &TestClient) -> Vec<SuspensionView> {
    client.get("/v1/status").await.assert_success().parse_json::<Status>().stops
}

async fn assert_account_errors_suspend_a_task(backend: BackendKind, is_economy: bool) {
    let harness = Harness::start_processes(backend, CONFIG, |_| reply_with_text("Done.")).await;
    let client = harness.create_client(ADMIN);
    for (account_error, expected_detail) in list_account_errors() {
        harness.model.set_account_error(Some(account_error));
        let task_id = submit_batch(&client, &[expected_detail.into()], is_economy).await.id.get_task_id(1);
        let suspension =
            wait_until("the circuit breaker to open", async || list_suspensions(&client).await.pop()).await;
        assert!(suspension.reason == Reason::Model && suspension.detail.contains(expected_detail), "{suspension:?}");
        client.wait_for_reason(task_id, Reason::Model).await;

        harness.model.set_account_error(None);
        client.wait_for_state(task_id, State::Completed).await;
        wait_until("the circuit breaker to close", async || list_suspensions(&client).await.is_empty()).await;
    }
}

async fn account_error_suspends_a_single_streaming_task(backend: BackendKind) {
    assert_account_errors_suspend_a_task(backend, false).await;
}

async fn account_error_suspends_a_single_economy_task(backend: BackendKind) {
    assert_account_errors_suspend_a_task(backend, true).await;
}

async fn account_error_in_batch_results_shows_in_status(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |_| {
        reply_with_error(400, "invalid_request_error", "Your credit balance is too low")
    })
    .await;
    let client = harness.create_client(ADMIN);
    let task_id = submit_batch(&client, &["Hello".into()], true).await.id.get_task_id(1);
    let suspension = wait_until("the circuit breaker to open", async || list_suspensions(&client).await.pop()).await;
    assert!(suspension.detail.contains("credit balance"), "{suspension:?}");
    harness.model.set_script(|_| reply_with_text("Done."));
    client.wait_for_state(task_id, State::Completed).await;
}

/// Of `task_count` tasks, those whose index is a multiple of 4 hold text that the gateway blocks.
async fn assert_filtered_requests_fail_alone(backend: BackendKind, task_count: usize, is_economy: bool) {
    let harness = Harness::start_processes(backend, CONFIG, |_| reply_with_text("Done.")).await;
    harness.model.block_text("blocked");
    let client = harness.create_client(ADMIN);
    let build_prompt =
        |index: usize| format!("{} {index}", if index.is_multiple_of(4) { "blocked" } else { "allowed" });
    let batch = submit_batch(&client, &(0..task_count).map(build_prompt).collect::<Vec<_>>(), is_economy).await;
    client.wait_for_batch_end(batch.id).await;
    for task in client.get_batch_results(batch.id).await {
        if task.prompt.starts_with("blocked") {
            assert_eq!((task.state, task.reason), (State::Failed, Some(Reason::ModelError)));
            assert!(task.detail.unwrap().contains("content policy violation"));
            // Only streaming sends billed probes, one for each of the two attempts.
            assert_eq!((task.cost, task.cost_is_estimate), (Usd(if is_economy { 0 } else { 800_000 }), false));
        } else {
            assert_eq!(task.state, State::Completed, "{task:?}");
        }
    }
    assert!(list_suspensions(&client).await.is_empty());
    assert!(
        !harness.read_logs().contains("circuit breaker is open"),
        "the circuit breaker never opened: {}",
        harness.read_logs()
    );
}

async fn filtered_request_fails_alone(backend: BackendKind) {
    assert_filtered_requests_fail_alone(backend, 1, false).await;
    assert_filtered_requests_fail_alone(backend, 40, false).await;
}

async fn filtered_request_fails_alone_in_a_message_batch(backend: BackendKind) {
    assert_filtered_requests_fail_alone(backend, 4, true).await;
}

async fn missing_results_do_not_exclude_a_message_batch(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |_| reply_with_text("Done.")).await;
    harness.model.inject_errors([InjectedError::Unconfirmed(reply_empty().drop_connection())]);
    harness.model.hide_results(1);
    let client = harness.create_client(ADMIN);
    client
        .wait_for_state(submit_batch(&client, &["Hello".into()], true).await.id.get_task_id(1), State::Completed)
        .await;
    assert_eq!(harness.model.list_requests().len(), 1, "the turn is billed once");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn access_restored_before_the_probe_does_not_fail_the_task() {
    let harness = Harness::start_processes(BackendKind::Embedded, CONFIG, |request| {
        match (request.get_prompt().as_str(), request.attempt) {
            ("Hello", 0) => reply_with_error(403, "permission_error", "No"),
            _ => reply_with_text("Done."),
        }
    })
    .await;
    let client = harness.create_client(ADMIN);
    client.wait_for_state(client.submit_task("Hello").await.id, State::Completed).await;
}

#[tokio::test]
async fn probe_decides_the_scope_of_a_403() {
    let cases = [
        (reply_with_text("pong"), ProviderErrorKind::Forbidden),
        (reply_with_error(403, "permission_error", "No"), ProviderErrorKind::Account),
        (reply_with_error(529, "overloaded_error", "Overloaded"), ProviderErrorKind::Transient),
    ];
    for (probe_reply, expected_kind) in cases {
        let mock = MockApi::start_server(script_turns([probe_reply]));
        mock.block_text("Hello");
        assert_eq!(send_greeting(&connect_to_mock(&mock)).await.unwrap_err().kind, expected_kind);
        assert_eq!(mock.list_requests()[1].get_max_tokens(), 1);
    }
}

#[tokio::test]
async fn check_reports_account_errors() {
    let mock = MockApi::start_server(script_turns([reply_with_text("Hi")]));
    for (account_error, expected_detail) in list_account_errors() {
        mock.set_account_error(Some(account_error));
        assert!(connect_to_mock(&mock).check_model(MODEL).await.unwrap_err().to_string().contains(expected_detail));
    }
    mock.set_account_error(None);
    mock.fail_count_tokens([reply_with_error(400, "invalid_request_error", "Your credit balance is too low")]);
    assert!(connect_to_mock(&mock).check_model(MODEL).await.unwrap_err().to_string().contains("credit balance"));
    assert!(mock.list_requests().is_empty(), "check is not billed");
}

#[tokio::test]
async fn workspace_id_is_required_by_name_and_sent_on_every_route() {
    let mock = MockApi::start_server(script_turns([reply_with_text("Hi")]));
    mock.require_workspace_id("wrkspc_01");
    assert!(connect_to_mock(&mock).check_model(MODEL).await.unwrap_err().to_string().contains("model.workspace_id"));
    assert_eq!(send_greeting(&connect_to_mock(&mock)).await.unwrap_err().kind, ProviderErrorKind::Account);

    let scoped_client = create_provider(mock.get_url(), mock_api::MOCK_API_KEY, "workspace_id = 'wrkspc_01'");
    scoped_client.check_model(MODEL).await.unwrap();
    send_greeting(&scoped_client).await.unwrap();
}

#[tokio::test]
async fn check_reports_the_lifecycle_of_a_model() {
    let mock = MockApi::start_server(script_turns([reply_with_text("Hi")]));
    let error = connect_to_mock(&mock).check_model("claude-sonnet-4-5").await.unwrap_err().to_string();
    assert_eq!(error, "claude-sonnet-4-5 is retired; change the agent's `model`");
    let description = connect_to_mock(&mock).check_model("claude-opus-4-5").await.unwrap();
    assert_eq!(description, "claude-opus-4-5 is deprecated, and retires at 2027-01-22T00:00:00Z");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn check_reports_request_parameters_that_the_api_rejects() {
    let harness = Harness::builder(BackendKind::Embedded, CONFIG).build(|_| reply_with_text("Hi"));
    harness.run_cli(ADMIN, &["check"]).await.assert_exit_code(0);
    harness.write_config("agents.support.request.thinking.type = 'disabled'");
    let report = harness.run_cli(ADMIN, &["check"]).await.assert_exit_code(1).stdout;
    assert!(report.contains("agents.support") && report.contains("thinking.type"), "{report}");
    assert_eq!(harness.model.take_validation_errors().len(), 1);
}
