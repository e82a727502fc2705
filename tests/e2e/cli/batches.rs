//! `submit`, `status`, `results`, `tasks`, and the commands that control a batch.

use super::{CONFIG, build_command, build_harness, run_in_terminal, run_turno, script_one_refund, submit_tickets};
use crate::e2e::assertions::assert_contains_in_order;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{reply_with_call, reply_with_error, reply_with_text, script_turns};
use crate::support::{self, Harness};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use turno_types::api::{Batch, BatchState, Page, State, Task};

on_both_backends!(batch_runs_a_trial_then_resumes_and_exports_results, pauses_are_visible_and_end_the_wait);

async fn batch_runs_a_trial_then_resumes_and_exports_results(backend: BackendKind) {
    let harness =
        Harness::start_processes(backend, CONFIG, |request| reply_with_text(format!("Read {}", request.get_prompt())))
            .await;
    assert_contains_in_order(&submit_tickets(&harness, 5, "--preview").await, &["tasks     5", "id, body", "Ticket 1"]);
    let batch: Batch = run_turno(&harness, "submit tickets.csv --limit 2 --wait --json", 0).await.parse_json();
    assert_eq!((batch.state, batch.counts[&State::Completed]), (BatchState::Held, 2));
    let id = batch.id;
    assert_contains_in_order(
        &run_turno(&harness, &format!("resume {id} --wait"), 0).await.stdout,
        &["finished", "5 of 5", "5 completed"],
    );

    let resubmission = run_turno(&harness, "submit tickets.csv", 0).await;
    assert_eq!((resubmission.stdout.trim(), harness.model.list_requests().len()), (&*id.to_string(), 5));
    assert_contains_in_order(&resubmission.stderr, &["submitted before"]);

    assert_contains_in_order(
        &run_turno(&harness, &format!("results {id}"), 0).await.stdout,
        &["id,body,", "Read Ticket 1", "Read Ticket 5"],
    );
    fs::set_permissions(harness.write_file("out.csv", "old"), fs::Permissions::from_mode(0o644)).unwrap();
    for (name, expected_prefix) in [("out.XLSX", "PK"), ("out.jsonl", "{"), ("out.csv", "\u{feff}id")] {
        run_turno(&harness, &format!("results {id} --output {name}"), 0).await;
        assert!(fs::read(harness.resolve_path(name)).unwrap().starts_with(expected_prefix.as_bytes()), "{name}");
        assert_eq!(fs::metadata(harness.resolve_path(name)).unwrap().permissions().mode() & 0o777, 0o600, "{name}");
    }
    let tasks: Page<Task> =
        run_turno(&harness, &format!("tasks --batch {id} --state completed --json"), 0).await.parse_json();
    assert_eq!((tasks.items.len(), tasks.next), (5, None));
    assert_contains_in_order(
        &run_turno(&harness, "status", 0).await.stdout,
        &["5 completed", &id.to_string(), "tickets"],
    );
}

async fn pauses_are_visible_and_end_the_wait(backend: BackendKind) {
    let harness =
        Harness::start_processes(backend, &format!("{CONFIG}\napproval = 'never'"), script_one_refund()).await;
    run_turno(&harness, "pause --all", 0).await;
    let batch = submit_tickets(&harness, 2, "").await;
    run_turno(&harness, &format!("status {batch} --wait"), 3).await;
    run_turno(&harness, "pause --tool refund --reason 'Bank holiday'", 0).await;
    run_turno(&harness, "resume --all", 0).await;
    run_turno(&harness, &format!("status {batch} --wait"), 3).await;
    assert_contains_in_order(
        &run_turno(&harness, &format!("status {batch}"), 0).await.stdout,
        &["2 waiting", "refund is paused", "Bank holiday"],
    );
    assert!(harness.tools.list_all_calls().is_empty());

    run_turno(&harness, &format!("cancel {}_1", batch.replace("batch", "task")), 0).await;
    run_turno(&harness, "resume --tool refund", 0).await;
    assert_contains_in_order(
        &run_turno(&harness, &format!("status {batch} --wait"), 0).await.stdout,
        &["1 completed", "1 cancelled"],
    );
    assert_eq!(harness.tools.list_all_calls().len(), 1);
}

#[tokio::test]
async fn fresh_retry_first_lists_the_completed_writes() {
    let harness = build_harness(script_turns([
        reply_with_call("refund", r#"{"amount":30}"#),
        reply_with_error(400, "invalid_request_error", "no"),
    ]));
    harness.write_config(&format!("{CONFIG}\napproval = 'never'"));
    let batch = submit_tickets(&harness, 1, "").await;
    run_turno(&harness, &format!("status {batch} --wait"), 1).await;
    run_turno(&harness, &format!("retry {batch} --wait"), 1).await;
    let declined = run_in_terminal(build_command(&harness, &format!("retry {batch} --fresh --wait")), "\n")
        .await
        .assert_exit_code(1);
    assert_contains_in_order(&declined.stdout, &["already happened", "refund", "Start over?", "nothing was retried"]);
    assert_eq!(harness.tools.list_all_calls().len(), 1);

    harness.model.set_script(script_one_refund());
    let output = run_turno(&harness, &format!("retry {batch} --fresh --wait"), 0).await;
    assert_contains_in_order(&output.stderr, &["already happened", r#"refund {"amount":30}"#]);
    assert_eq!(harness.tools.list_all_calls().len(), 2);
}

#[tokio::test]
async fn batch_out_of_budget_waits_for_a_larger_budget() {
    let harness = build_harness(script_turns([reply_with_text("Done.")]));
    let batch = submit_tickets(&harness, 3, "--budget 0.000001").await;
    let output = run_turno(&harness, &format!("status {batch} --wait"), 3).await;
    assert_contains_in_order(&output.stderr, &["out of budget"]);
    assert_contains_in_order(
        &output.stdout,
        &["out_of_budget", "the batch's budget of", &format!("turno resume {batch} --budget")],
    );
    run_turno(&harness, &format!("resume {batch} --budget 5 --wait"), 0).await;
}

#[tokio::test]
async fn submit_reads_stdin_and_a_closed_pipe_is_not_an_error() {
    let harness = build_harness(script_one_refund());
    let row = r#"{"body": "Hello"}"#.to_owned() + "\n";
    let submission =
        support::run_command(build_command(&harness, "submit - --again"), row.repeat(1200)).await.assert_exit_code(0);
    assert_contains_in_order(&submission.stderr, &["Submitted 1,200 tasks", "awaits `turno serve`"]);
    assert_eq!(run_turno(&harness, "tasks --json", 0).await.parse_json::<Page<Task>>().items.len(), 1200);

    for line in ["tasks", &format!("results {}", submission.stdout.trim())] {
        let mut child = build_command(&harness, line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        drop(child.stdout.take());
        let output = child.wait_with_output().await.unwrap();
        assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""), "{line}");
    }
}

#[tokio::test]
async fn skipped_rows_and_the_trial_limit_are_shown() {
    let harness = build_harness(script_one_refund());
    let first_task = submit_tickets(&harness, 2, "").await.replace("batch", "task") + "_1";
    assert_contains_in_order(
        &submit_tickets(&harness, 5, "--preview").await,
        &["tasks     3", "2 rows submitted before or repeated in the file\n", &format!("row 2: {first_task}")],
    );
    let submitted = run_turno(&harness, "submit tickets.csv --limit 1", 0).await;
    assert_contains_in_order(&submitted.stderr, &["Submitted 3 tasks", &format!("row 2: {first_task}"), "--again"]);
    let batch = submitted.stdout.trim();
    assert_contains_in_order(
        &run_turno(&harness, &format!("resume {batch} --budget 5 --keep-limit"), 0).await.stdout,
        &["limit 1, 2 rows held"],
    );
}
