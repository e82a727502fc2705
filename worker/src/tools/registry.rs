//! Builds the tools of a configuration, and executes every call through the same limits and redaction.

use super::builtin::calculator::CalculatorTool;
use super::builtin::command::CommandTool;
use super::builtin::email::EmailTool;
use super::builtin::http::HttpTool;
use super::builtin::http::client::HttpClients;
use super::builtin::mcp::{self, McpClient, McpTool};
use super::builtin::note::NoteTool;
use super::builtin::sql::SqlTool;
use super::call::{CallContext, check_deadline};
use super::custom::CustomTool;
use super::descriptor_budget::DescriptorBudget;
use super::error::SetupError;
use super::output;
use super::output_budget::{OutputBudget, OutputReservation};
use super::secrets::{self, SecretRegistry};
use super::tool::{RegisteredTool, Tool};
use super::{Invocation, ListToolsError, ToolExecutor};
use async_trait::async_trait;
use futures_util::future::join_all;
use indexmap::IndexMap;
use std::sync::Arc;
use std::time::Duration;
use turno_config::{Action, Config, ConfigError, ToolConfig};
use turno_types::tool::{ToolDefinition, ToolError, ToolErrorKind, ToolOutput};

/// How long a health check waits for a database or a mail server.
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// The implementations of custom tools, by name.
pub type CustomTools = IndexMap<String, Arc<dyn Tool>>;

pub struct ToolRegistry {
    config: Arc<Config>,
    secrets: Arc<SecretRegistry>,
    descriptor_budget: DescriptorBudget,
    output_budget: Arc<OutputBudget>,
    /// One entry for each of `config.tools`.
    tools: IndexMap<String, Box<dyn RegisteredTool>>,
    servers: IndexMap<String, Arc<McpClient>>,
}

impl ToolRegistry {
    /// Resolves every secret that a tool needs, and opens no connection.
    pub fn new(config: Arc<Config>) -> Result<Self, ConfigError> {
        Self::with_custom_tools(config, &CustomTools::new())
    }

    /// Like [`Self::new`]. `custom_tools` must implement exactly the tools that `config` declares as custom.
    pub fn with_custom_tools(config: Arc<Config>, custom_tools: &CustomTools) -> Result<Self, ConfigError> {
        turno_config::http::install_tls_provider();
        for (table, secret) in secrets::iter_tool_secrets(&config) {
            secret.resolve_text().map_err(|error| ConfigError(format!("[{table}]: {error}")))?;
        }
        let locate_error = |name: &str, error: SetupError| ConfigError(format!("[tools.{name}]: {error}"));
        for name in custom_tools.keys() {
            if !config.tools.get(name).is_some_and(|tool| matches!(tool.action, Action::Custom { .. })) {
                return Err(locate_error(name, SetupError::UndeclaredImplementation));
            }
        }
        let secrets = Arc::new(SecretRegistry::new(config.clone()));
        let descriptor_budget = DescriptorBudget::from_process_limit();
        let output_budget = Arc::new(OutputBudget::default());
        let clients = Arc::new(HttpClients::new(descriptor_budget.get_max_idle_connections_per_host(&config)));
        let mut servers = IndexMap::new();
        for name in config.mcp.keys() {
            let client = McpClient::new(name, config.clone(), clients.clone(), secrets.clone(), output_budget.clone());
            servers.insert(name.clone(), Arc::new(client));
        }
        let directory = &config.directory;
        let build_tool = |name: &str, tool: &ToolConfig| -> Result<Box<dyn RegisteredTool>, SetupError> {
            Ok(match &tool.action {
                Action::Http(http) => Box::new(HttpTool::new(http, clients.clone(), &secrets)?),
                Action::Sql(sql) => Box::new(SqlTool::new(sql, tool.input_schema.as_ref(), directory)?),
                Action::Email(email) => Box::new(EmailTool::new(email, clients.clone(), directory)?),
                Action::Command(program) => Box::new(CommandTool::new(program.clone(), directory.clone())),
                Action::Mcp(mcp) => Box::new(McpTool::new(servers[&mcp.server].clone(), name, &mcp.tool)),
                Action::Calculator => Box::new(CalculatorTool),
                Action::Note(note) => Box::new(NoteTool::new(directory.join(&note.path))),
                Action::Custom { .. } => {
                    Box::new(CustomTool(custom_tools.get(name).ok_or(SetupError::MissingImplementation)?.clone()))
                }
            })
        };
        let mut tools = IndexMap::new();
        for (name, tool) in &config.tools {
            tools.insert(name.clone(), build_tool(name, tool).map_err(|error| locate_error(name, error))?);
        }
        Ok(Self { config, secrets, descriptor_budget, output_budget, tools, servers })
    }

    /// Runs the health check of every MCP server and tool that has one. Each result is paired with the name of its
    /// table, such as `tools.refund`, and each error includes a remedy.
    pub async fn check_tools(&self) -> Vec<(String, Result<String, ToolError>)> {
        let servers =
            self.servers.iter().map(async |(name, server)| (format!("mcp.{name}"), server.check_health().await));
        let tools = self.config.tools.iter().map(async |(name, tool)| {
            let startup_timeout = if let Action::Mcp(_) = tool.action { mcp::STARTUP_TIMEOUT } else { Duration::ZERO };
            let timeout = HEALTH_CHECK_TIMEOUT + startup_timeout;
            let finding = tokio::time::timeout(timeout, self.tools[name].check_health(tool, &self.secrets)).await;
            let finding = finding.unwrap_or_else(|_| {
                let message = format!("no response within {timeout:?}; check the address and the firewall");
                Some(Err(ToolErrorKind::NotSent.with_message(message)))
            });
            Some((format!("tools.{name}"), finding?))
        });
        let (servers, tools) = tokio::join!(join_all(Vec::from_iter(servers)), join_all(Vec::from_iter(tools)));
        let sanitize_text = |text| output::sanitize_error_message(text, &self.secrets);
        let findings = servers.into_iter().chain(tools.into_iter().flatten());
        findings
            .map(|(table, finding)| (table, finding.map(sanitize_text).map_err(|error| self.sanitize_error(error))))
            .collect()
    }

    /// Stops the MCP servers that were started.
    pub async fn close_servers(&self) {
        join_all(self.servers.values().map(|server| server.close_session())).await;
    }

    async fn execute_call(&self, config: &ToolConfig, call: &CallContext) -> Result<ToolOutput, ToolError> {
        let name = &call.tool_name;
        let raw_output = match (self.tools.get(name), &config.action) {
            (Some(tool), _) => tool.execute_call(call).await?,
            // The tools of `SERVER/*` have no table, and are known only once the server has started.
            (None, Action::Mcp(mcp)) => {
                McpTool::new(self.servers[&mcp.server].clone(), name, &mcp.tool).execute_call(call).await?
            }
            (None, _) => return Err(build_unknown_tool_error(name)),
        };
        output::finalize_output(raw_output, config, call, &self.secrets).await
    }

    fn sanitize_error(&self, error: ToolError) -> ToolError {
        ToolError { message: output::sanitize_error_message(error.message, &self.secrets), ..error }
    }

    /// Returns the definitions for `name`, which is one entry of an agent's `tools`.
    async fn resolve_definitions(&self, name: &str) -> Result<Vec<ToolDefinition>, ListToolsError> {
        let convert_error = |server: &str, error: ToolError| ListToolsError {
            server: server.into(),
            message: self.sanitize_error(error).message,
        };
        let redact_text = |text: &str| self.secrets.redact_text(text.into(), false);
        // A server may include its connection string in a description.
        let redact_definition = |ToolDefinition { name, description, input_schema }| ToolDefinition {
            name,
            description: redact_text(&description),
            input_schema: redact_text(input_schema.as_str()).parse().unwrap_or_default(),
        };
        if let Some((name, server)) = name.strip_suffix("/*").and_then(|name| self.servers.get_key_value(name)) {
            let definitions = server.list_definitions().await.map_err(|error| convert_error(name, error))?;
            return Ok(definitions.into_iter().map(redact_definition).collect());
        }
        let Some(tool) = self.config.find_tool(None, name) else { return Ok(Vec::new()) };
        let (None, Action::Mcp(mcp)) = (tool.to_definition(name), &tool.action) else {
            return Ok(Vec::from_iter(tool.to_definition(name)));
        };
        let listed = self.servers[&mcp.server].get_definition(name, &mcp.tool).await;
        let listed = redact_definition(listed.map_err(|error| convert_error(&mcp.server, error))?);
        Ok(vec![ToolDefinition {
            description: tool.description.clone().unwrap_or(listed.description),
            input_schema: tool.input_schema.as_ref().map_or(listed.input_schema, |schema| schema.get_source().clone()),
            ..listed
        }])
    }
}

#[async_trait]
impl ToolExecutor for ToolRegistry {
    async fn list_definitions(&self, names: &[String]) -> Result<Vec<ToolDefinition>, ListToolsError> {
        let mut definitions = Vec::with_capacity(names.len());
        for name in names {
            definitions.extend(self.resolve_definitions(name).await?);
        }
        Ok(definitions)
    }

    async fn call_tool(&self, invocation: Invocation) -> Result<ToolOutput, ToolError> {
        let name = &invocation.tool;
        let config = self.config.find_tool(None, name).ok_or_else(|| build_unknown_tool_error(name))?;
        let _permits = self.descriptor_budget.acquire_permits(name, config, invocation.timeout).await?;
        check_deadline(invocation.send_deadline)?;
        let reservation = OutputReservation::new(self.output_budget.clone());
        let call = CallContext::new(invocation, config, reservation, self.secrets.clone());
        self.execute_call(config, &call).await.map_err(|error| self.sanitize_error(error))
    }
}

fn build_unknown_tool_error(name: &str) -> ToolError {
    ToolErrorKind::Rejected.with_message(format!("there is no tool named {name}"))
}
