//! Rewrites JSON Schemas into what Claude accepts.
//!
//! The result only guides the model: tool inputs and answers are validated against the original. So an unsupported
//! constraint is moved to a description, and no property is ever renamed.

mod output;
mod standard;
mod tool;

pub use output::convert_output_schema;
pub use tool::convert_tool_schema;

use serde_json::{Map, Value};

type Object = Map<String, Value>;

/// Adds a paragraph to the schema's description.
fn append_description(schema: &mut Object, paragraph: String) {
    let description = match schema.get("description").and_then(Value::as_str) {
        Some(description) => format!("{description}\n\n{paragraph}"),
        None => paragraph,
    };
    schema.insert("description".into(), description.into());
}

/// How a keyword's value contains subschemas.
enum SubschemaLayout {
    Single,
    List,
    Map,
}

fn get_subschema_layout(keyword: &str) -> Option<SubschemaLayout> {
    match keyword {
        "items"
        | "contains"
        | "additionalProperties"
        | "propertyNames"
        | "not"
        | "if"
        | "then"
        | "else"
        | "unevaluatedItems"
        | "unevaluatedProperties"
        | "contentSchema" => Some(SubschemaLayout::Single),
        "allOf" | "anyOf" | "oneOf" | "prefixItems" => Some(SubschemaLayout::List),
        "properties" | "patternProperties" | "dependentSchemas" | "$defs" => Some(SubschemaLayout::Map),
        _ => None,
    }
}

/// Returns the direct subschemas of `schema`.
fn list_subschemas(schema: &mut Object) -> Vec<&mut Value> {
    let mut subschemas = Vec::new();
    for (keyword, value) in schema {
        match (get_subschema_layout(keyword), value) {
            (Some(SubschemaLayout::Single), value) => subschemas.push(value),
            (Some(SubschemaLayout::List), Value::Array(list)) => subschemas.extend(list),
            (Some(SubschemaLayout::Map), Value::Object(entries)) => subschemas.extend(entries.values_mut()),
            _ => {}
        }
    }
    subschemas
}
