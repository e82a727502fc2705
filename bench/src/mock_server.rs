//! Mocks the model, the HTTP tools and a trace collector, and counts their requests. Each task's prompt is its script.

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::serve::ListenerExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// What the model does for one task: these calls, one to a turn, and then an answer.
#[derive(Clone, Default)]
pub struct TaskScript {
    pub calls: Vec<&'static str>,
    pub result_bytes: usize,
    pub model_latency_ms: u64,
}

impl TaskScript {
    pub fn from_calls(calls: &[&'static str]) -> Self {
        Self { calls: calls.into(), result_bytes: 200, model_latency_ms: 0 }
    }

    /// Four turns, two reads and a write.
    pub fn new_support_task() -> Self {
        Self::from_calls(&["search_user", "get_orders", "send_email"])
    }

    pub fn format_prompt(&self, job: usize) -> String {
        format!(
            "<<{job} {} {} {}>> Send a summary of their latest orders.",
            self.result_bytes,
            self.model_latency_ms,
            self.calls.join("+")
        )
    }
}

#[derive(Default)]
pub struct MockServer {
    pub answer_count: AtomicUsize,
    pub model_bytes: AtomicUsize,
    /// Of the tools whose names begin with `watched`: the job, and when its call arrived.
    pub arrivals: Mutex<Vec<(usize, Instant)>>,
    pub is_collector_down: AtomicBool,
    pub trace_count: AtomicUsize,
}

impl MockServer {
    /// Returns the server and its URL.
    pub fn start_server() -> std::io::Result<(&'static Self, String)> {
        let server: &'static Self = Box::leak(Box::default());
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let url = format!("http://{}", socket.local_addr()?);
        let routes = Router::new()
            .route("/v1/messages", post(handle_model_request))
            .route("/v1/traces", post(handle_trace_export));
        let routes =
            routes.route("/tools/{name}", post(handle_tool_call)).layer(DefaultBodyLimit::disable()).with_state(server);
        let listener = socket.listen(8192)?.tap_io(|stream| _ = stream.set_nodelay(true));
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok((server, url))
    }
}

async fn handle_model_request(
    State(server): State<&'static MockServer>,
    body: String,
) -> Result<([(&'static str, &'static str); 1], String), StatusCode> {
    let script = body.split_once("<<").and_then(|(_, rest)| rest.split_once(">>")).ok_or(StatusCode::BAD_REQUEST)?;
    let [job, size, delay, calls] = script.0.splitn(4, ' ').collect::<Vec<_>>()[..] else {
        return Err(StatusCode::BAD_REQUEST);
    };
    let parse_number = |text: &str| text.parse::<u64>().map_err(|_| StatusCode::BAD_REQUEST);
    let turn = script.1.matches(r#""role":"assistant""#).count();
    server.model_bytes.fetch_add(body.len(), Relaxed);
    if parse_number(delay)? > 0 {
        tokio::time::sleep(Duration::from_millis(parse_number(delay)?)).await;
    }
    let (block, delta, stop) = match calls.split_terminator('+').nth(turn) {
        Some(name) => (
            format!(r#"{{"type":"tool_use","id":"toolu_{job:0>20}{turn:04}","name":"{name}","input":{{}}}}"#),
            json!({"type": "input_json_delta", "partial_json": build_input(name, parse_number(job)?, parse_number(size)?).to_string()}),
            "tool_use",
        ),
        None => {
            server.answer_count.fetch_add(1, Relaxed);
            let text = format!("Done. I sent user{job}@example.com a summary of their latest orders.");
            (r#"{"type":"text","text":""}"#.into(), json!({"type": "text_delta", "text": text}), "end_turn")
        }
    };
    let usage = format!(r#"{{"input_tokens":{},"output_tokens":1}}"#, body.len() / 4);
    let events = [
        ("message_start", format!(r#","message":{{"id":"msg_{job:0>20}{turn:04}","content":[],"usage":{usage}}}"#)),
        ("content_block_start", format!(r#","index":0,"content_block":{block}"#)),
        ("content_block_delta", format!(r#","index":0,"delta":{delta}"#)),
        ("content_block_stop", r#","index":0"#.into()),
        ("message_delta", format!(r#","delta":{{"stop_reason":"{stop}"}},"usage":{{"output_tokens":50}}"#)),
        ("message_stop", String::new()),
    ];
    let frames = events.map(|(name, fields)| format!("event: {name}\ndata: {{\"type\":\"{name}\"{fields}}}\n\n"));
    Ok(([("content-type", "text/event-stream")], frames.concat()))
}

/// The kinds of tool that echo or keep their input get one of `size` bytes.
fn build_input(tool_name: &str, job: u64, size: u64) -> Value {
    let email = format!("user{job}@example.com");
    let text = || "x".repeat(size as usize);
    match tool_name {
        "calculator" => json!({"expression": vec!["1.21"; size as usize / 20].join(" + ")}),
        "email" => json!({"to": email, "subject": "Your orders", "body": text()}),
        "note" | "sql" | "command" => json!({"text": text()}),
        "mcp" => json!({"message": text()}),
        _ => json!({"email": email, "job": job, "size": size}),
    }
}

async fn handle_tool_call(State(server): State<&'static MockServer>, Path(name): Path<String>, body: Bytes) -> String {
    let arrived = Instant::now();
    let input: Value = serde_json::from_slice(&body).unwrap_or_default();
    let parse_number = |name: &str| input[name].as_u64().unwrap_or_default() as usize;
    if name.starts_with("watched") {
        server.arrivals.lock().push((parse_number("job"), arrived));
    }
    format!(r#"{{"email":{},"notes":"{}"}}"#, input["email"], "x".repeat(parse_number("size").saturating_sub(50)))
}

async fn handle_trace_export(State(server): State<&'static MockServer>, body: Bytes) -> StatusCode {
    if server.is_collector_down.load(Relaxed) {
        return StatusCode::SERVICE_UNAVAILABLE;
    }
    server.trace_count.fetch_add(String::from_utf8_lossy(&body).matches("invoke_agent support").count(), Relaxed);
    StatusCode::OK
}
