//! The cursor and last error of each consumer. They are in the store, so that every dispatcher can report them.

use super::FeedConsumer;
use crate::consumers::ConsumerContext;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{sleep, timeout};
use turno_core::journal::{ChangeRecord, Entry};
use turno_core::keys::{FEED_CONSUMERS, format_consumer_error_key, format_cursor_key};
use turno_core::repository::{Notification, Repository};
use turno_store::{self as store, FeedCursor, Write};
use turno_types::time::Time;

/// The feed is retained for a consumer for this long after it last ran, so that a dispatcher configured without it does
/// not trim its unread entries.
const REGISTRATION_TTL: Duration = Duration::from_hours(7 * 24);

#[derive(Clone, Debug)]
pub struct ConsumerStatus {
    pub name: String,
    /// The age of the oldest commit that it has yet to read. Zero if there is none.
    pub lag: Duration,
    /// Whether `last_error` still blocks the consumer.
    pub is_stalled: bool,
    pub last_error: Option<ConsumerErrorRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerErrorRecord {
    pub message: String,
    pub since: Timestamp,
    #[serde(rename = "at")]
    stalled_cursor: Option<FeedCursor>,
}

/// Returns the status of each consumer that this dispatcher is configured with.
pub async fn list_consumer_statuses(context: &ConsumerContext) -> store::Result<Vec<ConsumerStatus>> {
    futures_util::future::try_join_all(
        context.consumers.iter().map(|consumer| get_consumer_status(context, &**consumer)),
    )
    .await
}

async fn get_consumer_status(context: &ConsumerContext, consumer: &dyn FeedConsumer) -> store::Result<ConsumerStatus> {
    let repository = &context.repository;
    let name = consumer.get_name();
    let failure_start = consumer.get_failure_start(context).await?;
    let (cursor, last_error) = tokio::try_join!(
        load_cursor(repository, name),
        read_json::<ConsumerErrorRecord>(repository, format_consumer_error_key(name))
    )?;
    let current_error =
        last_error.as_ref().filter(|error| error.stalled_cursor == Some(cursor) || failure_start.is_some());
    let oldest = failure_start
        .or(get_first_unread_time(repository, cursor).await?)
        .or(current_error.map(|error| error.since.into()));
    let lag = oldest.map_or(Duration::ZERO, |oldest| repository.now().duration_since(oldest));
    Ok(ConsumerStatus { name: name.into(), lag, is_stalled: current_error.is_some(), last_error })
}

/// The feed has no timestamps, but the journal entries that it refers to do.
async fn get_first_unread_time(repository: &Repository, cursor: FeedCursor) -> store::Result<Option<Time>> {
    let Some((_, records)) = repository.store.read_feed(cursor, 1).await?.pop() else { return Ok(None) };
    // Reads up to 4 journals, because some may have been deleted.
    let read_requests: Vec<_> =
        ChangeRecord::decode_all(&records)?.iter().take(4).map(|record| (record.log, record.from)).collect();
    let logs = repository.read_log_page(&read_requests).await?;
    Ok(logs.iter().flatten().filter_map(|log| Some(Entry::decode(log.first()?).ok()?.time)).min())
}

/// Waits up to `max_wait` for the consumers to read all earlier commits. Does not wait for a stalled consumer.
pub async fn wait_for_consumers(context: &ConsumerContext, max_wait: Duration) {
    let started_at = context.repository.now();
    let is_behind = |consumer: &ConsumerStatus| {
        !consumer.is_stalled && consumer.lag > context.repository.now().duration_since(started_at)
    };
    let wait = async {
        while list_consumer_statuses(context).await.is_ok_and(|statuses| statuses.iter().any(is_behind)) {
            // Wakes the consumers before their poll interval ends.
            context.repository.notifications.publish(Notification::ReviewOpened);
            sleep(Duration::from_millis(10)).await;
        }
        for consumer in &context.consumers {
            while consumer.has_pending_work(context).await {
                sleep(Duration::from_millis(10)).await;
            }
        }
    };
    _ = timeout(max_wait, wait).await;
}

/// Returns the lowest cursor among the consumers that are configured here or have run within [`REGISTRATION_TTL`].
pub async fn get_min_cursor(context: &ConsumerContext) -> store::Result<Option<FeedCursor>> {
    let last_run_times = load_active_consumers(context).await?;
    let cursors =
        futures_util::future::try_join_all(last_run_times.keys().map(|name| load_cursor(&context.repository, name)))
            .await?;
    Ok(cursors.into_iter().min())
}

pub async fn load_cursor(repository: &Repository, consumer: &str) -> store::Result<FeedCursor> {
    Ok(read_json(repository, format_cursor_key(consumer)).await?.unwrap_or_default())
}

pub(super) async fn save_cursor(repository: &Repository, consumer: &str, cursor: FeedCursor) -> store::Result<()> {
    write_json(repository, format_cursor_key(consumer), &cursor).await
}

/// `stalled_cursor` is the consumer's cursor, if the error prevents it from advancing.
pub(super) async fn record_error(
    repository: &Repository,
    consumer: &str,
    message: String,
    stalled_cursor: Option<FeedCursor>,
) -> store::Result<()> {
    let error = ConsumerErrorRecord { message, since: repository.now().to_timestamp(), stalled_cursor };
    write_json(repository, format_consumer_error_key(consumer), &error).await
}

/// Records that this dispatcher's consumers are in use.
pub(super) async fn register_consumers(context: &ConsumerContext) -> store::Result<()> {
    if context.consumers.is_empty() {
        Ok(())
    } else {
        write_json(&context.repository, FEED_CONSUMERS.into(), &load_active_consumers(context).await?).await
    }
}

async fn load_active_consumers(context: &ConsumerContext) -> store::Result<BTreeMap<String, Time>> {
    let mut last_run_times =
        read_json::<BTreeMap<_, _>>(&context.repository, FEED_CONSUMERS.into()).await?.unwrap_or_default();
    let now = context.repository.now();
    last_run_times.retain(|_, last_run_at| now.duration_since(*last_run_at) < REGISTRATION_TTL);
    last_run_times.extend(context.consumers.iter().map(|consumer| (consumer.get_name().to_owned(), now)));
    Ok(last_run_times)
}

async fn read_json<T: DeserializeOwned>(repository: &Repository, key: String) -> store::Result<Option<T>> {
    Ok(repository.get_value(key).await?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

async fn write_json(repository: &Repository, key: String, value: &impl Serialize) -> store::Result<()> {
    let value = Some(serde_json::to_vec(value).expect("maps have string keys").into());
    repository.apply_writes(vec![Write::Set { key, value }]).await
}
