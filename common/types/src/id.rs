//! The ids of batches, tasks, calls and reviews.
//!
//! Ids sort by creation time, which gives writes locality. A batch's tasks are numbered under the batch's id, so the
//! batch needs no list of them.

use crate::digest::Digest;
use crate::time::Time;
use std::fmt;
use std::str::FromStr;

/// The id of a journal's log in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct LogId(pub [u8; 16]);

/// 48 bits of milliseconds, then 48 bits that distinguish processes and their submissions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IdPrefix([u8; 12]);

impl IdPrefix {
    pub fn new(time: Time, serial: u64) -> Self {
        let bits = (time.as_millis() as u128) << 48 | u128::from(serial) & 0xffff_ffff_ffff;
        Self(*bits.to_be_bytes().last_chunk().expect("16 bytes hold 12"))
    }

    fn parse(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self).filter(|prefix| !prefix.is_reserved())
    }

    /// The time 0 is reserved for the cluster's journals, so no parsed id may have it.
    fn is_reserved(self) -> bool {
        self.0.starts_with(&[0; 6])
    }

    fn to_log_id(self, row: u32) -> LogId {
        let mut bytes = [0; 16];
        bytes[..12].copy_from_slice(&self.0);
        bytes[12..].copy_from_slice(&row.to_be_bytes());
        LogId(bytes)
    }

    fn split_log_id(log: LogId) -> (Self, u32) {
        (Self(*log.0.first_chunk().expect("16 bytes hold 12")), u128::from_be_bytes(log.0) as u32)
    }
}

impl fmt::Display for IdPrefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:024x}", u128::from_be_bytes(self.to_log_id(0).0) >> 32)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BatchId(pub IdPrefix);

impl BatchId {
    /// Rows count from 1.
    pub fn get_task_id(self, row: u32) -> TaskId {
        TaskId { prefix: self.0, row }
    }

    /// Sorts after the logs of all of its tasks.
    pub fn to_log_id(self) -> LogId {
        self.0.to_log_id(u32::MAX)
    }

    fn parse(text: &str) -> Option<Self> {
        IdPrefix::parse(text).map(Self)
    }

    fn write_suffix(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId {
    prefix: IdPrefix,
    /// 0 for a task outside any batch.
    pub row: u32,
}

impl TaskId {
    pub fn without_batch(prefix: IdPrefix) -> Self {
        Self { prefix, row: 0 }
    }

    pub fn get_batch_id(self) -> Option<BatchId> {
        (self.row > 0).then_some(BatchId(self.prefix))
    }

    pub fn to_log_id(self) -> LogId {
        self.prefix.to_log_id(self.row)
    }

    pub fn to_bytes(self) -> [u8; 16] {
        self.to_log_id().0
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let (prefix, row) = IdPrefix::split_log_id(LogId(bytes));
        Self { prefix, row }
    }

    /// Hashed, because samplers take a trace id to be random.
    pub fn get_trace_id(self) -> [u8; 16] {
        Digest::from_parts(&[b"trace", &self.to_bytes()]).get_prefix()
    }

    /// The span that begins with the event `seq` of this task. `part` tells apart the spans of one event.
    pub fn get_span_id(self, seq: u32, part: u32) -> [u8; 8] {
        Digest::from_parts(&[b"span", &self.to_bytes(), &seq.to_be_bytes(), &part.to_be_bytes()]).get_prefix()
    }

    fn parse(text: &str) -> Option<Self> {
        let (prefix, row) = text.split_once('_')?;
        Some(Self { prefix: IdPrefix::parse(prefix)?, row: row.parse().ok().filter(|row| *row < u32::MAX)? })
    }

    fn write_suffix(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}_{}", self.prefix, self.row)
    }
}

/// Turno's id for a Message Batch, which exists before the API assigns one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageBatchJobId(pub IdPrefix);

impl MessageBatchJobId {
    pub fn to_bytes(self) -> [u8; 12] {
        self.0.0
    }

    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        Self(IdPrefix(bytes))
    }

    fn parse(text: &str) -> Option<Self> {
        IdPrefix::parse(text).map(Self)
    }

    fn write_suffix(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

/// The owner of a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JournalOwner {
    Task(TaskId),
    Batch(BatchId),
    /// One of the cluster-wide journals, by number.
    Cluster(u32),
}

impl JournalOwner {
    pub const fn get_cluster_log_id(number: u32) -> LogId {
        LogId((number as u128).to_be_bytes())
    }

    pub fn from_log_id(log: LogId) -> Self {
        match IdPrefix::split_log_id(log) {
            (prefix, number) if prefix.is_reserved() => Self::Cluster(number),
            (prefix, u32::MAX) => Self::Batch(BatchId(prefix)),
            (prefix, row) => Self::Task(TaskId { prefix, row }),
        }
    }
}

impl fmt::Display for JournalOwner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Task(id) => id.fmt(f),
            Self::Batch(id) => id.fmt(f),
            Self::Cluster(number) => write!(f, "fleet_{number}"),
        }
    }
}

/// The `index`th call that a task proposed. It is also the call's idempotency key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId {
    pub task: TaskId,
    pub index: u32,
}

/// A review of one call input, identified by the `seq` of the event that opened it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReviewId {
    pub task: TaskId,
    pub seq: u32,
}

macro_rules! impl_task_scoped_id {
    ($id:ident . $number:ident) => {
        impl $id {
            fn parse(text: &str) -> Option<Self> {
                let (task, number) = text.rsplit_once('_')?;
                Some(Self { task: TaskId::parse(task)?, $number: number.parse().ok()? })
            }

            fn write_suffix(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.task.write_suffix(f)?;
                write!(f, "_{}", self.$number)
            }
        }
    };
}
impl_task_scoped_id!(CallId.index);
impl_task_scoped_id!(ReviewId.seq);

#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not the id of a {noun}; those look like {example}")]
pub struct ParseIdError {
    text: String,
    noun: &'static str,
    example: &'static str,
}

macro_rules! impl_id_format {
    ($id:ident, $noun:literal, $example_tail:literal) => {
        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(concat!($noun, "_"))?;
                self.write_suffix(f)
            }
        }

        impl fmt::Debug for $id {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $id {
            type Err = ParseIdError;

            fn from_str(text: &str) -> Result<Self, ParseIdError> {
                let example = concat!($noun, "_01a31c5e7b2052f0c4d9e861", $example_tail);
                let id = text.strip_prefix(concat!($noun, "_")).and_then(Self::parse);
                id.ok_or_else(|| ParseIdError { text: text.into(), noun: $noun, example })
            }
        }

        impl serde::Serialize for $id {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $id {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl utoipa::PartialSchema for $id {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                let number_count = $example_tail.matches('_').count();
                let pattern = format!("^{}_[0-9a-f]{{24}}{}$", $noun, "_[0-9]{1,9}".repeat(number_count));
                let text = utoipa::openapi::ObjectBuilder::new().schema_type(utoipa::openapi::Type::String);
                text.pattern(Some(pattern)).into()
            }
        }

        impl utoipa::ToSchema for $id {}
    };
}
impl_id_format!(BatchId, "batch", "");
impl_id_format!(MessageBatchJobId, "parcel", "");
impl_id_format!(TaskId, "task", "_1");
impl_id_format!(CallId, "call", "_1_0");
impl_id_format!(ReviewId, "request", "_1_4");
