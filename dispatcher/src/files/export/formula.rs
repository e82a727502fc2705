//! Keeps a spreadsheet from running a CSV cell as a formula.

/// Puts an apostrophe before text that starts like a formula. A phone number gets one too: `+1-555-0100` is a sum.
pub fn escape_formula(mut cell: String) -> String {
    for start in find_formula_starts(&cell).into_iter().rev() {
        cell.insert(start, '\'');
    }
    cell
}

/// The inverse of [`escape_formula`].
pub fn unescape_formula(cell: &mut String) {
    for start in find_formula_starts(cell).into_iter().rev() {
        if cell[start..].starts_with('\'') {
            cell.remove(start);
        }
    }
}

/// Returns the offsets at which a formula could start. An Excel that expects semicolons ignores the quoting, and begins
/// a new cell after each semicolon and line break. At those offsets only a function call or a DDE link (`|`) counts;
/// otherwise every bulleted list would be escaped.
fn find_formula_starts(cell: &str) -> Vec<usize> {
    const SEPARATORS: [char; 3] = [';', '\n', '\r'];
    let starts_at_zero = starts_like_formula(cell) && !is_negative_number(cell.trim_start_matches('\''))
        || cell.trim_start_matches('\'').starts_with(['\t', '\r']);
    let inner_starts = cell.match_indices(SEPARATORS).map(|(index, _)| index + 1).filter(|start| {
        let part = cell[*start..].split(SEPARATORS).next().unwrap_or_default().trim_start_matches(['\'', '"']);
        let has_function_call =
            part.match_indices('(').any(|(index, _)| part[..index].ends_with(char::is_alphanumeric));
        starts_like_formula(part) && (has_function_call || part.contains('|'))
    });
    starts_at_zero.then_some(0).into_iter().chain(inner_starts).collect()
}

fn starts_like_formula(text: &str) -> bool {
    // Spreadsheets skip leading blanks. Skipping apostrophes too lets `unescape_formula` distinguish an added
    // apostrophe from an original one.
    text.trim_start_matches(|c: char| c.is_whitespace() || c.is_control() || matches!(c, '\'' | '\u{FEFF}'))
        .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
}

fn is_negative_number(cell: &str) -> bool {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    cell.strip_prefix('-').is_some_and(|number| number.split(['.', ',']).all(is_digits))
}
