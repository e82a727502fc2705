//! Reclaims the tasks of workers whose lease has expired.

use super::Scheduler;
use super::{CHUNK_SIZE, SCHEDULER_ACTOR, get_name_prefix, record_in_pages};
use crate::index_scans::scan_group_heads;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use turno_core::keys::{self, ClaimMember};
use turno_core::repository::Repository;
use turno_core::repository::heartbeat::Heartbeat;
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_store::{self as store, Guard, IndexRange};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub async fn run_reaper(scheduler: &Scheduler) -> store::Result<Infallible> {
    // Each worker's latest heartbeat sequence, and how long the store has been available without a newer one. A store
    // error ends this function, which resets those durations.
    let mut heartbeat_ages = BTreeMap::<String, (Option<u64>, Duration)>::new();
    loop {
        let started_at = Instant::now();
        sleep(POLL_INTERVAL).await;
        scheduler.repository.check_health().await?;
        let workers = list_workers(&scheduler.repository).await?;
        // Capped, because workers may have been unable to send heartbeats while the store or this process stalled.
        let observed_duration = started_at.elapsed().min(2 * POLL_INTERVAL);
        heartbeat_ages.retain(|name, _| workers.contains_key(name));
        for (name, heartbeat) in workers {
            let sequence = heartbeat.as_ref().map(|heartbeat| heartbeat.sequence);
            let heartbeat_age = heartbeat_ages
                .get(&name)
                .filter(|(last, _)| *last == sequence)
                .map_or(Duration::ZERO, |(_, age)| *age + observed_duration);
            if heartbeat_age >= heartbeat.map_or(scheduler.config.worker.lease, |heartbeat| heartbeat.lease) {
                tracing::warn!("{name} sent no heartbeat within its lease; reclaiming its tasks");
                reclaim_tasks(&scheduler.repository, &name, sequence).await?;
            }
            heartbeat_ages.insert(name, (sequence, heartbeat_age));
        }
    }
}

/// For an exclusive store, where every earlier worker has certainly exited.
pub async fn reclaim_all_tasks(repository: &Repository) -> store::Result<()> {
    for (name, heartbeat) in list_workers(repository).await? {
        reclaim_tasks(repository, &name, heartbeat.map(|heartbeat| heartbeat.sequence)).await?;
    }
    Ok(())
}

/// Returns the workers that have a heartbeat or a claim.
async fn list_workers(repository: &Repository) -> store::Result<BTreeMap<String, Option<Heartbeat>>> {
    let claims = scan_group_heads(repository, keys::CLAIMS, get_name_prefix).await?;
    let claimants = claims.iter().filter_map(|head| Some((ClaimMember::parse(head)?.worker.to_owned(), None)));
    let heartbeats = Heartbeat::load_all(repository).await?;
    Ok(claimants.chain(heartbeats.into_iter().map(|(name, heartbeat)| (name, Some(heartbeat)))).collect())
}

/// Stops once the worker's heartbeat differs from `sequence`, so that a recovered worker keeps its new claims.
async fn reclaim_tasks(repository: &Repository, worker: &str, sequence: Option<u64>) -> store::Result<()> {
    let key = keys::format_worker_key(worker);
    let last = repository.get_value(key.clone()).await?;
    if last
        .as_ref()
        .and_then(|heartbeat| serde_json::from_slice::<Heartbeat>(heartbeat).ok())
        .map(|heartbeat| heartbeat.sequence)
        != sequence
    {
        return Ok(());
    }
    let heartbeat_guard = Guard::Value { key, expected: last };
    let is_claimed_by_worker = |task: &Task| task.get_claim().is_some_and(|claim| claim.worker == worker);
    loop {
        let claims = repository
            .scan_index(IndexRange::from_prefix(keys::CLAIMS, &ClaimMember::get_prefix(worker)).scan_first(CHUNK_SIZE))
            .await?;
        let ids: Vec<_> = claims.iter().filter_map(|member| Some(ClaimMember::parse(member)?.task)).collect();
        let expire_lease =
            |task: &Task| is_claimed_by_worker(task).then(|| (Event::LeaseExpired {}, vec![heartbeat_guard.clone()]));
        if record_in_pages(repository, ids, SCHEDULER_ACTOR, expire_lease).await? == 0 {
            return Heartbeat::publish(repository, worker, None).await;
        }
    }
}
