//! The output of [`Store::dump_snapshot`](crate::Store::dump_snapshot).

use crate::commit::Write;
use crate::error::{Result, StoreError};
use std::ops::RangeInclusive;
use tokio::sync::mpsc;
use turno_types::id::LogId;

/// Receives a dump in pages. The receiver must not stall, because the store tracks concurrent changes until the end.
pub struct DumpSink(pub mpsc::Sender<Vec<Write>>);

impl DumpSink {
    pub async fn send_page(&self, writes: Vec<Write>) -> Result<()> {
        self.0.send(writes).await.map_err(|_| StoreError::Unavailable("the dump was cancelled by its receiver".into()))
    }
}

/// Corrupt data that a dump skipped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DumpOmission {
    /// Every log in this range. It is wider than one log if the list of logs itself is corrupt.
    Logs(RangeInclusive<LogId>),
    /// Some rows of another structure, such as `cells`.
    Rows { table: &'static str },
}
