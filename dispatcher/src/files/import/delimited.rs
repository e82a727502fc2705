//! CSV and TSV.

use super::collector::RowCollector;
use super::fields::normalize_name;
use super::header::LeadingRows;
use super::table::{self, TableRow};
use super::text::{TextReader, TextSource};
use super::{ImportError, MAX_COLUMNS, MAX_ROW_BYTES, RowError, RowLocation};
use crate::files::export;
use csv_core::ReadFieldResult;
use std::io::BufRead;

const DELIMITERS: &[u8] = b",;\t|";
/// This byte never occurs in UTF-8, so as a delimiter it makes each line one cell.
const NO_DELIMITER: u8 = 0xFF;

pub fn read_rows(source: &TextSource, prefix: &[u8], collector: &mut RowCollector) -> Result<(), ImportError> {
    let Some((delimiter, leading_rows)) = detect_delimiter(source, prefix, &collector.list_required_columns())? else {
        return Ok(());
    };
    let header = leading_rows.get_header();
    if header.cells.iter().any(|name| name.contains('\0')) {
        return Err(ImportError::invalid_input(
            "the file is not text in a known encoding; save it as UTF-8 CSV or as XLSX",
        ));
    }
    // A single column has no delimiter, so a comma is part of the text.
    let delimiter = if header.cells.len() == 1 { NO_DELIMITER } else { delimiter };

    // Every row may end in delimiters that the header lacks.
    let padded_width =
        leading_rows.get_data_rows().iter().map(|row| row.cells.len()).min().unwrap_or(0).max(header.cells.len());
    let is_results = export::is_results_header(&header.cells);
    let mut header = header.clone();
    if is_results {
        header.cells.iter_mut().for_each(export::unescape_formula);
    }
    let required_names: Vec<_> = collector.list_required_columns().into_iter().map(normalize_name).collect();
    let last_required_index =
        header.cells.iter().rposition(|name| required_names.contains(&normalize_name(name))).unwrap_or(0);
    let rows = RecordReader::new(source.open_reader()?, delimiter).map(|record| {
        let mut record = record?;
        let actual = record.cells.len();
        let expected = header.cells.len();
        // Extra empty cells are padding, unless as many unquoted delimiters explain them just as well: that is, if
        // shifting the cells back would still fill the last column that the prompt or the key needs.
        let may_be_shifted =
            actual > padded_width && record.get_used_width() > last_required_index + (actual - padded_width);
        if may_be_shifted || record.get_used_width() > expected || actual < header.get_used_width() {
            record.error.get_or_insert(RowError::CellCountMismatch { actual, expected });
        }
        if is_results {
            record.cells.iter_mut().for_each(export::unescape_formula);
        }
        Ok(record)
    });
    table::read_rows(&header, rows, collector)
}

/// Returns the delimiter under which the header names the most `required_columns`, or `None` for an empty file.
///
/// A tie goes to the delimiter that splits the header at all, then gives the most rows the header's cell count, then
/// gives the most columns, then comes first in [`DELIMITERS`].
fn detect_delimiter(
    source: &TextSource,
    prefix: &[u8],
    required_columns: &[&str],
) -> Result<Option<(u8, LeadingRows)>, ImportError> {
    let mut candidates = Vec::new();
    let mut last_error = None;
    for &delimiter in parse_declared_delimiter(prefix).map_or(DELIMITERS, std::slice::from_ref) {
        match LeadingRows::detect_header(RecordReader::new(source.open_reader()?, delimiter), required_columns) {
            Ok(Some(leading_rows)) => candidates.push((delimiter, leading_rows)),
            Ok(None) => return Ok(None),
            Err(error) => last_error = Some(error),
        }
    }
    // Reversed, because `max_by_key` returns the last of equal elements.
    let best = candidates.into_iter().rev().max_by_key(|(_, leading_rows)| {
        let column_count = leading_rows.get_header().cells.len();
        let aligned_row_count =
            leading_rows.get_data_rows().iter().filter(|row| row.cells.len() == column_count).count();
        (leading_rows.match_count, column_count > 1, aligned_row_count, column_count)
    });
    match last_error {
        Some(error) if best.as_ref().is_none_or(|(_, leading_rows)| leading_rows.match_count == 0) => Err(error),
        _ => Ok(best),
    }
}

/// Returns the delimiter from a first line such as `sep=;`, which is Excel's convention.
fn parse_declared_delimiter(prefix: &[u8]) -> Option<&u8> {
    match prefix.strip_prefix(b"\"").unwrap_or(prefix) {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', delimiter, b'\n' | b'"', ..] => Some(delimiter),
        _ => None,
    }
}

/// Reads cell by cell and keeps each cell's raw text, because the parser accepts an unclosed quote and silently merges
/// the following rows into the cell.
struct RecordReader<'a> {
    reader: TextReader<'a>,
    parser: csv_core::Reader,
    delimiter: u8,
    /// Lines so far that a spreadsheet does not count as rows: line breaks inside cells, and a `sep=` line.
    uncounted_line_count: u32,
    raw: Vec<u8>,
    unquoted: Vec<u8>,
}

impl<'a> RecordReader<'a> {
    fn new(reader: TextReader<'a>, delimiter: u8) -> Self {
        let parser = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
        Self { reader, parser, delimiter, uncounted_line_count: 0, raw: Vec::new(), unquoted: Vec::new() }
    }

    fn read_record(&mut self) -> Result<Option<TableRow>, ImportError> {
        if self.reader.get_line_number() == 1 && parse_declared_delimiter(self.reader.fill_buf()?).is_some() {
            self.reader.skip_until(b'\n')?;
            // Excel does not show this line.
            self.uncounted_line_count = 1;
        }
        if self.reader.skip_and_peek(|byte| matches!(byte, b'\n' | b' '))?.is_none() {
            return Ok(None);
        }
        let line = self.reader.get_line_number();
        let location = RowLocation::Both { line, row: line - self.uncounted_line_count };
        let mut record = TableRow { location, cells: Vec::new(), error: None };
        self.raw.clear();
        while !self.read_cell(&mut record)? {
            if record.cells.len() == MAX_COLUMNS {
                return Err(ImportError::too_many_columns(location));
            }
        }
        Ok(Some(record))
    }

    /// Appends a cell to `record`. Returns true if it is the record's last cell.
    fn read_cell(&mut self, record: &mut TableRow) -> Result<bool, ImportError> {
        // Spaces are allowed between a delimiter and an opening quote.
        self.reader.skip_and_peek(|byte| byte == b' ')?;
        let start = self.raw.len();
        self.unquoted.clear();
        let mut buffer = [0; 512];
        let (is_last, is_terminated) = loop {
            let input = self.reader.fill_buf()?;
            let (result, read_bytes, written_bytes) = self.parser.read_field(input, &mut buffer);
            self.raw.extend(&input[..read_bytes]);
            self.unquoted.extend(&buffer[..written_bytes]);
            self.reader.consume(read_bytes);
            if self.raw.len() > MAX_ROW_BYTES {
                let hint = if self.raw.get(start) == Some(&b'"') { ", where a quote may be left open," } else { "" };
                return Err(ImportError::exceeds_size(format_args!("{}{hint}", record.location), MAX_ROW_BYTES as u64));
            }
            match result {
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
                ReadFieldResult::Field { record_end } => break (record_end, read_bytes > 0),
                ReadFieldResult::End => break (true, false),
            }
        };

        let raw = String::from_utf8_lossy(&self.raw[start..self.raw.len() - usize::from(is_terminated)]);
        let line_break_count = raw.matches('\n').count();
        self.uncounted_line_count += line_break_count as u32;
        let cell = match raw.trim_end_matches(' ').strip_prefix('"') {
            Some(rest) if is_closed(rest) => String::from_utf8_lossy(&self.unquoted),
            Some(rest) if line_break_count > 0 || !rest.contains('"') || raw.as_bytes().contains(&self.delimiter) => {
                record.error.get_or_insert(RowError::UnclosedQuote);
                raw
            }
            // Unquoted, or text that starts with a quotation and contains no delimiter or line break.
            _ => raw,
        };
        record.cells.push(cell.into_owned());
        Ok(is_last)
    }
}

/// Whether the text after an opening quote ends with the closing one, and has every other quote doubled.
fn is_closed(rest: &str) -> bool {
    rest.strip_suffix('"').is_some_and(|inner| inner.split("\"\"").all(|part| !part.contains('"')))
}

/// Whether `record` is empty, or is the Markdown code fence around a pasted table.
fn is_filler(record: &TableRow) -> bool {
    record.get_used_width() == 0
        || matches!(&record.cells[..], [line] if ["```", "```csv", "```tsv"].contains(&line.as_str()))
}

impl Iterator for RecordReader<'_> {
    type Item = Result<TableRow, ImportError>;

    fn next(&mut self) -> Option<Self::Item> {
        std::iter::from_fn(|| self.read_record().transpose())
            .find(|record| !matches!(record, Ok(record) if is_filler(record)))
    }
}
