//! The health of the model, the tools, the store, the broker and the feed consumers.

use super::MonitoringService;
use crate::auth::Caller;
use crate::consumers;
use crate::services::unreadable::describe_unreadable;
use crate::services::{Permission, Result};
use jiff::SignedDuration;
use turno_core::error_rate::{AttemptCounts, ErrorRate, SHORT_WINDOW_MINUTES};
use turno_types::api::{Reason, SuspensionView};

/// The percentages of failed attempts from which the model or a tool is degraded, and failing.
const DEGRADED_PERCENT: i64 = 10;
const FAILING_PERCENT: i64 = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum HealthStatus {
    Ok,
    /// There was no recent attempt, so nothing is known.
    Idle,
    Paused,
    Degraded,
    Failing,
}

pub struct ComponentHealth {
    pub component: String,
    /// Whether `component` is the name of a tool.
    pub is_tool: bool,
    pub status: HealthStatus,
    pub detail: String,
}

impl ComponentHealth {
    pub const TRACE_EXPORT: &str = "Trace export";

    fn from_check(component: &str, description: &str, error: Option<String>) -> Self {
        let status = if error.is_some() { HealthStatus::Failing } else { HealthStatus::Ok };
        Self {
            component: component.into(),
            is_tool: false,
            status,
            detail: error.unwrap_or_else(|| description.into()),
        }
    }

    /// The status follows the short window, or the long one if the short one is empty.
    fn from_error_rate(component: &str, noun: &str, rate: ErrorRate) -> Self {
        let describe = |counts: AttemptCounts| {
            let plural = if counts.total == 1 { "" } else { "s" };
            format!("{} of {} {noun}{plural} failed", counts.failed, counts.total)
        };
        let ErrorRate { short_window, long_window } = rate;
        let latest = if short_window.total > 0 { short_window } else { long_window };
        let status = match (100 * latest.failed).checked_div(latest.total) {
            None => HealthStatus::Idle,
            Some(FAILING_PERCENT..) => HealthStatus::Failing,
            Some(DEGRADED_PERCENT..) => HealthStatus::Degraded,
            Some(_) => HealthStatus::Ok,
        };
        let detail = if long_window.total == 0 {
            format!("No {noun}s in the last hour")
        } else if latest == long_window {
            format!("{} in the last hour", describe(long_window))
        } else {
            let AttemptCounts { failed, total } = long_window;
            let recent = describe(short_window);
            format!("{recent} in the last {SHORT_WINDOW_MINUTES} minutes, {failed} of {total} in the last hour")
        };
        Self { component: component.into(), is_tool: false, status, detail }
    }

    /// A pause or an outage overrides the error rate.
    fn apply_suspension(&mut self, suspension: &SuspensionView) {
        if suspension.reason != Reason::Paused {
            self.status = HealthStatus::Failing;
            self.detail = format!("Outage: {}. {}", suspension.detail, self.detail);
        } else if self.status != HealthStatus::Failing {
            self.status = HealthStatus::Paused;
        }
    }
}

impl MonitoringService {
    pub async fn check_health(&self, caller: &Caller) -> Result<Vec<ComponentHealth>> {
        caller.require_permission(Permission::ViewAll)?;
        let mut rows = self.check_model_and_tools().await?;
        let is_cluster = self.config.backend.cluster.is_some();
        let store_error = self.repository.check_health().await.err().map(|error| error.to_string());
        rows.push(ComponentHealth::from_check("Store", if is_cluster { "Redis" } else { "SQLite" }, store_error));
        let broker_error = self.availability.get_broker_health().err().map(|error| error.to_string());
        rows.push(ComponentHealth::from_check(
            "Broker",
            if is_cluster { "RabbitMQ" } else { "In this process" },
            broker_error,
        ));
        if let Some(error) = describe_unreadable(&self.corruption_scanner, &self.repository, caller).await? {
            rows.push(ComponentHealth::from_check("Journals", "", Some(error)));
        }
        for consumer in consumers::list_consumer_statuses(&self.consumers).await? {
            let lag = format!("{:#} behind", SignedDuration::from_secs(consumer.lag.as_secs() as i64));
            let error =
                consumer.last_error.filter(|_| consumer.is_stalled).map(|last| format!("{lag}: {}", last.message));
            let name = if consumer.name == "spans" { ComponentHealth::TRACE_EXPORT } else { &consumer.name };
            rows.push(ComponentHealth::from_check(
                name,
                if consumer.lag.as_secs() < 2 { "Up to date" } else { &lag },
                error,
            ));
        }
        Ok(rows)
    }

    /// Returns a row for the model, and one for each tool that was called recently or is suspended.
    async fn check_model_and_tools(&self) -> Result<Vec<ComponentHealth>> {
        let mut rates = self.repository.read_error_rates().await?;
        let suspensions = self.repository.list_suspensions().await?;
        let mut model = ComponentHealth::from_error_rate("Model", "request", rates.model);
        for suspension in &suspensions {
            if suspension.reason == Reason::Model {
                model.apply_suspension(suspension);
            } else if let Some(tool) = &suspension.tool {
                rates.tools.entry(tool.clone()).or_default();
            }
        }
        let mut rows = vec![model];
        if rates.tools.is_empty() {
            rows.push(ComponentHealth::from_error_rate("Tools", "call", ErrorRate::default()));
        }
        for (tool, rate) in rates.tools {
            let mut row = ComponentHealth { is_tool: true, ..ComponentHealth::from_error_rate(&tool, "attempt", rate) };
            for suspension in suspensions.iter().filter(|suspension| suspension.tool.as_ref() == Some(&tool)) {
                row.apply_suspension(suspension);
            }
            rows.push(row);
        }
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_follows_the_latest_window_that_has_attempts() {
        let get_status = |short: [i64; 2], long: [i64; 2]| {
            let [short_window, long_window] = [short, long].map(|[failed, total]| AttemptCounts { failed, total });
            ComponentHealth::from_error_rate("Model", "request", ErrorRate { short_window, long_window }).status
        };
        assert_eq!(get_status([0, 0], [0, 0]), HealthStatus::Idle);
        assert_eq!(get_status([0, 0], [1, 1]), HealthStatus::Failing);
        assert_eq!(get_status([5, 10], [5, 1000]), HealthStatus::Failing);
        assert_eq!(get_status([1, 10], [1, 10]), HealthStatus::Degraded);
        assert_eq!(get_status([0, 3], [20, 23]), HealthStatus::Ok);
    }
}
