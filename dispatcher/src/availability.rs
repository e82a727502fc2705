//! Tracks the two conditions under which a dispatcher rejects requests: an unavailable broker and an unfinished restore.

use crate::error::{Result, ServiceError};
use parking_lot::Mutex;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::time::sleep;
use turno_core::journal::{Aggregate, Journal};
use turno_core::keys;
use turno_core::repository::{Repository, RetryPolicy};
use turno_store::queue::{self, Queue};
use turno_store::{self as store, CommitOutcome, Guard};

pub const RESTORE_POLL_INTERVAL: Duration = Duration::from_millis(500);
pub const RESTORE_UNFINISHED: &str =
    "a restore is under way, or was interrupted; to finish it, run `turno restore` with the same file";
const BROKER_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Availability {
    repository: Arc<Repository>,
    queue: Arc<dyn Queue>,
    /// Whether the restore marker was set when it was last read.
    is_restoring: AtomicBool,
    /// The result of the broker's last health check.
    broker_health: Mutex<queue::Result<()>>,
}

impl Availability {
    pub fn new(repository: Arc<Repository>, queue: Arc<dyn Queue>) -> Self {
        Self { repository, queue, is_restoring: AtomicBool::new(false), broker_health: Mutex::new(Ok(())) }
    }

    /// Fails if new work must be rejected. Work accepted without a broker would be durable, but its submitter would
    /// assume that it is running.
    pub fn check_accepting(&self) -> Result<()> {
        self.require_not_restoring()?;
        Ok(self.get_broker_health()?)
    }

    pub fn get_broker_health(&self) -> queue::Result<()> {
        self.broker_health.lock().clone()
    }

    pub async fn refresh_broker_health(&self) -> queue::Result<()> {
        let health = self.queue.check_health().await;
        self.broker_health.lock().clone_from(&health);
        health
    }

    pub async fn poll_broker_health(&self) -> Infallible {
        loop {
            sleep(BROKER_POLL_INTERVAL).await;
            _ = self.refresh_broker_health().await;
        }
    }

    pub fn require_not_restoring(&self) -> Result<()> {
        if self.is_restoring.load(Ordering::Relaxed) { Err(build_restore_error()) } else { Ok(()) }
    }

    /// Like [`Repository::save_journal`], but the commit also requires the restore marker to be absent. Commits that
    /// create a task or batch use it, so that none enters a store whose restore began since the last poll.
    pub async fn save_unless_restoring<A: Aggregate>(
        &self,
        journal: &mut Journal<A>,
        mut guards: Vec<Guard>,
    ) -> Result<CommitOutcome> {
        guards.push(Guard::Value { key: keys::RESTORE_PROGRESS.into(), expected: None });
        // Guard 0 of the commit is the journal's length.
        let marker_guard_index = guards.len();
        match self.repository.save_journal(journal, guards, RetryPolicy::Once).await? {
            CommitOutcome::GuardFailed(index) if index == marker_guard_index => Err(build_restore_error()),
            outcome => Ok(outcome),
        }
    }

    /// For the process that runs the restore, which need not wait for the next poll.
    pub fn set_restoring(&self, is_restoring: bool) {
        self.is_restoring.store(is_restoring, Ordering::Relaxed);
    }

    /// Runs `run_jobs` while the restore marker is absent, and cancels it while the marker is set.
    pub async fn run_unless_restoring<F: Future<Output = Infallible>>(&self, run_jobs: impl Fn() -> F) -> Infallible {
        let wait_for_restore_state = async |expected: bool| {
            while !self.refresh_restore_state().await.is_ok_and(|is_restoring| is_restoring == expected) {
                sleep(RESTORE_POLL_INTERVAL).await;
            }
        };
        loop {
            wait_for_restore_state(false).await;
            tokio::select! {
                biased;
                () = wait_for_restore_state(true) => {}
                never = run_jobs() => match never {},
            }
        }
    }

    /// Returns whether the restore marker is set. A restore replaces the hash key, so its end reloads that key.
    pub async fn refresh_restore_state(&self) -> store::Result<bool> {
        let has_marker = self.repository.get_value(keys::RESTORE_PROGRESS.into()).await?.is_some();
        match (self.is_restoring.load(Ordering::Relaxed), has_marker) {
            (false, true) => tracing::warn!("{RESTORE_UNFINISHED}"),
            (true, false) => self.repository.reload_hash_key().await?,
            _ => {}
        }
        self.set_restoring(has_marker);
        Ok(has_marker)
    }
}

fn build_restore_error() -> ServiceError {
    ServiceError::Unavailable(RESTORE_UNFINISHED.into())
}
