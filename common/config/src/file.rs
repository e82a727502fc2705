//! The whole file, and the order in which its tables are compiled.

use super::agent::RawAgentConfig;
use super::document::ConfigLocation;
use super::limit::RawRateLimitConfig;
use super::price::{PriceTable, RawPriceConfig};
use super::settings::{RawAuditConfig, RawBackendConfig};
use super::tool::{RawToolConfig, ToolCompileContext};
use super::values::check_name;
use super::{
    Config, ConfigError, McpServerConfig, ModelConfig, ServerConfig, TelemetryConfig, ToolConfig, UserConfig,
    WebhookConfig, WorkerConfig,
};
use indexmap::IndexMap;
use std::path::PathBuf;
use turno_types::tool::ToolDefinition;

/// The configuration of Turno.
#[derive(Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "turno.toml", extend("required" = ["agents"]))]
pub(crate) struct RawConfig {
    backend: RawBackendConfig,
    server: ServerConfig,
    worker: WorkerConfig,
    model: ModelConfig,
    telemetry: TelemetryConfig,
    audit: RawAuditConfig,
    /// With no users, an owner token is generated in `data_dir`.
    users: IndexMap<String, UserConfig>,
    agents: IndexMap<String, RawAgentConfig>,
    tools: IndexMap<String, RawToolConfig>,
    /// Limits that several tools share.
    limits: IndexMap<String, RawRateLimitConfig>,
    mcp: IndexMap<String, McpServerConfig>,
    /// USD for a million tokens, by model.
    prices: IndexMap<String, RawPriceConfig>,
    webhooks: IndexMap<String, WebhookConfig>,
}

impl RawConfig {
    /// Marks the table of each tool in `definitions` as custom, and adds an empty table where the file has none.
    pub(crate) fn add_custom_tools(&mut self, definitions: &[ToolDefinition]) {
        for definition in definitions {
            self.tools.entry(definition.name.clone()).or_default().mark_custom(definition);
        }
    }

    pub(crate) fn compile_config(self, root: &ConfigLocation, directory: PathBuf) -> Result<Config, ConfigError> {
        self.check_settings(root)?;
        let Self {
            backend,
            server,
            worker,
            model,
            telemetry,
            audit,
            users,
            agents,
            tools,
            limits,
            mcp,
            prices,
            webhooks,
        } = self;

        let servers = mcp.keys().map(|server| format!("{server}/*"));
        let tool_names: Vec<_> = tools.keys().cloned().chain(servers).collect();
        let mut limits = compile_tables(limits, &root.get_key("limits"), |name, raw_config, location| {
            raw_config.compile_shared_limit(name, &tool_names, location)
        })?;
        let context = ToolCompileContext { tool_names: &tool_names, limits: &limits, users: &users };
        let tools = compile_tables(tools, &root.get_key("tools"), |name, raw_config, location| {
            raw_config.compile_tool(name, &context, location)
        })?;
        limits
            .extend(tools.values().flat_map(|tool| &tool.rate_limit).map(|limit| (limit.name.clone(), limit.clone())));

        let prices = PriceTable::new(prices, &root.get_key("prices"))?;
        root.get_key("agents")
            .require_condition(!agents.is_empty(), "there is no agent; add a table such as [agents.support]")?;
        let agents = compile_tables(agents, &root.get_key("agents"), |_, raw_config, location| {
            raw_config.compile_agent(&tool_names, &prices, &directory, location)
        })?;

        let backend = backend.compile_backend(&root.get_key("backend"), &directory)?;
        Ok(Config {
            audit: audit.compile_audit(&root.get_key("audit"), &directory, &backend.data_dir)?,
            backend,
            wildcard_policies: mcp.keys().map(|server| (server.clone(), ToolConfig::new_wildcard(server))).collect(),
            tool_names: tools.keys().cloned().collect(),
            directory,
            server,
            worker,
            model,
            telemetry,
            users,
            agents,
            tools,
            mcp,
            webhooks,
            limits,
            prices,
        })
    }

    fn check_settings(&self, root: &ConfigLocation) -> Result<(), ConfigError> {
        self.model.validate_settings(&root.get_key("model"))?;
        self.telemetry.validate_settings(&root.get_key("telemetry"))?;
        for (index, (name, user)) in self.users.iter().enumerate() {
            user.validate_settings(&self.users[..index], &root.get_key("users").get_key(name))?;
        }
        for (name, webhook) in &self.webhooks {
            let location = root.get_key("webhooks").get_key(name);
            check_name(name, &location)?;
            webhook.validate_settings(&location)?;
        }
        for name in self.mcp.keys() {
            let location = root.get_key("mcp").get_key(name);
            check_name(name, &location)?;
            let remedy =
                "`__` separates the server name from the tool name; use a name with no `__`, and no `_` at its end";
            location.require_condition(!name.contains("__") && !name.ends_with('_'), remedy)?;
        }
        Ok(())
    }
}

fn compile_tables<Raw, T>(
    tables: IndexMap<String, Raw>,
    location: &ConfigLocation,
    compile: impl Fn(&str, Raw, &ConfigLocation) -> Result<T, ConfigError>,
) -> Result<IndexMap<String, T>, ConfigError> {
    let compiled = tables.into_iter().map(|(name, raw_config)| {
        let location = location.get_key(&name);
        check_name(&name, &location)?;
        compile(&name, raw_config, &location).map(|compiled| (name, compiled))
    });
    compiled.collect()
}
