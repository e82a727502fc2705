//! `approvals`, `approve`, `reject` and `resolve`.

use super::{CONFIG, build_command, build_harness, run_in_terminal, run_turno, script_one_refund, submit_tickets};
use crate::e2e::assertions::assert_contains_in_order;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{reply_with_call, reply_with_text, script_turns};
use crate::support::{self, ADMIN, Harness, respond_with};
use serde_json::json;
use turno_types::api::{Approval, Page, Task};

on_both_backends!(bulk_decision_reports_reviews_that_are_already_closed, in_doubt_write_is_shown_and_resolved);

async fn bulk_decision_reports_reviews_that_are_already_closed(backend: BackendKind) {
    let harness = Harness::start_processes(backend, CONFIG, script_one_refund()).await;
    let batch = submit_tickets(&harness, 4, "").await;
    run_turno(&harness, &format!("status {batch} --wait"), 3).await;
    for (filter, expected) in [("--tool refund", 4), ("--tool other", 0), ("--older-than 2d", 0), ("--limit 3", 3)] {
        let page: Page<Approval> = run_turno(&harness, &format!("approvals --json {filter}"), 0).await.parse_json();
        assert_eq!(page.items.len(), expected, "{filter}");
    }

    let ids = run_turno(&harness, &format!("approvals --batch {batch} --agent support --ids"), 0).await.stdout;
    let [first, second, ..] = ids.lines().collect::<Vec<_>>()[..] else { panic!("{ids}") };
    run_turno(&harness, &format!("reject {first} --reason 'Too late'"), 0).await;
    run_turno(&harness, &format!(r#"approve {second} --input '{{"amount":9}}'"#), 0).await;
    let output = support::run_command(build_command(&harness, "approve -"), &ids).await.assert_exit_code(2);
    assert_eq!(output.stdout, "Approved 2 requests.\n");
    assert_contains_in_order(&output.stderr, &["2 requests could not be decided", first, second]);

    run_turno(&harness, &format!("status {batch} --wait"), 0).await;
    let mut amounts: Vec<_> =
        harness.tools.list_all_calls().iter().map(|call| call.parse_json()["amount"].as_u64()).collect();
    amounts.sort();
    assert_eq!(amounts, [Some(9), Some(30), Some(30)]);
    assert!(harness.model.list_requests().iter().any(|request| request.body.contains("Too late")));
}

async fn in_doubt_write_is_shown_and_resolved(backend: BackendKind) {
    let harness =
        Harness::start_processes(backend, &format!("{CONFIG}\napproval = 'never'"), script_one_refund()).await;
    harness.tools.set_response("refund", respond_with("").drop_connection());
    let output = run_turno(&harness, "run 'Refund me' --json", 3).await;
    let call = &output.parse_json::<Task>().calls[0];
    assert_contains_in_order(&output.stderr, &["Doubt", "sent", &call.id.to_string(), "turno resolve"]);

    let oversized_decision = json!({ "verdict": "done", "result": "x".repeat(2 << 20) });
    assert_eq!(
        harness.create_client(ADMIN).try_decide_review(call.request.unwrap(), oversized_decision).await.status,
        413
    );
    run_turno(&harness, &format!("resolve {} done --result re_81 --wait", call.request.unwrap()), 0).await;
    assert!(harness.model.list_requests()[1].list_tool_results()[0].text.contains("re_81"));
    assert_eq!(harness.tools.list_all_calls().len(), 1);
}

#[tokio::test]
async fn more_ids_than_fit_one_request_are_all_decided() {
    let harness = build_harness(script_one_refund());
    let ids: String = (1..=2500).map(|row| format!("request_01a31c5e7b2052f0c4d9e861_{row}_4\n")).collect();
    let output = support::run_command(build_command(&harness, "reject - --json"), ids).await.assert_exit_code(2);
    assert_eq!(output.parse_json::<Vec<serde_json::Value>>().len(), 2500);
    assert!(output.stderr.lines().count() < 30);
}

#[tokio::test]
async fn step_mode_prompts_for_each_review() {
    let harness = build_harness(script_one_refund());
    let batch = submit_tickets(&harness, 5, "").await;
    run_turno(&harness, &format!("status {batch} --wait"), 3).await;
    run_turno(&harness, "approvals --step", 2).await;

    let mut step_command = build_command(&harness, "approvals --step");
    step_command.env("EDITOR", "sed -i s/30/12/");
    let stdout =
        run_in_terminal(step_command, "yes but less\ny\nn not ours\ne\ny\ns\nq\n").await.assert_exit_code(0).stdout;
    assert_contains_in_order(
        &stdout,
        &["Approved.", "Rejected.", "Edited", "amount  12", "Approved.", "The rest still wait."],
    );

    run_turno(&harness, &format!("status {batch} --wait"), 3).await;
    let mut amounts: Vec<_> =
        harness.tools.list_all_calls().iter().map(|call| call.parse_json()["amount"].as_u64()).collect();
    amounts.sort();
    assert_eq!(amounts, [Some(12), Some(30)]);
    assert_eq!(run_turno(&harness, "approvals --ids", 0).await.stdout.lines().count(), 2);
}

#[tokio::test]
async fn step_mode_approves_the_input_that_was_shown_last() {
    let harness = Harness::start_processes(
        BackendKind::Embedded,
        &format!("{CONFIG}\nallow = 'input.amount <= 30'"),
        script_one_refund(),
    )
    .await;
    let task = harness.create_client(ADMIN).submit_task("Refund me").await.id;
    harness.create_client(ADMIN).wait_for_review(task).await;
    let mut step_command = build_command(&harness, "approvals --step");
    step_command.env("EDITOR", "sed -i s/30/99/");
    let stdout = run_in_terminal(step_command, "e\ny\ny\n").await.assert_exit_code(0).stdout;
    assert_contains_in_order(
        &stdout,
        &["Edited", "amount  99", "not taken", "Without that edit", "amount  30", "Approved."],
    );
    assert_eq!(harness.create_client(ADMIN).wait_for_task_end(task).await.calls[0].input.as_str(), r#"{"amount":30}"#);
}

#[tokio::test]
async fn untrusted_text_cannot_control_the_terminal_or_forge_a_line() {
    let forged = format!("\x1b[2J\u{202e}\u{9b}\r\n  tool      forged{}tool      forged\nx", " ".repeat(70));
    let input = json!({"amount": forged, "note": forged.replace('\n', ""), "a\nb": [forged]});
    let harness = Harness::start_processes(
        BackendKind::Embedded,
        CONFIG,
        script_turns([reply_with_call("refund", input), reply_with_text(&forged), reply_with_text(&forged)]),
    )
    .await;
    let task = harness.create_client(ADMIN).submit_task(&forged).await.id;
    let review_id = harness.create_client(ADMIN).wait_for_review(task).await.id;

    let listing = run_in_terminal(build_command(&harness, "approvals"), "")
        .await
        .assert_exit_code(0)
        .stdout
        .replace("\r\n", "\n");
    assert_contains_in_order(&listing, &[r"\u001b[2J\u202e\u009b"]);
    for line in listing.lines().filter(|line| line.contains("forged")) {
        assert!(console::measure_text_width(line) <= 60 && line[..12].trim_start().len() <= 10, "{listing}");
        assert!(!line[..12].contains("tool"), "{listing}");
    }

    let approve = format!("approve {review_id} --wait");
    let lines = ["approvals", "approvals --short", "approvals --json", &approve, "tasks", &format!("show {task}")];
    for line in lines {
        let output = run_turno(&harness, line, 0).await;
        assert!(!(output.stdout + &output.stderr).contains(['\x1b', '\u{202e}', '\u{9b}', '\r']), "{line}");
    }
    let reply_output = run_in_terminal(build_command(&harness, &format!("reply {task} More --wait")), "").await.stdout;
    let streamed_lines = reply_output.lines().filter(|line| line.contains("forged"));
    assert!(streamed_lines.clone().count() > 1, "{reply_output}");
    assert!(
        streamed_lines.into_iter().all(|line| line.contains('│') && console::measure_text_width(line) <= 60),
        "{reply_output}"
    );
    assert_eq!(run_turno(&harness, &format!("show {task} --json"), 0).await.parse_json::<Task>().prompt, forged);
}
