//! The HTTP client of the Anthropic API: base URL, credentials and connection limit. Every request goes through it.

use super::error::{self, ApiErrorResponse};
use super::{ProviderError, ProviderErrorKind};
use crate::redaction::redact_once;
use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Method, Response};
use rustix::process::{Resource, getrlimit};
use secrecy::{ExposeSecret, SecretString};
use std::time::{Duration, Instant};
use tokio::sync::{Semaphore, SemaphorePermit};
use turno_config::http::{USER_AGENT, create_client_builder};
use turno_config::{self as config, ConfigError, Secret};
use url::{Host, Url};

const API_VERSION: &str = "2026-10-21";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The API's own limit is one hour. This ends a stream that a gateway keeps open with only `ping` events.
const TOTAL_TIMEOUT: Duration = Duration::from_hours(2);
/// Below the idle timeout of 60 s that load balancers commonly use.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A disconnect within this time indicates a stale pooled connection. After it, the server may have started processing.
const STALE_CONNECTION_WINDOW: Duration = Duration::from_millis(500);
/// A shorter value is a placeholder for a server that needs no key, and redacting it would corrupt ordinary words.
const MIN_SECRET_BYTES: usize = 8;
const MAX_MESSAGE_BYTES: usize = 1000;

pub struct ApiClient {
    root_url: Url,
    base_url: Secret,
    key: Secret,
    headers: Vec<(HeaderName, Secret)>,
    idle_timeout: Duration,
    max_connections: usize,
    connection_permits: Semaphore,
    /// Built on first use, since loading the system's root certificates would slow down every command.
    client: Mutex<Option<Client>>,
}

/// The resolved secrets of one request. They are kept until it ends, so that they are redacted even after a rotation.
pub struct ApiSession<'a> {
    api: &'a ApiClient,
    key: SecretString,
    headers: Vec<SecretString>,
    _connection_permit: Option<SemaphorePermit<'a>>,
}

impl ApiClient {
    pub fn new(config: &config::ModelConfig) -> Result<Self, ConfigError> {
        let headers = config.headers.iter().map(|(name, value)| match HeaderName::try_from(name) {
            Ok(name) => Ok((name, value.clone())),
            Err(_) => Err(ConfigError(format!("{name:?} in model.headers is not a valid HTTP header name"))),
        });
        let workspace_header =
            config.workspace_id.clone().map(|id| Ok((HeaderName::from_static("anthropic-workspace-id"), id)));
        let max_connections = get_max_connections();
        Ok(Self {
            root_url: parse_base_url(config.base_url.resolve_text()?.expose_secret())?,
            base_url: config.base_url.clone(),
            key: config.api_key.clone(),
            headers: headers.chain(workspace_header).collect::<Result<_, _>>()?,
            idle_timeout: config.idle_timeout,
            max_connections,
            connection_permits: Semaphore::new(max_connections),
            client: Mutex::new(None),
        })
    }

    pub fn check_secrets(&self) -> Result<(), ConfigError> {
        self.create_session()?.build_headers().map(drop)
    }

    /// Returns the URL of `route` under `/v1`.
    pub fn build_url(&self, route: &[&str]) -> Url {
        let mut url = self.root_url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").extend(route);
        url
    }

    /// Waits until fewer than `max_connections` sessions from this method are open.
    pub async fn acquire_session(&self) -> Result<ApiSession<'_>, ConfigError> {
        let permit = self.connection_permits.acquire().await.expect("the semaphore is never closed");
        Ok(ApiSession { _connection_permit: Some(permit), ..self.create_session()? })
    }

    pub fn create_session(&self) -> Result<ApiSession<'_>, ConfigError> {
        let key = self.key.resolve_text().and_then(|key| match key.expose_secret().trim() {
            "" => Err(ConfigError("it is empty".into())),
            _ => Ok(key),
        });
        let key = key.map_err(|ConfigError(reason)| {
            ConfigError(format!("the model needs an API key, in ANTHROPIC_API_KEY or model.api_key: {reason}"))
        })?;
        let headers = self.headers.iter().map(|(_, value)| value.resolve_text()).collect::<Result<_, _>>()?;
        Ok(ApiSession { api: self, key, headers, _connection_permit: None })
    }

    /// Caches only a success: loading the root certificates fails while the process is out of file descriptors.
    fn get_or_build_client(&self) -> Result<Client, ProviderError> {
        let mut cached = self.client.lock();
        if let Some(client) = &*cached {
            return Ok(client.clone());
        }
        match self.build_client() {
            Ok(client) => Ok(cached.insert(client).clone()),
            Err(error) => Err(ProviderErrorKind::Transient
                .with_message(format!("cannot set up TLS: {}", error::describe_transport_error(error)))),
        }
    }

    fn build_client(&self) -> reqwest::Result<Client> {
        let mut builder = create_client_builder()
            // HTTP/2 would put every stream on one connection, where servers allow about a hundred at a time.
            .http1_only()
            .no_decompression()
            .retry(reqwest::retry::never())
            .user_agent(USER_AGENT)
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(self.idle_timeout)
            .timeout(TOTAL_TIMEOUT)
            .pool_max_idle_per_host(self.max_connections)
            .pool_idle_timeout(POOL_IDLE_TIMEOUT);
        if is_loopback(&self.root_url) {
            builder = builder.no_proxy();
        }
        if self.root_url.scheme() == "http" {
            builder = builder.tls_certs_only([]);
        }
        builder.build()
    }
}

impl ApiSession<'_> {
    /// Sends a request. The inner error is a response with a non-2xx status.
    ///
    /// A server may close a pooled connection just as it is reused, and llama-server closes each one after a stream
    /// despite keep-alive. So a request that is disconnected within `STALE_CONNECTION_WINDOW` is resent, up to
    /// `resend_count` times.
    pub async fn send_request(
        &self,
        method: Method,
        url: &Url,
        body: Option<Bytes>,
        mut resend_count: u32,
    ) -> Result<Result<Response, ApiErrorResponse>, ProviderError> {
        let response = loop {
            let mut request = reqwest::Request::new(method.clone(), url.clone());
            *request.headers_mut() = self.build_headers()?;
            *request.body_mut() = body.clone().map(Into::into);
            let client = self.api.get_or_build_client()?;
            let started_at = Instant::now();
            match client.execute(request).await {
                Ok(response) => break response,
                Err(error)
                    if resend_count > 0 && is_disconnect(&error) && started_at.elapsed() < STALE_CONNECTION_WINDOW =>
                {
                    resend_count -= 1
                }
                Err(error) => return Err(self.classify_transport_error(error)),
            }
        };
        // Boxed, so that the error path does not enlarge the future of every open stream.
        Ok(if response.status().is_success() {
            Ok(response)
        } else {
            Err(Box::pin(ApiErrorResponse::from_response(response)).await)
        })
    }

    pub fn get_url(&self, route: &[&str]) -> Url {
        self.api.build_url(route)
    }

    pub fn classify_transport_error(&self, error: reqwest::Error) -> ProviderError {
        let origin = self.api.root_url.origin().ascii_serialization();
        let idle_timeout = self.api.idle_timeout;
        if error.is_connect() {
            ProviderErrorKind::Transient
                .with_message(format!("cannot reach the model at {origin}: {}", error::describe_transport_error(error)))
        } else if error.is_timeout() {
            ProviderErrorKind::Transient
                .with_possible_cost(format!("the model at {origin} timed out; model.idle_timeout is {idle_timeout:?}"))
        } else {
            ProviderErrorKind::Transient.with_possible_cost(format!(
                "the connection to the model was interrupted: {}",
                error::describe_transport_error(error)
            ))
        }
    }

    /// Redacts both texts of `error`, then truncates them to about `MAX_MESSAGE_BYTES` in total. In the other order, a
    /// truncated secret would not match.
    pub fn redact_error(&self, error: ProviderError) -> ProviderError {
        let summary = self.redact_secrets(error.summary);
        let remaining_bytes = MAX_MESSAGE_BYTES.saturating_sub(summary.len());
        let server_message =
            error.server_message.map(|message| truncate_text(self.replace_secrets(message), remaining_bytes));
        ProviderError { summary, server_message, ..error }
    }

    /// Redacts `text`, then truncates it to `MAX_MESSAGE_BYTES`.
    pub fn redact_secrets(&self, text: String) -> String {
        truncate_text(self.replace_secrets(text), MAX_MESSAGE_BYTES)
    }

    /// Replaces the API key, the values of non-`anthropic-` headers and each `${...}` value of the model's settings.
    fn replace_secrets(&self, text: String) -> String {
        let ApiClient { base_url, key, headers, .. } = self.api;
        let settings = [base_url, key].into_iter().chain(headers.iter().map(|(_, value)| value));
        let referenced_values: Vec<_> =
            settings.flat_map(|secret| secret.resolve_references().unwrap_or_default()).collect();
        let private_headers =
            headers.iter().zip(&self.headers).filter(|((name, _), _)| !name.as_str().starts_with("anthropic-"));
        let origin = self.api.root_url.origin().ascii_serialization();
        let secrets = [&self.key].into_iter().chain(private_headers.map(|(_, value)| value)).chain(&referenced_values);
        let secrets = secrets.map(|secret| secret.expose_secret().trim());
        redact_once(text, secrets.filter(|secret| secret.len() >= MIN_SECRET_BYTES && *secret != origin), "[secret]")
    }

    fn build_headers(&self) -> Result<HeaderMap, ConfigError> {
        let mut map = HeaderMap::with_capacity(6 + self.headers.len());
        map.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        map.insert(const { HeaderName::from_static("anthropic-version") }, HeaderValue::from_static(API_VERSION));
        let key = (const { HeaderName::from_static("x-api-key") }, &self.key);
        let extra_headers = self.api.headers.iter().map(|(name, _)| name.clone()).zip(&self.headers);
        for (name, secret) in [key].into_iter().chain(extra_headers) {
            let mut value = HeaderValue::from_str(secret.expose_secret().trim()).map_err(|_| {
                ConfigError(format!("the model's {name} header must not contain a line break or a control character"))
            })?;
            value.set_sensitive(true);
            map.insert(name, value);
        }
        Ok(map)
    }
}

fn truncate_text(mut text: String, max_bytes: usize) -> String {
    if text.len() > max_bytes {
        text.truncate(text.floor_char_boundary(max_bytes));
        text.push('…');
    }
    text
}

/// A quarter of the soft `RLIMIT_NOFILE`. The rest is for tools, the HTTP server and the store.
fn get_max_connections() -> usize {
    let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptor_limit / 4).clamp(1, 1 << 20) as usize
}

/// Returns the URL of `/v1`, whether or not `base_url` ends in it.
fn parse_base_url(base_url: &str) -> Result<Url, ConfigError> {
    let build_error = |reason: &str| ConfigError(format!("model.base_url (or ANTHROPIC_BASE_URL) {reason}"));
    let mut url = Url::parse(base_url)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| build_error("must be a URL that starts with https:// or http://"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(build_error("must not contain credentials; put an Authorization header in model.headers"));
    }
    let path = url.path().trim_end_matches('/');
    url.set_path(&format!("{}/v1", path.strip_suffix("/v1").unwrap_or(path)));
    Ok(url)
}

fn is_disconnect(error: &reqwest::Error) -> bool {
    !error.is_connect() && !error.is_timeout()
}

/// Requests to a loopback address bypass the proxy, which could not reach it.
fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn base_url_is_normalized_or_rejected() {
        for base_url in ["https://gw.example/claude", "https://gw.example/claude/", " https://gw.example/claude/v1/\n"]
        {
            assert_eq!(parse_base_url(base_url).unwrap().as_str(), "https://gw.example/claude/v1");
        }
        assert_eq!(parse_base_url("http://v1").unwrap().as_str(), "http://v1/v1");
        for invalid_url in ["", "localhost:8080", "api.anthropic.com", "https://me:hunter2@gw.example"] {
            assert!(parse_base_url(invalid_url).unwrap_err().0.starts_with("model.base_url"), "{invalid_url}");
        }
    }
}
