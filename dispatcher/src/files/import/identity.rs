//! The identity of a row: a digest of every column except those that a results download added.

use super::fields::{self, RawFields, normalize_name};
use super::{PROMPT_FIELD, TaskDraft};
use crate::files::export::find_result_columns;
use serde_json::value::RawValue;
use turno_types::digest::Digest;
use turno_types::id::TaskId;
use turno_types::json::Json;

/// Returns the same digest for a row in any format, in any column order, and inside a results file.
/// `answer_properties` are the top-level properties of the agent's `output_schema`.
pub fn compute_row_identity(draft: &TaskDraft, answer_properties: &[String]) -> Digest {
    let members = fields::parse_fields(&draft.fields).unwrap_or_default();
    let Some((fields, prompt)) = parse_exported_task(&members) else {
        return hash_columns(members, &draft.prompt, answer_properties);
    };
    hash_columns(fields::parse_fields(&fields).unwrap_or_default(), &prompt, answer_properties)
}

/// Returns the original fields and prompt if `members` is a line of JSON Lines results.
fn parse_exported_task(members: &RawFields) -> Option<(Json, String)> {
    fields::to_cell_text(members.get("id")?).parse::<TaskId>().ok()?;
    let prompt = fields::to_cell_text(members.get(PROMPT_FIELD)?).into_owned();
    Some((Json::from(*members.get("fields")?), prompt))
}

fn hash_columns(members: RawFields, prompt: &str, answer_properties: &[String]) -> Digest {
    let mut cells: Vec<_> = members.iter().map(|(name, value)| (normalize_name(name), normalize_cell(value))).collect();
    // A row that is only a prompt has a `prompt` column in its results.
    if cells.is_empty() {
        let prompt = serde_json::value::to_raw_value(prompt).expect("a string is valid JSON");
        cells.push((normalize_name(PROMPT_FIELD), normalize_cell(&prompt)));
    }
    let result_columns = find_result_columns(&cells, answer_properties);
    cells.retain(|(name, value)| !value.is_empty() && !result_columns.contains(name));
    cells.sort_unstable();
    let parts: Vec<_> = cells.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]).collect();
    Digest::from_parts(&parts)
}

/// Also undoes what a results table does to a value: nested JSON becomes text, and a formula gets an apostrophe.
fn normalize_cell(value: &RawValue) -> String {
    let text = fields::to_canonical_text(value);
    if value.get().starts_with('"')
        && text.starts_with(['{', '['])
        && let Ok(nested) = serde_json::from_str::<&RawValue>(&text)
    {
        return fields::to_canonical_text(nested);
    }
    text.trim_start_matches('\'').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::import::tests::{collect_drafts, import_bytes};

    const TASK_ID: &str = "task_01a3185c5005298baeb0a485_1";

    fn compute_identity(file: &str) -> Digest {
        compute_row_identity(&collect_drafts(&mut import_bytes(file, None, None).unwrap())[0], &["topic".into()])
    }

    #[test]
    fn result_columns_are_not_part_of_the_identity() {
        let expected = compute_identity("id,prompt,state\n1,+34 600,open\n");
        let header = "id,prompt,state,task_id,turno_state,reason,answer,topic,writes,cost,trace_id,detail";
        for file in [
            format!("{header}\n1,'+34 600,open,{TASK_ID},failed,refusal,No,billing,ok: mail,0.1,abc,Declined\n"),
            format!("Answer,ID,Prompt,State,task_id,turno_state\nDone,1,'+34 600,open,{TASK_ID},completed\n"),
            "id,prompt,state,turno_state,answer,writes\n1,+34 600,open,completed,Done,ok: mail\n".into(),
            format!(r#"{{"id":"{TASK_ID}","prompt":"x","fields":{{"id":1,"prompt":"+34 600","state":"open"}}}}"#),
        ] {
            assert_eq!(compute_identity(&file), expected, "{file}");
        }
        let reopened = format!("{header}\n1,'+34 600,reopened,{TASK_ID},completed,,,,,,,\n");
        assert_ne!(compute_identity(&reopened), expected);
    }

    #[test]
    fn a_users_column_with_the_name_of_a_result_column_counts() {
        let compute = |cost| compute_identity(&format!("task_id,prompt,state,reason,cost\n7,a,open,late,{cost}\n"));
        assert_ne!(compute(5), compute(6));
        let compute = |row| compute_identity(&format!("task_id,prompt\n{}{row},Follow up\n", &TASK_ID[..30]));
        assert_ne!(compute(1), compute(2));
    }

    #[test]
    fn the_format_is_not_part_of_the_identity() {
        assert_eq!(compute_identity(r#"["Hello"]"#), compute_identity("prompt\nHello\n"));
        let nested = compute_identity(r#"{"prompt":"a","tags":{"b":1,"a":2}}"#);
        assert_eq!(nested, compute_identity("prompt,tags\na,\"{\"\"b\"\":1,\"\"a\"\":2}\"\n"));
    }
}
