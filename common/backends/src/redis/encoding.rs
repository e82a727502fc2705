//! Encodes a group of commits as the one MessagePack argument of `commit.lua`.
//!
//! The argument is two flat arrays, because each table that Lua unpacks costs an allocation: the names that recur,
//! then every op followed by its operands.

use super::keys::{KeyKind, Keyspace, encode_lex_bounds};
use rmp::encode::{self, ByteBuf};
use std::collections::HashMap;
use std::time::Duration;
use turno_store::{Charge, Commit, Guard, METERS, Write};
use turno_types::id::LogId;

/// Lua adds amounts below this as doubles, and the sum of two million of them is still exact.
const SMALL_AMOUNT_LIMIT: u64 = 1 << 32;
/// Keeps the expiry time of a charge, in microseconds, exact as a double.
const MAX_CHARGE_TTL: Duration = Duration::from_hours(100 * 365 * 24);

/// Numbered as in `commit.lua`.
enum Op {
    Commit,
    Length,
    Value,
    Capacity,
    Empty,
    Append,
    Drop,
    Set,
    Insert,
    Remove,
    Add,
    AddLarge,
    Charge,
    Refund,
    AppendFeed,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name<'a> {
    Index(&'a str),
    /// Occupies two slots: the group's key and the counter's name.
    Counter(&'a str, &'a str),
    /// Occupies two slots: the meter's expirations key and its amounts key.
    Meter(&'a str),
}

pub fn encode_commits<'a>(
    keyspace: &'a Keyspace,
    commits: impl Iterator<Item = &'a Commit>,
    estimated_size: usize,
) -> Vec<u8> {
    let mut group = GroupEncoder {
        keyspace,
        name_indexes: HashMap::new(),
        names: ArrayBuffer::new(1024),
        ops: ArrayBuffer::new(estimated_size),
    };
    commits.for_each(|commit| group.encode_commit(commit));
    let mut argument = Vec::with_capacity(10 + group.names.bytes.as_slice().len() + group.ops.bytes.as_slice().len());
    for array in [group.names, group.ops] {
        encode::write_array_len(&mut argument, array.length).expect("writing to a vector cannot fail");
        argument.extend(array.bytes.as_slice());
    }
    argument
}

struct GroupEncoder<'a> {
    keyspace: &'a Keyspace,
    name_indexes: HashMap<Name<'a>, u32>,
    names: ArrayBuffer,
    ops: ArrayBuffer,
}

impl<'a> GroupEncoder<'a> {
    fn encode_commit(&mut self, commit: &'a Commit) {
        self.push_op(Op::Commit).push_number(commit.guards.len() as i64);
        let end_offset = self.ops.reserve_number();
        commit.guards.iter().for_each(|guard| self.encode_guard(guard));
        commit.writes.iter().for_each(|write| self.encode_write(write));
        self.ops.fill_number(end_offset, self.ops.length + 1);
    }

    fn encode_guard(&mut self, guard: &'a Guard) {
        match guard {
            Guard::Length { log, expected } => self.push_log_op(Op::Length, log).push_number(*expected),
            Guard::Value { key, expected } => {
                self.push_key_op(Op::Value, KeyKind::Value, key.as_bytes()).push_optional_string(expected.as_deref())
            }
            Guard::Capacity { meter, amount, limit } => {
                let meter_index = self.intern_name(Name::Meter(meter));
                self.push_named_op(Op::Capacity, Name::Counter(METERS, meter))
                    .push_number(meter_index)
                    .push_number(limit.saturating_sub(*amount))
            }
            Guard::Empty(range) => {
                let [start, end] = encode_lex_bounds(range);
                self.push_named_op(Op::Empty, Name::Index(&range.index)).push_string(&[&start]).push_string(&[&end])
            }
        };
    }

    fn encode_write(&mut self, write: &'a Write) {
        match write {
            Write::Append { log, entries, .. } => {
                let ops = self.push_log_op(Op::Append, log).push_number(entries.len() as i64);
                entries.iter().fold(ops, |ops, entry| ops.push_string(&[entry]))
            }
            Write::Drop { log } => self.push_log_op(Op::Drop, log),
            Write::Set { key, value } => {
                self.push_key_op(Op::Set, KeyKind::Value, key.as_bytes()).push_optional_string(value.as_deref())
            }
            Write::Insert { index, member } => {
                self.push_named_op(Op::Insert, Name::Index(index)).push_string(&[member])
            }
            Write::Remove { index, member } => {
                self.push_named_op(Op::Remove, Name::Index(index)).push_string(&[member])
            }
            Write::Add { group, name, amount } if amount.unsigned_abs() < SMALL_AMOUNT_LIMIT => {
                self.push_named_op(Op::Add, Name::Counter(group, name)).push_number(*amount)
            }
            Write::Add { group, name, amount } => self
                .push_named_op(Op::AddLarge, Name::Counter(group, name))
                .push_string(&[amount.to_string().as_bytes()]),
            Write::Charge(charge) => {
                let ttl_micros = charge.ttl.min(MAX_CHARGE_TTL).as_micros() as i64;
                self.push_charge_op(Op::Charge, charge)
                    .push_string(&[charge.amount.to_string().as_bytes()])
                    .push_number(ttl_micros)
            }
            Write::Refund(charge) => self.push_charge_op(Op::Refund, charge),
            Write::AppendFeed(records) if records.is_empty() => return,
            Write::AppendFeed(records) => self.push_op(Op::AppendFeed).push_string(&[records]),
        };
    }

    fn push_op(&mut self, op: Op) -> &mut ArrayBuffer {
        self.ops.push_number(op as u8)
    }

    fn push_named_op(&mut self, op: Op, name: Name<'a>) -> &mut ArrayBuffer {
        let name_index = self.intern_name(name);
        self.push_op(op).push_number(name_index)
    }

    fn push_key_op(&mut self, op: Op, kind: KeyKind, name: &[u8]) -> &mut ArrayBuffer {
        let keyspace = self.keyspace;
        self.push_op(op).push_string(&keyspace.get_key_parts(kind, name))
    }

    fn push_log_op(&mut self, op: Op, log: &LogId) -> &mut ArrayBuffer {
        self.push_key_op(op, KeyKind::Log, &log.0)
    }

    /// The `#` prefix distinguishes every tag from the empty field name, which holds the sum.
    fn push_charge_op(&mut self, op: Op, charge: &'a Charge) -> &mut ArrayBuffer {
        self.push_named_op(op, Name::Meter(&charge.meter)).push_string(&[b"#", &charge.tag])
    }

    fn intern_name(&mut self, name: Name<'a>) -> u32 {
        let Self { keyspace, name_indexes, names, .. } = self;
        *name_indexes.entry(name).or_insert_with(|| {
            let name_index = names.length + 1;
            match name {
                Name::Index(index) => names.push_string(&keyspace.get_key_parts(KeyKind::Index, index)),
                Name::Counter(group, name) => {
                    names.push_string(&keyspace.get_key_parts(KeyKind::Counters, group)).push_string(&[name.as_bytes()])
                }
                Name::Meter(meter) => names
                    .push_string(&keyspace.get_key_parts(KeyKind::Expirations, meter))
                    .push_string(&keyspace.get_key_parts(KeyKind::Amounts, meter)),
            };
            name_index
        })
    }
}

/// The items of an array whose length is not known yet. Writing to memory cannot fail.
struct ArrayBuffer {
    bytes: ByteBuf,
    length: u32,
}

impl ArrayBuffer {
    fn new(capacity: usize) -> Self {
        Self { bytes: ByteBuf::with_capacity(capacity), length: 0 }
    }

    fn start_item(&mut self) -> &mut ByteBuf {
        self.length += 1;
        &mut self.bytes
    }

    fn push_number(&mut self, number: impl Into<i64>) -> &mut Self {
        _ = encode::write_sint(self.start_item(), number.into());
        self
    }

    /// As a string, whatever its bytes: Redis's decoder predates the binary type.
    fn push_string(&mut self, parts: &[&[u8]]) -> &mut Self {
        _ = encode::write_str_len(self.start_item(), parts.iter().map(|part| part.len() as u32).sum());
        parts.iter().for_each(|part| self.bytes.as_mut_vec().extend_from_slice(part));
        self
    }

    /// Encodes `None` as `false`, as Redis does in its replies to Lua.
    fn push_optional_string(&mut self, text: Option<&[u8]>) -> &mut Self {
        match text {
            Some(text) => _ = self.push_string(&[text]),
            None => _ = encode::write_bool(self.start_item(), false),
        }
        self
    }

    /// Writes a placeholder for a number, and returns its byte offset.
    fn reserve_number(&mut self) -> usize {
        _ = encode::write_u32(self.start_item(), 0);
        self.bytes.as_slice().len() - 4
    }

    fn fill_number(&mut self, offset: usize, number: u32) {
        self.bytes.as_mut_vec()[offset..offset + 4].copy_from_slice(&number.to_be_bytes());
    }
}
