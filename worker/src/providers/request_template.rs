//! Builds the part of a request that is constant for the lifetime of a task.

use super::schema;
use serde_json::{Map, Value, json};
use turno_config::AgentConfig;
use turno_types::json::Json;
use turno_types::tool::ToolDefinition;

/// Returns the value of [`ProviderRequest::request_template`](super::ProviderRequest::request_template).
pub fn build_request_template(agent: &AgentConfig, model: &str, tools: &[ToolDefinition]) -> Json {
    let mut parameters: Map<String, Value> =
        agent.request.as_ref().and_then(|json| json.parse().ok()).unwrap_or_default();
    let mut system: Vec<_> = agent.system.iter().filter(|text| !text.trim().is_empty()).map(build_text_block).collect();
    let mut tools: Vec<_> = tools.iter().map(build_tool).collect();

    let mut template = json!({ "model": model });
    if let Some(source) = agent.output_schema.as_ref().map(|schema| schema.get_source()) {
        match schema::convert_output_schema(source) {
            Some(schema) => {
                template["output_config"] = json!({ "format": { "type": "json_schema", "schema": schema } })
            }
            None => system.push(build_text_block(format!(
                "Your final answer must be JSON that matches this schema, with no other text and no code fence: {}",
                source.to_compact()
            ))),
        }
    }

    // The top-level `cache_control` caches the conversation as it grows. The one on the last system block or tool lets
    // all tasks of the agent share that prefix. Both have the same TTL, since the API rejects a short TTL before a long
    // one.
    let cache_control = match parameters.shift_remove("cache_control") {
        Some(Value::Bool(false) | Value::Null) => None,
        Some(Value::Object(settings)) => Some(merge_values(json!({ "type": "ephemeral" }), settings.into())),
        _ => Some(json!({ "type": "ephemeral" })),
    };
    if let Some(cache_control) = cache_control {
        if let Some(last) = system.last_mut().or(tools.last_mut()) {
            last["cache_control"] = cache_control.clone();
        }
        template["cache_control"] = cache_control;
    }

    for (key, items) in [("system", system), ("tools", tools)] {
        if !items.is_empty() {
            template[key] = items.into();
        }
    }
    Json::from_value(&merge_values(template, parameters.into()))
}

fn build_text_block(text: impl AsRef<str>) -> Value {
    json!({ "type": "text", "text": text.as_ref() })
}

fn build_tool(ToolDefinition { name, description, input_schema }: &ToolDefinition) -> Value {
    json!({ "name": name, "description": description, "input_schema": schema::convert_tool_schema(input_schema) })
}

/// Objects merge key by key. Anything else is replaced.
fn merge_values(base: Value, overrides: Value) -> Value {
    match (base, overrides) {
        (Value::Object(mut base), Value::Object(overrides)) => {
            for (key, value) in overrides {
                let entry = base.entry(key).or_insert(Value::Null);
                *entry = merge_values(entry.take(), value);
            }
            base.into()
        }
        (_, overrides) => overrides,
    }
}
