//! The destination of rewritten events, and the buffers for events that are held back.

use binlog::batch::{Batch, BatchEntry};
use binlog::event::{self, Event};

use super::RewriteError;

/// The most bytes held back for one decision. Only LOAD DATA in statement format comes near it.
pub(super) const HELD_LEN_MAX: usize = 16 << 20;
/// A buffer that has grown beyond this is not kept for the next transaction.
const KEPT_CAPACITY_MAX: usize = 16 << 10;

/// `bytes` are whole events that were verified before.
#[inline]
pub(super) fn split_events(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..event::stated_len(bytes)?))
}

/// Receives whole events, in order.
pub trait EventSink {
    /// Receives an unchanged event of the log.
    fn original(&mut self, batch: &Batch, entry: &BatchEntry);
    fn copy(&mut self, event: &[u8]);

    /// Receives consecutive unchanged events of one transaction, at most 16 KiB in all.
    #[inline]
    fn originals(&mut self, batch: &Batch, entries: &[BatchEntry]) {
        entries.iter().for_each(|entry| self.original(batch, entry));
    }
}

/// Sends events, and counts the bytes sent for the current transaction.
#[derive(Default)]
pub(super) struct TxnOutput {
    pub sent: u64,
    scratch: Vec<u8>,
}

impl TxnOutput {
    #[inline]
    pub(super) fn original(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        sink: &mut impl EventSink,
    ) {
        self.sent += batch.end_of(entry) - batch.start_of(entry);
        sink.original(batch, entry);
    }

    #[inline]
    pub(super) fn originals(
        &mut self,
        batch: &Batch,
        entries: &[BatchEntry],
        sink: &mut impl EventSink,
    ) {
        if let (Some(first), Some(last)) = (entries.first(), entries.last()) {
            self.sent += batch.end_of(last) - batch.start_of(first);
            sink.originals(batch, entries);
        }
    }

    /// Sends the event that `write` puts in the buffer that it is given.
    pub(crate) fn synthesized<T>(
        &mut self,
        sink: &mut impl EventSink,
        write: impl FnOnce(&mut Vec<u8>) -> T,
    ) -> T {
        self.scratch.clear();
        let outcome = write(&mut self.scratch);
        self.send_scratch(sink);
        outcome
    }

    /// The same after a copy of `first`. Sends neither if `write` returns false.
    #[inline]
    pub(super) fn synthesized_after(
        &mut self,
        first: &[u8],
        sink: &mut impl EventSink,
        write: impl FnOnce(&mut Vec<u8>) -> bool,
    ) -> Option<()> {
        self.scratch.clear();
        write(&mut self.scratch).then(|| {
            self.sent += first.len() as u64;
            sink.copy(first);
            self.send_scratch(sink);
        })
    }

    #[inline]
    fn send_scratch(&mut self, sink: &mut impl EventSink) {
        if !self.scratch.is_empty() {
            self.sent += self.scratch.len() as u64;
            sink.copy(&self.scratch);
        }
        if self.scratch.capacity() > KEPT_CAPACITY_MAX {
            self.scratch = Vec::new();
        }
    }

    #[inline]
    pub(super) fn release(&mut self, held: &mut HeldEvents, sink: &mut impl EventSink) {
        for event in split_events(&held.0) {
            self.sent += event.len() as u64;
            sink.copy(event);
        }
        held.clear();
    }
}

/// Copies of whole events, so that a stalled subscriber keeps no batch alive.
#[derive(Default)]
pub(super) struct HeldEvents(Vec<u8>);

impl HeldEvents {
    pub(super) fn push(&mut self, event: Event<'_>) -> Result<(), RewriteError> {
        if self.0.len() + event.len() > HELD_LEN_MAX {
            return Err(RewriteError::Undecidable(
                "over 16 MiB of data precede the statement that names their table; set \
                 binlog_format=ROW on the source, and read past this transaction with an \
                 unfiltered subscription"
                    .into(),
            ));
        }
        self.0.extend_from_slice(event.bytes());
        Ok(())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn copy_from(&mut self, other: &Self) {
        self.0.clone_from(&other.0);
    }

    pub(super) fn first(&self, has_checksum: bool) -> Option<Event<'_>> {
        Event::first(&self.0, has_checksum).ok().flatten()
    }

    pub(crate) fn drop_first(&mut self) {
        self.0.drain(..event::stated_len(&self.0).unwrap_or(0));
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.0.clear();
        if self.0.capacity() > KEPT_CAPACITY_MAX {
            self.0 = Vec::new();
        }
    }
}
