//! Timestamps, as journals store them.

use serde::{Deserialize, Serialize};
use std::ops::Add;
use std::time::{Duration, SystemTime};

/// Microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub i64);

impl Time {
    /// Reads this machine's clock. Journal entries use `Repository::now`, which follows the store's clock.
    pub fn from_system_clock() -> Self {
        Self::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    pub fn as_millis(self) -> i64 {
        self.0 / 1000
    }

    /// Returns zero if `earlier` is later than `self`.
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    pub fn to_timestamp(self) -> jiff::Timestamp {
        jiff::Timestamp::from_microsecond(self.0).unwrap_or(jiff::Timestamp::MAX)
    }
}

impl From<jiff::Timestamp> for Time {
    fn from(timestamp: jiff::Timestamp) -> Self {
        Self(timestamp.as_microsecond())
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}
