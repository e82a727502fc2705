//! Archiving removes tasks from the store without losing any data.

use super::{
    CONFIG, apply_writes, export_audit_log, find_and_refund, parse_events, run_refund, start_harness,
    stop_and_open_store, verify_file, verify_store,
};
use crate::e2e::assertions::assert_contains;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, APPROVER, Harness, SUBMITTER, VIEWER};
use serde_json::json;
use turno_dispatcher::audit::wire::ArchiveResponse;
use turno_store::Write;
use turno_types::api::{Outcome, Removal, State, Verdict};
use turno_types::time::Time;

on_both_backends!(
    archived_tasks_are_removed_and_still_prevent_duplicates,
    archive_keeps_tasks_that_are_unwritten_or_unread
);

async fn run_archive(harness: &Harness, before: &str) -> ArchiveResponse {
    harness.run_cli(ADMIN, &["archive", "--before", before, "--json"]).await.assert_exit_code(0).parse_json()
}

async fn archived_tasks_are_removed_and_still_prevent_duplicates(backend: BackendKind) {
    let harness = start_harness(backend).await;
    let api = harness.create_client(SUBMITTER);
    let rows = ["hello", "big-open", "small"];
    let single_task = run_refund(&harness, "alone").await.id;
    let batch = api.submit_batch(rows).await.id;
    let review = harness.create_client(APPROVER).wait_for_review(batch.get_task_id(2)).await;
    api.wait_for_task_end(batch.get_task_id(1)).await;
    let third_task = api.wait_for_task_end(batch.get_task_id(3)).await;
    let recent_task = run_refund(&harness, "hello young").await;
    let batch_before_archive = api.get_batch(batch).await;

    assert_eq!(run_archive(&harness, "2020-01-01").await.file, None);
    harness.run_cli(VIEWER, &["archive", "--before", "0s"]).await.assert_exit_code(2);
    let response = run_archive(&harness, &recent_task.created_at.to_string()).await;
    assert_eq!((response.tasks, response.unread), (3, 0));
    let file = std::fs::read_to_string(response.file.unwrap()).unwrap();
    assert_contains(&verify_file(&harness, &file).await.assert_exit_code(0).stdout, "An archive");
    assert_contains(&file, "Done with alone.");
    verify_store(&harness).await.assert_exit_code(0);
    assert!(
        parse_events(&export_audit_log(&harness, &["--person", ADMIN]).await)
            .iter()
            .any(|line| line["content"]["tasks"] == 3)
    );

    assert_eq!(api.get(&format!("/v1/tasks/{single_task}")).await.status, 404);
    assert_contains(&api.get(&format!("/v1/tasks/{}", third_task.id)).await.to_text(), "has been archived");
    assert_eq!(json!(api.get_batch(batch).await), json!(batch_before_archive));
    let results = api.get_batch_results(batch).await;
    let archived = Some(Removal::Archived);
    let completed = State::Completed;
    assert_eq!(
        Vec::from_iter(results.iter().map(|task| (task.state, task.removed))),
        [(completed, archived), (State::Waiting, None), (completed, archived)]
    );
    assert_eq!(results[2].cost, third_task.cost);

    assert_contains(
        &api.post("/v1/tasks", json!({ "prompt": "alone", "key": "alone" })).await.to_text(),
        "has been archived",
    );
    assert!(api.submit_batch(rows).await.existing);
    assert_contains(
        api.wait_for_task_end(api.submit_task("small").await.id).await.calls[1].result.as_ref().unwrap(),
        "only once",
    );
    harness.create_client(APPROVER).decide_review(review.id, Verdict::Approve).await;
    api.wait_for_batch_end(batch).await;
    assert_eq!(run_refund(&harness, "fourth").await.calls[1].outcome, Outcome::Denied);
    assert_eq!(harness.tools.list_calls("refund").len(), 3);

    // The checkpoints of archived tasks are deleted too. The remaining ones still detect a dropped journal.
    assert_eq!(run_archive(&harness, "0s").await.tasks, 4);
    verify_store(&harness).await.assert_exit_code(0);
    let store = stop_and_open_store(&harness).await;
    assert_eq!(store.read_logs(&[(single_task.to_log_id(), 0)]).await.unwrap().concat().len(), 0);
    assert_eq!(store.get_values(&[format!("checkpoint/{:012}", 0)]).await.unwrap(), [None]);
    apply_writes(&*store, vec![Write::Drop { log: batch.to_log_id() }]).await;
    drop(store);
    harness.start_all().await;
    assert_contains(&verify_store(&harness).await.assert_exit_code(1).stdout, batch);
}

async fn archive_keeps_tasks_that_are_unwritten_or_unread(backend: BackendKind) {
    let harness = Harness::builder(backend, CONFIG).worker_count(1).build(find_and_refund);
    harness.write_config(&format!("audit.archive_dir = 'blocked'\n{CONFIG}"));
    harness.write_file("blocked", "a file, not a directory");
    harness.start_all().await;
    let first_id = run_refund(&harness, "a").await.id;
    assert_contains(
        &harness.run_cli(ADMIN, &["archive", "--before", "0s"]).await.assert_exit_code(2).stderr,
        "audit.archive_dir",
    );
    harness.create_client(SUBMITTER).get_task(first_id).await;

    // A recently active consumer keeps its unread feed entries, even if this dispatcher does not run it.
    let store = stop_and_open_store(&harness).await;
    let readers = json!({ "absent": Time::from_system_clock() }).to_string().into();
    apply_writes(&*store, vec![Write::Set { key: "readers".into(), value: Some(readers) }]).await;
    drop(store);
    harness.write_config(CONFIG);
    harness.start_all().await;
    let unread_id = run_refund(&harness, "b").await.id;
    let response = run_archive(&harness, "0s").await;
    assert_eq!((response.tasks, response.unread), (1, 1));
    harness.create_client(SUBMITTER).get_task(unread_id).await;
}
