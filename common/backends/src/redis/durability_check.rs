//! Checks that a server's settings make acknowledged writes durable.

use super::connection::to_store_error;
use redis::aio::MultiplexedConnection;
use redis::{InfoDict, cmd};
use std::collections::HashMap;
use turno_store::{Result, StoreError};

const DATA_LOSS_RISK: &str = "so a crash can lose work that was acknowledged";

/// Each setting's name, its required value, and the risk of any other value.
const REQUIRED_SETTINGS: [(&str, &str, &str); 4] = [
    ("appendonly", "yes", DATA_LOSS_RISK),
    ("appendfsync", "always", DATA_LOSS_RISK),
    ("no-appendfsync-on-rewrite", "no", DATA_LOSS_RISK),
    ("maxmemory-policy", "noeviction", "so it may delete journals and limits when memory runs short"),
];

pub async fn check_durability(connection: &mut MultiplexedConnection, assume_durable: bool) -> Result<()> {
    let info: InfoDict = cmd("INFO").query_async(connection).await.map_err(to_store_error)?;
    let get_field = |name: &str| info.get::<String>(name);
    let reject = |message: String| Err(StoreError::Incompatible(message));

    // While it loads its append-only file, Redis reports `aof_enabled:0`.
    if get_field("loading").is_some_and(|loading| loading == "1") {
        return Err(StoreError::Unavailable("it is still loading its data".into()));
    }
    if let Some(version) = get_field("redis_version")
        && version.split('.').next().and_then(|major| major.parse::<u32>().ok()).is_some_and(|major| major < 7)
    {
        return reject(format!("Redis is at version {version}; use Redis 7 or later, or Valkey"));
    }
    if get_field("cluster_enabled").is_some_and(|enabled| enabled == "1") {
        return reject(
            "Redis has `cluster-enabled yes`, and a commit spans keys of many slots; use one primary".into(),
        );
    }

    let mut settings: HashMap<String, String> =
        match cmd("CONFIG").arg("GET").arg(&REQUIRED_SETTINGS.map(|(name, ..)| name)).query_async(connection).await {
            Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => HashMap::new(),
            settings => settings.map_err(to_store_error)?,
        };
    // A server that hides `CONFIG` may still report these two in `INFO`, which overrides `assume_durable`.
    let append_only = get_field("aof_enabled").map(|enabled| if enabled == "1" { "yes" } else { "no" }.into());
    for (name, reported_value) in [("appendonly", append_only), ("maxmemory-policy", get_field("maxmemory_policy"))] {
        settings.extend(reported_value.map(|value| (name.into(), value)));
    }

    for (name, required, risk) in REQUIRED_SETTINGS {
        if let Some(actual) = settings.get(name).filter(|actual| *actual != required) {
            return reject(format!(
                "Redis has `{name} {actual}`, {risk}; set `{name} {required}` in its configuration"
            ));
        }
    }
    let hidden_settings = REQUIRED_SETTINGS.iter().filter(|(name, ..)| !settings.contains_key(*name));
    let hidden_settings: Vec<_> = hidden_settings.map(|(name, required, _)| format!("`{name} {required}`")).collect();
    if !hidden_settings.is_empty() && !assume_durable {
        return reject(format!(
            "Redis does not show its settings; make sure that it has {}, then set `redis_is_durable = true` under \
             `[backend]`",
            hidden_settings.join(" and ")
        ));
    }
    Ok(())
}
