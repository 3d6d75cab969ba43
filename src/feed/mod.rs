//! Fan-out: ingest publishes batches to each core, and readers take them from memory or from the
//! log. Cursors record how far each consumer has confirmed.

mod batch_cache;
mod blocked_txn;
mod changes;
mod cursor;
mod direct;
mod drift;
mod encoder_threads;
mod filter_history;
mod find_start;
mod lease;
mod pending_seek;
mod snapshot_queue;
mod snapshot_reader;
mod start;
mod subscription;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) use batch_cache::{BatchCache, LogUpdate, Publisher, Subscriber, read_log};
use binlog::batch::{Batch, BatchEntry, SavedIndex};
use binlog::position::LogOffset;
use binlog::scan::OpenTransaction;
pub(crate) use blocked_txn::BlockedTransaction;
pub(crate) use cdc::counter::{ChangeCounter, boundary_passed, is_boundary};
use cdc::memory::Reservation;
pub(crate) use changes::{
    ChangeError, ChangeReader, ChangeStep, DetachedChangeReader, WaitCondition,
};
pub(crate) use cursor::{Cursor, CursorError, Cursors, SINK_CURSOR, SharedCursor, canal_cursor};
pub(crate) use direct::{DirectHandle, DirectReader};
pub(crate) use drift::DriftMarks;
pub(crate) use encoder_threads::{encoder_threads, set_thread_count};
pub(crate) use filter_history::{ReplicaRules, ResumePoint};
pub(crate) use find_start::precedes;
pub(crate) use lease::{Lease, Role, SessionDeadline};
pub(crate) use pending_seek::PendingSeek;
pub(crate) use snapshot_queue::{QueueHold, SharedQueue, SnapshotQueue, SnapshotRequest};
pub(crate) use start::StartPosition;
pub(crate) use subscription::{PendingLatest, ReplicaSession, STATE_WRITES, Subscription};

use crate::store::{Follower, LogFile, StoreError};

/// A batch from disk stays in memory for another reader that is at most this far behind.
const NEAR_LEN: u64 = 8 << 20;
/// Its index stays for one that is at most this far behind.
const FAR_LEN: u64 = 256 << 20;

/// A position in a log that yields its events in order. It holds no batch between calls, and never
/// yields part of a transaction that is not wholly stored.
pub(crate) struct LogReader {
    batch_cache: Rc<BatchCache>,
    file: Arc<LogFile>,
    offset: u64,
    scan_point: ScanPoint,
    catch_up: Option<CatchUp>,
}

/// The state of a reader whose last batch was read from disk.
struct CatchUp {
    follower: Follower<(SavedIndex, Reservation)>,
    /// Where that batch starts and ends.
    last_batch: Range<LogOffset>,
}

/// The latest point, at or before a reader's offset, from which the file can be scanned.
#[derive(Clone)]
struct ScanPoint {
    offset: u64,
    open: Option<OpenTransaction>,
}

pub(crate) enum LogStep {
    /// Pass them to [`LogReader::consume`], or the next call returns them again.
    Events(EventRange),
    /// The reader has moved past the format description of the next file.
    NextFile,
    /// Nothing more until [`LogReader::wait`] completes.
    AtEnd,
}

/// Consecutive events of a batch; at least one.
pub(crate) struct EventRange {
    pub batch: Arc<Batch>,
    range: Range<usize>,
}

impl EventRange {
    pub(crate) fn entries(&self) -> &[BatchEntry] {
        &self.batch.entries()[self.range.clone()]
    }

    /// Omits the events from the file offset `end` on. The first must start before it.
    fn truncate_at(&mut self, end: u64) {
        self.range.end = self.range.end.min(self.batch.index_from(end));
    }

    /// Shortens the range to end with its first transaction that reaches the file offset `end`.
    pub(crate) fn truncate_at_boundary(&mut self, end: u64) {
        let first =
            (self.batch.index_from(end).saturating_sub(1)).clamp(self.range.start, self.range.end);
        let is_last =
            |it: &BatchEntry| it.txn_flags.ends_at_boundary() && self.batch.end_of(it) >= end;
        if let Some(last) = self.batch.entries()[first..self.range.end]
            .iter()
            .position(is_last)
        {
            self.range.end = first + last + 1;
        }
    }
}

impl LogReader {
    /// `offset` must lie between transactions.
    pub(crate) fn new(batch_cache: Rc<BatchCache>, file: Arc<LogFile>, offset: u64) -> Self {
        let offset = offset.max(file.body_start());
        Self {
            batch_cache,
            file,
            offset,
            scan_point: ScanPoint { offset, open: None },
            catch_up: None,
        }
    }

    pub(crate) fn file(&self) -> &Arc<LogFile> {
        &self.file
    }

    /// Where the next event starts.
    pub(crate) fn position(&self) -> LogOffset {
        self.file.at(self.offset)
    }

    /// Moves within the file, to an offset between transactions.
    pub(crate) fn jump(&mut self, offset: u64) {
        self.end_catch_up();
        *self = Self::new(Rc::clone(&self.batch_cache), Arc::clone(&self.file), offset);
    }

    /// How much of the current file can be read now.
    pub(crate) fn readable_end(&self) -> u64 {
        let head = self.batch_cache.head();
        match self.file.sealed_len() {
            Some(len) if head.file > self.file.number => len,
            _ if head.file < self.file.number => self.offset,
            _ => head.offset,
        }
    }

    /// Never waits for new events, though it may for the disk. Skips the transactions that an
    /// earlier timeline has too.
    pub(crate) async fn next(&mut self) -> Result<LogStep, StoreError> {
        loop {
            let mut run = match self.next_with_repeats().await? {
                LogStep::Events(run) if self.file.may_repeat() => run,
                step => return Ok(step),
            };
            let is_repeated = run.entries()[0].txn_flags.is_duplicate();
            let alike = run
                .entries()
                .iter()
                .take_while(|it| it.txn_flags.is_duplicate() == is_repeated);
            let count = alike.count();
            if !is_repeated {
                run.range.end = run.range.start + count;
                return Ok(LogStep::Events(run));
            }
            let ends_batch = run.range.start + count == run.batch.entries().len();
            self.consume(run, count);
            if ends_batch {
                // A round trip to another thread lets other tasks run, on any runtime.
                crate::runtime::spawn_blocking(|| ()).await;
            }
        }
    }

    async fn next_with_repeats(&mut self) -> Result<LogStep, StoreError> {
        if self.position() >= self.batch_cache.head() {
            self.end_catch_up();
            return Ok(LogStep::AtEnd);
        }
        let limit = self.readable_end();
        if self.offset >= limit {
            let next = self.batch_cache.log().file(self.file.number + 1);
            let removed = || StoreError::Removed(format!("the file after {}", self.file.name));
            *self = Self {
                catch_up: self.catch_up.take(),
                ..Self::new(Rc::clone(&self.batch_cache), next.ok_or_else(removed)?, 0)
            };
            return Ok(LogStep::NextFile);
        }
        let batch = match self.batch_cache.find_live(self.position()) {
            Some(batch) => {
                self.end_catch_up();
                batch
            }
            None => self.read_stored(limit).await?,
        };
        let range = batch.index_from(self.offset)..batch.index_from(limit);
        Ok(LogStep::Events(EventRange { batch, range }))
    }

    /// The batch at the reader's position, from disk or from another reader that has just read it.
    async fn read_stored(&mut self, limit: u64) -> Result<Arc<Batch>, StoreError> {
        let (at, cache) = (self.position(), Rc::clone(&self.batch_cache));
        let catch_up = self.catch_up.get_or_insert_with(|| CatchUp {
            follower: cache.log().batch_indexes.follow(at),
            last_batch: at..at,
        });
        let mut shares_index = false;
        if !catch_up.last_batch.contains(&at) {
            catch_up.follower.move_to(at);
            catch_up.release_last_batch(&cache);
            shares_index = catch_up.has_follower(&cache, at, FAR_LEN);
        }
        let batch = loop {
            if let Some(batch) = cache.find(at) {
                break batch;
            }
            let (place, limits) = ((&self.file, self.offset), (limit, shares_index));
            match cache.load(place, &self.scan_point, limits).await? {
                Some(batch) if batch.end() > self.offset => break batch,
                Some(batch) => self.scan_point = ScanPoint::after(&batch),
                None => {}
            }
        };
        catch_up.last_batch = self.file.at(batch.start())..self.file.at(batch.end());
        Ok(batch)
    }

    #[inline]
    fn end_catch_up(&mut self) {
        if let Some(catch_up) = self.catch_up.take() {
            catch_up.release_last_batch(&self.batch_cache);
        }
    }

    /// Moves past the first `count` events of `run`.
    pub(crate) fn consume(&mut self, run: EventRange, count: usize) {
        let consumed = &run.entries()[..count];
        let Some(last) = consumed.last() else { return };
        self.offset = run.batch.end_of(last);
        if self.offset == run.batch.end() {
            self.scan_point = ScanPoint::after(&run.batch);
        } else if let Some(last) = consumed
            .iter()
            .rfind(|entry| entry.txn_flags.ends_at_boundary())
        {
            self.scan_point = ScanPoint {
                offset: run.batch.end_of(last),
                open: None,
            };
        }
    }

    /// Completes when [`LogReader::next`] has more, or at [`BatchCache::wake_readers`]. Cancel
    /// safe.
    pub(crate) async fn wait(&self) {
        self.batch_cache.wait_beyond(self.position()).await;
    }
}

impl CatchUp {
    fn has_follower(&self, cache: &BatchCache, at: LogOffset, distance: u64) -> bool {
        let nearest = self.follower.nth_behind(1);
        nearest.is_some_and(|from| cache.log().is_within(from, at.max(from), distance))
    }

    /// Frees its memory for the next batch while that is in the CPU cache, unless others need it.
    fn release_last_batch(&self, cache: &BatchCache) {
        if !self.has_follower(cache, self.last_batch.start, NEAR_LEN) {
            cache.release(self.last_batch.start);
        }
    }
}

impl ScanPoint {
    fn after(batch: &Batch) -> Self {
        Self {
            offset: batch.end(),
            open: batch.open_transaction().cloned(),
        }
    }
}
