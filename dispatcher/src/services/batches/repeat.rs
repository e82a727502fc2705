//! Detects a repeated submission, and returns the batch that the first one created.

use super::BatchService;
use crate::files::import::{self, Spool, fields};
use crate::services::RequestContext;
use crate::services::lookup::hash_task_key;
use crate::services::validation::validate_text;
use crate::services::{Permission, Result, ServiceError};
use futures_util::future::try_join_all;
use turno_core::batch::{Batch, BatchSpec, Idempotency};
use turno_core::journal::Journal;
use turno_core::keys;
use turno_core::repository::RetryPolicy;
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_store::{CommitOutcome, Guard};
use turno_types::api::{self, NewBatch};
use turno_types::id::{BatchId, TaskId};
use turno_types::json::Json;

const CHUNK_ROW_COUNT: u32 = 256;

impl BatchService {
    pub(super) fn hash_rows(&self, agent: &str, spool: &Spool) -> String {
        self.repository.hasher.hash_parts(&["rows", agent, &spool.digest.to_string()])
    }

    /// Returns `None` if `new` has no idempotency key. `rows` is from [`Self::hash_rows`].
    pub(super) fn hash_request(
        &self,
        context: &RequestContext,
        new: &NewBatch,
        rows: &str,
    ) -> Result<Option<Idempotency>> {
        Ok(validate_text("key", new.key.clone())?.map(|key| Idempotency {
            key: self.repository.hasher.hash_parts(&["batch key", &context.caller.name, &key]),
            request: self.repository.hasher.hash_parts(&["batch request", rows, Json::from_value(new).as_str()]),
        }))
    }

    /// Returns the batch that has the plan's idempotency key, or else the one that was made of `unique_rows`.
    pub(super) async fn find_existing_batch(
        &self,
        context: &RequestContext,
        spec: &BatchSpec,
        unique_rows: Option<&str>,
    ) -> Result<Option<api::Batch>> {
        if let Some(Idempotency { key, request }) = &spec.idempotency
            && let Some(value) = self.repository.get_value(keys::format_batch_idempotency_key(key)).await?
            && let Some(id) = keys::parse_owner::<BatchId>(&value)
        {
            let earlier = self.repository.load_journal::<Batch>(id.to_log_id()).await?;
            if earlier.spec.idempotency.as_ref().is_none_or(|stored| stored.request != *request) {
                return Err(ServiceError::KeyConflict(format!(
                    "the idempotency key belongs to {id}, whose rows or options differ"
                )));
            }
            return self.view_existing_batch(context, &earlier).await.map(Some);
        }
        let Some(rows) = unique_rows else { return Ok(None) };
        let Some(id) = self.find_batch_by_rows_hash(rows).await? else { return Ok(None) };
        self.reuse_batch(context, spec, id).await.map(Some)
    }

    async fn view_existing_batch(&self, context: &RequestContext, batch: &Batch) -> Result<api::Batch> {
        Ok(api::Batch { existing: true, ..self.build_batch_view_with_skipped_rows(&context.caller, batch).await? })
    }

    /// `rows` is the keyed hash from [`Self::hash_rows`].
    pub(super) async fn find_batch_by_rows_hash(&self, rows: &str) -> Result<Option<BatchId>> {
        Ok(self.repository.get_value(keys::format_rows_key(rows)).await?.and_then(|id| keys::parse_owner(&id)))
    }

    /// Answers a submission with the earlier batch, unless that would ignore one of its options.
    async fn reuse_batch(&self, context: &RequestContext, spec: &BatchSpec, id: BatchId) -> Result<api::Batch> {
        let earlier = self.repository.load_journal::<Batch>(id.to_log_id()).await?;
        if !context.caller.can_view(&earlier.submitter) {
            return Err(ServiceError::BatchAlreadySubmitted(
                "somebody else has submitted these rows; to run them again, add --again".into(),
            ));
        }
        if let Some(describe_difference) = describe_difference(spec, &earlier, &self.config.agents[&spec.agent].model) {
            return Err(ServiceError::BatchAlreadySubmitted(format!(
                "these rows were submitted before, as {id}, {describe_difference}"
            )));
        }
        let earlier_value = earlier.spec.key_column.as_deref().map(fields::normalize_name);
        if let Some(column) =
            spec.key_column.as_deref().filter(|column| Some(fields::normalize_name(column)) != earlier_value)
        {
            self.assign_batch_keys(context, &earlier, column).await?;
        }
        self.view_existing_batch(context, &earlier).await
    }

    /// Assigns keys from `column` to the tasks of `batch`, so that later files skip these rows.
    async fn assign_batch_keys(&self, context: &RequestContext, batch: &Batch, column: &str) -> Result<()> {
        context.caller.authorize_access(Permission::Control, batch.id, Some(&batch.submitter))?;
        let mut missing_count = batch.total as usize;
        for first in (1..=batch.total).step_by(CHUNK_ROW_COUNT as usize) {
            let ids: Vec<_> =
                (first..=batch.total.min(first + CHUNK_ROW_COUNT - 1)).map(|row| batch.id.get_task_id(row)).collect();
            let intact_tasks = self.repository.load_tasks(ids).await?.into_iter().filter(|task| !task.is_erased);
            missing_count -= try_join_all(intact_tasks.map(|task| self.assign_key(context, task, column))).await?.len();
        }
        if missing_count > 0 {
            return Err(ServiceError::BatchAlreadySubmitted(format!(
                "these rows were submitted before, as {}, without this key column. {missing_count} of its tasks have since been \
                 erased or archived and cannot take a key, so take their rows out of later files",
                batch.id
            )));
        }
        Ok(())
    }

    /// Gives earlier tasks the keys of the rows that were skipped for them, so that a row is still skipped after one of
    /// its other columns changes.
    pub(super) async fn assign_keys(
        &self,
        context: &RequestContext,
        task_ids: Vec<TaskId>,
        column: &str,
    ) -> Result<()> {
        let mut tasks = self.repository.load_tasks(task_ids).await?;
        tasks.retain(|task| !task.is_erased && context.caller.can_control(&task.facts.submitter.name));
        let assignments: Vec<_> = tasks.into_iter().map(|task| self.assign_key(context, task, column)).collect();
        try_join_all(assignments).await.map(drop)
    }

    async fn assign_key(&self, context: &RequestContext, mut task: Journal<Task>, column: &str) -> Result<()> {
        let Some(key) = import::get_row_key(&task.facts.fields, column) else { return Ok(()) };
        let key_hash = hash_task_key(&self.repository, &task.submission.agent, &key);
        let key_guard = Guard::Value { key: keys::format_task_key(&key_hash), expected: None };
        loop {
            task.record_event(
                self.repository.now(),
                &context.caller.name,
                Event::KeyAssigned { key: key.clone(), key_hash: key_hash.clone() },
            )?;
            // If another task already owns the key, that also keeps the row from running again.
            if self.repository.save_journal(&mut task, vec![key_guard.clone()], RetryPolicy::Once).await?
                != CommitOutcome::GuardFailed(0)
            {
                return Ok(());
            }
            task = self.repository.load_journal(task.get_log_id()).await?;
        }
    }
}

/// An option that was given and that the earlier batch does not have, with the remedy.
fn describe_difference(spec: &BatchSpec, earlier: &Batch, default_model: &str) -> Option<String> {
    let earlier_value = &earlier.spec;
    if spec.model.as_ref().is_some_and(|model| model != earlier_value.model.as_deref().unwrap_or(default_model)) {
        return Some("on another model; add --dry-run to compare, or --again to repeat their writes".into());
    }
    if let Some(budget) = spec.budget.filter(|budget| ![earlier_value.budget, earlier.budget].contains(&Some(*budget)))
    {
        let id = earlier.id;
        let dollars = f64::from(budget);
        return Some(format!("without this budget; to give it one, use `turno resume {id} --budget {dollars}`"));
    }
    let options = [
        ("this --limit", spec.limit.is_some() && spec.limit != earlier_value.limit),
        ("this --priority", spec.priority != 1 && spec.priority != earlier_value.priority),
        ("--economy", spec.economy && !earlier_value.economy),
    ];
    let (option, _) = options.into_iter().find(|(_, differs)| *differs)?;
    Some(format!("without {option}; leave that out to get the batch, or add --again to repeat their writes"))
}
