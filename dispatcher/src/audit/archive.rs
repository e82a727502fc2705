//! Moves finished tasks into an archive file. Each step is durable before the next starts, so a crash loses nothing: at
//! worst, the next archive contains some tasks again.

use super::AuditContext;
use super::archive_index::get_archival_writes;
use super::checkpoint::{CheckpointKind, JournalHead};
use super::draft::{create_draft, create_spill_file, name_draft, remove_abandoned_drafts};
use super::file::{self, AuditFileWriter};
use super::maintenance::MaintenanceEvent;
use super::scanner::{JournalScanner, ScannedJournal};
use super::wire::{ArchiveResponse, AuditFileHeader, AuditReport, ExportFilter};
use super::{lines, verify_file};
use crate::consumers::{self, ConsumerContext};
use crate::error::{Result, ServiceError};
use futures_util::future::try_join_all;
use jiff::Timestamp;
use sha2::{Digest as _, Sha256};
use std::fs::{DirBuilder, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, Write as _};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;
use turno_core::journal::Journal;
use turno_core::keys::{self, ArchivedRow};
use turno_core::task::Task;
use turno_store::{self as store, CommitOutcome, Write};
use turno_types::digest::Digest;
use turno_types::id::JournalOwner;

const CHUNK_SIZE: usize = 256;

/// The heads of the journals in the store, partitioned by what this archive does with them.
struct PartitionedHeads {
    selected: SpillFile,
    retained: SpillFile,
    /// Not selected for this archive, but already contained in an earlier one.
    previously_archived: SpillFile,
}

pub async fn archive_tasks(
    context: &AuditContext,
    consumer_context: &ConsumerContext,
    actor: &str,
    before: Timestamp,
) -> Result<ArchiveResponse> {
    let directory = &context.config.audit.archive_dir;
    let to_write_error = |error: io::Error| {
        ServiceError::Conflict(format!(
            "cannot write an archive in {}: {error}; check `audit.archive_dir`",
            directory.display()
        ))
    };
    DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(to_write_error)?;
    remove_abandoned_drafts(directory).map_err(to_write_error)?;
    let mut draft = create_draft(directory).map_err(to_write_error)?;

    consumers::wait_for_consumers(consumer_context, Duration::from_secs(5)).await;
    let mut scanner = JournalScanner::start_scan(
        context,
        &ExportFilter::default(),
        consumers::get_min_cursor(consumer_context).await?.unwrap_or_default(),
    )
    .await?;
    let checkpoints = scanner.head_index.loaded_checkpoints.clone();
    let time = context.repository.now().to_timestamp();
    let filter = ExportFilter { until: Some(before), ..ExportFilter::default() };
    let mut writer = AuditFileWriter::new(
        &context.signer.key,
        AuditFileHeader { format: file::FORMAT_VERSION, archive: true, by: actor.into(), time, filter },
    );
    let mut heads = PartitionedHeads {
        selected: SpillFile::new()?,
        retained: SpillFile::new()?,
        previously_archived: SpillFile::new()?,
    };
    let mut response = ArchiveResponse::default();
    let mut batch = None;
    let mut hasher = Sha256::new();
    let mut write_bytes = |bytes: Vec<u8>| {
        hasher.update(&bytes);
        draft.write_all(&bytes).map_err(to_write_error)
    };
    while let Some(page) = scanner.next_page().await? {
        for journal in page {
            let Some(indexed) = &journal.verified_head else { continue };
            let is_eligible_task = is_eligible(context, &journal, before).await?;
            let is_selected = is_eligible_task && !indexed.is_in_feed;
            // A batch's journal remains in the store, and a copy of it follows its tasks in the file.
            if is_selected || batch == Some(journal.log) {
                writer.write_journal(journal.log, &lines::serialize_journal(&journal, &ExportFilter::default()));
            }
            if let (true, JournalOwner::Task(task)) = (is_selected, JournalOwner::from_log_id(journal.log)) {
                batch = task.get_batch_id().map(|batch| batch.to_log_id());
            }
            response.unread += u64::from(is_eligible_task && indexed.is_in_feed);
            match (is_selected, indexed.is_archived) {
                (true, _) => heads.selected.push_head(indexed.head)?,
                (false, true) => heads.previously_archived.push_head(indexed.head)?,
                (false, false) => heads.retained.push_head(indexed.head)?,
            }
        }
        write_bytes(writer.take_output())?;
    }
    write_bytes(writer.finish_file(AuditReport::default()))?;
    response.fault_count = scanner.report.fault_count;
    if heads.selected.count == 0 {
        return Ok(response);
    }

    let name = format!("turno-{}.jsonl", time.strftime("%Y%m%dT%H%M%S%.6fZ"));
    verify_and_persist(context, draft, &name).map_err(to_write_error)?;
    response.file = Some(directory.join(&name).display().to_string());
    let sha256 = Digest(hasher.finalize().into());
    MaintenanceEvent::Archived { file: name, sha256, task_count: heads.selected.count, before }
        .record_event(&context.repository, actor)
        .await?;
    while let Some(journal_heads) = heads.selected.read_chunk()? {
        response.tasks += remove_tasks(context, &journal_heads).await?;
    }
    // Keep the checkpoints if there is a violation, because they are its evidence.
    if response.fault_count == 0 {
        compact_checkpoints(context, heads, checkpoints).await?;
    }
    Ok(response)
}

async fn is_eligible(context: &AuditContext, journal: &ScannedJournal, before: Timestamp) -> Result<bool> {
    let JournalOwner::Task(id) = JournalOwner::from_log_id(journal.log) else { return Ok(false) };
    let has_ended = |task: &Task| task.is_quiescent() && task.get_end().is_some_and(|end| end.time < before.into());
    // A batch's `retry` may still be propagating to the task.
    Ok(Journal::<Task>::from_entries(journal.log, &journal.entries).is_ok_and(|task| has_ended(&task))
        && context.repository.get_batch_of_task(id).await?.is_none_or(|batch| batch.propagation.is_none()))
}

/// Verifies the draft, syncs it, and links it into `audit.archive_dir` as `name`.
fn verify_and_persist(context: &AuditContext, mut draft: File, name: &str) -> io::Result<()> {
    draft.rewind()?;
    if let Some(violation) = verify_file(BufReader::new(&draft), &context.signer.trusted_keys)?.faults.pop() {
        return Err(io::Error::other(format!("the written file failed verification: {}", violation.problem)));
    }
    let directory = &context.config.audit.archive_dir;
    let draft = name_draft(draft, directory)?;
    draft.path.persist_noclobber(directory.join(name))?;
    // Also sync the parent, because the directory itself may be new.
    directory.ancestors().take(2).try_for_each(|directory| File::open(directory)?.sync_all())
}

/// Returns the number of tasks removed. A task that received a reply or a retry after it was written is kept.
async fn remove_tasks(context: &AuditContext, journal_heads: &[JournalHead]) -> Result<u64> {
    context.signer.append_checkpoint(&context.repository, CheckpointKind::Archived, journal_heads).await?;
    let mut remaining_heads = journal_heads;
    let mut removed_count = 0;
    while !remaining_heads.is_empty() {
        let tasks = context.repository.load_page(&Vec::from_iter(remaining_heads.iter().map(|head| head.log))).await?;
        let journal_heads = remaining_heads.split_off(..tasks.len()).expect("a page is a prefix");
        removed_count += remove_unchanged(context, &tasks, journal_heads).await?;
    }
    Ok(removed_count)
}

async fn remove_unchanged(
    context: &AuditContext,
    tasks: &[store::Result<Journal<Task>>],
    journal_heads: &[JournalHead],
) -> Result<u64> {
    let unchanged = tasks
        .iter()
        .zip(journal_heads)
        .filter_map(|(task, head)| task.as_ref().ok().filter(|task| task.get_saved_count() == head.length));
    let removals = unchanged.map(|task| {
        let mut commit = task.build_archive_commit();
        let row = ArchivedRow { task: task.id, cost: task.cost, status: task.get_status() };
        commit.writes.extend(
            task.id.get_batch_id().map(|_| Write::Insert { index: keys::ARCHIVED.into(), member: row.encode() }),
        );
        commit.writes.extend(get_archival_writes(task));
        context.repository.commit(Arc::new(commit))
    });
    Ok(try_join_all(removals).await?.into_iter().filter(|outcome| *outcome == CommitOutcome::Applied).count() as u64)
}

/// Signs the remaining heads again and deletes the checkpoints in `old_numbers`, which bounds the chain's size.
async fn compact_checkpoints(context: &AuditContext, heads: PartitionedHeads, old_numbers: Range<u64>) -> Result<()> {
    for (mut spill_file, kind) in
        [(heads.retained, CheckpointKind::Periodic), (heads.previously_archived, CheckpointKind::Archived)]
    {
        while let Some(journal_heads) = spill_file.read_chunk()? {
            context.signer.append_checkpoint(&context.repository, kind, &journal_heads).await?;
        }
    }
    context.signer.append_checkpoint(&context.repository, CheckpointKind::Compacted(old_numbers.end), &[]).await?;
    for first in old_numbers.clone().step_by(CHUNK_SIZE) {
        let keys = (first..old_numbers.end).take(CHUNK_SIZE).map(keys::format_checkpoint_key);
        context.repository.apply_writes(keys.map(|key| Write::Set { key, value: None }).collect()).await?;
    }
    Ok(())
}

/// Journal heads in a temporary file. All writes precede the first read.
struct SpillFile {
    file: BufWriter<File>,
    count: u64,
    read_offset: u64,
}

impl SpillFile {
    fn new() -> Result<Self> {
        Ok(Self {
            file: BufWriter::new(create_spill_file().map_err(ServiceError::from_temp_file_error)?),
            count: 0,
            read_offset: 0,
        })
    }

    fn push_head(&mut self, head: JournalHead) -> Result<()> {
        self.count += 1;
        self.file.write_all(&head.to_bytes()).map_err(ServiceError::from_temp_file_error)
    }

    fn read_chunk(&mut self) -> Result<Option<Vec<JournalHead>>> {
        let mut bytes = Vec::new();
        self.file.seek(io::SeekFrom::Start(self.read_offset)).map_err(ServiceError::from_temp_file_error)?;
        let mut chunk = self.file.get_ref().take((CHUNK_SIZE * JournalHead::ENCODED_LENGTH) as u64);
        self.read_offset += chunk.read_to_end(&mut bytes).map_err(ServiceError::from_temp_file_error)? as u64;
        Ok(Some(JournalHead::parse_all(&bytes)).filter(|journal_heads| !journal_heads.is_empty()))
    }
}
