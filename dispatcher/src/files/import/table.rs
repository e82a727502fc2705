//! Maps a table's cells to named fields, for both CSV and XLSX.

use super::collector::RowCollector;
use super::fields::normalize_name;
use super::{ImportError, RowError, RowLocation};
use indexmap::IndexMap;
use std::collections::{HashMap, HashSet};
use turno_config::rules::{Template, find_field};
use turno_types::api;
use turno_types::json::Json;

const TOTALS_LABELS: [&str; 8] = ["total", "totals", "grand total", "sum", "totale", "totaal", "summe", "gesamt"];

/// A non-empty row.
#[derive(Clone)]
pub struct TableRow {
    pub location: RowLocation,
    pub cells: Vec<String>,
    /// Set if the row is invalid.
    pub error: Option<RowError>,
}

impl TableRow {
    pub fn count_filled_cells(&self) -> usize {
        self.cells.iter().filter(|cell| !is_blank(cell)).count()
    }

    /// Returns the number of cells up to and including the last non-blank one.
    pub fn get_used_width(&self) -> usize {
        self.cells.iter().rposition(|cell| !is_blank(cell)).map_or(0, |last| last + 1)
    }
}

pub fn is_blank(cell: &str) -> bool {
    cell.trim().is_empty()
}

/// Adds the `rows` after `header` to `collector`.
pub fn read_rows(
    header: &TableRow,
    rows: impl Iterator<Item = Result<TableRow, ImportError>>,
    collector: &mut RowCollector,
) -> Result<(), ImportError> {
    if let Some(error) = &header.error {
        return Err(ImportError::InvalidInput(format!("{}: {error}", header.location)));
    }
    let mut columns = Columns::new(&header.cells);
    let mut rows = rows.peekable();
    while let Some(record) = rows.next().transpose()? {
        // Concatenated exports repeat their header.
        if record.location.get_row_number() <= header.location.get_row_number()
            || header.count_filled_cells() > 1 && record.cells == header.cells
        {
            continue;
        }
        let fields = columns.build_fields(&record.cells);
        let row = if let Some(error) = record.error {
            Err(error)
        } else if rows.peek().is_none() && is_totals_row(&record, header) {
            Err(RowError::TotalsRow)
        } else if collector.agent.prompt.as_ref().is_some_and(|template| has_empty_prompt_columns(&fields, template)) {
            Err(RowError::EmptyPromptColumns)
        } else {
            Ok(api::Row { fields: Some(Json::from_value(&fields)), ..api::Row::default() })
        };
        collector.add_row(record.location, row)?;
    }
    collector.set_header(header.location, columns.names.into_iter().flatten());
    Ok(())
}

fn is_totals_row(record: &TableRow, header: &TableRow) -> bool {
    let label = record.cells.iter().find(|cell| !is_blank(cell)).map(|cell| cell.trim().to_lowercase());
    record.count_filled_cells() < header.count_filled_cells()
        && label.is_some_and(|label| TOTALS_LABELS.contains(&label.trim_end_matches(':')))
}

/// Whether the prompt would be only the template's literal text, as for a row of units or a note beside the table.
fn has_empty_prompt_columns(fields: &IndexMap<String, &str>, template: &Template) -> bool {
    let names = template.get_variable_names();
    if names.is_empty() || !names.iter().all(|name| find_field(fields, name).is_some_and(|cell| is_blank(cell))) {
        return false;
    }
    // The template may read other columns through `fields`.
    let blank: IndexMap<_, _> = fields.keys().map(|name| (name, "")).collect();
    template.render_fields(&Json::from_value(fields)) == template.render_fields(&Json::from_value(&blank))
}

struct Columns {
    /// A column with no name in the header gets one when it first holds a value.
    names: Vec<Option<String>>,
    is_in_header: Vec<bool>,
    /// Normalized, because a template cannot distinguish names with the same normalized form.
    used_names: HashSet<String>,
    occurrences: HashMap<String, u32>,
}

impl Columns {
    fn new(header: &[String]) -> Self {
        let mut columns = Self {
            names: Vec::new(),
            is_in_header: header.iter().map(|cell| !is_blank(cell)).collect(),
            used_names: header.iter().map(|cell| normalize_name(cell)).collect(),
            occurrences: HashMap::new(),
        };
        columns.names =
            header.iter().map(|cell| (!is_blank(cell)).then(|| columns.make_unique_name(cell.trim()))).collect();
        columns
    }

    /// Returns `Comment`, then `Comment 2`, and so on.
    fn make_unique_name(&mut self, name: &str) -> String {
        let count = self.occurrences.entry(normalize_name(name)).or_default();
        loop {
            *count += 1;
            if *count == 1 {
                return name.into();
            }
            let numbered = format!("{name} {count}");
            if self.used_names.insert(normalize_name(&numbered)) {
                return numbered;
            }
        }
    }

    fn build_fields<'a>(&mut self, cells: &'a [String]) -> IndexMap<String, &'a str> {
        self.names.resize(self.names.len().max(cells.len()), None);
        for (index, cell) in cells.iter().enumerate() {
            if self.names[index].is_none() && !is_blank(cell) {
                self.names[index] = Some(self.make_unique_name(&format!("column {}", format_column_label(index))));
            }
        }
        let fields = self.names.iter().enumerate().filter_map(|(index, name)| {
            let cell = cells.get(index).map_or("", |cell| cell.trim_matches([' ', '\u{A0}']));
            (self.is_in_header.get(index) == Some(&true) || !is_blank(cell)).then_some((name.clone()?, cell))
        });
        fields.collect()
    }
}

/// Returns a column's spreadsheet label: `A` for `index` 0.
pub fn format_column_label(index: usize) -> String {
    rust_xlsxwriter::utility::column_number_to_name(index as u16)
}
