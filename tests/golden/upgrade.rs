//! A store that release 0.1.0 wrote opens, verifies and continues with the model requests that it would have sent.

use super::{assert_matches_golden, get_golden_path};
use crate::support::backends::BackendKind;
use crate::support::mock_api::{MockReply, RecordedRequest, reply_with_text, reply_with_thinking};
use crate::support::{ADMIN, APPROVER, Harness, respond_with};
use serde_json::json;
use turno_types::api::{Page, ReviewKind};

const CONFIG: &str = r#"
    backend = { data_dir = "data", namespace = "turno" }
    agents.support = { system = "You handle refunds.", tools = ["find", "refund", "mail"] }
    tools.find = { effect = "read", input_schema = { type = "object", required = ["id"] }, allow = "input.id > 0", http.url = "{tools}/find" }
    tools.refund = { input_schema = { type = "object" }, approval.expires = "3650d", once = "input.id", http.url = "{tools}/refund" }
    tools.mail = { input_schema = { type = "object" }, approval = "never", http.url = "{tools}/mail" }
"#;
const STORE_FILES: [&str; 3] = ["store.sqlite", "audit-key", "audit-mark-turno"];

/// The first turn has a result of each kind that the fold words itself. The second opens a review.
fn respond(request: &RecordedRequest) -> MockReply {
    let id = if request.get_prompt() == "edit" { "007" } else { "8" };
    match (request.get_turn_index(), request.get_prompt().as_str()) {
        (0, _) => ["{\"id\": 1}", "{\"id\":0}", "{}"]
            .into_iter()
            .fold(reply_with_thinking("Look first."), |reply, input| reply.call("find", input))
            .call("teleport", "{}"),
        (1, "in doubt") => reply_with_thinking("Write to them.").call("mail", r#"{"text":"Hello"}"#),
        (1, _) => {
            reply_with_thinking("Refund it.").call("refund", json!({ "id": id, "amount": 80 })).call("mail", "{}")
        }
        _ => reply_with_text("Done."),
    }
}

/// Uses only the parts of the API that are the same in release 0.1.0.
async fn list_reviews(harness: &Harness, count: usize) -> Vec<serde_json::Value> {
    crate::support::wait_until("the open reviews", async || {
        let page: Page<serde_json::Value> =
            harness.create_client(APPROVER).get("/v1/approvals").await.assert_success().parse_json();
        Some(page.items).filter(|items| items.len() == count)
    })
    .await
}

/// Run with `TURNO_BLESS_STORE=1 TURNO_BLESS=1` and `TURNO_TEST_BINARY` set to the release that is to write the store.
async fn write_fixture() {
    let harness = Harness::start_processes(BackendKind::Embedded, CONFIG, respond).await;
    harness.tools.set_response("find", respond_with(""));
    harness.tools.set_response("mail", respond_with("unavailable").status(503));
    for (index, prompt) in ["edit", "reject", "in doubt"].into_iter().enumerate() {
        harness.create_client(ADMIN).post("/v1/tasks", json!({ "prompt": prompt })).await.assert_success();
        list_reviews(&harness, index + 1).await;
    }
    harness.get_server().send_sigterm();
    harness.get_server().wait_for_exit().await;
    rusqlite::Connection::open(harness.resolve_path("data/store.sqlite"))
        .unwrap()
        .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
        .unwrap();
    std::fs::create_dir_all(get_golden_path("format-1-store")).unwrap();
    for name in STORE_FILES {
        std::fs::copy(harness.resolve_path("data").join(name), get_golden_path("format-1-store").join(name)).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn store_of_format_1_continues_with_identical_model_requests() {
    if std::env::var_os("TURNO_BLESS_STORE").is_some() {
        write_fixture().await;
    }
    let harness = Harness::builder(BackendKind::Embedded, CONFIG).build(respond);
    std::fs::create_dir(harness.resolve_path("data")).unwrap();
    for name in STORE_FILES {
        std::fs::copy(get_golden_path("format-1-store").join(name), harness.resolve_path("data").join(name)).unwrap();
    }
    harness.start_all().await;
    harness.run_cli(ADMIN, &["audit", "verify"]).await.assert_exit_code(0);

    let decisions = [
        json!({ "verdict": "approve", "input": { "id": "007", "amount": 40 } }),
        json!({ "verdict": "reject", "reason": "Too late" }),
        json!({ "verdict": "done" }),
    ];
    let reviews = list_reviews(&harness, 3).await;
    assert_eq!(reviews[2]["kind"], json!(ReviewKind::Doubt));
    for (review, decision) in reviews.iter().zip(decisions) {
        harness
            .create_client(APPROVER)
            .try_decide_review(review["id"].as_str().unwrap().parse().unwrap(), decision)
            .await
            .assert_success();
        harness
            .create_client(ADMIN)
            .get(&format!("/v1/tasks/{}/events", review["task"].as_str().unwrap()))
            .await
            .assert_success();
    }
    let bodies: String = harness.model.list_requests().iter().map(|request| format!("{}\n", request.body)).collect();
    assert_eq!(harness.model.list_requests().len(), 3);
    assert_matches_golden("format-1-model-requests.jsonl", &bodies);
    harness.run_cli(ADMIN, &["audit", "verify"]).await.assert_exit_code(0);
}
