//! Rejects a request whose earlier messages differ from what was sent or received before.
//!
//! The real API detects that through thinking signatures. The mock also records each turn with a tool call, to detect
//! it without thinking, and compares key order and number formatting, on which the prompt cache and the tools depend.

use super::RecordedRequest;
use super::request::{as_array_or_empty, as_str_or_empty};
use super::rules::ValidationError;
use super::wire::StreamedBlock;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::HashMap;
use turno_types::digest::Digest;
use turno_types::json::Json;

#[derive(Default)]
pub struct HistoryValidator {
    /// By `tool_use` id: the hash of the conversation before its turn, and the turn's normalized blocks.
    turns: HashMap<String, (Digest, Vec<String>)>,
}

impl HistoryValidator {
    pub fn record_turn(&mut self, request: &RecordedRequest, blocks: &[StreamedBlock]) {
        let blocks: Vec<Json> =
            blocks.iter().map(|block| block.complete_json.parse().expect("a block is JSON")).collect();
        let turn =
            (hash_prefix(request, request.get_messages().len()), blocks.iter().filter_map(normalize_block).collect());
        for block in blocks.iter().filter_map(|block| block.parse::<Value>().ok()) {
            if block["type"] == "tool_use" {
                self.turns.insert(as_str_or_empty(&block["id"]).into(), turn.clone());
            }
        }
    }

    pub fn validate_request(&self, request: &RecordedRequest) -> Result<(), ValidationError> {
        #[derive(Deserialize)]
        struct Body {
            messages: Vec<Message>,
        }
        #[derive(Deserialize)]
        struct Message {
            content: Json,
        }

        let raw: Body = serde_json::from_str(&request.body)?;
        for (index, (message, raw)) in request.get_messages().iter().zip(raw.messages).enumerate() {
            let blocks = as_array_or_empty(&message["content"]);
            let mut thinking_blocks = blocks.iter().filter(|block| block["type"] == "thinking");
            let turn = blocks.iter().find_map(|block| self.turns.get(as_str_or_empty(&block["id"])));
            if thinking_blocks.any(|block| {
                block["signature"] != compute_signature(request, index, as_str_or_empty(&block["thinking"]))
            }) || turn.is_some_and(|(prefix_hash, _)| *prefix_hash != hash_prefix(request, index))
            {
                return Err(ValidationError(format!(
                    "messages.{index}: this turn is bound to a different conversation"
                )));
            }
            if let Some((_, expected)) = turn {
                let sent: Vec<Json> = raw.content.parse()?;
                let sent: Vec<_> = sent.iter().filter_map(normalize_block).collect();
                if sent != *expected {
                    return Err(ValidationError(format!(
                        "messages.{index}: the turn was altered from {expected:?} to {sent:?}"
                    )));
                }
            }
        }
        Ok(())
    }
}

/// Hashes the system prompt, the tools and the first `count` messages.
pub fn hash_prefix(request: &RecordedRequest, count: usize) -> Digest {
    let mut prefix = json!([request.json["system"], request.json["tools"], request.get_messages()[..count]]);
    remove_cache_control(&mut prefix);
    prefix.sort_all_objects();
    Digest::from_parts(&[prefix.to_string().as_bytes()])
}

pub fn compute_signature(request: &RecordedRequest, count: usize, thinking: &str) -> String {
    Digest::from_parts(&[&hash_prefix(request, count).0, thinking.as_bytes()]).to_short_hex()
}

fn remove_cache_control(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_cache_control),
        Value::Object(members) => {
            members.shift_remove("cache_control");
            members.values_mut().for_each(remove_cache_control);
        }
        _ => {}
    }
}

/// Returns the parts of `block` that must be sent back unchanged, or `None` for an empty or whitespace-only text.
fn normalize_block(block: &Json) -> Option<String> {
    #[derive(Deserialize)]
    struct Call {
        input: Json,
    }

    let value: Value = block.parse().ok()?;
    Some(match as_str_or_empty(&value["type"]) {
        "text" if as_str_or_empty(&value["text"]).trim().is_empty() => return None,
        "text" => json!(["text", value["text"], value["citations"]]).to_string(),
        "thinking" => json!(["thinking", value["thinking"]]).to_string(),
        "tool_use" => format!("{} {} {}", value["id"], value["name"], block.parse::<Call>().ok()?.input.to_compact()),
        _ => block.to_compact().to_string(),
    })
}
