//! The variables of rules and templates.

use super::error::{JsonError, VariableError};
use super::exact_json::{ExactJson, find_field};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::sync::Arc;
use turno_types::api::Outcome;
use turno_types::id::{CallId, TaskId};
use turno_types::json::Json;
use turno_types::time::Time;

/// The values of the variables. JSON is parsed only when a rule or template references it.
#[derive(Clone, Debug)]
pub struct Scope {
    pub task: Arc<TaskAttributes>,
    pub now: Time,
    /// `None` for a rule about a whole task.
    pub call: Option<CallId>,
    pub input: Json,
    /// The source of both `calls` and `results`.
    pub previous_calls: Vec<PreviousCall>,
    /// The tools for which `results` has a list, if only an empty one.
    pub tools: Arc<[String]>,
}

#[derive(Debug)]
pub struct TaskAttributes {
    pub id: TaskId,
    pub agent: String,
    pub fields: Json,
    pub submitter: Submitter,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Submitter {
    pub name: String,
    pub roles: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct PreviousCall {
    pub tool: Arc<str>,
    pub input: Json,
    pub outcome: Outcome,
    pub time: Time,
    /// The output of a call that succeeded.
    pub result: Option<Arc<str>>,
}

/// The constant paths that a rule or a template references, such as `results.search_user`.
#[derive(Debug, Default)]
pub(crate) struct ReferencedPaths(pub(super) BTreeSet<Vec<String>>);

impl ReferencedPaths {
    pub(crate) fn list_root_names(&self) -> BTreeSet<&str> {
        self.iter_child_names(&[]).collect()
    }

    /// Iterates over the referenced members of the value at `path`.
    pub(crate) fn iter_child_names(&self, path: &[&str]) -> impl Iterator<Item = &str> {
        let descendants = self.0.iter().filter(move |referenced| referenced.iter().zip(path).all(|(a, b)| a == b));
        descendants.filter_map(|referenced| referenced.get(path.len()).map(String::as_str))
    }

    /// Whether the value at `path` may be read, in whole or in part.
    fn overlaps_path(&self, path: &[&str]) -> bool {
        self.0.iter().any(|referenced| referenced.iter().zip(path).all(|(a, b)| a == b))
    }
}

impl Scope {
    pub(crate) const VARIABLE_NAMES: &[&str] = &["input", "call", "now", "task", "results", "calls"];

    /// Returns the variables in `paths` that have a value, parsing only the referenced parts.
    pub(super) fn resolve_variables<'a>(
        &self,
        paths: &'a ReferencedPaths,
    ) -> Result<Vec<(&'a str, ExactJson)>, VariableError> {
        let mut values = Vec::new();
        for name in paths.list_root_names() {
            let value = match (name, self.call) {
                ("input", _) => ExactJson::parse(self.input.as_str()),
                ("call", Some(call)) => Ok(ExactJson::from_members([("id", ExactJson::String(call.to_string()))])),
                ("now", _) => Ok(ExactJson::Time(self.now)),
                ("task", _) => self.task.to_exact_json(paths),
                ("results", _) => self.collect_results(paths),
                ("calls", _) => {
                    Ok(ExactJson::Array(self.previous_calls.iter().map(PreviousCall::to_exact_json).collect()))
                }
                _ => continue,
            };
            values.push((name, value.map_err(|error| VariableError { name: name.into(), error })?));
        }
        Ok(values)
    }

    fn collect_results(&self, paths: &ReferencedPaths) -> Result<ExactJson, JsonError> {
        // The configuration does not list the tools of `SERVER/*`, so the rule's own references are included.
        let wildcard_tools = paths.iter_child_names(&["results"]).filter(|tool| tool.contains("__"));
        let tools = self
            .tools
            .iter()
            .map(String::as_str)
            .chain(wildcard_tools)
            .chain(self.previous_calls.iter().map(|call| &*call.tool));
        let tools: BTreeSet<_> = tools.filter(|tool| paths.overlaps_path(&["results", tool])).collect();
        let lists = tools.into_iter().map(|tool| {
            let outputs =
                self.previous_calls.iter().filter(|call| *call.tool == *tool).filter_map(|call| call.result.as_deref());
            Ok((tool.to_owned(), ExactJson::Array(outputs.map(ExactJson::from_tool_output).collect::<Result<_, _>>()?)))
        });
        lists.collect::<Result<_, _>>().map(ExactJson::Object)
    }
}

impl TaskAttributes {
    fn to_exact_json(&self, paths: &ReferencedPaths) -> Result<ExactJson, JsonError> {
        let mut fields = if paths.overlaps_path(&["task", "fields"]) {
            ExactJson::parse(self.fields.as_str())?
        } else {
            ExactJson::Null
        };
        if let ExactJson::Object(fields) = &mut fields {
            let build_alias = |name: &str| Some((name.to_owned(), find_field(fields, name)?.clone()));
            let aliases: Vec<_> = paths.iter_child_names(&["task", "fields"]).filter_map(build_alias).collect();
            fields.extend(aliases);
        }
        let roles = ExactJson::Array(self.submitter.roles.iter().map(|role| role.as_str().into()).collect());
        Ok(ExactJson::from_members([
            ("id", ExactJson::String(self.id.to_string())),
            ("agent", self.agent.as_str().into()),
            ("batch", self.id.get_batch_id().map_or(ExactJson::Null, |batch| ExactJson::String(batch.to_string()))),
            ("fields", fields),
            ("submitter", ExactJson::from_members([("name", self.submitter.name.as_str().into()), ("roles", roles)])),
        ]))
    }
}

impl PreviousCall {
    fn to_exact_json(&self) -> ExactJson {
        ExactJson::from_members([
            ("tool", (*self.tool).into()),
            // An unparsable input was rejected as invalid, and must not make the rules of later calls fail.
            ("input", ExactJson::parse(self.input.as_str()).unwrap_or(ExactJson::Null)),
            ("outcome", ExactJson::String(self.outcome.to_string())),
            ("time", ExactJson::Time(self.time)),
        ])
    }
}

#[cfg(test)]
impl Scope {
    /// A call with this input, after one search that failed and one that succeeded.
    pub(super) fn new_example(input: &str) -> Self {
        let now = Time(1_800_000_000_000_000);
        let task = TaskAttributes {
            id: TaskId::without_batch(turno_types::id::IdPrefix::new(now, 1)),
            agent: "support".into(),
            fields: r#"{"Ticket ID": "007", "body": "{{ 1 + 1 }}"}"#.parse().unwrap(),
            submitter: Submitter { name: "ana".into(), roles: vec!["submit".into()] },
        };
        let search = |outcome, result: Option<&str>| PreviousCall {
            tool: "search".into(),
            input: r#"{"q": "ana"}"#.parse().unwrap(),
            outcome,
            time: Time(now.0 - 60_000_000),
            result: result.map(Into::into),
        };
        let search_output = r#"[{"id": 9007199254740993, "total": 19.99}]"#;
        Self {
            task: task.into(),
            now,
            call: None,
            input: input.parse().unwrap(),
            previous_calls: vec![search(Outcome::Error, None), search(Outcome::Ok, Some(search_output))],
            tools: ["search".to_owned(), "refund".to_owned()].into(),
        }
    }
}
