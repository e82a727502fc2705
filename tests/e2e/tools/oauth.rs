use super::{ToolFixture, assert_contains, assert_error};
use crate::support::{MockToolServer, respond_with};
use futures_util::future::join_all;
use serde_json::json;
use turno_types::tool::ToolErrorKind::{NotSent, RateLimited, Unauthorized};

fn start_fixture(client_auth: &str, expires_in: u32) -> (MockToolServer, ToolFixture) {
    let server = MockToolServer::start_server();
    let grant = move |number| json!({ "access_token": format!("token-{number}"), "expires_in": expires_in });
    server.set_script("token", move |recorded_call| respond_with(grant(recorded_call.call_index)));
    server.set_script("api", |recorded_call| respond_with(recorded_call.get_header("authorization").unwrap()));
    let fixture = ToolFixture::new(&format!(
        "[tools.t.http]
         url = '{url}/api'
         [tools.t.http.oauth]
         token_url = '{url}/token'
         client_id = 'shop'
         client_secret = 'open-sesame'
         scope = 'read write'
         client_auth = '{client_auth}'",
        url = server.get_url()
    ));
    (server, fixture)
}

#[tokio::test]
async fn calls_share_one_token_which_is_redacted() {
    let (server, fixture) = start_fixture("basic", 3600);
    assert_eq!(join_all((0..20).map(|_| fixture.call_for_text("t", "{}"))).await, ["Bearer [redacted]"; 20]);
    let [token_request] = server.list_calls("token").try_into().unwrap();
    assert_eq!(token_request.get_header("authorization"), Some("Basic c2hvcDpvcGVuLXNlc2FtZQ=="));
    assert_eq!(token_request.body, "grant_type=client_credentials&scope=read+write");
}

#[tokio::test]
async fn an_expired_token_is_replaced() {
    let (server, fixture) = start_fixture("body", 0);
    assert_contains(fixture.check_table("tools.t").await.unwrap(), "issues a token");
    fixture.call_for_text("t", "{}").await;
    let [call] = server.list_calls("api").try_into().unwrap();
    assert_eq!(call.get_header("authorization"), Some("Bearer token-1"));
    assert_contains(&server.list_calls("token")[0].body, "&client_id=shop&client_secret=open-sesame");
}

#[tokio::test]
async fn only_the_rejection_of_a_new_token_is_unauthorized() {
    let (server, fixture) = start_fixture("basic", 3600);
    fixture.call_for_text("t", "{}").await;
    server.set_response("api", respond_with("").status(401));
    assert_error(fixture.call_tool("t", "{}").await, RateLimited, "401");
    assert_error(fixture.call_tool("t", "{}").await, Unauthorized, "401");

    server.set_response("token", respond_with("down").status(503));
    assert_error(fixture.call_tool("t", "{}").await, NotSent, "no OAuth token");
    server.set_response("token", respond_with("wrong: open-sesame").status(400));
    assert_error(fixture.call_tool("t", "{}").await, Unauthorized, "wrong: [redacted]");
    assert_eq!(server.list_calls("api").len(), 3);
}
