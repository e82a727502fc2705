//! The errors of a store, and the timeout of its calls.

use std::path::PathBuf;
use std::time::Duration;

/// A call that takes longer fails with [`StoreError::Unavailable`].
pub const STORE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// May be transient. A commit that fails with this error may have been applied, or may still be.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The store's settings, format or credentials prevent its use. The message includes the fix.
    #[error("{0}")]
    Incompatible(String),
    #[error("the store contains unreadable data: {0}")]
    Corrupt(String),
    #[error("another process is using {0}; stop it, or choose another `data_dir`")]
    Locked(PathBuf),
}

pub type Result<T> = std::result::Result<T, StoreError>;

pub async fn run_with_timeout<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let to_timeout_error = |_| Err(StoreError::Unavailable(format!("no answer within {STORE_TIMEOUT:?}")));
    tokio::time::timeout(STORE_TIMEOUT, call).await.unwrap_or_else(to_timeout_error)
}
