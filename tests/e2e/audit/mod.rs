//! The audit log: export, verification, erasure, archives and backups.

mod archive;
mod backup;
mod corruption;
mod downloads;
mod erase;
mod export;
mod tamper;

use crate::support::backends::{BackendKind, get_redis_url};
use crate::support::mock_api::{MockReply, RecordedRequest, reply_with_call, reply_with_text};
use crate::support::{ADMIN, APPROVER, CommandOutput, Harness, SUBMITTER, VIEWER, wait_until};
use serde_json::{Value, json};
use std::sync::Arc;
use turno_backends::redis::RedisStore;
use turno_backends::sqlite::SqliteStore;
use turno_store::{Commit, FeedCursor, Store, Write};
use turno_types::api::{State, Task, Verdict};

const CONFIG: &str = r#"
    agents.support.tools = ["find", "refund"]

    [tools.find]
    input_schema = '{ "type": "object" }'
    effect = "read"
    http = { url = "{tools}/find" }

    [tools.refund]
    input_schema = '{ "type": "object" }'
    approval = { when = "input.order.startsWith('big')" }
    once = "input.order"
    rate_limit = [{ calls = 3, per = "1h", over = "deny" }]
    http = { url = "{tools}/refund" }
"#;

/// Model script: finds and refunds the order that the prompt names, unless the prompt starts with "hello".
fn find_and_refund(request: &RecordedRequest) -> MockReply {
    let order = request.get_prompt();
    match request.get_turn_index() {
        _ if order.starts_with("hello") => reply_with_text("Hello."),
        0 => reply_with_call("find", json!({ "order": order })),
        1 => reply_with_call("refund", json!({ "order": order, "amount": 50 })),
        _ => reply_with_text(format!("Done with {order}.")),
    }
}

async fn start_harness(backend: BackendKind) -> Harness {
    Harness::builder(backend, CONFIG).worker_count(1).start_processes(find_and_refund).await
}

/// Runs a refund task to completion, approving it if necessary. `order` is both its prompt and its key.
async fn run_refund(harness: &Harness, order: &str) -> Task {
    let task: Task = harness
        .create_client(SUBMITTER)
        .post("/v1/tasks", json!({ "prompt": order, "key": order }))
        .await
        .assert_success()
        .parse_json();
    if order.starts_with("big") {
        harness
            .create_client(APPROVER)
            .decide_review(harness.create_client(APPROVER).wait_for_review(task.id).await.id, Verdict::Approve)
            .await;
    }
    harness.create_client(SUBMITTER).wait_for_state(task.id, State::Completed).await
}

async fn export_audit_log(harness: &Harness, filter: &[&str]) -> String {
    harness.run_cli(VIEWER, &[&["audit", "export"], filter].concat()).await.assert_exit_code(0).stdout
}

/// Parses the lines of an export, omitting those of kind `seal`.
fn parse_events(file: &str) -> Vec<Value> {
    file.lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|event| event["kind"] != "seal")
        .collect()
}

async fn verify_store(harness: &Harness) -> CommandOutput {
    harness.run_cli(ADMIN, &["audit", "verify"]).await
}

async fn verify_file(harness: &Harness, file: &str) -> CommandOutput {
    harness.write_file("checked.jsonl", file);
    harness.run_cli(VIEWER, &["audit", "verify", "checked.jsonl"]).await
}

/// Waits until the feed is consumed and checkpointed, kills all processes, and opens their store. Drop the store before
/// restarting them.
async fn stop_and_open_store(harness: &Harness) -> Box<dyn Store> {
    let sqlite_path = harness.resolve_path("turno-data/store.sqlite");
    if !sqlite_path.exists() {
        let store = RedisStore::connect(&get_redis_url(), &harness.namespace, false, None).await.unwrap();
        wait_until("the feed to be read", async || store.read_feed(FeedCursor::default(), 1).await.unwrap().is_empty())
            .await;
        harness.kill_all();
        return Box::new(store);
    }
    let reader =
        rusqlite::Connection::open_with_flags(sqlite_path, rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
    let count_unread = || reader.query_row("SELECT count(notes) FROM feed", [], |row| row.get::<_, i64>(0)).unwrap();
    wait_until("the feed to be read", async || count_unread() == 0).await;
    harness.kill_all();
    Box::new(SqliteStore::open(&harness.resolve_path("turno-data")).unwrap())
}

async fn apply_writes(store: &dyn Store, writes: Vec<Write>) {
    store.apply_commit(Arc::new(Commit { guards: Vec::new(), writes })).await.unwrap();
}
