//! Every role on every route.

use super::*;
use crate::support::backends::on_both_backends;
use crate::support::{TestClient, VIEWER};
use reqwest::Method;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use turno_types::api::Batch;

on_both_backends!(each_route_admits_only_its_roles);

/// A second user with the `submit` role.
const OTHER_SUBMITTER: &str = "other_submitter";
/// A user whose only role is a custom one, for use in rules.
const FINANCE_USER: &str = "finance_user";
const USERS: [&str; 6] = [FINANCE_USER, OTHER_SUBMITTER, APPROVER, VIEWER, SUBMITTER, ADMIN];

/// Each route, its request body, and the users that it admits. `{id}` refers to something that `SUBMITTER` created.
const ROUTES: &[(&str, &str, &[&str])] = &[
    ("POST /v1/tasks", r#"{"prompt":"find"}"#, &[OTHER_SUBMITTER, SUBMITTER, ADMIN]),
    ("POST /v1/batches", r#"{"tasks":[{"prompt":"find"}],"again":true}"#, &[OTHER_SUBMITTER, SUBMITTER, ADMIN]),
    ("POST /v1/batches/upload?filename=a.csv&again=true", "prompt\nfind\n", &[OTHER_SUBMITTER, SUBMITTER, ADMIN]),
    ("GET /v1/tasks", "", &[OTHER_SUBMITTER, VIEWER, SUBMITTER, ADMIN]),
    ("GET /v1/batches", "", &[OTHER_SUBMITTER, VIEWER, SUBMITTER, ADMIN]),
    ("GET /v1/tasks/{id}", "", &[VIEWER, SUBMITTER, ADMIN]),
    ("GET /v1/tasks/{id}/events", "", &[VIEWER, SUBMITTER, ADMIN]),
    ("GET /v1/batches/{id}", "", &[VIEWER, SUBMITTER, ADMIN]),
    ("GET /v1/batches/{id}/results", "", &[VIEWER, SUBMITTER, ADMIN]),
    ("GET /v1/batches/{id}/skipped", "", &[VIEWER, SUBMITTER, ADMIN]),
    ("GET /v1/calls", "", &[OTHER_SUBMITTER, VIEWER, SUBMITTER, ADMIN]),
    ("GET /v1/calls/export", "", &[OTHER_SUBMITTER, VIEWER, SUBMITTER, ADMIN]),
    ("POST /v1/tasks/{id}/reply", r#"{"text":"And?"}"#, &[SUBMITTER, ADMIN]),
    ("POST /v1/tasks/{id}/{order}", "{}", &[SUBMITTER, ADMIN]),
    ("POST /v1/batches/{id}/{order}", "{}", &[SUBMITTER, ADMIN]),
    ("GET /v1/approvals", "", &[APPROVER, VIEWER, ADMIN]),
    ("GET /v1/approvals/{id}", "", &[APPROVER, VIEWER, ADMIN]),
    ("POST /v1/approvals/{id}/decision", r#"{"verdict":"reject"}"#, &[APPROVER, ADMIN]),
    ("POST /v1/approvals/decisions", r#"{"ids":[],"verdict":"reject"}"#, &[APPROVER, ADMIN]),
    ("POST /v1/tools/{name}/call", r#"{"input":{}}"#, &[ADMIN]),
    ("POST /v1/pause", "{}", &[ADMIN]),
    ("POST /v1/resume", "{}", &[ADMIN]),
    ("GET /v1/status", "", &USERS),
    ("GET /metrics", "", &[VIEWER, ADMIN]),
    ("GET /v1/audit/export", "", &[VIEWER, ADMIN]),
    ("GET /v1/audit/verify", "", &[VIEWER, ADMIN]),
    ("GET /v1/audit/key", "", &[VIEWER, ADMIN]),
    ("POST /v1/erase", r#"{"tasks":[]}"#, &[ADMIN]),
    ("POST /v1/archive", r#"{"before":"2020-01-01T00:00:00Z"}"#, &[ADMIN]),
    ("POST /v1/backup", "", &[ADMIN]),
    ("POST /v1/restore", "no backup", &[ADMIN]),
];

async fn each_route_admits_only_its_roles(backend: BackendKind) {
    let policies = r#"
        users = { other_submitter.roles = ["submit"], finance_user.roles = ["finance"] }
        tools = { find.effect = "read", refund = {} }
    "#;
    let harness = start_harness(backend, policies).await;
    let review_id = run_until_review(&harness, "refund").await.id;
    let batch = harness.create_client(SUBMITTER).submit_batch(["find"]).await.id;
    harness.create_client(ADMIN).wait_for_batch_end(batch).await;
    assert!(harness.create_client(OTHER_SUBMITTER).list_all::<Task>("/v1/tasks").await.is_empty());
    assert!(harness.create_client(OTHER_SUBMITTER).list_all::<Batch>("/v1/batches").await.is_empty());

    let get_route_status = async |api: TestClient, route: &str, body: &'static str, command: &str| {
        let (method, path) = route.split_once(' ').unwrap();
        let id = match path.split('/').nth(2) {
            Some("tasks") => batch.get_task_id(1).to_string(),
            Some("batches") => batch.to_string(),
            _ => review_id.to_string(),
        };
        let path = path.replace("{id}", &id).replace("{order}", command).replace("{name}", "find");
        let request =
            api.build_request(method.parse::<Method>().unwrap(), &path).header("content-type", "application/json");
        TestClient::send_request(request.body(body)).await.unwrap().status
    };
    for (route, body, admitted) in ROUTES {
        let commands: &[_] = if route.ends_with("{order}") { &["pause", "resume", "cancel", "retry"] } else { &[""] };
        for command in commands {
            for user in USERS {
                let status = get_route_status(harness.create_client(user), route, body, command).await;
                let expected = if admitted.contains(&user) {
                    [if route.ends_with("restore") { 400 } else { 200 }, 409]
                } else {
                    [403, 404]
                };
                assert!(expected.contains(&status), "{user} got {status} for {route} {command}");
            }
        }
    }

    let document: Value = harness.create_client(FINANCE_USER).get("/openapi.json").await.parse_json();
    let mut public_routes = BTreeSet::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let route = format!("{} {path}", method.to_uppercase());
            if get_route_status(harness.create_client("nobody"), &route, "{}", "pause").await == 401 {
                assert!(
                    ROUTES.iter().any(|(known, ..)| known.split('?').next() == Some(&route)),
                    "{route} is missing from ROUTES"
                );
            } else {
                public_routes.insert(route);
            }
        }
    }
    assert_eq!(json!(public_routes), json!(["GET /healthz", "GET /readyz"]));
}
