//! Formats values for display. Templates call these as methods.

use askama::filters::{Escaper, Html};
use jiff::Timestamp;
use std::fmt::{self, Display, Write};
use std::time::Duration;
use turno_types::api;
use turno_types::id::TaskId;
use turno_types::text::escape_hidden;

/// The escaper of every template: escapes HTML, and characters that would hide or reorder text.
#[derive(Clone, Copy)]
pub struct HtmlEscaper;

impl Escaper for HtmlEscaper {
    fn write_escaped_str<W: Write>(&self, mut output: W, text: &str) -> fmt::Result {
        Html.write_escaped_str(&mut output, &escape_hidden_characters(text))
    }
}

/// Applies [`escape_hidden`] to everything but line breaks and tabs, which a page can show. CRLF becomes LF, as in HTML.
pub fn escape_hidden_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for segment in text.split_inclusive(['\n', '\t']) {
        let content = segment.strip_suffix("\r\n").or(segment.strip_suffix(['\n', '\t'])).unwrap_or(segment);
        escaped.push_str(&escape_hidden(content));
        if content.len() < segment.len() {
            escaped.extend(segment.chars().next_back());
        }
    }
    escaped
}

pub trait FormatText: Display {
    /// `rate_limit` as "rate limit".
    fn to_words(&self) -> String {
        self.to_string().replace('_', " ")
    }

    /// Capitalizes the first letter, since the services' messages start in lower case.
    fn to_sentence_case(&self) -> String {
        let mut text = self.to_string();
        text.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
        text
    }

    /// Formats an integer: 1234567 as "1,234,567".
    fn format_thousands(&self) -> String {
        let mut digits = self.to_string();
        (1..digits.len()).rev().skip(2).step_by(3).for_each(|index| digits.insert(index, ','));
        digits
    }

    /// Formats an integer with `noun`: "1 task", "2 tasks".
    fn format_count(&self, noun: &str) -> String {
        let number = self.format_thousands();
        format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
    }
}

impl<T: Display + ?Sized> FormatText for T {}

pub trait ToExcerpt {
    /// Returns the first 160 characters, on one line.
    fn to_excerpt(&self) -> String;
}

impl ToExcerpt for str {
    fn to_excerpt(&self) -> String {
        const MAX_CHARS: usize = 160;
        let mut chars = self.split_ascii_whitespace().flat_map(|word| [" ", word]).skip(1).flat_map(str::chars);
        let start: String = chars.by_ref().take(MAX_CHARS).collect();
        if chars.next().is_some() { start + "…" } else { start }
    }
}

pub trait FormatShort {
    fn format_short(&self) -> String;
}

impl FormatShort for Duration {
    fn format_short(&self) -> String {
        match self.as_secs_f64() {
            seconds @ ..0.00995 => format!("{:.1} ms", seconds * 1000.0),
            seconds @ ..0.9995 => format!("{:.0} ms", seconds * 1000.0),
            seconds @ ..9.95 => format!("{seconds:.1} s"),
            seconds @ ..90.0 => format!("{seconds:.0} s"),
            seconds @ ..5400.0 => format!("{:.0} min", seconds / 60.0),
            seconds @ ..172_800.0 => format!("{:.0} h", seconds / 3600.0),
            seconds => format!("{:.0} days", seconds / 86_400.0),
        }
    }
}

impl FormatShort for Timestamp {
    fn format_short(&self) -> String {
        let offset = self.duration_since(Timestamp::now());
        match (offset.as_secs(), offset.unsigned_abs().format_short()) {
            (-59..=0, _) => "just now".into(),
            (1.., span) => format!("in {span}"),
            (_, span) => format!("{span} ago"),
        }
    }
}

impl FormatShort for TaskId {
    /// Keeps the suffix, because consecutive ids share their prefix.
    fn format_short(&self) -> String {
        let id = self.to_string();
        format!("…{}", &id[id.rfind('_').unwrap_or_default().saturating_sub(6)..])
    }
}

pub trait TrialStatus {
    fn is_held_by_trial(&self) -> bool;
}

impl TrialStatus for api::Task {
    /// The API reports a held row as paused. A pause of the cluster, a tool or a batch sets `detail`, and a pause of
    /// the task advances `version`, so a held row that has received a command is still shown as paused.
    fn is_held_by_trial(&self) -> bool {
        self.reason == Some(api::Reason::Paused) && self.detail.is_none() && self.version == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_and_hidden_characters_are_escaped() {
        let mut escaped = String::new();
        HtmlEscaper.write_escaped_str(&mut escaped, "<b a=\"'\">\r\n\u{202e}&\t\r").unwrap();
        assert_eq!(escaped, "&#60;b a=&#34;&#39;&#34;&#62;\n\\u202e&#38;\t\\r");
    }

    #[test]
    fn numbers_are_grouped() {
        assert_eq!(
            [0, 999, 1000, 1_234_567].map(|number| number.format_thousands()),
            ["0", "999", "1,000", "1,234,567"]
        );
    }

    #[test]
    fn an_excerpt_is_one_short_line() {
        assert_eq!(" a\r\n\n b ".to_excerpt(), "a b");
        assert_eq!("é".repeat(161).to_excerpt(), "é".repeat(160) + "…");
    }
}
