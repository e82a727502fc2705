//! The data that remains when a task is erased: enough to preserve its counters, views and guarantees.

use super::{Approver, Call, Task, TaskEnd, TaskPhase, Turn};
use crate::journal::{Aggregate, EventMetadata};
use crate::keys::TaskStatus;
use crate::stored;
use crate::task::event::{CallStart, Submission};
use serde::{Deserialize, Serialize};
use turno_types::api::{Outcome, Reason, State};
use turno_types::digest::Digest;
use turno_types::json::Json;
use turno_types::money::{Usage, Usd};
use turno_types::time::Time;
use turno_types::tool::Effect;

/// The placeholder that views show for erased text.
pub const ERASED: &str = "(erased)";

/// Contains no text from a customer, a model or a tool, except as keyed hashes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tombstone {
    submitter: String,
    agent: String,
    #[serde(rename = "owned_key")]
    key_hash: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "later_keys")]
    assigned_key_hashes: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    row_identity: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source_row: Option<u32>,
    #[serde(default)]
    superseded_call_count: usize,
    #[serde(rename = "pin")]
    snapshot: Option<Digest>,
    #[serde(rename = "created")]
    created_at: Time,
    /// The time of its latest reply or retry, if it had one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "reopened")]
    reopened_at: Option<Time>,
    #[serde(rename = "ended")]
    ended_at: Time,
    #[serde(with = "stored::name")]
    state: State,
    #[serde(default, with = "stored::optional_name")]
    reason: Option<Reason>,
    #[serde(with = "stored::StoredUsage")]
    usage: Usage,
    cost: Usd,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    cost_is_estimate: bool,
    #[serde(rename = "reopenings")]
    reopen_count: u32,
    calls: Vec<CallTombstone>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct CallTombstone {
    tool: String,
    #[serde(default, with = "stored::optional_name")]
    effect: Option<Effect>,
    #[serde(with = "stored::name")]
    outcome: Outcome,
    approvers: Vec<String>,
    seq: u32,
    proposed_at: Time,
    #[serde(rename = "asked")]
    review_seqs: Vec<u32>,
    #[serde(rename = "attempts")]
    attempt_count: u32,
    may_have_acted: bool,
    /// Kept for its `once` value. Its charges are removed, because their amounts may derive from the input.
    start: Option<(Time, CallStart)>,
}

impl Task {
    /// Returns whether the task is final and has no claim, deferred request or in-doubt write.
    pub fn is_quiescent(&self) -> bool {
        self.get_state().is_final() && !self.is_claimed() && self.deferral.is_none() && !self.has_in_doubt_call()
    }

    /// Returns `None` unless the task is quiescent.
    pub fn to_tombstone(&self) -> Option<Tombstone> {
        let end = self.get_end().filter(|_| self.is_quiescent())?;
        let to_call_tombstone = |call: &Call| CallTombstone {
            tool: call.get_indexed_tool_name().into(),
            effect: call.effect,
            outcome: call.get_outcome(),
            approvers: call.approvers.iter().map(|approver| approver.name.clone()).collect(),
            seq: call.seq,
            proposed_at: call.proposed_at,
            review_seqs: call.review_seqs.clone(),
            attempt_count: call.attempt_count,
            may_have_acted: call.may_have_acted,
            start: call.start.clone().map(|(time, start)| (time, CallStart { charges: Vec::new(), ..start })),
        };
        Some(Tombstone {
            submitter: self.facts.submitter.name.clone(),
            agent: self.submission.agent.clone(),
            key_hash: self.submission.key_hash.clone(),
            assigned_key_hashes: self.assigned_key_hashes.clone(),
            row_identity: self.submission.row_identity.clone(),
            source_row: self.submission.source_row,
            superseded_call_count: self.superseded_call_count,
            snapshot: self.snapshot,
            created_at: self.created_at,
            reopened_at: (self.opened_at != self.created_at).then_some(self.opened_at),
            ended_at: end.time,
            state: end.status.state,
            reason: end.status.reason,
            usage: self.usage,
            cost: self.cost,
            cost_is_estimate: self.has_estimated_cost(),
            reopen_count: self.reopen_count,
            calls: self.calls.iter().map(to_call_tombstone).collect(),
        })
    }

    /// The result is the same whether or not the events before this one were read with their text.
    pub(super) fn apply_tombstone(&mut self, metadata: EventMetadata, tombstone: Tombstone) {
        let Tombstone {
            submitter,
            agent,
            key_hash,
            snapshot,
            created_at,
            ended_at,
            state,
            reason,
            usage,
            cost,
            calls,
            ..
        } = tombstone;
        *self = Self {
            reopen_count: tombstone.reopen_count,
            assigned_key_hashes: tombstone.assigned_key_hashes,
            ..Self::new_empty(self.id.to_log_id())
        };
        let submission = Submission { agent, key_hash, prompt: ERASED.into(), ..Submission::default() };
        self.apply_submission(EventMetadata { seq: 0, time: created_at, actor: &submitter }, submission);
        self.submission.row_identity = tombstone.row_identity;
        self.submission.source_row = tombstone.source_row;
        self.superseded_call_count = tombstone.superseded_call_count;
        self.opened_at = tombstone.reopened_at.unwrap_or(created_at);
        let detail = Some(format!("{} erased its text at {:.0}", metadata.actor, metadata.time.to_timestamp()));
        let end = TaskEnd { status: TaskStatus { state, reason }, detail, time: ended_at };
        self.phase = TaskPhase::Ended { end, claim: None };
        self.snapshot = snapshot;
        self.usage = usage;
        self.cost = cost;
        self.is_erased = true;
        self.turns.push(Turn {
            text: String::new(),
            stop_reason: None,
            usage,
            cost,
            cost_is_estimate: tombstone.cost_is_estimate,
            time: ended_at,
        });
        for stored_call in calls {
            let proposal = EventMetadata { seq: stored_call.seq, time: stored_call.proposed_at, ..metadata };
            let mut call = Call::new_proposal(proposal, "".into(), stored_call.tool.into(), Json::default());
            call.end_unsuccessfully(EventMetadata { time: ended_at, ..metadata }, stored_call.outcome, ERASED);
            call.approvers = stored_call
                .approvers
                .into_iter()
                .map(|name| Approver { name, roles: Vec::new(), time: ended_at })
                .collect();
            call.effect = stored_call.effect;
            call.review_seqs = stored_call.review_seqs;
            call.attempt_count = stored_call.attempt_count;
            call.may_have_acted = stored_call.may_have_acted;
            call.start = stored_call.start;
            self.calls.push(call);
        }
    }
}
