//! A row's fields, read one level deep so that each value keeps its exact text.

use super::{RowError, quote_text};
use indexmap::IndexMap;
use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::fmt;
use turno_config::rules::normalize_field_name;
use turno_types::json::Json;
use unicode_normalization::UnicodeNormalization;

pub type RawFields<'a> = IndexMap<String, &'a RawValue>;

/// A name that occurs twice is an error, since parsers disagree on which value counts.
pub fn parse_fields(object: &Json) -> Result<RawFields<'_>, RowError> {
    struct UniqueFieldsVisitor;

    impl<'a> Visitor<'a> for UniqueFieldsVisitor {
        type Value = RawFields<'a>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<RawFields<'a>, M::Error> {
            let mut members = RawFields::new();
            while let Some((name, value)) = map.next_entry()? {
                if let (index, Some(_)) = members.insert_full(name, value) {
                    return Err(M::Error::custom(format!(
                        "the field {} occurs twice",
                        quote_text(&members.keys()[index])
                    )));
                }
            }
            Ok(members)
        }
    }

    if !object.as_str().starts_with('{') {
        return Err(RowError::FieldsNotObject { json: object.as_str().into() });
    }
    serde_json::Deserializer::from_str(object.as_str())
        .deserialize_map(UniqueFieldsVisitor)
        .map_err(|error| RowError::InvalidValue(describe_parse_error(&error)))
}

/// Returns the parser's message without its position, which is relative to the row and not to the file.
pub fn describe_parse_error(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause).to_owned()
}

/// Returns the form in which a template compares field names.
pub fn normalize_name(name: &str) -> String {
    normalize_field_name(name).collect()
}

/// Returns a string without its quotes, an empty string for null, and JSON for other values.
pub fn to_cell_text(value: &RawValue) -> Cow<'_, str> {
    match value.get() {
        "null" => "".into(),
        json if json.starts_with('"') => serde_json::from_str(json).map_or(json.into(), Cow::Owned),
        json => json.into(),
    }
}

/// Returns a value's text in a form that is independent of the program that saved it.
pub fn to_canonical_text(value: &RawValue) -> String {
    let json = value.get();
    if json.starts_with(['{', '['])
        && let Ok(mut nested) = serde_json::from_str::<serde_json::Value>(json)
    {
        nested.sort_all_objects();
        // The parser rounds numbers wider than 64 bits, so their digits are appended to keep two such ids distinct.
        let long_numbers = json.split(|c: char| !c.is_ascii_digit()).filter(|digits| digits.len() > 18);
        return long_numbers.fold(nested.to_string(), |text, digits| text + digits);
    }
    let text = to_cell_text(value);
    let text = text.trim();
    // Data frames write the whole number 12 as 12.0.
    let text = text.strip_suffix(".0").filter(|integer| integer.parse::<i128>().is_ok()).unwrap_or(text);
    if text.is_ascii() && !text.contains('\r') {
        return text.into();
    }
    text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{A0}', " ").nfc().collect()
}

pub fn get_nesting_depth(value: &Json) -> usize {
    let mut depth = 0;
    let mut max_depth = 0;
    let mut in_string = false;
    let mut bytes = value.as_str().bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
        max_depth = max_depth.max(depth);
    }
    max_depth
}
