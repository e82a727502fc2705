//! Serializes a scripted reply, and splits the stream at the boundaries that are most likely to expose a parser bug.

use super::history::compute_signature;
use super::reply::{ReplyPart, StreamInterruption};
use super::{MockReply, RecordedRequest};
use axum::body::Body;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use std::io;
use std::time::Duration;

pub struct StreamedBlock {
    /// The JSON that a client must reassemble.
    pub complete_json: String,
    start: String,
    deltas: Vec<Value>,
}

pub fn build_blocks(request: &RecordedRequest, reply: &MockReply) -> Vec<StreamedBlock> {
    let build_block = |part: &ReplyPart| match part {
        ReplyPart::Text(text) => StreamedBlock {
            complete_json: json!({ "type": "text", "text": text }).to_string(),
            start: json!({ "type": "text", "text": "" }).to_string(),
            deltas: build_deltas("text_delta", "text", text),
        },
        ReplyPart::Thinking(text) => {
            let signature = compute_signature(request, request.get_messages().len(), text);
            let mut deltas = build_deltas("thinking_delta", "thinking", text);
            deltas.push(json!({ "type": "signature_delta", "signature": signature }));
            StreamedBlock {
                complete_json: json!({ "type": "thinking", "thinking": text, "signature": signature }).to_string(),
                start: json!({ "type": "thinking", "thinking": "", "signature": "" }).to_string(),
                deltas,
            }
        }
        ReplyPart::Call { tool, input } => {
            let id = rand::random::<u64>();
            let tool = json!(tool);
            let format_block =
                |input| format!(r#"{{"type":"tool_use","id":"toolu_{id:024}","name":{tool},"input":{input}}}"#);
            let mut deltas = build_deltas("input_json_delta", "partial_json", input);
            deltas.insert(0, json!({ "type": "input_json_delta", "partial_json": "" }));
            let is_valid_json = input.parse::<turno_types::json::Json>().is_ok();
            StreamedBlock {
                complete_json: format_block(if is_valid_json { input } else { "{}" }),
                start: format_block("{}"),
                deltas,
            }
        }
        ReplyPart::Raw(json) => StreamedBlock { complete_json: json.clone(), start: json.clone(), deltas: Vec::new() },
    };
    reply.parts.iter().map(build_block).collect()
}

/// Splits `text` into at most three deltas.
fn build_deltas(kind: &str, field: &str, text: &str) -> Vec<Value> {
    let offsets = [0, 1, 2, 3].map(|third| text.floor_char_boundary(text.len() * third / 3));
    let pieces = offsets.array_windows().map(|&[from, to]| &text[from..to]).filter(|piece| !piece.is_empty());
    pieces.map(|piece| json!({ "type": kind, field: piece })).collect()
}

pub fn build_error_response(reply: &MockReply) -> Response {
    let (status, body) = reply.error.clone().expect("the reply is an error");
    build_response(reply, status, "application/json", body.into())
}

pub fn build_message_response(request: &RecordedRequest, reply: &MockReply, blocks: &[StreamedBlock]) -> Response {
    let has_calls = reply.parts.iter().any(|part| matches!(part, ReplyPart::Call { .. }));
    let stop_reason = reply.stop_reason.as_deref().unwrap_or(if has_calls { "tool_use" } else { "end_turn" });
    let details = reply
        .explanation
        .as_ref()
        .map(|explanation| json!({ "type": "refusal", "category": null, "explanation": explanation }));
    let stop = json!({ "stop_reason": stop_reason, "stop_sequence": null, "stop_details": details });
    let id = rand::random::<u64>();
    let model = json!(request.get_model());
    let format_message = |content: &str, stop: &Value, usage: &Value| {
        let stop = stop.to_string();
        let stop = stop.strip_circumfix('{', '}').unwrap();
        let start = format!(r#""id":"msg_{id:024}","type":"message","role":"assistant","model":{model}"#);
        format!(r#"{{{start},"content":[{content}],{stop},"usage":{usage}}}"#)
    };
    if request.json["stream"] != true {
        let content = blocks.iter().map(|block| &*block.complete_json).collect::<Vec<_>>().join(",");
        return build_response(reply, 200, "application/json", format_message(&content, &stop, &reply.usage).into());
    }

    let mut initial_usage = reply.usage.clone();
    initial_usage["output_tokens"] = 1.into();
    let start = format_message("", &json!({ "stop_reason": null, "stop_sequence": null }), &initial_usage);
    let mut frames =
        vec![format_frame("message_start", format!(r#","message":{start}"#)), format_frame("ping", String::new())];
    for (index, StreamedBlock { start, deltas, .. }) in blocks.iter().enumerate() {
        frames.push(format_frame("content_block_start", format!(r#","index":{index},"content_block":{start}"#)));
        frames.extend(
            deltas
                .iter()
                .map(|delta| format_frame("content_block_delta", format!(r#","index":{index},"delta":{delta}"#))),
        );
        frames.push(format_frame("content_block_stop", format!(r#","index":{index}"#)));
    }
    let usage = json!({ "input_tokens": null, "output_tokens": reply.usage["output_tokens"] });
    let final_frames = format_frame("message_delta", format!(r#","delta":{stop},"usage":{usage}"#));
    let final_frames = final_frames + &format_frame("message_stop", String::new());

    let chunks: Vec<_> = frames.iter().flat_map(|frame| split_frame(frame)).map(Ok).collect();
    let body = stream::iter(chunks).chain(stream::once(build_final_chunk(reply.interruption.clone(), final_frames)));
    build_response(reply, 200, "text/event-stream; charset=utf-8", Body::from_stream(body))
}

async fn build_final_chunk(interruption: Option<StreamInterruption>, final_frames: String) -> io::Result<Vec<u8>> {
    match interruption {
        None => {}
        Some(StreamInterruption::WaitForLatch(latch)) => latch.wait_for_release().await,
        Some(StreamInterruption::Error(body)) => return Ok(format!("event: error\ndata: {body}\n\n").into()),
        Some(StreamInterruption::End) => return Ok(Vec::new()),
        Some(StreamInterruption::Disconnect) => {
            // The server flushes its buffer only when the body stream is pending.
            tokio::time::sleep(Duration::from_millis(1)).await;
            return Err(io::ErrorKind::ConnectionReset.into());
        }
    }
    Ok(final_frames.into())
}

fn format_frame(name: &str, members: String) -> String {
    format!("event: {name}\ndata: {{\"type\":\"{name}\"{members}}}\n\n")
}

/// Splits inside the first multi-byte character, or else in the middle, and between the two final line breaks.
fn split_frame(frame: &str) -> [Vec<u8>; 3] {
    let first = frame.find(|c: char| !c.is_ascii()).unwrap_or(frame.len() / 2) + 1;
    let last = frame.len() - 1;
    [0..first, first..last, last..frame.len()].map(|range| frame.as_bytes()[range].to_vec())
}

fn build_response(reply: &MockReply, status: u16, content_type: &str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status.try_into().unwrap();
    let scripted = reply.headers.iter().map(|(name, value)| (*name, value.as_str()));
    for (name, value) in [("content-type", content_type), ("request-id", "req_fake")].into_iter().chain(scripted) {
        response.headers_mut().insert(name, value.parse().unwrap());
    }
    response
}
