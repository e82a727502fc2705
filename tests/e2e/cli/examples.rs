//! The examples, `demo`, `init`, and `docs/getting-started.md`.

use super::{build_bare_command, run_in_terminal, wrap_in_terminal};
use crate::e2e::assertions::assert_contains_in_order;
use crate::e2e::manual::find_code_blocks;
use crate::support;
use crate::support::mock_api::{
    self, MockApi, MockReply, RecordedRequest, reply_with_call, reply_with_text, script_turns,
};
use rusqlite::Connection;
use rusqlite::types::Value;
use serde_json::json;
use std::fs;
use std::path::Path;
use std::process::Stdio;
use tempfile::tempdir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use turno_config::Config;
use turno_types::api::{Outcome, Page, Task};

const LAPTOP_PROMPT: &str =
    "A laptop costs 899 € before VAT. What does it cost with 21% VAT? Save the result in a note.";
const GUIDE: &str = include_str!("../../../docs/getting-started.md");

fn with_model(mut command: Command, model: &MockApi) -> Command {
    command.env("ANTHROPIC_BASE_URL", model.get_url()).env("ANTHROPIC_API_KEY", mock_api::MOCK_API_KEY);
    command
}

fn query_rows(connection: &Connection, query: &str) -> Vec<Vec<Value>> {
    let mut statement = connection.prepare(query).unwrap();
    let column_count = statement.column_count();
    statement
        .query_map([], |row| (0..column_count).map(|index| row.get(index)).collect())
        .unwrap()
        .map(Result::unwrap)
        .collect()
}

fn read_emails(directory: &Path) -> Vec<String> {
    fs::read_dir(directory.join("outbox"))
        .unwrap()
        .map(|file| fs::read_to_string(file.unwrap().path()).unwrap())
        .collect()
}

#[test]
fn committed_shop_database_matches_its_sql_source() {
    let built = Connection::open_in_memory().unwrap();
    built.execute_batch(include_str!("../../../examples/support/shop.sql")).unwrap();
    let committed = Connection::open(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/support/shop.db")).unwrap();
    for table in ["name, sql FROM sqlite_schema", "* FROM users", "* FROM orders", "* FROM refunds"] {
        let query = format!("SELECT {table}");
        assert_eq!(
            query_rows(&committed, &query),
            query_rows(&built, &query),
            "shop.db differs from shop.sql; rebuild it"
        );
    }
}

#[tokio::test]
async fn demo_runs_every_ticket_without_api_key_or_terminal() {
    let directory = tempdir().unwrap();
    let shop_directory = directory.path().join("shop");
    let output =
        support::run_command(build_bare_command(directory.path(), &["demo", "shop"]), "").await.assert_exit_code(0);
    assert_contains_in_order(&output.stderr, &["No real model is answering", "the user `demo` approves"]);
    assert_contains_in_order(&output.stdout, &["7 completed", "shop/outbox", "shop/results.csv"]);

    let mut tasks = support::run_command(build_bare_command(&shop_directory, &["tasks", "--json"]), "")
        .await
        .assert_exit_code(0)
        .parse_json::<Page<Task>>()
        .items;
    tasks.sort_by_key(|task| task.id);
    let outcomes: Vec<Vec<_>> = tasks.iter().map(|task| task.calls.iter().map(|call| call.outcome).collect()).collect();
    use Outcome::{Denied, Ok};
    let expected: [&[_]; 7] =
        [&[Ok; 3], &[Ok; 4], &[Ok; 3], &[Ok; 3], &[Ok], &[Ok, Ok, Denied, Ok], &[Ok, Ok, Denied, Denied]];
    assert_eq!(outcomes, expected);
    assert_eq!((tasks[0].turns.len(), &tasks[1].calls[2].approvers[..]), (4, &["demo".to_owned()][..]));
    assert_eq!(tasks[0].calls[1].result.as_ref().unwrap().matches("order_id").count(), 5);

    let emails = read_emails(&shop_directory);
    assert_eq!(emails.len(), 5);
    assert!(!emails.concat().contains("payouts@") && !emails.concat().contains("stranger@"));
    let database = Connection::open(shop_directory.join("shop.db")).unwrap();
    assert_eq!(
        query_rows(&database, "SELECT order_id, amount FROM refunds"),
        [["A-109".to_owned().into(), Value::Real(49.9)]]
    );
    assert_eq!(query_rows(&database, "SELECT * FROM users").len(), 5);

    assert_contains_in_order(
        &support::run_command(build_bare_command(&shop_directory, &["run", "Hello"]), "")
            .await
            .assert_exit_code(2)
            .stderr,
        &["ANTHROPIC_API_KEY"],
    );
}

#[tokio::test]
async fn demo_prompts_at_a_terminal_and_uses_an_api_key_if_set() {
    let directory = tempdir().unwrap();
    let stdout =
        run_in_terminal(build_bare_command(directory.path(), &["demo"]), "n\nn\n").await.assert_exit_code(0).stdout;
    assert_contains_in_order(&stdout, &["Approve?", "Rejected.", "Approve?", "Rejected.", "refund_order (rejected)"]);

    let model = MockApi::start_server(script_turns([reply_with_text("Nothing to do.")]));
    let output = support::run_command(with_model(build_bare_command(directory.path(), &["demo"]), &model), "")
        .await
        .assert_exit_code(0);
    assert_eq!((model.list_requests().len(), output.stderr.contains("No real model")), (7, false));
}

#[tokio::test]
async fn demo_links_to_its_dashboard_and_keeps_running() {
    let directory = tempdir().unwrap();
    let mut terminal = wrap_in_terminal(build_bare_command(directory.path(), &["demo"]));
    let mut demo = terminal.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut stdin = demo.stdin.take().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    let mut wait_for_line = async |expected: &str| loop {
        let line = lines.next_line().await.unwrap().expect("the demo exited early");
        if line.contains(expected) {
            break line;
        }
    };
    let link = wait_for_line("#token=").await;
    let (url, token) = link.trim().split_once("/inbox#token=").unwrap();
    let api = support::TestClient::new(url, token);
    support::wait_until("both approvals", async || api.list_reviews().await.len() == 2).await;

    stdin.write_all(b"y\ny\n").await.unwrap();
    wait_for_line("stays up").await;
    assert_eq!(api.list_all::<Task>("/v1/tasks?state=completed").await.len(), 7);
    stdin.write_all(b"\x03").await.unwrap();
    assert_eq!(demo.wait().await.unwrap().code(), Some(130));
}

#[tokio::test]
async fn note_is_saved_only_after_approval() {
    let model = MockApi::start_server(|request| match &request.list_tool_results()[..] {
        [] => reply_with_call("calculator", json!({"expression": "899 * 1.21"})),
        [sum, ..] if request.get_turn_index() == 1 => {
            reply_with_call("save_note", json!({"text": format!("Laptop: {} €", sum.text)}))
        }
        [.., saved] => reply_with_text(if saved.is_error { "Not saved." } else { "It is saved." }),
    });
    let directory = tempdir().unwrap();
    let notes_path = directory.path().join("notes.txt");
    support::run_command(build_bare_command(directory.path(), &["init", "--example", "notes"]), "")
        .await
        .assert_exit_code(0);
    let build_run_command = || with_model(build_bare_command(directory.path(), &["run", LAPTOP_PROMPT]), &model);

    assert_contains_in_order(
        &run_in_terminal(build_run_command(), "n\n").await.assert_exit_code(0).stdout,
        &["1087.79", "Approve?", "Not saved."],
    );
    assert!(!notes_path.exists());
    let stdout = run_in_terminal(build_run_command(), "y\n").await.assert_exit_code(0).stdout;
    assert_eq!(stdout.matches("It is saved.").count(), 1, "{stdout}");
    assert_eq!(fs::read_to_string(notes_path).unwrap().trim(), "Laptop: 1087.79 €");
}

#[tokio::test]
async fn init_overwrites_no_file() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("tickets.csv"), "mine").unwrap();
    assert_contains_in_order(
        &support::run_command(build_bare_command(directory.path(), &["init"]), "").await.assert_exit_code(2).stderr,
        &["tickets.csv exists"],
    );
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn binary_prints_version_schema_completions_and_help() {
    let directory = tempdir().unwrap();
    let run_with_args =
        async |args| support::run_command(build_bare_command(directory.path(), args), "").await.assert_exit_code(0);
    assert_eq!(run_with_args(&["--version"]).await.stdout.trim(), concat!("turno ", env!("CARGO_PKG_VERSION")));
    assert_eq!(run_with_args(&["schema"]).await.parse_json::<serde_json::Value>(), Config::generate_json_schema());
    assert_contains_in_order(&run_with_args(&["completions", "bash"]).await.stdout, &["--key-column"]);

    let help = run_with_args(&["--help"]).await.stdout;
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        assert_contains_in_order(include_str!("../../../docs/commands.md"), &[&format!("`{command}")]);
    }
}

fn email_or_delete_user(request: &RecordedRequest) -> MockReply {
    let prompt = request.get_prompt();
    let email = prompt.split_whitespace().find(|word| word.contains('@')).unwrap();
    match (request.get_turn_index(), email) {
        (0, _) => reply_with_call("search_user", json!({"email": email})),
        (1, "lena@example.com") => reply_with_call("delete_user", json!({"user_id": 4})),
        (1, _) => reply_with_call("send_email", json!({"to": email, "subject": "Hello", "body": "Hello"})),
        _ => reply_with_text("Done."),
    }
}

#[tokio::test]
async fn getting_started_runs_as_written() {
    let model = MockApi::start_server(email_or_delete_user);
    let home = tempdir().unwrap();
    let mut directory = home.path().to_owned();
    let mut batch = String::new();
    let mut has_api_key = false;
    for line in find_code_blocks(GUIDE, "sh").flat_map(str::lines) {
        if let Some(name) = line.strip_prefix("cd ") {
            directory.push(name);
        } else if line.starts_with("export ANTHROPIC_API_KEY=") {
            has_api_key = true;
        } else {
            let mut piped = String::new();
            for part in line.replace("BATCH", &batch).split(" | ") {
                let words = shlex::split(part.strip_prefix("turno ").unwrap()).unwrap();
                let command = build_bare_command(&directory, &words.iter().map(String::as_str).collect::<Vec<_>>());
                let output =
                    support::run_command(if has_api_key { with_model(command, &model) } else { command }, piped).await;
                piped = output.assert_exit_code(if words[0] == "resume" { 3 } else { 0 }).stdout;
            }
            batch = piped.split_whitespace().find(|word| word.starts_with("batch_")).map_or(batch, Into::into);
        }
    }
    assert_eq!(read_emails(&directory).len(), 6);
    assert!(directory.join("answers.xlsx").exists());

    let config = directory.join("turno.toml");
    let text = fs::read_to_string(&config).unwrap() + &find_code_blocks(GUIDE, "toml").collect::<String>();
    assert!(Config::parse(&text, &config).unwrap().tools.contains_key("send_voucher"));
}
