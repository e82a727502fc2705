//! `run`, `show`, `reply` and `tool`.

use super::{CONFIG, build_command, build_harness, run_turno, script_one_refund};
use crate::e2e::assertions::assert_contains_in_order;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{Latch, reply_with_call, reply_with_error, reply_with_text, script_turns};
use crate::support::{Harness, respond_with};
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, BufReader};
use turno_types::api::{State, Task};

on_both_backends!(run_prints_progress_and_stops_for_an_approval, manual_call_is_subject_to_policy);

async fn run_prints_progress_and_stops_for_an_approval(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, script_one_refund()).await;
    let output = run_turno(&harness, "run 'Refund me' --json", 3).await;
    assert_contains_in_order(
        &output.stderr,
        &["│ Let me see.\n", r#"→ refund {"amount":30}"#, "Refund 30 EUR", "needs approval"],
    );
    let task: Task = output.parse_json();
    assert!(harness.tools.list_all_calls().is_empty());

    let output = run_turno(&harness, &format!("approve {} --wait", task.calls[0].request.unwrap()), 0).await;
    assert_eq!(output.stdout, "Refunded.\n");
    assert_eq!(harness.tools.list_calls("refund").len(), 1);

    let stdout = run_turno(&harness, &format!("show {}", task.id), 0).await.stdout;
    assert_contains_in_order(
        &stdout,
        &["completed", "Refund me", "Let me see.", "refund {", "approved by admin", "Refunded."],
    );
    let follow_output = run_turno(&harness, &format!("show {} --follow", task.id), 0).await.stderr;
    assert_contains_in_order(&follow_output, &["Let me see.", "→ refund", "← refund ok", "Refunded."]);

    harness.model.set_script(|request| reply_with_text(format!("You said: {}", request.get_last_text())));
    let output = run_turno(&harness, &format!("reply {} Thanks --wait", task.id), 0).await;
    assert_eq!(output.stdout, "You said: Thanks\n");
    assert!(!output.stderr.contains("Refunded."), "{output:?}");
}

async fn manual_call_is_subject_to_policy(backend: BackendKind) {
    let config = format!("{CONFIG}\nallow = 'input.amount < 50'\napproval = 'never'");
    let harness = Harness::start_processes(backend, &config, script_one_refund()).await;
    harness.tools.set_response("refund", respond_with("re_81"));
    assert_eq!(run_turno(&harness, r#"tool refund '{"amount": 5}'"#, 0).await.stdout, "re_81\n");
    assert_contains_in_order(&run_turno(&harness, r#"tool refund '{"amount": 500}'"#, 1).await.stderr, &["denied"]);
    assert_contains_in_order(&run_turno(&harness, "tool nothing {}", 2).await.stderr, &["nothing"]);
    assert_eq!((harness.tools.list_all_calls().len(), harness.model.list_requests().len()), (1, 0));
}

#[tokio::test]
async fn calls_and_text_are_shown_as_they_happen() {
    let [tool_latch, stream_start_latch, stream_end_latch] = [(); 3].map(|()| Latch::new());
    let harness = build_harness(script_turns([
        reply_with_call("refund", "{}"),
        reply_with_text("Early words\n").wait_for_latch(&stream_start_latch).then_wait_for_latch(&stream_end_latch),
    ]));
    harness.write_config(&format!("{CONFIG}\napproval = 'never'"));
    harness.tools.set_response("refund", respond_with("re_81").wait_for_latch(&tool_latch));
    let mut child = build_command(&harness, "run Hello").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    for (expected, next_latch) in [
        ("  → refund {}", tool_latch),
        ("  ← refund ok re_81", stream_start_latch),
        ("│ Early words", stream_end_latch),
    ] {
        let line = tokio::time::timeout(Duration::from_secs(60), lines.next_line()).await;
        assert_eq!(line.unwrap().unwrap().unwrap(), expected);
        next_latch.release();
    }
    assert!(child.wait().await.unwrap().success());
    assert!(!lines.next_line().await.unwrap().unwrap().contains("Early"));
}

#[tokio::test]
async fn failed_task_reports_its_reason() {
    let harness = build_harness(script_turns([reply_with_error(400, "invalid_request_error", "that will never do")]));
    let output = run_turno(&harness, "run Hello --json", 1).await;
    assert_contains_in_order(&output.stderr, &["failed (model_error)", "that will never do"]);
    assert_eq!(output.parse_json::<Task>().state, State::Failed);
}

#[tokio::test]
async fn invalid_api_key_ends_the_wait_and_keeps_the_task() {
    let harness = build_harness(script_turns([reply_with_text("Hello.")]));
    harness.model.set_api_key("another");
    let task: Task = run_turno(&harness, "run Hello --json", 4).await.parse_json();
    assert!(!task.state.is_final());
    assert_contains_in_order(&run_turno(&harness, "status", 0).await.stdout, &["the model is out of service"]);
}
