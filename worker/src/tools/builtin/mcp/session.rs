//! One connection to an MCP server, with either the `initialize` handshake or stateless discovery.

use super::repair::{RepairingHttpClient, repair_stdout};
use crate::resilience::retry_after;
use crate::tools::builtin::http::client::{self, WRITE_POOL_IDLE_TIMEOUT};
use crate::tools::builtin::http::request;
use crate::tools::builtin::http::status::classify_status;
use crate::tools::call::format_error_chain;
use crate::tools::output::{BoundedBuffer, MAX_ERROR_BYTES, RawOutput};
use crate::tools::output_budget::OutputBudget;
use crate::tools::process::{self, Pipes, ProcessGroup, drain_pipe};
use crate::tools::secrets::SecretRegistry;
use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use rmcp::model::{CallToolRequestParams, CallToolResponse, ClientConfig, ClientRequest, ErrorCode, Implementation};
use rmcp::model::{ProtocolVersion, Tool};
use rmcp::service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError};
use rmcp::transport::{DynamicTransportError, StreamableHttpClientTransport, Transport};
use rmcp::{RoleClient, ServiceError};
use rustix::process::Signal;
use secrecy::ExposeSecret;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, timeout};
use turno_config::McpServerConfig;
use turno_types::tool::{Effect, RetryAfter, ToolError, ToolErrorKind};

const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_PAGES: usize = 1000;

/// After this long without a response, rmcp falls back to `initialize`, which a slow stateless server then rejects.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server gets for each step of its shutdown.
const SHUTDOWN_STEP_TIMEOUT: Duration = Duration::from_secs(1);

pub struct McpSession {
    pub tools: Vec<Tool>,
    service: RunningService<RoleClient, ClientConfig>,
    /// `None` for a server that is not our child.
    group: Option<tokio::sync::Mutex<ProcessGroup>>,
    last_success_at: Mutex<Option<Instant>>,
}

/// The settings for connecting to a server, with its secrets resolved.
pub enum McpTransport {
    Stdio(Box<tokio::process::Command>, Arc<OutputBudget>),
    Http(reqwest::Client, Box<StreamableHttpClientTransportConfig>),
}

impl McpTransport {
    pub fn new(
        server: &McpServerConfig,
        directory: &Path,
        clients: &client::HttpClients,
        secrets: &SecretRegistry,
        output_budget: Arc<OutputBudget>,
    ) -> Result<Self, ToolError> {
        let (url, headers) = match server {
            McpServerConfig::Stdio(program) => {
                return Ok(Self::Stdio(process::build_command(program, directory, secrets)?.into(), output_budget));
            }
            McpServerConfig::Http { url, headers } => {
                (request::parse_url(secrets.resolve_secret(url)?.expose_secret())?, headers)
            }
        };
        let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
        // It would send the request a second time.
        config.reinit_on_expired_session = false;
        // A call that queued here would be sent after its send deadline.
        config.max_concurrent_requests = 1 << 16;
        for (name, value) in headers {
            let name = request::parse_header_name(name)?;
            let value = request::parse_header_value(&name, secrets.resolve_secret(value)?.expose_secret())?;
            config.custom_headers.insert(name, value);
        }
        Ok(Self::Http(clients.get_write_client()?, config.into()))
    }
}

impl McpSession {
    pub async fn open(create_transport: impl Fn() -> Result<McpTransport, ToolError>) -> Result<Self, ToolError> {
        let started_at = Instant::now();
        let preferred_versions = vec![ProtocolVersion::LATEST];
        let legacy_version = Some(ProtocolVersion::LATEST_WITH_INITIALIZE);
        let auto_mode = ClientLifecycleMode::Auto { preferred_versions: preferred_versions.clone(), legacy_version };
        match Self::connect_transport(create_transport()?, auto_mode).await {
            Err(error) if started_at.elapsed() > DISCOVERY_TIMEOUT => {
                Self::connect_transport(create_transport()?, ClientLifecycleMode::Discover { preferred_versions })
                    .await
                    .map_err(|_| error)
            }
            opened => opened,
        }
    }

    async fn connect_transport(
        transport: McpTransport,
        lifecycle_mode: ClientLifecycleMode,
    ) -> Result<Self, ToolError> {
        let (command, output_budget) = match transport {
            McpTransport::Http(client, config) => {
                return Self::run_handshake(
                    StreamableHttpClientTransport::with_client(RepairingHttpClient(client), *config),
                    lifecycle_mode,
                )
                .await;
            }
            McpTransport::Stdio(command, output_budget) => (*command, output_budget),
        };
        let (group, Pipes { stdin, stdout, stderr }) = ProcessGroup::spawn_command(command)?;
        let log = tokio::spawn(async move {
            let mut log = BoundedBuffer::new(MAX_ERROR_BYTES);
            drain_pipe(stderr, &mut log, None).await;
            RawOutput::from(log).into_error_text()
        });
        let stdout = repair_stdout(stdout, MAX_MESSAGE_BYTES, output_budget);
        match Self::run_handshake(
            AsyncRwTransport::new_client(stdout, stdin).with_max_line_length(MAX_MESSAGE_BYTES),
            lifecycle_mode,
        )
        .await
        {
            Ok(session) => Ok(Self { group: Some(group.into()), ..session }),
            Err(error) => {
                drop(group);
                let log = timeout(SHUTDOWN_STEP_TIMEOUT, log).await.ok().and_then(Result::ok).unwrap_or_default();
                Err(ToolError { message: format!("{}\n{log}", error.message).trim_end().into(), ..error })
            }
        }
    }

    async fn run_handshake(
        transport: impl Transport<RoleClient> + 'static,
        lifecycle_mode: ClientLifecycleMode,
    ) -> Result<Self, ToolError> {
        let mut client_config = ClientConfig::default();
        client_config.client_info = Implementation::new("turno", env!("CARGO_PKG_VERSION"));
        let service =
            client_config.serve_with_lifecycle(transport, lifecycle_mode).await.map_err(convert_handshake_error)?;
        let tools = service.list_all_tools_with_max_pages(MAX_PAGES).await.map_err(convert_service_error)?.items;
        Ok(Self { tools, service, group: None, last_success_at: Some(Instant::now()).into() })
    }

    pub fn get_protocol_version(&self) -> ProtocolVersion {
        self.service.peer_info().map_or(ProtocolVersion::LATEST, |server| server.protocol_version.clone())
    }

    /// A remote server may have restarted and lost the session, so an idle session is pinged before a write can find
    /// that out.
    pub async fn is_alive(&self) -> bool {
        if self.service.is_transport_closed() {
            return false;
        }
        if let Some(group) = &self.group {
            return matches!(group.lock().await.leader.try_wait(), Ok(None));
        }
        let is_stateless = self.get_protocol_version() >= ProtocolVersion::NO_INITIALIZE;
        if is_stateless || self.last_success_at.lock().is_some_and(|time| time.elapsed() < WRITE_POOL_IDLE_TIMEOUT) {
            return true;
        }
        let ping = self.service.send_request(ClientRequest::PingRequest(Default::default()));
        let has_responded = matches!(timeout(Duration::from_secs(5), ping).await, Ok(Ok(_)));
        *self.last_success_at.lock() = has_responded.then(Instant::now);
        has_responded
    }

    /// Dropping the future tells the server to stop.
    pub async fn call_tool(&self, request: CallToolRequestParams) -> Result<CallToolResponse, ToolError> {
        let response = self.service.call_tool_once(request).await;
        *self.last_success_at.lock() = response.is_ok().then(Instant::now);
        response.map_err(convert_service_error)
    }

    /// In the order that the protocol asks for: the end of input, SIGTERM, SIGKILL.
    pub async fn close_connection(&self) {
        self.service.cancellation_token().cancel();
        let Some(group) = &self.group else { return };
        let mut group = group.lock().await;
        for signal in [Signal::TERM, Signal::KILL] {
            _ = timeout(SHUTDOWN_STEP_TIMEOUT, group.leader.wait()).await;
            group.send_signal(signal);
        }
        _ = timeout(SHUTDOWN_STEP_TIMEOUT, group.leader.wait()).await;
    }
}

fn convert_handshake_error(error: ClientInitializeError) -> ToolError {
    match error {
        ClientInitializeError::TransportError { error, .. } => convert_transport_error(&error),
        ClientInitializeError::LegacyFallbackFailed { fallback, .. } => convert_handshake_error(*fallback),
        error => ToolErrorKind::NotSent.with_message(format_error_chain(&error)),
    }
}

fn convert_service_error(error: ServiceError) -> ToolError {
    /// These codes mean that the server did not run the tool.
    const NOT_EXECUTED_CODES: [ErrorCode; 7] = [
        ErrorCode::PARSE_ERROR,
        ErrorCode::INVALID_REQUEST,
        ErrorCode::METHOD_NOT_FOUND,
        ErrorCode::INVALID_PARAMS,
        ErrorCode::HEADER_MISMATCH,
        ErrorCode::MISSING_REQUIRED_CLIENT_CAPABILITY,
        ErrorCode::UNSUPPORTED_PROTOCOL_VERSION,
    ];
    match error {
        ServiceError::McpError(response) if NOT_EXECUTED_CODES.contains(&response.code) => {
            ToolErrorKind::Rejected.with_message(response)
        }
        ServiceError::TransportSend(error) => convert_transport_error(&error),
        error => ToolErrorKind::Unknown.with_message(format_error_chain(&error)),
    }
}

fn convert_transport_error(error: &DynamicTransportError) -> ToolError {
    let message = format_error_chain(&*error.error);
    let classify_without_headers = |status| classify_status(status, &HeaderMap::new(), Effect::Write);
    match error.error.downcast_ref::<StreamableHttpError<reqwest::Error>>() {
        Some(StreamableHttpError::Client(error)) => client::classify_transport_error(error),
        Some(StreamableHttpError::AuthRequired(_)) => ToolErrorKind::Unauthorized.with_message("HTTP 401 Unauthorized"),
        Some(StreamableHttpError::InsufficientScope(_)) => ToolErrorKind::Rejected.with_message(message),
        Some(StreamableHttpError::HttpStatus(response)) => {
            let retry_after = response.retry_after.as_deref().and_then(retry_after::parse).map(RetryAfter::Delay);
            ToolError { retry_after, ..classify_without_headers(response.status).with_message(message) }
        }
        Some(StreamableHttpError::UnexpectedServerResponse(text)) => {
            let status = text.strip_prefix("HTTP ").and_then(|rest| rest.get(..3)?.parse().ok());
            status.map_or(ToolErrorKind::Unknown, classify_without_headers).with_message(message)
        }
        // An expired session is among these: it may have been lost while the answer was streaming.
        _ => ToolErrorKind::Unknown.with_message(message),
    }
}
