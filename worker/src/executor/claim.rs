//! Consumes the ids of ready tasks from the queue, and spawns an executor for each while slots are free.

use super::task_executor::{self, ExecutorContext};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use turno_store::queue::{self, Consumer, Queue};
use turno_types::id::TaskId;

/// How long a received task waits for a slot before it is republished for other workers.
const SLOT_TIMEOUT: Duration = Duration::from_millis(50);

pub struct ClaimLoop {
    pub queue: Arc<dyn Queue>,
    /// One permit for each task that may run concurrently.
    pub slots: Arc<Semaphore>,
    pub context: Arc<ExecutorContext>,
}

impl ClaimLoop {
    /// Returns once the worker is stopping and every task has been released.
    pub async fn run_until_stopped(&self) {
        let mut executors = JoinSet::new();
        while self.context.stopping.run_until_cancelled(self.slots.acquire()).await.is_some_and(|slot| slot.is_ok()) {
            if let Err(error) = self.consume_queue(&mut executors).await {
                tracing::warn!("{error}");
                self.context.stopping.run_until_cancelled(sleep(Duration::from_millis(500))).await;
            }
        }
        executors.join_all().await;
    }

    /// Consumes messages until no slot is free or the worker is stopping. It then cancels the consumer, so that the broker
    /// delivers the remaining messages to other workers.
    async fn consume_queue(&self, executors: &mut JoinSet<()>) -> queue::Result<()> {
        let mut consumer = self.queue.create_consumer().await?;
        let mut unclaimed_ids = self.spawn_executors(&mut *consumer, executors).await?;
        unclaimed_ids.extend(consumer.cancel_and_drain().await);
        if unclaimed_ids.is_empty() {
            Ok(())
        } else {
            self.queue.publish_messages(queue::pack_messages(&unclaimed_ids, 4)).await
        }
    }

    /// Returns the received tasks for which no slot was free.
    async fn spawn_executors(
        &self,
        consumer: &mut dyn Consumer,
        executors: &mut JoinSet<()>,
    ) -> queue::Result<Vec<TaskId>> {
        // A message is acknowledged before its tasks are claimed. If this process crashes in between, they are still in the
        // store's index of ready tasks, and the dispatcher republishes them.
        while timeout(SLOT_TIMEOUT, self.slots.acquire()).await.is_ok()
            && let Some(task_ids) = self.context.stopping.run_until_cancelled(consumer.receive_message()).await
        {
            while executors.try_join_next().is_some() {}
            let mut tasks = match self.context.repository.load_tasks(task_ids?).await {
                Ok(tasks) => tasks.into_iter().filter(|task| task_executor::is_claimable(task)),
                Err(error) => {
                    tracing::warn!("{error}");
                    continue;
                }
            };
            let deadline = Instant::now() + SLOT_TIMEOUT;
            while let Some(task) = tasks.next() {
                let slot = timeout_at(deadline, self.slots.clone().acquire_owned()).await;
                let (Ok(Ok(slot)), false) = (slot, self.context.stopping.is_cancelled()) else {
                    return Ok([task].into_iter().chain(tasks).map(|task| task.id).collect());
                };
                executors.spawn(task_executor::execute_task(self.context.clone(), task, slot));
            }
        }
        Ok(Vec::new())
    }
}
