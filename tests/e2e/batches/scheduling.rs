//! Scheduling order: between batches, and between tasks with the same `serial_by` key.

use super::*;
use crate::support::ADMIN;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::Latch;
use turno_types::api::{Task, Verdict};

on_both_backends!(batches_are_scheduled_in_proportion_to_priority, serial_key_allows_one_open_task_at_a_time);

async fn batches_are_scheduled_in_proportion_to_priority(backend: BackendKind) {
    let latch = Latch::new();
    let script_latch = latch.clone();
    let config = build_config("[worker]\nconcurrency = 2");
    let harness = Harness::builder(backend, &config)
        .worker_count(1)
        .start_processes(move |_| reply_with_text("Fine.").wait_for_latch(&script_latch))
        .await;
    let api = harness.create_client(ADMIN);
    upload_file(&api, "", build_csv(0..1000)).await;
    upload_file(&api, "priority=4", build_csv(1000..2000)).await;
    let small_batch = upload_file(&api, "", build_csv(2000..2020)).await;
    latch.release();
    wait_for_completion(&api, small_batch.id).await;

    let prompts: Vec<_> = harness.model.list_requests().iter().map(|request| request.get_prompt()).collect();
    let earlier_prompts = &prompts[..prompts.iter().rposition(|prompt| *prompt >= format_ticket(2000)).unwrap()];
    let count_requests = |first_number| {
        earlier_prompts
            .iter()
            .filter(|prompt| (format_ticket(first_number)..format_ticket(first_number + 1000)).contains(*prompt))
            .count()
    };
    assert!(
        (12..35).contains(&count_requests(0)) && (60..110).contains(&count_requests(1000)),
        "{} and {}",
        count_requests(0),
        count_requests(1000)
    );
}

async fn serial_key_allows_one_open_task_at_a_time(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(r#"serial_by = "task.fields.id""#), |request| {
        match request.get_turn_index() {
            0 if request.get_prompt() == "a1" => reply_with_call("refund", r#"{"order":1}"#),
            _ => reply_with_text("Fine."),
        }
    })
    .await;
    let api = harness.create_client(ADMIN);
    let batch = upload_file(&api, "", "id,body\na,a1\nb,b1\na,a2\na,a3\nb,b2\na,a4\n").await;
    let later_task: Task =
        api.post("/v1/tasks", json!({ "fields": { "id": "a", "body": "a5" } })).await.assert_success().parse_json();
    let approval = api.wait_for_review(batch.id.get_task_id(1)).await;
    api.wait_for_state(batch.id.get_task_id(5), State::Completed).await;
    wait_for_reason_count(&api, batch.id, Reason::Serial, 3).await;
    api.wait_for_reason(later_task.id, Reason::Serial).await;

    send_command(&api, batch.id.get_task_id(4), "cancel").await;
    api.decide_review(approval.id, Verdict::Approve).await;
    api.wait_for_state(later_task.id, State::Completed).await;
    let prompts = harness.model.list_requests().into_iter().map(|request| request.get_prompt());
    assert_eq!(prompts.filter(|prompt| prompt.starts_with('a')).collect::<Vec<_>>(), ["a1", "a1", "a2", "a4", "a5"]);
    assert_problem(api.post("/v1/tasks", json!({ "prompt": "No id" })).await, 400, "serial_by");
}
