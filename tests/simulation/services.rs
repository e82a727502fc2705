//! The store and the queue, with injected latency, outages and lost responses.

use super::process::{ProcessRole, SimulatedProcess};
use super::state::Simulation;
use async_trait::async_trait;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::broadcast;
use turno_store::queue::{self, Consumer, Queue, QueueError};
use turno_store::{
    Commit, CommitOutcome, DumpOmission, DumpSink, FeedCursor, MeterReading, RangeScan, Result, Store, StoreError,
    Write,
};
use turno_types::id::LogId;
use turno_types::id::TaskId;
use turno_types::time::Time;

impl Simulation {
    async fn commit(&self, commit: Arc<Commit>) -> Result<CommitOutcome> {
        let outcome = self.store.apply_commit(commit.clone()).await;
        match &outcome {
            Ok(CommitOutcome::Applied) => self.record_check_result(self.checker.lock().check_commit(self, &commit)),
            Ok(CommitOutcome::GuardFailed(_)) => {}
            Err(error) => self
                .record_check_result(Err(format!("a commit would have overwritten part of a journal: {error}").into())),
        }
        outcome
    }
}

impl SimulatedProcess {
    async fn simulate_round_trip<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let simulation = &self.simulation;
        self.wait_until_runnable().await;
        simulation
            .sleep_random(if simulation.should_inject_fault("slow store", 0.004) { 100..900 } else { 1..4 })
            .await;
        if simulation.store_outage.is_active() || self.store_partition.is_active() {
            return Err(build_unavailable_error());
        }
        let answer = call.await;
        if simulation.has_faults_enabled() {
            simulation
                .sleep_random(if simulation.should_inject_fault("slow store", 0.004) { 100..900 } else { 0..3 })
                .await;
        }
        self.wait_until_runnable().await;
        answer
    }
}

fn build_unavailable_error() -> StoreError {
    StoreError::Unavailable("no answer".into())
}

#[async_trait]
impl Store for SimulatedProcess {
    async fn apply_commit(&self, commit: Arc<Commit>) -> Result<CommitOutcome> {
        let simulation = &self.simulation;
        if !matches!(commit.writes.first(), Some(Write::Append { .. })) {
            return self.simulate_round_trip(simulation.commit(commit)).await;
        }
        self.inject_process_fault().await;
        if simulation.should_inject_fault("late commit", 0.04) {
            // An embedded store dies with its process. A server may still find the commit in its socket.
            let simulation = simulation.clone();
            let killed = (self.role == ProcessRole::Embedded).then(|| self.killed.clone());
            tokio::spawn(async move {
                simulation.sleep_random(if simulation.sample_bool(0.7) { 40..70 } else { 1..3000 }).await;
                if !killed.is_some_and(|killed| killed.is_cancelled()) {
                    _ = simulation.commit(commit).await;
                }
            });
            return Err(build_unavailable_error());
        }
        let committed = self.simulate_round_trip(simulation.commit(commit)).await;
        self.inject_process_fault().await;
        if simulation.should_inject_fault("lost answer", 0.04) { Err(build_unavailable_error()) } else { committed }
    }

    async fn read_logs(&self, logs: &[(LogId, u32)]) -> Result<Vec<Vec<Bytes>>> {
        self.simulate_round_trip(self.simulation.store.read_logs(logs)).await
    }

    async fn read_logs_up_to(&self, logs: &[(LogId, u32)], max_bytes: usize) -> Result<Vec<Vec<Bytes>>> {
        self.simulate_round_trip(self.simulation.store.read_logs_up_to(logs, max_bytes)).await
    }

    async fn get_values(&self, keys: &[String]) -> Result<Vec<Option<Bytes>>> {
        self.simulate_round_trip(self.simulation.store.get_values(keys)).await
    }

    async fn scan_indexes(&self, scans: &[RangeScan]) -> Result<Vec<Vec<Bytes>>> {
        self.simulate_round_trip(self.simulation.store.scan_indexes(scans)).await
    }

    async fn get_counters(&self, groups: &[String]) -> Result<Vec<BTreeMap<String, i64>>> {
        self.simulate_round_trip(self.simulation.store.get_counters(groups)).await
    }

    async fn read_meters(&self, names: &[String]) -> Result<Vec<MeterReading>> {
        self.simulate_round_trip(self.simulation.store.read_meters(names)).await
    }

    async fn read_feed(&self, after: FeedCursor, limit: usize) -> Result<Vec<(FeedCursor, Bytes)>> {
        self.simulate_round_trip(self.simulation.store.read_feed(after, limit)).await
    }

    async fn trim_feed(&self, cursor: FeedCursor) -> Result<()> {
        self.simulate_round_trip(self.simulation.store.trim_feed(cursor)).await
    }

    async fn dump_snapshot(&self, out: DumpSink) -> Result<Vec<DumpOmission>> {
        self.simulate_round_trip(self.simulation.store.dump_snapshot(out)).await
    }

    async fn purge_deleted_data(&self) -> Result<()> {
        self.simulate_round_trip(self.simulation.store.purge_deleted_data()).await
    }

    async fn read_clock(&self) -> Result<Time> {
        self.simulate_round_trip(self.simulation.store.read_clock()).await
    }

    async fn publish_notification(&self, message: Bytes) {
        self.wait_until_runnable().await;
        for other in self.simulation.list_live_processes() {
            if !std::ptr::eq(&*other, self) && !self.simulation.should_inject_fault("lost notice", 0.1) {
                _ = other.notifications.send(message.clone());
            }
        }
    }

    fn subscribe_to_notifications(&self) -> broadcast::Receiver<Bytes> {
        self.notifications.subscribe()
    }

    fn is_exclusive(&self) -> bool {
        self.role == ProcessRole::Embedded
    }
}

#[async_trait]
impl Queue for SimulatedProcess {
    async fn publish_messages(&self, messages: Vec<Vec<TaskId>>) -> queue::Result<()> {
        self.check_health().await?;
        for message in messages {
            let simulation = &self.simulation;
            let copies = if simulation.should_inject_fault("lost message", 0.05) {
                0
            } else {
                1 + u8::from(simulation.should_inject_fault("doubled message", 0.2))
            };
            for _ in 0..copies {
                let simulation = simulation.clone();
                let message = message.clone();
                tokio::spawn(async move {
                    simulation
                        .sleep_random(if simulation.should_inject_fault("late message", 0.05) {
                            100..5000
                        } else {
                            1..3
                        })
                        .await;
                    simulation.queue.publish_messages(vec![message]).await
                });
            }
        }
        Ok(())
    }

    async fn create_consumer(&self) -> queue::Result<Box<dyn Consumer>> {
        self.check_health().await?;
        self.simulation.queue.create_consumer().await
    }

    async fn check_health(&self) -> queue::Result<()> {
        self.simulation.sleep_random(1..3).await;
        self.wait_until_runnable().await;
        if self.simulation.broker_outage.is_active() { Err(QueueError("no answer".into())) } else { Ok(()) }
    }
}
