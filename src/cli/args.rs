//! Argument types and parsers that several commands share.

use crate::client::WorkerMode;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;
use turno_types::id::{BatchId, ParseIdError, TaskId};
use turno_types::json::Json;
use turno_types::money::{Usd, UsdRangeError};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TargetId {
    Task(TaskId),
    Batch(BatchId),
}

impl TargetId {
    pub fn to_api_path(self) -> String {
        match self {
            Self::Task(id) => format!("/v1/tasks/{id}"),
            Self::Batch(id) => format!("/v1/batches/{id}"),
        }
    }
}

impl FromStr for TargetId {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        if text.starts_with("task") { text.parse().map(Self::Task) } else { text.parse().map(Self::Batch) }
    }
}

impl fmt::Display for TargetId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Task(id) => id.fmt(f),
            Self::Batch(id) => id.fmt(f),
        }
    }
}

/// An id, or `-` for those on standard input.
#[derive(Clone, Copy)]
pub enum IdOrStdin<T> {
    Id(T),
    Stdin,
}

impl<T: FromStr> FromStr for IdOrStdin<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        if text == "-" { Ok(Self::Stdin) } else { text.parse().map(Self::Id) }
    }
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct WaitArgs {
    /// Wait until the tasks end, and run them in this process if no server is running
    #[arg(long)]
    pub wait: bool,
}

impl WaitArgs {
    pub fn to_worker_mode(self) -> WorkerMode {
        if self.wait { WorkerMode::Enabled } else { WorkerMode::Disabled }
    }
}

/// Returns a parser of an API enum, whose variants appear in the help and in completions.
pub fn build_enum_parser<T>() -> impl TypedValueParser<Value = T>
where
    T: strum::VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}

#[derive(Debug, thiserror::Error)]
pub enum ArgumentError {
    #[error("give a number of US dollars, such as 12.50")]
    InvalidAmount,
    #[error(transparent)]
    AmountOutOfRange(UsdRangeError),
    #[error("it is not JSON: {0}")]
    InvalidJson(serde_json::Error),
    #[error("give a length of time, such as 90s, 30m, 4h or 2d")]
    InvalidDuration,
    #[error("give a date such as 2027-01-31, a time such as 2027-01-31T09:00:00+01:00, or an age such as 90d")]
    InvalidTimestamp,
}

pub fn parse_usd(text: &str) -> Result<Usd, ArgumentError> {
    let dollars = text.trim_start_matches('$').parse::<f64>().map_err(|_| ArgumentError::InvalidAmount)?;
    Usd::try_from(dollars).map_err(ArgumentError::AmountOutOfRange)
}

pub fn parse_json(text: &str) -> Result<Json, ArgumentError> {
    text.parse().map_err(ArgumentError::InvalidJson)
}

pub fn parse_seconds(text: &str) -> Result<u64, ArgumentError> {
    let relative_to = jiff::SpanRelativeTo::days_are_24_hours();
    let duration = text.parse::<jiff::Span>().and_then(|span| span.to_duration(relative_to));
    duration.ok().and_then(|duration| duration.as_secs().try_into().ok()).ok_or(ArgumentError::InvalidDuration)
}

/// A time with its offset, a date or time in UTC, or an age.
pub fn parse_timestamp(text: &str) -> Result<Timestamp, ArgumentError> {
    let parse_utc = || TimeZone::UTC.to_timestamp(text.parse().ok()?).ok();
    let parse_age = || Timestamp::now().checked_sub(Duration::from_secs(parse_seconds(text).ok()?)).ok();
    text.parse().ok().or_else(parse_utc).or_else(parse_age).ok_or(ArgumentError::InvalidTimestamp)
}
