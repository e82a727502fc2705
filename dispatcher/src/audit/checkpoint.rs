//! A checkpoint is a signed list of journal heads, chained to the previous checkpoint by its hash.
//!
//! Each is stored as a value. A journal would feed the consumer that writes it, and cannot be read in parts.

use super::keys::{AuditSigner, PublicKey, TrustedKeys, VerificationError};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use turno_types::digest::Digest;
use turno_types::id::LogId;
use turno_types::time::Time;

const SIGNATURE_DOMAIN: &str = "turno checkpoint\n";

/// States that the first `length` entries of `log` hash to `hash`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct JournalHead {
    pub log: LogId,
    pub length: u32,
    #[serde(rename = "head")]
    pub hash: [u8; 32],
}

impl JournalHead {
    pub const ENCODED_LENGTH: usize = 52;

    pub fn to_bytes(self) -> Vec<u8> {
        [&self.log.0[..], &self.length.to_be_bytes(), &self.hash].concat()
    }

    pub fn parse_all(bytes: &[u8]) -> Vec<Self> {
        let parse = |bytes: &[u8]| {
            let (log, rest) = bytes.split_first_chunk()?;
            let (length, hash_bytes) = rest.split_first_chunk()?;
            Some(Self { log: LogId(*log), length: u32::from_be_bytes(*length), hash: *hash_bytes.first_chunk()? })
        };
        bytes.chunks(Self::ENCODED_LENGTH).filter_map(parse).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CheckpointKind {
    #[serde(rename = "Routine")]
    Periodic,
    /// These journals have been archived at this length, so they may be removed from the store.
    #[serde(rename = "Leaving")]
    Archived,
    /// The live heads of the checkpoints before this number have been signed again, so those may be deleted.
    #[serde(rename = "Restated")]
    Compacted(u64),
    /// The store was restored from a backup, so later checkpoints are expected to be missing.
    Restored,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    /// When the chain began, or was last restored.
    #[serde(rename = "era")]
    pub epoch: Time,
    pub number: u64,
    #[serde(rename = "time")]
    pub created_at: Time,
    #[serde(rename = "previous")]
    pub previous_hash: [u8; 32],
    #[serde(rename = "purpose")]
    pub kind: CheckpointKind,
    /// The error found in the chain when this checkpoint was appended.
    #[serde(rename = "alarm")]
    pub chain_error: Option<String>,
    #[serde(rename = "seals")]
    pub heads: Vec<JournalHead>,
}

/// A decoded checkpoint, with the result of verifying its signature.
pub struct StoredCheckpoint {
    pub checkpoint: Checkpoint,
    pub hash: Digest,
    pub verification: Result<(), VerificationError>,
}

impl Checkpoint {
    pub fn encode_signed(&self, signer: &AuditSigner) -> Bytes {
        let payload = postcard::to_stdvec(self).expect("writing to a vector cannot fail");
        [&signer.get_public_key().0[..], &signer.sign_message(SIGNATURE_DOMAIN, &payload), &payload].concat().into()
    }

    /// Returns `None` unless `bytes` is a checkpoint with this `number`.
    pub fn decode_signed(number: u64, bytes: &[u8], trusted_keys: &TrustedKeys) -> Option<StoredCheckpoint> {
        let (key, rest) = bytes.split_first_chunk()?;
        let (signature, payload) = rest.split_first_chunk()?;
        let checkpoint = postcard::from_bytes::<Self>(payload).ok().filter(|checkpoint| checkpoint.number == number)?;
        let verification = trusted_keys.verify_signature(SIGNATURE_DOMAIN, payload, PublicKey(*key), signature);
        Some(StoredCheckpoint { checkpoint, hash: Digest::from_parts(&[bytes]), verification })
    }
}
