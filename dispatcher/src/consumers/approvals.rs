//! Publishes each new review (an approval or an in-doubt write) to `NAMESPACE.approvals`.

use super::{ConsumerError, FeedConsumer, to_escaped_json};
use crate::consumers::ConsumerContext;
use crate::review_view::list_open_task_reviews;
use async_trait::async_trait;
use turno_core::journal::ChangeRecord;
use turno_core::task::Task;
use turno_store::broker::{ExternalQueue, MessageBroker};
use turno_store::queue;

/// Above this size the broker drops the oldest messages. Their reviews remain in the store.
const MAX_QUEUE_BYTES: u32 = 64 << 20;
/// RabbitMQ's default limit. A larger message would be rejected on every retry, and block all later reviews.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_TASKS_PER_PAGE: usize = 256;

pub struct ReviewPublisher {
    queue: Box<dyn ExternalQueue>,
}

impl ReviewPublisher {
    pub async fn declare_queue(broker: impl MessageBroker) -> queue::Result<Self> {
        Ok(Self { queue: broker.open_queue("approvals", Some(MAX_QUEUE_BYTES)).await? })
    }
}

#[async_trait]
impl FeedConsumer for ReviewPublisher {
    fn get_name(&self) -> &str {
        "approvals"
    }

    async fn process_changes(&self, context: &ConsumerContext, records: &[ChangeRecord]) -> Result<(), ConsumerError> {
        let review_records: Vec<_> = records.iter().filter(|record| record.flags.has_opened_review).collect();
        let mut remaining_records = &review_records[..];
        while !remaining_records.is_empty() {
            let logs = Vec::from_iter(remaining_records.iter().take(MAX_TASKS_PER_PAGE).map(|record| record.log));
            let tasks = context.repository.load_page::<Task>(&logs).await?;
            let records = remaining_records.split_off(..tasks.len()).expect("a page is a prefix");
            let mut messages = Vec::new();
            let mut byte_count = 0;
            for (record, task) in records.iter().zip(tasks).filter_map(|(record, task)| Some((record, task.ok()?))) {
                for review in list_open_task_reviews(&context.config, &context.repository, &task, |seq| {
                    (record.from..record.to).contains(&seq)
                })
                .await?
                {
                    match to_escaped_json(&review) {
                        message if message.len() < MAX_MESSAGE_BYTES => {
                            byte_count += message.len();
                            messages.push(message.into_bytes());
                        }
                        _ => {
                            tracing::warn!("{} is too large for {}; the API lists it", review.id, self.queue.get_name())
                        }
                    }
                    // Each message repeats its task's conversation, so the buffer needs a bound of its own.
                    if byte_count >= MAX_MESSAGE_BYTES {
                        self.queue.publish_messages(&std::mem::take(&mut messages)).await?;
                        byte_count = 0;
                    }
                }
            }
            self.queue.publish_messages(&messages).await?;
        }
        Ok(())
    }
}
