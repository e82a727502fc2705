//! The errors of an import, and the formatting of submitted text in their messages.

use super::{MAX_COLUMNS, RowLocation};
use std::{fmt, io};

const MAX_QUOTED_CHARS: usize = 60;
const MAX_LISTED_NAMES: usize = 50;

/// Why a submission was rejected.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    /// The submitter can fix the input. The message may have several lines.
    #[error("{0}")]
    InvalidInput(String),
    #[error("{0}")]
    TooLarge(String),
    /// A failure on the dispatcher's host, not in the input.
    #[error("cannot use a temporary file: {0}")]
    Io(io::Error),
}

impl ImportError {
    pub(super) fn invalid_input(message: impl Into<String>) -> Self {
        Self::InvalidInput(message.into())
    }

    pub(super) fn exceeds_size(subject: impl fmt::Display, max_bytes: u64) -> Self {
        let (amount, unit) = match max_bytes {
            0x4000_0000.. => (max_bytes >> 30, "GiB"),
            0x10_0000.. => (max_bytes >> 20, "MiB"),
            _ => (max_bytes, "bytes"),
        };
        Self::TooLarge(format!("{subject} is larger than the limit of {amount} {unit}"))
    }

    pub(super) fn too_many_columns(location: RowLocation) -> Self {
        Self::TooLarge(format!("{location} exceeds the limit of {MAX_COLUMNS} columns"))
    }
}

impl From<io::Error> for ImportError {
    /// Unwraps an `ImportError` that a `Read` implementation had to wrap in an `io::Error`.
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

/// Why one row is invalid.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RowError {
    #[error("not JSON: {0}")]
    InvalidJson(String),
    /// Well-formed JSON that cannot be deserialized, such as an object with a duplicate name.
    #[error("{0}")]
    InvalidValue(String),
    #[error("the fields must be a JSON object, not {}", quote_text(.json))]
    FieldsNotObject { json: String },
    #[error("the key {} is missing", quote_text(.column))]
    MissingKey { column: String },
    #[error("the key {} is neither text nor a number", quote_text(.key))]
    NonScalarKey { key: String },
    #[error("a spreadsheet has rounded the key to {}; export it again, as text", quote_text(.key))]
    RoundedKey { key: String },
    #[error(
        "column {column} holds {value} as a number, of which a spreadsheet keeps only 15 digits; export it as text"
    )]
    RoundedNumber { column: String, value: f64 },
    #[error("a quote opens a cell and is not closed at its end; a quote inside a cell is written twice")]
    UnclosedQuote,
    #[error(
        "{actual} {}, but the header has {expected}; text with {} in it needs quotes",
        if *.actual == 1 { "cell" } else { "cells" },
        if .actual > .expected { "the delimiter" } else { "a line break" }
    )]
    CellCountMismatch { actual: usize, expected: usize },
    #[error("this row or one above it may be the header; put an empty row between a title and the table")]
    AmbiguousHeader,
    #[error("this looks like a row of totals; remove it")]
    TotalsRow,
    #[error("every column that the prompt reads is empty; fill in the row, or remove it")]
    EmptyPromptColumns,
}

impl From<RowError> for ImportError {
    fn from(error: RowError) -> Self {
        Self::InvalidInput(error.to_string())
    }
}

/// Returns `text` in quotes, with control characters escaped, truncated to [`MAX_QUOTED_CHARS`].
pub fn quote_text(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Returns the first [`MAX_LISTED_NAMES`] of `names`, quoted, and the count of the rest.
pub fn format_name_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let quoted_names: Vec<_> = names.by_ref().take(MAX_LISTED_NAMES).map(|name| quote_text(name.as_ref())).collect();
    let list = quoted_names.join(", ");
    match names.count() {
        0 => list,
        remaining_count => format!("{list} and {remaining_count} more"),
    }
}
