//! The validation rules for which the real API returns status 400.

use super::RecordedRequest;
use super::request::{as_array_or_empty, as_str_or_empty, extract_text};
use serde_json::Value;
use std::collections::HashSet;

/// The message of a response with status 400.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ValidationError(pub String);

impl From<serde_json::Error> for ValidationError {
    fn from(error: serde_json::Error) -> Self {
        Self(error.to_string())
    }
}

type ValidationResult = Result<(), ValidationError>;

/// Returns a `ValidationError` with the formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        $condition.ok_or_else(|| ValidationError(format!($($message)+)))?
    };
}
pub(super) use require;

const MODELS: &str = "sonnet-5-6 sonnet-5-5 opus-5-6 opus-5-5 fable-5-2 haiku-5-5 sonnet-4-6 opus-4-6 haiku-4-5 \
    opus-4-5 opus-4-7 opus-4-8 opus-5 sonnet-5 fable-5 fable-5-1 mythos-5 mythos-5-1 mythos-5-2";
/// The Models API still lists it, and every other route answers 404.
pub const RETIRED_MODEL: &str = "claude-sonnet-4-5";
const COUNT_PARAMETERS: &str = "model messages system tools tool_choice thinking output_config cache_control speed";
const PARAMETERS: &str = "model max_tokens messages system tools tool_choice thinking output_config cache_control \
    stop_sequences metadata stream service_tier inference_geo context_management temperature top_p top_k";
const KEYWORDS: &str = "$schema $id $ref $anchor $comment type enum const multipleOf maximum exclusiveMaximum minimum \
    exclusiveMinimum maxLength minLength pattern maxItems minItems uniqueItems maxContains minContains maxProperties \
    minProperties required dependentRequired format contentEncoding contentMediaType title description default \
    deprecated readOnly writeOnly examples";
const UNSUPPORTED_STRICT_KEYWORDS: &str =
    "multipleOf maximum exclusiveMaximum minimum exclusiveMinimum maxLength minLength maxItems oneOf";

/// A name without the prefix `claude-` is assumed to be a gateway's model.
pub fn is_known_model(model: &str) -> bool {
    model == RETIRED_MODEL || model.strip_prefix("claude-").is_none_or(|name| is_listed(MODELS, name))
}

pub fn validate_request(request: &RecordedRequest) -> ValidationResult {
    let output_limit = if request.get_model() == "claude-haiku-4-5" { 64_000 } else { 128_000 };
    require!((1..=output_limit).contains(&request.get_max_tokens()), "max_tokens: must be from 1 to {output_limit}");
    check_prompt(request)
}

pub fn check_count_request(request: &RecordedRequest) -> ValidationResult {
    for key in iter_keys(&request.json) {
        require!(is_listed(COUNT_PARAMETERS, key), "{key}: Extra inputs are not permitted");
    }
    check_prompt(request)
}

fn check_prompt(request: &RecordedRequest) -> ValidationResult {
    check_parameters(request)?;
    check_tools(&request.json)?;
    check_messages(request)?;
    check_cache_breakpoints(request)
}

fn check_parameters(request: &RecordedRequest) -> ValidationResult {
    let get_header = |name| request.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let body = &request.json;
    let model = request.get_model();
    let version = get_header("anthropic-version");
    require!(get_header("content-type").starts_with("application/json"), "content-type: must be application/json");
    require!(is_listed("2026-10-21 2023-06-01", version), "anthropic-version: {version:?} is not a version");
    require!(!model.is_empty(), "model: Field required");
    require!(body["inference_geo"].is_null() || !model.ends_with("-4-5"), "inference_geo: not supported by {model}");

    let is_claude_4 = model.contains("-4-");
    for key in iter_keys(body) {
        require!(is_listed(PARAMETERS, key), "{key}: Extra inputs are not permitted");
        let may_sample = is_claude_4 && version == "2023-06-01";
        require!(may_sample || !is_listed("temperature top_p top_k", key), "{key}: sampling cannot be set");
    }
    let may_force = is_claude_4 || model.contains("haiku");
    require!(
        may_force || !is_listed("any tool", as_str_or_empty(&body["tool_choice"]["type"])),
        "tool_choice: cannot force a call"
    );
    let modes = match model.trim_start_matches("claude-") {
        "haiku-4-5" => "disabled enabled",
        "sonnet-4-6" | "opus-4-6" => "adaptive disabled enabled",
        "haiku-5-5" => "adaptive disabled",
        "sonnet-5-5" => "adaptive between_tools",
        _ => "adaptive",
    };
    require!(
        body["thinking"].is_null() || is_listed(modes, as_str_or_empty(&body["thinking"]["type"])),
        "thinking.type: not {modes}"
    );
    let effort = body["output_config"]["effort"].as_str();
    require!(
        effort.is_none_or(|effort| is_listed("low medium high xhigh max", effort)),
        "output_config.effort: unknown"
    );
    require!(
        as_array_or_empty(&body["system"]).iter().all(|block| block["text"] != ""),
        "system: text blocks must be non-empty"
    );
    Ok(())
}

fn check_tools(body: &Value) -> ValidationResult {
    let mut names = HashSet::new();
    for (index, tool) in as_array_or_empty(&body["tools"]).iter().enumerate() {
        let name = as_str_or_empty(&tool["name"]);
        let root = &tool["input_schema"];
        require!(is_valid_name(name, "_-", 128), "tools.{index}.name: {name:?} should match ^[a-zA-Z0-9_-]{{1,128}}$");
        require!(names.insert(name), "tools: Tool names must be unique");
        if tool["type"].as_str().is_none_or(|kind| kind == "custom") {
            let path = format!("tools.{index}.input_schema");
            require!(root["type"] == "object", "{path}.type: Input should be 'object'");
            require!(
                !iter_keys(root).any(|key| is_listed("oneOf anyOf allOf", key)),
                "{path}: no combinator at the top level"
            );
            check_schema(root, root, tool["strict"] == true, &mut Vec::new())
                .map_err(|error| ValidationError(format!("{path}: {error}")))?;
        }
    }
    if let Some(format) = body["output_config"].get("format") {
        let root = &format["schema"];
        require!(format["type"] == "json_schema" && root.is_object(), "output_config.format: needs a json_schema");
        check_schema(root, root, true, &mut Vec::new())
            .map_err(|error| ValidationError(format!("output_config.format.schema: {error}")))?;
    }
    Ok(())
}

/// `reference_path` holds the references that were followed to reach `node`.
fn check_schema<'a>(
    node: &'a Value,
    root: &'a Value,
    is_strict: bool,
    reference_path: &mut Vec<&'a str>,
) -> ValidationResult {
    require!(node.is_object() || node.is_boolean(), "{node} is not a schema of draft 2020-12");
    for (key, value) in node.as_object().into_iter().flatten() {
        require!(!is_strict || !is_listed(UNSUPPORTED_STRICT_KEYWORDS, key), "{key} is not supported");
        let subschemas: Vec<_> = match key.as_str() {
            "properties" | "patternProperties" | "dependentSchemas" | "$defs" => {
                iter_keys(value).map(|key| &value[key]).collect()
            }
            "allOf" | "anyOf" | "oneOf" | "prefixItems" => as_array_or_empty(value).iter().collect(),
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
            | "contentSchema" => vec![value],
            _ if is_listed(KEYWORDS, key) => Vec::new(),
            _ => return Err(ValidationError(format!("{key} is not a keyword of draft 2020-12"))),
        };
        subschemas.into_iter().try_for_each(|subschema| check_schema(subschema, root, is_strict, reference_path))?;
    }
    for key in iter_keys(&node["properties"]) {
        require!(is_valid_name(key, "_.-", 64), "property {key:?} should match ^[a-zA-Z0-9_.-]{{1,64}}$");
    }
    for keyword in ["enum", "const", "anyOf"] {
        let has_both = node.get("type").is_some() && node.get(keyword).is_some();
        require!(!is_strict || !has_both, "Invalid schema: {keyword} does not match declared type {}", node["type"]);
    }
    let is_closed = node["additionalProperties"] == false;
    require!(!is_strict || node["type"] != "object" || is_closed, "an object needs additionalProperties: false");
    if let Some(reference) = node["$ref"].as_str() {
        let target = root
            .pointer(reference.trim_start_matches('#'))
            .ok_or_else(|| ValidationError(format!("{reference} cannot be resolved")))?;
        if is_strict {
            require!(!reference_path.contains(&reference), "recursion is not supported");
            reference_path.push(reference);
            check_schema(target, root, is_strict, reference_path)?;
            reference_path.pop();
        }
    }
    Ok(())
}

fn check_messages(request: &RecordedRequest) -> ValidationResult {
    let messages = request.get_messages();
    require!(messages.first().is_some_and(|first| first["role"] == "user"), "messages: must start with the user's");
    let mut ids = HashSet::new();
    let mut pending_ids = Vec::new();
    let mut previous_role = "";
    for (index, message) in messages.iter().enumerate() {
        let path = format!("messages.{index}");
        let role = as_str_or_empty(&message["role"]);
        require!(is_listed("user assistant system", role), "{path}.role: unexpected {role:?}");
        require!(
            !as_array_or_empty(&message["content"]).is_empty(),
            "{path}: all messages must have non-empty content"
        );
        let follows_results = previous_role == "user" && role != "user";
        require!(!follows_results || pending_ids.is_empty(), "{path}: calls without a tool_result: {pending_ids:?}");
        for block in as_array_or_empty(&message["content"]) {
            check_block(block).map_err(|error| ValidationError(format!("{path}: {error}")))?;
            match (role, as_str_or_empty(&block["type"])) {
                ("assistant", "tool_use") => {
                    require!(ids.insert(as_str_or_empty(&block["id"])), "{path}: tool_use ids must be unique");
                    pending_ids.push(as_str_or_empty(&block["id"]));
                }
                ("user", "tool_result") => {
                    let id = as_str_or_empty(&block["tool_use_id"]);
                    require!(pending_ids.contains(&id), "{path}: unexpected tool_use_id {id:?} in a tool_result");
                    pending_ids.retain(|pending_id| *pending_id != id);
                }
                ("assistant", "tool_result" | "document") | ("user" | "system", "tool_use" | "thinking") => {
                    return Err(ValidationError(format!(
                        "{path}: a {role} message cannot hold a {} block",
                        block["type"]
                    )));
                }
                ("assistant", _) => {}
                _ => require!(pending_ids.is_empty(), "{path}: calls without a tool_result first: {pending_ids:?}"),
            }
        }
        previous_role = role;
    }
    require!(pending_ids.is_empty(), "messages: calls without a tool_result: {pending_ids:?}");

    // A paused turn, or one that was compacted, is sent back as it is.
    let last = as_array_or_empty(&messages[messages.len() - 1]["content"]);
    let is_paused = last.iter().any(|block| is_listed("server_tool_use compaction", as_str_or_empty(&block["type"])));
    let may_prefill = is_paused || request.get_model() == "claude-haiku-4-5";
    require!(previous_role != "assistant" || may_prefill, "this model does not support assistant message prefill");
    Ok(())
}

fn check_block(block: &Value) -> ValidationResult {
    match as_str_or_empty(&block["type"]) {
        "" => return Err(ValidationError("a block needs a type".into())),
        "text" => require!(
            !as_str_or_empty(&block["text"]).trim().is_empty(),
            "text content blocks must be non-empty and not only whitespace"
        ),
        "image" if block["source"]["type"] == "base64" => {
            let media_type = as_str_or_empty(&block["source"]["media_type"]);
            require!(
                is_listed("image/jpeg image/png image/gif image/webp", media_type),
                "{media_type:?} is not a known image type"
            );
        }
        "tool_use" => {
            require!(
                is_valid_name(as_str_or_empty(&block["id"]), "_-", usize::MAX),
                "tool_use.id should match ^[a-zA-Z0-9_-]+$"
            );
            require!(block["input"].is_object(), "tool_use.input: Input should be a valid dictionary");
        }
        "tool_result" => {
            let parts = as_array_or_empty(&block["content"]);
            let is_content = matches!(block["content"], Value::Null | Value::String(_) | Value::Array(_));
            require!(is_content, "tool_result.content: must be a string or a list");
            parts.iter().try_for_each(check_block)?;
            if block["is_error"] == true {
                require!(!extract_text(&block["content"]).is_empty(), "content cannot be empty if is_error is true");
                require!(parts.iter().all(|part| part["type"] == "text"), "content must be text if is_error is true");
            }
        }
        _ => {}
    }
    Ok(())
}

fn check_cache_breakpoints(request: &RecordedRequest) -> ValidationResult {
    let body = &request.json;
    let blocks = request.get_messages().iter().flat_map(|message| as_array_or_empty(&message["content"]));
    let cacheable_items =
        as_array_or_empty(&body["tools"]).iter().chain(as_array_or_empty(&body["system"])).chain(blocks).chain([body]);
    let mut ttls = Vec::new();
    for item in cacheable_items.filter(|item| !item["cache_control"].is_null()) {
        let ttl = item["cache_control"]["ttl"].as_str().unwrap_or("5m");
        require!(item["cache_control"]["type"] == "ephemeral" && is_listed("5m 1h", ttl), "cache_control: malformed");
        require!(!as_str_or_empty(&item["type"]).ends_with("thinking"), "cache_control: not allowed on thinking");
        require!(ttl == "5m" || !ttls.contains(&"5m"), "cache_control: a ttl of 1h must not come after one of 5m");
        ttls.push(ttl);
    }
    require!(ttls.len() <= 4, "A maximum of 4 blocks with cache_control may be provided");
    Ok(())
}

fn is_listed(words: &str, word: &str) -> bool {
    words.split(' ').any(|listed| listed == word)
}

fn iter_keys(object: &Value) -> impl Iterator<Item = &str> {
    object.as_object().into_iter().flatten().map(|(key, _)| key.as_str())
}

fn is_valid_name(name: &str, allowed_punctuation: &str, max_length: usize) -> bool {
    (1..=max_length).contains(&name.len())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || allowed_punctuation.contains(character))
}
