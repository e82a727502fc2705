//! The connection to Redis, reopened after any failure.

use super::durability_check;
use super::keys::{KeyKind, Keyspace};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, ErrorKind, FromRedisValue, IntoConnectionInfo};
use redis::{Pipeline, RedisError, RedisResult, ScriptInvocation, TlsCertificates, cmd};
use std::path::Path;
use std::time::Duration;
use turno_store::reconnect::ConnectionManager;
use turno_store::{FORMAT_VERSION, Result, StoreError, check_format_version, run_with_timeout};

/// After a failed attempt to connect, callers get its error for this long.
pub const RECONNECT_DELAY: Duration = Duration::from_millis(100);

pub struct RedisConnectionManager {
    pub client: Client,
    pub keyspace: Keyspace,
    assume_durable: bool,
    manager: ConnectionManager<MultiplexedConnection, StoreError>,
}

impl RedisConnectionManager {
    pub fn new(url: &str, namespace: &str, assume_durable: bool, ca_file: Option<&Path>) -> Result<Self> {
        // The parser's error may quote the URL, including its password.
        let malformed_message =
            "`redis_url` is malformed; it should look like redis://user:password@host:6379/0, or rediss://";
        let info = url.into_connection_info().map_err(|_| StoreError::Incompatible(malformed_message.into()))?;
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = match ca_file.filter(|_| matches!(info.addr(), ConnectionAddr::TcpTls { .. })) {
            None => Client::open(info).map_err(to_store_error)?,
            Some(path) => {
                let to_ca_file_error =
                    |reason: String| StoreError::Incompatible(format!("cannot use {}: {reason}", path.display()));
                let root_cert = Some(std::fs::read(path).map_err(|error| to_ca_file_error(error.to_string()))?);
                Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert })
                    .map_err(|error| to_ca_file_error(error.to_string()))?
            }
        };
        Ok(Self {
            client,
            keyspace: Keyspace(namespace.into()),
            assume_durable,
            manager: ConnectionManager::new(RECONNECT_DELAY),
        })
    }

    pub async fn run_pipeline<T: FromRedisValue>(&self, pipeline: &Pipeline) -> Result<Vec<T>> {
        if pipeline.is_empty() {
            return Ok(Vec::new());
        }
        self.run_request(|mut connection| async move { pipeline.query_async(&mut connection).await }).await
    }

    /// Loads the script first if it is not in the server's cache.
    pub async fn invoke_script<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> Result<T> {
        self.run_request(|mut connection| async move { script.invoke_async(&mut connection).await }).await
    }

    /// Never retries, because a failed request may have been executed.
    async fn run_request<T, F>(&self, request: impl FnOnce(MultiplexedConnection) -> F) -> Result<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let connect = || async { self.connect().await.map_err(|error| self.add_address(error)) };
        let mut used_session = None;
        let result = run_with_timeout(async {
            let session = used_session.insert(self.manager.get_session(|_| true, connect).await?);
            Ok(request(MultiplexedConnection::clone(session)).await)
        })
        .await;
        // After a timeout or READONLY the address may resolve to another server, which only a new connection reaches.
        let is_reusable = match &result {
            Ok(Ok(_)) => true,
            Ok(Err(error)) => error.code() == Some("OOM"),
            Err(_) => false,
        };
        if let Some(session) = used_session.filter(|_| !is_reusable) {
            session.mark_broken();
        }
        result?.map_err(|error| self.add_address(to_store_error(error)))
    }

    /// Checks durability on every connection, because a restarted server may have different settings.
    async fn connect(&self) -> Result<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let mut connection =
            self.client.get_multiplexed_async_connection_with_config(&config).await.map_err(to_store_error)?;
        durability_check::check_durability(&mut connection, self.assume_durable).await?;

        match self.get_or_set_format_version(&mut connection).await.map_err(to_store_error)? {
            Some(version) => check_format_version(version).map(|()| connection),
            None => Ok(connection),
        }
    }

    /// Returns the stored version, or `None` after initializing a new namespace.
    async fn get_or_set_format_version(&self, connection: &mut MultiplexedConnection) -> RedisResult<Option<i64>> {
        let key = self.keyspace.build_key(KeyKind::Internal, "format");
        let version: Option<i64> = cmd("GET").arg(&key).query_async(connection).await?;
        if version.is_none() {
            cmd("SET").arg(&key).arg(i64::from(FORMAT_VERSION)).arg("NX").exec_async(connection).await?;
        }
        Ok(version)
    }

    fn add_address(&self, error: StoreError) -> StoreError {
        match error {
            StoreError::Unavailable(reason) => {
                StoreError::Unavailable(format!("Redis at {}: {reason}", self.client.get_connection_info().addr()))
            }
            other => other,
        }
    }
}

pub(super) fn to_store_error(error: RedisError) -> StoreError {
    match (error.kind(), error.code()) {
        (ErrorKind::AuthenticationFailed, _) | (_, Some("NOAUTH" | "WRONGPASS")) => {
            StoreError::Incompatible("Redis rejected the login; check the user and password in `redis_url`".into())
        }
        (ErrorKind::UnexpectedReturnType, _) | (_, Some("WRONGTYPE")) => StoreError::Corrupt(error.to_string()),
        (_, Some("OOM")) => StoreError::Unavailable("it has reached `maxmemory`; raise the limit".into()),
        (_, Some("READONLY")) => {
            StoreError::Unavailable("it is a read-only replica; `redis_url` must point to the primary".into())
        }
        _ => StoreError::Unavailable(error.to_string()),
    }
}
