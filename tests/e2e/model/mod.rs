//! Tests of the model provider, against the mock API and optionally against real servers.

mod account;
mod answers;
mod connections;
mod costs;
mod errors;
mod live;
mod mock_validation;
mod request_template;

use crate::support::mock_api::{
    self, Latch, MockApi, reply_empty, reply_with_call, reply_with_error, reply_with_text, reply_with_thinking,
    script_turns,
};
use axum::Router;
use axum::http::StatusCode;
use axum::routing::post;
use serde_json::{Value, json};
use std::path::Path;
use turno_config::Config;
use turno_types::json::Json;
use turno_types::money::Usage;
use turno_types::tool::ToolDefinition;
use turno_worker::providers::{
    ClaudeProvider, ModelProvider, ProviderError, ProviderErrorKind, ProviderRequest, ProviderResponse,
};

/// `agent` and `model` are TOML lines for the tables `[agents.a]` and `[model]`.
fn parse_config(agent: &str, model: &str) -> Config {
    Config::parse(&format!("[agents.a]\n{agent}\n[model]\n{model}"), Path::new("turno.toml")).unwrap()
}

fn create_provider(url: &str, key: &str, extra_config: &str) -> ClaudeProvider {
    ClaudeProvider::new(&parse_config("", &format!("base_url = '{url}'\napi_key = '{key}'\n{extra_config}")).model)
        .unwrap()
}

fn connect_to_mock(mock: &MockApi) -> ClaudeProvider {
    create_provider(mock.get_url(), mock_api::MOCK_API_KEY, "")
}

fn build_template(agent: &str, tools: &[ToolDefinition]) -> Json {
    let agent = &parse_config(agent, "").agents["a"];
    turno_worker::providers::build_request_template(agent, &agent.model, tools)
}

fn build_tool(schema: Value) -> ToolDefinition {
    ToolDefinition {
        name: "look_up".into(),
        description: "Looks an order up.".into(),
        input_schema: Json::from_value(&schema),
    }
}

fn build_request(request_template: Json, prompt: &str) -> ProviderRequest {
    ProviderRequest {
        request_template,
        max_tokens: 1024,
        messages: json!([{ "role": "user", "content": prompt }]).to_string(),
    }
}

/// Returns the request that follows `response`, with `result` as the result of each tool call.
fn build_next_request(
    request_template: Json,
    prompt: &str,
    response: &ProviderResponse,
    result: &str,
) -> ProviderRequest {
    let calls = response.content.parse::<Vec<Value>>().unwrap().into_iter().filter(|block| block["type"] == "tool_use");
    let results: Value =
        calls.map(|call| json!({ "type": "tool_result", "tool_use_id": call["id"], "content": result })).collect();
    let first = json!({ "role": "user", "content": prompt });
    let last = json!({ "role": "user", "content": results });
    let messages = format!(r#"[{first},{{"role":"assistant","content":{}}},{last}]"#, response.content);
    ProviderRequest { request_template, max_tokens: 1024, messages }
}

async fn send_greeting(provider: &ClaudeProvider) -> Result<ProviderResponse, ProviderError> {
    provider.send_request(build_request(build_template("", &[]), "Hello"), &mut |_| {}).await
}

#[tokio::test]
async fn response_content_is_sent_back_unchanged() {
    let input = r#"{"z": 9007199254740993123456789, "a": "Zoë\u0000😀", "m": 1.10}"#;
    let unknown_block = r#"{"z":12345678901234567890123,"type":"novelty"}"#;
    let first = reply_with_thinking("Hm…")
        .text("")
        .text("Olá\0 \"😀\"")
        .block(unknown_block)
        .call("look_up", input)
        .call("look_up", "");
    let mock = MockApi::start_server(script_turns([first, reply_with_text("Done")]));
    let provider = connect_to_mock(&mock);
    let request_template = build_template("system = 'Be brief.'", &[build_tool(json!({ "type": "object" }))]);

    let mut streamed_text = String::new();
    let response = provider
        .send_request(build_request(request_template.clone(), "Hello"), &mut |text| streamed_text.push_str(text))
        .await
        .unwrap();
    assert_eq!((&*streamed_text, &*response.stop_reason), ("Olá\0 \"😀\"", "tool_use"));
    assert!(
        response.content.as_str().contains(input) && response.content.as_str().contains(unknown_block),
        "{}",
        response.content
    );

    let response = provider
        .send_request(build_next_request(request_template, "Hello", &response, "found"), &mut |_| {})
        .await
        .unwrap();
    assert_eq!(response.content.as_str(), r#"[{"type":"text","text":"Done"}]"#);
    let requests = mock.list_requests();
    assert_eq!(
        requests[1].list_tool_results().iter().map(|result| &result.text).collect::<Vec<_>>(),
        ["found", "found"]
    );
    assert_eq!(requests[0].peer, requests[1].peer, "the connection is reused");
}

#[tokio::test]
async fn text_is_streamed_before_the_response_ends() {
    let latch = Latch::new();
    let mock = MockApi::start_server(script_turns([reply_with_text("Hello").then_wait_for_latch(&latch)]));
    let response = connect_to_mock(&mock)
        .send_request(build_request(build_template("", &[]), "Hi"), &mut |_| latch.release())
        .await
        .unwrap();
    assert_eq!(response.stop_reason, "end_turn");
}

#[tokio::test]
async fn refusal_includes_explanation_and_usage() {
    let usage = json!({
        "input_tokens": 1,
        "output_tokens": 2,
        "cache_read_input_tokens": 3,
        "cache_creation_input_tokens": 9,
        "cache_creation": { "ephemeral_5m_input_tokens": 5, "ephemeral_1h_input_tokens": 4 },
    });
    let mock = MockApi::start_server(script_turns([reply_empty().refusal("No.").usage(usage)]));
    let response = send_greeting(&connect_to_mock(&mock)).await.unwrap();
    assert_eq!(
        (response.content.as_str(), &*response.stop_reason, response.explanation.as_deref()),
        ("[]", "refusal", Some("No."))
    );
    let usage = Usage { input_tokens: 1, output_tokens: 2, cache_read_input_tokens: 3, cache_creation_input_tokens: 9 };
    assert_eq!((response.usage, response.cache_write_1h_tokens), (usage, 4));
}

#[tokio::test]
async fn api_key_file_is_reloaded_and_redacted() {
    let mock = MockApi::start_server(script_turns([reply_with_text("Hi")]));
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("key");
    std::fs::write(&file, "sk-ant-revoked-key\r\n").unwrap();
    let provider = create_provider(mock.get_url(), &format!("${{file:{}}}", file.display()), "");

    let error = send_greeting(&provider).await.unwrap_err();
    assert_eq!(error.kind, ProviderErrorKind::Account);
    assert!(error.to_string().ends_with("invalid x-api-key [secret]"), "{error:?}");
    assert_eq!(provider.check_model("claude-sonnet-5-6").await.unwrap_err().to_string(), error.to_string());

    std::fs::remove_file(&file).unwrap();
    assert_eq!(send_greeting(&provider).await.unwrap_err().kind, ProviderErrorKind::Account);
    std::fs::write(&file, mock_api::MOCK_API_KEY).unwrap();
    assert_eq!(send_greeting(&provider).await.unwrap().stop_reason, "end_turn");
}

#[tokio::test]
async fn gateway_headers_are_sent_and_redacted() {
    let mock = MockApi::start_server(script_turns([reply_with_error(
        400,
        "invalid_request_error",
        "gateway-secret may not use some-beta-2026",
    )]));
    let provider = create_provider(
        mock.get_url(),
        mock_api::MOCK_API_KEY,
        "headers = { X-Gateway = 'gateway-secret', anthropic-beta = 'some-beta-2026' }",
    );
    assert!(send_greeting(&provider).await.unwrap_err().to_string().ends_with(": [secret] may not use some-beta-2026"));
    assert_eq!(mock.list_requests()[0].headers["x-gateway"], "gateway-secret");
}

#[test]
fn missing_api_key_error_is_one_line() {
    let error = ClaudeProvider::new(&parse_config("", "api_key = '${TURNO_TEST_NEVER_SET}'").model).err().unwrap().0;
    assert!(error.contains("API key") && error.contains("TURNO_TEST_NEVER_SET") && !error.contains('\n'), "{error}");
}

#[tokio::test]
async fn check_detects_a_wrong_model_or_url_and_accepts_a_gateway_without_a_models_api() {
    let mock = MockApi::start_server(script_turns([reply_with_call("never", "{}")]));
    assert_eq!(
        connect_to_mock(&mock).check_model("claude-sonnet-5-6").await.unwrap(),
        "claude-sonnet-5-6 is available"
    );
    assert!(
        connect_to_mock(&mock)
            .check_model("claude-sonet")
            .await
            .unwrap_err()
            .to_string()
            .contains("no model claude-sonet")
    );
    let gateway =
        mock_api::LoopbackServer::serve_routes(Router::new().route("/v1/messages", post(StatusCode::BAD_REQUEST)));
    let check_url = async |url: &str| {
        create_provider(url, mock_api::MOCK_API_KEY, "")
            .check_model("claude-sonnet-5-6")
            .await
            .map_err(|error| error.to_string())
    };
    assert!(check_url(&gateway.url).await.unwrap().contains("was not checked"));
    assert!(check_url(&format!("{}/typo", gateway.url)).await.unwrap_err().contains("404 (check model.base_url)"));
    assert!(mock.list_requests().is_empty());
}
