//! Finished tasks, counted by when they ended, for charts whose cost does not grow with the number of tasks.
//!
//! A task adds to at most four counters, which it shares with the other tasks of its minute and its hour. They are part
//! of its projection, so a retried task counts only at its latest end.

use crate::journal::Projection;
use crate::keys::{self, COST};
use crate::stored::StoredName;
use std::collections::BTreeMap;
use std::time::Duration;
use turno_types::api::State;
use turno_types::money::Usd;
use turno_types::time::Time;

/// The number of slots in a counter group, chosen so that a chart reads few groups and few unused slots.
pub(crate) const SLOTS_IN_GROUP: i64 = 30;

/// The length of a slot, in seconds. Counters are named `SLOT/STATE/BUCKET` and `SLOT/cost`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    Minute = 60,
    Hour = 3600,
}

impl Resolution {
    pub(crate) fn get_slot(self, time: Time) -> i64 {
        time.0 / 1_000_000 / self as i64
    }

    pub(crate) fn format_group(self, number: i64) -> String {
        keys::format_time_series_group(self as i64, number)
    }
}

/// The tasks that ended in one interval.
#[derive(Clone, Debug, Default)]
pub struct Period {
    pub start: Time,
    pub counts: BTreeMap<State, i64>,
    pub cost: Usd,
    /// The latency histogram of completed and failed tasks. Bucket `n` covers 2^n up to 2^(n+1) milliseconds.
    buckets: BTreeMap<u32, u64>,
}

/// `started_at` is the time of the task's latest submission, reply or retry.
pub(crate) fn project_task_end(projection: &mut Projection, state: State, started_at: Time, ended_at: Time, cost: Usd) {
    let bucket = ended_at.duration_since(started_at).as_millis().max(1).ilog2();
    for resolution in [Resolution::Minute, Resolution::Hour] {
        let slot = resolution.get_slot(ended_at);
        let group = resolution.format_group(slot / SLOTS_IN_GROUP);
        projection.add_to_counter(&group, format!("{slot}/{}/{bucket}", state.to_stored_name()), 1);
        projection.add_to_counter(group, format!("{slot}/{COST}"), cost.0);
    }
}

impl Period {
    pub(crate) fn new(start: Time) -> Self {
        Self { start, ..Self::default() }
    }

    pub fn sum(periods: &[Self]) -> Self {
        let mut sum = Self { start: periods.first().map(|first| first.start).unwrap_or_default(), ..Self::default() };
        for period in periods {
            sum.cost = sum.cost + period.cost;
            period.counts.iter().for_each(|(state, count)| *sum.counts.entry(*state).or_default() += count);
            period.buckets.iter().for_each(|(bucket, count)| *sum.buckets.entry(*bucket).or_default() += count);
        }
        sum
    }

    pub fn count(&self, state: State) -> u64 {
        self.counts.get(&state).map_or(0, |count| (*count).max(0) as u64)
    }

    /// Returns the `quantile` of the time from submission, reply or retry to the end, accurate to a factor of two.
    pub fn latency(&self, quantile: f64) -> Option<Duration> {
        let mut rank = quantile * self.buckets.values().sum::<u64>() as f64;
        self.buckets.iter().find_map(|(bucket, count)| {
            let fraction = rank / *count as f64;
            rank -= *count as f64;
            (fraction <= 1.0).then(|| Duration::from_secs_f64((f64::from(*bucket) + fraction).exp2() / 1000.0))
        })
    }

    pub(crate) fn add_counter(&mut self, measure: &str, amount: i64) {
        if measure == COST {
            self.cost = self.cost + Usd(amount);
        } else if let Some((state, bucket)) = measure.split_once('/')
            && let Some(state) = State::from_stored_name(state)
            && let Ok(bucket) = bucket.parse()
        {
            // A counter is negative if its task was reopened before the backfill had moved it to this bucket. The sum
            // of a slot's counters is still correct.
            *self.counts.entry(state).or_default() += amount;
            if state != State::Cancelled && amount > 0 {
                *self.buckets.entry(bucket).or_default() += amount as u64;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_accurate_to_a_factor_of_two() {
        let mut projection = Projection::default();
        for millis in 1..=1000 {
            project_task_end(&mut projection, State::Completed, Time(0), Time(millis * 1000), Usd(3));
        }
        project_task_end(&mut projection, State::Cancelled, Time(0), Time(50_000_000), Usd(0));
        let mut period = Period::default();
        for ((_, name), amount) in
            projection.counters.iter().filter(|((group, _), _)| *group == Resolution::Minute.format_group(0))
        {
            period.add_counter(name.strip_prefix("0/").unwrap(), *amount);
        }
        assert_eq!((period.count(State::Completed), period.count(State::Cancelled), period.cost), (1000, 1, Usd(3000)));
        for (quantile, expected_millis) in [(0.05, 50), (0.5, 500), (1.0, 1000)] {
            assert!(
                (expected_millis / 2..=expected_millis * 2).contains(&period.latency(quantile).unwrap().as_millis()),
                "{quantile}"
            );
        }
        assert_eq!(Period::default().latency(0.5), None);
    }
}
