//! Bounds the jobs that read or write the whole store. Each holds a blocking thread, which the store's reads and the
//! tools need too, and an export or a backup also holds resources until its client has read it.

use super::{Result, ServiceError};
use crate::blocking::run_blocking;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

/// Above the sum of the two download limits, so that downloads never delay another job.
const MAX_LONG_JOBS: usize = 16;

static LONG_JOBS: Semaphore = Semaphore::const_new(MAX_LONG_JOBS);

pub static EXPORT_LIMIT: DownloadLimit = DownloadLimit::new("audit exports", 8);
/// Each takes as much room in `TMPDIR` as the store has data.
pub static BACKUP_LIMIT: DownloadLimit = DownloadLimit::new("backups", 4);

pub type JobPermit = SemaphorePermit<'static>;

/// Runs `job`, which hashes much data and blocks on files, on a blocking thread. It continues if its request is dropped,
/// and ends at `shutdown`.
pub async fn run_long_job<T: Send + 'static>(
    shutdown: &CancellationToken,
    job: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let shutdown = shutdown.clone();
    let runtime = Handle::current();
    let permit = LONG_JOBS.acquire().await.expect("the semaphore is never closed");
    let run_job = move || {
        let _permit = permit;
        runtime.block_on(shutdown.run_until_cancelled(job()))
    };
    let result = run_blocking(run_job).await?;
    result.unwrap_or_else(|| Err(ServiceError::Unavailable("the server is stopping; try again".into())))
}

pub struct DownloadLimit {
    name: &'static str,
    max_count: usize,
    permits: Semaphore,
}

impl DownloadLimit {
    const fn new(name: &'static str, max_count: usize) -> Self {
        Self { name, max_count, permits: Semaphore::const_new(max_count) }
    }

    pub fn try_acquire_permit(&'static self) -> Result<JobPermit> {
        let Self { name, max_count, permits } = self;
        permits.try_acquire().map_err(|_| {
            ServiceError::Unavailable(format!(
                "{max_count} {name} are in progress, which is the limit; retry when one has finished"
            ))
        })
    }
}
