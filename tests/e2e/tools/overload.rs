//! Many concurrent calls stay within the worker's file descriptors and memory.

use crate::support::backends::BackendKind;
use crate::support::mock_api::{LoopbackServer, reply_empty, reply_with_call, reply_with_text, script_turns};
use crate::support::{ADMIN, Harness, SUBMITTER, respond_with, wait_until, wait_until_with_timeout};
use axum::Router;
use bytes::Bytes;
use serde_json::json;
use std::process::Stdio;
use std::time::Duration;
use turno_types::api::{Outcome, Task};

async fn run_batch(harness: &Harness, task_count: usize) -> Vec<Task> {
    let batch =
        harness.create_client(SUBMITTER).submit_batch((0..task_count).map(|index| format!("Task {index}"))).await;
    let has_ended = async || {
        let counts = harness.create_client(ADMIN).get_batch(batch.id).await.counts;
        counts.iter().all(|(state, count)| state.is_final() || *count == 0)
    };
    wait_until_with_timeout(Duration::from_mins(5), "the batch to end", has_ended).await;
    let tasks = harness.create_client(ADMIN).get_batch_results(batch.id).await;
    assert_eq!(tasks.len(), task_count);
    tasks
}

#[tokio::test]
async fn tasks_with_six_reads_and_a_write_finish_with_1024_file_descriptors() {
    let config = "agents.support.tools = ['read', 'write']
        tools.read = { effect = 'read', input_schema.type = 'object', http.url = '{tools}/read' }
        tools.write = { approval = 'never', http.url = '{tools}/write' }";
    let reads = (0..6).fold(reply_empty(), |reply, index| reply.call("read", json!({ "index": index })));
    let harness = Harness::builder(BackendKind::Embedded, config).build(script_turns([
        reads,
        reply_with_call("write", "{}"),
        reply_with_text("Done."),
    ]));
    harness.tools.set_response("read", respond_with("{}").delay(Duration::from_millis(300)));

    let serve_command = harness.build_command(ADMIN, &["serve"]);
    let mut command = tokio::process::Command::new("sh");
    command.args(["-c", "ulimit -n 1024 && exec \"$0\" serve"]).arg(serve_command.as_std().get_program());
    command.current_dir(harness.resolve_path("")).env_clear().stdout(Stdio::null()).stderr(Stdio::null());
    let server = command.kill_on_drop(true).spawn().unwrap();
    let is_ready =
        async || harness.create_client(ADMIN).try_get("/readyz").await.is_ok_and(|response| response.status == 200);
    wait_until("the server to be ready", is_ready).await;

    let descriptor_directory = format!("/proc/{}/fd", server.id().unwrap());
    let mut peak_descriptor_count = 0;
    let sample_descriptors = async {
        loop {
            peak_descriptor_count =
                peak_descriptor_count.max(std::fs::read_dir(&descriptor_directory).unwrap().count());
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let tasks = tokio::select! {
        tasks = run_batch(&harness, 300) => tasks,
        never = sample_descriptors => never,
    };
    for task in &tasks {
        assert_eq!(Vec::from_iter(task.calls.iter().map(|call| call.outcome)), [Outcome::Ok; 7]);
    }
    assert_eq!(harness.tools.list_calls("write").len(), tasks.len());
    assert!(peak_descriptor_count < 900, "{peak_descriptor_count} descriptors were open");
}

fn get_peak_memory_mib(pid: u32) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() / 1024
}

#[tokio::test]
async fn result_rules_over_large_outputs_use_bounded_memory() {
    let body = Bytes::from(format!(r#"{{"id":7,"padding":"{}"}}"#, "x".repeat(15_000_000)));
    let server = LoopbackServer::serve_routes(Router::new().fallback(move || async move { body }));
    let config = format!(
        "agents.support.tools = ['export']
         tools.export = {{ effect = 'read', result = 'output.id', http.url = '{}' }}",
        server.url
    );
    let harness = Harness::start_processes(
        BackendKind::Embedded,
        &config,
        script_turns([reply_with_call("export", "{}"), reply_with_text("Done.")]),
    )
    .await;
    for task in run_batch(&harness, 64).await {
        assert_eq!(task.calls[0].result.as_deref(), Some("7"));
    }
    let peak_memory_mib =
        get_peak_memory_mib(harness.get_server().get_pid().unwrap().as_raw_nonzero().get().cast_unsigned());
    assert!(peak_memory_mib < 600, "the worker used {peak_memory_mib} MiB");
}
