//! Finds the server and the token: in the environment, else in the configuration.

use super::{Client, EmbeddedServer, ServerTarget, WorkerMode};
use crate::error::{CliError, Result};
use crate::node;
use secrecy::SecretString;
use std::sync::Arc;
use turno_config::Config;

impl Client {
    /// Calls `load_config` only if `TURNO_URL` or `TURNO_TOKEN` is unset. Opens no connection.
    pub fn from_environment(
        load_config: impl FnOnce() -> Result<Arc<Config>>,
        worker_mode: WorkerMode,
    ) -> Result<Self> {
        let url = read_variable("TURNO_URL");
        let token = read_variable("TURNO_TOKEN").map(SecretString::from);
        if let Some(url) = url {
            let server = ServerTarget::Remote(validate_url(&url)?);
            let to_missing_token_error = |_| CliError::usage("TURNO_URL is set, so set TURNO_TOKEN too");
            let token =
                token.map_or_else(|| load_configured_token(&*load_config().map_err(to_missing_token_error)?), Ok)?;
            return Self::new(server, &token);
        }

        let config = load_config()?;
        let token = token.map_or_else(|| load_configured_token(&config), Ok)?;
        let server = match config.backend.cluster {
            None => ServerTarget::Embedded(EmbeddedServer::new(config, worker_mode)),
            Some(_) => {
                ServerTarget::Remote(node::find_server_url(&config).ok_or_else(|| CliError::usage("set TURNO_URL"))?)
            }
        };
        Self::new(server, &token)
    }
}

fn read_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn validate_url(url: &str) -> Result<String> {
    match reqwest::Url::parse(url) {
        Ok(url)
            if matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none() =>
        {
            Ok(url.as_str().trim_end_matches('/').into())
        }
        _ => Err(CliError::usage("TURNO_URL is not an address such as http://127.0.0.1:7420")),
    }
}

/// Fails if several tokens resolve, because choosing one could attribute actions to the wrong user in the audit log.
fn load_configured_token(config: &Config) -> Result<SecretString> {
    if config.users.is_empty() {
        return Ok(turno_dispatcher::auth::load_owner_token(config)?);
    }
    let mut tokens = config.users.values().filter_map(|user| user.token.as_ref()?.resolve_text().ok());
    match (tokens.next(), tokens.next()) {
        (Some(token), None) => Ok(token),
        _ => {
            let names: Vec<_> = config.users.keys().map(String::as_str).collect();
            Err(CliError::usage(format!("set TURNO_TOKEN to the token of a user: {}", names.join(", "))))
        }
    }
}
