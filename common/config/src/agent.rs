//! `[agents.NAME]`.

use super::document::{ConfigLocation, describe_unknown_name};
use super::price::PriceTable;
use super::values::{JsonObject, PositiveCount, TextOrTable, check_referenced_paths};
use super::{ConfigError, read_text_file};
use crate::rules::{Rule, Schema, Template};
use std::path::{Path, PathBuf};
use turno_types::json::Json;
use turno_types::money::Usd;

pub struct AgentConfig {
    pub model: String,
    /// From `system` or `system_file`.
    pub system: Option<String>,
    pub prompt: Option<Template>,
    /// Names of tools, and `SERVER/*`.
    pub tools: Vec<String>,
    pub max_turns: u32,
    pub max_tokens: u32,
    pub max_cost: Option<Usd>,
    pub daily_budget: Option<Usd>,
    pub serial_by: Option<Rule>,
    pub output_schema: Option<Schema>,
    /// A JSON object that is merged into each model request.
    pub request: Option<Json>,
}

impl AgentConfig {
    /// Iterates over the MCP servers listed as `SERVER/*`.
    pub(crate) fn iter_wildcard_servers(&self) -> impl Iterator<Item = &str> {
        self.tools.iter().filter_map(|name| name.strip_suffix("/*"))
    }
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RawAgentConfig {
    /// "claude-sonnet-5-6" by default.
    model: Option<String>,
    /// The system prompt.
    system: Option<String>,
    /// A file that holds the system prompt.
    system_file: Option<PathBuf>,
    /// The template that renders a task's first message from its fields.
    prompt: Option<Template>,
    /// Names of tools, and `SERVER/*` for every tool of an MCP server.
    #[serde(default)]
    tools: Vec<String>,
    /// The maximum number of model turns, counted from the last user message. 10 by default.
    max_turns: Option<PositiveCount>,
    /// The maximum output tokens of each turn. 8192 by default.
    max_tokens: Option<PositiveCount>,
    /// The budget of each task, in USD.
    #[schemars(with = "Option<f64>")]
    max_cost: Option<Usd>,
    /// The budget of the agent in any 24 hours, in USD.
    #[schemars(with = "Option<f64>")]
    daily_budget: Option<Usd>,
    /// Tasks for which this expression has the same value run one at a time.
    serial_by: Option<Rule>,
    /// The JSON Schema of the answer.
    output_schema: Option<TextOrTable<JsonObject>>,
    /// Merged into each model request.
    request: Option<JsonObject>,
}

impl RawAgentConfig {
    /// `tool_names` are the valid entries of `tools`.
    pub(crate) fn compile_agent(
        self,
        tool_names: &[String],
        prices: &PriceTable,
        directory: &Path,
        location: &ConfigLocation,
    ) -> Result<AgentConfig, ConfigError> {
        let model = self.model.as_deref().unwrap_or("claude-sonnet-5-6").trim();
        location
            .get_key("model")
            .require_condition(!model.is_empty(), "`model` is empty; name a model, or remove the key")?;
        self.check_tools(tool_names, &location.get_key("tools"))?;
        self.check_budgets(model, prices, location)?;
        self.check_request(&location.get_key("request"))?;
        if let Some(rule) = &self.serial_by {
            check_referenced_paths(rule.get_referenced_paths(), &["task", "now"], &[], &location.get_key("serial_by"))?;
        }
        Ok(AgentConfig {
            model: model.into(),
            system: self
                .load_system_prompt(directory, &location.get_key("system_file"))?
                .filter(|text| !text.trim().is_empty()),
            prompt: self.prompt,
            tools: self.tools,
            max_turns: self.max_turns.map_or(10, |count| count.0),
            max_tokens: self.max_tokens.map_or(8192, |count| count.0),
            max_cost: self.max_cost,
            daily_budget: self.daily_budget,
            serial_by: self.serial_by,
            output_schema: self
                .output_schema
                .map(|raw_schema| raw_schema.compile_schema(&location.get_key("output_schema")))
                .transpose()?,
            request: self.request.map(|request| Json::from_value(&request)),
        })
    }

    fn load_system_prompt(&self, directory: &Path, location: &ConfigLocation) -> Result<Option<String>, ConfigError> {
        let Some(path) = self.system_file.as_ref().map(|file| directory.join(file)) else {
            return Ok(self.system.clone());
        };
        location.require_condition(
            self.system.is_none(),
            "an agent has one system prompt; remove `system` or `system_file`",
        )?;
        let text = read_text_file(&path)
            .map_err(|error| location.build_error(format!("cannot read {}: {error}", path.display())))?;
        location.require_condition(!text.trim().is_empty(), "`system_file` is empty; write the system prompt in it")?;
        Ok(Some(text.replace("\r\n", "\n")))
    }

    fn check_tools(&self, tool_names: &[String], location: &ConfigLocation) -> Result<(), ConfigError> {
        for (index, name) in self.tools.iter().enumerate() {
            let location = location.get_item(index);
            if !tool_names.contains(name) {
                return Err(location.build_error(describe_unknown_name(
                    "tool",
                    name,
                    tool_names.iter().map(String::as_str),
                )));
            }
            location.require_condition(
                !self.tools[..index].contains(name),
                format_args!("`{name}` is listed twice; remove one"),
            )?;
        }
        Ok(())
    }

    fn check_budgets(&self, model: &str, prices: &PriceTable, location: &ConfigLocation) -> Result<(), ConfigError> {
        let is_fast =
            self.request.as_ref().and_then(|request| request.get("speed")).is_some_and(|speed| speed == "fast");
        for (key, budget) in [("max_cost", self.max_cost), ("daily_budget", self.daily_budget)] {
            let Some(budget) = budget else { continue };
            let location = location.get_key(key);
            let remedy = format!("add [prices.{model:?}] with `input` and `output`, or remove `{key}`");
            location.require_condition(
                !budget.is_zero(),
                "no task could run on a budget of 0; raise it, or remove the key",
            )?;
            location.require_condition(
                prices.get_price(model).is_some(),
                format_args!("`{model}` has no known price; {remedy}"),
            )?;
            if is_fast && !prices.is_configured(model) {
                return Err(location.build_error(format!("`speed` costs more than the built-in price; {remedy}")));
            }
        }
        Ok(())
    }

    fn check_request(&self, location: &ConfigLocation) -> Result<(), ConfigError> {
        for (key, value) in self.request.iter().flatten() {
            let remedy = match key.as_str() {
                "model" | "system" | "tools" | "max_tokens" => "set it on the agent instead",
                "messages" | "stream" => "remove it",
                "output_config" if self.output_schema.is_some() && value.get("format").is_some() => {
                    "remove its `format`, which comes from `output_schema`"
                }
                _ => continue,
            };
            return Err(location.get_key(key).build_error(format!("Turno sets a request's `{key}` itself; {remedy}")));
        }
        Ok(())
    }
}
