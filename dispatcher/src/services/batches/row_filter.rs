//! Decides which rows of a submission become tasks. A submission and its preview share this, so they agree.

use super::BatchService;
use crate::blocking::run_blocking;
use crate::files::export::list_answer_properties;
use crate::files::import::{ImportError, Spool, TaskDraft, compute_row_identity};
use crate::services::Result;
use crate::services::lookup::hash_task_key;
use crate::services::validation::resolve_agent;
use std::collections::BTreeMap;
use turno_config::{AgentConfig, Config};
use turno_core::keys;
use turno_types::api::{NewBatch, SkippedRow};
use turno_types::digest::Digest;
use turno_types::id::TaskId;
use turno_types::tool::Effect;

const CHUNK_ROW_COUNT: usize = 500;

/// A row, with what is known about earlier copies of it.
pub struct CandidateRow {
    pub draft: TaskDraft,
    /// The keyed hash of the agent and the row's content. `None` where rows are not deduplicated.
    pub identity: Option<String>,
    /// The task that owns the row's key.
    pub key_owner: Option<TaskId>,
    /// The latest task with the row's identity.
    pub identical_task: Option<TaskId>,
}

impl CandidateRow {
    /// Returns `None` if the row becomes a task.
    pub fn to_skipped_row(&self) -> Option<SkippedRow> {
        let task = self.key_owner.or(self.identical_task);
        let duplicate_of_row = self.draft.duplicate_of_row;
        let row = self.draft.source_row.unwrap_or_default();
        (task.is_some() || duplicate_of_row.is_some()).then_some(SkippedRow { row, task, duplicate_of_row })
    }
}

pub struct RowFilter {
    /// `None` only while a blocking thread reads it.
    spool: Option<Spool>,
    agent_name: String,
    answer_properties: Vec<String>,
    /// Whether rows have an identity: they come from a file, and the agent can write.
    pub has_identities: bool,
    again: bool,
    checks_store: bool,
    /// The row number at which each identity first occurs in the file.
    first_rows: BTreeMap<[u8; 16], u32>,
}

impl RowFilter {
    /// `is_repeated_submission` says that exactly these rows made an earlier batch.
    pub fn new(service: &BatchService, new: &NewBatch, spool: Spool, is_repeated_submission: bool) -> Result<Self> {
        let (agent_name, agent) = resolve_agent(&service.config, new.agent.as_deref())?;
        Ok(Self {
            agent_name: agent_name.into(),
            answer_properties: list_answer_properties(agent.output_schema.as_ref().map(|schema| schema.get_source())),
            has_identities: spool.is_file && can_write(&service.config, agent),
            again: new.again,
            // A dry run of a whole earlier file is a comparison, so it runs the rows that a real run would skip.
            checks_store: !(new.dry_run && is_repeated_submission),
            first_rows: BTreeMap::new(),
            spool: Some(spool),
        })
    }

    /// Returns the next rows, or none at the end. Call [`Self::find_earlier_tasks`] on them.
    pub async fn read_chunk(&mut self, service: &BatchService) -> Result<Vec<CandidateRow>> {
        let Some(mut spool) = self.spool.take() else { return Ok(Vec::new()) };
        let answer_properties = self.has_identities.then(|| self.answer_properties.clone());
        let read = run_blocking(move || {
            let compute_digest = |draft: &TaskDraft| Some(compute_row_identity(draft, answer_properties.as_ref()?));
            let drafts = spool.next_chunk(CHUNK_ROW_COUNT).map_err(ImportError::Io)?;
            let rows: Vec<_> = drafts.into_iter().map(|draft| (compute_digest(&draft), draft)).collect();
            Ok::<_, ImportError>((spool, rows))
        });
        let (spool, rows) = read.await??;
        self.spool = Some(spool);
        Ok(rows.into_iter().map(|(digest, draft)| self.build_candidate(service, digest, draft)).collect())
    }

    fn build_candidate(
        &mut self,
        service: &BatchService,
        digest: Option<Digest>,
        mut draft: TaskDraft,
    ) -> CandidateRow {
        if let (Some(digest), Some(row), false) = (digest, draft.source_row, self.again) {
            let first_row = *self.first_rows.entry(digest.get_prefix()).or_insert(row);
            draft.duplicate_of_row = draft.duplicate_of_row.or((first_row != row).then_some(first_row));
        }
        let identity = digest
            .map(|digest| service.repository.hasher.hash_parts(&["row", &self.agent_name, &digest.to_short_hex()]));
        CandidateRow { draft, identity, key_owner: None, identical_task: None }
    }

    /// Sets `key_owner` and `identical_task` from the store.
    pub async fn find_earlier_tasks(&self, service: &BatchService, candidates: &mut [CandidateRow]) -> Result<()> {
        if !self.checks_store {
            return Ok(());
        }
        let store = &service.repository.store;
        let keys = candidates.iter().filter_map(|candidate| candidate.draft.key.as_ref());
        let store_keys: Vec<_> =
            keys.map(|key| keys::format_task_key(&hash_task_key(&service.repository, &self.agent_name, key))).collect();
        let keyed_candidates = candidates.iter_mut().filter(|candidate| candidate.draft.key.is_some());
        for (candidate, value) in keyed_candidates.zip(store.get_values(&store_keys).await?) {
            candidate.key_owner = value.and_then(|value| keys::parse_owner(&value));
        }
        if self.has_identities && !self.again {
            let identities = candidates.iter().filter_map(|candidate| candidate.identity.as_deref());
            let groups: Vec<_> = identities.map(keys::format_row_group).collect();
            for (candidate, counters) in candidates.iter_mut().zip(store.get_counters(&groups).await?) {
                candidate.identical_task = counters.keys().filter_map(|task_id| task_id.parse().ok()).max();
            }
        }
        Ok(())
    }
}

/// The tools behind a `SERVER/*` entry are not known until the server lists them, so they count as writes.
fn can_write(config: &Config, agent: &AgentConfig) -> bool {
    agent.tools.iter().any(|name| config.tools.get(name).is_none_or(|tool| tool.effect != Effect::Read))
}
