//! Secondary indexes that only lists and search read: by submitter, trace id, short id and call time.
//!
//! They are part of a task's projection. Release 0.1.0 did not write them, so a backfill adds them to its tasks; see
//! [`BackfillState`]. Inserting or removing a member twice is harmless, so the backfill can run concurrently with other
//! commits.

use crate::keys::BY_TRACE_ID;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use turno_store::IndexRange;
use turno_types::id::{CallId, TaskId};
use turno_types::time::Time;

pub fn encode_trace_member(task: TaskId) -> Vec<u8> {
    [&task.get_trace_id()[..1], &task.to_bytes()].concat()
}

/// Returns the members of [`BY_TRACE_ID`] among which the task with `trace_id` is, if it exists.
pub fn get_trace_range(trace_id: &[u8; 16]) -> IndexRange {
    IndexRange::from_prefix(BY_TRACE_ID, &trace_id[..1])
}

/// The end of a task id, as lists show it: `…d9e861_4`. It is not unique.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShortId {
    /// The last 3 bytes of the id before its row.
    pub suffix: [u8; 3],
    pub row: u32,
}

impl ShortId {
    pub fn from_task(task: TaskId) -> Self {
        let [.., first, second, third, _, _, _, _] = task.to_bytes();
        Self { suffix: [first, second, third], row: task.row }
    }

    /// Accepts the text with or without its leading ellipsis.
    pub fn parse(text: &str) -> Option<Self> {
        let (suffix, row) = text.trim_start_matches(['…', '.']).split_once('_')?;
        let suffix = hex::FromHex::from_hex(suffix).ok()?;
        let row = row.parse().ok().filter(|row| *row < u32::MAX)?;
        Some(Self { suffix, row })
    }

    pub fn encode_member(task: TaskId) -> Vec<u8> {
        [&Self::from_task(task).suffix[..], &task.to_bytes()].concat()
    }
}

/// The sort key of a call in lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallPosition {
    /// When its latest attempt started or, if none did, when it was proposed. Erasure keeps both.
    pub time: Time,
    pub id: CallId,
}

impl CallPosition {
    const BYTE_COUNT: usize = 28;

    /// Times before 1970 are clamped, because their bytes would sort last.
    pub fn encode_time(time: Time) -> [u8; 8] {
        time.0.max(0).to_be_bytes()
    }

    pub fn encode(&self) -> Vec<u8> {
        [&Self::encode_time(self.time)[..], &self.id.task.to_bytes(), &self.id.index.to_be_bytes()].concat()
    }

    /// Reads the position at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (time, rest) = bytes.split_first_chunk()?;
        let (task, rest) = rest.split_first_chunk()?;
        let id = CallId { task: TaskId::from_bytes(*task), index: u32::from_be_bytes(*rest.first_chunk()?) };
        Some(Self { time: Time(i64::from_be_bytes(*time)), id })
    }
}

/// A member of a call index. It carries the agent and the submitter, so that filtering by them reads no journal.
pub struct CallEntry<'a> {
    pub position: CallPosition,
    pub agent: &'a str,
    pub submitter: &'a str,
}

impl<'a> CallEntry<'a> {
    pub fn encode(&self) -> Vec<u8> {
        [&self.position.encode(), self.agent.as_bytes(), &[0], self.submitter.as_bytes()].concat()
    }

    pub fn parse(member: &'a [u8]) -> Option<Self> {
        let names = str::from_utf8(member.get(CallPosition::BYTE_COUNT..)?).ok()?;
        let (agent, submitter) = names.split_once('\0')?;
        Some(Self { position: CallPosition::parse(member)?, agent, submitter })
    }
}

/// The progress of the backfill, which is stored so that any dispatcher can resume it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackfillState {
    /// Tasks are indexed newest first. Those below `cursor` remain.
    Indexing {
        started_at: Time,
        cursor: Option<TaskId>,
    },
    /// The indexes are complete. Counters may still include tasks that release 0.1.0 archived.
    Recounting,
    Complete,
}

impl BackfillState {
    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("the state has string keys").into()
    }
}
