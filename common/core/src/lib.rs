//! The domain logic that workers and dispatchers share: journals, tasks, batches, the planner and store keys.
//!
//! Only [`repository`] accesses the store, and nothing here calls a model or a tool.

pub mod batch;
pub mod circuit_breaker;
pub mod cluster;
pub mod command_history;
pub mod error_rate;
pub mod journal;
pub mod keyed_hasher;
pub mod keys;
pub mod planner;
pub mod repository;
pub mod search_index;
pub mod stored;
pub mod task;
pub mod telemetry;
pub mod time_series;
pub mod timeline;
pub mod wait_queue;
