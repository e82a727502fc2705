//! `serve`, `dispatcher` and `worker`.

use crate::error::{CliError, Result};
use crate::node::{self, Node, NodeError, NodeOptions};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio_util::sync::CancellationToken;
use turno_config::Config;

/// How long to wait for a client command to release the data directory.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn run_server(config: Arc<Config>, options: NodeOptions, shutdown: CancellationToken) -> Result {
    if config.backend.cluster.is_none() && !(options.runs_dispatcher && options.runs_worker) {
        return Err(CliError::usage(
            "the embedded back end is one process, so use `turno serve`, or set amqp_url and redis_url in [backend]",
        ));
    }
    let Some(node) = shutdown.run_until_cancelled(start_node(&config, options)).await.transpose()? else {
        return Ok(());
    };
    tracing::info!(url = node.get_url(), "ready");
    shutdown.cancelled().await;
    tracing::info!("draining");
    node.stop_services().await;
    tracing::info!("stopped");
    Ok(())
}

async fn start_node(config: &Arc<Config>, options: NodeOptions) -> Result<Node> {
    let started_at = Instant::now();
    loop {
        match Node::builder().config(config.clone()).options(options).start().await {
            Err(NodeError::Locked) if started_at.elapsed() < LOCK_TIMEOUT => {
                tokio::time::sleep(LOCK_TIMEOUT / 100).await
            }
            Err(NodeError::Locked) => {
                let directory = config.backend.data_dir.display();
                let url_note = node::find_server_url(config).map(|url| format!(", at {url}")).unwrap_or_default();
                return Err(CliError::usage(format!("another turno is using {directory}{url_note}; stop it first")));
            }
            started => return Ok(started?),
        }
    }
}
