//! The task queue. A message is a hint that its tasks may have work. The store is the source of truth, so a message may
//! be lost, duplicated or delayed without harm.

use async_trait::async_trait;
use turno_types::id::TaskId;

#[derive(Clone, Debug, thiserror::Error)]
#[error("the broker is unavailable: {0}")]
pub struct QueueError(pub String);

pub type Result<T> = std::result::Result<T, QueueError>;

/// Reconnects automatically. Only [`Consumer::receive_message`] blocks indefinitely.
#[async_trait]
pub trait Queue: Send + Sync {
    /// Sends one message for each list, and returns once the broker has confirmed them all.
    async fn publish_messages(&self, messages: Vec<Vec<TaskId>>) -> Result<()>;

    /// Each message is delivered to one of the open consumers.
    async fn create_consumer(&self) -> Result<Box<dyn Consumer>>;

    /// Fails whenever [`Queue::publish_messages`] would.
    async fn check_health(&self) -> Result<()>;
}

#[async_trait]
pub trait Consumer: Send {
    /// Returns the next valid message, already acknowledged. Cancellation safe. After an error, create a new consumer.
    async fn receive_message(&mut self) -> Result<Vec<TaskId>>;

    /// Stops the deliveries, and returns the tasks of those that had arrived and were not read.
    async fn cancel_and_drain(self: Box<Self>) -> Vec<TaskId>;
}

/// Splits `tasks` into messages of at most 32. A message costs more than a task, so it uses as few as still give each
/// of `worker_count` workers one.
pub fn pack_messages(tasks: &[TaskId], worker_count: usize) -> Vec<Vec<TaskId>> {
    tasks.chunks(tasks.len().div_ceil(worker_count.max(1)).clamp(1, 32)).map(Vec::from).collect()
}
