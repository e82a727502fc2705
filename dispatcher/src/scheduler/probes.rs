//! Admits one waiting task at a time to a tool or model whose circuit breaker is open, to detect its recovery.

use super::Scheduler;
use super::waiters::release_waiters;
use crate::supervisor::wait_for_notification;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;
use turno_core::circuit_breaker::CircuitBreakers;
use turno_core::keys::WaiterMember;
use turno_core::repository::Notification;
use turno_core::task::event::Event;
use turno_core::wait_queue::WaitQueue;
use turno_store as store;
use turno_types::time::Time;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A breaker becomes half-open when no task has waited for this long. A probe is not in the queue while it runs.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// How many waiters are tried if their journals cannot be read or have changed.
const MAX_CANDIDATES: usize = 16;

#[derive(Default)]
struct ProbeState {
    last_probe_at: Option<Time>,
    /// The index member of the last probe. Probes rotate, so that one invalid input cannot keep the breaker open.
    cursor: Vec<u8>,
    /// The newest waiter that has been a probe. A newer one goes first, because it is the least likely to have failed.
    newest_member: Vec<u8>,
    idle_since: Option<Time>,
}

pub async fn run_probes(scheduler: &Scheduler) -> store::Result<Infallible> {
    let repository = &scheduler.repository;
    let mut notifications = repository.notifications.subscribe();
    let mut states = BTreeMap::<WaitQueue, ProbeState>::new();
    loop {
        let breakers = repository.get_circuit_breakers().await?;
        states.retain(|queue, _| breakers.0.contains_key(queue));
        let mut delay = POLL_INTERVAL;
        for (queue, breaker) in breakers.list_open() {
            let state = states.entry(queue.clone()).or_default();
            let due_in = breaker.get_next_probe_time(state.last_probe_at).duration_since(repository.now());
            if !due_in.is_zero() {
                delay = delay.min(due_in);
            } else if admit_probe(scheduler, queue, state).await? {
                state.last_probe_at = Some(repository.now());
                state.idle_since = None;
            } else if repository.now().duration_since(*state.idle_since.get_or_insert(repository.now())) >= IDLE_TIMEOUT
            {
                // The next call is the probe.
                state.last_probe_at = Some(repository.now());
                state.idle_since = None;
                let set_half_open = |breakers: &mut CircuitBreakers| {
                    breakers.0.entry(queue.clone()).and_modify(|breaker| breaker.is_half_open = true);
                };
                repository.update_circuit_breakers(set_half_open).await?;
            }
        }
        wait_for_notification(&mut notifications, delay, |notification| {
            *notification == Notification::CircuitBreakersChanged
        })
        .await;
    }
}

/// Returns whether a task was admitted.
async fn admit_probe(scheduler: &Scheduler, queue: &WaitQueue, state: &mut ProbeState) -> store::Result<bool> {
    let newest = queue.get_waiter_range().start_after(&state.newest_member).scan_last(1);
    let next = queue.get_waiter_range().start_after(&state.cursor).scan_first(MAX_CANDIDATES);
    let scans = [newest, next, queue.get_waiter_range().scan_first(MAX_CANDIDATES)];
    for member in scheduler.repository.store.scan_indexes(&scans).await?.concat() {
        let waiter = WaiterMember::parse(&member).into_iter().collect();
        if release_waiters(scheduler, waiter, |waiter| (Event::Admitted(waiter.permit.clone()), Vec::new())).await? > 0
        {
            if *member > *state.newest_member {
                state.newest_member = member.into();
            } else {
                state.cursor = member.into();
            }
            return Ok(true);
        }
    }
    Ok(false)
}
