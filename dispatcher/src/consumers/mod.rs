//! The feed lists commits in order. Each consumer follows it with its own cursor, so an unavailable receiver delays
//! only its own consumer.

mod approvals;
mod progress;
pub mod spans;
mod webhooks;

pub use approvals::ReviewPublisher;
pub use progress::{
    ConsumerErrorRecord, ConsumerStatus, get_min_cursor, list_consumer_statuses, load_cursor, wait_for_consumers,
};
pub use webhooks::WebhookConsumer;

use crate::supervisor::{restart_on_error, wait_for_notification};
use async_trait::async_trait;
use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::future::{join, join_all};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use turno_config::Config;
use turno_core::journal::ChangeRecord;
use turno_core::repository::{Notification, Repository};
use turno_store::{self as store, FeedCursor};
use turno_types::json::Json;
use turno_types::text::escape_hidden;
use turno_types::time::Time;

/// Each entry holds the change records of one fsync.
const FEED_ENTRIES_PER_READ: usize = 32;
/// A lagging consumer gets about this many records at a time, so that most records of a task arrive together.
const RECORDS_PER_PAGE: usize = 8192;
/// The time between reads of the feed. A new review triggers a read immediately.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

pub type ConsumerError = Box<dyn std::error::Error + Send + Sync>;

/// The consumers of this process, and the dependencies that they share.
pub struct ConsumerContext {
    pub config: Arc<Config>,
    pub repository: Arc<Repository>,
    pub shutdown: CancellationToken,
    pub(crate) consumers: Vec<Box<dyn FeedConsumer>>,
}

#[async_trait]
pub trait FeedConsumer: Send + Sync {
    /// The name under which the consumer's cursor is stored.
    fn get_name(&self) -> &str;

    /// The cursor advances only on success, so `records` may be redelivered. A journal may have grown or been deleted
    /// since.
    async fn process_changes(&self, context: &ConsumerContext, records: &[ChangeRecord]) -> Result<(), ConsumerError>;

    /// Background work that runs concurrently with reading the feed, and is restarted after an error.
    async fn run_background(&self, _context: &ConsumerContext) -> Result<Infallible, ConsumerError> {
        std::future::pending().await
    }

    /// Returns the creation time of the oldest background work that keeps failing.
    async fn get_failure_start(&self, _context: &ConsumerContext) -> store::Result<Option<Time>> {
        Ok(None)
    }

    /// Whether background work is due now, so that a stopping server waits briefly for it.
    async fn has_pending_work(&self, _context: &ConsumerContext) -> bool {
        false
    }
}

pub(crate) async fn run_consumers(context: &ConsumerContext) -> Infallible {
    let consumer_tasks = context.consumers.iter().map(|consumer| {
        join(
            restart_on_error(consumer.get_name(), || follow_feed(context, &**consumer)),
            restart_on_error(consumer.get_name(), || consumer.run_background(context)),
        )
    });
    tokio::join!(
        restart_on_error("trimming the feed", || trim_feed(context)),
        join_all(consumer_tasks.collect::<Vec<_>>())
    )
    .0
}

async fn follow_feed(context: &ConsumerContext, consumer: &dyn FeedConsumer) -> Result<Infallible, ConsumerError> {
    let mut notifications = context.repository.notifications.subscribe();
    let mut cursor = load_cursor(&context.repository, consumer.get_name()).await?;
    loop {
        let records = read_page(&context.repository, &mut cursor).await?;
        if !records.is_empty() {
            retry_until_success(context, consumer, || consumer.process_changes(context, &records)).await;
            progress::save_cursor(&context.repository, consumer.get_name(), cursor).await?;
        }
        if records.len() < RECORDS_PER_PAGE {
            wait_for_notification(&mut notifications, POLL_INTERVAL, |notification| {
                *notification == Notification::ReviewOpened
            })
            .await;
        }
    }
}

/// Returns the next page of change records after `cursor`, and advances `cursor` past them.
async fn read_page(repository: &Repository, cursor: &mut FeedCursor) -> store::Result<Vec<ChangeRecord>> {
    let mut records = Vec::new();
    loop {
        let entries = repository.store.read_feed(*cursor, FEED_ENTRIES_PER_READ).await?;
        for (entry_cursor, entry) in &entries {
            records.extend(ChangeRecord::decode_all(entry)?);
            *cursor = *entry_cursor;
        }
        if entries.len() < FEED_ENTRIES_PER_READ || records.len() >= RECORDS_PER_PAGE {
            return Ok(records);
        }
    }
}

/// Retries `attempt` with exponential backoff, and reports the consumer as stalled meanwhile. A consumer may call this
/// for part of a page, so that earlier parts are not repeated.
pub async fn retry_until_success<T, F>(
    context: &ConsumerContext,
    consumer: &dyn FeedConsumer,
    attempt: impl Fn() -> F,
) -> T
where
    F: Future<Output = Result<T, ConsumerError>>,
{
    let name = consumer.get_name();
    let backoff = ExponentialBuilder::new().with_min_delay(MIN_RETRY_DELAY).with_max_delay(MAX_RETRY_DELAY);
    let mut delays = backoff.without_max_times().build();
    let mut last_message = String::new();
    loop {
        let message = match attempt().await {
            Ok(value) => return value,
            Err(error) => error.to_string(),
        };
        if message != last_message {
            tracing::warn!("{name} is stalled, and will retry: {message}");
            _ = progress::record_error(
                &context.repository,
                name,
                message.clone(),
                load_cursor(&context.repository, name).await.ok(),
            )
            .await;
            last_message = message;
        }
        sleep(delays.next().unwrap_or(MAX_RETRY_DELAY)).await;
    }
}

/// Deletes the feed entries that every consumer has read.
async fn trim_feed(context: &ConsumerContext) -> store::Result<Infallible> {
    let mut trimmed_cursor = FeedCursor::default();
    loop {
        progress::register_consumers(context).await?;
        for _second in 0..3600 {
            sleep(Duration::from_secs(1)).await;
            let min_cursor = match get_min_cursor(context).await? {
                Some(cursor) => cursor,
                None => context
                    .repository
                    .store
                    .read_feed(trimmed_cursor, 4096)
                    .await?
                    .last()
                    .map_or(trimmed_cursor, |(last, _)| *last),
            };
            if min_cursor > trimmed_cursor {
                context.repository.store.trim_feed(min_cursor).await?;
                trimmed_cursor = min_cursor;
            }
        }
    }
}

/// Serializes `value` with invisible characters escaped, because some receivers display the JSON verbatim.
fn to_escaped_json(value: &impl serde::Serialize) -> String {
    escape_hidden(Json::from_value(value).to_compact().as_str()).into()
}
