use super::ResultsWriter;
use crate::files::import::tests::{collect_drafts, import_bytes};
use calamine::{Data, Reader, Xlsx};
use serde_json::{Value, json};
use std::io::{self, Cursor, Write};
use turno_types::api::{Call, Format, Outcome, Reason, State, Task};
use turno_types::id::{CallId, IdPrefix, TaskId};
use turno_types::json::Json;
use turno_types::money::Usd;
use turno_types::time::Time;
use turno_types::tool::Effect;

const TRICKY_CELLS: [&str; 12] = [
    "=1+1",
    "+34 600 123 456",
    "-2+3",
    "@SUM(A1)",
    "\t=1",
    "\n=1",
    "＝1",
    "'=1",
    "'tis",
    "-12.50",
    "a,\"b\"\nc \u{1B}[0m _x0041_ <&> \u{FFFF}",
    "1234567890123456789",
];

fn build_task(fields: Value) -> Task {
    let id = TaskId::without_batch(IdPrefix::new(Time(1_000_000), 1));
    let task = json!({
        "id": id, "agent": "support", "submitter": "ops", "prompt": "Help", "fields": fields, "state": "completed",
        "answer": "Done", "messages": [], "version": 0, "cost_is_estimate": false, "calls": [], "turns": [], "usage": {}, "cost": 0.0125, "trace_id": "abc",
        "created_at": "2027-01-01T00:00:00Z",
    });
    serde_json::from_str(&task.to_string()).unwrap()
}

fn build_call(task: &Task, tool: &str, effect: Effect, outcome: Outcome) -> Call {
    let call = json!({
        "id": CallId { task: task.id, index: 0 }, "tool": tool, "effect": effect, "outcome": outcome,
        "turn": 0, "input": {"amount": 5}, "approvers": [], "may_have_written": false,
    });
    serde_json::from_str(&format!("{call:#}")).unwrap()
}

fn export_tasks(format: Format, columns: &[&str], schema: Option<Value>, tasks: &[Task]) -> Vec<u8> {
    let columns: Vec<_> = columns.iter().map(|&name| name.into()).collect();
    let mut writer =
        ResultsWriter::new(format, &columns, schema.as_ref().map(Json::from_value).as_ref(), Vec::new()).unwrap();
    tasks.iter().for_each(|task| writer.write_row(task).unwrap());
    writer.finish_file().unwrap()
}

fn parse_csv(csv: &[u8]) -> Vec<Vec<String>> {
    csv::ReaderBuilder::new().has_headers(false).from_reader(csv).deserialize().map(Result::unwrap).collect()
}

fn read_sheet(xlsx: &[u8], name: &str) -> Vec<Vec<Data>> {
    Xlsx::new(Cursor::new(xlsx)).unwrap().worksheet_range(name).unwrap().rows().map(<[_]>::to_vec).collect()
}

#[test]
fn csv_has_input_columns_then_result_columns() {
    let mut task = build_task(json!({"body": "Café", "id": 7, "tags": ["a"]}));
    task.calls = vec![
        build_call(&task, "search", Effect::Read, Outcome::Ok),
        build_call(&task, "refund", Effect::Idempotent, Outcome::Ok),
        build_call(&task, "email", Effect::Write, Outcome::Skipped),
    ];
    let expected = format!(
        "\u{FEFF}id,body,tags,note,task_id,state,reason,answer,writes,cost,trace_id,detail\r\n\
         7,Café,\"[\"\"a\"\"]\",,{},completed,,Done,\
         \"ok: refund {{\"\"amount\"\":5}}\nskipped: email {{\"\"amount\"\":5}}\",0.0125,abc,\r\n",
        task.id
    );
    assert_eq!(
        String::from_utf8(export_tasks(Format::Csv, &["id", "body", "tags", "note"], None, &[task])),
        Ok(expected)
    );
}

#[test]
fn the_detail_column_explains_a_failure_and_each_failed_call() {
    let mut task = Task { state: State::Failed, detail: Some("the model declined".into()), ..build_task(json!({})) };
    let failed_call = build_call(&task, "email", Effect::Write, Outcome::Error);
    task.calls = vec![Call { result: Some("550 no such\nmailbox".into()), ..failed_call }];
    let rows = parse_csv(&export_tasks(Format::Csv, &[], None, &[task]));
    assert_eq!([&rows[0][8], &rows[1][8]], ["detail", "the model declined\nerror: email: 550 no such mailbox"]);
}

#[test]
fn with_no_columns_the_prompt_is_shown() {
    let rows = parse_csv(&export_tasks(Format::Csv, &[], None, &[build_task(json!({}))]));
    assert_eq!([&rows[0][0], &rows[1][0]], ["prompt", "Help"]);
}

#[test]
fn only_a_completed_answer_fills_the_schemas_columns() {
    let completed =
        Task { answer: Some(r#"{"cost": 19.90, "topic": "cards"}"#.into()), ..build_task(json!({"State": "open"})) };
    let failed = Task { state: State::Failed, reason: Some(Reason::BadAnswer), ..completed.clone() };
    let schema = json!({"properties": {"topic": {}, "cost": {}}});
    let rows = parse_csv(&export_tasks(Format::Csv, &["State"], Some(schema), &[completed, failed]));
    assert_eq!(
        rows[0].join(","),
        "State,task_id,turno_state,reason,answer,topic,answer_cost,writes,cost,trace_id,detail"
    );
    assert_eq!([0, 2, 3, 5, 6].map(|column| &rows[1][column]), ["open", "completed", "", "cards", "19.90"]);
    assert_eq!([0, 2, 3, 5, 6].map(|column| &rows[2][column]), ["open", "failed", "bad_answer", "", ""]);
}

#[test]
fn no_csv_cell_is_a_formula() {
    let rows =
        parse_csv(&export_tasks(Format::Csv, &["=h"], None, &TRICKY_CELLS.map(|text| build_task(json!({"=h": text})))));
    let cells: Vec<_> = rows.iter().map(|row| &row[0]).take(11).collect();
    let expected =
        ["'=h", "'=1+1", "'+34 600 123 456", "'-2+3", "'@SUM(A1)", "'\t=1", "'\n=1", "'＝1", "''=1", "'tis", "-12.50"];
    assert_eq!(cells, expected);
}

#[test]
fn no_part_of_a_cell_calls_anything_when_it_is_split_at_semicolons() {
    let text = "a;=HYPERLINK(B1);'+cmd|x\n- Order 12 (shipped)\n-SUM(1);-5";
    let mut escaped = super::formula::escape_formula(text.into());
    assert_eq!(escaped, "a;'=HYPERLINK(B1);''+cmd|x\n- Order 12 (shipped)\n'-SUM(1);-5");
    super::formula::unescape_formula(&mut escaped);
    assert_eq!(escaped, text);
}

#[test]
fn xlsx_cells_are_strings_apart_from_the_cost() {
    let file = export_tasks(Format::Xlsx, &["=h"], None, &TRICKY_CELLS.map(|text| build_task(json!({"=h": text}))));
    let rows = read_sheet(&file, "Results");
    assert_eq!(
        rows[1..].iter().map(|row| row[0].clone()).collect::<Vec<_>>(),
        TRICKY_CELLS.map(|t| Data::String(t.into()))
    );
    assert_eq!(rows[1][6], Data::Float(Usd(12_500_000).into()));
    assert!(Xlsx::new(Cursor::new(file)).unwrap().worksheet_formula("Results").unwrap().is_empty());
}

#[test]
fn results_can_be_submitted_again() {
    let tasks = TRICKY_CELLS.map(|text| build_task(json!({"body": text, "State": "open"})));
    for format in [Format::Csv, Format::Xlsx] {
        let mut spool =
            import_bytes(export_tasks(format, &["body", "State"], None, &tasks), Some("{{ body }}"), None).unwrap();
        assert_eq!(
            collect_drafts(&mut spool).iter().map(|draft| &draft.prompt).collect::<Vec<_>>(),
            TRICKY_CELLS,
            "{format}"
        );
    }
}

#[test]
fn oversized_text_continues_on_the_overflow_sheet() {
    let answer = "a😀".repeat(30_000);
    let file = export_tasks(Format::Xlsx, &[], None, &[Task { answer: Some(answer.clone()), ..build_task(json!({})) }]);
    let start = read_sheet(&file, "Results")[1][4].to_string();
    let rest: Vec<_> = read_sheet(&file, "Overflow")[1..].iter().map(|row| row[2].to_string()).collect();
    assert!(rest.iter().chain([&start]).all(|cell| cell.encode_utf16().count() <= 32_767));
    assert_eq!(start.replace(" [continued in the sheet Overflow]", &rest.concat()), answer);
}

#[test]
fn a_task_is_one_line_of_json() {
    let mut task = build_task(json!({}));
    task.fields = "{\r\n\"id\": 12345678901234567890123,\n\"a\": \"b\\nc\"}".parse().unwrap();
    let file = String::from_utf8(export_tasks(Format::Jsonl, &[], None, &[task.clone(), task])).unwrap();
    let fields = |line| serde_json::from_str::<Task>(line).unwrap().fields.to_compact().to_string();
    assert_eq!(file.lines().map(fields).collect::<Vec<_>>(), [r#"{"id":12345678901234567890123,"a":"b\nc"}"#; 2]);
}

#[test]
fn a_broken_pipe_is_an_error() {
    struct ClosingPipe(usize);

    impl Write for ClosingPipe {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 = self.0.checked_sub(bytes.len()).ok_or(io::ErrorKind::BrokenPipe)?;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    for format in [Format::Csv, Format::Jsonl, Format::Xlsx] {
        let mut writer = ResultsWriter::new(format, &[], None, ClosingPipe(100)).unwrap();
        assert!(writer.write_row(&build_task(json!({}))).and_then(|()| writer.finish_file()).is_err(), "{format}");
    }
}
