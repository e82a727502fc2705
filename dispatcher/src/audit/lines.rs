//! Serializes a journal for auditors: one self-contained event per line.

use super::scanner::ScannedJournal;
use super::wire::ExportFilter;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use turno_core::journal::{Entry, Journal};
use turno_core::task::Task;
use turno_types::digest::Digest;
use turno_types::id::{BatchId, CallId, JournalOwner, LogId, TaskId};
use turno_types::json::Json;

/// The owner of the journal that a line belongs to.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LineOwner {
    #[serde(skip_serializing_if = "Option::is_none")]
    task: Option<TaskId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    batch: Option<BatchId>,
    #[serde(rename = "fleet", skip_serializing_if = "Option::is_none")]
    cluster: Option<u32>,
}

impl LineOwner {
    fn from_log_id(log: LogId) -> Self {
        match JournalOwner::from_log_id(log) {
            JournalOwner::Task(task) => Self { task: Some(task), batch: task.get_batch_id(), cluster: None },
            JournalOwner::Batch(batch) => Self { batch: Some(batch), ..Self::default() },
            JournalOwner::Cluster(number) => Self { cluster: Some(number), ..Self::default() },
        }
    }

    pub fn to_log_id(self) -> Option<LogId> {
        self.task
            .map(TaskId::to_log_id)
            .or(self.batch.map(BatchId::to_log_id))
            .or(self.cluster.map(JournalOwner::get_cluster_log_id))
    }
}

#[derive(Clone, Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    owner: LineOwner,
    seq: u32,
    time: Timestamp,
    actor: &'a str,
    kind: &'a str,
    #[serde(flatten)]
    call: Option<CallDetails<'a>>,
    /// Null once erased.
    content: Option<&'a RawValue>,
    /// The hash of the envelope, which is the same in every export, before and after an erasure.
    hash: Digest,
}

/// The state of a call after the event.
#[derive(Clone, Serialize)]
struct CallDetails<'a> {
    call: CallId,
    tool: &'a str,
    input: &'a Json,
    approvers: Vec<&'a str>,
    outcome: turno_types::api::Outcome,
}

impl Line<'_> {
    fn matches_filter(&self, filter: &ExportFilter) -> bool {
        filter.since.is_none_or(|since| self.time >= since)
            && filter.until.is_none_or(|until| self.time < until)
            && filter.task.is_none_or(|task| self.owner.task == Some(task))
            && filter.batch.is_none_or(|batch| self.owner.batch == Some(batch))
            && filter.person.as_ref().is_none_or(|person| self.actor == person)
            && filter.tool.as_ref().is_none_or(|tool| self.call.as_ref().is_some_and(|call| call.tool == tool))
    }
}

/// Returns the lines of the events that match `filter`. Undecodable entries are skipped.
pub fn serialize_journal(journal: &ScannedJournal, filter: &ExportFilter) -> Vec<u8> {
    #[derive(Deserialize)]
    struct CallReference {
        call: usize,
    }

    let owner = LineOwner::from_log_id(journal.log);
    let mut output = Vec::new();
    let mut write_line = |line: &Line| {
        if line.matches_filter(filter) {
            let mut text = serde_json::to_vec(line).expect("a line has text keys");
            // JSON kept as it arrived may have line breaks. They can only be between its tokens.
            text.retain(|byte| !matches!(byte, b'\n' | b'\r'));
            output.extend(text.into_iter().chain(*b"\n"));
        }
    };
    let mut task = Journal::<Task>::new(journal.log);
    for entry in journal.entries.iter().filter_map(|bytes| Entry::decode(bytes).ok()) {
        let previous_call_count = task.calls.len();
        let is_folded = owner.task.is_some() && task.replay_entry(&entry).is_ok();
        let describe_call = |index: usize| {
            let call = task.calls.get(index).filter(|_| is_folded)?;
            let approvers = call.approvers.iter().map(|approver| &*approver.name).collect();
            let outcome = call.get_outcome();
            Some(CallDetails {
                call: task.get_call_id(index as u32),
                tool: &call.tool,
                input: &call.input,
                approvers,
                outcome,
            })
        };
        let content = entry.body.map(|body| body.content);
        let line = Line {
            owner,
            seq: entry.seq,
            time: entry.time.to_timestamp(),
            actor: entry.actor,
            kind: entry.kind,
            call: content.and_then(|text| describe_call(serde_json::from_str::<CallReference>(text).ok()?.call)),
            content: content.and_then(|text| serde_json::from_str(text).ok()),
            hash: entry.compute_hash(),
        };
        write_line(&line);
        // One event may propose several calls, and each gets a line of its own.
        let kind = if task.is_erased { "erased_call" } else { "proposed" };
        for index in previous_call_count..task.calls.len() {
            write_line(&Line { kind, call: describe_call(index), content: None, ..line.clone() });
        }
    }
    output
}
