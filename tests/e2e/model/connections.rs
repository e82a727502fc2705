//! The model client under a low file descriptor limit, and after a transient setup error.

use crate::support::backends::BackendKind;
use crate::support::mock_api::{Latch, reply_with_text};
use crate::support::servers::capture_stdout;
use crate::support::{ADMIN, Harness, wait_until};
use std::collections::BTreeSet;
use std::process::Command;
use turno_types::api::{State, Task};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn failure_to_load_root_certificates_is_not_cached() {
    // Bound and not listening, so that a working client gets "connection refused".
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let config = format!("agents.support = {{}}\nmodel.base_url = 'https://{}'", socket.local_addr().unwrap());
    let directory = tempfile::tempdir().unwrap();
    let roots_path = directory.path().join("roots.pem");
    let builder = Harness::builder(BackendKind::Embedded, &config).env("SSL_CERT_FILE", roots_path.to_str().unwrap());
    let harness = builder.start_processes(|_| reply_with_text("Done.")).await;
    let client = harness.create_client(ADMIN);
    let task_id = client.submit_task("Hello").await.id;
    let has_detail = |task: &Task, expected: &str| task.detail.as_ref().is_some_and(|detail| detail.contains(expected));
    client.wait_for_task(task_id, "without TLS", |task| has_detail(task, "cannot set up TLS")).await;

    let arguments = "req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out roots.pem";
    capture_stdout(Command::new("openssl").args(arguments.split(' ')).current_dir(&directory));
    client.wait_for_task(task_id, "connecting", |task| has_detail(task, "cannot reach the model")).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn model_connections_use_a_quarter_of_the_descriptor_limit() {
    let latch = Latch::new();
    let reply = reply_with_text("Done.").then_wait_for_latch(&latch);
    let config = "agents.support = {}\nworker.concurrency = 300";
    let harness = Harness::builder(BackendKind::Embedded, config).build(move |_| reply.clone());
    let turno = harness.build_command(ADMIN, &["serve"]);
    let mut server = tokio::process::Command::new("sh");
    server.args(["-c", r#"ulimit -n 256 && exec "$0" serve"#]).arg(turno.as_std().get_program());
    server.env_clear().envs(turno.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
    server.current_dir(harness.resolve_path("")).stderr(std::process::Stdio::null()).kill_on_drop(true);
    let _server = server.spawn().unwrap();
    let client = harness.create_client(ADMIN);
    wait_until("the server to start", async || client.try_get("/v1/status").await).await;

    let batch = client.submit_batch((0..300).map(|index| format!("Ticket {index}"))).await;
    wait_until("64 open streams", async || harness.model.list_requests().len() >= 64).await;
    wait_until("every task to be claimed", async || client.get_batch(batch.id).await.counts[&State::Running] == 300)
        .await;
    assert_eq!(harness.model.list_requests().iter().map(|request| request.peer).collect::<BTreeSet<_>>().len(), 64);
    latch.release();
    assert_eq!(client.wait_for_batch_end(batch.id).await.counts[&State::Completed], 300);
}
