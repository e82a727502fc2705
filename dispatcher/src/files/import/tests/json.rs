use super::{TEMPLATE, collect_drafts, expect_invalid_input, expect_too_large, import_bytes, import_prompts};
use crate::files::import::{MAX_NESTING_DEPTH, MAX_ROW_BYTES};

const ANA: &str = r#"{"id":12345678901234567890123,"email":"ana","body":"Café","price":19.90}"#;
const BO: &str = r#"{"body":"a\nb","email":"bo","tags":["x",{"y":null}]}"#;

#[test]
fn fields_keep_their_exact_text_in_every_layout() {
    let indent_row = |row: &str| row.replacen('{', "{\n  ", 1).replace(",\"", ",\n  \"");
    for file in [
        format!("{ANA}\n{BO}\n"),
        format!("\u{FEFF}\r\n{ANA}\r\n  \r\n{BO}"),
        format!("[{ANA},{BO}]"),
        format!("[\n{},\n{},\n]\n", indent_row(ANA), indent_row(BO)),
        format!("{}\n{}\n", indent_row(ANA), indent_row(BO)),
    ] {
        let mut spool = import_bytes(&file, TEMPLATE, None).unwrap();
        assert_eq!(spool.columns, ["id", "email", "body", "price", "tags"]);
        let drafts = collect_drafts(&mut spool);
        assert_eq!(drafts.iter().map(|draft| draft.fields.as_str()).collect::<Vec<_>>(), [ANA, BO], "{file}");
        assert_eq!(drafts[1].prompt, "From bo: a\nb");
    }
}

#[test]
fn a_string_is_a_prompt() {
    assert_eq!(import_prompts(r#"["one", "two"]"#, TEMPLATE), ["one", "two"]);
}

#[test]
fn a_string_that_was_cut_inside_an_emoji_ends_in_a_replacement_character() {
    let expected = ["Thanks for the quick help \u{FFFD}", "Where is my kettle? \u{1F600}"];
    let file = r#"{"prompt":"Thanks for the quick help \ud83d"}
{"prompt":"Where is my kettle? \ud83d\ude00"}"#;
    assert_eq!(import_prompts(file, None), expected);
    assert_eq!(import_prompts(file, Some("{{ prompt }}")), expected);
    assert_eq!(import_prompts(r#"["Thanks \ud83d"]"#, None), ["Thanks \u{FFFD}"]);
}

#[test]
fn every_invalid_line_is_listed() {
    let file = "{\"prompt\":\"a\"}\n{\"prompt\":\"b\"\n\n[1]\n{\"prompt\":\"c\",\"prompt\":\"d\"}\n{\"prompt\":null}";
    assert_eq!(
        expect_invalid_input(import_bytes(file, None, None)),
        "4 rows are bad:\n  \
         line 2: not JSON: EOF while parsing an object\n  \
         line 4: the fields must be a JSON object, not \"[1]\"\n  \
         line 5: the field \"prompt\" occurs twice\n  \
         line 6: the prompt is empty"
    );
}

#[test]
fn a_malformed_array_is_rejected() {
    for (file, expected) in [
        (format!("[\n{ANA},\n{BO}"), "line 3: not JSON: the file ends before the array's `]`"),
        (format!("[\n{ANA}\n{BO}]"), "line 3: not JSON: expected `,` or `]`"),
        (format!("[{ANA}]\n[{BO}]"), "line 2: not JSON: there is more after the array's `]`"),
        (format!("[{ANA},\n{{\n\"a\" 1}}]"), "line 3: not JSON: expected `:`"),
        (format!("[{ANA},\n7]"), "line 2: expected a JSON object"),
    ] {
        assert_eq!(expect_invalid_input(import_bytes(file, TEMPLATE, None)), expected);
    }
}

#[test]
fn a_row_has_limits() {
    let build_nested_row =
        |depth| format!(r#"{{"prompt":"\"[[","a":{}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1));
    assert_eq!(import_prompts(build_nested_row(MAX_NESTING_DEPTH), None), ["\"[["]);
    for depth in [MAX_NESTING_DEPTH + 1, 100_000] {
        assert_eq!(
            expect_too_large(import_bytes(build_nested_row(depth), None, None)),
            "line 1: the fields are nested more than 64 deep"
        );
    }
    let oversized_row = format!(r#"{{"prompt":"{}"}}"#, "a".repeat(MAX_ROW_BYTES));
    for file in [format!("[{oversized_row}]"), oversized_row] {
        assert!(expect_too_large(import_bytes(file, None, None)).ends_with("line 1 is larger than the limit of 4 MiB"));
    }
}
