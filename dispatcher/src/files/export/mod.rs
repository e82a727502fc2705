//! Writes a batch's results to a file, one task at a time in bounded memory. All I/O is blocking.

mod formula;
mod layout;
#[cfg(test)]
mod tests;
mod xlsx;

pub(crate) use formula::unescape_formula;
pub(crate) use layout::{find_result_columns, is_results_header, list_answer_properties};

use layout::{ColumnLayout, ResultCell};
use std::io::{self, BufWriter, Write};
use turno_types::api;
use turno_types::json::Json;

/// Without it, Excel reads the file in the computer's legacy encoding.
pub(crate) const BYTE_ORDER_MARK: &str = "\u{FEFF}";

pub struct ResultsWriter<W: Write>(Sink<W>);

enum Sink<W: Write> {
    Jsonl(BufWriter<W>),
    Csv(ColumnLayout, Box<csv::Writer<W>>),
    Xlsx(ColumnLayout, Box<xlsx::WorkbookWriter>, W),
}

impl<W: Write + Send> ResultsWriter<W> {
    /// `columns` are those of the file that was submitted. The writer does its own buffering.
    pub fn new(
        format: api::Format,
        columns: &[String],
        answer_schema: Option<&Json>,
        mut output: W,
    ) -> io::Result<Self> {
        let layout = ColumnLayout::new(columns, answer_schema);
        Ok(Self(match format {
            api::Format::Jsonl => Sink::Jsonl(BufWriter::new(output)),
            api::Format::Csv => {
                output.write_all(BYTE_ORDER_MARK.as_bytes())?;
                let mut csv = csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(output);
                write_record(&mut csv, layout.header.iter().cloned())?;
                Sink::Csv(layout, Box::new(csv))
            }
            api::Format::Xlsx => {
                let workbook = xlsx::WorkbookWriter::new(&layout.header).map_err(xlsx::to_io_error)?;
                Sink::Xlsx(layout, Box::new(workbook), output)
            }
        }))
    }

    pub fn write_row(&mut self, task: &api::Task) -> io::Result<()> {
        match &mut self.0 {
            Sink::Jsonl(output) => {
                let mut line = serde_json::to_vec(task)?;
                // Raw JSON may contain line breaks. They can only be between tokens, so removing them is safe.
                line.retain(|byte| !matches!(byte, b'\n' | b'\r'));
                line.push(b'\n');
                output.write_all(&line)
            }
            Sink::Csv(layout, csv) => write_record(csv, layout.build_cells(task).map(ResultCell::into_text)),
            Sink::Xlsx(layout, workbook, _) => {
                workbook.write_row(task.id, layout.build_cells(task)).map_err(xlsx::to_io_error)
            }
        }
    }

    /// Completes the file and returns the flushed output. A workbook is buffered in a temporary file until this call.
    pub fn finish_file(self) -> io::Result<W> {
        let mut output = match self.0 {
            Sink::Jsonl(output) => output.into_inner().map_err(io::IntoInnerError::into_error)?,
            Sink::Csv(_, csv) => csv.into_inner().map_err(csv::IntoInnerError::into_error)?,
            Sink::Xlsx(_, workbook, mut output) => {
                workbook.save_workbook(&mut output).map_err(xlsx::to_io_error)?;
                output
            }
        };
        output.flush()?;
        Ok(output)
    }
}

pub(crate) fn write_record(csv: &mut csv::Writer<impl Write>, cells: impl Iterator<Item = String>) -> io::Result<()> {
    Ok(csv.write_record(cells.map(formula::escape_formula))?)
}
