//! Excel workbooks.

use super::collector::RowCollector;
use super::header::LeadingRows;
use super::table::{self, TableRow};
use super::{ImportError, MAX_COLUMNS, MAX_ROW_BYTES, RowError, RowLocation, format_name_list};
use calamine::{DataRef, ExcelDateTime, Reader, SheetType, SheetVisible, Style, Xlsx};
use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::iter;

pub const MAX_UNPACKED_BYTES: u64 = 2 << 30;
/// Sheets are streamed, but their shared strings are held in memory.
pub const MAX_SHARED_STRINGS_BYTES: u64 = 100 << 20;
/// Styles are held in memory too.
const MAX_STYLES_BYTES: u64 = 16 << 20;
/// Ordinary workbooks have a ratio of about 10, and zip bombs of about 1,000.
const MAX_COMPRESSION_RATIO: u64 = 200;
const RATIO_EXEMPT_BYTES: u64 = 64 << 20;

type Workbook<'a> = Xlsx<BufReader<&'a File>>;

pub fn read_rows(file: &File, collector: &mut RowCollector) -> Result<(), ImportError> {
    check_unpacked_size(file)?;
    let mut workbook = Xlsx::new(BufReader::new(file)).map_err(to_workbook_error)?;
    match choose_sheet(&mut workbook, &collector.list_required_columns())? {
        Some((sheet, leading_rows)) => {
            table::read_rows(leading_rows.get_header(), open_rows(&mut workbook, &sheet)?, collector)
        }
        None => Ok(()),
    }
}

fn to_workbook_error(cause: impl Display) -> ImportError {
    ImportError::InvalidInput(format!(
        "the file is not a valid XLSX workbook: {}",
        cause.to_string().replace(char::is_control, " ")
    ))
}

/// Checks the sizes that the archive declares, which is cheap, and then verifies that no part exceeds its declared
/// size.
fn check_unpacked_size(file: &File) -> Result<(), ImportError> {
    let limit = (file.metadata()?.len() * MAX_COMPRESSION_RATIO).clamp(RATIO_EXEMPT_BYTES, MAX_UNPACKED_BYTES);
    let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(to_workbook_error)?;
    let mut sizes = Vec::new();
    let mut total_bytes = 0u64;
    for index in 0..archive.len() {
        let part = archive.by_index_raw(index).map_err(to_workbook_error)?;
        let name = part.name().map_err(to_workbook_error)?.to_lowercase();
        let size = part.size();
        total_bytes = total_bytes.saturating_add(size);
        let check_limit = |subject, size, limit| match size > limit {
            true => {
                Err(ImportError::TooLarge(format!("{}; save it as CSV", ImportError::exceeds_size(subject, limit))))
            }
            false => Ok(()),
        };
        check_limit("the unpacked workbook", total_bytes, limit)?;
        match name.rsplit(['/', '\\']).next() {
            Some("sharedstrings.xml") => check_limit("the workbook's text", size, MAX_SHARED_STRINGS_BYTES)?,
            Some("styles.xml") => check_limit("the workbook's formatting", size, MAX_STYLES_BYTES)?,
            _ => {}
        }
        sizes.push((size, name.ends_with(".xml")));
    }
    for (index, (size, is_xml)) in sizes.into_iter().enumerate() {
        let mut part = BufReader::new(archive.by_index(index).map_err(to_workbook_error)?.take(size + 1));
        // The XML parser buffers all text between two tags.
        let max_text_bytes = if is_xml { MAX_ROW_BYTES as u64 } else { u64::MAX };
        while let length @ 1.. = part.by_ref().take(max_text_bytes).skip_until(b'<').map_err(to_workbook_error)? {
            if length as u64 == max_text_bytes {
                return Err(ImportError::exceeds_size("a cell", max_text_bytes));
            }
        }
        if part.get_ref().limit() == 0 {
            return Err(to_workbook_error("it unpacks to more than it declares"));
        }
    }
    Ok(())
}

/// Returns the only visible sheet that has data rows and the most `required_columns`.
fn choose_sheet(
    workbook: &mut Workbook,
    required_columns: &[&str],
) -> Result<Option<(String, LeadingRows)>, ImportError> {
    let compute_score =
        |leading_rows: &LeadingRows| (leading_rows.match_count, !leading_rows.get_data_rows().is_empty());
    let mut best = None::<(String, LeadingRows)>;
    let mut tied_sheets = Vec::new();
    for sheet in workbook.sheets_metadata().to_vec() {
        if sheet.typ != SheetType::WorkSheet || sheet.visible != SheetVisible::Visible {
            continue;
        }
        let Some(leading_rows) = LeadingRows::detect_header(open_rows(workbook, &sheet.name)?, required_columns)?
        else {
            continue;
        };
        match &best {
            Some((_, best)) if compute_score(&leading_rows) < compute_score(best) => {}
            Some((_, best)) if compute_score(&leading_rows) == compute_score(best) => tied_sheets.push(sheet.name),
            _ => {
                tied_sheets = vec![sheet.name.clone()];
                best = Some((sheet.name, leading_rows));
            }
        }
    }
    match &best {
        Some((_, leading_rows)) if tied_sheets.len() > 1 && !leading_rows.get_data_rows().is_empty() => {
            let verb = if leading_rows.match_count == 0 { "lack" } else { "have" };
            Err(ImportError::InvalidInput(format!(
                "the sheets {} all {verb} the columns {}; leave one sheet with them, and hide or remove the others",
                format_name_list(tied_sheets),
                format_name_list(required_columns)
            )))
        }
        _ => Ok(best),
    }
}

/// Returns the non-empty rows. Trailing empty cells use no memory.
fn open_rows(
    workbook: &mut Workbook,
    sheet: &str,
) -> Result<impl Iterator<Item = Result<TableRow, ImportError>>, ImportError> {
    let mut reader = workbook.worksheet_cells_reader(sheet).map_err(to_workbook_error)?;
    let mut current = None::<TableRow>;
    let mut row_bytes = 0;
    let mut is_at_end = false;
    let mut next = move || loop {
        let cell = if is_at_end { None } else { reader.next_cell_with_style_id().map_err(to_workbook_error)? };
        let Some((cell, style)) = cell else {
            is_at_end = true;
            return Ok(current.take());
        };
        let cell_text = format_cell(cell.get_value(), reader.styles().get(style));
        if cell_text.as_deref().is_ok_and(table::is_blank) {
            continue;
        }
        let (row, column) = cell.get_position();
        let location = RowLocation::Row(row.saturating_add(1));
        let column = column as usize;
        if column >= MAX_COLUMNS {
            return Err(ImportError::too_many_columns(location));
        }
        let finished = current.take_if(|record| record.location.get_row_number() != location.get_row_number());
        if let Some(finished) = &finished {
            row_bytes = 0;
            if finished.location.get_row_number() > location.get_row_number() {
                return Err(to_workbook_error("its rows are out of order"));
            }
        }
        let record = current.get_or_insert_with(|| TableRow { location, cells: Vec::new(), error: None });
        record.cells.resize(record.cells.len().max(column + 1), String::new());
        record.cells[column] = cell_text.unwrap_or_else(|rounded| {
            record.error = Some(RowError::RoundedNumber { column: table::format_column_label(column), value: rounded });
            rounded.to_string()
        });
        row_bytes += record.cells[column].len();
        if row_bytes > MAX_ROW_BYTES {
            return Err(ImportError::exceeds_size(location, MAX_ROW_BYTES as u64));
        }
        if finished.is_some() {
            return Ok(finished);
        }
    };
    Ok(iter::from_fn(move || next().transpose()))
}

/// Returns a cell as text. The error is a number of more than 15 digits, which may be a rounded id.
fn format_cell(value: &DataRef, style: Option<&Style>) -> Result<String, f64> {
    let normalize_newlines = |text: &str| text.replace("\r\n", "\n").replace('\r', "\n");
    Ok(match value {
        DataRef::Empty => String::new(),
        DataRef::SharedString(text) => normalize_newlines(text),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => normalize_newlines(text),
        DataRef::Bool(flag) => flag.to_string().to_uppercase(),
        DataRef::Error(error) => error.to_string(),
        DataRef::Int(integer) => integer.to_string(),
        DataRef::Float(large_number) if large_number.abs() >= 1e15 => return Err(*large_number),
        DataRef::Float(value) => format_number(*value, style),
        DataRef::DateTime(value) => format_date_time(value),
    })
}

/// Applies the cell's number format, which holds an id's leading zeros and an amount's currency.
fn format_number(value: f64, style: Option<&Style>) -> String {
    let code = style.and_then(|style| style.number_format.as_ref()).map(|format| format.format_code.as_str());
    // These formats drop digits to fit a column's width.
    let code = code.filter(|code| !code.eq_ignore_ascii_case("general") && *code != "@" && !code.contains("E+"));
    match code.and_then(|code| ssfmt::format_default(value, code).ok()) {
        Some(formatted) if !table::is_blank(&formatted) => formatted.trim().into(),
        // With the 15 digits that Excel shows, 0.1 + 0.2 is 0.3.
        _ => format!("{value:.14e}").parse().unwrap_or(value).to_string(),
    }
}

/// Formats dates year first, because the order that Excel displays depends on the reader's locale.
fn format_date_time(value: &ExcelDateTime) -> String {
    let days = value.as_f64();
    if value.is_duration() || days < 1.0 {
        let sign = if days < 0.0 { "-" } else { "" };
        let seconds = (days.abs() * 86_400.0).round() as u64;
        return format!("{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    }
    // A value after the year 9999 is an ordinary number in a date-formatted column.
    if days >= 2_958_466.0 {
        return format_number(days, None);
    }
    match value.to_ymd_hms_milli() {
        (year, month, day, 0, 0, 0, _) => format!("{year}-{month:02}-{day:02}"),
        (year, month, day, hour, minute, second, _) => {
            format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
        }
    }
}
