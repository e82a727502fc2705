//! The list of calls, its export, and the filters that it shares with the list of tasks.

use super::seed::{build_completed_task, parse_time, save_tasks, seed_dated_refunds};
use super::{build_harness, get_page, get_page_text, start_harness};
use crate::e2e::assertions::assert_contains;
use crate::support::backends::{BackendKind, on_both_backends};
use crate::support::mock_api::Latch;
use crate::support::{ADMIN, APPROVER, SECOND_APPROVER, SUBMITTER, VIEWER, respond_with};
use serde_json::json;
use std::time::Duration;
use turno_types::api::{CallRecord, Outcome, Page, Task};
use turno_types::id::TaskId;

on_both_backends!(
    calls_are_filtered_and_sorted_by_their_own_time,
    list_and_export_name_the_deciding_user,
    filters_find_in_flight_calls_and_unknown_tools,
    own_task_is_on_the_first_page_behind_many_others,
);

fn get_task_ids(calls: &[CallRecord]) -> Vec<TaskId> {
    calls.iter().map(|call| call.task).collect()
}

async fn calls_are_filtered_and_sorted_by_their_own_time(backend: BackendKind) {
    let harness = build_harness(backend);
    let ids = seed_dated_refunds(&harness).await;
    start_harness(&harness).await;

    // The viewer's queries scan the call indexes, and the submitter's read the journals of their few tasks.
    for user in [VIEWER, SUBMITTER] {
        let api = harness.create_client(user);
        assert_eq!(get_task_ids(&api.list_all("/v1/calls?limit=1").await), ids);
        let one_day = "/v1/calls?tool=refund&since=2026-03-10T00:00:00Z&until=2026-03-11T00:00:00Z";
        assert_eq!(get_task_ids(&api.list_all(one_day).await), ids[1..]);
        assert!(api.list_all::<CallRecord>("/v1/calls?until=1960-01-01T00:00:00Z").await.is_empty());
    }

    let in_utc = get_page_text(&harness, VIEWER, "/calls?tool=refund&from=2026-03-10&to=2026-03-10").await;
    assert_eq!(in_utc.matches("2026-03-1").count(), 2, "{in_utc}");
    assert!(in_utc.find("2026-03-10 23:30:00").unwrap() < in_utc.find("2026-03-10 00:00:00").unwrap());
    let in_berlin = get_page_text(&harness, VIEWER, "/calls?from=2026-03-11&to=2026-03-11&zone=Europe/Berlin").await;
    assert_eq!(in_berlin.matches("2026-03-1").count(), 2, "{in_berlin}");
    assert_contains(&in_berlin, "2026-03-11 00:30:00");

    for query in ["from=yesterday", "zone=Nowhere", "from=2026-03-11&to=2026-03-10", "to=9999-12-31", "after=zz"] {
        assert_eq!(get_page(&harness, VIEWER, &format!("/calls?{query}")).await.status, 400, "{query}");
    }
    assert_eq!(harness.create_client(VIEWER).get("/v1/calls/export?after=00").await.status, 400);
    for path in ["/v1/calls", "/v1/calls/export"] {
        assert_eq!(harness.create_client(APPROVER).get(path).await.status, 403);
    }
}

async fn list_and_export_name_the_deciding_user(backend: BackendKind) {
    let harness = build_harness(backend);
    harness.tools.set_response("refund", respond_with("=HYPERLINK(A1)"));
    start_harness(&harness).await;
    let api = harness.create_client(ADMIN);
    let mut ids = Vec::new();
    for (user, decision) in [
        (APPROVER, json!({ "verdict": "approve", "input": { "subject": "half" } })),
        (SECOND_APPROVER, json!({ "verdict": "reject", "reason": "@SUM(A1)" })),
    ] {
        let id = api.submit_task("refund all").await.id;
        harness
            .create_client(user)
            .try_decide_review(api.wait_for_review(id).await.id, decision)
            .await
            .assert_success();
        ids.push(api.wait_for_task_end(id).await.id);
    }

    let page = get_page_text(&harness, VIEWER, "/calls").await;
    assert_contains(&page, "ok Edited and approved by approver");
    assert_contains(&page, "rejected Rejected by second_approver");

    let export = harness.create_client(VIEWER).get("/v1/calls/export?tool=refund").await.assert_success().to_text();
    let lines: Vec<_> = export.lines().collect();
    assert_eq!(lines.len(), 3, "{export}");
    assert!(lines[0].starts_with("\u{feff}time,tool,outcome,input,result,decided_by,verdict,decision_reason,"));
    assert_contains(lines[1], ",second_approver,reject,'@SUM(A1),false,support,admin,");
    assert_contains(lines[2], r#",refund,ok,"{""subject"":""half""}",'=HYPERLINK(A1),approver,approve,,true,"#);
    assert_eq!(
        harness.create_client(SUBMITTER).get("/v1/calls/export").await.assert_success().to_text().lines().count(),
        1
    );

    let before = api.list_all::<CallRecord>("/v1/calls?outcome=ok").await.remove(0);
    api.post("/v1/erase", json!({ "tasks": [ids[0]] })).await.assert_success();
    let erased = api.list_all::<CallRecord>("/v1/calls?outcome=ok").await.remove(0);
    assert_eq!(erased.time, before.time);
    assert_eq!(erased.decisions[0].user, APPROVER);
    assert!(!erased.input.as_str().contains("half"));
}

async fn filters_find_in_flight_calls_and_unknown_tools(backend: BackendKind) {
    let harness = build_harness(backend);
    let latch = Latch::new();
    harness.tools.set_response("mail", respond_with("sent").wait_for_latch(&latch));
    start_harness(&harness).await;
    let api = harness.create_client(SUBMITTER);
    let unknown = api.wait_for_task_end(api.submit_task("teleport me").await.id).await.id;
    let suspended = harness.create_client(APPROVER).wait_for_review(api.submit_task("refund me").await.id).await.task;
    let in_flight = api.submit_task("mail me").await.id;
    harness.tools.wait_for_calls("mail", 1).await;

    for (query, expected) in [
        ("outcome=pending", vec![in_flight, suspended]),
        ("tool=mail", vec![in_flight]),
        ("tool=mail&outcome=pending&state=running", vec![in_flight]),
        ("tool=(unknown)", vec![unknown]),
    ] {
        for api in [harness.create_client(VIEWER), harness.create_client(SUBMITTER)] {
            assert_eq!(get_task_ids(&api.list_all(&format!("/v1/calls?{query}")).await), expected, "{query}");
            let tasks: Vec<Task> = api.list_all(&format!("/v1/tasks?{query}")).await;
            assert_eq!(Vec::from_iter(tasks.iter().map(|task| task.id)), expected, "{query}");
        }
    }
    assert_contains(&get_page_text(&harness, VIEWER, "/calls").await, "mail 1 – refund 1 –");

    latch.release();
    api.wait_for_task_end(in_flight).await;
    let calls: Vec<CallRecord> = api.list_all("/v1/calls?tool=mail").await;
    assert_eq!(Vec::from_iter(calls.iter().map(|call| call.outcome)), [Outcome::Ok]);
}

async fn own_task_is_on_the_first_page_behind_many_others(backend: BackendKind) {
    const OTHER_TASK_COUNT: u64 = 800;
    let harness = build_harness(backend);
    harness.write_config(&format!("users.bulk.roles = ['submit']\n{}", super::CONFIG));
    let build_task = |index| {
        let time = parse_time("2026-03-01T00:00:00Z") + Duration::from_secs(index);
        let submitter = if index == 0 { SUBMITTER } else { "bulk" };
        build_completed_task(submitter, if index % 3 == 0 { "refund" } else { "mail" }, time, time)
    };
    let tasks: Vec<_> = (0..=OTHER_TASK_COUNT).map(build_task).collect();
    save_tasks(&harness, &tasks).await;
    start_harness(&harness).await;

    for query in ["", "state=completed", "tool=refund&agent=support"] {
        let page: Page<Task> = harness
            .create_client(SUBMITTER)
            .get(&format!("/v1/tasks?limit=40&{query}"))
            .await
            .assert_success()
            .parse_json();
        assert_eq!(Vec::from_iter(page.items.iter().map(|task| task.id)), [tasks[0].id], "{query}");
        assert_eq!(page.next, None);
        let page: Page<CallRecord> = harness
            .create_client(SUBMITTER)
            .get(&format!("/v1/calls?limit=40&{query}"))
            .await
            .assert_success()
            .parse_json();
        assert_eq!(get_task_ids(&page.items), [tasks[0].id], "{query}");
    }

    // Pages and the export merge the indexes of both tools, with no call lost, repeated or shown to another user.
    let expected: Vec<_> = tasks[1..].iter().rev().map(|task| task.id).collect();
    assert_eq!(get_task_ids(&harness.create_client("bulk").list_all("/v1/calls?limit=170").await), expected);
    let export = harness.create_client("bulk").get("/v1/calls/export").await.assert_success().to_text();
    let exported = export.lines().skip(1).map(|line| line.rsplit(',').nth(1).unwrap().parse::<TaskId>().unwrap());
    assert_eq!(exported.collect::<Vec<_>>(), expected);
}
