//! The files under `deploy/`.

use crate::support::mock_api::{self, MockApi, reply_with_call, reply_with_text};
use std::process::Command;
use turno_config::Config;

fn build_script_command(name: &str) -> Command {
    Command::new(format!("{}/deploy/{name}", env!("CARGO_MANIFEST_DIR")))
}

fn assert_succeeds(mut command: Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

#[test]
fn deployment_files_are_valid() {
    Config::from_file("deploy/turno.toml".as_ref()).unwrap();
    assert_succeeds(build_script_command("validate"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn local_cluster_runs_the_example_over_tls_with_least_privilege() {
    let model = MockApi::start_server(|request| {
        let email = request.get_prompt().split_whitespace().find(|word| word.contains('@')).unwrap().to_owned();
        let users_json = request
            .list_tool_results()
            .first()
            .and_then(|result| serde_json::from_str::<serde_json::Value>(&result.text).ok());
        match (request.get_turn_index(), users_json.and_then(|users| users[0]["user_id"].as_i64())) {
            (0, _) => reply_with_call("search_user", serde_json::json!({ "email": email })),
            (1, Some(user)) => {
                reply_with_call("send_email", serde_json::json!({ "to": email, "subject": "Bye", "body": "Bye" }))
                    .call("delete_user", serde_json::json!({ "user_id": user }))
            }
            _ => reply_with_text("Done."),
        }
    });
    let directory = tempfile::tempdir().unwrap();
    let mut command = build_script_command("local-cluster");
    command.arg("--once").arg(directory.path()).env("TURNO_BIN", env!("CARGO_BIN_EXE_turno"));
    command.env("ANTHROPIC_BASE_URL", model.get_url()).env("ANTHROPIC_API_KEY", mock_api::MOCK_API_KEY);
    tokio::task::spawn_blocking(|| assert_succeeds(command)).await.unwrap();

    let read_file = |name: &str| std::fs::read_to_string(directory.path().join(name)).unwrap();
    assert_eq!(read_file("results.csv").matches(",completed,").count(), 7, "{}", read_file("results.csv"));
    assert!(
        read_file("results.csv").contains("delete_user")
            && directory.path().join("outbox").read_dir().unwrap().count() > 0
    );
    for log in ["dispatcher", "worker-1", "worker-2"].map(|name| read_file(&format!("local-cluster/{name}.log"))) {
        assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
    }
}
