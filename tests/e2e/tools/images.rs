//! Images in a tool's result reach the model only within the API's dimensions.

use crate::support::backends::BackendKind;
use crate::support::mock_api::{RecordedRequest, reply_with_call, reply_with_text};
use crate::support::{ADMIN, Harness, SUBMITTER};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use turno_types::api::State;

/// An MCP server whose one tool returns a blank PNG, one pixel wide, for each of the input's `heights`.
const SERVER_SCRIPT: &str = r#"
import base64, json, struct, sys, zlib

def encode_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

def build_image(height):
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 1, height, 8, 0, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", zlib.compress(bytes(2 * height))) + encode_chunk(b"IEND", b"")
    return {"type": "image", "mimeType": "image/png", "data": base64.b64encode(png).decode()}

for request in map(json.loads, sys.stdin):
    match request["method"]:
        case "initialize":
            reply = {"result": {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "a", "version": "1"}}}
        case "tools/list":
            reply = {"result": {"tools": [{"name": "draw", "inputSchema": {"type": "object"}}]}}
        case "tools/call":
            reply = {"result": {"content": [build_image(height) for height in request["params"]["arguments"]["heights"]]}}
        case _:
            reply = {"error": {"code": -32601, "message": "unknown method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"#;

/// The prompt is a JSON list with the `heights` of each turn's call.
fn call_draw_for_each_turn(request: &RecordedRequest) -> crate::support::mock_api::MockReply {
    let turns: Vec<Value> = serde_json::from_str(&request.get_prompt()).unwrap();
    turns
        .get(request.get_turn_index())
        .map_or(reply_with_text("Done."), |heights| reply_with_call("draw", json!({ "heights": heights })))
}

fn list_image_heights(request: &RecordedRequest) -> Vec<u32> {
    let get_blocks = |parent: &Value| parent["content"].as_array().cloned().unwrap_or_default();
    let blocks = request.get_messages().iter().flat_map(get_blocks).flat_map(|result| get_blocks(&result));
    let images = blocks.filter_map(|block| STANDARD.decode(block["source"]["data"].as_str()?).ok());
    images.map(|png| u32::from_be_bytes(png[20..24].try_into().unwrap())).collect()
}

#[tokio::test]
async fn an_image_that_the_api_would_reject_is_replaced_by_a_notice() {
    let config = "agents.support.tools = ['draw']
        mcp.s.command = ['python3', 'server.py']
        tools.draw = { effect = 'read', mcp = { server = 's', tool = 'draw' } }";
    let harness = Harness::builder(BackendKind::Embedded, config).build(call_draw_for_each_turn);
    harness.write_file("server.py", SERVER_SCRIPT);
    harness.start_all().await;
    let small = [10; 19];
    for (heights_by_turn, expected_heights) in [
        (json!([[8001, 8000]]), vec![8000]),
        (json!([small, [10, 2001, 2000]]), [&small[..], &[10, 2000]].concat()),
        (json!([[2001], small, [10]]), [&[2001], &small[..]].concat()),
    ] {
        let task_id = harness.create_client(SUBMITTER).submit_task(&heights_by_turn.to_string()).await.id;
        harness.create_client(ADMIN).wait_for_state(task_id, State::Completed).await;
        let last_request = harness.model.list_requests().pop().unwrap();
        assert_eq!(list_image_heights(&last_request), expected_heights);
        assert_eq!(last_request.body.matches("[image omitted").count(), 1);
    }
}
