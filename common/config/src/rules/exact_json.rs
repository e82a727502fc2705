//! JSON for rules, templates and schemas: numbers keep their digits, and duplicate keys are errors.

use super::error::JsonError;
use indexmap::IndexMap;
use serde::de::{Deserializer as _, MapAccess, Visitor};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::fmt;
use turno_types::json::replace_lone_surrogates;
use turno_types::time::Time;

/// The maximum nesting depth of arrays and objects.
pub(crate) const MAX_DEPTH: usize = 64;

/// The empty path, which selects a value with all of its members.
const WHOLE_VALUE: &[&[String]] = &[&[]];

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum ExactJson {
    Null,
    Bool(bool),
    Number(Box<RawValue>),
    String(String),
    #[serde(serialize_with = "serialize_timestamp")]
    Time(Time),
    Array(Vec<ExactJson>),
    Object(IndexMap<String, ExactJson>),
}

impl ExactJson {
    /// Rejects a duplicate key, which two parsers could interpret differently.
    pub(crate) fn parse(text: &str) -> Result<Self, JsonError> {
        let json = replace_lone_surrogates(text);
        Self::parse_raw_value(serde_json::from_str(&json)?, 0, WHOLE_VALUE)
    }

    /// Parses a tool's output if it is JSON, and otherwise returns it as a string.
    pub(crate) fn from_tool_output(text: &str) -> Result<Self, JsonError> {
        Self::parse_output_paths(text, WHOLE_VALUE)
    }

    /// Like [`Self::from_tool_output`], but omits the object members outside `paths`, because the parsed form is many
    /// times larger than the text.
    pub(crate) fn parse_output_paths(text: &str, paths: &[&[String]]) -> Result<Self, JsonError> {
        let json = replace_lone_surrogates(text);
        serde_json::from_str(&json).map_or_else(|_| Ok(text.into()), |raw| Self::parse_raw_value(raw, 0, paths))
    }

    pub(crate) fn from_members<'a>(members: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::Object(members.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    pub(crate) fn get_member(&self, name: &str) -> Option<&Self> {
        if let Self::Object(members) = self { members.get(name) } else { None }
    }

    fn parse_raw_value(raw: &RawValue, depth: usize, paths: &[&[String]]) -> Result<Self, JsonError> {
        let text = raw.get();
        Ok(match text.as_bytes()[0] {
            b'[' | b'{' if depth == MAX_DEPTH => return Err(JsonError::TooDeep { max_depth: MAX_DEPTH }),
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(text)?;
                let items = items.into_iter().map(|item| Self::parse_raw_value(item, depth + 1, WHOLE_VALUE));
                Self::Array(items.collect::<Result<_, _>>()?)
            }
            b'{' => {
                let entries = serde_json::Deserializer::from_str(text).deserialize_map(EntriesVisitor)?;
                let mut members = IndexMap::with_capacity(entries.len());
                for (name, value) in entries {
                    if members.contains_key(&name) {
                        return Err(JsonError::DuplicateKey { key: name });
                    }
                    let member_paths = select_member_paths(paths, &name);
                    if !member_paths.is_empty() {
                        members.insert(name, Self::parse_raw_value(value, depth + 1, &member_paths)?);
                    }
                }
                Self::Object(members)
            }
            b'"' => Self::String(serde_json::from_str(text)?),
            b'n' => Self::Null,
            b't' | b'f' => Self::Bool(text == "true"),
            _ => Self::Number(raw.to_owned()),
        })
    }
}

/// The paths that continue into the member `name`, relative to that member.
fn select_member_paths<'a>(paths: &[&'a [String]], name: &str) -> Cow<'a, [&'a [String]]> {
    if paths.iter().any(|path| path.is_empty()) {
        return WHOLE_VALUE.into();
    }
    paths.iter().filter(|path| path[0] == name).map(|&path| &path[1..]).collect()
}

impl From<&str> for ExactJson {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

fn serialize_timestamp<S: Serializer>(time: &Time, serializer: S) -> Result<S::Ok, S::Error> {
    time.to_timestamp().serialize(serializer)
}

/// Reads an object without merging repeated keys.
struct EntriesVisitor;

impl<'de> Visitor<'de> for EntriesVisitor {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

/// Lowercases `name` and replaces each run of white space or underscores with one underscore.
pub fn normalize_field_name(name: &str) -> impl Iterator<Item = char> {
    let words = name.split(|c: char| c == '_' || c.is_whitespace()).filter(|word| !word.is_empty());
    words.flat_map(|word| word.chars().flat_map(char::to_lowercase).chain(['_']))
}

/// Returns the field `name`, or else the only field with the same normalized name.
pub fn find_field<'a, T>(fields: &'a IndexMap<String, T>, name: &str) -> Option<&'a T> {
    fields.get(name).or_else(|| {
        let mut matches = fields.iter().filter(|(field, _)| normalize_field_name(field).eq(normalize_field_name(name)));
        matches.next().filter(|_| matches.next().is_none()).map(|(_, value)| value)
    })
}
