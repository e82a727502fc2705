//! The encodings of index members. Numbers are big-endian, so that byte order equals numeric order.

use super::{BATCHED_REQUESTS, READY, REVIEWS, SERIAL_PENDING, TaskStatus, WAITING, format_counter_index};
use crate::stored::StoredName;
use crate::wait_queue::{Permit, WaitQueue, WaitQueueKind};
use turno_store::{Guard, IndexRange};
use turno_types::api::ReviewKind;
use turno_types::id::{BatchId, LogId, MessageBatchJobId, ReviewId, TaskId};
use turno_types::money::Usd;
use turno_types::time::Time;

/// Returns the range of the index of task ids `index` that belongs to `batch`.
pub fn get_batch_range(index: String, batch: BatchId) -> IndexRange {
    IndexRange { index, start: batch.get_task_id(1).to_bytes().into(), end: Some(batch.to_log_id().0.into()) }
}

/// Parses the task id at the start of `member`.
pub fn parse_task_id(member: &[u8]) -> Option<TaskId> {
    member.first_chunk().copied().map(TaskId::from_bytes)
}

pub fn parse_log_id(member: &[u8]) -> Option<LogId> {
    member.first_chunk().copied().map(LogId)
}

/// The unit of fair scheduling. Tasks outside any batch share the partition `None`.
pub type Partition = Option<BatchId>;

#[derive(Clone, Copy, Debug)]
pub struct ReadyMember {
    pub task: TaskId,
    /// The `seq` of the event that queued it, or 0 for an unstarted task. Those sort last in their partition.
    pub queued_seq: u32,
}

impl ReadyMember {
    pub fn get_partition_prefix(partition: Partition) -> [u8; 16] {
        partition.map_or([0; 16], |batch| batch.to_log_id().0)
    }

    /// Returns the range of a partition's started tasks, and of its unstarted tasks up to `last_row`.
    pub fn get_partition_range(partition: Partition, last_row: u32) -> IndexRange {
        let range = IndexRange::from_prefix(READY, &Self::get_partition_prefix(partition));
        match partition {
            Some(batch) => range.end_before(&Self { task: batch.get_task_id(last_row + 1), queued_seq: 0 }.encode()),
            None => range,
        }
    }

    pub fn encode(self) -> Vec<u8> {
        let is_unstarted = [u8::from(self.queued_seq == 0)];
        [
            &Self::get_partition_prefix(self.task.get_batch_id())[..],
            &is_unstarted,
            &self.task.to_bytes(),
            &self.queued_seq.to_be_bytes(),
        ]
        .concat()
    }

    pub fn parse(member: &[u8]) -> Option<Self> {
        Some(Self { task: parse_task_id(member.get(17..)?)?, queued_seq: u32::from_be_bytes(*member.last_chunk()?) })
    }
}

pub struct ClaimMember<'a> {
    pub worker: &'a str,
    pub task: TaskId,
}

impl<'a> ClaimMember<'a> {
    pub fn get_prefix(worker: &str) -> Vec<u8> {
        [worker.as_bytes(), &[0]].concat()
    }

    pub fn encode(&self) -> Vec<u8> {
        [self.worker.as_bytes(), &[0], &self.task.to_bytes()].concat()
    }

    pub fn parse(member: &'a [u8]) -> Option<Self> {
        let (worker, rest) = split_name(member)?;
        Some(Self { worker, task: parse_task_id(rest)? })
    }
}

/// A task whose model request is in a Message Batch.
pub struct BatchedRequestMember {
    pub job: MessageBatchJobId,
    /// False if only the response's cost is still needed.
    pub is_needed: bool,
    pub task: TaskId,
}

impl BatchedRequestMember {
    pub fn get_job_range(job: MessageBatchJobId) -> IndexRange {
        IndexRange::from_prefix(BATCHED_REQUESTS, &job.to_bytes())
    }

    pub fn get_needed_range(job: MessageBatchJobId) -> IndexRange {
        IndexRange::from_prefix(BATCHED_REQUESTS, &[&job.to_bytes()[..], &[1]].concat())
    }

    pub fn encode(&self) -> Vec<u8> {
        [&self.job.to_bytes()[..], &[self.is_needed.into()], &self.task.to_bytes()].concat()
    }

    pub fn parse_task_id(member: &[u8]) -> Option<TaskId> {
        member.last_chunk().copied().map(TaskId::from_bytes)
    }
}

pub struct TimerMember {
    pub due_at: Time,
    pub task: TaskId,
}

impl TimerMember {
    pub fn encode(&self) -> Vec<u8> {
        [&self.due_at.0.to_be_bytes()[..], &self.task.to_bytes()].concat()
    }

    pub fn parse(member: &[u8]) -> Option<Self> {
        let (due_at, rest) = member.split_first_chunk()?;
        Some(Self { due_at: Time(i64::from_be_bytes(*due_at)), task: parse_task_id(rest)? })
    }
}

/// A task's entry in a wait queue. Older tasks sort first, so that started work finishes before new work begins.
pub struct WaiterMember {
    pub permit: Permit,
    pub task: TaskId,
}

impl WaiterMember {
    pub fn get_prefix(queue: &WaitQueue) -> Vec<u8> {
        [queue.to_string().as_bytes(), &[0]].concat()
    }

    pub fn encode(&self) -> Vec<u8> {
        [&Self::get_prefix(&self.permit.queue)[..], &self.task.to_bytes(), &self.permit.amount.to_be_bytes()].concat()
    }

    pub fn parse(member: &[u8]) -> Option<Self> {
        let (queue, rest) = split_name(member)?;
        let permit = Permit { queue: queue.parse().ok()?, amount: i64::from_be_bytes(*rest.last_chunk()?) };
        Some(Self { permit, task: parse_task_id(rest)? })
    }
}

impl WaitQueue {
    pub fn get_waiter_range(&self) -> IndexRange {
        IndexRange::from_prefix(WAITING, &WaiterMember::get_prefix(self))
    }

    /// Returns a guard that passes if no task older than `task` waits in this queue.
    pub fn build_order_guard(&self, task: TaskId) -> Guard {
        let index = if self.kind == WaitQueueKind::Serial { SERIAL_PENDING } else { WAITING };
        let start = WaiterMember::get_prefix(self);
        let end = Some([&start[..], &task.to_bytes()].concat());
        Guard::Empty(IndexRange { index: index.into(), start, end })
    }
}

/// An open review. It includes the fields that lists filter by, so that they read only the journals that they show.
pub struct ReviewMember<'a> {
    pub opened_at: Time,
    pub id: ReviewId,
    pub agent: &'a str,
    pub tool: &'a str,
}

impl<'a> ReviewMember<'a> {
    pub fn format_index(kind: ReviewKind) -> String {
        format_counter_index(REVIEWS, kind.to_stored_name())
    }

    pub fn format_batch_index(kind: ReviewKind, batch: BatchId) -> String {
        format!("{}/{batch}", Self::format_index(kind))
    }

    pub fn encode(&self) -> Vec<u8> {
        let opened_at = self.opened_at.0.to_be_bytes();
        let seq = self.id.seq.to_be_bytes();
        [&opened_at[..], &self.id.task.to_bytes(), &seq, self.agent.as_bytes(), &[0], self.tool.as_bytes()].concat()
    }

    pub fn parse(member: &'a [u8]) -> Option<Self> {
        let (opened_at, rest) = member.split_first_chunk()?;
        let (task, rest) = rest.split_first_chunk()?;
        let (seq, rest) = rest.split_first_chunk()?;
        let (agent, tool) = split_name(rest)?;
        let id = ReviewId { task: TaskId::from_bytes(*task), seq: u32::from_be_bytes(*seq) };
        Some(Self { opened_at: Time(i64::from_be_bytes(*opened_at)), id, agent, tool: str::from_utf8(tool).ok()? })
    }
}

/// A category of open reviews, written `KIND/AGENT/TOOL`. Its index finds a rare category without scanning the others.
pub struct ReviewTopic<'a> {
    pub kind: ReviewKind,
    pub agent: &'a str,
    pub tool: &'a str,
}

impl<'a> ReviewTopic<'a> {
    pub fn to_key(&self) -> String {
        [self.kind.to_stored_name(), self.agent, self.tool].join("/")
    }

    pub fn parse(name: &'a str) -> Option<Self> {
        let mut parts = name.splitn(3, '/');
        Some(Self { kind: ReviewKind::from_stored_name(parts.next()?)?, agent: parts.next()?, tool: parts.next()? })
    }
}

/// All that the store keeps of an archived task of a batch, so that the batch's results still have its row.
pub struct ArchivedRow {
    pub task: TaskId,
    pub cost: Usd,
    pub status: TaskStatus,
}

impl ArchivedRow {
    pub fn encode(&self) -> Vec<u8> {
        [&self.task.to_bytes()[..], &self.cost.0.to_be_bytes(), self.status.to_key().as_bytes()].concat()
    }

    pub fn parse(member: &[u8]) -> Option<Self> {
        let (cost, status) = member.get(16..)?.split_first_chunk()?;
        let status = TaskStatus::parse(str::from_utf8(status).ok()?)?;
        Some(Self { task: parse_task_id(member)?, cost: Usd(i64::from_be_bytes(*cost)), status })
    }
}

/// Splits `member` into the text before its first NUL and the bytes after it.
fn split_name(member: &[u8]) -> Option<(&str, &[u8])> {
    let end = member.iter().position(|byte| *byte == 0)?;
    Some((str::from_utf8(&member[..end]).ok()?, &member[end + 1..]))
}
