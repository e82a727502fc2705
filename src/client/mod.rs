//! The HTTP client behind every command.

mod data_directory;
mod events;
mod settings;

pub use data_directory::{EmbeddedServer, WorkerMode};
pub use events::TaskEventStream;

use crate::error::{CliError, Result};
use bytes::Bytes;
use data_directory::ServerConnection;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::time::{Duration, Instant};
use turno_types::api::{Batch, Page, Problem, Task};
use turno_types::id::{BatchId, TaskId};
use turno_types::text::describe_root_cause;

/// The maximum number of items in one API request or response.
pub const MAX_PAGE_SIZE: usize = 1000;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// A command on a large batch responds only after it was applied to every task.
const WRITE_TIMEOUT: Duration = Duration::from_mins(30);

pub struct Client {
    http: reqwest::Client,
    server: ServerTarget,
}

pub enum ServerTarget {
    Remote(String),
    Embedded(EmbeddedServer),
}

/// A successful response, whose body is still to be read.
pub struct ApiResponse {
    response: Response,
    connection: ServerConnection,
}

impl Client {
    pub fn new(server: ServerTarget, token: &SecretString) -> Result<Self> {
        let mut bearer = HeaderValue::try_from(format!("Bearer {}", token.expose_secret()))
            .map_err(|_| CliError::usage("the token has characters that HTTP cannot carry"))?;
        bearer.set_sensitive(true);
        let mut headers = HeaderMap::from_iter([(AUTHORIZATION, bearer)]);
        // Links submitted tasks to the trace of the calling process.
        if let Some(traceparent) = std::env::var("TRACEPARENT").ok().and_then(|value| value.trim().parse().ok()) {
            headers.insert("traceparent", traceparent);
        }
        let mut http = turno_config::http::create_client_builder()
            .default_headers(headers)
            .connect_timeout(CONNECT_TIMEOUT)
            // On a reused connection, a stopped server is indistinguishable from a lost response.
            .pool_max_idle_per_host(0);
        if !matches!(&server, ServerTarget::Remote(url) if url.starts_with("https:")) {
            // A proxy would read the token, and loading the system's certificates would take most of a command's time.
            http = http.no_proxy().tls_certs_only([]);
        }
        Ok(Self { http: http.build().map_err(|error| CliError::failed(describe_root_cause(&error)))?, server })
    }

    /// Whether work that is accepted now has to wait for `turno serve`.
    pub async fn is_idle(&self) -> bool {
        matches!(&self.server, ServerTarget::Embedded(server) if server.is_idle().await)
    }

    /// Stops the node that this client started, if it did. The client can still be used.
    pub async fn stop_embedded_node(&self) {
        if let ServerTarget::Embedded(server) = &self.server {
            server.stop_node().await;
        }
    }

    pub async fn get_task(&self, id: TaskId) -> Result<Task> {
        self.get_json(&format!("/v1/tasks/{id}"), &()).await
    }

    pub async fn get_batch(&self, id: BatchId) -> Result<Batch> {
        self.get_json(&format!("/v1/batches/{id}"), &()).await
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T> {
        self.send_request(Method::GET, path, |request| Ok(request.query(query).timeout(READ_TIMEOUT)))
            .await?
            .read_json()
            .await
    }

    pub async fn post_json<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.send_request(Method::POST, path, |request| Ok(request.json(body).timeout(WRITE_TIMEOUT)))
            .await?
            .read_json()
            .await
    }

    /// The paginator sets `limit` and `after`, so `filter` must not.
    pub fn list_pages<F: Serialize>(&self, path: &'static str, filter: F) -> Paginator<'_, F> {
        Paginator { client: self, path, filter, remaining_count: usize::MAX, after: None }
    }

    /// `build` is called again only after a connection failure, when the request was not sent.
    pub async fn send_request(
        &self,
        method: Method,
        path: &str,
        build: impl Fn(RequestBuilder) -> Result<RequestBuilder>,
    ) -> Result<ApiResponse> {
        let started_at = Instant::now();
        loop {
            let (connection, connect_timeout) = match &self.server {
                ServerTarget::Remote(url) => {
                    (Some(ServerConnection { url: url.clone(), shared_lock: None }), Duration::ZERO)
                }
                ServerTarget::Embedded(server) => (server.acquire_connection().await?, server.get_connect_timeout()),
            };
            let error = match connection {
                None => {
                    CliError::unavailable("another process has locked the data directory, and accepts no connections")
                }
                Some(connection) => match build(self.http.request(method.clone(), connection.url.clone() + path))?
                    .send()
                    .await
                {
                    Ok(response) => return ApiResponse { response, connection }.check_status().await,
                    Err(error) if !error.is_connect() => return Err(build_connection_error(&connection.url, &error)),
                    Err(error) => CliError::unavailable(format!(
                        "cannot reach the server at {}: {}",
                        connection.url,
                        describe_root_cause(&error)
                    )),
                },
            };
            if started_at.elapsed() >= connect_timeout {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl ApiResponse {
    pub async fn read_json<T: DeserializeOwned>(self) -> Result<T> {
        let url = &self.connection.url;
        let body = self.response.bytes().await.map_err(|error| build_connection_error(url, &error))?;
        serde_json::from_slice(&body).map_err(|error| build_protocol_error(url, error))
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub async fn read_chunk(&mut self) -> Result<Option<Bytes>> {
        self.response.chunk().await.map_err(|error| build_connection_error(&self.connection.url, &error))
    }

    async fn check_status(self) -> Result<Self> {
        let status = self.response.status();
        if status.is_success() {
            return Ok(self);
        }
        let url = self.connection.url.clone();
        Err(self.read_json::<Problem>().await.map_or_else(|_| build_protocol_error(&url, status), CliError::from))
    }
}

/// A list, read a page at a time.
pub struct Paginator<'a, F> {
    client: &'a Client,
    path: &'static str,
    filter: F,
    remaining_count: usize,
    after: Option<String>,
}

impl<F: Serialize> Paginator<'_, F> {
    pub fn with_limit(self, items: Option<usize>) -> Self {
        Self { remaining_count: items.unwrap_or(usize::MAX), ..self }
    }

    pub async fn next_page<T: DeserializeOwned>(&mut self) -> Result<Option<Vec<T>>> {
        if self.remaining_count == 0 {
            return Ok(None);
        }
        let paging =
            turno_types::api::Paging { limit: Some(self.remaining_count.min(MAX_PAGE_SIZE)), after: self.after.take() };
        let build = |request: RequestBuilder| Ok(request.query(&self.filter).query(&paging).timeout(READ_TIMEOUT));
        let page: Page<T> = self.client.send_request(Method::GET, self.path, build).await?.read_json().await?;
        self.remaining_count =
            if page.next.is_some() { self.remaining_count.saturating_sub(page.items.len()) } else { 0 };
        self.after = page.next;
        Ok(Some(page.items))
    }

    /// Returns the cursor of the next page, if there is one.
    pub fn get_next_cursor(&self) -> Option<&str> {
        self.after.as_deref()
    }
}

fn build_connection_error(url: &str, error: &reqwest::Error) -> CliError {
    CliError::unavailable(format!("the connection to the server at {url} broke: {}", describe_root_cause(error)))
}

fn build_protocol_error(url: &str, cause: impl std::fmt::Display) -> CliError {
    CliError::unavailable(format!("the answer from {url} is not one that this version of Turno gives: {cause}"))
}
