//! Errors in a tool's configuration that are detected when the tool is built.

use std::path::PathBuf;
use turno_config::ConfigError;
use turno_types::tool::ToolError;

const SMTP_URL_FORMAT: &str =
    "write `smtp_url` as smtp://USER:PASSWORD@HOST:PORT or smtps://..., with the password URL-encoded";

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A part of an HTTP request that is the same for every call is invalid.
    #[error(transparent)]
    InvalidRequest(ToolError),
    #[error("the tool is declared as custom, but no implementation is registered")]
    MissingImplementation,
    #[error("an implementation is registered, but the configuration was not compiled with it as a custom tool")]
    UndeclaredImplementation,
    #[error("write `url` as sqlite:PATH or postgres://USER:PASSWORD@HOST/DATABASE")]
    UnsupportedDatabaseUrl,
    #[error("`query` is empty")]
    EmptyQuery,
    #[error("write {token} as :name, after a field of the input")]
    PositionalParameter { token: String },
    #[error("a query always runs as one transaction; remove `{statement}`")]
    TransactionStatement { statement: String },
    #[error("the query uses :{name}; add it to the properties of `input_schema`")]
    UnknownParameter { name: String },
    #[error("`from` must be one address, such as Ana <ana@example.com>, and it is {from:?}")]
    InvalidSender { from: String },
    #[error("`oauth` replaces the password in `smtp_url`; remove one of the two")]
    PasswordWithOAuth,
    #[error("cannot read {}: {source}", path.display())]
    UnreadableCertificate { path: PathBuf, source: Box<dyn std::error::Error + Send + Sync> },
    #[error("{0}; {SMTP_URL_FORMAT}")]
    MalformedSmtpUrl(url::ParseError),
    #[error("{SMTP_URL_FORMAT}")]
    MissingSmtpHost,
    #[error("{SMTP_URL_FORMAT}; smtp:// may end in ?tls=required or ?tls=none")]
    UnsupportedSmtpUrl,
}
