//! Reads and updates the stored circuit breakers, through a cache.
//!
//! A stale copy only starts or suspends a call slightly late, so starts are not guarded by it.

use super::Repository;
use crate::circuit_breaker::CircuitBreakers;
use crate::keys::CIRCUIT_BREAKERS;
use bytes::Bytes;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::sync::Mutex;
use tokio::time::Instant;
use turno_store::{self as store, Commit, CommitOutcome, Guard, Write};

#[derive(Default)]
pub(super) struct CircuitBreakerCache {
    is_invalidated: AtomicBool,
    /// Locked during a read or an update, so that concurrent tasks share one round trip.
    entry: Mutex<Option<CacheEntry>>,
}

struct CacheEntry {
    read_at: Instant,
    stored: Option<Bytes>,
    breakers: Arc<CircuitBreakers>,
}

impl CircuitBreakerCache {
    pub fn invalidate(&self) {
        self.is_invalidated.store(true, Ordering::Relaxed);
    }

    async fn refresh<'a>(
        &self,
        repository: &Repository,
        entry: &'a mut Option<CacheEntry>,
    ) -> store::Result<&'a CacheEntry> {
        let is_invalidated = self.is_invalidated.swap(false, Ordering::Relaxed);
        let cached =
            entry.take().filter(|entry| !is_invalidated && entry.read_at.elapsed() < super::journal_cache::CACHE_TTL);
        if let Some(cached) = cached {
            return Ok(entry.insert(cached));
        }
        let read_at = Instant::now();
        let stored = repository.get_value(CIRCUIT_BREAKERS.into()).await?;
        // An unreadable value counts as all closed: the next failures overwrite it.
        let breakers = stored.as_ref().and_then(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default();
        Ok(entry.insert(CacheEntry { read_at, stored, breakers }))
    }
}

impl Repository {
    pub async fn get_circuit_breakers(&self) -> store::Result<Arc<CircuitBreakers>> {
        let mut entry = self.circuit_breakers.entry.lock().await;
        Ok(self.circuit_breakers.refresh(self, &mut entry).await?.breakers.clone())
    }

    /// Applies `modify` by compare-and-swap. Returns whether it changed anything.
    pub async fn update_circuit_breakers(&self, modify: impl Fn(&mut CircuitBreakers)) -> store::Result<bool> {
        let mut entry = self.circuit_breakers.entry.lock().await;
        loop {
            let current = self.circuit_breakers.refresh(self, &mut entry).await?;
            let mut modified = CircuitBreakers::clone(&current.breakers);
            modify(&mut modified);
            if modified == *current.breakers {
                return Ok(false);
            }
            let value = serde_json::to_vec(&modified).expect("wait queues serialize as strings");
            let commit = Commit {
                guards: vec![Guard::Value { key: CIRCUIT_BREAKERS.into(), expected: current.stored.clone() }],
                writes: vec![Write::Set { key: CIRCUIT_BREAKERS.into(), value: Some(value.into()) }],
            };
            *entry = None;
            if self.commit(Arc::new(commit)).await? == CommitOutcome::Applied {
                return Ok(true);
            }
        }
    }

    /// Lists the pauses and the open circuit breakers.
    pub async fn list_suspensions(&self) -> store::Result<Vec<turno_types::api::SuspensionView>> {
        Ok([self.get_cluster_state().await?.to_view(), self.get_circuit_breakers().await?.to_view()].concat())
    }
}
