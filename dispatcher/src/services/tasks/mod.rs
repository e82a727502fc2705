//! Reads one task, and applies commands and replies to it.

mod follow;
mod submit;

use super::TaskHistory;
use super::history::replay_task_history;
use super::lookup::{build_task_view, load_authorized_task};
use super::validation::{check_version, validate_text};
use super::{Permission, Result, ServiceError};
use crate::auth::Caller;
use crate::availability::Availability;
use crate::files::import;
use crate::scheduler::propagation::exclude_resubmitted_rows;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;
use turno_config::Config;
use turno_core::journal::Journal;
use turno_core::repository::Repository;
use turno_core::task::Task;
use turno_core::task::event::{Event, Wait};
use turno_types::api::{self, Control, ControlOptions, State};
use turno_types::id::TaskId;

#[derive(Clone)]
pub struct TaskService {
    pub(crate) config: Arc<Config>,
    pub(crate) repository: Arc<Repository>,
    pub(crate) availability: Arc<Availability>,
    pub(crate) shutdown: CancellationToken,
}

impl TaskService {
    pub async fn get_task(&self, caller: &Caller, id: TaskId) -> Result<api::Task> {
        build_task_view(&self.repository, &*load_authorized_task(&self.repository, caller, Permission::View, id).await?)
            .await
    }

    pub async fn get_task_history(&self, caller: &Caller, id: TaskId) -> Result<TaskHistory> {
        load_authorized_task(&self.repository, caller, Permission::View, id).await?;
        replay_task_history(&self.repository, id).await
    }

    /// Commands are idempotent, so that a client may repeat a request whose response was lost.
    pub async fn control_task(
        &self,
        caller: &Caller,
        id: TaskId,
        control: Control,
        options: ControlOptions,
    ) -> Result<api::Task> {
        let task = load_authorized_task(&self.repository, caller, Permission::Control, id).await?;
        self.availability.require_not_restoring()?;
        if options.budget.is_some() || options.tool.is_some() {
            return Err(ServiceError::InvalidRequest("a task takes neither `budget` nor `tool`".into()));
        }
        if control == Control::Retry {
            self.require_batch_not_cancelled(id).await?;
            if exclude_resubmitted_rows(&self.repository, vec![task.clone()]).await?.is_empty() {
                return Err(build_conflict_error(
                    &task,
                    "a later batch has run its row, so a retry would repeat those writes",
                ));
            }
        }
        let reason = validate_text("reason", options.reason)?;
        let key = validate_text("key", options.key)?;
        let plan_event = |task: &Journal<Task>| {
            if task.commands.contains_key(key.as_deref()) {
                return Ok(None);
            }
            check_version(id, task.commands.version, options.if_version)?;
            let reason = reason.clone();
            let key = key.clone();
            Ok(match control {
                Control::Cancel if task.is_cancelled() => None,
                Control::Retry if matches!(task.get_state(), State::Failed | State::Cancelled) => {
                    check_reopenable(task)?;
                    Some(Event::Retried { fresh: options.fresh, reason, key })
                }
                Control::Retry if task.has_completed_with_failed_call() => {
                    check_reopenable(task)?;
                    Some(task.build_failed_call_retry(options.fresh, reason, key))
                }
                Control::Retry if !options.fresh && is_awaiting_retry(task) => Some(Event::Expedited { reason, key }),
                Control::Retry => {
                    return Err(build_conflict_error(task, "only a failed or cancelled task can be retried"));
                }
                _ if task.has_ended() => {
                    return Err(build_conflict_error(task, &format!("it is too late to {control} it")));
                }
                Control::Cancel => Some(Event::Cancelled { reason, key }),
                // A repeated pause is recorded if it has a note.
                Control::Pause => (!task.is_paused || reason.is_some()).then_some(Event::Paused { reason, key }),
                Control::Resume => task.is_paused.then_some(Event::Resumed { reason, key }),
            })
        };
        build_task_view(&self.repository, &*self.repository.update_journal(task, &caller.name, plan_event).await?).await
    }

    pub async fn reply_to_task(&self, caller: &Caller, id: TaskId, reply: api::Reply) -> Result<api::Task> {
        let task = load_authorized_task(&self.repository, caller, Permission::Control, id).await?;
        if reply.text.trim().is_empty() {
            return Err(ServiceError::InvalidRequest("the reply is empty".into()));
        }
        if reply.text.len() > import::MAX_ROW_BYTES {
            return Err(ServiceError::TooLarge(format!("the reply is longer than {} bytes", import::MAX_ROW_BYTES)));
        }
        self.require_batch_not_cancelled(id).await?;
        self.availability.check_accepting()?;
        let key = validate_text("key", reply.key)?;
        let plan_event = |task: &Journal<Task>| {
            if key.as_ref().is_some_and(|key| task.reply_keys.contains(key)) {
                return Ok(None);
            }
            check_version(id, task.commands.version, reply.if_version)?;
            if !task.get_state().is_final() || task.submission.manual_call.is_some() {
                return Err(build_conflict_error(task, "only a finished conversation takes a reply"));
            }
            check_reopenable(task)?;
            Ok(Some(Event::Replied { text: reply.text.as_str().into(), key: key.clone() }))
        };
        build_task_view(&self.repository, &*self.repository.update_journal(task, &caller.name, plan_event).await?).await
    }

    async fn require_batch_not_cancelled(&self, task: TaskId) -> Result<()> {
        match self.repository.get_batch_of_task(task).await?.filter(|batch| batch.cancelled_at.is_some()) {
            Some(batch) => {
                Err(ServiceError::Conflict(format!("{task} is in {}, which is cancelled; retry the batch", batch.id)))
            }
            None => Ok(()),
        }
    }
}

/// Returns whether the task waits for a backoff or an open circuit breaker.
fn is_awaiting_retry(task: &Task) -> bool {
    match task.get_wait() {
        _ if task.is_paused => false,
        Some(Wait::Until { .. }) => true,
        Some(Wait::Queue { permit, .. }) => permit.queue.kind.is_outage(),
        _ => false,
    }
}

fn build_conflict_error(task: &Task, cause: &str) -> ServiceError {
    ServiceError::Conflict(format!("{} is {}: {cause}", task.id, task.get_state()))
}

fn check_reopenable(task: &Task) -> Result<()> {
    match task.iter_open_reviews().next() {
        Some((_, review)) => {
            Err(build_conflict_error(task, &format!("resolve its doubt {} first", task.get_review_id(review))))
        }
        None if task.is_erased => Err(build_conflict_error(task, "it has been erased, so it cannot be reopened")),
        None => Ok(()),
    }
}
