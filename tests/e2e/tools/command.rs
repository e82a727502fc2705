use super::servers::wait_for_process_exit;
use super::{TRACEPARENT, ToolFixture, assert_contains, assert_error};
use serde_json::json;
use turno_types::tool::ToolErrorKind::{Failed, Rejected, Unknown};

fn create_script_fixture(text: &str, keys: &str) -> ToolFixture {
    ToolFixture::new(&format!("[tools.t]\ncommand = ['sh', '-c', '''{text}''']\n{keys}"))
}

#[tokio::test]
async fn the_input_arrives_on_stdin_and_no_shell_reads_the_arguments() {
    let fixture = ToolFixture::new("tools.cat.command = ['cat']\ntools.echo.command = ['echo', '$HOME; *']");
    assert_eq!(fixture.call_for_text("cat", r#"{"n":12345678901234567890}"#).await, "{\"n\":12345678901234567890}\n");
    let unread = json!({ "text": "x".repeat(1 << 20) });
    assert_eq!(fixture.call_for_text("echo", unread).await, "$HOME; *\n");
}

#[tokio::test]
async fn the_environment_is_only_what_was_given() {
    let tools = "tools.t = { command = ['env'], env = { MODE = 'test', KEY = '${file:key}' } }";
    let fixture = ToolFixture::with_files(tools, &[("key", "open-sesame")]);
    let output = fixture.call_for_text("t", "{}").await;
    let mut lines: Vec<_> = output.lines().filter(|line| !line.starts_with("PATH=")).collect();
    lines.sort_unstable();
    let key = format!("IDEMPOTENCY_KEY={}", fixture.call_id);
    let trace = format!("TRACEPARENT={TRACEPARENT}");
    assert_eq!(lines, [&key, "KEY=[redacted]", "MODE=test", &trace]);
}

#[tokio::test]
async fn the_exit_status_decides_the_error_kind() {
    assert_error(
        create_script_fixture("echo no stock >&2; exit 3", "").call_tool("t", "{}").await,
        Failed,
        "exit status: 3\nno stock",
    );
    assert_error(create_script_fixture("kill -9 $$", "").call_tool("t", "{}").await, Unknown, "SIGKILL");
    let missing = ToolFixture::new("tools.t.command = ['./absent']");
    assert_error(missing.call_tool("t", "{}").await, Rejected, "install it");
    assert_contains(missing.check_table("tools.t").await.unwrap_err(), "install it");
}

#[tokio::test]
async fn no_child_process_outlives_the_call() {
    let slow = create_script_fixture("sleep 60 & echo $! >pid; wait", "timeout = '1s'");
    assert_contains(slow.check_table("tools.t").await.unwrap(), "/sh");
    assert!(!slow.resolve_path("pid").exists());
    assert_error(slow.call_tool("t", "{}").await, Unknown, "within 1s");
    wait_for_process_exit(&slow.read_file("pid")).await;

    wait_for_process_exit(&create_script_fixture("sleep 60 & echo $!", "").call_for_text("t", "{}").await).await;
}

#[tokio::test]
async fn excess_output_is_truncated_without_killing_the_program() {
    let fixture =
        create_script_fixture("yes | head -c 5000000; yes | head -c 5000000 >&2; touch finished", "max_output = 4");
    assert_eq!(fixture.call_for_text("t", "{}").await, "y\ny\n\n[the output was cut at 4 bytes]");
    assert!(fixture.resolve_path("finished").exists());
}
