//! Tools of MCP servers. A server is started when it is first needed, and again when it has died.

mod content;
mod repair;
mod session;

use super::http::client::HttpClients;
use crate::tools::call::CallContext;
use crate::tools::output::RawOutput;
use crate::tools::output_budget::OutputBudget;
use crate::tools::secrets::SecretRegistry;
use crate::tools::tool::{RegisteredTool, Tool};
use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use indexmap::IndexMap;
use parking_lot::Mutex;
use rmcp::model::{CallToolRequestParams, CallToolResponse, RequestMetaObject, Tool as ServerTool};
use secrecy::ExposeSecret;
use session::{McpSession, McpTransport};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::AbortHandle;
use tokio_util::task::AbortOnDropHandle;
use turno_config::Config;
use turno_config::ToolConfig;
use turno_types::json::Json;
use turno_types::tool::{ToolDefinition, ToolError, ToolErrorKind};

/// The `tool` of the policy that stands for all of a server's tools.
const WILDCARD: &str = "*";

/// Long enough for `npx` to fetch a package.
pub const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);

/// One tool of an MCP server.
pub struct McpTool {
    client: Arc<McpClient>,
    /// The name that the model knows.
    name: String,
    /// The server's name for the tool, or `*` to derive that from `name`.
    remote_name: String,
}

impl McpTool {
    pub fn new(client: Arc<McpClient>, name: &str, remote_name: &str) -> Self {
        Self { client, name: name.into(), remote_name: remote_name.into() }
    }
}

#[async_trait]
impl Tool for McpTool {
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        self.client.call_tool(&self.name, &self.remote_name, call).await
    }
}

#[async_trait]
impl RegisteredTool for McpTool {
    async fn check_health(&self, _: &ToolConfig, _: &SecretRegistry) -> Option<Result<String, ToolError>> {
        match self.client.get_definition(&self.name, &self.remote_name).await {
            Ok(_) => Some(Ok(format!("the MCP server {} has {}", self.client.name, self.remote_name))),
            Err(error) if error.kind == ToolErrorKind::Rejected => Some(Err(error)),
            // The server's own health check reports the cause.
            Err(_) => None,
        }
    }
}

pub struct McpClient {
    name: String,
    config: Arc<Config>,
    clients: Arc<HttpClients>,
    secrets: Arc<SecretRegistry>,
    output_budget: Arc<OutputBudget>,
    current: Mutex<Option<ConnectionAttempt>>,
}

/// Runs as its own task, so that a server which starts more slowly than a call's timeout is ready for the next call.
#[derive(Clone)]
struct ConnectionAttempt {
    /// The values of the secrets that it was made with.
    credentials: Vec<String>,
    session: Shared<BoxFuture<'static, Result<Arc<McpSession>, ToolError>>>,
    task: AbortHandle,
}

impl McpClient {
    pub fn new(
        name: &str,
        config: Arc<Config>,
        clients: Arc<HttpClients>,
        secrets: Arc<SecretRegistry>,
        output_budget: Arc<OutputBudget>,
    ) -> Self {
        Self { name: name.into(), config, clients, secrets, output_budget, current: Mutex::default() }
    }

    /// Expands `SERVER/*` to the server's tools that have no table of their own.
    pub async fn list_definitions(&self) -> Result<Vec<ToolDefinition>, ToolError> {
        let mut definitions = IndexMap::new();
        for tool in &self.acquire_session().await?.tools {
            let name = Config::format_wildcard_name(&self.name, &tool.name);
            if !self.config.tools.contains_key(&name) && self.config.find_tool(None, &name).is_some() {
                definitions.entry(name.clone()).or_insert_with(|| convert_definition(name, tool));
            }
        }
        Ok(definitions.into_values().collect())
    }

    /// The server's `tool`, which the model knows as `name`.
    pub async fn get_definition(&self, name: &str, tool: &str) -> Result<ToolDefinition, ToolError> {
        Ok(convert_definition(name.into(), self.find_server_tool(&*self.acquire_session().await?, name, tool)?))
    }

    async fn call_tool(&self, name: &str, tool: &str, call: &CallContext) -> Result<RawOutput, ToolError> {
        let arguments = call.parse_input()?;
        if let Some(number) = call.scope.input.parse().ok().and_then(content::find_inexact_number) {
            return Err(
                ToolErrorKind::Rejected.with_message(format!("{number} has too many digits; give it as a string"))
            );
        }
        let session = call.await_before_send(self.acquire_session()).await?;
        let mut request = CallToolRequestParams::new(self.find_server_tool(&session, name, tool)?.name.clone());
        let mut meta = RequestMetaObject::new();
        meta.set_traceparent(&call.traceparent);
        meta.insert("turno/idempotency-key".into(), call.idempotency_key.as_str().into());
        request.arguments = Some(arguments);
        request.meta = Some(meta);
        call.check_send_deadline()?;
        match call.await_after_send(session.call_tool(request)).await? {
            CallToolResponse::Complete(result) if result.is_error == Some(true) => {
                let details = content::convert_result(result, false).text;
                Err(ToolErrorKind::Failed.with_message(if details.trim().is_empty() {
                    "the tool failed"
                } else {
                    &details
                }))
            }
            CallToolResponse::Complete(result) => Ok(content::convert_result(result, call.has_result_rule)),
            CallToolResponse::InputRequired(_) => {
                Err(ToolErrorKind::Failed.with_message("the tool asked for more input"))
            }
            _ => Err(ToolErrorKind::Unknown.with_message("the server continues the call in the background")),
        }
    }

    pub async fn check_health(&self) -> Result<String, ToolError> {
        let session = self.acquire_session().await?;
        Ok(format!("speaks MCP {} and has {} tools", session.get_protocol_version(), session.tools.len()))
    }

    pub async fn close_session(&self) {
        let Some(attempt) = self.current.lock().take() else { return };
        attempt.task.abort();
        if let Ok(session) = attempt.session.await {
            session.close_connection().await;
        }
    }

    fn find_server_tool<'a>(
        &self,
        session: &'a McpSession,
        name: &str,
        tool: &str,
    ) -> Result<&'a ServerTool, ToolError> {
        let is_match = |remote_name: &str| {
            if tool == WILDCARD {
                Config::format_wildcard_name(&self.name, remote_name) == name
            } else {
                remote_name == tool
            }
        };
        session.tools.iter().find(|listed| is_match(&listed.name)).ok_or_else(|| {
            let missing = format!("the MCP server {} has no tool", self.name);
            ToolErrorKind::Rejected.with_message(if tool == WILDCARD {
                format!("{missing} known as {name}")
            } else {
                let names = Vec::from_iter(session.tools.iter().map(|listed| &*listed.name)).join(", ");
                format!("{missing} {tool:?}; set `tool` to one of {names}")
            })
        })
    }

    async fn acquire_session(&self) -> Result<Arc<McpSession>, ToolError> {
        let mut credentials = Vec::new();
        for secret in self.config.mcp[&self.name].list_secrets() {
            credentials.push(self.secrets.resolve_secret(secret)?.expose_secret().to_owned());
        }
        let observed = self.current.lock().clone();
        if let Some(attempt) = observed.as_ref().filter(|attempt| attempt.credentials == credentials) {
            let is_in_progress = !attempt.task.is_finished();
            match attempt.session.clone().await {
                Ok(session) if session.is_alive().await => return Ok(session),
                Err(error) if is_in_progress => return Err(error),
                _ => {}
            }
        }
        let attempt = {
            let mut current = self.current.lock();
            // Of the calls that find the same session dead, the first starts the next one.
            match current
                .as_ref()
                .filter(|latest| observed.as_ref().is_none_or(|observed| observed.task.id() != latest.task.id()))
            {
                Some(newer) => newer.clone(),
                None => current.insert(self.start_attempt(credentials)).clone(),
            }
        };
        attempt.session.await
    }

    fn start_attempt(&self, credentials: Vec<String>) -> ConnectionAttempt {
        let name = self.name.clone();
        let config = self.config.clone();
        let clients = self.clients.clone();
        let secrets = self.secrets.clone();
        let output_budget = self.output_budget.clone();
        let create_transport =
            move || McpTransport::new(&config.mcp[&name], &config.directory, &clients, &secrets, output_budget.clone());
        let opening = tokio::spawn(tokio::time::timeout(STARTUP_TIMEOUT, McpSession::open(create_transport)));
        let name = self.name.clone();
        let task = opening.abort_handle();
        let opening = AbortOnDropHandle::new(opening);
        let session = async move {
            let build_timeout_error =
                || Err(ToolErrorKind::NotSent.with_message(format!("no response within {STARTUP_TIMEOUT:?}")));
            opening.await.ok().and_then(Result::ok).unwrap_or_else(build_timeout_error).map(Arc::new).map_err(|error| {
                ToolError {
                    kind: if error.kind == ToolErrorKind::Unauthorized { error.kind } else { ToolErrorKind::NotSent },
                    message: format!("cannot reach the server; check [mcp.{name}]: {}", error.message),
                    ..error
                }
            })
        };
        ConnectionAttempt { credentials, session: session.boxed().shared(), task }
    }
}

fn convert_definition(name: String, tool: &ServerTool) -> ToolDefinition {
    let description = tool.description.as_deref().or(tool.title.as_deref()).unwrap_or(&tool.name).into();
    ToolDefinition { name, description, input_schema: Json::from_value(&tool.input_schema) }
}
