//! Adapters for the tools that an embedding program implements.

use super::call::CallContext;
use super::output::RawOutput;
use super::tool::{RegisteredTool, Tool};
use async_trait::async_trait;
use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use turno_types::tool::{ToolError, ToolErrorKind};

/// Enforces the timeout on a custom tool, and contains its panics. In both cases the outcome is unknown.
pub struct CustomTool(pub Arc<dyn Tool>);

#[async_trait]
impl Tool for CustomTool {
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        let execution = AssertUnwindSafe(async { self.0.execute_call(call).await }).catch_unwind();
        let convert_panic = |_| Err(ToolErrorKind::Unknown.with_message("the tool panicked"));
        call.await_after_send(async { execution.await.unwrap_or_else(convert_panic) }).await
    }
}

impl RegisteredTool for CustomTool {}

/// A [`Tool`] that calls an async function with a typed input. A string output is returned as text, any other as JSON.
pub struct FunctionTool<Function, Input> {
    function: Function,
    input_type: PhantomData<fn(Input)>,
}

impl<Function, Input> FunctionTool<Function, Input> {
    pub fn new(function: Function) -> Self {
        Self { function, input_type: PhantomData }
    }
}

#[async_trait]
impl<Function, Input, Execution, Output> Tool for FunctionTool<Function, Input>
where
    Function: Fn(Input) -> Execution + Send + Sync,
    Input: DeserializeOwned + Send,
    Execution: Future<Output = Result<Output, ToolError>> + Send,
    Output: Serialize,
{
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        let input = call.parse_input()?;
        let output = (self.function)(input).await?;
        let json = serde_json::to_string(&output).map_err(|error| {
            ToolErrorKind::Failed.with_message(format!("the tool ran, but its output is not serializable: {error}"))
        })?;
        Ok(serde_json::from_str::<String>(&json).unwrap_or(json).into())
    }
}
