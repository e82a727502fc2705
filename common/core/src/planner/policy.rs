//! Authorizes a call: for the worker, for an approver's edit, and again just before the call starts.

use super::PlanContext;
use crate::task::event::{ApprovalPolicy, ApprovalRequest, Event};
use crate::task::snapshot::AgentSnapshot;
use crate::task::{Approver, Call, Task};
use crate::wait_queue::{Permit, WaitQueueKind};
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use turno_config::rules::{RuleError, Scope};
use turno_config::{ApprovalConfig, Config, OnExceeded, RateLimitConfig, ToolConfig};
use turno_types::api::Outcome;
use turno_types::json::Json;
use turno_types::text::escape_hidden_by_line;
use turno_types::time::Time;
use turno_types::tool::Effect;

/// The calls that the rules permitted earlier in one claim, so that a turn of n writes costs O(n) rule evaluations.
///
/// An entry only serves to look ahead. A call is always evaluated again before it starts.
#[derive(Default)]
pub struct PolicyCache {
    /// By call index.
    evaluations: BTreeMap<u32, Evaluation>,
    pub miss_count: usize,
}

/// The values of a tool's rules for one permitted input.
#[derive(Clone)]
struct Evaluation {
    input: Json,
    once: Option<OnceKey>,
    /// One for each of the tool's rate limits.
    permits: Vec<Permit>,
    condition: Option<String>,
}

/// The keyed hashes of a `once` value.
#[derive(Clone)]
pub struct OnceKey {
    pub normalized: String,
    /// Of the value as spelled, if that differs. Format 1 stored this one.
    pub verbatim: Option<String>,
}

/// A call that the rules permit, with the permits and approval that it still needs.
pub struct Authorization<'a> {
    pub tool: &'a ToolConfig,
    pub once: Option<OnceKey>,
    pub limits: Vec<(&'a RateLimitConfig, Permit)>,
    /// Whether approval is required and the approvals so far do not satisfy the policy.
    pub needs_approval: bool,
    /// Why the tool's `approval` applies to this call, if it does.
    condition: Option<String>,
}

pub struct Refusal {
    pub effect: Option<Effect>,
    pub outcome: Outcome,
    pub message: String,
    rules: Option<String>,
}

impl Refusal {
    pub fn for_tool(tool: &ToolConfig, outcome: Outcome, message: impl Into<String>) -> Self {
        Self { effect: Some(tool.effect), outcome, message: message.into(), rules: Some(format_rules_digest(tool)) }
    }

    pub fn into_event(self, call: u32) -> Event {
        let Self { effect, outcome, message, rules } = self;
        Event::CallRefused { call, effect, outcome, message, rules, duplicate_of: None }
    }
}

/// Returns a prefix of the digest that is long enough to distinguish versions of a tool's rules.
pub(super) fn format_rules_digest(tool: &ToolConfig) -> String {
    hex::encode(tool.rules_digest.get_prefix::<8>())
}

/// Returns the current configuration of the call's tool, if the tool was offered to the model and the agent may still
/// use it.
pub fn find_tool<'a>(task: &Task, call: &Call, context: &PlanContext<'a>) -> Option<&'a ToolConfig> {
    let agent = match task.submission.manual_call {
        Some(_) => None,
        None => Some(context.config.agents.get(&task.submission.agent)?),
    };
    context
        .config
        .find_tool(agent, &call.tool)
        .filter(|_| context.snapshot.is_some_and(|snapshot| snapshot.tools.contains_key(&*call.tool)))
}

/// Checks, in order: that the tool exists, its schema, its `allow` rule, the values that its limits need, and approval.
pub fn authorize_call<'a>(task: &Task, index: u32, context: &PlanContext<'a>) -> Result<Authorization<'a>, Refusal> {
    authorize_call_with_cache(task, index, context, &mut PolicyCache::default())
}

impl PolicyCache {
    pub(super) fn invalidate(&mut self, index: u32) {
        self.evaluations.remove(&index);
    }
}

pub(super) fn authorize_call_with_cache<'a>(
    task: &Task,
    index: u32,
    context: &PlanContext<'a>,
    cache: &mut PolicyCache,
) -> Result<Authorization<'a>, Refusal> {
    let call = &task.calls[index as usize];
    let (Some(tool), Some(snapshot)) = (find_tool(task, call, context), context.snapshot) else {
        let effect = context.config.tools.get(&*call.tool).map(|tool| tool.effect);
        let message = format!("There is no tool named {} for this agent.", Json::from_value(&call.tool));
        return Err(Refusal { effect, outcome: Outcome::Invalid, message, rules: None });
    };
    if cache.evaluations.get(&index).is_none_or(|cached| cached.input != call.input) {
        cache.miss_count += 1;
        cache.evaluations.insert(index, evaluate_rules(task, index, tool, snapshot, context)?);
    }
    let Evaluation { once, permits, condition, .. } = cache.evaluations[&index].clone();
    let needs_approval = (condition.is_some() || !call.exceeded_limits.is_empty())
        && !get_approval_policy(tool).is_satisfied_by(&call.approvers, &task.facts.submitter.name);
    Ok(Authorization { tool, once, limits: tool.rate_limit.iter().zip(permits).collect(), needs_approval, condition })
}

fn evaluate_rules(
    task: &Task,
    index: u32,
    tool: &ToolConfig,
    snapshot: &AgentSnapshot,
    context: &PlanContext,
) -> Result<Evaluation, Refusal> {
    let call = &task.calls[index as usize];
    let validation = match &tool.input_schema {
        Some(schema) => schema.validate_value(&call.input),
        None => snapshot.tools[&*call.tool].validate(&call.input),
    };
    validation.map_err(|error| {
        Refusal::for_tool(tool, Outcome::Invalid, format!("The input breaks the tool's schema: {error}"))
    })?;

    let scope = LazyCell::new(|| task.build_scope(index, context.now, context.config.get_tool_names()));
    let deny = |cause: String| Refusal::for_tool(tool, Outcome::Denied, format!("This call is not permitted: {cause}"));
    if let Some(rule) = &tool.allow {
        match rule.evaluate_condition(&scope) {
            Ok(true) => {}
            Ok(false) => return Err(deny(format!("it breaks the rule `{}`", rule.get_source()))),
            Err(error) => return Err(deny(format!("its rule could not be evaluated: {error}"))),
        }
    }
    let once = tool.once.as_ref().map(|rule| rule.evaluate_key(&scope)).transpose();
    let once = once.map_err(|error| deny(format!("its `once` value could not be worked out: {error}")))?;
    let permits = tool
        .rate_limit
        .iter()
        .map(|limit| evaluate_limit(limit, &scope, context).map_err(|error| deny(error.to_string())));
    let permits = permits.collect::<Result<_, _>>()?;

    let condition = tool.approval.as_ref().and_then(|approval| find_approval_reason(approval, &scope));
    let hash = |value: &str| context.hasher.hash_parts(&["once", &call.tool, value]);
    let once = once.map(|key| OnceKey {
        normalized: hash(&key.normalized),
        verbatim: (key.verbatim != key.normalized).then(|| hash(&key.verbatim)),
    });
    Ok(Evaluation { input: call.input.clone(), once, permits, condition })
}

/// Returns the events that revoke each approval of the call at `index` whose approver `config` no longer admits.
///
/// An approval given after `loaded_at` is kept, because its approver may come from a newer configuration.
pub fn list_revocations(task: &Task, index: u32, config: &Config, loaded_at: Time) -> Vec<Event> {
    let call = &task.calls[index as usize];
    // A worker's configuration need not list the users.
    let Some(tool) = config.find_tool(None, &call.tool).filter(|_| !config.users.is_empty() && call.is_unstarted())
    else {
        return Vec::new();
    };
    let is_revoked = |approver: &&Approver| {
        let is_admitted = |roles: &[String]| {
            get_approval_policy(tool).admits_user(&approver.name, roles, &task.facts.submitter.name)
                && roles.iter().any(|role| role == "approve" || role == "admin")
        };
        approver.time < loaded_at && !config.users.get(&approver.name).is_some_and(|user| is_admitted(&user.roles))
    };
    call.approvers
        .iter()
        .filter(is_revoked)
        .map(|approver| Event::ApprovalRevoked { call: index, approver: approver.name.clone() })
        .collect()
}

/// The reason why a rate limit denies a call. The model reads this text.
#[derive(Debug, thiserror::Error)]
enum LimitError {
    #[error("the limit of {label} could not be applied: {cause}")]
    Evaluation { label: String, cause: RuleError },
    #[error("it alone exceeds the limit of {label}")]
    AmountTooLarge { label: String },
}

type LazyScope<F> = LazyCell<Scope, F>;

fn evaluate_limit(
    limit: &RateLimitConfig,
    scope: &LazyScope<impl FnOnce() -> Scope>,
    context: &PlanContext,
) -> Result<Permit, LimitError> {
    let to_limit_error = |cause| LimitError::Evaluation { label: limit.label.clone(), cause };
    let amount = limit.of.as_ref().map_or(Ok(1), |of| of.evaluate_amount(scope)).map_err(to_limit_error)?;
    if amount > limit.capacity && limit.over != OnExceeded::Ask {
        return Err(LimitError::AmountTooLarge { label: limit.label.clone() });
    }
    let resource =
        match limit.by.as_ref().map(|by| by.evaluate_normalized_key(scope)).transpose().map_err(to_limit_error)? {
            Some(key) => format!("{}/{}", limit.name, context.hasher.hash_parts(&["by", &key])),
            None => limit.name.clone(),
        };
    Ok(WaitQueueKind::RateLimit.to_queue(resource).to_permit(amount))
}

fn find_approval_reason(approval: &ApprovalConfig, scope: &LazyScope<impl FnOnce() -> Scope>) -> Option<String> {
    let Some(when) = &approval.when else { return Some("Every call to this tool needs approval.".into()) };
    match when.evaluate_condition(scope) {
        Ok(is_met) => is_met.then(|| format!("Approval is needed when `{}`.", when.get_source())),
        Err(error) => Some(format!("The condition `{}` could not be evaluated: {error}.", when.get_source())),
    }
}

fn describe_exceeded_limits(names: &[String], context: &PlanContext) -> String {
    let labels = names.iter().map(|name| context.config.get_limit(name).map_or(name.as_str(), |limit| &limit.label));
    format!("The call would exceed the limit of {}.", labels.collect::<Vec<_>>().join(", and of "))
}

fn get_approval_config(tool: &ToolConfig) -> &ApprovalConfig {
    static DEFAULT: LazyLock<ApprovalConfig> = LazyLock::new(ApprovalConfig::default);
    tool.approval.as_ref().unwrap_or(&DEFAULT)
}

/// Returns the role and number of approvers that `tool` currently requires.
pub fn get_approval_policy(tool: &ToolConfig) -> ApprovalPolicy {
    let ApprovalConfig { approvers, role, not_submitter, .. } = get_approval_config(tool);
    ApprovalPolicy { approver_count: *approvers, role: role.clone(), not_submitter: *not_submitter }
}

/// Renders `tool.summary` for the call at `index`. A template error gives `None`: a review always shows the input.
pub fn render_summary(tool: &ToolConfig, task: &Task, index: u32, now: Time, config: &Config) -> Option<String> {
    let text = tool.summary.as_ref()?.render_text(&task.build_scope(index, now, config.get_tool_names())).ok()?;
    Some(escape_hidden_by_line(&text).collect::<Vec<_>>().join("\n"))
}

impl Authorization<'_> {
    /// Builds the event that requests approval. `exceeded` is a limit that the call has just been found to exceed.
    pub fn build_approval_request(
        &self,
        task: &Task,
        index: u32,
        exceeded: Option<&RateLimitConfig>,
        context: &PlanContext,
    ) -> Event {
        let mut exceeded_limits = task.calls[index as usize].exceeded_limits.clone();
        exceeded_limits.extend(exceeded.map(|limit| limit.name.clone()));
        let reasons = self
            .condition
            .clone()
            .into_iter()
            .chain((!exceeded_limits.is_empty()).then(|| describe_exceeded_limits(&exceeded_limits, context)));
        let reason = reasons.collect::<Vec<_>>().join(" ");
        let summary = render_summary(self.tool, task, index, context.now, context.config);
        let effect = self.tool.effect;
        let expires_at = context.now + get_approval_config(self.tool).expires;
        let request = ApprovalRequest {
            effect,
            reason,
            summary,
            policy: get_approval_policy(self.tool),
            expires_at,
            exceeded_limits,
            rules_digest: format_rules_digest(self.tool),
        };
        Event::ApprovalRequested { call: index, request: Box::new(request) }
    }
}
