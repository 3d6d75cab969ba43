//! Frames events as MySQL packets, and collects the packets for a few large writes.
//!
//! An event enters a [`PacketBuffer`] in one of four ways:
//! - copied into the buffer;
//! - borrowed from its batch, if it is of medium size;
//! - borrowed as a packet that the clients of a core share;
//! - deferred, if it is large: the [`PacketWriter`] reads it from its file while sending it.

mod borrowed;
mod shared;
mod writer;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use binlog::batch::{Batch, BatchEntry};
use binlog::event::EventType;
use borrowed::BorrowedParts;
use cdc::memory::{MEMORY, MemoryUse, Reservation};
use cdc::protocol::mysql::framing::EventPackets;
use cdc::protocol::mysql::packet::{self, EVENT_HEAD_LEN, PAYLOAD_LEN_MAX};
use shared::{SharedPacketCache, SharedPackets};
pub(super) use writer::PacketWriter;

use crate::server::spill::SpillReader;

/// Events of at least this length are deferred, so that a stalled client does not hold them.
const DEFERRED_LEN_MIN: usize = 32 << 10;
/// Events of at least this length are borrowed from their batch.
const BORROWED_LEN_MIN: usize = 4 << 10;
/// The size of a write with a pooled buffer: a batch from the log and its packet headers.
const LARGE_WRITE_LEN: usize = 288 << 10;
/// The size of a write without a pooled buffer.
const SMALL_WRITE_LEN: usize = 16 << 10;
/// A shorter output waits for more events, so its borrowed parts are copied.
const WRITE_LEN_MIN: usize = 64 << 10;
const POOLED_CAPACITY: usize = LARGE_WRITE_LEN + DEFERRED_LEN_MIN;

/// One core's pool of large buffers, and its shared packets. When stalled clients hold all the
/// buffers, the other clients make smaller writes instead of waiting.
pub(crate) struct SendBuffers {
    idle: RefCell<Vec<Vec<u8>>>,
    /// Covers the idle buffers and those in use.
    memory: RefCell<Reservation>,
    core_count: usize,
    shared: RefCell<SharedPacketCache>,
}

impl SendBuffers {
    pub(crate) fn new(core_count: usize) -> Self {
        Self {
            idle: RefCell::default(),
            memory: RefCell::new(MEMORY.reservation(MemoryUse::SendBuffers)),
            core_count,
            shared: RefCell::new(SharedPacketCache::new(core_count)),
        }
    }

    fn bytes_max(&self) -> usize {
        MEMORY.bound(MemoryUse::SendBuffers, 0) / self.core_count
    }

    fn take(&self) -> Option<Vec<u8>> {
        self.idle.borrow_mut().pop().or_else(|| {
            let mut memory = self.memory.borrow_mut();
            (memory.bytes() < self.bytes_max()).then(|| {
                memory.grow(POOLED_CAPACITY);
                Vec::with_capacity(POOLED_CAPACITY)
            })
        })
    }

    fn put_back(&self, mut buffer: Vec<u8>) {
        let mut memory = self.memory.borrow_mut();
        if memory.bytes() >= self.bytes_max() + POOLED_CAPACITY {
            return memory.shrink(POOLED_CAPACITY);
        }
        buffer.clear();
        buffer.shrink_to(POOLED_CAPACITY);
        self.idle.borrow_mut().push(buffer);
    }
}

/// The payload of one packet of a deferred event.
struct DeferredPart {
    /// Where it belongs in the buffer.
    at: usize,
    /// `None` for an event of the current binlog file.
    spill: Option<Rc<SpillReader>>,
    offset: u64,
    len: usize,
}

/// The packets that a client is yet to be sent. Adding to it does no I/O.
pub(super) struct PacketBuffer<'a> {
    pool: &'a SendBuffers,
    bytes: Vec<u8>,
    is_pooled: bool,
    /// TLS copies every byte anyway, so nothing is borrowed for it.
    is_encrypted: bool,
    /// Empty while anything is deferred, and between ranges, so that it keeps no batch alive.
    borrowed: BorrowedParts,
    /// The shared packets of the current range's batch.
    shared: Option<Rc<SharedPackets>>,
    deferred: Vec<DeferredPart>,
    sequence: u8,
    /// The total length of all events that were ever added.
    pub event_bytes: u64,
    /// The length and the sequence number at [`PacketBuffer::set_savepoint`], until a flush.
    savepoint: Option<(usize, u8)>,
}

impl<'a> PacketBuffer<'a> {
    pub(super) fn new(pool: &'a SendBuffers, sequence: u8, is_encrypted: bool) -> Self {
        Self {
            pool,
            bytes: Vec::new(),
            is_pooled: false,
            is_encrypted,
            borrowed: BorrowedParts::default(),
            shared: None,
            deferred: Vec::new(),
            sequence,
            event_bytes: 0,
            savepoint: None,
        }
    }

    /// Does not count deferred parts.
    #[inline]
    fn len(&self) -> usize {
        self.bytes.len() + self.borrowed.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it holds enough to be worth a system call.
    pub(super) fn fills_a_write(&self) -> bool {
        self.len() >= WRITE_LEN_MIN
    }

    /// The number of the next packet.
    pub(super) fn sequence(&self) -> u8 {
        self.sequence
    }

    /// Accounts for packets that were sent past it while it was empty. `sequence` follows them.
    pub(super) fn add_sent(&mut self, sequence: u8, event_bytes: u64) {
        debug_assert!(self.is_empty());
        (self.sequence, self.savepoint) = (sequence, None);
        self.event_bytes += event_bytes;
    }

    /// Allows the events of `batch` from `first` on to be added as shared packets.
    pub(super) fn begin_range(&mut self, batch: &Arc<Batch>, first: &BatchEntry) {
        if !self.is_encrypted {
            self.shared = self.pool.shared.borrow_mut().get(batch, first);
        }
    }

    /// Releases the range's batch. Returns true if that takes a flush, which must follow at once.
    #[must_use]
    pub(super) fn end_range(&mut self) -> bool {
        self.shared = None;
        let needs_flush = self.borrowed.len() > 0 && self.fills_a_write();
        if !needs_flush {
            self.borrowed.copy_into(&mut self.bytes);
        }
        needs_flush
    }

    /// Whether to flush before adding more. If it can, it switches to a pooled buffer instead.
    #[inline]
    pub(super) fn needs_flush(&mut self) -> bool {
        if self.len() < SMALL_WRITE_LEN {
            return !self.deferred.is_empty();
        }
        if !self.is_pooled {
            self.take_pooled_buffer();
        }
        !self.is_pooled || self.len() >= LARGE_WRITE_LEN || !self.deferred.is_empty()
    }

    #[inline]
    pub(super) fn set_savepoint(&mut self) {
        self.savepoint = Some((self.len(), self.sequence));
    }

    /// Removes what was added since the savepoint. Returns false if some of that has been sent.
    pub(super) fn roll_back(&mut self) -> bool {
        let Some((len, sequence)) = self.savepoint.take() else {
            return false;
        };
        self.borrowed.copy_into(&mut self.bytes);
        self.bytes.truncate(len);
        self.deferred.retain(|part| part.at <= len);
        self.sequence = sequence;
        true
    }

    /// Adds a packet that is not an event.
    pub(super) fn push_payload(&mut self, payload: &[u8]) {
        packet::put(&mut self.bytes, &mut self.sequence, payload);
    }

    #[inline]
    pub(super) fn push_event(&mut self, event: &[u8]) {
        self.event_bytes += event.len() as u64;
        if event.len() + 1 >= PAYLOAD_LEN_MAX {
            return self.push_payload(&[&[0], event].concat());
        }
        packet::put_event(&mut self.bytes, &mut self.sequence, event);
    }

    #[inline]
    pub(super) fn push_packets(&mut self, packets: EventPackets<'_>) {
        self.event_bytes += packets.put(&mut self.bytes, &mut self.sequence) as u64;
    }

    /// Adds an event of the current binlog file.
    #[inline]
    pub(super) fn push_stored(&mut self, batch: &Batch, entry: &BatchEntry) {
        match entry.len() {
            ..DEFERRED_LEN_MIN => self.push_small(batch, std::slice::from_ref(entry)),
            len => self.defer(None, batch.start_of(entry), len),
        }
    }

    /// Adds the event that a spill file holds.
    pub(super) fn push_spilled(&mut self, event: SpillReader) {
        let len = event.remaining();
        self.defer(Some(Rc::new(event)), 0, len);
    }

    /// Adds as many of the leading `entries` as fit, up to the first that is large or that needs
    /// special handling. Returns their number.
    pub(super) fn push_plain(&mut self, batch: &Batch, entries: &[BatchEntry]) -> usize {
        let limit = if self.is_pooled {
            LARGE_WRITE_LEN
        } else {
            SMALL_WRITE_LEN
        };
        let mut len = self.len();
        let fits = |entry: &&BatchEntry| {
            let has_room = len < limit;
            len += EVENT_HEAD_LEN + entry.len();
            has_room
                && entry.len() < DEFERRED_LEN_MIN
                && !matches!(entry.kind, EventType::ROTATE | EventType::ANNOTATE_ROWS)
        };
        let count = entries.iter().take_while(fits).count();
        self.push_small(batch, &entries[..count]);
        count
    }

    /// Adds consecutive events, none of which is long enough to be deferred.
    #[inline]
    pub(super) fn push_small(&mut self, batch: &Batch, entries: &[BatchEntry]) {
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else {
            return;
        };
        self.event_bytes += batch.end_of(last) - batch.start_of(first);
        let may_borrow = self.deferred.is_empty() && !self.is_encrypted;
        if let Some(shared) = self.shared.as_ref().filter(|_| may_borrow)
            && let Some(packets) = shared.find(batch, entries)
            && (self.borrowed).try_push_packets(self.bytes.len(), shared, packets, self.sequence)
        {
            self.sequence = self.sequence.wrapping_add(entries.len() as u8);
            return;
        }
        let (mut bytes, mut sequence) = (std::mem::take(&mut self.bytes), self.sequence);
        for entry in entries {
            let event = batch.event(entry).bytes();
            packet::put_event_head(&mut bytes, &mut sequence, event.len());
            match event.len() >= BORROWED_LEN_MIN && may_borrow {
                true => (self.borrowed).push_event(bytes.len(), batch.bytes().slice_ref(event)),
                false => bytes.extend_from_slice(event),
            }
        }
        (self.bytes, self.sequence) = (bytes, sequence);
    }

    /// Adds only the packet headers of an event of `left` bytes.
    fn defer(&mut self, spill: Option<Rc<SpillReader>>, mut offset: u64, mut left: usize) {
        self.borrowed.copy_into(&mut self.bytes);
        self.event_bytes += left as u64;
        // The byte that marks an event counts towards the first packet.
        let mut marker: &[u8] = &[0];
        loop {
            let packet_len = (marker.len() + left).min(PAYLOAD_LEN_MAX);
            (self.bytes).extend_from_slice(&packet::header(packet_len, &mut self.sequence));
            self.bytes.extend_from_slice(marker);
            let (at, len) = (self.bytes.len(), packet_len - marker.len());
            self.deferred.push(DeferredPart {
                at,
                spill: spill.clone(),
                offset,
                len,
            });
            if packet_len < PAYLOAD_LEN_MAX {
                return;
            }
            (marker, offset, left) = (&[], offset + len as u64, left - len);
        }
    }

    pub(super) fn take_pooled_buffer(&mut self) {
        if !self.is_pooled
            && let Some(mut pooled) = self.pool.take()
        {
            pooled.extend_from_slice(&self.bytes);
            (self.bytes, self.is_pooled) = (pooled, true);
        }
    }

    /// Returns the buffer to the pool, if it came from there. Call it only after a flush.
    pub(super) fn release_pooled_buffer(&mut self) {
        if std::mem::take(&mut self.is_pooled) {
            self.pool.put_back(std::mem::take(&mut self.bytes));
        }
    }

    /// Takes the output in place of a flush. Nothing may be deferred.
    #[cfg(test)]
    pub(super) fn take_output(&mut self) -> Vec<u8> {
        assert!(self.deferred.is_empty());
        self.savepoint = None;
        self.borrowed.copy_into(&mut self.bytes);
        self.bytes.drain(..).collect()
    }
}

impl Drop for PacketBuffer<'_> {
    fn drop(&mut self) {
        self.release_pooled_buffer();
    }
}
