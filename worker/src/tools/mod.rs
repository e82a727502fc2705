//! Executes the calls that the policy has authorized. It makes no policy decision, and reports what is known of each
//! outcome.

mod builtin;
mod call;
mod custom;
mod descriptor_budget;
mod disk;
mod error;
mod output;
mod output_budget;
mod pending_connections;
mod process;
mod registry;
pub(crate) mod secrets;
mod tool;
mod watchdog;

pub use call::CallContext;
pub use custom::FunctionTool;
pub use output::RawOutput;
pub use registry::{CustomTools, ToolRegistry};
pub use tool::Tool;

use async_trait::async_trait;
use std::time::Duration;
use tokio::time::Instant;
use turno_config::rules::Scope;
use turno_types::tool::{Effect, ToolDefinition, ToolError, ToolOutput};

#[async_trait]
pub trait ToolExecutor: Send + Sync {
    /// Returns the definitions of the tools in `names`, with each `SERVER/*` expanded.
    async fn list_definitions(&self, names: &[String]) -> Result<Vec<ToolDefinition>, ListToolsError>;

    /// Sends the call at most once, and waits for the receiver no longer than its timeout.
    async fn call_tool(&self, call: Invocation) -> Result<ToolOutput, ToolError>;
}

/// An MCP server failed to list its tools.
#[derive(Debug, thiserror::Error)]
#[error("the MCP server {server} did not list its tools: {message}")]
pub struct ListToolsError {
    pub server: String,
    pub message: String,
}

pub struct Invocation {
    /// The name that the model knows.
    pub tool: String,
    pub effect: Effect,
    /// `scope.input` is the input to execute, and `scope.call` is the idempotency key.
    pub scope: Scope,
    pub traceparent: String,
    pub timeout: Duration,
    /// A call that cannot be sent by this time fails as `NotSent`. Rate limit charges, and the earliest time at which
    /// an in-doubt write may be resolved, both depend on this.
    pub send_deadline: Option<Instant>,
}
