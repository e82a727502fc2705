//! Every release opens the stores of earlier ones, and refuses those of later ones. The fixtures never change.

use super::read_entries;
use crate::support::servers::ServiceProcess;
use std::io::{Read, Write};
use std::net::TcpStream;
use tempfile::TempDir;
use turno_backends::redis::RedisStore;
use turno_backends::sqlite::SqliteStore;
use turno_store::{FeedCursor, IndexRange, Store, StoreError};

async fn assert_contains_fixture(store: &dyn Store) {
    assert_eq!(read_entries(store, 1).await, ["first", "second", "third"]);
    assert_eq!(store.get_values(&["cell".into()]).await.unwrap(), [Some("value".into())]);
    assert_eq!(store.scan_indexes(&[IndexRange::from_index("index").scan_first(9)]).await.unwrap(), [["member"]]);
    assert_eq!(store.read_meters(&["meter".into()]).await.unwrap()[0].used, 7);
    assert_eq!(store.read_feed(FeedCursor::default(), 9).await.unwrap(), [(FeedCursor(1), "note".into())]);
}

fn assert_too_new(error: Option<StoreError>) {
    assert!(matches!(&error, Some(StoreError::Incompatible(message)) if message.contains("format 99")), "{error:?}");
}

#[tokio::test]
async fn sqlite_opens_format_1() {
    let directory = TempDir::new().unwrap();
    std::fs::write(directory.path().join("store.sqlite"), include_bytes!("fixtures/format-1.sqlite")).unwrap();
    assert_contains_fixture(&SqliteStore::open(directory.path()).unwrap()).await;
}

#[test]
fn sqlite_refuses_a_newer_format() {
    let directory = TempDir::new().unwrap();
    let connection = rusqlite::Connection::open(directory.path().join("store.sqlite")).unwrap();
    connection.execute_batch("PRAGMA user_version = 99").unwrap();
    assert_too_new(SqliteStore::open(directory.path()).err());
}

/// Starts a server and runs `commands`, which may be the content of an append-only file.
fn start_redis_with_commands(commands: &[u8]) -> ServiceProcess {
    let server = ServiceProcess::start_redis(&[]);
    let mut connection = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
    connection.write_all(&[commands, b"QUIT\r\n"].concat()).unwrap();
    connection.read_to_end(&mut Vec::new()).unwrap();
    server
}

#[tokio::test]
async fn redis_opens_format_1() {
    let server = start_redis_with_commands(include_bytes!("fixtures/format-1.aof"));
    assert_contains_fixture(&RedisStore::connect(&server.url, "turno", false, None).await.unwrap()).await;
}

#[tokio::test]
async fn redis_recomputes_a_sum_that_overflowed_in_format_1() {
    let overflow = b"HSET turno:a:meter \"\" -9223372036854775808\r\n";
    let server = start_redis_with_commands(&[&include_bytes!("fixtures/format-1.aof")[..], overflow].concat());
    assert_contains_fixture(&RedisStore::connect(&server.url, "turno", false, None).await.unwrap()).await;
}

#[tokio::test]
async fn redis_refuses_a_newer_format() {
    let server = start_redis_with_commands(b"SET turno:_:format 99\r\n");
    assert_too_new(RedisStore::connect(&server.url, "turno", false, None).await.err());
}
