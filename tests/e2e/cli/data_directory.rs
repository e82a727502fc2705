//! Commands that share one embedded data directory, with no server.

use super::{build_command, build_harness, run_turno, script_one_refund, submit_tickets};
use crate::e2e::assertions::assert_contains_in_order;
use crate::support::mock_api::{Latch, reply_with_text, script_turns};
use crate::support::{self, Harness, respond_with, wait_until};
use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use std::process::Stdio;
use turno_types::api::{Page, State, Task};

async fn wait_for_model_requests(harness: &Harness, request_count: usize) {
    wait_until("the model requests", async || harness.model.list_requests().len() >= request_count).await;
}

#[tokio::test]
async fn concurrent_commands_each_take_effect_once() {
    let harness = build_harness(script_one_refund());
    submit_tickets(&harness, 1, "").await;
    join_all((0..12).map(|_| run_turno(&harness, "submit tickets.csv --again", 0))).await;
    assert_eq!(run_turno(&harness, "tasks --json", 0).await.parse_json::<Page<Task>>().items.len(), 13);
    assert!(harness.model.list_requests().is_empty());
}

#[tokio::test]
async fn client_command_continues_when_the_command_that_serves_it_exits() {
    let first_latch = Latch::new();
    let second_latch = Latch::new();
    let latches = (first_latch.clone(), second_latch.clone());
    let harness = build_harness(move |request| {
        reply_with_text(request.get_prompt()).wait_for_latch(if request.get_prompt() == "first" {
            &latches.0
        } else {
            &latches.1
        })
    });
    harness.write_config(&format!("worker.drain = '200ms'\n{}", super::CONFIG));

    let serving_command = tokio::spawn(support::run_command(build_command(&harness, "run first"), ""));
    wait_for_model_requests(&harness, 1).await;
    let client_command = tokio::spawn(support::run_command(build_command(&harness, "run second"), ""));
    wait_for_model_requests(&harness, 2).await;
    first_latch.release();
    assert_eq!(serving_command.await.unwrap().assert_exit_code(0).stdout, "first\n");
    second_latch.release();
    assert_eq!(client_command.await.unwrap().assert_exit_code(0).stdout, "second\n");
}

#[tokio::test]
async fn sigint_lets_the_write_in_flight_finish() {
    let harness = build_harness(script_one_refund());
    harness.write_config(&format!("{}\napproval = 'never'", super::CONFIG));
    harness.tools.set_response("refund", respond_with("re_81").delay(std::time::Duration::from_millis(500)));
    let mut child = build_command(&harness, "run Hello").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    harness.tools.wait_for_calls("refund", 1).await;
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    assert_eq!(child.wait().await.unwrap().code(), Some(130));

    let task = run_turno(&harness, "tasks --json", 0).await.parse_json::<Page<Task>>().items.remove(0);
    assert_eq!(task.calls[0].result.as_deref(), Some("re_81"));
    assert_ne!(task.state, State::Waiting);
}

#[tokio::test]
async fn commands_find_a_running_server_and_a_second_one_is_refused() {
    let harness = build_harness(script_turns([reply_with_text("Hello.")]));
    harness.start_all().await;
    let mut hello_command = build_command(&harness, "run Hello");
    hello_command.env_remove("TURNO_URL");
    assert_eq!(support::run_command(hello_command, "").await.assert_exit_code(0).stdout, "Hello.\n");
    assert_contains_in_order(&run_turno(&harness, "serve", 2).await.stderr, &["another turno is using"]);

    harness.get_server().send_sigterm();
    assert!(harness.get_server().wait_for_exit().await.success());
}
