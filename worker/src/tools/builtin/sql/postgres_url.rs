//! Parses a PostgreSQL URL, including the libpq parameters that the driver rejects.

use percent_encoding::percent_decode_str;
use std::path::PathBuf;
use std::time::Duration;
use tokio_postgres::config::TargetSessionAttrs;
use tokio_postgres::{Config, Error};

/// The driver has no default, so an unreachable host would keep it from ever trying the next one in the URL.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ConnectionSettings {
    pub driver_config: Config,
    /// From `sslrootcert`. `None` selects the system's certificate authorities.
    pub root_certificate_path: Option<PathBuf>,
}

pub fn parse_connection_url(url: &str, is_read: bool) -> Result<ConnectionSettings, Error> {
    let mut root_certificate_path = None;
    let mut driver_url = url.to_owned();
    if let Some((base, query)) = url.rsplit_once('?') {
        let mut parameters = Vec::new();
        for parameter in query.split('&') {
            match parameter.split_once('=') {
                // The certificate and the host name are verified in every mode that uses TLS.
                Some(("sslmode", "verify-full" | "verify-ca") | ("sslrootcert", "system")) => {
                    parameters.push("sslmode=require");
                }
                Some(("sslrootcert", path)) => {
                    root_certificate_path = Some(PathBuf::from(&*percent_decode_str(path).decode_utf8_lossy()));
                }
                _ => parameters.push(parameter),
            }
        }
        driver_url = format!("{base}?{}", parameters.join("&"));
    }

    let mut driver_config: Config = driver_url.parse()?;
    if driver_config.get_connect_timeout().is_none() {
        driver_config.connect_timeout(CONNECT_TIMEOUT);
    }
    // After a failover, the first host of the list can be a standby.
    if !is_read && driver_config.get_hosts().len() > 1 {
        driver_config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }
    Ok(ConnectionSettings { driver_config, root_certificate_path })
}
