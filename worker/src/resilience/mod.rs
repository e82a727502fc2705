//! Contains the failures of one tool or model, so that they do not spread to other tasks.

pub mod bulkhead;
pub mod circuit_breaker;
pub mod retry_after;
