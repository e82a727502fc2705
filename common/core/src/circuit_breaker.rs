//! The cluster-wide state of each tool's and model's circuit breaker.
//!
//! It is operational state that may change every second, so it is stored in one key and not in a journal.

use crate::wait_queue::{WaitQueue, WaitQueueKind};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use turno_types::api;
use turno_types::time::Time;

/// The breakers that are not closed, by the wait queue of their tool or model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CircuitBreakers(pub BTreeMap<WaitQueue, CircuitBreaker>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CircuitBreaker {
    pub opened_at: Time,
    /// Contains no text from the tool or the model, because erasure does not reach it.
    pub detail: String,
    /// Whether a failed probe becomes an in-doubt write.
    pub has_unsafe_probes: bool,
    /// No task was waiting when a probe was due. Calls may start; the next result closes or reopens the breaker.
    pub is_half_open: bool,
}

impl CircuitBreakers {
    pub fn get_open(&self, queue: &WaitQueue) -> Option<&CircuitBreaker> {
        self.0.get(queue).filter(|breaker| !breaker.is_half_open)
    }

    pub fn list_open(&self) -> impl Iterator<Item = (&WaitQueue, &CircuitBreaker)> {
        self.0.iter().filter(|(_, breaker)| !breaker.is_half_open)
    }

    pub fn to_view(&self) -> Vec<api::SuspensionView> {
        let to_view = |(queue, breaker): (&WaitQueue, &CircuitBreaker)| api::SuspensionView {
            reason: queue.get_wait_reason(),
            tool: (queue.kind == WaitQueueKind::ToolOutage).then(|| queue.resource.clone()),
            detail: breaker.detail.clone(),
            since: breaker.opened_at.to_timestamp(),
        };
        self.list_open().map(to_view).collect()
    }
}

impl CircuitBreaker {
    /// Returns when the next probe is due, given the time of the previous one.
    ///
    /// A failed unsafe probe costs a manual decision, so their interval doubles: 4 probes in the first minute, and 10
    /// in the first hour.
    pub fn get_next_probe_time(&self, last_probe_at: Option<Time>) -> Time {
        let previous = last_probe_at.map_or(self.opened_at, |time| time.max(self.opened_at));
        let age = previous.duration_since(self.opened_at);
        let interval = match self.has_unsafe_probes {
            true => age.clamp(Duration::from_secs(4), Duration::from_mins(30)),
            false => (age / 10).clamp(Duration::from_secs(1), Duration::from_secs(8)),
        };
        previous + interval
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_probes(has_unsafe_probes: bool, outage: Duration) -> usize {
        let breaker =
            CircuitBreaker { opened_at: Time(0), detail: String::new(), has_unsafe_probes, is_half_open: false };
        let first = breaker.get_next_probe_time(None);
        let times = std::iter::successors(Some(first), |time| Some(breaker.get_next_probe_time(Some(*time))));
        times.take_while(|time| time.duration_since(Time(0)) <= outage).count()
    }

    #[test]
    fn unsafe_probes_back_off_exponentially() {
        assert_eq!(count_probes(true, Duration::from_mins(1)), 4);
        assert_eq!(count_probes(true, Duration::from_hours(1)), 10);
        assert_eq!(count_probes(false, Duration::from_secs(10)), 10);
    }
}
