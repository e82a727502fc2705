//! A reconnecting connection to the first broker in the list that responds.

use lapin::options::{ConfirmSelectOptions, QueueDeclareOptions};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::tcp::OwnedTLSConfig;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, ConnectionProperties, DefaultConnectionBuilder};
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};
use turno_store::queue::{QueueError, Result};
use turno_store::reconnect::{ConnectionManager, Session};

/// A call that takes longer fails with a [`QueueError`].
pub const BROKER_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout of connecting to one broker in the list.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// After a failed attempt to connect, callers get its error for this long.
const RECONNECT_DELAY: Duration = Duration::from_millis(200);
/// How long a declaration is retried. While another client is creating the same queue, the broker returns `NOT_FOUND`
/// and reports the queue's node as down.
const DECLARE_TIMEOUT: Duration = Duration::from_secs(3);
const DECLARE_RETRY_DELAY: Duration = Duration::from_millis(200);
const HEARTBEAT_SECONDS: u16 = 10;

/// A durable quorum queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct QuorumQueue {
    pub name: String,
    /// Above this total size of messages, the oldest are dropped.
    pub max_bytes: Option<u32>,
}

#[derive(Clone)]
pub struct BrokerAddresses {
    uris: Vec<AMQPUri>,
    ca_certificates: Option<String>,
}

impl BrokerAddresses {
    pub fn parse(urls: &str, ca_file: Option<&Path>) -> Result<Self> {
        // A password may contain a comma, so only a comma that precedes another URL is a separator.
        let urls = urls.replace(", amqp", ",amqp").replace(",amqp://", "\namqp://").replace(",amqps://", "\namqps://");
        // The parser's error may quote the URL, including its password.
        let malformed_message =
            "`amqp_url` is malformed; it should look like amqp://user:password@host:5672/%2f, or amqps://";
        let parse = |url: &str| {
            let mut uri: AMQPUri = url.parse().map_err(|_| QueueError(malformed_message.into()))?;
            uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
            uri.query.connection_timeout.get_or_insert(CONNECT_TIMEOUT.as_millis() as u64);
            Ok(uri)
        };
        let read_file = |path: &Path| {
            std::fs::read_to_string(path).map_err(|error| QueueError(format!("cannot use {}: {error}", path.display())))
        };
        let uris = urls.trim().split('\n').map(parse).collect::<Result<_>>()?;
        Ok(Self { uris, ca_certificates: ca_file.map(read_file).transpose()? })
    }
}

pub struct AmqpConnectionManager {
    addresses: BrokerAddresses,
    name: String,
    /// Counts attempts, so that each goes to the next broker in the list.
    attempt_count: AtomicUsize,
    manager: ConnectionManager<AmqpConnection, QueueError>,
}

pub type AmqpSession = Session<AmqpConnection>;

pub struct AmqpConnection {
    pub connection: Connection,
    /// For replies and health probes, which go to no queue of the namespace.
    pub channel: Channel,
    declared_queues: parking_lot::Mutex<HashMap<QuorumQueue, Channel>>,
}

impl AmqpConnectionManager {
    pub fn new(addresses: BrokerAddresses, name: String) -> Self {
        Self { addresses, name, attempt_count: 0.into(), manager: ConnectionManager::new(RECONNECT_DELAY) }
    }

    /// Runs `request` on an open connection, within [`BROKER_TIMEOUT`].
    pub async fn run_request<T, F>(&self, request: impl FnOnce(Arc<AmqpSession>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut used_session = None;
        let result = timeout(BROKER_TIMEOUT, async {
            let session = used_session
                .insert(self.manager.get_session(AmqpConnection::is_open, || self.connect_to_any_broker()).await?);
            session.check_not_blocked()?;
            request(session.clone()).await
        })
        .await;
        result.unwrap_or_else(|_| {
            if let Some(session) = used_session {
                // Keep a blocked connection: a new one would appear healthy until its first message, then block too.
                session.check_not_blocked()?;
                session.mark_broken();
            }
            Err(QueueError(format!("no answer within {BROKER_TIMEOUT:?}")))
        })
    }

    async fn connect_to_any_broker(&self) -> Result<AmqpConnection> {
        let uris = &self.addresses.uris;
        let mut failures = Vec::new();
        for _ in uris {
            let uri = &uris[self.attempt_count.fetch_add(1, Ordering::Relaxed) % uris.len()];
            let reason = match timeout(CONNECT_TIMEOUT, self.connect_to_broker(uri)).await {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("no answer within {CONNECT_TIMEOUT:?}"),
            };
            failures.push(format!("{}:{}: {reason}", uri.authority.host, uri.authority.port));
        }
        Err(QueueError(failures.join("; ")))
    }

    /// lapin's automatic recovery stays off: it misses a channel that closes alone, and supports only one broker.
    async fn connect_to_broker(&self, uri: &AMQPUri) -> lapin::Result<AmqpConnection> {
        let connection = DefaultConnectionBuilder::new()?
            .with_uri(uri.clone())
            .with_properties(ConnectionProperties::default().with_connection_name(self.name.as_str().into()))
            .with_tls_config(OwnedTLSConfig { identity: None, cert_chain: self.addresses.ca_certificates.clone() })
            .connect()
            .await?;
        let channel = create_confirm_channel(&connection).await?;
        Ok(AmqpConnection { connection, channel, declared_queues: Default::default() })
    }
}

impl AmqpConnection {
    /// Declares `queue`, once until [`Self::invalidate_declaration`], and returns the channel for publishing to it.
    ///
    /// Each queue has its own channel, because a rejection closes a channel, and lapin may attribute a returned message
    /// to any other that is in flight on the channel.
    pub async fn declare_queue(&self, queue: &QuorumQueue) -> Result<Channel> {
        if let Some(channel) = self.declared_queues.lock().get(queue).filter(|channel| channel.status().connected()) {
            return Ok(channel.clone());
        }
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        if let Some(bytes) = queue.max_bytes {
            arguments.insert("x-max-length-bytes".into(), AMQPValue::LongLongInt(bytes.into()));
        }
        let deadline = Instant::now() + DECLARE_TIMEOUT;
        loop {
            let channel = create_confirm_channel(&self.connection).await.map_err(to_queue_error)?;
            match channel
                .queue_declare(to_short_string(&queue.name)?, QueueDeclareOptions::durable(), arguments.clone())
                .await
            {
                Err(error) if is_not_found(&error) && Instant::now() < deadline => sleep(DECLARE_RETRY_DELAY).await,
                Err(error) => return Err(to_queue_error(error)),
                Ok(_) => {
                    self.declared_queues.lock().insert(queue.clone(), channel.clone());
                    return Ok(channel);
                }
            }
        }
    }

    /// Call this when `queue` may have been deleted.
    pub fn invalidate_declaration(&self, queue: &QuorumQueue) {
        self.declared_queues.lock().remove(queue);
    }

    fn is_open(&self) -> bool {
        self.connection.status().connected() && self.channel.status().connected()
    }

    fn check_not_blocked(&self) -> Result<()> {
        match self.connection.status().blocked() {
            true => Err(QueueError("publishing is blocked by its memory or disk alarm".into())),
            false => Ok(()),
        }
    }
}

fn is_not_found(error: &lapin::Error) -> bool {
    let not_found = AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND);
    matches!(error.kind(), lapin::ErrorKind::ProtocolError(protocol_error) if *protocol_error.kind() == not_found)
}

async fn create_confirm_channel(connection: &Connection) -> lapin::Result<Channel> {
    let channel = connection.create_channel().await?;
    channel.confirm_select(ConfirmSelectOptions::default()).await?;
    Ok(channel)
}

pub fn to_short_string(name: &str) -> Result<ShortString> {
    ShortString::try_new(name).map_err(|_| QueueError(format!("the name {name:?} is longer than 255 bytes")))
}

pub(super) fn to_queue_error(error: lapin::Error) -> QueueError {
    QueueError(error.to_string())
}
