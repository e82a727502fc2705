//! Submits single tasks and manual calls.

use super::TaskService;
use crate::files::import;
use crate::services::lookup::{build_task_view, find_tasks_by_key};
use crate::services::submission::{
    KEY_LOCK_TIMEOUT, build_base_submission, build_key_guard, build_submission, record_submission,
};
use crate::services::validation::{require_known_tool, resolve_agent};
use crate::services::{Permission, RequestContext, Result, ServiceError};
use std::time::Duration;
use tokio::time::{Instant, sleep};
use turno_core::task::event::{ManualCall, Submission};
use turno_core::task::{MANUAL_CALL_AGENT, Task};
use turno_store::CommitOutcome;
use turno_types::api::{self, NewTask, Row};
use turno_types::id::TaskId;
use turno_types::json::Json;

impl TaskService {
    pub async fn submit_task(&self, context: &RequestContext, new: NewTask) -> Result<api::Task> {
        context.caller.require_permission(Permission::Submit)?;
        let (name, agent) = resolve_agent(&self.config, new.agent.as_deref())?;
        let has_prompt = new.prompt.is_some();
        let draft = import::build_draft(agent, Row { prompt: new.prompt, fields: new.fields, key: new.key })?;
        self.availability.check_accepting()?;
        let deadline = Instant::now() + KEY_LOCK_TIMEOUT;
        loop {
            let id = TaskId::without_batch(self.repository.generate_id_prefix());
            let submission = build_submission(&self.config, &self.repository, context, name, id, draft.clone(), true)?;
            let mut task = record_submission(&self.repository, context, id, submission)?;
            let guards = build_key_guard(&task).into_iter().collect();
            if self.availability.save_unless_restoring(&mut task, guards).await? == CommitOutcome::Applied {
                return build_task_view(&self.repository, &task).await;
            }
            let key = draft.key.as_deref().unwrap_or_default();
            // A batch that is still being staged may yet be discarded, and the key be free again.
            if let Some(owner) = find_tasks_by_key(&self.config, &self.repository, Some(name), key).await?.pop()
                && self.repository.get_batch_of_task(owner).await?.is_none_or(|batch| batch.is_open)
            {
                let existing_task = self.repository.load_journal::<Task>(owner.to_log_id()).await?;
                // The input is no longer there to compare.
                if !existing_task.exists() {
                    return Err(ServiceError::KeyConflict(format!(
                        "the key {key:?} belongs to a task that has been archived"
                    )));
                }
                let same_prompt =
                    *existing_task.submission.prompt == draft.prompt || !has_prompt && agent.prompt.is_some();
                let is_same = existing_task.facts.fields == draft.fields && same_prompt;
                return match context.caller.can_view(&existing_task.facts.submitter.name) {
                    true if existing_task.is_erased => Err(ServiceError::KeyConflict(format!(
                        "the key {key:?} belongs to {owner}, which has been erased"
                    ))),
                    true if is_same => build_task_view(&self.repository, &existing_task).await,
                    true => Err(ServiceError::KeyConflict(format!(
                        "the key {key:?} belongs to {owner}, whose input differs"
                    ))),
                    false => Err(ServiceError::KeyConflict(format!("the key {key:?} is taken"))),
                };
            }
            if Instant::now() > deadline {
                return Err(ServiceError::SubmissionInProgress(format!(
                    "a batch with the key {key:?} is still being submitted; try again"
                )));
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Creates a task with one call, so that rules, approvals, limits and the audit log apply to it.
    pub async fn submit_manual_call(&self, context: &RequestContext, tool: &str, input: Json) -> Result<api::Task> {
        context.caller.require_permission(Permission::Administer)?;
        require_known_tool(&self.config, tool)?;
        self.availability.check_accepting()?;
        let manual = Some(ManualCall { tool: tool.into(), input: input.to_compact() });
        let submission = Submission {
            prompt: format!("Call {tool} by hand.").into(),
            manual_call: manual,
            ..build_base_submission(context, MANUAL_CALL_AGENT)
        };
        let mut task = record_submission(
            &self.repository,
            context,
            TaskId::without_batch(self.repository.generate_id_prefix()),
            submission,
        )?;
        self.availability.save_unless_restoring(&mut task, Vec::new()).await?;
        build_task_view(&self.repository, &task).await
    }
}
