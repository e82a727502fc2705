//! Orders a turn's calls: its reads concurrently, then its approvals, then its writes sequentially.

use super::duplicates::{describe_duplicate, find_duplicates};
use super::policy::{self, Authorization, PolicyCache, Refusal};
use super::{
    CapacityRequest, Check, Flow, PlanContext, Step, build_capacity_checks, check_backoff, check_suspensions,
    record_event, suspend_task,
};
use crate::keys;
use crate::task::event::{CallStart, Event, RateLimitCharge, Wait};
use crate::task::{Call, CallState, SEND_DEADLINE, ScheduledRetry, Task};
use crate::wait_queue::{Permit, WaitQueueKind};
use std::collections::BTreeSet;
use std::time::Duration;
use turno_config::{OnExceeded, RateLimitConfig};
use turno_store::Guard;
use turno_types::api::Outcome;
use turno_types::tool::Effect;

/// Receivers expire an idempotency key after 24 hours, after which a retry would be a second write.
const IDEMPOTENCY_KEY_TTL: Duration = Duration::from_hours(23);

/// Continues once every call of the turn has finished.
pub(super) fn plan_call_step(task: &Task, context: &PlanContext, cache: &mut PolicyCache) -> Flow {
    let is_read = |call: &Call| {
        // A call that was sent as a write remains one, whatever the current configuration says.
        let configured_effect = policy::find_tool(task, call, context).map(|tool| tool.effect);
        call.effect.filter(|_| call.attempt_count > 0 || configured_effect.is_none()).or(configured_effect)
            == Some(Effect::Read)
    };
    let mut ready: Vec<_> =
        task.iter_turn_calls().filter(|(_, call)| matches!(call.state, CallState::Ready(_))).collect();
    for (index, _) in ready.iter().filter(|(_, call)| !call.approvers.is_empty()) {
        if let Some(event) = policy::list_revocations(task, *index, context.config, context.config_loaded_at).pop() {
            return record_event(event);
        }
    }
    if !ready.is_empty() {
        let postponed = refuse_duplicates(task, context, is_read)?;
        ready.retain(|(index, _)| !postponed.contains(index));
    }
    let (mut reads, writes): (Vec<_>, Vec<_>) = ready.into_iter().partition(|(_, call)| is_read(call));

    // A read that is backing off must not delay the others.
    reads.sort_by_key(|(_, call)| get_scheduled_retry(call).map(|retry| retry.time));
    if let Some((index, _)) = reads.first() {
        let authorization = authorize_or_refuse(task, *index, context, &mut PolicyCache::default())?;
        request_approval_if_needed(task, *index, &authorization, &[], context)?;
        start_call(task, *index, &authorization, &[], context)?;
    }
    if task.iter_turn_calls().any(|(_, call)| call.is_running()) {
        return Flow::Break(Step::AwaitCall);
    }

    // Every write is authorized before any approval is requested, so that nobody approves a call that cannot run.
    let mut authorizations = Vec::with_capacity(writes.len());
    let mut seen_tools = BTreeSet::new();
    for (index, call) in &writes {
        // Each tool's next write sees the latest results.
        if seen_tools.insert(&call.tool) {
            cache.invalidate(*index);
        }
        authorizations.push((*index, authorize_or_refuse(task, *index, context, cache)?));
    }
    let failed_writes: Vec<_> =
        task.iter_turn_calls().map(|(_, call)| call).filter(|call| is_failed_write(task, call)).collect();
    for (index, authorization) in &authorizations {
        skip_if_needed(task, *index, authorization, &failed_writes, context)?;
    }
    for (index, authorization) in &authorizations {
        request_approval_if_needed(task, *index, authorization, &authorizations, context)?;
    }
    if task.iter_open_reviews().next().is_some() {
        return suspend_task(Some(Wait::Decision));
    }
    authorizations.first().map_or(Flow::Continue(()), |(index, authorization)| {
        start_call(task, *index, authorization, &authorizations[1..], context)
    })
}

/// Refuses a call that repeats one that has ended. Returns the calls that must wait for the outcome of their original.
fn refuse_duplicates(task: &Task, context: &PlanContext, is_read: impl Fn(&Call) -> bool) -> Flow<BTreeSet<u32>> {
    let mut postponed = BTreeSet::new();
    for (index, original_index) in find_duplicates(task) {
        let call = &task.calls[index as usize];
        let original = &task.calls[original_index as usize];
        let Some(tool) = policy::find_tool(task, call, context) else { continue };
        let outcome = match original.get_outcome() {
            // A call that had its own review was decided separately.
            Outcome::Rejected if call.review_seqs.is_empty() => Outcome::Rejected,
            Outcome::Rejected => continue,
            _ if tool.allow_duplicates || is_read(call) => continue,
            Outcome::Pending | Outcome::InDoubt => {
                postponed.insert(index);
                continue;
            }
            _ => Outcome::Skipped,
        };
        return record_event(Event::CallRefused {
            call: index,
            effect: Some(tool.effect),
            outcome,
            message: describe_duplicate(original),
            rules: Some(policy::format_rules_digest(tool)),
            duplicate_of: Some(original_index),
        });
    }
    Flow::Continue(postponed)
}

fn get_scheduled_retry(call: &Call) -> Option<&ScheduledRetry> {
    if let CallState::Ready(retry) = &call.state { retry.as_ref() } else { None }
}

fn authorize_or_refuse<'a>(
    task: &Task,
    index: u32,
    context: &PlanContext<'a>,
    cache: &mut PolicyCache,
) -> Flow<Authorization<'a>> {
    policy::authorize_call_with_cache(task, index, context, cache)
        .map_or_else(|refusal| record_event(refusal.into_event(index)), Flow::Continue)
}

/// A duplicate has the outcome of its original.
fn is_failed_write(task: &Task, call: &Call) -> bool {
    let outcome = call.duplicate_of.map_or(call, |index| &task.calls[index as usize]).get_outcome();
    !call.is_read() && !matches!(outcome, Outcome::Pending | Outcome::InDoubt | Outcome::Ok | Outcome::Skipped)
}

/// Skips a write in a dry run, or if a write to another tool failed in the same turn, so that a confirmation email is
/// not sent for a failed refund.
fn skip_if_needed(
    task: &Task,
    index: u32,
    authorization: &Authorization,
    failed_writes: &[&Call],
    context: &PlanContext,
) -> Flow {
    let call = &task.calls[index as usize];
    let message = match failed_writes.iter().find(|other| other.tool != call.tool) {
        Some(other) => format!("This call was skipped, because {} in the same turn did not succeed.", other.tool),
        None if is_dry_run(context) => {
            "This is a dry run: the call was recorded and not sent. Go on as if it had succeeded.".into()
        }
        None => return Flow::Continue(()),
    };
    record_event(Refusal::for_tool(authorization.tool, Outcome::Skipped, message).into_event(index))
}

/// Returns the writes whose refusal would skip the call at `index`.
fn filter_other_tools<'a, 'b>(
    task: &Task,
    index: u32,
    writes: &'a [(u32, Authorization<'b>)],
) -> impl Iterator<Item = &'a (u32, Authorization<'b>)> {
    writes.iter().filter(move |(other, _)| task.calls[*other as usize].tool != task.calls[index as usize].tool)
}

fn is_dry_run(context: &PlanContext) -> bool {
    context.batch.is_some_and(|batch| batch.spec.dry_run)
}

fn request_approval_if_needed(
    task: &Task,
    index: u32,
    authorization: &Authorization,
    writes: &[(u32, Authorization)],
    context: &PlanContext,
) -> Flow {
    if !authorization.needs_approval {
        return Flow::Continue(());
    }
    // Limits with `over = "ask"` are checked now, so that one approval request lists every reason.
    let mut checks = build_once_checks(task, index, authorization, context);
    checks.extend(build_limit_checks(task, index, authorization, context, |over| over == OnExceeded::Ask));
    let others = filter_other_tools(task, index, writes);
    checks.extend(others.flat_map(|(other, authorization)| build_once_checks(task, *other, authorization, context)));
    Flow::Break(Step::TryCommit(build_approval_event(task, index, authorization, None, context), checks))
}

fn build_approval_event(
    task: &Task,
    index: u32,
    authorization: &Authorization,
    exceeded: Option<&RateLimitConfig>,
    context: &PlanContext,
) -> Event {
    if is_dry_run(context) {
        let message = "This is a dry run, which asks nobody, and this call needs approval.";
        return Refusal::for_tool(authorization.tool, Outcome::Skipped, message).into_event(index);
    }
    authorization.build_approval_request(task, index, exceeded, context)
}

fn start_call(
    task: &Task,
    index: u32,
    authorization: &Authorization,
    later_writes: &[(u32, Authorization)],
    context: &PlanContext,
) -> Flow {
    let call = &task.calls[index as usize];
    let tool = authorization.tool;
    if call.unknown_since.is_some_and(|since| {
        context.now.duration_since(since) > IDEMPOTENCY_KEY_TTL || tool.effect != Effect::Idempotent
    }) {
        return record_event(
            Refusal::for_tool(tool, Outcome::Error, "it is no longer safe to send it again").into_event(index),
        );
    }
    check_backoff(get_scheduled_retry(call), context)?;
    check_suspensions(task, context, &[(WaitQueueKind::Pause, &call.tool), (WaitQueueKind::ToolOutage, &call.tool)])?;

    let mut checks = build_blocking_checks(task, index, authorization, context);
    checks.extend(build_capacity_checks(task, &list_capacity_requests(call, authorization, context)));
    // A later write whose guards would fail must be refused now, while this write can still be skipped.
    if !call.may_have_acted {
        checks.extend(
            filter_other_tools(task, index, later_writes)
                .flat_map(|(index, authorization)| build_blocking_checks(task, *index, authorization, context)),
        );
    }
    Flow::Break(Step::TryCommit(
        Event::CallStarted { call: index, start: Box::new(build_call_start(authorization, context)) },
        checks,
    ))
}

/// Builds the record of the start of an authorized call.
pub fn build_call_start(authorization: &Authorization, context: &PlanContext) -> CallStart {
    let tool = authorization.tool;
    let charges = authorization.limits.iter().map(|(limit, permit)| RateLimitCharge {
        permit: permit.clone(),
        ttl_ms: (limit.per + SEND_DEADLINE).as_millis() as u64,
        counts_each_attempt: is_throttle(limit),
        counts_errors: limit.of.is_none(),
    });
    CallStart {
        effect: tool.effect,
        rules_digest: policy::format_rules_digest(tool),
        timeout_ms: tool.timeout.as_millis() as u64,
        once_hash: authorization.once.as_ref().filter(|_| !is_dry_run(context)).map(|key| key.normalized.clone()),
        is_concurrency_limited: tool.max_concurrent.is_some(),
        charges: charges.collect(),
    }
}

fn is_throttle(limit: &RateLimitConfig) -> bool {
    limit.over == OnExceeded::Wait && limit.of.is_none()
}

/// Returns the amount that the next attempt adds to `limit`: 0 if it only renews an unexpired charge.
fn get_charge_amount(call: &Call, limit: &RateLimitConfig, permit: &Permit, context: &PlanContext) -> i64 {
    let is_recent = call.start.as_ref().is_some_and(|(time, _)| context.now < *time + limit.per);
    if call.may_have_acted && !is_throttle(limit) && is_recent { 0 } else { permit.amount }
}

/// Returns the checks whose failure denies the call or requires approval, as opposed to making it wait.
fn build_blocking_checks(task: &Task, index: u32, authorization: &Authorization, context: &PlanContext) -> Vec<Check> {
    let mut checks = build_once_checks(task, index, authorization, context);
    checks.extend(build_limit_checks(task, index, authorization, context, |over| over != OnExceeded::Wait));
    checks
}

/// Returns the checks that would deny the call at `index`, whose input an approver has edited.
pub fn build_edit_checks(task: &Task, index: u32, authorization: &Authorization, context: &PlanContext) -> Vec<Check> {
    let mut checks = build_once_checks(task, index, authorization, context);
    checks.extend(build_limit_checks(task, index, authorization, context, |over| over == OnExceeded::Deny));
    checks
}

fn build_once_checks(task: &Task, index: u32, authorization: &Authorization, context: &PlanContext) -> Vec<Check> {
    let own_hash = task.calls[index as usize].start.as_ref().and_then(|(_, start)| start.once_hash.as_ref());
    let check = |once: &String| {
        let message = "This call is not permitted: it may be made only once for this value, and that has been done.";
        let fallback = Refusal::for_tool(authorization.tool, Outcome::Denied, message).into_event(index);
        Check { guard: Guard::Value { key: keys::format_once_key(once), expected: None }, fallback }
    };
    let hashes = authorization.once.iter().flat_map(|key| [&key.normalized].into_iter().chain(&key.verbatim));
    hashes.filter(|once| own_hash != Some(once) && !is_dry_run(context)).map(check).collect()
}

/// Returns the checks of the selected limits that have no wait queue: a call that exceeds one is denied or needs
/// approval.
fn build_limit_checks(
    task: &Task,
    index: u32,
    authorization: &Authorization,
    context: &PlanContext,
    is_selected: fn(OnExceeded) -> bool,
) -> Vec<Check> {
    let call = &task.calls[index as usize];
    let mut limits: Vec<_> = authorization.limits.iter().filter(|(limit, _)| is_selected(limit.over)).collect();
    limits.retain(|(limit, _)| !call.exceeded_limits.contains(&limit.name));
    limits.sort_by_key(|(limit, _)| limit.over == OnExceeded::Ask);
    let check = |(limit, permit): &(&RateLimitConfig, Permit)| Check {
        guard: permit.queue.build_capacity_guard(get_charge_amount(call, limit, permit, context), limit.capacity),
        fallback: match limit.over {
            OnExceeded::Ask => build_approval_event(task, index, authorization, Some(limit), context),
            _ => {
                let message = format!("This call is not permitted: it would exceed the limit of {}.", limit.label);
                Refusal::for_tool(authorization.tool, Outcome::Denied, message).into_event(index)
            }
        },
    };
    limits.into_iter().map(check).collect()
}

/// Returns the permits that the call needs, from narrow queues to wide ones.
fn list_capacity_requests(call: &Call, authorization: &Authorization, context: &PlanContext) -> Vec<CapacityRequest> {
    let limits = authorization.limits.iter().filter(|(limit, _)| limit.over == OnExceeded::Wait);
    let (wide, narrow): (Vec<_>, Vec<_>) = limits.partition(|(limit, _)| limit.is_shared && limit.by.is_none());
    let to_capacity_request = |(limit, permit): &(&RateLimitConfig, Permit)| CapacityRequest {
        permit: permit.queue.clone().to_permit(get_charge_amount(call, limit, permit, context)),
        capacity: limit.capacity,
        detail: format!("the limit of {} is used up", limit.label),
    };
    let concurrent = authorization.tool.max_concurrent.map(|max_concurrent| CapacityRequest {
        permit: WaitQueueKind::Concurrency.to_queue(&call.tool).to_permit(1),
        capacity: max_concurrent.into(),
        detail: format!("{} allows {max_concurrent} calls at once", call.tool),
    });
    narrow
        .into_iter()
        .map(to_capacity_request)
        .chain(concurrent)
        .chain(wide.into_iter().map(to_capacity_request))
        .collect()
}
