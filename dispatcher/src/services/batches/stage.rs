//! Creates a batch atomically.
//!
//! Its tasks are staged in bounded chunks, invisible and not runnable, and one event opens them all. After a failure
//! before that event, the batch is discarded, by this process or by the scheduler.

use super::BatchService;
use super::row_filter::{CandidateRow, RowFilter};
use super::skipped::insert_skipped_row;
use crate::blocking::run_blocking;
use crate::files::import::Spool;
use crate::scheduler::propagation;
use crate::services::RequestContext;
use crate::services::submission::{KEY_LOCK_TIMEOUT, build_key_guard, build_submission, record_submission};
use crate::services::validation::{require_model_price, resolve_agent, validate_text};
use crate::services::{Permission, Result, ServiceError};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use turno_core::batch::{Batch, BatchEvent, BatchSpec};
use turno_core::journal::Journal;
use turno_core::keys;
use turno_core::repository::RetryPolicy;
use turno_core::task::event::Submission;
use turno_store::{Commit, CommitOutcome, Guard, Write};
use turno_types::api::{self, NewBatch, Preview};
use turno_types::id::BatchId;

const MAX_PRIORITY: u32 = 1000;

#[derive(serde::Serialize, utoipa::ToSchema)]
#[serde(untagged)]
pub enum SubmitBatchResponse {
    Batch(api::Batch),
    Preview(Preview),
}

impl BatchService {
    /// Checks the caller's permission and the options before a large file is received.
    pub fn validate_batch_request(&self, context: &RequestContext, new: &NewBatch) -> Result<()> {
        context.caller.require_permission(Permission::Submit)?;
        let (_, agent) = resolve_agent(&self.config, new.agent.as_deref())?;
        if new.budget.is_some() || agent.max_cost.is_some() || agent.daily_budget.is_some() {
            require_model_price(&self.config, agent, new.model.as_deref())?;
        }
        let problem = match new {
            NewBatch { priority: Some(priority), .. } if !(1..=MAX_PRIORITY).contains(priority) => {
                format!("priority is {priority}, and must be from 1 to {MAX_PRIORITY}")
            }
            NewBatch { limit: Some(0), .. } => "limit must be 1 or more".into(),
            NewBatch { model: Some(model), .. }
                if model.is_empty() || model.len() > 256 || model.contains(char::is_control) =>
            {
                format!("{model:?} is not the name of a model")
            }
            _ => return if new.preview { Ok(()) } else { self.availability.check_accepting() },
        };
        Err(ServiceError::InvalidRequest(problem))
    }

    /// The rows come from `file`, or else from `new.tasks`.
    pub async fn submit_batch(
        &self,
        context: RequestContext,
        mut new: NewBatch,
        file: Option<std::fs::File>,
    ) -> Result<SubmitBatchResponse> {
        self.validate_batch_request(&context, &new)?;
        let service = self.clone();
        let rows = std::mem::take(&mut new.tasks);
        let options = new.clone();
        let spool = run_blocking(move || {
            let (_, agent) = resolve_agent(&service.config, options.agent.as_deref())?;
            Ok::<_, ServiceError>(match (file, options.key_column.as_deref()) {
                (Some(file), key) => Spool::from_file(file, options.filename.as_deref(), agent, key)?,
                (None, None) => Spool::from_rows(rows, agent)?,
                (None, Some(_)) => {
                    return Err(ServiceError::InvalidRequest(
                        "key_column is for files; give each task its `key`".into(),
                    ));
                }
            })
        });
        let spool = spool.await??;
        if new.preview {
            return self.preview_batch(&context.caller, &new, spool).await.map(SubmitBatchResponse::Preview);
        }
        // Spawned, so that a client's disconnection does not leave the batch partly staged.
        let service = self.clone();
        let staged = tokio::spawn(async move { service.stage_batch(&context, new, spool).await }).await;
        staged.map_err(|error| ServiceError::Internal(error.to_string()))?.map(SubmitBatchResponse::Batch)
    }

    async fn stage_batch(&self, context: &RequestContext, new: NewBatch, spool: Spool) -> Result<api::Batch> {
        let (agent, _) = resolve_agent(&self.config, new.agent.as_deref())?;
        let rows = self.hash_rows(agent, &spool);
        let earlier = self.find_batch_by_rows_hash(&rows).await?;
        let columns = spool.columns.clone();
        let has_keys = spool.has_keys;
        let filter = RowFilter::new(self, &new, spool, earlier.is_some())?;
        let mut spec = BatchSpec {
            idempotency: self.hash_request(context, &new, &rows)?,
            name: validate_text("name", new.name.or(new.filename))?.unwrap_or_else(|| format!("{agent} tasks")),
            agent: agent.into(),
            model: new.model,
            columns,
            rows: (!new.dry_run).then(|| rows.clone()),
            keyed: (has_keys || filter.has_identities) && !new.dry_run,
            key_column: new.key_column,
            limit: new.limit,
            priority: new.priority.unwrap_or(1),
            budget: new.budget,
            dry_run: new.dry_run,
            economy: new.economy,
            has_beyond_limit_counters: true,
        };
        let unique_rows = (!new.again && !new.dry_run).then_some(rows.as_str());
        if let Some(existing) = self.find_existing_batch(context, &spec, unique_rows).await? {
            return Ok(existing);
        }
        // Known keys may leave this batch empty, and then the rows should still lead to the one that ran them.
        spec.rows.take_if(|_| earlier.is_some() && has_keys);

        let mut batch = self.begin_staging(context, &spec).await?;
        let opened = async {
            let StagedCounts { total, skipped } = self.write_tasks(context, &batch, filter).await?;
            batch.record_event(self.repository.now(), &context.caller.name, BatchEvent::Opened { total, skipped })?;
            let mut commit = batch.prepare_commit().commit;
            let idempotency_key =
                spec.idempotency.as_ref().map(|idempotency| keys::format_batch_idempotency_key(&idempotency.key));
            let unique_keys = unique_rows.map(keys::format_rows_key).into_iter().chain(idempotency_key);
            commit.guards.extend(unique_keys.map(|key| Guard::Value { key, expected: None }));
            commit.writes.push(Write::Set { key: keys::format_progress_key(batch.id), value: None });
            Ok::<_, ServiceError>(self.repository.commit_append(commit, RetryPolicy::Once).await?)
        };
        let opened = opened.await;
        if let Ok(CommitOutcome::Applied) = opened {
            return self.build_batch_view_with_skipped_rows(&context.caller, &batch).await;
        }
        let discarded = propagation::discard_batch(
            &self.repository,
            self.repository.load_journal(batch.get_log_id()).await?,
            &context.caller.name,
        )
        .await?;
        propagation::propagate_chunks(&self.repository, &discarded, 64).await?;
        opened?;
        // A concurrent request with the same rows or the same idempotency key opened its batch first.
        self.find_existing_batch(context, &spec, unique_rows).await?.ok_or_else(build_abandoned_error)
    }

    /// Batches with keys or row identities are staged one at a time for each agent, so that none skips a row because of
    /// a task that may still be discarded.
    async fn begin_staging(&self, context: &RequestContext, spec: &BatchSpec) -> Result<Journal<Batch>> {
        let deadline = Instant::now() + KEY_LOCK_TIMEOUT;
        while Instant::now() < deadline {
            let mut batch = Journal::<Batch>::new(BatchId(self.repository.generate_id_prefix()).to_log_id());
            batch.record_event(
                self.repository.now(),
                &context.caller.name,
                BatchEvent::Staged(Box::new(spec.clone())),
            )?;
            let staging_guard =
                spec.keyed.then(|| Guard::Value { key: keys::format_staging_key(&spec.agent), expected: None });
            if self.availability.save_unless_restoring(&mut batch, staging_guard.into_iter().collect()).await?
                == CommitOutcome::Applied
            {
                return Ok(batch);
            }
            sleep(Duration::from_millis(100)).await;
        }
        Err(ServiceError::SubmissionInProgress(format!(
            "another batch is still being submitted to the agent {}; try again",
            spec.agent
        )))
    }

    async fn write_tasks(
        &self,
        context: &RequestContext,
        batch: &Journal<Batch>,
        mut filter: RowFilter,
    ) -> Result<StagedCounts> {
        let mut counts = StagedCounts::default();
        loop {
            let mut candidates = filter.read_chunk(self).await?;
            if candidates.is_empty() {
                return Ok(counts);
            }
            counts = loop {
                filter.find_earlier_tasks(self, &mut candidates).await?;
                if let Some(counts) = self.write_chunk(context, batch, &candidates, counts).await? {
                    break counts;
                }
            };
            if let Some(column) = batch.spec.key_column.as_deref().filter(|_| !batch.spec.dry_run) {
                let unkeyed_rows = candidates.iter().filter(|candidate| candidate.key_owner.is_none());
                let task_ids: Vec<_> = unkeyed_rows.filter_map(|candidate| candidate.identical_task).collect();
                self.assign_keys(context, task_ids, column).await?;
            }
        }
    }

    /// Returns `counts` with this chunk added, or `None` if a task outside any batch has just taken one of its keys.
    async fn write_chunk(
        &self,
        context: &RequestContext,
        batch: &Journal<Batch>,
        candidates: &[CandidateRow],
        mut counts: StagedCounts,
    ) -> Result<Option<StagedCounts>> {
        let is_live = !batch.spec.dry_run;
        let mut commit = Commit::default();
        let mut skipped_row_writes = Vec::new();
        let mut tasks_by_row = BTreeMap::new();
        for candidate in candidates {
            if let Some(mut skipped_row) = candidate.to_skipped_row() {
                let first_copy = skipped_row.duplicate_of_row.and_then(|row| tasks_by_row.get(&row).copied());
                skipped_row.task = skipped_row.task.or(first_copy);
                skipped_row_writes.push(insert_skipped_row(batch.id, &skipped_row));
                counts.skipped += 1;
                continue;
            }
            counts.total += 1;
            let task_id = batch.id.get_task_id(counts.total);
            let submission = Submission {
                row_identity: candidate.identity.clone().filter(|_| is_live),
                is_beyond_limit: batch.limit.is_some_and(|limit| task_id.row > limit),
                ..build_submission(
                    &self.config,
                    &self.repository,
                    context,
                    &batch.spec.agent,
                    task_id,
                    candidate.draft.clone(),
                    is_live,
                )?
            };
            let task = record_submission(&self.repository, context, task_id, submission)?;
            // The chunk is written atomically, so the guard of its first journal covers them all.
            commit.guards.extend(
                commit.writes.is_empty().then(|| task.get_length_guard()).into_iter().chain(build_key_guard(&task)),
            );
            commit.writes.extend(task.prepare_commit().commit.writes);
            tasks_by_row.extend(candidate.draft.source_row.map(|row| (row, task_id)));
        }
        let batch_guard_index = commit.guards.len();
        commit.guards.push(batch.get_length_guard());
        commit.writes.extend(skipped_row_writes);
        let row_count = (counts.total + counts.skipped).to_string();
        commit.writes.push(Write::Set { key: keys::format_progress_key(batch.id), value: Some(row_count.into()) });
        match self.repository.commit_append(commit, RetryPolicy::Once).await? {
            CommitOutcome::Applied => Ok(Some(counts)),
            CommitOutcome::GuardFailed(index) if index == 0 || index == batch_guard_index => {
                Err(build_abandoned_error())
            }
            CommitOutcome::GuardFailed(_) => Ok(None),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct StagedCounts {
    /// Tasks written.
    total: u32,
    /// Rows skipped.
    skipped: u32,
}

fn build_abandoned_error() -> ServiceError {
    ServiceError::Unavailable("the submission stalled and was discarded; submit it again".into())
}
