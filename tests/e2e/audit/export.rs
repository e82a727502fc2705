//! The content of an audit export, and the tampering that verification of the file detects.

use super::{export_audit_log, parse_events, run_refund, start_harness, verify_file, verify_store};
use crate::e2e::assertions::assert_contains;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, APPROVER, SUBMITTER, VIEWER, run_command};
use serde_json::{Value, json};
use turno_types::api::State;

on_both_backends!(export_records_who_approved_each_call, audit_log_verifies_while_tasks_are_running);

async fn export_records_who_approved_each_call(backend: BackendKind) {
    let harness = start_harness(backend).await;
    let earlier_task = run_refund(&harness, "small").await;
    let task = harness.create_client(SUBMITTER).submit_task("big").await;
    let review = harness.create_client(APPROVER).wait_for_review(task.id).await;
    let edit = json!({ "order": "big", "amount": 20 });
    harness
        .create_client(APPROVER)
        .try_decide_review(review.id, json!({ "verdict": "approve", "input": edit }))
        .await
        .assert_success();
    harness.create_client(SUBMITTER).wait_for_state(task.id, State::Completed).await;
    harness.create_client(ADMIN).post("/v1/pause", json!({ "tool": "find" })).await.assert_success();

    let file = export_audit_log(&harness, &["--task", &task.id.to_string(), "--tool", "refund"]).await;
    let lines = parse_events(&file);
    let get_column = |name: &str| Value::from_iter(lines.iter().map(|line| line[name].clone()));
    assert_eq!(get_column("kind"), json!(["proposed", "requested", "decided", "started", "returned"]));
    assert_eq!((&lines[0]["input"]["amount"], &lines[2]["actor"]), (&json!(50), &json!(APPROVER)));
    assert_eq!(
        (&lines[3]["input"], &lines[3]["approvers"]),
        (&harness.tools.list_calls("refund")[1].parse_json(), &json!([APPROVER]))
    );
    assert_eq!(lines[3]["call"], json!(review.idempotency_key));
    assert_contains(&verify_file(&harness, &file).await.assert_exit_code(0).stdout, r#""tool":"refund""#);

    let export_kinds = async |filter: &[&str]| {
        Value::from_iter(
            parse_events(&export_audit_log(&harness, filter).await).iter().map(|event| event["kind"].clone()),
        )
    };
    assert_eq!(export_kinds(&["--person", APPROVER]).await, json!(["decided"]));
    assert_eq!(export_kinds(&["--person", ADMIN]).await, json!(["stopped"]));
    let second_created_at = task.created_at.to_string();
    assert!(
        parse_events(&export_audit_log(&harness, &["--until", &second_created_at]).await)
            .iter()
            .all(|event| event["task"] == json!(earlier_task.id))
    );
    assert_eq!(export_kinds(&["--since", &second_created_at, "--person", SUBMITTER]).await, json!(["submitted"]));
    assert_eq!(harness.create_client(SUBMITTER).get("/v1/audit/export").await.status, 403);
    verify_store(&harness).await.assert_exit_code(0);
}

async fn audit_log_verifies_while_tasks_are_running(backend: BackendKind) {
    let harness = start_harness(backend).await;
    let batch = harness.create_client(SUBMITTER).submit_batch((0..300).map(|row| format!("hello {row}"))).await;
    for _ in 0..3 {
        verify_store(&harness).await.assert_exit_code(0);
    }
    harness.create_client(SUBMITTER).wait_for_batch_end(batch.id).await;
    let file = export_audit_log(&harness, &["--batch", &batch.id.to_string()]).await;
    assert_eq!(parse_events(&file).iter().filter(|line| line["kind"] == "completed").count(), 300);
    assert_contains(&verify_file(&harness, &file).await.assert_exit_code(0).stdout, "301 journals");

    // Removes one complete section, including its `seal` line.
    let seals: Vec<_> = file.match_indices(r#"{"kind":"seal""#).map(|(offset, _)| offset).collect();
    let find_line_end = |seal_index: usize| seals[seal_index] + file[seals[seal_index]..].find('\n').unwrap();
    assert_contains(
        &verify_file(&harness, &[&file[..find_line_end(0)], &file[find_line_end(1)..]].concat())
            .await
            .assert_exit_code(1)
            .stdout,
        "is missing",
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn offline_verification_detects_every_modification() {
    let harness = start_harness(BackendKind::Embedded).await;
    run_refund(&harness, "a").await;
    let task = run_refund(&harness, "b").await.id;
    let last_task = run_refund(&harness, "c").await.id;
    let file = export_audit_log(&harness, &[]).await;
    let key = harness.run_cli(VIEWER, &["audit", "key"]).await.assert_exit_code(0).stdout;
    harness.kill_all();

    let lines = Vec::from_iter(file.lines().map(String::from));
    let id = task.to_string();
    let index = lines
        .iter()
        .position(|line| line.contains(&id) && line.contains("\"amount\":50,") | line.contains("\"amount\":50}"))
        .unwrap();
    let line_count = lines.len();
    type Change<'a> = &'a dyn Fn(&mut Vec<String>);
    let changes: [(Change, _, &str); 8] = [
        (&|lines| lines[index] = lines[index].replace(":50", ":5"), task, "changed"),
        (&|lines| drop(lines.remove(index)), task, "were signed"),
        (&|lines| lines.insert(index, lines[index].clone()), task, "were signed"),
        (&|lines| lines.swap(index, index + 1), task, "reordered"),
        (&|lines| lines[index].truncate(90), task, "were signed"),
        (&|lines| lines.retain(|line| !line.contains(&id)), task, "removed"),
        (&|lines| lines[1..line_count - 2].sort_by_key(|line| line.contains(&id)), task, "moved"),
        (&|lines| lines.truncate(line_count - 1), last_task, "cut off"),
    ];
    for (change, expected_task, expected_error) in changes {
        let mut lines = lines.clone();
        change(&mut lines);
        let stdout = verify_file(&harness, &lines.join("\n")).await.assert_exit_code(1).stdout;
        let reported: Vec<_> = stdout.lines().filter(|line| line.starts_with("task_")).collect();
        assert!(
            matches!(reported[..], [line] if line.starts_with(&expected_task.to_string()) && line.contains(expected_error)),
            "{stdout}"
        );
    }
    for corrupt_file in ["", "{}", &file.replace(r#""tool":null"#, r#""tool":"x""#), &format!("{file}{}", lines[index])]
    {
        verify_file(&harness, corrupt_file).await.assert_exit_code(1);
    }
    verify_file(&harness, &format!("\u{feff}{}\r\n", file.replace('\n', "\r\n"))).await.assert_exit_code(0);

    // The key is never taken from the file.
    let verify_with_args = async |args: &[&str]| {
        run_command(harness.build_command(VIEWER, &[&["-c", "none", "audit", "verify", "-"], args].concat()), &file)
            .await
    };
    verify_with_args(&["--key", &key]).await.assert_exit_code(0);
    assert_contains(&verify_with_args(&["--key", &"1".repeat(64)]).await.assert_exit_code(1).stdout, "not trusted");
    assert_contains(&verify_with_args(&[]).await.assert_exit_code(2).stderr, "--key");

    let audit_page = include_str!("../../../docs/audit.md");
    let script = audit_page.split("```python\n").nth(1).unwrap().split("```").next().unwrap();
    for (text, exit_code) in
        [(file.clone(), 0), (file.replace(":50", ":5"), 1), (lines[..line_count - 1].join("\n"), 1)]
    {
        let mut python = tokio::process::Command::new("python3");
        python.args(["-c", script, key.trim()]);
        run_command(python, text).await.assert_exit_code(exit_code);
    }
}
