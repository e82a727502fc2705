//! Parses the messages of the Messages API, streamed or complete. It does no I/O, and chunks may end at any byte.

use super::block::{BlockBuilder, BlockWriteOutcome, ContentDelta};
use super::error::ApiErrorResponse;
use super::{BilledUsage, Billing, ProviderError, ProviderErrorKind, ProviderResponse};
use serde::Deserialize;
use serde::de::Error as _;
use serde_json::Error;
use serde_json::value::RawValue;
use sse_core::{SseDecoder, SseEvent};
use std::num::NonZeroUsize;
use turno_types::money::Usage;

/// Several times the size of any model's maximum output, at one event per token.
const MAX_STREAM_BYTES: NonZeroUsize = NonZeroUsize::new(64 << 20).unwrap();

pub struct ResponseAssembler {
    decoder: SseDecoder,
    received_bytes: usize,
    max_tokens: u32,
    id: Option<String>,
    /// In the order of their indexes.
    blocks: Vec<BlockBuilder>,
    stop: StopFields,
    usage: UsageReport,
    is_complete: bool,
    has_error_event: bool,
}

impl ResponseAssembler {
    pub fn new(max_tokens: u32) -> Self {
        Self {
            decoder: SseDecoder::with_limit(MAX_STREAM_BYTES),
            received_bytes: 0,
            max_tokens,
            id: None,
            blocks: Vec::new(),
            stop: StopFields::default(),
            usage: UsageReport::default(),
            is_complete: false,
            has_error_event: false,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Sets the billing of `error`, which ends the stream, from the events so far.
    pub fn attach_billing(&self, error: ProviderError) -> ProviderError {
        if self.id.is_none() {
            return ProviderError { billing: Billing::Free, ..error };
        }
        let mut billed = self.usage.to_billed_usage();
        // The final output count arrives with the stop reason.
        if self.stop.stop_reason.is_none() {
            billed.usage.output_tokens = billed.usage.output_tokens.max(self.get_output_bound());
        }
        ProviderError { billing: Billing::AtMost(billed.into()), ..error }
    }

    /// An upper bound on the output tokens in the received blocks: no token is shorter than a byte.
    fn get_output_bound(&self) -> u64 {
        // If the connection is lost during thinking, the received bytes do not bound what the model has generated.
        if !self.has_error_event && self.blocks.last().is_some_and(BlockBuilder::is_unsigned_thinking) {
            return self.max_tokens.into();
        }
        let byte_count: usize = self.blocks.iter().map(BlockBuilder::estimate_size).sum();
        (byte_count as u64).min(self.max_tokens.into())
    }

    pub fn push_chunk(&mut self, chunk: &[u8], on_text: &mut dyn FnMut(&str)) -> Result<(), ProviderError> {
        self.decode_chunk(chunk, on_text).map_err(|error| self.attach_billing(error))
    }

    fn decode_chunk(&mut self, mut chunk: &[u8], on_text: &mut dyn FnMut(&str)) -> Result<(), ProviderError> {
        let build_size_error = || {
            ProviderErrorKind::InvalidRequest
                .with_message(format!("the response exceeds {} MiB", MAX_STREAM_BYTES.get() >> 20))
        };
        self.received_bytes += chunk.len();
        if self.received_bytes > MAX_STREAM_BYTES.get() {
            return Err(build_size_error());
        }
        while !self.is_complete
            && let Some(event) = self.decoder.next(&mut chunk)
        {
            let SseEvent::Message(event) = event.map_err(|_| build_size_error())? else { continue };
            let name = match &*event.event {
                // Some gateways omit the `event` field, and give the type only in the data.
                "message" => serde_json::from_str(&event.data).map_or("", |EventType { name }| name),
                name => name,
            };
            if name == "error" {
                self.has_error_event = true;
                return Err(ApiErrorResponse::parse(&event.data).into());
            }
            self.apply_event(name, &event.data, on_text).map_err(|error| build_parse_error(name, error))?;
        }
        Ok(())
    }

    fn apply_event(&mut self, name: &str, data: &str, on_text: &mut dyn FnMut(&str)) -> serde_json::Result<()> {
        match name {
            "content_block_delta" => {
                let BlockDelta { index, delta } = serde_json::from_str(data)?;
                let position = self.blocks.binary_search_by_key(&index, |block| block.index);
                self.blocks[position.map_err(|_| Error::custom("delta for a block that has not started"))?]
                    .apply_delta(&delta)?;
                if let Some(text) = delta.get_text() {
                    on_text(&text);
                }
            }
            "content_block_start" => {
                let BlockStart { index, content_block } = serde_json::from_str(data)?;
                if self.blocks.last().is_some_and(|last| last.index >= index) {
                    return Err(Error::custom("blocks are out of order"));
                }
                self.blocks.push(BlockBuilder::new(index, content_block));
            }
            "message_start" => {
                let MessageStart { message } = serde_json::from_str(data)?;
                if self.id.replace(message.id).is_some() {
                    return Err(Error::custom("duplicate message_start"));
                }
                self.usage.merge_report(message.usage);
            }
            "message_delta" => {
                let MessageDelta { delta, usage } = serde_json::from_str(data)?;
                if delta.stop_reason.is_some() {
                    self.stop = delta;
                }
                self.usage.merge_report(usage);
            }
            "message_stop" => self.is_complete = true,
            _ => {}
        }
        Ok(())
    }

    pub fn into_response(self) -> Result<ProviderResponse, ProviderError> {
        self.build_response().map_err(|error| self.attach_billing(error))
    }

    fn build_response(&self) -> Result<ProviderResponse, ProviderError> {
        let (true, Some(id), Some(mut stop_reason)) =
            (self.is_complete, self.id.clone(), self.stop.stop_reason.clone())
        else {
            return Err(
                ProviderErrorKind::Transient.with_message("the model's stream ended before its message was complete")
            );
        };
        let mut explanation =
            self.stop.stop_details.clone().and_then(|details| details.explanation.or(details.category));
        let mut content =
            String::with_capacity(self.blocks.iter().map(|block| block.estimate_size() + 1).sum::<usize>() + 2);
        content.push('[');
        for block in &self.blocks {
            let outcome = block.write_json(&mut content).map_err(|error| build_parse_error("block", error))?;
            if outcome != BlockWriteOutcome::Skipped {
                content.push(',');
            }
            // The model did not request `{}`, and the tool might accept it, so the call must not run.
            if outcome == BlockWriteOutcome::InvalidInput && stop_reason == "tool_use" {
                stop_reason = "schema_enforcement_failed".into();
                explanation = Some("the input of a call is not a JSON object".into());
            }
        }
        content.truncate(content.trim_end_matches(',').len());
        content.push(']');
        let content = content.parse().map_err(|error| build_parse_error("content", error))?;
        let BilledUsage { usage, cache_write_1h_tokens, inference_geo } = self.usage.to_billed_usage();
        Ok(ProviderResponse { id, content, stop_reason, explanation, usage, cache_write_1h_tokens, inference_geo })
    }
}

/// Parses a non-streamed message, with the same validation as a stream.
pub fn parse_complete_message(message: &str) -> Result<ProviderResponse, ProviderError> {
    #[derive(Deserialize)]
    struct CompleteMessage<'a> {
        id: String,
        #[serde(borrow)]
        content: Vec<&'a RawValue>,
        stop_reason: String,
        stop_details: Option<StopDetails>,
        usage: UsageReport,
    }

    let CompleteMessage { id, content, stop_reason, stop_details, usage } =
        serde_json::from_str(message).map_err(|error| build_parse_error("message", error))?;
    let blocks = content.into_iter().enumerate().map(|(index, block)| BlockBuilder::new(index, block)).collect();
    let stop = StopFields { stop_reason: Some(stop_reason), stop_details };
    ResponseAssembler { id: Some(id), blocks, stop, usage, is_complete: true, ..ResponseAssembler::new(u32::MAX) }
        .into_response()
}

/// `error` may quote the response, so it is kept out of the summary.
fn build_parse_error(part: &str, error: Error) -> ProviderError {
    let summary = format!("the model's response has a malformed {part}");
    ProviderError {
        server_message: Some(error.to_string()),
        ..ProviderErrorKind::Transient.with_possible_cost(summary)
    }
}

#[derive(Deserialize)]
struct EventType<'a> {
    #[serde(rename = "type")]
    name: &'a str,
}

#[derive(Deserialize)]
struct MessageStart {
    message: StartedMessage,
}

#[derive(Deserialize)]
struct StartedMessage {
    id: String,
    usage: Option<UsageReport>,
}

#[derive(Deserialize)]
struct BlockStart<'a> {
    index: usize,
    #[serde(borrow)]
    content_block: &'a RawValue,
}

#[derive(Deserialize)]
struct BlockDelta<'a> {
    index: usize,
    #[serde(borrow)]
    delta: ContentDelta<'a>,
}

#[derive(Deserialize)]
struct MessageDelta {
    #[serde(default)]
    delta: StopFields,
    usage: Option<UsageReport>,
}

#[derive(Default, Deserialize)]
struct StopFields {
    stop_reason: Option<String>,
    stop_details: Option<StopDetails>,
}

#[derive(Clone, Deserialize)]
struct StopDetails {
    category: Option<String>,
    explanation: Option<String>,
}

/// The API's `usage` object. Counts have 32 bits, so that their sum in 64 bits cannot overflow.
#[derive(Default, Deserialize)]
struct UsageReport {
    input_tokens: Option<u32>,
    output_tokens: Option<u32>,
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
    cache_creation: Option<CacheCreation>,
    inference_geo: Option<String>,
    iterations: Option<Vec<UsageReport>>,
    /// Set only in an element of `iterations`.
    #[serde(rename = "type")]
    kind: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
struct CacheCreation {
    ephemeral_1h_input_tokens: Option<u32>,
}

impl UsageReport {
    /// Reports are cumulative, and may omit unchanged counts.
    fn merge_report(&mut self, newer: Option<Self>) {
        let Some(newer) = newer else { return };
        self.input_tokens = newer.input_tokens.or(self.input_tokens);
        self.output_tokens = newer.output_tokens.or(self.output_tokens);
        self.cache_read_input_tokens = newer.cache_read_input_tokens.or(self.cache_read_input_tokens);
        self.cache_creation_input_tokens = newer.cache_creation_input_tokens.or(self.cache_creation_input_tokens);
        self.cache_creation = newer.cache_creation.or(self.cache_creation);
        self.inference_geo = newer.inference_geo.or(self.inference_geo.take());
        self.iterations = newer.iterations.or(self.iterations.take());
    }

    /// A compaction is billed, but reported only among the iterations.
    fn to_billed_usage(&self) -> BilledUsage {
        let to_count = |tokens: Option<u32>| u64::from(tokens.unwrap_or(0));
        let compactions =
            self.iterations.iter().flatten().filter(|report| report.kind.as_deref() == Some("compaction"));
        let mut usage = Usage::default();
        let mut cache_write_1h_tokens = 0;
        for report in compactions.chain([self]) {
            usage += Usage {
                input_tokens: to_count(report.input_tokens),
                output_tokens: to_count(report.output_tokens),
                cache_read_input_tokens: to_count(report.cache_read_input_tokens),
                cache_creation_input_tokens: to_count(report.cache_creation_input_tokens),
            };
            cache_write_1h_tokens += to_count(report.cache_creation.and_then(|cache| cache.ephemeral_1h_input_tokens));
        }
        BilledUsage { usage, cache_write_1h_tokens, inference_geo: self.inference_geo.clone() }
    }
}

#[cfg(test)]
mod tests;
