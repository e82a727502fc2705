//! Implements [`MessageBroker`] with quorum queues.

use super::broker::{AmqpSubscription, Broker};
use super::connection::{QuorumQueue, to_queue_error};
use async_trait::async_trait;
use lapin::options::BasicAckOptions;
use turno_store::broker::{Delivery, ExternalQueue, MessageBroker, Subscription};
use turno_store::queue::Result;

#[async_trait]
impl MessageBroker for Broker {
    async fn open_queue(&self, name: &str, max_bytes: Option<u32>) -> Result<Box<dyn ExternalQueue>> {
        let queue = QuorumQueue { max_bytes, ..self.get_queue(name) };
        self.declare_queue(&queue).await?;
        Ok(Box::new(AmqpExternalQueue { broker: self.clone(), queue }))
    }
}

struct AmqpExternalQueue {
    broker: Broker,
    queue: QuorumQueue,
}

#[async_trait]
impl ExternalQueue for AmqpExternalQueue {
    fn get_name(&self) -> &str {
        &self.queue.name
    }

    async fn publish_messages(&self, bodies: &[Vec<u8>]) -> Result<()> {
        self.broker.publish_messages(&self.queue, bodies).await
    }

    async fn create_subscription(&self, prefetch_count: u16) -> Result<Box<dyn Subscription>> {
        let subscription = self.broker.consume_queue(&self.queue, prefetch_count).await?;
        Ok(Box::new(ExternalSubscription { broker: self.broker.clone(), subscription }))
    }
}

struct ExternalSubscription {
    broker: Broker,
    subscription: AmqpSubscription,
}

#[async_trait]
impl Subscription for ExternalSubscription {
    async fn receive_delivery(&mut self) -> Result<Box<dyn Delivery>> {
        let delivery = self.subscription.receive_delivery().await?;
        Ok(Box::new(AmqpDelivery { broker: self.broker.clone(), delivery }))
    }
}

struct AmqpDelivery {
    broker: Broker,
    delivery: lapin::message::Delivery,
}

#[async_trait]
impl Delivery for AmqpDelivery {
    fn get_body(&self) -> &[u8] {
        &self.delivery.data
    }

    fn get_user_id(&self) -> Option<&str> {
        self.delivery.properties.user_id().as_ref().map(|user_id| user_id.as_str())
    }

    fn has_reply_address(&self) -> bool {
        self.delivery.properties.reply_to().is_some()
    }

    async fn send_reply(&self, body: &[u8]) -> Result<()> {
        self.broker.send_reply(&self.delivery, body).await
    }

    async fn dead_letter(&self, reason: &str) -> Result<()> {
        self.broker.dead_letter(&self.delivery, reason).await
    }

    async fn acknowledge_delivery(&self) -> Result<()> {
        self.delivery.ack(BasicAckOptions::default()).await.map(drop).map_err(to_queue_error)
    }
}
