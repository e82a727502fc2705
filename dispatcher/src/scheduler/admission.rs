//! Tracks the non-empty wait queues, and decides when each may release tasks.

use super::Scheduler;
use super::waiters::{POLL_INTERVAL, admit_waiters, list_waiters, release_waiters};
use super::{CHUNK_SIZE, get_name_prefix};
use crate::index_scans::scan_group_heads;
use crate::supervisor::wait_for_notification;
use futures_util::future::try_join_all;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use turno_core::keys::{self, WaiterMember};
use turno_core::repository::Notification;
use turno_core::repository::heartbeat::Heartbeat;
use turno_core::task::event::Event;
use turno_core::wait_queue::{WaitQueue, WaitQueueKind};
use turno_store as store;
use turno_types::id::JournalOwner;

/// After an outage, the number of tasks released at once doubles at this interval.
const RAMP_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
struct QueueSchedule {
    due: Instant,
    /// The time and size of the last unmetered release.
    last_release: Option<(Instant, usize)>,
}

/// What a wait queue currently allows.
enum Admission {
    Closed(Duration),
    /// Releases this many waiters, without permits.
    Open(usize),
    /// Admits as many waiters as fit in this capacity.
    Metered(i64),
}

pub async fn run_admission(scheduler: &Scheduler) -> store::Result<Infallible> {
    let mut notifications = scheduler.repository.notifications.subscribe();
    let mut next_poll_at = Instant::now();
    let mut schedules = BTreeMap::<WaitQueue, QueueSchedule>::new();
    let new_schedule = || QueueSchedule { due: Instant::now(), last_release: None };
    loop {
        if Instant::now() >= next_poll_at {
            for waiter in scan_group_heads(&scheduler.repository, keys::WAITING, get_name_prefix)
                .await?
                .iter()
                .filter_map(|head| WaiterMember::parse(head))
            {
                schedules.entry(waiter.permit.queue).or_insert_with(new_schedule);
            }
            next_poll_at = Instant::now() + POLL_INTERVAL;
        }
        let now = Instant::now();
        let mut due: Vec<_> = schedules
            .iter()
            .filter(|(_, schedule)| schedule.due <= now)
            .map(|(queue, schedule)| (queue.clone(), *schedule))
            .collect();
        due.sort_by_key(|(_, schedule)| schedule.due);
        due.truncate(CHUNK_SIZE);
        let served = try_join_all(due.iter().map(|(queue, schedule)| serve_queue(scheduler, queue, *schedule))).await?;
        for ((queue, _), schedule) in due.into_iter().zip(served) {
            match schedule {
                Some(schedule) => schedules.insert(queue, schedule),
                None => schedules.remove(&queue),
            };
        }
        // A busy queue is notified constantly, so this delay coalesces notifications.
        sleep(Duration::from_millis(2)).await;

        let wake_at = schedules.values().map(|schedule| schedule.due).fold(next_poll_at, Instant::min);
        wait_for_notification(&mut notifications, wake_at.saturating_duration_since(Instant::now()), |notification| {
            if let Notification::QueueChanged(queue) = notification {
                schedules.entry(queue.clone()).or_insert_with(new_schedule).due = now;
                return true;
            }
            let is_relevant = matches!(
                notification,
                Notification::WorkersChanged | Notification::JournalChanged(_) | Notification::CircuitBreakersChanged
            );
            is_relevant
                && schedules
                    .iter_mut()
                    .filter(|(queue, _)| affects_queue(notification, queue))
                    .map(|(_, schedule)| schedule.due = now)
                    .count()
                    > 0
        })
        .await;
    }
}

fn affects_queue(notification: &Notification, queue: &WaitQueue) -> bool {
    match (notification, queue.kind) {
        (Notification::WorkersChanged, WaitQueueKind::Bulkhead) => true,
        (Notification::CircuitBreakersChanged, kind) => kind.is_outage(),
        (Notification::JournalChanged(log), WaitQueueKind::Pause) => *log == keys::CLUSTER_LOG,
        (Notification::JournalChanged(log), _) => {
            queue.get_batch_id().is_some_and(|batch| JournalOwner::from_log_id(*log) == JournalOwner::Batch(batch))
        }
        _ => false,
    }
}

/// Returns the queue's next schedule, or `None` if it is empty.
async fn serve_queue(
    scheduler: &Scheduler,
    queue: &WaitQueue,
    schedule: QueueSchedule,
) -> store::Result<Option<QueueSchedule>> {
    let reschedule = |after: Duration| Some(QueueSchedule { due: Instant::now() + after, ..schedule });
    let Some(head) = list_waiters(scheduler, queue, 1).await?.pop() else { return Ok(None) };
    Ok(match get_admission(scheduler, queue, &schedule).await? {
        Admission::Closed(after) => reschedule(after),
        Admission::Open(count) => {
            release_waiters(scheduler, list_waiters(scheduler, queue, count).await?, |_| {
                (Event::WaitEnded {}, Vec::new())
            })
            .await?;
            Some(QueueSchedule { due: Instant::now(), last_release: Some((Instant::now(), count)) })
        }
        // The request exceeds the configured capacity, so the planner must evaluate it again. A batch's budget can be
        // raised.
        Admission::Metered(allowance) if head.permit.amount > allowance && !can_grow(queue) => {
            release_waiters(scheduler, vec![head], |_| (Event::WaitEnded {}, Vec::new())).await?;
            reschedule(Duration::ZERO)
        }
        Admission::Metered(allowance) => reschedule(admit_waiters(scheduler, queue, &head, allowance).await?),
    })
}

async fn get_admission(scheduler: &Scheduler, queue: &WaitQueue, schedule: &QueueSchedule) -> store::Result<Admission> {
    let batch = match queue.get_batch_id() {
        Some(id) => Some(scheduler.repository.get_batch(id).await?),
        None => None,
    };
    let suspension = scheduler.repository.get_cluster_state().await?.suspensions.get(queue).cloned();
    let throttle = |interval: Duration, admission: Admission| match schedule
        .last_release
        .and_then(|(released_at, _)| interval.checked_sub(released_at.elapsed()))
    {
        Some(remaining) if !remaining.is_zero() => Admission::Closed(remaining),
        _ => admission,
    };
    Ok(match (queue.kind, suspension) {
        (WaitQueueKind::Pause, Some(_)) => Admission::Closed(POLL_INTERVAL),
        (WaitQueueKind::BatchPause, _) if batch.as_ref().is_some_and(|batch| batch.is_paused) => {
            Admission::Closed(POLL_INTERVAL)
        }
        (kind, _)
            if kind.is_outage() && scheduler.repository.get_circuit_breakers().await?.get_open(queue).is_some() =>
        {
            Admission::Closed(POLL_INTERVAL)
        }
        (kind, _) if kind.is_outage() => throttle(
            RAMP_INTERVAL,
            Admission::Open(schedule.last_release.map_or(4, |(_, count)| (count * 2).clamp(4, 16 * CHUNK_SIZE))),
        ),
        (WaitQueueKind::Bulkhead, _) => {
            let heartbeats = Heartbeat::load_all(&scheduler.repository).await?;
            Admission::Metered(
                heartbeats
                    .values()
                    .map(|heartbeat| {
                        i64::from(*heartbeat.tool_capacities.get(&queue.resource).unwrap_or(&heartbeat.slot_count))
                    })
                    .sum(),
            )
        }
        _ => queue
            .get_capacity(&scheduler.config, batch.as_ref().map(|batch| &***batch))
            .map_or(Admission::Open(CHUNK_SIZE), Admission::Metered),
    })
}

fn can_grow(queue: &WaitQueue) -> bool {
    matches!(queue.kind, WaitQueueKind::Budget | WaitQueueKind::Bulkhead)
}
