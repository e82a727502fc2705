//! Runs `tests/e2e/dashboard/batches.test.js` in Chromium, and then checks the calls that the tools received.

use super::*;
use crate::e2e::dashboard::node::run_browser_tests;
use crate::support::backends::BackendKind;
use crate::support::respond_with;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn batches_are_run_from_a_browser() {
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), |request| {
        match (request.get_prompt(), request.get_turn_index()) {
            (prompt, 0) if prompt.starts_with("Refund") => reply_with_call("refund", json!({ "order": prompt })),
            (prompt, _) if prompt.starts_with("Fail") => {
                crate::support::mock_api::reply_with_error(400, "invalid_request_error", "Malformed request")
            }
            _ => send_one_mail(request),
        }
    })
    .await;
    // Mail about a bounce is refused until the browser test requests `/repair`.
    let is_repaired = Arc::new(AtomicBool::new(false));
    let repair_flag = is_repaired.clone();
    harness.tools.set_script("repair", move |_| {
        repair_flag.store(true, Ordering::Relaxed);
        respond_with("")
    });
    harness.tools.set_script("mail", move |mail| {
        match mail.body.contains("Bounce") && !is_repaired.load(Ordering::Relaxed) {
            true => respond_with("the mailbox is full").status(422),
            false => respond_with("sent"),
        }
    });

    run_browser_tests(&harness, "batches.test.js").await;

    let expected = [
        "Back 1", "Bounce 1", "Bounce 1", "Bounce 2", "Bounce 2", "Budget 1", "Double 1", "Edited 2", "Export 1",
        "Export 2", "Export 3", "Lost 1", "Pause 1", "Trial 2", "Trial 3",
    ];
    assert_eq!(list_mail_subjects(&harness), expected);
}
