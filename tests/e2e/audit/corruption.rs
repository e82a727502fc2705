//! A corrupt page of the SQLite file affects only the tasks that have data on it.

use super::stop_and_open_store;
use crate::e2e::assertions::assert_contains;
use crate::support::backends::BackendKind;
use crate::support::mock_api::{MockReply, RecordedRequest, reply_with_call, reply_with_text};
use crate::support::{ADMIN, APPROVER, Harness, SUBMITTER, wait_until};
use serde_json::json;
use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use turno_types::api::{Reason, State, Status, Verdict};
use turno_types::id::LogId;
use turno_types::id::{BatchId, JournalOwner, TaskId};

const CONFIG: &str = r#"
    agents.support.tools = ["refund"]
    tools.refund = { input_schema = '{ "type": "object" }', http = { url = "{tools}/refund" } }
"#;
const ROW_COUNT: u32 = 200;
const PAGE_BYTES: u64 = 4096;

fn refund_on_request(request: &RecordedRequest) -> MockReply {
    match request.get_turn_index() {
        0 if request.get_prompt().starts_with("refund") => reply_with_call("refund", "{}"),
        _ => reply_with_text("Done."),
    }
}

/// Stops the server, and destroys the header of the leaf page of `table` that `choose_page` picks from all of them.
/// Returns the journals that SQLite can then no longer read.
async fn corrupt_page(harness: &Harness, table: &str, choose_page: impl Fn(&[Vec<u8>]) -> usize) -> BTreeSet<String> {
    drop(stop_and_open_store(harness).await);
    let path = harness.resolve_path("turno-data/store.sqlite");
    let connection = rusqlite::Connection::open(&path).unwrap();
    let read_column = |sql: &str| {
        let mut query = connection.prepare(sql).unwrap();
        query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect::<Vec<rusqlite::types::Value>>()
    };
    let logs = read_column("SELECT DISTINCT log FROM logs");
    let page_numbers = read_column(&format!("SELECT pageno FROM dbstat WHERE name = '{table}' AND pagetype = 'leaf'"));
    connection.close().unwrap();

    let file = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    let offsets = Vec::from_iter(page_numbers.iter().map(|number| {
        let rusqlite::types::Value::Integer(number) = number else { panic!("{number:?} is not a page number") };
        (*number as u64 - 1) * PAGE_BYTES
    }));
    let pages = Vec::from_iter(offsets.iter().map(|offset| {
        let mut page = vec![0; PAGE_BYTES as usize];
        file.read_exact_at(&mut page, *offset).unwrap();
        page
    }));
    file.write_all_at(&[0xff; 16], offsets[choose_page(&pages)]).unwrap();

    let connection = rusqlite::Connection::open(&path).unwrap();
    let sql = "SELECT max(entries) FROM logs JOIN bodies ON id = body WHERE log = ?";
    let unreadable_logs = logs.iter().filter(|log| connection.query_row(sql, [log], |_| Ok(())).is_err());
    let format_id = |log: &rusqlite::types::Value| {
        let rusqlite::types::Value::Blob(bytes) = log else { panic!("{log:?} is not a log") };
        JournalOwner::from_log_id(LogId(bytes[..].try_into().unwrap())).to_string()
    };
    unreadable_logs.map(format_id).collect()
}

fn find_page_with(text: &str) -> impl Fn(&[Vec<u8>]) -> usize {
    move |pages| {
        pages.iter().position(|page| String::from_utf8_lossy(page).contains(text)).expect("no page contains `text`")
    }
}

/// Pauses the cluster, submits `ROW_COUNT` rows, and waits until all of them are suspended.
async fn start_paused_batch() -> (Harness, BatchId) {
    let harness = Harness::builder(BackendKind::Embedded, CONFIG).start_processes(refund_on_request).await;
    harness.create_client(ADMIN).post("/v1/pause", ()).await.assert_success();
    let batch =
        harness.create_client(SUBMITTER).submit_batch((1..=ROW_COUNT).map(|row| format!("row {row}."))).await.id;
    let are_all_waiting =
        async || harness.create_client(ADMIN).get_batch(batch).await.counts.get(&State::Waiting) == Some(&ROW_COUNT);
    wait_until("the rows to wait", are_all_waiting).await;
    (harness, batch)
}

async fn wait_for_unreadable(harness: &Harness, expected_ids: &BTreeSet<String>) -> Status {
    assert!(!expected_ids.is_empty());
    wait_until("status to name the unreadable tasks", async || {
        let status: Status = harness.create_client(ADMIN).get("/v1/status").await.assert_success().parse_json();
        if BTreeSet::from_iter(status.unreadable.clone()) == *expected_ids { Ok(status) } else { Err(status) }
    })
    .await
}

async fn assert_others_complete(harness: &Harness, batch: BatchId, unreadable_ids: &BTreeSet<String>) {
    harness.create_client(ADMIN).post("/v1/resume", ()).await.assert_success();
    let finished_batch = harness.create_client(ADMIN).wait_for_batch_end(batch).await;
    assert_eq!(finished_batch.counts[&State::Completed], ROW_COUNT - unreadable_ids.len() as u32);
    assert_eq!(finished_batch.reasons[&Reason::Unreadable], unreadable_ids.len() as u32);
    wait_for_unreadable(harness, unreadable_ids).await;
    let mut results = harness.create_client(ADMIN).get_batch_results(batch).await;
    assert_eq!(results.len(), ROW_COUNT as usize);
    results.retain(|task| task.reason == Some(Reason::Unreadable));
    assert_eq!(BTreeSet::from_iter(results.iter().map(|task| task.id.to_string())), *unreadable_ids);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn only_the_tasks_on_a_corrupt_page_become_unreadable() {
    let (harness, batch) = start_paused_batch().await;
    let unreadable_ids = corrupt_page(&harness, "bodies", find_page_with("row 30.")).await;
    harness.start_all().await;
    assert_others_complete(&harness, batch, &unreadable_ids).await;

    let id = batch.get_task_id(30).to_string();
    assert_contains(&harness.run_cli(ADMIN, &["status"]).await.assert_exit_code(0).stdout, &id);
    assert_contains(&harness.run_cli(ADMIN, &["audit", "verify"]).await.assert_exit_code(1).stdout, &id);
    assert_contains(
        &harness.create_client(ADMIN).get(&format!("/v1/tasks/{id}")).await.to_text(),
        format!("the journal of {id}"),
    );
    harness.create_client(ADMIN).get("/metrics").await.assert_success();

    let sign_in =
        harness.create_client(ADMIN).build_request(reqwest::Method::POST, "/sign-in").header("turno-dashboard", "1");
    let signed_in = sign_in.json(&json!({ "token": crate::support::get_token(ADMIN) })).send().await.unwrap();
    let overview = harness
        .create_client(ADMIN)
        .build_request(reqwest::Method::GET, "/")
        .header("cookie", &signed_in.headers()["set-cookie"]);
    assert_contains(&overview.send().await.unwrap().text().await.unwrap(), "unreadable and set aside");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn cancel_reports_the_unreadable_tasks_that_it_skips() {
    let (harness, batch) = start_paused_batch().await;
    let unreadable_ids = corrupt_page(&harness, "bodies", find_page_with("row 30.")).await;
    let cancel = harness.run_cli(SUBMITTER, &["cancel", &batch.to_string()]).await.assert_exit_code(0);
    unreadable_ids.iter().for_each(|id| assert_contains(&cancel.stderr, id));

    harness.start_all().await;
    let finished_batch = harness.create_client(ADMIN).wait_for_batch_end(batch).await;
    assert_eq!(finished_batch.counts[&State::Cancelled], ROW_COUNT - unreadable_ids.len() as u32);
    assert_eq!(finished_batch.reasons[&Reason::Unreadable], unreadable_ids.len() as u32);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn new_events_are_stored_when_the_last_page_is_corrupt() {
    let (harness, batch) = start_paused_batch().await;
    let unreadable_ids = corrupt_page(&harness, "bodies", |pages| pages.len() - 1).await;
    harness.start_all().await;
    assert_others_complete(&harness, batch, &unreadable_ids).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn backup_reports_the_journals_that_it_skips_and_restores() {
    for (table, backend) in [("bodies", BackendKind::Cluster), ("logs", BackendKind::Embedded)] {
        let (harness, batch) = start_paused_batch().await;
        let choose_page = |pages: &[Vec<u8>]| if table == "logs" { 1 } else { find_page_with("row 30.")(pages) };
        let unreadable_ids = corrupt_page(&harness, table, choose_page).await;
        let backup = harness.run_cli(ADMIN, &["backup", "turno.backup"]).await.assert_exit_code(0);
        // The response header names at most 80 journals, and counts the rest.
        let names: BTreeSet<_> = backup.stderr.split([' ', ',', '.', '\n']).collect();
        let named_count = unreadable_ids.iter().filter(|id| names.contains(id.as_str())).count();
        assert_eq!(named_count, unreadable_ids.len().min(80), "{}", backup.stderr);
        if named_count < unreadable_ids.len() {
            assert_contains(&backup.stderr, format!("{} more", unreadable_ids.len() - named_count));
        }

        let restored = Harness::builder(backend, CONFIG).worker_count(1).start_processes(refund_on_request).await;
        restored
            .run_cli(ADMIN, &["restore", harness.resolve_path("turno.backup").to_str().unwrap()])
            .await
            .assert_exit_code(0);
        assert_others_complete(&restored, batch, &unreadable_ids).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn unreadable_task_releases_its_serial_key_and_its_approval() {
    let config = format!("agents.support.serial_by = \"'one key'\"\n{CONFIG}");
    let harness = Harness::builder(BackendKind::Embedded, &config).start_processes(refund_on_request).await;
    let api = harness.create_client(SUBMITTER);
    // The padding keeps each task's first event on a page of its own.
    let submit =
        async |name: &str| -> TaskId { api.submit_task(&format!("refund {name} {}", "x".repeat(3000))).await.id };
    let first = submit("first").await;
    harness.create_client(APPROVER).wait_for_review(first).await;
    let second = submit("second").await;
    api.wait_for_reason(second, Reason::Serial).await;

    let unreadable_ids = corrupt_page(&harness, "bodies", find_page_with("refund first")).await;
    assert_eq!(unreadable_ids, [first.to_string()].into());
    harness.start_all().await;
    assert!(harness.create_client(APPROVER).list_reviews().await.iter().all(|approval| approval.id.task == second));
    let approval = harness.create_client(APPROVER).wait_for_review(second).await;
    harness.create_client(APPROVER).decide_review(approval.id, Verdict::Approve).await;
    api.wait_for_state(second, State::Completed).await;
    let status = wait_for_unreadable(&harness, &unreadable_ids).await;
    assert_eq!(status.requests.values().sum::<u32>(), 0);
}
