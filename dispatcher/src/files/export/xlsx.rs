//! Results as a workbook. Text is written as strings, which no spreadsheet evaluates.

use super::layout::ResultCell;
use rust_xlsxwriter::{Format, Workbook, Worksheet, XlsxError};
use std::io::{self, Write};
use turno_types::id::TaskId;

/// Excel's limits. It counts characters in UTF-16.
const MAX_SHEET_ROWS: u32 = 1 << 20;
const MAX_CELL_UNITS: usize = 32_767;

const CONTINUATION_NOTE: &str = " [continued in the sheet Overflow]";

pub struct WorkbookWriter {
    workbook: Workbook,
    results: SheetSeries,
    /// The rest of each text that is too long for its cell.
    overflow: SheetSeries,
}

impl WorkbookWriter {
    pub fn new(header: &[String]) -> Result<Self, XlsxError> {
        let mut workbook = Workbook::new();
        let mut results = SheetSeries::new("Results", header.to_vec());
        results.add_sheet(&mut workbook)?;
        let overflow =
            SheetSeries::new("Overflow", ["overflow_task", "overflow_column", "overflow_text"].map(Into::into).into());
        Ok(Self { workbook, results, overflow })
    }

    pub fn write_row(&mut self, task_id: TaskId, cells: impl Iterator<Item = ResultCell>) -> Result<(), XlsxError> {
        let mut cells: Vec<_> = cells.collect();
        for (cell, column) in cells.iter_mut().zip(&self.results.header) {
            let ResultCell::Text(text) = cell else { continue };
            if split_at_utf16_units(text, MAX_CELL_UNITS).1.is_empty() {
                continue;
            }
            let (start, mut rest) = split_at_utf16_units(text, MAX_CELL_UNITS - CONTINUATION_NOTE.len());
            while !rest.is_empty() {
                let part;
                (part, rest) = split_at_utf16_units(rest, MAX_CELL_UNITS);
                let row = [&task_id.to_string(), split_at_utf16_units(column, MAX_CELL_UNITS).0, part]
                    .map(|text| ResultCell::Text(text.into()));
                self.overflow.append_row(&mut self.workbook, row)?;
            }
            *text = format!("{start}{CONTINUATION_NOTE}");
        }
        self.results.append_row(&mut self.workbook, cells)
    }

    pub fn save_workbook(mut self, output: impl Write + Send) -> Result<(), XlsxError> {
        // Some programs cannot read ZIP64, so it is used only for sheets that may exceed 4 GB after XML escaping.
        self.workbook.use_zip_large_file(self.results.byte_count.max(self.overflow.byte_count) > 512 << 20);
        for sheet in self.results.sheets.into_iter().chain(self.overflow.sheets) {
            self.workbook.push_worksheet(sheet);
        }
        self.workbook.save_to_writer(output)
    }
}

/// One table, on as many sheets as it needs.
struct SheetSeries {
    name: &'static str,
    header: Vec<String>,
    sheets: Vec<Worksheet>,
    next_row: u32,
    byte_count: u64,
}

impl SheetSeries {
    fn new(name: &'static str, header: Vec<String>) -> Self {
        Self { name, header, sheets: Vec::new(), next_row: MAX_SHEET_ROWS, byte_count: 0 }
    }

    fn add_sheet(&mut self, workbook: &mut Workbook) -> Result<(), XlsxError> {
        let mut sheet = workbook.new_worksheet_with_constant_memory()?;
        match self.sheets.len() {
            0 => sheet.set_name(self.name)?,
            sheet_count => sheet.set_name(format!("{} {}", self.name, sheet_count + 1))?,
        };
        let bold = Format::new().set_bold();
        workbook.register_format(&bold);
        sheet.set_freeze_panes(1, 0)?;
        for (column, name) in (0..).zip(&self.header) {
            sheet.set_column_width(column, 24)?.write_string_with_format(0, column, name, &bold)?;
        }
        self.sheets.push(sheet);
        self.next_row = 1;
        Ok(())
    }

    fn append_row(
        &mut self,
        workbook: &mut Workbook,
        cells: impl IntoIterator<Item = ResultCell>,
    ) -> Result<(), XlsxError> {
        if self.next_row == MAX_SHEET_ROWS {
            self.add_sheet(workbook)?;
        }
        let sheet = self.sheets.last_mut().expect("a sheet was added before the first row");
        for (column, cell) in (0..).zip(cells) {
            match cell {
                ResultCell::Text(text) => {
                    self.byte_count += text.len() as u64 + 8;
                    sheet.write_string(self.next_row, column, text)?
                }
                ResultCell::Cost(cost) => sheet.write_number(self.next_row, column, cost)?,
            };
        }
        self.next_row += 1;
        Ok(())
    }
}

/// Splits `text` after its longest prefix of at most `max_units` UTF-16 code units.
fn split_at_utf16_units(text: &str, max_units: usize) -> (&str, &str) {
    if text.len() <= max_units {
        return (text, "");
    }
    let mut unit_count = 0;
    let end = text.find(|c: char| {
        unit_count += c.len_utf16();
        unit_count > max_units
    });
    text.split_at(end.unwrap_or(text.len()))
}

pub fn to_io_error(error: XlsxError) -> io::Error {
    match error {
        XlsxError::IoError(error) => error,
        other => io::Error::other(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use calamine::{Reader, Xlsx};

    #[test]
    fn rows_continue_on_a_new_sheet_when_one_is_full() {
        let mut writer = WorkbookWriter::new(&["id".into()]).unwrap();
        writer.results.next_row = MAX_SHEET_ROWS - 1;
        for text in ["last", "first"] {
            writer.results.append_row(&mut writer.workbook, [ResultCell::Text(text.into())]).unwrap();
        }
        let mut file = Vec::new();
        writer.save_workbook(&mut file).unwrap();
        let mut workbook = Xlsx::new(io::Cursor::new(file)).unwrap();
        assert_eq!(workbook.worksheet_range("Results").unwrap()[(1_048_575, 0)], "last");
        assert_eq!(workbook.worksheet_range("Results 2").unwrap().rows().collect::<Vec<_>>(), [["id"], ["first"]]);
    }
}
