use super::servers::{Daemon, wait_for_process_exit};
use super::{TRACEPARENT, ToolFixture, assert_contains, assert_error};
use crate::support::servers::{find_free_port, install_program};
use crate::support::{self, respond_with, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::process::Command;
use std::time::Duration;
use turno_config::Config;
use turno_types::tool::ToolDefinition;
use turno_types::tool::ToolErrorKind::{Failed, NotSent, RateLimited, Rejected, Unauthorized, Unknown};
use turno_worker::tools::ToolExecutor;

const LEDGER_SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/tools/mcp_server.py");

/// The reference server takes no address to listen on, and would choose all of them.
const ON_LOOPBACK: &str = "--import=data:text/javascript,import { Server } from 'node:net';\
    const listen = Server.prototype.listen;\
    Server.prototype.listen = function (port, ready) { return listen.call(this, port, '127.0.0.1', ready) }";

async fn list_definitions(fixture: &ToolFixture, names: &[&str]) -> Vec<ToolDefinition> {
    fixture.registry.list_definitions(&Vec::from_iter(names.iter().map(ToString::to_string))).await.unwrap()
}

async fn call_for_json(fixture: &ToolFixture, tool: &str, input: &str) -> Value {
    serde_json::from_str(&fixture.call_for_text(tool, input).await).unwrap()
}

async fn assert_reference_server_works(connection: &str) -> ToolFixture {
    let fixture = ToolFixture::new(&format!(
        "mcp.all = {{ {connection} }}
         tools.weather = {{ mcp = {{ server = 'all', tool = 'get-structured-content' }}, result = 'output.conditions' }}"
    ));
    assert_eq!(fixture.call_for_text("all__echo", r#"{"message": "olá"}"#).await, "Echo: olá");
    assert_contains(fixture.check_table("mcp.all").await.unwrap(), "MCP 2025-11-25");
    let [image] = fixture.call_tool("all__get-tiny-image", "{}").await.unwrap().images.try_into().unwrap();
    assert_eq!(image.media_type, "image/png");
    assert_eq!(fixture.call_for_text("weather", r#"{"location": "New York"}"#).await, "Cloudy");
    fixture
}

#[tokio::test]
async fn the_initialize_protocol_works_on_stdio() {
    let program = install_program("mcp-everything").join("mcp-server-everything");
    assert_reference_server_works(&format!("command = [{program:?}, 'stdio']")).await.registry.close_servers().await;
}

#[tokio::test]
async fn the_initialize_protocol_works_over_http_and_survives_a_restart() {
    let port = find_free_port();
    let mut command = Command::new("node");
    command.arg(ON_LOOPBACK).arg(install_program("mcp-everything").join("mcp-server-everything")).arg("streamableHttp");
    let daemon = Daemon::spawn_command(command.env("PORT", port.to_string()), port, Signal::KILL).await;
    let fixture = assert_reference_server_works(&format!("url = 'http://127.0.0.1:{port}/mcp'")).await;

    drop(daemon);
    let (_daemon, ()) = tokio::join!(
        Daemon::spawn_command(&mut command, port, Signal::KILL),
        tokio::time::sleep(Duration::from_secs(1))
    );
    assert_eq!(fixture.call_for_text("all__echo", r#"{"message": "again"}"#).await, "Echo: again");
}

#[tokio::test]
async fn the_stateless_protocol_works_on_stdio() {
    let program = install_program("mcp-python").join("mcp-server-time");
    let fixture = ToolFixture::new(&format!(
        "mcp.time.command = [{program:?}]
         tools.now = {{ description = 'The time.', mcp = {{ server = 'time', tool = 'get_current_time' }} }}
         tools.typo.mcp = {{ server = 'time', tool = 'now' }}"
    ));
    assert_contains(fixture.check_table("mcp.time").await.unwrap(), "MCP 2026-07-28");
    assert_contains(fixture.check_table("tools.typo").await.unwrap_err(), "one of get_current_time, convert_time");
    let [now, other] = list_definitions(&fixture, &["now", "time/*"]).await.try_into().unwrap();
    assert_eq!([&*now.name, &now.description, &other.name], ["now", "The time.", "time__convert_time"]);
    assert_contains(now.input_schema.as_str(), "timezone");
    assert_eq!(call_for_json(&fixture, "now", r#"{"timezone": "UTC"}"#).await["timezone"], "UTC");
    assert_error(fixture.call_tool("time__get_current_time", "{}").await, Rejected, "no tool");
    fixture.registry.close_servers().await;
}

#[tokio::test]
async fn a_stateless_server_may_be_slow_to_start() {
    let program = install_program("mcp-python").join("mcp-server-time");
    let fixture = ToolFixture::new(&format!("mcp.time.command = ['sh', '-c', 'sleep 10; exec $0', {program:?}]"));
    assert_contains(fixture.check_table("mcp.time").await.unwrap(), "MCP 2026-07-28");
    fixture.registry.close_servers().await;
}

/// Ends with the server crashed.
async fn assert_ledger_server_works(fixture: &ToolFixture) {
    let dotted = Config::format_wildcard_name("crm", "user.get");
    let actual = call_for_json(fixture, &dotted, r#"{"id": 9223372036854775807}"#).await;
    assert_eq!((&actual["name"], &actual["arguments"]), (&json!("user.get"), &json!({ "id": i64::MAX })));
    assert_eq!(actual["meta"]["traceparent"], TRACEPARENT);
    assert_eq!(actual["meta"]["turno/idempotency-key"], fixture.call_id.to_string());
    assert_contains(actual.to_string(), "[redacted]");
    assert!(!actual.to_string().contains("open-sesame"));

    let listed = list_definitions(fixture, &["crm/*"]).await;
    assert!(listed.iter().map(|tool| &tool.name).eq([&dotted, "crm__user_get", "crm__crash", "crm__fail"]));
    assert_contains(listed[0].input_schema.as_str(), "anyOf");
    assert_error(
        fixture.call_tool("crm__user_get", r#"{"id": [0.12345678901234567890123]}"#).await,
        Rejected,
        "too many digits",
    );
    assert_error(fixture.call_tool("crm__fail", "{}").await, Failed, "fail");
    assert_error(fixture.call_tool("hang", "{}").await, Unknown, "within 1s");
    assert_error(fixture.call_tool("crm__crash", "{}").await, Unknown, "");
    assert_eq!(fixture.read_file("ledger"), "user.get\nfail\nhang\ncrash\n");
}

fn create_ledger_fixture(connection: &str) -> ToolFixture {
    let hang = "tools.hang = { timeout = '1s', mcp = { server = 'crm', tool = 'hang' } }";
    ToolFixture::with_files(&format!("mcp.crm = {{ {connection} }}\n{hang}"), &[("key", "open-sesame")])
}

#[tokio::test]
async fn a_child_that_dies_is_started_again_and_no_call_is_repeated() {
    let python = install_program("mcp-python").join("python");
    let fixture =
        create_ledger_fixture(&format!("command = [{python:?}, {LEDGER_SERVER:?}], env.KEY = '${{file:key}}'"));
    assert_ledger_server_works(&fixture).await;
    let actual = call_for_json(&fixture, "crm__user_get", "{}").await;
    assert!(actual["env"]["PATH"].is_string() && actual["env"]["CARGO_MANIFEST_DIR"].is_null());
    assert_eq!(fixture.read_file("ledger"), "user.get\nfail\nhang\ncrash\nuser_get\n");
    fixture.registry.close_servers().await;
    wait_for_process_exit(&actual["pid"].to_string()).await;
}

#[tokio::test]
async fn the_stateless_protocol_works_over_http() {
    let port = find_free_port();
    let fixture =
        create_ledger_fixture(&format!("url = 'http://127.0.0.1:{port}/mcp', headers.X-Key = '${{file:key}}'"));
    assert_error(fixture.call_tool("crm__fail", "{}").await, NotSent, "check [mcp.crm]");
    let mut command = Command::new(install_program("mcp-python").join("python"));
    command.args([LEDGER_SERVER, &port.to_string()]).current_dir(&fixture.directory);
    let daemon = Daemon::spawn_command(&mut command, port, Signal::KILL).await;
    assert_contains(fixture.check_table("mcp.crm").await.unwrap(), "MCP 2026-07-28");
    assert_ledger_server_works(&fixture).await;
    drop(daemon);
    assert_error(fixture.call_tool("crm__fail", "{}").await, NotSent, "refused");
}

#[tokio::test]
async fn statuses_are_classified_as_for_http_tools_and_a_lost_session_resends_nothing() {
    let server = support::MockToolServer::start_server();
    server.set_script("mcp", |recorded_call| {
        let request = serde_json::from_str(&recorded_call.body).unwrap_or(Value::Null);
        let result = match request["method"].as_str() {
            Some("initialize") => json!({
                "protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": { "name": "a", "version": "1" },
            }),
            Some("tools/list") => json!({ "tools": [{ "name": "t", "inputSchema": { "type": "object" } }] }),
            Some("ping") => json!({}),
            Some("notifications/initialized") => return respond_with("").status(202),
            _ => {
                return respond_with("no")
                    .status(request["params"]["arguments"]["status"].as_u64().unwrap_or(405) as u16);
            }
        };
        let reply = respond_with(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result }));
        reply.header("content-type", "application/json").header("mcp-session-id", "1")
    });
    let fixture = ToolFixture::new(&format!("mcp.s.url = '{}/mcp'", server.get_url()));
    let statuses =
        [(401, Unauthorized), (403, Rejected), (429, RateLimited), (307, Unknown), (502, Unknown), (404, Unknown)];
    for (status, kind) in statuses {
        assert_error(fixture.call_tool("s__t", json!({ "status": status })).await, kind, &status.to_string());
    }
    assert_eq!(
        server.list_all_calls().iter().filter(|recorded_call| recorded_call.body.contains("tools/call")).count(),
        statuses.len()
    );
}

#[tokio::test]
async fn a_startup_failure_reports_stderr_and_a_slow_startup_is_awaited() {
    let broken = ToolFixture::new("mcp.crm.command = ['sh', '-c', 'echo no licence >&2']");
    assert_contains(broken.check_table("mcp.crm").await.unwrap_err(), "no licence");
    assert_eq!(broken.registry.list_definitions(&["crm/*".into()]).await.unwrap_err().server, "crm");

    let python = install_program("mcp-python").join("python");
    let slow = create_ledger_fixture(&format!(
        "command = ['sh', '-c', 'echo >>starts; sleep 1; exec \"$0\" \"$1\"', {python:?}, {LEDGER_SERVER:?}]"
    ));
    assert_error(slow.call_tool("hang", "{}").await, NotSent, "could not be sent");
    wait_until("the server", async || {
        slow.call_with_send_timeout("crm__user_get", "{}", Duration::from_millis(200)).await
    })
    .await;
    assert_eq!([slow.read_file("starts"), slow.read_file("ledger")], ["\n", "user_get\n"]);
    slow.registry.close_servers().await;
}
