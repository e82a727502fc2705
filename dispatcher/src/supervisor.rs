//! Helpers for background jobs: restarting after an error, and waiting for notifications.

use std::convert::Infallible;
use std::fmt::Display;
use std::time::Duration;
use tokio::time::sleep;
use turno_core::repository::{Notification, NotificationReceiver};

/// Restarts a job 250 ms after each failure. Logs an error only if it differs from the previous one.
pub async fn restart_on_error<E: Display, F>(job_name: &str, run: impl Fn() -> F) -> Infallible
where
    F: Future<Output = Result<Infallible, E>>,
{
    let mut last_error = String::new();
    loop {
        let error = run().await.map_or_else(|error| error.to_string(), |never| match never {});
        if error != last_error {
            tracing::warn!("{job_name} failed and will restart: {error}");
            last_error = error;
        }
        sleep(Duration::from_millis(250)).await;
    }
}

/// Waits until `handle_notification` returns true, or for `timeout`. It is called for every notification received so
/// far.
pub async fn wait_for_notification(
    notifications: &mut NotificationReceiver,
    timeout: Duration,
    mut handle_notification: impl FnMut(&Notification) -> bool,
) {
    let mut handle_all = |notifications: &[Notification]| {
        notifications.iter().fold(false, |is_relevant, notification| handle_notification(notification) | is_relevant)
    };
    // A lagged receiver also ends the wait, since it may have missed a relevant notification.
    let wait_for_first =
        async { while notifications.recv().await.is_ok_and(|notifications| !handle_all(&notifications)) {} };
    _ = tokio::time::timeout(timeout, wait_for_first).await;
    while let Ok(notifications) = notifications.try_recv() {
        handle_all(&notifications);
    }
}
