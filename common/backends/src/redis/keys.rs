//! The Redis key of each structure: `NAMESPACE:KIND:NAME`.

use turno_store::IndexRange;
use turno_types::id::LogId;

#[derive(Clone, Copy, strum::IntoStaticStr, strum::EnumString)]
pub enum KeyKind {
    /// A list.
    #[strum(serialize = ":l:")]
    Log,
    /// A string.
    #[strum(serialize = ":c:")]
    Value,
    /// A sorted set whose scores are all zero.
    #[strum(serialize = ":i:")]
    Index,
    /// A hash.
    #[strum(serialize = ":n:")]
    Counters,
    /// A sorted set of a meter's tags, scored by expiry time.
    #[strum(serialize = ":e:")]
    Expirations,
    /// A hash of a meter's amounts by tag, with their sum under the empty name.
    #[strum(serialize = ":a:")]
    Amounts,
    /// Store metadata: the format version, the feed, the clock, the list of meters and the notification channel.
    #[strum(serialize = ":_:")]
    Internal,
}

#[derive(Clone)]
pub struct Keyspace(pub String);

impl Keyspace {
    pub fn build_key(&self, kind: KeyKind, name: impl AsRef<[u8]>) -> Vec<u8> {
        self.get_key_parts(kind, &name).concat()
    }

    pub fn get_key_parts<'a>(&'a self, kind: KeyKind, name: &'a (impl AsRef<[u8]> + ?Sized)) -> [&'a [u8]; 3] {
        [self.0.as_bytes(), <&str>::from(kind).as_bytes(), name.as_ref()]
    }

    pub fn build_log_key(&self, log: LogId) -> Vec<u8> {
        self.build_key(KeyKind::Log, log.0)
    }

    /// A stream whose ids are `0-CURSOR`.
    pub fn build_feed_key(&self) -> Vec<u8> {
        self.build_key(KeyKind::Internal, "feed")
    }

    /// The hash that `clock.lua` describes.
    pub fn build_clock_key(&self) -> Vec<u8> {
        self.build_key(KeyKind::Internal, "clock")
    }

    /// A sorted set of the meters' [`KeyKind::Expirations`] keys, scored by the expiry time of their last charge.
    pub fn build_meter_expiries_key(&self) -> Vec<u8> {
        self.build_key(KeyKind::Internal, "meters")
    }

    /// The token of the dump in progress, and the set of items changed since it started.
    pub fn build_dump_keys(&self) -> [Vec<u8>; 2] {
        ["dump", "changed"].map(|name| self.build_key(KeyKind::Internal, name))
    }

    /// The inverse of [`Self::build_key`].
    pub fn parse_key<'a>(&self, key: &'a [u8]) -> Option<(KeyKind, &'a [u8])> {
        let (kind, name) = key.strip_prefix(self.0.as_bytes())?.split_at_checked(3)?;
        Some((str::from_utf8(kind).ok()?.parse().ok()?, name))
    }
}

/// Returns the bounds of `range` in the syntax of `ZRANGE BYLEX`.
pub fn encode_lex_bounds(range: &IndexRange) -> [Vec<u8>; 2] {
    [[b"[", &range.start[..]].concat(), range.end.as_ref().map_or(b"+".to_vec(), |end| [b"(", &end[..]].concat())]
}
