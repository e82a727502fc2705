//! A row of a file is run once by an agent that can write, whichever file it arrives in.

use super::*;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, SUBMITTER};
use futures_util::future::join_all;
use turno_types::api::{BatchState, Page, Preview, SkippedRow};

on_both_backends!(
    uploading_a_results_file_reruns_no_row,
    overlapping_export_runs_only_its_new_rows,
    repeated_row_runs_once,
    dry_runs_and_unstarted_cancelled_tasks_do_not_count,
    concurrent_overlapping_files_run_each_row_once,
    uploads_with_one_idempotency_key_create_one_batch,
    erased_and_archived_tasks_still_count,
);

async fn run_file(api: &TestClient, query: &str, file: impl Into<reqwest::Body>) -> Batch {
    wait_for_completion(api, upload_file(api, query, file).await.id).await
}

async fn preview_file(api: &TestClient, query: &str, file: impl Into<reqwest::Body>) -> Preview {
    try_upload_file(api, &format!("preview=true&{query}"), file).await.assert_success().parse_json()
}

async fn uploading_a_results_file_reruns_no_row(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(SUBMITTER);
    let first = run_file(&api, "", "id,body,state\n1,+34 600 123,open\n2,\"Two\nlines\",\n").await;
    let expected =
        [2, 3].map(|row| SkippedRow { row, task: Some(first.id.get_task_id(row - 1)), duplicate_of_row: None });
    for format in ["csv", "xlsx"] {
        let download =
            api.get(&format!("/v1/batches/{}/results?format={format}", first.id)).await.assert_success().body;
        let reupload = upload_file(&api, "", download).await;
        assert_eq!((reupload.total, reupload.skipped), (0, 2), "{format}");
        assert_eq!(reupload.skipped_rows, expected, "{format}");
    }
    assert_eq!(list_mail_subjects(&harness), ["+34 600 123", "Two\nlines"]);
}

async fn overlapping_export_runs_only_its_new_rows(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let first_batch = run_file(&api, "", build_csv(1..=3)).await;
    assert_eq!(preview_file(&api, "", build_csv(1..=3)).await.existing_batch, Some(first_batch.id));

    let preview = preview_file(&api, "", build_csv(2..=5)).await;
    assert_eq!((preview.total, preview.skipped), (2, 2));
    assert_eq!((preview.prompts, preview.prompt_rows), (format_tickets(4..=5), vec![4, 5]));
    assert_eq!(preview.estimate, preview_file(&api, "", build_csv(4..=5)).await.estimate);
    assert_eq!(preview_file(&api, "again=true", build_csv(2..=5)).await.total, 4);
    let other_preview = preview_file(&harness.create_client(SUBMITTER), "", build_csv(2..=5)).await;
    assert_eq!(other_preview.skipped_rows.iter().map(|row| row.task).collect::<Vec<_>>(), [None, None]);

    let second_batch = run_file(&api, "key_column=id", build_csv(2..=5)).await;
    assert_eq!(second_batch.skipped_rows, preview.skipped_rows);
    assert_eq!(second_batch.skipped_rows[0].task, Some(first_batch.id.get_task_id(2)));
    assert_eq!(api.get_task(second_batch.id.get_task_id(1)).await.source_row, Some(4));
    let edited = upload_file(&api, "key_column=id", "id,body\n3,Edited since\n").await;
    assert_eq!(edited.total, 0, "the skipped row assigned its key to the first batch's task");
    run_file(&api, "again=true", build_csv([5, 6])).await;
    assert_eq!(list_mail_subjects(&harness), format_tickets([1, 2, 3, 4, 5, 5, 6]));
}

async fn repeated_row_runs_once(backend: BackendKind) {
    let config = build_config("[agents.reader]\ntools = ['find']\nprompt = '{{ body }}'");
    let harness = Harness::start_processes(backend, &config, send_one_mail).await;
    let api = harness.create_client(SUBMITTER);
    // The repeats span several chunks of staging.
    let batch = run_file(&api, "agent=support", build_csv([1, 2].repeat(600))).await;
    assert_eq!((batch.total, batch.skipped, batch.skipped_rows.len()), (2, 1198, 100));
    let path = format!("/v1/batches/{}/skipped", batch.id);
    let expected = (4..=1201).map(|row| SkippedRow {
        row,
        task: Some(batch.id.get_task_id(1 + row % 2)),
        duplicate_of_row: Some(2 + row % 2),
    });
    assert_eq!(api.list_all::<SkippedRow>(&path).await, expected.collect::<Vec<_>>());
    assert_eq!(
        api.get(&format!("{path}?after=1200")).await.assert_success().parse_json::<Page<SkippedRow>>().items.len(),
        1
    );
    assert_eq!(list_mail_subjects(&harness), format_tickets([1, 2]));

    assert_eq!(preview_file(&api, "agent=support&again=true", build_csv([1, 1])).await.total, 2);
    assert_eq!(upload_file(&api, "agent=reader", build_csv([1, 1])).await.total, 2, "this agent cannot write");
}

async fn dry_runs_and_unstarted_cancelled_tasks_do_not_count(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), |request| match request.get_turn_index() {
        1 if request.get_prompt() == format_ticket(1) => reply_with_call("refund", r#"{"order":1}"#),
        _ => send_one_mail(request),
    })
    .await;
    let api = harness.create_client(ADMIN);
    run_file(&api, "dry_run=true", build_csv(1..=4)).await;
    let first = upload_file(&api, "limit=1", build_csv(1..=3)).await;
    assert_eq!(first.total, 3);
    wait_for_reason_count(&api, first.id, Reason::Approval, 1).await;
    send_command(&api, first.id, "cancel").await;

    let second = run_file(&api, "", build_csv([1, 2, 4])).await;
    assert_eq!((second.total, second.skipped_rows[0].task), (2, Some(first.id.get_task_id(1))));

    send_command(&api, first.id, "retry").await;
    send_command(&api, first.id, "resume").await;
    api.wait_for_state(first.id.get_task_id(3), State::Completed).await;
    assert_eq!(
        api.get_task(first.id.get_task_id(2)).await.state,
        State::Cancelled,
        "the second batch has run this row"
    );
    assert_eq!(api.post(&format!("/v1/tasks/{}/retry", first.id.get_task_id(2)), ()).await.status, 409);
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=4));
}

async fn concurrent_overlapping_files_run_each_row_once(backend: BackendKind) {
    let harness = Harness::builder(backend, &build_config("")).dispatcher_count(2).start_processes(send_one_mail).await;
    let apis: Vec<_> =
        harness.list_dispatchers().iter().cycle().take(4).map(|process| process.create_client(ADMIN)).collect();
    join_all((0..).zip(&apis).map(|(index, api)| run_file(api, "", build_csv(index * 5..index * 5 + 15)))).await;
    assert_eq!(list_mail_subjects(&harness), format_tickets(0..30));
}

async fn uploads_with_one_idempotency_key_create_one_batch(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let batches = join_all((0..4).map(|_| upload_file(&api, "again=true&key=click", build_csv(1..=3)))).await;
    assert_eq!(batches.iter().filter(|batch| !batch.existing).count(), 1);
    assert!(batches.iter().all(|batch| batch.id == batches[0].id));
    assert_eq!(wait_for_completion(&api, batches[0].id).await.state, BatchState::Finished);
    assert_eq!(upload_file(&api, "again=true&key=click", build_csv(1..=3)).await.id, batches[0].id);
    assert_problem(try_upload_file(&api, "again=true&key=click", build_csv([9])).await, 409, "rows or options differ");
    assert_eq!(api.list_all::<Batch>("/v1/batches").await.len(), 1);

    run_file(&harness.create_client(SUBMITTER), "key=click", build_csv([4])).await;
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=4));
}

async fn erased_and_archived_tasks_still_count(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let first = run_file(&api, "", build_csv(1..=2)).await;
    api.post("/v1/erase", json!({ "tasks": [first.id.get_task_id(1)] })).await.assert_success();
    wait_until("both tasks to be archived", async || {
        api.post("/v1/archive", json!({ "before": jiff::Timestamp::now() })).await.assert_success();
        api.get_batch_results(first.id)
            .await
            .iter()
            .all(|task| task.removed == Some(turno_types::api::Removal::Archived))
    })
    .await;
    assert_eq!(run_file(&api, "", build_csv(1..=3)).await.skipped, 2);
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=3));
}
