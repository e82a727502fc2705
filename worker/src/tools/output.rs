//! Converts a tool's raw output to what the model and the journal receive. Every output and error passes through here.

use super::call::CallContext;
use super::secrets::SecretRegistry;
use serde::de::IgnoredAny;
use std::borrow::Cow;
use std::sync::Arc;
use turno_config::ToolConfig;
use turno_config::rules::{Rule, Scope};
use turno_types::json::replace_lone_surrogates;
use turno_types::tool::{Image, ToolError, ToolErrorKind, ToolOutput};

/// The maximum length of an error message.
pub const MAX_ERROR_BYTES: usize = 4096;

/// The most output that a rule or the check for a reported failure reads, unless `max_output` is larger.
pub const MAX_INSPECTED_BYTES: usize = 16 << 20;

/// How many bytes of text [`is_binary`] examines.
const BINARY_SAMPLE_LENGTH: usize = 32 << 10;

/// A tool's output before the `result` rule, redaction and truncation. Usually converted from a `String`.
#[derive(Default)]
pub struct RawOutput {
    pub text: String,
    pub images: Vec<Image>,
    /// Whether `text` is incomplete.
    pub is_truncated: bool,
    /// Tells the model what is missing.
    pub truncation_notice: Option<String>,
}

impl RawOutput {
    /// Returns the text, or the notice that replaces binary output.
    pub(crate) fn into_error_text(self) -> String {
        if self.text.is_empty() { self.truncation_notice.unwrap_or_default() } else { self.text }
    }
}

impl From<String> for RawOutput {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

/// The first bytes of a stream.
pub struct BoundedBuffer {
    pub bytes: Vec<u8>,
    pub has_overflowed: bool,
    /// Includes the bytes that were discarded.
    pub received_byte_count: usize,
    capacity: usize,
}

impl BoundedBuffer {
    pub fn new(capacity: usize) -> Self {
        Self { bytes: Vec::new(), has_overflowed: false, received_byte_count: 0, capacity }
    }

    pub fn push_chunk(&mut self, chunk: &[u8]) {
        let copied_length = chunk.len().min(self.capacity - self.bytes.len());
        self.bytes.extend_from_slice(&chunk[..copied_length]);
        self.has_overflowed |= copied_length < chunk.len();
        self.received_byte_count += chunk.len();
    }

    /// Lowers the limit to `max_bytes`.
    pub fn truncate_to(&mut self, max_bytes: usize) {
        self.has_overflowed |= self.bytes.len() > max_bytes;
        self.bytes.truncate(max_bytes);
        self.capacity = max_bytes;
    }

    /// `text` is the decoded form of the bytes. If it is binary, the result of `describe_binary` replaces it.
    pub fn into_raw_output(self, text: String, describe_binary: impl FnOnce() -> String) -> RawOutput {
        if is_binary(&text) {
            let notice = format!("binary output omitted: {}", describe_binary());
            return RawOutput { is_truncated: true, truncation_notice: Some(notice), ..RawOutput::default() };
        }
        RawOutput {
            text,
            images: Vec::new(),
            is_truncated: self.has_overflowed,
            truncation_notice: self.has_overflowed.then(|| format_truncation_notice(self.capacity)),
        }
    }
}

impl From<BoundedBuffer> for RawOutput {
    fn from(buffer: BoundedBuffer) -> Self {
        let text = encoding_rs::UTF_8.decode(&buffer.bytes).0.into_owned();
        let byte_count = buffer.received_byte_count;
        buffer.into_raw_output(text, || format!("application/octet-stream, {byte_count} bytes"))
    }
}

/// Whether over a tenth of `text`, and more than 4 characters, are undecodable bytes or control codes. The media type
/// cannot decide this: commands have none, and servers label JSON as `application/octet-stream`.
fn is_binary(text: &str) -> bool {
    let is_unreadable =
        |c: &char| *c == char::REPLACEMENT_CHARACTER || c.is_control() && !c.is_whitespace() && *c != '\x1b';
    let sample = &text[..text.floor_char_boundary(BINARY_SAMPLE_LENGTH)];
    sample.chars().filter(is_unreadable).count() > (sample.chars().count() / 10).max(4)
}

pub fn get_buffer_capacity(tool: &ToolConfig) -> usize {
    if tool.result.is_some() { tool.max_output.max(MAX_INSPECTED_BYTES) } else { tool.max_output }
}

pub async fn finalize_output(
    raw: RawOutput,
    tool: &ToolConfig,
    call: &CallContext,
    secrets: &Arc<SecretRegistry>,
) -> Result<ToolOutput, ToolError> {
    let byte_count = raw.text.len();
    let projection = tool.result.clone().map(|rule| (rule, call.scope.clone()));
    let is_read = call.is_read_only;
    let max_output = tool.max_output;
    let secrets = secrets.clone();
    let convert_output = move || {
        let raw = match projection {
            Some((rule, scope)) => apply_result_rule(raw, &rule, &scope, is_read)?,
            None => raw,
        };
        Ok(sanitize_output(raw, max_output, &secrets))
    };
    call.reservation.process_output(byte_count, tool.result.is_some(), convert_output).await
}

fn apply_result_rule(raw: RawOutput, rule: &Rule, scope: &Scope, is_read: bool) -> Result<RawOutput, ToolError> {
    let transformed = match raw.truncation_notice.as_ref().filter(|_| raw.is_truncated) {
        Some(notice) => Err(notice.clone()),
        None => rule.transform_output(scope, &raw.text).map_err(|error| error.to_string()),
    };
    // The whole output is no fallback: the rule may be there to keep part of it from the model.
    let text = match transformed {
        Ok(value) => value.parse().unwrap_or_else(|_| value.as_str().to_owned()),
        Err(reason) if is_read => return Err(ToolErrorKind::Failed.with_message(format!("`result` failed: {reason}"))),
        Err(reason) => format!("The call succeeded. Its output is not shown, because `result` failed: {reason}"),
    };
    Ok(RawOutput { truncation_notice: raw.truncation_notice.filter(|_| !raw.is_truncated), ..text.into() })
}

fn sanitize_output(mut raw: RawOutput, max_output: usize, secrets: &SecretRegistry) -> ToolOutput {
    if let Cow::Owned(repaired) = replace_lone_surrogates(&raw.text)
        && serde_json::from_str::<IgnoredAny>(&repaired).is_ok()
    {
        raw.text = repaired;
    }
    let mut text = secrets.redact_text(raw.text, raw.is_truncated);
    if text.len() > max_output {
        text.truncate(text.floor_char_boundary(max_output));
        raw.truncation_notice = Some(format_truncation_notice(max_output));
    }
    let text = match (text.trim().is_empty(), raw.truncation_notice.map(|notice| secrets.redact_text(notice, false))) {
        (true, None) => "(no output)".into(),
        (true, Some(notice)) => format!("[{notice}]"),
        (false, None) => text,
        (false, Some(notice)) => format!("{text}\n[{notice}]"),
    };
    ToolOutput { text: text.into(), images: raw.images }
}

/// Redacts and truncates an error `message`, which often ends with a prefix of a server's response.
pub fn sanitize_error_message(mut message: String, secrets: &SecretRegistry) -> String {
    // A message can quote megabytes of a body, which need not be searched for secrets or kept allocated.
    message.truncate(message.floor_char_boundary(MAX_ERROR_BYTES * 16));
    message.shrink_to_fit();
    let mut text = secrets.redact_text(message, true);
    if text.len() > MAX_ERROR_BYTES {
        text.truncate(text.floor_char_boundary(MAX_ERROR_BYTES));
        text = format!("{text}\n[{}]", format_truncation_notice(MAX_ERROR_BYTES));
    }
    text
}

fn format_truncation_notice(size: usize) -> String {
    format!("the output was cut at {size} bytes")
}
