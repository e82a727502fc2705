//! How the provider classifies each kind of failed request.

use super::{connect_to_mock, create_provider, send_greeting};
use crate::support::mock_api::{
    self, Latch, MockApi, reply_empty, reply_with_call, reply_with_error, reply_with_stream_error, script_turns,
};
use serde_json::json;
use std::time::Duration;
use turno_worker::providers::ProviderErrorKind::{Account, ContextOverflow, InvalidRequest, Transient};
use turno_worker::providers::{Billing, ProviderError};

async fn get_error_for_reply(reply: mock_api::MockReply) -> ProviderError {
    let mock = MockApi::start_server(script_turns([reply]));
    let error = send_greeting(&connect_to_mock(&mock)).await.unwrap_err();
    assert_eq!(mock.list_requests().len(), 1, "the client makes one attempt");
    error
}

fn build_coded_error(status: u16, code: &str) -> mock_api::MockReply {
    let error = json!({ "type": "invalid_request_error", "message": "No", "details": { "error_code": code } });
    reply_empty().status(status, json!({ "type": "error", "error": error }))
}

#[tokio::test]
async fn error_responses_are_classified() {
    let build_400 = |message| reply_with_error(400, "invalid_request_error", message);
    let build_429 = |code| {
        let error = json!({ "type": "rate_limit_error", "message": "Limit", "details": { "error_code": code } });
        reply_empty().status(429, json!({ "type": "error", "error": error }))
    };
    let cases = [
        (build_400("messages.0: wrong"), InvalidRequest),
        (reply_with_error(404, "not_found_error", "model: claude-1"), InvalidRequest),
        (build_400("prompt is too long: 1000001 tokens > 1000000 maximum"), ContextOverflow),
        (reply_with_error(413, "request_too_large", "Too large"), ContextOverflow),
        (reply_with_error(401, "authentication_error", "No").header("x-should-retry", false), Account),
        (reply_with_error(402, "billing_error", "No"), Account),
        (build_400("anthropic-workspace-id is required when authenticating with this key"), Account),
        (build_400("This organization has been disabled."), Account),
        (build_coded_error(400, "organization_on_hold"), Account),
        (build_coded_error(403, "cmek_key_disabled"), Account),
        (build_coded_error(400, "cmek_key_unreachable"), Transient),
        (build_coded_error(400, "image_dimensions_too_large"), InvalidRequest),
        (reply_with_stream_error("overloaded_error", "Overloaded"), Transient),
        (reply_empty().status(200, "<h1>Sign in</h1>"), Account),
        (build_400("Your credit balance is too low to access the API").header("x-should-retry", false), Account),
        (build_400("You have reached your specified API usage limits"), Account),
        (build_429("enforced_spend_limit_reached").header("x-should-retry", true), Account),
        (build_429("contract_spend_limit_reached"), Account),
        (reply_empty().status(404, "<h1>nginx</h1>"), Account),
        (reply_with_error(404, "not_found_error", "Not Found"), Account),
        (reply_empty().status(307, "").header("location", "/v1/messages"), Account),
        (build_429("ramp_limit_exceeded"), Transient),
        (reply_empty().status(408, ""), Transient),
        (reply_with_error(409, "conflict_error", "Again"), Transient),
        (reply_with_error(500, "api_error", "Oops"), Transient),
        (reply_empty().status(502, "<h1>Bad Gateway</h1>"), Transient),
        (reply_with_error(529, "overloaded_error", "Overloaded"), Transient),
        (build_400("Odd").header("x-should-retry", true), Transient),
        (reply_with_error(500, "api_error", "Oops").header("x-should-retry", false), InvalidRequest),
    ];
    for (reply, expected_kind) in cases {
        let error = get_error_for_reply(reply).await;
        assert_eq!((error.kind, &error.billing), (expected_kind, &Billing::Free), "{error:?}");
    }
}

#[tokio::test]
async fn server_message_is_separate_redacted_and_truncated() {
    let error = get_error_for_reply(reply_with_error(400, "invalid_request_error", "tools.0: wrong")).await;
    assert_eq!(
        error.to_string(),
        "the model's API answered 400 invalid_request_error (request req_fake), saying: tools.0: wrong"
    );

    assert_eq!(error.summary, "the model's API answered 400 invalid_request_error (request req_fake)");

    let error = get_error_for_reply(reply_empty().status(502, mock_api::MOCK_API_KEY.repeat(10_000))).await;
    assert!(error.to_string().len() < 1100 && !error.to_string().contains("sk-"), "{error:?}");
}

#[tokio::test]
async fn retry_after_is_parsed_in_each_format() {
    let build_429 = || reply_with_error(429, "rate_limit_error", "Slow down");
    let cases = [
        (build_429(), None),
        (build_429().header("retry-after", 7), Some(7000)),
        (build_429().header("retry-after", 1.5), Some(1500)),
        (build_429().header("retry-after", 7).header("retry-after-ms", 250), Some(250)),
        (build_429().header("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT"), Some(3_600_000)),
        (build_429().header("retry-after", "Thu, 01 Jan 2015 00:00:00 GMT"), None),
        (build_429().header("retry-after", "1e400"), Some(3_600_000)),
        (build_429().header("retry-after", "NaN"), None),
        (build_429().header("retry-after", -1), None),
    ];
    for (reply, expected_millis) in cases {
        assert_eq!(get_error_for_reply(reply).await.retry_after, expected_millis.map(Duration::from_millis));
    }
}

#[tokio::test]
async fn interrupted_stream_is_an_error_with_a_cost_bound() {
    let build_partial_reply = || reply_with_call("refund", r#"{"amount": 5}"#);
    let cases = [
        (build_partial_reply().then_error("overloaded_error", "Overloaded"), Transient),
        (build_partial_reply().then_error("something_new", "New"), Transient),
        (build_partial_reply().then_error("billing_error", "No"), Account),
        (build_partial_reply().then_error("invalid_request_error", "Output blocked"), InvalidRequest),
        (build_partial_reply().then_end(), Transient),
        (build_partial_reply().then_drop_connection(), Transient),
    ];
    for (reply, expected_kind) in cases {
        let error = get_error_for_reply(reply).await;
        assert_eq!(error.kind, expected_kind, "{error:?}");
        let Billing::AtMost(billed) = error.billing else { panic!("expected an upper bound: {error:?}") };
        assert_eq!(billed.usage.input_tokens, 100);
        assert!((20..200).contains(&billed.usage.output_tokens), "{billed:?}");
    }
}

#[tokio::test]
async fn request_is_resent_only_after_an_immediate_disconnect() {
    let mock =
        MockApi::start_server(
            |request| if request.attempt == 0 { reply_empty().drop_connection() } else { reply_empty() },
        );
    assert_eq!(send_greeting(&connect_to_mock(&mock)).await.unwrap().stop_reason, "end_turn");

    mock.set_script(|_| reply_empty().drop_connection());
    assert_eq!(send_greeting(&connect_to_mock(&mock)).await.unwrap_err().kind, Transient);

    let error = get_error_for_reply(reply_empty().delay(Duration::from_millis(600)).drop_connection()).await;
    assert_eq!((error.kind, error.billing), (Transient, Billing::Free));
}

#[tokio::test]
async fn idle_timeout_applies_before_and_during_a_stream() {
    for (reply, is_free) in
        [(reply_empty().wait_for_latch(&Latch::new()), true), (reply_with_call("refund", "{}").then_stall(), false)]
    {
        let mock = MockApi::start_server(script_turns([reply]));
        let error = send_greeting(&create_provider(mock.get_url(), mock_api::MOCK_API_KEY, "idle_timeout = '200ms'"))
            .await
            .unwrap_err();
        assert_eq!((error.kind, error.billing == Billing::Free), (Transient, is_free));
        assert!(error.to_string().contains("timed out"), "{error:?}");
    }
}

#[tokio::test]
async fn refused_connection_is_not_billed() {
    // Bound, so that no other test has the port, and not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let error = send_greeting(&create_provider(&url, mock_api::MOCK_API_KEY, "")).await.unwrap_err();
    assert_eq!((error.kind, &error.billing), (Transient, &Billing::Free));
    assert!(
        error.to_string().starts_with(&format!("cannot reach the model at {url}: Connection refused")),
        "{error:?}"
    );
}
