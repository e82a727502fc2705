//! The body of an error response.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Problem details, as in RFC 9457.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub status: u16,
    pub title: String,
    /// A description for users. Its wording may change between releases.
    pub detail: String,
    // Release 0.1.0 sends no code.
    #[serde(default)]
    #[schema(inline, required)]
    pub code: ProblemCode,
}

/// The cause of a problem. Codes are stable, and later releases may add more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProblemCode {
    /// The request is malformed, or one of its values is invalid.
    InvalidRequest,
    /// The credentials are missing or invalid.
    Unauthenticated,
    /// The caller lacks a required role.
    Forbidden,
    /// The resource does not exist, or the caller may not view it.
    NotFound,
    /// The task has been moved to an archive file.
    TaskArchived,
    /// The route does not support the HTTP method.
    MethodNotAllowed,
    /// The resource's current state does not allow the request, and no more specific code applies.
    Conflict,
    /// The review was already decided, or was edited, cancelled or has expired.
    ReviewClosed,
    /// The caller has already approved the call, which needs another approver.
    AlreadyApproved,
    /// `if_version` differs from the resource's current version.
    VersionMismatch,
    /// The rows belong to an earlier batch, which has other options or another submitter.
    BatchAlreadySubmitted,
    /// The `key` belongs to a task or batch that cannot be returned for this request.
    KeyConflict,
    /// Another batch with keys is still being submitted to the agent. Retry the request.
    SubmissionInProgress,
    /// The request or one of its values exceeds a size limit.
    TooLarge,
    /// An unexpected server error, such as corrupt data in the store.
    Internal,
    /// The store or broker is unavailable, the server is overloaded, or a restore is unfinished. Retry the request.
    Unavailable,
    /// Never sent. A client uses it if the server's code is missing or unrecognized.
    #[default]
    #[serde(other)]
    Unknown,
}

impl Problem {
    /// Derives `status` and `title` from `code`.
    pub fn new(code: ProblemCode, detail: String) -> Self {
        use ProblemCode::*;
        let (status, title) = match code {
            InvalidRequest => (400, "Bad Request"),
            Unauthenticated => (401, "Unauthorized"),
            Forbidden => (403, "Forbidden"),
            NotFound | TaskArchived => (404, "Not Found"),
            MethodNotAllowed => (405, "Method Not Allowed"),
            Conflict
            | ReviewClosed
            | AlreadyApproved
            | VersionMismatch
            | BatchAlreadySubmitted
            | KeyConflict
            | SubmissionInProgress => (409, "Conflict"),
            TooLarge => (413, "Content Too Large"),
            Internal | Unknown => (500, "Internal Server Error"),
            Unavailable => (503, "Service Unavailable"),
        };
        Self { status, title: title.into(), detail, code }
    }
}
