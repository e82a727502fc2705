//! Notifies a receiver of approvals, in-doubt writes, and finished tasks and batches.
//!
//! Reading the feed only fills the webhook's outbox, an index in the store that is ordered by due time. A failed
//! delivery is rescheduled alone, so it neither blocks other deliveries nor causes them to be resent.

mod outbox;
mod post;

use super::progress::record_error;
use super::{ConsumerError, FeedConsumer};
use crate::consumers::ConsumerContext;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use outbox::OutboxEntry;
use post::WebhookClient;
use std::convert::Infallible;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use turno_config::{Config, ConfigError, WebhookEvent};
use turno_core::journal::ChangeRecord;
use turno_store::{self as store, IndexRange, Write};
use turno_types::time::Time;

const MAX_CONCURRENT_DELIVERIES: usize = 8;
/// The outcomes of this many deliveries are recorded in one commit.
const DELIVERIES_PER_COMMIT: usize = 64;
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);
const MAX_RETRY_AGE: Duration = Duration::from_hours(72);

pub struct WebhookConsumer {
    /// The name of the consumer's cursor and of its outbox index.
    name: String,
    events: Vec<WebhookEvent>,
    client: WebhookClient,
    entry_added: Notify,
}

impl WebhookConsumer {
    pub fn build_all(config: &Config) -> Result<Vec<Self>, ConfigError> {
        let consumers = config.webhooks.iter().map(|(name, webhook)| {
            let client =
                WebhookClient::new(webhook).map_err(|error| ConfigError(format!("the webhook {name}: {error}")))?;
            Ok(Self {
                name: turno_core::keys::format_webhook_index(name),
                events: webhook.events.clone(),
                client,
                entry_added: Notify::new(),
            })
        });
        consumers.collect()
    }

    fn build_insert(&self, entry: &OutboxEntry, due_at: Time) -> Write {
        let member =
            postcard::to_extend(entry, due_at.0.to_be_bytes().to_vec()).expect("writing to a vector cannot fail");
        Write::Insert { index: self.name.clone(), member }
    }

    async fn list_due_members(&self, context: &ConsumerContext, limit: usize) -> store::Result<Vec<Bytes>> {
        context
            .repository
            .scan_index(
                IndexRange::from_index(&self.name)
                    .end_before(&context.repository.now().0.to_be_bytes())
                    .scan_first(limit),
            )
            .await
    }

    /// Returns the entry and the error message if the delivery failed.
    async fn deliver_member(&self, context: &ConsumerContext, member: Bytes) -> Option<(OutboxEntry, String)> {
        let (_, entry) = parse_member(&member)?;
        let outcome = match entry.build_body(context).await.transpose()? {
            Ok(body) => self.client.post_event(&entry.format_id(), body).await.map_err(|error| error.to_string()),
            Err(error) => Err(error.to_string()),
        };
        Some((entry, outcome.err()?))
    }
}

/// Parses a member of the outbox index into its due time and its entry.
fn parse_member(member: &[u8]) -> Option<(Time, OutboxEntry)> {
    let (due_at, entry) = member.split_first_chunk()?;
    Some((Time(i64::from_be_bytes(*due_at)), postcard::from_bytes(entry).ok()?))
}

#[async_trait]
impl FeedConsumer for WebhookConsumer {
    fn get_name(&self) -> &str {
        &self.name
    }

    async fn process_changes(&self, context: &ConsumerContext, records: &[ChangeRecord]) -> Result<(), ConsumerError> {
        let mut entries = OutboxEntry::collect_for_tasks(context, records, &self.events).await?;
        let mut writes = Vec::new();
        if self.events.contains(&WebhookEvent::Batch) {
            // The feed may still report a batch's tasks ending after its counters show that all have, so deduplicate.
            for entry in OutboxEntry::collect_for_batches(context, records).await? {
                let key = turno_core::keys::format_webhook_event_key(&self.name, entry.get_owner());
                let id = Bytes::from(entry.format_id());
                if context.repository.get_value(key.clone()).await?.as_ref() != Some(&id) {
                    writes.push(Write::Set { key, value: Some(id) });
                    entries.push(entry);
                }
            }
        }
        if !entries.is_empty() {
            writes.extend(entries.iter().map(|entry| self.build_insert(entry, entry.created_at)));
            context.repository.apply_writes(writes).await?;
            self.entry_added.notify_one();
        }
        Ok(())
    }

    /// The oldest failures have the longest retry delay, so they are at the end of the index.
    async fn get_failure_start(&self, context: &ConsumerContext) -> store::Result<Option<Time>> {
        let last_members =
            context.repository.scan_index(IndexRange::from_index(&self.name).scan_last(DELIVERIES_PER_COMMIT)).await?;
        let postponed = last_members
            .iter()
            .filter_map(|member| parse_member(member))
            .filter(|(due_at, entry)| *due_at > entry.created_at);
        Ok(postponed.map(|(_, entry)| entry.created_at).min())
    }

    async fn has_pending_work(&self, context: &ConsumerContext) -> bool {
        self.list_due_members(context, 1).await.is_ok_and(|members| !members.is_empty())
    }

    async fn run_background(&self, context: &ConsumerContext) -> Result<Infallible, ConsumerError> {
        let mut last_message = String::new();
        loop {
            let members = self.list_due_members(context, DELIVERIES_PER_COMMIT).await?;
            if members.is_empty() {
                _ = timeout(MIN_RETRY_DELAY, self.entry_added.notified()).await;
                continue;
            }
            let deliveries: Vec<_> =
                members.iter().map(|member| self.deliver_member(context, member.clone())).collect();
            let outcomes: Vec<_> = stream::iter(deliveries).buffer_unordered(MAX_CONCURRENT_DELIVERIES).collect().await;
            let failures: Vec<_> = outcomes.into_iter().flatten().collect();

            let remove = |member: &Bytes| Write::Remove { index: self.name.clone(), member: member.to_vec() };
            let mut writes: Vec<_> = members.iter().map(remove).collect();
            let now = context.repository.now();
            for (entry, message) in &failures {
                let age = now.duration_since(entry.created_at);
                if age > MAX_RETRY_AGE {
                    tracing::error!("{} stopped retrying {}: {message}", self.name, entry.format_id());
                    continue;
                }
                writes.push(self.build_insert(entry, now + (age / 4).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY)));
                if *message != last_message {
                    tracing::warn!("{} failed to deliver {}, and will retry: {message}", self.name, entry.format_id());
                    record_error(&context.repository, &self.name, message.clone(), None).await?;
                    last_message.clone_from(message);
                }
            }
            context.repository.apply_writes(writes).await?;
            // Avoids a busy loop when the receiver is down and there is a backlog.
            if failures.len() == DELIVERIES_PER_COMMIT {
                sleep(MIN_RETRY_DELAY).await;
            }
        }
    }
}
