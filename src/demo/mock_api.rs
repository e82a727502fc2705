//! A mock of the streaming Messages API on loopback, which responds from the demo script.

use super::script::{self, CompletedCall, ScriptStep};
use axum::response::sse::{Event, Sse};
use axum::routing::post;
use axum::{Json, Router};
use futures_util::Stream;
use serde_json::{Value, json};
use std::convert::Infallible;
use std::net::Ipv4Addr;
use tokio::net::TcpListener;

/// Returns the base URL. The server runs until the process exits.
pub async fn start_mock_api() -> std::io::Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().route("/v1/messages", post(handle_messages))).into_future());
    Ok(url)
}

async fn handle_messages(Json(request): Json<Value>) -> Sse<impl Stream<Item = Result<Event, Infallible>>> {
    let completed_calls = parse_completed_calls(&request["messages"]);
    let (block, delta, stop_reason) = match script::choose_next_step(
        &extract_text(&request["messages"][0]["content"]),
        &completed_calls,
    ) {
        ScriptStep::Call(name, input) => (
            json!({"type": "tool_use", "id": format!("toolu_{}", completed_calls.len()), "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        ),
        ScriptStep::Answer(text) => {
            (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}), "end_turn")
        }
    };
    // A script uses no tokens, and the demo's cost should say so.
    let usage = json!({"input_tokens": 0, "output_tokens": 0});
    let message = json!({
        "id": format!("msg_{}", completed_calls.len()), "type": "message", "role": "assistant", "model": request["model"],
        "content": [], "stop_reason": null, "usage": usage,
    });
    let events = [
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}),
        json!({"type": "message_stop"}),
    ];
    let events = events.map(|event| Ok(Event::default().event(extract_text(&event["type"])).data(event.to_string())));
    Sse::new(futures_util::stream::iter(events))
}

/// The script makes one call a turn, so calls and results alternate.
fn parse_completed_calls(messages: &Value) -> Vec<CompletedCall> {
    let find_blocks = |kind| {
        iter_items(messages)
            .flat_map(|message| iter_items(&message["content"]))
            .filter(move |block| block["type"] == kind)
    };
    let to_completed_call = |(call, result): (&Value, &Value)| CompletedCall {
        tool: extract_text(&call["name"]),
        is_ok: result["is_error"] != true,
        output: serde_json::from_str(&extract_text(&result["content"])).unwrap_or_default(),
    };
    find_blocks("tool_use").zip(find_blocks("tool_result")).map(to_completed_call).collect()
}

/// Content is a string or a list of blocks.
fn extract_text(content: &Value) -> String {
    content
        .as_str()
        .map_or_else(|| iter_items(content).filter_map(|block| block["text"].as_str()).collect(), Into::into)
}

fn iter_items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
