//! API types of a task's event stream.

use super::Task;
use crate::json::Json;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What `GET /v1/tasks/ID/events` sends. The variant, in lower case, is the name of the server-sent event, and its
/// field is the data. The stream ends after a `task` in a final state.
#[derive(Clone, Debug)]
pub enum TaskUpdate {
    /// An entry of the journal. Its `seq` is the id of the server-sent event.
    Journal(JournalEntry),
    /// Text that the model is writing. Some may be missed; the whole turn follows in `task`.
    Text(LiveText),
    /// The task's state after the entries sent so far.
    Task(Box<Task>),
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JournalEntry {
    pub seq: u32,
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub kind: String,
    pub actor: String,
    /// Null once erased.
    #[schema(value_type = Value, required = false)]
    pub content: Option<Json>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct LiveText {
    /// The index that this turn will have in the task's `turns`.
    pub turn: usize,
    /// How many bytes of the turn's text come before these.
    pub offset: usize,
    pub text: String,
}
