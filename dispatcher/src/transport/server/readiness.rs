//! Whether this process has the resources to work. The route of `/readyz` then checks the store and the broker.

use super::Overload;
use super::connections::ConnectionTable;
use std::fs::File;
use std::time::Duration;

const BLOCKING_POOL_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn check_process(connections: &ConnectionTable) -> Result<(), Overload> {
    connections.check_capacity()?;
    let probe = tokio::task::spawn_blocking(|| File::open("/dev/null").map(drop));
    match tokio::time::timeout(BLOCKING_POOL_TIMEOUT, probe).await {
        Ok(Ok(opened)) => opened.map_err(Overload::Descriptors),
        _ => Err(Overload::BlockingThreads(BLOCKING_POOL_TIMEOUT)),
    }
}
