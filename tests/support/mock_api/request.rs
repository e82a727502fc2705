//! The requests that the mock API received.

use super::rules::ValidationError;
use axum::http::HeaderMap;
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::time::Instant;

#[derive(Debug)]
pub struct RecordedRequest {
    /// Exactly as it arrived.
    pub body: String,
    /// The body, with each message's content as a list of blocks even where it was a string.
    pub json: Value,
    pub headers: HeaderMap,
    /// Identifies the connection.
    pub peer: SocketAddr,
    pub received_at: Instant,
    /// How many earlier requests had the same conversation. Tasks with the same prompt share the count.
    pub attempt: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolResult {
    pub id: String,
    pub tool: String,
    pub text: String,
    pub is_error: bool,
}

impl RecordedRequest {
    pub(super) fn parse(peer: SocketAddr, headers: HeaderMap, body: String) -> Result<Self, ValidationError> {
        let mut json: Value =
            serde_json::from_str(&body).map_err(|error| ValidationError(format!("the body is not JSON: {error}")))?;
        for message in json.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(content) = message.get_mut("content").filter(|content| content.is_string()) {
                *content = json!([{ "type": "text", "text": content.take() }]);
            }
        }
        Ok(Self { body, json, headers, peer, received_at: Instant::now(), attempt: 0 })
    }

    pub fn get_model(&self) -> &str {
        as_str_or_empty(&self.json["model"])
    }

    pub fn get_max_tokens(&self) -> u64 {
        self.json["max_tokens"].as_u64().unwrap_or(0)
    }

    pub fn get_system_prompt(&self) -> String {
        extract_text(&self.json["system"])
    }

    pub fn list_tool_names(&self) -> Vec<&str> {
        as_array_or_empty(&self.json["tools"]).iter().map(|tool| as_str_or_empty(&tool["name"])).collect()
    }

    pub fn get_messages(&self) -> &[Value] {
        as_array_or_empty(&self.json["messages"])
    }

    /// The text of the first message.
    pub fn get_prompt(&self) -> String {
        extract_text(&self.json["messages"][0]["content"])
    }

    /// The text of the last message, excluding tool results.
    pub fn get_last_text(&self) -> String {
        self.get_messages().last().map(|message| extract_text(&message["content"])).unwrap_or_default()
    }

    /// How many turns the model has taken in this conversation: 0 in the first request.
    pub fn get_turn_index(&self) -> usize {
        self.get_messages().iter().filter(|message| message["role"] == "assistant").count()
    }

    /// The results of the model's last turn.
    pub fn list_tool_results(&self) -> Vec<ToolResult> {
        let Some(turn_index) = self.get_messages().iter().rposition(|message| message["role"] == "assistant") else {
            return Vec::new();
        };
        let calls = as_array_or_empty(&self.get_messages()[turn_index]["content"]);
        let later_blocks =
            self.get_messages()[turn_index + 1..].iter().flat_map(|message| as_array_or_empty(&message["content"]));
        let results = later_blocks.filter(|block| block["type"] == "tool_result").map(|result| {
            let call = calls.iter().find(|call| call["id"] == result["tool_use_id"]).expect("results are paired");
            ToolResult {
                id: as_str_or_empty(&call["id"]).into(),
                tool: as_str_or_empty(&call["name"]).into(),
                text: extract_text(&result["content"]),
                is_error: result["is_error"] == true,
            }
        });
        results.collect()
    }
}

pub(super) fn as_array_or_empty(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn as_str_or_empty(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Content is a string or a list of blocks.
pub(super) fn extract_text(content: &Value) -> String {
    as_array_or_empty(content)
        .iter()
        .map(|block| as_str_or_empty(&block["text"]))
        .chain([as_str_or_empty(content)])
        .collect()
}
