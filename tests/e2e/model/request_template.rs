//! The request template: caching, parameter merging and schema conversion. The mock API must accept each request.

use super::{build_request, build_template, build_tool, connect_to_mock};
use crate::support::mock_api::{MockApi, reply_with_text, script_turns};
use serde_json::{Value, json};
use turno_types::tool::ToolDefinition;
use turno_worker::providers::ModelProvider;

async fn get_sent_body(agent: &str, tools: &[ToolDefinition]) -> Value {
    let mock = MockApi::start_server(script_turns([reply_with_text("Hi")]));
    connect_to_mock(&mock)
        .send_request(build_request(build_template(agent, tools), "Hello"), &mut |_| {})
        .await
        .unwrap();
    mock.list_requests()[0].json.clone()
}

async fn get_sent_input_schema(schema: Value) -> Value {
    get_sent_body("", &[build_tool(schema)]).await["tools"][0]["input_schema"].take()
}

#[tokio::test]
async fn prefix_and_conversation_are_cached_by_default() {
    let tools = [build_tool(json!({ "type": "object" }))];
    let cache_control = json!({ "type": "ephemeral" });
    let body = get_sent_body("system = 'Be brief.'", &tools).await;
    assert_eq!([&body["system"][0]["cache_control"], &body["cache_control"]], [&cache_control; 2]);
    let body = get_sent_body("system = ''", &tools).await;
    assert_eq!([&body["tools"][0]["cache_control"], &body["cache_control"]], [&cache_control; 2]);

    let body = get_sent_body("system = 'Be brief.'\nrequest.cache_control.ttl = '1h'", &tools).await;
    assert_eq!(body["system"][0]["cache_control"], json!({ "type": "ephemeral", "ttl": "1h" }));
    let body = get_sent_body("system = 'Be brief.'\nrequest.cache_control = false", &tools).await;
    assert!(!body.to_string().contains("cache_control"), "{body}");
}

#[tokio::test]
async fn request_parameters_are_merged_recursively() {
    let agent = r#"
        output_schema = '{ "type": "string" }'
        request.output_config.effort = "low"
    "#;
    let format = json!({ "type": "json_schema", "schema": { "type": "string" } });
    assert_eq!(get_sent_body(agent, &[]).await["output_config"], json!({ "format": format, "effort": "low" }));
}

#[tokio::test]
async fn supported_schema_is_sent_unchanged() {
    let schema = json!({
        "type": "object",
        "properties": { "nullable": { "type": "integer", "maximum": u64::MAX }, "default": { "const": { "x-a": 1 } } },
        "additionalProperties": false,
    });
    assert_eq!(get_sent_input_schema(schema.clone()).await.to_string(), schema.to_string());
}

#[tokio::test]
async fn other_dialects_become_draft_2020_12() {
    let schema = json!({
        "$schema": "http://json-schema.org/draft-04/schema#",
        "properties": {
            "pair": { "items": [{ "$ref": "#/definitions/amount" }], "additionalItems": false, "x-order": 1 },
            "lost": { "$ref": "#/nowhere", "required": true },
            "again": { "$ref": "#/properties/pair" },
        },
        "definitions": { "amount": { "minimum": 0, "exclusiveMinimum": true, "nullable": true }, "unused": {} },
    });
    let pair = json!({ "prefixItems": [{ "$ref": "#/$defs/amount" }], "items": false });
    let expected = json!({
        "type": "object",
        "properties": { "pair": pair, "lost": {}, "again": { "$ref": "#/$defs/pair" } },
        "$defs": { "amount": { "exclusiveMinimum": 0 }, "pair": pair },
    });
    assert_eq!(get_sent_input_schema(schema).await, expected);
}

#[tokio::test]
async fn root_combinators_are_flattened() {
    let build_branch =
        |kind: &str, id: &str| json!({ "properties": { "kind": { "const": kind }, id: {} }, "required": ["kind", id] });
    let schema = json!({
        "allOf": [{ "$ref": "#/$defs/base" }],
        "oneOf": [build_branch("user", "email"), build_branch("order", "number")],
        "$defs": { "base": { "properties": { "why": {} }, "required": ["why"] } },
    });
    let schema = get_sent_input_schema(schema).await;
    let kind = json!({ "anyOf": [{ "const": "user" }, { "const": "order" }] });
    assert_eq!(schema["properties"], json!({ "why": {}, "kind": kind, "email": {}, "number": {} }));
    assert_eq!(schema["required"], json!(["why", "kind"]));
    assert!(schema["description"].as_str().unwrap().contains("oneOf"));
}

#[tokio::test]
async fn invalid_property_name_becomes_a_pattern() {
    let schema =
        get_sent_input_schema(json!({ "properties": { "id": {}, "filter[año]": { "type": "string" } } })).await;
    assert_eq!(schema["properties"], json!({ "id": {} }));
    assert_eq!(schema["patternProperties"], json!({ r"^filter\[año\]$": { "type": "string" } }));
}

#[tokio::test]
async fn long_reference_chain_is_truncated() {
    let build_definition =
        |index: u32| (format!("d{index}"), json!({ "$ref": format!("#/$defs/d{}", (index + 1) % 10_000) }));
    let schema = get_sent_input_schema(
        json!({ "$ref": "#/$defs/d0", "$defs": (0..10_000).map(build_definition).collect::<Value>() }),
    )
    .await;
    assert!(schema["$defs"].as_object().unwrap().len() < 100);
}

#[tokio::test]
async fn output_schema_has_bounds_in_descriptions_and_closed_objects() {
    let schema = json!({ "type": "object", "properties": { "score": { "type": "integer", "maximum": 5 } } });
    let score = json!({ "type": "integer", "description": r#"It must also satisfy: {"maximum":5}"# });
    assert_eq!(
        get_sent_body(&format!("output_schema = '{schema}'"), &[]).await["output_config"]["format"]["schema"],
        json!({ "type": "object", "properties": { "score": score }, "additionalProperties": false })
    );
}

#[tokio::test]
async fn unsupported_output_schema_moves_to_the_system_prompt() {
    let optional_properties: Value = (0..25).map(|index| (format!("p{index}"), json!({ "type": "string" }))).collect();
    let cases = [
        json!({ "child": { "$ref": "#" } }),
        json!({ "free": { "type": "object" } }),
        json!({ "map": { "type": "object", "additionalProperties": { "type": "number" } } }),
        json!({ "anything": {} }),
        optional_properties,
    ];
    for properties in cases {
        let schema = json!({ "type": "object", "properties": properties });
        let body = get_sent_body(&format!("output_schema = '{schema}'"), &[]).await;
        assert!(body["output_config"].is_null(), "{body}");
        assert!(body["system"][0]["text"].as_str().unwrap().ends_with(&schema.to_string()));
    }
}

#[tokio::test]
async fn output_schema_has_no_type_beside_enum_const_or_any_of() {
    let choices = json!([{ "const": "a" }, { "const": "b" }]);
    let cases = [
        (json!({ "type": ["string", "null"], "enum": ["low", null] }), json!({ "enum": ["low", null] })),
        (json!({ "type": "integer", "enum": [1, 1.5, "2", null] }), json!({ "enum": [1] })),
        (json!({ "type": ["boolean", "null"], "const": true }), json!({ "const": true })),
        (
            json!({ "type": "string", "oneOf": choices }),
            json!({ "anyOf": choices, "description": r#"It must also satisfy: {"type":"string"}"# }),
        ),
        (json!({ "type": ["string", "null"] }), json!({ "type": ["string", "null"] })),
    ];
    for (property, expected) in cases {
        let schema = json!({ "type": "object", "properties": { "list": { "type": "array", "items": property } } });
        let body = get_sent_body(&format!("output_schema = '{schema}'"), &[]).await;
        assert_eq!(body["output_config"]["format"]["schema"]["properties"]["list"]["items"], expected);
    }
}
