//! API types of batches.

use super::{Outcome, Reason, State};
use crate::id::{BatchId, TaskId};
use crate::json::Json;
use crate::money::{Usage, Usd};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::{IntoParams, ToSchema};

define_enum! {
    /// `held` means that the rows allowed by `limit` have ended, and the rest await `resume`. `out_of_budget` means
    /// that its tasks wait for the budget in `exhausted_budget`.
    pub enum BatchState { Running, Paused, Held, OutOfBudget, Finished, Cancelled }
}

define_enum! {
    /// `batch` is the batch's own `budget`, and `daily` is its agent's `daily_budget`.
    pub enum BudgetKind { Batch, Daily }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ExhaustedBudget {
    pub kind: BudgetKind,
    pub amount: Usd,
}

/// A row that did not become a task, because its key or its content was submitted before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SkippedRow {
    /// Its number in the file, as a spreadsheet shows it.
    pub row: u32,
    /// The earlier task. Null if the caller may not see it, or if it does not exist yet, as in a preview.
    pub task: Option<TaskId>,
    /// The earlier row of the same file that it repeats.
    pub duplicate_of_row: Option<u32>,
}

define_enum! {
    pub enum Format { Csv, Jsonl, Xlsx }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub prompt: Option<String>,
    #[schema(value_type = Option<Object>)]
    pub fields: Option<Json>,
    pub key: Option<String>,
}

/// The body of `POST /v1/batches`, or, without `tasks`, the query of an upload.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct NewBatch {
    /// May be left out when there is one agent.
    pub agent: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[param(ignore)]
    pub tasks: Vec<Row>,
    /// The name of the uploaded file.
    pub filename: Option<String>,
    /// The column that holds each row's key. Rows whose key is known are skipped.
    pub key_column: Option<String>,
    pub name: Option<String>,
    /// Overrides the agent's model.
    pub model: Option<String>,
    /// An idempotency key. Repeating the request with the same key gives the first one's batch, even with `again`.
    pub key: Option<String>,
    /// Runs rows even if their content was submitted before. Rows whose key is known are still skipped.
    pub again: bool,
    /// Runs this many rows and holds the rest until `resume`.
    #[param(minimum = 1)]
    #[schema(minimum = 1)]
    pub limit: Option<u32>,
    /// The batch's scheduling weight relative to other batches, from 1 (the default) to 1000.
    #[param(minimum = 1, maximum = 1000)]
    #[schema(minimum = 1, maximum = 1000)]
    pub priority: Option<u32>,
    pub budget: Option<Usd>,
    /// Runs the reads, and records each write as `skipped`.
    pub dry_run: bool,
    /// Sends model turns through the Message Batches API.
    pub economy: bool,
    /// Returns a `Preview` and submits nothing.
    pub preview: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    pub agent: String,
    pub model: String,
    /// The number of tasks, which excludes skipped rows.
    pub total: u32,
    /// The number of rows that would be skipped.
    #[serde(default)]
    pub skipped: u32,
    /// The first 100 of them.
    #[serde(default)]
    pub skipped_rows: Vec<SkippedRow>,
    /// The batch that exactly these rows made before, which submitting them would return.
    pub existing_batch: Option<BatchId>,
    pub columns: Vec<String>,
    /// The prompts of the first few rows.
    pub prompts: Vec<String>,
    /// The row number of each of `prompts`.
    #[serde(default)]
    pub prompt_rows: Vec<u32>,
    /// Null when the model has no known price.
    pub estimate: Option<Usd>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Batch {
    pub id: BatchId,
    pub name: String,
    pub agent: String,
    pub model: Option<String>,
    pub submitter: String,
    pub state: BatchState,
    /// The number of commands applied to it. Pass it as `if_version` to act only on the state that you read.
    #[serde(default)]
    pub version: u32,
    pub total: u32,
    /// The number of rows that were skipped because their key or their content was submitted before.
    pub skipped: u32,
    /// The first 100 of them, except in lists and webhooks. `/v1/batches/ID/skipped` has them all.
    #[serde(default)]
    pub skipped_rows: Vec<SkippedRow>,
    /// True in the reply to a submission that had been made before.
    pub existing: bool,
    pub counts: BTreeMap<State, u32>,
    /// The waiting and the failed tasks, counted by reason.
    pub reasons: BTreeMap<Reason, u32>,
    /// The calls that ended without success, counted by outcome. A task can complete in spite of one.
    pub unsuccessful_calls: BTreeMap<Outcome, u32>,
    pub usage: Usage,
    pub cost: Usd,
    pub budget: Option<Usd>,
    /// The budget that its tasks wait for, when no request in flight can release any of it.
    pub exhausted_budget: Option<ExhaustedBudget>,
    pub limit: Option<u32>,
    /// The number of tasks that lifting `limit` would start.
    #[serde(default)]
    pub held: u32,
    pub priority: u32,
    pub dry_run: bool,
    pub economy: bool,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

impl Batch {
    /// Returns the number of calls that did not succeed, other than those that were skipped or cancelled.
    pub fn count_failed_calls(&self) -> u32 {
        let calls = self.unsuccessful_calls.iter();
        calls
            .filter(|(outcome, _)| !matches!(outcome, Outcome::Skipped | Outcome::Cancelled))
            .map(|(_, count)| count)
            .sum()
    }
}
