//! Deletes a namespace from the shared servers, since every quorum queue uses broker CPU for as long as it exists.

use crate::support::backends::{get_amqp_url, get_redis_url};
use redis::Commands;
use std::error::Error;

const QUEUES: [&str; 5] = ["tasks", "resumes", "approvals", "decisions", "dead"];

/// Runs on a separate thread, because a destructor cannot block on the test's runtime.
pub fn remove_namespace(namespace: &str) {
    let result = std::thread::scope(|scope| scope.spawn(|| try_remove_namespace(namespace)).join());
    if let Ok(Err(error)) = result {
        eprintln!("the namespace {namespace} was left on the servers: {error}");
    }
}

#[tokio::main(flavor = "current_thread")]
async fn try_remove_namespace(namespace: &str) -> Result<(), Box<dyn Error + Send + Sync>> {
    let mut redis = redis::Client::open(get_redis_url())?.get_connection()?;
    let keys: Vec<Vec<u8>> = redis.keys(format!("{namespace}*"))?;
    for keys in keys.chunks(1000) {
        let () = redis.unlink(keys)?;
    }
    let broker = lapin::Connection::connect(&get_amqp_url(), Default::default()).await?;
    let channel = broker.create_channel().await?;
    for queue in QUEUES {
        channel.queue_delete(format!("{namespace}.{queue}").into(), Default::default()).await?;
    }
    Ok(broker.close(200, "".into()).await?)
}
