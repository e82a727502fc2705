//! An on-disk database: its directory lock, its writer thread and its pool of read connections.

use super::write::{SqliteWriter, WriteOperation};
use super::writer_thread::{WriteJob, WriterThread};
use super::{STATEMENT_CACHE_CAPACITY, initialize_database, to_store_error};
use parking_lot::{Mutex, RwLock};
use rusqlite::Connection;
use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use turno_store::clock::SteadyClock;
use turno_store::group_commit::{submit_job, submit_job_without_timeout};
use turno_store::{CommitOutcome, Result, StoreError};

const MAX_IDLE_READERS: usize = 8;

const WRITER_PRAGMAS: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA wal_autocheckpoint = 2000;
    PRAGMA journal_size_limit = 16777216;
    PRAGMA cache_size = -8192;
";

/// Fields drop in order: the writer closes after the readers, which checkpoints the write-ahead log into the database.
pub struct DiskDatabase {
    path: PathBuf,
    has_failed_write: AtomicBool,
    idle_readers: Mutex<Vec<Connection>>,
    long_read_lock: Arc<RwLock<()>>,
    job_sender: mpsc::Sender<WriteJob>,
    _writer_thread: WriterThread,
    _lock: File,
}

impl DiskDatabase {
    pub fn open(directory: &Path, clock: Arc<SteadyClock>) -> Result<Arc<Self>> {
        let to_directory_error = |error: io::Error| {
            StoreError::Incompatible(format!("cannot store data in {}: {error}; check `data_dir`", directory.display()))
        };
        let create_file =
            |path: &Path| File::options().create(true).append(true).mode(0o600).open(path).map_err(to_directory_error);
        DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(to_directory_error)?;
        let lock = create_file(&directory.join("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::Locked(directory.into()),
            TryLockError::Error(error) => to_directory_error(error),
        })?;

        // Created here so that its mode is 0600 even in a shared directory. An absolute path is never parsed as a URI.
        let path = directory.canonicalize().map_err(to_directory_error)?.join("store.sqlite");
        create_file(&path)?;
        let connection = Connection::open(&path).map_err(to_store_error)?;
        connection.execute_batch(WRITER_PRAGMAS).map_err(to_store_error)?;
        initialize_database(&connection)?;

        let (job_sender, job_receiver) = mpsc::channel();
        let wal_path = path.with_extension("sqlite-wal");
        let writer = SqliteWriter::new(connection);
        let long_read_lock = writer.long_read_lock.clone();
        let _writer_thread = WriterThread::spawn(writer, job_receiver, wal_path, clock).map_err(to_directory_error)?;
        Ok(Arc::new(Self {
            path,
            has_failed_write: false.into(),
            idle_readers: Mutex::default(),
            long_read_lock,
            job_sender,
            _writer_thread,
            _lock: lock,
        }))
    }

    pub async fn apply_operation(&self, operation: WriteOperation) -> Result<CommitOutcome> {
        let outcome = submit_job(|sender| _ = self.job_sender.send((operation, sender))).await;
        if outcome.is_err() {
            self.has_failed_write.store(true, Ordering::Relaxed);
        }
        outcome
    }

    /// Does no I/O unless a write has failed since the last successful check.
    pub async fn check_health(&self) -> Result<()> {
        if self.has_failed_write.load(Ordering::Relaxed) {
            self.apply_operation(WriteOperation::Probe).await?;
            self.has_failed_write.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Runs on the caller's thread, on one snapshot, and never waits for the writer.
    pub fn run_query<T>(&self, query: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let idle_reader = self.idle_readers.lock().pop();
        let connection = idle_reader.map_or_else(|| self.open_reader(), Ok).map_err(to_store_error)?;
        connection.prepare_cached("BEGIN").and_then(|mut statement| statement.execute([])).map_err(to_store_error)?;
        let result = query(&connection)?;
        // SQLite refuses `COMMIT` once a statement has met a corrupt page, even if `query` handled the error.
        connection
            .prepare_cached("ROLLBACK")
            .and_then(|mut statement| statement.execute([]))
            .map_err(to_store_error)?;
        let mut idle_readers = self.idle_readers.lock();
        if idle_readers.len() < MAX_IDLE_READERS {
            idle_readers.push(connection);
        }
        Ok(result)
    }

    pub fn run_long_query<T>(&self, query: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let _read_guard = self.long_read_lock.read();
        self.run_query(query)
    }

    /// The writer may have to wait for readers, so this has no time limit of its own.
    pub async fn purge_deleted_data(&self) -> Result<()> {
        submit_job_without_timeout(|sender| _ = self.job_sender.send((WriteOperation::PurgeDeleted, sender)))
            .await
            .map(drop)
    }

    fn open_reader(&self) -> rusqlite::Result<Connection> {
        let connection = Connection::open(&self.path)?;
        connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
        connection.execute_batch("PRAGMA query_only = ON; PRAGMA cache_size = -512")?;
        Ok(connection)
    }
}
