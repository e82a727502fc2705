//! The store's clock follows the wall clock, but applies a step only once it has lasted [`STEP_CONFIRMATION`].
//!
//! Until then it advances with the monotonic clock, so a short jump neither ends a limit's window nor fires a timer.
//! `redis/clock.lua` applies the same rule to the Redis server's clock.

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use std::time::Duration;
use turno_types::time::Time;

/// A smaller difference between the wall clock and the monotonic clock is drift, and applies at once.
pub const STEP_TOLERANCE: Duration = Duration::from_secs(1);
pub const STEP_CONFIRMATION: Duration = Duration::from_secs(60);

/// Unlike `Instant`, this includes the time that the machine was suspended, which must count as downtime.
pub fn read_monotonic_clock() -> Duration {
    #[cfg(target_os = "linux")]
    let clock_id = ClockId::Boottime;
    #[cfg(not(target_os = "linux"))]
    let clock_id = ClockId::Monotonic;
    clock_gettime(clock_id).try_into().unwrap_or_default()
}

/// The store's time at one reading of the monotonic clock.
#[derive(Clone, Copy)]
pub struct ClockAnchor {
    pub time: Time,
    pub monotonic: Duration,
}

impl ClockAnchor {
    pub fn extrapolate_time(self, monotonic: Duration) -> Time {
        self.time + monotonic.saturating_sub(self.monotonic)
    }
}

/// The clock of a store that is on this machine. Its first reading is the wall clock's, so downtime counts at once.
#[derive(Default)]
pub struct SteadyClock(Mutex<StepFilter>);

impl SteadyClock {
    pub fn read_time(&self) -> Time {
        let mut filter = self.0.lock();
        filter.filter_reading(Time::from_system_clock(), read_monotonic_clock())
    }
}

#[derive(Default)]
struct StepFilter {
    anchor: Option<ClockAnchor>,
    /// The wall clock when its unconfirmed step was first seen.
    pending_step: Option<ClockAnchor>,
}

impl StepFilter {
    fn filter_reading(&mut self, wall_time: Time, monotonic: Duration) -> Time {
        let matches_wall_time = |anchor: &ClockAnchor| {
            Duration::from_micros(anchor.extrapolate_time(monotonic).0.abs_diff(wall_time.0)) <= STEP_TOLERANCE
        };
        let reading = ClockAnchor { time: wall_time, monotonic };
        if let Some(anchor) = self.anchor.filter(|anchor| !matches_wall_time(anchor)) {
            let step = self.pending_step.filter(matches_wall_time).unwrap_or(reading);
            if monotonic.saturating_sub(step.monotonic) < STEP_CONFIRMATION {
                self.pending_step = Some(step);
                return anchor.extrapolate_time(monotonic);
            }
        }
        self.anchor = Some(reading);
        self.pending_step = None;
        wall_time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START_SECONDS: i64 = 1_800_000_000;
    const STEP_SECONDS: i64 = 73 * 3600;

    /// Takes pairs of elapsed seconds and the wall clock's offset, and returns the offset of each filtered reading.
    fn filter_offsets(readings: &[(i64, i64)]) -> Vec<i64> {
        let mut filter = StepFilter::default();
        let filter_offset = |&(elapsed, offset): &(i64, i64)| {
            let wall_time = Time((START_SECONDS + elapsed + offset) * 1_000_000);
            let time = filter.filter_reading(wall_time, Duration::from_secs(elapsed as u64));
            time.0 / 1_000_000 - START_SECONDS - elapsed
        };
        readings.iter().map(filter_offset).collect()
    }

    #[test]
    fn short_steps_are_ignored_and_do_not_accumulate() {
        for step in [STEP_SECONDS, -STEP_SECONDS] {
            assert_eq!(filter_offsets(&[(0, 0), (1, step), (60, step), (61, 0), (62, step), (70, step)]), [0; 6]);
        }
    }

    #[test]
    fn a_lasting_step_applies() {
        for step in [STEP_SECONDS, -STEP_SECONDS] {
            assert_eq!(filter_offsets(&[(0, 0), (1, step), (61, step), (62, step)]), [0, 0, step, step]);
        }
    }

    #[test]
    fn a_different_step_restarts_the_confirmation() {
        assert_eq!(filter_offsets(&[(0, 0), (1, 500), (59, 9000), (62, 9000), (119, 9000)]), [0, 0, 0, 0, 9000]);
    }

    #[test]
    fn drift_applies_at_once() {
        assert_eq!(filter_offsets(&[(0, 0), (10, 1), (20, 2)]), [0, 1, 2]);
    }
}
