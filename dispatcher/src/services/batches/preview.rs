//! Previews a batch and estimates its cost, without submitting it.

use super::BatchService;
use super::row_filter::RowFilter;
use super::skipped::MAX_INLINE_SKIPPED_ROWS;
use crate::auth::Caller;
use crate::files::import::Spool;
use crate::services::Result;
use crate::services::validation::resolve_agent;
use turno_config::AgentConfig;
use turno_types::api::{NewBatch, Preview};
use turno_types::money::{Usage, Usd};

const SAMPLE_PROMPT_COUNT: usize = 3;

impl BatchService {
    pub(super) async fn preview_batch(&self, caller: &Caller, new: &NewBatch, spool: Spool) -> Result<Preview> {
        let (name, agent) = resolve_agent(&self.config, new.agent.as_deref())?;
        let earlier = self.find_batch_by_rows_hash(&self.hash_rows(name, &spool)).await?;
        let mut preview = Preview {
            agent: name.into(),
            model: new.model.clone().unwrap_or_else(|| agent.model.clone()),
            columns: spool.columns.clone(),
            ..Preview::default()
        };
        if let Some(id) = earlier.filter(|_| !new.again && !new.dry_run)
            && caller.can_view(&self.repository.get_batch(id).await?.submitter)
        {
            preview.existing_batch = Some(id);
        }

        let filter = RowFilter::new(self, new, spool, earlier.is_some())?;
        let prompt_bytes = self.count_rows(filter, &mut preview).await?;
        self.redact_skipped_rows(caller, &mut preview.skipped_rows).await?;
        let estimate = self.estimate_cost(agent, &preview.model, preview.total, prompt_bytes);
        preview.estimate = estimate.map(|cost| if new.economy { cost.with_batch_discount() } else { cost });
        Ok(preview)
    }

    /// Fills in the counts and samples of `preview`, and returns the size of all its tasks' prompts in bytes.
    async fn count_rows(&self, mut filter: RowFilter, preview: &mut Preview) -> Result<u64> {
        let mut prompt_bytes = 0;
        loop {
            let mut candidates = filter.read_chunk(self).await?;
            if candidates.is_empty() {
                return Ok(prompt_bytes);
            }
            filter.find_earlier_tasks(self, &mut candidates).await?;
            for candidate in candidates {
                if let Some(skipped_row) = candidate.to_skipped_row() {
                    preview.skipped += 1;
                    if preview.skipped_rows.len() < MAX_INLINE_SKIPPED_ROWS {
                        preview.skipped_rows.push(skipped_row);
                    }
                    continue;
                }
                preview.total += 1;
                prompt_bytes += candidate.draft.prompt.len() as u64;
                if preview.prompts.len() < SAMPLE_PROMPT_COUNT {
                    preview.prompt_rows.extend(candidate.draft.source_row);
                    preview.prompts.push(candidate.draft.prompt);
                }
            }
        }
    }

    /// Assumes 4 turns per task (1 without tools), 200 output tokens and 300 result tokens per turn, 4 bytes per token,
    /// and prompt cache hits.
    fn estimate_cost(&self, agent: &AgentConfig, model: &str, task_count: u32, prompt_bytes: u64) -> Option<Usd> {
        let definitions = agent.tools.iter().filter_map(|name| self.config.tools.get(name)?.to_definition(name));
        let tool_bytes: usize = definitions.map(|tool| tool.description.len() + tool.input_schema.as_str().len()).sum();
        let shared_tokens = (agent.system.as_ref().map_or(0, String::len) + tool_bytes) as u64 / 4;
        let prompt_tokens = prompt_bytes / u64::from(task_count.max(1)) / 4;
        let turns = if agent.tools.is_empty() { 1 } else { u64::from(agent.max_turns.min(4)) };
        let price = self.config.get_price(model)?;
        let estimate_turn_cost = |turn_index: u64| {
            let (read, written) = if turn_index == 0 {
                (shared_tokens, prompt_tokens)
            } else {
                (shared_tokens + prompt_tokens + 500 * (turn_index - 1), 500)
            };
            let usage = Usage {
                input_tokens: 0,
                output_tokens: 200,
                cache_read_input_tokens: read,
                cache_creation_input_tokens: written,
            };
            price.compute_cost(&usage, 0).0
        };
        Some(Usd((0..turns).map(estimate_turn_cost).sum::<i64>().saturating_mul(task_count.into())))
    }
}
