//! Bounds the open connections, and chooses which one to close when a new one needs its file descriptor.
//!
//! A connection is *active* while it serves an authenticated request, and otherwise *idle*. A new connection evicts the
//! one that has been idle longest. Active ones are limited to seven eighths of all, so that one can always be evicted,
//! and past that limit a request evicts one whose client has stalled, or is refused.

use super::Overload;
use parking_lot::Mutex;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

/// Bounds the memory that clients without credentials can take, however high the descriptor limit is.
const MAX_IDLE_CONNECTIONS: usize = 2048;
/// The time that a new connection has to send its request before it can be evicted.
const MIN_IDLE_TIME: Duration = Duration::from_millis(200);
/// The time that an active connection must have waited for its client before it can be evicted.
const MIN_STALL_TIME: Duration = Duration::from_secs(2);
const EVICTION_RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub struct ConnectionTable {
    descriptors: Arc<Semaphore>,
    max_active_count: usize,
    state: Mutex<TableState>,
}

#[derive(Default)]
struct TableState {
    next_id: u64,
    /// By the time since which they are idle, then by id.
    idle: BTreeMap<(Instant, u64), CancellationToken>,
    active: HashMap<u64, ActiveConnection>,
}

struct ActiveConnection {
    eviction: CancellationToken,
    stalled_since: Option<Instant>,
}

impl TableState {
    fn find_stalled(&self) -> Option<u64> {
        let stalls = self.active.iter().filter_map(|(id, active)| Some((active.stalled_since?, *id)));
        stalls.min().filter(|(since, _)| since.elapsed() >= MIN_STALL_TIME).map(|(_, id)| id)
    }
}

impl ConnectionTable {
    pub fn new(max_connections: usize) -> Arc<Self> {
        Arc::new(Self {
            descriptors: Arc::new(Semaphore::new(max_connections)),
            max_active_count: max_connections - max_connections.div_ceil(8),
            state: Mutex::default(),
        })
    }

    /// Waits until there is room for one more connection. Later clients wait in the listener's backlog meanwhile.
    pub async fn admit_connection(self: &Arc<Self>) -> Arc<Connection> {
        while self.state.lock().idle.len() >= MAX_IDLE_CONNECTIONS && !self.evict_idle() {
            sleep(EVICTION_RETRY_INTERVAL).await;
        }
        let descriptor = loop {
            if self.descriptors.available_permits() == 0 {
                self.evict_idle();
            }
            if let Ok(Ok(permit)) = timeout(EVICTION_RETRY_INTERVAL, self.descriptors.clone().acquire_owned()).await {
                break permit;
            }
        };
        let eviction = CancellationToken::new();
        let now = Instant::now();
        let mut state = self.state.lock();
        state.next_id += 1;
        let id = state.next_id;
        state.idle.insert((now, id), eviction.clone());
        Arc::new(Connection {
            table: self.clone(),
            id,
            idle_since: Mutex::new(now),
            is_response_buffered: AtomicBool::new(false),
            eviction,
            _descriptor: descriptor,
        })
    }

    /// Fails if an authenticated request would be refused now.
    pub(super) fn check_capacity(&self) -> Result<(), Overload> {
        self.choose_victim(&self.state.lock()).map(drop)
    }

    /// Returns the active connection that must be evicted for another to become active, if any.
    fn choose_victim(&self, state: &TableState) -> Result<Option<u64>, Overload> {
        if state.active.len() < self.max_active_count {
            return Ok(None);
        }
        state.find_stalled().map(Some).ok_or(Overload::Requests(self.max_active_count))
    }

    fn evict_idle(&self) -> bool {
        let mut state = self.state.lock();
        let oldest = state.idle.first_entry().filter(|entry| entry.key().0.elapsed() >= MIN_IDLE_TIME);
        oldest.map(|entry| entry.remove().cancel()).is_some()
    }
}

/// One connection's entry in the table, which is removed when this is dropped.
pub struct Connection {
    table: Arc<ConnectionTable>,
    id: u64,
    idle_since: Mutex<Instant>,
    is_response_buffered: AtomicBool,
    /// Cancelled when the connection must close.
    pub eviction: CancellationToken,
    _descriptor: OwnedSemaphorePermit,
}

impl Connection {
    /// Makes the connection active until the response has been written to the socket.
    pub(super) fn begin_request(&self) -> Result<(), Overload> {
        self.is_response_buffered.store(false, Ordering::Relaxed);
        let mut state = self.table.state.lock();
        if state.active.contains_key(&self.id) {
            return Ok(());
        }
        if let Some(victim) = self.table.choose_victim(&state)?.and_then(|id| state.active.remove(&id)) {
            victim.eviction.cancel();
        }
        state.idle.remove(&(*self.idle_since.lock(), self.id));
        state.active.insert(self.id, ActiveConnection { eviction: self.eviction.clone(), stalled_since: None });
        Ok(())
    }

    pub fn record_response_buffered(&self) {
        self.is_response_buffered.store(true, Ordering::Relaxed);
    }

    pub fn record_flush(&self) {
        if !self.is_response_buffered.swap(false, Ordering::Relaxed) {
            return;
        }
        let mut state = self.table.state.lock();
        if state.active.remove(&self.id).is_some() {
            let now = Instant::now();
            *self.idle_since.lock() = now;
            state.idle.insert((now, self.id), self.eviction.clone());
        }
    }

    pub fn set_stalled(&self, is_stalled: bool) {
        if let Some(active) = self.table.state.lock().active.get_mut(&self.id) {
            active.stalled_since = is_stalled.then(Instant::now);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut state = self.table.state.lock();
        state.idle.remove(&(*self.idle_since.get_mut(), self.id));
        state.active.remove(&self.id);
    }
}
