//! Polls for a condition, so that no test sleeps for a fixed time.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Long, since only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `poll` until it returns `true`, `Some` or `Ok`. On timeout, panics with `description` and the last `Err`.
pub async fn wait_until<S: PollOutcome>(description: &str, poll: impl AsyncFnMut() -> S) -> S::Output {
    wait_until_with_timeout(WAIT_TIMEOUT, description, poll).await
}

pub async fn wait_until_with_timeout<S: PollOutcome>(
    timeout: Duration,
    description: &str,
    mut poll: impl AsyncFnMut() -> S,
) -> S::Output {
    let started_at = Instant::now();
    loop {
        match poll().await.into_result() {
            Ok(output) => return output,
            Err(not_ready) => assert!(
                started_at.elapsed() < timeout,
                "timed out after {timeout:?} waiting for {description}{not_ready}"
            ),
        }
        tokio::time::sleep((started_at.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(200)))
            .await;
    }
}

/// The condition does not hold yet.
#[derive(Debug, thiserror::Error)]
pub enum NotReady {
    #[error("")]
    NoValue,
    #[error("; last seen: {0}")]
    LastSeen(String),
}

pub trait PollOutcome {
    type Output;

    fn into_result(self) -> Result<Self::Output, NotReady>;
}

impl PollOutcome for bool {
    type Output = ();

    fn into_result(self) -> Result<(), NotReady> {
        self.then_some(()).into_result()
    }
}

impl<T> PollOutcome for Option<T> {
    type Output = T;

    fn into_result(self) -> Result<T, NotReady> {
        self.ok_or(NotReady::NoValue)
    }
}

impl<T, E: Debug> PollOutcome for Result<T, E> {
    type Output = T;

    fn into_result(self) -> Result<T, NotReady> {
        self.map_err(|error| NotReady::LastSeen(format!("{error:#?}")))
    }
}
