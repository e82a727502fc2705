//! The queue of the cluster back end: `NAMESPACE.tasks`, whose messages are JSON arrays of task ids.

mod broker;
mod connection;
mod external_queue;

pub use broker::{AmqpSubscription, Broker};
pub use connection::QuorumQueue;

use async_trait::async_trait;
use lapin::message::Delivery;
use lapin::options::BasicAckOptions;
use std::path::Path;
use turno_store::queue::{Consumer, Queue, Result};
use turno_types::id::TaskId;

/// Small, because a message prefetched by a busy worker is unavailable to an idle one.
const PREFETCH: u16 = 4;

pub struct AmqpQueue {
    broker: Broker,
    tasks: QuorumQueue,
}

impl AmqpQueue {
    /// `url` is a comma-separated list of brokers. `ca_file` adds certificate authorities for `amqps://`.
    pub async fn connect(url: &str, namespace: &str, ca_file: Option<&Path>) -> Result<Self> {
        let broker = Broker::new(url, namespace, ca_file)?;
        let tasks = broker.get_queue("tasks");
        broker.declare_queue(&tasks).await?;
        Ok(Self { broker, tasks })
    }

    /// For the namespace's other queues, over the same connections.
    pub fn get_broker(&self) -> &Broker {
        &self.broker
    }
}

#[async_trait]
impl Queue for AmqpQueue {
    async fn publish_messages(&self, messages: Vec<Vec<TaskId>>) -> Result<()> {
        let encode = |tasks: Vec<TaskId>| serde_json::to_vec(&tasks).expect("ids can be serialized");
        self.broker.publish_messages(&self.tasks, &messages.into_iter().map(encode).collect::<Vec<_>>()).await
    }

    async fn create_consumer(&self) -> Result<Box<dyn Consumer>> {
        let subscription = self.broker.consume_queue(&self.tasks, PREFETCH).await?;
        Ok(Box::new(AmqpConsumer { broker: self.broker.clone(), subscription }))
    }

    async fn check_health(&self) -> Result<()> {
        self.broker.check_health().await
    }
}

struct AmqpConsumer {
    broker: Broker,
    subscription: AmqpSubscription,
}

#[async_trait]
impl Consumer for AmqpConsumer {
    async fn receive_message(&mut self) -> Result<Vec<TaskId>> {
        loop {
            if let Some(tasks) = decode_and_acknowledge(&self.broker, self.subscription.receive_delivery().await?) {
                return Ok(tasks);
            }
        }
    }

    async fn cancel_and_drain(self: Box<Self>) -> Vec<TaskId> {
        let unread_deliveries = self.subscription.cancel_and_drain().await;
        unread_deliveries
            .into_iter()
            .filter_map(|delivery| decode_and_acknowledge(&self.broker, delivery))
            .flatten()
            .collect()
    }
}

/// Acknowledges in a background task, so that a cancelled caller loses nothing and no caller waits for the socket. A
/// failed acknowledgement only causes a redelivery.
fn decode_and_acknowledge(broker: &Broker, delivery: Delivery) -> Option<Vec<TaskId>> {
    let tasks = serde_json::from_slice::<Vec<TaskId>>(&delivery.data);
    let dead_letter_broker = tasks.is_err().then(|| broker.clone());
    tokio::spawn(async move {
        if let Some(broker) = dead_letter_broker
            && let Err(error) = broker.dead_letter(&delivery, "it is not a JSON array of task ids").await
        {
            tracing::warn!(%error, "cannot dead-letter an invalid message");
        }
        _ = delivery.ack(BasicAckOptions::default()).await;
    });
    tasks.ok()
}
