//! Turns one snapshot of the database into the writes that recreate it, skipping corrupt data.

use super::read;
use super::to_store_error;
use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension, Row};
use turno_store::{Charge, DumpOmission, Result, StoreError, Write};
use turno_types::id::LogId;
use turno_types::time::Time;

/// A page is sent when it has this many writes, or [`MAX_PAGE_BYTES`] of log entries.
const MAX_PAGE_WRITES: usize = 256;
const MAX_PAGE_BYTES: usize = 1 << 20;

/// Sends the logs first and the counters last.
pub fn dump_snapshot(
    connection: &Connection,
    now: Time,
    on_page: impl FnMut(Vec<Write>) -> Result<()>,
) -> Result<Vec<DumpOmission>> {
    let mut dump = Dump { connection, on_page, page: Vec::new(), page_bytes: 0, omissions: Vec::new() };
    dump.copy_logs()?;
    dump.copy_table("cells", "key, value", &["rowid"], |row| {
        Ok(Write::Set { key: row.get(0)?, value: Some(row.get::<_, Vec<u8>>(1)?.into()) })
    })?;
    dump.copy_table("members", "set_name, member", &["set_name", "member"], |row| {
        Ok(Write::Insert { index: row.get(0)?, member: row.get(1)? })
    })?;
    dump.copy_table("charges", "meter, tag, amount, ends", &["meter", "tag"], |row| {
        let ttl = Time(row.get(3)?).duration_since(now);
        Ok(Write::Charge(Charge { meter: row.get(0)?, tag: row.get(1)?, amount: row.get(2)?, ttl }))
    })?;
    dump.copy_table("feed", "notes", &["cursor"], |row| {
        Ok(Write::AppendFeed(row.get::<_, Option<_>>(0)?.unwrap_or_default()))
    })?;
    dump.copy_table("counters", "group_name, name, value", &["group_name", "name"], |row| {
        Ok(Write::Add { group: row.get(0)?, name: row.get(1)?, amount: row.get(2)? })
    })?;
    dump.send_page()?;
    Ok(dump.omissions)
}

struct Dump<'a, P> {
    connection: &'a Connection,
    on_page: P,
    page: Vec<Write>,
    page_bytes: usize,
    omissions: Vec<DumpOmission>,
}

impl<P: FnMut(Vec<Write>) -> Result<()>> Dump<'_, P> {
    fn copy_logs(&mut self) -> Result<()> {
        let mut next_key = Some(0);
        while let Some(key) = next_key {
            next_key = match catch_corruption(self.seek_log(key))? {
                Some(None) => None,
                Some(Some(log)) => {
                    self.copy_log(log)?;
                    u128::from_be_bytes(log.0).checked_add(1)
                }
                None => {
                    let last_key = self.find_last_corrupt_key(key)?;
                    self.omissions.push(DumpOmission::Logs(LogId(key.to_be_bytes())..=LogId(last_key.to_be_bytes())));
                    last_key.checked_add(1)
                }
            };
        }
        Ok(())
    }

    fn copy_log(&mut self, log: LogId) -> Result<()> {
        let Some(entries) = catch_corruption(read::read_log(self.connection, log, 0).map_err(to_store_error))? else {
            self.omissions.push(DumpOmission::Logs(log..=log));
            return Ok(());
        };
        self.page_bytes += entries.iter().map(Bytes::len).sum::<usize>();
        self.page.push(Write::Drop { log });
        self.push_write(Write::Append { log, offset: 0, entries })
    }

    /// Returns the first log whose id is `key` or greater.
    fn seek_log(&self, key: u128) -> Result<Option<LogId>> {
        let mut query = self
            .connection
            .prepare_cached("SELECT log FROM logs WHERE log >= ? ORDER BY log LIMIT 1")
            .map_err(to_store_error)?;
        query.query_row([key.to_be_bytes()], |row| row.get(0).map(LogId)).optional().map_err(to_store_error)
    }

    /// A corrupt page of `logs` covers one range of keys. Finds its end by exponential search from a key inside it.
    fn find_last_corrupt_key(&self, mut corrupt_key: u128) -> Result<u128> {
        let mut stride = 1;
        while stride > 0 && corrupt_key < u128::MAX {
            let key = corrupt_key.saturating_add(stride);
            if catch_corruption(self.seek_log(key))?.is_none() {
                corrupt_key = key;
                stride = stride.saturating_mul(2);
            } else {
                stride /= 2;
            }
        }
        Ok(corrupt_key)
    }

    /// After a corrupt page it reads from the table's other end, so that only the rows in between are left out.
    fn copy_table(
        &mut self,
        table: &'static str,
        columns: &str,
        key_columns: &[&str],
        convert_row: impl Fn(&Row) -> rusqlite::Result<Write>,
    ) -> Result<()> {
        let connection = self.connection;
        let scan_rows = |direction: &str, visit: &mut dyn FnMut(Write) -> Result<()>| {
            let order = Vec::from_iter(key_columns.iter().map(|column| format!("{column} {direction}"))).join(", ");
            let mut query = connection
                .prepare(&format!("SELECT {columns} FROM {table} ORDER BY {order}"))
                .map_err(to_store_error)?;
            let mut rows = query.query([]).map_err(to_store_error)?;
            while let Some(row) = rows.next().map_err(to_store_error)? {
                visit(convert_row(row).map_err(to_store_error)?)?;
            }
            Ok(())
        };
        if catch_corruption(scan_rows("ASC", &mut |write| self.push_write(write)))?.is_some() {
            return Ok(());
        }
        self.omissions.push(DumpOmission::Rows { table });
        // Only the feed depends on the order of its writes.
        let mut feed_writes = Vec::new();
        catch_corruption(scan_rows("DESC", &mut |write| match write {
            Write::AppendFeed(_) => {
                feed_writes.push(write);
                Ok(())
            }
            _ => self.push_write(write),
        }))?;
        feed_writes.into_iter().rev().try_for_each(|write| self.push_write(write))
    }

    fn push_write(&mut self, write: Write) -> Result<()> {
        // The feed's last row stays when it is trimmed, with a null `notes` column.
        if !matches!(&write, Write::AppendFeed(records) if records.is_empty()) {
            self.page.push(write);
        }
        if self.page.len() >= MAX_PAGE_WRITES || self.page_bytes >= MAX_PAGE_BYTES { self.send_page() } else { Ok(()) }
    }

    fn send_page(&mut self) -> Result<()> {
        self.page_bytes = 0;
        (self.on_page)(std::mem::take(&mut self.page))
    }
}

fn catch_corruption<T>(result: Result<T>) -> Result<Option<T>> {
    if let Err(StoreError::Corrupt(_)) = result { Ok(None) } else { result.map(Some) }
}
