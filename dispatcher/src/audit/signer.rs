//! Appends checkpoints to the chain, and detects a chain that was truncated or replaced.
//!
//! A signature cannot reveal that the latest checkpoints were deleted. Each dispatcher therefore keeps, outside the
//! store, a high-water mark of the last checkpoint that it wrote.

use super::checkpoint::{Checkpoint, CheckpointKind, JournalHead, StoredCheckpoint};
use super::keys::{AuditSigner, TrustedKeys, VerificationError};
use crate::consumers::{self, ConsumerContext};
use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep, sleep_until};
use turno_config::{Config, ConfigError};
use turno_core::journal::ChangeRecord;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_store::{self as store, Commit, CommitOutcome, Guard, Write};
use turno_types::digest::Digest;
use turno_types::time::Time;

/// The minimum time between checkpoints, so that several commits of a task share one signed head.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
/// With this many change records pending, a checkpoint is written without waiting for the interval.
const BACKLOG_THRESHOLD: usize = 4096;

pub struct CheckpointSigner {
    pub key: AuditSigner,
    pub trusted_keys: TrustedKeys,
    mark_path: PathBuf,
    last_written_mark: Mutex<Option<HighWaterMark>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HighWaterMark {
    /// Identifies the store.
    store: String,
    #[serde(rename = "era")]
    pub epoch: Time,
    pub number: u64,
    hash: Digest,
}

/// The end of the chain, and the result of verifying it.
pub struct ChainTip {
    stored_value: Option<Bytes>,
    pub high_water_mark: Option<HighWaterMark>,
    pub chain_error: Option<String>,
    pub verification_error: Option<VerificationError>,
}

impl CheckpointSigner {
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let key = AuditSigner::load_or_create(&config.audit)?;
        let backend = &config.backend;
        let mark_path = backend.data_dir.join(format!("audit-mark-{}", backend.namespace));
        Ok(Self {
            key,
            trusted_keys: TrustedKeys::from_config(&config.audit)?,
            mark_path,
            last_written_mark: Mutex::default(),
        })
    }

    pub async fn append_checkpoint(
        &self,
        repository: &Repository,
        kind: CheckpointKind,
        heads: &[JournalHead],
    ) -> store::Result<()> {
        loop {
            let ChainTip { stored_value, high_water_mark: mut last, mut chain_error, verification_error } =
                self.load_chain_tip(repository).await?;
            if kind == CheckpointKind::Restored {
                // The chain continues from the backup's last checkpoint, and a backup may predate the first checkpoint.
                chain_error = None;
                last = last.filter(|_| stored_value.is_some());
            }
            log_chain_error(chain_error.as_deref(), verification_error);
            let time = repository.now();
            let epoch = last.as_ref().filter(|_| kind != CheckpointKind::Restored).map_or(time, |last| last.epoch);
            let (number, previous_hash) =
                last.map_or((0, [0; 32]), |last| (last.number.saturating_add(1), last.hash.0));
            let signed =
                Checkpoint { epoch, number, created_at: time, previous_hash, kind, chain_error, heads: heads.into() }
                    .encode_signed(&self.key);

            let mark = HighWaterMark {
                store: compute_store_id(repository),
                epoch,
                number,
                hash: Digest::from_parts(&[&signed]),
            };
            let guards = vec![Guard::Value { key: keys::LATEST_CHECKPOINT.into(), expected: stored_value }];
            let values =
                [(keys::format_checkpoint_key(number), signed), (keys::LATEST_CHECKPOINT.into(), mark.encode())];
            let writes = values.map(|(key, value)| Write::Set { key, value: Some(value) }).into();
            if repository.commit(Arc::new(Commit { guards, writes })).await? == CommitOutcome::Applied {
                self.save_high_water_mark(mark);
                return Ok(());
            }
        }
    }

    /// Loads the end of the chain, and compares it with the last checkpoint that this machine wrote.
    pub async fn load_chain_tip(&self, repository: &Repository) -> store::Result<ChainTip> {
        // Read the local mark before the store, so that it cannot be newer than the stored one.
        let store = compute_store_id(repository);
        let last_written_mark = self.last_written_mark.lock().clone();
        let local_mark =
            last_written_mark.clone().or_else(|| HighWaterMark::decode(&std::fs::read(&self.mark_path).ok()?));
        let local_mark = local_mark.filter(|local_mark| local_mark.store == store);
        let stored_value = repository.get_value(keys::LATEST_CHECKPOINT.into()).await?;
        let stored_mark = stored_value.as_deref().and_then(HighWaterMark::decode);
        if stored_mark.is_some() && stored_mark == last_written_mark || stored_value.is_none() && local_mark.is_none() {
            return Ok(ChainTip {
                stored_value,
                high_water_mark: stored_mark,
                chain_error: None,
                verification_error: None,
            });
        }

        let last = match &stored_mark {
            Some(stored_mark) => self.load_checkpoint(repository, stored_mark.number).await?,
            None => None,
        };
        let Some(StoredCheckpoint { checkpoint: Checkpoint { epoch, number, .. }, hash, verification }) = last else {
            let chain_error = Some("the latest checkpoint had been removed or corrupted".into());
            return Ok(ChainTip {
                stored_value,
                high_water_mark: local_mark.or(stored_mark),
                chain_error,
                verification_error: None,
            });
        };
        let epoch = if verification.is_ok() {
            epoch
        } else {
            local_mark.as_ref().map(|local_mark| local_mark.epoch).unwrap_or_default()
        };
        let chain_error = match local_mark.filter(|local_mark| local_mark.epoch >= epoch) {
            Some(local_mark) if number < local_mark.number => {
                Some(format!("the store had been set back from checkpoint {} to {number}", local_mark.number))
            }
            Some(local_mark)
                if self
                    .load_checkpoint(repository, local_mark.number)
                    .await?
                    .is_some_and(|stored| stored.hash != local_mark.hash) =>
            {
                Some(format!("checkpoint {} had been replaced", local_mark.number))
            }
            _ => None,
        };
        Ok(ChainTip {
            stored_value,
            high_water_mark: Some(HighWaterMark { store, epoch, number, hash }),
            chain_error,
            verification_error: verification.err(),
        })
    }

    /// Verifies the chain as soon as one exists. Otherwise a dispatcher that is not the leader would never detect that
    /// its key differs from the others'.
    pub async fn verify_chain_at_startup(&self, repository: &Repository) {
        loop {
            if let Ok(ChainTip { high_water_mark: Some(_), chain_error, verification_error, .. }) =
                self.load_chain_tip(repository).await
            {
                return log_chain_error(chain_error.as_deref(), verification_error);
            }
            sleep(CHECKPOINT_INTERVAL * 2).await;
        }
    }

    async fn load_checkpoint(&self, repository: &Repository, number: u64) -> store::Result<Option<StoredCheckpoint>> {
        Ok(repository
            .get_value(keys::format_checkpoint_key(number))
            .await?
            .and_then(|stored_value| Checkpoint::decode_signed(number, &stored_value, &self.trusted_keys)))
    }

    /// The file is not synced, because a stale or missing mark causes no false positive.
    fn save_high_water_mark(&self, mark: HighWaterMark) {
        let temporary_path = self.mark_path.with_extension(std::process::id().to_string());
        let result = self.mark_path.parent().map_or(Ok(()), std::fs::create_dir_all);
        let result = result.and_then(|()| std::fs::write(&temporary_path, mark.encode()));
        let result = result.and_then(|()| std::fs::rename(temporary_path, &self.mark_path));
        if let (Err(error), None) = (result, self.last_written_mark.lock().replace(mark)) {
            let file = self.mark_path.display();
            tracing::warn!(
                "cannot write {file}, so a store that is set back during a restart will not be detected: {error}"
            );
        }
    }
}

impl HighWaterMark {
    fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("a mark has string keys").into()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }
}

fn compute_store_id(repository: &Repository) -> String {
    repository.hasher.hash_parts(&["store"])
}

fn log_chain_error(chain_error: Option<&str>, verification_error: Option<VerificationError>) {
    if let Some(problem) = chain_error
        .map(String::from)
        .or_else(|| Some(describe_verification_error("the latest checkpoint", verification_error?)))
    {
        tracing::error!("the audit log has an integrity violation, which `turno audit verify` will report: {problem}");
    }
}

pub fn describe_verification_error(checkpoint: &str, verification_error: VerificationError) -> String {
    let remedy = match verification_error {
        VerificationError::UntrustedKey(_) => {
            "; all dispatchers must share one `audit.key_file`, and a key that one of them used before belongs in \
             `audit.public_keys`"
        }
        VerificationError::InvalidSignature => "",
    };
    format!("{checkpoint} {verification_error}{remedy}")
}

/// Signs the journal heads in the feed's change records, without reading any journal.
pub struct CheckpointConsumer {
    signer: Arc<CheckpointSigner>,
    next_checkpoint_at: Mutex<Instant>,
}

impl CheckpointConsumer {
    pub const NAME: &str = "audit";

    pub fn new(signer: Arc<CheckpointSigner>) -> Self {
        Self { signer, next_checkpoint_at: Instant::now().into() }
    }
}

#[async_trait]
impl consumers::FeedConsumer for CheckpointConsumer {
    fn get_name(&self) -> &str {
        Self::NAME
    }

    async fn process_changes(
        &self,
        context: &ConsumerContext,
        records: &[ChangeRecord],
    ) -> Result<(), consumers::ConsumerError> {
        if records.len() < BACKLOG_THRESHOLD {
            let next_checkpoint_at = *self.next_checkpoint_at.lock();
            context.shutdown.run_until_cancelled(sleep_until(next_checkpoint_at)).await;
        }
        let latest_heads: BTreeMap<_, _> =
            records.iter().map(|record| (record.log, JournalHead::from(record))).collect();
        self.signer
            .append_checkpoint(
                &context.repository,
                CheckpointKind::Periodic,
                &Vec::from_iter(latest_heads.into_values()),
            )
            .await?;
        *self.next_checkpoint_at.lock() = Instant::now() + CHECKPOINT_INTERVAL;
        Ok(())
    }
}

impl From<&ChangeRecord> for JournalHead {
    fn from(record: &ChangeRecord) -> Self {
        Self { log: record.log, length: record.to, hash: record.head }
    }
}
