//! Canonical forms, so that two spellings of one value compare equal.

use super::exact_json::ExactJson;
use super::number;
use serde_json::value::RawValue;
use turno_types::digest::Digest;
use turno_types::json::Json;

/// Returns a digest of `json` that ignores white space, key order, escapes and the spelling of numbers.
pub fn digest_canonical_json(json: &Json) -> Digest {
    let canonical = ExactJson::parse(json.as_str())
        .map_or_else(|_| json.clone(), |json| Json::from_value(&canonicalize_json(json)));
    Digest::from_parts(&[canonical.as_str().as_bytes()])
}

fn canonicalize_json(json: ExactJson) -> ExactJson {
    map_leaves(json, &|leaf| match leaf {
        ExactJson::Number(digits) => parse_number(digits.get()).unwrap_or(ExactJson::Number(digits)),
        other => other,
    })
}

/// Trims every string and converts a numeric one to its number, because receivers coerce `" 0101"` to 101.
pub(super) fn normalize_key(json: ExactJson) -> ExactJson {
    map_leaves(json, &|leaf| match leaf {
        ExactJson::String(text) => parse_numeric_string(text.trim()).unwrap_or_else(|| text.trim().into()),
        other => other,
    })
}

/// A hexadecimal id such as `12e345` stays a string, since no receiver stores a number of that magnitude.
fn parse_numeric_string(text: &str) -> Option<ExactJson> {
    parse_number(text).filter(|_| !text.contains(['e', 'E']) || number::parse_decimal(text).is_ok())
}

fn parse_number(text: &str) -> Option<ExactJson> {
    RawValue::from_string(number::format_number(&number::parse_number(text)?)?).ok().map(ExactJson::Number)
}

/// Also sorts the keys of every map.
fn map_leaves(json: ExactJson, convert: &impl Fn(ExactJson) -> ExactJson) -> ExactJson {
    match json {
        ExactJson::Array(items) => ExactJson::Array(items.into_iter().map(|item| map_leaves(item, convert)).collect()),
        ExactJson::Object(mut members) => {
            members.sort_keys();
            ExactJson::Object(members.into_iter().map(|(name, member)| (name, map_leaves(member, convert))).collect())
        }
        leaf => convert(leaf),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::{Rule, Scope};

    #[test]
    fn equal_json_values_have_one_digest() {
        let digest = |text: &str| digest_canonical_json(&text.parse().unwrap());
        assert_eq!(digest(r#"{"a": [1.50, "é"], "b": null}"#), digest(r#"{"b":null,"a":[15e-1,"\u00e9"]}"#));
        assert_ne!(digest("123456789012345678901234567890123"), digest("123456789012345678901234567890124"));
        assert_ne!(digest(r#""1""#), digest("1"));
    }

    #[test]
    fn spacing_and_numeric_spelling_do_not_change_a_key() {
        let get_key =
            |source: &str| source.parse::<Rule>().unwrap().evaluate_normalized_key(&Scope::new_example("{}")).unwrap();
        for source in ["101", "'101'", "'0101'", "'101.0'", "' 101'", "'+101'", "'1.01e2'", "'101\u{a0}'"] {
            assert_eq!(get_key(source), "101", "{source}");
        }
        assert_eq!(get_key("[' a ', '07']"), get_key("['a', 7]"));
        assert_ne!(get_key("'A-1'"), get_key("'a-1'"));
        assert_ne!(get_key("'12e345'"), get_key("'12E345'"));
        assert_eq!(get_key("'A-01'"), "A-01");
    }
}
