//! HMACs of task keys, `once` values and `by` values, which must be matched after their task is erased, and so cannot
//! be stored as plain text.

use hmac::{Hmac, KeyInit, Mac};
use parking_lot::RwLock;
use sha2::Sha256;
use turno_types::digest::Digest;

pub struct KeyedHasher(RwLock<Hmac<Sha256>>);

impl KeyedHasher {
    pub fn new(key: &[u8]) -> Self {
        Self(create_hmac(key).into())
    }

    pub(crate) fn set_key(&self, key: &[u8]) {
        *self.0.write() = create_hmac(key);
    }

    pub fn hash_parts(&self, parts: &[&str]) -> String {
        let parts: Vec<_> = parts.iter().map(|part| part.as_bytes()).collect();
        let hmac = self.0.read().clone().chain_update(Digest::from_parts(&parts).0);
        Digest(hmac.finalize().into_bytes().into()).to_short_hex()
    }
}

fn create_hmac(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}
