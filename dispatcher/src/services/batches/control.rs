//! Pauses, resumes, cancels and retries a batch.

use super::BatchService;
use crate::auth::Caller;
use crate::scheduler::propagation;
use crate::services::validation::{check_version, require_model_price, resolve_agent, validate_text};
use crate::services::{Permission, Result, ServiceError};
use turno_core::batch::{Batch, BatchCommand, BatchEvent};
use turno_core::journal::Journal;
use turno_types::api::{self, Control, ControlOptions, Reason};
use turno_types::id::BatchId;

/// The response is sent after the command has reached this many chunks of tasks. The scheduler does the rest.
const INLINE_CHUNK_COUNT: usize = 8;

/// A validated request.
struct ControlRequest {
    control: Control,
    /// With `key` replaced by its keyed hash.
    options: ControlOptions,
    is_out_of_budget: bool,
}

impl BatchService {
    pub async fn control_batch(
        &self,
        caller: &Caller,
        id: BatchId,
        control: Control,
        mut options: ControlOptions,
    ) -> Result<api::Batch> {
        let batch = self.load_authorized_batch(caller, Permission::Control, id).await?;
        self.availability.require_not_restoring()?;
        check_options(control, &options)?;
        if options.budget.is_some() {
            require_model_price(
                &self.config,
                resolve_agent(&self.config, Some(&batch.spec.agent))?.1,
                batch.spec.model.as_deref(),
            )?;
        }
        options.reason = validate_text("reason", options.reason)?;
        let hash_key =
            |key: String| self.repository.hasher.hash_parts(&["batch command", &caller.name, control.into(), &key]);
        options.key = validate_text("key", options.key)?.map(hash_key);

        let view = self.build_batch_view(&batch).await?;
        // A new budget while tasks wait for one answers that wait, even if a reservation could still be released.
        let answers_budget_wait = options.budget.is_some() && view.reasons.contains_key(&Reason::Budget);
        let is_out_of_budget = view.exhausted_budget.is_some() || answers_budget_wait;
        let command = ControlRequest { control, options, is_out_of_budget };
        let batch = self
            .repository
            .update_journal(batch, &caller.name, |batch: &Journal<Batch>| command.plan_event(batch))
            .await?;
        propagation::propagate_chunks(&self.repository, &batch, INLINE_CHUNK_COUNT).await?;
        self.get_batch(caller, id).await
    }
}

fn check_options(control: Control, options: &ControlOptions) -> Result<()> {
    if options.tool.is_some() {
        return Err(ServiceError::InvalidRequest("a batch takes no `tool`".into()));
    }
    let restricted_options = [
        ("budget", options.budget.is_some(), Control::Resume),
        ("keep_limit", options.keep_limit, Control::Resume),
        ("failed_calls", options.failed_calls, Control::Retry),
    ];
    match restricted_options.into_iter().find(|(_, is_set, allowed)| *is_set && *allowed != control) {
        Some((name, _, allowed)) => {
            Err(ServiceError::InvalidRequest(format!("a batch takes `{name}` only with {allowed}")))
        }
        None => Ok(()),
    }
}

impl ControlRequest {
    /// Checks the preconditions, and returns the event to record, if any.
    fn plan_event(&self, batch: &Batch) -> Result<Option<BatchEvent>> {
        let ControlOptions { key, if_version, .. } = &self.options;
        // Before the version check, since the first copy of a resent request has changed the version.
        if batch.commands.contains_key(key.as_deref()) {
            return Ok(None);
        }
        check_version(batch.id, batch.commands.version, *if_version)?;
        Ok(self.plan_change(batch)?.or_else(|| key.clone().map(|key| BatchEvent::Unchanged { key })))
    }

    fn plan_change(&self, batch: &Batch) -> Result<Option<BatchEvent>> {
        let ControlOptions { reason, key, budget, keep_limit, fresh, failed_calls, .. } = self.options.clone();
        let id = batch.id;
        let is_cancelled = batch.cancelled_at.is_some();
        Ok(match self.control {
            Control::Cancel => (!is_cancelled).then_some(BatchEvent::Cancelled { reason, key }),
            Control::Retry => match batch.propagation.as_ref().map(|propagation| propagation.command) {
                None => Some(BatchEvent::Retried { fresh, failed_calls, reason, key }),
                Some(command) if command == (BatchCommand::Retry { fresh, failed_calls }) => None,
                Some(command) => {
                    let previous = if command == BatchCommand::Cancel { Control::Cancel } else { Control::Retry };
                    return Err(ServiceError::Conflict(format!(
                        "`{previous}` is still being applied to the tasks of {id}; retry when it completes"
                    )));
                }
            },
            _ if is_cancelled => {
                return Err(ServiceError::Conflict(format!("{id} is cancelled; use `retry` to reopen it")));
            }
            Control::Pause => (!batch.is_paused).then_some(BatchEvent::Paused { reason, key }),
            Control::Resume => {
                // A resume that ends a pause or a budget wait continues the trial, and does not start the other rows.
                let keeps_limit = keep_limit || batch.is_paused || self.is_out_of_budget;
                let lifts_limit = batch.limit.is_some() && !keeps_limit;
                let has_effect = batch.is_paused || lifts_limit || budget.is_some();
                has_effect.then_some(BatchEvent::Resumed { budget, keeps_limit, reason, key })
            }
        })
    }
}
