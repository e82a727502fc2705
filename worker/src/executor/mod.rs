//! Claims tasks and performs the steps that the planner chooses.

mod claim;
mod model_request;
mod snapshots;
mod task_executor;
mod tool_call;

pub use claim::ClaimLoop;
pub use model_request::ModelRequester;
pub use snapshots::SnapshotCache;
pub use task_executor::ExecutorContext;
pub use tool_call::ToolCaller;
