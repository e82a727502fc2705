//! Runs the browser tests in Chromium.

use super::node::run_browser_tests;
use super::shop::start_shop;
use super::{CONFIG, generate_reply};
use crate::support::backends::BackendKind;
use crate::support::mock_api::{Latch, RecordedRequest, reply_with_text};
use crate::support::{Harness, get_token, respond_with};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn main_workflows_succeed_in_a_browser() {
    let stream_latch = Latch::new();
    let release_latch = stream_latch.clone();
    let script = move |request: &RecordedRequest| match request.get_prompt().as_str() {
        "think aloud" => reply_with_text("Let me <b>think</b>").wait_for_latch(&stream_latch).then_stall(),
        _ => generate_reply(request),
    };
    let harness = Harness::start_processes(BackendKind::Embedded, CONFIG, script).await;
    harness
        .tools
        .set_response("find", respond_with(r#"{"name":"Ana Sousa","note":"<img src=/planted onerror=alert(1)>"}"#));
    harness.tools.set_response("ship", respond_with("the warehouse is down").status(500));
    // The browser test requests `/release` once it has subscribed to the event stream.
    harness.tools.set_script("release", move |_| {
        release_latch.release();
        respond_with("")
    });

    run_browser_tests(&harness, "dashboard.test.js").await;

    let mut refunds: Vec<_> = harness.tools.list_calls("refund").into_iter().map(|call| call.body).collect();
    refunds.sort();
    let format_refund = |order| format!(r#"{{"order":"{order}","amount":80,"ref":9007199254740993}}"#);
    let edited = r#"{"order":"A-2","amount":45.50,"ref":9007199254740993,"memo":"Half of \"it\""}"#;
    assert_eq!(
        refunds,
        [format_refund("A-1"), edited.into(), format_refund("B-1"), format_refund("C-1"), format_refund("C-2")]
    );
    assert_eq!(["ship", "close_account", "mail"].map(|tool| harness.tools.list_calls(tool).len()), [2, 1, 0]);
    assert!(!harness.read_logs().contains(&get_token("")), "a token reached the log");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_click_or_key_has_an_unintended_effect() {
    run_browser_tests(&start_shop(BackendKind::Embedded).await, "actions.test.js").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn inbox_shows_what_happened() {
    run_browser_tests(&start_shop(BackendKind::Embedded).await, "inbox.test.js").await;
}
