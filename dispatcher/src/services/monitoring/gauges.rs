//! Reports the usage of rate limits, concurrency limits and daily budgets.

use super::MonitoringService;
use crate::auth::Caller;
use crate::services::{Permission, Result};
use turno_core::keys;
use turno_core::wait_queue::{WaitQueue, WaitQueueKind};
use turno_store::IndexRange;
use turno_types::api::Reason;
use turno_types::money::Usd;

/// A rate limit, a tool's `max_concurrent` or an agent's daily budget.
pub struct Gauge {
    pub label: String,
    /// In calls, dollars or the limit's own unit. `None` where each value of `by` has an allowance of its own.
    pub used: Option<f64>,
    pub capacity: f64,
    /// Counted up to [`Gauge::MAX_WAITER_COUNT`].
    pub waiter_count: usize,
    pub reason: Reason,
}

impl Gauge {
    pub const MAX_WAITER_COUNT: usize = 500;
}

impl MonitoringService {
    pub async fn list_gauges(&self, caller: &Caller) -> Result<Vec<Gauge>> {
        caller.require_permission(Permission::ViewAll)?;
        let mut gauges = Vec::new();
        let mut meters = Vec::new();
        let mut scans = Vec::new();
        let mut add_gauge = |queue: WaitQueue, label: String, allowance: i64, unit: f64, is_keyed: bool| {
            let waiters = match is_keyed {
                true => IndexRange::from_prefix(keys::WAITING, format!("{queue}/").as_bytes()),
                false => queue.get_waiter_range(),
            };
            scans.push(waiters.scan_first(Gauge::MAX_WAITER_COUNT));
            meters.push(queue.to_string());
            gauges.push((label, allowance, unit, is_keyed, queue.get_wait_reason()));
        };
        for limit in self.config.iter_limits() {
            let unit = if limit.of.is_some() { 1e6 } else { 1.0 };
            add_gauge(
                WaitQueueKind::RateLimit.to_queue(&limit.name),
                limit.label.clone(),
                limit.capacity,
                unit,
                limit.by.is_some(),
            );
        }
        for (name, maximum) in self.config.tools.iter().filter_map(|(name, tool)| Some((name, tool.max_concurrent?))) {
            add_gauge(
                WaitQueueKind::Concurrency.to_queue(name),
                format!("{maximum} at a time on {name}"),
                maximum.into(),
                1.0,
                false,
            );
        }
        for (name, Usd(maximum)) in
            self.config.agents.iter().filter_map(|(name, agent)| Some((name, agent.daily_budget?)))
        {
            add_gauge(
                WaitQueueKind::DailyBudget.to_queue(name),
                format!("{} per 24h for {name}", Usd(maximum)),
                maximum,
                1e9,
                false,
            );
        }
        let (meters, waiter_lists) =
            tokio::try_join!(self.repository.store.read_meters(&meters), self.repository.store.scan_indexes(&scans))?;
        let readings = gauges.into_iter().zip(meters).zip(waiter_lists);
        let gauges = readings.map(|(((label, allowance, unit, is_keyed, reason), meter), queue)| Gauge {
            label,
            used: (!is_keyed).then_some(meter.used as f64 / unit),
            capacity: allowance as f64 / unit,
            waiter_count: queue.len(),
            reason,
        });
        Ok(gauges.collect())
    }
}
