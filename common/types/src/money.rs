//! Tokens, prices and dollars.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::{Add, AddAssign, Sub};

/// Billionths of a dollar: every price of one token is a whole number of them, so sums are exact. In JSON and TOML it
/// is a number of dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(into = "f64", try_from = "f64")]
#[schema(value_type = f64)]
pub struct Usd(pub i64);

impl Usd {
    /// Redis compares amounts as doubles, which are exact up to here.
    const MAX_DOLLARS: f64 = 9e6;

    pub fn is_zero(&self) -> bool {
        self.0 == 0
    }

    /// Returns the cost of the same request in a Message Batch.
    pub fn with_batch_discount(self) -> Self {
        Self(self.0 - self.0 / 2)
    }
}

impl From<Usd> for f64 {
    fn from(usd: Usd) -> f64 {
        usd.0 as f64 / 1e9
    }
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{dollars} is not an amount of US dollars from 0 to {max}", max = Usd::MAX_DOLLARS)]
pub struct UsdRangeError {
    pub dollars: f64,
}

impl TryFrom<f64> for Usd {
    type Error = UsdRangeError;

    fn try_from(dollars: f64) -> Result<Self, UsdRangeError> {
        if (0.0..=Self::MAX_DOLLARS).contains(&dollars) {
            Ok(Self((dollars * 1e9).round() as i64))
        } else {
            Err(UsdRangeError { dollars })
        }
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let dollars = f64::from(*self);
        write!(f, "${dollars:.*}", if dollars < 1.0 && dollars > 0.0 { 4 } else { 2 })
    }
}

impl Add for Usd {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Usd {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// The fields are named as the Messages API names them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Usage {
    /// The prompt tokens that were neither read from the cache nor written to it.
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_input_tokens: u64,
    pub cache_creation_input_tokens: u64,
}

impl Usage {
    /// Returns each field with the name of its stored counter. These names must not change.
    pub fn list_counters(&self) -> [(&'static str, i64); 4] {
        [
            ("input_tokens", self.input_tokens as i64),
            ("output_tokens", self.output_tokens as i64),
            ("cache_read_input_tokens", self.cache_read_input_tokens as i64),
            ("cache_creation_input_tokens", self.cache_creation_input_tokens as i64),
        ]
    }

    pub fn from_counters(read_counter: impl Fn(&str) -> i64) -> Self {
        let [input_tokens, output_tokens, cache_read_input_tokens, cache_creation_input_tokens] =
            Self::default().list_counters().map(|(name, _)| read_counter(name) as u64);
        Self { input_tokens, output_tokens, cache_read_input_tokens, cache_creation_input_tokens }
    }

    pub fn count_prompt_tokens(&self) -> u64 {
        self.input_tokens + self.cache_read_input_tokens + self.cache_creation_input_tokens
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
        self.cache_read_input_tokens += other.cache_read_input_tokens;
        self.cache_creation_input_tokens += other.cache_creation_input_tokens;
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            input_tokens: self.input_tokens - earlier.input_tokens,
            output_tokens: self.output_tokens - earlier.output_tokens,
            cache_read_input_tokens: self.cache_read_input_tokens - earlier.cache_read_input_tokens,
            cache_creation_input_tokens: self.cache_creation_input_tokens - earlier.cache_creation_input_tokens,
        }
    }
}
