//! Notifications between processes, over one pub/sub channel. Each message starts with its sender's random id.

use super::connection::{RECONNECT_DELAY, RedisConnectionManager, to_store_error};
use super::keys::KeyKind;
use bytes::Bytes;
use futures_util::StreamExt;
use redis::aio::PubSub;
use std::sync::Arc;
use tokio::sync::{broadcast, mpsc};
use tokio_util::task::AbortOnDropHandle;
use turno_store::{Result, STORE_TIMEOUT, run_with_timeout};

/// The number of notifications buffered in each direction. Any more are lost.
const BUFFER_CAPACITY: usize = 4096;

pub struct NotificationChannel {
    outgoing: mpsc::Sender<Bytes>,
    incoming: broadcast::Sender<Bytes>,
    _listener: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct Channel {
    connection: Arc<RedisConnectionManager>,
    name: Vec<u8>,
    sender_id: [u8; 8],
}

impl NotificationChannel {
    pub async fn open_channel(connection: Arc<RedisConnectionManager>) -> Result<Self> {
        // Unlike keys, channels are shared by all of a server's databases.
        let database = connection.client.get_connection_info().redis_settings().db();
        let channel = Channel {
            name: connection.keyspace.build_key(KeyKind::Internal, format!("notices-{database}")),
            connection,
            sender_id: rand::random(),
        };
        let subscription = channel.create_subscription().await?;
        let (outgoing, outgoing_receiver) = mpsc::channel(BUFFER_CAPACITY);
        let incoming = broadcast::Sender::new(BUFFER_CAPACITY);
        tokio::spawn(channel.clone().publish_messages(outgoing_receiver));
        let _listener = AbortOnDropHandle::new(tokio::spawn(channel.receive_messages(subscription, incoming.clone())));
        Ok(Self { outgoing, incoming, _listener })
    }

    pub fn publish_notification(&self, message: Bytes) {
        _ = self.outgoing.try_send(message);
    }

    pub fn subscribe_to_notifications(&self) -> broadcast::Receiver<Bytes> {
        self.incoming.subscribe()
    }
}

impl Channel {
    async fn publish_messages(self, mut outgoing_receiver: mpsc::Receiver<Bytes>) {
        let mut messages = Vec::new();
        while outgoing_receiver.recv_many(&mut messages, BUFFER_CAPACITY).await > 0 {
            let mut pipeline = redis::pipe();
            for message in messages.drain(..) {
                pipeline.publish(&self.name, [&self.sender_id[..], &message].concat()).ignore();
            }
            if let Err(error) = self.connection.run_pipeline::<()>(&pipeline).await {
                tracing::debug!(%error, "cannot publish notifications");
            }
        }
    }

    async fn create_subscription(&self) -> Result<PubSub> {
        run_with_timeout(async {
            let mut subscription = self.connection.client.get_async_pubsub().await.map_err(to_store_error)?;
            subscription.subscribe(&self.name).await.map_err(to_store_error)?;
            Ok(subscription)
        })
        .await
    }

    async fn receive_messages(self, initial_subscription: PubSub, listeners: broadcast::Sender<Bytes>) {
        let mut subscription = Ok(initial_subscription);
        loop {
            match subscription {
                Ok(subscription) => self.forward_messages(subscription, &listeners).await,
                Err(error) => tracing::debug!(%error, "cannot subscribe to notifications"),
            }
            tokio::time::sleep(RECONNECT_DELAY * 5).await;
            subscription = self.create_subscription().await;
        }
    }

    /// Returns when the connection closes or a ping fails.
    async fn forward_messages(&self, subscription: PubSub, listeners: &broadcast::Sender<Bytes>) {
        let (mut sink, stream) = subscription.split();
        let messages = stream.for_each(async |message| {
            if let Some((sender_id, body)) = message.get_payload_bytes().split_first_chunk()
                && *sender_id != self.sender_id
            {
                _ = listeners.send(Bytes::copy_from_slice(body));
            }
        });
        let pings = async {
            while run_with_timeout(async { sink.ping::<()>().await.map_err(to_store_error) }).await.is_ok() {
                tokio::time::sleep(STORE_TIMEOUT).await;
            }
        };
        tokio::select! {
            () = messages => {}
            () = pings => {}
        }
    }
}
