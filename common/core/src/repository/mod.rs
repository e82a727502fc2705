//! All access to the store: loading and saving journals, caches, and change notifications.

mod circuit_breakers;
mod context;
mod corruption;
mod hash_key;
pub mod heartbeat;
mod journal_cache;
mod journals;
mod notifications;
mod pages;
mod retry;
mod search_index;
mod statistics;

pub use context::TaskContext;
pub use corruption::{CorruptionTracker, is_journal_corrupt};
pub use journal_cache::Guarded;
pub use journals::replay_new_entries;
pub use notifications::{Notification, NotificationBus, NotificationReceiver, WATCH_TTL};
pub use pages::{PAGE_BYTES, TaskPages};
pub use retry::{Backoff, RetryPolicy};

use crate::batch::Batch;
use crate::cluster::ClusterState;
use crate::journal::Entry;
use crate::keyed_hasher::KeyedHasher;
use crate::keys;
use crate::task::snapshot::AgentSnapshot;
use crate::telemetry;
use bytes::Bytes;
use journal_cache::JournalCache;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use turno_store::{self as store, Commit, CommitOutcome, Guard, RangeScan, Store, Write};
use turno_types::digest::Digest;
use turno_types::id::{IdPrefix, JournalOwner, LogId};
use turno_types::time::Time;

pub struct Repository {
    pub store: Arc<dyn Store>,
    pub hasher: KeyedHasher,
    pub notifications: NotificationBus,
    pub corruption: CorruptionTracker,
    /// One permit for each byte that [`TaskPages`] may hold.
    page_budget: Semaphore,
    /// The store's time in microseconds, minus the time elapsed since `opened_instant`.
    clock_offset: AtomicI64,
    opened_instant: Instant,
    /// The store's time at `opened_instant`.
    opened_at: Time,
    next_id_serial: AtomicU64,
    cluster_state: JournalCache<ClusterState>,
    circuit_breakers: circuit_breakers::CircuitBreakerCache,
    /// The cluster journal's guard at the time when the hash key was last loaded.
    hash_key_guard: Mutex<Guard>,
    batches: JournalCache<Batch>,
    snapshots: Mutex<BTreeMap<Digest, Arc<AgentSnapshot>>>,
}

impl Repository {
    /// `seed` distinguishes this process's ids from those of others. The caller must run
    /// [`Repository::run_background`].
    pub async fn open(store: Arc<dyn Store>, seed: u64) -> store::Result<Arc<Self>> {
        let hasher = KeyedHasher::new(&hash_key::load_or_create_hash_key(&*store).await?);
        let opened_at = store.read_clock().await?;
        let clock_offset = AtomicI64::new(opened_at.0);
        Ok(Arc::new(Self {
            store,
            hasher,
            notifications: NotificationBus::new(),
            corruption: CorruptionTracker::default(),
            page_budget: Semaphore::new(pages::PAGE_BUDGET_BYTES),
            clock_offset,
            opened_instant: Instant::now(),
            opened_at,
            // The top bit is left clear, so that counting up never wraps and ids stay in order.
            next_id_serial: AtomicU64::new(seed >> 17),
            cluster_state: JournalCache::new(),
            circuit_breakers: Default::default(),
            hash_key_guard: Guard::Length { log: keys::CLUSTER_LOG, expected: 0 }.into(),
            batches: JournalCache::new(),
            snapshots: Mutex::default(),
        }))
    }

    /// Relays notifications and synchronizes the clock with the store's. It never returns.
    pub async fn run_background(&self) {
        let invalidate = |notification: &Notification| match notification {
            Notification::JournalChanged(log) => self.invalidate_cache(*log),
            Notification::CircuitBreakersChanged => self.circuit_breakers.invalidate(),
            _ => {}
        };
        let synchronize_clock = async {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                _ = self.check_health().await;
            }
        };
        tokio::join!(self.notifications.relay_notifications(&*self.store, invalidate), synchronize_clock);
    }

    /// Returns the store's time, so that all processes agree on deadlines.
    pub fn now(&self) -> Time {
        Time(self.clock_offset.load(Ordering::Relaxed)) + self.opened_instant.elapsed()
    }

    /// Fails while the store cannot take commits.
    pub async fn check_health(&self) -> store::Result<()> {
        let requested_at = self.now();
        let store_time = self.store.read_clock().await?;
        // The store read its clock between these two local readings, so only the amount outside that interval is drift.
        self.clock_offset.fetch_add(
            store_time.0 - store_time.clamp(requested_at, self.now().max(requested_at)).0,
            Ordering::Relaxed,
        );
        Ok(())
    }

    pub fn generate_id_prefix(&self) -> IdPrefix {
        IdPrefix::new(self.now(), self.next_id_serial.fetch_add(1, Ordering::Relaxed))
    }

    pub async fn get_value(&self, key: String) -> store::Result<Option<Bytes>> {
        Ok(self.store.get_values(&[key]).await?.pop().flatten())
    }

    pub async fn scan_index(&self, scan: RangeScan) -> store::Result<Vec<Bytes>> {
        Ok(self.store.scan_indexes(&[scan]).await?.pop().unwrap_or_default())
    }

    pub async fn get_counters(&self, group: impl Into<String>) -> store::Result<BTreeMap<String, i64>> {
        Ok(self.store.get_counters(&[group.into()]).await?.pop().unwrap_or_default())
    }

    /// Makes one attempt. After an error, the commit may still have been applied.
    pub async fn commit(&self, commit: Arc<Commit>) -> store::Result<CommitOutcome> {
        self.corruption.check_commit(&commit)?;
        let outcome = self.store.apply_commit(commit.clone()).await?;
        match outcome {
            CommitOutcome::Applied => self.handle_applied_commit(&commit),
            CommitOutcome::GuardFailed(guard_index) => {
                if let Some(Guard::Length { log, .. }) = commit.guards.get(guard_index) {
                    self.invalidate_cache(*log);
                }
            }
        }
        Ok(outcome)
    }

    pub async fn apply_writes(&self, writes: Vec<Write>) -> store::Result<()> {
        self.commit(Arc::new(Commit { guards: Vec::new(), writes })).await.map(drop)
    }

    fn handle_applied_commit(&self, commit: &Commit) {
        for write in &commit.writes {
            match write {
                Write::Append { log, .. } => self.invalidate_cache(*log),
                Write::Drop { log } => self.batches.evict(*log),
                _ => {}
            }
        }
        self.notifications.publish_for_writes(&commit.writes);
        log_writes(&commit.writes);
    }

    fn invalidate_cache(&self, log: LogId) {
        match JournalOwner::from_log_id(log) {
            JournalOwner::Task(_) => {}
            JournalOwner::Batch(_) => self.batches.invalidate(log),
            JournalOwner::Cluster(_) => self.cluster_state.invalidate(log),
        }
    }
}

/// Logs the entries that a commit appended.
fn log_writes(writes: &[Write]) {
    if !tracing::enabled!(tracing::Level::WARN) {
        return;
    }
    for write in writes {
        let Write::Append { log, entries, .. } = write else { continue };
        for entry in entries.iter().flat_map(|entry| Entry::decode(entry)) {
            telemetry::log::log_entry(JournalOwner::from_log_id(*log), &entry);
        }
    }
}
