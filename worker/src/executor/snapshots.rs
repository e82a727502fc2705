//! Builds, stores and caches the snapshot of each agent's current configuration and tools.

use crate::providers::build_request_template;
use crate::tools::{ListToolsError, ToolExecutor};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use turno_config::Config;
use turno_core::repository::{Repository, TaskContext};
use turno_core::task::Task;
use turno_core::task::snapshot::AgentSnapshot;
use turno_store::StoreError;
use turno_types::digest::Digest;
use turno_types::json::Json;

/// Snapshots expire because an MCP server's tools can change while the worker runs.
const SNAPSHOT_TTL: Duration = Duration::from_secs(60);
const ERROR_TTL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error(transparent)]
    ListTools(#[from] ListToolsError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

type SnapshotResult = Result<Digest, Arc<SnapshotError>>;

/// The expiry time and the result. Locked during a build, so that concurrent tasks build the snapshot only once.
type CacheEntry = tokio::sync::Mutex<Option<(Instant, SnapshotResult)>>;

pub struct SnapshotCache {
    config: Arc<Config>,
    repository: Arc<Repository>,
    tools: Arc<dyn ToolExecutor>,
    /// By agent and model override or, for a manual call, by agent and tool.
    entries: Mutex<BTreeMap<(String, String), Arc<CacheEntry>>>,
}

impl SnapshotCache {
    pub fn new(config: Arc<Config>, repository: Arc<Repository>, tools: Arc<dyn ToolExecutor>) -> Self {
        Self { config, repository, tools, entries: Mutex::default() }
    }

    pub async fn get_snapshot_digest(&self, task: &Task, task_context: &TaskContext) -> SnapshotResult {
        let model = task_context.batch.as_ref().and_then(|batch| batch.spec.model.as_deref());
        let variant = task.submission.manual_call.as_ref().map_or(model.unwrap_or_default(), |manual| &manual.tool);
        let entry = self.entries.lock().entry((task.submission.agent.clone(), variant.into())).or_default().clone();
        let mut entry = entry.lock().await;
        if let Some((_, result)) = entry.as_ref().filter(|(expires_at, _)| *expires_at > Instant::now()) {
            return result.clone();
        }
        let result = self.build_snapshot(task, model).await.map_err(Arc::new);
        let ttl = if result.is_ok() { SNAPSHOT_TTL } else { ERROR_TTL };
        *entry = Some((Instant::now() + ttl, result.clone()));
        result
    }

    async fn build_snapshot(&self, task: &Task, model: Option<&str>) -> Result<Digest, SnapshotError> {
        let agent = self.config.agents.get(&task.submission.agent);
        let tool_names = match &task.submission.manual_call {
            Some(manual) => vec![manual.tool.to_string()],
            None => agent.map(|agent| agent.tools.clone()).unwrap_or_default(),
        };
        let tools = self.tools.list_definitions(&tool_names).await?;
        let model = model.or(agent.map(|agent| agent.model.as_str())).unwrap_or_default();
        let snapshot = AgentSnapshot {
            model: model.into(),
            request_template: agent.map_or_else(Json::default, |agent| build_request_template(agent, model, &tools)),
            tools: tools.into_iter().map(|tool| (tool.name, tool.input_schema.into())).collect(),
            output_schema: agent.and_then(|agent| Some(agent.output_schema.as_ref()?.get_source().clone().into())),
        };
        Ok(self.repository.save_snapshot(&snapshot).await?)
    }
}
