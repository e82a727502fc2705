//! Streams a task's journal entries, text and state.

use super::TaskService;
use crate::auth::Caller;
use crate::services::lookup::{build_task_view, load_authorized_task};
use crate::services::{Permission, Result};
use crate::supervisor::wait_for_notification;
use futures_util::stream::{self, BoxStream, StreamExt};
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::Instant;
use turno_core::journal::{Entry, Journal};
use turno_core::repository::{Notification, WATCH_TTL};
use turno_core::task::Task;
use turno_types::api::{JournalEntry, TaskUpdate};
use turno_types::id::TaskId;

impl TaskService {
    /// Streams the journal from `from_seq`, and later updates, until the task is final or this process stops.
    pub async fn stream_task_updates(
        &self,
        caller: &Caller,
        id: TaskId,
        from_seq: u32,
    ) -> Result<BoxStream<'static, TaskUpdate>> {
        load_authorized_task(&self.repository, caller, Permission::View, id).await?;
        let service = self.clone();
        let (sender, mut events) = mpsc::channel(64);
        tokio::spawn(async move {
            tokio::select! {
                // After an error the stream ends early, and the client reconnects with its last event id.
                _ = service.relay_updates(id, from_seq, &sender) => {}
                () = sender.closed() => {}
                () = service.shutdown.cancelled() => {}
            }
        });
        Ok(stream::poll_fn(move |context| events.poll_recv(context)).boxed())
    }

    async fn relay_updates(&self, id: TaskId, from_seq: u32, sender: &mpsc::Sender<TaskUpdate>) -> Result<()> {
        let mut notifications = self.repository.notifications.subscribe();
        let mut task = Journal::<Task>::new(id.to_log_id());
        let mut renew_at = Instant::now();
        let mut may_have_grown = true;
        let mut last_read_at = Instant::now();
        // A worker publishes nothing until it receives `Watching`, so polling starts at a short interval.
        let mut poll_interval = Duration::from_millis(10);
        loop {
            if Instant::now() >= renew_at {
                self.repository.notifications.publish(Notification::Watching(id));
                renew_at = Instant::now() + WATCH_TTL / 3;
            }
            if may_have_grown || last_read_at.elapsed() >= poll_interval {
                let entries =
                    self.repository.store.read_logs(&[(id.to_log_id(), task.get_saved_count())]).await?.concat();
                last_read_at = Instant::now();
                poll_interval = (poll_interval * 4).min(Duration::from_secs(1));
                for entry in &entries {
                    let entry = Entry::decode(entry)?;
                    task.replay_entry(&entry)?;
                    if entry.seq >= from_seq {
                        _ = sender.send(TaskUpdate::Journal(to_entry_view(&entry))).await;
                    }
                }
                if !entries.is_empty() {
                    _ = sender.send(TaskUpdate::Task(Box::new(build_task_view(&self.repository, &task).await?))).await;
                }
                if task.get_state().is_final() {
                    return Ok(());
                }
            }
            let mut texts = Vec::new();
            may_have_grown = false;
            wait_for_notification(&mut notifications, poll_interval, |notification| {
                match notification {
                    Notification::Text(task, text) if *task == id => texts.push(text.clone()),
                    Notification::JournalChanged(log) if *log == id.to_log_id() => may_have_grown = true,
                    _ => return false,
                }
                true
            })
            .await;
            for text in texts.into_iter().filter(|text| text.turn >= task.turns.len()) {
                _ = sender.send(TaskUpdate::Text(text)).await;
            }
        }
    }
}

fn to_entry_view(entry: &Entry) -> JournalEntry {
    let content = entry.body.and_then(|body| body.content.parse().ok());
    JournalEntry {
        seq: entry.seq,
        time: entry.time.to_timestamp(),
        kind: entry.kind.into(),
        actor: entry.actor.into(),
        content,
    }
}
