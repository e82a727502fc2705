//! Group commit: a store has one writer, and the jobs that queue up during one fsync share the next.

use crate::commit::CommitOutcome;
use crate::error::{Result, StoreError, run_with_timeout};
use std::time::Duration;
use tokio::sync::oneshot;

/// An fsync costs as much as dozens of commits. After a group of this many jobs or more, the writer waits
/// [`GROUP_COMMIT_DELAY`] so that the next fsync covers more. Under a lighter load it adds no latency.
const MIN_DELAYED_GROUP_SIZE: usize = 4;
const GROUP_COMMIT_DELAY: Duration = Duration::from_millis(2);

pub type OutcomeSender = oneshot::Sender<Result<CommitOutcome>>;

/// An operation, and the channel for its outcome.
pub type Job<T> = (T, OutcomeSender);

/// A back end's part of [`run_group_commit_loop`].
///
/// The loop awaits nothing but these methods, so a writer on its own thread may block in them and needs no runtime.
pub trait GroupWriter {
    type Operation;

    /// A group takes no more jobs once its estimated size reaches this.
    const MAX_GROUP_BYTES: usize;

    fn estimate_size(operation: &Self::Operation) -> usize;

    /// Waits for a job. Returns `None` once the store has been dropped.
    fn receive_job(&mut self) -> impl Future<Output = Option<Job<Self::Operation>>>;

    fn try_receive_job(&mut self) -> Option<Job<Self::Operation>>;

    /// Applies `jobs`, whose estimated size is `byte_count`, and sends their outcomes. Returns how many it ran.
    fn write_group(&mut self, jobs: Vec<Job<Self::Operation>>, byte_count: usize) -> impl Future<Output = usize>;

    fn sleep(duration: Duration) -> impl Future<Output = ()>;
}

/// Writes one group at a time until the store is dropped.
pub async fn run_group_commit_loop<W: GroupWriter>(mut writer: W) {
    while let Some(first_job) = writer.receive_job().await {
        let mut byte_count = W::estimate_size(&first_job.0);
        let mut jobs = vec![first_job];
        while byte_count < W::MAX_GROUP_BYTES
            && let Some(job) = writer.try_receive_job()
        {
            byte_count += W::estimate_size(&job.0);
            jobs.push(job);
        }
        if writer.write_group(jobs, byte_count).await >= MIN_DELAYED_GROUP_SIZE {
            W::sleep(GROUP_COMMIT_DELAY).await;
        }
    }
}

/// Calls `send_job` to queue a job for the writer, and waits for its outcome. If the job cannot be queued, `send_job`
/// drops the sender.
pub async fn submit_job(send_job: impl FnOnce(OutcomeSender)) -> Result<CommitOutcome> {
    run_with_timeout(submit_job_without_timeout(send_job)).await
}

pub async fn submit_job_without_timeout(send_job: impl FnOnce(OutcomeSender)) -> Result<CommitOutcome> {
    let (sender, receiver) = oneshot::channel();
    send_job(sender);
    receiver.await.map_err(|_| StoreError::Unavailable("its writer has stopped".into()))?
}
