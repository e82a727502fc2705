//! A shared connection that is opened on first use, and reopened after it breaks.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::Instant;

/// Holds at most one connection of type `C`. Connecting fails with `E`.
pub struct ConnectionManager<C, E> {
    reconnect_delay: Duration,
    state: Mutex<State<C, E>>,
}

enum State<C, E> {
    Initial,
    Connected(Arc<Session<C>>),
    Failed { error: E, failed_at: Instant },
}

impl<C, E: Clone> ConnectionManager<C, E> {
    /// For `reconnect_delay` after a failed attempt to connect, callers get its error and make no new attempt.
    pub fn new(reconnect_delay: Duration) -> Self {
        Self { reconnect_delay, state: Mutex::new(State::Initial) }
    }

    /// Returns the current session, or calls `connect` if there is none, it is marked broken or `is_open` is false.
    /// Concurrent callers wait for the same attempt.
    pub async fn get_session<F>(
        &self,
        is_open: impl FnOnce(&C) -> bool,
        connect: impl FnOnce() -> F,
    ) -> Result<Arc<Session<C>>, E>
    where
        F: Future<Output = Result<C, E>>,
    {
        let mut state = self.state.lock().await;
        match &*state {
            State::Connected(session) if !session.is_broken.load(Ordering::Relaxed) && is_open(&session.connection) => {
                return Ok(session.clone());
            }
            State::Failed { error, failed_at } if failed_at.elapsed() < self.reconnect_delay => {
                return Err(error.clone());
            }
            _ => {}
        }
        let result = connect().await.map(|connection| Arc::new(Session { connection, is_broken: false.into() }));
        *state = match &result {
            Ok(session) => State::Connected(session.clone()),
            Err(error) => State::Failed { error: error.clone(), failed_at: Instant::now() },
        };
        result
    }
}

/// One open connection.
pub struct Session<C> {
    connection: C,
    is_broken: AtomicBool,
}

impl<C> Session<C> {
    /// Makes the manager reconnect on next use, unless it has already replaced this session.
    pub fn mark_broken(&self) {
        self.is_broken.store(true, Ordering::Relaxed);
    }
}

impl<C> Deref for Session<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.connection
    }
}
