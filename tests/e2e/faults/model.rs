//! Failed model requests, and the effect of `retry`.

use super::{assert_completes, build_config, call_named_tool, submit_mails};
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{self, MockReply, reply_with_call, reply_with_error, reply_with_text};
use crate::support::{ADMIN, Harness, wait_until};
use futures_util::future::join_all;
use serde_json::json;
use std::time::Duration;
use turno_types::api::{Reason, State, Status};

on_both_backends!(transient_model_error_is_retried, model_outage_suspends_tasks_and_sends_only_probes);

fn build_failing_reply(kind: &str) -> MockReply {
    let partial_reply = reply_with_call("mail", json!({ "about": "half a turn" }));
    match kind {
        "429" => reply_with_error(429, "rate_limit_error", "Slow down").header("retry-after", 2),
        "500" => reply_with_error(500, "api_error", "Oops"),
        "529" => reply_with_error(529, "overloaded_error", "Overloaded"),
        "error" => partial_reply.then_error("overloaded_error", "Overloaded"),
        "stall" => partial_reply.then_stall(),
        "end" => partial_reply.then_end(),
        _ => partial_reply.then_drop_connection(),
    }
}

async fn transient_model_error_is_retried(backend: BackendKind) {
    let config = build_config("worker.concurrency = 1\nmodel.idle_timeout = '2s'");
    let harness = Harness::builder(backend, &config).worker_count(1);
    let harness = harness
        .start_processes(|request| {
            match (request.get_prompt().split_once(' '), request.get_turn_index(), request.attempt) {
                (Some((_, "tomorrow")), ..) => {
                    reply_with_error(429, "rate_limit_error", "Slow down").header("retry-after", 3600)
                }
                (Some((_, kind)), 0, 0) => build_failing_reply(kind),
                _ => call_named_tool(request),
            }
        })
        .await;
    let api = harness.create_client(ADMIN);
    // The worker has one slot, so the other tasks can only complete if this one releases it.
    let waiting = api.wait_for_reason(api.submit_task("mail tomorrow").await.id, Reason::Retry).await;
    assert!(waiting.detail.unwrap().contains("Slow down"));

    let prompts = ["429", "500", "529", "error", "stall", "end", "cut"].map(|kind| format!("mail {kind}"));
    join_all(
        prompts.iter().map(async |prompt| api.wait_for_state(api.submit_task(prompt).await.id, State::Completed).await),
    )
    .await;
    let mails = harness.tools.list_calls("mail");
    assert!(mails.len() == prompts.len() && !mails.iter().any(|mail| mail.body.contains("half")), "{mails:?}");
    let rate_limited_requests: Vec<_> =
        harness.model.list_requests().into_iter().filter(|request| request.get_prompt() == "mail 429").collect();
    assert!(rate_limited_requests[1].received_at - rate_limited_requests[0].received_at >= Duration::from_millis(1900));
}

async fn model_outage_suspends_tasks_and_sends_only_probes(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), call_named_tool).await;
    let api = harness.create_client(ADMIN);
    let list_suspensions = async || api.get("/v1/status").await.assert_success().parse_json::<Status>().stops;
    harness.model.set_script(|_| {
        reply_with_error(400, "invalid_request_error", "Your credit balance is too low to access the API")
    });
    let batch = submit_mails(&api, "no credit", 30).await;
    wait_until("all to wait", async || api.get_batch(batch.id).await.reasons.get(&Reason::Model) == Some(&30)).await;
    let detail = list_suspensions().await.remove(0).detail;
    assert!(
        detail.contains("credit balance") && !detail.contains("too low"),
        "the detail must omit the server's message, which may contain customer text: {detail}"
    );

    let initial_count = harness.model.list_requests().len();
    wait_until("three probes", async || harness.model.list_requests().len() >= initial_count + 3).await;
    let probes = harness.model.list_requests().split_off(initial_count);
    assert!(probes.len() < 15, "expected only probes, but {} requests were made", probes.len());
    harness.model.set_script(call_named_tool);
    assert_completes(&harness, &batch).await;
    assert!(list_suspensions().await.is_empty());

    harness.model.set_api_key("another");
    let task = api.submit_task("mail bad key").await;
    api.wait_for_reason(task.id, Reason::Model).await;
    let detail = list_suspensions().await.remove(0).detail;
    assert!(detail.contains("401") && !detail.contains(mock_api::MOCK_API_KEY), "{detail}");
    harness.model.set_api_key(mock_api::MOCK_API_KEY);
    api.wait_for_state(task.id, State::Completed).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn invalid_request_fails_the_task_and_only_a_fresh_retry_repeats_a_write() {
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), |request| {
        match (request.get_turn_index(), request.attempt) {
            (0, _) => call_named_tool(request),
            (_, 0 | 1) if request.get_prompt() == "mail stubborn" => {
                reply_with_error(400, "invalid_request_error", "No such block")
            }
            _ => reply_with_text("Done."),
        }
    })
    .await;
    let api = harness.create_client(ADMIN);
    let id = api.submit_task("mail stubborn").await.id;
    let task = api.wait_for_state(id, State::Failed).await;
    assert!(task.reason == Some(Reason::ModelError) && task.detail.unwrap().contains("No such block"));
    assert_eq!(harness.model.list_requests().len(), 2);

    harness.run_cli(ADMIN, &["retry", &id.to_string()]).await.assert_exit_code(0);
    api.wait_for_state(id, State::Failed).await;
    assert_eq!((harness.model.list_requests().len(), harness.tools.list_calls("mail").len()), (3, 1));

    harness.model.set_script(call_named_tool);
    let fresh_retry = harness.run_cli(ADMIN, &["retry", "--fresh", &id.to_string()]).await.assert_exit_code(0);
    assert!(fresh_retry.stderr.contains("mail stubborn"), "stderr must list the completed writes: {fresh_retry:?}");
    assert_eq!(api.wait_for_state(id, State::Completed).await.calls.len(), 2);
    assert_eq!((harness.model.list_requests()[3].get_turn_index(), harness.tools.list_calls("mail").len()), (0, 2));
}
