//! The feed's record of each append to a journal, with enough data for a consumer to skip it without reading the
//! journal.

use serde::{Deserialize, Serialize};
use turno_store::{self as store, StoreError};
use turno_types::id::LogId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeRecord {
    pub log: LogId,
    /// The new entries are `from..to`.
    pub from: u32,
    pub to: u32,
    pub flags: ChangeFlags,
    /// The hash of the last of them.
    pub head: [u8; 32],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeFlags {
    /// Whether the entries opened a review.
    pub has_opened_review: bool,
    /// Whether the entries put a task in a final state.
    pub has_ended_task: bool,
}

impl ChangeRecord {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, Vec::with_capacity(64)).expect("a vector grows as needed")
    }

    /// Decodes the change records in one feed entry.
    pub fn decode_all(mut bytes: &[u8]) -> store::Result<Vec<Self>> {
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let (record, rest) =
                postcard::take_from_bytes(bytes).map_err(|error| StoreError::Corrupt(format!("the feed: {error}")))?;
            records.push(record);
            bytes = rest;
        }
        Ok(records)
    }
}
