//! The errors of commands, and their exit statuses.

use crate::node::NodeError;
use std::fmt::Display;
use std::path::Path;
use turno_config::ConfigError;
use turno_types::api::Problem;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitReason {
    Success = 0,
    /// A task, a batch or a check failed.
    Failed = 1,
    /// Bad usage, configuration or input.
    Usage = 2,
    /// Left waiting for a person.
    Waiting = 3,
    /// A service is unavailable.
    Unavailable = 4,
    Interrupted = 130,
}

#[derive(Debug)]
pub struct CliError {
    pub exit_reason: ExitReason,
    /// Empty if there is nothing to print.
    pub message: String,
}

pub type Result<T = ()> = std::result::Result<T, CliError>;

impl CliError {
    pub fn new(exit_reason: ExitReason, message: impl Display) -> Self {
        Self { exit_reason, message: message.to_string() }
    }

    pub fn without_message(exit_reason: ExitReason) -> Self {
        Self::new(exit_reason, "")
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(ExitReason::Failed, message)
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(ExitReason::Usage, message)
    }

    pub fn waiting(message: impl Display) -> Self {
        Self::new(ExitReason::Waiting, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(ExitReason::Unavailable, message)
    }

    /// For `map_err`: "cannot VERB PATH: CAUSE".
    pub fn map_file_error<E: Display>(verb: &str, path: &Path) -> impl FnOnce(E) -> Self {
        move |error| Self::usage(format!("cannot {verb} {}: {error}", path.display()))
    }
}

impl From<ConfigError> for CliError {
    fn from(error: ConfigError) -> Self {
        Self::usage(error)
    }
}

impl From<NodeError> for CliError {
    fn from(error: NodeError) -> Self {
        Self::new(
            if matches!(error, NodeError::Unavailable(_)) { ExitReason::Unavailable } else { ExitReason::Usage },
            error,
        )
    }
}

impl From<Problem> for CliError {
    fn from(problem: Problem) -> Self {
        match problem.status {
            401 => Self::usage("the server does not accept this token; set TURNO_TOKEN to one of its users' tokens"),
            500 => Self::failed(problem.detail),
            429 | 501.. => Self::unavailable(problem.detail),
            _ => Self::usage(problem.detail),
        }
    }
}
