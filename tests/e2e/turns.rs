//! The agent loop: what is sent to the model, how each stop reason is handled, and the order of a turn's tool calls.

use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{
    Latch, reply_empty, reply_with_block, reply_with_call, reply_with_text, reply_with_thinking, script_turns,
};
use crate::support::{ADMIN, APPROVER, Harness, SUBMITTER, respond_with};
use std::time::Duration;
use turno_types::api::{Outcome, Reason, ReviewKind, State, Task, Verdict};

const CONFIG: &str = r#"
    [agents.support]
    tools = ["find", "mail", "refund"]
    max_turns = 4
    max_tokens = 1000

    [tools.find]
    description = "Find a customer."
    input_schema = '{ "type": "object", "properties": { "email": { "type": "string", "format": "email" } } }'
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
    http = { url = "{tools}/refund" }
"#;

on_both_backends!(
    write_waits_for_approval,
    reads_run_concurrently_and_writes_sequentially,
    tool_errors_are_sent_to_the_model,
    task_fails_at_max_turns,
    truncated_call_never_runs,
    history_is_sent_unchanged_after_a_restart,
    each_stop_reason_is_handled,
    write_with_unknown_outcome_needs_a_review,
    batch_results_are_in_input_order,
);

fn list_outcomes(task: &Task) -> Vec<Outcome> {
    task.calls.iter().map(|call| call.outcome).collect()
}

async fn write_waits_for_approval(backend: BackendKind) {
    let harness = Harness::start_processes(
        backend,
        CONFIG,
        script_turns([
            reply_with_call("find", "{}"),
            reply_with_call("refund", r#"{"n":1}"#),
            reply_with_text("Done."),
        ]),
    )
    .await;
    let client = harness.create_client(SUBMITTER);
    let approver = harness.create_client(APPROVER);
    let task = client.submit_task("Refund me").await;
    let approval = approver.wait_for_review(task.id).await;
    assert_eq!(
        list_outcomes(&client.wait_for_reason(task.id, Reason::Approval).await),
        [Outcome::Ok, Outcome::Pending]
    );
    assert!(harness.tools.list_calls("refund").is_empty());

    approver.decide_review(approval.id, Verdict::Approve).await;
    let task = client.wait_for_state(task.id, State::Completed).await;
    assert_eq!(task.answer.as_deref(), Some("Done."));
    assert_eq!(task.calls[1].approvers, [APPROVER]);
    assert_eq!(harness.tools.list_calls("refund").iter().map(|call| &call.body).collect::<Vec<_>>(), [r#"{"n":1}"#]);
}

async fn reads_run_concurrently_and_writes_sequentially(backend: BackendKind) {
    let turn = reply_with_call("mail", r#"{"n":1}"#).call("find", "{}").call("mail", r#"{"n":2}"#).call("find", "{}");
    let harness = Harness::start_processes(backend, CONFIG, script_turns([turn, reply_with_text("Done.")])).await;
    let read_latch = Latch::new();
    let write_delay = Duration::from_millis(100);
    harness.tools.set_response("find", respond_with("{}").wait_for_latch(&read_latch));
    harness.tools.set_response("mail", respond_with("{}").delay(write_delay));
    let task = harness.create_client(SUBMITTER).submit_task("Go").await;

    harness.tools.wait_for_calls("find", 2).await;
    assert_eq!(
        harness.create_client(SUBMITTER).get_task(task.id).await.calls.len(),
        4,
        "calls are journaled before they run"
    );
    assert!(harness.tools.list_calls("mail").is_empty());
    read_latch.release();
    harness.create_client(SUBMITTER).wait_for_state(task.id, State::Completed).await;
    let mails = harness.tools.list_calls("mail");
    assert_eq!(mails.iter().map(|mail| mail.parse_json()["n"].clone()).collect::<Vec<_>>(), [1, 2]);
    assert!(mails[1].received_at - mails[0].received_at >= write_delay);
}

async fn tool_errors_are_sent_to_the_model(backend: BackendKind) {
    let turn = reply_with_call("teleport", "{}").call("find", r#"{"email":"nobody"}"#).call("find", "{}");
    let harness = Harness::start_processes(backend, CONFIG, script_turns([turn, reply_with_text("Sorry.")])).await;
    harness.tools.set_response("find", respond_with("no such customer").status(404));
    let task = harness.create_client(SUBMITTER).submit_task("Go").await;

    let task = harness.create_client(SUBMITTER).wait_for_state(task.id, State::Completed).await;
    assert_eq!(list_outcomes(&task), [Outcome::Invalid, Outcome::Invalid, Outcome::Error]);
    let results = harness.model.list_requests()[1].list_tool_results();
    for (result, expected_text) in results.iter().zip(["teleport", "email", "no such customer"]) {
        assert!(result.is_error && result.text.contains(expected_text), "{}", result.text);
    }
    assert_eq!(harness.tools.list_calls("find").len(), 1);
}

async fn task_fails_at_max_turns(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |_| reply_with_call("find", "{}")).await;
    let task = harness.create_client(SUBMITTER).submit_task("Go").await;
    assert_eq!(
        harness.create_client(SUBMITTER).wait_for_state(task.id, State::Failed).await.reason,
        Some(Reason::MaxTurns)
    );
    assert_eq!(harness.model.list_requests().len(), 4);
}

async fn truncated_call_never_runs(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |request| {
        match (request.get_turn_index(), request.get_max_tokens()) {
            (0, ..=1000) => reply_with_call("mail", r#"{"to":"half"}"#).stop_reason("max_tokens"),
            (0, _) => reply_with_call("mail", r#"{"to":"whole"}"#),
            _ => reply_with_text("Done."),
        }
    })
    .await;
    let task = harness.create_client(SUBMITTER).submit_task("Go").await;
    harness.create_client(SUBMITTER).wait_for_state(task.id, State::Completed).await;
    assert_eq!(
        harness.tools.list_calls("mail").iter().map(|mail| mail.parse_json()["to"].clone()).collect::<Vec<_>>(),
        ["whole"]
    );
    assert_eq!(
        harness.model.list_requests().iter().map(|request| request.get_max_tokens()).collect::<Vec<_>>(),
        [1000, 2000, 1000]
    );
}

async fn history_is_sent_unchanged_after_a_restart(backend: BackendKind) {
    let unknown_block = r#"{"type":"novel","z":1,"id":[9007199254740993123]}"#;
    let input = r#"{"z":9007199254740993123,"a":"\u0000"}"#;
    let harness = Harness::start_processes(
        backend,
        CONFIG,
        script_turns([reply_with_thinking("Hm.").block(unknown_block).call("refund", input), reply_with_text("Done.")]),
    )
    .await;
    let task = harness.create_client(SUBMITTER).submit_task("Go").await;
    let approval = harness.create_client(APPROVER).wait_for_review(task.id).await;
    assert_eq!(approval.input.as_str(), input);

    harness.restart_all().await;
    harness.create_client(APPROVER).decide_review(approval.id, Verdict::Approve).await;
    harness.create_client(SUBMITTER).wait_for_state(task.id, State::Completed).await;
    let body = &harness.model.list_requests()[1].body;
    assert!(body.contains(unknown_block) && body.contains(input), "{body}");
    assert_eq!(harness.tools.list_calls("refund")[0].body, input);
}

async fn each_stop_reason_is_handled(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |request| {
        match (request.get_prompt().as_str(), request.get_messages().len()) {
            ("refusal", _) => reply_with_text("Well,").refusal("Not this."),
            ("max_tokens" | "model_context_window_exceeded" | "something_new" | "schema_enforcement_failed", _) => {
                reply_with_call("mail", "{}").stop_reason(&request.get_prompt())
            }
            ("pause_turn", 1) => {
                reply_with_block(r#"{"type":"server_tool_use","id":"s","name":"web_search","input":{}}"#)
                    .stop_reason("pause_turn")
            }
            ("empty", 1) => reply_empty(),
            ("end_turn", _) => reply_with_text("Fine.").call("mail", "{}").stop_reason("end_turn"),
            _ => reply_with_text("Fine.").stop_reason("stop_sequence"),
        }
    })
    .await;
    let cases = [
        ("refusal", Some(Reason::Refusal)),
        ("max_tokens", Some(Reason::MaxTokens)),
        ("model_context_window_exceeded", Some(Reason::Context)),
        ("something_new", Some(Reason::ModelError)),
        ("schema_enforcement_failed", Some(Reason::ModelError)),
        ("pause_turn", None),
        ("empty", None),
        ("end_turn", None),
    ];
    for (prompt, reason) in cases {
        let task = harness.create_client(SUBMITTER).submit_task(prompt).await;
        let task = harness.create_client(SUBMITTER).wait_for_task_end(task.id).await;
        assert_eq!((task.reason, task.answer.as_deref()), (reason, reason.map_or(Some("Fine."), |_| None)), "{prompt}");
    }
    assert!(harness.tools.list_all_calls().is_empty());
}

async fn write_with_unknown_outcome_needs_a_review(backend: BackendKind) {
    let harness = Harness::start_processes(
        backend,
        CONFIG,
        script_turns([reply_with_call("mail", "{}"), reply_with_text("Done.")]),
    )
    .await;
    harness.tools.set_response("mail", respond_with("").drop_connection());
    let task = harness.create_client(SUBMITTER).submit_task("Go").await;
    let review = harness.create_client(APPROVER).wait_for_review(task.id).await;
    assert_eq!(review.kind, ReviewKind::Doubt);
    assert_eq!(
        list_outcomes(&harness.create_client(SUBMITTER).wait_for_reason(task.id, Reason::Doubt).await),
        [Outcome::InDoubt]
    );

    harness.create_client(APPROVER).decide_review(review.id, Verdict::Done).await;
    assert_eq!(
        list_outcomes(&harness.create_client(SUBMITTER).wait_for_state(task.id, State::Completed).await),
        [Outcome::Ok]
    );
    assert_eq!(harness.tools.list_calls("mail").len(), 1);
}

async fn batch_results_are_in_input_order(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, |request| match request.get_turn_index() {
        0 => reply_with_call("mail", serde_json::json!({ "about": request.get_prompt() })),
        _ => reply_with_text(request.get_prompt()),
    })
    .await;
    let client = harness.create_client(ADMIN);
    let prompts = (0..300).map(|index| format!("Ticket {index}")).collect::<Vec<_>>();
    let batch = client.submit_batch(&prompts).await;
    assert_eq!(client.wait_for_batch_end(batch.id).await.counts[&State::Completed], 300);
    assert_eq!(
        client.get_batch_results(batch.id).await.into_iter().map(|task| task.answer.unwrap()).collect::<Vec<_>>(),
        prompts
    );
    assert_eq!(harness.tools.list_calls("mail").len(), 300);
}
