//! The error of one attempt to poll a Message Batch.

use crate::providers::ProviderError;
use turno_store::StoreError;

/// Polling is idempotent, so the next attempt starts from the beginning.
#[derive(Debug, thiserror::Error)]
pub enum PollError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Provider(#[from] ProviderError),
}
