//! A store written by release 0.1.0 gets the search indexes and correct counts automatically.

use super::find::find_destination;
use super::seed::{apply_commits, build_completed_task, build_reopened_task, invert_write, open_store, parse_time};
use super::{build_harness, get_page_text, start_harness, wait_for_page_text};
use crate::e2e::assertions::assert_contains;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, Harness, SUBMITTER, VIEWER, wait_until};
use bytes::Bytes;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use turno_core::journal::{Aggregate, EventMetadata, InvalidTransition, Journal};
use turno_core::keys;
use turno_core::search_index::BackfillState;
use turno_core::task::Task;
use turno_store::{Commit, Guard, Write};
use turno_types::api::{self, CallRecord, State, Status};
use turno_types::digest::Digest;
use turno_types::id::JournalOwner;
use turno_types::id::LogId;
use turno_types::time::Time;

on_both_backends!(
    released_journals_appear_in_the_new_lists,
    interrupted_backfill_resumes_and_corrects_latency_once,
    tasks_archived_by_the_release_leave_the_counts,
);

/// Returns the commit with which release 0.1.0 would have saved `task`.
fn build_released_commit(task: &Journal<Task>) -> Commit {
    let mut commit = task.prepare_commit().commit;
    let backfill_writes = [task.get_search_index_writes(), task.get_latency_corrections()].concat();
    commit.writes.extend(backfill_writes.into_iter().map(invert_write));
    commit
}

/// Converts a line of the fixture's projection (its `footprint` field) to the write that produced it. Returns `None`
/// for key-value entries and rate-limit charges.
fn parse_projection_line(line: &str) -> Option<Write> {
    match line.split(' ').collect::<Vec<_>>()[..] {
        [index, "has", member] => Some(Write::Insert { index: index.into(), member: hex::decode(member).unwrap() }),
        [group, name, "counts", amount] => {
            Some(Write::Add { group: group.into(), name: name.into(), amount: amount.parse().unwrap() })
        }
        _ => None,
    }
}

/// Saves the fixture's batches and finished tasks, with the projections that the release computed for them.
async fn load_released_journals(harness: &Harness) -> Vec<Journal<Task>> {
    let decode_hex = |text: &Value| hex::decode(text.as_str().unwrap()).unwrap();
    let mut fixtures = BTreeMap::new();
    for line in include_str!("../../fixtures/journals-format-1.jsonl").lines() {
        let fixture: Value = serde_json::from_str(line).unwrap();
        fixtures.entry(LogId(decode_hex(&fixture["log"]).try_into().unwrap())).or_insert(fixture);
    }
    let has_batch = |task: &Task| task.id.get_batch_id().is_none_or(|batch| fixtures.contains_key(&batch.to_log_id()));
    let mut tasks = Vec::new();
    let mut commits = Vec::new();
    for (&log, fixture) in &fixtures {
        let entries = fixture["entries"].as_array().unwrap().iter();
        let entries: Vec<Bytes> = entries.map(|entry| decode_hex(entry).into()).collect();
        match JournalOwner::from_log_id(log) {
            JournalOwner::Task(_) => match Journal::<Task>::from_entries(log, &entries).unwrap() {
                task if task.is_quiescent() && has_batch(&task) => tasks.push(task),
                _ => continue,
            },
            JournalOwner::Batch(_) => {}
            JournalOwner::Cluster(_) => continue,
        }
        let mut writes = vec![Write::Append { log, offset: 0, entries }];
        let projection = fixture["meaning"]["footprint"].as_array().unwrap();
        writes.extend(projection.iter().filter_map(|line| parse_projection_line(line.as_str().unwrap())));
        commits.push(Commit { guards: vec![Guard::Length { log, expected: 0 }], writes });
    }
    apply_commits(&*open_store(harness).await, commits).await;
    tasks
}

async fn released_journals_appear_in_the_new_lists(backend: BackendKind) {
    let harness = build_harness(backend);
    let tasks = load_released_journals(&harness).await;
    let submitter = &tasks[0].facts.submitter.name;
    harness.write_config(&format!("users.{submitter}.roles = ['submit']\n{}", super::CONFIG));
    start_harness(&harness).await;

    let expected: BTreeSet<_> = tasks.iter().flat_map(|task| task.to_view(None).calls).map(|call| call.id).collect();
    assert!(expected.len() > 5);
    let calls: Vec<CallRecord> = harness.create_client(VIEWER).list_all("/v1/calls?limit=3").await;
    assert_eq!(calls.len(), expected.len());
    assert_eq!(BTreeSet::from_iter(calls.iter().map(|call| call.id)), expected);
    let own_count = tasks.iter().filter(|task| task.facts.submitter.name == *submitter).count();
    assert_eq!(harness.create_client(submitter).list_all::<api::Task>("/v1/tasks").await.len(), own_count);
    for task in &tasks {
        let id = task.id.to_string();
        let short_id = &id[id.rfind('_').unwrap() - 6..];
        for text in [short_id, &hex::encode(task.id.get_trace_id())] {
            assert_eq!(find_destination(&harness, VIEWER, text).await, Some(format!("/tasks/{id}")));
        }
    }
}

async fn interrupted_backfill_resumes_and_corrects_latency_once(backend: BackendKind) {
    const TASK_COUNT: usize = 300;
    let harness = build_harness(backend);
    let build_task = |index| {
        let time = parse_time("2026-03-01T00:00:00Z") + Duration::from_secs(index as u64);
        build_completed_task(SUBMITTER, "mail", time, time)
    };
    let mut tasks: Vec<_> = (1..TASK_COUNT).map(build_task).collect();
    tasks.push(build_reopened_task());
    let save_state = async |state: BackfillState| {
        let repository = open_store(&harness).await;
        repository
            .apply_writes(vec![Write::Set { key: repository.get_backfill_key(), value: Some(state.encode()) }])
            .await
            .unwrap();
    };
    apply_commits(&*open_store(&harness).await, tasks.iter().map(build_released_commit)).await;
    let count_calls = async || harness.create_client(VIEWER).list_all::<CallRecord>("/v1/calls?limit=1000").await.len();

    // The backfill resumes below its cursor, and skips the tasks at or above it.
    save_state(BackfillState::Indexing { started_at: Time::from_system_clock(), cursor: Some(tasks[10].id) }).await;
    start_harness(&harness).await;
    assert_eq!(count_calls().await, 10);
    assert_contains(&get_page_text(&harness, VIEWER, "/").await, "Latency ≈ 35 days");

    // The second pass repeats work whose progress was not saved.
    for _pass in 0..2 {
        harness.kill_all();
        save_state(BackfillState::Indexing { started_at: Time::from_system_clock(), cursor: None }).await;
        start_harness(&harness).await;
        assert_eq!(count_calls().await, TASK_COUNT);
        let overview = get_page_text(&harness, VIEWER, "/").await;
        assert_contains(&overview, "Throughput 1 task");
        assert_contains(&overview, "Latency ≈ 2.9 s");
    }
    harness.kill_all();
    let repository = open_store(&harness).await;
    let hour_group = format!("ended/3600/{}", tasks[TASK_COUNT - 1].status_changed_at.as_millis() / 3_600_000 / 30);
    assert_eq!(Vec::from_iter(repository.get_counters(hour_group).await.unwrap().into_values()), [1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn backup_from_the_release_is_backfilled_after_its_restore() {
    // The source dispatcher has finished its backfill, so a task that is added afterwards stays unindexed.
    let source = build_harness(BackendKind::Cluster);
    start_harness(&source).await;
    let repository = open_store(&source).await;
    wait_until("the backfill", async || {
        repository.load_backfill_state().await.unwrap() == Some(BackfillState::Complete)
    })
    .await;
    let time = parse_time("2026-03-01T00:00:00Z");
    let mut commit = build_released_commit(&build_completed_task(SUBMITTER, "mail", time, time));
    commit.writes.push(Write::Set { key: repository.get_backfill_key(), value: None });
    apply_commits(&repository, [commit]).await;
    assert!(source.create_client(VIEWER).list_all::<CallRecord>("/v1/calls").await.is_empty());
    source.run_cli(ADMIN, &["backup", "copy"]).await.assert_exit_code(0);

    let target = build_harness(BackendKind::Embedded);
    target.write_config(&format!(
        "audit.key_file = {:?}\n{}",
        source.resolve_path("turno-data/audit-key"),
        super::CONFIG
    ));
    start_harness(&target).await;
    target.run_cli(ADMIN, &["restore", source.resolve_path("copy").to_str().unwrap()]).await.assert_exit_code(0);
    let api = target.create_client(VIEWER);
    wait_until("the restored call", async || api.list_all::<CallRecord>("/v1/calls").await.len() == 1).await;
}

/// A journal of arbitrary events.
struct RawJournal;

impl Aggregate for RawJournal {
    type Event = Value;

    fn new_empty(_log: LogId) -> Self {
        Self
    }

    fn apply_event(&mut self, _metadata: EventMetadata, _event: Value) -> Result<(), InvalidTransition> {
        Ok(())
    }
}

async fn tasks_archived_by_the_release_leave_the_counts(backend: BackendKind) {
    let harness = build_harness(backend);
    let tasks = ["2026-03-01T00:00:00Z", "2026-03-02T00:00:00Z", "2026-05-01T00:00:00Z"]
        .map(|time| build_completed_task(SUBMITTER, "mail", parse_time(time), parse_time(time)));
    let repository = open_store(&harness).await;
    apply_commits(&repository, tasks.iter().map(build_released_commit)).await;
    let archived = repository.load_tasks([tasks[0].id, tasks[1].id]).await.unwrap();
    apply_commits(&repository, archived.iter().map(Journal::build_archive_commit)).await;
    let mut maintenance_journal = Journal::<RawJournal>::new(keys::MAINTENANCE_LOG);
    let event =
        json!({ "file": "old.jsonl", "sha256": Digest::from_parts(&[]), "tasks": 2, "before": "2026-04-01T00:00:00Z" });
    maintenance_journal.record_event(repository.now(), "admin", json!({ "archived": event })).unwrap();
    apply_commits(&repository, [maintenance_journal.prepare_commit().commit]).await;
    drop(repository);
    start_harness(&harness).await;

    let page = wait_for_page_text(&harness, "/calls", "2 tasks that ended before 2026-04-01 00:00:00 UTC").await;
    assert_contains(&page, "have been archived");
    wait_for_page_text(&harness, "/calls", "ok mail 1 ").await;
    let status: Status = harness.create_client(VIEWER).get("/v1/status").await.assert_success().parse_json();
    assert_eq!(status.counts[&State::Completed], 1);
    assert_contains(
        &harness.create_client(SUBMITTER).get(&format!("/v1/tasks/{}", tasks[0].id)).await.to_text(),
        "have been archived",
    );
}
