//! Aligns and wraps text for the width of the terminal.

use super::format_dim;
use console::{Alignment, Term, measure_text_width, pad_str, truncate_str};
use std::fmt;
use turno_types::text::{escape_hidden, escape_hidden_by_line};

/// Returns the terminal's width, from stderr if stdout is a pipe.
fn get_terminal_width() -> Option<usize> {
    let (_, columns) = Term::stdout().size_checked().or_else(|| Term::stderr().size_checked())?;
    Some(columns.into())
}

/// Escapes and wraps `text`. If the terminal wrapped it, a long value could reach the left margin and imitate a line of
/// the CLI's own.
pub fn wrap_with_indent(first_indent: &str, subsequent_indent: &str, text: &str) -> String {
    let text = escape_hidden(text);
    let Some(columns) = get_terminal_width() else { return format!("{first_indent}{text}") };
    let options = textwrap::Options::new(
        columns.max(measure_text_width(first_indent).max(measure_text_width(subsequent_indent)) + 8),
    )
    .word_splitter(textwrap::WordSplitter::NoHyphenation)
    .initial_indent(first_indent)
    .subsequent_indent(subsequent_indent);
    textwrap::fill(&text, options)
}

/// Wraps the next chunk of untrusted `text`, starting at `column`, and prefixes each terminal line with a bar.
pub fn wrap_streamed_text(column: &mut usize, text: &str) -> String {
    let mut output = String::new();
    let max_width = get_terminal_width().map_or(usize::MAX, |columns| columns.max(8));
    for line in text.split_inclusive('\n') {
        let words = escape_hidden(line.trim_end_matches('\n'));
        for word in words.split_inclusive(' ').flat_map(|word| split_word(word, max_width - 2)) {
            if *column + measure_text_width(&word) > max_width {
                output.push('\n');
                *column = 0;
            }
            if *column == 0 {
                output += &format_dim("│ ");
                *column = 2;
            }
            output += &word;
            *column += measure_text_width(&word);
        }
        if line.ends_with('\n') {
            output += &if std::mem::take(column) == 0 { format_dim("│") + "\n" } else { "\n".into() };
        }
    }
    output
}

/// Splits `word` and its trailing space into parts no wider than `width`.
fn split_word(word: &str, width: usize) -> Vec<String> {
    let word = textwrap::core::Word::from(word);
    let parts = word.break_apart(width - 1).map(|part| [part.word, part.whitespace].concat());
    if word.is_empty() { vec![word.whitespace.into()] } else { parts.collect() }
}

/// Truncates an already escaped `line` to the width of the terminal.
pub fn truncate_to_terminal(line: &str) -> String {
    match get_terminal_width() {
        Some(columns) if measure_text_width(line) > columns => truncate_str(line, columns, "…").into(),
        _ => line.into(),
    }
}

/// A title, followed by rows of a label and a value that wraps within its column.
pub struct DetailView {
    lines: Vec<String>,
}

impl DetailView {
    const LABEL_WIDTH: usize = 10;

    pub fn new(title: impl fmt::Display) -> Self {
        Self { lines: vec![title.to_string()] }
    }

    /// Adds a `value` that is already escaped, and may contain colour codes.
    pub fn add_styled_row(&mut self, label: &str, value: impl fmt::Display) -> &mut Self {
        self.lines.push(format!("{}{value}", Self::format_margin(label)));
        self
    }

    pub fn add_row(&mut self, label: &str, text: &str) -> &mut Self {
        self.add_keyed_row(label, "", text)
    }

    pub fn add_optional_row(&mut self, label: &str, text: Option<impl fmt::Display>) -> &mut Self {
        match text {
            Some(text) => self.add_row(label, &text.to_string()),
            None => self,
        }
    }

    /// Adds `text` after `key`. The caller must escape `key`.
    pub fn add_keyed_row(&mut self, label: &str, key: &str, text: &str) -> &mut Self {
        let first_indent = Self::format_margin(label) + key;
        self.lines.push(wrap_with_indent(&first_indent, &" ".repeat(measure_text_width(&first_indent)), text));
        self
    }

    /// Adds untrusted `text` after `key`, with a bar before each line.
    pub fn add_quoted_row(&mut self, label: &str, key: &str, text: &str) -> &mut Self {
        let margin = Self::format_margin(label) + key;
        let bar = format_dim("│ ");
        let subsequent_indent = " ".repeat(measure_text_width(&margin)) + &bar;
        let mut first_indent = Some(margin + &bar);
        self.lines.extend(escape_hidden_by_line(text).map(|line| {
            wrap_with_indent(first_indent.take().as_ref().unwrap_or(&subsequent_indent), &subsequent_indent, &line)
        }));
        self
    }

    fn format_margin(label: &str) -> String {
        format!("  {}", pad_str(&format_dim(label), Self::LABEL_WIDTH, Alignment::Left, None))
    }
}

impl fmt::Display for DetailView {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.lines.join("\n"))
    }
}

/// A table that is printed page by page. Columns widen as needed, and never shrink.
pub struct Table<const N: usize> {
    heading: Option<[&'static str; N]>,
    widths: [usize; N],
}

impl<const N: usize> Table<N> {
    pub fn new(heading: [&'static str; N]) -> Self {
        Self { heading: Some(heading), widths: heading.map(str::len) }
    }

    /// The caller must escape the cells.
    pub fn format_page(&mut self, rows: impl IntoIterator<Item = [String; N]>) -> String {
        let rows: Vec<_> = self.heading.take().map(|heading| heading.map(format_dim)).into_iter().chain(rows).collect();
        for row in &rows {
            self.widths = std::array::from_fn(|column| self.widths[column].max(measure_text_width(&row[column])));
        }
        let format_line = |row: &[String; N]| {
            let cells = row.iter().zip(self.widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
            truncate_to_terminal(cells.collect::<Vec<_>>().join("  ").trim_end())
        };
        super::join_items(rows.iter().map(format_line), "\n")
    }
}
