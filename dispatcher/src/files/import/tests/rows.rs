use super::{TEMPLATE, build_agent, collect_drafts, expect_invalid_input, expect_too_large, import_bytes};
use crate::files::import::{MAX_FILE_BYTES, Spool, build_draft};
use turno_types::api::Row;

fn parse_row(json: &str) -> Row {
    serde_json::from_str(json).unwrap()
}

#[test]
fn a_prompt_comes_from_the_row_then_the_template_then_a_field() {
    let fields = r#""fields": {"email": "ana", "body": "hi", "Prompt": "field"}"#;
    let prompt = |template, json: String| build_draft(&build_agent(template), parse_row(&json)).unwrap().prompt;
    assert_eq!(prompt(TEMPLATE, format!(r#"{{"prompt": "own", {fields}}}"#)), "own");
    assert_eq!(prompt(TEMPLATE, format!("{{{fields}}}")), "From ana: hi");
    assert_eq!(prompt(None, format!("{{{fields}}}")), "field");
}

#[test]
fn an_invalid_row_is_rejected() {
    let agent = build_agent(None);
    assert!(expect_invalid_input(build_draft(&agent, parse_row("{}"))).starts_with("there is no prompt"));
    assert_eq!(expect_invalid_input(build_draft(&agent, parse_row(r#"{"prompt": " \n"}"#))), "the prompt is empty");
    assert_eq!(
        expect_invalid_input(build_draft(&agent, parse_row(r#"{"prompt": "a", "key": " "}"#))),
        "the key is empty"
    );
    assert!(
        expect_invalid_input(build_draft(&agent, parse_row(r#"{"prompt": "a", "fields": []}"#)))
            .contains("must be a JSON object")
    );
    let long_key = Row { key: Some("k".repeat(1025)), ..parse_row(r#"{"prompt": "a"}"#) };
    assert_eq!(expect_too_large(build_draft(&agent, long_key)), "the key is larger than the limit of 1024 bytes");
}

#[test]
fn the_first_twenty_bad_rows_are_listed_and_the_rest_counted() {
    let message = expect_invalid_input(Spool::from_rows(vec![parse_row(r#"{"prompt": ""}"#); 25], &build_agent(None)));
    assert!(message.starts_with("25 rows are bad:\n  row 1: the prompt is empty\n"), "{message}");
    assert!(message.ends_with("row 20: the prompt is empty\n  and 5 more"), "{message}");
}

#[test]
fn a_repeated_key_is_dropped_or_rejected() {
    let spool = import_bytes("id,prompt\n1,a\n2,b\n 1,a\n", None, Some("id")).unwrap();
    assert_eq!((spool.row_count, spool.duplicate_count), (2, 1));
    let message = expect_invalid_input(import_bytes("id,prompt\n1,a\n2,b\n1,c\n", None, Some("id")));
    assert_eq!(message, r#"line 4: line 2 has the same key, "1", but differs"#);
    assert_eq!(import_bytes("prompt\na\na\n", None, None).unwrap().row_count, 2);
}

#[test]
fn a_key_is_the_same_in_every_format_and_never_a_rounded_one() {
    for file in ["id,prompt\n 12 ,a", "id,prompt\n12.0,a", r#"{"id":12,"prompt":"a"}"#, r#"{"ID":12.0,"prompt":"a"}"#] {
        assert_eq!(
            collect_drafts(&mut import_bytes(file, None, Some("id")).unwrap())[0].key.as_deref(),
            Some("12"),
            "{file}"
        );
    }
    assert!(
        expect_invalid_input(import_bytes("id,prompt\n1.23457E+18,a\n", None, Some("id")))
            .contains("has rounded the key")
    );
}

#[test]
fn the_digest_depends_only_on_the_content() {
    let digest = |file: &str, template, key| import_bytes(file, template, key).unwrap().digest;
    let file = "id,prompt\n1,café\n2,b\n";
    let expected = digest(file, None, None);
    assert_eq!(digest(file, Some("Edited: {{ prompt }}"), None), expected);
    assert_eq!(digest("Prompt;ID;empty\nb;2;\ncafe\u{301};1;\n", None, None), expected);
    assert_eq!(digest(r#"[{"id":1,"prompt":"caf\u00e9"},{"id":2,"prompt":"b","x":null}]"#, None, None), expected);
    assert_ne!(digest("id,prompt\n2,café\n1,b\n", None, None), expected);
    assert_ne!(digest(&format!("{file}2,b\n"), None, None), expected);
    assert_eq!(digest(file, None, Some("id")), expected);
    assert_eq!(digest(&format!("{file}2,b\n"), None, Some("id")), digest(&format!("{file}2,b\n"), None, None));

    let nested = |inner: &str| digest(&format!(r#"{{"prompt":"a","n":{{{inner}}}}}"#), None, None);
    assert_eq!(nested(r#""a":"é","b":1"#), nested(r#""b": 1, "a": "\u00e9""#));
    assert_ne!(nested(r#""a":12345678901234567890123"#), nested(r#""a":12345678901234567890124"#));
}

#[test]
fn chunks_are_bounded_and_can_be_read_again() {
    let rows = (0..9).map(|n| Row { prompt: Some(n.to_string().repeat(300_000)), ..Row::default() }).collect();
    let mut spool = Spool::from_rows(rows, &build_agent(None)).unwrap();
    assert_eq!([2, 100, 100, 100].map(|max_count| spool.next_chunk(max_count).unwrap().len()), [2, 4, 3, 0]);
    spool.rewind().unwrap();
    assert_eq!(collect_drafts(&mut spool).iter().map(|draft| &draft.prompt[..1]).collect::<String>(), "012345678");
}

#[test]
fn prompt_only_rows_add_a_prompt_column() {
    let rows = vec![parse_row(r#"{"fields": {"email": "ana", "body": "hi"}}"#), parse_row(r#"{"prompt": "own"}"#)];
    assert_eq!(Spool::from_rows(rows, &build_agent(TEMPLATE)).unwrap().columns, ["email", "body", "prompt"]);
}

#[test]
fn a_file_past_the_limit_is_not_read() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(MAX_FILE_BYTES + 1).unwrap();
    let message = expect_too_large(Spool::from_file(file, None, &build_agent(None), None));
    assert_eq!(message, "the file is larger than the limit of 1 GiB");
}
