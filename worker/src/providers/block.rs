//! One content block, rebuilt from its start and its deltas.
//!
//! Values stay JSON text throughout, so nothing is reordered, rounded or re-escaped.

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Error, Result};
use std::borrow::Cow;
use std::fmt;

pub struct BlockBuilder {
    pub index: usize,
    start: Box<str>,
    updates: Vec<FieldUpdate>,
}

/// The accumulated deltas of one field.
struct FieldUpdate {
    field: &'static str,
    mode: MergeMode,
    text: String,
}

#[derive(Clone, Copy, PartialEq)]
enum MergeMode {
    /// Concatenates the contents of string literals, still escaped, so that a surrogate pair may span two deltas.
    Append,
    /// Like `Append`, but the decoded string is the JSON text of an object.
    Input,
    /// Appends array items, separated by commas.
    Push,
    Set,
}

#[derive(Deserialize)]
pub struct ContentDelta<'a> {
    #[serde(rename = "type", borrow)]
    kind: Cow<'a, str>,
    text: Option<&'a RawValue>,
    thinking: Option<&'a RawValue>,
    signature: Option<&'a RawValue>,
    partial_json: Option<&'a RawValue>,
    citation: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
    encrypted_content: Option<&'a RawValue>,
}

impl ContentDelta<'_> {
    /// Returns the text of a `text_delta` for live output. An unpaired surrogate yields `None`, but is kept in the
    /// block.
    pub fn get_text(&self) -> Option<Cow<'_, str>> {
        let literal = self.text.filter(|_| self.kind == "text_delta")?;
        serde_json::from_str(literal.get()).ok().map(|BorrowedString(text)| text).filter(|text| !text.is_empty())
    }
}

#[derive(PartialEq)]
pub enum BlockWriteOutcome {
    Complete,
    /// The block's input is not a JSON object, and was replaced with `{}`.
    InvalidInput,
    /// An empty or whitespace-only text block, which the API would reject in a later request.
    Skipped,
}

impl BlockBuilder {
    pub fn new(index: usize, start: &RawValue) -> Self {
        Self { index, start: start.get().into(), updates: Vec::new() }
    }

    /// Returns approximately how many bytes [`Self::write_json`] writes.
    pub fn estimate_size(&self) -> usize {
        self.start.len() + self.updates.iter().map(|update| update.text.len()).sum::<usize>()
    }

    /// Whether this is a thinking block whose signature has not arrived. The signature holds the full thinking in
    /// encrypted form; until then the stream carries only a summary, or nothing.
    pub fn is_unsigned_thinking(&self) -> bool {
        let is_thinking = |fields: Fields| fields.parse_string("type").is_ok_and(|kind| kind == "thinking");
        self.updates.iter().all(|update| update.field != "signature")
            && serde_json::from_str(&self.start).is_ok_and(is_thinking)
    }

    pub fn apply_delta(&mut self, delta: &ContentDelta) -> Result<()> {
        match &*delta.kind {
            "text_delta" => self.accumulate_delta("text", MergeMode::Append, delta.text),
            "input_json_delta" => self.accumulate_delta("input", MergeMode::Input, delta.partial_json),
            "thinking_delta" => self.accumulate_delta("thinking", MergeMode::Append, delta.thinking),
            "signature_delta" => self.accumulate_delta("signature", MergeMode::Set, delta.signature),
            "citations_delta" => self.accumulate_delta("citations", MergeMode::Push, delta.citation),
            "compaction_delta" => {
                self.accumulate_delta("content", MergeMode::Set, delta.content)?;
                self.accumulate_delta("encrypted_content", MergeMode::Set, delta.encrypted_content)
            }
            _ => Ok(()),
        }
    }

    fn accumulate_delta(&mut self, field: &'static str, mode: MergeMode, value: Option<&RawValue>) -> Result<()> {
        let Some(value) = value.map(RawValue::get) else { return Ok(()) };
        let text = match self.updates.iter_mut().find(|update| update.field == field) {
            Some(update) => &mut update.text,
            None => &mut self.updates.push_mut(FieldUpdate { field, mode, text: String::new() }).text,
        };
        match mode {
            MergeMode::Append | MergeMode::Input => text.push_str(strip_quotes(value)?),
            MergeMode::Push => text.extend([if text.is_empty() { "" } else { "," }, value]),
            MergeMode::Set => value.clone_into(text),
        }
        Ok(())
    }

    pub fn write_json(&self, output: &mut String) -> Result<BlockWriteOutcome> {
        let mut fields: Fields = serde_json::from_str(&self.start)?;
        for update in &self.updates {
            if let Some(value) = update.merge_into(fields.get(update.field))? {
                fields.set(update.field, value);
            }
        }
        let mut outcome = BlockWriteOutcome::Complete;
        let kind = fields.parse_string("type")?;
        if kind == "text" && fields.parse_string("text")?.trim().is_empty() {
            return Ok(BlockWriteOutcome::Skipped);
        }
        let is_tool_use = kind == "tool_use";
        if is_tool_use && (fields.parse_string("id")?.is_empty() || fields.parse_string("name")?.is_empty()) {
            return Err(Error::custom("a tool_use block has an empty id or name"));
        }
        if is_tool_use || self.updates.iter().any(|update| update.mode == MergeMode::Input) {
            match fields.get("input") {
                Some(input) if is_object(input) => {}
                Some(_) => {
                    outcome = BlockWriteOutcome::InvalidInput;
                    fields.set("input", "{}".into());
                }
                None => fields.set("input", "{}".into()),
            }
        }
        for (index, (name, value)) in fields.0.iter().enumerate() {
            output.extend([if index == 0 { "{\"" } else { ",\"" }, name, "\":", value]);
        }
        output.push('}');
        Ok(outcome)
    }
}

impl FieldUpdate {
    /// Returns the field's final value, given its value in `content_block_start`. `None` leaves it unchanged.
    fn merge_into(&self, start: Option<&str>) -> Result<Option<Cow<'_, str>>> {
        let start = start.filter(|start| *start != "null");
        Ok(Some(match self.mode {
            MergeMode::Set => self.text.as_str().into(),
            MergeMode::Append => ["\"", start.map_or(Ok(""), strip_quotes)?, &self.text, "\""].concat().into(),
            MergeMode::Push => match start.and_then(|start| start.strip_circumfix('[', ']')).unwrap_or_default().trim()
            {
                "" => format!("[{}]", self.text).into(),
                initial_items => format!("[{initial_items},{}]", self.text).into(),
            },
            MergeMode::Input if self.text.is_empty() => return Ok(None),
            // An input that is truncated inside a surrogate pair does not decode, and is treated like any other invalid
            // input.
            MergeMode::Input => {
                serde_json::from_str::<String>(&["\"", &self.text, "\""].concat()).unwrap_or_default().into()
            }
        }))
    }
}

fn strip_quotes(literal: &str) -> Result<&str> {
    literal.strip_circumfix('"', '"').ok_or_else(|| Error::custom("expected a JSON string"))
}

fn is_object(text: &str) -> bool {
    serde_json::from_str::<&RawValue>(text).is_ok_and(|value| value.get().starts_with('{'))
}

/// A string that is copied only when it has escapes.
#[derive(Deserialize)]
struct BorrowedString<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's members in order: each name without its quotes, and the JSON text of its value.
struct Fields<'a>(Vec<(&'a str, Cow<'a, str>)>);

impl<'a> Fields<'a> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| *key == name).map(|(_, value)| &**value)
    }

    fn parse_string(&self, name: &'static str) -> Result<Cow<'_, str>> {
        serde_json::from_str(self.get(name).ok_or_else(|| Error::missing_field(name))?).map(|BorrowedString(text)| text)
    }

    fn set(&mut self, name: &'a str, value: Cow<'a, str>) {
        match self.0.iter_mut().find(|(key, _)| *key == name) {
            Some((_, existing)) => *existing = value,
            None => self.0.push((name, value)),
        }
    }
}

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a content block")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            self.0.push((strip_quotes(name.get()).map_err(A::Error::custom)?, value.get().into()));
        }
        Ok(self)
    }
}
