//! The traits that built-in and custom tools share.

use super::call::CallContext;
use super::output::RawOutput;
use super::secrets::SecretRegistry;
use async_trait::async_trait;
use turno_config::ToolConfig;
use turno_types::tool::ToolError;

/// An action that the model can call.
///
/// An implementation only performs the action. Before it runs, the input is validated against the schema, the rules,
/// approvals and limits have admitted the call, and its start is in the journal. Afterwards the `result` rule,
/// redaction and `max_output` are applied to what it returns.
#[async_trait]
pub trait Tool: Send + Sync {
    /// Performs `call` at most once; retries are the caller's responsibility.
    ///
    /// The `kind` of an error must state what is known of the effect, since it decides whether the call is retried,
    /// reported to the model, or resolved by a person. Return `Unknown` if the effect may have happened.
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError>;
}

/// A [`Tool`] in the registry, with the health check that `turno check` runs.
#[async_trait]
pub trait RegisteredTool: Tool {
    /// Tests the tool without side effects, and describes the result. Returns `None` if there is nothing to test.
    async fn check_health(&self, _config: &ToolConfig, _secrets: &SecretRegistry) -> Option<Result<String, ToolError>> {
        None
    }
}
