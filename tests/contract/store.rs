//! The contract of a store.

use super::{
    HOUR, apply_writes, build_add, build_append, build_charge, make_log_id, read_entries, try_commit, wait_for_value,
};
use crate::support::backends::{BackendKind, generate_namespace, get_redis_url, on_both_backends};
use bytes::Bytes;
use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tempfile::TempDir;
use turno_backends::redis::RedisStore;
use turno_backends::sqlite::SqliteStore;
use turno_store::CommitOutcome::{Applied, GuardFailed};
use turno_store::{Commit, FeedCursor, Guard, IndexRange, METERS, MeterReading, RangeScan, Store, Write};
use turno_types::time::Time;

on_both_backends!(
    logs_are_read_from_any_position,
    a_log_can_be_dropped_and_rewritten,
    a_failed_guard_prevents_every_write,
    an_empty_value_is_not_an_absent_one,
    indexes_are_in_the_order_of_their_bytes,
    counters_are_exact_in_64_bits,
    one_of_many_concurrent_appends_succeeds,
    a_limit_holds_under_concurrent_commits,
    charges_expire_or_are_refunded,
    a_meter_stays_exact_past_64_bits,
    the_feed_keeps_its_order_when_trimmed,
    large_commits_are_applied_completely,
    grouped_commits_behave_like_sequential_ones,
    empty_requests_return_empty_results,
);

pub(super) async fn open_store(backend: BackendKind) -> (Box<dyn Store>, TempDir) {
    let directory = TempDir::new().unwrap();
    match backend {
        BackendKind::Embedded => (Box::new(SqliteStore::open(directory.path()).unwrap()), directory),
        BackendKind::Cluster => (
            Box::new(RedisStore::connect(&get_redis_url(), &generate_namespace(), false, None).await.unwrap()),
            directory,
        ),
    }
}

fn build_length_guard(number: u128, expected: u32) -> Guard {
    Guard::Length { log: make_log_id(number), expected }
}

fn build_capacity_guard(meter: &str, amount: i64, limit: i64) -> Guard {
    Guard::Capacity { meter: meter.into(), amount, limit }
}

fn build_set(key: &str, value: Option<&'static str>) -> Write {
    Write::Set { key: key.into(), value: value.map(Bytes::from) }
}

fn build_value_guard(key: &str, expected: Option<&'static str>) -> Guard {
    Guard::Value { key: key.into(), expected: expected.map(Bytes::from) }
}

fn build_insert(index: &str, member: &[u8]) -> Write {
    Write::Insert { index: index.into(), member: member.into() }
}

async fn read_counters(store: &dyn Store, group: &str) -> BTreeMap<String, i64> {
    store.get_counters(&[group.into()]).await.unwrap().remove(0)
}

async fn read_meter(store: &dyn Store, name: &str) -> MeterReading {
    store.read_meters(&[name.into()]).await.unwrap()[0]
}

async fn scan_index(store: &dyn Store, scan: RangeScan) -> Vec<Bytes> {
    store.scan_indexes(&[scan]).await.unwrap().remove(0)
}

async fn read_feed_bytes(store: &dyn Store) -> Vec<u8> {
    store
        .read_feed(FeedCursor::default(), usize::MAX)
        .await
        .unwrap()
        .into_iter()
        .flat_map(|(_, records)| records)
        .collect()
}

async fn logs_are_read_from_any_position(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    let all: [&[u8]; 5] = [b"a", b"", b"\0\xff\r\n", b"007", b"e"];
    apply_writes(&*store, vec![build_append(1, 0, &all[..3]), build_append(1, 3, &all[..0])]).await;
    apply_writes(&*store, vec![build_append(1, 3, &all[3..]), build_append(2, 0, &["other"])]).await;
    for offset in 0..7 {
        let actual = store
            .read_logs(&[(make_log_id(1), offset as u32), (make_log_id(3), 0), (make_log_id(2), 0)])
            .await
            .unwrap();
        assert_eq!(actual, [&all[offset.min(5)..], &[], &[b"other"]]);
    }
}

async fn a_log_can_be_dropped_and_rewritten(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    apply_writes(&*store, vec![build_append(1, 0, &["a", "b"]), build_append(2, 0, &["c"])]).await;
    let rewrite =
        vec![Write::Drop { log: make_log_id(1) }, build_append(1, 0, &["x"]), Write::Drop { log: make_log_id(2) }];
    assert_eq!(try_commit(&*store, vec![build_length_guard(1, 2)], rewrite).await.unwrap(), Applied);
    assert_eq!(read_entries(&*store, 1).await, ["x"]);
    assert_eq!(
        try_commit(&*store, vec![build_length_guard(1, 1), build_length_guard(2, 0)], vec![]).await.unwrap(),
        Applied
    );
}

async fn a_failed_guard_prevents_every_write(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    apply_writes(&*store, vec![build_insert("taken", b"m")]).await;
    let writes = vec![
        build_append(1, 0, &["a"]),
        build_set("cell", Some("v")),
        build_insert("index", b"m"),
        build_add("group", "name", 1),
        Write::Charge(build_charge("meter", "tag", 1, HOUR)),
        Write::AppendFeed(b"n".into()),
    ];
    for failing_guard in [
        build_length_guard(1, 1),
        build_value_guard("cell", Some("v")),
        build_capacity_guard("meter", 2, 1),
        Guard::Empty(IndexRange::from_index("taken")),
    ] {
        let guards = vec![build_length_guard(1, 0), failing_guard.clone(), failing_guard];
        assert_eq!(try_commit(&*store, guards, writes.clone()).await.unwrap(), GuardFailed(1));
    }
    let untouched = vec![
        build_length_guard(1, 0),
        build_value_guard("cell", None),
        Guard::Empty(IndexRange::from_index("index")),
        build_capacity_guard("meter", 0, 0),
    ];
    assert_eq!(try_commit(&*store, untouched, vec![]).await.unwrap(), Applied);
    assert_eq!(read_counters(&*store, "group").await, BTreeMap::new());
    assert_eq!(read_feed_bytes(&*store).await, b"");
}

async fn an_empty_value_is_not_an_absent_one(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    apply_writes(
        &*store,
        vec![
            build_set("empty", Some("")),
            build_set("gone", Some("v")),
            build_set("é\0", Some("1")),
            build_set("gone", None),
        ],
    )
    .await;
    let actual = store.get_values(&["empty", "gone", "é\0", "é"].map(String::from)).await.unwrap();
    assert_eq!(actual, [Some(Bytes::new()), None, Some("1".into()), None]);
    assert_eq!(
        try_commit(&*store, vec![build_value_guard("empty", Some("")), build_value_guard("empty", None)], vec![])
            .await
            .unwrap(),
        GuardFailed(1)
    );
    assert_eq!(
        try_commit(&*store, vec![build_value_guard("gone", None), build_value_guard("gone", Some(""))], vec![])
            .await
            .unwrap(),
        GuardFailed(1)
    );
}

async fn indexes_are_in_the_order_of_their_bytes(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    let sorted: [&[u8]; 8] = [b"", b"\0", b"10", b"9", b"a", b"a\0", b"a\xff", b"\xff\xff"];
    apply_writes(&*store, sorted.iter().rev().chain(&sorted).map(|member| build_insert("i", member)).collect()).await;
    apply_writes(&*store, vec![build_insert("j", b"other")]).await;
    assert_eq!(scan_index(&*store, IndexRange::from_index("i").scan_first(usize::MAX)).await, sorted);
    assert_eq!(scan_index(&*store, IndexRange::from_prefix("i", b"a").scan_first(9)).await, sorted[4..7]);
    assert_eq!(scan_index(&*store, IndexRange::from_prefix("i", b"\xff").scan_first(9)).await, sorted[7..]);
    assert_eq!(scan_index(&*store, IndexRange::from_index("i").start_after(b"10").scan_first(2)).await, sorted[3..5]);
    assert_eq!(
        scan_index(&*store, IndexRange::from_index("i").end_before(b"a").scan_last(2)).await,
        [sorted[3], sorted[2]]
    );
    assert_eq!(
        scan_index(&*store, IndexRange::from_index("i").start_after(b"b").end_before(b"a").scan_first(9)).await,
        sorted[..0]
    );
    assert_eq!(scan_index(&*store, IndexRange::from_index("i").scan_first(0)).await, sorted[..0]);
}

async fn counters_are_exact_in_64_bits(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    let large = (1 << 60) + 1;
    apply_writes(
        &*store,
        vec![build_add("g", "large", large), build_add("g", "zero", 5), build_add("g", "full", i64::MAX)],
    )
    .await;
    apply_writes(
        &*store,
        vec![build_add("g", "large", 2), build_add("g", "zero", -5), build_add("g", "full", 1), build_add("g", "", -7)],
    )
    .await;
    let expected = [("", -7), ("full", i64::MAX), ("large", large + 2)].map(|(name, value)| (name.into(), value));
    assert_eq!(read_counters(&*store, "g").await, expected.into());
}

async fn one_of_many_concurrent_appends_succeeds(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    let claim = |writer_index: u8| {
        try_commit(&*store, vec![build_length_guard(1, 0)], vec![build_append(1, 0, &[[writer_index]])])
    };
    let outcomes = join_all((0..100).map(claim)).await;
    let winners: Vec<_> = (0..).zip(outcomes).filter(|(_, outcome)| *outcome.as_ref().unwrap() == Applied).collect();
    assert_eq!(winners.len(), 1);
    assert_eq!(read_entries(&*store, 1).await, [vec![winners[0].0]]);
}

async fn a_limit_holds_under_concurrent_commits(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    let acquire = |writer_index: u8| {
        let amount = if writer_index < 5 {
            build_add(METERS, "m", 3)
        } else {
            Write::Charge(build_charge("m", [writer_index], 3, HOUR))
        };
        try_commit(&*store, vec![build_capacity_guard("m", 3, 31)], vec![amount])
    };
    let outcomes = join_all((0..100).map(acquire)).await;
    assert_eq!(outcomes.into_iter().filter(|outcome| *outcome.as_ref().unwrap() == Applied).count(), 10);
    assert_eq!(read_meter(&*store, "m").await.used, 30);
    let extremes = vec![build_capacity_guard("m", 1, i64::MAX), build_capacity_guard("m", i64::MAX, i64::MAX)];
    assert_eq!(try_commit(&*store, extremes, vec![]).await.unwrap(), GuardFailed(1));
}

async fn charges_expire_or_are_refunded(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    let brief = build_charge("m", "", 1, Duration::from_millis(200));
    let long = build_charge("m", "long", 10, HOUR);
    let before = store.read_clock().await.unwrap();
    apply_writes(&*store, vec![build_add(METERS, "m", 100), Write::Charge(brief.clone()), Write::Charge(long.clone())])
        .await;
    let reading = wait_for_value(async || Some(read_meter(&*store, "m").await).filter(|meter| meter.used != 111)).await;
    assert!(store.read_clock().await.unwrap().duration_since(before) >= brief.ttl);
    assert_eq!(reading.used, 110);
    assert!((HOUR / 2..HOUR).contains(&reading.next_expiry_in.unwrap()));

    apply_writes(&*store, vec![Write::Refund(brief)]).await;
    assert_eq!(read_meter(&*store, "m").await.used, 110);
    apply_writes(&*store, vec![Write::Refund(long.clone()), Write::Refund(long)]).await;
    assert_eq!(read_meter(&*store, "m").await, MeterReading { used: 100, next_expiry_in: None });

    apply_writes(&*store, vec![Write::Charge(build_charge("m", "endless", 1, Duration::MAX))]).await;
    assert_eq!(read_meter(&*store, "m").await.used, 101);
}

async fn a_meter_stays_exact_past_64_bits(backend: BackendKind) {
    const HUGE_AMOUNT: i64 = 5_000_000_000_000_000_001;
    let (store, _directory) = open_store(backend).await;
    let huge_charges = ["a", "b"].map(|tag| build_charge("m", tag, HUGE_AMOUNT, HOUR));
    apply_writes(&*store, vec![Write::Charge(build_charge("m", "small", 7, HOUR))]).await;
    for huge_charge in &huge_charges {
        apply_writes(&*store, vec![Write::Charge(huge_charge.clone())]).await;
    }
    assert_eq!(read_meter(&*store, "m").await.used, i64::MAX);
    assert_eq!(try_commit(&*store, vec![build_capacity_guard("m", 1, 1000)], vec![]).await.unwrap(), GuardFailed(0));

    let [first, second] = huge_charges;
    apply_writes(&*store, vec![Write::Refund(first)]).await;
    assert_eq!(read_meter(&*store, "m").await.used, HUGE_AMOUNT + 7);
    apply_writes(&*store, vec![Write::Refund(second)]).await;
    let brief_charges =
        ["c", "d"].map(|tag| Write::Charge(build_charge("m", tag, HUGE_AMOUNT, Duration::from_millis(50))));
    apply_writes(&*store, brief_charges.into()).await;
    wait_for_value(async || (read_meter(&*store, "m").await.used == 7).then_some(())).await;
    assert_eq!(
        try_commit(&*store, vec![build_capacity_guard("m", 3, 10), build_capacity_guard("m", 4, 10)], vec![])
            .await
            .unwrap(),
        GuardFailed(1)
    );
}

async fn the_feed_keeps_its_order_when_trimmed(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    store.trim_feed(FeedCursor::default()).await.unwrap();
    for record in ["a", "b", "c"] {
        apply_writes(&*store, vec![Write::AppendFeed(record.into()), Write::AppendFeed(b"\0".into())]).await;
    }
    let all = store.read_feed(FeedCursor::default(), 9).await.unwrap();
    assert_eq!(all.iter().map(|(_, records)| records).collect::<Vec<_>>(), ["a\0", "b\0", "c\0"]);
    assert_eq!(store.read_feed(all[0].0, 1).await.unwrap(), all[1..2]);
    assert_eq!(store.read_feed(all[0].0, 0).await.unwrap(), []);

    store.trim_feed(all[0].0).await.unwrap();
    assert_eq!(store.read_feed(FeedCursor::default(), 9).await.unwrap(), all[1..]);
    store.trim_feed(all[2].0).await.unwrap();
    assert_eq!(read_feed_bytes(&*store).await, b"");
    apply_writes(&*store, vec![Write::AppendFeed(b"d".into())]).await;
    assert_eq!(store.read_feed(all[2].0, 9).await.unwrap()[0].1, "d");
}

async fn large_commits_are_applied_completely(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    let many: Vec<_> = (0..9000u32).map(u32::to_be_bytes).collect();
    let huge = vec![7; 3 << 20];
    let mut writes = vec![build_append(1, 0, &many), build_append(2, 0, &[&huge])];
    for item in &many {
        let brief = build_charge("m", item, 1, Duration::from_micros(1));
        writes.extend([
            build_insert("i", item),
            build_add("g", "n", 1),
            Write::Charge(brief),
            Write::AppendFeed(item.into()),
        ]);
    }
    writes.push(Write::Charge(build_charge("m", "lasting", 5, HOUR)));
    apply_writes(&*store, writes).await;
    assert_eq!(read_entries(&*store, 1).await.concat(), many.concat());
    assert!(read_entries(&*store, 2).await == [huge]);
    assert_eq!(scan_index(&*store, IndexRange::from_index("i").scan_first(10_000)).await.concat(), many.concat());
    assert_eq!(read_counters(&*store, "g").await["n"], 9000);
    assert_eq!(read_meter(&*store, "m").await.used, 5);
    assert_eq!(read_feed_bytes(&*store).await, many.concat());
}

/// Few names and many commits, so that guards keep depending on the writes just before them.
fn generate_commit(rng: &mut StdRng) -> Commit {
    let mut pick_below = |bound: u8| rng.random_range(0..bound);
    let name = |number: u8| ["a", "b"][number as usize];
    let value = |number: u8| [None, Some(""), Some("v")][number as usize];
    let log_number = pick_below(2).into();
    let offset = pick_below(3).into();
    let guard = match pick_below(4) {
        0 => build_value_guard(name(pick_below(2)), value(pick_below(3))),
        1 => build_capacity_guard(name(pick_below(2)), 1, pick_below(12).into()),
        2 => Guard::Empty(IndexRange::from_prefix(name(pick_below(2)), &[pick_below(3)])),
        _ => build_length_guard(pick_below(2).into(), pick_below(3).into()),
    };
    let mut commit = match pick_below(3) {
        0 => Commit {
            guards: vec![guard, build_length_guard(log_number, offset)],
            writes: vec![build_append(log_number, offset, &[[pick_below(255)]])],
        },
        _ => Commit { guards: vec![guard], writes: vec![] },
    };
    for _ in 0..3 {
        let name = name(pick_below(2));
        let member = [pick_below(3)];
        commit.writes.push(match pick_below(9) {
            0 => Write::Drop { log: make_log_id(pick_below(2).into()) },
            1 => build_set(name, value(pick_below(3))),
            2 => build_insert(name, &member),
            3 => Write::Remove { index: name.into(), member: member.into() },
            4 => build_add(METERS, name, i64::from(pick_below(5)) - 2),
            5 => build_add("large", name, (i64::from(pick_below(3)) - 1) << 40),
            6 => Write::Charge(build_charge(name, member, pick_below(4).into(), HOUR)),
            7 => Write::Refund(build_charge(name, member, 0, HOUR)),
            _ => Write::AppendFeed(vec![pick_below(255)]),
        });
    }
    commit
}

async fn read_contents(store: &dyn Store) -> impl PartialEq + std::fmt::Debug {
    let names = ["a", "b"].map(String::from);
    (
        store.read_logs(&[(make_log_id(0), 0), (make_log_id(1), 0)]).await.unwrap(),
        store.get_values(&names).await.unwrap(),
        store.scan_indexes(&names.clone().map(|name| IndexRange::from_index(name).scan_first(9))).await.unwrap(),
        store.get_counters(&[METERS.into(), "large".into()]).await.unwrap(),
        store
            .read_meters(&names)
            .await
            .unwrap()
            .iter()
            .map(|meter| (meter.used, meter.next_expiry_in.is_some()))
            .collect::<Vec<_>>(),
        read_feed_bytes(store).await,
    )
}

async fn grouped_commits_behave_like_sequential_ones(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    let reference_store = SqliteStore::open_in_memory(Time::default);
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..100 {
        let commits: Vec<_> = (0..25).map(|_| Arc::new(generate_commit(&mut rng))).collect();
        let outcomes = join_all(commits.iter().map(|commit| store.apply_commit(commit.clone()))).await;
        for (commit, outcome) in commits.into_iter().zip(outcomes) {
            assert_eq!(outcome.unwrap(), reference_store.apply_commit(commit.clone()).await.unwrap(), "{commit:?}");
        }
        assert_eq!(read_contents(&*store).await, read_contents(&reference_store).await);
    }
}

async fn empty_requests_return_empty_results(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    apply_writes(&*store, vec![]).await;
    assert!(store.read_logs(&[]).await.unwrap().is_empty());
    assert!(store.get_values(&[]).await.unwrap().is_empty());
    assert!(store.scan_indexes(&[]).await.unwrap().is_empty());
    assert!(store.get_counters(&[]).await.unwrap().is_empty());
    assert!(store.read_meters(&[]).await.unwrap().is_empty());
}
