//! Serializes a conversation as the `messages` of a Messages API request, and bounds its size in tokens.

use super::image_limits::ImageLimits;
use super::{Conversation, Message};
use crate::task::call::{Call, CallState};
use std::borrow::Cow;
use turno_types::api::Outcome;
use turno_types::json::Json;

/// The API scales an image down to about 4,800 tokens at most, whatever its size in bytes.
const MAX_IMAGE_TOKENS: u64 = 5000;

impl Conversation {
    /// Returns an upper bound on the tokens in the next request, using the fact that a token is at least one byte.
    pub fn get_max_prompt_tokens(&self, request_template: &Json, calls: &[Call]) -> u64 {
        /// Covers the API's tool-use instructions, message framing, and the error of `count_tokens`.
        const OVERHEAD_TOKENS: u64 = 1024;
        if let Some(tokens) = self.get_prompt_count().and_then(|count| count.tokens) {
            // `count_tokens` may omit earlier thinking that the previous response's usage includes.
            return tokens.max(self.reported_size.map_or(0, |(_, reported_tokens)| reported_tokens)) + OVERHEAD_TOKENS;
        }
        let (counted_length, tokens) = self.reported_size.unwrap_or((0, request_template.as_str().len() as u64));
        let mut uncounted = Vec::new();
        if let Some(Message::Assistant { calls: indexes, .. }) =
            counted_length.checked_sub(1).map(|last| &self.history[last])
        {
            write_results(&mut uncounted, &calls[indexes.clone()], None);
        }
        self.history[counted_length..].iter().for_each(|message| write_message(&mut uncounted, message, calls, None));
        let mut upper_bound = tokens + uncounted.len() as u64 + OVERHEAD_TOKENS;
        for message in &self.history[counted_length.saturating_sub(1)..] {
            let Message::Assistant { calls: indexes, .. } = message else { continue };
            for call in &calls[indexes.clone()] {
                let CallState::Finished { output, .. } = &call.state else { continue };
                for image in &output.images {
                    upper_bound = upper_bound + MAX_IMAGE_TOKENS - image.data.len() as u64;
                }
            }
        }
        upper_bound
    }

    /// Returns the `messages` array as JSON. Assistant messages are reproduced byte for byte.
    pub fn serialize_messages(&self, calls: &[Call]) -> String {
        let mut buffer = Vec::with_capacity(2048);
        let mut image_limits = ImageLimits::default();
        self.history.iter().for_each(|message| write_message(&mut buffer, message, calls, Some(&mut image_limits)));
        // Each message was written with a comma before it.
        buffer.splice(..buffer.len().min(1), *b"[");
        buffer.push(b']');
        String::from_utf8(buffer).expect("JSON is UTF-8")
    }
}

fn write_message(buffer: &mut Vec<u8>, message: &Message, calls: &[Call], image_limits: Option<&mut ImageLimits>) {
    match message {
        Message::User(text) | Message::Reprompt(text) => {
            buffer.extend(br#",{"role":"user","content":"#);
            write_json(buffer, text);
            buffer.push(b'}');
        }
        Message::Assistant { content, calls: indexes } => {
            buffer.extend(br#",{"role":"assistant","content":"#);
            buffer.extend(content.as_str().as_bytes());
            buffer.push(b'}');
            write_results(buffer, &calls[indexes.clone()], image_limits);
        }
    }
}

/// Stored conversations are bound to this text, so it must never change. Without `image_limits`, every image is
/// written.
fn write_results(buffer: &mut Vec<u8>, calls: &[Call], mut image_limits: Option<&mut ImageLimits>) {
    for (index, call) in calls.iter().enumerate() {
        let CallState::Finished { outcome, output, .. } = &call.state else { continue };
        buffer.extend(if index == 0 { &br#",{"role":"user","content":["#[..] } else { b"," });
        buffer.extend(br#"{"type":"tool_result","tool_use_id":"#);
        write_json(buffer, &call.tool_use_id);
        if *outcome != Outcome::Ok {
            buffer.extend(br#","is_error":true"#);
        }
        let mut text = Cow::from(if output.text.trim().is_empty() { "(no output)" } else { &*output.text });
        if call.proposed_input.is_some() {
            text = format!("An approver changed the input of this call to {}. The result:\n{text}", call.input).into();
        }
        buffer.extend(br#","content":"#);
        if output.images.is_empty() {
            write_json(buffer, &text);
        } else {
            let images = output.images.iter().map(|image| {
                if let Some(Err(omitted)) = image_limits.as_mut().map(|limits| limits.admit_image(image)) {
                    return serde_json::json!({"type": "text", "text": omitted.to_string()});
                }
                let source = serde_json::json!({"type": "base64", "media_type": image.media_type, "data": image.data});
                serde_json::json!({"type": "image", "source": source})
            });
            let blocks: Vec<_> =
                [serde_json::json!({"type": "text", "text": text})].into_iter().chain(images).collect();
            write_json(buffer, &blocks);
        }
        buffer.extend(if index + 1 == calls.len() { &b"}]}"[..] } else { b"}" });
    }
}

fn write_json(buffer: &mut Vec<u8>, value: &(impl serde::Serialize + ?Sized)) {
    serde_json::to_writer(buffer, value).expect("a vector grows as needed");
}
