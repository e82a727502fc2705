//! Health, the lists of tasks and calls, Find, and the backfill of their indexes.

mod backfill;
mod calls;
mod find;
mod overview;
mod seed;

pub use seed::invert_write;

use crate::e2e::dashboard::node::run_browser_tests;
use crate::support::backends::BackendKind;
use crate::support::mock_api::{MockReply, RecordedRequest, reply_with_call, reply_with_error, reply_with_text};
use crate::support::{Harness, TestClient, TestResponse, VIEWER, get_token, respond_with, wait_until};
use reqwest::Method;
use serde_json::json;

const CONFIG: &str = r#"
    agents.support.tools = ["refund", "mail"]

    [tools.refund]
    input_schema = '{ "type": "object" }'
    approval = "always"
    http = { url = "{tools}/refund" }

    [tools.mail]
    input_schema = '{ "type": "object" }'
    approval = "never"
    timeout = "120s"
    http = { url = "{tools}/mail" }
"#;

/// Model script: calls the tool that the first word of the prompt names.
fn respond_to_prompt(request: &RecordedRequest) -> MockReply {
    let prompt = request.get_prompt();
    let (tool, subject) = prompt.split_once(' ').unwrap_or_default();
    match (request.get_turn_index(), tool) {
        (_, "invalid") => reply_with_error(400, "invalid_request_error", "The request is malformed."),
        (0, "refund" | "mail" | "teleport") => reply_with_call(tool, json!({ "subject": subject })),
        _ => reply_with_text("Done."),
    }
}

fn build_harness(backend: BackendKind) -> Harness {
    Harness::builder(backend, CONFIG).build(respond_to_prompt)
}

/// Starts the processes, and waits for the backfill to index what the store has.
async fn start_harness(harness: &Harness) {
    harness.start_all().await;
    let api = harness.create_client(VIEWER);
    wait_until("the backfill", async || api.get("/v1/calls/export?limit=1").await.status == 200).await;
}

/// Requests a dashboard page in a new session of `user`.
async fn get_page(harness: &Harness, user: &str, path: &str) -> TestResponse {
    let client = TestClient::new(&harness.get_server().get_url(), "none");
    let sign_in = client.build_request(Method::POST, "/sign-in").header("turno-dashboard", "1");
    let session =
        TestClient::send_request(sign_in.json(&json!({ "token": get_token(user) }))).await.unwrap().assert_success();
    let cookie = session.headers["set-cookie"].to_str().unwrap().split(';').next().unwrap();
    TestClient::send_request(client.build_request(Method::GET, path).header("cookie", cookie)).await.unwrap()
}

/// Returns the text of a page, with one space in place of each run of tags and white space.
async fn get_page_text(harness: &Harness, user: &str, path: &str) -> String {
    let html = get_page(harness, user, path).await.assert_success().to_text();
    let fragments = html.split('<').filter_map(|fragment| Some(fragment.split_once('>')?.1));
    fragments.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
}

async fn wait_for_page_text(harness: &Harness, path: &str, expected: &str) -> String {
    wait_until(&format!("{path} to contain {expected:?}"), async || {
        let page = get_page_text(harness, VIEWER, path).await;
        if page.contains(expected) { Ok(page) } else { Err(page) }
    })
    .await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn pages_work_in_a_browser_at_both_widths() {
    let harness = build_harness(BackendKind::Embedded);
    seed::seed_dated_refunds(&harness).await;
    harness.tools.set_response("mail", respond_with("550 no such mailbox").status(422));
    start_harness(&harness).await;
    run_browser_tests(&harness, "monitoring.test.js").await;
}
