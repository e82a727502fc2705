//! Connection attempts that outlived the send deadline of their call.
//!
//! The handshakes with a distant server can take longer than the send deadline. If each attempt discarded its
//! connection, no attempt would ever be sent, so connecting continues and the next attempt takes it over.

use super::call::{check_deadline, with_immediate_retry};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use turno_types::tool::{ToolError, ToolErrorKind};

/// Shorter than servers wait for the first request on a connection, and longer than the circuit breaker's probe
/// interval.
const MAX_AGE: Duration = Duration::from_secs(10);
/// A slower connection indicates a failing server, not just a distant one.
const MAX_HANDSHAKE_TIME: Duration = Duration::from_secs(2);

pub struct PendingConnections<T>(Mutex<Vec<PendingConnection<T>>>);

struct PendingConnection<T> {
    server: String,
    started_at: Instant,
    connecting: AbortOnDropHandle<T>,
}

impl<T> Default for PendingConnections<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Send + 'static> PendingConnections<T> {
    /// Returns the result of `connect`, or of an earlier attempt on the same `server`, if it is ready by
    /// `send_deadline`.
    pub async fn acquire_connection(
        &self,
        server: String,
        send_deadline: Option<Instant>,
        connect: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, ToolError> {
        let Some(deadline) = send_deadline else { return Ok(connect.await) };
        let mut pending = self.take_pending(&server).unwrap_or_else(|| PendingConnection {
            server,
            started_at: Instant::now(),
            connecting: AbortOnDropHandle::new(tokio::spawn(connect)),
        });
        let Ok(connected) = timeout_at(deadline, &mut pending.connecting).await else {
            let error = ToolErrorKind::NotSent.with_message("the server has not accepted a connection yet");
            let error =
                if pending.started_at.elapsed() < MAX_HANDSHAKE_TIME { with_immediate_retry(error) } else { error };
            self.0.lock().push(pending);
            return Err(error);
        };
        // After a process stall, the connection can be ready although the deadline has passed.
        check_deadline(send_deadline)?;
        connected.map_err(|error| ToolErrorKind::NotSent.with_message(error))
    }

    fn take_pending(&self, server: &str) -> Option<PendingConnection<T>> {
        let mut connections = self.0.lock();
        connections.retain(|pending| pending.started_at.elapsed() < MAX_AGE);
        let index = connections.iter().position(|pending| pending.server == server)?;
        Some(connections.swap_remove(index))
    }
}
