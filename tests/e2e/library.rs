//! The library API, with a node in the test process.

use crate::support::TestClient;
use crate::support::mock_api::{MOCK_API_KEY, MockApi, MockReply, reply_with_call, reply_with_text, script_turns};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;
use tempfile::TempDir;
use turno::api::{Approval, Outcome, ReviewKind, State, Verdict};
use turno::id::TaskId;
use turno::{CallContext, ExposeSecret, Node, NodeBuilder, NodeClient, NodeOptions, RawOutput, Tool, ToolError};
use turno::{async_trait, define_tool};

const SECRET: &str = "payments-0123456789";

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    amount: u32,
}

/// Records each amount, and includes its secret in the output.
struct RefundTool(Arc<Mutex<Vec<u32>>>);

#[async_trait]
impl Tool for RefundTool {
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        let Refund { amount } = call.parse_input()?;
        self.0.lock().push(amount);
        Ok(format!("Refunded with {}.", call.resolve_secret("PAYMENTS")?.expose_secret()).into())
    }
}

/// Panics for an amount of 0, and never returns for 1.
async fn refund_order(refund: Refund) -> Result<Value, ToolError> {
    match refund.amount {
        0 => panic!("injected panic"),
        1 => std::future::pending().await,
        amount => Ok(json!({ "refunded": amount })),
    }
}

struct Fixture {
    model: MockApi,
    directory: TempDir,
}

impl Fixture {
    /// The model calls `refund` with each of `amounts`, one in each turn.
    fn new(amounts: &[u32]) -> Self {
        let calls = amounts.iter().map(|amount| reply_with_call("refund", json!({ "amount": amount })));
        let replies: Vec<MockReply> = calls.chain([reply_with_text("Done.")]).collect();
        Self { model: MockApi::start_server(script_turns(replies)), directory: TempDir::new().unwrap() }
    }

    fn create_builder(&self, tool_table: &str) -> NodeBuilder {
        let config = format!(
            "model = {{ base_url = '{}', api_key = '{MOCK_API_KEY}' }}\nagents.support.tools = ['refund']\n{tool_table}",
            self.model.get_url()
        );
        let config_path = self.directory.path().join("turno.toml");
        std::fs::write(&config_path, config).unwrap();
        std::fs::write(self.directory.path().join("secret"), SECRET).unwrap();
        Node::builder()
            .config_file(config_path)
            .options(NodeOptions { uses_ephemeral_port: true, ..Default::default() })
    }
}

async fn wait_for_review(client: &NodeClient, task_id: TaskId) -> Option<Approval> {
    let review = tokio::time::timeout(Duration::from_secs(60), client.wait_for_review(task_id)).await;
    review.expect("the task neither ended nor opened a review").unwrap()
}

#[tokio::test]
async fn a_custom_tool_gets_rules_approval_redaction_and_audit() {
    let fixture = Fixture::new(&[500, 20]);
    let amounts = Arc::<Mutex<Vec<u32>>>::default();
    let builder =
        fixture.create_builder("[tools.refund]\nallow = 'input.amount <= 100'\nenv.PAYMENTS = '${file:secret}'");
    let definition = define_tool::<Refund>("refund", "Refund an order.");
    let node = builder.tool(definition, RefundTool(amounts.clone())).start().await.unwrap();
    let client = node.create_owner_client().unwrap();
    let task_id = client.submit_prompt("Refund me").await.unwrap().id;

    let review = wait_for_review(&client, task_id).await.unwrap();
    assert_eq!(review.input.parse::<Refund>().unwrap().amount, 20);
    assert!(amounts.lock().is_empty());
    client.decide_review(review.id, Verdict::Approve).await.unwrap();
    assert!(wait_for_review(&client, task_id).await.is_none());

    let task = client.wait_for_task(task_id).await.unwrap();
    assert_eq!(task.state, State::Completed);
    assert_eq!(Vec::from_iter(task.calls.iter().map(|call| call.outcome)), [Outcome::Denied, Outcome::Ok]);
    assert_eq!(task.calls[1].result.as_deref(), Some("Refunded with [redacted]."));
    assert_eq!(*amounts.lock(), [20]);
    assert!(fixture.model.list_requests().iter().all(|request| !request.body.contains(SECRET)));

    let http_client = TestClient::new(&node.get_url().unwrap(), node.load_owner_token().unwrap().expose_secret());
    let export =
        http_client.get(&format!("/v1/audit/export?task={task_id}&tool=refund")).await.assert_success().to_text();
    let entries = export.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let kinds = Vec::from_iter(entries.map(|entry| entry["kind"].clone()).filter(|kind| kind != "seal"));
    assert_eq!(kinds[kinds.len() - 4..], ["requested", "decided", "started", "returned"]);
    assert!(!export.contains(SECRET));
    node.stop_services().await;
}

#[tokio::test]
async fn a_function_without_a_table_has_a_derived_schema_and_needs_approval() {
    let fixture = Fixture::new(&[20]);
    let node = fixture.create_builder("").tool_fn("refund", "Refund an order.", refund_order).start().await.unwrap();
    let client = node.create_owner_client().unwrap();
    let task_id = client.submit_prompt("Refund me").await.unwrap().id;
    let review = wait_for_review(&client, task_id).await.unwrap();
    client.decide_review(review.id, Verdict::Approve).await.unwrap();
    assert!(wait_for_review(&client, task_id).await.is_none());

    assert_eq!(client.get_task(task_id).await.unwrap().calls[0].result.as_deref(), Some(r#"{"refunded":20}"#));
    assert_eq!(fixture.model.list_requests()[0].json["tools"][0]["input_schema"]["required"], json!(["amount"]));
    node.stop_services().await;
}

#[tokio::test]
async fn a_write_that_panics_or_times_out_is_in_doubt() {
    for amount in [0, 1] {
        let fixture = Fixture::new(&[amount]);
        let builder = fixture.create_builder("tools.refund = { approval = 'never', timeout = '1s' }");
        let node = builder.tool_fn("refund", "Refund an order.", refund_order).start().await.unwrap();
        let client = node.create_owner_client().unwrap();
        let task_id = client.submit_prompt("Refund me").await.unwrap().id;
        assert_ne!(wait_for_review(&client, task_id).await.unwrap().kind, ReviewKind::Approval);
        assert_eq!(client.get_task(task_id).await.unwrap().calls[0].outcome, Outcome::InDoubt);
        node.stop_services().await;
    }
}

#[tokio::test]
async fn a_tool_needs_exactly_one_implementation() {
    let fixture = Fixture::new(&[]);
    let register_tool = |builder: NodeBuilder| builder.tool_fn("refund", "Refund an order.", refund_order);
    for (registration_count, expected) in [(1, "remove the action"), (2, "registered twice")] {
        let builder = (0..registration_count)
            .fold(fixture.create_builder("tools.refund.calculator = {}"), |builder, _| register_tool(builder));
        let error = builder.start().await.err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(fixture.create_builder("tools.refund.effect = 'read'").start().await.is_err());
}
