//! Converts a tool's input schema to what the API accepts: an object without combinators at the root, and only valid
//! property names.

use super::standard::normalize_schema;
use super::{Object, append_description, list_subschemas};
use serde_json::{Value, json};
use std::collections::HashSet;
use turno_types::json::Json;

const COMBINATORS: [&str; 4] = ["allOf", "anyOf", "oneOf", "$ref"];

pub fn convert_tool_schema(source: &Json) -> Value {
    let mut root = normalize_schema(source).root;
    if COMBINATORS.iter().any(|keyword| root.contains_key(*keyword)) {
        flatten_combinators(&mut root);
    }
    root.insert("type".into(), "object".into());
    move_invalid_names(&mut root);
    root.into()
}

/// Moves the properties of every branch to the root, and the combinators to its description.
fn flatten_combinators(root: &mut Object) {
    let original = Value::Object(root.clone());
    let mut collector =
        PropertyCollector { root: &original, visited_references: HashSet::new(), properties: Object::new() };
    let required = collector.visit_schema(&original);

    let combined: Object = COMBINATORS.iter().filter_map(|keyword| root.shift_remove_entry(*keyword)).collect();
    append_description(root, format!("The input as a whole must match: {}", Value::from(combined)));
    root.insert("properties".into(), collector.properties.into());
    if !required.is_empty() {
        root.insert("required".into(), required.into());
    }
}

struct PropertyCollector<'a> {
    root: &'a Value,
    visited_references: HashSet<&'a str>,
    properties: Object,
}

impl<'a> PropertyCollector<'a> {
    /// Collects the properties of `schema`, and returns the names that every branch requires.
    fn visit_schema(&mut self, schema: &'a Value) -> Vec<Value> {
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            let existing = self.properties.entry(name).or_insert_with(|| property.clone());
            if existing != property {
                match existing
                    .as_object_mut()
                    .filter(|existing| existing.len() == 1)
                    .and_then(|existing| existing.get_mut("anyOf"))
                {
                    Some(Value::Array(choices)) => choices.push(property.clone()),
                    _ => *existing = json!({ "anyOf": [existing.take(), property] }),
                }
            }
        }
        let iter_array = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
        let reference = schema["$ref"].as_str().filter(|reference| self.visited_references.insert(reference));
        let target = reference.and_then(|reference| self.root.pointer(reference.trim_start_matches('#')));

        let mut required: Vec<_> = iter_array("required").cloned().collect();
        for subschema in iter_array("allOf").chain(target) {
            required.extend(self.visit_schema(subschema));
        }
        for keyword in ["anyOf", "oneOf"] {
            let branches = iter_array(keyword).map(|branch| self.visit_schema(branch));
            let common =
                branches.reduce(|common, branch| common.into_iter().filter(|name| branch.contains(name)).collect());
            required.extend(common.into_iter().flatten());
        }
        let mut seen = HashSet::new();
        required.retain(|name| seen.insert(name.clone()));
        required
    }
}

/// Moves properties whose names the API rejects to `patternProperties`, where a pattern may contain any character.
fn move_invalid_names(schema: &mut Object) {
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        let (valid, invalid): (Object, Object) =
            std::mem::take(properties).into_iter().partition(|(name, _)| is_valid_name(name));
        *properties = valid;
        if !invalid.is_empty() {
            let names: Value = invalid.keys().cloned().collect();
            append_description(
                schema,
                format!("It also has these properties, described under patternProperties: {names}"),
            );
            if let Value::Object(patterns) = schema.entry("patternProperties").or_insert_with(|| json!({})) {
                patterns.extend(invalid.into_iter().map(|(name, property)| (build_exact_pattern(&name), property)));
            }
        }
    }
    list_subschemas(schema).into_iter().filter_map(Value::as_object_mut).for_each(move_invalid_names);
}

fn is_valid_name(name: &str) -> bool {
    (1..=64).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

/// Escapes only syntax characters, since ECMAScript regular expressions reject other escapes.
fn build_exact_pattern(name: &str) -> String {
    let escaped = name
        .chars()
        .flat_map(|character| r"\^$.*+?()[]{}|".contains(character).then_some('\\').into_iter().chain([character]));
    format!("^{}$", escaped.collect::<String>())
}
