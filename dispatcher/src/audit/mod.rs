//! Makes the journals tamper-evident.
//!
//! `signer` follows the feed, and signs each journal's length and head hash into a chain of checkpoints. `scanner`
//! verifies every journal against the `head_index` of those signed heads. `file` writes exports and archives, with one
//! event per line (`lines`), and `verify` checks such a file with only a public key.

pub(crate) mod archive;
pub(crate) mod archive_index;
pub(crate) mod checkpoint;
pub mod draft;
pub(crate) mod file;
mod head_index;
mod keys;
pub(crate) mod lines;
pub mod maintenance;
pub(crate) mod scanner;
pub(crate) mod signer;
mod verify;
pub mod wire;

pub use keys::{ParsePublicKeyError, PublicKey, TrustedKeys, load_public_key};
pub use verify::verify_file;

use signer::CheckpointSigner;
use std::sync::Arc;
use turno_config::Config;
use turno_core::repository::Repository;

/// The dependencies of the operations that scan or archive journals.
#[derive(Clone)]
pub(crate) struct AuditContext {
    pub config: Arc<Config>,
    pub repository: Arc<Repository>,
    pub signer: Arc<CheckpointSigner>,
}
