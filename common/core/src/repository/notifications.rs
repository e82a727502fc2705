//! Best-effort change notifications. They may be lost, so every subscriber also polls.

use crate::journal::ChangeRecord;
use crate::keys::{self, Partition, ReadyMember, WaiterMember};
use crate::wait_queue::WaitQueue;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, broadcast};
use tokio::time::Instant;
use turno_store::{METERS, Store, Write};
use turno_types::api::LiveText;
use turno_types::id::{JournalOwner, LogId, TaskId};

/// How long a [`Notification::Watching`] remains in effect.
pub const WATCH_TTL: Duration = Duration::from_secs(15);

/// Slots are freed thousands of times a second, so non-urgent notifications are coalesced over this interval.
const COALESCING_INTERVAL: Duration = Duration::from_millis(4);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Notification {
    /// A task in this partition is queued.
    #[serde(rename = "Ready")]
    TaskReady(Partition),
    /// A worker has a slot free.
    #[serde(rename = "Slack")]
    SlotFreed,
    /// A worker joined or left, or its heartbeat changed.
    #[serde(rename = "Fleet")]
    WorkersChanged,
    /// The wait queue has a new waiter or more capacity.
    #[serde(rename = "Line")]
    QueueChanged(WaitQueue),
    #[serde(rename = "Timer")]
    TimerSet,
    /// The feed has a change record that opened a review.
    #[serde(rename = "Asked")]
    ReviewOpened,
    /// The journal has new entries. For a task, this is published only while the task is watched.
    #[serde(rename = "Changed")]
    JournalChanged(LogId),
    Watching(TaskId),
    Text(TaskId, LiveText),
    CircuitBreakersChanged,
}

pub type NotificationReceiver = broadcast::Receiver<Arc<[Notification]>>;

/// Collects this process's notifications, and delivers them to local subscribers and to other processes.
pub struct NotificationBus {
    unsent: Mutex<BTreeSet<Notification>>,
    published: Notify,
    urgently_published: Notify,
    subscribers: broadcast::Sender<Arc<[Notification]>>,
    watched: Mutex<BTreeMap<TaskId, Instant>>,
}

impl NotificationBus {
    pub(super) fn new() -> Self {
        let published = Notify::new();
        let urgently_published = Notify::new();
        let subscribers = broadcast::Sender::new(256);
        Self { unsent: Mutex::default(), published, urgently_published, subscribers, watched: Mutex::default() }
    }

    pub fn publish(&self, notification: Notification) {
        let is_urgent = notification != Notification::SlotFreed;
        if self.unsent.lock().insert(notification) {
            self.published.notify_one();
            if is_urgent {
                self.urgently_published.notify_one();
            }
        }
    }

    pub fn subscribe(&self) -> NotificationReceiver {
        self.subscribers.subscribe()
    }

    pub fn is_watched(&self, task: TaskId) -> bool {
        self.watched.lock().get(&task).is_some_and(|expires_at| *expires_at > Instant::now())
    }

    /// Publishes the notifications that `writes` imply, so that no writer can omit one.
    pub(super) fn publish_for_writes(&self, writes: &[Write]) {
        let implied = writes.iter().filter_map(|write| match write {
            Write::Insert { index, member } => match index.as_str() {
                keys::READY => Some(Notification::TaskReady(ReadyMember::parse(member)?.task.get_batch_id())),
                keys::WAITING => Some(Notification::QueueChanged(WaiterMember::parse(member)?.permit.queue)),
                keys::TIMERS => Some(Notification::TimerSet),
                _ => None,
            },
            Write::Remove { index, member } => match index.as_str() {
                keys::CLAIMS => Some(Notification::SlotFreed),
                keys::SERIAL_PENDING | keys::WAITING => {
                    Some(Notification::QueueChanged(WaiterMember::parse(member)?.permit.queue))
                }
                _ => None,
            },
            Write::Add { group, name, amount: ..0 } if group == METERS => {
                Some(Notification::QueueChanged(name.parse().ok()?))
            }
            Write::Set { key, .. } if key == keys::CIRCUIT_BREAKERS => Some(Notification::CircuitBreakersChanged),
            Write::Refund(charge) => Some(Notification::QueueChanged(charge.meter.parse().ok()?)),
            Write::Append { log, .. } => match JournalOwner::from_log_id(*log) {
                JournalOwner::Task(task) if !self.is_watched(task) => None,
                _ => Some(Notification::JournalChanged(*log)),
            },
            Write::AppendFeed(record) => postcard::from_bytes::<ChangeRecord>(record)
                .ok()?
                .flags
                .has_opened_review
                .then_some(Notification::ReviewOpened),
            _ => None,
        });
        // The commit of a chunk of a batch implies the same notification many times.
        let mut last = None;
        for notification in implied {
            if last.as_ref() != Some(&notification) {
                self.publish(last.insert(notification).clone());
            }
        }
    }

    /// `observe` sees every notification before the subscribers do.
    pub(super) async fn relay_notifications(&self, store: &dyn Store, observe: impl Fn(&Notification)) {
        let deliver = |notifications: Arc<[Notification]>| {
            for notification in notifications.iter() {
                observe(notification);
                if let Notification::Watching(task) = notification {
                    let mut watched = self.watched.lock();
                    let now = Instant::now();
                    watched.retain(|_, expires_at| *expires_at > now);
                    watched.insert(*task, now + WATCH_TTL);
                }
            }
            _ = self.subscribers.send(notifications);
        };
        let send_loop = async {
            loop {
                self.published.notified().await;
                let notifications: Arc<[Notification]> = std::mem::take(&mut *self.unsent.lock()).into_iter().collect();
                if notifications.is_empty() {
                    continue;
                }
                deliver(notifications.clone());
                if !store.is_exclusive() {
                    store
                        .publish_notification(
                            postcard::to_stdvec(&notifications).expect("a vector grows as needed").into(),
                        )
                        .await;
                }
                _ = tokio::time::timeout(COALESCING_INTERVAL, self.urgently_published.notified()).await;
            }
        };
        let receive_loop = async {
            let mut messages = store.subscribe_to_notifications();
            loop {
                match messages.recv().await {
                    // A message from another release that cannot be decoded is treated as lost.
                    Ok(message) => postcard::from_bytes(&message).into_iter().for_each(deliver),
                    Err(broadcast::error::RecvError::Lagged(_)) => {}
                    Err(broadcast::error::RecvError::Closed) => break,
                }
            }
        };
        tokio::join!(send_loop, receive_loop);
    }
}
