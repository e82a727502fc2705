//! One event as it is stored: an envelope that chains it to the one before, and content that can be erased.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use turno_store::{self as store, FORMAT_VERSION, StoreError};
use turno_types::digest::Digest;
use turno_types::id::LogId;
use turno_types::time::Time;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Entry<'a> {
    pub format: u8,
    /// Its index in the journal.
    pub seq: u32,
    pub time: Time,
    pub kind: &'a str,
    pub actor: &'a str,
    /// The digest of the salt and the content.
    pub digest: [u8; 32],
    /// The hash of the previous envelope, or [`Entry::compute_initial_hash`].
    pub previous: [u8; 32],
    /// `None` once erased.
    #[serde(borrow)]
    pub body: Option<EntryBody<'a>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EntryBody<'a> {
    /// Without it, erased content could be guessed from its digest.
    pub salt: [u8; 16],
    /// A JSON object.
    pub content: &'a str,
}

impl EntryBody<'_> {
    pub fn compute_digest(&self) -> Digest {
        Digest::from_parts(&[&self.salt, self.content.as_bytes()])
    }
}

impl<'a> Entry<'a> {
    /// Returns the hash that starts the chain of `log`, so that one journal cannot be substituted for another.
    pub fn compute_initial_hash(log: LogId) -> Digest {
        Digest::from_parts(&[&log.0])
    }

    /// Hashes only the envelope, so that erasure does not change the hash.
    pub fn compute_hash(&self) -> Digest {
        let seq = self.seq.to_be_bytes();
        let time = self.time.0.to_be_bytes();
        let kind = self.kind.as_bytes();
        let actor = self.actor.as_bytes();
        Digest::from_parts(&[&[self.format], &seq, &time, kind, actor, &self.digest, &self.previous])
    }

    /// Parses the entry's content as an event of type `E`. Returns `None` if the content is erased.
    pub fn parse_event<E: DeserializeOwned>(&self) -> Option<serde_json::Result<E>> {
        let body = self.body?;
        Some(serde_json::from_str(&format!(r#"{{"{}":{}}}"#, self.kind, body.content)))
    }

    pub fn encode(&self) -> Bytes {
        let buffer = Vec::with_capacity(160 + self.body.map_or(0, |body| body.content.len()));
        postcard::to_extend(self, buffer).expect("a vector grows as needed").into()
    }

    pub fn decode(bytes: &'a [u8]) -> store::Result<Self> {
        match bytes.first() {
            Some(&format) if format > FORMAT_VERSION => Err(StoreError::Incompatible(format!(
                "a journal is in format {format}, and this Turno reads up to {FORMAT_VERSION}; upgrade Turno"
            ))),
            _ => postcard::from_bytes(bytes).map_err(|error| StoreError::Corrupt(format!("an entry: {error}"))),
        }
    }
}
