//! API types of a task's conversation.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

define_enum! {
    pub enum Role { User, Assistant }
}

/// The prompt, a reply, or an answer with which the task completed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Message {
    pub role: Role,
    #[schema(value_type = String)]
    pub text: std::sync::Arc<str>,
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
}
