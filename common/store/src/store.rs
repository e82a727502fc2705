//! The interface that every store back end implements.

use crate::commit::{Commit, CommitOutcome};
use crate::dump::{DumpOmission, DumpSink};
use crate::error::Result;
use crate::index::RangeScan;
use crate::meter::MeterReading;
use async_trait::async_trait;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::broadcast;
use turno_types::id::LogId;
use turno_types::time::Time;

/// A position in the feed. The default precedes the first entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct FeedCursor(pub u64);

/// A read sees every acknowledged commit, and none that is not yet durable. No call blocks indefinitely.
#[async_trait]
pub trait Store: Send + Sync {
    /// Concurrent commits share one fsync, but each succeeds or fails independently.
    async fn apply_commit(&self, commit: Arc<Commit>) -> Result<CommitOutcome>;

    /// Returns the entries of each log, from the given offset to its end.
    async fn read_logs(&self, logs: &[(LogId, u32)]) -> Result<Vec<Vec<Bytes>>>;

    /// Like [`Store::read_logs`], but stops after the log at which the total reaches `max_bytes`. The result is a
    /// prefix that has at least one log, unless `logs` is empty.
    async fn read_logs_up_to(&self, logs: &[(LogId, u32)], max_bytes: usize) -> Result<Vec<Vec<Bytes>>>;

    async fn get_values(&self, keys: &[String]) -> Result<Vec<Option<Bytes>>>;

    async fn scan_indexes(&self, scans: &[RangeScan]) -> Result<Vec<Vec<Bytes>>>;

    /// Returns the non-zero counters of each group.
    async fn get_counters(&self, groups: &[String]) -> Result<Vec<BTreeMap<String, i64>>>;

    async fn read_meters(&self, names: &[String]) -> Result<Vec<MeterReading>>;

    /// Returns up to `limit` entries. Each concatenates, in order, the feed writes of commits that shared an fsync.
    async fn read_feed(&self, after: FeedCursor, limit: usize) -> Result<Vec<(FeedCursor, Bytes)>>;

    /// Deletes the feed up to and including `cursor`. Cursors are never reused.
    async fn trim_feed(&self, cursor: FeedCursor) -> Result<()>;

    /// Sends a consistent snapshot, without blocking commits, as the writes that recreate it in an empty store of any
    /// back end. All but `Add` and `AppendFeed` are idempotent. The `ttl` of a charge is relative to the start of the
    /// dump. Returns the parts that were skipped because they are corrupt.
    async fn dump_snapshot(&self, sink: DumpSink) -> Result<Vec<DumpOmission>>;

    /// Erases deleted data from the store's files. May take as long as rewriting the whole store.
    async fn purge_deleted_data(&self) -> Result<()>;

    /// Reads the store's clock, which ignores a brief jump of the wall clock. Fails while the store cannot accept
    /// commits, so it is also the health check.
    async fn read_clock(&self) -> Result<Time>;

    /// Sends `message` to the other processes on this store. Delivery is best effort.
    async fn publish_notification(&self, message: Bytes);

    /// Receives what other processes pass to [`Store::publish_notification`].
    fn subscribe_to_notifications(&self) -> broadcast::Receiver<Bytes>;

    /// Whether no other process can use this store while this one does.
    fn is_exclusive(&self) -> bool;
}
