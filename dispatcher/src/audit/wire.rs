//! The request and response types of the audit routes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use turno_types::id::{BatchId, JournalOwner, LogId, TaskId};
use utoipa::{IntoParams, ToSchema};

/// A report lists this many violations, and only counts the rest.
const MAX_LISTED_VIOLATIONS: usize = 1000;

/// An event must meet every condition that is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams, ToSchema)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExportFilter {
    /// At this time or later.
    #[param(value_type = Option<String>, format = DateTime)]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    /// Before this time.
    #[param(value_type = Option<String>, format = DateTime)]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
    pub batch: Option<BatchId>,
    pub task: Option<TaskId>,
    /// Only events of calls to this tool.
    pub tool: Option<String>,
    /// Only events whose actor is this user.
    pub person: Option<String>,
}

/// The result of verifying the store or a file.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct AuditReport {
    /// The number of task, batch and cluster journals.
    pub journals: u64,
    pub events: u64,
    /// When the store's chain of checkpoints began, or when the store was last restored.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub sealed_since: Option<Timestamp>,
    /// The header, if a file was verified.
    pub file: Option<AuditFileHeader>,
    pub fault_count: u64,
    /// The first 1000 integrity violations.
    pub faults: Vec<IntegrityViolation>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditFileHeader {
    pub format: u8,
    /// An archive holds whole tasks that had ended before `filter.until`.
    pub archive: bool,
    pub by: String,
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub filter: ExportFilter,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct IntegrityViolation {
    /// The id of the task or batch, if the violation concerns one.
    pub journal: Option<String>,
    pub problem: String,
}

impl AuditReport {
    pub(super) fn add_violation(&mut self, log: Option<LogId>, problem: impl Into<String>) {
        self.fault_count += 1;
        if self.faults.len() < MAX_LISTED_VIOLATIONS {
            self.faults.push(IntegrityViolation {
                journal: log.map(|log| JournalOwner::from_log_id(log).to_string()),
                problem: problem.into(),
            });
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditKeyResponse {
    /// Ed25519, in hexadecimal.
    pub public_key: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EraseRequest {
    /// Up to 1000.
    pub tasks: Vec<TaskId>,
    /// Remains in the audit log, so it should not identify the customer.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct EraseResponse {
    pub tasks: Vec<TaskId>,
    /// Why the store's files may still hold the text, if they may.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ArchiveRequest {
    #[schema(value_type = String, format = DateTime)]
    pub before: Timestamp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ArchiveResponse {
    /// The path on the dispatcher's machine. Null if there was nothing to archive.
    pub file: Option<String>,
    pub tasks: u64,
    /// The number of eligible tasks that were kept because a feed consumer has yet to read them.
    pub unread: u64,
    /// The number of violations that `audit verify` would report. A task that has one is not archived.
    pub fault_count: u64,
}

/// A header of a backup's response, if the store is corrupt: what the backup leaves out, separated by `, `.
pub const OMITTED_HEADER: &str = "turno-omitted";

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RestoreResponse {
    #[schema(value_type = String, format = DateTime)]
    pub taken_at: Timestamp,
    /// The number of tasks that had not ended when the backup was taken.
    pub open: u64,
    /// The number of writes that may have run after the backup, and are now in doubt.
    pub doubts: u64,
    /// Why everything is paused.
    pub pause: String,
    /// Why the restored checkpoints are not trusted by this dispatcher, if they are not.
    pub problem: Option<String>,
}
