use super::{TEMPLATE, expect_invalid_input, expect_too_large, import_bytes, import_prompts};
use rust_xlsxwriter::{Format, Workbook, Worksheet};
use std::io::{Cursor, Write};
use zip::write::{SimpleFileOptions, ZipWriter};

fn build_sheet(rows: &[&[&str]]) -> Worksheet {
    let mut sheet = Worksheet::new();
    sheet.write_row_matrix(0, 0, rows.iter().map(|row| row.iter().copied())).unwrap();
    sheet
}

fn build_workbook(sheets: impl IntoIterator<Item = Worksheet>) -> Vec<u8> {
    let mut workbook = Workbook::new();
    sheets.into_iter().for_each(|sheet| workbook.push_worksheet(sheet));
    workbook.save_to_buffer().unwrap()
}

/// Returns an archive with one small part, whose declared uncompressed size is `declared_bytes`.
fn build_archive(name: &str, declared_bytes: u32, padding: usize) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(name, SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored)).unwrap();
    zip.write_all(&b"<a/>".repeat(padding / 4)).unwrap();
    let mut bytes = zip.finish().unwrap().into_inner();
    let entry = bytes.windows(4).rposition(|magic| magic == b"PK\x01\x02").unwrap();
    bytes[entry + 24..][..4].copy_from_slice(&declared_bytes.to_le_bytes());
    bytes
}

#[test]
fn a_sheet_is_the_same_batch_as_its_csv() {
    let mut tickets = build_sheet(&[
        &["Tickets"],
        &[],
        &["", "ID", "Email ", "Body"],
        &["", "1234567890123456789", "ana", "two\r\nlines"],
        &[],
        &["", "", "bo"],
    ]);
    tickets.write_number(5, 1, 7).unwrap().write_blank(1_000_000, 16_000, &Format::new().set_bold()).unwrap();
    let file = build_workbook([tickets]);
    assert_eq!(import_prompts(&file, TEMPLATE), ["From ana: two\nlines", "From bo: "]);
    let csv = "id,email,body\n1234567890123456789,ana,\"two\nlines\"\n7,bo,\n";
    assert_eq!(import_bytes(file, TEMPLATE, None).unwrap().digest, import_bytes(csv, TEMPLATE, None).unwrap().digest);
}

#[test]
fn numbers_read_as_they_were_shown_and_dates_year_first() {
    let cases = [
        (123.0, "00000", "00123"),
        (19.9, "0.00", "19.90"),
        (1234.5, "#,##0.00 \"€\"", "1,234.50 €"),
        (0.15, "0%", "15%"),
        (0.1 + 0.2, "General", "0.3"),
        (123456789012345.0, "General", "123456789012345"),
        (123456789012345.0, "0.00E+00", "123456789012345"),
        (-5.0, "@", "-5"),
        (46_024.0, "dd/mm/yyyy", "2026-01-02"),
        (46_024.0 + 10.0 / 24.0, "m/d/yy h:mm", "2026-01-02 10:00:00"),
        (0.4, "h:mm", "09:36:00"),
        (1.5, "[h]:mm", "36:00:00"),
    ];
    let mut numbers = build_sheet(&[&["prompt"]]);
    for (row, (value, code, _)) in (1..).zip(cases) {
        numbers.write_number_with_format(row, 0, value, &Format::new().set_num_format(code)).unwrap();
    }
    assert_eq!(import_prompts(build_workbook([numbers]), None), cases.map(|(.., expected)| expected));
}

#[test]
fn an_id_that_the_spreadsheet_rounded_is_rejected() {
    let mut tickets = build_sheet(&[&["prompt", "id"], &["hi"]]);
    tickets.write_number(1, 1, 1.23456789012346e18).unwrap();
    assert!(
        expect_invalid_input(import_bytes(build_workbook([tickets]), None, None))
            .starts_with("row 2: column B holds 1234567890123460000 as a")
    );
}

#[test]
fn the_only_matching_sheet_is_read() {
    let tickets = || build_sheet(&[&["prompt"], &["hi"]]);
    let mut hidden = tickets();
    hidden.set_hidden(true);
    let others =
        [build_sheet(&[&["Notes"], &["none"]]), build_sheet(&[&["prompt"]]), build_sheet(&[]), tickets(), hidden];
    assert_eq!(import_prompts(build_workbook(others), None), ["hi"]);
    assert!(
        expect_invalid_input(import_bytes(build_workbook([tickets(), tickets()]), None, None))
            .starts_with(r#"the sheets "Sheet1", "Sheet2" all have"#)
    );
}

#[test]
fn a_cell_beyond_the_column_limit_is_rejected() {
    let mut tickets = build_sheet(&[&["prompt"], &["hi"]]);
    tickets.write_string(1_048_575, 16_383, "x").unwrap();
    assert_eq!(
        expect_too_large(import_bytes(build_workbook([tickets]), None, None)),
        "row 1048576 exceeds the limit of 4096 columns"
    );
}

#[test]
fn a_zip_bomb_is_rejected_regardless_of_its_declared_size() {
    let sheet = "xl/worksheets/sheet1.xml";
    assert!(
        expect_too_large(import_bytes(build_archive(sheet, 1 << 30, 100), None, None))
            .starts_with("the unpacked workbook is larger")
    );
    assert!(
        expect_invalid_input(import_bytes(build_archive(sheet, 10, 1000), None, None))
            .starts_with("the file is not a valid XLSX workbook")
    );
    let strings = build_archive("xl/sharedStrings.xml", 150 << 20, 1 << 20);
    assert!(expect_too_large(import_bytes(strings, None, None)).starts_with("the workbook's text is larger"));
}

#[test]
fn truncated_and_xls_workbooks_have_specific_errors() {
    let workbook = build_workbook([build_sheet(&[&["prompt"], &["hi"]])]);
    assert!(
        expect_invalid_input(import_bytes(&workbook[..workbook.len() / 2], None, None))
            .starts_with("the file is not a valid XLSX workbook")
    );
    assert!(
        expect_invalid_input(import_bytes(b"\xD0\xCF\x11\xE0\xA1\xB1\x1A\xE1", None, None))
            .contains("old .xls workbook")
    );
}
