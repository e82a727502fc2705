//! The answer of a task whose last turn is empty.

use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{reply_empty, reply_with_call, reply_with_text, script_turns};
use crate::support::{ADMIN, Harness, respond_with};
use serde_json::json;
use turno_types::api::{Reason, State, Task, Verdict};

const CONFIG: &str = r#"
    tools.close = { description = "Close.", input_schema = '{ "type": "object" }', approval = "never", http.url = "{tools}/close" }
    tools.reject = { description = "Fail.", input_schema = '{ "type": "object" }', approval = "never", http.url = "{tools}/reject" }
    tools.refund = { description = "Refund.", input_schema = '{ "type": "object" }', http.url = "{tools}/refund" }
    [agents.support]
    tools = ["close", "reject", "refund"]
    prompt = "{{ body }}"
"#;

on_both_backends!(
    last_text_is_the_answer_if_every_later_call_succeeded,
    text_before_a_failed_call_is_never_the_answer,
    text_before_an_edited_call_is_never_the_answer,
    text_before_the_last_user_message_is_never_the_answer,
    recovered_answer_must_match_the_output_schema,
);

async fn run_task(harness: &Harness, prompt: &str) -> Task {
    let client = harness.create_client(ADMIN);
    client.wait_for_task_end(client.submit_task(prompt).await.id).await
}

async fn last_text_is_the_answer_if_every_later_call_succeeded(backend: BackendKind) {
    let script = script_turns([
        reply_with_text("One moment.").call("reject", "{}"),
        reply_with_text("It ships on Monday.").call("close", r#"{"n":1}"#),
        reply_with_text("\n\n").call("close", r#"{"n":2}"#),
        reply_empty(),
    ]);
    let harness = Harness::start_processes(backend, CONFIG, script).await;
    harness.tools.set_response("reject", respond_with("no").status(404));
    let task = run_task(&harness, "When?").await;
    assert_eq!(task.answer.as_deref(), Some("It ships on Monday."));
    assert_eq!(harness.model.list_requests().len(), 4, "no reprompt");

    harness.restart_all().await;
    let client = harness.create_client(ADMIN);
    assert_eq!(client.get_task(task.id).await.answer, task.answer);
    let batch = json!({ "economy": true, "tasks": [{ "prompt": "And mine?" }] });
    let batch: turno_types::api::Batch = client.post("/v1/batches", batch).await.assert_success().parse_json();
    assert_eq!(client.wait_for_task_end(batch.id.get_task_id(1)).await.answer, task.answer);
}

async fn text_before_a_failed_call_is_never_the_answer(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |request| match request.get_turn_index() {
        0 => reply_with_text("You have been refunded.").call("reject", "{}"),
        1 => reply_with_call("close", "{}"),
        _ if request.get_prompt() == "responsive" && request.get_last_text() == "Please continue." => {
            reply_with_text("It failed.")
        }
        _ => reply_empty(),
    })
    .await;
    harness.tools.set_response("reject", respond_with("no").status(404));
    assert_eq!(run_task(&harness, "responsive").await.answer.as_deref(), Some("It failed."));
    let task = run_task(&harness, "silent").await;
    assert_eq!((task.state, task.reason, task.answer), (State::Failed, Some(Reason::BadAnswer), None));
}

async fn text_before_an_edited_call_is_never_the_answer(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |request| {
        match (request.get_turn_index(), request.get_last_text().is_empty()) {
            (0, _) => reply_with_text("I refunded 50.").call("refund", r#"{"amount":50}"#),
            (_, true) => reply_empty(),
            (_, false) => reply_with_text("I refunded 20."),
        }
    })
    .await;
    let client = harness.create_client(ADMIN);
    let task_id = client.submit_task("Refund me").await.id;
    let decision = json!({ "verdict": Verdict::Approve, "input": { "amount": 20 } });
    client.try_decide_review(client.wait_for_review(task_id).await.id, decision).await.assert_success();
    assert_eq!(client.wait_for_task_end(task_id).await.answer.as_deref(), Some("I refunded 20."));
}

async fn text_before_the_last_user_message_is_never_the_answer(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |request| match request.get_last_text().as_str() {
        "First" => reply_with_text("First answer."),
        "Second" => reply_empty(),
        _ => reply_with_text("Second answer."),
    })
    .await;
    let client = harness.create_client(ADMIN);
    let task_id = run_task(&harness, "First").await.id;
    client.post(&format!("/v1/tasks/{task_id}/reply"), json!({ "text": "Second" })).await.assert_success();
    assert_eq!(client.wait_for_task_end(task_id).await.answer.as_deref(), Some("Second answer."));
}

async fn recovered_answer_must_match_the_output_schema(backend: BackendKind) {
    let config = format!(r#"{CONFIG}output_schema = '{{ "type": "integer" }}'"#);
    let harness = Harness::start_processes(backend, &config, |request| {
        match (request.get_turn_index(), request.get_last_text().is_empty()) {
            (0, _) => reply_with_text(request.get_prompt()).call("close", "{}"),
            (_, true) => reply_empty(),
            (_, false) => reply_with_text("2"),
        }
    })
    .await;
    assert_eq!(run_task(&harness, "1").await.answer.as_deref(), Some("1"));
    assert_eq!(run_task(&harness, "Let me look.").await.answer.as_deref(), Some("2"));
}
