//! An agent with a tool written in Rust. With `ANTHROPIC_API_KEY` set: `cargo run --example custom_tool`

use turno::api::{ReviewKind, Verdict};
use turno::{Node, ToolError};

const CONFIG: &str = r#"
    agents.support.tools = ["refund"]

    [tools.refund]
    allow = "input.amount <= 100"
"#;

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    order_id: u64,
    /// In whole euros.
    amount: u32,
}

async fn refund_order(refund: Refund) -> Result<String, ToolError> {
    Ok(format!("Refunded {} EUR for order {}.", refund.amount, refund.order_id))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let node = Node::builder().config_text(CONFIG).tool_fn("refund", "Refund an order.", refund_order).start().await?;
    let client = node.create_owner_client()?;
    let task = client.submit_prompt("Refund 20 EUR for order 7.").await?;

    // A write needs approval by default.
    while let Some(review) = client.wait_for_review(task.id).await? {
        assert_eq!(review.kind, ReviewKind::Approval, "`refund_order` never has an unknown outcome");
        println!("Approve {} {}? [y/N]", review.tool, review.input);
        let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?.transpose()?;
        let verdict = if answer.as_deref() == Some("y") { Verdict::Approve } else { Verdict::Reject };
        client.decide_review(review.id, verdict).await?;
    }
    let task = client.get_task(task.id).await?;
    println!("{}: {}", task.state, task.answer.or(task.detail).unwrap_or_default());
    node.stop_services().await;
    Ok(())
}
