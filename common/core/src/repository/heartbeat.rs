//! Worker heartbeats, which report liveness and capacity.

use crate::keys;
use crate::repository::{Notification, Repository};
use crate::wait_queue::WaitQueue;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use turno_store::{self as store, IndexRange, Write};
use turno_types::time::Time;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Increases with each heartbeat. If it is unchanged for the whole `lease`, the worker loses its claims.
    #[serde(rename = "count")]
    pub sequence: u64,
    pub lease: Duration,
    /// 0 while the worker is draining.
    #[serde(rename = "slots")]
    pub slot_count: u32,
    #[serde(rename = "busy")]
    pub busy_slot_count: u32,
    /// The free bulkhead permits of each slow tool.
    #[serde(rename = "room_in")]
    pub tool_capacities: BTreeMap<String, u32>,
    /// The time of the worker's latest successful request to each tool and model, by wait queue.
    #[serde(default)]
    pub last_successes: BTreeMap<WaitQueue, Time>,
}

impl Heartbeat {
    /// Loads the heartbeat of every registered worker, by name.
    pub async fn load_all(repository: &Repository) -> store::Result<BTreeMap<String, Self>> {
        let names = repository.scan_index(IndexRange::from_index(keys::WORKERS).scan_first(100_000)).await?;
        let names: Vec<_> = names.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect();
        let values = repository
            .store
            .get_values(&names.iter().map(|name| keys::format_worker_key(name)).collect::<Vec<_>>())
            .await?;
        let entries = names.into_iter().zip(values);
        Ok(entries.filter_map(|(name, value)| Some((name, serde_json::from_slice(&value?).ok()?))).collect())
    }

    /// Publishes a worker's heartbeat or, with `None`, deregisters the worker.
    pub async fn publish(repository: &Repository, worker: &str, heartbeat: Option<&Self>) -> store::Result<()> {
        let value = heartbeat.map(|heartbeat| serde_json::to_vec(heartbeat).expect("a heartbeat has text keys").into());
        let index = keys::WORKERS.into();
        let member = worker.as_bytes().into();
        let index_write = match heartbeat {
            Some(_) => Write::Insert { index, member },
            None => Write::Remove { index, member },
        };
        repository.apply_writes(vec![Write::Set { key: keys::format_worker_key(worker), value }, index_write]).await?;
        repository.notifications.publish(Notification::WorkersChanged);
        Ok(())
    }
}
