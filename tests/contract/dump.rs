//! Dumping a store during writes, and purging deleted data from its files.

use super::store::open_store;
use super::{HOUR, apply_writes, build_add, build_append, build_charge, make_log_id, read_entries};
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::servers::ServiceProcess;
use bytes::Bytes;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use tokio::sync::mpsc;
use turno_backends::redis::RedisStore;
use turno_store::{DumpSink, FeedCursor, IndexRange, Write};

on_both_backends!(a_dump_is_a_consistent_snapshot, purging_erases_dropped_logs_from_the_files);

const LOG_COUNT: u32 = 700;

/// Changes one structure of each kind, so that an inconsistent snapshot is detectable.
fn build_round_writes(number: u32) -> Vec<Write> {
    let member = |number: u32| number.to_be_bytes().to_vec();
    vec![
        build_append((number % LOG_COUNT).into(), number / LOG_COUNT, &[member(number)]),
        Write::Set { key: "last".into(), value: Some(number.to_string().into()) },
        Write::Insert { index: "all".into(), member: member(number) },
        Write::Remove { index: "latest".into(), member: member(number.wrapping_sub(1)) },
        Write::Insert { index: "latest".into(), member: member(number) },
        build_add("group", "rounds", 1),
        Write::Charge(build_charge("meter", member(number), 2, HOUR)),
        Write::AppendFeed(vec![7]),
    ]
}

async fn a_dump_is_a_consistent_snapshot(backend: BackendKind) {
    let other_backend = if backend == BackendKind::Cluster { BackendKind::Embedded } else { BackendKind::Cluster };
    let (source, _directory) = open_store(backend).await;
    let (target, _target_directory) = open_store(other_backend).await;
    apply_writes(&*source, (0..LOG_COUNT).flat_map(build_round_writes).collect()).await;

    let next_round = AtomicU32::new(LOG_COUNT);
    let (page_sender, mut pages) = mpsc::channel(1);
    let copy_pages = async {
        while let Some(page) = pages.recv().await {
            apply_writes(&*target, page).await;
            if next_round.load(Ordering::Relaxed) < LOG_COUNT + 400 {
                let first = next_round.fetch_add(20, Ordering::Relaxed);
                apply_writes(&*source, (first..first + 20).flat_map(build_round_writes).collect()).await;
            }
        }
    };
    tokio::join!(source.dump_snapshot(DumpSink(page_sender)), copy_pages).0.unwrap();

    let round_count = target.get_counters(&["group".into()]).await.unwrap()[0]["rounds"] as u32;
    assert!(round_count >= LOG_COUNT && next_round.into_inner() > LOG_COUNT);
    assert_eq!(target.get_values(&["last".into()]).await.unwrap(), [Some((round_count - 1).to_string().into())]);
    let members = target
        .scan_indexes(&[
            IndexRange::from_index("all").scan_first(9999),
            IndexRange::from_index("latest").scan_first(9999),
        ])
        .await
        .unwrap();
    assert_eq!(members[0].len() as u32, round_count);
    assert_eq!(members[1], [Bytes::copy_from_slice(&(round_count - 1).to_be_bytes())]);
    let logs = target
        .read_logs(&(0..LOG_COUNT).map(|number| (make_log_id(number.into()), 0)).collect::<Vec<_>>())
        .await
        .unwrap();
    assert_eq!(logs.concat().into_iter().collect::<BTreeSet<_>>(), members[0].iter().cloned().collect());
    assert_eq!(logs.concat().len() as u32, round_count);
    let meter = target.read_meters(&["meter".into()]).await.unwrap()[0];
    assert_eq!(meter.used, i64::from(round_count) * 2);
    assert!(meter.next_expiry_in.is_some_and(|time| time > HOUR / 2 && time < HOUR * 2));
    let feed = target.read_feed(FeedCursor::default(), 9999).await.unwrap();
    assert_eq!(feed.iter().map(|(_, records)| records.len() as u32).sum::<u32>(), round_count);
}

/// Returns the numbers that follow "canary-" in any file under `directory`.
fn find_canaries(directory: &Path) -> BTreeSet<u128> {
    let find_in_file = |path: &Path| {
        let text = String::from_utf8_lossy_owned(std::fs::read(path).unwrap_or_default());
        text.split("canary-").skip(1).filter_map(|suffix| suffix.get(..4)?.parse().ok()).collect()
    };
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { find_canaries(&path) } else { find_in_file(&path) }).collect()
}

async fn purging_erases_dropped_logs_from_the_files(backend: BackendKind) {
    let (mut store, directory) = open_store(BackendKind::Embedded).await;
    let path = directory.path().to_str().unwrap();
    // Redis also writes RDB snapshots, uncompressed so that the text is searchable.
    let settings = ["--dir", path, "--save", "3600 1", "--rdbcompression", "no"];
    let server = (backend == BackendKind::Cluster).then(|| ServiceProcess::start_redis(&settings));
    if let Some(server) = &server {
        store = Box::new(RedisStore::connect(&server.url, "turno", false, None).await.unwrap());
    }

    // Dropping logs makes a database relocate adjacent ones, and no stale copy of those may remain.
    let mut rng = StdRng::seed_from_u64(7);
    let mut logs = (0..5000).collect::<Vec<u128>>();
    for offset in 0..4 {
        let mut text = |number| format!("canary-{number:04}").repeat(rng.random_range(5..60));
        apply_writes(&*store, logs.iter().map(|number| build_append(*number, offset, &[text(number)])).collect()).await;
    }
    logs.shuffle(&mut rng);
    for _ in 0..2 {
        let rewrite = |number| [Write::Drop { log: make_log_id(number) }, build_append(number, 0, &["nothing"])];
        apply_writes(&*store, logs.drain(..2000).flat_map(rewrite).collect()).await;
        store.purge_deleted_data().await.unwrap();
        let kept_logs = logs.iter().copied().collect();
        assert_eq!(find_canaries(directory.path()).symmetric_difference(&kept_logs).collect::<Vec<_>>(), [&0; 0]);
    }
    assert_eq!(read_entries(&*store, logs[0]).await.len(), 4);
}
