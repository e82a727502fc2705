//! Copies the store into one file, which either back end can be restored from.
//!
//! The file is [`MAGIC`], the time of the copy, pages of writes, and the SHA-256 of all that. A page is its length and
//! then that many bytes of postcard.

mod restore;

use super::long_job::BACKUP_LIMIT;
use super::long_job::run_long_job;
use super::{ByteStream, Permission, Result, ServiceError};
use crate::audit::draft::create_spill_file;
use crate::audit::maintenance::MaintenanceEvent;
use crate::audit::signer::CheckpointSigner;
use crate::auth::Caller;
use crate::availability::Availability;
use crate::scheduler::unreadable::CorruptionScanner;
use futures_util::StreamExt;
use sha2::{Digest as _, Sha256};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Take, Write as _};
use std::sync::Arc;
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;
use tokio_util::sync::CancellationToken;
use turno_config::Config;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_store::{DumpOmission, DumpSink, FORMAT_VERSION, StoreError, Write};
use turno_types::digest::Digest;
use turno_types::id::JournalOwner;
use turno_types::time::Time;

/// Followed by the store's format, in one byte.
const MAGIC: &[u8] = b"Turno backup\n";
const CHECKSUM_BYTES: u64 = 32;

pub struct BackupDownload {
    pub byte_count: u64,
    pub chunks: ByteStream,
    /// What is corrupt in the store and so not in the file. A journal is named by its id.
    pub omitted: Vec<String>,
}

struct BackupFile {
    file: File,
    sha256: Digest,
    omissions: Vec<DumpOmission>,
}

#[derive(Clone)]
pub struct BackupService {
    pub(crate) config: Arc<Config>,
    pub(crate) repository: Arc<Repository>,
    pub(crate) availability: Arc<Availability>,
    pub(crate) corruption_scanner: CorruptionScanner,
    pub(crate) signer: Arc<CheckpointSigner>,
    pub(crate) shutdown: CancellationToken,
}

impl BackupService {
    /// The copy goes to a temporary file first, so that the store never waits for a slow download.
    pub async fn create_backup(&self, caller: &Caller) -> Result<BackupDownload> {
        caller.require_permission(Permission::Administer)?;
        self.availability.require_not_restoring()?;
        let permit = BACKUP_LIMIT.try_acquire_permit()?;
        let actor = caller.name.clone();
        let service = self.clone();
        run_long_job(&self.shutdown, async move || {
            let mut backup = service.write_backup_file().await?;
            let mut omitted = Vec::new();
            if !backup.omissions.is_empty() {
                // The copy must list the corrupt tasks as set aside, or a restored store would wait for them.
                drop(backup);
                service.repository.corruption.request_scan();
                if let Err(error) = service.corruption_scanner.isolate_reported_journals().await {
                    tracing::error!("cannot set the unreadable tasks aside before the backup: {error}");
                }
                backup = service.write_backup_file().await?;
                omitted = service.describe_omissions(&backup.omissions);
            }
            match (MaintenanceEvent::BackedUp { sha256: backup.sha256 }).record_event(&service.repository, &actor).await
            {
                Err(error @ StoreError::Corrupt(_)) => tracing::error!("cannot record the backup: {error}"),
                result => result?,
            }
            let byte_count = backup.file.metadata().map_err(ServiceError::from_temp_file_error)?.len();
            let chunks =
                ReaderStream::with_capacity(tokio::fs::File::from_std(backup.file), 1 << 18).map(move |chunk| {
                    let _permit = &permit;
                    chunk.map_err(ServiceError::from_temp_file_error)
                });
            Ok(BackupDownload { byte_count, chunks: chunks.boxed(), omitted })
        })
        .await
    }

    async fn write_backup_file(&self) -> Result<BackupFile> {
        let mut file = BufWriter::new(create_spill_file().map_err(ServiceError::from_temp_file_error)?);
        let mut hasher = Sha256::new();
        let mut write_bytes = |bytes: &[u8]| {
            hasher.update(bytes);
            file.write_all(bytes).map_err(ServiceError::from_temp_file_error)
        };
        write_bytes(&[MAGIC, &[FORMAT_VERSION], &self.repository.now().0.to_be_bytes()].concat())?;
        let (sender, mut pages) = mpsc::channel::<Vec<Write>>(8);
        let copy = async {
            while let Some(writes) = pages.recv().await {
                let page = postcard::to_stdvec(&writes).expect("a vector grows as needed");
                write_bytes(&(page.len() as u64).to_be_bytes()).and_then(|()| write_bytes(&page))?;
            }
            Ok::<_, ServiceError>(())
        };
        let (omissions, ()) =
            tokio::try_join!(async { Ok(self.repository.store.dump_snapshot(DumpSink(sender)).await?) }, copy)?;

        let checksum = hasher.clone().finalize();
        file.write_all(&checksum).and_then(|()| file.rewind()).map_err(ServiceError::from_temp_file_error)?;
        let sha256 = Digest(hasher.chain_update(checksum).finalize().into());
        Ok(BackupFile { file: file.into_parts().0, sha256, omissions })
    }

    fn describe_omissions(&self, omissions: &[DumpOmission]) -> Vec<String> {
        let fenced_logs = self.repository.corruption.list_fenced_logs();
        let describe_omission = |omission: &DumpOmission| match omission {
            DumpOmission::Rows { table } => vec![format!("rows of the table `{table}`")],
            DumpOmission::Logs(range) if range.start() == range.end() => {
                vec![JournalOwner::from_log_id(*range.start()).to_string()]
            }
            DumpOmission::Logs(range) => {
                let logs = [keys::CLUSTER_LOG, keys::MAINTENANCE_LOG].into_iter().chain(fenced_logs.iter().copied());
                logs.filter(|log| range.contains(log)).map(|log| JournalOwner::from_log_id(log).to_string()).collect()
            }
        };
        omissions.iter().flat_map(describe_omission).collect()
    }
}

/// A backup whose checksum has been verified.
pub(super) struct BackupReader {
    pub taken_at: Time,
    pub sha256: Digest,
    pages: Take<BufReader<File>>,
}

impl BackupReader {
    pub fn from_file(file: File) -> Result<Self> {
        let length = file.metadata().map_err(ServiceError::from_temp_file_error)?.len().saturating_sub(CHECKSUM_BYTES);
        let mut file = BufReader::new(file);
        let read = |file: &mut BufReader<File>| {
            let (format, taken_at) = read_header(file)?;
            file.rewind()?;
            let mut hasher = Sha256::new();
            let mut body = file.by_ref().take(length);
            while let count @ 1.. = body.fill_buf().inspect(|bytes| hasher.update(bytes))?.len() {
                body.consume(count);
            }
            let checksum: [u8; 32] = read_array(file)?;
            let is_intact = hasher.clone().finalize()[..] == checksum;
            file.rewind().and_then(|()| read_header(file))?;
            Ok::<_, io::Error>((
                format,
                taken_at,
                is_intact.then(|| Digest(hasher.chain_update(checksum).finalize().into())),
            ))
        };
        let build_error = |cause: &str| Err(ServiceError::InvalidRequest(format!("{cause}, so nothing was restored")));
        match read(&mut file) {
            Ok((format, ..)) if format > FORMAT_VERSION => build_error("the backup is from a newer release of Turno"),
            Ok((_, taken_at, Some(sha256))) => {
                let remaining_bytes =
                    length.saturating_sub(file.stream_position().map_err(ServiceError::from_temp_file_error)?);
                Ok(Self { taken_at, sha256, pages: file.take(remaining_bytes) })
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => build_error("this is not a backup of Turno"),
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                Err(ServiceError::from_temp_file_error(error))
            }
            _ => build_error("the backup is cut off or damaged"),
        }
    }

    pub fn next_page(&mut self) -> Result<Option<Vec<Write>>> {
        if self.pages.limit() == 0 {
            return Ok(None);
        }
        let length = u64::from_be_bytes(read_array(&mut self.pages).map_err(ServiceError::from_temp_file_error)?);
        let mut page = Vec::new();
        self.pages.by_ref().take(length).read_to_end(&mut page).map_err(ServiceError::from_temp_file_error)?;
        postcard::from_bytes(&page)
            .map(Some)
            .map_err(|error| ServiceError::InvalidRequest(format!("the backup is unreadable: {error}")))
    }
}

fn read_header(file: &mut impl Read) -> io::Result<(u8, Time)> {
    if read_array::<{ MAGIC.len() }>(file)? != MAGIC {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok((u8::from_be_bytes(read_array(file)?), Time(i64::from_be_bytes(read_array(file)?))))
}

fn read_array<const N: usize>(file: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).map(|()| bytes)
}
