//! Determines whether a job whose creation response was lost became a Message Batch, so that it is not billed twice.
//!
//! The API lists only creation times and request counts, and the workspace may be shared. So a matching Message Batch
//! is a candidate until it has ended and a `custom_id` in its results identifies the job. A candidate is never
//! cancelled.

use super::context::MessageBatchContext;
use super::error::PollError;
use super::job::MessageBatchJob;
use jiff::SignedDuration;
use std::collections::BTreeSet;

/// Allows for clock skew between the API and the store, and for a slow upload.
const CREATION_TIME_TOLERANCE: SignedDuration = SignedDuration::from_mins(30);

pub enum ReconcileOutcome {
    /// The id that the API assigned.
    Found(String),
    Inconclusive,
    NotFound,
    ListingUnsupported,
}

#[derive(Default)]
pub struct Reconciler {
    excluded_ids: BTreeSet<String>,
}

impl Reconciler {
    pub async fn reconcile_batch(
        &mut self,
        context: &MessageBatchContext,
        job: &MessageBatchJob,
    ) -> Result<ReconcileOutcome, PollError> {
        for stored_job in MessageBatchJob::load_all(&context.repository).await? {
            match stored_job.remote_id {
                // The submitting worker was only slow, and has stored the id since.
                Some(remote_id) if stored_job.id == job.id => return Ok(ReconcileOutcome::Found(remote_id)),
                remote_id => self.excluded_ids.extend(remote_id),
            }
        }
        let client = context.get_client();
        let submitted_at = job.submitted_at.to_timestamp();
        let mut outcome = ReconcileOutcome::NotFound;
        let mut after_id = None;
        loop {
            let Some(mut page) = client.list_batches(after_id.as_deref()).await? else {
                return Ok(ReconcileOutcome::ListingUnsupported);
            };
            for batch in &page.data {
                let is_candidate = batch.created_at.duration_since(submitted_at).abs() <= CREATION_TIME_TOLERANCE
                    && batch.count_requests() == u64::from(job.request_count);
                if !is_candidate || self.excluded_ids.contains(&batch.id) {
                    continue;
                }
                if !batch.has_ended() {
                    outcome = ReconcileOutcome::Inconclusive;
                // Missing or empty results may be transient, so only a foreign `custom_id` excludes a candidate.
                } else if let Some(mut results) = client.stream_results(&batch.id).await?
                    && let Some(first_result) = results.read_result().await?
                {
                    if job.parse_custom_id(&first_result.custom_id).is_some() {
                        return Ok(ReconcileOutcome::Found(batch.id.clone()));
                    }
                    self.excluded_ids.insert(batch.id.clone());
                }
            }
            match page.data.pop() {
                Some(oldest)
                    if page.has_more && submitted_at.duration_since(oldest.created_at) <= CREATION_TIME_TOLERANCE =>
                {
                    after_id = Some(oldest.id);
                }
                _ => return Ok(outcome),
            }
        }
    }
}
