//! Decides a task's next step. It uses no clock, randomness or I/O; the worker performs the step.

mod calls;
mod capacity;
mod duplicates;
pub mod policy;
mod turn;

pub use calls::{build_call_start, build_edit_checks};
pub use turn::get_minimum_turn_cost;

use crate::batch::Batch;
use crate::circuit_breaker::CircuitBreakers;
use crate::cluster::ClusterState;
use crate::keyed_hasher::KeyedHasher;
use crate::task::event::{Event, Wait};
use crate::task::snapshot::AgentSnapshot;
use crate::task::{ScheduledRetry, Task};
use crate::wait_queue::{Permit, QUARANTINE_CAPACITY, WaitQueue, WaitQueueKind};
use capacity::{CapacityRequest, build_capacity_checks};
use policy::PolicyCache;
use std::ops::ControlFlow;
use std::time::Duration;
use turno_config::Config;
use turno_store::Guard;
use turno_types::api::Reason;
use turno_types::time::Time;

/// A task fails after this many consecutive workers have crashed while executing it.
const MAX_CRASH_COUNT: u32 = 5;
/// How long a new agent may take to reach every worker's configuration.
const ROLLOUT_TIMEOUT: Duration = Duration::from_mins(30);

/// The inputs to planning, other than the task.
#[derive(Clone, Copy)]
pub struct PlanContext<'a> {
    pub now: Time,
    pub config: &'a Config,
    /// When this process read `config`.
    pub config_loaded_at: Time,
    pub cluster: &'a ClusterState,
    pub circuit_breakers: &'a CircuitBreakers,
    pub batch: Option<&'a Batch>,
    /// `None` until the task has a snapshot.
    pub snapshot: Option<&'a AgentSnapshot>,
    pub hasher: &'a KeyedHasher,
}

#[derive(Debug)]
pub enum Step {
    Record(Event),
    /// Commit the event if every check passes. If it starts a call, send the call.
    TryCommit(Event, Vec<Check>),
    /// Capture the agent's model, system prompt and tool definitions.
    TakeSnapshot,
    CallModel {
        max_tokens: u32,
    },
    /// Ask the API for the size of the next prompt.
    CountTokens,
    /// Wait for an in-flight call to finish.
    AwaitCall,
}

#[derive(Debug)]
pub struct Check {
    pub guard: Guard,
    /// The event to record instead if the guard fails.
    pub fallback: Event,
}

/// Each planning stage either breaks with a step or continues to the next stage.
type Flow<T = ()> = ControlFlow<Step, T>;

/// Returns the next step of a claimed task that has no model request in flight.
pub fn plan_next_step(task: &Task, context: &PlanContext, cache: &mut PolicyCache) -> Step {
    let (ControlFlow::Break(step) | ControlFlow::Continue(step)) = run_stages(task, context, cache);
    step
}

fn run_stages(task: &Task, context: &PlanContext, cache: &mut PolicyCache) -> Flow<Step> {
    apply_control_state(task, context)?;
    acquire_task_permits(task)?;
    if task.submission.manual_call.is_none() && !context.config.agents.contains_key(&task.submission.agent) {
        let age = context.now.duration_since(task.opened_at);
        let detail = format!("a worker's configuration has no agent named {}", task.submission.agent);
        if age > ROLLOUT_TIMEOUT {
            fail_task(Reason::UnknownAgent, detail)?;
        } else {
            let time = context.now + (age / 10).max(Duration::from_millis(250));
            suspend_task(Some(Wait::Until { time, reason: Reason::Retry, detail }))?;
        }
    }
    if task.snapshot.is_none() {
        return Flow::Break(Step::TakeSnapshot);
    }
    calls::plan_call_step(task, context, cache)?;
    turn::plan_model_step(task, context)
}

/// Applies a cancel, a pause or a due timer.
fn apply_control_state(task: &Task, context: &PlanContext) -> Flow {
    if task.has_ended() || task.is_paused {
        return suspend_task(None);
    }
    if context.batch.is_some_and(|batch| batch.cancelled_at.is_some()) {
        return record_event(Event::Cancelled { reason: Some("its batch was cancelled".into()), key: None });
    }
    task.get_timer_event(context.now).map_or(Flow::Continue(()), record_event)
}

/// Acquires the permits that apply to the whole task: `serial_by` and quarantine.
fn acquire_task_permits(task: &Task) -> Flow {
    let acquire_permit = |permit: Permit, capacity, detail: &str| {
        let checks =
            build_capacity_checks(task, &[CapacityRequest { permit: permit.clone(), capacity, detail: detail.into() }]);
        Flow::Break(Step::TryCommit(Event::Admitted(permit), checks))
    };
    if let Some(queue) = task.get_pending_serial_queue() {
        acquire_permit(queue.to_permit(1), 1, "an earlier task with the same `serial_by` value is open")?;
    }
    // A crash interrupts all of a worker's tasks. To isolate a poison task before the others reach `MAX_CRASH_COUNT`,
    // after 2 crashes at most 16 such tasks run at once, and after 3 only one.
    let amount = match task.crash_count {
        0 | 1 => return Flow::Continue(()),
        2 => 1,
        MAX_CRASH_COUNT.. => {
            return fail_task(
                Reason::Crashed,
                format!("{MAX_CRASH_COUNT} consecutive workers crashed while executing it"),
            );
        }
        _ => QUARANTINE_CAPACITY,
    };
    let queue = WaitQueueKind::Quarantine.to_queue("");
    if task.get_permit_amount(&queue).is_none() {
        acquire_permit(
            queue.to_permit(amount),
            QUARANTINE_CAPACITY,
            "its workers crashed repeatedly, so it waits to run in quarantine",
        )?;
    }
    Flow::Continue(())
}

/// Suspends the task if its batch or the cluster is paused, or if any of `queues` has a pause or an open circuit
/// breaker.
fn check_suspensions(task: &Task, context: &PlanContext, queues: &[(WaitQueueKind, &str)]) -> Flow {
    if let Some(batch) = context.batch.filter(|batch| batch.is_paused) {
        wait_in_queue(WaitQueueKind::BatchPause.to_queue(batch.id), "its batch is paused")?;
    }
    for (kind, name) in [(WaitQueueKind::Pause, "")].iter().chain(queues) {
        if let Some((queue, pause)) = context.cluster.find_suspension(*kind, name) {
            wait_in_queue(queue.clone(), &pause.detail)?;
        }
        let breaker =
            context.circuit_breakers.list_open().find(|(queue, _)| queue.kind == *kind && queue.resource == *name);
        // A task that was admitted or expedited while the breaker is open is its probe.
        if let Some((queue, breaker)) =
            breaker.filter(|(queue, _)| task.get_permit_amount(queue).is_none() && !task.is_expedited)
        {
            wait_in_queue(queue.clone(), &breaker.detail)?;
        }
    }
    Flow::Continue(())
}

fn check_backoff(retry: Option<&ScheduledRetry>, context: &PlanContext) -> Flow {
    match retry.filter(|retry| retry.time > context.now).cloned() {
        Some(ScheduledRetry { time, reason, detail }) => suspend_task(Some(Wait::Until { time, reason, detail })),
        None => Flow::Continue(()),
    }
}

fn wait_in_queue(queue: WaitQueue, detail: &str) -> Flow {
    suspend_task(Some(Wait::Queue { permit: queue.to_permit(0), retained_queues: Vec::new(), detail: detail.into() }))
}

fn suspend_task<T>(wait: Option<Wait>) -> Flow<T> {
    record_event(Event::Suspended { wait })
}

fn fail_task<T>(reason: Reason, detail: String) -> Flow<T> {
    record_event(Event::Failed { reason, detail })
}

fn record_event<T>(event: Event) -> Flow<T> {
    Flow::Break(Step::Record(event))
}
