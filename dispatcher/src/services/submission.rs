//! Builds the first event of a task, for single submissions and for batches.

use super::lookup::hash_task_key;
use super::{Result, ServiceError};
use crate::auth::Caller;
use crate::files::import::TaskDraft;
use std::sync::Arc;
use std::time::Duration;
use turno_config::Config;
use turno_config::rules::{Scope, Submitter, TaskAttributes};
use turno_core::journal::Journal;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_core::task::Task;
use turno_core::task::event::{Event, Submission};
use turno_store::Guard;
use turno_types::id::TaskId;
use turno_types::json::Json;

/// How long a submission waits for a batch that is taking keys of the same agent.
pub const KEY_LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// The submitter, and the W3C trace context of their request.
#[derive(Clone)]
pub struct RequestContext {
    pub caller: Caller,
    pub traceparent: Option<String>,
}

/// `is_live` is false in a dry run, which owns no key and takes no part in `serial_by`.
pub fn build_submission(
    config: &Config,
    repository: &Repository,
    context: &RequestContext,
    agent: &str,
    id: TaskId,
    draft: TaskDraft,
    is_live: bool,
) -> Result<Submission> {
    let TaskDraft { prompt, fields, key, source_row, .. } = draft;
    let serial = config.agents[agent].serial_by.as_ref().map(|rule| {
        let submitter = Submitter { name: context.caller.name.clone(), roles: context.caller.roles.clone() };
        let task = Arc::new(TaskAttributes { id, agent: agent.into(), fields: fields.clone(), submitter });
        let now = repository.now();
        let input = Json::default();
        let tools = config.get_tool_names();
        let value =
            rule.evaluate_normalized_key(&Scope { task, now, call: None, input, previous_calls: Vec::new(), tools });
        let row_suffix = source_row.map(|row| format!(" for row {row}")).unwrap_or_default();
        let value = value.map_err(|cause| {
            ServiceError::InvalidRequest(format!("the agent's serial_by has no value{row_suffix}: {cause}"))
        })?;
        Ok::<_, ServiceError>(repository.hasher.hash_parts(&["serial", agent, &value]))
    });
    Ok(Submission {
        prompt: prompt.into(),
        fields: Some(fields).filter(|fields| fields.as_str() != "{}"),
        key_hash: key.as_ref().filter(|_| is_live).map(|key| hash_task_key(repository, agent, key)),
        key,
        serial_hash: serial.transpose()?.filter(|_| is_live),
        source_row,
        ..build_base_submission(context, agent)
    })
}

/// Returns the journal of a new task, not yet saved.
pub fn record_submission(
    repository: &Repository,
    context: &RequestContext,
    id: TaskId,
    submission: Submission,
) -> Result<Journal<Task>> {
    let mut task = Journal::<Task>::new(id.to_log_id());
    task.record_event(repository.now(), &context.caller.name, Event::Submitted(Box::new(submission)))?;
    Ok(task)
}

pub fn build_key_guard(task: &Task) -> Option<Guard> {
    task.submission.key_hash.as_ref().map(|key| Guard::Value { key: keys::format_task_key(key), expected: None })
}

pub fn build_base_submission(context: &RequestContext, agent: &str) -> Submission {
    let roles = context.caller.roles.clone();
    let traceparent = context.traceparent.clone();
    Submission { agent: agent.into(), roles, traceparent, ..Submission::default() }
}
