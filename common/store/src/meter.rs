//! A meter measures the use of a limit: a counter plus charges that expire.

use std::time::Duration;

/// The counter group that holds the non-expiring part of each meter, under the meter's name.
pub const METERS: &str = "meters";

/// The state of a meter at one time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MeterReading {
    /// The meter's counter in [`METERS`], plus its unexpired charges.
    pub used: i64,
    /// The time until the next charge expires.
    pub next_expiry_in: Option<Duration>,
}

impl MeterReading {
    /// On overflow `used` saturates, which exceeds every limit.
    pub fn from_sums(counter_value: i64, charge_sum: i128, next_expiry_in: Option<Duration>) -> Self {
        let used = (i128::from(counter_value) + charge_sum).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        Self { used, next_expiry_in }
    }
}
