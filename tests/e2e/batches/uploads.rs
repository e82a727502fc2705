//! An upload is atomic: it creates a complete batch or nothing.

use super::*;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::{ADMIN, SUBMITTER, VIEWER, get_token};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use turno_types::api::{Page, Preview, Status, Task};

on_both_backends!(file_is_previewed_and_run, invalid_upload_leaves_no_tasks, crash_during_staging_leaves_no_tasks);

async fn count_tasks(api: &TestClient) -> u32 {
    api.get("/v1/status").await.assert_success().parse_json::<Status>().counts.values().sum()
}

async fn file_is_previewed_and_run(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(SUBMITTER);
    let file = "\u{FEFF}Open tickets\r\n\r\nID;Body\r\n00123;\"Two\r\nlines\"\r\n9007199254740993123;{{ id }}\r\n";
    let preview: Preview = try_upload_file(&api, "preview=true", file).await.assert_success().parse_json();
    assert_eq!((preview.total, &preview.prompts[..]), (2, &["Two\nlines".to_owned(), "{{ id }}".into()][..]));
    let discounted: Preview =
        try_upload_file(&api, "preview=true&economy=true", file).await.assert_success().parse_json();
    assert!(preview.estimate > Some(Usd(0)) && discounted.estimate == preview.estimate.map(Usd::with_batch_discount));
    assert_eq!(count_tasks(&harness.create_client(ADMIN)).await, 0);

    let batch = upload_file(&api, "filename=monday.csv", file).await;
    assert_eq!(wait_for_completion(&api, batch.id).await.name, "monday.csv");
    assert_eq!(list_mail_subjects(&harness), preview.prompts);
    let ids: Vec<_> = api
        .get_batch_results(batch.id)
        .await
        .iter()
        .map(|task| task.fields.parse::<Value>().unwrap()["ID"].clone())
        .collect();
    assert_eq!(ids, ["00123", "9007199254740993123"]);
}

async fn invalid_upload_leaves_no_tasks(backend: BackendKind) {
    let harness =
        Harness::start_processes(backend, &build_config(r#"serial_by = "int(task.fields.id)""#), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    assert_problem(try_upload_file(&api, "", build_csv(1..=700) + "1,2,3\n").await, 400, "line 702");
    assert_problem(try_upload_file(&api, "", "id,text\n1,a\n").await, 400, r#"no column "body""#);
    assert_problem(try_upload_file(&api, "", "").await, 400, "");
    for (query, expected_detail) in
        [("limit=0", "limit"), ("priority=0", "priority"), ("budget=-1", "dollars"), ("agent=x", "support")]
    {
        assert_problem(try_upload_file(&api, query, build_csv([1])).await, 400, expected_detail);
    }
    assert_problem(try_upload_file(&harness.create_client(VIEWER), "", build_csv([1])).await, 403, "submit");
    // The last row fails validation only after earlier chunks have been written.
    assert_problem(try_upload_file(&api, "key_column=id", build_csv(1..=700) + "x,Last\n").await, 400, "serial_by");

    let mut socket = TcpStream::connect(harness.get_server().address).await.unwrap();
    let partial_body = build_csv(1..=50);
    let token = get_token(ADMIN);
    let length = 2 * partial_body.len();
    let headers = format!("POST /v1/batches/upload HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n");
    socket.write_all(format!("{headers}Content-Length: {length}\r\n\r\n{partial_body}").as_bytes()).await.unwrap();
    socket.shutdown().await.unwrap();
    socket.read_to_end(&mut Vec::new()).await.unwrap();

    assert_eq!(count_tasks(&api).await, 0);
    assert!(api.list_all::<Batch>("/v1/batches").await.is_empty() && harness.model.list_requests().is_empty());
    let batch = upload_file(&api, "key_column=id", build_csv(1..=3)).await;
    assert_eq!(wait_for_completion(&api, batch.id).await.total, 3, "no key was kept");
}

async fn crash_during_staging_leaves_no_tasks(backend: BackendKind) {
    let harness = Harness::start_processes(backend, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let request = api.build_request(Method::POST, "/v1/batches/upload?key_column=id").body(build_csv(1..=20_000));
    let (response, ()) = tokio::join!(TestClient::send_request(request), async {
        wait_until("staging to begin", async || count_tasks(&api).await > 0).await;
        harness.get_server().kill();
    });
    assert!(response.is_err(), "the dispatcher responded before it was killed");
    harness.start_all().await;
    assert!(
        api.list_all::<Batch>("/v1/batches").await.is_empty() && api.list_all::<Task>("/v1/tasks").await.is_empty()
    );

    wait_until("the staged tasks to be deleted", async || count_tasks(&api).await == 0).await;
    let batch = upload_file(&api, "key_column=id", build_csv(1..=3)).await;
    wait_for_completion(&api, batch.id).await;
    assert_eq!(list_mail_subjects(&harness), format_tickets(1..=3));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn prompt_with_an_unpaired_surrogate_is_accepted() {
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), send_one_mail).await;
    let api = harness.create_client(SUBMITTER);
    for body in [r#"{"prompt":"Thanks \ud83d"}"#, r#"{"fields":{"body":"Thanks \ud83d"}}"#] {
        let task: Task = TestClient::send_request(api.build_request(Method::POST, "/v1/tasks").body(body))
            .await
            .unwrap()
            .assert_success()
            .parse_json();
        assert_eq!(task.prompt, "Thanks \u{FFFD}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn submitters_first_page_includes_their_batch_behind_newer_ones() {
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), send_one_mail).await;
    let own_batch = upload_file(&harness.create_client(SUBMITTER), "", build_csv([1])).await;
    for number in 2..=6 {
        upload_file(&harness.create_client(ADMIN), "", build_csv([number])).await;
    }
    let page: Page<Batch> =
        harness.create_client(SUBMITTER).get("/v1/batches?limit=2").await.assert_success().parse_json();
    assert_eq!(page.items.iter().map(|batch| batch.id).collect::<Vec<_>>(), [own_batch.id]);
    assert_eq!(page.next, None);
}
