//! A snapshot queue as the relays of a cluster share it: the plan and the entries, without rows.
//!
//! A leader shares each entry before it delivers it. Wherever the consumer has got to, the next
//! leader can therefore tell which chunks it has, and reads the others from the source again.

use binlog::position::LogOffset;
use cdc::change::ResumeToken;
use cdc::schema::SchemaHistory;
use cdc::snapshot::{Deferral, EntryBody, SnapshotEntry, SnapshotReason, SnapshotStart};
use serde::{Deserialize, Serialize};

use super::{NO_FILE, QueueFile, QueueState, QueuedEntry, SnapshotQueue};
use crate::store::{StoreError, lock, spool};

/// This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SharedQueue {
    stored: QueueFile,
    entries: Vec<SnapshotEntry>,
    /// Above the number of every entry that any leader has made.
    pub next_number: u64,
}

impl SharedQueue {
    pub(crate) fn visit_offsets(&mut self, visit: &mut dyn FnMut(&mut LogOffset)) {
        self.stored.plan.visit_offsets(visit);
        (self.entries.iter_mut()).for_each(|it| it.visit_offsets(visit));
    }
}

impl SnapshotQueue {
    /// What a consumer at `token` has yet to get. `None` if there has never been anything.
    pub(crate) fn to_shared(
        &self,
        token: ResumeToken,
        schemas: &SchemaHistory,
    ) -> Option<SharedQueue> {
        let state = lock(&self.state);
        let (mut stored, entries, next_number) = (
            state.stored.clone(),
            state.entries.clone(),
            state.next_number(),
        );
        drop(state);
        if next_number == 0 && stored == QueueFile::default() {
            return None;
        }
        let passed = entries.partition_point(|it| it.entry.end() <= token);
        for QueuedEntry { entry, .. } in entries.range(..passed) {
            stored.plan.apply(entry, schemas);
            stored.first_entry = entry.number + 1;
        }
        stored.plan.follow(schemas, token.at);
        let entries = entries.range(passed..).map(|it| (*it.entry).clone());
        Some(SharedQueue {
            stored,
            entries: entries.collect(),
            next_number,
        })
    }

    /// Holds later entries back until [`SnapshotQueue::mark_shared`].
    pub(crate) fn require_sharing(&self) {
        let mut state = lock(&self.state);
        state.first_unshared = state.first_unshared.or(Some(state.next_number()));
    }

    /// The entries below `number` may be delivered.
    pub(crate) fn mark_shared(&self, number: u64) {
        if (lock(&self.state).first_unshared).is_some_and(|it| it < number) {
            self.change(|state| state.first_unshared = Some(number));
        }
    }

    /// Replaces the queue with an earlier leader's. The worker must not be running.
    pub(crate) fn adopt(&self, shared: Option<SharedQueue>) -> Result<(), StoreError> {
        let saving = lock(&self.saving);
        spool::remove_directory(&self.directory)?;
        self.change(|state| {
            *state = QueueState {
                generation: state.generation + 1,
                ..QueueState::default()
            }
        });
        let Some(shared) = shared else {
            return Ok(());
        };
        let queued = |entry: SnapshotEntry| QueuedEntry {
            entry: entry.into(),
            file: NO_FILE,
        };
        self.save(&saving, shared.stored, |state| {
            state.entries = shared.entries.into_iter().map(queued).collect();
            state.is_unfinished = !state.entries.is_empty() || !state.stored.plan.is_empty();
            state.number_min = shared.next_number;
            state.is_adopted = !state.entries.is_empty();
        })
    }

    /// Whether it must be truncated before a reader or a worker may use it.
    pub(crate) fn is_adopted(&self) -> bool {
        lock(&self.state).is_adopted
    }

    /// Drops the adopted entries from the first chunk after `token` on, since their rows are on the
    /// other relay. `share` must succeed before the consumer passes their positions.
    pub(crate) fn truncate_adopted(
        &self,
        token: ResumeToken,
        share: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), StoreError> {
        for table in self.change(|state| state.truncate_adopted(token)) {
            self.request_tables(vec![table])?;
        }
        share().map_err(StoreError::Refused)?;
        self.change(|state| state.is_adopted = false);
        Ok(())
    }
}

impl QueueState {
    /// Returns the tables of the requests that it has dropped.
    fn truncate_adopted(&mut self, token: ResumeToken) -> Vec<binlog::table::TableName> {
        let is_undelivered = |it: &QueuedEntry| it.entry.end() > token;
        let first_chunk =
            (self.entries.iter().enumerate()).find_map(|(index, it)| match &it.entry.body {
                EntryBody::Rows(chunk) if it.file == NO_FILE && is_undelivered(it) => Some((
                    index,
                    it.entry.at,
                    chunk.table.clone(),
                    chunk.progress.is_some(),
                )),
                _ => None,
            });
        let Some((index, at, table, has_key)) = first_chunk else {
            return Vec::new();
        };
        let begins_table =
            |it: &&QueuedEntry| matches!(it.entry.body, EntryBody::BeginTable { .. });
        let beginning = (self.entries.range(..index).next_back()).filter(begins_table);
        let has_begun = !beginning.is_some_and(is_undelivered);
        let dropped = self.entries.split_off(index - usize::from(!has_begun));
        if has_begun && !has_key {
            // Its copy cannot be continued, so another must replace the rows that were delivered.
            let start = SnapshotStart {
                reason: SnapshotReason::Requested,
                tables: vec![(table, Deferral::NoKey)],
                rules: self.rules().clone(),
                server_collation: String::new(),
            };
            let entry = SnapshotEntry {
                number: self.next_number(),
                at,
                timestamp: jiff::Timestamp::now().as_second() as u32,
                body: EntryBody::Start(start),
            };
            self.entries.push_back(QueuedEntry {
                entry: entry.into(),
                file: NO_FILE,
            });
        }
        let starts = dropped.iter().filter_map(QueuedEntry::start);
        let requests = starts.filter(|it| it.reason == SnapshotReason::Requested);
        (requests.flat_map(|it| &it.tables).map(|it| it.0.clone())).collect()
    }
}
