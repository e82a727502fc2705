//! Releases tasks from a wait queue, with guards that keep admissions within the queue's capacity.

use super::{CHUNK_SIZE, SCHEDULER_ACTOR, Scheduler, record_in_pages};
use std::collections::BTreeMap;
use std::time::Duration;
use turno_core::keys::{self, WaiterMember};
use turno_core::planner::get_minimum_turn_cost;
use turno_core::task::Task;
use turno_core::task::event::{Event, Wait};
use turno_core::wait_queue::{WaitQueue, WaitQueueKind};
use turno_store::{self as store, Guard};

/// The interval of the scan that compensates for lost notifications.
pub const POLL_INTERVAL: Duration = Duration::from_secs(3);

/// Admits the waiters that fit in `allowance`. Returns the delay until the next attempt.
pub async fn admit_waiters(
    scheduler: &Scheduler,
    queue: &WaitQueue,
    head: &WaiterMember,
    allowance: i64,
) -> store::Result<Duration> {
    let meter = scheduler.repository.store.read_meters(&[queue.to_string()]).await?.pop().unwrap_or_default();
    let mut free_capacity = allowance - meter.used;
    let retry_delay = meter.next_expiry_in.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL * 20);
    if head.permit.amount > free_capacity {
        let is_admitted =
            queue.kind.is_budget() && admit_with_remaining_budget(scheduler, head, free_capacity, allowance).await?;
        return Ok(if is_admitted { Duration::ZERO } else { retry_delay });
    }
    let mut members = list_waiters(
        scheduler,
        queue,
        (free_capacity / head.permit.amount.max(1)).clamp(1, CHUNK_SIZE as i64) as usize,
    )
    .await?;
    let fitting = members.iter().take_while(|waiter| {
        free_capacity -= waiter.permit.amount;
        free_capacity >= 0
    });
    members.truncate(fitting.count());
    let admitted = release_waiters(scheduler, members, |WaiterMember { permit, task }| {
        let mut guards = vec![queue.build_capacity_guard(permit.amount, allowance)];
        // With `serial_by`, an older task may exist that has not joined the queue yet.
        guards.extend((queue.kind == WaitQueueKind::Serial).then(|| queue.build_order_guard(*task)));
        (Event::Admitted(permit.clone()), guards)
    });
    Ok(if admitted.await? > 0 { Duration::ZERO } else { retry_delay.min(POLL_INTERVAL) })
}

/// If a budget has no reservation left to release, grants the remainder to its first waiter, provided a shorter turn
/// fits.
async fn admit_with_remaining_budget(
    scheduler: &Scheduler,
    head: &WaiterMember,
    remaining_budget: i64,
    allowance: i64,
) -> store::Result<bool> {
    let queue = &head.permit.queue;
    if scheduler.repository.get_counters(keys::RESERVED).await?.contains_key(&queue.to_string()) {
        return Ok(false);
    }
    let Some(task) = scheduler.repository.load_tasks([head.task]).await?.pop() else { return Ok(false) };
    let task_context = scheduler.repository.load_task_context(&task).await?;
    if get_minimum_turn_cost(&task, &task_context.to_plan_context(&scheduler.repository, &scheduler.config))
        .is_none_or(|min_cost| min_cost.0 > remaining_budget)
    {
        return Ok(false);
    }
    let waiter = WaiterMember { permit: head.permit.clone(), task: head.task };
    let build_admission = |_: &WaiterMember| {
        (
            Event::Admitted(queue.clone().to_permit(remaining_budget)),
            vec![queue.build_capacity_guard(remaining_budget, allowance)],
        )
    };
    Ok(release_waiters(scheduler, vec![waiter], build_admission).await? > 0)
}

pub async fn list_waiters(
    scheduler: &Scheduler,
    queue: &WaitQueue,
    max_count: usize,
) -> store::Result<Vec<WaiterMember>> {
    Ok(scheduler
        .repository
        .scan_index(queue.get_waiter_range().scan_first(max_count))
        .await?
        .iter()
        .filter_map(|member| WaiterMember::parse(member))
        .collect())
}

pub async fn release_waiters(
    scheduler: &Scheduler,
    members: Vec<WaiterMember>,
    build_event: impl Fn(&WaiterMember) -> (Event, Vec<Guard>),
) -> store::Result<usize> {
    let members: BTreeMap<_, _> = members.into_iter().map(|waiter| (waiter.task, waiter)).collect();
    let still_waits = |task: &Task| {
        let waiter = members.get(&task.id).filter(|_| !task.is_paused)?;
        matches!(task.get_wait(), Some(Wait::Queue { permit, .. }) if *permit == waiter.permit)
            .then(|| build_event(waiter))
    };
    record_in_pages(&scheduler.repository, members.keys().copied().collect(), SCHEDULER_ACTOR, still_waits).await
}
