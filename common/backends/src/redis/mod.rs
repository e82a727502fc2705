//! The store of the cluster back end.

mod connection;
mod dump;
mod durability_check;
mod encoding;
mod keys;
mod notifications;
mod purge;
mod script;
mod writer;

use async_trait::async_trait;
use bytes::Bytes;
use connection::RedisConnectionManager;
use keys::{KeyKind, Keyspace, encode_lex_bounds};
use notifications::NotificationChannel;
use redis::{Cmd, FromRedisValue, Script, cmd};
use script::{ScriptRunner, build_script};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tokio::sync::{broadcast, mpsc};
use turno_store::group_commit::{run_group_commit_loop, submit_job};
use turno_store::{
    Commit, CommitOutcome, DumpOmission, DumpSink, FeedCursor, METERS, MeterReading, RangeScan, Result, Store,
    StoreError,
};
use turno_types::id::LogId;
use turno_types::time::Time;
use writer::{CommitJob, RedisWriter};

static READINGS_SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    build_script("#!lua flags=allow-oom", &[include_str!("meters.lua"), include_str!("readings.lua")])
});
static LOGS_SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("logs.lua")));

pub struct RedisStore {
    connection: Arc<RedisConnectionManager>,
    scripts: Arc<ScriptRunner>,
    job_sender: mpsc::UnboundedSender<CommitJob>,
    notifications: NotificationChannel,
}

impl RedisStore {
    /// `assume_durable` is the operator's assertion that settings which the server hides are durable. `ca_file`
    /// replaces the system's certificate authorities for a `rediss://` URL.
    pub async fn connect(url: &str, namespace: &str, assume_durable: bool, ca_file: Option<&Path>) -> Result<Self> {
        let connection = Arc::new(RedisConnectionManager::new(url, namespace, assume_durable, ca_file)?);
        connection.run_pipeline::<()>(redis::pipe().ping()).await?;
        let notifications = NotificationChannel::open_channel(connection.clone()).await?;
        let (job_sender, job_receiver) = mpsc::unbounded_channel();
        let scripts = Arc::new(ScriptRunner::new(connection.clone()));
        let writer = RedisWriter { connection: connection.clone(), scripts: scripts.clone(), job_receiver };
        tokio::spawn(run_group_commit_loop(writer));
        Ok(Self { connection, scripts, job_sender, notifications })
    }

    /// Sends a command for each of `items`, all in one round trip.
    async fn run_command_per_item<I, T: FromRedisValue>(
        &self,
        items: &[I],
        build_command: impl Fn(&Keyspace, &I) -> Cmd,
    ) -> Result<Vec<T>> {
        let mut pipeline = redis::Pipeline::with_capacity(items.len());
        for item in items {
            pipeline.add_command(build_command(&self.connection.keyspace, item));
        }
        self.connection.run_pipeline(&pipeline).await
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn apply_commit(&self, commit: Arc<Commit>) -> Result<CommitOutcome> {
        submit_job(|sender| _ = self.job_sender.send((commit, sender))).await
    }

    async fn read_logs(&self, logs: &[(LogId, u32)]) -> Result<Vec<Vec<Bytes>>> {
        self.run_command_per_item(logs, |keyspace, (log, offset)| {
            Cmd::lrange(keyspace.build_log_key(*log), *offset as isize, -1)
        })
        .await
    }

    async fn read_logs_up_to(&self, logs: &[(LogId, u32)], max_bytes: usize) -> Result<Vec<Vec<Bytes>>> {
        if logs.len() <= 1 {
            return self.read_logs(logs).await;
        }
        let mut invocation = LOGS_SCRIPT.arg(max_bytes);
        for (log, offset) in logs {
            invocation.key(self.connection.keyspace.build_log_key(*log)).arg(offset);
        }
        self.connection.invoke_script(&invocation).await
    }

    async fn get_values(&self, names: &[String]) -> Result<Vec<Option<Bytes>>> {
        self.run_command_per_item(names, |keyspace, name| Cmd::get(keyspace.build_key(KeyKind::Value, name))).await
    }

    async fn scan_indexes(&self, scans: &[RangeScan]) -> Result<Vec<Vec<Bytes>>> {
        self.run_command_per_item(scans, |keyspace, RangeScan { range, limit, is_descending }| {
            let index = keyspace.build_key(KeyKind::Index, &range.index);
            let [start, end] = encode_lex_bounds(range);
            let limit = (*limit).try_into().unwrap_or(isize::MAX);
            match is_descending {
                false => Cmd::zrangebylex_limit(index, start, end, 0, limit),
                true => Cmd::zrevrangebylex_limit(index, end, start, 0, limit),
            }
        })
        .await
    }

    async fn get_counters(&self, groups: &[String]) -> Result<Vec<BTreeMap<String, i64>>> {
        self.run_command_per_item(groups, |keyspace, group| Cmd::hgetall(keyspace.build_key(KeyKind::Counters, group)))
            .await
    }

    async fn read_meters(&self, names: &[String]) -> Result<Vec<MeterReading>> {
        let keyspace = &self.connection.keyspace;
        let mut invocation = READINGS_SCRIPT.key(keyspace.build_key(KeyKind::Counters, METERS));
        for name in names {
            invocation
                .key(keyspace.build_key(KeyKind::Expirations, name))
                .key(keyspace.build_key(KeyKind::Amounts, name))
                .arg(name);
        }
        let to_reading = |(counter_value, charge_sum, expiry_micros): (i64, i128, Option<u64>)| {
            MeterReading::from_sums(counter_value, charge_sum, expiry_micros.map(Duration::from_micros))
        };
        Ok(self.scripts.invoke_script::<Vec<_>>(invocation).await?.into_iter().map(to_reading).collect())
    }

    async fn read_feed(&self, after: FeedCursor, limit: usize) -> Result<Vec<(FeedCursor, Bytes)>> {
        let count = limit.try_into().unwrap_or(i64::MAX);
        let build_command =
            |keyspace: &Keyspace, id: &String| Cmd::xrange_count(keyspace.build_feed_key(), id, "+", count);
        self.run_command_per_item::<_, Vec<_>>(&[get_next_stream_id(after)], build_command)
            .await?
            .into_iter()
            .flatten()
            .map(parse_feed_entry)
            .collect()
    }

    async fn trim_feed(&self, cursor: FeedCursor) -> Result<()> {
        let build_command =
            |keyspace: &Keyspace, id: &String| cmd("XTRIM").arg(keyspace.build_feed_key()).arg("MINID").arg(id).take();
        self.run_command_per_item::<_, ()>(&[get_next_stream_id(cursor)], build_command).await.map(drop)
    }

    async fn dump_snapshot(&self, sink: DumpSink) -> Result<Vec<DumpOmission>> {
        dump::dump_snapshot(&self.connection, self.read_clock().await?, sink).await.map(|()| Vec::new())
    }

    async fn purge_deleted_data(&self) -> Result<()> {
        purge::purge_deleted_data(&self.connection).await
    }

    async fn read_clock(&self) -> Result<Time> {
        self.scripts.read_time().await
    }

    async fn publish_notification(&self, message: Bytes) {
        self.notifications.publish_notification(message);
    }

    fn subscribe_to_notifications(&self) -> broadcast::Receiver<Bytes> {
        self.notifications.subscribe_to_notifications()
    }

    fn is_exclusive(&self) -> bool {
        false
    }
}

fn get_next_stream_id(cursor: FeedCursor) -> String {
    format!("0-{}", cursor.0.saturating_add(1))
}

type FeedEntry = (String, ((), Bytes));

fn parse_feed_entry((id, ((), records)): FeedEntry) -> Result<(FeedCursor, Bytes)> {
    match id.strip_prefix("0-").map(str::parse) {
        Some(Ok(cursor)) => Ok((FeedCursor(cursor), records)),
        _ => Err(StoreError::Corrupt(format!("the feed has an entry with the invalid id {id:?}"))),
    }
}
