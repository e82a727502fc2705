//! The store's record of one Message Batch, from before it is created until its last result is delivered.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_store::{self as store, Commit, CommitOutcome, Guard, IndexRange, Write};
use turno_types::id::{BatchId, MessageBatchJobId, TaskId};
use turno_types::time::Time;

/// Exceeds the number of Message Batches that the API allows in progress, even with few requests in each.
const MAX_LISTED_JOBS: usize = 100_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MessageBatchJob {
    pub id: MessageBatchJobId,
    pub batch: BatchId,
    #[serde(rename = "requests")]
    pub request_count: u32,
    #[serde(rename = "posted")]
    pub submitted_at: Time,
    /// The worker that polls it. Two pollers would be harmless, since each task accepts only one result.
    pub worker: String,
    /// The id that the API assigned. While it is `None`, the Message Batch may or may not exist.
    #[serde(rename = "remote")]
    pub remote_id: Option<String>,
}

impl MessageBatchJob {
    pub async fn load_all(repository: &Repository) -> store::Result<Vec<Self>> {
        let members =
            repository.scan_index(IndexRange::from_index(keys::MESSAGE_BATCH_JOBS).scan_first(MAX_LISTED_JOBS)).await?;
        let ids = members.iter().filter_map(|member| member.first_chunk().copied().map(MessageBatchJobId::from_bytes));
        let values = repository.store.get_values(&ids.map(keys::format_job_key).collect::<Vec<_>>()).await?;
        Ok(values.iter().filter_map(|value| serde_json::from_slice(value.as_ref()?).ok()).collect())
    }

    /// Includes the job's id, which is the only way to identify a Message Batch whose creation was not confirmed.
    pub fn format_custom_id(&self, task: TaskId) -> String {
        format!("{}_{}", self.id, task.row)
    }

    pub fn parse_custom_id(&self, custom_id: &str) -> Option<TaskId> {
        let (job_id, row) = custom_id.rsplit_once('_')?;
        let row = row.parse().ok().filter(|row| (1..u32::MAX).contains(row))?;
        (job_id.parse().ok() == Some(self.id)).then(|| self.batch.get_task_id(row))
    }

    pub fn build_writes(&self) -> Vec<Write> {
        let key = keys::format_job_key(self.id);
        let member = self.id.to_bytes().into();
        vec![
            Write::Set { key, value: Some(self.encode()) },
            Write::Insert { index: keys::MESSAGE_BATCH_JOBS.into(), member },
        ]
    }

    pub async fn delete_record(&self, repository: &Repository) -> store::Result<()> {
        let key = keys::format_job_key(self.id);
        let member = self.id.to_bytes().into();
        repository
            .apply_writes(vec![
                Write::Set { key, value: None },
                Write::Remove { index: keys::MESSAGE_BATCH_JOBS.into(), member },
            ])
            .await
    }

    /// Returns false if the record has changed since it was read.
    pub async fn assign_worker(&mut self, repository: &Repository, worker: &str) -> store::Result<bool> {
        let guards = vec![Guard::Value { key: keys::format_job_key(self.id), expected: Some(self.encode()) }];
        self.worker = worker.into();
        Ok(repository.commit(Arc::new(Commit { guards, writes: self.build_writes() })).await? == CommitOutcome::Applied)
    }

    fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("a job has only string keys").into()
    }
}
