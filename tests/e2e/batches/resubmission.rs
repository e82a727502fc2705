//! Submitting a row or a key twice repeats no write.

use super::*;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, SUBMITTER};
use futures_util::future::join_all;
use turno_types::api::{BatchState, Outcome, Task};

on_both_backends!(
    identical_rows_return_the_existing_batch,
    resubmission_with_different_options_is_rejected,
    known_keys_are_skipped,
    concurrent_submissions_run_each_row_once,
    task_key_is_idempotent_per_agent,
    dry_run_records_no_key_or_once_value,
);

async fn identical_rows_return_the_existing_batch(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let first = upload_file(&api, "", build_csv(1..=3)).await;
    for (query, file) in
        [("", build_csv(1..=3)), ("", build_csv([3, 1, 2]).replace(',', "\t")), ("key_column=ID", build_csv([2, 3, 1]))]
    {
        let resubmission = upload_file(&api, query, file).await;
        assert_eq!((resubmission.id, resubmission.existing), (first.id, true));
    }
    assert_problem(
        try_upload_file(&harness.create_client(SUBMITTER), "", build_csv(1..=3)).await,
        409,
        "somebody else",
    );
    assert_eq!(api.get_task(first.id.get_task_id(2)).await.key.as_deref(), Some("2"));

    let overlapping = upload_file(&api, "key_column=id", build_csv(2..=4)).await;
    assert_eq!((overlapping.total, overlapping.skipped), (1, 2), "naming the column gave the first batch its keys");
    assert_eq!(upload_file(&api, "", build_csv(2..=4)).await.id, overlapping.id);
    let forced = upload_file(&api, "again=true", build_csv(1..=3)).await;
    for batch in [first, overlapping, forced] {
        wait_for_completion(&api, batch.id).await;
    }
    assert_eq!(list_mail_subjects(&harness), format_tickets([1, 1, 2, 2, 3, 3, 4]));
}

async fn resubmission_with_different_options_is_rejected(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let first = upload_file(&api, "limit=2&budget=5&key_column=id", build_csv(1..=5)).await;
    wait_for_batch(&api, first.id, "held", |batch| batch.state == BatchState::Held).await;
    for query in ["limit=2&budget=5&key_column=id", "", "model=claude-sonnet-5-6"] {
        let resubmission = upload_file(&api, query, build_csv(1..=5)).await;
        assert_eq!((resubmission.id, resubmission.state), (first.id, BatchState::Held));
    }
    let conflicts = [
        ("budget=0.5", &*format!("turno resume {} --budget 0.5", first.id)),
        ("limit=4", "--limit"),
        ("priority=9", "--priority"),
        ("economy=true", "--economy"),
        ("model=claude-haiku-5-5", "--dry-run"),
    ];
    for (query, expected_detail) in conflicts {
        assert_problem(try_upload_file(&api, query, build_csv(1..=5)).await, 409, expected_detail);
    }

    let trial = upload_file(&api, "model=claude-haiku-5-5&dry_run=true&key_column=id", build_csv(1..=5)).await;
    assert_eq!(wait_for_completion(&api, trial.id).await.cost, Usd(10 * TURN_COST.0 / 20));
    assert_eq!(
        harness.model.list_requests().iter().filter(|request| request.get_model() == "claude-haiku-5-5").count(),
        10
    );
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=2));
}

async fn known_keys_are_skipped(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let first_batch = upload_file(&api, "key_column=id", build_csv([1, 2, 2, 3])).await;
    let second_batch = upload_file(&api, "key_column=id&again=true", build_csv(2..=5)).await;
    assert_eq!([&first_batch, &second_batch].map(|batch| (batch.total, batch.skipped)), [(3, 1), (2, 2)]);

    for (query, file) in [("key_column=id&again=true", build_csv(2..=5)), ("key_column=id", build_csv(4..=5))] {
        let empty_batch = upload_file(&api, query, file).await;
        assert_eq!((empty_batch.total, empty_batch.existing, empty_batch.state), (0, false, BatchState::Finished));
        assert!(empty_batch.skipped > 0 && api.get_batch_results(empty_batch.id).await.is_empty());
        api.get(&format!("/v1/batches/{}/results?format=xlsx", empty_batch.id)).await.assert_success();
    }
    assert_eq!(upload_file(&api, "key_column=id", build_csv(2..=5)).await.id, second_batch.id, "not the empty one");
    wait_for_completion(&api, first_batch.id).await;
    wait_for_completion(&api, second_batch.id).await;
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=5));
}

async fn concurrent_submissions_run_each_row_once(backend: BackendKind) {
    let harness = Harness::builder(backend, &build_config("")).dispatcher_count(2).start_processes(send_one_mail).await;
    let apis: Vec<_> =
        harness.list_dispatchers().iter().cycle().take(4).map(|process| process.create_client(ADMIN)).collect();
    let duplicates = join_all(apis.iter().map(|api| upload_file(api, "", build_csv(100..130)))).await;
    assert!(duplicates.iter().all(|batch| batch.id == duplicates[0].id));
    assert_eq!(duplicates.iter().filter(|batch| !batch.existing).count(), 1);

    let overlapping =
        (0..).zip(&apis).map(|(index, api)| upload_file(api, "key_column=id", build_csv(index * 10..index * 10 + 30)));
    let single = apis[1].post("/v1/tasks", json!({ "fields": { "id": "25", "body": format_ticket(25) }, "key": "25" }));
    let (overlapping, single) = tokio::join!(join_all(overlapping), single);
    apis[0].wait_for_state(single.assert_success().parse_json::<Task>().id, State::Completed).await;
    for batch in overlapping.iter().chain(&duplicates) {
        assert_eq!(wait_for_completion(&apis[0], batch.id).await.total + batch.skipped, 30);
    }
    assert_eq!(list_mail_subjects(&harness), format_tickets((0..60).chain(100..130)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn assigning_a_key_to_an_erased_task_is_reported() {
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let batch = wait_for_completion(&api, upload_file(&api, "", build_csv(1..=3)).await.id).await;
    api.post("/v1/erase", json!({ "tasks": [batch.id.get_task_id(2)] })).await.assert_success();
    assert_problem(try_upload_file(&api, "key_column=id", build_csv(1..=3)).await, 409, "1 of its tasks");
    assert_eq!(upload_file(&api, "key_column=id", build_csv([1, 3, 4])).await.skipped, 2);
}

async fn task_key_is_idempotent_per_agent(backend: BackendKind) {
    let harness =
        Harness::start_processes(backend, &build_config("[agents.sales]"), |_| reply_with_text("Fine.")).await;
    let api = harness.create_client(ADMIN);
    let build_submission = |agent, prompt| json!({ "agent": agent, "prompt": prompt, "key": "k" });
    let responses = join_all((0..4).map(|_| api.post("/v1/tasks", build_submission("support", "Hello")))).await;
    let ids: Vec<_> = responses.into_iter().map(|response| response.assert_success().parse_json::<Task>().id).collect();
    assert_eq!(ids, [ids[0]; 4]);
    assert_problem(api.post("/v1/tasks", build_submission("support", "Other")).await, 409, "input differs");
    assert_problem(
        harness.create_client(SUBMITTER).post("/v1/tasks", build_submission("support", "Hello")).await,
        409,
        "is taken",
    );
    assert_ne!(
        api.post("/v1/tasks", build_submission("sales", "Hello")).await.assert_success().parse_json::<Task>().id,
        ids[0]
    );

    let rows =
        json!({ "agent": "support", "tasks": [{ "prompt": "Hello", "key": "k" }, { "prompt": "Hello", "key": "l" }] });
    let batch: Batch = api.post("/v1/batches", rows).await.assert_success().parse_json();
    assert_eq!((batch.total, batch.skipped), (1, 1));
}

async fn dry_run_records_no_key_or_once_value(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), |request| match request.get_turn_index() {
        0 => reply_with_call("find", "{}").call("refund", r#"{"order":7}"#).call("mail", r#"{"about":"it"}"#),
        _ => reply_with_text("Done."),
    })
    .await;
    let api = harness.create_client(ADMIN);
    let dry_run = upload_file(&api, "dry_run=true&key_column=id", build_csv([1])).await;
    let task = api.wait_for_state(dry_run.id.get_task_id(1), State::Completed).await;
    let outcomes: Vec<_> = task.calls.iter().map(|call| call.outcome).collect();
    assert_eq!(outcomes, [Outcome::Ok, Outcome::Skipped, Outcome::Skipped]);
    assert_eq!(task.calls[1].input.as_str(), r#"{"order":7}"#);
    assert_eq!(harness.tools.list_all_calls().len(), 1);

    let real_batch = upload_file(&api, "key_column=id", build_csv([1])).await;
    assert_eq!((real_batch.existing, real_batch.total), (false, 1));
    assert_eq!(api.wait_for_review(real_batch.id.get_task_id(1)).await.tool, "refund", "its `once` value is unused");
    assert_eq!(
        upload_file(&api, "dry_run=true&key_column=id", build_csv(1..=2)).await.skipped,
        1,
        "as the real run would"
    );
}
