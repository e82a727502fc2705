//! A journal is an append-only list of events, which fold to the state of an aggregate.
//!
//! Recording and replaying an event both use `apply_event`, so live execution and recovery cannot disagree.

mod change_record;
mod entry;
mod projection;

pub use change_record::{ChangeFlags, ChangeRecord};
pub use entry::{Entry, EntryBody};
pub use projection::Projection;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::ops::Deref;
use turno_store::{self as store, Commit, FORMAT_VERSION, Guard, StoreError, Write};
use turno_types::digest::Digest;
use turno_types::id::{JournalOwner, LogId};
use turno_types::time::Time;

pub trait Aggregate: Sized + Send + Sync + 'static {
    /// An enumeration of struct variants in snake case. The variant is the entry's kind, and its fields are the content.
    type Event: Serialize + DeserializeOwned + Send;

    /// Returns the state of an empty journal.
    fn new_empty(log: LogId) -> Self;

    fn apply_event(&mut self, metadata: EventMetadata, event: Self::Event) -> Result<(), InvalidTransition>;

    fn project(&self, _projection: &mut Projection) {}

    /// Returns the change record's flags for the entries from `seq` on.
    fn get_change_flags(&self, _seq: u32) -> ChangeFlags {
        ChangeFlags::default()
    }
}

/// The sequence number, time and actor of an event.
#[derive(Clone, Copy, Debug)]
pub struct EventMetadata<'a> {
    pub seq: u32,
    pub time: Time,
    pub actor: &'a str,
}

/// An event that cannot follow the ones before it.
#[derive(Debug)]
pub struct InvalidTransition(pub &'static str);

/// The entries of a journal that have been read, and any events that are recorded but not yet saved.
#[derive(Clone)]
pub struct Journal<A> {
    log: LogId,
    state: A,
    head_hash: Digest,
    saved_count: u32,
    unsaved_entries: Vec<Bytes>,
    /// The projection of the saved events. Readers never need it, so it is computed just before the first change.
    projection: Option<Projection>,
}

/// The commit that saves a journal's new events, and the resulting projection.
pub struct PendingCommit {
    pub commit: Commit,
    pub projection: Projection,
}

impl<A: Aggregate> Journal<A> {
    pub fn new(log: LogId) -> Self {
        Self {
            log,
            state: A::new_empty(log),
            head_hash: Entry::compute_initial_hash(log),
            saved_count: 0,
            unsaved_entries: Vec::new(),
            projection: None,
        }
    }

    pub fn from_entries(log: LogId, entries: &[Bytes]) -> store::Result<Self> {
        let mut journal = Self::new(log);
        entries.iter().try_for_each(|entry| journal.replay_entry(&Entry::decode(entry)?))?;
        Ok(journal)
    }

    /// Folds the next stored entry.
    pub fn replay_entry(&mut self, entry: &Entry) -> store::Result<()> {
        if entry.seq != self.saved_count || entry.previous != self.head_hash.0 {
            return Err(self.build_corruption_error(entry.seq, "it does not follow the entry before it"));
        }
        if let Some(event) = entry.parse_event() {
            let event = event.map_err(|error| self.build_corruption_error(entry.seq, error))?;
            self.apply_to_state(EventMetadata { seq: entry.seq, time: entry.time, actor: entry.actor }, event)?;
        }
        self.head_hash = entry.compute_hash();
        self.saved_count += 1;
        self.projection = None;
        Ok(())
    }

    /// Folds a new event, which stays in memory until it is saved.
    pub fn record_event(&mut self, time: Time, actor: &str, event: A::Event) -> store::Result<()> {
        if self.projection.is_none() {
            self.projection = Some(self.compute_projection());
        }
        let tagged = serde_json::to_string(&event).expect("events have string keys");
        let (kind, content) = tagged[2..tagged.len() - 1].split_once("\":").expect("an event is {\"kind\":{...}}");
        let seq = self.get_next_seq();
        let body = EntryBody { salt: rand::random(), content };
        self.apply_to_state(EventMetadata { seq, time, actor }, event)?;
        let digest = body.compute_digest().0;
        let previous = self.head_hash.0;
        let entry = Entry { format: FORMAT_VERSION, seq, time, kind, actor, digest, previous, body: Some(body) };
        self.head_hash = entry.compute_hash();
        self.unsaved_entries.push(entry.encode());
        Ok(())
    }

    /// The first guard is the journal's length, which fences off every other writer.
    pub fn prepare_commit(&self) -> PendingCommit {
        let log = self.log;
        let projection = self.compute_projection();
        let mut writes = Vec::with_capacity(16);
        writes.push(Write::Append { log, offset: self.saved_count, entries: self.unsaved_entries.clone() });
        self.projection.as_ref().unwrap_or(&projection).append_diff(&projection, &mut writes);
        let flags = self.state.get_change_flags(self.saved_count);
        writes.push(Write::AppendFeed(
            ChangeRecord { log, from: self.saved_count, to: self.get_next_seq(), flags, head: self.head_hash.0 }
                .encode(),
        ));
        PendingCommit { commit: Commit { guards: vec![self.get_length_guard()], writes }, projection }
    }

    /// Call this once the commit of [`Journal::prepare_commit`] has been applied.
    pub fn confirm_commit(&mut self, projection: Projection) {
        self.saved_count = self.get_next_seq();
        self.projection = Some(projection);
        self.unsaved_entries.clear();
    }

    /// Like [`Journal::prepare_commit`], but also erases the content of `saved_entries`, except those of
    /// `preserved_kind`. Active charges are left to expire.
    pub fn build_erase_commit(&self, saved_entries: &[Bytes], preserved_kind: &str) -> store::Result<Commit> {
        let strip =
            |entry: Entry| Entry { body: entry.body.filter(|_| entry.kind == preserved_kind), ..entry }.encode();
        let mut entries =
            saved_entries.iter().map(|bytes| Entry::decode(bytes).map(strip)).collect::<store::Result<Vec<_>>>()?;
        entries.extend_from_slice(&self.unsaved_entries);
        let mut commit = self.prepare_commit().commit;
        commit.writes.splice(..1, [Write::Drop { log: self.log }, Write::Append { log: self.log, offset: 0, entries }]);
        commit.writes.retain(|write| !matches!(write, Write::Refund(_)));
        Ok(commit)
    }

    /// Builds the commit that removes the journal and its index members. Its counters, charges and owned keys remain.
    pub fn build_archive_commit(&self) -> Commit {
        let mut commit = self.build_delete_commit();
        commit.writes.retain(|write| matches!(write, Write::Drop { .. } | Write::Remove { .. }));
        commit
    }

    /// Builds the commit that removes the journal and its entire projection.
    pub fn build_delete_commit(&self) -> Commit {
        let mut writes = vec![Write::Drop { log: self.log }];
        self.compute_projection().append_diff(&Projection::default(), &mut writes);
        Commit { guards: vec![self.get_length_guard()], writes }
    }

    /// Returns a guard that passes if nothing has been appended to the journal since it was read.
    pub fn get_length_guard(&self) -> Guard {
        Guard::Length { log: self.log, expected: self.saved_count }
    }

    pub fn into_state(self) -> A {
        self.state
    }

    pub fn get_log_id(&self) -> LogId {
        self.log
    }

    pub fn exists(&self) -> bool {
        self.get_next_seq() > 0
    }

    /// Returns the number of entries that are known to be in the store.
    pub fn get_saved_count(&self) -> u32 {
        self.saved_count
    }

    pub fn get_unsaved_entries(&self) -> &[Bytes] {
        &self.unsaved_entries
    }

    pub fn get_next_seq(&self) -> u32 {
        self.saved_count + self.unsaved_entries.len() as u32
    }

    pub fn compute_projection(&self) -> Projection {
        let mut projection = Projection::default();
        if self.exists() {
            self.state.project(&mut projection);
        }
        projection
    }

    fn apply_to_state(&mut self, metadata: EventMetadata, event: A::Event) -> store::Result<()> {
        self.state
            .apply_event(metadata, event)
            .map_err(|InvalidTransition(cause)| self.build_corruption_error(metadata.seq, cause))
    }

    fn build_corruption_error(&self, seq: u32, cause: impl std::fmt::Display) -> StoreError {
        StoreError::Corrupt(format!("entry {seq} of {}: {cause}", JournalOwner::from_log_id(self.log)))
    }
}

impl<A> Deref for Journal<A> {
    type Target = A;

    fn deref(&self) -> &A {
        &self.state
    }
}
