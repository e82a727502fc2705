//! The replies that a script can return. Each `reply_*` function creates one, and its methods add to it.

use super::{Latch, ResponseDelay};
use serde_json::{Value, json};
use std::time::Duration;

#[derive(Clone)]
pub struct MockReply {
    pub(super) parts: Vec<ReplyPart>,
    pub(super) stop_reason: Option<String>,
    pub(super) explanation: Option<String>,
    pub(super) usage: Value,
    pub(super) error: Option<(u16, String)>,
    pub(super) headers: Vec<(&'static str, String)>,
    pub(super) response_delay: ResponseDelay,
    pub(super) should_disconnect: bool,
    pub(super) interruption: Option<StreamInterruption>,
}

#[derive(Clone)]
pub(super) enum ReplyPart {
    Text(String),
    Thinking(String),
    Call { tool: String, input: String },
    Raw(String),
}

/// What happens after the content blocks, before the stop reason.
#[derive(Clone)]
pub(super) enum StreamInterruption {
    Error(String),
    WaitForLatch(Latch),
    End,
    Disconnect,
}

/// Returns a reply without content. By default, a reply reports 100 input tokens and 20 output tokens.
pub fn reply_empty() -> MockReply {
    MockReply {
        parts: Vec::new(),
        stop_reason: None,
        explanation: None,
        usage: json!({ "input_tokens": 100, "output_tokens": 20 }),
        error: None,
        headers: Vec::new(),
        response_delay: ResponseDelay::default(),
        should_disconnect: false,
        interruption: None,
    }
}

pub fn reply_with_text(text: impl Into<String>) -> MockReply {
    reply_empty().text(text)
}

pub fn reply_with_thinking(text: impl Into<String>) -> MockReply {
    reply_empty().thinking(text)
}

pub fn reply_with_call(tool: &str, input: impl ToString) -> MockReply {
    reply_empty().call(tool, input)
}

pub fn reply_with_block(json: impl ToString) -> MockReply {
    reply_empty().block(json)
}

/// An HTTP error with the API's body.
pub fn reply_with_error(status: u16, kind: &str, message: &str) -> MockReply {
    reply_empty().status(status, format_error_body(kind, message))
}

/// Status 200 with a stream whose only event is `error`.
pub fn reply_with_stream_error(kind: &str, message: &str) -> MockReply {
    let frame = format!("event: error\ndata: {}\n\n", format_error_body(kind, message));
    reply_empty().status(200, frame).header("content-type", "text/event-stream")
}

fn format_error_body(kind: &str, message: &str) -> String {
    json!({ "type": "error", "error": { "type": kind, "message": message }, "request_id": "req_fake" }).to_string()
}

impl MockReply {
    pub fn text(self, text: impl Into<String>) -> Self {
        self.add_part(ReplyPart::Text(text.into()))
    }

    /// Adds a thinking block whose signature is valid only in this conversation.
    pub fn thinking(self, text: impl Into<String>) -> Self {
        self.add_part(ReplyPart::Thinking(text.into()))
    }

    /// `input` is a `json!` value or any text, which is streamed as it is, valid or not.
    pub fn call(self, tool: &str, input: impl ToString) -> Self {
        self.add_part(ReplyPart::Call { tool: tool.into(), input: input.to_string() })
    }

    /// Adds a block of any type, which is sent without deltas. `json` must be a single line.
    pub fn block(self, json: impl ToString) -> Self {
        self.add_part(ReplyPart::Raw(json.to_string()))
    }

    /// The stop reason. By default it is `tool_use` when there is a call, and `end_turn` otherwise.
    pub fn stop_reason(self, reason: &str) -> Self {
        Self { stop_reason: Some(reason.into()), ..self }
    }

    pub fn refusal(self, explanation: &str) -> Self {
        Self { explanation: Some(explanation.into()), ..self.stop_reason("refusal") }
    }

    pub fn tokens(self, input: u64, output: u64) -> Self {
        self.usage(json!({ "input_tokens": input, "output_tokens": output }))
    }

    /// The API's whole `usage` object.
    pub fn usage(self, usage: Value) -> Self {
        Self { usage, ..self }
    }

    /// An HTTP error with any body.
    pub fn status(self, status: u16, body: impl ToString) -> Self {
        Self { error: Some((status, body.to_string())), ..self }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    /// Sends nothing until `delay` has elapsed.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.response_delay.delay = Some(delay);
        self
    }

    /// Sends nothing until the latch is released.
    pub fn wait_for_latch(mut self, latch: &Latch) -> Self {
        self.response_delay.latch = Some(latch.clone());
        self
    }

    /// Closes the connection instead of answering.
    pub fn drop_connection(self) -> Self {
        Self { should_disconnect: true, ..self }
    }

    /// Streams the blocks, and the end of the message only when the latch is released.
    pub fn then_wait_for_latch(self, latch: &Latch) -> Self {
        self.set_interruption(StreamInterruption::WaitForLatch(latch.clone()))
    }

    /// Streams the blocks and then sends nothing more.
    pub fn then_stall(self) -> Self {
        self.then_wait_for_latch(&Latch::new())
    }

    /// Streams the blocks and then an `error` event.
    pub fn then_error(self, kind: &str, message: &str) -> Self {
        self.set_interruption(StreamInterruption::Error(format_error_body(kind, message)))
    }

    /// Streams the blocks and ends the body cleanly, without `message_stop`.
    pub fn then_end(self) -> Self {
        self.set_interruption(StreamInterruption::End)
    }

    /// Streams the blocks and breaks the connection.
    pub fn then_drop_connection(self) -> Self {
        self.set_interruption(StreamInterruption::Disconnect)
    }

    fn add_part(mut self, part: ReplyPart) -> Self {
        self.parts.push(part);
        self
    }

    fn set_interruption(self, interruption: StreamInterruption) -> Self {
        Self { interruption: Some(interruption), ..self }
    }
}
