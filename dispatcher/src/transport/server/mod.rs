//! The HTTP server: accepts connections within the process's file descriptor limit, and times out stalled clients.

mod connections;
mod io;
mod readiness;

use crate::Dispatcher;
use crate::services::ServiceError;
use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, Request};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use connections::{Connection, ConnectionTable};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use io::{RequestBody, ResponseBody, Socket};
use rustix::process::{Resource, getrlimit};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

/// The server takes one in this many file descriptors. A connection may also hold a temporary file, and the worker's
/// tools and model take three quarters.
const DESCRIPTOR_SHARE: u64 = 8;
const MAX_HEADER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct ServerLimits {
    pub max_connections: usize,
    /// For a request's complete header, from the connection's start or the previous response. So it is also the idle
    /// timeout.
    pub header_timeout: Duration,
    /// For the client to send more of a request's body, or to read more of a response.
    pub stall_timeout: Duration,
}

impl Default for ServerLimits {
    fn default() -> Self {
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            max_connections: (descriptor_limit / DESCRIPTOR_SHARE).clamp(8, 1 << 20) as usize,
            header_timeout: Duration::from_secs(30),
            stall_timeout: Duration::from_secs(60),
        }
    }
}

/// Tells whether a request has valid credentials. That only protects its connection from eviction: routes check access.
pub type Authenticator = Box<dyn Fn(&HeaderMap) -> bool + Send + Sync>;

/// Accepts a user's token or a dashboard session.
pub fn build_authenticator(dispatcher: Arc<Dispatcher>) -> Authenticator {
    Box::new(move |headers| {
        crate::transport::http::authenticate_token(&dispatcher, headers).is_ok()
            || crate::transport::dashboard::has_session(&dispatcher, headers)
    })
}

pub struct HttpServer {
    routes: TowerToHyperService<Router>,
    authenticator: Authenticator,
    limits: ServerLimits,
    connections: Arc<ConnectionTable>,
}

impl HttpServer {
    pub fn new(router: Router, authenticator: Authenticator, limits: ServerLimits) -> Self {
        let connections = ConnectionTable::new(limits.max_connections);
        Self { routes: TowerToHyperService::new(router), authenticator, limits, connections }
    }

    /// After `shutdown`, closes the listener and returns when the requests in progress have finished.
    pub async fn serve_connections(self, mut listener: TcpListener, shutdown: CancellationToken) {
        let server = Arc::new(self);
        let mut tasks = JoinSet::new();
        let accept_connections = async {
            loop {
                let (stream, _) = Listener::accept(&mut listener).await;
                let connection = server.connections.admit_connection().await;
                tasks.spawn(server.clone().serve_connection(stream, connection, shutdown.clone()));
                while tasks.try_join_next().is_some() {}
            }
        };
        shutdown.run_until_cancelled(accept_connections).await;
        drop(listener);
        while tasks.join_next().await.is_some() {}
    }

    async fn serve_connection(
        self: Arc<Self>,
        stream: TcpStream,
        connection: Arc<Connection>,
        shutdown: CancellationToken,
    ) {
        let socket = Socket::new(stream, connection.clone(), self.limits.stall_timeout);
        let service = service_fn(|request| {
            let response = self.clone().handle_request(request, connection.clone());
            async move { Ok::<_, Infallible>(response.await) }
        });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(self.limits.header_timeout)
            .max_header_size(MAX_HEADER_BYTES);
        let mut http = pin!(builder.serve_connection(TokioIo::new(socket), service));
        let serve = async {
            if shutdown.run_until_cancelled(http.as_mut()).await.is_none() {
                http.as_mut().graceful_shutdown();
                _ = http.await;
            }
        };
        connection.eviction.run_until_cancelled(serve).await;
    }

    async fn handle_request(self: Arc<Self>, request: Request<Incoming>, connection: Arc<Connection>) -> Response {
        let admission = match request.uri().path() {
            "/healthz" => Ok(()),
            "/readyz" => readiness::check_process(&self.connections).await,
            _ if (self.authenticator)(request.headers()) => connection.begin_request(),
            _ => Ok(()),
        };
        if let Err(detail) = admission {
            return ServiceError::Unavailable(detail.to_string()).into_response();
        }
        let request = request.map(|body| Body::new(RequestBody::new(body, &connection, self.limits.stall_timeout)));
        let Ok(response) = self.routes.call(request).await;
        response.map(|body| Body::new(ResponseBody::new(body, connection)))
    }
}

#[derive(Debug, thiserror::Error)]
enum Overload {
    #[error("{0} requests are in progress, which is the limit; retry, or raise the server's `ulimit -n`")]
    Requests(usize),
    #[error("no blocking thread became free within {0:?}")]
    BlockingThreads(Duration),
    #[error("the process cannot open a file: {0}")]
    Descriptors(std::io::Error),
}
