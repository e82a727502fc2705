//! Background jobs: publishing ready tasks, admitting waiters, firing timers and reclaiming the tasks of failed
//! workers.
//!
//! Every change is a guarded commit, so concurrent schedulers would be correct. Leader election only avoids duplicate
//! work.

mod admission;
mod backfill;
mod leader;
mod probes;
pub(crate) mod propagation;
mod ready_publisher;
pub(crate) mod reaper;
mod timers;
pub(crate) mod unreadable;
mod waiters;

pub(crate) use leader::run_as_leader;

use crate::supervisor::restart_on_error;
use futures_util::future::try_join_all;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;
use turno_config::Config;
use turno_core::journal::Journal;
use turno_core::repository::{Repository, RetryPolicy};
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_store::queue::Queue;
use turno_store::{self as store, CommitOutcome, Guard};
use turno_types::id::TaskId;
use unreadable::CorruptionScanner;

/// The actor of the events that the scheduler records.
pub(crate) const SCHEDULER_ACTOR: &str = "turno:scheduler";

/// How many tasks are read and changed at a time.
const CHUNK_SIZE: usize = 256;

pub(crate) struct Scheduler {
    pub config: Arc<Config>,
    pub repository: Arc<Repository>,
    pub queue: Arc<dyn Queue>,
    pub corruption_scanner: CorruptionScanner,
}

pub(crate) async fn run_scheduler(scheduler: &Scheduler) -> Infallible {
    let (never, ..) = tokio::join!(
        restart_on_error("publishing ready tasks", || ready_publisher::publish_ready_tasks(scheduler)),
        restart_on_error("admitting waiters", || admission::run_admission(scheduler)),
        restart_on_error("probing open circuit breakers", || probes::run_probes(scheduler)),
        restart_on_error("timers", || timers::run_timers(&scheduler.repository)),
        restart_on_error("reclaiming expired leases", || reaper::run_reaper(scheduler)),
        restart_on_error("propagating batch commands", || propagation::run_propagation(&scheduler.repository)),
        restart_on_error("backfilling the search indexes", || backfill::run_backfill(&scheduler.repository)),
        restart_on_error("isolating corrupt journals", || scheduler.corruption_scanner.run_corruption_scan()),
        restart_on_error("deleting expired time series", || run_time_series_cleanup(&scheduler.repository)),
    );
    never
}

async fn run_time_series_cleanup(repository: &Repository) -> store::Result<Infallible> {
    loop {
        sleep(Duration::from_mins(30)).await;
        repository.delete_expired_minutes().await?;
    }
}

/// For members that begin with a name and a NUL.
fn get_name_prefix(member: &[u8]) -> &[u8] {
    member.split_inclusive(|byte| *byte == 0).next().unwrap_or_default()
}

/// Like [`record_for_each_task`], but loads the tasks itself, one bounded page at a time.
async fn record_in_pages(
    repository: &Repository,
    ids: Vec<TaskId>,
    actor: &str,
    plan_event: impl Fn(&Task) -> Option<(Event, Vec<Guard>)>,
) -> store::Result<usize> {
    let mut pages = repository.page_tasks(ids);
    let mut recorded_count = 0;
    while let Some(tasks) = pages.next_page().await? {
        recorded_count += record_for_each_task(repository, tasks, actor, &plan_event).await?;
    }
    Ok(recorded_count)
}

/// Records the event from `plan_event` for each task, in one group commit, and returns how many were applied. A task
/// that changed concurrently is left for the caller's next scan.
async fn record_for_each_task(
    repository: &Repository,
    tasks: Vec<Journal<Task>>,
    actor: &str,
    plan_event: impl Fn(&Task) -> Option<(Event, Vec<Guard>)>,
) -> store::Result<usize> {
    let planned = tasks.into_iter().filter_map(|task| Some((plan_event(&task)?, task))).collect::<Vec<_>>();
    let saves = planned.into_iter().map(|((event, guards), mut task)| async move {
        task.record_event(repository.now(), actor, event)?;
        repository.save_journal(&mut task, guards, RetryPolicy::Once).await
    });
    Ok(try_join_all(saves).await?.into_iter().filter(|outcome| *outcome == CommitOutcome::Applied).count())
}
