//! Restores a backup into an empty store.
//!
//! That takes many commits. Until the last, the marker [`keys::RESTORE_PROGRESS`] stops every dispatcher from
//! scheduling and from accepting work, so nothing acts on a partial store. An interrupted restore leaves the marker,
//! and restoring the same file resumes it.

use super::BackupReader;
use super::BackupService;
use crate::audit::checkpoint::CheckpointKind;
use crate::audit::maintenance::MaintenanceEvent;
use crate::audit::signer::describe_verification_error;
use crate::audit::wire::RestoreResponse;
use crate::auth::Caller;
use crate::availability::{RESTORE_POLL_INTERVAL, RESTORE_UNFINISHED};
use crate::index_scans::merge_index_scans;
use crate::services::long_job::run_long_job;
use crate::services::{Permission, Result, ServiceError};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::sync::Arc;
use tokio::time::sleep;
use turno_core::cluster::{ClusterEvent, ClusterState};
use turno_core::journal::Journal;
use turno_core::keys::{self, TaskStatus};
use turno_core::planner::{build_call_start, policy};
use turno_core::repository::RetryPolicy;
use turno_core::task::event::Event;
use turno_core::task::{Call, Task};
use turno_core::wait_queue::WaitQueueKind;
use turno_store::{Commit, CommitOutcome, Guard, IndexRange, Write};
use turno_types::digest::Digest;
use turno_types::tool::Effect;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct RestoreProgress {
    sha256: Digest,
    /// Fences off an earlier attempt that is still going.
    attempt: u32,
    is_loaded: bool,
}

impl RestoreProgress {
    fn encode(self) -> bytes::Bytes {
        serde_json::to_vec(&self).expect("the struct has string keys").into()
    }
}

impl BackupService {
    pub async fn restore_backup(&self, caller: &Caller, file: File) -> Result<RestoreResponse> {
        caller.require_permission(Permission::Administer)?;
        let actor = caller.name.clone();
        let service = self.clone();
        run_long_job(&self.shutdown, async move || {
            service.restore_from_reader(BackupReader::from_file(file)?, &actor).await
        })
        .await
    }

    async fn restore_from_reader(&self, mut backup: BackupReader, actor: &str) -> Result<RestoreResponse> {
        let repository = &self.repository;
        let sha256 = backup.sha256;
        let taken_at = backup.taken_at.to_timestamp();
        let mut progress = self.begin_restore(sha256).await?;
        if !progress.is_loaded {
            progress = self.load_pages(&mut backup, progress).await?;
        }
        repository.reload_hash_key().await?;

        let pause = format!(
            "{actor} restored a backup taken at {taken_at:.0}. It does not know what happened since, so an open task may \
             repeat what it has already done. Check the open tasks against your systems, cancel those that were \
             handled, then run `turno resume --all`"
        );
        let pause_event =
            ClusterEvent::Paused { queue: WaitQueueKind::Pause.to_queue(""), detail: pause.clone(), key: None };
        repository
            .update_journal(repository.load_journal::<ClusterState>(keys::CLUSTER_LOG).await?, actor, |_| {
                Ok::<_, ServiceError>(Some(pause_event.clone()))
            })
            .await?;
        let (open, doubts) = self.flag_open_tasks(actor).await?;
        let problem = self
            .signer
            .load_chain_tip(repository)
            .await?
            .verification_error
            .map(|item| describe_verification_error("the backup's latest checkpoint", item));
        self.signer.append_checkpoint(repository, CheckpointKind::Restored, &[]).await?;
        MaintenanceEvent::Restored { sha256, taken_at }.record_event(repository, actor).await?;

        self.commit_with_marker_guard(
            Some(progress),
            vec![Write::Set { key: keys::RESTORE_PROGRESS.into(), value: None }],
        )
        .await?;
        self.availability.set_restoring(false);
        Ok(RestoreResponse { taken_at, open, doubts, pause, problem })
    }

    async fn begin_restore(&self, sha256: Digest) -> Result<RestoreProgress> {
        let earlier = self
            .repository
            .get_value(keys::RESTORE_PROGRESS.into())
            .await?
            .and_then(|text| serde_json::from_slice::<RestoreProgress>(&text).ok());
        let progress = match earlier {
            Some(earlier) if earlier.sha256 != sha256 => return Err(ServiceError::Conflict(RESTORE_UNFINISHED.into())),
            Some(earlier) => RestoreProgress { attempt: earlier.attempt.wrapping_add(1), ..earlier },
            None => {
                self.require_empty_store().await.map(|()| RestoreProgress { sha256, attempt: 0, is_loaded: false })?
            }
        };
        self.commit_with_marker_guard(
            earlier,
            vec![Write::Set { key: keys::RESTORE_PROGRESS.into(), value: Some(progress.encode()) }],
        )
        .await?;
        self.availability.set_restoring(true);
        // Waits until every dispatcher has polled the marker and stopped its jobs. Work may have been submitted before
        // the marker was set.
        sleep(RESTORE_POLL_INTERVAL * 3).await;
        if let (None, Err(error)) = (earlier, self.require_empty_store().await) {
            self.commit_with_marker_guard(
                Some(progress),
                vec![Write::Set { key: keys::RESTORE_PROGRESS.into(), value: None }],
            )
            .await?;
            return Err(error);
        }
        Ok(progress)
    }

    async fn require_empty_store(&self) -> Result<()> {
        let store = &self.repository.store;
        let has_work = !self.repository.get_counters(keys::TASKS).await?.is_empty()
            || !store
                .scan_indexes(
                    &[keys::BATCHES, keys::PENDING_BATCHES].map(|index| IndexRange::from_index(index).scan_first(1)),
                )
                .await?
                .concat()
                .is_empty();
        let has_history = self.repository.get_value(keys::LATEST_CHECKPOINT.into()).await?.is_some()
            || !store.read_logs(&[(keys::CLUSTER_LOG, 0), (keys::MAINTENANCE_LOG, 0)]).await?.concat().is_empty();
        if has_work || has_history {
            let remedy = "restore into a new `data_dir`, or in a cluster a new `namespace`";
            return Err(ServiceError::Conflict(format!("the store is not empty, so nothing was restored; {remedy}")));
        }
        Ok(())
    }

    async fn load_pages(&self, backup: &mut BackupReader, progress: RestoreProgress) -> Result<RestoreProgress> {
        // Counter writes are not idempotent, so they go in the last commit, which a second attempt does not repeat.
        let mut final_writes = Vec::new();
        let age = self.repository.now().duration_since(backup.taken_at);
        while let Some(mut writes) = backup.next_page()? {
            final_writes.extend(writes.extract_if(.., |write| matches!(write, Write::Add { .. })));
            writes.retain_mut(|write| match write {
                Write::Set { key, .. } => !keys::is_transient(key),
                Write::Insert { index, .. } => index != keys::WORKERS,
                Write::Charge(charge) => {
                    charge.ttl = charge.ttl.saturating_sub(age);
                    true
                }
                _ => true,
            });
            self.commit_with_marker_guard(Some(progress), writes).await?;
        }
        let loaded = RestoreProgress { is_loaded: true, ..progress };
        final_writes.push(Write::Set { key: keys::RESTORE_PROGRESS.into(), value: Some(loaded.encode()) });
        self.commit_with_marker_guard(Some(progress), final_writes).await.map(|()| loaded)
    }

    /// A proposed write may have run after the backup, so each requires a decision. Returns the number of open tasks
    /// and of their in-doubt calls.
    async fn flag_open_tasks(&self, actor: &str) -> Result<(u64, u64)> {
        let is_open =
            |name: &String| TaskStatus::parse_counter_name(name).is_some_and(|(_, status)| !status.state.is_final());
        let statuses = self.repository.get_counters(keys::TASKS).await?.into_keys().filter(is_open);
        let ranges: Vec<_> =
            statuses.map(|name| IndexRange::from_index(keys::format_counter_index(keys::TASKS, &name))).collect();
        let mut after = None;
        let mut open = 0;
        let mut doubts = 0;
        while let ids = merge_index_scans(&self.repository, &ranges, after, 256, false).await?
            && !ids.is_empty()
        {
            after = ids.last().copied();
            open += ids.len() as u64;
            let mut pages = self.repository.page_tasks(ids);
            while let Some(tasks) = pages.next_page().await? {
                let in_doubt_counts =
                    try_join_all(tasks.into_iter().map(|task| self.flag_unstarted_writes(task, actor))).await?;
                doubts += in_doubt_counts.into_iter().sum::<u64>();
            }
        }
        Ok((open, doubts))
    }

    async fn flag_unstarted_writes(&self, mut task: Journal<Task>, actor: &str) -> Result<u64> {
        let is_write = |call: &Call| {
            call.effect
                .or_else(|| Some(self.config.find_tool(None, &call.tool)?.effect))
                .is_some_and(|effect| effect != Effect::Read)
        };
        loop {
            if task.is_claimed() {
                task.record_event(self.repository.now(), actor, Event::LeaseExpired {})?;
            }
            let task_context = self.repository.load_task_context(&task).await?;
            let mut guards = Vec::new();
            let plan_context = task_context.to_plan_context(&self.repository, &self.config);
            let unstarted = task.iter_turn_calls().filter(|(_, call)| call.is_unstarted() && is_write(call));
            for call in Vec::from_iter(unstarted.map(|(index, _)| index)) {
                let mut start = policy::authorize_call(&task, call, &plan_context)
                    .ok()
                    .map(|permit| build_call_start(&permit, &plan_context));
                if let Some(key) =
                    start.as_ref().and_then(|start| start.once_hash.as_deref()).map(keys::format_once_key)
                {
                    match self.repository.get_value(key.clone()).await? {
                        Some(_) => start = None,
                        None => guards.push(Guard::Value { key, expected: None }),
                    }
                }
                task.record_event(plan_context.now, actor, Event::Restored { call, start: start.map(Box::new) })?;
            }
            match self.repository.save_journal(&mut task, guards, RetryPolicy::Once).await? {
                CommitOutcome::Applied => {
                    return Ok(task
                        .iter_open_reviews()
                        .filter(|(_, review)| review.get_approval_request().is_none())
                        .count() as u64);
                }
                CommitOutcome::GuardFailed(_) => task = self.repository.load_journal(task.get_log_id()).await?,
            }
        }
    }

    async fn commit_with_marker_guard(&self, progress: Option<RestoreProgress>, writes: Vec<Write>) -> Result<()> {
        let guards =
            vec![Guard::Value { key: keys::RESTORE_PROGRESS.into(), expected: progress.map(RestoreProgress::encode) }];
        match self.repository.commit(Arc::new(Commit { guards, writes })).await? {
            CommitOutcome::Applied => Ok(()),
            CommitOutcome::GuardFailed(_) => Err(ServiceError::Conflict("another restore has taken over".into())),
        }
    }
}
