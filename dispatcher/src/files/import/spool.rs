//! A validated submission, kept in a temporary file until it is staged.

use super::collector::RowCollector;
use super::text::TextSource;
use super::{ImportError, MAX_FILE_BYTES, RowLocation, TaskDraft, delimited, json, xlsx};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use tempfile::SpooledTempFile;
use turno_config::AgentConfig;
use turno_types::api;
use turno_types::digest::Digest;

const CHUNK_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Spool {
    /// At least 1. Excludes duplicates.
    pub row_count: u32,
    /// Keyed rows that repeat an earlier row. Their drafts have `duplicate_of_row` set.
    pub duplicate_count: u32,
    /// In the file's order, or as first seen.
    pub columns: Vec<String>,
    /// A digest of the rows' content. It is independent of the format, the order of rows and columns, the template and
    /// the key column.
    pub digest: Digest,
    /// Whether any row has a key.
    pub has_keys: bool,
    /// False for a list of rows in a request body.
    pub is_file: bool,
    /// The drafts, as JSON Lines.
    pub(super) drafts: BufReader<SpooledTempFile>,
}

impl Spool {
    /// Reads all of `file`, regardless of its cursor. The format is detected from the content; `filename` is only a
    /// hint.
    pub fn from_file(
        mut file: File,
        filename: Option<&str>,
        agent: &AgentConfig,
        key_column: Option<&str>,
    ) -> Result<Self, ImportError> {
        if file.metadata()?.len() > MAX_FILE_BYTES {
            return Err(ImportError::exceeds_size("the file", MAX_FILE_BYTES));
        }
        let mut magic = Vec::new();
        file.rewind()?;
        (&file).take(4).read_to_end(&mut magic)?;
        let extension = filename.and_then(|name| Path::new(name).extension()?.to_str()).map(str::to_lowercase);

        let mut collector = RowCollector::new(agent, key_column);
        match &magic[..] {
            b"PK\x03\x04" => xlsx::read_rows(&file, &mut collector)?,
            b"\xD0\xCF\x11\xE0" => {
                return Err(ImportError::invalid_input(
                    "the file is an old .xls workbook, or has a password; save it as .xlsx with none, or as CSV",
                ));
            }
            _ => {
                let source = TextSource::new(&file)?;
                let prefix = source.read_prefix()?;
                match extension.as_deref() {
                    Some("json" | "jsonl" | "ndjson") => json::read_rows(&source, &prefix, &mut collector)?,
                    _ if json::has_json_prefix(&prefix) => json::read_rows(&source, &prefix, &mut collector)?,
                    _ => delimited::read_rows(&source, &prefix, &mut collector)?,
                }
            }
        }
        collector.into_spool(true)
    }

    pub fn from_rows(rows: Vec<api::Row>, agent: &AgentConfig) -> Result<Self, ImportError> {
        let mut collector = RowCollector::new(agent, None);
        for (number, row) in (1..).zip(rows) {
            collector.add_row(RowLocation::Row(number), Ok(row))?;
        }
        collector.into_spool(false)
    }

    /// Returns the next drafts in order: at most `max_count`, and about 1 MiB. Empty at the end.
    pub fn next_chunk(&mut self, max_count: usize) -> io::Result<Vec<TaskDraft>> {
        let mut chunk = Vec::new();
        let mut byte_count = 0;
        let mut line = String::new();
        while chunk.len() < max_count && byte_count < CHUNK_BYTES && self.drafts.read_line(&mut line)? > 0 {
            chunk.push(serde_json::from_str(&line)?);
            byte_count += line.len();
            line.clear();
        }
        Ok(chunk)
    }

    pub fn rewind(&mut self) -> io::Result<()> {
        self.drafts.rewind()
    }
}
