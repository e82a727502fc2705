//! Faults injected into real processes and servers. Cases that depend on exact timing are in the simulation.

mod calls;
mod circuit_breaker;
mod model;
mod processes;
mod run;
mod services;

use crate::support::mock_api::{MockReply, RecordedRequest, reply_with_call, reply_with_text};
use crate::support::{ADMIN, Harness, TestClient};
use serde_json::json;
use std::collections::BTreeSet;
use turno_types::api::{Batch, State};

/// Unless `extra_config` sets `worker.lease`, the lease is 1 hour, so that it never expires on a slow machine.
fn build_config(extra_config: &str) -> String {
    let lease = if extra_config.contains("worker.lease") { "" } else { r#"worker.lease = "1h""# };
    let format_tool = |name: &str, effect: &str| {
        format!(
            r#"tools.{name}.description = "A tool."
            tools.{name}.input_schema = '{{ "type": "object" }}'
            tools.{name}.effect = "{effect}"
            tools.{name}.approval = "never"
            tools.{name}.http.url = "{{tools}}/{name}""#
        )
    };
    let tools =
        [format_tool("find", "read"), format_tool("tag", "idempotent"), format_tool("mail", "write")].join("\n");
    format!("agents.support.tools = ['find', 'tag', 'mail']\n{tools}\n{lease}\n{extra_config}")
}

/// Model script: calls the tool that the first word of the prompt names, once.
fn call_named_tool(request: &RecordedRequest) -> MockReply {
    let prompt = request.get_prompt();
    match request.get_turn_index() {
        0 => reply_with_call(prompt.split(' ').next().unwrap(), json!({ "about": prompt })),
        _ => reply_with_text("Done."),
    }
}

async fn submit_mails(api: &TestClient, label: &str, count: usize) -> Batch {
    api.submit_batch((0..count).map(|number| format!("mail {label} {number}"))).await
}

/// Asserts that every task of `batch` completes, and that no mail of any batch was sent twice.
async fn assert_completes(harness: &Harness, batch: &Batch) {
    assert_eq!(harness.create_client(ADMIN).wait_for_batch_end(batch.id).await.counts[&State::Completed], batch.total);
    let mails = harness.tools.list_calls("mail");
    assert_eq!(mails.iter().map(|mail| &mail.body).collect::<BTreeSet<_>>().len(), mails.len());
}
