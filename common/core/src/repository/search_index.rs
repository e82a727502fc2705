//! Reads the state of the backfill of the search indexes.

use super::Repository;
use crate::keys;
use crate::search_index::BackfillState;
use turno_store::{self as store, StoreError};

impl Repository {
    /// Returns the key of the [`BackfillState`]. It depends on the store's hash key, which a restore replaces. A backup
    /// that was never backfilled therefore does not inherit the state of the empty store that it is restored into.
    pub fn get_backfill_key(&self) -> String {
        keys::format_backfill_key(&self.hasher.hash_parts(&["search_index"]))
    }

    pub async fn load_backfill_state(&self) -> store::Result<Option<BackfillState>> {
        let key = self.get_backfill_key();
        let value = self.get_value(key.clone()).await?;
        let state = value.map(|value| serde_json::from_slice(&value)).transpose();
        state.map_err(|error| StoreError::Corrupt(format!("the value of {key}: {error}")))
    }

    /// Returns whether every task in the store is in the search indexes.
    pub async fn is_search_index_complete(&self) -> store::Result<bool> {
        Ok(matches!(self.load_backfill_state().await?, Some(BackfillState::Recounting | BackfillState::Complete)))
    }
}
