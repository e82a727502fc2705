//! A task's index members, counters, values and charges. New ways to find or count tasks are added here.

use super::{Call, Deferral, Task};
use crate::journal::Projection;
use crate::keys::{
    self, BatchedRequestMember, ClaimMember, ReadyMember, ReviewMember, ReviewTopic, TimerMember, WaiterMember,
};
use crate::search_index::{self, CallEntry, ShortId};
use crate::stored::StoredName;
use crate::task::event::{RateLimitCharge, Wait};
use crate::time_series;
use crate::wait_queue::WaitQueueKind;
use std::time::Duration;
use turno_store::{Charge, METERS, Write};
use turno_types::api::{Outcome, State};
use turno_types::time::Time;

impl Task {
    pub(super) fn project_task(&self, projection: &mut Projection) {
        self.project_status(projection);
        self.project_schedule(projection);
        self.project_costs(projection);
        self.project_batch_row(projection);
        for (index, call) in (0..).zip(&self.calls) {
            self.project_call(index, call, projection);
        }
        self.add_search_members(projection);
    }

    /// Returns the index writes that a task stored by release 0.1.0 lacks. They are idempotent.
    pub fn get_search_index_writes(&self) -> Vec<Write> {
        let mut projection = Projection::default();
        self.add_search_members(&mut projection);
        let mut writes = Vec::new();
        Projection::default().append_diff(&projection, &mut writes);
        writes
    }

    /// Returns the counter writes that move a reopened task out of the latency bucket in which release 0.1.0 counted
    /// it, which was measured from its submission. They are not idempotent.
    pub fn get_latency_corrections(&self) -> Vec<Write> {
        let [outdated, current] = [self.created_at, self.opened_at].map(|start| {
            let mut projection = Projection::default();
            self.add_time_series(start, &mut projection);
            projection
        });
        let mut writes = Vec::new();
        outdated.append_diff(&current, &mut writes);
        writes
    }

    fn add_search_members(&self, projection: &mut Projection) {
        let submitter = &self.facts.submitter.name;
        projection.add_member(keys::format_submitter_index(submitter), self.id.to_bytes());
        projection.add_member(keys::BY_TRACE_ID, search_index::encode_trace_member(self.id));
        if self.id.get_batch_id().is_none() {
            projection.add_member(keys::BY_SHORT_ID, ShortId::encode_member(self.id));
        }
        for (index, call) in (0..).zip(&self.calls).filter(|(_, call)| self.is_call_indexed(call)) {
            let position = call.get_position(self.get_call_id(index));
            let entry = CallEntry { position, agent: &self.submission.agent, submitter };
            projection
                .add_member(keys::format_call_index(call.get_indexed_tool_name(), call.get_outcome()), entry.encode());
        }
    }

    /// A pending call of a claimed task would leave an index again a moment later. Lists find it through the claim.
    fn is_call_indexed(&self, call: &Call) -> bool {
        call.get_outcome() != Outcome::Pending || !self.is_claimed()
    }

    /// Counts a finished task at its end, with a latency measured from `start`.
    fn add_time_series(&self, start: Time, projection: &mut Projection) {
        if let Some(end) = self.get_end().filter(|_| self.get_state().is_final()) {
            time_series::project_task_end(projection, end.status.state, start, end.time, self.cost);
        }
    }

    fn project_status(&self, projection: &mut Projection) {
        let status = self.get_status().to_key();
        self.add_to_counted_index(projection, keys::TASKS, [&self.submission.agent, "/", &status].concat());
        if let Some(batch) = self.id.get_batch_id() {
            projection.add_to_counter(keys::format_batch_group(batch), status, 1);
            if self.reopen_count > 0 {
                projection.add_to_counter(keys::format_batch_group(batch), keys::REOPENED, self.reopen_count.into());
            }
        }
        self.add_time_series(self.opened_at, projection);
        if let Some(snapshot) = &self.snapshot {
            projection.add_member(keys::format_snapshot_index(snapshot), self.id.to_bytes());
        }
        for key in self.submission.key_hash.iter().chain(&self.assigned_key_hashes) {
            projection.set_owner(keys::format_task_key(key), self.id);
        }
    }

    fn project_schedule(&self, projection: &mut Projection) {
        let task = self.id;
        let state = self.get_state();
        match (self.get_claim(), self.get_wait()) {
            (Some(claim), _) => {
                projection.add_member(keys::CLAIMS, ClaimMember { worker: &claim.worker, task }.encode())
            }
            _ if state == State::Queued => {
                projection.add_member(
                    keys::READY,
                    ReadyMember { task, queued_seq: if self.has_started { self.state_seq } else { 0 } }.encode(),
                );
            }
            (_, Some(Wait::Queue { permit, .. })) if !self.is_paused => {
                projection.add_member(keys::WAITING, WaiterMember { permit: permit.clone(), task }.encode());
            }
            _ => {}
        }
        match self.deferral {
            Some(Deferral { job: Some(job), is_outdated, .. }) => {
                let is_needed = !self.has_ended() && !is_outdated;
                projection.add_member(keys::BATCHED_REQUESTS, BatchedRequestMember { job, is_needed, task }.encode());
            }
            Some(_) => projection.add_member(keys::DEFERRED, task.to_bytes()),
            None => {}
        }
        if let Some(due_at) = self.get_next_timer() {
            projection.add_member(keys::TIMERS, TimerMember { due_at, task }.encode());
        }
        if let Some(queue) = self.get_pending_serial_queue() {
            projection.add_member(keys::SERIAL_PENDING, WaiterMember { permit: queue.to_permit(1), task }.encode());
        }
        if !state.is_final() {
            self.permits
                .iter()
                .for_each(|permit| projection.add_to_counter(METERS, permit.queue.to_string(), permit.amount));
        }
    }

    fn project_costs(&self, projection: &mut Projection) {
        let agent = &self.submission.agent;
        let (usage, cost) = self.reported_totals;
        let reserved = self.reservation.map_or(0, |reservation| reservation.amount.0);
        if let Some(batch) = self.id.get_batch_id().filter(|_| !self.turns.is_empty() || reserved > 0) {
            let counters = keys::format_batch_group(batch);
            usage
                .list_counters()
                .into_iter()
                .for_each(|(name, amount)| projection.add_to_counter(&counters, name, amount));
            projection.add_to_counter(counters, keys::COST, self.cost.0);
            // Maintained even without a budget, because `resume` may set one.
            let queue = WaitQueueKind::Budget.to_queue(batch).to_string();
            projection.add_to_counter(keys::RESERVED, &queue, reserved);
            projection.add_to_counter(METERS, queue, self.cost.0 + reserved);
        }
        for (name, amount) in
            usage.list_counters().into_iter().chain([(keys::COST, cost.0)]).filter(|(_, amount)| *amount > 0)
        {
            projection.add_to_counter(keys::USAGE, [agent, "/", name].concat(), amount);
        }
        let get_daily_meter = || WaitQueueKind::DailyBudget.to_queue(agent).to_string();
        if self.reservation.is_some_and(|reservation| reservation.is_daily) {
            projection.add_to_counter(METERS, get_daily_meter(), reserved);
            projection.add_to_counter(keys::RESERVED, get_daily_meter(), reserved);
        }
        for permit in self.permits.iter().filter(|permit| permit.queue.kind.is_budget()) {
            projection.add_to_counter(keys::RESERVED, permit.queue.to_string(), permit.amount);
        }
        for (seq, spent) in &self.daily_spend {
            let tag = self.encode_charge_tag(*seq, 0);
            let ttl = Duration::from_hours(24);
            projection.charges.insert((Charge { meter: get_daily_meter(), tag, amount: spent.0, ttl }, 0));
        }
    }

    fn project_call(&self, index: u32, call: &Call, projection: &mut Projection) {
        let tool = call.get_indexed_tool_name();
        let outcome = call.get_outcome();
        if self.is_call_indexed(call) {
            self.add_to_counted_index(projection, keys::CALLS, keys::format_call_counter(tool, outcome));
        }
        let is_current = index as usize >= self.superseded_call_count && call.duplicate_of.is_none();
        if let Some(batch) =
            self.id.get_batch_id().filter(|_| is_current && call.get_output().is_some() && outcome != Outcome::Ok)
        {
            projection.add_to_counter(
                keys::format_batch_group(batch),
                [keys::UNSUCCESSFUL_CALLS_PREFIX, outcome.to_stored_name()].concat(),
                1,
            );
        }
        if let Some(review) = call.get_open_review() {
            let member = ReviewMember {
                opened_at: review.time,
                id: self.get_review_id(review),
                agent: &self.submission.agent,
                tool,
            };
            let kind = review.get_kind();
            let topic = ReviewTopic { kind, agent: member.agent, tool }.to_key();
            let indexes = [ReviewMember::format_index(kind), keys::format_counter_index(keys::REVIEW_TOPICS, &topic)];
            for index in indexes
                .into_iter()
                .chain(self.id.get_batch_id().map(|batch| ReviewMember::format_batch_index(kind, batch)))
            {
                projection.add_member(index, member.encode());
            }
            projection.add_to_counter(keys::REVIEWS, kind.to_stored_name(), 1);
            projection.add_to_counter(keys::REVIEW_TOPICS, topic, 1);
        }

        let Some((_, start)) = &call.start else { return };
        if start.is_concurrency_limited && call.is_running() {
            projection.add_to_counter(METERS, WaitQueueKind::Concurrency.to_queue(tool).to_string(), 1);
        }
        // The call keeps its `once` value between attempts, so that no other call can acquire it.
        if let Some(once) = start.once_hash.as_ref().filter(|_| call.may_have_acted || outcome == Outcome::Pending) {
            projection.set_owner(keys::format_once_key(once), self.get_call_id(index));
        }
        let build_charge = |charge: &RateLimitCharge, attempt| Charge {
            meter: charge.permit.queue.to_string(),
            tag: self.encode_charge_tag(index, attempt),
            amount: charge.permit.amount,
            ttl: Duration::from_millis(charge.ttl_ms),
        };
        projection
            .charges
            .extend(call.attempt_charges.iter().map(|(attempt, charge)| (build_charge(charge, *attempt), 0)));
        let is_counted =
            |charge: &RateLimitCharge| call.may_have_acted || charge.counts_errors && outcome == Outcome::Error;
        let effect_charges = start.charges.iter().filter(|charge| !charge.counts_each_attempt && is_counted(charge));
        projection.charges.extend(effect_charges.map(|charge| (build_charge(charge, 0), call.attempt_count)));
    }

    /// Counts the task in the counter `name` of `group`, and adds it to that counter's index.
    fn add_to_counted_index(&self, projection: &mut Projection, group: &str, name: String) {
        projection.add_member(keys::format_counter_index(group, &name), self.id.to_bytes());
        projection.add_to_counter(group, name, 1);
    }

    fn encode_charge_tag(&self, number: u32, attempt: u32) -> Vec<u8> {
        [&self.id.to_bytes()[..], &number.to_be_bytes(), &attempt.to_be_bytes()].concat()
    }
}
