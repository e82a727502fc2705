//! How an HTTP response's status, headers and body decide the outcome of a call.

use super::{ToolFixture, assert_contains, assert_error, extract_recipe};
use crate::support::backends::BackendKind;
use crate::support::mock_api::{reply_with_call, reply_with_text, script_turns};
use crate::support::{ADMIN, Harness, MockToolResponse, MockToolServer, SUBMITTER, respond_with};
use serde_json::json;
use std::time::Duration;
use turno_types::api::{Outcome, State};
use turno_types::tool::RetryAfter;
use turno_types::tool::ToolErrorKind::{self, Deferred, Failed, Indeterminate, RateLimited, Rejected, Unknown};

const EFFECTS: [&str; 3] = ["read", "idempotent", "write"];
const SUCCESS: [Option<ToolErrorKind>; 3] = [None; 3];
const FAILURE: [Option<ToolErrorKind>; 3] = [Some(Failed); 3];
const IN_DOUBT: [Option<ToolErrorKind>; 3] = [Some(Failed), Some(Indeterminate), Some(Unknown)];

/// One tool for each of `EFFECTS`, named after it.
struct Endpoint {
    server: MockToolServer,
    fixture: ToolFixture,
}

impl Endpoint {
    fn start(tool_keys: &str) -> Self {
        let server = MockToolServer::start_server();
        let define_tool = |effect| {
            format!("[tools.{effect}]\neffect = '{effect}'\nhttp.url = '{}/t'\n{tool_keys}\n", server.get_url())
        };
        Self { fixture: ToolFixture::new(&EFFECTS.map(define_tool).concat()), server }
    }

    async fn get_error_kinds(&self, response: MockToolResponse) -> Vec<Option<ToolErrorKind>> {
        self.server.set_response("t", response);
        let mut kinds = Vec::new();
        for effect in EFFECTS {
            kinds.push(self.fixture.call_tool(effect, "{}").await.err().map(|error| error.kind));
        }
        kinds
    }
}

#[tokio::test]
async fn by_default_errors_ok_and_success_report_a_failure() {
    let endpoint = Endpoint::start("");
    for (body, expected) in [
        (r#"{"errors": [{"message": "locked"}]}"#, FAILURE),
        (r#" {"errors": {"amount": "too large"}, "data": {"refund": null}}"#, FAILURE),
        (r#"{"errors": "locked \ud83d", "data": [null], "\ud83d": 1}"#, FAILURE),
        (r#"{"errors": true, "items": []}"#, FAILURE),
        (r#"{"ok": false, "error": "channel_not_found"}"#, FAILURE),
        (r#"{"success": false, "errors": [], "data": {"id": 1}}"#, FAILURE),
        (r#"{"errors": ["late"], "data": {"a": null, "refund": {"id": 1}}}"#, IN_DOUBT),
        (r#"{"errors": ["late"], "data": [0]}"#, IN_DOUBT),
        (r#"{"errors": [ ], "ok": true, "success": null}"#, SUCCESS),
        (r#"{"errors": null, "data": {"ok": false}}"#, SUCCESS),
        (r#"{"errors": 0}"#, SUCCESS),
        (r#"[{"ok": false}]"#, SUCCESS),
        ("{errors} is not JSON", SUCCESS),
        ("", SUCCESS),
    ] {
        assert_eq!(endpoint.get_error_kinds(respond_with(body)).await, expected, "{body}");
    }
}

#[tokio::test]
async fn a_failure_past_max_output_is_found_and_quoted() {
    let endpoint = Endpoint::start("");
    let body = json!({ "padding": "x".repeat(300_000), "errors": ["locked"] });
    assert_eq!(endpoint.get_error_kinds(respond_with(body)).await, FAILURE);
    assert_error(endpoint.fixture.call_tool("write", "{}").await, Failed, "errors: [\"locked\"]");

    endpoint.server.set_response("t", respond_with(json!({ "padding": "x".repeat(300_000) })));
    assert_contains(endpoint.fixture.call_for_text("write", "{}").await, "cut at 100000 bytes");
    endpoint.server.set_response("t", respond_with(format!("{{\"padding\": \"{}\"}}", "x".repeat(17 << 20))));
    assert_error(endpoint.fixture.call_tool("write", "{}").await, Unknown, "too large to check");
}

#[tokio::test]
async fn a_failure_does_not_reveal_what_result_hides() {
    let endpoint = Endpoint::start("result = 'output.data.id'");
    endpoint.server.set_response("t", respond_with(json!({ "data": { "card": "4242" }, "errors": ["locked"] })));
    let error = assert_error(endpoint.fixture.call_tool("read", "{}").await, Failed, "locked");
    assert!(!error.message.contains("4242"), "{error:?}");
}

#[tokio::test]
async fn retry_when_precedes_error_when_which_replaces_the_default() {
    let endpoint = Endpoint::start(
        r#"http.error_when = "status != 204 && output.state != 'done'"
           http.retry_when = "status == 503 || output.code == 'THROTTLED'""#,
    );
    for (status, body, expected) in [
        (200, r#"{"state": "done", "ok": false}"#, SUCCESS),
        (204, "", SUCCESS),
        (200, r#"{"state": "declined"}"#, FAILURE),
        (200, r#"{"state": "declined", "code": "THROTTLED"}"#, [Some(RateLimited); 3]),
        (400, r#"{"code": "THROTTLED"}"#, [Some(RateLimited); 3]),
        (503, "maintenance", [Some(RateLimited); 3]),
        (200, "<html>", IN_DOUBT),
        (404, r#"{"state": "done"}"#, [Some(Rejected); 3]),
        (500, r#"{"state": "declined"}"#, [Some(Unknown); 3]),
    ] {
        assert_eq!(endpoint.get_error_kinds(respond_with(body).status(status)).await, expected, "{status} {body}");
    }
    endpoint.server.set_response("t", respond_with(r#"{"code": "THROTTLED"}"#).header("retry-after", 2));
    let error = assert_error(endpoint.fixture.call_tool("write", "{}").await, RateLimited, "`retry_when` holds");
    assert_eq!(error.retry_after, Some(RetryAfter::Delay(Duration::from_secs(2))));
}

#[tokio::test]
async fn status_and_headers_decide_what_is_retried() {
    let endpoint = Endpoint::start("");
    let unrelated_header = ("x-request-id", "1");
    for (status, (name, value), expected) in [
        (408, unrelated_header, [RateLimited; 3]),
        (425, unrelated_header, [RateLimited; 3]),
        (403, ("retry-after", "0"), [RateLimited; 3]),
        (403, unrelated_header, [Rejected; 3]),
        (409, unrelated_header, [Rejected, Deferred, Rejected]),
        (409, ("stripe-should-retry", "true"), [Deferred; 3]),
        (409, ("stripe-should-retry", "false"), [Rejected; 3]),
        (500, ("stripe-should-retry", "false"), [Indeterminate; 3]),
        (500, ("stripe-should-retry", "true"), [Unknown; 3]),
    ] {
        let kinds = endpoint.get_error_kinds(respond_with("{}").status(status).header(name, value)).await;
        assert_eq!(kinds, expected.map(Some), "{status} {name}: {value}");
    }
}

#[tokio::test]
async fn the_shopify_recipe_classifies_each_kind_of_response() {
    let server = MockToolServer::start_server();
    let recipe = extract_recipe("## A GraphQL API: Shopify").replace("https://acme.myshopify.com", server.get_url());
    let fixture = ToolFixture::new(&recipe.replace("${SHOPIFY_TOKEN}", "shpat-0123456789"));
    let input = json!({ "order_id": "gid://shopify/Order/1" });
    let call_with_body = async |body| {
        server.set_response("admin", respond_with(body));
        fixture.call_tool("close_order", &input).await
    };

    let order = json!({ "id": input["order_id"], "closed": true });
    let output = call_with_body(json!({ "data": { "orderClose": { "order": order, "userErrors": [] } } })).await;
    assert_eq!(*output.unwrap().text, order.to_string());
    let [request] = server.list_all_calls().try_into().unwrap();
    assert_eq!(request.get_header("x-shopify-access-token"), Some("shpat-0123456789"));
    assert_eq!(request.parse_json()["variables"], json!({ "input": { "id": input["order_id"] } }));
    assert_contains(
        request.parse_json()["query"].as_str().unwrap(),
        "($input: OrderCloseInput!) { orderClose(input: $input) {",
    );

    let payload = json!({ "order": null, "userErrors": [{ "field": ["id"], "message": "Order does not exist" }] });
    assert_error(call_with_body(json!({ "data": { "orderClose": payload } })).await, Failed, "Order does not exist");
    let build_errors = |code| json!({ "errors": [{ "message": "text", "extensions": { "code": code } }] });
    assert_error(call_with_body(build_errors("THROTTLED")).await, RateLimited, "THROTTLED");
    assert_error(call_with_body(build_errors("INTERNAL_SERVER_ERROR")).await, Unknown, "INTERNAL_SERVER_ERROR");
}

#[tokio::test]
async fn a_failure_in_a_200_body_skips_the_next_write_of_the_turn() {
    let config = "agents.support.tools = ['refund', 'email']
        tools.refund = { approval = 'never', http.url = '{tools}/refund' }
        tools.email = { approval = 'never', http.url = '{tools}/email' }";
    let script =
        script_turns([reply_with_call("refund", "{}").call("email", "{}"), reply_with_text("The refund failed.")]);
    let harness = Harness::start_processes(BackendKind::Embedded, config, script).await;
    harness.tools.set_response("refund", respond_with(r#"{"data":null,"errors":[{"message":"Order is locked"}]}"#));
    let task_id = harness.create_client(SUBMITTER).submit_task("Refund me").await.id;
    let task = harness.create_client(ADMIN).wait_for_state(task_id, State::Completed).await;
    assert_eq!(Vec::from_iter(task.calls.iter().map(|call| call.outcome)), [Outcome::Error, Outcome::Skipped]);
    assert!(harness.tools.list_calls("email").is_empty());
}

#[tokio::test]
async fn an_idempotent_call_is_resent_after_a_409_but_not_after_a_replayed_500() {
    let config = "agents.support.tools = ['refund']
        tools.refund = { effect = 'idempotent', approval = 'never', http.url = '{tools}/refund' }";
    let harness = Harness::start_processes(
        BackendKind::Embedded,
        config,
        script_turns([reply_with_call("refund", "{}"), reply_with_text("Done.")]),
    )
    .await;
    harness.tools.set_script("refund", |recorded_call| match recorded_call.call_index {
        0 => respond_with("{}").status(409).header("retry-after", 1),
        _ => respond_with("{}").status(500).header("stripe-should-retry", false),
    });
    let task_id = harness.create_client(SUBMITTER).submit_task("Refund me").await.id;
    harness.create_client(ADMIN).wait_for_review(task_id).await;
    assert_eq!(harness.create_client(ADMIN).get_task(task_id).await.calls[0].outcome, Outcome::InDoubt);
    assert_eq!(harness.tools.list_calls("refund").len(), 2);
}
