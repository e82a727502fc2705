//! Converts a submission (one row, a list of rows or a file) into task drafts.
//!
//! The whole submission is validated before any draft is returned. All I/O is blocking, and the store is not accessed.

mod collector;
mod delimited;
mod error;
pub(crate) mod fields;
mod header;
mod identity;
mod json;
mod spool;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod text;
mod xlsx;

pub use error::ImportError;
pub use identity::compute_row_identity;
pub use spool::Spool;

use error::{RowError, format_name_list, quote_text};
use serde::{Deserialize, Serialize};
use std::fmt;
use turno_config::AgentConfig;
use turno_config::rules::find_field;
use turno_types::api;
use turno_types::json::Json;

pub const MAX_FILE_BYTES: u64 = 1 << 30;
pub const MAX_ROWS: u32 = 2_000_000;
pub const MAX_COLUMNS: usize = 4096;
/// Applies separately to a row's fields and to its prompt.
pub const MAX_ROW_BYTES: usize = 4 << 20;
pub const MAX_KEY_BYTES: usize = 1024;
pub const MAX_NESTING_DEPTH: usize = 64;
/// Applies to all prompts and fields together, which can far exceed the file size: a template, a header or a shared
/// string is repeated in every row.
pub const MAX_BATCH_BYTES: u64 = 4 << 30;
pub use xlsx::{MAX_SHARED_STRINGS_BYTES, MAX_UNPACKED_BYTES};

/// The field that is the prompt of an agent with no template.
pub(crate) const PROMPT_FIELD: &str = "prompt";

/// A task that is yet to be submitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskDraft {
    pub prompt: String,
    /// A compact JSON object.
    pub fields: Json,
    pub key: Option<String>,
    /// The row's number in its file or list. `None` for a single task.
    pub source_row: Option<u32>,
    /// The number of the earlier row that this one repeats exactly.
    pub duplicate_of_row: Option<u32>,
}

/// Validates `row`. The prompt is `row.prompt`, or else the agent's rendered template, or else the field `prompt`.
pub fn build_draft(agent: &AgentConfig, row: api::Row) -> Result<TaskDraft, ImportError> {
    let fields = row.fields.unwrap_or_default().to_compact();
    check_size("the row", fields.as_str().len(), MAX_ROW_BYTES)?;
    if fields::get_nesting_depth(&fields) > MAX_NESTING_DEPTH {
        return Err(ImportError::TooLarge(format!("the fields are nested more than {MAX_NESTING_DEPTH} deep")));
    }
    let members = fields::parse_fields(&fields)?;
    let prompt = match (row.prompt, &agent.prompt) {
        (Some(prompt), _) => prompt,
        (None, Some(template)) => {
            template.render_fields(&fields).map_err(|error| ImportError::InvalidInput(error.to_string()))?
        }
        (None, None) => {
            find_field(&members, PROMPT_FIELD).map(|value| fields::to_cell_text(value).into_owned()).ok_or_else(
                || ImportError::invalid_input("there is no prompt, and the agent has no `prompt` template to make one"),
            )?
        }
    };
    check_size("the prompt", prompt.len(), MAX_ROW_BYTES)?;
    if prompt.trim().is_empty() {
        return Err(ImportError::invalid_input("the prompt is empty"));
    }
    if let Some(key) = &row.key {
        check_size("the key", key.len(), MAX_KEY_BYTES)?;
        if key.trim().is_empty() {
            return Err(ImportError::invalid_input("the key is empty"));
        }
    }
    Ok(TaskDraft { prompt, fields, key: row.key, source_row: None, duplicate_of_row: None })
}

/// Returns the key of a row with these `fields` under `--key-column column`.
pub fn get_row_key(fields: &Json, column: &str) -> Option<String> {
    collector::extract_key(&fields::parse_fields(fields).ok()?, column).ok()
}

fn check_size(subject: &str, byte_count: usize, max_bytes: usize) -> Result<(), ImportError> {
    if byte_count > max_bytes { Err(ImportError::exceeds_size(subject, max_bytes as u64)) } else { Ok(()) }
}

/// Where a row starts, counted from 1.
#[derive(Clone, Copy, Debug)]
enum RowLocation {
    /// A line of a text file.
    Line(u32),
    /// A row of a spreadsheet, or an element of a list.
    Row(u32),
    /// A CSV record. The two numbers diverge after a multi-line cell.
    Both { line: u32, row: u32 },
}

impl RowLocation {
    fn get_row_number(self) -> u32 {
        let (Self::Line(row) | Self::Row(row) | Self::Both { row, .. }) = self;
        row
    }
}

impl fmt::Display for RowLocation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Both { line, row } if line != row => write!(f, "line {line} (row {row} in a spreadsheet)"),
            Self::Line(line) | Self::Both { line, .. } => write!(f, "line {line}"),
            Self::Row(row) => write!(f, "row {row}"),
        }
    }
}
