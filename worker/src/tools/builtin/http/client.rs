//! HTTP clients that send a request at most once, and never after its send deadline.

use crate::tools::call::{check_deadline, format_error_chain};
use crate::tools::pending_connections::PendingConnections;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream;
use parking_lot::Mutex;
use reqwest::header::CONTENT_LENGTH;
use reqwest::redirect::Policy;
use reqwest::{Body, Client, ClientBuilder, Request, Response};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};
use tower_service::Service;
use turno_config::http::{USER_AGENT, create_client_builder};
use turno_types::tool::{ToolError, ToolErrorKind};
use url::Position;

/// A request on a connection that the server has just closed looks like one whose response was lost. No common server
/// closes an idle connection this soon.
pub const WRITE_POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(1);

const MAX_REDIRECTS: usize = 5;

/// Built on first use, since loading the system's certificates takes longer than most commands do.
pub struct HttpClients {
    read_client: Mutex<Option<Client>>,
    write_client: Mutex<Option<Client>>,
    max_idle_connections_per_host: usize,
}

impl HttpClients {
    pub fn new(max_idle_connections_per_host: usize) -> Self {
        Self { read_client: Mutex::default(), write_client: Mutex::default(), max_idle_connections_per_host }
    }

    /// Follows redirects within the origin, where the request's secrets are already known.
    pub fn get_read_client(&self) -> Result<Client, ToolError> {
        let redirects = || {
            Policy::custom(|redirect| {
                let earlier = redirect.previous();
                let next = redirect.url().origin();
                let is_allowed = earlier.len() <= MAX_REDIRECTS && earlier.iter().all(|url| url.origin() == next);
                if is_allowed { redirect.follow() } else { redirect.stop() }
            })
        };
        self.get_or_build_client(&self.read_client, |builder| {
            builder.redirect(redirects()).pool_idle_timeout(Duration::from_secs(30))
        })
    }

    pub fn get_write_client(&self) -> Result<Client, ToolError> {
        self.get_or_build_client(&self.write_client, |builder| builder.pool_idle_timeout(WRITE_POOL_IDLE_TIMEOUT))
    }

    /// Caches only a success: loading certificates can fail transiently, such as when no file descriptor is free.
    fn get_or_build_client(
        &self,
        cache: &Mutex<Option<Client>>,
        configure: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<Client, ToolError> {
        let mut cache = cache.lock();
        if let Some(client) = &*cache {
            return Ok(client.clone());
        }
        let builder = create_client_builder()
            .user_agent(USER_AGENT)
            // HTTP/2 would queue requests behind a server's limit on streams, and send them late.
            .http1_only()
            .retry(reqwest::retry::never())
            .referer(false)
            .pool_max_idle_per_host(self.max_idle_connections_per_host)
            .connector_layer(tower_layer::layer_fn(DeadlineConnector::new));
        let client = configure(builder)
            .build()
            .map_err(|error| ToolErrorKind::NotSent.with_message(format_error_chain(&error)))?;
        Ok(cache.insert(client).clone())
    }
}

/// Sends `request` if it gets a connection before both `send_deadline` and `deadline`.
pub async fn send_request(
    client: &Client,
    request: Request,
    send_deadline: Option<Instant>,
    deadline: Instant,
) -> Result<Response, ToolError> {
    let context = RequestContext { server: request.url()[..Position::BeforePath].into(), send_deadline, deadline };
    REQUEST_CONTEXT
        .scope(context, client.execute(request))
        .await
        .map_err(|error| classify_transport_error(&error.without_url()))
}

/// Checks `send_deadline` when the body is first polled. A request queues for the connection's writer task, and the
/// process may stall meanwhile. That task polls the body just before it writes the first byte, and writes nothing on an
/// error. A request with such a body cannot follow a redirect.
pub fn enforce_send_deadline(request: &mut Request, send_deadline: Option<Instant>) {
    let Some(body) = request.body().and_then(Body::as_bytes).map(Bytes::copy_from_slice) else { return };
    request.headers_mut().insert(CONTENT_LENGTH, body.len().into());
    let checked_body = async move { check_deadline(send_deadline).map(|()| body).map_err(SendDeadlineError) };
    *request.body_mut() = Some(Body::wrap_stream(stream::once(checked_body)));
}

pub fn classify_transport_error(error: &reqwest::Error) -> ToolError {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |&error| error.source());
    if let Some(SendDeadlineError(error)) = causes.find_map(|cause| cause.downcast_ref()) {
        return error.clone();
    }
    let kind = match error {
        _ if error.is_builder() => ToolErrorKind::Rejected,
        _ if error.is_connect() => ToolErrorKind::NotSent,
        _ => ToolErrorKind::Unknown,
    };
    kind.with_message(format_error_chain(error))
}

#[derive(Clone)]
struct RequestContext {
    server: String,
    send_deadline: Option<Instant>,
    deadline: Instant,
}

tokio::task_local! {
    /// The only way to pass a request's deadlines to the connector.
    static REQUEST_CONTEXT: RequestContext;
}

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
struct SendDeadlineError(ToolError);

type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// A connector that fails instead of returning a connection after the deadline, since a request is sent as soon as it
/// has one.
struct DeadlineConnector<S, C> {
    connector: S,
    pending_connections: Arc<PendingConnections<Result<C, AnyError>>>,
}

impl<S, C> DeadlineConnector<S, C> {
    fn new(connector: S) -> Self {
        Self { connector, pending_connections: Arc::default() }
    }
}

impl<S: Clone, C> Clone for DeadlineConnector<S, C> {
    fn clone(&self) -> Self {
        Self { connector: self.connector.clone(), pending_connections: self.pending_connections.clone() }
    }
}

impl<S, C, Destination> Service<Destination> for DeadlineConnector<S, C>
where
    S: Service<Destination, Response = C, Error = AnyError, Future: Send + 'static>,
    C: Send + 'static,
{
    type Response = C;
    type Error = AnyError;
    type Future = BoxFuture<'static, Result<C, AnyError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), AnyError>> {
        self.connector.poll_ready(context)
    }

    fn call(&mut self, destination: Destination) -> Self::Future {
        let connect = self.connector.call(destination);
        let pending_connections = self.pending_connections.clone();
        let Ok(RequestContext { server, send_deadline, deadline }) = REQUEST_CONTEXT.try_get() else {
            return Box::pin(connect);
        };
        Box::pin(async move {
            timeout_at(deadline, pending_connections.acquire_connection(server, send_deadline, connect))
                .await?
                .map_err(SendDeadlineError)?
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    #[test]
    fn a_failure_to_build_a_client_is_not_cached() {
        let clients = HttpClients::new(1);
        let result = clients.get_or_build_client(&clients.write_client, |builder| builder.user_agent("invalid\n"));
        assert_eq!(result.unwrap_err().kind, ToolErrorKind::NotSent);
        clients.get_write_client().unwrap();
    }

    #[tokio::test]
    async fn a_request_past_its_deadline_writes_nothing_to_an_open_connection() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let client = create_client_builder().no_proxy().build().unwrap();
        let post = async |send_deadline| {
            let mut request = client.post(&url).body("{}").build().unwrap();
            enforce_send_deadline(&mut request, send_deadline);
            client.execute(request).await.map(drop).map_err(|error| classify_transport_error(&error).kind)
        };
        let server = async {
            let mut connection = listener.accept().await.unwrap().0;
            let mut first = Vec::new();
            let mut rest = Vec::new();
            while !first.ends_with(b"\r\n\r\n{}") {
                first.push(connection.read_u8().await.unwrap());
            }
            connection.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
            connection.read_to_end(&mut rest).await.unwrap();
            rest
        };
        let posts = async { [post(None).await, post(Some(Instant::now() - WRITE_POOL_IDLE_TIMEOUT)).await] };
        assert_eq!(tokio::join!(posts, server), ([Ok(()), Err(ToolErrorKind::NotSent)], Vec::new()));
    }
}
