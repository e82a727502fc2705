//! Limits tool calls to half of the process's file descriptors.
//!
//! Calls in flight get 3/8 of `RLIMIT_NOFILE` and idle HTTP connections get 1/8. The other half is for the model, the
//! HTTP server and the store.

use super::call::with_immediate_retry;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use turno_config::{Action, Config, ToolConfig};
use turno_types::tool::{Effect, ToolError, ToolErrorKind};

/// The limit is clamped to this range, so that each semaphore fits one command and an unlimited process has a number.
const MIN_LIMIT: u64 = 128;
const MAX_LIMIT: u64 = 1 << 24;

/// The pipes and process handles of a command and its watchdog, with those that spawning opens briefly.
const DESCRIPTORS_PER_COMMAND: u32 = 8;
/// The database, its journal or WAL, and its shared memory.
const DESCRIPTORS_PER_SQL_CALL: u32 = 3;

pub struct DescriptorBudget {
    limit: usize,
    all_calls: Arc<Semaphore>,
    /// A third of `all_calls`. A task runs many reads at once, and a write queued behind them would miss its send deadline.
    all_reads: Arc<Semaphore>,
    /// Three quarters of `all_reads` for each tool, so that a slow tool cannot block the reads of the others.
    reads_by_tool: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl DescriptorBudget {
    pub fn from_process_limit() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(MAX_LIMIT).clamp(MIN_LIMIT, MAX_LIMIT) as usize;
        Self {
            limit,
            all_calls: Semaphore::new(limit * 3 / 8).into(),
            all_reads: Semaphore::new(limit / 8).into(),
            reads_by_tool: Mutex::default(),
        }
    }

    /// The idle share divided by the most connection pools that `config` can need.
    pub fn get_max_idle_connections_per_host(&self, config: &Config) -> usize {
        let count_pools = |tool: &ToolConfig| match &tool.action {
            Action::Http(http) => 1 + usize::from(http.oauth.is_some()),
            _ => 0,
        };
        let pool_count = config.tools.values().map(count_pools).sum::<usize>() + config.mcp.len();
        (self.limit / 8 / pool_count.max(1)).max(1)
    }

    /// Waits up to `timeout` for the descriptors of one call. Dropping the permits releases them.
    pub async fn acquire_permits(
        &self,
        name: &str,
        tool: &ToolConfig,
        timeout: Duration,
    ) -> Result<Vec<OwnedSemaphorePermit>, ToolError> {
        let descriptor_count = match tool.action {
            Action::Calculator => return Ok(Vec::new()),
            Action::Command(_) => DESCRIPTORS_PER_COMMAND,
            Action::Sql(_) => DESCRIPTORS_PER_SQL_CALL,
            Action::Http(_) | Action::Email(_) | Action::Mcp(_) | Action::Note(_) | Action::Custom { .. } => 1,
        };
        let read_semaphores =
            (tool.effect == Effect::Read).then(|| [self.get_read_semaphore(name), self.all_reads.clone()]);
        let acquire_all = async {
            let mut permits = Vec::new();
            for semaphore in read_semaphores.into_iter().flatten().chain([self.all_calls.clone()]) {
                permits.push(semaphore.acquire_many_owned(descriptor_count).await.expect("it is never closed"));
            }
            permits
        };
        tokio::time::timeout(timeout, acquire_all).await.map_err(|_| {
            let limit = self.limit;
            with_immediate_retry(ToolErrorKind::NotSent.with_message(format!(
                "request not sent: no file descriptor was free within {timeout:?} (limit {limit}); raise `ulimit -n`"
            )))
        })
    }

    fn get_read_semaphore(&self, name: &str) -> Arc<Semaphore> {
        let create_semaphore = || Semaphore::new(self.limit / 8 * 3 / 4).into();
        self.reads_by_tool.lock().entry(name.into()).or_insert_with(create_semaphore).clone()
    }
}
