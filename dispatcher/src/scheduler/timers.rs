//! Fires due timers, which end waits and expire reviews.

use super::{CHUNK_SIZE, SCHEDULER_ACTOR, record_in_pages};
use crate::supervisor::wait_for_notification;
use std::convert::Infallible;
use std::time::Duration;
use turno_core::keys::{self, TimerMember};
use turno_core::repository::{Notification, Repository};
use turno_store::{self as store, IndexRange};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run_timers(repository: &Repository) -> store::Result<Infallible> {
    let mut notifications = repository.notifications.subscribe();
    loop {
        let now = repository.now();
        let members = repository.scan_index(IndexRange::from_index(keys::TIMERS).scan_first(CHUNK_SIZE)).await?;
        let (due, upcoming): (Vec<_>, Vec<_>) =
            members.iter().filter_map(|member| TimerMember::parse(member)).partition(|timer| timer.due_at <= now);
        let ids = due.iter().map(|timer| timer.task).collect();
        if record_in_pages(repository, ids, SCHEDULER_ACTOR, |task| Some((task.get_timer_event(now)?, Vec::new())))
            .await?
            == 0
        {
            let wait = upcoming
                .first()
                .map_or(POLL_INTERVAL, |timer| timer.due_at.duration_since(repository.now()).min(POLL_INTERVAL));
            // Coalesces notifications: every approval sets a timer, and none is due in less than 50 ms.
            tokio::time::sleep(wait.min(Duration::from_millis(50))).await;
            wait_for_notification(&mut notifications, wait.saturating_sub(Duration::from_millis(50)), |notification| {
                *notification == Notification::TimerSet
            })
            .await;
        }
    }
}
