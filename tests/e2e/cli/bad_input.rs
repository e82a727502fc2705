//! Each invalid input produces one clear error message and the right exit code.

use super::{CONFIG, build_command, build_harness, run_turno, script_one_refund, submit_tickets};
use crate::e2e::assertions::assert_contains_in_order;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{self, Harness};
use std::fs;

on_both_backends!(check_tests_each_dependency_and_runs_nothing);

#[tokio::test]
async fn invalid_arguments_are_reported() {
    let harness = build_harness(script_one_refund());
    harness.write_file("other.csv", "id,text\n1,Hello\n");
    let batch = submit_tickets(&harness, 1, "").await;
    let existing_file = harness.write_file("kept.csv", "kept");
    for (line, expected_error) in [
        ("submit missing.csv", "cannot read missing.csv"),
        ("submit .", "cannot read ."),
        ("submit other.csv", "body"),
        ("submit tickets.csv --agent nobody", "nobody"),
        ("submit tickets.csv --budget NaN", "US dollars"),
        ("run ''", "prompt"),
        ("show 7", "not the id of a task"),
        ("show task_01a31c5e7b2052f0c4d9e861_1", "task_01a31c5e7b2052f0c4d9e861_1"),
        ("results batch_01a31c5e7b2052f0c4d9e861 --output kept.csv", "batch_01a31c5e7b2052f0c4d9e861"),
        (&format!("results {batch} --output answers.pdf"), ".pdf"),
        (&format!("results {batch} --output nowhere/answers.csv"), "cannot write nowhere/answers.csv"),
        ("approvals --older-than soon", "length of time"),
        ("tool refund '{'", "not JSON"),
        ("pause --tool nothing", "nothing"),
        ("pause", "--all"),
        ("worker", "turno serve"),
        ("status --config missing.toml", "missing.toml"),
    ] {
        let output = run_turno(&harness, line, 2).await;
        assert_contains_in_order(&output.stderr, &["error: ", expected_error]);
        assert_eq!(output.stdout, "", "{line}");
    }
    assert_eq!(fs::read_to_string(existing_file).unwrap(), "kept");
}

#[tokio::test]
async fn invalid_environment_variables_are_reported() {
    let harness = build_harness(script_one_refund());
    let stopped_server_url = harness.get_server().get_url();
    for (name, value, exit_code, expected_error) in [
        ("TURNO_TOKEN", "wrong", 2, "does not accept this token"),
        ("TURNO_TOKEN", "", 2, "set TURNO_TOKEN"),
        ("TURNO_URL", "localhost:7420", 2, "TURNO_URL"),
        ("TURNO_URL", &stopped_server_url, 4, "cannot reach the server"),
        ("TURNO_URL", harness.tools.get_url(), 4, "not one that this version of Turno gives"),
        ("TURNO_LOG_FORMAT", "xml", 2, "TURNO_LOG_FORMAT"),
    ] {
        let mut command = build_command(&harness, "status");
        command.env(name, value);
        let output = support::run_command(command, "").await.assert_exit_code(exit_code);
        assert_contains_in_order(&output.stderr, &[expected_error]);
        assert_eq!(output.stderr.lines().count(), 1, "{output:?}");
    }
}

#[tokio::test]
async fn configuration_error_shows_its_line() {
    let harness = build_harness(script_one_refund());
    harness.write_file("turno.toml", "[agents.support]\nmax_turn = 3\n");
    assert_contains_in_order(&run_turno(&harness, "check", 2).await.stderr, &["max_turn = 3"]);
}

async fn check_tests_each_dependency_and_runs_nothing(backend: BackendKind) {
    let harness = Harness::builder(backend, &format!("{CONFIG}\nrate_limit = [{{ calls = 5, per = '1m' }}]"))
        .build(script_one_refund());
    assert_contains_in_order(
        &run_turno(&harness, "check", 0).await.stdout,
        &["backend", "model", "refund", "write", "always", "5 calls"],
    );
    assert!(harness.tools.list_all_calls().is_empty() && harness.model.list_requests().is_empty());

    harness.model.set_api_key("another");
    assert_contains_in_order(&run_turno(&harness, "check", 1).await.stdout, &["fault  model"]);
}
