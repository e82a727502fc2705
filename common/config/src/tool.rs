//! `[tools.NAME]`: a tool's definition and policy.

use super::action::{
    CalculatorConfig, EmailConfig, HttpConfig, McpToolConfig, NoteConfig, RawAction, Segment, SqlConfig, TextTemplate,
};
use super::document::{ConfigLocation, describe_unknown_name};
use super::limit::{self, RawRateLimitConfig};
use super::values::{self, ConfigDuration, JsonObject, PositiveCount, TextOrTable, check_referenced_paths};
use super::{Action, ConfigError, RateLimitConfig, Secret, UserConfig};
use crate::rules::{Rule, Schema, Scope, Template};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use std::time::Duration;
use turno_types::digest::Digest;
use turno_types::tool::{Effect, ToolDefinition};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// About 25,000 tokens.
const DEFAULT_MAX_OUTPUT: usize = 100_000;

/// The default schema, which accepts only an empty object, so that no input is unvalidated.
const EMPTY_INPUT_SCHEMA: &str = r#"{"type":"object","properties":{},"additionalProperties":false}"#;

pub struct ToolConfig {
    /// `None` if an MCP server provides it.
    pub description: Option<String>,
    /// `None` if an MCP server provides it.
    pub input_schema: Option<Schema>,
    pub effect: Effect,
    pub timeout: Duration,
    pub allow: Option<Rule>,
    /// `None` if calls need no approval. Otherwise it also applies to a limit with `over = "ask"`.
    pub approval: Option<ApprovalConfig>,
    pub summary: Option<Template>,
    pub once: Option<Rule>,
    pub allow_duplicates: bool,
    /// Narrowest scope first: keyed limits, then the tool's own, then shared ones.
    pub rate_limit: Vec<RateLimitConfig>,
    pub max_concurrent: Option<u32>,
    pub result: Option<Rule>,
    /// In bytes.
    pub max_output: usize,
    pub action: Action,
    /// The digest of every setting that authorizes a call.
    pub rules_digest: Digest,
}

impl ToolConfig {
    /// Returns `None` if an MCP server provides the description or the schema.
    pub fn to_definition(&self, name: &str) -> Option<ToolDefinition> {
        let input_schema = self.input_schema.as_ref()?.get_source().clone();
        Some(ToolDefinition { name: name.into(), description: self.description.clone()?, input_schema })
    }

    /// Returns the policy of `SERVER/*`. The effects of its tools are unknown, so each is a write that needs approval.
    pub(super) fn new_wildcard(server: &str) -> Self {
        let tool = Self {
            description: None,
            input_schema: None,
            effect: Effect::Write,
            timeout: DEFAULT_TIMEOUT,
            allow: None,
            approval: Some(ApprovalConfig::default()),
            summary: None,
            once: None,
            allow_duplicates: false,
            rate_limit: Vec::new(),
            max_concurrent: None,
            result: None,
            max_output: DEFAULT_MAX_OUTPUT,
            action: Action::Mcp(McpToolConfig { server: server.into(), tool: "*".into() }),
            rules_digest: Digest::default(),
        };
        tool.with_digest()
    }

    fn with_digest(self) -> Self {
        let get_source_text = |rule: &Option<Rule>| rule.as_ref().map(|rule| rule.get_source().to_owned());
        let approval =
            self.approval.as_ref().map(|ApprovalConfig { when, approvers, role, not_submitter, expires }| {
                json!([get_source_text(when), approvers, role, not_submitter, expires])
            });
        let limits: Vec<_> =
            self.rate_limit.iter().map(|limit| [limit.label.clone(), limit.over.to_string()]).collect();
        let schema = self.input_schema.as_ref().map(|schema| schema.get_source().as_str());
        let mut rules = json!([
            schema,
            self.effect,
            get_source_text(&self.allow),
            approval,
            get_source_text(&self.once),
            limits,
            self.max_concurrent
        ]);
        // Added only when set, so that the digest of an unchanged file stays the same.
        if let Some(rules) = rules.as_array_mut().filter(|_| self.allow_duplicates) {
            rules.push("allow_duplicates".into());
        }
        Self { rules_digest: Digest::from_parts(&[rules.to_string().as_bytes()]), ..self }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApprovalConfig {
    /// Approval is required only if this is true or cannot be evaluated. Without it, approval is always required.
    pub when: Option<Rule>,
    /// The required number of distinct approvers.
    #[serde(deserialize_with = "values::deserialize_count")]
    #[schemars(with = "PositiveCount")]
    pub approvers: u32,
    /// The role that an approver must have.
    pub role: String,
    /// Whether the task's submitter is barred from approving.
    pub not_submitter: bool,
    /// How long a request stays open.
    #[serde(deserialize_with = "values::deserialize_duration")]
    #[schemars(with = "ConfigDuration", extend("default" = "72h"))]
    pub expires: Duration,
}

impl Default for ApprovalConfig {
    fn default() -> Self {
        let expires = Duration::from_hours(72);
        Self { when: None, approvers: 1, role: "approve".into(), not_submitter: false, expires }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ApprovalKeyword {
    Always,
    Never,
}

/// The other tables that a tool may reference.
pub(super) struct ToolCompileContext<'a> {
    /// Names of tools, and `SERVER/*`.
    pub tool_names: &'a [String],
    pub limits: &'a IndexMap<String, RateLimitConfig>,
    pub users: &'a IndexMap<String, UserConfig>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RawToolConfig {
    /// The description that the model receives.
    description: Option<String>,
    /// A JSON Schema, as JSON text or a table. Without one, the tool takes no input.
    input_schema: Option<TextOrTable<JsonObject>>,
    /// "write" by default.
    effect: Option<Effect>,
    /// "30s" by default.
    timeout: Option<ConfigDuration>,
    /// A call is denied unless this holds.
    allow: Option<Rule>,
    /// "always" by default, and "never" for a read.
    approval: Option<TextOrTable<ApprovalConfig, ApprovalKeyword>>,
    /// The template of the summary that an approver sees above the input.
    summary: Option<Template>,
    /// Across all tasks, a second call with the same value is denied.
    once: Option<Rule>,
    /// Whether a write is sent even if an identical one was sent since the last user message.
    #[serde(default)]
    allow_duplicates: bool,
    /// Limits, and the names of shared ones.
    #[serde(default)]
    rate_limit: Vec<TextOrTable<RawRateLimitConfig>>,
    /// The maximum number of calls in flight across the cluster.
    max_concurrent: Option<PositiveCount>,
    /// An expression over `output` whose value replaces the output.
    result: Option<Rule>,
    /// Output beyond this many bytes is truncated, with a notice to the model. 100,000 by default.
    max_output: Option<PositiveCount>,
    http: Option<HttpConfig>,
    sql: Option<SqlConfig>,
    email: Option<EmailConfig>,
    /// A program and its arguments. It gets the input on stdin, and its stdout is the result.
    command: Option<Vec<String>>,
    /// The environment of `command`.
    env: Option<IndexMap<String, Secret>>,
    mcp: Option<McpToolConfig>,
    calculator: Option<CalculatorConfig>,
    note: Option<NoteConfig>,
    /// Whether the program that embeds Turno implements the tool.
    #[serde(skip)]
    is_custom: bool,
}

impl RawToolConfig {
    /// The table's own `description` and `input_schema` take precedence over those of `definition`.
    pub(crate) fn mark_custom(&mut self, definition: &ToolDefinition) {
        self.is_custom = true;
        self.description.get_or_insert_with(|| definition.description.clone());
        self.input_schema.get_or_insert_with(|| TextOrTable::Text(definition.input_schema.as_str().into()));
    }

    pub(crate) fn compile_tool(
        self,
        name: &str,
        context: &ToolCompileContext,
        location: &ConfigLocation,
    ) -> Result<ToolConfig, ConfigError> {
        self.check_rule_variables(context.tool_names, location)?;
        self.check_references(context, location)?;
        let Self { http, sql, email, command, env, mcp, calculator, note, .. } = self;
        let action = RawAction { http, sql, email, command, env, mcp, calculator, note };
        let action = if self.is_custom { action.into_custom_action() } else { action.into_action() };
        let action = action.map_err(|error| location.build_error(error))?;

        let is_mcp = matches!(action, Action::Mcp(_));
        let get_default_schema = || {
            TextOrTable::Text(
                action.get_builtin_input_schema().map_or(EMPTY_INPUT_SCHEMA.into(), |schema| schema.to_string()),
            )
        };
        let input_schema = self.input_schema.or_else(|| (!is_mcp).then(get_default_schema)).map(|raw_schema| {
            let location = location.get_key("input_schema");
            let schema = raw_schema.compile_schema(&location)?;
            schema.check_tool_compatibility().map(|()| schema).map_err(|error| location.build_error(error))
        });
        let effect = self.effect.unwrap_or(action.get_default_effect());
        let tool = ToolConfig {
            description: self
                .description
                .or_else(|| (!is_mcp).then(|| action.get_builtin_description().unwrap_or(name).into())),
            input_schema: input_schema.transpose()?,
            effect,
            timeout: self.timeout.map_or(DEFAULT_TIMEOUT, |duration| duration.0),
            allow: self.allow,
            approval: match self.approval {
                Some(TextOrTable::Table(approval)) => Some(approval),
                Some(TextOrTable::Text(ApprovalKeyword::Always)) => Some(ApprovalConfig::default()),
                Some(TextOrTable::Text(ApprovalKeyword::Never)) => None,
                None => (effect != Effect::Read).then(ApprovalConfig::default),
            },
            summary: self.summary,
            once: self.once,
            allow_duplicates: self.allow_duplicates,
            rate_limit: limit::compile_tool_limits(
                name,
                self.rate_limit,
                context.limits,
                context.tool_names,
                &location.get_key("rate_limit"),
            )?,
            max_concurrent: self.max_concurrent.map(|count| count.0),
            result: self.result,
            max_output: self.max_output.map_or(DEFAULT_MAX_OUTPUT, |count| count.0 as usize),
            action,
            rules_digest: Digest::default(),
        };
        Ok(tool.with_digest())
    }

    fn get_approval_table(&self) -> Option<&ApprovalConfig> {
        if let Some(TextOrTable::Table(approval)) = &self.approval { Some(approval) } else { None }
    }

    fn check_rule_variables(&self, tool_names: &[String], location: &ConfigLocation) -> Result<(), ConfigError> {
        let when = self.get_approval_table().and_then(|approval| approval.when.as_ref());
        let with_output = [Scope::VARIABLE_NAMES, &["output"]].concat();
        let with_response = [Scope::VARIABLE_NAMES, &["output", "status"]].concat();
        let error_when = self.http.as_ref().and_then(|http| http.error_when.as_ref());
        let retry_when = self.http.as_ref().and_then(|http| http.retry_when.as_ref());
        for (paths, variable_names, location) in [
            (self.allow.as_ref().map(Rule::get_referenced_paths), Scope::VARIABLE_NAMES, location.get_key("allow")),
            (when.map(Rule::get_referenced_paths), Scope::VARIABLE_NAMES, location.get_key("approval").get_key("when")),
            (
                self.summary.as_ref().map(Template::get_referenced_paths),
                Scope::VARIABLE_NAMES,
                location.get_key("summary"),
            ),
            (self.once.as_ref().map(Rule::get_referenced_paths), Scope::VARIABLE_NAMES, location.get_key("once")),
            (self.result.as_ref().map(Rule::get_referenced_paths), &with_output, location.get_key("result")),
            (
                error_when.map(Rule::get_referenced_paths),
                &with_response,
                location.get_key("http").get_key("error_when"),
            ),
            (
                retry_when.map(Rule::get_referenced_paths),
                &with_response,
                location.get_key("http").get_key("retry_when"),
            ),
        ] {
            paths.map_or(Ok(()), |paths| check_referenced_paths(paths, variable_names, tool_names, &location))?;
        }
        let request_strings =
            ["url", "headers", "query", "json", "form"].map(|key| location.get_key("http").get_key(key).list_strings());
        for (location, source) in request_strings.into_iter().flatten() {
            for segment in TextTemplate::try_from(source.to_owned()).iter().flat_map(TextTemplate::as_segments) {
                if let Segment::Template(template) = segment {
                    check_referenced_paths(
                        template.get_referenced_paths(),
                        Scope::VARIABLE_NAMES,
                        tool_names,
                        &location,
                    )?;
                }
            }
        }
        Ok(())
    }

    fn check_references(&self, context: &ToolCompileContext, location: &ConfigLocation) -> Result<(), ConfigError> {
        if let Some(McpToolConfig { server, tool }) = &self.mcp {
            let servers = context.tool_names.iter().filter_map(|name| name.strip_suffix("/*"));
            let is_known = servers.clone().any(|name| name == server);
            location
                .get_key("mcp")
                .get_key("server")
                .require_condition(is_known, describe_unknown_name("MCP server", server, servers))?;
            let remedy = format_args!("name one tool here, or list \"{server}/*\" in an agent's `tools`");
            location.get_key("mcp").get_key("tool").require_condition(!["", "*"].contains(&tool.as_str()), remedy)?;
        }
        // With no users, this may be a worker's configuration, which needs none.
        if let Some(ApprovalConfig { approvers, role, .. }) =
            self.get_approval_table().filter(|_| !context.users.is_empty())
        {
            let can_approve =
                |user: &&UserConfig| user.roles.iter().any(|user_role| user_role == role || user_role == "admin");
            let eligible_count = context.users.values().filter(can_approve).count();
            location.get_key("approval").require_condition(
                eligible_count >= *approvers as usize,
                format_args!(
                    "this needs {approvers} of the users to have the role `{role}`, and {eligible_count} do; give it to more"
                ),
            )?;
        }
        Ok(())
    }
}
