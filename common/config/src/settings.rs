//! The tables that set up a deployment: servers, the model's endpoint, users and webhooks.

use super::document::ConfigLocation;
use super::values::{self, ConfigDuration, PositiveCount, check_name, check_url};
use super::{ConfigError, Secret};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

const HTTP_SCHEMES: [&str; 2] = ["http", "https"];

pub struct BackendConfig {
    pub data_dir: PathBuf,
    pub cluster: Option<ClusterConfig>,
    pub namespace: String,
}

pub struct ClusterConfig {
    pub amqp_url: Secret,
    pub redis_url: Secret,
    /// The operator's assertion that Redis syncs every write and evicts nothing, for a server that disables `CONFIG`.
    pub redis_is_durable: bool,
    /// A private certificate authority for both servers, in PEM.
    pub ca_file: Option<PathBuf>,
}

/// The back end is embedded if neither URL is set, and a cluster if both are.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawBackendConfig {
    /// Where the embedded store and the owner's token are kept. "turno-data" by default.
    data_dir: Option<PathBuf>,
    /// RabbitMQ.
    amqp_url: Option<Secret>,
    /// Redis or Valkey.
    redis_url: Option<Secret>,
    /// Prefixes queues and keys. "turno" by default.
    namespace: Option<String>,
    /// Asserts that Redis syncs every write and evicts nothing, for a server whose settings cannot be read.
    redis_is_durable: bool,
    /// A private certificate authority for both servers, in PEM.
    ca_file: Option<PathBuf>,
}

impl RawBackendConfig {
    pub(crate) fn compile_backend(
        self,
        location: &ConfigLocation,
        directory: &Path,
    ) -> Result<BackendConfig, ConfigError> {
        let build_missing_url_error = |present, absent| {
            let remedy = format!("add `{absent}`, or remove `{present}` to run embedded");
            location.get_key(present).build_error(format!("a cluster needs both RabbitMQ and Redis; {remedy}"))
        };
        let cluster = match (self.amqp_url, self.redis_url) {
            (Some(amqp_url), Some(redis_url)) => {
                check_url(&amqp_url, ["amqp", "amqps"], &location.get_key("amqp_url"))?;
                check_url(&redis_url, ["redis", "rediss"], &location.get_key("redis_url"))?;
                let ca_file = self.ca_file.map(|file| directory.join(file));
                Some(ClusterConfig { amqp_url, redis_url, redis_is_durable: self.redis_is_durable, ca_file })
            }
            (Some(_), None) => return Err(build_missing_url_error("amqp_url", "redis_url")),
            (None, Some(_)) => return Err(build_missing_url_error("redis_url", "amqp_url")),
            (None, None) => None,
        };
        let namespace = self.namespace.unwrap_or_else(|| "turno".into());
        check_name(&namespace, &location.get_key("namespace"))?;
        let data_dir = self.data_dir.unwrap_or_else(|| "turno-data".into());
        location
            .get_key("data_dir")
            .require_condition(data_dir != Path::new(""), "`data_dir` is empty; name a directory, or remove the key")?;
        Ok(BackendConfig { data_dir: directory.join(data_dir), cluster, namespace })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServerConfig {
    /// The address of the API and the dashboard.
    #[serde(deserialize_with = "values::deserialize_address")]
    pub listen: SocketAddr,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::LOCALHOST, 7420).into() }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WorkerConfig {
    /// The maximum number of tasks that one process runs concurrently.
    #[serde(deserialize_with = "values::deserialize_count")]
    #[schemars(with = "PositiveCount")]
    pub concurrency: u32,
    /// How long a worker keeps its tasks after its last heartbeat.
    #[serde(deserialize_with = "values::deserialize_duration")]
    #[schemars(with = "ConfigDuration", extend("default" = "15s"))]
    pub lease: Duration,
    /// How long tasks may continue after SIGTERM. A write in flight still gets its whole timeout.
    #[serde(deserialize_with = "values::deserialize_duration")]
    #[schemars(with = "ConfigDuration", extend("default" = "30s"))]
    pub drain: Duration,
    /// The address of a separate worker's health and metrics.
    #[serde(deserialize_with = "values::deserialize_address")]
    pub listen: Option<SocketAddr>,
}

impl Default for WorkerConfig {
    fn default() -> Self {
        Self { concurrency: 256, lease: Duration::from_secs(15), drain: Duration::from_secs(30), listen: None }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ModelConfig {
    /// ANTHROPIC_BASE_URL by default, or else Anthropic's own.
    pub base_url: Secret,
    /// ANTHROPIC_API_KEY by default.
    pub api_key: Secret,
    /// Required for a key that is not scoped to one workspace. Sent as `anthropic-workspace-id`.
    pub workspace_id: Option<Secret>,
    /// The maximum time between two events of a response stream.
    #[serde(deserialize_with = "values::deserialize_duration")]
    #[schemars(with = "ConfigDuration", extend("default" = "5m"))]
    pub idle_timeout: Duration,
    /// Sent with every request, such as `anthropic-beta` or the headers that a gateway requires.
    pub headers: IndexMap<String, Secret>,
}

impl Default for ModelConfig {
    fn default() -> Self {
        let parse_secret = |text: &str| text.parse().expect("a well-formed reference");
        Self {
            base_url: parse_secret("${ANTHROPIC_BASE_URL:-https://api.anthropic.com}"),
            api_key: parse_secret("${ANTHROPIC_API_KEY}"),
            workspace_id: None,
            idle_timeout: Duration::from_mins(5),
            headers: IndexMap::new(),
        }
    }
}

impl ModelConfig {
    pub(super) fn validate_settings(&self, location: &ConfigLocation) -> Result<(), ConfigError> {
        check_url(&self.base_url, HTTP_SCHEMES, &location.get_key("base_url"))?;
        let remedy = "`api_key` is empty; give a key, or remove the line to use ANTHROPIC_API_KEY";
        location.get_key("api_key").require_condition(self.api_key.as_literal() != Some(""), remedy)?;
        self.headers.keys().try_for_each(|name| check_name(name, &location.get_key("headers").get_key(name)))
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TelemetryConfig {
    /// Whether spans carry inputs and results.
    pub content: bool,
    /// The URL of an external trace viewer, containing `{trace_id}`.
    pub trace_url: Option<String>,
}

impl TelemetryConfig {
    pub(super) fn validate_settings(&self, location: &ConfigLocation) -> Result<(), ConfigError> {
        let is_valid = |url: &str| {
            url.contains("{trace_id}") && url.split_once("://").is_some_and(|url| HTTP_SCHEMES.contains(&url.0))
        };
        let remedy = "`trace_url` must be an http or https URL with {trace_id} in it";
        location.get_key("trace_url").require_condition(self.trace_url.as_deref().is_none_or(is_valid), remedy)
    }
}

pub struct AuditConfig {
    pub key_file: PathBuf,
    pub public_keys: Vec<[u8; 32]>,
    pub archive_dir: PathBuf,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawAuditConfig {
    /// The signing key, which all dispatchers must share. Generated on first start; "audit-key" in `data_dir` by
    /// default.
    key_file: Option<PathBuf>,
    /// Additional trusted public keys, as `turno audit key` prints them.
    public_keys: Vec<String>,
    /// Where `archive` writes. "archive" in `data_dir` by default.
    archive_dir: Option<PathBuf>,
}

impl RawAuditConfig {
    pub(crate) fn compile_audit(
        self,
        location: &ConfigLocation,
        directory: &Path,
        data_dir: &Path,
    ) -> Result<AuditConfig, ConfigError> {
        let resolve_path = |configured: Option<PathBuf>, default_name| {
            configured.map_or_else(|| data_dir.join(default_name), |path| directory.join(path))
        };
        let to_error = |_| {
            location.get_key("public_keys").build_error("a public key is 64 hexadecimal digits; see `turno audit key`")
        };
        let public_keys = self.public_keys.iter().map(|key| hex::FromHex::from_hex(key).map_err(to_error));
        Ok(AuditConfig {
            public_keys: public_keys.collect::<Result<_, _>>()?,
            key_file: resolve_path(self.key_file, "audit-key"),
            archive_dir: resolve_path(self.archive_dir, "archive"),
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UserConfig {
    /// 24 characters or more.
    pub token: Option<Secret>,
    /// `submit`, `approve`, `view`, `admin`, and any of your own for rules.
    #[serde(default)]
    pub roles: Vec<String>,
    /// The broker login that may decide as this user.
    pub amqp_user: Option<String>,
}

impl UserConfig {
    pub const MIN_TOKEN_LENGTH: usize = 24;

    /// Also checks that no user in `earlier_users` has the same credentials.
    pub(super) fn validate_settings(
        &self,
        earlier_users: &indexmap::map::Slice<String, Self>,
        location: &ConfigLocation,
    ) -> Result<(), ConfigError> {
        let has_credentials = self.token.is_some() || self.amqp_user.is_some();
        location
            .require_condition(has_credentials, "this user has no credentials; give it a `token` or an `amqp_user`")?;
        let token = self.token.as_ref().and_then(Secret::as_literal);
        location.get_key("token").require_condition(
            token.is_none_or(|token| token.chars().count() >= Self::MIN_TOKEN_LENGTH),
            format_args!(
                "a token needs {} characters or more; make one with `openssl rand -hex 24`",
                Self::MIN_TOKEN_LENGTH
            ),
        )?;
        for (name, other) in earlier_users {
            let same_token = token.is_some() && token == other.token.as_ref().and_then(Secret::as_literal);
            let same_login = self.amqp_user.is_some() && self.amqp_user == other.amqp_user;
            for (key, is_duplicate) in [("token", same_token), ("amqp_user", same_login)] {
                location.get_key(key).require_condition(
                    !is_duplicate,
                    format_args!("`{name}` has the same `{key}`; give each user their own"),
                )?;
            }
        }
        Ok(())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookConfig {
    pub url: Secret,
    /// Signs each delivery, as Standard Webhooks specifies.
    pub secret: Secret,
    /// All of them by default.
    #[serde(default = "WebhookEvent::list_all")]
    pub events: Vec<WebhookEvent>,
}

impl WebhookConfig {
    pub(super) fn validate_settings(&self, location: &ConfigLocation) -> Result<(), ConfigError> {
        check_url(&self.url, HTTP_SCHEMES, &location.get_key("url"))?;
        location
            .get_key("secret")
            .require_condition(self.secret.as_literal() != Some(""), "`secret` is empty; give the receiver's secret")?;
        location
            .get_key("events")
            .require_condition(!self.events.is_empty(), "`events` is empty; name an event, or remove the key for all")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WebhookEvent {
    Approval,
    Doubt,
    Task,
    Batch,
}

impl WebhookEvent {
    fn list_all() -> Vec<Self> {
        vec![Self::Approval, Self::Doubt, Self::Task, Self::Batch]
    }
}
