//! The command line, run as a user runs it.

mod bad_input;
mod batches;
mod data_directory;
mod decisions;
mod examples;
mod following;

use crate::support::backends::BackendKind;
use crate::support::mock_api::{MockReply, RecordedRequest, reply_with_text, script_turns};
use crate::support::{self, ADMIN, CommandOutput, Harness};
use std::path::Path;
use tokio::process::Command;

const CONFIG: &str = r#"
    [agents.support]
    prompt = "{{ body }}"
    tools = ["refund"]
    [tools.refund]
    description = "Refund an order."
    input_schema = '{ "type": "object" }'
    summary = "Refund {{ input.amount }} EUR"
    http = { url = "{tools}/refund" }
"#;

fn script_one_refund() -> impl Fn(&RecordedRequest) -> MockReply + Send + Sync {
    script_turns([reply_with_text("Let me see.").call("refund", r#"{"amount":30}"#), reply_with_text("Refunded.")])
}

/// Builds an embedded harness, and starts no server.
fn build_harness(script: impl Fn(&RecordedRequest) -> MockReply + Send + Sync + 'static) -> Harness {
    Harness::builder(BackendKind::Embedded, CONFIG).build(script)
}

/// Runs the command `line` as the admin, and asserts that it exits with `exit_code`.
async fn run_turno(harness: &Harness, line: &str, exit_code: i32) -> CommandOutput {
    support::run_command(build_command(harness, line), "").await.assert_exit_code(exit_code)
}

fn build_command(harness: &Harness, line: &str) -> Command {
    let words = shlex::split(line).unwrap();
    harness.build_command(ADMIN, &words.iter().map(String::as_str).collect::<Vec<_>>())
}

/// Builds a command that runs in `directory` with no API key, token or configuration.
fn build_bare_command(directory: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_turno"));
    command.args(args).current_dir(directory).env_clear().env("TMPDIR", directory).kill_on_drop(true);
    command
}

/// Runs `command` in a terminal of 60 columns with `input` as the keystrokes. All output is returned as `stdout`.
async fn run_in_terminal(command: Command, input: &str) -> CommandOutput {
    support::run_command(wrap_in_terminal(command), input).await
}

fn wrap_in_terminal(command: Command) -> Command {
    let command = command.as_std();
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line = shlex::try_join(words.map(|word| word.to_str().unwrap())).unwrap();
    let mut script = Command::new("script");
    script.args(["--quiet", "--return", "--command", &format!("stty cols 60 rows 20; exec {line}"), "/dev/null"]);
    script.current_dir(command.get_current_dir().unwrap()).env_clear().env("NO_COLOR", "1").kill_on_drop(true);
    script.env("PATH", std::env::var_os("PATH").unwrap());
    script.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    script
}

/// Submits `row_count` tickets, and returns the batch id.
async fn submit_tickets(harness: &Harness, row_count: usize, options: &str) -> String {
    harness.write_file(
        "tickets.csv",
        (1..=row_count).fold("id,body\n".to_owned(), |csv, row| csv + &format!("{row},Ticket {row}\n")),
    );
    run_turno(harness, &format!("submit tickets.csv {options}"), 0).await.stdout.trim().into()
}
