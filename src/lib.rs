//! Turno as a library: run a node inside your program, with tools written in Rust.
//!
//! A custom tool gets the same input validation, rules, approvals, limits, redaction and audit log as a built-in one.
//! Its policy is the `[tools.NAME]` table of the configuration. Without one, it is a write that needs approval.
//!
//! ```no_run
//! use turno::{Node, ToolError};
//!
//! #[derive(serde::Deserialize, schemars::JsonSchema)]
//! struct Order {
//!     id: u64,
//! }
//!
//! async fn get_status(order: Order) -> Result<String, ToolError> {
//!     Ok(format!("Order {} has shipped.", order.id))
//! }
//!
//! # async fn run_example() -> Result<(), Box<dyn std::error::Error>> {
//! let node = Node::builder()
//!     .config_text("agents.support.tools = ['get_status']\ntools.get_status.effect = 'read'")
//!     .tool_fn("get_status", "Get the status of an order.", get_status)
//!     .start()
//!     .await?;
//! let client = node.create_owner_client()?;
//! let task = client.submit_prompt("Where is order 7?").await?;
//! println!("{:?}", client.wait_for_task(task.id).await?.answer);
//! node.stop_services().await;
//! # Ok(())
//! # }
//! ```
//!
//! Start with [`NodeBuilder`]. Implement [`Tool`] for a tool that needs secrets or the idempotency key, and
//! [`providers::ModelProvider`] to replace the model's API client.

pub mod node;

pub use async_trait::async_trait;
pub use node::{ClientError, Node, NodeBuilder, NodeClient, NodeError, NodeOptions, define_tool};
pub use secrecy::{ExposeSecret, SecretString};
pub use turno_config::{Config, ConfigError};
pub use turno_types::json::Json;
pub use turno_types::tool::{Effect, Image, RetryAfter, ToolDefinition, ToolError, ToolErrorKind};
pub use turno_types::{api, id, money};
pub use turno_worker::providers;
pub use turno_worker::tools::{CallContext, RawOutput, Tool};
