//! Plans the step after a turn's calls have finished: end the task, or call the model again within its budgets.

use super::{
    CapacityRequest, Flow, PlanContext, Step, build_capacity_checks, check_backoff, check_suspensions, fail_task,
    record_event,
};
use crate::task::event::Event;
use crate::task::snapshot::AgentSnapshot;
use crate::task::{LastText, NextAction, Task};
use crate::wait_queue::{WaitQueue, WaitQueueKind};
use turno_config::AgentConfig;
use turno_types::api::{Outcome, Reason};
use turno_types::json::Json;
use turno_types::money::Usd;

/// A truncated turn is retried with twice the `max_tokens`, up to this limit, which every model supports.
const MAX_OUTPUT_TOKENS: u32 = 64_000;
/// A budget never reduces `max_tokens` below this value.
const MIN_OUTPUT_TOKENS: u32 = 256;

pub(super) fn plan_model_step(task: &Task, context: &PlanContext) -> Flow<Step> {
    let agent = context.config.agents.get(&task.submission.agent).filter(|_| task.submission.manual_call.is_none());
    let (Some(agent), Some(snapshot)) = (agent, context.snapshot) else { return finish_manual_call(task) };
    let has_turns_left = task.conversation.turn_count < agent.max_turns;
    match &task.conversation.next_action {
        NextAction::Fail(reason, detail) => fail_task(*reason, detail.clone()),
        NextAction::Complete(text) => {
            check_answer(task, text, snapshot, has_turns_left && !task.conversation.has_reprompted)
        }
        NextAction::CallModel if has_turns_left => plan_model_request(task, agent, snapshot, context),
        NextAction::CallModel => {
            fail_task(Reason::MaxTurns, format!("the model had not finished after {} turns", agent.max_turns))
        }
    }
}

fn finish_manual_call(task: &Task) -> Flow<Step> {
    match task.calls.last().filter(|call| call.get_outcome() != Outcome::Ok).and_then(|call| call.get_output()) {
        Some(output) => fail_task(Reason::CallFailed, output.text.to_string()),
        None => record_event(Event::Completed {}),
    }
}

fn check_answer(task: &Task, answer: &str, snapshot: &AgentSnapshot, may_reprompt: bool) -> Flow<Step> {
    let is_empty = answer.trim().is_empty();
    // A model that answers before its last call often has nothing to add after the result.
    let last_text = is_empty.then(|| task.conversation.find_last_text(&task.calls)).flatten();
    if let Some(LastText { text, is_confirmed: true }) = &last_text
        && find_schema_violation(text, snapshot).is_none()
    {
        return record_event(Event::AnswerRecovered { text: text.clone() });
    }
    let reprompt = |text: String| record_event(Event::Reprompted { text: text.into() });
    match find_schema_violation(answer, snapshot) {
        Some(violation) if may_reprompt => {
            reprompt(format!("Your answer breaks the required schema: {violation}\nPlease answer again."))
        }
        Some(violation) => {
            fail_task(Reason::BadAnswer, format!("the answer breaks the agent's output_schema: {violation}"))
        }
        None if may_reprompt && is_empty => reprompt("Please continue.".into()),
        None if last_text.is_some() => fail_task(
            Reason::BadAnswer,
            "the model gave no answer after a call that did not succeed as proposed".into(),
        ),
        None => record_event(Event::Completed {}),
    }
}

fn find_schema_violation(answer: &str, snapshot: &AgentSnapshot) -> Option<String> {
    let schema = snapshot.output_schema.as_ref()?;
    match answer.parse::<Json>() {
        Ok(json) => schema.validate(&json).err().map(|error| error.to_string()),
        Err(error) => Some(format!("it is not JSON: {error}")),
    }
}

fn plan_model_request(task: &Task, agent: &AgentConfig, snapshot: &AgentSnapshot, context: &PlanContext) -> Flow<Step> {
    if let Some(reservation) = task.reservation {
        return Flow::Continue(Step::CallModel { max_tokens: reservation.max_tokens });
    }
    check_backoff(task.conversation.retry.as_ref(), context)?;
    check_suspensions(task, context, &[(WaitQueueKind::ModelOutage, &snapshot.model)])?;
    let max_tokens = get_max_tokens(task, agent);
    let uses_message_batch = is_economy(context);
    if let Some(truncated_tokens) =
        task.conversation.truncated_max_tokens.filter(|truncated_tokens| *truncated_tokens >= max_tokens)
    {
        return fail_task(Reason::MaxTokens, format!("the model's turn did not fit into {truncated_tokens} tokens"));
    }
    let batch = context.batch.and_then(|batch| Some((WaitQueueKind::Budget.to_queue(batch.id), batch.budget?)));
    let daily = agent.daily_budget.map(|budget| (WaitQueueKind::DailyBudget.to_queue(&task.submission.agent), budget));
    let is_bounded = agent.max_cost.is_some() || batch.is_some() || daily.is_some();
    if !is_bounded && !uses_message_batch {
        return Flow::Continue(Step::CallModel { max_tokens });
    }

    // The maximum cost of a request is reserved before it is sent, so a budget is never exceeded.
    let Some(get_max_cost) = build_cost_bound(task, snapshot, context) else {
        if is_bounded {
            let detail =
                format!("a budget applies, and {} at the requested speed has no price under [prices]", snapshot.model);
            return fail_task(Reason::MaxCost, detail);
        }
        return Flow::Continue(Step::TryCommit(
            Event::RequestDeferred { amount: Usd(0), max_tokens, daily: false },
            Vec::new(),
        ));
    };
    let fit_tokens = |remaining_budget: Option<Usd>, limit| {
        remaining_budget
            .map_or(limit, |remaining_budget| find_greatest(limit, |tokens| get_max_cost(tokens) <= remaining_budget))
    };
    let remaining_budget =
        [agent.max_cost.map(|max_cost| max_cost - task.cost), agent.daily_budget].into_iter().flatten().min();
    let affordable_tokens = fit_tokens(remaining_budget, max_tokens);
    let is_unaffordable = affordable_tokens < MIN_OUTPUT_TOKENS.min(max_tokens)
        || task.conversation.truncated_max_tokens >= Some(affordable_tokens);
    let exceeds_batch_budget =
        batch.as_ref().is_some_and(|(_, budget)| get_max_cost(get_min_tokens(task, agent)) > *budget);
    // The bound on a prompt is about four times its size, so it alone must not stop a task.
    if (is_unaffordable || exceeds_batch_budget) && !task.conversation.is_prompt_counted() {
        return Flow::Continue(Step::CountTokens);
    }
    if is_unaffordable {
        let remaining = remaining_budget.unwrap_or_default().max(Usd(0));
        let required = get_max_cost(max_tokens);
        return fail_task(
            Reason::MaxCost,
            format!("the next turn could cost {required}, and the task may spend {remaining} more"),
        );
    }
    // A task that was admitted with the remainder of a budget reduces `max_tokens` to fit it.
    let granted =
        task.permits.iter().filter(|permit| permit.queue.kind.is_budget()).map(|permit| Usd(permit.amount)).min();
    let shortened =
        Some(fit_tokens(granted, affordable_tokens)).filter(|tokens| *tokens >= get_min_tokens(task, agent));
    let max_tokens = shortened.unwrap_or(affordable_tokens);

    let amount = get_max_cost(max_tokens);
    let event = match uses_message_batch {
        true => Event::RequestDeferred { amount, max_tokens, daily: daily.is_some() },
        false => Event::BudgetReserved { amount, max_tokens, daily: daily.is_some() },
    };
    let to_capacity_request = |(queue, budget): (WaitQueue, Usd)| {
        let budget_name =
            if queue.kind == WaitQueueKind::Budget { "its batch's budget" } else { "its agent's daily budget" };
        let detail = format!("{budget_name} of {budget} has too little left for a turn that could cost {amount}");
        CapacityRequest { permit: queue.to_permit(amount.0), capacity: budget.0, detail }
    };
    Flow::Continue(Step::TryCommit(
        event,
        build_capacity_checks(task, &batch.into_iter().chain(daily).map(to_capacity_request).collect::<Vec<_>>()),
    ))
}

/// Returns the smallest remaining budget with which the task would make its next model request.
pub fn get_minimum_turn_cost(task: &Task, context: &PlanContext) -> Option<Usd> {
    let agent = context.config.agents.get(&task.submission.agent)?;
    Some(build_cost_bound(task, context.snapshot?, context)?(get_min_tokens(task, agent)))
}

fn get_max_tokens(task: &Task, agent: &AgentConfig) -> u32 {
    task.conversation
        .truncated_max_tokens
        .map_or(0, |truncated_tokens| truncated_tokens.saturating_mul(2).min(MAX_OUTPUT_TOKENS))
        .max(agent.max_tokens)
}

/// The `max_tokens` of a truncated turn is not reduced, so that a budget is not spent on discarded turns.
fn get_min_tokens(task: &Task, agent: &AgentConfig) -> u32 {
    task.conversation
        .truncated_max_tokens
        .map_or(MIN_OUTPUT_TOKENS.min(agent.max_tokens), |_| get_max_tokens(task, agent))
}

/// Returns a function from `max_tokens` to the maximum cost of the next request, or `None` if the price is unknown.
fn build_cost_bound(task: &Task, snapshot: &AgentSnapshot, context: &PlanContext) -> Option<impl Fn(u32) -> Usd> {
    let price = context.config.get_price(&snapshot.model)?.with_us_surcharge();
    // The request template is compact JSON, so this needs no parsing.
    if price.is_built_in && snapshot.request_template.as_str().contains(r#""speed":"fast""#) {
        return None;
    }
    let uses_message_batch = is_economy(context);
    let prompt = task.conversation.get_max_prompt_tokens(&snapshot.request_template, &task.calls);
    Some(move |tokens: u32| {
        let full_cost = price.compute_max_cost(prompt, tokens.into());
        if uses_message_batch { full_cost.with_batch_discount() } else { full_cost }
    })
}

fn is_economy(context: &PlanContext) -> bool {
    context.batch.is_some_and(|batch| batch.spec.economy)
}

/// Returns the greatest number up to `limit` for which the monotonic `predicate` holds, or 0.
fn find_greatest(limit: u32, predicate: impl Fn(u32) -> bool) -> u32 {
    let try_bit = |found: u32, bit: u32| {
        Some(found | 1 << bit).filter(|number| *number <= limit && predicate(*number)).unwrap_or(found)
    };
    (0..u32::BITS).rev().fold(0, try_bit)
}
