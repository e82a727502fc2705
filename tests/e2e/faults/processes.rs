//! Workers and dispatchers that are stopped, killed and frozen.

use super::{assert_completes, build_config, call_named_tool, submit_mails};
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::Latch;
use crate::support::{ADMIN, Harness, respond_with, wait_until};
use std::time::Duration;
use turno_types::api::{Outcome, Reason, State, Status, Task, Verdict};

on_both_backends!(rolling_restart_leaves_no_write_in_doubt, killed_workers_calls_are_repeated_except_for_writes);

async fn rolling_restart_leaves_no_write_in_doubt(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config("worker.concurrency = 8"), call_named_tool).await;
    harness.tools.set_response("mail", respond_with("sent").delay(Duration::from_millis(200)));
    let batch = submit_mails(&harness.create_client(ADMIN), "rolling", 48).await;
    for worker in harness.list_workers().into_iter().cycle().take(2) {
        harness.tools.wait_for_calls("mail", (harness.tools.list_calls("mail").len() + 4).min(48)).await;
        worker.send_sigterm();
        assert!(worker.wait_for_exit().await.success());
        worker.restart().await;
    }
    // The lease is 1 hour and no review is decided, so an in-doubt write or an unreleased task would block completion.
    assert_completes(&harness, &batch).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn draining_worker_finishes_its_write_and_starts_no_other() {
    let model_latch = Latch::new();
    let tool_latch = Latch::new();
    let script_latch = model_latch.clone();
    let harness = Harness::builder(BackendKind::Cluster, &build_config("worker.lease = '10s'")).worker_count(1);
    let harness = harness
        .start_processes(move |request| {
            if request.get_prompt() == "mail later" {
                call_named_tool(request).wait_for_latch(&script_latch)
            } else {
                call_named_tool(request)
            }
        })
        .await;
    harness.tools.set_response("mail", respond_with("sent").wait_for_latch(&tool_latch));
    let api = harness.create_client(ADMIN);
    let worker = harness.list_workers()[0];
    let writing_task = api.submit_task("mail now").await;
    let requesting_task = api.submit_task("mail later").await;
    harness.tools.wait_for_calls("mail", 1).await;
    wait_until("both model requests", async || harness.model.list_requests().len() == 2).await;

    worker.send_sigterm();
    let get_slot_count =
        async || api.get("/v1/status").await.parse_json::<Status>().workers.first().map(|worker| worker.slots);
    wait_until("the worker to drain", async || get_slot_count().await == Some(0)).await;
    let unclaimed = api.submit_task("mail never").await;
    model_latch.release();
    assert_eq!(api.wait_for_state(requesting_task.id, State::Queued).await.calls[0].outcome, Outcome::Pending);
    assert!(worker.is_running());
    tool_latch.release();
    assert!(worker.wait_for_exit().await.success());

    let writing_task = api.get_task(writing_task.id).await;
    assert_eq!((writing_task.state, writing_task.calls[0].outcome), (State::Queued, Outcome::Ok));
    assert_eq!(api.get_task(unclaimed.id).await.state, State::Queued);
    assert_eq!((harness.tools.list_all_calls().len(), harness.model.list_requests().len()), (1, 2));
}

async fn killed_workers_calls_are_repeated_except_for_writes(backend: BackendKind) {
    // The embedded server must not wait for its lease, which is an hour.
    let lease = if backend == BackendKind::Cluster { "worker.lease = '3s'" } else { "" };
    let harness =
        Harness::builder(backend, &build_config(lease)).worker_count(1).start_processes(call_named_tool).await;
    let api = harness.create_client(ADMIN);
    let latch = Latch::new();
    let mut tasks = Vec::new();
    for tool in ["find", "tag", "mail"] {
        harness.tools.set_response(tool, respond_with("ok").wait_for_latch(&latch));
        tasks.push(api.submit_task(tool).await.id);
        harness.tools.wait_for_calls(tool, 1).await;
    }
    harness.list_workers()[0].restart().await;
    latch.release();

    api.wait_for_reason(tasks[2], Reason::Doubt).await;
    api.decide_review(api.wait_for_review(tasks[2]).await.id, Verdict::Done).await;
    for task in tasks {
        assert_eq!(api.wait_for_state(task, State::Completed).await.calls[0].outcome, Outcome::Ok);
    }
    assert_eq!(["find", "tag", "mail"].map(|tool| harness.tools.list_calls(tool).len()), [2, 2, 1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn frozen_worker_starts_no_write_and_its_late_result_is_recorded() {
    let model_latch = Latch::new();
    let tool_latch = Latch::new();
    let script_latch = model_latch.clone();
    let config = build_config("worker.lease = '3s'\ntools.mail.timeout = '10m'");
    let harness = Harness::builder(BackendKind::Cluster, &config).build(move |request| {
        let is_first = request.get_prompt() == "mail later" && (request.get_turn_index(), request.attempt) == (0, 0);
        if is_first { call_named_tool(request).wait_for_latch(&script_latch) } else { call_named_tool(request) }
    });
    harness.tools.set_script("mail", {
        let tool_latch = tool_latch.clone();
        move |mail| {
            if mail.call_index == 0 { respond_with("late").wait_for_latch(&tool_latch) } else { respond_with("sent") }
        }
    });
    let api = harness.create_client(ADMIN);
    let frozen_worker = harness.list_workers()[0];
    let other_worker = harness.list_workers()[1];
    tokio::join!(harness.get_server().restart(), frozen_worker.restart());
    let writing_task = api.submit_task("mail now").await;
    let requesting_task = api.submit_task("mail later").await;
    harness.tools.wait_for_calls("mail", 1).await;
    wait_until("both model requests", async || harness.model.list_requests().len() == 2).await;

    frozen_worker.send_sigstop();
    other_worker.restart().await;
    api.wait_for_reason(writing_task.id, Reason::Doubt).await;
    api.wait_for_state(requesting_task.id, State::Completed).await;
    model_latch.release();
    tool_latch.release();
    frozen_worker.send_sigcont();

    assert_eq!(api.wait_for_state(writing_task.id, State::Completed).await.calls[0].result.as_deref(), Some("late"));
    // It drains before it exits, so any duplicate write would have been sent by then.
    frozen_worker.send_sigterm();
    frozen_worker.wait_for_exit().await;
    assert_eq!((harness.tools.list_calls("mail").len(), api.get_task(requesting_task.id).await.calls.len()), (2, 1));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn task_waits_for_a_worker_that_knows_its_new_agent() {
    let harness = Harness::builder(BackendKind::Cluster, &build_config(""))
        .worker_count(1)
        .start_processes(call_named_tool)
        .await;
    harness.write_config(&build_config("agents.billing.tools = ['mail']"));
    harness.get_server().restart().await;
    let api = harness.create_client(ADMIN);
    let submission = serde_json::json!({ "agent": "billing", "prompt": "mail" });
    let task = api.post("/v1/tasks", submission).await.assert_success().parse_json::<Task>().id;
    assert!(api.wait_for_reason(task, Reason::Retry).await.detail.unwrap().contains("no agent named billing"));
    let worker = harness.list_workers()[0];
    worker.send_sigterm();
    worker.wait_for_exit().await;
    worker.restart().await;
    api.wait_for_state(task, State::Completed).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn either_of_two_dispatchers_can_be_killed() {
    let config = build_config("worker.concurrency = 4\ntools.mail.max_concurrent = 3");
    let harness =
        Harness::builder(BackendKind::Cluster, &config).dispatcher_count(2).start_processes(call_named_tool).await;
    harness.tools.set_response("mail", respond_with("sent").delay(Duration::from_millis(50)));
    let [first, second] = harness.list_dispatchers()[..] else { unreachable!() };
    for (killed, survivor) in [(first, second), (second, first)] {
        let initial_count = harness.tools.list_calls("mail").len();
        let batch = submit_mails(&killed.create_client(ADMIN), &initial_count.to_string(), 20).await;
        harness.tools.wait_for_calls("mail", initial_count + 5).await;
        killed.kill();
        survivor.create_client(ADMIN).wait_for_batch_end(batch.id).await;
        killed.restart().await;
        assert_completes(&harness, &batch).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn second_server_on_the_same_data_directory_is_refused() {
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), call_named_tool).await;
    let latch = Latch::new();
    harness.tools.set_response("mail", respond_with("sent").wait_for_latch(&latch));
    let task = harness.create_client(ADMIN).submit_task("mail").await;
    harness.tools.wait_for_calls("mail", 1).await;

    let second = harness.run_cli(ADMIN, &["serve"]).await;
    assert!(second.exit_code == 2 && second.stderr.contains("another turno is using"), "{second:?}");
    assert_eq!(harness.create_client(ADMIN).get_task(task.id).await.state, State::Running);
    latch.release();
    harness.create_client(ADMIN).wait_for_state(task.id, State::Completed).await;
}
