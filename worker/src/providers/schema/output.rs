//! Converts an output schema to the subset that structured outputs compile into a grammar.

use super::standard::{NormalizedSchema, normalize_schema};
use super::{Object, append_description, list_subschemas};
use serde_json::Value;
use turno_types::json::Json;

const MAX_OPTIONAL_PROPERTIES: usize = 24;
const MAX_UNIONS: usize = 16;
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"];
/// The API can reject these beside `enum`, `const` or a combinator.
const TYPE_KEYWORDS: [&str; 4] = ["type", "format", "items", "minItems"];

/// Returns `None` if the API would reject the schema, or if the conversion would exclude intended values, as it would
/// for a free-form object by allowing only `{}`.
pub fn convert_output_schema(source: &Json) -> Option<Value> {
    let NormalizedSchema { mut root, is_recursive } = normalize_schema(source);
    let mut complexity = Complexity::default();
    restrict_schema(&mut root, &mut complexity)?;
    (!is_recursive && complexity.optional_count <= MAX_OPTIONAL_PROPERTIES && complexity.union_count <= MAX_UNIONS)
        .then(|| root.into())
}

#[derive(Default)]
struct Complexity {
    optional_count: usize,
    union_count: usize,
}

fn restrict_schema(schema: &mut Object, complexity: &mut Complexity) -> Option<()> {
    if !schema.contains_key("anyOf")
        && let Some(choices) = schema.shift_remove("oneOf")
    {
        schema.insert("anyOf".into(), choices);
    }
    if !is_expressible(schema) {
        return None;
    }
    schema.shift_remove("additionalProperties");
    remove_type_beside_literals(schema);
    let is_typed = !["enum", "const", "anyOf", "allOf", "$ref"].iter().any(|keyword| schema.contains_key(*keyword));
    let (supported, unsupported): (Object, Object) = std::mem::take(schema)
        .into_iter()
        .partition(|(key, value)| is_supported(key, value) && (is_typed || !TYPE_KEYWORDS.contains(&key.as_str())));
    *schema = supported;
    if !unsupported.is_empty() {
        append_description(schema, format!("It must also satisfy: {}", Value::from(unsupported)));
    }
    for child in list_subschemas(schema) {
        restrict_schema(child.as_object_mut()?, complexity)?;
    }

    complexity.union_count +=
        usize::from(schema.contains_key("anyOf") || schema.get("type").is_some_and(Value::is_array));
    if let Some(Value::Object(properties)) = schema.get("properties") {
        complexity.optional_count += properties.len().saturating_sub(get_array(schema, "required").len());
        schema.entry("type").or_insert("object".into());
        schema.insert("additionalProperties".into(), false.into());
    }
    Some(())
}

/// Removes `type` where `enum` or `const` lists the values, along with the `enum` values that it excluded.
fn remove_type_beside_literals(schema: &mut Object) {
    if !schema.contains_key("enum") && !schema.contains_key("const") {
        return;
    }
    let types = match schema.shift_remove("type") {
        Some(Value::Array(types)) => types,
        Some(single_type) => vec![single_type],
        None => return,
    };
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| types.iter().any(|name| has_type(value, name)));
    }
}

fn has_type(value: &Value, type_name: &Value) -> bool {
    match value {
        Value::Null => type_name == "null",
        Value::Bool(_) => type_name == "boolean",
        Value::String(_) => type_name == "string",
        _ => {
            type_name == "number"
                || type_name == "integer" && value.as_f64().is_some_and(|number| number.fract() == 0.0)
        }
    }
}

fn is_expressible(schema: &Object) -> bool {
    let has_keyword = |keyword: &&str| schema.contains_key(*keyword);
    let allows_type = |kind: &str| {
        schema.get("type").is_some_and(|declared| declared == kind) || get_array(schema, "type").contains(&kind.into())
    };
    let has_combinator = ["anyOf", "allOf", "$ref"].iter().any(has_keyword);
    let is_scalar = |value: &Value| !value.is_object() && !value.is_array();

    if ["patternProperties", "prefixItems", "oneOf"].iter().any(has_keyword)
        || schema.get("additionalProperties").is_some_and(|additional| additional != false)
        || get_array(schema, "allOf").len() > 1
        || !get_array(schema, "enum").iter().chain(schema.get("const")).all(is_scalar)
    {
        return false;
    }
    match schema.get("properties").and_then(Value::as_object) {
        Some(properties) => {
            let is_listed = |name: &Value| name.as_str().is_some_and(|name| properties.contains_key(name));
            !has_combinator && !properties.is_empty() && get_array(schema, "required").iter().all(is_listed)
        }
        None if allows_type("object") => false,
        None if allows_type("array") => has_keyword(&"items"),
        None => has_combinator || ["type", "enum", "const"].iter().any(has_keyword),
    }
}

fn is_supported(keyword: &str, value: &Value) -> bool {
    match keyword {
        "type" | "properties" | "required" | "items" | "enum" | "const" | "anyOf" | "allOf" | "$ref" | "$defs"
        | "title" | "description" => true,
        "format" => FORMATS.iter().any(|format| value == format),
        "minItems" => value == 0 || value == 1,
        _ => false,
    }
}

fn get_array<'a>(schema: &'a Object, keyword: &str) -> &'a [Value] {
    schema.get(keyword).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}
