//! The error of a service, and its representation as an API problem.

use crate::files::import::ImportError;
use turno_store::StoreError;
use turno_store::queue::QueueError;
use turno_types::api::{Decided, Problem, ProblemCode, Verdict};
use turno_types::id::ReviewId;

/// Each variant corresponds to one [`ProblemCode`], which documents its meaning.
#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    #[error("{0}")]
    InvalidRequest(String),
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    TaskArchived(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    ReviewClosed(String),
    #[error("{0}")]
    AlreadyApproved(String),
    #[error(
        "{resource} has changed since it was read (version {version}, `if_version` {expected_version}); check its current state"
    )]
    VersionMismatch { resource: String, version: u32, expected_version: u32 },
    #[error("{0}")]
    BatchAlreadySubmitted(String),
    #[error("{0}")]
    KeyConflict(String),
    #[error("{0}")]
    SubmissionInProgress(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

pub type Result<T> = std::result::Result<T, ServiceError>;

impl ServiceError {
    pub(crate) fn from_temp_file_error(error: std::io::Error) -> Self {
        Self::Unavailable(format!("cannot use a temporary file: {error}; check TMPDIR"))
    }

    pub fn get_code(&self) -> ProblemCode {
        match self {
            Self::InvalidRequest(_) => ProblemCode::InvalidRequest,
            Self::Unauthenticated(_) => ProblemCode::Unauthenticated,
            Self::Forbidden(_) => ProblemCode::Forbidden,
            Self::NotFound(_) => ProblemCode::NotFound,
            Self::TaskArchived(_) => ProblemCode::TaskArchived,
            Self::Conflict(_) => ProblemCode::Conflict,
            Self::ReviewClosed(_) => ProblemCode::ReviewClosed,
            Self::AlreadyApproved(_) => ProblemCode::AlreadyApproved,
            Self::VersionMismatch { .. } => ProblemCode::VersionMismatch,
            Self::BatchAlreadySubmitted(_) => ProblemCode::BatchAlreadySubmitted,
            Self::KeyConflict(_) => ProblemCode::KeyConflict,
            Self::SubmissionInProgress(_) => ProblemCode::SubmissionInProgress,
            Self::TooLarge(_) => ProblemCode::TooLarge,
            Self::Unavailable(_) => ProblemCode::Unavailable,
            Self::Internal(_) => ProblemCode::Internal,
        }
    }

    pub fn to_problem(&self) -> Problem {
        Problem::new(self.get_code(), self.to_string())
    }

    /// Returns the result of a failed decision, for bulk requests and AMQP replies, which have no status of their own.
    pub(crate) fn to_failed_decision(&self, id: ReviewId, verdict: Verdict) -> Decided {
        Decided { id, verdict, open: None, problem: Some(self.to_problem()) }
    }
}

impl From<StoreError> for ServiceError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Corrupt(_) => Self::Internal(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<QueueError> for ServiceError {
    fn from(error: QueueError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<ImportError> for ServiceError {
    fn from(error: ImportError) -> Self {
        match error {
            ImportError::InvalidInput(message) => Self::InvalidRequest(message),
            ImportError::TooLarge(message) => Self::TooLarge(message),
            ImportError::Io(_) => Self::Unavailable(error.to_string()),
        }
    }
}
