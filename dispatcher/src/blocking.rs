//! Runs CPU-bound work and file I/O off the async runtime.

use crate::error::{Result, ServiceError};

/// Runs `work` on the blocking thread pool. A panic becomes [`ServiceError::Internal`].
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ServiceError::Internal(error.to_string()))
}
