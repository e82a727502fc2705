//! Tests of the dashboard: sessions and pages over plain HTTP here, and user interaction in `browser`.

mod browser;
pub mod node;
mod reviews;
mod shop;

use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::{MockReply, RecordedRequest, reply_with_call, reply_with_text};
use crate::support::{
    ADMIN, APPROVER, Harness, SUBMITTER, ServerProcess, TestClient, TestResponse, VIEWER, get_token, wait_until,
};
use reqwest::Method;
use serde_json::json;
use std::sync::Arc;
use turno_backends::sqlite::SqliteStore;
use turno_core::repository::Repository;
use turno_store::Write;
use turno_types::api::{Approval, Reason, State, Verdict};

const CONFIG: &str = r#"
    telemetry.trace_url = "https://traces.example/trace/{trace_id}"

    [agents.support]
    tools = ["find", "refund", "mail", "close_account", "ship"]
    daily_budget = 200

    [tools.find]
    description = "Find a customer."
    input_schema = '{ "type": "object" }'
    effect = "read"
    rate_limit = [{ calls = 400, per = "1h" }, { calls = 5, per = "1m", by = "task.id" }]
    http = { url = "{tools}/find" }

    [tools.refund]
    description = "Refund an order."
    input_schema = '{ "type": "object", "properties": { "amount": { "maximum": 500 }, "memo": { "type": "string" } } }'
    approval = { when = "input.amount > 20" }
    summary = "Refund {{ input.amount }} EUR on {{ input.order }}"
    http = { url = "{tools}/refund" }

    [tools.mail]
    description = "Send an email."
    input_schema = '{ "type": "object" }'
    http = { url = "{tools}/mail" }

    [tools.close_account]
    description = "Close an account."
    input_schema = '{ "type": "object" }'
    approval = { approvers = 2 }
    http = { url = "{tools}/close_account" }

    [tools.ship]
    description = "Ship a parcel."
    input_schema = '{ "type": "object" }'
    approval = "never"
    timeout = "20s"
    rate_limit = [{ total = 2, of = "1", per = "1h" }]
    http = { url = "{tools}/ship" }
"#;

/// Model script: calls `find`, then the tool named by the prompt's first word, with the rest as its argument.
fn generate_reply(request: &RecordedRequest) -> MockReply {
    let prompt = request.get_prompt();
    let (verb, rest) = prompt.split_once(' ').unwrap_or_default();
    match (request.get_turn_index(), verb) {
        (_, "decline") => reply_with_text("").refusal("This ticket is out of bounds."),
        (0, _) => {
            reply_with_text("I will look the customer up first.").call("find", json!({"email": "ana@example.com"}))
        }
        (1, "refund") => {
            reply_with_call("refund", format!(r#"{{"order":{},"amount":80,"ref":9007199254740993}}"#, json!(rest)))
        }
        (1, "mail") => reply_with_call("mail", json!({"to": "ana@example.com", "subject": "Your order", "body": rest})),
        (1, "close_account" | "ship") => reply_with_call(verb, json!({ "customer": rest })),
        (1 | 2, _) => reply_with_text(format!("Dealt with: {rest}")),
        _ => reply_with_text(format!("Dealt with: {}", request.get_last_text())),
    }
}

on_both_backends!(session_rejects_cross_site_requests_and_ends_with_its_token, pages_show_what_the_roles_allow);

/// An HTTP client with a session cookie.
struct SessionClient {
    cookie: String,
}

impl SessionClient {
    async fn sign_in(server: &ServerProcess, token: &str) -> Self {
        let response =
            Self { cookie: String::new() }.post(server, "/sign-in", json!({ "token": token })).await.assert_success();
        let (cookie, flags) = response.headers["set-cookie"].to_str().unwrap().split_once(';').unwrap();
        assert!(flags.contains("HttpOnly") && flags.contains("SameSite=") && !cookie.contains(token), "{flags}");
        Self { cookie: cookie.into() }
    }

    fn build_request(&self, server: &ServerProcess, method: Method, path: &str) -> reqwest::RequestBuilder {
        TestClient::new(&server.get_url(), "none").build_request(method, path).header("cookie", &self.cookie)
    }

    async fn get(&self, server: &ServerProcess, path: &str) -> TestResponse {
        TestClient::send_request(self.build_request(server, Method::GET, path)).await.unwrap()
    }

    async fn post(&self, server: &ServerProcess, path: &str, body: serde_json::Value) -> TestResponse {
        TestClient::send_request(
            self.build_request(server, Method::POST, path).header("turno-dashboard", "1").json(&body),
        )
        .await
        .unwrap()
    }
}

async fn session_rejects_cross_site_requests_and_ends_with_its_token(backend: BackendKind) {
    let config = format!("users.rotating = {{ token = \"${{file:token}}\", roles = [\"view\"] }}\n{CONFIG}");
    let harness = Harness::builder(backend, &config).dispatcher_count(2).worker_count(0).build(generate_reply);
    harness.write_file("token", get_token("first"));
    harness.start_all().await;
    let server = harness.get_server();
    let other_server = *harness.list_dispatchers().last().unwrap();

    let anonymous = SessionClient { cookie: String::new() };
    assert_eq!(anonymous.get(server, "/tasks").await.status, 401);
    assert_eq!(anonymous.get(server, "/ui/v1/tasks").await.status, 401);
    assert_eq!(anonymous.post(server, "/sign-in", json!({"token": get_token("nobody")})).await.status, 401);

    let admin = SessionClient::sign_in(server, &get_token(ADMIN)).await;
    let page = admin.get(other_server, "/").await.assert_success();
    let policy = page.headers["content-security-policy"].to_str().unwrap();
    assert!(policy.contains("frame-ancestors 'none'") && !policy.contains("unsafe"), "{policy}");

    // What a form or a script on another site could send.
    let pause = || admin.build_request(server, Method::POST, "/ui/v1/pause");
    for request in [pause(), pause().header("turno-dashboard", "1").header("sec-fetch-site", "same-site")] {
        assert_eq!(TestClient::send_request(request).await.unwrap().status, 403);
    }
    assert_eq!(admin.post(server, "/v1/pause", json!({})).await.status, 401);
    assert!(!admin.get(server, "/").await.to_text().contains("paused everything"));

    let rotating = SessionClient::sign_in(server, &get_token("first")).await;
    let tampered = SessionClient { cookie: rotating.cookie.replace("726f746174696e67", "61646d696e") };
    assert_ne!(tampered.cookie, rotating.cookie);
    assert_eq!(tampered.get(server, "/").await.status, 401);
    assert_eq!(rotating.post(server, "/ui/v1/pause", json!({})).await.status, 403);

    harness.restart_all().await;
    rotating.get(other_server, "/").await.assert_success();
    harness.write_file("token", get_token("the-second"));
    wait_until("the session to end", async || rotating.get(other_server, "/").await.status == 401).await;

    let second_session = SessionClient::sign_in(server, &get_token(ADMIN)).await;
    admin.post(server, "/sign-out", json!({})).await.assert_success();
    assert_eq!(admin.get(other_server, "/").await.status, 401);
    second_session.get(other_server, "/").await.assert_success();
}

async fn pages_show_what_the_roles_allow(backend: BackendKind) {
    let harness = Harness::builder(backend, CONFIG).worker_count(1).start_processes(generate_reply).await;
    let server = harness.get_server();
    let api = harness.create_client(ADMIN);
    let batch = api.submit_batch(["refund A-1", "decline this", "ship a", "ship b", "ship c"]).await;
    let mail = harness.create_client(SUBMITTER).submit_task("mail Hello").await;
    let refund = api.wait_for_review(batch.id.get_task_id(1)).await;
    api.wait_for_review(mail.id).await;
    wait_until("the batch to become quiescent", async || {
        let batch = api.get_batch(batch.id).await;
        let reasons = [(Reason::Approval, 1), (Reason::RateLimit, 1), (Reason::Refusal, 1)].into();
        if batch.reasons == reasons && batch.counts[&State::Completed] == 2 { Ok(()) } else { Err(batch) }
    })
    .await;
    for (filter, tool) in [("tool=mail".into(), "mail"), (format!("batch={}", batch.id), "refund")] {
        let reviews: Vec<Approval> = api.list_all(&format!("/v1/approvals?{filter}")).await;
        assert_eq!(reviews.iter().map(|request| &request.tool).collect::<Vec<_>>(), [tool]);
    }

    let request = format!("/inbox/{}", refund.id);
    let task = format!("/tasks/{}", refund.task);
    let paths = ["/", "/inbox", &request, "/tasks", &task, "/calls", &format!("/batches/{}", batch.id), "/batches/new"];
    for (user, statuses) in [
        (ADMIN, [200, 200, 200, 200, 200, 200, 200, 200]),
        (VIEWER, [200, 200, 200, 200, 200, 200, 200, 403]),
        (APPROVER, [303, 200, 200, 403, 403, 403, 403, 403]),
        (SUBMITTER, [303, 403, 403, 200, 404, 200, 404, 200]),
    ] {
        let client = SessionClient::sign_in(server, &get_token(user)).await;
        for (path, status) in paths.iter().zip(statuses) {
            let page = client.get(server, path).await;
            assert_eq!(page.status, status, "{user} at {path}");
            assert!(user != SUBMITTER || !page.to_text().contains("A-1"), "{path} shows another's task");
        }
    }

    let viewer = SessionClient::sign_in(server, &get_token(VIEWER)).await;
    assert!(!viewer.get(server, &request).await.to_text().contains("name=\"verdict\""));
    assert_eq!(viewer.get(server, "/tasks?state=&tool=").await.status, 200);
    assert!(viewer.get(server, "/tasks?state=asleep").await.to_text().contains("A filter is invalid"));
    for span in ["", "day", "week"] {
        let overview = viewer.get(server, &format!("/?span={span}")).await.to_text();
        for expected in [">3 tasks<", ">1 failed<", ">2 of 2<", "reason=rate_limit\">1<"] {
            assert!(overview.contains(expected), "{expected} is not in {overview}");
        }
    }

    // An approver sees what led to a request and who closed it, but nothing that came after.
    api.decide_review(refund.id, Verdict::Approve).await;
    api.wait_for_state(refund.task, State::Completed).await;
    let closed = SessionClient::sign_in(server, &get_token(APPROVER)).await.get(server, &request).await.to_text();
    assert!(
        closed.contains("ana@example.com") && closed.contains("Approved by admin") && !closed.contains("Dealt with")
    );

    api.post("/v1/erase", json!({ "tasks": [refund.task] })).await.assert_success();
    for path in paths.into_iter().filter(|path| *path != "/batches/new") {
        let page = viewer.get(server, path).await;
        assert!(!page.to_text().contains("A-1") && page.status == if path == request { 404 } else { 200 }, "{path}");
    }
    assert!(viewer.get(server, &task).await.to_text().contains("erased its text"));
}

#[tokio::test]
async fn expired_minute_counters_are_deleted() {
    let directory = tempfile::tempdir().unwrap();
    let repository = Repository::open(Arc::new(SqliteStore::open(directory.path()).unwrap()), 0).await.unwrap();
    let groups = [0, 2, 8, 100].map(|age| format!("ended/60/{}", repository.now().as_millis() / 1_800_000 - age));
    repository
        .apply_writes(groups.clone().map(|group| Write::Add { group, name: "0/cost".into(), amount: 7 }).into())
        .await
        .unwrap();
    repository.delete_expired_minutes().await.unwrap();
    let remaining = repository.store.get_counters(&groups).await.unwrap();
    assert_eq!(remaining.iter().map(|counters| counters.len()).collect::<Vec<_>>(), [1, 1, 0, 0]);
}
