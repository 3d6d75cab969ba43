//! A cursor's snapshot queue: what is to be copied, and the entries that are not confirmed yet.
//!
//! Entries stay on disk until the saved cursor has passed them. So a consumer that resumes, or rolls
//! back, receives exactly what it did before, at the same positions.

mod shared;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use binlog::position::LogOffset;
use binlog::table::TableName;
use bytes::Bytes;
use cdc::change::ResumeToken;
use cdc::filter::TableRules;
use cdc::schema::SchemaHistory;
use cdc::snapshot::{EntryBody, SnapshotEntry, SnapshotPlan, SnapshotReason, SnapshotStart};
use serde::{Deserialize, Serialize};

pub(crate) use self::shared::SharedQueue;
use crate::runtime::Watch;
use crate::status::{SnapshotState, SnapshotStatus};
use crate::store::spool::{self, SpoolWriter};
use crate::store::state_file::{self, StateFile};
use crate::store::{Log, StoreError, lock};

const STATE_FILE: &str = "queue.state";
/// The most bytes of rows that may await confirmation before more are read.
const UNCONFIRMED_LEN_MAX: u64 = 1 << 30;
/// The next chunk is not read while a longer one is being delivered, so that only one is in memory.
const LARGE_CHUNK_LEN: u64 = 32 << 20;
/// The file number of an entry that came from another relay.
const NO_FILE: u64 = 0;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct QueueFile {
    /// Entries with lower numbers are confirmed, and included in `plan`.
    first_entry: u64,
    plan: SnapshotPlan,
    request: Option<SnapshotRequest>,
    is_paused: bool,
}

impl StateFile for QueueFile {
    const KIND: &str = "snapshot-queue";
    const VERSION: u32 = 1;
}

/// A snapshot that has no entry yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SnapshotRequest {
    pub reason: SnapshotReason,
    /// Only for [`SnapshotReason::Requested`].
    pub tables: Vec<TableName>,
}

/// An entry, and the number of the file that holds it.
#[derive(Clone)]
pub(crate) struct QueuedEntry {
    pub entry: Arc<SnapshotEntry>,
    file: u64,
}

/// What lies ahead of a reader.
pub(super) enum Upcoming {
    Nothing,
    /// An entry is being made for this position.
    Held(LogOffset),
    Entry(QueuedEntry),
}

#[derive(Default)]
struct QueueState {
    stored: QueueFile,
    entries: VecDeque<QueuedEntry>,
    /// What [`SnapshotPlan::rules`] should be, once a reader has said so.
    wanted_rules: Option<Option<TableRules>>,
    /// Whether the plan has tables after the last entry.
    is_unfinished: bool,
    held_at: Option<LogOffset>,
    /// Rises when entries are discarded.
    generation: u64,
    confirmed: Option<ResumeToken>,
    /// The highest numbers of the entries that a reader has begun, and has finished.
    taken: u64,
    delivered: u64,
    /// When the entry `taken` was begun, if it has rows.
    taken_at: Option<Instant>,
    delivery_time: Duration,
    has_worker: bool,
    status: Option<SnapshotStatus>,
    /// In a cluster, the entries from this number on are not in ZooKeeper yet.
    first_unshared: Option<u64>,
    /// Above the numbers of earlier leaders, whose clocks may be ahead.
    number_min: u64,
    /// Whether it has an earlier leader's entries, and no reader has said where it starts.
    is_adopted: bool,
}

/// The methods that return a [`StoreError`] block.
pub(crate) struct SnapshotQueue {
    directory: PathBuf,
    log: Arc<Log>,
    is_active: AtomicBool,
    /// Never held during I/O.
    state: Mutex<QueueState>,
    /// Held while files change.
    saving: Mutex<()>,
    watch: Watch,
}

/// Keeps readers from passing a position in the log, so that an entry can be put there.
pub(crate) struct QueueHold {
    queue: Arc<SnapshotQueue>,
    pub at: LogOffset,
}

impl Drop for QueueHold {
    fn drop(&mut self) {
        self.queue.change(|state| state.held_at = None);
    }
}

impl QueuedEntry {
    fn start(&self) -> Option<&SnapshotStart> {
        match &self.entry.body {
            EntryBody::Start(start) => Some(start),
            _ => None,
        }
    }

    fn events_len(&self) -> u64 {
        match &self.entry.body {
            EntryBody::Rows(chunk) => chunk.events.len,
            _ => 0,
        }
    }
}

impl QueueState {
    fn rules(&self) -> &Option<TableRules> {
        let latest = self.entries.iter().rev().find_map(QueuedEntry::start);
        latest.map_or(&self.stored.plan.rules, |it| &it.rules)
    }

    fn has_new_rules(&self) -> bool {
        (self.wanted_rules.as_ref()).is_some_and(|it| it != self.rules())
    }

    fn has_work(&self) -> bool {
        self.stored.request.is_some()
            || !self.entries.is_empty()
            || !self.stored.plan.is_empty()
            || self.has_new_rules()
    }

    fn next_number(&self) -> u64 {
        let own = (self.entries.back()).map_or(self.stored.first_entry, |it| it.entry.number + 1);
        own.max(self.number_min)
    }

    fn full_snapshot_start(&self) -> Option<ResumeToken> {
        let is_full = |it: &&QueuedEntry| it.start().is_some_and(|it| it.reason.is_full());
        Some(ResumeToken::before(
            self.entries.iter().find(is_full)?.entry.at,
        ))
    }
}

/// For the cursor's owner and its operator.
impl SnapshotQueue {
    /// An empty queue, whose directory is created when it is needed.
    pub(crate) fn new(directory: PathBuf, log: Arc<Log>) -> Self {
        Self {
            directory,
            log,
            is_active: AtomicBool::new(false),
            state: Mutex::default(),
            saving: Mutex::default(),
            watch: Watch::default(),
        }
    }

    pub(super) fn load(&self) -> Result<(), StoreError> {
        let mut stored: QueueFile =
            state_file::load(&self.directory.join(STATE_FILE))?.unwrap_or_default();
        let mut entries = VecDeque::new();
        for file in spool::numbers(&self.directory)? {
            let mut found = spool::read_entries(&self.directory, file)?;
            found.retain(|it| it.number >= stored.first_entry);
            if found.is_empty() {
                spool::remove(&self.directory, file)?;
            }
            let queued = |entry: SnapshotEntry| QueuedEntry {
                entry: entry.into(),
                file,
            };
            entries.extend(found.into_iter().map(queued));
        }
        self.change(|state| {
            state.is_unfinished = !entries.is_empty() || !stored.plan.is_empty();
            state.entries = entries;
            // A crash came between the entry and the removal of its request.
            if state.full_snapshot_start().is_some() {
                stored.request.take_if(|it| it.reason.is_full());
            }
            state.stored = stored;
        });
        Ok(())
    }

    /// Whether readers must look for entries. It is set before any position is held.
    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.is_active.load(Ordering::SeqCst)
    }

    /// Notified at each change of the queue.
    pub(crate) fn watch(&self) -> &Watch {
        &self.watch
    }

    /// Whether it has never had an entry.
    pub(crate) fn is_unused(&self) -> bool {
        lock(&self.state).next_number() == 0
    }

    /// Whether tables are still to be copied for a consumer at `token`.
    pub(crate) fn is_copying(&self, token: ResumeToken) -> bool {
        let state = lock(&self.state);
        let is_undelivered = |it: &QueuedEntry| {
            it.entry.end() > token && it.start().is_none_or(|it| !it.tables.is_empty())
        };
        state.stored.request.is_some()
            || state.is_unfinished
            || state.entries.iter().any(is_undelivered)
    }

    /// Whether an entry lies between two tokens.
    pub(crate) fn has_entry_between(&self, from: ResumeToken, to: ResumeToken) -> bool {
        let is_between = |it: &QueuedEntry| it.entry.end() > from && it.entry.start() < to;
        lock(&self.state).entries.iter().any(is_between)
    }

    /// The token after each entry that starts a snapshot.
    pub(crate) fn start_ends(&self) -> Vec<ResumeToken> {
        let state = lock(&self.state);
        let starts = state.entries.iter().filter(|it| it.start().is_some());
        starts.map(|it| it.entry.end()).collect()
    }

    pub(crate) fn request(&self) -> Option<SnapshotRequest> {
        lock(&self.state).stored.request.clone()
    }

    /// Whether a snapshot will move the cursor, and it is not yet known where to.
    pub(crate) fn is_full_snapshot_pending(&self) -> bool {
        (lock(&self.state).stored.request.as_ref()).is_some_and(|it| it.reason.is_full())
    }

    /// Where a snapshot of every table starts, until the saved cursor has passed that.
    pub(crate) fn full_snapshot_start(&self) -> Option<ResumeToken> {
        lock(&self.state).full_snapshot_start()
    }

    /// Discards all entries and requests. The worker must not be running. With a `reason`, it then
    /// requests a snapshot of every table.
    pub(crate) fn reset(&self, reason: Option<SnapshotReason>) -> Result<(), StoreError> {
        let saving = lock(&self.saving);
        let state = lock(&self.state);
        let mut stored = QueueFile {
            first_entry: state.next_number(),
            plan: state.stored.plan.clone(),
            request: reason.map(|reason| SnapshotRequest {
                reason,
                tables: Vec::new(),
            }),
            is_paused: false,
        };
        stored.plan.clear();
        stored.plan.rules = state.wanted_rules.as_ref().unwrap_or(state.rules()).clone();
        drop(state);
        self.save(&saving, stored, |state| {
            (state.is_unfinished, state.is_adopted, state.status) = (false, false, None);
            (state.generation, state.confirmed) = (state.generation + 1, None);
        })
    }

    /// Asks for `tables` to be copied again. A snapshot of every table that has not started has them.
    pub(crate) fn request_tables(&self, tables: Vec<TableName>) -> Result<(), StoreError> {
        self.edit(|stored| match &mut stored.request {
            Some(known) if known.reason.is_full() => {}
            Some(known) => known.tables.extend(tables),
            none => {
                let reason = SnapshotReason::Requested;
                *none = Some(SnapshotRequest { reason, tables });
            }
        })
    }

    pub(crate) fn is_paused(&self) -> bool {
        lock(&self.state).stored.is_paused
    }

    pub(crate) fn set_paused(&self, is_paused: bool) -> Result<(), StoreError> {
        self.edit(|stored| stored.is_paused = is_paused)
    }

    /// Gives the subscription's filter, if tables that it adds are to be copied.
    pub(crate) fn set_rules(&self, rules: Option<&TableRules>) {
        if lock(&self.state).wanted_rules.as_ref().map(Option::as_ref) != Some(rules) {
            self.change(|state| state.wanted_rules = Some(rules.cloned()));
        }
    }

    /// The consumer will never resume before `token`.
    pub(crate) fn confirm(&self, token: ResumeToken) {
        if self.is_active() && lock(&self.state).confirmed != Some(token) {
            self.change(|state| state.confirmed = Some(token));
        }
    }

    /// The latest snapshot of this process. The worker keeps it up to date.
    pub(crate) fn status(&self) -> Option<SnapshotStatus> {
        let state = lock(&self.state);
        let is_requested = state.stored.request.is_some();
        let known = state
            .status
            .clone()
            .filter(|it| !is_requested || it.state != SnapshotState::Done);
        known.or_else(|| is_requested.then(SnapshotStatus::default))
    }

    fn edit(&self, edit: impl FnOnce(&mut QueueFile)) -> Result<(), StoreError> {
        let saving = lock(&self.saving);
        let mut stored = lock(&self.state).stored.clone();
        edit(&mut stored);
        self.save(&saving, stored, |_| {})
    }

    /// Also removes the entries before `stored.first_entry`.
    fn save(
        &self,
        _saving: &MutexGuard<'_, ()>,
        stored: QueueFile,
        change: impl FnOnce(&mut QueueState),
    ) -> Result<(), StoreError> {
        state_file::create_directory(&self.directory)?;
        state_file::save(&self.directory.join(STATE_FILE), &stored)?;
        let unused = self.change(|state| {
            let count = (state.entries).partition_point(|it| it.entry.number < stored.first_entry);
            let mut unused = Vec::from_iter(state.entries.drain(..count).map(|it| it.file));
            unused.dedup();
            unused.retain(|file| *file != NO_FILE);
            unused.retain(|file| state.entries.front().is_none_or(|it| it.file != *file));
            state.stored = stored;
            change(state);
            unused
        });
        (unused.into_iter()).try_for_each(|file| spool::remove(&self.directory, file))
    }

    fn change<T>(&self, change: impl FnOnce(&mut QueueState) -> T) -> T {
        let mut state = lock(&self.state);
        let outcome = change(&mut state);
        let is_active = state.has_work() || state.has_worker;
        self.is_active.store(is_active, Ordering::SeqCst);
        drop(state);
        self.watch.notify();
        outcome
    }
}

/// For readers.
impl SnapshotQueue {
    /// The plan that includes the entries before `token`, and the queue's generation.
    pub(crate) fn plan_at(
        &self,
        token: ResumeToken,
        schemas: &SchemaHistory,
    ) -> (SnapshotPlan, u64) {
        let state = lock(&self.state);
        let (mut plan, entries, generation) = (
            state.stored.plan.clone(),
            state.entries.clone(),
            state.generation,
        );
        drop(state);
        let before = entries.iter().take_while(|it| it.entry.end() <= token);
        before.for_each(|it| plan.apply(&it.entry, schemas));
        (plan, generation)
    }

    /// The tables that an operator has asked for, and that the plan at `token` does not have yet.
    pub(crate) fn requested_after(&self, token: ResumeToken) -> Vec<TableName> {
        let state = lock(&self.state);
        let starts = (state.entries.iter().filter(|it| it.entry.end() > token))
            .filter_map(QueuedEntry::start);
        let requested = starts.filter(|it| it.reason == SnapshotReason::Requested);
        let queued = requested.flat_map(|it| &it.tables).map(|(name, _)| name);
        queued
            .chain(state.stored.request.iter().flat_map(|it| &it.tables))
            .cloned()
            .collect()
    }

    /// Call it after fetching events from the log, and before using them. It also gives the
    /// generation. An entry counts as taken if the reader's `position` has reached it.
    pub(super) fn upcoming(&self, token: ResumeToken, position: LogOffset) -> (Upcoming, u64) {
        let mut state = lock(&self.state);
        let known = (state.taken, state.delivered);
        let passed = state.entries.partition_point(|it| it.entry.end() <= token);
        if let Some(last) = passed
            .checked_sub(1)
            .map(|it| state.entries[it].entry.number)
        {
            (state.taken, state.delivered) = (state.taken.max(last), state.delivered.max(last));
            if let Some(since) = state.taken_at.filter(|_| last == state.taken) {
                (state.delivery_time, state.taken_at) = (since.elapsed(), None);
            }
        }
        let mut next = state.entries.get(passed).cloned();
        let unshared = next.take_if(|it| {
            state
                .first_unshared
                .is_some_and(|first| it.entry.number >= first)
        });
        let held_at = unshared.map(|it| it.entry.at).or(state.held_at);
        if let Some(next) = next.as_ref().filter(|it| it.entry.at <= position) {
            state.taken = state.taken.max(next.entry.number);
            state.taken_at = (next.events_len() > 0).then(Instant::now);
        }
        let upcoming = (next.map(Upcoming::Entry)).or(held_at.map(Upcoming::Held));
        let (generation, has_moved) = (state.generation, known != (state.taken, state.delivered));
        drop(state);
        if has_moved {
            self.watch.notify();
        }
        (upcoming.unwrap_or(Upcoming::Nothing), generation)
    }

    /// The events of the entry's chunk, if it has one.
    pub(super) fn read_events(&self, queued: &QueuedEntry) -> Result<Bytes, StoreError> {
        match &queued.entry.body {
            EntryBody::Rows(chunk) => {
                spool::read_extent(&self.directory, queued.file, chunk.events)
            }
            _ => Ok(Bytes::new()),
        }
    }
}

/// For the one worker.
impl SnapshotQueue {
    pub(crate) fn has_worker(&self) -> bool {
        lock(&self.state).has_worker
    }

    pub(crate) fn set_has_worker(&self, has_worker: bool) {
        self.change(|state| state.has_worker = has_worker);
    }

    pub(crate) fn is_idle(&self) -> bool {
        !lock(&self.state).has_work()
    }

    /// True if nothing is left to do. The worker must then end.
    pub(crate) fn finish_if_idle(&self) -> bool {
        self.is_idle()
            && self.change(|state| {
                state.has_worker = state.has_work();
                !state.has_worker
            })
    }

    pub(crate) fn set_status(&self, status: Option<SnapshotStatus>) {
        lock(&self.state).status = status;
    }

    pub(crate) fn edit_status(&self, edit: impl FnOnce(&mut SnapshotStatus)) {
        lock(&self.state).status.as_mut().map(edit);
    }

    /// Says that DDL has removed the last table of the plan.
    pub(crate) fn set_finished(&self) {
        lock(&self.state).is_unfinished = false;
    }

    /// Whether the consumer is ready for another chunk. A live change then waits for two at most.
    pub(crate) fn has_room(&self) -> bool {
        let state = lock(&self.state);
        let is_in_the_way = |it: &QueuedEntry| match it.events_len() {
            0 => false,
            1..LARGE_CHUNK_LEN => it.entry.number > state.taken,
            _ => it.entry.number > state.delivered,
        };
        !state.entries.iter().any(is_in_the_way)
            && state
                .entries
                .iter()
                .map(QueuedEntry::events_len)
                .sum::<u64>()
                < UNCONFIRMED_LEN_MAX
    }

    /// How long the consumer took for the last chunk.
    pub(crate) fn delivery_time(&self) -> Duration {
        lock(&self.state).delivery_time
    }

    pub(crate) fn spool(&self) -> Result<SpoolWriter, StoreError> {
        SpoolWriter::create(&self.directory)
    }

    /// Holds the log's end. No reader has passed that, since it would have seen the hold.
    pub(crate) fn hold(self: &Arc<Self>) -> QueueHold {
        let mut state = lock(&self.state);
        let at = (self.log.end().map(|end| end.log_offset())).unwrap_or_default();
        state.held_at = Some(at);
        let queue = Arc::clone(self);
        QueueHold { queue, at }
    }

    /// Queues entries at the held position, and applies them to `plan`, which must be the latest.
    /// The log must be synced up to there. After an error, `plan` is as before.
    pub(crate) fn publish(
        &self,
        (hold, spool): (QueueHold, SpoolWriter),
        bodies: Vec<EntryBody>,
        (plan, schemas): (&mut SnapshotPlan, &SchemaHistory),
        fulfilled: Option<&SnapshotRequest>,
    ) -> Result<(), StoreError> {
        let saving = lock(&self.saving);
        // The clock keeps numbers rising even if the data directory is lost.
        let now = jiff::Timestamp::now();
        let file = lock(&self.state)
            .next_number()
            .max(now.as_microsecond().max(1) as u64);
        let entries = (file..).zip(bodies).map(|(number, body)| SnapshotEntry {
            number,
            at: hold.at,
            timestamp: now.as_second() as u32,
            body,
        });
        let entries = spool
            .finish(file, entries.collect())
            // It may have been renamed, and a restart would find it.
            .inspect_err(|_| _ = spool::remove(&self.directory, file))?;
        entries.iter().for_each(|it| plan.apply(it, schemas));
        let stored = self.change(|state| {
            let queued = |entry: SnapshotEntry| QueuedEntry {
                entry: entry.into(),
                file,
            };
            state.entries.extend(entries.into_iter().map(queued));
            state.is_unfinished = !plan.is_empty();
            let request = state.stored.request.take_if(|it| Some(&*it) == fulfilled);
            request.map(|_| state.stored.clone())
        });
        drop(hold);
        // Canal clients that wait for their start watch the log.
        self.log.watch().notify();
        if let Some(Err(error)) = stored.map(|it| self.save(&saving, it, |_| {})) {
            tracing::warn!("a snapshot may be repeated after a restart: {error}");
        }
        Ok(())
    }

    /// Removes the confirmed entries. It keeps the stored plan within the cursor's file, since
    /// retention removes the schema history before that.
    pub(crate) fn remove_confirmed(&self, schemas: &SchemaHistory) -> Result<(), StoreError> {
        let saving = lock(&self.saving);
        let state = lock(&self.state);
        let Some(token) = state.confirmed else {
            return Ok(());
        };
        let count = state.entries.partition_point(|it| it.entry.end() <= token);
        let next_ddl = schemas.next_change_from(state.stored.plan.position());
        if count == 0 && next_ddl.is_none_or(|it| it >= token.at) {
            return Ok(());
        }
        let mut stored = state.stored.clone();
        let confirmed = Vec::from_iter(state.entries.range(..count).cloned());
        drop(state);
        for QueuedEntry { entry, .. } in &confirmed {
            stored.plan.apply(entry, schemas);
            stored.first_entry = entry.number + 1;
        }
        stored.plan.follow(schemas, token.at);
        self.save(&saving, stored, |_| {})
    }
}
