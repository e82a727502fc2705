//! The configuration of each kind of tool action.

mod error;
mod http;
mod text;

pub use error::ActionError;
pub use http::{ClientAuth, HttpConfig, HttpMethod, OAuthConfig};
pub use text::{JsonTemplate, Segment, TextTemplate};

use super::Secret;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use std::path::PathBuf;
use turno_types::json::Json;
use turno_types::tool::Effect;

pub enum Action {
    Http(Box<HttpConfig>),
    Sql(SqlConfig),
    Email(EmailConfig),
    Command(ProgramConfig),
    Mcp(McpToolConfig),
    Calculator,
    Note(NoteConfig),
    /// Implemented in Rust by the program that embeds Turno. `env` holds the secrets that the tool can read.
    Custom {
        env: IndexMap<String, Secret>,
    },
}

/// The keys of a `[tools.NAME]` table that select its action.
#[derive(Default)]
pub(crate) struct RawAction {
    pub http: Option<HttpConfig>,
    pub sql: Option<SqlConfig>,
    pub email: Option<EmailConfig>,
    pub command: Option<Vec<String>>,
    pub env: Option<IndexMap<String, Secret>>,
    pub mcp: Option<McpToolConfig>,
    pub calculator: Option<CalculatorConfig>,
    pub note: Option<NoteConfig>,
}

impl RawAction {
    /// Returns [`Action::Custom`], provided that no key other than `env` is set.
    pub(crate) fn into_custom_action(self) -> Result<Action, ActionError> {
        match self {
            Self {
                http: None,
                sql: None,
                email: None,
                command: None,
                mcp: None,
                calculator: None,
                note: None,
                env,
            } => Ok(Action::Custom { env: env.unwrap_or_default() }),
            _ => Err(ActionError::CustomToolWithAction),
        }
    }

    /// Returns the validated action. Exactly one must be set.
    pub(crate) fn into_action(self) -> Result<Action, ActionError> {
        if self.env.is_some() && self.command.is_none() {
            return Err(ActionError::EnvWithoutCommand);
        }
        let actions = [
            ("http", self.http.map(|http| http.into_validated().map(|http| Action::Http(http.into())))),
            ("sql", self.sql.map(|sql| Ok(Action::Sql(sql)))),
            ("email", self.email.map(|email| Ok(Action::Email(email)))),
            ("command", self.command.map(|argv| ProgramConfig::new(argv, self.env).map(Action::Command))),
            ("mcp", self.mcp.map(|tool| Ok(Action::Mcp(tool)))),
            ("calculator", self.calculator.map(|_| Ok(Action::Calculator))),
            ("note", self.note.map(|note| Ok(Action::Note(note)))),
        ];
        let supported_keys = actions.each_ref().map(|(key, _)| *key).join(", ");
        let mut configured = actions.into_iter().filter_map(|(key, action)| Some((key, action?)));
        match (configured.next(), configured.next()) {
            (Some((_, action)), None) => action,
            (Some((first_key, _)), Some((second_key, _))) => {
                Err(ActionError::MultipleActions { first_key, second_key })
            }
            (None, _) => Err(ActionError::MissingAction { supported_keys }),
        }
    }
}

impl Action {
    /// The effect of a tool that does not set `effect`.
    pub(crate) fn get_default_effect(&self) -> Effect {
        if matches!(self, Self::Calculator) { Effect::Read } else { Effect::Write }
    }

    /// Returns the description of a built-in action that defines one. An MCP tool gets its own from the server.
    pub(crate) fn get_builtin_description(&self) -> Option<&'static str> {
        match self {
            Self::Email(_) => Some("Send a plain-text email to one recipient."),
            Self::Calculator => Some("Evaluate arithmetic exactly: decimal numbers, + - * / ^ and parentheses."),
            Self::Note(_) => Some("Save a note."),
            Self::Http(_) | Self::Sql(_) | Self::Command(_) | Self::Mcp(_) | Self::Custom { .. } => None,
        }
    }

    /// Returns the input schema of a built-in action that defines one.
    pub(crate) fn get_builtin_input_schema(&self) -> Option<Json> {
        let properties = match self {
            Self::Email(_) => json!({
                // Only the bare address, so that a different spelling cannot bypass a rule or a limit on it.
                "to": { "type": "string", "format": "email" },
                "name": { "type": "string", "description": "The recipient's name" },
                "subject": { "type": "string", "description": "One line" },
                "body": { "type": "string" },
            }),
            Self::Calculator => json!({ "expression": { "type": "string", "description": "Such as (12.5 + 3) * 4" } }),
            Self::Note(_) => json!({ "text": { "type": "string" } }),
            Self::Http(_) | Self::Sql(_) | Self::Command(_) | Self::Mcp(_) | Self::Custom { .. } => return None,
        };
        let required: Vec<_> = properties.as_object()?.keys().filter(|key| *key != "name").collect();
        Some(Json::from_value(&json!({
            "type": "object", "properties": properties, "required": required, "additionalProperties": false,
        })))
    }

    pub fn list_secrets(&self) -> Vec<&Secret> {
        match self {
            Self::Http(http) => http.list_secrets(),
            Self::Sql(SqlConfig { url, .. }) => vec![url],
            Self::Email(EmailConfig { delivery: EmailDelivery::Smtp { url, oauth, .. }, .. }) => {
                oauth.iter().flat_map(OAuthConfig::list_secrets).chain([url]).collect()
            }
            Self::Command(program) => program.env.values().collect(),
            Self::Custom { env } => env.values().collect(),
            Self::Email(_) | Self::Mcp(_) | Self::Calculator | Self::Note(_) => Vec::new(),
        }
    }
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SqlConfig {
    /// `sqlite:PATH` or `postgres://...`.
    pub url: Secret,
    /// One or more statements, run as one transaction, with each `:name` bound from the input.
    pub query: String,
    /// Rows beyond this number are omitted, with a notice to the model.
    #[serde(default = "get_default_max_rows")]
    pub max_rows: usize,
    /// A private certificate authority for PostgreSQL, in PEM.
    pub ca_file: Option<PathBuf>,
}

fn get_default_max_rows() -> usize {
    1000
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "RawEmailConfig")]
#[schemars(with = "RawEmailConfig")]
pub struct EmailConfig {
    pub from: String,
    pub delivery: EmailDelivery,
}

#[derive(Clone)]
pub enum EmailDelivery {
    Smtp { url: Secret, ca_file: Option<PathBuf>, oauth: Option<OAuthConfig> },
    Outbox(PathBuf),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RawEmailConfig {
    /// `shop@example.com` or `Shop <shop@example.com>`.
    from: String,
    /// `smtp://USER:PASSWORD@HOST:PORT` for STARTTLS, or `smtps://...` for TLS from the start.
    smtp_url: Option<Secret>,
    /// A private certificate authority for the SMTP server, in PEM.
    ca_file: Option<PathBuf>,
    /// Logs in with XOAUTH2, as the user in `smtp_url` or else as the address in `from`.
    oauth: Option<OAuthConfig>,
    /// A directory that receives an `.eml` file for each message, which is not sent.
    outbox: Option<PathBuf>,
}

impl TryFrom<RawEmailConfig> for EmailConfig {
    type Error = ActionError;

    fn try_from(raw_config: RawEmailConfig) -> Result<Self, Self::Error> {
        let delivery = match (raw_config.smtp_url, raw_config.ca_file, raw_config.oauth, raw_config.outbox) {
            (Some(url), ca_file, oauth, None) => EmailDelivery::Smtp { url, ca_file, oauth },
            (None, None, None, Some(directory)) => EmailDelivery::Outbox(directory),
            _ => return Err(ActionError::InvalidEmailDelivery),
        };
        Ok(Self { from: raw_config.from, delivery })
    }
}

/// A program to start, with no shell.
#[derive(Clone)]
pub struct ProgramConfig {
    pub name: String,
    pub args: Vec<String>,
    pub env: IndexMap<String, Secret>,
}

impl ProgramConfig {
    fn new(argv: Vec<String>, env: Option<IndexMap<String, Secret>>) -> Result<Self, ActionError> {
        let mut argv = argv.into_iter();
        let name = argv.next().filter(|name| !name.is_empty());
        let name = name.ok_or(ActionError::EmptyCommand)?;
        Ok(Self { name, args: argv.collect(), env: env.unwrap_or_default() })
    }
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct McpToolConfig {
    /// The name of an `[mcp.NAME]` table.
    pub server: String,
    /// The server's own name for the tool; `*` in the policy that stands for all of them.
    pub tool: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CalculatorConfig {}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoteConfig {
    /// The file that each note is appended to.
    pub path: PathBuf,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "RawMcpServerConfig")]
#[schemars(with = "RawMcpServerConfig")]
pub enum McpServerConfig {
    Stdio(ProgramConfig),
    Http { url: Secret, headers: IndexMap<String, Secret> },
}

impl McpServerConfig {
    pub fn list_secrets(&self) -> Vec<&Secret> {
        match self {
            Self::Stdio(program) => program.env.values().collect(),
            Self::Http { url, headers } => headers.values().chain([url]).collect(),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RawMcpServerConfig {
    /// A program that speaks MCP on its standard input and output.
    command: Option<Vec<String>>,
    /// The program's environment, besides `PATH`.
    env: Option<IndexMap<String, Secret>>,
    /// A streamable HTTP endpoint.
    url: Option<Secret>,
    headers: Option<IndexMap<String, Secret>>,
}

impl TryFrom<RawMcpServerConfig> for McpServerConfig {
    type Error = ActionError;

    fn try_from(raw_config: RawMcpServerConfig) -> Result<Self, ActionError> {
        match raw_config {
            RawMcpServerConfig { command: Some(argv), env, url: None, headers: None } => {
                ProgramConfig::new(argv, env).map(Self::Stdio)
            }
            RawMcpServerConfig { url: Some(url), headers, command: None, env: None } => {
                Ok(Self::Http { url, headers: headers.unwrap_or_default() })
            }
            _ => Err(ActionError::InvalidMcpTransport),
        }
    }
}
