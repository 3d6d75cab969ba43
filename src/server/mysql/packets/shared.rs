//! Frames a batch's events as packets once, for all clients on a core.
//!
//! Clients differ only in their sequence numbers. Each writes its own into the packets just before
//! the kernel copies them, which costs far less than copying small events one by one.

use std::cell::{Ref, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use binlog::batch::{Batch, BatchEntry};
use cdc::memory::{MEMORY, MemoryUse, Reservation};
use cdc::protocol::mysql::packet::{self, EVENT_HEAD_LEN};

/// Other batches gain nothing: they are small live ones, or their events can be borrowed directly.
const EVENTS_MIN: usize = 128;
const BATCH_LEN_MAX: usize = 512 << 10;
/// How many batches are remembered as started by one client.
const SEEN_MAX: usize = 128;

/// All the events of one batch, each with its packet header.
#[derive(Default)]
pub(super) struct SharedPackets {
    batch: Weak<Batch>,
    packets: RefCell<Vec<u8>>,
    /// Where each packet starts, and where the last one ends.
    starts: Vec<u32>,
}

impl SharedPackets {
    fn fill(&mut self, batch: &Arc<Batch>) {
        let (packets, entries) = (self.packets.get_mut(), batch.entries());
        self.batch = Arc::downgrade(batch);
        packets.clear();
        packets.reserve_exact(batch.bytes().len() + entries.len() * EVENT_HEAD_LEN);
        self.starts.clear();
        self.starts.reserve_exact(entries.len() + 1);
        self.starts.push(0);
        self.starts.extend(entries.iter().map(|entry| {
            packet::put_event(packets, &mut 0, batch.event(entry).bytes());
            packets.len() as u32
        }));
    }

    /// The indexes of the packets of `entries`, if those belong to this batch.
    #[inline]
    pub(super) fn find(&self, batch: &Batch, entries: &[BatchEntry]) -> Option<Range<usize>> {
        let first = batch.entries().element_offset(entries.first()?)?;
        std::ptr::eq(self.batch.as_ptr(), batch).then_some(first..first + entries.len())
    }

    #[inline]
    pub(super) fn byte_range(&self, packets: &Range<usize>) -> Range<usize> {
        self.starts[packets.start] as usize..self.starts[packets.end] as usize
    }

    /// Another client's call overwrites the numbers, so use the packets before the next `await`.
    pub(super) fn renumber(&self, packets: Range<usize>, sequence: u8) {
        let starts = self.starts[packets].iter().copied();
        packet::renumber(&mut self.packets.borrow_mut(), starts, sequence);
    }

    pub(super) fn bytes(&self) -> Ref<'_, Vec<u8>> {
        self.packets.borrow()
    }

    fn memory_size(&self) -> usize {
        self.packets.borrow().capacity() + self.starts.capacity() * size_of::<u32>()
    }
}

/// The shared packets of the batches that a core has framed most recently.
pub(super) struct SharedPacketCache {
    framed: VecDeque<Rc<SharedPackets>>,
    memory: Reservation,
    core_count: usize,
    /// The batches that one client has started on, newest first.
    seen: VecDeque<Weak<Batch>>,
}

impl SharedPacketCache {
    pub(super) fn new(core_count: usize) -> Self {
        Self {
            framed: VecDeque::new(),
            memory: MEMORY.reservation(MemoryUse::SharedPackets),
            core_count,
            seen: VecDeque::new(),
        }
    }

    /// For a client whose next event is `next`. The second client to start on a batch frames it.
    pub(super) fn get(
        &mut self,
        batch: &Arc<Batch>,
        next: &BatchEntry,
    ) -> Option<Rc<SharedPackets>> {
        if batch.entries().len() < EVENTS_MIN || batch.bytes().len() > BATCH_LEN_MAX {
            return None;
        }
        let is_it = |other: &Weak<Batch>| other.as_ptr() == Arc::as_ptr(batch);
        if let Some(framed) = self.framed.iter().rfind(|it| is_it(&it.batch)) {
            return Some(Rc::clone(framed));
        }
        if batch.start_of(next) != batch.start() {
            return None;
        }
        if !self.seen.iter().any(is_it) {
            self.seen.truncate(SEEN_MAX - 1);
            self.seen.push_front(Arc::downgrade(batch));
            return None;
        }
        let mut framed = self.evict();
        framed.fill(batch);
        self.memory.grow(framed.memory_size());
        Some(Rc::clone(self.framed.push_back_mut(Rc::new(framed))))
    }

    /// Evicts the oldest batches to make room for one more, and returns buffers to reuse.
    fn evict(&mut self) -> SharedPackets {
        let mut spare = None;
        let bytes_max = MEMORY.bound(MemoryUse::SharedPackets, 0) / self.core_count.max(2);
        while self.memory.bytes() + BATCH_LEN_MAX > bytes_max
            && let Some(oldest) = self.framed.pop_front()
        {
            self.memory.shrink(oldest.memory_size());
            spare = Rc::into_inner(oldest);
        }
        spare.unwrap_or_default()
    }
}
