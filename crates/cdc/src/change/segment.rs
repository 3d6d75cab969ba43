//! Collects consecutive transactions into segments, which other streams decode.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use binlog::position::LogOffset;

use super::ResumeToken;
use super::splitter::{FileBatch, TxnSlice};
use crate::executed::ExecutedState;
use crate::memory::{MEMORY, MemoryUse, Reservation};

/// Fewer unread bytes are not worth waking another thread for.
pub(super) const SEGMENT_LEN_MIN: usize = 32 << 10;
pub(super) const SEGMENT_LEN_MAX: usize = 512 << 10;
const TXN_LEN_MAX: u64 = 1 << 20;
/// An estimate for a segment's batches and its output.
const SEGMENT_MEMORY: usize = 2 << 20;

/// Whole transactions without a gap between them. They hold only rows, and do not depend on the
/// transactions before them.
pub(super) struct Segment {
    pub start: LogOffset,
    pub end: LogOffset,
    /// The state at `start`, or after the first transaction.
    pub executed: ExecutedState,
    pub slices: Vec<TxnSlice>,
    pub memory: Reservation,
}

impl Segment {
    pub(super) fn len(&self) -> usize {
        (self.end.offset - self.start.offset) as usize
    }
}

/// Decides which of a stream's transactions go into segments. By default none does.
#[derive(Default)]
pub(super) struct SegmentBuilder {
    /// The transactions that lie completely in this range may.
    pub allowed: Range<LogOffset>,
    /// None does while this is set.
    pub is_suspended: bool,
    /// The first segment starts only where a batch has this many unread bytes.
    pub backlog_min: u64,
    /// A segment ends with the transaction that takes it to this length.
    pub len_goal: usize,
    /// Whether segments have been taken, and their changes are not delivered yet.
    pub has_undelivered: bool,
    open: Option<Segment>,
    closed: VecDeque<Segment>,
}

impl SegmentBuilder {
    /// The start of the first segment that has not been taken.
    pub(super) fn start(&self) -> Option<LogOffset> {
        (self.closed.front().or(self.open.as_ref())).map(|it| it.start)
    }

    /// Whether a change that the stream delivers now would overtake others.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.has_undelivered || self.open.is_some() || !self.closed.is_empty()
    }

    #[inline]
    pub(super) fn has_closed(&self) -> bool {
        !self.closed.is_empty()
    }

    /// Whether the transaction at `txn` goes into a segment. If so, [`SegmentBuilder::push`] its
    /// events, and call [`SegmentBuilder::end_transaction`]. Its last batch ends at `batch_end`.
    #[inline]
    pub(super) fn admits(
        &mut self,
        start: ResumeToken,
        (end, batch_end): (LogOffset, u64),
        executed: &ExecutedState,
    ) -> bool {
        let at = start.at;
        if self.is_suspended
            || end > self.allowed.end
            || at < self.allowed.start
            || start != ResumeToken::before(at)
            || end.offset.saturating_sub(at.offset) > TXN_LEN_MAX
        {
            return false;
        }
        self.open.as_ref().is_some_and(|it| it.end == at)
            || ((self.is_busy() || batch_end - at.offset >= self.backlog_min)
                && self.try_open(at, executed))
    }

    fn try_open(&mut self, at: LogOffset, executed: &ExecutedState) -> bool {
        self.close();
        let mut memory = MEMORY.reservation(MemoryUse::Segments);
        self.open = memory.try_grow(SEGMENT_MEMORY).then(|| Segment {
            start: at,
            end: at,
            executed: executed.clone(),
            slices: Vec::new(),
            memory,
        });
        self.open.is_some()
    }

    #[inline]
    pub(super) fn push(&mut self, source: &Arc<FileBatch>, range: Range<usize>) {
        let Some(open) = &mut self.open else { return };
        match open.slices.last_mut() {
            Some(last) if Arc::ptr_eq(&last.source, source) => last.range.end = range.end,
            _ => open.slices.push(TxnSlice {
                source: Arc::clone(source),
                range,
            }),
        }
    }

    #[inline]
    pub(super) fn end_transaction(&mut self, end: LogOffset) {
        let Some(open) = &mut self.open else { return };
        open.end = end;
        if open.len() >= self.len_goal {
            self.close();
        }
    }

    pub(super) fn close(&mut self) {
        self.closed.extend(self.open.take());
    }

    pub(super) fn take(&mut self) -> Option<Segment> {
        self.closed.pop_front()
    }
}
