//! Stalled downloads, and draft files left by an interrupted command.

use super::{CONFIG, find_and_refund, run_refund, start_harness};
use crate::e2e::server::{read_status, send_text};
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, Harness, SUBMITTER, get_token, wait_until};
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use turno_dispatcher::audit::draft::{create_draft, name_draft, remove_abandoned_drafts};
use turno_types::api::State;

on_both_backends!(stalled_exports_and_backups_are_bounded, abandoned_drafts_are_deleted);

fn list_file_names(directory: &Path) -> Vec<String> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

async fn stalled_exports_and_backups_are_bounded(backend: BackendKind) {
    let harness = start_harness(backend).await;
    let api = harness.create_client(SUBMITTER);
    // More pages of journals than an export buffers.
    let prompts = (0..600).map(|row| format!("hello {row} {}", "x".repeat(2000)));
    api.wait_for_batch_end(api.submit_batch(prompts).await.id).await;

    let mut streams = Vec::new();
    for (route, max_count) in [("GET /v1/audit/export", 8), ("POST /v1/backup", 4)] {
        let request = format!("{route} HTTP/1.1\r\nauthorization: Bearer {}\r\n\r\n", get_token(ADMIN));
        for index in 0..max_count + 2 {
            let stream = streams.push_mut(send_text(harness.get_server().address, &request).await);
            assert_eq!(read_status(stream).await, if index < max_count { 200 } else { 503 }, "{route} {index}");
        }
    }
    api.wait_for_state(api.submit_task("hello").await.id, State::Completed).await;
    harness.create_client(ADMIN).get("/v1/audit/verify").await.assert_success();

    drop(streams);
    wait_until("an export to succeed", async || {
        harness.create_client(ADMIN).get("/v1/audit/export").await.status == 200
    })
    .await;
    wait_until("a backup to succeed", async || harness.create_client(ADMIN).post("/v1/backup", ()).await.status == 200)
        .await;
}

async fn abandoned_drafts_are_deleted(backend: BackendKind) {
    let harness = Harness::builder(backend, &format!("audit.archive_dir = 'archives'\n{CONFIG}"))
        .worker_count(1)
        .build(find_and_refund);
    let directory = harness.resolve_path("archives");
    fs::create_dir(&directory).unwrap();
    harness.write_file("archives/turno-1.jsonl", "an archive");
    harness.write_file("archives/.draft-before", "customer text");
    harness.start_all().await;
    assert_eq!(list_file_names(&directory), ["turno-1.jsonl"]);

    let task = run_refund(&harness, "order").await;
    harness.write_file("archives/.draft-since", "customer text");
    harness.run_cli(ADMIN, &["erase", &task.id.to_string()]).await.assert_exit_code(0);
    assert_eq!(list_file_names(&directory), ["turno-1.jsonl"]);
}

#[test]
fn draft_is_private_and_unnamed_until_it_is_complete() {
    let directory = tempfile::tempdir().unwrap();
    let mut draft = create_draft(directory.path()).unwrap();
    draft.write_all(b"customer text").unwrap();
    assert_eq!(list_file_names(directory.path()), [""; 0]);

    let named_draft = name_draft(draft, directory.path()).unwrap();
    remove_abandoned_drafts(directory.path()).unwrap();
    let path = directory.path().join("complete");
    named_draft.path.persist(&path).unwrap();
    assert_eq!(list_file_names(directory.path()), ["complete"]);
    assert_eq!(fs::read(&path).unwrap(), b"customer text");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
