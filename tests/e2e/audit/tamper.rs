//! Tampering by someone who can write to the store but does not have the audit key.

use super::{
    CONFIG, apply_writes, export_audit_log, find_and_refund, run_refund, start_harness, stop_and_open_store,
    verify_file, verify_store,
};
use crate::e2e::assertions::assert_contains;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, Harness, SUBMITTER, wait_until};
use bytes::Bytes;
use turno_core::batch::{Batch, BatchEvent, BatchSpec};
use turno_core::journal::{Entry, EntryBody, Journal};
use turno_core::task::Task;
use turno_core::task::event::{Event, Submission};
use turno_dispatcher::audit::wire::AuditReport;
use turno_store::{Store, Write};
use turno_types::id::LogId;
use turno_types::id::{BatchId, IdPrefix, TaskId};
use turno_types::time::Time;

on_both_backends!(verification_reports_each_rewritten_task, store_rollback_is_reported_permanently);

async fn rewrite_log(store: &dyn Store, log: LogId, change: impl FnOnce(&mut Vec<Bytes>)) {
    let mut entries = store.read_logs(&[(log, 0)]).await.unwrap().remove(0);
    change(&mut entries);
    apply_writes(store, vec![Write::Drop { log }, Write::Append { log, offset: 0, entries }]).await;
}

fn edit_entry(entry: &mut Bytes, change: impl for<'a> FnOnce(Entry<'a>) -> Entry<'a>) {
    *entry = change(Entry::decode(entry).unwrap()).encode();
}

/// Returns a forged journal with a valid hash chain.
fn build_forged_task(id: TaskId) -> Journal<Task> {
    let mut task = Journal::<Task>::new(id.to_log_id());
    let now = Time::from_system_clock();
    let submission = Submission { agent: "support".into(), prompt: "Invented".into(), ..Submission::default() };
    task.record_event(now, SUBMITTER, Event::Submitted(submission.into())).unwrap();
    task
}

async fn verification_reports_each_rewritten_task(backend: BackendKind) {
    let harness = start_harness(backend).await;
    let batch = harness.create_client(SUBMITTER).submit_batch((0..8).map(|row| format!("hello {row}"))).await.id;
    harness.create_client(SUBMITTER).wait_for_batch_end(batch).await;
    let store = stop_and_open_store(&harness).await;
    let store_ref = &*store;
    let get_log_id = |row| batch.get_task_id(row).to_log_id();

    let replace_body = |entry: Entry<'_>| entry.body.map(|body| EntryBody { content: "{}", salt: body.salt });
    rewrite_log(store_ref, get_log_id(1), |entries| {
        edit_entry(&mut entries[0], |entry| Entry { body: replace_body(entry), ..entry })
    })
    .await;
    rewrite_log(store_ref, get_log_id(2), |entries| {
        edit_entry(entries.last_mut().unwrap(), |entry| Entry { actor: "nobody", ..entry })
    })
    .await;
    rewrite_log(store_ref, get_log_id(3), |entries| drop(entries.pop())).await;
    rewrite_log(store_ref, get_log_id(4), |entries| entries.swap(1, 2)).await;
    rewrite_log(store_ref, get_log_id(5), Vec::clear).await;
    rewrite_log(store_ref, get_log_id(6), |entries| edit_entry(&mut entries[0], |entry| Entry { body: None, ..entry }))
        .await;
    // A forged history, with the change record that makes the checkpoint signer process it.
    let forged_writes = build_forged_task(batch.get_task_id(7)).prepare_commit().commit.writes.into_iter();
    let forged_writes = forged_writes.filter(|write| matches!(write, Write::Append { .. } | Write::AppendFeed(_)));
    apply_writes(store_ref, [Write::Drop { log: get_log_id(7) }].into_iter().chain(forged_writes).collect()).await;
    let mut unsigned_task = build_forged_task(TaskId::without_batch(IdPrefix::new(Time::from_system_clock(), 1)));
    unsigned_task.record_event(Time::from_system_clock(), ADMIN, Event::Cancelled { reason: None, key: None }).unwrap();
    apply_writes(
        store_ref,
        unsigned_task
            .prepare_commit()
            .commit
            .writes
            .into_iter()
            .filter(|write| !matches!(write, Write::AppendFeed(_)))
            .collect(),
    )
    .await;

    // Deleting the tasks of a discarded batch is legitimate, and must not be reported.
    let mut discarded_batch = Journal::<Batch>::new(BatchId(IdPrefix::new(Time::from_system_clock(), 2)).to_log_id());
    let spec = BatchSpec { agent: "support".into(), ..BatchSpec::default() };
    discarded_batch.record_event(Time::from_system_clock(), SUBMITTER, BatchEvent::Staged(spec.into())).unwrap();
    discarded_batch.record_event(Time::from_system_clock(), SUBMITTER, BatchEvent::Discarded {}).unwrap();
    let deleted_task = build_forged_task(discarded_batch.id.get_task_id(1));
    apply_writes(
        store_ref,
        [
            discarded_batch.prepare_commit().commit.writes,
            deleted_task.prepare_commit().commit.writes,
            deleted_task.build_delete_commit().writes,
        ]
        .concat(),
    )
    .await;
    drop(store);

    harness.start_all().await;
    let report: AuditReport =
        harness.run_cli(ADMIN, &["audit", "verify", "--json"]).await.assert_exit_code(1).parse_json();
    let reported: Vec<_> = report.faults.iter().map(|finding| finding.journal.clone().unwrap()).collect();
    let expected: Vec<_> =
        (1..8).map(|row| batch.get_task_id(row)).chain([unsigned_task.id]).map(|id| id.to_string()).collect();
    assert_eq!(reported, expected, "{report:#?}");
    // The tampering is still reported after an export or an archive.
    assert_contains(
        &verify_file(&harness, &export_audit_log(&harness, &[]).await).await.assert_exit_code(1).stdout,
        batch.get_task_id(5),
    );
    assert_contains(
        &harness.run_cli(ADMIN, &["archive", "--before", "0s"]).await.assert_exit_code(1).stdout,
        "Moved 1 task ",
    );
    assert_eq!(
        harness
            .run_cli(ADMIN, &["audit", "verify", "--json"])
            .await
            .assert_exit_code(1)
            .parse_json::<AuditReport>()
            .fault_count,
        8
    );
}

async fn store_rollback_is_reported_permanently(backend: BackendKind) {
    let harness = start_harness(backend).await;
    let latest_key = "checkpoint/latest".to_owned();
    run_refund(&harness, "a").await;
    let earlier_checkpoint =
        stop_and_open_store(&harness).await.get_values(std::slice::from_ref(&latest_key)).await.unwrap().remove(0);
    harness.start_all().await;
    let deleted_id = run_refund(&harness, "b").await.id;
    let store = stop_and_open_store(&harness).await;
    let task = Journal::<Task>::from_entries(
        deleted_id.to_log_id(),
        &store.read_logs(&[(deleted_id.to_log_id(), 0)]).await.unwrap()[0],
    )
    .unwrap();
    apply_writes(
        &*store,
        [task.build_delete_commit().writes, vec![Write::Set { key: latest_key, value: earlier_checkpoint }]].concat(),
    )
    .await;
    drop(store);

    harness.start_all().await;
    wait_until("the rollback to be logged", async || harness.read_logs().contains("set back")).await;
    assert_contains(&verify_store(&harness).await.assert_exit_code(1).stdout, "set back");
    // The rollback is still reported after later checkpoints, together with a checkpoint that is forged afterwards.
    run_refund(&harness, "c").await;
    let store = stop_and_open_store(&harness).await;
    let first_key = format!("checkpoint/{:012}", 0);
    let mut forged = store.get_values(std::slice::from_ref(&first_key)).await.unwrap().remove(0).unwrap().to_vec();
    forged[40] ^= 1;
    apply_writes(&*store, vec![Write::Set { key: first_key, value: Some(forged.into()) }]).await;
    drop(store);
    harness.start_all().await;
    let stdout = verify_store(&harness).await.assert_exit_code(1).stdout;
    assert_contains(&stdout, "set back");
    assert_contains(&stdout, "signature that does not match");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn dispatcher_with_another_audit_key_logs_a_warning() {
    let harness = Harness::builder(BackendKind::Cluster, CONFIG).worker_count(1).start_processes(find_and_refund).await;
    run_refund(&harness, "a").await;
    let key = harness.run_cli(ADMIN, &["audit", "key"]).await.assert_exit_code(0).stdout;
    drop(stop_and_open_store(&harness).await);

    harness.write_config(&format!("audit.key_file = 'other-key'\n{CONFIG}"));
    harness.start_all().await;
    wait_until("the warning", async || harness.read_logs().contains("must share one `audit.key_file`")).await;
    run_refund(&harness, "b").await;
    assert_contains(&verify_store(&harness).await.assert_exit_code(1).stdout, key.trim());

    // Key rotation: listing the previous key in `public_keys` makes its checkpoints verify again.
    drop(stop_and_open_store(&harness).await);
    harness.write_config(&format!("audit = {{ key_file = 'other-key', public_keys = ['{}'] }}\n{CONFIG}", key.trim()));
    harness.start_all().await;
    verify_store(&harness).await.assert_exit_code(0);
}
