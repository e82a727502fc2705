//! Performs the steps that `plan_next_step` chooses for one task, and journals their results.
//!
//! Events are buffered in memory and committed together: before a tool call is sent, when the task is released, and
//! while it waits for the model or a tool.

use super::model_request::ModelRequester;
use super::snapshots::SnapshotCache;
use super::tool_call::ToolCaller;
use crate::resilience::bulkhead::{Bulkhead, BulkheadPermit};
use futures_util::FutureExt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use turno_config::Config;
use turno_core::journal::Journal;
use turno_core::log_task;
use turno_core::planner::policy::PolicyCache;
use turno_core::planner::{Check, Step, plan_next_step};
use turno_core::repository::{Backoff, Repository, RetryPolicy, TaskContext};
use turno_core::task::event::{Event, Wait};
use turno_core::task::{Claim, ERASED, Task};
use turno_core::telemetry::metrics::WORKER_METRICS;
use turno_core::wait_queue::WaitQueueKind;
use turno_store::{CommitOutcome, Guard, Result};
use turno_types::api::{Reason, State};
use turno_types::time::Time;
use turno_types::tool::{Effect, ToolErrorKind};

/// How long a read's result waits to be included in the next commit. If it is lost, the read is repeated.
const READ_COMMIT_DELAY: Duration = Duration::from_millis(100);

/// What the executors of one worker share.
pub struct ExecutorContext {
    pub worker_name: String,
    pub config: Arc<Config>,
    pub repository: Arc<Repository>,
    pub model_requester: Arc<ModelRequester>,
    pub tool_caller: Arc<ToolCaller>,
    pub snapshots: SnapshotCache,
    pub bulkhead: Arc<Bulkhead>,
    pub claim_count: AtomicU64,
    /// Notified when a task defers its model request to a Message Batch.
    pub request_deferred: Arc<Notify>,
    /// Once cancelled, no task is claimed and no request is started.
    pub stopping: CancellationToken,
    /// Once cancelled, only in-flight writes are awaited.
    pub drain_expired: CancellationToken,
}

pub fn is_claimable(task: &Task) -> bool {
    task.get_state() == State::Queued
}

/// Claims `task` and executes it until it is suspended or ends.
pub async fn execute_task(context: Arc<ExecutorContext>, task: Journal<Task>, _slot: OwnedSemaphorePermit) {
    let task_id = task.id;
    let number = context.claim_count.fetch_add(1, Ordering::Relaxed);
    WORKER_METRICS.record_claim(&task, context.repository.now());
    let claim = Claim { worker: context.worker_name.clone(), number };
    let mut executor = TaskExecutor {
        context,
        task,
        claim,
        unsaved_events: Vec::new(),
        in_flight: JoinSet::new(),
        model_request: None,
        permits: Vec::new(),
        policy_cache: PolicyCache::default(),
    };
    let cause = match AssertUnwindSafe(executor.execute_steps()).catch_unwind().await {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "a panic".into(),
    };
    log_task!(ERROR, task_id, "task execution was aborted by {cause}");
    // Boxed, so that this rare path does not enlarge every task's future.
    if let Err(error) = Box::pin(executor.abandon_task()).await {
        log_task!(ERROR, task_id, "cannot release the task: {error}");
    }
}

struct TaskExecutor {
    context: Arc<ExecutorContext>,
    task: Journal<Task>,
    claim: Claim,
    /// The events that are applied to `task` but not yet committed.
    unsaved_events: Vec<(Time, Event)>,
    /// The in-flight model request and tool calls. Each yields the event that records its result.
    in_flight: JoinSet<Event>,
    /// The model request in `in_flight`, if any.
    model_request: Option<AbortHandle>,
    /// One for each tool with an in-flight call.
    permits: Vec<BulkheadPermit>,
    policy_cache: PolicyCache,
}

impl TaskExecutor {
    async fn execute_steps(&mut self) -> Result<()> {
        self.record_event(Event::Claimed { number: self.claim.number })?;
        loop {
            if self.has_claim() {
                self.execute_next_step().await?;
            } else if self.in_flight.is_empty() && self.unsaved_events.is_empty() {
                return Ok(());
            } else {
                // The claim is lost. The result of an in-flight tool call is still recorded.
                self.model_request.take().inspect(|request| request.abort());
                self.await_completion().await?;
            }
        }
    }

    fn has_claim(&self) -> bool {
        self.task.get_claim() == Some(&self.claim)
    }

    async fn execute_next_step(&mut self) -> Result<()> {
        if self.model_request.is_some() {
            return self.await_completion().await;
        }
        let task_context = retry_forever(|| self.context.repository.load_task_context(&self.task)).await?;
        let plan_context = task_context.to_plan_context(&self.context.repository, &self.context.config);
        let planned_at = plan_context.now;
        let step = match plan_next_step(&self.task, &plan_context, &mut self.policy_cache) {
            Step::TryCommit(..) | Step::CallModel { .. } | Step::CountTokens | Step::TakeSnapshot
                if self.context.stopping.is_cancelled() =>
            {
                Step::Record(Event::Suspended { wait: None })
            }
            step => step,
        };
        match step {
            Step::Record(event) => self.record_decision(event, &task_context).await,
            Step::TryCommit(event, checks) => self.try_commit(event, checks, &task_context, planned_at).await,
            Step::TakeSnapshot => {
                let event = match Box::pin(self.context.snapshots.get_snapshot_digest(&self.task, &task_context)).await
                {
                    Ok(snapshot) => Event::SnapshotTaken { snapshot },
                    Err(error) => {
                        let detail = error.to_string();
                        let time = self.context.repository.now() + Duration::from_secs(10);
                        Event::Suspended { wait: Some(Wait::Until { time, reason: Reason::Tool, detail }) }
                    }
                };
                self.record_decision(event, &task_context).await
            }
            // Commits pending decisions first, so that the model never sees one that a failed guard would revert.
            Step::CallModel { .. } | Step::CountTokens
                if !self.unsaved_events.iter().all(|(_, event)| is_call_result(event)) =>
            {
                self.commit_events(task_context.list_guards()).await.map(drop)
            }
            Step::CallModel { max_tokens } => {
                let snapshot = task_context.snapshot.expect("a snapshot is taken before a model request");
                let request = self.context.model_requester.clone().send_request(&self.task, snapshot, max_tokens);
                self.model_request = Some(self.in_flight.spawn(request));
                Ok(())
            }
            Step::CountTokens => {
                let snapshot = task_context.snapshot.expect("a snapshot is taken before tokens are counted");
                let request = self.context.model_requester.clone().count_tokens(&self.task, snapshot);
                self.model_request = Some(self.in_flight.spawn(request));
                Ok(())
            }
            Step::AwaitCall => self.await_completion().await,
        }
    }

    /// Records a decision. One that releases the task is dropped while a request is in flight, and is planned again
    /// after that completes.
    async fn record_decision(&mut self, event: Event, task_context: &TaskContext) -> Result<()> {
        let releases_task = matches!(event, Event::Suspended { .. } | Event::Completed {} | Event::Failed { .. });
        if releases_task && !self.in_flight.is_empty() {
            return self.await_completion().await;
        }
        let ends_task = matches!(event, Event::Completed {} | Event::Failed { .. });
        self.record_event(event)?;
        if releases_task && self.commit_events(task_context.list_guards()).await? == CommitOutcome::Applied && ends_task
        {
            WORKER_METRICS.record_task_end(&self.task);
        }
        Ok(())
    }

    /// Commits `event` under the guards of `checks`, and sends the call that it starts. If a check fails, records that
    /// check's fallback event instead.
    async fn try_commit(
        &mut self,
        event: Event,
        checks: Vec<Check>,
        task_context: &TaskContext,
        planned_at: Time,
    ) -> Result<()> {
        let call = if let Event::CallStarted { call, .. } = event { Some(call) } else { None };
        self.release_idle_permits(call);
        if let Event::CallStarted { call, start } = &event
            && let tool = &self.task.calls[*call as usize].tool
            && self.permits.iter().all(|permit| permit.tool != *tool)
        {
            let Some(permit) = self.context.bulkhead.acquire_permit(tool, start.effect == Effect::Write).await else {
                let detail = format!("{tool} has reached its limit of concurrent calls");
                let wait = Some(Wait::Queue {
                    permit: WaitQueueKind::Bulkhead.to_queue(tool).to_permit(1),
                    retained_queues: Vec::new(),
                    detail,
                });
                return self.record_decision(Event::Suspended { wait }, task_context).await;
            };
            self.permits.push(permit);
            // A circuit breaker may have opened during the wait, so the step is planned again.
            let circuit_breakers = retry_forever(|| self.context.repository.get_circuit_breakers()).await?;
            if !Arc::ptr_eq(&task_context.circuit_breakers, &circuit_breakers) {
                return Ok(());
            }
        }

        let mut guards = task_context.list_guards();
        let first_check_index = 1 + guards.len();
        let (check_guards, fallback_events): (Vec<_>, Vec<_>) =
            checks.into_iter().map(|check| (check.guard, check.fallback)).unzip();
        guards.extend(check_guards);
        // Taken before the commit, so that `SEND_DEADLINE` covers any delay in the store or this process.
        let commit_started_at = Instant::now();
        let saved_count = self.task.get_saved_count();
        self.record_event(event)?;
        match (self.commit_events(guards).await?, call) {
            (CommitOutcome::Applied, Some(call)) => {
                let request =
                    self.context.tool_caller.clone().send_call(&self.task, call, commit_started_at, planned_at);
                self.in_flight.spawn(request);
            }
            (CommitOutcome::Applied, None) if self.task.is_awaiting_message_batch() => {
                self.context.request_deferred.notify_one()
            }
            (CommitOutcome::GuardFailed(guard_index), _)
                if guard_index >= first_check_index && self.task.get_saved_count() == saved_count =>
            {
                let event =
                    fallback_events.into_iter().nth(guard_index - first_check_index).expect("each check has its guard");
                self.record_decision(event, task_context).await?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Keeps only the permits of running calls, and of the call at `next_index`.
    fn release_idle_permits(&mut self, next_index: Option<u32>) {
        let active_calls =
            self.task.iter_turn_calls().filter(|(index, call)| call.is_running() || next_index == Some(*index));
        self.permits.retain(|permit| active_calls.clone().any(|(_, call)| call.tool == permit.tool));
    }

    /// Waits for one in-flight request to complete, or commits the unsaved events if they are due.
    async fn await_completion(&mut self) -> Result<()> {
        self.release_idle_permits(None);
        let can_delay_commit = |(_, event): &(Time, Event)| matches!(event, Event::CallSucceeded { call, .. } if self.task.calls[*call as usize].is_read());
        if !self.unsaved_events.is_empty()
            && (self.in_flight.is_empty() || !self.unsaved_events.iter().all(can_delay_commit))
        {
            return self.flush_events().await;
        }
        let completion = tokio::select! {
            biased;
            completion = self.in_flight.join_next() => completion,
            () = sleep(READ_COMMIT_DELAY), if !self.unsaved_events.is_empty() => return self.flush_events().await,
            () = self.context.drain_expired.cancelled(), if !self.task.is_writing() && self.has_claim() => {
                self.in_flight.shutdown().await;
                self.model_request = None;
                return self.record_event(Event::Suspended { wait: None });
            }
        };
        if self.in_flight.is_empty() {
            self.model_request = None;
        }
        match completion {
            Some(Ok(event)) if self.has_claim() || is_call_result(&event) => self.record_event(event),
            Some(Err(error)) if error.is_panic() => panic::resume_unwind(error.into_panic()),
            Some(_) => Ok(()),
            None => self.fail_unsent_calls(),
        }
    }

    /// Fails calls that are started in the journal but not in flight. This occurs when a commit that was considered
    /// lost is applied later: only the executor that commits a start sends the call, and it did not.
    fn fail_unsent_calls(&mut self) -> Result<()> {
        let running = self.task.iter_turn_calls().filter(|(_, call)| call.is_running());
        let error = ToolErrorKind::NotSent
            .with_message("request not sent: the store applied its start after the commit was considered lost");
        let events: Vec<_> = running
            .map(|(call, tool_call)| Event::CallFailed {
                call,
                attempt: tool_call.attempt_count,
                error: error.clone(),
                scope: None,
            })
            .collect();
        events.into_iter().try_for_each(|event| self.record_event(event))
    }

    fn record_event(&mut self, event: Event) -> Result<()> {
        self.record_event_at(self.context.repository.now(), event)
    }

    fn record_event_at(&mut self, time: Time, mut event: Event) -> Result<()> {
        // The journal of an erased task records that a late result arrived, but not its text.
        match &mut event {
            Event::CallSucceeded { output, .. } if self.task.is_erased => *output = ERASED.into(),
            Event::CallFailed { error, .. } if self.task.is_erased => error.message = ERASED.into(),
            _ => {}
        }
        self.task.record_event(time, &self.claim.worker, event.clone())?;
        self.unsaved_events.push((time, event));
        Ok(())
    }

    async fn flush_events(&mut self) -> Result<()> {
        self.commit_events(Vec::new()).await.map(drop)
    }

    /// Commits the unsaved events. If a guard fails, reloads the task and reapplies those that are still valid.
    async fn commit_events(&mut self, guards: Vec<Guard>) -> Result<CommitOutcome> {
        let outcome = self.context.repository.save_journal(&mut self.task, guards, RetryPolicy::Forever).await?;
        match outcome {
            CommitOutcome::Applied => self.unsaved_events.clear(),
            CommitOutcome::GuardFailed(_) => Box::pin(self.reload_and_reapply()).await?,
        }
        Ok(outcome)
    }

    async fn reload_and_reapply(&mut self) -> Result<()> {
        let saved_count = self.task.get_saved_count();
        let mut unsaved_events = std::mem::take(&mut self.unsaved_events);
        self.task = retry_forever(|| self.context.repository.load_journal(self.task.get_log_id())).await?;
        let is_journal_unchanged = self.task.get_saved_count() == saved_count;
        // The guards applied to the last decision, so it is discarded.
        unsaved_events.pop_if(|(_, event)| is_decision(event));
        for (time, event) in unsaved_events {
            let is_still_valid = match event {
                Event::Claimed { .. } => is_claimable(&self.task),
                // A commit that was considered lost may have saved this event already.
                Event::ModelResponded(_) | Event::ModelRequestFailed(_) => {
                    self.has_claim() && self.task.conversation.last_response_at != time
                }
                Event::CallSucceeded { call, .. } | Event::CallFailed { call, .. } => {
                    (call as usize) < self.task.calls.len()
                }
                _ => is_journal_unchanged,
            };
            if is_still_valid {
                self.record_event_at(time, event)?;
            }
        }
        Ok(())
    }

    /// After a panic or an error: awaits the in-flight calls, then releases the task as if this worker had crashed.
    async fn abandon_task(mut self) -> Result<()> {
        self.model_request.take().inspect(|request| request.abort());
        // The claim is still journaled, or a task that panics before its first commit would never be quarantined.
        self.unsaved_events.retain(|(_, event)| is_call_result(event) || matches!(event, Event::Claimed { .. }));
        while let Some(completion) = self.in_flight.join_next().await {
            self.unsaved_events
                .extend(completion.ok().filter(is_call_result).map(|event| (self.context.repository.now(), event)));
        }
        self.reload_and_reapply().await?;
        while self.has_claim() || !self.unsaved_events.is_empty() {
            if self.has_claim() {
                self.record_event(Event::LeaseExpired {})?;
            }
            self.flush_events().await?;
        }
        Ok(())
    }
}

fn is_call_result(event: &Event) -> bool {
    matches!(event, Event::CallSucceeded { .. } | Event::CallFailed { .. })
}

/// Whether `event` is a decision of the planner, which can be made again, as opposed to a claim or an external result.
fn is_decision(event: &Event) -> bool {
    !is_call_result(event)
        && !matches!(event, Event::Claimed { .. } | Event::ModelResponded(_) | Event::ModelRequestFailed(_))
}

/// Retries `read` for as long as the store is unavailable, since a worker cannot release a task without the store.
async fn retry_forever<T, F: Future<Output = Result<T>>>(read: impl Fn() -> F) -> Result<T> {
    let mut backoff = Backoff::new(RetryPolicy::Forever);
    loop {
        match read().await {
            Ok(value) => return Ok(value),
            Err(error) => backoff.wait_for_retry(error).await?,
        }
    }
}
