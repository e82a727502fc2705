//! JSON kept as its original text, which preserves key order and the precision of numbers.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// Cheap to clone. Equal when the texts are.
#[derive(Clone, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(transparent)]
#[schema(value_type = Value)]
pub struct Json(Arc<RawValue>);

impl Json {
    pub fn from_value(value: &impl Serialize) -> Self {
        Self(serde_json::value::to_raw_value(value).expect("maps have string keys").into())
    }

    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_str(self.as_str())
    }

    /// The same value with no white space between its tokens, so that it fits on one line of JSON Lines.
    pub fn to_compact(&self) -> Self {
        let mut is_quoted = false;
        let mut is_escaped = false;
        let mut text = self.as_str().to_owned();
        text.retain(|c| {
            is_quoted ^= c == '"' && !is_escaped;
            is_escaped = c == '\\' && !is_escaped;
            is_quoted || !c.is_ascii_whitespace()
        });
        Self(RawValue::from_string(text).expect("white space between tokens is insignificant").into())
    }
}

/// Replaces each escape of an unpaired UTF-16 surrogate in the JSON text `json` with U+FFFD.
///
/// JSON's grammar permits them, and JavaScript writes one when it truncates a string inside an emoji. A Rust string
/// cannot hold one, so deserializing it fails.
pub fn replace_lone_surrogates(json: &str) -> Cow<'_, str> {
    const ESCAPE_LENGTH: usize = r"\ud83d".len();
    let parse_escape = |index: usize| {
        let digits = json.get(index..index + ESCAPE_LENGTH)?.strip_prefix(r"\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let mut repaired = String::new();
    let mut copied_length = 0;
    let mut index = 0;
    while let Some(offset) = json[index..].find('\\') {
        index += offset;
        index += match (parse_escape(index), parse_escape(index + ESCAPE_LENGTH)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 2 * ESCAPE_LENGTH,
            (Some(0xd800..0xe000), _) => {
                repaired.push_str(&json[copied_length..index]);
                repaired.push(char::REPLACEMENT_CHARACTER);
                copied_length = index + ESCAPE_LENGTH;
                ESCAPE_LENGTH
            }
            _ if json[index..].starts_with(r"\\") => 2,
            _ => 1,
        };
    }
    if copied_length == 0 { json.into() } else { (repaired + &json[copied_length..]).into() }
}

impl Default for Json {
    /// The empty object.
    fn default() -> Self {
        Self::from_value(&serde_json::Map::new())
    }
}

impl From<&RawValue> for Json {
    fn from(raw: &RawValue) -> Self {
        Self(raw.to_owned().into())
    }
}

impl FromStr for Json {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::replace_lone_surrogates;

    #[test]
    fn only_unpaired_surrogates_are_replaced() {
        for (json, expected) in [
            (r#""a\ud83d""#, "a\u{fffd}"),
            (r#""\uDE00\uD83Dé""#, "\u{fffd}\u{fffd}é"),
            (r#""\ud83d\ud83d\ude00\u00e9""#, "\u{fffd}😀é"),
            (r#""\\ud83d \\\ud83d\n""#, "\\ud83d \\\u{fffd}\n"),
        ] {
            assert_eq!(serde_json::from_str::<String>(&replace_lone_surrogates(json)).unwrap(), expected);
        }
        assert_eq!(replace_lone_surrogates(r"\é\ud8\"), r"\é\ud8\");
    }
}
