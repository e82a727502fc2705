//! Reads and writes the counters of time series and error rates.

use super::Repository;
use crate::error_rate::{AttemptBuffer, ErrorRates, LONG_WINDOW_MINUTES};
use crate::keys;
use crate::time_series::{Period, Resolution, SLOTS_IN_GROUP};
use std::convert::Infallible;
use std::time::Duration;
use turno_store::{self as store, Write};
use turno_types::time::Time;

const FLUSH_INTERVAL: Duration = Duration::from_secs(1);

impl Repository {
    /// Returns the latest `period_count` periods, oldest first. The last one is the current period.
    pub async fn read_periods(
        &self,
        resolution: Resolution,
        slots_per_period: i64,
        period_count: i64,
    ) -> store::Result<Vec<Period>> {
        let current_slot = resolution.get_slot(self.now());
        let first_slot = (current_slot / slots_per_period + 1 - period_count) * slots_per_period;
        let group_numbers = first_slot / SLOTS_IN_GROUP..=current_slot / SLOTS_IN_GROUP;
        let groups: Vec<_> = group_numbers.map(|number| resolution.format_group(number)).collect();
        let get_start = |index| Time((first_slot + index * slots_per_period) * resolution as i64 * 1_000_000);
        let mut periods: Vec<_> = (0..period_count).map(|index| Period::new(get_start(index))).collect();
        for (name, amount) in self.store.get_counters(&groups).await?.into_iter().flatten() {
            if let Some((slot, measure)) = name.split_once('/')
                && let Ok(offset @ 0..) = slot.parse().map(|slot: i64| slot - first_slot)
                && let Some(period) = periods.get_mut((offset / slots_per_period) as usize)
            {
                period.add_counter(measure, amount);
            }
        }
        Ok(periods)
    }

    /// Clears the per-minute counters that are between 2 hours and 30 days old. Hourly counters are few enough to keep.
    pub async fn delete_expired_minutes(&self) -> store::Result<()> {
        let current_minute = Resolution::Minute.get_slot(self.now());
        let get_group_number = |age_hours: i64| (current_minute - age_hours * 60) / SLOTS_IN_GROUP;
        let get_group_names = |number| [Resolution::Minute.format_group(number), keys::format_attempts_group(number)];
        let groups: Vec<_> = (get_group_number(30 * 24)..get_group_number(2)).flat_map(get_group_names).collect();
        let counters = self.store.get_counters(&groups).await?;
        for (group, counters) in groups.into_iter().zip(counters).filter(|(_, counters)| !counters.is_empty()) {
            let clear = |(name, amount): (_, i64)| Write::Add { group: group.clone(), name, amount: -amount };
            self.apply_writes(counters.into_iter().map(clear).collect()).await?;
        }
        Ok(())
    }

    pub async fn flush_attempts_periodically(&self, buffer: &AttemptBuffer) -> Infallible {
        loop {
            tokio::time::sleep(FLUSH_INTERVAL).await;
            self.flush_attempts(buffer).await;
        }
    }

    /// Moves the counts in `buffer` to the store. A failed write is not retried, because it may have been applied.
    pub async fn flush_attempts(&self, buffer: &AttemptBuffer) {
        let counts = buffer.take_counts();
        if counts.is_empty() {
            return;
        }
        let minute = Resolution::Minute.get_slot(self.now());
        let group = keys::format_attempts_group(minute / SLOTS_IN_GROUP);
        let to_write = |(name, amount)| Write::Add { group: group.clone(), name: format!("{minute}/{name}"), amount };
        if let Err(error) = self.apply_writes(counts.into_iter().map(to_write).collect()).await {
            tracing::debug!("attempt counts were not saved: {error}");
        }
    }

    pub async fn read_error_rates(&self) -> store::Result<ErrorRates> {
        let current_minute = Resolution::Minute.get_slot(self.now());
        let group_numbers = (current_minute - LONG_WINDOW_MINUTES) / SLOTS_IN_GROUP..=current_minute / SLOTS_IN_GROUP;
        let groups: Vec<_> = group_numbers.map(keys::format_attempts_group).collect();
        let mut rates = ErrorRates::default();
        for (name, count) in self.store.get_counters(&groups).await?.into_iter().flatten() {
            rates.add_counter(&name, count, current_minute);
        }
        Ok(rates)
    }
}
