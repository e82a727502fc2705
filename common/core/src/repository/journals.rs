//! Loads journals, and saves them so that a lost acknowledgement can neither drop nor duplicate an event.

use super::{Backoff, Repository, RetryPolicy, pages};
use crate::journal::{Aggregate, Entry, Journal};
use crate::task::Task;
use std::sync::Arc;
use turno_store::{self as store, Commit, CommitOutcome, Guard, Store, StoreError, Write};
use turno_types::id::{LogId, TaskId};

impl Repository {
    /// Returns an empty journal if `log` does not exist.
    pub async fn load_journal<A: Aggregate>(&self, log: LogId) -> store::Result<Journal<A>> {
        self.load_journals(&[log]).await?.remove(0)
    }

    /// An unreadable journal is an error only at its own index. All journals are in memory at once, so for many tasks
    /// use [`Repository::load_page`] or [`Repository::page_tasks`].
    pub async fn load_journals<A: Aggregate>(&self, logs: &[LogId]) -> store::Result<Vec<store::Result<Journal<A>>>> {
        let stored_logs = self.read_logs_isolated(&pages::start_at_zero(logs), None).await?;
        Ok(self.fold_logs(logs, stored_logs).collect())
    }

    /// Returns the journals that exist and are readable. Errors are logged, so that one corrupt journal blocks no
    /// other.
    pub async fn load_readable_journals<A: Aggregate>(&self, logs: &[LogId]) -> store::Result<Vec<Journal<A>>> {
        Ok(pages::keep_readable(self.load_journals(logs).await?))
    }

    pub async fn load_tasks(&self, ids: impl IntoIterator<Item = TaskId>) -> store::Result<Vec<Journal<Task>>> {
        self.load_readable_journals(&ids.into_iter().map(TaskId::to_log_id).collect::<Vec<_>>()).await
    }

    /// Commits and returns the true outcome, even if an acknowledgement is lost. The commit's first guard must be the
    /// length of the log that its first write appends to.
    ///
    /// That guard makes a retry safe, because it rejects a second copy. If it fails on a retry, the entry at the
    /// commit's offset shows whether an earlier attempt was applied, because its salt is unique.
    pub async fn commit_append(&self, commit: Commit, retry_policy: RetryPolicy) -> store::Result<CommitOutcome> {
        let commit = Arc::new(commit);
        let mut may_be_applied = false;
        let mut backoff = Backoff::new(retry_policy);
        loop {
            let outcome = match (self.commit(commit.clone()).await, commit.writes.first()) {
                (Ok(CommitOutcome::GuardFailed(0)), Some(Write::Append { log, offset, entries })) if may_be_applied => {
                    self.store.read_logs(&[(*log, *offset)]).await.map(|stored_logs| {
                        if stored_logs.first().and_then(|log_entries| log_entries.first()) != entries.first() {
                            return CommitOutcome::GuardFailed(0);
                        }
                        self.handle_applied_commit(&commit);
                        CommitOutcome::Applied
                    })
                }
                (outcome, _) => outcome,
            };
            match outcome {
                Ok(outcome) => return Ok(outcome),
                Err(error) => backoff.wait_for_retry(error).await?,
            }
            may_be_applied = true;
        }
    }

    /// Saves a journal's new events, if its length is unchanged (guard 0) and `guards` pass (from index 1). After a
    /// failed guard, `journal` is stale and must be loaded again.
    pub async fn save_journal<A: Aggregate>(
        &self,
        journal: &mut Journal<A>,
        guards: Vec<Guard>,
        retry_policy: RetryPolicy,
    ) -> store::Result<CommitOutcome> {
        if journal.get_unsaved_entries().is_empty() {
            return Ok(CommitOutcome::Applied);
        }
        let mut pending = journal.prepare_commit();
        pending.commit.guards.extend(guards);
        let outcome = self.commit_append(pending.commit, retry_policy).await?;
        if outcome == CommitOutcome::Applied {
            journal.confirm_commit(pending.projection);
        }
        Ok(outcome)
    }

    /// Records the event that `decide` returns, reloading the journal and retrying after a concurrent append.
    pub async fn update_journal<A: Aggregate, E: From<StoreError>>(
        &self,
        mut journal: Journal<A>,
        actor: &str,
        decide: impl Fn(&Journal<A>) -> Result<Option<A::Event>, E>,
    ) -> Result<Journal<A>, E> {
        loop {
            let Some(event) = decide(&journal)? else { return Ok(journal) };
            journal.record_event(self.now(), actor, event)?;
            match self.save_journal(&mut journal, Vec::new(), RetryPolicy::Once).await? {
                CommitOutcome::Applied => return Ok(journal),
                CommitOutcome::GuardFailed(_) => journal = self.load_journal(journal.get_log_id()).await?,
            }
        }
    }
}

/// Replays the entries that were appended to `journal` since it was read.
pub async fn replay_new_entries<A: Aggregate>(store: &dyn Store, journal: &mut Journal<A>) -> store::Result<()> {
    let entries = store.read_logs(&[(journal.get_log_id(), journal.get_saved_count())]).await?;
    entries.iter().flatten().try_for_each(|entry| journal.replay_entry(&Entry::decode(entry)?))
}
