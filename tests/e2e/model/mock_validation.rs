//! Tests of the mock API: every other test relies on it to reject what the real API would.

use super::{build_next_request, build_request, build_template, build_tool, connect_to_mock};
use crate::support::mock_api::{MockApi, reply_with_text, reply_with_thinking, script_turns};
use serde_json::{Value, json};
use turno_types::json::Json;
use turno_worker::providers::{ModelProvider, ProviderErrorKind, ProviderRequest};

#[tokio::test]
async fn mock_rejects_each_invalid_request() {
    let mock = MockApi::start_server(script_turns([
        reply_with_thinking("Hm").call("look_up", r#"{"z":1,"a":2}"#),
        reply_with_text("Done"),
    ]));
    let provider = connect_to_mock(&mock);
    let request_template = build_template("system = 'Be brief.'", &[build_tool(json!({ "type": "object" }))]);
    let response = provider.send_request(build_request(request_template.clone(), "Hello"), &mut |_| {}).await.unwrap();
    let messages = build_next_request(request_template.clone(), "Hello", &response, "found").messages;
    let valid_request: Value = json!({ "head": request_template, "messages": messages.parse::<Json>().unwrap() });
    let turn = &valid_request["messages"][1];
    let result = &valid_request["messages"][2]["content"][0];
    let one_hour_cache = json!({ "type": "ephemeral", "ttl": "1h" });
    let cached_block = json!({ "type": "text", "text": "a", "cache_control": { "type": "ephemeral" } });
    let schema = json!({ "type": ["string", "null"], "enum": ["low", null] });
    let nullable_enum = json!({ "format": { "type": "json_schema", "schema": schema } });

    let cases = [
        ("/head", "temperature", json!(0), "sampling"),
        ("/head", "tool_choice", json!({ "type": "any" }), "tool_choice"),
        ("/head", "thinking", json!({ "type": "disabled" }), "thinking.type"),
        ("/head", "output_config", nullable_enum, "does not match declared type"),
        ("/messages/0", "content", json!(" \n"), "not only whitespace"),
        ("/head", "colour", json!("red"), "Extra inputs"),
        ("/head", "cache_control", one_hour_cache, "1h"),
        ("/head", "system", json!([cached_block, cached_block, cached_block, cached_block]), "maximum of 4"),
        ("/head", "system", json!("Be kind."), "different conversation"),
        ("/head/tools/0", "description", json!("Reworded."), "different conversation"),
        ("/head/tools/0", "name", json!("crm/find"), "should match"),
        ("/head/tools/0/input_schema", "oneOf", json!([{}]), "top level"),
        ("/head/tools/0/input_schema", "properties", json!({ "a b": {} }), "should match"),
        ("/head/tools/0/input_schema", "x-order", json!(1), "not a keyword"),
        ("/messages/0", "content", json!("Hi"), "different conversation"),
        ("/messages/0", "content", json!(""), "non-empty"),
        ("/messages/1", "content", json!([turn["content"][1]]), "altered"),
        ("/messages/1/content/0", "thinking", json!("Aha"), "different conversation"),
        ("/messages/1/content/1", "input", json!({ "a": 2, "z": 1 }), "altered"),
        ("/messages/2", "content", json!([]), "non-empty"),
        ("/messages/2", "content", json!([{ "type": "text", "text": "First" }, result]), "without a tool_result"),
        ("/messages/2", "content", json!([result, result]), "unexpected tool_use_id"),
        ("/messages/2", "content", json!([{ "type": "tool_result", "is_error": true }]), "cannot be empty"),
        ("", "messages", json!([valid_request["messages"][0], { "role": "assistant", "content": "{" }]), "prefill"),
    ];
    for (pointer, key, value, expected_message) in cases {
        let mut invalid_request = valid_request.clone();
        invalid_request.pointer_mut(pointer).unwrap()[key] = value;
        let request = ProviderRequest {
            request_template: Json::from_value(&invalid_request["head"]),
            max_tokens: 9,
            messages: invalid_request["messages"].to_string(),
        };
        assert_eq!(
            provider.send_request(request, &mut |_| {}).await.unwrap_err().kind,
            ProviderErrorKind::InvalidRequest
        );
        let validation_errors = mock.take_validation_errors();
        assert!(validation_errors[0].contains(expected_message), "{pointer}/{key}: {validation_errors:?}");
    }
    assert_eq!(
        provider
            .send_request(ProviderRequest { request_template, max_tokens: 9, messages }, &mut |_| {})
            .await
            .unwrap()
            .stop_reason,
        "end_turn"
    );
}

#[tokio::test]
#[should_panic = "the mock API received invalid requests"]
async fn invalid_request_fails_the_test() {
    let mock = MockApi::start_server(script_turns([reply_with_text("Hi")]));
    let _ = connect_to_mock(&mock).send_request(build_request(build_template("", &[]), ""), &mut |_| {}).await;
}
