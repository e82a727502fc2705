//! Guarded, atomic writes: the only way to change a store.

use crate::index::IndexRange;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use turno_types::id::LogId;

/// If every guard passes, every write happens, in order. Otherwise nothing does.
#[derive(Clone, Debug, Default)]
pub struct Commit {
    pub guards: Vec<Guard>,
    pub writes: Vec<Write>,
}

impl Commit {
    /// The approximate size in bytes, which limits how many commits share one fsync.
    pub fn estimate_size(&self) -> usize {
        let get_payload_size = |write: &Write| match write {
            Write::Append { entries, .. } => entries.iter().map(Bytes::len).sum(),
            Write::Set { value: Some(value), .. } => value.len(),
            Write::AppendFeed(records) => records.len(),
            _ => 0,
        };
        64 * (1 + self.guards.len() + self.writes.len()) + self.writes.iter().map(get_payload_size).sum::<usize>()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitOutcome {
    /// Every write is on disk.
    Applied,
    /// Nothing was written. Holds the index of the first guard that failed.
    GuardFailed(usize),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Guard {
    /// `log` has exactly `expected` entries. A log that does not exist has 0.
    Length { log: LogId, expected: u32 },
    /// `key` has the value `expected`, or with `None` is absent.
    Value { key: String, expected: Option<Bytes> },
    /// The meter's use, with `amount` added, is at most `limit`.
    Capacity { meter: String, amount: i64, limit: i64 },
    /// The range has no member.
    Empty(IndexRange),
}

/// Backups encode a variant by its index, so add new variants at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Write {
    /// Appends to a log that has exactly `offset` entries, which a guard must ensure.
    Append {
        log: LogId,
        offset: u32,
        entries: Vec<Bytes>,
    },
    /// Removes a whole log. With an `Append` at 0 after it, this rewrites one.
    Drop {
        log: LogId,
    },
    /// Sets the value of `key`, or with `None` deletes it.
    Set {
        key: String,
        value: Option<Bytes>,
    },
    Insert {
        index: String,
        member: Vec<u8>,
    },
    Remove {
        index: String,
        member: Vec<u8>,
    },
    Add {
        group: String,
        name: String,
        amount: i64,
    },
    /// Counts against a meter for its `ttl`, from now on the store's clock.
    Charge(Charge),
    /// Removes a charge, unless it has expired.
    Refund(Charge),
    /// Adds these bytes to the feed.
    AppendFeed(Vec<u8>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Charge {
    pub meter: String,
    /// No other charge on the meter has the same tag.
    pub tag: Vec<u8>,
    /// Not negative.
    pub amount: i64,
    pub ttl: Duration,
}
