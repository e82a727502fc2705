//! Parses, validates and compiles `turno.toml`.

pub mod action;
mod agent;
mod document;
mod file;
pub mod http;
mod limit;
mod price;
mod reference;
pub mod rules;
mod secret;
mod settings;
mod tool;
mod values;

pub use action::{Action, McpServerConfig};
pub use agent::AgentConfig;
pub use limit::{OnExceeded, RateLimitConfig};
pub use price::Price;
pub use reference::MalformedReference;
pub use secret::Secret;
pub use settings::{
    AuditConfig, BackendConfig, ClusterConfig, ModelConfig, ServerConfig, TelemetryConfig, UserConfig, WebhookConfig,
    WebhookEvent, WorkerConfig,
};
pub use tool::{ApprovalConfig, ToolConfig};

use document::ConfigDocument;
use indexmap::IndexMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use turno_types::tool::ToolDefinition;

pub struct Config {
    /// The base directory of relative paths.
    pub directory: PathBuf,
    pub backend: BackendConfig,
    pub server: ServerConfig,
    pub worker: WorkerConfig,
    pub model: ModelConfig,
    pub telemetry: TelemetryConfig,
    pub audit: AuditConfig,
    pub users: IndexMap<String, UserConfig>,
    pub agents: IndexMap<String, AgentConfig>,
    pub tools: IndexMap<String, ToolConfig>,
    pub mcp: IndexMap<String, McpServerConfig>,
    pub webhooks: IndexMap<String, WebhookConfig>,
    /// For each MCP server, the policy of the tools that `SERVER/*` matches.
    wildcard_policies: IndexMap<String, ToolConfig>,
    /// Every rate limit, shared or not, by name.
    limits: IndexMap<String, RateLimitConfig>,
    prices: price::PriceTable,
    tool_names: Arc<[String]>,
}

/// A message for the operator, with a source snippet if the error has a location in the file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

impl Config {
    pub fn from_file(file: &Path) -> Result<Self, ConfigError> {
        Self::from_file_with_tools(file, &[])
    }

    /// Reads `file` and compiles it as [`Config::parse_with_tools`] does.
    pub fn from_file_with_tools(file: &Path, custom_tools: &[ToolDefinition]) -> Result<Self, ConfigError> {
        let text = read_text_file(file).map_err(|error| {
            let is_missing = error.kind() == std::io::ErrorKind::NotFound;
            let remedy = if is_missing { "; pass --config, or create one with `turno init`" } else { "" };
            ConfigError(format!("cannot read the configuration {}: {error}{remedy}", file.display()))
        })?;
        Self::parse_with_tools(&text, file, custom_tools)
    }

    /// Parses `text` as the content of `file`, which locates errors and relative paths.
    pub fn parse(text: &str, file: &Path) -> Result<Self, ConfigError> {
        Self::parse_with_tools(text, file, &[])
    }

    /// Like [`Config::parse`], for a program that implements `custom_tools` in Rust. The `[tools.NAME]` table of a
    /// custom tool is optional, and has no action.
    pub fn parse_with_tools(text: &str, file: &Path, custom_tools: &[ToolDefinition]) -> Result<Self, ConfigError> {
        let mut directory = std::path::absolute(file).unwrap_or_else(|_| file.into());
        directory.pop();
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let document = ConfigDocument::parse(&text, file)?;
        let mut raw_config: file::RawConfig = secret::with_base_directory(&directory, || document.deserialize())?;
        raw_config.add_custom_tools(custom_tools);
        raw_config.compile_config(&document.get_root(), directory)
    }

    /// Returns the JSON Schema of the file, for editors. [`Config::from_file`] validates more than it describes.
    pub fn generate_json_schema() -> serde_json::Value {
        let settings = schemars::generate::SchemaSettings::draft07();
        settings.into_generator().into_root_schema_for::<file::RawConfig>().to_value()
    }

    /// Returns the policy of the tool that the model calls `name`, if `agent` may use it. With no `agent`, every tool
    /// is eligible.
    pub fn find_tool(&self, agent: Option<&AgentConfig>, name: &str) -> Option<&ToolConfig> {
        if let Some(tool) = self.tools.get(name) {
            return agent.is_none_or(|agent| agent.tools.iter().any(|listed| listed == name)).then_some(tool);
        }
        let (server, _) = name.split_once("__")?;
        let is_listed = agent.is_none_or(|agent| agent.iter_wildcard_servers().any(|listed| listed == server));
        // A tool with a policy of its own must not be reachable under the wildcard's looser one.
        let has_own_policy = self.tools.values().any(
            |tool| matches!(&tool.action, Action::Mcp(mcp) if Self::format_wildcard_name(&mcp.server, &mcp.tool) == name),
        );
        self.wildcard_policies.get(server).filter(|_| is_listed && !has_own_policy)
    }

    /// Returns the name under which `SERVER/*` exposes `tool` to the model.
    pub fn format_wildcard_name(server: &str, tool: &str) -> String {
        let qualified_name = format!("{server}__{tool}");
        let mut name = qualified_name.replace(|c| !values::is_name_character(c), "_");
        // The digest distinguishes `a.b` from `a_b`, independently of the server's other tools.
        if name != qualified_name || name.len() > values::MAX_NAME_LENGTH {
            let suffix = format!(
                "_{}",
                hex::encode(turno_types::digest::Digest::from_parts(&[tool.as_bytes()]).get_prefix::<4>())
            );
            name.truncate(values::MAX_NAME_LENGTH - suffix.len());
            name += &suffix;
        }
        name
    }

    /// The names of the `[tools.NAME]` tables.
    pub fn get_tool_names(&self) -> Arc<[String]> {
        self.tool_names.clone()
    }

    /// Returns a tool's own limit or a shared one, by [`RateLimitConfig::name`].
    pub fn get_limit(&self, name: &str) -> Option<&RateLimitConfig> {
        self.limits.get(name)
    }

    pub fn iter_limits(&self) -> impl Iterator<Item = &RateLimitConfig> {
        self.limits.values()
    }

    pub fn get_price(&self, model: &str) -> Option<&Price> {
        self.prices.get_price(model)
    }
}

/// Reads a text file as UTF-8, or as the Unicode encoding of its byte order mark.
fn read_text_file(path: &Path) -> std::io::Result<String> {
    let bytes = std::fs::read(path)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(std::io::Error::other("it is not UTF-8 text; save it as UTF-8")),
    }
}
