//! The embedded store's data directory and disk usage.

use super::{
    apply_writes, build_add, build_append, build_charge, make_log_id, read_entries, try_commit, wait_for_value,
};
use crate::support::servers::capture_stdout;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};
use tempfile::TempDir;
use turno_backends::sqlite::SqliteStore;
use turno_store::{CommitOutcome, Guard, Store, StoreError, Write};

#[tokio::test]
async fn the_data_directory_is_private_and_locked() {
    let parent = TempDir::new().unwrap();
    let directory = parent.path().join("new/data");
    let store = SqliteStore::open(&directory).unwrap();
    apply_writes(&store, vec![build_append(1, 0, &["kept"])]).await;
    assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert!(matches!(SqliteStore::open(&directory), Err(StoreError::Locked(_))));

    drop(store);
    // A child that another test is starting shares the lock until it execs.
    let store = wait_for_value(async || SqliteStore::open(&directory).ok()).await;
    assert_eq!(read_entries(&store, 1).await, ["kept"]);
}

#[tokio::test]
async fn an_invalid_commit_fails_alone() {
    let directory = TempDir::new().unwrap();
    let store = SqliteStore::open(directory.path()).unwrap();
    let commit_unguarded =
        |number| try_commit(&store, vec![], vec![build_append(number, 0, &["a"]), build_add("g", "n", 1)]);
    let outcomes = futures_util::future::join_all([1, 2, 2, 3].map(commit_unguarded)).await;
    assert_eq!(outcomes.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false, true]);
    assert_eq!(store.get_counters(&["g".into()]).await.unwrap()[0]["n"], 3);
}

#[tokio::test]
async fn dropped_logs_and_expired_charges_are_erased_from_the_files() {
    let directory = TempDir::new().unwrap();
    let store = SqliteStore::open(directory.path()).unwrap();
    let is_on_disk = || {
        let grep = Command::new("grep").args(["-rq", "secret"]).arg(directory.path()).status();
        grep.unwrap().success()
    };
    let charge = Write::Charge(build_charge("secret meter", "tag", 1, Duration::from_millis(100)));
    apply_writes(&store, vec![build_append(1, 0, &["secret"]), build_append(1, 1, &["secret".repeat(5000)]), charge])
        .await;
    assert!(is_on_disk());
    apply_writes(&store, vec![Write::Drop { log: make_log_id(1) }]).await;
    wait_for_value(async || (!is_on_disk()).then_some(())).await;
}

#[tokio::test]
async fn the_write_ahead_log_stays_bounded() {
    let directory = TempDir::new().unwrap();
    let store = SqliteStore::open(directory.path()).unwrap();
    let entry = vec![1; 1 << 20];
    for number in 0..40 {
        apply_writes(&store, vec![build_append(number, 0, &[&entry])]).await;
    }
    assert!(fs::metadata(directory.path().join("store.sqlite-wal")).unwrap().len() < 20 << 20);
}

/// `RLIMIT_FSIZE` simulates a full disk. It applies to the whole process, so the test reruns itself in a subprocess.
#[tokio::test]
async fn a_full_disk_is_an_outage_that_is_transient() {
    if env::var_os("TURNO_TEST_ALONE").is_none() {
        let mut subprocess = Command::new("sh");
        subprocess.args(["-c", r#"trap '' XFSZ; "$0" "$@" >&2 && echo passed"#]).arg(env::current_exe().unwrap());
        return assert_eq!(
            capture_stdout(subprocess.arg("a_full_disk_is_an_outage").env("TURNO_TEST_ALONE", "1")),
            "passed"
        );
    }
    let directory = TempDir::new().unwrap();
    let store = SqliteStore::open(directory.path()).unwrap();
    let append_at = async |offset| {
        try_commit(
            &store,
            vec![Guard::Length { log: make_log_id(1), expected: offset }],
            vec![build_append(1, offset, &[[1; 20_000]])],
        )
        .await
    };
    let original_limit = getrlimit(Resource::Fsize);
    setrlimit(Resource::Fsize, Rlimit { current: Some(1 << 20), ..original_limit }).unwrap();
    let mut acknowledged_count = 0;
    let mut failure_count = 0;
    while failure_count < 5 {
        match append_at(acknowledged_count).await {
            Ok(CommitOutcome::Applied) => acknowledged_count += 1,
            Err(StoreError::Unavailable(_)) => failure_count += 1,
            other => panic!("{other:?}"),
        }
    }
    assert!(matches!(store.read_clock().await, Err(StoreError::Unavailable(_))));
    assert_eq!(read_entries(&store, 1).await.len(), acknowledged_count as usize);

    setrlimit(Resource::Fsize, original_limit).unwrap();
    store.read_clock().await.unwrap();
    assert_eq!(append_at(acknowledged_count).await.unwrap(), CommitOutcome::Applied);
}
