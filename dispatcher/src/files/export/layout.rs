//! The columns of a results table, and a task's cells in them.

use crate::files::import::PROMPT_FIELD;
use crate::files::import::fields::{self, normalize_name};
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::collections::HashSet;
use turno_types::api::{Outcome, State, Task};
use turno_types::id::TaskId;
use turno_types::json::Json;
use turno_types::money::Usd;
use turno_types::tool::Effect;

const BEFORE_PROPERTIES: [&str; 4] = ["task_id", "state", "reason", "answer"];
const AFTER_PROPERTIES: [&str; 3] = ["writes", "cost", "trace_id"];
/// Last, and optional in a results table, since the first release did not write it.
const DETAIL: &str = "detail";
/// Prepended to the name of a result column or an answer property until the name is unique.
const RESULT_PREFIX: &str = "turno_";
const PROPERTY_PREFIX: &str = "answer_";

pub struct ColumnLayout {
    pub header: Vec<String>,
    columns: Vec<String>,
    /// The top-level properties of the agent's `output_schema`.
    properties: Vec<String>,
}

pub enum ResultCell {
    Text(String),
    Cost(Usd),
}

impl ResultCell {
    pub fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Cost(cost) => f64::from(cost).to_string(),
        }
    }
}

impl ColumnLayout {
    pub fn new(columns: &[String], answer_schema: Option<&Json>) -> Self {
        let columns = if columns.is_empty() { vec![PROMPT_FIELD.into()] } else { columns.to_vec() };
        let properties = list_answer_properties(answer_schema);

        // On a name collision, input columns take precedence over result columns, and those over answer properties.
        let mut used_names: HashSet<_> = columns.iter().map(|name| normalize_name(name)).collect();
        let mut make_unique_name = |prefix: &str, name: &str| {
            let mut name = name.to_owned();
            while !used_names.insert(normalize_name(&name)) {
                name.insert_str(0, prefix);
            }
            name
        };
        let before = BEFORE_PROPERTIES.map(|name| make_unique_name(RESULT_PREFIX, name));
        let after = AFTER_PROPERTIES.map(|name| make_unique_name(RESULT_PREFIX, name));
        let answer: Vec<_> = properties.iter().map(|name| make_unique_name(PROPERTY_PREFIX, name)).collect();
        // After the properties, so that one named `detail` keeps its name.
        let detail = make_unique_name(RESULT_PREFIX, DETAIL);
        let header = columns.iter().cloned().chain(before).chain(answer).chain(after).chain([detail]).collect();
        Self { header, columns, properties }
    }

    pub fn build_cells(&self, task: &Task) -> impl Iterator<Item = ResultCell> + use<> {
        let input_fields = fields::parse_fields(&task.fields).unwrap_or_default();
        let mut cells = Vec::with_capacity(self.header.len());
        cells.extend(self.columns.iter().map(|name| match input_fields.get(name) {
            Some(value) => fields::to_cell_text(value).into_owned(),
            None if name == PROMPT_FIELD => task.prompt.clone(),
            None => String::new(),
        }));

        let removed = task.removed.map(|removal| format!("({removal})"));
        let answer = task.answer.as_deref().or(removed.as_deref()).unwrap_or_default();
        let reason = task.reason.map(|reason| reason.to_string()).unwrap_or_default();
        cells.extend([task.id.to_string(), task.state.to_string(), reason, answer.into()]);

        // Only a completed task's answer has passed the schema.
        let validated_answer = (task.state == State::Completed && !self.properties.is_empty()).then_some(answer);
        let answer_fields: fields::RawFields =
            validated_answer.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let get_property =
            |name| answer_fields.get(name).map(|value| fields::to_cell_text(value).into_owned()).unwrap_or_default();
        cells.extend(self.properties.iter().map(get_property));

        cells.push(format_writes(task));
        let last_cells = [
            ResultCell::Cost(task.cost),
            ResultCell::Text(task.trace_id.clone()),
            ResultCell::Text(format_detail(task)),
        ];
        cells.into_iter().map(ResultCell::Text).chain(last_cells)
    }
}

/// Returns the top-level properties of an agent's `output_schema`, in order.
pub fn list_answer_properties(answer_schema: Option<&Json>) -> Vec<String> {
    #[derive(Deserialize)]
    struct Schema {
        properties: IndexMap<String, IgnoredAny>,
    }

    let schema = answer_schema.and_then(|schema| schema.parse::<Schema>().ok());
    schema.into_iter().flat_map(|schema| schema.properties.into_keys()).collect()
}

/// Returns why the task waits, failed or was cancelled, then a line for each call that failed.
fn format_detail(task: &Task) -> String {
    let failed_calls = task
        .calls
        .iter()
        .filter(|call| !matches!(call.outcome, Outcome::Ok | Outcome::Pending | Outcome::Skipped | Outcome::Cancelled));
    let call_lines = failed_calls.filter_map(|call| {
        let message = call.result.as_ref()?.split_whitespace().collect::<Vec<_>>().join(" ");
        Some(format!("{}: {}: {message}", call.outcome, call.tool.escape_debug()))
    });
    task.detail.clone().into_iter().chain(call_lines).collect::<Vec<_>>().join("\n")
}

/// Returns the normalized names of the columns that a results download added to a row, even if the user has since moved or
/// deleted some. `cells` are the row's normalized names and values.
pub fn find_result_columns(cells: &[(String, String)], answer_properties: &[String]) -> Vec<String> {
    /// A user's own file can have a few of the names, such as `state` and `reason`.
    const MIN_RESULT_NAME_COUNT: usize = 3;

    let mut remaining: Vec<_> = cells.iter().map(|(name, _)| name.as_str()).collect();
    let is_task_id = |(name, value): &&(String, String)| name.ends_with("task_id_") && value.parse::<TaskId>().is_ok();
    // Results that were submitted and downloaded again have one set of result columns for each download.
    let download_count = cells.iter().filter(is_task_id).count().max(remaining.contains(&"writes_").into());
    let mut result_columns = Vec::new();
    for _ in 0..download_count {
        let names = BEFORE_PROPERTIES.iter().chain(&AFTER_PROPERTIES).chain([&DETAIL]);
        result_columns.extend(names.filter_map(|name| take_most_prefixed(&mut remaining, RESULT_PREFIX, name)));
        if result_columns.len() < MIN_RESULT_NAME_COUNT {
            return Vec::new();
        }
        let properties = answer_properties.iter();
        result_columns.extend(properties.filter_map(|name| take_most_prefixed(&mut remaining, PROPERTY_PREFIX, name)));
    }
    result_columns
}

/// Removes and returns the one of `columns` that is `name` after the most repetitions of `prefix`.
fn take_most_prefixed(columns: &mut Vec<&str>, prefix: &str, name: &str) -> Option<String> {
    let name = normalize_name(name);
    let is_variant =
        |column: &str| column.strip_suffix(&name).is_some_and(|rest| rest.trim_start_matches(prefix).is_empty());
    let index =
        (0..columns.len()).filter(|index| is_variant(columns[*index])).max_by_key(|index| columns[*index].len())?;
    Some(columns.swap_remove(index).into())
}

/// Returns a line for each call that is not known to be a read: `ok: refund_order {"amount":5}`.
fn format_writes(task: &Task) -> String {
    let writes = task.calls.iter().filter(|call| call.effect != Some(Effect::Read));
    // The model may invent a tool's name, and must not be able to forge a line with it.
    let lines =
        writes.map(|call| format!("{}: {} {}", call.outcome, call.tool.escape_debug(), call.input.to_compact()));
    lines.collect::<Vec<_>>().join("\n")
}

/// Whether these are the columns of a results table.
pub fn is_results_header(names: &[String]) -> bool {
    let names: HashSet<_> = names.iter().map(|name| normalize_name(name)).collect();
    BEFORE_PROPERTIES.iter().chain(&AFTER_PROPERTIES).all(|name| names.contains(&normalize_name(name)))
}
