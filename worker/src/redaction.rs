//! Removes secrets from text that a server returned, in every encoding in which it may have echoed them.

use aho_corasick::{AhoCorasick, MatchKind};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use indexmap::IndexSet;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// Every character except those that RFC 3986 calls unreserved.
pub const URL_ESCAPE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Matches a fixed set of secrets. Expensive to build and cheap to reuse; for a single text, call [`redact_once`].
pub struct Redactor {
    patterns: Vec<String>,
    automaton: AhoCorasick,
}

impl Redactor {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        Self::from_patterns(secrets.into_iter().flat_map(list_encodings).collect())
    }

    fn from_patterns(patterns: IndexSet<String>) -> Self {
        let patterns = Vec::from_iter(patterns);
        let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&patterns);
        Self { automaton: automaton.expect("secrets are far below the automaton's size limit"), patterns }
    }

    /// Replaces each secret in `text` with `replacement`.
    pub fn redact_text(&self, text: String, replacement: &str) -> String {
        if !self.automaton.is_match(&text) {
            return text;
        }
        self.automaton.replace_all(&text, &vec![replacement; self.patterns.len()])
    }

    /// For `text` that was truncated: replaces a trailing prefix of a secret, if it has at least `min_length` bytes.
    pub fn redact_truncated_suffix(&self, text: &mut String, min_length: usize, replacement: &str) {
        // Truncation inside a multi-byte character leaves U+FFFD.
        text.truncate(text.strip_suffix(char::REPLACEMENT_CHARACTER).unwrap_or(text).len());
        let prefixes =
            self.patterns.iter().flat_map(|pattern| (min_length..pattern.len()).filter_map(|end| pattern.get(..end)));
        if let Some(length) = prefixes.filter(|prefix| text.ends_with(prefix)).map(str::len).max() {
            text.replace_range(text.len() - length.., replacement);
        }
    }
}

/// Replaces each of `secrets` in `text` with `replacement`. Builds an automaton only if `text` contains one.
pub fn redact_once<'a>(text: String, secrets: impl IntoIterator<Item = &'a str>, replacement: &str) -> String {
    let patterns: IndexSet<_> =
        secrets.into_iter().flat_map(list_encodings).filter(|pattern| text.contains(pattern)).collect();
    if patterns.is_empty() { text } else { Redactor::from_patterns(patterns).redact_text(text, replacement) }
}

/// Returns `secret` verbatim, and in its JSON, URL and base64 encodings.
fn list_encodings(secret: &str) -> Vec<String> {
    let escape_json = |text: &str| {
        let quoted = serde_json::Value::from(text).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    let json = escape_json(secret);
    let escape_code_units = |needs_escape: fn(u16) -> bool| -> String {
        let format_unit =
            |unit: u16| if needs_escape(unit) { format!("\\u{unit:04x}") } else { char::from(unit as u8).into() };
        json.encode_utf16().map(format_unit).collect()
    };
    let percent_encoded = utf8_percent_encode(secret, URL_ESCAPE_SET).to_string();
    let mut encodings = vec![
        secret.into(),
        escape_json(&json),
        json.replace('/', "\\/"),
        escape_code_units(|unit| unit > 127),
        escape_code_units(|unit| unit > 127 || b"<>&".contains(&(unit as u8))),
        percent_encoded.replace("%2F", "/"),
        url::form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
        STANDARD.encode(secret),
    ];
    // Inside a longer text, as in Basic authentication, the base64 depends on the secret's offset modulo 3, and its
    // first and last characters depend on the adjacent bytes.
    for (offset, skipped_count) in [(0, 0), (1, 2), (2, 3)] {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], secret.as_bytes()].concat());
        let invariant = &encoded[skipped_count..(offset + secret.len()) * 4 / 3];
        encodings.extend([invariant.into(), invariant.replace('+', "-").replace('/', "_")]);
    }
    encodings.extend([json, percent_encoded]);
    encodings
}
