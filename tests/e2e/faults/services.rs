//! While Redis, RabbitMQ or the disk is unavailable, submissions are refused. Afterwards work resumes without a restart.

use super::{assert_completes, build_config, call_named_tool, submit_mails};
use crate::support::backends::{BackendKind, get_amqp_url, get_redis_url};
use crate::support::mock_api::Latch;
use crate::support::servers::{ServiceProcess, capture_stdout, find_free_port};
use crate::support::{ADMIN, Harness, respond_with, wait_until};
use rustix::process::Signal;
use serde_json::json;
use std::process::Command;
use std::{env, fs};
use turno_types::api::Batch;

/// A batch with some writes in flight, whose responses wait for `response_latch`, and others not yet started.
struct InFlightBatch {
    batch: Batch,
    response_latch: Latch,
}

impl InFlightBatch {
    async fn start_writes(harness: &Harness) -> Self {
        let initial_count = harness.tools.list_calls("mail").len();
        let response_latch = Latch::new();
        harness.tools.set_response("mail", respond_with("sent").wait_for_latch(&response_latch));
        let batch = submit_mails(&harness.create_client(ADMIN), &initial_count.to_string(), 12).await;
        harness.tools.wait_for_calls("mail", initial_count + 1).await;
        Self { batch, response_latch }
    }

    async fn assert_unavailable(&self, harness: &Harness) {
        self.response_latch.release();
        for process in [harness.get_server(), harness.list_workers()[0]] {
            let api = process.create_client(ADMIN);
            wait_until("/readyz to fail", async || api.get("/readyz").await.status == 503).await;
            api.get("/healthz").await.assert_success();
        }
        let response = harness.create_client(ADMIN).post("/v1/tasks", json!({ "prompt": "find" })).await;
        assert_eq!(response.status, 503, "{}", response.to_text());
    }

    /// No review is decided, so this also shows that the outage left no write in doubt.
    async fn assert_recovers(self, harness: &Harness) {
        self.response_latch.release();
        harness.get_server().wait_until_ready().await;
        assert_completes(harness, &self.batch).await;
    }
}

const LOW_CONCURRENCY: &str = "worker.concurrency = 4\ntools.mail.timeout = '10m'";

pub fn run_redis_command(url: &str, line: &str) {
    let mut connection = redis::Client::open(url).unwrap().get_connection().unwrap();
    redis::Cmd::new().arg(line.split(' ').collect::<Vec<_>>()).exec(&mut connection).unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn batch_survives_each_redis_outage() {
    let mut redis = ServiceProcess::start_redis(&[]);
    let harness = Harness::builder(BackendKind::Cluster, &build_config(LOW_CONCURRENCY))
        .urls(&redis.url, &get_amqp_url())
        .worker_count(1);
    let harness = harness.start_processes(call_named_tool).await;

    let in_flight = InFlightBatch::start_writes(&harness).await;
    redis.kill();
    in_flight.assert_unavailable(&harness).await;
    redis.restart();
    in_flight.assert_recovers(&harness).await;

    let in_flight = InFlightBatch::start_writes(&harness).await;
    redis.send_signal(Signal::STOP);
    in_flight.assert_unavailable(&harness).await;
    redis.send_signal(Signal::CONT);
    in_flight.assert_recovers(&harness).await;

    let demotion = format!("REPLICAOF 127.0.0.1 {}", find_free_port());
    for (fault_command, recovery_command) in
        [("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"), (&demotion, "REPLICAOF NO ONE")]
    {
        let in_flight = InFlightBatch::start_writes(&harness).await;
        run_redis_command(&redis.url, fault_command);
        in_flight.assert_unavailable(&harness).await;
        run_redis_command(&redis.url, recovery_command);
        in_flight.assert_recovers(&harness).await;
    }
}

/// All outages share one test, because a broker takes seconds to start.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn batch_survives_each_rabbitmq_outage() {
    let mut broker = ServiceProcess::start_rabbitmq(&[]);
    let harness = Harness::builder(BackendKind::Cluster, &build_config(LOW_CONCURRENCY))
        .urls(&get_redis_url(), &broker.url)
        .worker_count(1);
    let harness = harness.start_processes(call_named_tool).await;
    let connection = lapin::Connection::connect(&broker.url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    let queue = format!("{}.tasks", harness.namespace);

    // The worker's lease has not expired yet, so ready messages are still published and stay in the queue.
    let worker = harness.list_workers()[0];
    worker.kill();
    let batch = submit_mails(&harness.create_client(ADMIN), "purged", 12).await;
    let purge = async || channel.queue_purge(queue.as_str().into(), Default::default()).await.unwrap() > 0;
    wait_until("a ready message to purge", purge).await;
    worker.restart().await;
    assert_completes(&harness, &batch).await;

    let in_flight = InFlightBatch::start_writes(&harness).await;
    channel.queue_delete(queue.as_str().into(), Default::default()).await.unwrap();
    in_flight.assert_recovers(&harness).await;

    let in_flight = InFlightBatch::start_writes(&harness).await;
    channel.basic_publish("".into(), queue.into(), Default::default(), b"\xff", Default::default()).await.unwrap();
    in_flight.assert_recovers(&harness).await;

    let in_flight = InFlightBatch::start_writes(&harness).await;
    broker.run_rabbitmqctl(&["close_all_connections", "a test"]);
    in_flight.assert_recovers(&harness).await;

    let in_flight = InFlightBatch::start_writes(&harness).await;
    broker.run_rabbitmqctl(&["set_vm_memory_high_watermark", "absolute", "1"]);
    in_flight.response_latch.release();
    let submit = async || harness.create_client(ADMIN).post("/v1/tasks", json!({ "prompt": "find" })).await.status;
    wait_until("submissions to be refused", async || submit().await == 503).await;
    assert_eq!(harness.create_client(ADMIN).get("/readyz").await.status, 503);
    broker.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.6"]);
    in_flight.assert_recovers(&harness).await;

    let in_flight = InFlightBatch::start_writes(&harness).await;
    broker.kill();
    in_flight.assert_unavailable(&harness).await;
    broker.restart();
    in_flight.assert_recovers(&harness).await;
}

/// The test re-executes itself in a new mount namespace, so that its 8 MB tmpfs is unmounted when it exits.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "mounts a file system, which requires unprivileged user namespaces"]
async fn batch_survives_a_full_disk() {
    let Ok(disk) = env::var("TURNO_TEST_DISK") else {
        let disk = tempfile::tempdir().unwrap();
        let mut command = Command::new("unshare");
        let script = r#"mount -t tmpfs -o size=8m none "$TURNO_TEST_DISK" && "$0" "$@" >&2 && echo passed"#;
        command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(env::current_exe().unwrap());
        command.args(["batch_survives_a_full_disk", "--ignored"]).env("TURNO_TEST_DISK", disk.path());
        return assert_eq!(capture_stdout(&mut command), "passed");
    };
    let config = build_config(&format!("{LOW_CONCURRENCY}\nbackend.data_dir = '{disk}/data'"));
    let harness = Harness::start_processes(BackendKind::Embedded, &config, call_named_tool).await;
    let filler_path = format!("{disk}/ballast");
    let in_flight = InFlightBatch::start_writes(&harness).await;

    // The store frees some space by truncating its write-ahead log, so the disk is refilled until that is used up too.
    let api = harness.create_client(ADMIN);
    let large_task = json!({ "prompt": format!("find {}", "x".repeat(100_000)) });
    let fill_disk = || fs::write(&filler_path, vec![1; 8 << 20]).unwrap_err();
    fill_disk();
    in_flight.response_latch.release();
    wait_until("submissions to be refused, and /readyz to fail", async || {
        fill_disk();
        api.post("/v1/tasks", &large_task).await.status == 503 && api.get("/readyz").await.status == 503
    })
    .await;
    fs::remove_file(&filler_path).unwrap();
    in_flight.assert_recovers(&harness).await;
}
