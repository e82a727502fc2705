//! Tests of the documentation pages that no other test covers.

use crate::support::backends::BackendKind;
use crate::support::mock_api::{reply_with_call, reply_with_text, script_turns};
use crate::support::servers::install_program;
use crate::support::{self, ADMIN, Harness, respond_with, wait_until};
use std::fs;
use std::path::{Path, PathBuf};
use turno_config::Config;
use turno_types::api::{Approval, State};

fn list_pages() -> Vec<PathBuf> {
    fs::read_dir("docs")
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file())
        .chain(["README.md".into()])
        .collect()
}

/// Returns the content of each fenced code block of `markdown` that is tagged with `language`.
pub fn find_code_blocks<'a>(markdown: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    markdown.split("```").filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn read_code_blocks(page: impl AsRef<Path>, language: &str) -> Vec<String> {
    find_code_blocks(&fs::read_to_string(page).unwrap(), language).map(String::from).collect()
}

/// Runs `script` with `turno` on `PATH` and `TURNO_URL` set to the harness's server, and returns its stdout.
async fn run_script(harness: &Harness, interpreter: &[&str], script: &str) -> String {
    let binary_directory = Path::new(env!("CARGO_BIN_EXE_turno")).parent().unwrap();
    let path = format!(
        "{}:{}:{}",
        binary_directory.display(),
        install_program("jq").display(),
        std::env::var("PATH").unwrap()
    );
    let mut command = tokio::process::Command::new(interpreter[0]);
    command
        .args(&interpreter[1..])
        .arg(script)
        .current_dir(harness.resolve_path(""))
        .env("PATH", path)
        .env("NO_PROXY", "127.0.0.1");
    command.env("TURNO_URL", harness.get_server().get_url()).env("TURNO_TOKEN", support::get_token(ADMIN));
    support::run_command(command, "").await.assert_exit_code(0).stdout
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn documented_scripts_run_as_written() {
    let config = "agents.notes.tools = ['save']\ntools.save.note.path = 'notes.txt'";
    let harness = Harness::start_processes(
        BackendKind::Embedded,
        config,
        script_turns([reply_with_call("save", r#"{"text":"1087.79"}"#), reply_with_text("Saved.")]),
    )
    .await;
    let bash = ["bash", "-euo", "pipefail", "-c"];
    assert!(run_script(&harness, &bash, &read_code_blocks("docs/api.md", "sh").concat()).await.ends_with("Saved.\n"));
    assert_eq!(
        run_script(&harness, &["python3", "-c"], &read_code_blocks("docs/api.md", "python").concat()).await,
        "Saved.\n"
    );
    assert_eq!(fs::read_to_string(harness.resolve_path("notes.txt")).unwrap().matches("1087.79").count(), 2);

    run_script(&harness, &bash, &read_code_blocks("docs/operations.md", "sh").concat()).await;
    assert!(harness.resolve_path("turno.backup").exists());
    assert!(
        run_script(
            &harness,
            &bash,
            &read_code_blocks("docs/dashboard.md", "sh")
                .concat()
                .replace("http://127.0.0.1:7420", &harness.get_server().get_url())
        )
        .await
        .contains("Inbox")
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn documented_batch_workflow_runs_from_file_to_backup() {
    let config = r#"
        agents.support = { prompt = "{{ body }}", tools = ["refund_order"] }
        [tools.refund_order]
        input_schema = '{ "type": "object" }'
        approval = "never"
        timeout = "2s"
        http.url = "{tools}/refund"
    "#;
    let create_builder = || Harness::builder(BackendKind::Embedded, config);
    let harness = create_builder()
        .start_processes(script_turns([reply_with_call("refund_order", "{}"), reply_with_text("Done.")]))
        .await;
    let api = harness.create_client(ADMIN);
    let run_line = async |harness: &Harness, line: &str| run_script(harness, &["bash", "-c"], line).await;
    let read_shell_lines = |page: &str| Vec::from_iter(read_code_blocks(page, "sh").concat().lines().map(String::from));
    harness
        .tools
        .set_script("refund", |refund| respond_with("{}").status(if refund.call_index < 3 { 500 } else { 200 }));
    harness.write_file(
        "tickets.csv",
        (1..=25).fold("id,body\n".to_owned(), |csv, row| csv + &format!("{row},Refund me\n")),
    );

    let mut batch = String::new();
    for line in read_shell_lines("docs/batches.md") {
        let stdout = run_line(&harness, &line.replace("BATCH", &batch)).await;
        batch = stdout.split_whitespace().find(|word| word.starts_with("batch_")).map_or(batch, Into::into);
    }
    assert!(harness.resolve_path("done.xlsx").exists());

    let is_settled = |review: &Approval| review.settles_at.is_some_and(|time| time < jiff::Timestamp::now());
    for line in read_shell_lines("docs/guarantees.md").iter().filter(|line| line.starts_with("turno ")) {
        let review =
            wait_until("an in-doubt write to settle", async || api.list_reviews().await.into_iter().find(is_settled))
                .await;
        run_line(&harness, &line.replace("ID", &review.id.to_string())).await;
    }
    let batch = api.wait_for_batch_end(batch.parse().unwrap()).await;
    assert_eq!(batch.counts[&State::Completed], 25);

    let audit_commands = read_shell_lines("docs/audit.md");
    let task = batch.id.get_task_id(1);
    let (restore, earlier_commands) = audit_commands.split_last().unwrap();
    for line in earlier_commands {
        run_line(&harness, &line.replace("TASK", &task.to_string())).await;
    }
    let target = create_builder().start_processes(script_turns([reply_with_text("Unused.")])).await;
    fs::copy(harness.resolve_path("turno.backup"), target.resolve_path("turno.backup")).unwrap();
    target.write_config(&format!("audit.key_file = {:?}\n{config}", harness.resolve_path("turno-data/audit-key")));
    target.restart_all().await;
    run_line(&target, restore).await;
    assert_eq!(target.create_client(ADMIN).get_task(task).await.prompt, "(erased)");
}

#[test]
fn every_documented_command_and_option_exists() {
    let get_help = |command: &[&str]| {
        let output =
            std::process::Command::new(env!("CARGO_BIN_EXE_turno")).args(command).arg("--help").output().unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    };
    for page in list_pages() {
        let text = fs::read_to_string(&page).unwrap();
        for line in text.split('`').skip(1).step_by(2).filter_map(|code| code.strip_prefix("turno ")) {
            let words: Vec<_> = line.split_whitespace().collect();
            let command = &words[..if words[0] == "audit" { words.len().min(2) } else { 1 }];
            let help = get_help(if words[0] == "COMMAND" { &[] } else { command });
            let help = help.unwrap_or_else(|| panic!("{}: turno {line}", page.display()));
            for option in words.iter().filter(|word| word.starts_with("--")) {
                assert!(help.contains(option), "{}: turno {line}", page.display());
            }
        }
    }
}

#[test]
fn every_configuration_loads() {
    /// The input of the custom tool that the library page registers.
    #[derive(schemars::JsonSchema)]
    #[expect(dead_code, reason = "only its schema is used")]
    struct Refund {
        order_id: u64,
        amount: u32,
    }

    // These pages have their own tests, which define the tools that their fragments refer to.
    let is_covered = |page: &Path| {
        ["getting-started.md", "recipes.md", "rules.md", "tools.md"].iter().any(|name| page.ends_with(name))
    };
    for page in list_pages().iter().filter(|page| !is_covered(page)) {
        for block in read_code_blocks(page, "toml") {
            let config = if block.contains("[agents.") { block } else { format!("{block}\n[agents.any]") };
            let refund_tool = page.ends_with("library.md").then(|| turno::define_tool::<Refund>("refund", "Refund."));
            Config::parse_with_tools(&config, page, refund_tool.as_slice()).unwrap_or_else(|error| panic!("{error}"));
        }
    }
}

#[test]
fn every_link_has_a_target() {
    for page in list_pages() {
        let text = fs::read_to_string(&page).unwrap();
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let slugify = |heading: &str| {
                heading
                    .trim_start_matches(['#', ' '])
                    .to_lowercase()
                    .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "")
                    .replace(' ', "-")
            };
            let has_anchor = || {
                fs::read_to_string(&file).unwrap().lines().any(|line| line.starts_with('#') && slugify(line) == anchor)
            };
            assert!(file.exists() && (anchor.is_empty() || has_anchor()), "{}: {target}", page.display());
        }
    }
}
