//! JSON Lines and JSON arrays. An object is a row's fields, and a string is its prompt.

use super::collector::RowCollector;
use super::text::{TextReader, TextSource};
use super::{ImportError, MAX_ROW_BYTES, RowError, RowLocation, fields};
use serde::Deserialize;
use std::borrow::Cow;
use std::io::{self, BufRead, Read};
use turno_types::api;
use turno_types::json::{Json, replace_lone_surrogates};

/// Checks two tokens, because a table's title may also start with a bracket.
pub fn has_json_prefix(prefix: &[u8]) -> bool {
    let mut tokens = prefix.iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!((tokens.next(), tokens.next()), (Some(b'{'), Some(b'"' | b'}')) | (Some(b'['), Some(b'{' | b'"' | b']')))
}

pub fn read_rows(source: &TextSource, prefix: &[u8], collector: &mut RowCollector) -> Result<(), ImportError> {
    let mut reader = source.open_reader()?;
    let first_line = prefix.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    match first_line.trim_ascii_end() {
        [b'[', ..] => read_array(&mut reader, collector),
        // Indented objects, one after another, as jq writes them.
        [.., b'{' | b'['] if prefix.contains(&b'\n') => {
            while peek_token(&mut reader)?.is_some() {
                read_value(&mut reader, collector)?;
            }
            Ok(())
        }
        _ => read_lines(&mut reader, collector),
    }
}

fn read_lines(reader: &mut TextReader, collector: &mut RowCollector) -> Result<(), ImportError> {
    let mut line = Vec::new();
    while peek_token(reader)?.is_some() {
        let location = RowLocation::Line(reader.get_line_number());
        line.clear();
        if reader.take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut line)? > MAX_ROW_BYTES {
            return Err(ImportError::exceeds_size(location, MAX_ROW_BYTES as u64));
        }
        let value = serde_json::from_slice(line.trim_ascii_end());
        let value = value.map_err(|error| RowError::InvalidJson(fields::describe_parse_error(&error)));
        collector.add_row(location, value.and_then(parse_row))?;
    }
    Ok(())
}

fn read_array(reader: &mut TextReader, collector: &mut RowCollector) -> Result<(), ImportError> {
    let report_syntax_error = |reader: &TextReader, cause| {
        Err(ImportError::InvalidInput(format!("line {}: not JSON: {cause}", reader.get_line_number())))
    };
    peek_token(reader)?;
    reader.consume(1);
    while peek_token(reader)?.is_some_and(|token| token != b']') {
        read_value(reader, collector)?;
        match peek_token(reader)? {
            Some(b',') => reader.consume(1),
            Some(b']') | None => {}
            Some(_) => return report_syntax_error(reader, "expected `,` or `]`"),
        }
    }
    if peek_token(reader)?.is_none() {
        return report_syntax_error(reader, "the file ends before the array's `]`");
    }
    reader.consume(1);
    match peek_token(reader)? {
        Some(_) => report_syntax_error(reader, "there is more after the array's `]`"),
        None => Ok(()),
    }
}

/// Reads a value that may span lines. A syntax error ends the import, because the next value's start is unknown.
fn read_value(reader: &mut TextReader, collector: &mut RowCollector) -> Result<(), ImportError> {
    let start_line = reader.get_line_number();
    // After any other type of value, the parser would consume one byte too many.
    if !matches!(peek_token(reader)?, Some(b'{' | b'"')) {
        return Err(ImportError::InvalidInput(format!("line {start_line}: expected a JSON object")));
    }
    let mut bounded = reader.take(MAX_ROW_BYTES as u64);
    match Json::deserialize(&mut serde_json::Deserializer::from_reader(&mut bounded)) {
        Ok(value) => collector.add_row(RowLocation::Line(start_line), parse_row(value)),
        Err(error) if error.is_io() => Err(io::Error::from(error).into()),
        Err(_) if bounded.limit() == 0 => {
            Err(ImportError::exceeds_size(format_args!("the row on line {start_line}"), MAX_ROW_BYTES as u64))
        }
        Err(error) => {
            let line = start_line as usize + error.line().saturating_sub(1);
            Err(ImportError::InvalidInput(format!("line {line}: not JSON: {}", fields::describe_parse_error(&error))))
        }
    }
}

fn parse_row(value: Json) -> Result<api::Row, RowError> {
    let to_row_error = |error: serde_json::Error| RowError::InvalidValue(fields::describe_parse_error(&error));
    let value = match replace_lone_surrogates(value.as_str()) {
        Cow::Owned(repaired) => repaired.parse().map_err(to_row_error)?,
        Cow::Borrowed(_) => value.clone(),
    };
    if value.as_str().starts_with('"') {
        let prompt = value.parse().map_err(to_row_error)?;
        return Ok(api::Row { prompt, ..api::Row::default() });
    }
    Ok(api::Row { fields: Some(value), ..api::Row::default() })
}

fn peek_token(reader: &mut TextReader) -> io::Result<Option<u8>> {
    reader.skip_and_peek(|byte| byte.is_ascii_whitespace())
}
