//! Sends each group of commits to `commit.lua`, with one call in flight.

use super::connection::RedisConnectionManager;
use super::encoding::encode_commits;
use super::script::{ScriptRunner, build_script};
use redis::Script;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tokio::sync::mpsc;
use turno_store::group_commit::{GroupWriter, Job};
use turno_store::{Commit, CommitOutcome};

static COMMIT_SCRIPT: LazyLock<Script> =
    LazyLock::new(|| build_script("#!lua", &[include_str!("meters.lua"), include_str!("commit.lua")]));

pub type CommitJob = Job<Arc<Commit>>;

pub struct RedisWriter {
    pub connection: Arc<RedisConnectionManager>,
    pub scripts: Arc<ScriptRunner>,
    pub job_receiver: mpsc::UnboundedReceiver<CommitJob>,
}

impl GroupWriter for RedisWriter {
    type Operation = Arc<Commit>;

    /// Small, because Redis serves no other client while a script runs.
    const MAX_GROUP_BYTES: usize = 1 << 20;

    fn estimate_size(commit: &Arc<Commit>) -> usize {
        commit.estimate_size()
    }

    async fn receive_job(&mut self) -> Option<CommitJob> {
        self.job_receiver.recv().await
    }

    fn try_receive_job(&mut self) -> Option<CommitJob> {
        self.job_receiver.try_recv().ok()
    }

    async fn write_group(&mut self, mut jobs: Vec<CommitJob>, byte_count: usize) -> usize {
        // Skip jobs whose callers have timed out, or a long stall would leave a backlog of them.
        jobs.retain(|(_, sender)| !sender.is_closed());
        let job_count = jobs.len();

        let keyspace = &self.connection.keyspace;
        let mut invocation = COMMIT_SCRIPT.key(keyspace.build_feed_key());
        invocation.key(&keyspace.build_dump_keys()).key(keyspace.build_meter_expiries_key());
        invocation.arg(encode_commits(keyspace, jobs.iter().map(|(commit, _)| &**commit), byte_count));
        let outcomes = match self.scripts.invoke_script::<Vec<i64>>(invocation).await {
            Ok(failed_guard_indexes) => failed_guard_indexes
                .into_iter()
                .map(|index| Ok(index.try_into().map_or(CommitOutcome::Applied, CommitOutcome::GuardFailed)))
                .collect(),
            Err(error) => vec![Err(error); job_count],
        };
        for ((_, sender), outcome) in jobs.into_iter().zip(outcomes) {
            _ = sender.send(outcome);
        }
        job_count
    }

    async fn sleep(duration: Duration) {
        tokio::time::sleep(duration).await;
    }
}
