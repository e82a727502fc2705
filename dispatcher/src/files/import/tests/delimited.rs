use super::{TEMPLATE, collect_drafts, expect_invalid_input, expect_too_large, import_bytes, import_prompts};
use crate::files::import::{MAX_COLUMNS, MAX_ROW_BYTES};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const CSV: &str = "id,email,body\n\
    00123,ana@example.com,\"Café closed, refund €5; thanks\"\n\
    1234567890123456789,bo@example.com,\"Two\nlines and \"\"quotes\"\"\"\n\
    7,cy@example.com,Señor {{ x }}\n";
const PROMPTS: [&str; 3] = [
    "From ana@example.com: Café closed, refund €5; thanks",
    "From bo@example.com: Two\nlines and \"quotes\"",
    "From cy@example.com: Señor {{ x }}",
];

fn replace_delimiter(delimiter: &str) -> String {
    CSV.replace(", ", "\0").replace(',', delimiter).replace('\0', ", ")
}

fn encode_utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{FEFF}{text}").encode_utf16().flat_map(bytes).collect()
}

#[test]
fn cells_stay_text() {
    let mut spool = import_bytes(CSV, TEMPLATE, Some("ID")).unwrap();
    assert_eq!((spool.row_count, spool.has_keys), (3, true));
    assert_eq!(spool.columns, ["id", "email", "body"]);
    let drafts = collect_drafts(&mut spool);
    assert_eq!(drafts[0].key.as_deref(), Some("00123"));
    assert_eq!(
        drafts[1].fields.as_str(),
        r#"{"id":"1234567890123456789","email":"bo@example.com","body":"Two\nlines and \"quotes\""}"#
    );
}

#[test]
fn a_file_saved_another_way_is_the_same_batch() {
    let replace_header = |other| CSV.replace("id,email,body", other).into_bytes();
    let variants = [
        ("byte order mark", format!("\u{FEFF}{CSV}").into_bytes()),
        ("UTF-16 LE", encode_utf16(&replace_delimiter("\t").replace('\n', "\r\n"), u16::to_le_bytes)),
        ("UTF-16 BE", encode_utf16(CSV, u16::to_be_bytes)),
        ("Windows-1252", encoding_rs::WINDOWS_1252.encode(CSV).0.into_owned()),
        ("semicolons", replace_delimiter(";").into()),
        ("tabs", replace_delimiter("\t").into()),
        ("bars", replace_delimiter("|").into()),
        ("spaces around commas", replace_delimiter(" , ").into()),
        ("sep line", format!("sep=^\n{}", replace_delimiter("^")).into()),
        ("CRLF", CSV.replace('\n', "\r\n").into()),
        ("CR", CSV.replace('\n', "\r").into()),
        ("no last line end", CSV.trim_end().into()),
        ("empty rows", format!("\n{},,\n \n\n  ", CSV.replace("\n7", "\n\n,,\n  \n7")).into()),
        ("title", format!("Tickets; week 1, \"open\"\n{CSV}").into()),
        ("title that is a column's name", format!("Email,,\n{CSV}").into()),
        ("title in brackets", format!("[Export]\n{CSV}").into()),
        ("export details", format!("Exported by,ops,on,Monday\nRows,3\n\n{CSV}").into()),
        ("group names", format!("Sender,,Ticket\n{CSV}").into()),
        ("header's case and spaces", replace_header(" ID ,Email , \"BODY\"")),
        ("trailing delimiter in the header", replace_header("id,email,body,")),
        ("trailing delimiter in the rows", CSV.replace("\"\n", "\",\n").replace("}\n", "},\n").into()),
        ("code fence", format!("```csv\n{CSV}```\n").into()),
        ("two exports joined", CSV.replace("\n7", "\nid,email,body\n7").into()),
    ];
    let expected_digest = import_bytes(CSV, TEMPLATE, None).unwrap().digest;
    for (variant, bytes) in variants {
        let mut spool = import_bytes(bytes, TEMPLATE, None).unwrap_or_else(|error| panic!("{variant}: {error}"));
        assert_eq!(
            collect_drafts(&mut spool).iter().map(|draft| &draft.prompt).collect::<Vec<_>>(),
            PROMPTS,
            "{variant}"
        );
        assert_eq!(spool.digest, expected_digest, "{variant}");
    }
}

#[test]
fn the_encoding_is_detected_after_a_long_ascii_prefix() {
    let text = format!("prompt\n{}{}\n", format!("{}\n", "a".repeat(999)).repeat(1100), PROMPTS[0]);
    assert_eq!(import_prompts(encoding_rs::WINDOWS_1252.encode(&text).0, None).last().unwrap(), PROMPTS[0]);
}

#[test]
fn an_ambiguous_encoding_is_rejected() {
    let message = expect_invalid_input(import_bytes(b"prompt\nI was charged \xA320 twice\n", None, None));
    assert!(message.starts_with("the text may be windows-1252 or windows-1250"), "{message}");
}

#[test]
fn bytes_that_are_not_text_are_rejected() {
    assert!(
        expect_invalid_input(import_bytes(b"\xEF\xBB\xBFprompt\nfine\nCaf\xE9!\n", None, None))
            .starts_with("line 3 is not UTF-8")
    );
    assert!(
        expect_invalid_input(import_bytes(&encode_utf16(CSV, u16::to_le_bytes)[2..], TEMPLATE, None))
            .contains("not text in a known encoding")
    );
}

#[test]
fn malformed_utf16_is_rejected() {
    let lone_surrogate = [encode_utf16("prompt\nfine\n", u16::to_le_bytes), vec![0x3D, 0xD8, b'a', 0]].concat();
    assert!(expect_invalid_input(import_bytes(lone_surrogate, None, None)).starts_with("line 3 is not UTF-16LE"));
}

#[test]
fn a_literal_replacement_character_is_valid_utf8() {
    assert_eq!(import_prompts("prompt\nThanks \u{FFFD}\n", None), ["Thanks \u{FFFD}"]);
}

#[test]
fn characters_that_cross_a_chunk_boundary_are_intact() {
    let prompt = "é€😀".repeat(100_000);
    let text = format!("prompt\r\n{prompt}\r\n");
    assert_eq!(import_prompts(&text, None), [prompt.as_str()]);
    assert_eq!(import_prompts(encode_utf16(&text, u16::to_le_bytes), None), [prompt.as_str()]);
}

#[test]
fn a_tie_goes_to_the_delimiter_with_the_most_aligned_rows() {
    let template = Some("{{ fields['the text'] }}");
    assert_eq!(import_prompts("id;The Text\n1;a,b,c\n2;d,e,f\n", template), ["a,b,c", "d,e,f"]);
}

#[test]
fn one_column_keeps_its_commas() {
    let file = "prompt\nHello, world\nYes; no, maybe\n\"Quoted, as Excel does\"\n\"Urgent, please\" she said\nprompt";
    let expected = ["Hello, world", "Yes; no, maybe", "Quoted, as Excel does", "\"Urgent, please\" she said", "prompt"];
    assert_eq!(import_prompts(file, None), expected);
    assert_eq!(import_prompts("Tickets\nprompt\na,b\nc,d\n", None), ["a,b", "c,d"]);
}

#[test]
fn the_header_decides_between_delimiters() {
    assert_eq!(import_prompts("id;prompt\n1;a,b,c\n2;d,e,f\n3;g,h,i\n", None), ["a,b,c", "d,e,f", "g,h,i"]);
}

#[test]
fn repeated_and_missing_names_lose_no_cell() {
    let mut spool = import_bytes(",prompt,Comment,comment,Comment 2,,\n0,hi,a,b,c,,d\n", None, None).unwrap();
    assert_eq!(spool.columns, ["column A", "prompt", "Comment", "comment 3", "Comment 2", "column G"]);
    assert_eq!(
        collect_drafts(&mut spool)[0].fields.as_str(),
        r#"{"column A":"0","prompt":"hi","Comment":"a","comment 3":"b","Comment 2":"c","column G":"d"}"#
    );
}

#[test]
fn a_missing_column_error_lists_the_existing_columns() {
    let expected = r#"there is no column "email"; the columns in the header on line 3 are "from", "body""#;
    assert_eq!(expect_invalid_input(import_bytes("Tickets\n\nfrom;body\nana;hi\n", TEMPLATE, None)), expected);
    assert!(
        expect_invalid_input(import_bytes(CSV, TEMPLATE, Some("ticket"))).starts_with(r#"there is no column "ticket""#)
    );
    assert!(
        expect_invalid_input(import_bytes("text\nhi\nno, thanks\n", None, None)).contains(r#"on line 1 are "text""#)
    );
    assert_eq!(import_prompts("body\nhi\n", Some("{{ body }}{{ note | default('!') }}")), ["hi!"]);
}

#[test]
fn a_value_that_is_a_columns_name_is_not_the_header() {
    let template = Some("{{ email }}");
    assert_eq!(import_prompts("channel,email\nemail,ana\nchat,bo\n", template), ["ana", "bo"]);
    assert!(
        expect_invalid_input(import_bytes("channel,from\nchat,bo\nemail,ana\nchat,cy\n", template, None))
            .starts_with("there is no column")
    );
}

#[test]
fn without_required_columns_a_title_needs_an_empty_row() {
    let template = Some("{{ fields['e-mail'] }}");
    assert_eq!(import_prompts("Tickets\n\nid,E-Mail\n1,ana\n", template), ["ana"]);
    assert!(
        expect_invalid_input(import_bytes("Tickets\nid,E-Mail\n1,ana\n", template, None))
            .starts_with("line 2: this row or one above")
    );
}

#[test]
fn shifted_cells_are_listed_by_line_and_row() {
    let file = "id,prompt,note\n1,\"two\nlines\",\n2,hello, world,\n\n3,cut short\n4,,x\n";
    assert_eq!(
        expect_invalid_input(import_bytes(file, None, None)),
        "3 rows are bad:\n  \
         line 4 (row 3 in a spreadsheet): 4 cells, but the header has 3; text with the delimiter in it needs quotes\n  \
         line 6 (row 5 in a spreadsheet): 2 cells, but the header has 3; text with a line break in it needs quotes\n  \
         line 7 (row 6 in a spreadsheet): the prompt is empty"
    );
}

#[test]
fn empty_cells_past_the_header_are_ignored() {
    let expected = ["Where is my kettle?", "Please close my account."];
    for padding in [",", ",,,", ", ,"] {
        let file = format!("id,prompt\n1,Where is my kettle?{padding}\n2,Please close my account.\n");
        assert_eq!(import_prompts(&file, None), expected, "{file}");
    }
    assert_eq!(import_prompts("id,prompt,note\n1,a,,\n2,b,note,,,\n3,c,\n", None), ["a", "b", "c"]);
}

#[test]
fn totals_and_units_are_not_tasks() {
    assert_eq!(
        expect_invalid_input(import_bytes("email,body,amount\n,,EUR\nTotal,,5\nbo,hi,7\nTotal:,,12\n", TEMPLATE, None)),
        "2 rows are bad:\n  \
         line 2: every column that the prompt reads is empty; fill in the row, or remove it\n  \
         line 5: this looks like a row of totals; remove it"
    );
    assert_eq!(import_prompts("E-Mail,note\nana,\n", Some("{{ fields['e-mail'] }}{{ note }}")), ["ana"]);
}

#[test]
fn an_unclosed_quote_is_reported() {
    for rest in ["\n3,c\n", "\n3,\"c\"\n4,d\n", ""] {
        let message = expect_invalid_input(import_bytes(format!("id,prompt\n1,a\n2,\"b{rest}"), None, None));
        assert!(message.starts_with("line 3: a quote opens a cell"), "{message}");
    }
    assert_eq!(import_prompts("id\tprompt\n1\t\"Urgent\" 27\" screen\n", None), ["\"Urgent\" 27\" screen"]);
}

#[test]
fn a_file_with_no_rows_is_rejected() {
    for file in ["", "\n,,\n", "id,prompt\n"] {
        assert_eq!(expect_invalid_input(import_bytes(file, None, None)), "there are no rows");
    }
}

#[test]
fn a_row_has_limits() {
    assert!(
        expect_too_large(import_bytes(format!("prompt\n{}", "a".repeat(MAX_ROW_BYTES + 1)), None, None))
            .starts_with("line 2 is")
    );
    assert!(
        expect_too_large(import_bytes(format!("prompt{}\nhi", ",a".repeat(MAX_COLUMNS)), None, None))
            .contains("4096 columns")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn written_csv_round_trips(
        rows in prop::collection::vec(["[a,;\"'|#\t\né]{0,6}", "[a,;\"'|#\t\né]{0,6}a"], 1..6),
        delimiter in prop::sample::select(b",;\t|".to_vec()),
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(b"\xEF\xBB\xBF".to_vec());
        writer.write_record(["note", "prompt"]).unwrap();
        rows.iter().for_each(|row| writer.write_record(row).unwrap());
        let read = import_prompts(writer.into_inner().unwrap(), Some("{{ note }}/{{ prompt }}"));
        prop_assert_eq!(read, rows.iter().map(|row| row.join("/")).collect::<Vec<_>>());
    }
}
