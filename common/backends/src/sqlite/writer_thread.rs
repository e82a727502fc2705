//! The thread that writes an on-disk database, and maintains its write-ahead log.

use super::write::{SqliteWriter, WriteOperation};
use futures_util::FutureExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io, slice};
use turno_store::clock::SteadyClock;
use turno_store::group_commit::{GroupWriter, Job, OutcomeSender, run_group_commit_loop};
use turno_store::{CommitOutcome, Result, StoreError};

/// SQLite resets its write-ahead log only while there is no reader. Above this size, the writer waits for that.
const MAX_WAL_BYTES: u64 = 64 << 20;
/// After each `stat` of the log, Linux gives the next write a new timestamp, so its fsync must also write the inode.
const WAL_SIZE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

pub type WriteJob = Job<WriteOperation>;

/// Joins the thread when dropped, so that the directory can be reopened immediately.
pub struct WriterThread(Option<JoinHandle<()>>);

impl WriterThread {
    /// The thread exits when the sender of `job_receiver` is dropped.
    pub fn spawn(
        writer: SqliteWriter,
        job_receiver: Receiver<WriteJob>,
        wal_path: PathBuf,
        clock: Arc<SteadyClock>,
    ) -> io::Result<Self> {
        let disk_writer = DiskWriter { writer, job_receiver, wal_path, wal_checked_at: Instant::now(), clock };
        let run_loop = move || run_group_commit_loop(disk_writer).now_or_never().expect("`DiskWriter` never yields");
        Ok(Self(Some(thread::Builder::new().name("store".into()).spawn(run_loop)?)))
    }
}

impl Drop for WriterThread {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

struct DiskWriter {
    writer: SqliteWriter,
    job_receiver: Receiver<WriteJob>,
    wal_path: PathBuf,
    wal_checked_at: Instant,
    clock: Arc<SteadyClock>,
}

/// Every method blocks and none yields, so the whole loop runs in one poll.
impl GroupWriter for DiskWriter {
    type Operation = WriteOperation;

    const MAX_GROUP_BYTES: usize = 4 << 20;

    fn estimate_size(operation: &WriteOperation) -> usize {
        match operation {
            WriteOperation::Commit(commit) => commit.estimate_size(),
            _ => 0,
        }
    }

    async fn receive_job(&mut self) -> Option<WriteJob> {
        loop {
            match self.job_receiver.recv_timeout(IDLE_TIMEOUT) {
                Ok(job) => return Some(job),
                Err(RecvTimeoutError::Timeout) => self.run_idle_maintenance(),
                Err(RecvTimeoutError::Disconnected) => return None,
            }
        }
    }

    fn try_receive_job(&mut self) -> Option<WriteJob> {
        self.job_receiver.try_recv().ok()
    }

    async fn write_group(&mut self, mut jobs: Vec<WriteJob>, _byte_count: usize) -> usize {
        let job_count = jobs.len();
        let purge_jobs: Vec<_> =
            jobs.extract_if(.., |(operation, _)| matches!(operation, WriteOperation::PurgeDeleted)).collect();
        let (operations, senders): (Vec<_>, _) = jobs.into_iter().unzip();
        self.apply_and_reply(&operations, senders);
        if !purge_jobs.is_empty() {
            let outcome = self.purge_deleted_data();
            purge_jobs.into_iter().for_each(|(_, sender)| _ = sender.send(outcome.clone()));
        }
        if self.wal_checked_at.elapsed() > WAL_SIZE_CHECK_INTERVAL {
            self.wal_checked_at = Instant::now();
            if fs::metadata(&self.wal_path).is_ok_and(|metadata| metadata.len() > MAX_WAL_BYTES) {
                self.truncate_wal();
            }
        }
        job_count
    }

    async fn sleep(duration: Duration) {
        thread::sleep(duration);
    }
}

impl DiskWriter {
    fn apply_and_reply(&mut self, operations: &[WriteOperation], senders: Vec<OutcomeSender>) {
        let outcomes = match self.writer.apply_operations(operations, self.clock.read_time()) {
            Ok(outcomes) => outcomes.into_iter().map(Ok).collect(),
            Err(error @ StoreError::Unavailable(_)) => {
                // On a full disk, the write-ahead log may be the only space that can be freed.
                self.truncate_wal();
                vec![Err(error); operations.len()]
            }
            // Retry each operation alone, so that only the invalid one fails.
            Err(_) => operations
                .iter()
                .map(|operation| {
                    Ok(self.writer.apply_operations(slice::from_ref(operation), self.clock.read_time())?[0])
                })
                .collect(),
        };
        for (sender, outcome) in senders.into_iter().zip(outcomes) {
            _ = sender.send(outcome);
        }
    }

    /// With `secure_delete`, the bundled SQLite zeroes what it deletes or moves, so only the write-ahead log is left.
    fn purge_deleted_data(&mut self) -> Result<CommitOutcome> {
        self.writer.has_dropped_logs = true;
        self.truncate_wal();
        match self.writer.has_dropped_logs {
            true => Err(StoreError::Unavailable("a backup or another long read holds its write-ahead log open".into())),
            false => Ok(CommitOutcome::Applied),
        }
    }

    /// Deletes expired charges and erases dropped logs, which under load happens as a side effect of commits.
    fn run_idle_maintenance(&mut self) {
        let now = self.clock.read_time();
        if self.writer.next_expiry_at.is_some_and(|expires_at| expires_at <= now)
            && let Err(error) = self.writer.apply_operations(&[], now)
        {
            tracing::debug!(%error, "cannot delete expired charges");
        }
        if self.writer.has_dropped_logs {
            self.truncate_wal();
        }
    }

    fn truncate_wal(&mut self) {
        let writer = &mut self.writer;
        let Some(_exclusive_guard) = writer.long_read_lock.try_write() else { return };
        match writer.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>("busy")) {
            Ok(is_busy) => writer.has_dropped_logs &= is_busy,
            Err(error) => tracing::debug!(%error, "cannot truncate the write-ahead log"),
        }
    }
}
