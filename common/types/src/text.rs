//! Escapes text from a user, a model or a tool, so that it cannot hide or reorder what is displayed.

use icu_properties::props::{
    BidiClass, CanonicalCombiningClass, DefaultIgnorableCodePoint, EmojiModifier, ExtendedPictographic,
    GeneralCategory, GeneralCategoryGroup, JoiningType,
};
use icu_properties::{CodePointMapData, CodePointSetData};
use std::borrow::Cow;
use std::error::Error;

/// Returns the message of the innermost error. Outer errors only say that a request failed, and may quote its URL.
pub fn describe_root_cause(error: &dyn Error) -> String {
    std::iter::successors(error.source(), |&cause| cause.source()).last().unwrap_or(error).to_string()
}

/// The flags of England, Scotland and Wales: the only emoji that contain tag characters.
const SUBDIVISION_FLAGS: [&str; 3] = [
    "\u{1f3f4}\u{e0067}\u{e0062}\u{e0065}\u{e006e}\u{e0067}\u{e007f}",
    "\u{1f3f4}\u{e0067}\u{e0062}\u{e0073}\u{e0063}\u{e0074}\u{e007f}",
    "\u{1f3f4}\u{e0067}\u{e0062}\u{e0077}\u{e006c}\u{e0073}\u{e007f}",
];

/// Returns `text` on one line, with each character escaped that could hide or reorder text.
///
/// Format characters are kept where a script or an emoji needs them. Escapes are JSON's, so compact JSON keeps its value.
pub fn escape_hidden(text: &str) -> Cow<'_, str> {
    if !text.chars().any(is_hidden) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len() + 16);
    let mut flag_end = 0;
    for (offset, c) in text.char_indices() {
        if let Some(flag) = SUBDIVISION_FLAGS.iter().find(|flag| text[offset..].starts_with(**flag)) {
            flag_end = offset + flag.len();
        }
        let is_kept =
            || offset < flag_end || is_required_in_context(&text[..offset], c, &text[offset + c.len_utf8()..]);
        match c {
            '\n' => escaped.push_str(r"\n"),
            '\r' => escaped.push_str(r"\r"),
            '\t' => escaped.push_str(r"\t"),
            c if !is_hidden(c) || is_kept() => escaped.push(c),
            c => escaped.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!(r"\u{unit:04x}"))),
        }
    }
    escaped.into()
}

/// Applies [`escape_hidden`] to each line of `text`. The caller must display these lines distinctly from its own.
///
/// A tab becomes four spaces, because its width in a terminal depends on its column.
pub fn escape_hidden_by_line(text: &str) -> impl Iterator<Item = Cow<'_, str>> {
    text.lines().map(|line| match line.contains('\t') {
        true => escape_hidden(&line.replace('\t', "    ")).into_owned().into(),
        false => escape_hidden(line),
    })
}

fn is_hidden(c: char) -> bool {
    if c.is_ascii() {
        return c.is_ascii_control();
    }
    match CodePointMapData::<GeneralCategory>::new().get(c) {
        // The hair space is too narrow to see, and the Ogham space mark looks like a minus sign.
        GeneralCategory::SpaceSeparator => matches!(c, '\u{200a}' | '\u{1680}'),
        category => {
            GeneralCategoryGroup::Other.union(GeneralCategoryGroup::Separator).contains(category)
                || CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(c)
        }
    }
}

/// Returns whether the format character `c`, between `before` and `after`, is part of an emoji or of a word's spelling.
fn is_required_in_context(before: &str, c: char, after: &str) -> bool {
    let previous = before.chars().next_back().unwrap_or(' ');
    let next = after.chars().next().unwrap_or(' ');
    let is_pictograph = |c| CodePointSetData::new::<ExtendedPictographic>().contains(c);
    let ends_emoji = |c| is_pictograph(c) || c == '\u{fe0f}' || CodePointSetData::new::<EmojiModifier>().contains(c);
    match c {
        // Variation selectors, after a pictograph or inside a keycap.
        '\u{fe0e}' | '\u{fe0f}' => is_pictograph(previous) || next == '\u{20e3}',
        '\u{200d}' if ends_emoji(previous) && is_pictograph(next) => true,
        // The zero-width non-joiner and joiner.
        '\u{200c}' | '\u{200d}' => can_join(previous),
        // Right-to-left marks change no order next to a right-to-left letter.
        '\u{200f}' | '\u{61c}' => is_right_to_left_letter(previous) || is_right_to_left_letter(next),
        _ => false,
    }
}

/// Returns whether `c` is a letter or vowel mark of a cursive script such as Arabic, or an Indic virama.
fn can_join(c: char) -> bool {
    const ARABIC_VOWEL_MARKS: std::ops::RangeInclusive<char> = '\u{64b}'..='\u{655}';
    let joining_type = CodePointMapData::<JoiningType>::new().get(c);
    [JoiningType::DualJoining, JoiningType::RightJoining, JoiningType::LeftJoining].contains(&joining_type)
        || ARABIC_VOWEL_MARKS.contains(&c)
        || CodePointMapData::<CanonicalCombiningClass>::new().get(c) == CanonicalCombiningClass::Virama
}

fn is_right_to_left_letter(c: char) -> bool {
    let class = CodePointMapData::<BidiClass>::new().get(c);
    c.is_alphabetic() && [BidiClass::RightToLeft, BidiClass::ArabicLetter].contains(&class)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_text_is_unchanged() {
        for text in ["899 € \\ \"net\"", "Zoë, Zoe\u{308}", "注文", "שלום", "नमस्ते", "👍🏽", "⚠\u{fe0f}"]
        {
            assert_eq!(escape_hidden(text), text);
        }
    }

    #[test]
    fn spaces_and_required_format_characters_are_kept() {
        for text in [
            "49,90\u{a0}€, 1\u{202f}000\u{3000}円",
            "👨\u{200d}👩\u{200d}👧 👩🏽\u{200d}💻 🏳\u{fe0f}\u{200d}🌈 1\u{fe0f}\u{20e3}",
            "می\u{200c}خواهم\u{200f}",
            "क्\u{200d}ष",
            SUBDIVISION_FLAGS[1],
        ] {
            assert_eq!(escape_hidden(text), text);
        }
        assert_eq!(escape_hidden_by_line("a\tb").collect::<Vec<_>>(), ["a    b"]);
    }

    #[test]
    fn hidden_characters_are_escaped() {
        for (text, escaped) in [
            ("a\r\n\tb", r"a\r\n\tb"),
            ("\x1b[2J\x7f\u{9b}", r"\u001b[2J\u007f\u009b"),
            ("\u{202e}\u{2066}\u{61c}", r"\u202e\u2066\u061c"),
            ("\u{200b}\u{ad}\u{3164}\u{34f}", r"\u200b\u00ad\u3164\u034f"),
            ("\u{200a}\u{2028}", r"\u200a\u2028"),
            ("pay\u{200c}pal\u{200d}", r"pay\u200cpal\u200d"),
            ("10\u{200f}-\u{200f}20", r"10\u200f-\u200f20"),
            ("👩\u{200d}x", r"👩\u200dx"),
            ("\u{1f3f4}\u{e0067}\u{e007f}", r"🏴\udb40\udc67\udb40\udc7f"),
            ("ی\u{200c}\u{200c}", "ی\u{200c}\\u200c"),
            ("\u{e0041}", r"\udb40\udc41"),
            ("1\u{fe0f}", r"1\ufe0f"),
        ] {
            assert_eq!(escape_hidden(text), escaped);
        }
    }

    #[test]
    fn json_keeps_its_value() {
        let sample: String = (char::MIN..=char::MAX).step_by(7).collect();
        let json = serde_json::to_string(&sample).unwrap();
        assert_eq!(serde_json::from_str::<String>(&escape_hidden(&json)).unwrap(), sample);
    }

    #[test]
    fn only_a_line_feed_ends_a_line() {
        assert_eq!(escape_hidden_by_line("a\r\nb\rc\u{85}\n").collect::<Vec<_>>(), ["a", r"b\rc\u0085"]);
    }
}
