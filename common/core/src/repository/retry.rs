//! Retries of store operations.

use std::time::Duration;
use turno_store::{self as store, StoreError};

/// How often to retry while the store is unavailable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    /// For operations that a client is waiting for.
    Once,
    Forever,
}

/// Delays the retries of a store operation.
pub struct Backoff {
    policy: RetryPolicy,
    failure_count: u32,
}

impl Backoff {
    pub fn new(policy: RetryPolicy) -> Self {
        Self { policy, failure_count: 0 }
    }

    /// Sleeps until the next attempt, or returns `error` if the policy allows no retry.
    pub async fn wait_for_retry(&mut self, error: StoreError) -> store::Result<()> {
        self.failure_count += 1;
        let is_retryable = match (&error, self.policy) {
            // A server that restarts with incompatible settings counts as unavailable until they are fixed.
            (StoreError::Unavailable(_) | StoreError::Incompatible(_), RetryPolicy::Forever) => true,
            (StoreError::Unavailable(_), RetryPolicy::Once) => self.failure_count == 1,
            _ => false,
        };
        if !is_retryable {
            return Err(error);
        }
        tokio::time::sleep(Duration::from_millis(50) * self.failure_count.min(10)).await;
        Ok(())
    }
}
