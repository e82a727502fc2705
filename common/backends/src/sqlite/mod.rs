//! The store of the embedded back end.

mod disk;
mod dump;
mod read;
mod write;
mod writer_thread;

use async_trait::async_trait;
use bytes::Bytes;
use disk::DiskDatabase;
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use tokio::sync::broadcast;
use turno_store::clock::SteadyClock;
use turno_store::{
    Commit, CommitOutcome, DumpOmission, DumpSink, FORMAT_VERSION, FeedCursor, MeterReading, RangeScan, Result, Store,
    StoreError, check_format_version, run_with_timeout,
};
use turno_types::id::LogId;
use turno_types::time::Time;
use write::{SqliteWriter, WriteOperation};

/// Exceeds the number of distinct statements, so that each is compiled once.
const STATEMENT_CACHE_CAPACITY: usize = 64;
/// A read of at most this many rows runs on the caller's thread, which is cheaper than `spawn_blocking`.
const MAX_INLINE_READ_ROWS: usize = 1024;
/// A log's length is not known before it is read.
const ESTIMATED_ROWS_PER_LOG: usize = 16;

pub struct SqliteStore {
    database: Database,
    clock: Box<dyn Fn() -> Time + Send + Sync>,
    /// Never sends, because no other process shares the store.
    notifications: broadcast::Sender<Bytes>,
}

enum Database {
    Disk(Arc<DiskDatabase>),
    Memory(Box<Mutex<SqliteWriter>>),
}

impl SqliteStore {
    /// Opens or creates the store in `data_dir`, and locks the directory until the store is dropped.
    pub fn open(data_dir: &Path) -> Result<Self> {
        let clock = Arc::new(SteadyClock::default());
        let disk = DiskDatabase::open(data_dir, clock.clone())?;
        Ok(Self::new(Database::Disk(disk), move || clock.read_time()))
    }

    /// An empty store with no file, thread or clock of its own, so that it is deterministic.
    pub fn open_in_memory(clock: impl Fn() -> Time + Send + Sync + 'static) -> Self {
        let connection = Connection::open_in_memory().expect("there is memory for an empty database");
        initialize_database(&connection).expect("the schema is valid");
        Self::new(Database::Memory(Box::new(Mutex::new(SqliteWriter::new(connection)))), clock)
    }

    fn new(database: Database, clock: impl Fn() -> Time + Send + Sync + 'static) -> Self {
        Self { database, clock: Box::new(clock), notifications: broadcast::Sender::new(1) }
    }

    async fn apply_operation(&self, operation: WriteOperation) -> Result<CommitOutcome> {
        match &self.database {
            Database::Disk(disk) => disk.apply_operation(operation).await,
            Database::Memory(writer) => Ok(writer.lock().apply_operations(&[operation], (self.clock)())?[0]),
        }
    }

    /// Runs `query` for each of `keys`. `row_count` estimates the total number of rows.
    async fn query_each_key<K: Clone + Send + Sync + 'static, T: Send + 'static>(
        &self,
        keys: &[K],
        row_count: usize,
        query: impl Fn(&Connection, &K) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<Vec<T>> {
        let query_all = move |connection: &Connection, keys: &[K]| {
            keys.iter().map(|key| query(connection, key).map_err(to_store_error)).collect()
        };
        match &self.database {
            Database::Memory(writer) => query_all(&writer.lock().connection, keys),
            Database::Disk(disk) if row_count <= MAX_INLINE_READ_ROWS => {
                // Otherwise a loop of inline reads would never yield to the runtime.
                tokio::task::coop::consume_budget().await;
                disk.run_query(|connection| query_all(connection, keys))
            }
            Database::Disk(disk) => {
                let disk = disk.clone();
                let keys = keys.to_vec();
                let read_task =
                    tokio::task::spawn_blocking(move || disk.run_query(|connection| query_all(connection, &keys)));
                run_with_timeout(async { read_task.await.map_err(|error| StoreError::Unavailable(error.to_string()))? })
                    .await
            }
        }
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn apply_commit(&self, commit: Arc<Commit>) -> Result<CommitOutcome> {
        self.apply_operation(WriteOperation::Commit(commit)).await
    }

    async fn read_logs(&self, logs: &[(LogId, u32)]) -> Result<Vec<Vec<Bytes>>> {
        self.query_each_key(logs, logs.len() * ESTIMATED_ROWS_PER_LOG, |connection, (log, offset)| {
            read::read_log(connection, *log, *offset)
        })
        .await
    }

    async fn read_logs_up_to(&self, logs: &[(LogId, u32)], max_bytes: usize) -> Result<Vec<Vec<Bytes>>> {
        let query = move |connection: &Connection, logs: &Vec<_>| read::read_logs_up_to(connection, logs, max_bytes);
        Ok(self.query_each_key(&[logs.to_vec()], logs.len() * ESTIMATED_ROWS_PER_LOG, query).await?.remove(0))
    }

    async fn get_values(&self, keys: &[String]) -> Result<Vec<Option<Bytes>>> {
        self.query_each_key(keys, keys.len(), |connection, key| read::get_value(connection, key)).await
    }

    async fn scan_indexes(&self, scans: &[RangeScan]) -> Result<Vec<Vec<Bytes>>> {
        // Members are small, and many share a page.
        let row_count = scans.iter().map(|scan| scan.limit / 4 + 1).fold(0, usize::saturating_add);
        self.query_each_key(scans, row_count, |connection, scan| {
            read::scan_index(connection, &scan.range, scan.limit, scan.is_descending)
        })
        .await
    }

    async fn get_counters(&self, groups: &[String]) -> Result<Vec<BTreeMap<String, i64>>> {
        self.query_each_key(groups, groups.len(), |connection, group| read::get_counters(connection, group)).await
    }

    async fn read_meters(&self, names: &[String]) -> Result<Vec<MeterReading>> {
        let now = (self.clock)();
        self.query_each_key(names, names.len(), move |connection, name| read::read_meter(connection, name, now)).await
    }

    async fn read_feed(&self, after: FeedCursor, limit: usize) -> Result<Vec<(FeedCursor, Bytes)>> {
        Ok(self
            .query_each_key(&[after], limit, move |connection, after| read::read_feed(connection, *after, limit))
            .await?
            .remove(0))
    }

    async fn trim_feed(&self, cursor: FeedCursor) -> Result<()> {
        self.apply_operation(WriteOperation::TrimFeed(cursor)).await.map(drop)
    }

    async fn dump_snapshot(&self, sink: DumpSink) -> Result<Vec<DumpOmission>> {
        let now = (self.clock)();
        match &self.database {
            Database::Disk(disk) => {
                let disk = disk.clone();
                let runtime = tokio::runtime::Handle::current();
                let run_dump = move || {
                    disk.run_long_query(|connection| {
                        dump::dump_snapshot(connection, now, |page| runtime.block_on(sink.send_page(page)))
                    })
                };
                tokio::task::spawn_blocking(run_dump)
                    .await
                    .map_err(|error| StoreError::Unavailable(error.to_string()))?
            }
            Database::Memory(writer) => {
                let mut writes = Vec::new();
                let omissions = dump::dump_snapshot(&writer.lock().connection, now, |page| {
                    writes.extend(page);
                    Ok(())
                })?;
                sink.send_page(writes).await.map(|()| omissions)
            }
        }
    }

    async fn purge_deleted_data(&self) -> Result<()> {
        match &self.database {
            Database::Disk(disk) => disk.purge_deleted_data().await,
            Database::Memory(_) => Ok(()),
        }
    }

    async fn read_clock(&self) -> Result<Time> {
        if let Database::Disk(disk) = &self.database {
            disk.check_health().await?;
        }
        Ok((self.clock)())
    }

    async fn publish_notification(&self, _message: Bytes) {}

    fn subscribe_to_notifications(&self) -> broadcast::Receiver<Bytes> {
        self.notifications.subscribe()
    }

    fn is_exclusive(&self) -> bool {
        true
    }
}

/// Configures the writer's connection, and creates or migrates the schema.
fn initialize_database(connection: &Connection) -> Result<()> {
    connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
    connection.execute_batch("PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY").map_err(to_store_error)?;
    let version = connection.query_row("PRAGMA user_version", [], |row| row.get(0)).map_err(to_store_error)?;
    check_format_version(version)?;
    migrate_schema(connection, version).map_err(to_store_error)
}

fn migrate_schema(connection: &Connection, version: i64) -> rusqlite::Result<()> {
    if version == 0 {
        let schema = include_str!("schema.sql");
        connection.execute_batch(&format!("BEGIN; {schema} PRAGMA user_version = {FORMAT_VERSION}; COMMIT"))?;
    }
    if !connection.table_exists(None::<&str>, "window_sums")? {
        connection.execute_batch(concat!("BEGIN;", include_str!("window_sums.sql"), "COMMIT"))?;
    }
    Ok(())
}

fn to_store_error(error: rusqlite::Error) -> StoreError {
    use ErrorCode::{ConstraintViolation, DatabaseCorrupt, NotADatabase, TooBig, Unknown};
    match error.sqlite_error_code() {
        None | Some(ConstraintViolation | DatabaseCorrupt | NotADatabase | TooBig | Unknown) => {
            StoreError::Corrupt(error.to_string())
        }
        Some(_) => StoreError::Unavailable(error.to_string()),
    }
}
