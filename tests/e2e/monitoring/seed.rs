//! Writes journals with chosen times into the store of a harness that is not running.

use crate::support::backends::get_redis_url;
use crate::support::{Harness, SUBMITTER};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use turno_backends::redis::RedisStore;
use turno_backends::sqlite::SqliteStore;
use turno_core::journal::Journal;
use turno_core::repository::Repository;
use turno_core::task::Task;
use turno_store::{Commit, CommitOutcome, Store, Write};
use turno_types::id::{IdPrefix, TaskId};
use turno_types::time::Time;

const WORKER: &str = "worker:seed";

pub async fn open_store(harness: &Harness) -> Arc<Repository> {
    let is_cluster = harness.list_workers().iter().any(|process| process.role == "worker");
    let store: Arc<dyn Store> = if is_cluster {
        Arc::new(RedisStore::connect(&get_redis_url(), &harness.namespace, false, None).await.unwrap())
    } else {
        Arc::new(SqliteStore::open(&harness.resolve_path("turno-data")).unwrap())
    };
    Repository::open(store, 0).await.unwrap()
}

pub fn parse_time(text: &str) -> Time {
    text.parse::<jiff::Timestamp>().unwrap().into()
}

pub fn subtract_from_now(age: Duration) -> Time {
    Time(Time::from_system_clock().0 - age.as_micros() as i64)
}

fn record_event(task: &mut Journal<Task>, time: Time, actor: &str, event: Value) {
    task.record_event(time, actor, serde_json::from_str(&event.to_string()).unwrap()).unwrap();
}

/// Returns a task that is one manual call of `tool`, and has not run.
fn submit_call(submitter: &str, tool: &str, submitted_at: Time) -> Journal<Task> {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    let id = TaskId::without_batch(IdPrefix::new(submitted_at, SERIAL.fetch_add(1, Ordering::Relaxed)));
    let mut task = Journal::new(id.to_log_id());
    let submission = json!({ "agent": "support", "prompt": "Seeded", "manual": { "tool": tool, "input": {} } });
    record_event(&mut task, submitted_at, submitter, json!({ "submitted": submission }));
    task
}

/// Runs the call at `called_at`, and completes the task 3 seconds later.
fn complete_call(task: &mut Journal<Task>, called_at: Time) {
    let start = json!({ "effect": "write", "rules": "", "timeout_ms": 1000 });
    record_event(task, called_at, WORKER, json!({ "claimed": { "number": 1 } }));
    record_event(task, called_at, WORKER, json!({ "started": { "call": 0, "start": start } }));
    let ended_at = called_at + Duration::from_secs(3);
    record_event(
        task,
        ended_at,
        WORKER,
        json!({ "returned": { "call": 0, "attempt": 1, "output": { "text": "ok" } } }),
    );
    record_event(task, ended_at, WORKER, json!({ "completed": {} }));
}

pub fn build_completed_task(submitter: &str, tool: &str, submitted_at: Time, called_at: Time) -> Journal<Task> {
    let mut task = submit_call(submitter, tool, submitted_at);
    complete_call(&mut task, called_at);
    task
}

/// Returns a task that ended 30 days ago, was reopened a minute ago, and then took 3 seconds.
pub fn build_reopened_task() -> Journal<Task> {
    let submitted_at = subtract_from_now(Duration::from_hours(30 * 24));
    let reopened_at = subtract_from_now(Duration::from_secs(60));
    let mut task = submit_call(SUBMITTER, "refund", submitted_at);
    record_event(&mut task, submitted_at, SUBMITTER, json!({ "cancelled": { "reason": null } }));
    record_event(&mut task, reopened_at, SUBMITTER, json!({ "retried": { "fresh": false, "reason": null } }));
    complete_call(&mut task, reopened_at);
    task
}

pub fn invert_write(write: Write) -> Write {
    match write {
        Write::Insert { index, member } => Write::Remove { index, member },
        Write::Add { group, name, amount } => Write::Add { group, name, amount: -amount },
        other => panic!("{other:?} has no inverse"),
    }
}

pub async fn apply_commits(repository: &Repository, commits: impl IntoIterator<Item = Commit>) {
    let pending: Vec<_> = commits.into_iter().map(|commit| repository.commit(Arc::new(commit))).collect();
    assert!(try_join_all(pending).await.unwrap().iter().all(|result| *result == CommitOutcome::Applied));
}

pub async fn save_tasks(harness: &Harness, tasks: &[Journal<Task>]) {
    apply_commits(&*open_store(harness).await, tasks.iter().map(|task| task.prepare_commit().commit)).await;
}

/// Saves three refunds, which were submitted in the opposite order to that of their calls. Returns the latest call's
/// task first.
pub async fn seed_dated_refunds(harness: &Harness) -> [TaskId; 3] {
    let times = [
        ("2026-03-01T09:00:00Z", "2026-03-11T00:00:00Z"),
        ("2026-03-02T09:00:00Z", "2026-03-10T23:30:00Z"),
        ("2026-03-03T09:00:00Z", "2026-03-10T00:00:00Z"),
    ];
    let tasks = times.map(|(submitted_at, called_at)| {
        build_completed_task(SUBMITTER, "refund", parse_time(submitted_at), parse_time(called_at))
    });
    save_tasks(harness, &tasks).await;
    tasks.map(|task| task.id)
}
