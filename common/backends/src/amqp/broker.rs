//! Publishing to and consuming from any of a namespace's quorum queues.

use super::connection::{
    AmqpConnectionManager, AmqpSession, BROKER_TIMEOUT, BrokerAddresses, QuorumQueue, to_queue_error, to_short_string,
};
use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicPublishOptions, BasicQosOptions};
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, Confirmation, Consumer};
use parking_lot::Mutex;
use std::path::Path;
use std::sync::Arc;
use tokio::time::timeout;
use turno_store::queue::{QueueError, Result};

/// The limit for one caller.
const MAX_UNCONFIRMED_MESSAGES: usize = 256;
const PERSISTENT_DELIVERY_MODE: u8 = 2;
const MAX_DEAD_LETTER_QUEUE_BYTES: u32 = 16 << 20;
/// A dead letter is truncated to this size.
const MAX_DEAD_LETTER_BYTES: usize = 64 << 10;

/// A clone shares the same connections.
#[derive(Clone)]
pub struct Broker(Arc<BrokerState>);

struct BrokerState {
    namespace: String,
    /// During a resource alarm the broker stops reading from a connection that publishes, including its
    /// acknowledgements. Consumers therefore use a separate connection.
    publishing: AmqpConnectionManager,
    consuming: AmqpConnectionManager,
    /// The channel and prefetch count of the last cancelled subscription, kept for reuse. Opening a channel costs the
    /// broker several Erlang processes.
    idle_channel: Mutex<Option<(Channel, u16)>>,
}

impl Broker {
    /// `urls` is a comma-separated list of brokers. Connections are opened on first use.
    pub fn new(urls: &str, namespace: &str, ca_file: Option<&Path>) -> Result<Self> {
        let addresses = BrokerAddresses::parse(urls, ca_file)?;
        Ok(Self(Arc::new(BrokerState {
            namespace: namespace.into(),
            publishing: AmqpConnectionManager::new(addresses.clone(), format!("{namespace} publisher")),
            consuming: AmqpConnectionManager::new(addresses, format!("{namespace} consumer")),
            idle_channel: Mutex::default(),
        })))
    }

    /// Describes the queue `NAMESPACE.name`, with no size limit.
    pub fn get_queue(&self, name: &str) -> QuorumQueue {
        QuorumQueue { name: format!("{}.{name}", self.0.namespace), max_bytes: None }
    }

    /// Creates `queue` unless it exists.
    pub async fn declare_queue(&self, queue: &QuorumQueue) -> Result<()> {
        let redeclare = async |session: Arc<AmqpSession>| {
            session.invalidate_declaration(queue);
            session.declare_queue(queue).await
        };
        self.0.publishing.run_request(redeclare).await.map(drop)
    }

    /// Fails whenever [`Self::publish_messages`] would. The broker reports an alarm only to publishers, so this
    /// publishes an unroutable message.
    pub async fn check_health(&self) -> Result<()> {
        let probe = async |session: Arc<AmqpSession>| {
            publish_and_confirm(&session.channel, "", &[b"null"], &build_json_properties()).await
        };
        self.0.publishing.run_request(probe).await.map(drop)
    }

    /// Sends persistent JSON messages, and returns once the broker has confirmed them all.
    pub async fn publish_messages(&self, queue: &QuorumQueue, bodies: &[Vec<u8>]) -> Result<()> {
        self.publish_with_properties(queue, bodies, build_json_properties()).await
    }

    /// Publishes `body` to the `reply_to` queue of `delivery`, if it has one. A missing queue is not an error.
    pub async fn send_reply(&self, delivery: &Delivery, body: &[u8]) -> Result<()> {
        let Some(queue) = delivery.properties.reply_to() else { return Ok(()) };
        let properties = delivery
            .properties
            .correlation_id()
            .clone()
            .into_iter()
            .fold(build_json_properties(), |properties, id| properties.with_correlation_id(id));
        let reply = async |session: Arc<AmqpSession>| {
            publish_and_confirm(&session.channel, queue.as_str(), &[body], &properties).await
        };
        self.0.publishing.run_request(reply).await.map(drop)
    }

    /// Logs `reason` and copies the message to `NAMESPACE.dead`. The caller must acknowledge it.
    pub async fn dead_letter(&self, delivery: &Delivery, reason: &str) -> Result<()> {
        let dead_letter_queue = QuorumQueue { max_bytes: Some(MAX_DEAD_LETTER_QUEUE_BYTES), ..self.get_queue("dead") };
        tracing::warn!(queue = ?delivery.routing_key.as_str(), reason, "dead-lettering a message to {}", dead_letter_queue.name);
        let truncated_body = &delivery.data[..delivery.data.len().min(MAX_DEAD_LETTER_BYTES)];
        // An empty message would not count toward `max_bytes`.
        if truncated_body.is_empty() {
            return Ok(());
        }
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT_DELIVERY_MODE);
        self.publish_with_properties(
            &dead_letter_queue,
            &[truncated_body],
            properties.with_type(delivery.routing_key.clone()),
        )
        .await
    }

    /// The broker sends at most `prefetch` deliveries that have not been acknowledged.
    pub async fn consume_queue(&self, queue: &QuorumQueue, prefetch: u16) -> Result<AmqpSubscription> {
        let subscribe =
            async |session: Arc<AmqpSession>| match self.create_subscription(session.clone(), queue, prefetch).await {
                Ok(subscription) => Ok(subscription),
                Err(_) => {
                    session.invalidate_declaration(queue);
                    self.create_subscription(session, queue, prefetch).await
                }
            };
        self.0.consuming.run_request(subscribe).await
    }

    async fn create_subscription(
        &self,
        session: Arc<AmqpSession>,
        queue: &QuorumQueue,
        prefetch: u16,
    ) -> Result<AmqpSubscription> {
        session.declare_queue(queue).await?;
        let idle_channel = self
            .0
            .idle_channel
            .lock()
            .take()
            .filter(|(channel, channel_prefetch)| *channel_prefetch == prefetch && channel.status().connected());
        let channel = match idle_channel {
            Some((channel, _)) => channel,
            None => {
                let channel = session.connection.create_channel().await.map_err(to_queue_error)?;
                channel.basic_qos(prefetch, BasicQosOptions::default()).await.map_err(to_queue_error)?;
                channel
            }
        };
        let options = BasicConsumeOptions::default();
        let arguments = FieldTable::default();
        let consumer = channel
            .basic_consume(to_short_string(&queue.name)?, "".into(), options, arguments)
            .await
            .map_err(to_queue_error)?;
        Ok(AmqpSubscription { broker: self.clone(), consumer, channel, prefetch, _session: session })
    }

    async fn publish_with_properties(
        &self,
        queue: &QuorumQueue,
        bodies: &[impl AsRef<[u8]> + Sync],
        properties: BasicProperties,
    ) -> Result<()> {
        for chunk in bodies.chunks(MAX_UNCONFIRMED_MESSAGES) {
            let publish = async |session: Arc<AmqpSession>| {
                // The broker returns a message whose queue was deleted. lapin cannot tell which, so all are resent.
                for _ in 0..2 {
                    if publish_and_confirm(&session.declare_queue(queue).await?, &queue.name, chunk, &properties)
                        .await?
                    {
                        return Ok(());
                    }
                    session.invalidate_declaration(queue);
                }
                Err(QueueError(format!("it rejected a message for {}", queue.name)))
            };
            self.0.publishing.run_request(publish).await?;
        }
        Ok(())
    }
}

fn build_json_properties() -> BasicProperties {
    BasicProperties::default().with_delivery_mode(PERSISTENT_DELIVERY_MODE).with_content_type("application/json".into())
}

/// Returns whether every message reached the queue.
async fn publish_and_confirm(
    channel: &Channel,
    queue: &str,
    bodies: &[impl AsRef<[u8]>],
    properties: &BasicProperties,
) -> Result<bool> {
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let mut confirms = Vec::with_capacity(bodies.len());
    for body in bodies {
        confirms.push(
            channel
                .basic_publish("".into(), to_short_string(queue)?, options, body.as_ref(), properties.clone())
                .await
                .map_err(to_queue_error)?,
        );
    }
    let mut is_delivered = true;
    for confirm in confirms {
        is_delivered &= confirm.await.map_err(to_queue_error)? == Confirmation::Ack(None);
    }
    Ok(is_delivered)
}

/// Dropping a subscription requeues its unacknowledged deliveries.
pub struct AmqpSubscription {
    broker: Broker,
    consumer: Consumer,
    channel: Channel,
    prefetch: u16,
    _session: Arc<AmqpSession>,
}

impl AmqpSubscription {
    /// Returns the next delivery, which the caller must acknowledge. Cancellation safe. After an error, subscribe
    /// again.
    pub async fn receive_delivery(&mut self) -> Result<Delivery> {
        let build_cancelled_error =
            || QueueError("it cancelled the subscription; its queue may have been deleted".into());
        self.consumer.next().await.ok_or_else(build_cancelled_error)?.map_err(to_queue_error)
    }

    /// Stops the deliveries. Returns those that had arrived and were not read, which the caller must acknowledge.
    pub async fn cancel_and_drain(mut self) -> Vec<Delivery> {
        let mut unread_deliveries = Vec::new();
        let drain = async {
            self.channel.basic_cancel(self.consumer.tag(), BasicCancelOptions::default()).await?;
            while let Some(delivery) = self.consumer.next().await {
                unread_deliveries.push(delivery?);
            }
            lapin::Result::Ok(())
        };
        if let Ok(Ok(())) = timeout(BROKER_TIMEOUT, drain).await {
            *self.broker.0.idle_channel.lock() = Some((self.channel, self.prefetch));
        }
        unread_deliveries
    }
}
