//! The errors in a tool's action or an MCP server's table.

use crate::reference::MalformedReference;
use crate::rules::TemplateCompileError;

#[derive(Debug, thiserror::Error)]
pub enum ActionError {
    #[error("this tool has no action; give it one of {supported_keys}")]
    MissingAction { supported_keys: String },
    #[error("a tool has exactly one action; remove `{first_key}` or `{second_key}`")]
    MultipleActions { first_key: &'static str, second_key: &'static str },
    #[error("the program registers a custom tool with this name; remove the action, or rename the tool")]
    CustomToolWithAction,
    #[error("`env` is the environment of a `command`, and this tool has none; remove it")]
    EnvWithoutCommand,
    #[error(r#"`command` names no program; write it as ["program", "argument"]"#)]
    EmptyCommand,
    #[error("a request has one body; remove `json` or `form`")]
    MultipleBodies,
    #[error("`oauth` sets the Authorization header; remove one of the two")]
    DuplicateAuthorization,
    #[error("give either `smtp_url`, with optional `ca_file` and `oauth`, or `outbox`")]
    InvalidEmailDelivery,
    #[error("give either `command`, with an optional `env`, or `url`, with optional `headers`")]
    InvalidMcpTransport,
    #[error(transparent)]
    Reference(#[from] MalformedReference),
    #[error(transparent)]
    Template(#[from] TemplateCompileError),
}
