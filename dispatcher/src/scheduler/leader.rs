//! Elects the dispatcher that runs the scheduler and the feed consumers.

use bytes::Bytes;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use turno_core::keys::LEADER;
use turno_core::repository::Repository;
use turno_store::{Commit, CommitOutcome, Guard, Write};

const RENEWAL_INTERVAL: Duration = Duration::from_millis(400);
const LEASE_TIMEOUT: Duration = Duration::from_millis(1200);

/// Runs `run_jobs` while this process is the leader, and restarts it after each re-election.
pub async fn run_as_leader<F: Future<Output = Infallible>>(
    repository: &Repository,
    run_jobs: impl Fn() -> F,
) -> Infallible {
    if repository.store.is_exclusive() {
        match run_jobs().await {}
    }
    loop {
        let lease = acquire_leadership(repository).await;
        tokio::select! {
            biased;
            () = renew_leadership(repository, lease) => tracing::debug!("this dispatcher no longer leads"),
            never = run_jobs() => match never {},
        }
    }
}

async fn acquire_leadership(repository: &Repository) -> Bytes {
    let mut last_seen = (None, Instant::now());
    loop {
        if let Ok(value) = repository.get_value(LEADER.into()).await {
            if value != last_seen.0 {
                last_seen = (value, Instant::now());
            }
            if (last_seen.0.is_none() || last_seen.1.elapsed() >= LEASE_TIMEOUT)
                && let Some(lease) = swap_lease(repository, last_seen.0.clone()).await
            {
                return lease;
            }
        }
        sleep(RENEWAL_INTERVAL / 2).await;
    }
}

async fn renew_leadership(repository: &Repository, mut lease: Bytes) {
    loop {
        sleep(RENEWAL_INTERVAL).await;
        let Some(next) = swap_lease(repository, Some(lease)).await else { return };
        lease = next;
    }
}

async fn swap_lease(repository: &Repository, old: Option<Bytes>) -> Option<Bytes> {
    let new = Bytes::from(repository.generate_id_prefix().to_string());
    let guards = vec![Guard::Value { key: LEADER.into(), expected: old }];
    let writes = vec![Write::Set { key: LEADER.into(), value: Some(new.clone()) }];
    matches!(repository.commit(Arc::new(Commit { guards, writes })).await, Ok(CommitOutcome::Applied)).then_some(new)
}
