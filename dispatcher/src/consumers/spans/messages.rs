//! Serializes conversation messages as the JSON of the GenAI conventions.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use turno_core::task::event::ModelResponse;
use turno_core::task::{Call, CallState, Message};

/// Each text in a span is truncated to this size. The journal has the full text.
const MAX_TEXT_BYTES: usize = 16 << 10;

pub fn truncate_text(text: &str) -> String {
    if text.len() <= MAX_TEXT_BYTES {
        text.into()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(MAX_TEXT_BYTES)])
    }
}

pub fn serialize_prompt(prompt: &str) -> String {
    json!([build_user_message(prompt)]).to_string()
}

pub fn serialize_answer(answer: &str) -> String {
    json!([{ "role": "assistant", "parts": [build_text_part(answer)], "finish_reason": "stop" }]).to_string()
}

/// Only what is new since the model's last turn, so that a trace grows no faster than its conversation.
pub fn serialize_input(history: &[Message], calls: &[Call]) -> String {
    let build_tool_message = |call: &Call| {
        let CallState::Finished { output, .. } = &call.state else { return None };
        let part =
            json!({ "type": "tool_call_response", "id": call.tool_use_id, "response": truncate_text(&output.text) });
        Some(json!({ "role": "tool", "parts": [part] }))
    };
    let messages = history.iter().flat_map(|message| match message {
        Message::User(text) | Message::Reprompt(text) => vec![build_user_message(text)],
        Message::Assistant { calls: call_indexes, .. } => {
            calls[call_indexes.clone()].iter().filter_map(build_tool_message).collect()
        }
    });
    Value::from_iter(messages).to_string()
}

pub fn serialize_output(response: &ModelResponse) -> String {
    #[derive(Deserialize)]
    struct Block<'a> {
        #[serde(rename = "type")]
        kind: String,
        #[serde(default, alias = "thinking")]
        text: String,
        id: Option<String>,
        name: Option<String>,
        #[serde(borrow)]
        input: Option<&'a RawValue>,
    }
    let convert_block = |block: &RawValue| {
        let Block { kind, text, id, name, input } = serde_json::from_str(block.get()).ok()?;
        Some(match kind.as_str() {
            "text" => build_text_part(&text),
            "thinking" => json!({ "type": "reasoning", "content": truncate_text(&text) }),
            "tool_use" => {
                json!({ "type": "tool_call", "id": id, "name": name, "arguments": truncate_text(input?.get()) })
            }
            _ => json!({ "type": kind }),
        })
    };
    let parts: Vec<_> =
        response.content.parse::<Vec<&RawValue>>().into_iter().flatten().filter_map(convert_block).collect();
    json!([{ "role": "assistant", "parts": parts, "finish_reason": response.stop_reason }]).to_string()
}

fn build_user_message(text: &str) -> Value {
    json!({ "role": "user", "parts": [build_text_part(text)] })
}

fn build_text_part(text: &str) -> Value {
    json!({ "type": "text", "content": truncate_text(text) })
}
