//! An in-memory cache of the cluster and batch journals, which many tasks depend on.
//!
//! A stale copy is safe: a commit that relies on one is guarded by the journal's length, so it fails and the copy is
//! refreshed.

use crate::journal::{Aggregate, Journal};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::time::Instant;
use turno_store::{self as store, Guard, Store};
use turno_types::id::LogId;

/// Bounds how long an entry stays stale after a lost notification.
pub(super) const CACHE_TTL: Duration = Duration::from_millis(500);
const MAX_ENTRY_COUNT: usize = 4096;

/// An aggregate's state, with a guard that passes while that state is current.
pub struct Guarded<A> {
    state: A,
    pub guard: Guard,
}

impl<A> Deref for Guarded<A> {
    type Target = A;

    fn deref(&self) -> &A {
        &self.state
    }
}

pub(super) struct JournalCache<A>(Mutex<BTreeMap<LogId, Arc<Slot<A>>>>);

struct Slot<A> {
    is_invalidated: AtomicBool,
    /// Locked during a read, so that concurrent tasks share one round trip.
    cached: tokio::sync::Mutex<CacheEntry<A>>,
}

struct CacheEntry<A> {
    journal: Journal<A>,
    latest: Option<(Instant, Arc<Guarded<A>>)>,
}

impl<A: Aggregate + Clone> JournalCache<A> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub async fn get(&self, store: &dyn Store, log: LogId) -> store::Result<Arc<Guarded<A>>> {
        let slot = self.get_or_create_slot(log);
        let cached = &mut *slot.cached.lock().await;
        if slot.is_invalidated.swap(false, Ordering::Relaxed) {
            cached.latest = None;
        }
        if let Some((_, latest)) = cached.latest.as_ref().filter(|(read_at, _)| read_at.elapsed() < CACHE_TTL) {
            return Ok(latest.clone());
        }
        let read_at = Instant::now();
        super::replay_new_entries(store, &mut cached.journal).await?;
        let latest = Arc::new(Guarded { state: A::clone(&cached.journal), guard: cached.journal.get_length_guard() });
        cached.latest = Some((read_at, latest.clone()));
        Ok(latest)
    }

    /// Returns a copy of the journal to append to. Only entries that the cache lacks are read.
    pub async fn get_latest(&self, store: &dyn Store, log: LogId) -> store::Result<Journal<A>> {
        let slot = self.get_or_create_slot(log);
        let cached = &mut *slot.cached.lock().await;
        super::replay_new_entries(store, &mut cached.journal).await?;
        cached.latest = None;
        Ok(cached.journal.clone())
    }

    pub fn invalidate(&self, log: LogId) {
        if let Some(slot) = self.0.lock().get(&log) {
            slot.is_invalidated.store(true, Ordering::Relaxed);
        }
    }

    /// Removes a journal that may have been deleted or rewritten, which reading only its new entries cannot detect.
    pub fn evict(&self, log: LogId) {
        self.0.lock().remove(&log);
    }

    fn get_or_create_slot(&self, log: LogId) -> Arc<Slot<A>> {
        let mut slots = self.0.lock();
        if slots.len() >= MAX_ENTRY_COUNT && !slots.contains_key(&log) {
            slots.pop_first();
        }
        let create_slot = || Slot {
            is_invalidated: false.into(),
            cached: CacheEntry { journal: Journal::new(log), latest: None }.into(),
        };
        slots.entry(log).or_insert_with(|| Arc::new(create_slot())).clone()
    }
}
