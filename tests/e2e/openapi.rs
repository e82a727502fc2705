//! Checks the API against its OpenAPI document.

use crate::support::backends::BackendKind;
use crate::support::mock_api::{reply_with_call, reply_with_text, script_turns};
use crate::support::servers::install_program;
use crate::support::{self, ADMIN, Harness};

const CONFIG: &str = "agents.notes.tools = ['save']\ntools.save.note.path = 'notes.txt'";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn schemathesis_reports_no_failure() {
    let harness = Harness::start_processes(
        BackendKind::Embedded,
        CONFIG,
        script_turns([reply_with_call("save", r#"{"text":"Hi"}"#), reply_with_text("Saved.")]),
    )
    .await;
    let api = harness.create_client(ADMIN);
    api.wait_for_review(api.submit_batch(["Save it"]).await.id.get_task_id(1)).await;

    let mut command = tokio::process::Command::new(install_program("schemathesis").join("schemathesis"));
    command
        .arg("run")
        .arg(format!("{}/openapi.json", harness.get_server().get_url()))
        .current_dir(harness.resolve_path(""));
    command
        .args(["--header", &format!("Authorization: Bearer {}", support::get_token(ADMIN))])
        .env("NO_PROXY", "127.0.0.1");
    command.args(["--seed", "1", "--max-examples", "10", "--request-timeout", "60", "--suppress-health-check", "all"]);
    // An event stream ends only when its task does, and the schema cannot list the configured agents.
    command.args(["--exclude-path", "/v1/tasks/{id}/events", "--exclude-checks", "positive_data_acceptance"]);
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn id_never_resolves_to_a_journal_of_another_kind() {
    let harness =
        Harness::start_processes(BackendKind::Embedded, CONFIG, script_turns([reply_with_text("Hello.")])).await;
    let api = harness.create_client(ADMIN);
    let zero_prefix = "0".repeat(24);
    api.post("/v1/pause", ()).await.assert_success();
    let batch = api.submit_batch(["Hello"]).await.id;
    let last_row = batch.get_task_id(u32::MAX);
    for path in
        [format!("tasks/task_{zero_prefix}_0"), format!("batches/batch_{zero_prefix}"), format!("tasks/{last_row}")]
    {
        assert_eq!(api.get(&format!("/v1/{path}")).await.status, 404, "{path}");
    }
}
