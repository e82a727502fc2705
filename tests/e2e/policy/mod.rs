//! Tool policy from end to end: permissions, approvals and limits.

mod approvals;
mod duplicates;
mod fairness;
mod limits;
mod ops_queue;
mod permissions;
mod planning_cost;
mod preconditions;
mod recipes;
mod revocation;
mod roles;
mod webhooks;

use crate::e2e::assertions::assert_contains;
use crate::support::backends::BackendKind;
use crate::support::mock_api::{MockReply, RecordedRequest, reply_empty, reply_with_text};
use crate::support::{ADMIN, APPROVER, Harness, SUBMITTER};
use toml::{Table, toml};
use turno_types::api::{Approval, Outcome, Reason, State, Task};
use turno_types::id::TaskId;

/// Model script: makes the calls that the prompt lists. Each line is a turn, such as `find & refund {"amount": 5}`.
fn call_listed_tools(request: &RecordedRequest) -> MockReply {
    let add_call = |reply: MockReply, call: &str| {
        let (tool, input) = call.split_once(' ').unwrap_or((call, "{}"));
        reply.call(tool, input)
    };
    request
        .get_prompt()
        .lines()
        .nth(request.get_turn_index())
        .map_or(reply_with_text("Done."), |turn| turn.split(" & ").fold(reply_empty(), add_call))
}

/// Expands `policies` to a full configuration: adds each tool's schema and URL, and one agent that may use them all.
fn build_config(policies: &str) -> String {
    let mut config: Table = policies.parse().unwrap();
    let tools = config["tools"].as_table_mut().unwrap();
    for (name, tool) in tools.iter_mut() {
        let url = format!("{{tools}}/{name}");
        for (key, value) in toml! { input_schema = { type = "object" } http = { url = url } } {
            tool.as_table_mut().unwrap().entry(key).or_insert(value);
        }
    }
    let names: Vec<_> = tools.keys().cloned().collect();
    config.extend(toml! { agents = { support = { tools = names, max_turns = 30 } } });
    config.to_string()
}

async fn start_harness(backend: BackendKind, policies: &str) -> Harness {
    Harness::start_processes(backend, &build_config(policies), call_listed_tools).await
}

async fn submit_turns(harness: &Harness, turns: &str) -> TaskId {
    harness.create_client(SUBMITTER).submit_task(turns).await.id
}

/// Runs a task that needs no review to completion, and returns the outcomes of its calls.
async fn run_turns(harness: &Harness, turns: &str) -> Vec<Outcome> {
    list_outcomes(&wait_for_completion(harness, submit_turns(harness, turns).await).await)
}

/// Runs a task until it waits for a review, and returns that review.
async fn run_until_review(harness: &Harness, turns: &str) -> Approval {
    let task = submit_turns(harness, turns).await;
    let review = harness.create_client(APPROVER).wait_for_review(task).await;
    harness.create_client(ADMIN).wait_for_state(task, State::Waiting).await;
    review
}

async fn run_until_reason(harness: &Harness, turns: &str, reason: Reason) -> Task {
    harness.create_client(ADMIN).wait_for_reason(submit_turns(harness, turns).await, reason).await
}

async fn wait_for_completion(harness: &Harness, task: TaskId) -> Task {
    harness.create_client(ADMIN).wait_for_state(task, State::Completed).await
}

fn list_outcomes(task: &Task) -> Vec<Outcome> {
    task.calls.iter().map(|call| call.outcome).collect()
}

/// Returns the request bodies that `tool` received.
fn list_request_bodies(harness: &Harness, tool: &str) -> Vec<String> {
    harness.tools.list_calls(tool).into_iter().map(|call| call.body).collect()
}

/// Returns the text of the last `tool_result` block that was sent to the model.
fn get_last_tool_result(harness: &Harness) -> String {
    harness.model.list_requests().last().unwrap().list_tool_results().pop().unwrap().text
}
