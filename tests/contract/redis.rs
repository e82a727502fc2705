//! Redis settings and outages, and notifications between processes.

use super::{
    apply_writes, build_append, build_charge, generate_certificates, join_path, read_entries, try_commit,
    wait_for_value,
};
use crate::support::backends::{generate_namespace, get_redis_url};
use crate::support::servers::{ServiceProcess, find_free_port};
use redis::FromRedisValue;
use rustix::process::Signal;
use std::time::Duration;
use turno_backends::redis::RedisStore;
use turno_store::{Result, Store, StoreError, Write};

async fn connect_store(url: &str) -> Result<RedisStore> {
    RedisStore::connect(url, "turno", false, None).await
}

fn run_command<T: FromRedisValue>(url: &str, command_line: &str) -> T {
    let mut connection = redis::Client::open(url).unwrap().get_connection().unwrap();
    redis::Cmd::new().arg(command_line.split(' ').collect::<Vec<_>>()).query(&mut connection).unwrap()
}

#[track_caller]
fn assert_incompatible(outcome: Result<RedisStore>, expected_text: &str) {
    match outcome.err() {
        Some(StoreError::Incompatible(message)) => {
            assert!(message.contains(expected_text) && !message.contains("hunter2"), "{message}")
        }
        other => panic!("{other:?}"),
    }
}

async fn assert_unavailable(store: &RedisStore, expected_text: &str) {
    let (commit, clock) =
        tokio::join!(try_commit(store, vec![], vec![build_append(9, 0, &["refused"])]), store.read_clock());
    for error in [commit.err(), clock.err()] {
        assert!(
            matches!(&error, Some(StoreError::Unavailable(message)) if message.contains(expected_text)),
            "{error:?}"
        );
    }
}

async fn wait_for_recovery(store: &RedisStore) {
    wait_for_value(async || store.read_clock().await.ok()).await;
}

#[tokio::test]
async fn settings_that_lose_data_are_refused_by_name() {
    for (setting, value) in [
        ("appendonly", "no"),
        ("appendfsync", "everysec"),
        ("no-appendfsync-on-rewrite", "yes"),
        ("maxmemory-policy", "volatile-lru"),
    ] {
        let server = ServiceProcess::start_redis(&[&format!("--{setting}"), value]);
        assert_incompatible(
            RedisStore::connect(&server.url, "turno", true, None).await,
            &format!("`{setting} {value}`"),
        );
    }
    let server =
        ServiceProcess::start_redis(&["--cluster-enabled", "yes", "--cluster-port", &find_free_port().to_string()]);
    assert_incompatible(connect_store(&server.url).await, "cluster-enabled");
}

#[tokio::test]
async fn hidden_settings_require_redis_is_durable() {
    let mut server = ServiceProcess::start_redis(&["--rename-command", "CONFIG", ""]);
    assert_incompatible(connect_store(&server.url).await, "redis_is_durable = true");
    RedisStore::connect(&server.url, "turno", true, None).await.unwrap();

    server.settings.extend(["--appendonly".into(), "no".into()]);
    server.restart();
    assert_incompatible(RedisStore::connect(&server.url, "turno", true, None).await, "`appendonly no`");
}

#[tokio::test]
async fn no_error_shows_the_password() {
    let mut server = ServiceProcess::start_redis(&["--requirepass", "right"]);
    let url = server.url.replace("//", "//:hunter2@");
    assert_incompatible(connect_store(&url).await, "password");
    assert_incompatible(connect_store(&server.url).await, "password");
    assert_incompatible(connect_store(&url.replace("/0", "/x")).await, "malformed");
    connect_store(&url.replace("hunter2", "right")).await.unwrap();
    server.kill();
    let error = connect_store(&url).await.err().unwrap().to_string();
    assert!(error.contains(&server.port.to_string()) && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn tls_trusts_the_given_authority() {
    let directory = generate_certificates();
    let port = find_free_port();
    let certificate = join_path(&directory, "server.pem");
    let key = join_path(&directory, "server.key");
    let tls = ["--tls-port", &port.to_string(), "--tls-cert-file", &certificate, "--tls-key-file", &key];
    let _server = ServiceProcess::start_redis(&[&tls[..], &["--tls-auth-clients", "no"]].concat());
    let url = format!("rediss://127.0.0.1:{port}");
    assert!(connect_store(&url).await.err().unwrap().to_string().contains("certificate"));
    let store = RedisStore::connect(&url, "turno", false, Some(&directory.path().join("ca.pem"))).await.unwrap();
    apply_writes(&store, vec![build_append(1, 0, &["a"])]).await;
}

#[tokio::test]
async fn commits_and_notifications_resume_after_a_crash() {
    let mut server = ServiceProcess::start_redis(&[]);
    let store = connect_store(&server.url).await.unwrap();
    let other = connect_store(&server.url).await.unwrap();
    let mut notifications = other.subscribe_to_notifications();
    apply_writes(&store, vec![build_append(1, 0, &["before"])]).await;
    server.kill();
    assert_unavailable(&store, "").await;

    server.restart();
    wait_for_recovery(&store).await;
    apply_writes(&store, vec![build_append(1, 1, &["after"])]).await;
    assert_eq!(read_entries(&store, 1).await, ["before", "after"]);
    wait_for_value(async || {
        store.publish_notification("again".into()).await;
        notifications.try_recv().ok()
    })
    .await;
}

#[tokio::test]
async fn a_commit_that_times_out_runs_at_most_once() {
    let server = ServiceProcess::start_redis(&[]);
    let store = connect_store(&server.url).await.unwrap();
    apply_writes(&store, vec![]).await;
    server.send_signal(Signal::STOP);
    assert_unavailable(&store, "no answer").await;
    server.send_signal(Signal::CONT);
    wait_for_recovery(&store).await;
    assert_eq!(read_entries(&store, 9).await, ["refused"]);
}

#[tokio::test]
async fn a_full_or_read_only_server_rejects_commits_atomically() {
    let server = ServiceProcess::start_redis(&[]);
    let store = connect_store(&server.url).await.unwrap();
    let absent_primary = format!("REPLICAOF 127.0.0.1 {}", find_free_port());
    for (fault_command, expected_text, recovery_command) in [
        ("CONFIG SET maxmemory 1", "maxmemory", "CONFIG SET maxmemory 0"),
        (&absent_primary, "replica", "REPLICAOF NO ONE"),
    ] {
        run_command::<()>(&server.url, fault_command);
        assert_unavailable(&store, expected_text).await;
        assert!(read_entries(&store, 9).await.is_empty());
        run_command::<()>(&server.url, recovery_command);
        wait_for_recovery(&store).await;
    }
    run_command::<()>(&server.url, "SCRIPT FLUSH");
    apply_writes(&store, vec![build_append(1, 0, &["a"])]).await;
}

#[tokio::test]
async fn an_idle_meter_leaves_no_key() {
    let server = ServiceProcess::start_redis(&[]);
    let store = connect_store(&server.url).await.unwrap();
    apply_writes(&store, vec![Write::Charge(build_charge("m", "tag", 1, Duration::from_millis(100)))]).await;
    wait_for_value(async || {
        store.read_clock().await.unwrap();
        let mut keys = run_command::<Vec<String>>(&server.url, "KEYS *");
        keys.retain(|key| !key.ends_with(":_:format") && !key.ends_with(":_:clock"));
        keys.is_empty().then_some(())
    })
    .await;
}

#[tokio::test]
async fn notifications_reach_only_other_processes_of_the_namespace() {
    let connect_to_namespace =
        async |namespace: &str| RedisStore::connect(&get_redis_url(), namespace, false, None).await.unwrap();
    let namespace = generate_namespace();
    let first = connect_to_namespace(&namespace).await;
    let second = connect_to_namespace(&namespace).await;
    let other_namespace = connect_to_namespace(&generate_namespace()).await;
    let mut first_receiver = first.subscribe_to_notifications();
    let mut second_receiver = second.subscribe_to_notifications();
    other_namespace.publish_notification("stray".into()).await;
    first.publish_notification("question".into()).await;
    assert_eq!(second_receiver.recv().await.unwrap(), "question");
    second.publish_notification("answer".into()).await;
    assert_eq!(first_receiver.recv().await.unwrap(), "answer");
}

#[tokio::test]
async fn a_loading_server_is_unavailable_and_not_incompatible() {
    let mut server =
        ServiceProcess::start_redis(&["--key-load-delay", "2000", "--loading-process-events-interval-bytes", "1024"]);
    let store = connect_store(&server.url).await.unwrap();
    apply_writes(&store, (0..1000).map(|offset| build_append(1, offset, &["an entry"])).collect()).await;
    server.kill();
    let url = server.url.clone();
    let restart = tokio::task::spawn_blocking(move || {
        server.restart();
        server
    });
    while let Err(error) = connect_store(&url).await {
        assert!(matches!(error, StoreError::Unavailable(_)), "{error}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let _server = restart.await.unwrap();
    wait_for_recovery(&store).await;
    assert_eq!(read_entries(&store, 1).await.len(), 1000);
}
