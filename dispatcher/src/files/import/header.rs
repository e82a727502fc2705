//! Finds a table's header: the row that names the columns which the prompt and the key need.

use super::fields::normalize_name;
use super::table::TableRow;
use super::{ImportError, MAX_ROW_BYTES, RowError};

const MAX_SEARCHED_ROWS: usize = 50;

/// The first rows of a table, and which of them is the header.
pub struct LeadingRows {
    records: Vec<TableRow>,
    header_index: usize,
    /// The number of required columns that the header names.
    pub match_count: usize,
}

impl LeadingRows {
    /// Returns `None` for an empty table.
    pub fn detect_header(
        mut rows: impl Iterator<Item = Result<TableRow, ImportError>>,
        required_columns: &[&str],
    ) -> Result<Option<Self>, ImportError> {
        let mut records = Vec::new();
        let mut byte_count = 0;
        while records.len() < MAX_SEARCHED_ROWS && byte_count < MAX_ROW_BYTES {
            match rows.next() {
                Some(Ok(record)) => {
                    byte_count += record.cells.iter().map(String::len).sum::<usize>();
                    records.push(record);
                }
                Some(Err(error)) if records.is_empty() => return Err(error),
                // If this table is chosen, the full read reports the error.
                Some(Err(_)) | None => break,
            }
        }
        let required_columns: Vec<_> = required_columns.iter().map(|name| normalize_name(name)).collect();
        let match_counts: Vec<_> = (0..records.len())
            .map(|index| {
                let names: Vec<_> = records[index].cells.iter().map(|cell| normalize_name(cell)).collect();
                let match_count = required_columns.iter().filter(|name| names.contains(name)).count();
                if is_below_data(&records, index) { 0 } else { match_count }
            })
            .collect();
        let mut header_index = (0..records.len()).rev().max_by_key(|&index| match_counts[index]).unwrap_or(0);
        let Some(&match_count) = match_counts.get(header_index) else { return Ok(None) };
        if match_count == 0 {
            header_index = find_first_of_median_width(&records);
            // If there are required columns, the error will instead report them as missing.
            if required_columns.is_empty()
                && header_index > 0
                && are_adjacent(&records[header_index - 1], &records[header_index])
            {
                records[header_index].error = Some(RowError::AmbiguousHeader);
            }
        } else if match_counts.get(header_index + 1) == Some(&match_count)
            && is_title(&records[header_index], &records[header_index + 1])
        {
            header_index += 1;
        }
        Ok(Some(Self { records, header_index, match_count }))
    }

    pub fn get_header(&self) -> &TableRow {
        &self.records[self.header_index]
    }

    pub fn get_data_rows(&self) -> &[TableRow] {
        &self.records[self.header_index + 1..]
    }
}

fn find_first_of_median_width(records: &[TableRow]) -> usize {
    let mut widths: Vec<_> = records.iter().map(TableRow::get_used_width).collect();
    let median = *widths.select_nth_unstable((records.len() - 1) / 2).1;
    records.iter().position(|record| record.get_used_width() >= median).unwrap_or(0)
}

/// A value equal to a column name, such as `email` under `channel`, does not make its row the header. Directly above a
/// header there can only be a one-cell title, or group names, which are fewer than the columns.
fn is_below_data(records: &[TableRow], index: usize) -> bool {
    let mut block = records[..=index].array_windows().rev().take_while(|[above, below]| are_adjacent(above, below));
    block.any(|[above, _]| above.count_filled_cells() >= records[index].count_filled_cells().max(2))
}

/// A title may be a column's name too: "Message" above "id, message".
fn is_title(record: &TableRow, next: &TableRow) -> bool {
    record.count_filled_cells() < next.count_filled_cells()
        && (record.count_filled_cells() == 1 || !are_adjacent(record, next))
}

fn are_adjacent(above: &TableRow, below: &TableRow) -> bool {
    above.location.get_row_number() + 1 == below.location.get_row_number()
}
