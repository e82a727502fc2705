//! The operations that users can perform, one service for each resource. Every transport calls these services, and only
//! they check permissions.

mod archived;
mod audit;
mod backups;
mod batches;
mod cluster;
mod history;
mod long_job;
mod lookup;
mod monitoring;
mod permissions;
mod reviews;
mod search;
mod submission;
mod tasks;
mod unreadable;
mod validation;

pub use crate::error::{Result, ServiceError};
pub use audit::AuditService;
pub use backups::{BackupDownload, BackupService};
pub use batches::{BatchService, SubmitBatchResponse};
pub use cluster::ClusterService;
pub use history::{HistoryStep, ReviewDecision, TaskHistory};
pub use monitoring::{ComponentHealth, Gauge, HealthStatus, MonitoringService};
pub use permissions::Permission;
pub use reviews::{ReviewDetails, ReviewResolution, ReviewService, ReviewState, limit_page_bytes};
pub use search::{ReviewMatch, SearchResults, SearchService, UnsuccessfulCalls};
pub use submission::RequestContext;
pub use tasks::TaskService;

/// Ends with an error if the file cannot be finished, so that a partial file is never taken for a complete one.
pub type ByteStream = futures_util::stream::BoxStream<'static, Result<bytes::Bytes>>;
