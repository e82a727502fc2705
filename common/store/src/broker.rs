//! Queues that external systems read or write: `NAMESPACE.approvals` and `NAMESPACE.decisions`.
//!
//! Unlike the messages of [`Queue`](crate::queue::Queue), these carry data, so a delivery is acknowledged only after it
//! has been processed.

use crate::queue::Result;
use async_trait::async_trait;

#[async_trait]
pub trait MessageBroker: Send + Sync {
    /// Declares the durable queue `NAMESPACE.name`. Above `max_bytes`, the broker drops the oldest messages.
    async fn open_queue(&self, name: &str, max_bytes: Option<u32>) -> Result<Box<dyn ExternalQueue>>;
}

#[async_trait]
pub trait ExternalQueue: Send + Sync {
    /// The full name, including the namespace.
    fn get_name(&self) -> &str;

    /// Publishes persistent JSON messages, and returns once the broker has confirmed all of them.
    async fn publish_messages(&self, bodies: &[Vec<u8>]) -> Result<()>;

    /// Subscribes to the queue, with at most `prefetch_count` unacknowledged deliveries.
    async fn create_subscription(&self, prefetch_count: u16) -> Result<Box<dyn Subscription>>;
}

/// Dropping a subscription requeues its unacknowledged deliveries.
#[async_trait]
pub trait Subscription: Send {
    /// Cancellation safe. After an error, create a new subscription.
    async fn receive_delivery(&mut self) -> Result<Box<dyn Delivery>>;
}

#[async_trait]
pub trait Delivery: Send + Sync {
    fn get_body(&self) -> &[u8];

    /// The sender's login, if the message has one. The broker has verified it.
    fn get_user_id(&self) -> Option<&str>;

    fn has_reply_address(&self) -> bool;

    /// Does nothing if the message has no reply address.
    async fn send_reply(&self, body: &[u8]) -> Result<()>;

    /// Logs `reason` and copies the message to `NAMESPACE.dead`. Does not acknowledge it.
    async fn dead_letter(&self, reason: &str) -> Result<()>;

    async fn acknowledge_delivery(&self) -> Result<()>;
}
