//! Logs and metrics. They cause no writes to the store and contain no customer text.

pub mod log;
pub mod metrics;
