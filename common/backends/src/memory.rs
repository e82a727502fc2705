//! The queue of the embedded back end.

use async_trait::async_trait;
use std::sync::Arc;
use tokio::sync::{Mutex, mpsc};
use turno_store::queue::{Consumer, Queue, Result};
use turno_types::id::TaskId;

/// An unbounded channel whose consumers take turns. Clones and consumers share the same channel.
#[derive(Clone)]
pub struct LocalQueue {
    sender: mpsc::UnboundedSender<Vec<TaskId>>,
    receiver: Arc<Mutex<mpsc::UnboundedReceiver<Vec<TaskId>>>>,
}

impl LocalQueue {
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender, receiver: Arc::new(Mutex::new(receiver)) }
    }
}

impl Default for LocalQueue {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait]
impl Queue for LocalQueue {
    async fn publish_messages(&self, messages: Vec<Vec<TaskId>>) -> Result<()> {
        for message in messages {
            self.sender.send(message).expect("the queue holds its receiver");
        }
        Ok(())
    }

    async fn create_consumer(&self) -> Result<Box<dyn Consumer>> {
        Ok(Box::new(self.clone()))
    }

    async fn check_health(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Consumer for LocalQueue {
    async fn receive_message(&mut self) -> Result<Vec<TaskId>> {
        Ok(self.receiver.lock().await.recv().await.expect("the queue holds its sender"))
    }

    async fn cancel_and_drain(self: Box<Self>) -> Vec<TaskId> {
        Vec::new()
    }
}
