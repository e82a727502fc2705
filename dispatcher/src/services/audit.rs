//! Exports and verifies the audit log, and erases or archives tasks.

use super::long_job::EXPORT_LIMIT;
use super::long_job::run_long_job;
use super::lookup::load_authorized_task;
use super::validation::validate_text;
use super::{ByteStream, Permission, Result, ServiceError};
use crate::audit::AuditContext;
use crate::audit::draft::remove_abandoned_drafts;
use crate::audit::file::{self, AuditFileWriter};
use crate::audit::scanner::{ERASED_EVENT_KIND, JournalScanner};
use crate::audit::signer::CheckpointConsumer;
use crate::audit::wire::{
    ArchiveRequest, ArchiveResponse, AuditFileHeader, AuditKeyResponse, AuditReport, EraseRequest, EraseResponse,
    ExportFilter,
};
use crate::audit::{archive, lines};
use crate::auth::Caller;
use crate::availability::Availability;
use crate::consumers;
use crate::consumers::ConsumerContext;
use futures_util::future::try_join_all;
use futures_util::stream::{self, StreamExt};
use std::sync::Arc;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use turno_core::journal::{Entry, Journal};
use turno_core::repository::RetryPolicy;
use turno_core::task::Task;
use turno_core::task::event::Event;
use turno_store::CommitOutcome;
use turno_types::id::TaskId;

const MAX_ERASED_TASKS: usize = 1000;

#[derive(Clone)]
pub struct AuditService {
    pub(crate) context: AuditContext,
    pub(crate) availability: Arc<Availability>,
    pub(crate) consumers: Arc<ConsumerContext>,
    pub(crate) shutdown: CancellationToken,
}

impl AuditService {
    pub fn get_audit_key(&self, caller: &Caller) -> Result<AuditKeyResponse> {
        caller
            .require_permission(Permission::ViewAll)
            .map(|()| AuditKeyResponse { public_key: self.context.signer.key.get_public_key().to_string() })
    }

    /// Each journal is verified against its checkpoints before its lines are signed, and the file lists any violation.
    pub fn export_audit_log(&self, caller: &Caller, filter: ExportFilter) -> Result<ByteStream> {
        caller.require_permission(Permission::ViewAll)?;
        let permit = EXPORT_LIMIT.try_acquire_permit()?;
        let by = caller.name.clone();
        let time = self.context.repository.now().to_timestamp();
        let header = AuditFileHeader { format: file::FORMAT_VERSION, archive: false, by, time, filter: filter.clone() };
        let (sender, mut chunks) = mpsc::channel(4);
        let service = self.clone();
        let error_sender = sender.clone();
        let shutdown = self.shutdown.clone();
        let write = async move || {
            let mut writer = AuditFileWriter::new(&service.context.signer.key, header);
            let mut scanner = service.start_scan(&filter).await?;
            while let Some(page) = scanner.next_page().await? {
                page.iter()
                    .for_each(|journal| writer.write_journal(journal.log, &lines::serialize_journal(journal, &filter)));
                if sender.send(Ok(writer.take_output().into())).await.is_err() {
                    return Ok(());
                }
            }
            _ = sender.send(Ok(writer.finish_file(scanner.report).into())).await;
            Ok(())
        };
        tokio::spawn(async move {
            let _permit = permit;
            if let Err(error) = run_long_job(&shutdown, write).await {
                tracing::warn!("an export was interrupted: {error}");
                _ = error_sender.send(Err(error)).await;
            }
        });
        Ok(stream::poll_fn(move |context| chunks.poll_recv(context)).boxed())
    }

    pub async fn verify_audit_log(&self, caller: &Caller) -> Result<AuditReport> {
        caller.require_permission(Permission::ViewAll)?;
        let service = self.clone();
        run_long_job(&self.shutdown, async move || {
            let mut scanner = service.start_scan(&ExportFilter::default()).await?;
            while scanner.next_page().await?.is_some() {}
            Ok(scanner.report)
        })
        .await
    }

    pub async fn archive_tasks(
        &self,
        caller: &Caller,
        ArchiveRequest { before }: ArchiveRequest,
    ) -> Result<ArchiveResponse> {
        caller.require_permission(Permission::Administer)?;
        self.availability.require_not_restoring()?;
        let by = caller.name.clone();
        let service = self.clone();
        run_long_job(&self.shutdown, async move || {
            archive::archive_tasks(&service.context, &service.consumers, &by, before).await
        })
        .await
    }

    /// Nothing is erased unless every task can be. Erasing a task again succeeds, and purges the store's files again.
    pub async fn erase_tasks(
        &self,
        caller: &Caller,
        EraseRequest { tasks, reason }: EraseRequest,
    ) -> Result<EraseResponse> {
        caller.require_permission(Permission::Administer)?;
        self.availability.require_not_restoring()?;
        if tasks.len() > MAX_ERASED_TASKS {
            return Err(ServiceError::TooLarge(format!(
                "{} tasks are more than the limit of {MAX_ERASED_TASKS}",
                tasks.len()
            )));
        }
        let reason = validate_text("reason", reason)?;
        for id in &tasks {
            build_erased_event(
                &*load_authorized_task(&self.context.repository, caller, Permission::Control, *id).await?,
                &reason,
            )?;
        }
        for chunk in tasks.chunks(64) {
            try_join_all(chunk.iter().map(|id| self.erase_task(&caller.name, *id, &reason))).await?;
        }
        let problem = self.context.repository.store.purge_deleted_data().await.err().map(|error| {
            format!("the text is gone from the store, but its files may hold it until they are next rewritten: {error}")
        });
        let draft_problem = self.remove_archive_drafts().err();
        Ok(EraseResponse { tasks, problem: problem.or(draft_problem.map(|error| error.to_string())) })
    }

    /// An interrupted archive's draft has the text of tasks that are still in the store.
    pub fn remove_archive_drafts(&self) -> Result<()> {
        let directory = &self.context.config.audit.archive_dir;
        remove_abandoned_drafts(directory).map_err(|error| {
            let directory = directory.display();
            ServiceError::Internal(format!(
                "cannot delete the `.draft-*` files in {directory}, which hold customer text: {error}"
            ))
        })
    }

    async fn erase_task(&self, by: &str, id: TaskId, reason: &Option<String>) -> Result<()> {
        loop {
            let entries = self.context.repository.store.read_logs(&[(id.to_log_id(), 0)]).await?.concat();
            let is_erased = |entry: Entry| entry.body.is_none() || entry.kind == ERASED_EVENT_KIND;
            if entries.iter().all(|bytes| Entry::decode(bytes).is_ok_and(is_erased)) {
                return Ok(());
            }
            let mut task = Journal::<Task>::from_entries(id.to_log_id(), &entries)?;
            task.record_event(self.context.repository.now(), by, build_erased_event(&task, reason)?)?;
            if self
                .context
                .repository
                .commit_append(task.build_erase_commit(&entries, ERASED_EVENT_KIND)?, RetryPolicy::Once)
                .await?
                == CommitOutcome::Applied
            {
                return Ok(());
            }
        }
    }

    async fn start_scan(&self, filter: &ExportFilter) -> Result<JournalScanner<'_>> {
        self.availability.require_not_restoring()?;
        Ok(JournalScanner::start_scan(
            &self.context,
            filter,
            consumers::load_cursor(&self.context.repository, CheckpointConsumer::NAME).await?,
        )
        .await?)
    }
}

fn build_erased_event(task: &Task, reason: &Option<String>) -> Result<Event> {
    let tombstone = task.to_tombstone().ok_or_else(|| {
        let remedy = match task.iter_open_reviews().next() {
            Some((_, review)) if task.has_in_doubt_call() => {
                format!("resolve its doubt {}", task.get_review_id(review))
            }
            _ if task.has_ended() => "wait for its worker to release the claim".into(),
            _ => "wait for it to finish, or cancel it".into(),
        };
        ServiceError::Conflict(format!("{} is {}, and cannot be erased yet; {remedy}", task.id, task.get_state()))
    })?;
    Ok(Event::Erased { reason: reason.clone(), tombstone: Box::new(tombstone) })
}
