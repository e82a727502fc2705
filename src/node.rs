//! Assembles one process: a store and a queue, with a dispatcher, a worker, or both.

mod builder;
mod client;

pub use builder::{NodeBuilder, define_tool};
pub use client::{ClientError, NodeClient};

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use secrecy::{ExposeSecret, SecretString};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use turno_backends::amqp::AmqpQueue;
use turno_backends::amqp::Broker;
use turno_backends::memory::LocalQueue;
use turno_backends::redis::RedisStore;
use turno_backends::sqlite::SqliteStore;
use turno_config::{Config, ConfigError};
use turno_core::repository::Repository;
use turno_core::telemetry::metrics;
use turno_dispatcher::Dispatcher;
use turno_dispatcher::consumers::spans::TraceExporter;
use turno_dispatcher::consumers::{self, FeedConsumer, ReviewPublisher, WebhookConsumer};
use turno_dispatcher::transport::amqp::DecisionConsumer;
use turno_dispatcher::transport::server::{Authenticator, HttpServer, ServerLimits, build_authenticator};
use turno_dispatcher::transport::{dashboard, http};
use turno_store::queue::{Queue, QueueError};
use turno_store::{Store, StoreError};
use turno_worker::Worker;
use turno_worker::providers::{ClaudeProvider, ModelProvider};
use turno_worker::tools::{CustomTools, ToolRegistry};

/// The file in the data directory with the URL of the last process that held its lock.
const URL_FILE: &str = "url";
/// How long requests in flight may take to finish once the server is stopping.
const REQUEST_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the feed's consumers then have to catch up. They read the remainder after the next start.
const CONSUMER_DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// The roles that a node runs. The default is a dispatcher and a worker, on the configured port.
#[derive(Clone, Copy)]
pub struct NodeOptions {
    pub runs_dispatcher: bool,
    pub runs_worker: bool,
    /// The worker starts even with no key for the model.
    pub allows_missing_api_key: bool,
    /// Listen on a free loopback port, and not where the configuration says.
    pub uses_ephemeral_port: bool,
}

impl Default for NodeOptions {
    fn default() -> Self {
        Self { runs_dispatcher: true, runs_worker: true, allows_missing_api_key: false, uses_ephemeral_port: false }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("{0}")]
    Config(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("another Turno process holds the data directory; stop it, or give this one another `data_dir`")]
    Locked,
}

impl From<ConfigError> for NodeError {
    fn from(error: ConfigError) -> Self {
        Self::Config(error.0)
    }
}

impl From<QueueError> for NodeError {
    fn from(error: QueueError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<StoreError> for NodeError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Locked { .. } => Self::Locked,
            StoreError::Unavailable(_) => Self::Unavailable(error.to_string()),
            _ => Self::Config(error.to_string()),
        }
    }
}

pub struct Backend {
    pub store: Arc<dyn Store>,
    pub queue: Arc<dyn Queue>,
    /// In a cluster, for the queues that ops systems use.
    pub broker: Option<Broker>,
}

pub async fn connect_backend(config: &Config) -> Result<Backend, NodeError> {
    let Some(cluster) = &config.backend.cluster else {
        let store = Arc::new(SqliteStore::open(&config.backend.data_dir)?);
        return Ok(Backend { store, queue: Arc::new(LocalQueue::new()), broker: None });
    };
    let redis_url = cluster.redis_url.resolve_text()?;
    let amqp_url = cluster.amqp_url.resolve_text()?;
    let namespace = &config.backend.namespace;
    let ca_file = cluster.ca_file.as_deref();
    let (store, queue) = tokio::join!(
        RedisStore::connect(redis_url.expose_secret(), namespace, cluster.redis_is_durable, ca_file),
        AmqpQueue::connect(amqp_url.expose_secret(), namespace, ca_file),
    );
    let store = store?;
    let queue = queue?;
    Ok(Backend { store: Arc::new(store), broker: Some(queue.get_broker().clone()), queue: Arc::new(queue) })
}

/// Returns the URL at which a client should look for the server, which may not be running.
pub fn find_server_url(config: &Config) -> Option<String> {
    match config.backend.cluster {
        Some(_) => Some(format_url(config.server.listen)),
        None => std::fs::read_to_string(config.backend.data_dir.join(URL_FILE)).ok().filter(|url| !url.is_empty()),
    }
}

/// A running dispatcher, worker, or both. Call [`Node::stop_services`] to drain it; dropping it aborts its services.
pub struct Node {
    config: Arc<Config>,
    url: Option<String>,
    dispatcher: Option<Arc<Dispatcher>>,
    /// Workers stop before servers. Each group has its own cancellation token.
    workers: (CancellationToken, JoinSet<()>),
    servers: (CancellationToken, JoinSet<()>),
    /// These are safe to drop at any moment.
    background: JoinSet<()>,
}

impl Node {
    async fn start_services(
        config: Arc<Config>,
        options: NodeOptions,
        custom_tools: CustomTools,
        model_provider: Option<Arc<dyn ModelProvider>>,
    ) -> Result<Self, NodeError> {
        if config.backend.cluster.is_none() && !options.runs_dispatcher {
            let remedy = "set `amqp_url` and `redis_url` under [backend], or use `turno serve`";
            return Err(NodeError::Config(format!("a separate worker needs a cluster; {remedy}")));
        }
        // Report configuration errors before the back end is opened.
        let create_provider =
            if options.allows_missing_api_key { ClaudeProvider::new_without_key_check } else { ClaudeProvider::new };
        let worker_dependencies = if options.runs_worker {
            let model: Arc<dyn ModelProvider> = match model_provider {
                Some(provider) => provider,
                None => Arc::new(create_provider(&config.model)?),
            };
            Some((model, Arc::new(ToolRegistry::with_custom_tools(config.clone(), &custom_tools)?)))
        } else {
            None
        };
        let spans = if options.runs_dispatcher { TraceExporter::from_env(&config)? } else { None };
        let webhooks = if options.runs_dispatcher { WebhookConsumer::build_all(&config)? } else { Vec::new() };
        let Backend { store, queue, broker } = connect_backend(&config).await?;
        let repository = Repository::open(store, rand::random()).await?;
        let mut node = Self {
            config: config.clone(),
            url: None,
            dispatcher: None,
            workers: Default::default(),
            servers: Default::default(),
            background: JoinSet::new(),
        };
        let background_repository = repository.clone();
        node.background.spawn(async move { background_repository.run_background().await });

        if options.runs_dispatcher {
            let mut feed_consumers: Vec<Box<dyn FeedConsumer>> = Vec::new();
            feed_consumers.extend(spans.map(|spans| Box::new(spans) as _));
            feed_consumers.extend(webhooks.into_iter().map(|webhook| Box::new(webhook) as _));
            if let Some(broker) = &broker {
                feed_consumers.push(Box::new(ReviewPublisher::declare_queue(broker.clone()).await?));
            }
            let dispatcher = Dispatcher::new(
                config.clone(),
                repository.clone(),
                queue.clone(),
                feed_consumers,
                node.servers.0.clone(),
            )?;
            node.dispatcher = Some(dispatcher.clone());
            let address =
                if options.uses_ephemeral_port { (Ipv4Addr::LOCALHOST, 0).into() } else { config.server.listen };
            let listener = bind_listener(address, "server")?;
            dispatcher.recover_tasks().await?;
            if let Err(error) = dispatcher.audit.remove_archive_drafts() {
                tracing::error!("{error}");
            }
            if let Some(broker) = broker {
                node.servers
                    .1
                    .spawn(DecisionConsumer::declare_queue(broker).await?.consume_decisions(dispatcher.clone()));
            }
            let router = dashboard::add_dashboard_routes(http::build_router(dispatcher.clone()), dispatcher.clone());
            let url = node.spawn_server(listener, router, build_authenticator(dispatcher.clone()));
            if config.backend.cluster.is_none() {
                let url_path = config.backend.data_dir.join(URL_FILE);
                std::fs::write(&url_path, &url)
                    .map_err(|error| NodeError::Unavailable(format!("{}: {error}", url_path.display())))?;
            }
            node.url = Some(url);
            node.background.spawn(async move { match dispatcher.run_background().await {} });
        } else if let Some(address) = config.worker.listen {
            let router = build_probe_router(repository.clone(), queue.clone());
            node.url = Some(node.spawn_server(bind_listener(address, "worker")?, router, Box::new(|_| false)));
        }
        if let Some((model, tools)) = worker_dependencies {
            let worker = Worker::new(config, repository, queue, model, tools.clone(), node.workers.0.clone());
            node.workers.1.spawn(async move {
                worker.run_until_stopped().await;
                tools.close_servers().await;
            });
        }
        Ok(node)
    }

    /// Returns the base URL of the API and the dashboard, or of a separate worker's health checks and metrics.
    pub fn get_url(&self) -> Option<String> {
        self.url.clone()
    }

    /// Returns the bearer token of the owner, who exists only if the configuration has no `[users]`.
    pub fn load_owner_token(&self) -> Result<SecretString, ClientError> {
        if !self.config.users.is_empty() {
            return Err(ClientError::NoOwnerToken);
        }
        Ok(turno_dispatcher::auth::load_owner_token(&self.config)?)
    }

    /// Returns a client that acts as the user whose token is `token`.
    pub fn create_client(&self, token: SecretString) -> Result<NodeClient, ClientError> {
        let url = self.get_url().filter(|_| self.dispatcher.is_some()).ok_or(ClientError::NoDispatcher)?;
        NodeClient::new(url, token)
    }

    /// Returns a client that uses [`Self::load_owner_token`].
    pub fn create_owner_client(&self) -> Result<NodeClient, ClientError> {
        self.create_client(self.load_owner_token()?)
    }

    /// Stops the node gracefully. The worker drains first, so that the API stays available meanwhile.
    pub async fn stop_services(mut self) {
        self.workers.0.cancel();
        self.workers.1.join_all().await;
        self.servers.0.cancel();
        _ = tokio::time::timeout(REQUEST_DRAIN_TIMEOUT, self.servers.1.join_all()).await;
        if let Some(dispatcher) = &self.dispatcher {
            consumers::wait_for_consumers(&dispatcher.consumers, CONSUMER_DRAIN_TIMEOUT).await;
        }
        self.background.shutdown().await;
    }

    fn spawn_server(
        &mut self,
        (listener, address): (TcpListener, SocketAddr),
        router: Router,
        authenticator: Authenticator,
    ) -> String {
        let server = HttpServer::new(router, authenticator, ServerLimits::default());
        self.servers.1.spawn(server.serve_connections(listener, self.servers.0.clone()));
        format_url(address)
    }
}

fn bind_listener(address: SocketAddr, table: &str) -> Result<(TcpListener, SocketAddr), NodeError> {
    let bind = || -> std::io::Result<_> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let bound_address = socket.local_addr()?;
        Ok((socket.listen(4096)?, bound_address))
    };
    bind().map_err(|error| {
        NodeError::Config(format!("cannot listen on {address}: {error}; change `listen` under [{table}]"))
    })
}

fn format_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("http://{address}")
}

/// Builds the only routes that a separate worker serves: health checks and metrics.
fn build_probe_router(repository: Arc<Repository>, queue: Arc<dyn Queue>) -> Router {
    let ready = async move || {
        let to_unavailable = |error: String| (StatusCode::SERVICE_UNAVAILABLE, error + "\n");
        repository.check_health().await.map_err(|error| to_unavailable(error.to_string()))?;
        queue.check_health().await.map(|()| "ready\n").map_err(|error| to_unavailable(error.to_string()))
    };
    let metrics = async || ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::WORKER_METRICS.encode_text());
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready)).route("/metrics", get(metrics))
}
