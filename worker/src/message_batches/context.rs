//! The dependencies of the coordinator and its pollers.

use crate::providers::ModelProvider;
use crate::providers::batches::MessageBatchClient;
use crate::resilience::circuit_breaker::OutageDetector;
use std::sync::Arc;
use std::time::Duration;
use turno_config::Config;
use turno_core::error_rate::AttemptBuffer;
use turno_core::repository::Repository;

pub struct MessageBatchContext {
    pub worker_name: String,
    pub config: Arc<Config>,
    pub repository: Arc<Repository>,
    pub provider: Arc<dyn ModelProvider>,
    pub outages: Arc<OutageDetector>,
    pub attempts: Arc<AttemptBuffer>,
}

impl MessageBatchContext {
    pub(super) fn get_client(&self) -> MessageBatchClient<'_> {
        self.provider.get_batch_client().expect("the coordinator runs only if the provider has a batch client")
    }

    pub(super) fn get_lease(&self) -> Duration {
        self.config.worker.lease
    }
}
