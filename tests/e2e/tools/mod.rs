//! Each kind of tool against a real server or program, through `ToolRegistry`.

mod command;
mod decoding;
mod docs;
mod email;
mod http;
mod http_outcomes;
mod images;
mod mcp;
mod oauth;
mod output;
mod overload;
mod servers;
mod smtp_replies;
mod sql;
mod worker_exit;

use std::fmt::Debug;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tempfile::TempDir;
use tokio::time::Instant;
use turno_config::rules::{Scope, TaskAttributes};
use turno_config::{Config, ConfigError};
use turno_types::id::{CallId, IdPrefix, TaskId};
use turno_types::time::Time;
use turno_types::tool::{ToolError, ToolErrorKind, ToolOutput};
use turno_worker::tools::{Invocation, ToolExecutor, ToolRegistry};

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

/// A tool registry with a temporary configuration directory.
struct ToolFixture {
    registry: ToolRegistry,
    config: Arc<Config>,
    /// The id of every call.
    call_id: CallId,
    directory: TempDir,
}

impl ToolFixture {
    fn new(tools: &str) -> Self {
        Self::with_files(tools, &[])
    }

    fn with_files(tools: &str, files: &[(&str, &str)]) -> Self {
        Self::try_new(tools, files).unwrap_or_else(|error| panic!("{error}"))
    }

    fn try_new(tools: &str, files: &[(&str, &str)]) -> Result<Self, ConfigError> {
        let directory = TempDir::new().unwrap();
        for (name, content) in files {
            std::fs::write(directory.path().join(name), content).unwrap();
        }
        let config = Arc::new(Config::parse(&format!("{tools}\n[agents.test]"), &directory.path().join("turno.toml"))?);
        let call_id = CallId { task: TaskId::without_batch(IdPrefix::new(Time::from_system_clock(), 1)), index: 0 };
        Ok(Self { registry: ToolRegistry::new(config.clone())?, config, call_id, directory })
    }

    fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn read_file(&self, name: &str) -> String {
        std::fs::read_to_string(self.resolve_path(name)).unwrap_or_default()
    }

    async fn call_tool(&self, tool: &str, input: impl ToString) -> Result<ToolOutput, ToolError> {
        self.call_with_deadline(tool, input, None).await
    }

    /// Makes a call whose send deadline is `send_timeout` from now.
    async fn call_with_send_timeout(
        &self,
        tool: &str,
        input: impl ToString,
        send_timeout: Duration,
    ) -> Result<ToolOutput, ToolError> {
        self.call_with_deadline(tool, input, Some(Instant::now() + send_timeout)).await
    }

    async fn call_with_deadline(
        &self,
        tool: &str,
        input: impl ToString,
        send_deadline: Option<Instant>,
    ) -> Result<ToolOutput, ToolError> {
        let task = TaskAttributes {
            id: self.call_id.task,
            agent: "test".into(),
            fields: Default::default(),
            submitter: Default::default(),
        };
        let scope = Scope {
            task: task.into(),
            now: Time::from_system_clock(),
            call: Some(self.call_id),
            input: input.to_string().parse().unwrap(),
            previous_calls: Vec::new(),
            tools: self.config.get_tool_names(),
        };
        let policy = self.config.find_tool(None, tool);
        let (effect, timeout) = policy.map_or(Default::default(), |policy| (policy.effect, policy.timeout));
        let traceparent = TRACEPARENT.into();
        self.registry
            .call_tool(Invocation { tool: tool.into(), effect, scope, traceparent, timeout, send_deadline })
            .await
    }

    async fn call_for_text(&self, tool: &str, input: impl ToString) -> String {
        self.call_tool(tool, input).await.unwrap_or_else(|error| panic!("{tool}: {error:?}")).text.to_string()
    }

    /// Returns the health check result for `table`.
    async fn check_table(&self, table: &str) -> Result<String, String> {
        self.registry
            .check_tools()
            .await
            .into_iter()
            .find(|(name, _)| name == table)
            .expect("a finding")
            .1
            .map_err(|error| error.message)
    }
}

/// The first TOML block under `heading` in the recipes page.
fn extract_recipe(heading: &str) -> &'static str {
    let section = include_str!("../../../docs/recipes.md").split_once(heading).unwrap().1;
    section.split_once("```toml\n").unwrap().1.split_once("```").unwrap().0
}

#[track_caller]
fn assert_error(result: Result<impl Debug, ToolError>, kind: ToolErrorKind, expected_text: &str) -> ToolError {
    let error = result.expect_err("an error");
    assert!(
        error.kind == kind && error.message.contains(expected_text),
        "expected {kind:?} with {expected_text:?}, got {error:?}"
    );
    error
}

#[track_caller]
fn assert_contains(text: impl AsRef<str>, expected_text: &str) {
    assert!(text.as_ref().contains(expected_text), "no {expected_text:?} in {:?}", text.as_ref());
}

#[test]
fn an_invalid_action_is_reported_at_startup() {
    for (action, expected_text) in [
        ("", "this tool has no action"),
        ("calculator = {}\nnote.path = 'n'", "remove `calculator` or `note`"),
        ("calculator = {}\nenv.A = 'b'", "`env`"),
        ("command = []", "names no program"),
        ("http.url = '${TURNO_NEVER_SET}/x'", "[tools.t]: the environment variable TURNO_NEVER_SET"),
        ("http.url = 'shop.example/x'", "https://HOST/PATH"),
        ("http.url = 'http://localhost{{ input.x }}'", "could choose the host"),
        ("http.url = 'http:///{{ input.x }}'", "could choose the host"),
        ("http = { url = 'http://localhost', json = 1, form = {} }", "one body"),
        ("http = { url = 'http://localhost', error_when = 'outptu.ok' }", "outptu"),
        ("http = { url = 'http://localhost', retry_when = 'size(results.absent) > 0' }", "absent"),
        ("http = { url = 'http://localhost', retry_when = 'status ==' }", "not valid CEL"),
        ("sql = { url = 'mysql://localhost', query = 'select 1' }", "sqlite:PATH"),
        ("sql = { url = 'sqlite:db', query = 'select :emial' }", ":emial"),
        ("email = { from = 'shop', outbox = 'out' }", "`from` must be one address"),
        ("email = { from = 'shop@example.com' }", "either `smtp_url`"),
    ] {
        assert_contains(
            ToolFixture::try_new(&format!("[tools.t]\n{action}"), &[]).err().expect(action).0,
            expected_text,
        );
    }
}

#[tokio::test]
async fn a_sum_is_computed_and_saved_on_a_line_of_its_own() {
    let tools = "tools.calculate.calculator = {}\ntools.save.note.path = 'notes'\ntools.deep.note.path = 'a/b/notes'";
    let fixture = ToolFixture::with_files(tools, &[("notes", "typed by hand")]);
    assert_eq!(fixture.call_for_text("calculate", r#"{"expression": "899 * 1.21"}"#).await, "1087.79");
    assert_error(
        fixture.call_tool("calculate", r#"{"expression": "1/0"}"#).await,
        ToolErrorKind::Rejected,
        "division by zero",
    );

    assert_contains(fixture.check_table("tools.deep").await.unwrap(), "can write");
    assert!(!fixture.resolve_path("a").exists());
    for tool in ["save", "save", "deep"] {
        fixture.call_for_text(tool, r#"{"text": "1087.79 €"}"#).await;
    }
    assert_eq!(fixture.read_file("notes"), "typed by hand\n1087.79 €\n1087.79 €\n");
    assert_eq!(fixture.read_file("a/b/notes"), "1087.79 €\n");
}

#[tokio::test]
async fn notes_and_outbox_files_are_private() {
    let fixture = ToolFixture::new(
        "tools.note.note.path = 'a/b/notes'
         tools.email.email = { from = 'shop@example.com', outbox = 'outbox' }",
    );
    for tool in ["note", "email"] {
        fixture.call_for_text(tool, r#"{"text": "a", "to": "ana@example.com", "subject": "b", "body": "c"}"#).await;
    }
    let get_mode = |name: &str| std::fs::metadata(fixture.resolve_path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["a", "a/b", "outbox"].map(get_mode), [0o700; 3]);
    assert_eq!(["a/b/notes", &format!("outbox/{}.eml", fixture.call_id)].map(get_mode), [0o600; 2]);
}

#[tokio::test]
async fn a_call_past_its_send_deadline_has_no_effect() {
    let server = crate::support::MockToolServer::start_server();
    let fixture = ToolFixture::new(&format!(
        "tools.note.note.path = 'trace'
         tools.email.email = {{ from = 'shop@example.com', outbox = 'trace' }}
         tools.command.command = ['touch', 'trace']
         tools.http.http.url = '{}'",
        server.get_url()
    ));
    let input = r#"{"text": "a", "to": "ana@example.com", "subject": "b", "body": "c"}"#;
    for tool in ["note", "email", "command", "http"] {
        let past = Instant::now() - Duration::from_millis(1);
        assert_error(
            fixture.call_with_deadline(tool, input, Some(past)).await,
            ToolErrorKind::NotSent,
            "send deadline passed",
        );
    }
    assert!(!fixture.resolve_path("trace").exists() && server.list_all_calls().is_empty());
}
