//! Tests against real servers. `docs/models.md` says how to run them.

use super::{build_next_request, build_request, build_template, build_tool, create_provider, parse_config};
use serde_json::{Value, json};
use turno_worker::providers::{ClaudeProvider, ModelProvider, ProviderErrorKind, ProviderRequest};

#[tokio::test]
#[ignore = "needs ANTHROPIC_API_KEY, and costs about a cent"]
async fn anthropic_accepts_a_conversation_with_a_call() {
    let provider = ClaudeProvider::new(&parse_config("", "").model).unwrap();
    provider.check_model("claude-sonnet-5-6").await.unwrap();
    let agent = r#"
        system = "Look the order up, then answer."
        output_schema = '{ "type": "object", "properties": { "status": { "type": "string", "maxLength": 40 } } }'
    "#;
    let choice = json!({ "oneOf": [{ "required": ["id"] }, { "required": ["order[ref]"] }], "x-kind": "read" });
    let schema = json!({ "properties": { "id": { "type": "integer" }, "order[ref]": {} }, "allOf": [choice] });
    let request_template = build_template(agent, &[build_tool(schema)]);
    let prompt = "What is the status of the order with id 9007199254740993?";

    let response = provider.send_request(build_request(request_template.clone(), prompt), &mut |_| {}).await.unwrap();
    assert_eq!(response.stop_reason, "tool_use");
    assert!(response.content.as_str().contains("9007199254740993"), "{response:?}");

    let mut answer = String::new();
    let next_request = build_next_request(request_template, prompt, &response, r#"{"status": "shipped"}"#);
    let response = provider.send_request(next_request, &mut |text| answer.push_str(text)).await.unwrap();
    assert_eq!(serde_json::from_str::<Value>(&answer).unwrap()["status"], "shipped");
    assert!(response.usage.count_prompt_tokens() > 0 && response.usage.output_tokens > 0);
}

#[tokio::test]
#[ignore = "needs a llama-server at TURNO_TEST_LLAMA_URL"]
async fn llama_server_is_compatible() {
    let url = std::env::var("TURNO_TEST_LLAMA_URL").expect("TURNO_TEST_LLAMA_URL is set");
    let provider = create_provider(&url, "none", "");
    provider.check_model("local").await.unwrap();
    let request_template =
        build_template("model = 'local'\nsystem = 'Be brief.'", &[build_tool(json!({ "type": "object" }))]);
    let build_short_request =
        |prompt: &str| ProviderRequest { max_tokens: 8, ..build_request(request_template.clone(), prompt) };

    let mut streamed_text = String::new();
    let response = provider
        .send_request(build_short_request("Count from 1 to 100."), &mut |text| streamed_text.push_str(text))
        .await
        .unwrap();
    assert_eq!(response.content.parse::<Value>().unwrap(), json!([{ "type": "text", "text": streamed_text }]));
    assert!(matches!(&*response.stop_reason, "max_tokens" | "end_turn"), "{response:?}");
    assert!(response.usage.input_tokens > 0 && (1..=8).contains(&response.usage.output_tokens), "{response:?}");

    let cached_response =
        provider.send_request(build_short_request("Count from 1 to 100."), &mut |_| {}).await.unwrap();
    assert!(cached_response.usage.cache_read_input_tokens > 0, "{cached_response:?}");
    assert_eq!(cached_response.usage.count_prompt_tokens(), response.usage.count_prompt_tokens());

    let error = provider.send_request(build_short_request(&"word ".repeat(10_000)), &mut |_| {}).await.unwrap_err();
    assert_eq!(error.kind, ProviderErrorKind::ContextOverflow, "{error:?}");
    let wrong_url_error = create_provider(&format!("{url}/wrong"), "none", "")
        .send_request(build_short_request("Hello"), &mut |_| {})
        .await
        .unwrap_err();
    assert_eq!(wrong_url_error.kind, ProviderErrorKind::Account, "{wrong_url_error:?}");
}
