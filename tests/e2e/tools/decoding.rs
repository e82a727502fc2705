//! Compressed, binary and mislabelled output.

use super::{ToolFixture, assert_error};
use crate::support::mock_api::LoopbackServer;
use crate::support::{MockToolServer, respond_with};
use axum::Router;
use axum::body::Body;
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde_json::{Value, json};
use std::process::Command;
use std::time::Duration;
use turno_types::tool::RetryAfter;
use turno_types::tool::ToolErrorKind::{Failed, RateLimited, Rejected};
use turno_types::tool::{ToolError, ToolOutput};

/// Calls a tool with `tool_keys` on a server that sends the given response.
async fn call_with_response(
    tool_keys: &str,
    status: u16,
    headers: Value,
    body: impl Into<Bytes>,
) -> Result<ToolOutput, ToolError> {
    let body = body.into();
    let respond = move || async move {
        let mut response = Response::builder().status(status);
        for (name, value) in headers.as_object().unwrap() {
            response = response.header(name, value.as_str().unwrap());
        }
        response.body(Body::from(body)).unwrap()
    };
    let server = LoopbackServer::serve_routes(Router::new().fallback(respond));
    ToolFixture::new(&format!("[tools.t]\n{tool_keys}\nhttp.url = '{}'", server.url)).call_tool("t", "{}").await
}

async fn call_with_fixture(name: &str) -> Result<ToolOutput, ToolError> {
    let cases: Vec<Value> = serde_json::from_str(include_str!("fixtures/tool-responses.json")).unwrap();
    let case = cases.iter().find(|case| case["name"] == name).unwrap();
    let body = match case["body"].as_str() {
        Some(text) => text.as_bytes().to_vec(),
        None => STANDARD.decode(case["body_base64"].as_str().unwrap()).unwrap(),
    };
    let status = case["status"].as_u64().unwrap() as u16;
    call_with_response(&format!("effect = {}", case["effect"]), status, case["headers"].clone(), body).await
}

#[tokio::test]
async fn each_fixture_response_has_its_expected_outcome() {
    let decompressed = r#"{"status":"shipped"}"#;
    for (name, expected) in [
        ("compressed body that was not asked for", decompressed),
        ("deflate", decompressed),
        ("br", decompressed),
        ("zstd", decompressed),
        ("parameter name in another letter case", r#"{"price":"12 € für Zoë"}"#),
        ("binary body", "[binary output omitted: application/zip, 132 bytes]"),
        ("emoji cut in half by the server", "{\"id\":7,\"preview\":\"Thanks \u{fffd}\"}"),
    ] {
        assert_eq!(&*call_with_fixture(name).await.unwrap().text, expected, "{name}");
    }
    assert_error(call_with_fixture("failure in a 200 body").await, Failed, "Order is locked");
    let error = assert_error(call_with_fixture("throttled with 403").await, RateLimited, "Rate limit exceeded");
    assert_eq!(error.retry_after, Some(RetryAfter::Delay(Duration::from_secs(1))));
}

#[tokio::test]
async fn decompression_stops_at_the_output_limit() {
    let compressed = Command::new("sh").args(["-c", "yes | head -c 100000000 | gzip"]).output().unwrap().stdout;
    let headers = json!({ "content-encoding": "gzip" });
    let output = call_with_response("max_output = 4", 200, headers.clone(), compressed.clone()).await;
    assert_eq!(&*output.unwrap().text, "y\ny\n\n[the output was cut at 4 bytes]");
    let output = call_with_response("effect = 'read'\nresult = 'output'", 200, headers.clone(), compressed).await;
    assert_error(output, Failed, "cut at 16777216 bytes");
    assert_eq!(&*call_with_response("", 204, headers, "").await.unwrap().text, "(no output)");
}

#[tokio::test]
async fn content_decides_whether_a_body_is_binary() {
    let binary = Vec::from_iter((0..=255).cycle().take(90_000));
    for media_type in ["text/plain", "application/pdf; charset=ISO-8859-1"] {
        let output = call_with_response("", 200, json!({ "content-type": media_type }), binary.clone()).await;
        assert_eq!(*output.unwrap().text, format!("[binary output omitted: {media_type}, 90000 bytes]"));
    }
    assert_error(call_with_response("", 400, json!({}), binary).await, Rejected, "\nbinary output omitted");

    let headers = json!({ "content-type": "application/octet-stream" });
    assert_eq!(&*call_with_response("", 200, headers, r#"{"id":7}"#).await.unwrap().text, r#"{"id":7}"#);
    let utf16 = Vec::from_iter("\u{feff}{\"ok\":false}".encode_utf16().flat_map(u16::to_le_bytes));
    assert_error(call_with_response("", 200, json!({}), utf16).await, Failed, "`ok` is false");
}

#[tokio::test]
async fn binary_output_of_a_command_becomes_one_line() {
    let fixture = ToolFixture::new("tools.t.command = ['head', '-c', '200000', '/dev/zero']");
    assert_eq!(
        fixture.call_for_text("t", "{}").await,
        "[binary output omitted: application/octet-stream, 200000 bytes]"
    );
}

#[tokio::test]
async fn a_lone_surrogate_is_replaced_in_inputs_and_command_output() {
    let fixture =
        ToolFixture::new("tools.note.note.path = 'notes'\ntools.cat = { command = ['cat'], result = 'output.text' }");
    let input = r#"{"text": "Thanks \ud83d"}"#;
    assert_eq!(fixture.call_for_text("cat", input).await, "Thanks \u{fffd}");
    fixture.call_for_text("note", input).await;
    assert_eq!(fixture.read_file("notes"), "Thanks \u{fffd}\n");
}

const MCP_INITIALIZE_RESULT: &str =
    r#"{"protocolVersion":"2025-11-25","capabilities":{},"serverInfo":{"name":"a","version":"1"}}"#;
const MCP_LIST_RESULT: &str = r#"{"tools":[{"name":"t","inputSchema":{"type":"object"}}]}"#;
const MCP_CALL_RESULT: &str = concat!(
    r#"{"content":[{"type":"text","text":"Thanks \ud83d"},"#,
    r#"{"type":"resource","resource":{"uri":"file:///a","mimeType":"application/zip","blob":"UEsDBA=="}}]}"#
);
const MCP_EXPECTED_TEXT: &str = "Thanks \u{fffd}\n[binary resource omitted: application/zip, 4 bytes]";

#[tokio::test]
async fn a_lone_surrogate_is_replaced_in_an_mcp_result_on_stdio() {
    let script = format!(
        "import json, sys
results = {{'initialize': {MCP_INITIALIZE_RESULT}, 'tools/list': {MCP_LIST_RESULT}, 'tools/call': {MCP_CALL_RESULT}}}
for request in map(json.loads, sys.stdin):
    result = results.get(request['method'])
    reply = {{'result': result}} if result else {{'error': {{'code': -32601, 'message': 'unknown method'}}}}
    if 'id' in request:
        print(json.dumps({{'jsonrpc': '2.0', 'id': request['id'], **reply}}), flush=True)"
    );
    let fixture = ToolFixture::with_files("mcp.s.command = ['python3', 'server.py']", &[("server.py", &script)]);
    assert_eq!(fixture.call_for_text("s__t", "{}").await, MCP_EXPECTED_TEXT);
    fixture.registry.close_servers().await;
}

#[tokio::test]
async fn a_lone_surrogate_is_replaced_in_an_mcp_event_stream() {
    let server = MockToolServer::start_server();
    server.set_script("mcp", |recorded_call| {
        let request = serde_json::from_str(&recorded_call.body).unwrap_or(Value::Null);
        let result = match request["method"].as_str() {
            Some("initialize") => MCP_INITIALIZE_RESULT,
            Some("tools/list") => MCP_LIST_RESULT,
            Some("tools/call") => MCP_CALL_RESULT,
            Some("ping") => "{}",
            Some("notifications/initialized") => return respond_with("").status(202),
            _ => return respond_with("no").status(405),
        };
        let event = format!("data: {{\"jsonrpc\":\"2.0\",\"id\":{},\"result\":{result}}}\n\n", request["id"]);
        respond_with(event).header("content-type", "text/event-stream")
    });
    let fixture = ToolFixture::new(&format!("mcp.s.url = '{}/mcp'", server.get_url()));
    assert_eq!(fixture.call_for_text("s__t", "{}").await, MCP_EXPECTED_TEXT);
}
