//! The store and queue interfaces, and the logic that their back ends share.
//!
//! A store holds durable data structures: logs, keys and values, ordered indexes, counters, meters and a feed. It knows
//! nothing of tasks, and its only write is a [`Commit`]. This crate depends on no driver.

pub mod broker;
pub mod clock;
mod commit;
mod dump;
mod error;
mod format;
pub mod group_commit;
mod index;
mod meter;
pub mod queue;
pub mod reconnect;
mod store;

pub use commit::{Charge, Commit, CommitOutcome, Guard, Write};
pub use dump::{DumpOmission, DumpSink};
pub use error::{Result, STORE_TIMEOUT, StoreError, run_with_timeout};
pub use format::{FORMAT_VERSION, check_format_version};
pub use index::{IndexRange, RangeScan};
pub use meter::{METERS, MeterReading};
pub use store::{FeedCursor, Store};
