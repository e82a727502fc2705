//! Copies a consistent snapshot of a namespace without blocking commits. `dump.lua` describes the algorithm.

use super::connection::RedisConnectionManager;
use super::keys::KeyKind;
use super::{FeedEntry, get_next_stream_id, parse_feed_entry};
use bytes::Bytes;
use redis::{Script, cmd};
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;
use turno_store::{Charge, DumpSink, FeedCursor, Result, StoreError, Write};
use turno_types::id::LogId;
use turno_types::time::Time;

/// Commits stop tracking changes for a dump that has run no step for this long.
const TOKEN_TTL_MS: u64 = 60_000;
/// Items per step. Small, because Redis serves no other client while a script runs.
const STEP_SIZE: usize = 512;
const MAX_STEP_SIZE: usize = 1 << 16;
/// As in `dump.lua`.
const FEED_PAGE_SIZE: usize = 256;

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!("#!lua flags=allow-oom\n", include_str!("dump.lua"))));

/// A key, a member, and the values that they have.
type DumpedItem = (Bytes, Bytes, Vec<Bytes>);

struct Dump<'a> {
    connection: &'a RedisConnectionManager,
    sink: DumpSink,
    token: u64,
    started_at: Time,
    feed_cursor: FeedCursor,
    /// Sent last and once, because `Write::Add` is not idempotent.
    counters: BTreeMap<String, Vec<Bytes>>,
}

pub async fn dump_snapshot(connection: &RedisConnectionManager, started_at: Time, sink: DumpSink) -> Result<()> {
    let [token_key, changed_key] = connection.keyspace.build_dump_keys();
    let token = rand::random();
    let acquire_script =
        "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]); redis.call('UNLINK', KEYS[2])";
    connection
        .invoke_script::<()>(Script::new(acquire_script).key(&token_key).key(&changed_key).arg(token).arg(TOKEN_TTL_MS))
        .await?;
    let outcome =
        Dump { connection, sink, token, started_at, feed_cursor: FeedCursor::default(), counters: BTreeMap::new() }
            .copy_namespace()
            .await;
    let release_script =
        "#!lua flags=allow-oom\nif redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('UNLINK', unpack(KEYS)) end";
    // If this fails, the token expires after `TOKEN_TTL_MS`.
    _ = connection.invoke_script::<()>(Script::new(release_script).key(&token_key).key(&changed_key).arg(token)).await;
    outcome
}

impl Dump<'_> {
    async fn copy_namespace(mut self) -> Result<()> {
        let pattern = format!("{}:[lcnie]:*", self.connection.keyspace.0);
        let mut cursor = Some(0);
        while let Some(position) = cursor {
            let keys;
            (cursor, keys) = self.scan_page(cmd("SCAN").arg(position).arg("MATCH").arg(&pattern)).await?;
            let (sorted_set_keys, other_keys): (Vec<_>, Vec<_>) = keys.into_iter().partition(|key| {
                matches!(self.connection.keyspace.parse_key(key), Some((KeyKind::Index | KeyKind::Expirations, _)))
            });
            self.run_step(other_keys.into_iter().map(|key| (key, Bytes::new())), 0).await?;
            for key in sorted_set_keys {
                self.copy_members(key).await?;
            }
        }

        // The step size doubles whenever the set of changed items has not shrunk, so it overtakes any commit rate.
        let mut changed_item_limit = STEP_SIZE;
        let mut previous_count = usize::MAX;
        while let Some(remaining_count) = self.run_step([], changed_item_limit).await? {
            changed_item_limit = if remaining_count >= previous_count {
                (changed_item_limit * 2).min(MAX_STEP_SIZE)
            } else {
                changed_item_limit
            };
            previous_count = remaining_count;
        }
        for (group, values) in &self.counters {
            let to_write = |[name, amount]: &[Bytes; 2]| {
                Ok(Write::Add { group: group.clone(), name: parse_text(name)?, amount: parse_number(amount)? })
            };
            self.sink.send_page(values.as_chunks().0.iter().map(to_write).collect::<Result<_>>()?).await?;
        }
        Ok(())
    }

    async fn copy_members(&mut self, key: Bytes) -> Result<()> {
        let mut cursor = Some(0);
        while let Some(position) = cursor {
            let members_and_scores;
            (cursor, members_and_scores) = self.scan_page(cmd("ZSCAN").arg(&key[..]).arg(position)).await?;
            self.run_step(members_and_scores.into_iter().step_by(2).map(|member| (key.clone(), member)), 0).await?;
        }
        Ok(())
    }

    async fn scan_page(&self, scan: &mut redis::Cmd) -> Result<(Option<u64>, Vec<Bytes>)> {
        let pipeline = redis::pipe().add_command(scan.arg("COUNT").arg(STEP_SIZE).take()).to_owned();
        let (next_cursor, elements) = self.connection.run_pipeline::<(u64, Vec<Bytes>)>(&pipeline).await?.remove(0);
        Ok(((next_cursor > 0).then_some(next_cursor), elements))
    }

    /// Returns the number of changed items still to read, or `None` if the dump is complete.
    async fn run_step(
        &mut self,
        items: impl IntoIterator<Item = (Bytes, Bytes)>,
        changed_item_limit: usize,
    ) -> Result<Option<usize>> {
        let keyspace = &self.connection.keyspace;
        let mut invocation = SCRIPT.key(keyspace.build_feed_key());
        invocation
            .key(&keyspace.build_dump_keys())
            .arg(self.token)
            .arg(TOKEN_TTL_MS)
            .arg(keyspace.0.len() + 2)
            .arg(get_next_stream_id(self.feed_cursor))
            .arg(changed_item_limit);
        for (key, member) in items {
            invocation.arg(&key[..]).arg(&member[..]);
        }
        let response =
            self.connection.invoke_script::<Option<(Vec<DumpedItem>, Vec<FeedEntry>, usize)>>(&invocation).await?;
        let build_token_lost_error =
            || StoreError::Unavailable("another backup has started, or this one stalled; try again".into());
        let (dumped_items, feed, remaining_count) = response.ok_or_else(build_token_lost_error)?;

        let mut writes = Vec::new();
        let is_complete = remaining_count == 0 && feed.len() < FEED_PAGE_SIZE;
        for item in dumped_items {
            self.convert_item(item, &mut writes)?;
        }
        for entry in feed {
            let records;
            (self.feed_cursor, records) = parse_feed_entry(entry)?;
            writes.push(Write::AppendFeed(records.into()));
        }
        self.sink.send_page(writes).await?;
        Ok((!is_complete).then_some(remaining_count))
    }

    fn convert_item(&mut self, (key, member, mut values): DumpedItem, writes: &mut Vec<Write>) -> Result<()> {
        let (kind, name) = self.connection.keyspace.parse_key(&key).ok_or_else(|| build_corrupt_error(&key))?;
        match kind {
            KeyKind::Log => {
                let log = LogId(name.try_into().map_err(|_| build_corrupt_error(&key))?);
                writes.extend([Write::Drop { log }, Write::Append { log, offset: 0, entries: values }]);
            }
            KeyKind::Value => writes.push(Write::Set { key: parse_text(name)?, value: values.pop() }),
            KeyKind::Counters => _ = self.counters.insert(parse_text(name)?, values),
            KeyKind::Index if values.is_empty() => {
                writes.push(Write::Remove { index: parse_text(name)?, member: member.into() })
            }
            KeyKind::Index => writes.push(Write::Insert { index: parse_text(name)?, member: member.into() }),
            KeyKind::Expirations => {
                let tag = member.get(1..).unwrap_or_default().into();
                let charge = Charge { meter: parse_text(name)?, tag, amount: 0, ttl: Duration::ZERO };
                writes.push(match &values[..] {
                    [expires_at, amount] => {
                        let ttl = Time(parse_number::<f64>(expires_at)? as i64).duration_since(self.started_at);
                        Write::Charge(Charge { amount: parse_number(amount)?, ttl, ..charge })
                    }
                    _ => Write::Refund(charge),
                });
            }
            KeyKind::Amounts | KeyKind::Internal => {}
        }
        Ok(())
    }
}

fn parse_text(bytes: &[u8]) -> Result<String> {
    str::from_utf8(bytes).map(String::from).map_err(|_| build_corrupt_error(bytes))
}

fn parse_number<T: std::str::FromStr>(bytes: &[u8]) -> Result<T> {
    parse_text(bytes)?.parse().map_err(|_| build_corrupt_error(bytes))
}

fn build_corrupt_error(bytes: &[u8]) -> StoreError {
    StoreError::Corrupt(format!("unexpected key or value \"{}\"", bytes.escape_ascii()))
}
