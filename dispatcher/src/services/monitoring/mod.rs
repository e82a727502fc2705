//! Reports the cluster's health, limit usage and metrics. The cost of each report is independent of the number of tasks.

mod gauges;
mod health;

pub use gauges::Gauge;
pub use health::{ComponentHealth, HealthStatus};

use super::{Permission, Result};
use crate::auth::Caller;
use crate::availability::Availability;
use crate::consumers::ConsumerContext;
use crate::scheduler::unreadable::CorruptionScanner;
use std::sync::Arc;
use turno_config::Config;
use turno_core::repository::Repository;
use turno_core::time_series::{Period, Resolution};

#[derive(Clone)]
pub struct MonitoringService {
    pub(crate) config: Arc<Config>,
    pub(crate) repository: Arc<Repository>,
    pub(crate) availability: Arc<Availability>,
    pub(crate) corruption_scanner: CorruptionScanner,
    pub(crate) consumers: Arc<ConsumerContext>,
}

impl MonitoringService {
    /// In Prometheus's text format.
    pub async fn get_metrics(&self, caller: &Caller) -> Result<String> {
        caller.require_permission(Permission::ViewAll)?;
        Ok(crate::metrics::collect_metrics(&self.config, &self.repository, &self.consumers).await?)
    }

    /// See [`Repository::read_periods`].
    pub async fn get_time_series(
        &self,
        caller: &Caller,
        resolution: Resolution,
        slots_per_period: i64,
        period_count: i64,
    ) -> Result<Vec<Period>> {
        caller.require_permission(Permission::ViewAll)?;
        Ok(self.repository.read_periods(resolution, slots_per_period, period_count).await?)
    }
}
