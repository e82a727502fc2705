//! The entries of a webhook's outbox, and their request bodies.

use crate::consumers::ConsumerContext;
use crate::consumers::to_escaped_json;
use crate::review_view::list_open_task_reviews;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use turno_config::WebhookEvent;
use turno_core::batch::Batch;
use turno_core::journal::{ChangeRecord, Journal};
use turno_core::keys;
use turno_core::task::Task;
use turno_store as store;
use turno_types::api::{self, ReviewKind};
use turno_types::id::{JournalOwner, LogId, ReviewId};
use turno_types::json::Json;
use turno_types::time::Time;

/// Refers to a journal and copies nothing from it, so that erasing the journal leaves no content in the outbox.
#[derive(Serialize, Deserialize)]
pub struct OutboxEntry {
    log: LogId,
    /// For a task, the `seq` of the event that opened the review, or of the last event of the commit that ended it. For
    /// a batch, the number of times that its tasks were reopened.
    number: u32,
    #[serde(rename = "is_request")]
    is_review: bool,
    /// When the change was read from the feed.
    #[serde(rename = "time")]
    pub created_at: Time,
}

#[derive(Serialize)]
struct WebhookBody {
    r#type: String,
    timestamp: jiff::Timestamp,
    data: Json,
}

impl OutboxEntry {
    pub async fn collect_for_tasks(
        context: &ConsumerContext,
        records: &[ChangeRecord],
        subscribed_events: &[WebhookEvent],
    ) -> store::Result<Vec<Self>> {
        let mut entries = Vec::new();
        let time = context.repository.now();
        for &ChangeRecord { log, from, to, flags, .. } in records {
            if flags.has_opened_review
                && let Some(task) = load_task_before_seq(context, log, to).await?
            {
                let to_event =
                    |kind| if kind == ReviewKind::Doubt { WebhookEvent::Doubt } else { WebhookEvent::Approval };
                let new_reviews = task.iter_open_reviews().filter(|(_, review)| {
                    review.seq >= from && subscribed_events.contains(&to_event(review.get_kind()))
                });
                entries.extend(new_reviews.map(|(_, review)| Self {
                    log,
                    number: review.seq,
                    is_review: true,
                    created_at: time,
                }));
            }
            if flags.has_ended_task && subscribed_events.contains(&WebhookEvent::Task) {
                entries.push(Self { log, number: to - 1, is_review: false, created_at: time });
            }
        }
        Ok(entries)
    }

    /// Returns an entry for each batch that `records` could have finished and that is finished now.
    pub async fn collect_for_batches(context: &ConsumerContext, records: &[ChangeRecord]) -> store::Result<Vec<Self>> {
        let batch_ids = records.iter().filter_map(|record| match JournalOwner::from_log_id(record.log) {
            JournalOwner::Task(task) if record.flags.has_ended_task => task.get_batch_id(),
            JournalOwner::Batch(batch) => Some(batch),
            _ => None,
        });
        let mut entries = Vec::new();
        for log in batch_ids.map(|batch| batch.to_log_id()).collect::<BTreeSet<_>>() {
            let build_entry =
                |(_, number)| Self { log, number, is_review: false, created_at: context.repository.now() };
            entries.extend(load_finished_batch(context, log).await?.map(build_entry));
        }
        Ok(entries)
    }

    pub fn get_owner(&self) -> JournalOwner {
        JournalOwner::from_log_id(self.log)
    }

    /// Returns the `webhook-id`, which is the same on every attempt.
    pub fn format_id(&self) -> String {
        match self.get_owner() {
            JournalOwner::Task(task) if self.is_review => ReviewId { task, seq: self.number }.to_string(),
            owner => format!("{owner}_finished_{}", self.number),
        }
    }

    /// Returns `None` if there is nothing to send.
    pub async fn build_body(&self, context: &ConsumerContext) -> store::Result<Option<String>> {
        if self.is_from_dry_run(context).await? {
            return Ok(None);
        }
        let body = match self.get_owner() {
            JournalOwner::Task(_) => match load_task_before_seq(context, self.log, self.number + 1).await? {
                Some(task) if self.is_review => {
                    list_open_task_reviews(&context.config, &context.repository, &task, |seq| seq == self.number)
                        .await?
                        .pop()
                        .map(|review| WebhookBody {
                            r#type: format!("{}.opened", review.kind),
                            timestamp: review.created_at,
                            data: Json::from_value(&review),
                        })
                }
                Some(task) => task.get_end().map(|end| WebhookBody {
                    r#type: "task.finished".into(),
                    timestamp: end.time.to_timestamp(),
                    data: Json::from_value(&task.to_view(None)),
                }),
                None => None,
            },
            _ => load_finished_batch(context, self.log).await?.filter(|(_, number)| *number == self.number).map(
                |(batch, _)| WebhookBody {
                    r#type: "batch.finished".into(),
                    timestamp: self.created_at.to_timestamp(),
                    data: Json::from_value(&batch),
                },
            ),
        };
        Ok(body.as_ref().map(to_escaped_json))
    }

    /// A receiver may answer customers, so a dry run sends no webhook.
    async fn is_from_dry_run(&self, context: &ConsumerContext) -> store::Result<bool> {
        let batch_id = match self.get_owner() {
            JournalOwner::Task(task_id) => task_id.get_batch_id(),
            JournalOwner::Batch(batch_id) => Some(batch_id),
            JournalOwner::Cluster(_) => None,
        };
        let Some(batch_id) = batch_id else { return Ok(false) };
        Ok(context.repository.get_batch(batch_id).await?.spec.dry_run)
    }
}

/// Returns the state of the task before event `seq`, or `None` if its journal is deleted or unreadable.
async fn load_task_before_seq(context: &ConsumerContext, log: LogId, seq: u32) -> store::Result<Option<Journal<Task>>> {
    let entries = context.repository.read_log_page(&[(log, 0)]).await?.remove(0).unwrap_or_default();
    Ok(entries.get(..seq as usize).and_then(|entries| Journal::from_entries(log, entries).ok()))
}

/// Returns the batch if it is finished, with the number of times that its tasks were reopened.
async fn load_finished_batch(context: &ConsumerContext, log: LogId) -> store::Result<Option<(api::Batch, u32)>> {
    let batch = context.repository.load_readable_journals::<Batch>(&[log]).await?.pop();
    let Some(batch) = batch.filter(|batch| batch.is_open && batch.propagation.is_none()) else { return Ok(None) };
    let counters = context.repository.get_counters(keys::format_batch_group(batch.id)).await?;
    let view = batch.to_view(&counters);
    let reopen_count = counters.get(keys::REOPENED).copied().unwrap_or_default();
    let is_finished = view.counts.iter().all(|(state, count)| state.is_final() || *count == 0);
    Ok(is_finished.then_some((view, reopen_count as u32)))
}
