//! Loads the key of the keyed hasher.

use super::Repository;
use crate::keys::HASH_KEY;
use bytes::Bytes;
use std::sync::Arc;
use turno_store::{self as store, Commit, Guard, Store, Write};

impl Repository {
    /// Reads the hash key again. A restore replaces it with the key of the store that was backed up.
    pub async fn reload_hash_key(&self) -> store::Result<()> {
        let key = load_or_create_hash_key(&*self.store).await?;
        self.hasher.set_key(&key);
        Ok(())
    }
}

pub(super) async fn load_or_create_hash_key(store: &dyn Store) -> store::Result<Bytes> {
    loop {
        if let Some(key) = store.get_values(&[HASH_KEY.into()]).await?.pop().flatten() {
            return Ok(key);
        }
        let value = Some(rand::random::<[u8; 32]>().to_vec().into());
        let guards = vec![Guard::Value { key: HASH_KEY.into(), expected: None }];
        let writes = vec![Write::Set { key: HASH_KEY.into(), value }];
        store.apply_commit(Arc::new(Commit { guards, writes })).await?;
    }
}
