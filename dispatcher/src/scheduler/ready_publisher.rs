//! Publishes ready tasks to the queue, with weighted fair queuing across partitions.
//!
//! It writes nothing to the store. A task leaves the ready index when a worker claims it, so a lost message is
//! published again. Outstanding messages are limited to about the workers' capacity, so a small batch overtakes a large
//! one.

use super::Scheduler;
use crate::error::ServiceError;
use crate::index_scans::scan_group_heads;
use crate::supervisor::wait_for_notification;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use turno_core::keys::{self, Partition, ReadyMember, TaskStatus};
use turno_core::repository::Notification;
use turno_core::repository::heartbeat::Heartbeat;
use turno_store::queue;
use turno_types::api::State;
use turno_types::id::JournalOwner;

/// A message is considered lost if workers have been idle this long since it was sent, or have claimed one this much
/// newer.
const MESSAGE_TIMEOUT: Duration = Duration::from_millis(1500);
/// The interval of the scan that compensates for lost notifications.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// In addition to the free slots, the tasks that the cluster claims in this period are kept outstanding, to hide the
/// round trip.
const LOOKAHEAD: Duration = Duration::from_millis(100);

struct ReadyPublisher {
    partitions: BTreeMap<Partition, PartitionState>,
    slot_count: usize,
    worker_count: usize,
    /// The number of recent claims, decaying exponentially with time constant `LOOKAHEAD`.
    recent_claims: f64,
    last_pass_at: Instant,
    /// When there was last no free slot.
    last_saturated_at: Instant,
    /// When the newest message that has been claimed was sent.
    latest_claimed_sent_at: Instant,
    /// The `finish_time` of the last published task. A new partition starts from it.
    virtual_time: f64,
    /// The workers have enough queued for this long, and waiting yields fewer, larger messages.
    publish_delay: Duration,
}

#[derive(Default)]
struct PartitionState {
    sent: BTreeMap<Bytes, Instant>,
    /// Tasks published, divided by the partition's weight. The partition with the lowest value goes next.
    finish_time: f64,
    /// How many to read beyond those that were sent.
    read_ahead_count: usize,
}

pub async fn publish_ready_tasks(scheduler: &Scheduler) -> Result<Infallible, ServiceError> {
    let mut notifications = scheduler.repository.notifications.subscribe();
    let now = Instant::now();
    let partitions = BTreeMap::new();
    let recent_claims = 0.0;
    let virtual_time = 0.0;
    let publish_delay = Duration::ZERO;
    let mut publisher = ReadyPublisher {
        partitions,
        slot_count: 0,
        worker_count: 0,
        recent_claims,
        last_pass_at: now,
        last_saturated_at: now,
        latest_claimed_sent_at: now,
        virtual_time,
        publish_delay,
    };
    let mut next_poll_at = now;
    let mut have_workers_changed = false;
    loop {
        if Instant::now() >= next_poll_at {
            for head in scan_group_heads(&scheduler.repository, keys::READY, |member| &member[..16]).await? {
                publisher
                    .partitions
                    .entry(ReadyMember::parse(&head).and_then(|ready| ready.task.get_batch_id()))
                    .or_default();
            }
            next_poll_at = Instant::now() + POLL_INTERVAL;
            have_workers_changed = true;
        }
        if std::mem::take(&mut have_workers_changed) {
            let heartbeats = Heartbeat::load_all(&scheduler.repository).await?;
            publisher.worker_count = heartbeats.len();
            publisher.slot_count = heartbeats.values().map(|heartbeat| heartbeat.slot_count as usize).sum();
        }
        while !publisher.partitions.is_empty() && publisher.publish_pass(scheduler).await? {}
        if !publisher.publish_delay.is_zero() {
            sleep(std::mem::take(&mut publisher.publish_delay)).await;
        }

        let timeout = if publisher.partitions.is_empty() { POLL_INTERVAL } else { POLL_INTERVAL / 4 };
        wait_for_notification(&mut notifications, timeout, |notification| {
            match notification {
                Notification::TaskReady(partition) => _ = publisher.partitions.entry(*partition).or_default(),
                Notification::JournalChanged(log) if let JournalOwner::Batch(id) = JournalOwner::from_log_id(*log) => {
                    publisher.partitions.entry(Some(id)).or_default();
                }
                Notification::WorkersChanged => have_workers_changed = true,
                Notification::SlotFreed => return !publisher.partitions.is_empty(),
                _ => return false,
            }
            true
        })
        .await;
    }
}

impl ReadyPublisher {
    /// Publishes as many tasks as there is capacity for. Returns whether it read too few to fill that capacity.
    async fn publish_pass(&mut self, scheduler: &Scheduler) -> Result<bool, ServiceError> {
        let mut scans = Vec::new();
        let mut weights = Vec::new();
        for (partition, partition_state) in &self.partitions {
            let batch = match partition {
                Some(id) => Some(scheduler.repository.get_batch(*id).await?),
                None => None,
            };
            let last_row = batch.as_ref().map_or(0, |batch| batch.get_last_startable_row());
            scans.push(
                ReadyMember::get_partition_range(*partition, last_row)
                    .scan_first(partition_state.sent.len() + partition_state.read_ahead_count.max(16)),
            );
            weights.push(batch.map_or(1, |batch| batch.spec.priority.max(1)));
        }
        let (scan_results, counters) = tokio::try_join!(
            scheduler.repository.store.scan_indexes(&scans),
            scheduler.repository.get_counters(keys::TASKS)
        )?;
        let is_running =
            |name: &str| TaskStatus::parse_counter_name(name).is_some_and(|(_, status)| status.state == State::Running);
        let running: i64 = counters.iter().filter(|(name, _)| is_running(name)).map(|(_, count)| count).sum();

        let now = Instant::now();
        let free_slot_count = self.slot_count.saturating_sub(running as usize);
        self.recent_claims *= (-(now - self.last_pass_at).div_duration_f64(LOOKAHEAD)).exp();
        self.last_pass_at = now;
        self.last_saturated_at = if free_slot_count == 0 { now } else { self.last_saturated_at };
        let mut candidates = Vec::new();
        for (index, (partition_state, members)) in self.partitions.values_mut().zip(&scan_results).enumerate() {
            let has_more = members.len() == scans[index].limit;
            partition_state.sent.retain(|member, sent| {
                let is_unread = has_more && members.last().is_some_and(|last| member > last);
                if !is_unread && members.binary_search(member).is_err() {
                    self.recent_claims += 1.0;
                    self.latest_claimed_sent_at = self.latest_claimed_sent_at.max(*sent);
                    return false;
                }
                now < self.last_saturated_at.max(*sent) + MESSAGE_TIMEOUT
                    && self.latest_claimed_sent_at < *sent + MESSAGE_TIMEOUT
            });
            let unsent = members.iter().filter(|member| !partition_state.sent.contains_key(*member));
            // An idle partition accumulates no credit, but keeps the part of a step that it has already waited.
            let step = 1.0 / f64::from(weights[index]);
            let start = partition_state.finish_time.max(self.virtual_time - step);
            candidates.extend(unsent.zip(1..).map(|(member, rank)| (start + step * f64::from(rank), index, member)));
        }

        let outstanding: usize = self.partitions.values().map(|partition_state| partition_state.sent.len()).sum();
        let capacity = (free_slot_count + self.slot_count.min(self.recent_claims as usize)).saturating_sub(outstanding);
        candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
        candidates.truncate(capacity);
        let queued = (outstanding + candidates.len()).saturating_sub(free_slot_count);
        self.publish_delay = LOOKAHEAD.mul_f64((queued as f64 / self.recent_claims.max(1.0)).min(1.0) / 3.0);
        let tasks: Vec<_> =
            candidates.iter().filter_map(|(.., member)| Some(ReadyMember::parse(member)?.task)).collect();
        if !tasks.is_empty() {
            scheduler.queue.publish_messages(queue::pack_messages(&tasks, self.worker_count)).await?;
        }

        let mut partitions: Vec<_> = self.partitions.values_mut().collect();
        partitions.iter_mut().for_each(|partition_state| partition_state.read_ahead_count = 0);
        for (finish_time, index, member) in &candidates {
            let partition_state = &mut partitions[*index];
            self.virtual_time = *finish_time;
            partition_state.finish_time = *finish_time;
            partition_state.read_ahead_count += 2;
            partition_state.sent.insert((*member).clone(), now);
        }
        let mut lengths = scan_results.iter().map(Vec::len);
        self.partitions.retain(|_, _| lengths.next().is_some_and(|length| length > 0));
        Ok(candidates.len() < capacity
            && scan_results.iter().zip(&scans).any(|(scan_results, scan)| scan_results.len() == scan.limit))
    }
}
