//! The index members, counters, values and charges that are derived from a journal.
//!
//! No code updates them directly. Each commit contains the difference between two projections, so they cannot drift
//! from the journals.

use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};
use turno_store::{Charge, Write};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Projection {
    /// An index and a member.
    pub members: BTreeSet<(String, Vec<u8>)>,
    /// A group and a counter in it.
    pub counters: BTreeMap<(String, String), i64>,
    pub values: BTreeMap<String, Bytes>,
    /// Each has a generation number. When that changes, the charge is refunded and made again, which restarts its TTL.
    pub charges: BTreeSet<(Charge, u32)>,
}

impl Projection {
    pub fn add_member(&mut self, index: impl Into<String>, member: impl Into<Vec<u8>>) {
        self.members.insert((index.into(), member.into()));
    }

    pub fn add_to_counter(&mut self, group: impl Into<String>, name: impl Into<String>, amount: i64) {
        if amount != 0 {
            *self.counters.entry((group.into(), name.into())).or_default() += amount;
        }
    }

    pub fn set_owner(&mut self, key: String, owner: impl ToString) {
        self.values.insert(key, owner.to_string().into());
    }

    /// Appends to `writes` the writes that turn this projection into `new`.
    pub fn append_diff(&self, new: &Self, writes: &mut Vec<Write>) {
        let removed_members = self.members.difference(&new.members);
        let added_members = new.members.difference(&self.members);
        writes.extend(removed_members.cloned().map(|(index, member)| Write::Remove { index, member }));
        writes.extend(added_members.cloned().map(|(index, member)| Write::Insert { index, member }));

        let removed_counters =
            self.counters.iter().filter(|(key, _)| !new.counters.contains_key(key)).map(|(key, old)| (key, -old));
        let changed_counters =
            new.counters.iter().map(|(key, amount)| (key, amount - self.counters.get(key).unwrap_or(&0)));
        for ((group, name), amount) in removed_counters.chain(changed_counters).filter(|(_, amount)| *amount != 0) {
            writes.push(Write::Add { group: group.clone(), name: name.clone(), amount });
        }

        for key in self.values.keys().filter(|key| !new.values.contains_key(*key)) {
            writes.push(Write::Set { key: key.clone(), value: None });
        }
        for (key, value) in new.values.iter().filter(|(key, value)| self.values.get(*key) != Some(value)) {
            writes.push(Write::Set { key: key.clone(), value: Some(value.clone()) });
        }

        writes.extend(self.charges.difference(&new.charges).map(|(charge, _)| Write::Refund(charge.clone())));
        writes.extend(new.charges.difference(&self.charges).map(|(charge, _)| Write::Charge(charge.clone())));
    }
}
