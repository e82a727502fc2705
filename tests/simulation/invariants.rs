//! Folds every applied commit independently, and checks the store against the result.

use super::state::{CONFIG, CheckResult, Simulation, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use turno_core::batch::Batch;
use turno_core::cluster::ClusterState;
use turno_core::journal::{Aggregate, ChangeRecord, Entry, Journal, Projection};
use turno_core::keys;
use turno_core::task::Task;
use turno_core::task::event::Wait;
use turno_core::wait_queue::WaitQueueKind;
use turno_dispatcher::consumers::{self, ConsumerContext};
use turno_store::{Commit, IndexRange, Store, Write};
use turno_types::api::{Outcome, State};
use turno_types::id::LogId;
use turno_types::id::{JournalOwner, TaskId};
use turno_types::time::Time;

#[derive(Default)]
pub struct InvariantChecker {
    pub tasks: BTreeMap<TaskId, Journal<Task>>,
    pub batches: BTreeMap<LogId, Journal<Batch>>,
    cluster_journals: BTreeMap<LogId, Journal<ClusterState>>,
    /// Each task's entries as text, for the failure report.
    pub event_logs: BTreeMap<TaskId, Vec<String>>,
    /// The task, the review and the user.
    pub decisions: BTreeSet<(TaskId, u64, String)>,
    /// How many entries of each journal the change feed has delivered, with no gap.
    exported_counts: BTreeMap<LogId, u32>,
    /// When each key outside the projections, such as a heartbeat, was last set.
    last_set_times: BTreeMap<String, Time>,
    /// The names that journals have written to.
    indexes: BTreeSet<String>,
    groups: BTreeSet<String>,
    keys: BTreeSet<String>,
}

impl InvariantChecker {
    pub fn check_commit(&mut self, simulation: &Simulation, commit: &Commit) -> CheckResult {
        match commit.writes.first() {
            Some(Write::Append { log, .. } | Write::Drop { log }) if is_checked_log(*log) => {}
            Some(Write::Set { key, value: Some(_) }) => {
                self.last_set_times.insert(key.clone(), simulation.now());
                return Ok(());
            }
            _ => return Ok(()),
        }
        for write in &commit.writes {
            match write {
                Write::Append { log, entries, .. } => self.append(simulation, *log, entries)?,
                Write::Drop { log } => {
                    let id = TaskId::from_bytes(log.0);
                    ensure!(self.get_batch(id).is_some_and(|batch| !batch.is_open), "{id} was accepted, and is gone");
                    self.tasks.remove(&id);
                }
                Write::Insert { index, .. } => _ = self.indexes.insert(index.clone()),
                Write::Add { group, .. } => _ = self.groups.insert(group.clone()),
                Write::Set { key, .. } if !key.starts_with("progress/") => _ = self.keys.insert(key.clone()),
                _ => {}
            }
        }
        Ok(())
    }

    fn append(&mut self, simulation: &Simulation, log: LogId, entries: &[Bytes]) -> CheckResult {
        let subject = JournalOwner::from_log_id(log);
        for entry in entries {
            let entry = Entry::decode(entry).unwrap();
            simulation.record_step((log, entry.kind, entry.actor, entry.body.unwrap().content));
            simulation.increment_counter(entry.kind);
            match subject {
                JournalOwner::Task(id) => self.check_task_entry(simulation, id, &entry)?,
                JournalOwner::Batch(_) => replay(&mut self.batches, log, log, &entry)?,
                JournalOwner::Cluster(_) => replay(&mut self.cluster_journals, log, log, &entry)?,
            }
        }
        if let JournalOwner::Task(id) = subject { check_task_is_indexed(&self.tasks[&id]) } else { Ok(()) }
    }

    fn check_task_entry(&mut self, simulation: &Simulation, id: TaskId, entry: &Entry) -> CheckResult {
        let Entry { seq, time, kind, actor, .. } = *entry;
        let content = entry.body.unwrap().content;
        self.event_logs.entry(id).or_default().push(format!("{seq} {} {actor} {kind} {content}", time.to_timestamp()));
        let get_worker = self.tasks.get(&id).and_then(|task| Some(keys::format_worker_key(&task.get_claim()?.worker)));
        replay(&mut self.tasks, id, id.to_log_id(), entry)?;
        let task = &self.tasks[&id];
        let field = |pointer| serde_json::from_str::<Value>(content).ok()?.pointer(pointer)?.as_u64();
        match kind {
            "started" => {
                let tool = &task.calls[field("/call").unwrap() as usize].tool;
                let is_paused = |cluster_journals: &Journal<ClusterState>| {
                    cluster_journals
                        .find_suspension(WaitQueueKind::Pause, "")
                        .or(cluster_journals.find_suspension(WaitQueueKind::Pause, tool))
                        .is_some()
                };
                let is_held = self.get_batch(id).is_some_and(|batch| batch.is_paused || batch.cancelled_at.is_some());
                ensure!(
                    !task.is_paused && !is_held && !self.cluster_journals.values().any(is_paused),
                    "{id} started when stopped"
                );
            }
            "answered" => {
                let max_turns = CONFIG.agents[&task.submission.agent].max_turns;
                ensure!(task.conversation.turn_count <= max_turns, "{id} has taken more than {max_turns} turns");
            }
            "decided" => _ = self.decisions.insert((id, field("/ruling/request").unwrap(), actor.into())),
            "abandoned" if actor.starts_with("worker") => {
                ensure!(is_poison_task(task), "{id} is harmless, and its worker could not drive it");
            }
            "abandoned" if !simulation.is_embedded() => {
                let heartbeat_age = self
                    .last_set_times
                    .get(&get_worker.unwrap())
                    .map(|last_set_times| simulation.now().duration_since(*last_set_times));
                ensure!(
                    heartbeat_age.is_none_or(|age| age >= CONFIG.worker.lease / 2),
                    "{id} was taken from a live worker"
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn get_batch(&self, task: TaskId) -> Option<&Batch> {
        Some(&self.batches[&task.get_batch_id()?.to_log_id()])
    }

    /// Returns a task that has not reached a stable state, if any.
    pub fn find_unsettled_task(&self) -> Option<&Task> {
        // A task that waits for the daily budget is stable until the next day.
        let is_settled = |task: &Task| match task.get_wait() {
            Some(Wait::Queue { permit, .. }) => permit.queue.kind == WaitQueueKind::DailyBudget && !task.is_paused,
            _ => task.get_state().is_final() && !task.has_in_doubt_call() && !task.is_claimed(),
        };
        self.tasks.values().map(|task| &**task).find(|task| !is_settled(task))
    }

    fn sum_projections(&self) -> Projection {
        let mut sum = Projection::default();
        self.tasks.values().for_each(|task| task.project(&mut sum));
        self.batches.values().for_each(|batch| batch.project(&mut sum));
        sum.counters.retain(|_, amount| *amount != 0);
        sum
    }
}

/// The cluster's other journals, such as its checkpoints, contain hashes of unseeded salts.
fn is_checked_log(log: LogId) -> bool {
    log == keys::CLUSTER_LOG || !matches!(JournalOwner::from_log_id(log), JournalOwner::Cluster(_))
}

pub fn is_poison_task(task: &Task) -> bool {
    ["killer", "panicker", "cursed"].iter().any(|group| task.submission.prompt.starts_with(group))
}

fn replay<K: Ord, F: Aggregate>(all: &mut BTreeMap<K, Journal<F>>, key: K, log: LogId, entry: &Entry) -> CheckResult {
    all.entry(key).or_insert_with(|| Journal::new(log)).replay_entry(entry).map_err(|error| error.to_string().into())
}

/// An open task is in an index that will wake it, and a waiting one is neither claimed nor ready.
fn check_task_is_indexed(task: &Journal<Task>) -> CheckResult {
    let id = task.id;
    let projection = task.compute_projection();
    let is_in = |prefix: &str| projection.members.iter().any(|(index, _)| index.starts_with(prefix));
    match task.get_state() {
        State::Queued => {
            ensure!(is_in(keys::READY), "{id} is queued, and not among the ready");
        }
        State::Running => {
            ensure!(is_in(keys::CLAIMS), "{id} runs, but has no claim");
        }
        State::Waiting => {
            ensure!(!is_in(keys::READY) && !is_in(keys::CLAIMS), "{id} waits, but is claimed or ready");
            let will_wake = [keys::WAITING, keys::TIMERS, keys::REVIEWS].into_iter().any(is_in);
            ensure!(task.get_status().reason.is_some() && (will_wake || task.is_paused), "{id} waits for nothing");
        }
        _ => {}
    }
    Ok(())
}

/// Once quiescent, the journals match the call log, and the rest of the store equals the sum of their projections.
pub async fn check_final_state(simulation: &Simulation) -> CheckResult {
    let (indexes, groups, keys, expected, waits) = {
        let checker = simulation.checker.lock();
        let call_log = simulation.call_log.lock();
        let mut waits = Vec::new();
        for (id, task) in &checker.tasks {
            ensure!(
                checker.exported_counts.get(&id.to_log_id()) == Some(&task.get_saved_count()),
                "not all of {id} has reached the traces"
            );
            for (index, call) in (0..).zip(&task.calls).filter(|(_, call)| !call.is_read()) {
                let outcome = call.get_outcome();
                let has_side_effect = call_log.has_side_effect(task.get_call_id(index));
                ensure!(
                    (outcome == Outcome::Ok) == has_side_effect,
                    "call {index} of {id} is {outcome}, and acted: {has_side_effect}"
                );
            }
            if let Some(Wait::Queue { permit, .. }) = task.get_wait() {
                waits.push(permit.clone());
            }
        }
        let list = |names: &BTreeSet<String>| names.iter().cloned().collect::<Vec<_>>();
        (list(&checker.indexes), list(&checker.groups), list(&checker.keys), checker.sum_projections(), waits)
    };

    if let Some(first) = waits.first() {
        let used = simulation.store.read_meters(&[first.queue.to_string()]).await.unwrap()[0].used;
        let capacity = first.queue.get_capacity(&CONFIG, None).unwrap() - used;
        ensure!(first.amount > capacity, "a task waits in {}, which has room for it", first.queue);
    }

    let mut found = Projection::default();
    let scans: Vec<_> = indexes.iter().map(|index| IndexRange::from_index(index).scan_first(usize::MAX)).collect();
    for (index, members) in indexes.iter().zip(simulation.store.scan_indexes(&scans).await.unwrap()) {
        members.into_iter().for_each(|member| found.add_member(index, member));
    }
    for (group, counters) in groups.iter().zip(simulation.store.get_counters(&groups).await.unwrap()) {
        counters.into_iter().for_each(|(name, amount)| found.add_to_counter(group, name, amount));
    }
    let values = simulation.store.get_values(&keys).await.unwrap();
    found.values = keys.into_iter().zip(values).filter_map(|(key, value)| Some((key, value?))).collect();
    let mut drift = Vec::new();
    found.append_diff(&Projection { charges: BTreeSet::new(), ..expected }, &mut drift);
    ensure!(drift.is_empty(), "the store would match its journals after these writes: {drift:?}");
    Ok(())
}

/// Replaces the span exporter.
pub struct MockTraceExporter(pub Arc<Simulation>);

#[async_trait]
impl consumers::FeedConsumer for MockTraceExporter {
    fn get_name(&self) -> &str {
        "traces"
    }

    async fn process_changes(
        &self,
        _: &ConsumerContext,
        records: &[ChangeRecord],
    ) -> Result<(), consumers::ConsumerError> {
        if self.0.should_inject_fault("dead collector", 0.1) {
            return Err("no answer".into());
        }
        let mut checker = self.0.checker.lock();
        for record in records {
            let exported_counts = checker.exported_counts.entry(record.log).or_default();
            if record.from <= *exported_counts {
                *exported_counts = record.to.max(*exported_counts);
            }
        }
        Ok(())
    }
}
