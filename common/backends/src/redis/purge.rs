//! Makes Redis rewrite its files, which contain deleted data until it does.

use super::connection::RedisConnectionManager;
use redis::{InfoDict, pipe};
use std::time::Duration;
use tokio::time::{sleep, timeout};
use turno_store::{Result, StoreError};

const REWRITE_TIMEOUT: Duration = Duration::from_mins(10);
const IN_PROGRESS_FIELDS: [&str; 3] = ["aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress"];

pub async fn purge_deleted_data(connection: &RedisConnectionManager) -> Result<()> {
    let rewrite_all = async {
        rewrite_file(connection, "BGREWRITEAOF", "aof_last_bgrewrite_status").await?;
        let settings = connection.run_pipeline::<(String, String)>(pipe().cmd("CONFIG").arg("GET").arg("save")).await?;
        let takes_snapshots = settings.iter().any(|(_, schedule)| !schedule.is_empty());
        if takes_snapshots { rewrite_file(connection, "BGSAVE", "rdb_last_bgsave_status").await } else { Ok(()) }
    };
    let to_timeout_error =
        |_| Err(StoreError::Unavailable(format!("Redis has not rewritten its files within {REWRITE_TIMEOUT:?}")));
    timeout(REWRITE_TIMEOUT, rewrite_all).await.unwrap_or_else(to_timeout_error)
}

async fn rewrite_file(connection: &RedisConnectionManager, command: &str, status_field: &str) -> Result<()> {
    // A rewrite in progress may have started before the deletion.
    wait_until_idle(connection).await?;
    match connection.run_pipeline::<()>(pipe().cmd(command)).await {
        // Another client has just started a rewrite, which is equivalent.
        Err(error) if error.to_string().contains("already in progress") => {}
        result => _ = result?,
    }
    match wait_until_idle(connection).await?.get::<String>(status_field).as_deref() {
        Some("ok") => Ok(()),
        _ => Err(StoreError::Unavailable(format!("Redis does not report that {command} succeeded; see its log"))),
    }
}

async fn wait_until_idle(connection: &RedisConnectionManager) -> Result<InfoDict> {
    loop {
        let info = connection.run_pipeline::<InfoDict>(pipe().cmd("INFO").arg("persistence")).await?.remove(0);
        if IN_PROGRESS_FIELDS.iter().all(|field| info.get::<u8>(field) != Some(1)) {
            return Ok(info);
        }
        sleep(Duration::from_millis(50)).await;
    }
}
