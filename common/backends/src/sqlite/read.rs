//! The queries, which reads and guards share.

use bytes::Bytes;
use rusqlite::types::Type;
use rusqlite::{Connection, Error, OptionalExtension, Result, Row, params};
use std::collections::BTreeMap;
use turno_store::{FeedCursor, IndexRange, METERS, MeterReading};
use turno_types::id::LogId;
use turno_types::time::Time;

pub fn get_log_length(connection: &Connection, log: LogId) -> Result<u32> {
    let mut query = connection.prepare_cached("SELECT length FROM logs WHERE log = ? ORDER BY length DESC LIMIT 1")?;
    Ok(query.query_row([log.0], |row| row.get(0)).optional()?.unwrap_or(0))
}

pub fn read_log(connection: &Connection, log: LogId, offset: u32) -> Result<Vec<Bytes>> {
    let mut query = connection.prepare_cached(
        "SELECT length, entries FROM logs JOIN bodies ON id = body WHERE log = ? AND length > ? ORDER BY length",
    )?;
    let mut rows = query.query(params![log.0, offset])?;
    let mut results = Vec::new();
    while let Some(row) = rows.next()? {
        let length = row.get::<_, u32>(0)?;
        let body = get_bytes(row, 1)?;
        let entries: Vec<&[u8]> = postcard::from_bytes(&body).map_err(|error| {
            let message = format!("log {}: {error}", hex::encode(log.0));
            Error::FromSqlConversionFailure(1, Type::Blob, message.into())
        })?;
        let skipped_count = entries.len().saturating_sub((length - offset) as usize);
        results.extend(entries[skipped_count..].iter().map(|entry| body.slice_ref(entry)));
    }
    Ok(results)
}

pub fn read_logs_up_to(connection: &Connection, logs: &[(LogId, u32)], max_bytes: usize) -> Result<Vec<Vec<Bytes>>> {
    let mut results = Vec::new();
    let mut byte_count = 0;
    for (id, offset) in logs {
        let entries = read_log(connection, *id, *offset)?;
        byte_count += entries.iter().map(Bytes::len).sum::<usize>();
        results.push(entries);
        if byte_count >= max_bytes {
            break;
        }
    }
    Ok(results)
}

pub fn get_value(connection: &Connection, key: &str) -> Result<Option<Bytes>> {
    let mut query = connection.prepare_cached("SELECT value FROM cells WHERE key = ?")?;
    query.query_row([key], |row| get_bytes(row, 0)).optional()
}

pub fn scan_index(
    connection: &Connection,
    range: &IndexRange,
    limit: usize,
    is_descending: bool,
) -> Result<Vec<Bytes>> {
    // The limit stays out of the SQL, since SQLite compiles a statement again whenever its LIMIT is bound.
    let mut query = connection.prepare_cached(match (&range.end, is_descending) {
        (None, false) => "SELECT member FROM members WHERE set_name = ? AND member >= ? ORDER BY 1",
        (None, true) => "SELECT member FROM members WHERE set_name = ? AND member >= ? ORDER BY 1 DESC",
        (_, false) => "SELECT member FROM members WHERE set_name = ? AND member >= ? AND member < ? ORDER BY 1",
        (_, true) => "SELECT member FROM members WHERE set_name = ? AND member >= ? AND member < ? ORDER BY 1 DESC",
    })?;
    let rows = match &range.end {
        None => query.query(params![range.index, range.start])?,
        Some(end) => query.query(params![range.index, range.start, end])?,
    };
    rows.mapped(|row| get_bytes(row, 0)).take(limit).collect()
}

pub fn get_counters(connection: &Connection, group: &str) -> Result<BTreeMap<String, i64>> {
    let mut query = connection.prepare_cached("SELECT name, value FROM counters WHERE group_name = ?")?;
    query.query_map([group], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
}

/// Visits only the charges that have expired since they were last deleted; `window_sums` covers the rest.
pub fn read_meter(connection: &Connection, name: &str, now: Time) -> Result<MeterReading> {
    let mut query = connection.prepare_cached(
        "SELECT ifnull((SELECT value FROM counters WHERE group_name = ?3 AND name = ?1), 0),
                ifnull((SELECT high FROM window_sums WHERE meter = ?1), 0) - ifnull(sum(amount >> 32), 0),
                ifnull((SELECT low FROM window_sums WHERE meter = ?1), 0) - ifnull(sum(amount & 0xffffffff), 0),
                (SELECT min(ends) FROM charges INDEXED BY charges_by_meter WHERE meter = ?1 AND ends > ?2)
         FROM charges INDEXED BY charges_by_meter WHERE meter = ?1 AND ends <= ?2",
    )?;
    let (counter_value, high, low, expires_at): (i64, i64, i64, Option<i64>) =
        query.query_row(params![name, now.0, METERS], |row| row.try_into())?;
    let charge_sum = (i128::from(high) << 32) + i128::from(low);
    Ok(MeterReading::from_sums(
        counter_value,
        charge_sum,
        expires_at.map(|expires_at| Time(expires_at).duration_since(now)),
    ))
}

pub fn read_feed(connection: &Connection, after: FeedCursor, limit: usize) -> Result<Vec<(FeedCursor, Bytes)>> {
    let mut query =
        connection.prepare_cached("SELECT cursor, notes FROM feed WHERE cursor > ? AND notes NOTNULL ORDER BY 1")?;
    let parse_row = |row: &Row| Ok((FeedCursor(row.get::<_, i64>(0)?.unsigned_abs()), get_bytes(row, 1)?));
    query.query_map([to_row_id(after)], parse_row)?.take(limit).collect()
}

pub fn to_row_id(cursor: FeedCursor) -> i64 {
    cursor.0.try_into().unwrap_or(i64::MAX)
}

fn get_bytes(row: &Row, column: usize) -> Result<Bytes> {
    row.get::<_, Vec<u8>>(column).map(Bytes::from)
}
