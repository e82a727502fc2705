//! Parses the delay that a server requests before a retry.

use std::time::Duration;

/// A wrong header or clock must not suspend a task indefinitely.
const MAX_DELAY: Duration = Duration::from_hours(1);

/// Parses a `Retry-After` header: a number of seconds or an HTTP date.
pub fn parse(value: &str) -> Option<Duration> {
    let parse_date = || {
        let date = jiff::fmt::rfc2822::parse(value).ok()?;
        Some(date.timestamp().duration_since(jiff::Timestamp::now()).as_secs_f64())
    };
    from_seconds(value.trim().parse().ok().or_else(parse_date)?)
}

/// Returns `None` unless `seconds` is positive, so that the normal backoff applies.
pub fn from_seconds(seconds: f64) -> Option<Duration> {
    (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(MAX_DELAY.as_secs_f64())))
}
