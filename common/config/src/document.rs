//! The text of a configuration, and errors that point into it.

use super::ConfigError;
use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::de::{DeserializeOwned, IntoDeserializer};
use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Keys whose values an error may show. Any other is masked, since a misspelled key may hold a secret too.
const PUBLIC_KEYS: &str = "allow amqp_user approval approvers by ca_file cache_read cache_write cache_write_1h calls \
    concurrency content daily_budget data_dir description drain effect events expires idle_timeout input input_schema \
    lease limits listen max_concurrent max_cost max_tokens max_turns method model namespace not_submitter of once \
    output output_schema over per prompt rate_limit result role roles serial_by server summary system system_file \
    timeout tool tools total trace_url when";

/// Tables with user-defined keys. Their values are masked even under a key in [`PUBLIC_KEYS`].
const PRIVATE_TABLES: &[&str] = &["env", "form", "headers", "json", "query", "request"];

pub(crate) struct ConfigDocument<'a> {
    text: &'a str,
    file: &'a Path,
    root: DeValue<'a>,
}

/// The location of a key or an array item, which may be absent from the document.
#[derive(Clone)]
pub(crate) struct ConfigLocation<'a> {
    document: &'a ConfigDocument<'a>,
    value: Option<&'a DeValue<'a>>,
    /// The span of the value or, if it is absent, of its nearest existing ancestor.
    span: Range<usize>,
}

impl<'a> ConfigDocument<'a> {
    pub(crate) fn parse(text: &'a str, file: &'a Path) -> Result<Self, ConfigError> {
        let (root, errors) = DeTable::parse_recoverable(text);
        let document = Self { text, file, root: DeValue::Table(root.into_inner()) };
        match errors.iter().min_by_key(|error| error.span().map_or(usize::MAX, |span| span.start)) {
            Some(error) => {
                let span = error.span().unwrap_or_default();
                let has_typographic_characters =
                    text[document.find_line_span(&span)].contains(['“', '”', '‘', '’', '\u{a0}']);
                let remedy =
                    if has_typographic_characters { "; retype this line with plain quotes and spaces" } else { "" };
                Err(document.render_error(span, &format!("this is not valid TOML: {}{remedy}", error.message())))
            }
            None => Ok(document),
        }
    }

    pub(crate) fn deserialize<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        let table = Spanned::new(0..0, self.root.as_table().cloned().unwrap_or_default());
        T::deserialize(table.into_deserializer()).map_err(|error| {
            self.render_error(error.span().unwrap_or_default(), &reword_serde_message(error.message()))
        })
    }

    pub(crate) fn get_root(&self) -> ConfigLocation<'_> {
        ConfigLocation { document: self, value: Some(&self.root), span: 0..0 }
    }

    fn find_line_span(&self, span: &Range<usize>) -> Range<usize> {
        let offset = self.text.floor_char_boundary(span.start);
        let start = self.text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
        start..self.text[offset..].find('\n').map_or(self.text.len(), |length| offset + length)
    }

    fn render_error(&self, span: Range<usize>, message: &str) -> ConfigError {
        let line = self.find_line_span(&span);
        let masked_line = self.mask_line(line.clone());
        let to_line_offset = |offset: usize| masked_line.floor_char_boundary(offset.saturating_sub(line.start));
        let snippet = Snippet::source(&masked_line)
            .path(self.file.to_string_lossy())
            .line_start(self.text[..line.start].matches('\n').count() + 1)
            .annotation(AnnotationKind::Primary.span(to_line_offset(span.start)..to_line_offset(span.end)));
        let report = [Level::ERROR.no_name().primary_title(message).element(snippet)];
        ConfigError(Renderer::plain().render(&report))
    }

    /// Returns the line with `*` for each byte that may belong to a secret, including comments.
    fn mask_line(&self, line: Range<usize>) -> String {
        let text = &self.text[line.clone()];
        let mut public_spans = Vec::new();
        self.collect_public_spans(&self.root, false, false, &mut public_spans);
        // The parsed table has only the first span of a key, so the line's leading key is detected lexically.
        let key = text.find(|c: char| !c.is_ascii_alphanumeric() && !"_-.[ \t".contains(c)).unwrap_or(0);
        if text[key..].starts_with(']') || text[key..].starts_with("= ") {
            public_spans.push(line.start..line.start + key);
        }
        let is_visible = |offset, c| {
            " \t\"'=[]{},.#".contains(c) || public_spans.iter().any(|span| span.contains(&(line.start + offset)))
        };
        text.char_indices()
            .map(|(offset, c)| if is_visible(offset, c) { c.into() } else { "*".repeat(c.len_utf8()) })
            .collect()
    }

    fn collect_public_spans(&self, value: &DeValue, is_public: bool, is_private: bool, spans: &mut Vec<Range<usize>>) {
        let mut visit = |key: Option<&Spanned<_>>, child: &Spanned<DeValue>| {
            let name = key.map(|key: &Spanned<std::borrow::Cow<str>>| key.get_ref().as_ref());
            let is_private = is_private || name.is_some_and(|name| PRIVATE_TABLES.contains(&name));
            let is_public = name.map_or(is_public, |name| !is_private && PUBLIC_KEYS.split(' ').any(|key| key == name));
            let is_key = |span: &Range<usize>| self.text[span.end..].trim_start().starts_with(['=', '.', ']']);
            spans.extend(key.map(Spanned::span).filter(is_key));
            match child.get_ref() {
                DeValue::Table(_) | DeValue::Array(_) => {
                    self.collect_public_spans(child.get_ref(), is_public, is_private, spans)
                }
                // No secret is this short, and the value helps to identify a misspelled key.
                DeValue::Integer(_) | DeValue::Float(_) if child.span().len() <= 3 => spans.push(child.span()),
                _ => spans.extend(is_public.then(|| child.span())),
            }
        };
        value.as_table().into_iter().flatten().for_each(|(key, child)| visit(Some(key), child));
        value.as_array().into_iter().flatten().for_each(|child| visit(None, child));
    }
}

impl<'a> ConfigLocation<'a> {
    pub(crate) fn get_key(&self, key: &str) -> Self {
        self.locate_child(self.value.and_then(|value| value.get(key)))
    }

    pub(crate) fn get_item(&self, index: usize) -> Self {
        self.locate_child(self.value.and_then(|value| value.get(index)))
    }

    pub(crate) fn build_error(&self, message: impl Display) -> ConfigError {
        self.document.render_error(self.span.clone(), &message.to_string())
    }

    pub(crate) fn require_condition(&self, condition: bool, message: impl Display) -> Result<(), ConfigError> {
        if condition { Ok(()) } else { Err(self.build_error(message)) }
    }

    /// Returns every string at or under this location.
    pub(crate) fn list_strings(&self) -> Vec<(Self, &'a str)> {
        let children: Vec<_> = match self.value {
            Some(DeValue::String(text)) => return vec![(self.clone(), text)],
            Some(DeValue::Array(items)) => items.iter().collect(),
            Some(DeValue::Table(table)) => table.values().collect(),
            _ => Vec::new(),
        };
        children.into_iter().flat_map(|child| self.locate_child(Some(child)).list_strings()).collect()
    }

    fn locate_child(&self, child: Option<&'a Spanned<DeValue<'a>>>) -> Self {
        let span = child.map_or(self.span.clone(), Spanned::span);
        Self { document: self.document, value: child.map(Spanned::get_ref), span }
    }
}

/// Returns a message that `name` is not in `known_names`, with the most similar name as a suggestion.
pub(crate) fn describe_unknown_name<'a>(
    kind: &str,
    name: &str,
    known_names: impl IntoIterator<Item = &'a str>,
) -> String {
    let known_names: Vec<_> = known_names.into_iter().collect();
    let get_similarity =
        |other: &str| strsim::normalized_damerau_levenshtein(&name.to_lowercase(), &other.to_lowercase());
    let remedy = match known_names.iter().max_by(|a, b| get_similarity(a).total_cmp(&get_similarity(b))) {
        Some(nearest) if get_similarity(nearest) >= 0.6 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("use one of {}", known_names.join(", ")),
        None => "there are none here".into(),
    };
    format!("unknown {kind} `{name}`; {remedy}")
}

/// Rewrites a serde message, which names Rust types and quotes the value, a possible secret.
fn reword_serde_message(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match message.split([' ', ':']).take(2).collect::<Vec<_>>()[..] {
        ["unknown", "field"] => describe_unknown_name("key", quoted.next().unwrap_or_default(), quoted),
        ["unknown", "variant"] => describe_unknown_name("value", quoted.next().unwrap_or_default(), quoted),
        ["missing", "field"] => format!("`{}` is missing here; add it", quoted.next().unwrap_or_default()),
        ["invalid", "type" | "value" | "length"] => {
            let expected = match message.rsplit_once(", expected ").map_or("another value", |(_, expected)| expected) {
                "a string" | "path string" => "text in quotes",
                "a sequence" => "a list in [brackets]",
                "a boolean" => "true or false",
                "f64" => "a number",
                "i64" | "u64" | "u32" | "usize" => "a whole number",
                table if table == "a map" || table.starts_with("struct ") => "a table",
                other => other,
            };
            format!("this must be {expected}")
        }
        _ => message.into(),
    }
}
