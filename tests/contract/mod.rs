//! The contracts of stores and queues, and the behaviour of each back end under failures.

mod amqp;
mod clock;
mod dump;
mod formats;
mod pages;
mod queue;
mod redis;
mod sqlite;
mod store;

use crate::support::servers::capture_stdout;
use bytes::Bytes;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use tempfile::TempDir;
use turno_store::{self as stores, Charge, Commit, CommitOutcome, Guard, Store, Write};
use turno_types::id::LogId;
use turno_types::id::TaskId;

const HOUR: Duration = Duration::from_hours(1);

async fn try_commit(store: &dyn Store, guards: Vec<Guard>, writes: Vec<Write>) -> stores::Result<CommitOutcome> {
    store.apply_commit(Arc::new(Commit { guards, writes })).await
}

async fn apply_writes(store: &dyn Store, writes: Vec<Write>) {
    assert_eq!(try_commit(store, vec![], writes).await.unwrap(), CommitOutcome::Applied);
}

async fn read_entries(store: &dyn Store, number: u128) -> Vec<Bytes> {
    store.read_logs(&[(make_log_id(number), 0)]).await.unwrap().remove(0)
}

fn make_log_id(number: u128) -> LogId {
    LogId(number.to_be_bytes())
}

fn build_append(number: u128, offset: u32, entries: &[impl AsRef<[u8]>]) -> Write {
    let entries = entries.iter().map(|entry| Bytes::copy_from_slice(entry.as_ref())).collect();
    Write::Append { log: make_log_id(number), offset, entries }
}

fn build_add(group: &str, name: &str, amount: i64) -> Write {
    Write::Add { group: group.into(), name: name.into(), amount }
}

fn build_charge(meter: &str, tag: impl AsRef<[u8]>, amount: i64, ttl: Duration) -> Charge {
    Charge { meter: meter.into(), tag: tag.as_ref().into(), amount, ttl }
}

fn make_task_id(number: u32) -> TaskId {
    TaskId::from_bytes((1 << 100 | u128::from(number)).to_be_bytes())
}

/// Calls `poll` until it returns a value. Panics after 30 s.
async fn wait_for_value<T>(mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    let poll_until_some = async {
        loop {
            match poll().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(25)).await,
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(30), poll_until_some).await.expect("no value within 30 s")
}

/// Returns a directory with `ca.pem`, and the `server.pem` and `server.key` that it signed for 127.0.0.1.
fn generate_certificates() -> TempDir {
    let directory = TempDir::new().unwrap();
    let generate = |name: &str, extra_arguments: &str| {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
             -keyout {name}.key -out {name}.pem {extra_arguments}"
        );
        capture_stdout(Command::new("openssl").current_dir(&directory).args(arguments.split_whitespace()));
    };
    generate("ca", "");
    generate(
        "server",
        "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false",
    );
    directory
}

fn join_path(directory: impl AsRef<Path>, name: &str) -> String {
    directory.as_ref().join(name).display().to_string()
}
