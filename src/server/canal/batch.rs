//! Builds one batch of entries, within the memory budget.
//!
//! When stalled clients hold all of the budget, the others get smaller batches instead of waiting.
//! A single entry may still be too large for it. Such a batch needs the [`OverdraftPermit`], and is
//! then moved to a spill file.

use std::ops::Range;

use binlog::DecodeError;
use bytes::Bytes;
use cdc::change::format::canal_protobuf::CanalProtobuf;
use cdc::change::format::protobuf::Nested;
use cdc::change::{Change, ChangeBody, StreamError};
use cdc::memory::{MEMORY, MemoryUse, Reservation};
use cdc::protocol::canal::{self, BATCH_HEAD_LEN, ENTRY_FIELD};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::reply::BatchPacket;
use crate::status::Counts;
use crate::store::LARGE_LEN_MIN;

/// A batch ends with the entry that takes it over this length, whatever the client asks for.
const BATCH_LEN_MAX: usize = 16 << 20;
/// Clients read a packet's length as a signed number.
const PACKET_LEN_MAX: usize = i32::MAX as usize;
/// Batches reserve memory in steps of this size, and the first step is free.
const STEP_LEN: usize = 32 << 10;
/// Growing a buffer copies it, so a batch that is likely to fill preallocates up to this much.
const PREALLOCATED_LEN_MAX: usize = 2 << 20;
/// Fewer shared bytes cost less to copy than to send as a separate slice.
const BORROWED_LEN_MIN: usize = 64 << 10;
/// How far a batch may exceed its reservation without the permit.
const OVERDRAFT_MAX: usize = 2 * STEP_LEN;

static OVERDRAFT: Semaphore = Semaphore::const_new(1);

/// The right to hold an entry beyond the memory budget. The process has one, and its holder waits
/// only for the disk and for spill space.
pub(super) type OverdraftPermit = SemaphorePermit<'static>;

/// The entries of one reply to a get.
pub(super) struct BatchBuilder {
    /// Starts with room for the packet's header.
    buffer: Vec<u8>,
    /// Slices of shared chunks, each with the offset in the buffer where it belongs.
    borrowed: Vec<(usize, Bytes)>,
    /// The rest of those chunks, which the slices keep alive. The reservation covers it too.
    pinned_len: usize,
    /// How much to preallocate when the first entry is encoded.
    expected_len: usize,
    memory: Reservation,
    /// The bytes are those of the entries without their framing, as Canal counts them.
    pub counts: Counts<u64>,
    requested_len: usize,
    pub is_full: bool,
    /// Held only while a large entry is encoded, or once the batch is over budget and so full.
    permit: Option<OverdraftPermit>,
}

impl BatchBuilder {
    pub(super) fn new(kibibytes: i64, is_likely_to_fill: bool) -> Self {
        let requested = usize::try_from(kibibytes).unwrap_or(0).saturating_mul(1024);
        Self {
            buffer: vec![0; BATCH_HEAD_LEN],
            borrowed: Vec::new(),
            pinned_len: 0,
            expected_len: usize::from(is_likely_to_fill) * requested.min(PREALLOCATED_LEN_MAX),
            memory: MEMORY.reservation(MemoryUse::CanalBatches),
            counts: Counts::default(),
            requested_len: requested.min(BATCH_LEN_MAX),
            is_full: false,
            permit: None,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.counts.bytes == 0
    }

    /// How many more bytes of entries it can take without becoming full.
    pub(super) fn room(&self) -> usize {
        let len_max = self.requested_len.min(self.affordable_len());
        len_max.saturating_sub(self.counts.bytes as usize)
    }

    /// How many bytes of entries the budget could cover now.
    fn affordable_len(&self) -> usize {
        let reservable = self.memory.bytes() + self.memory.available();
        (reservable + STEP_LEN - 1).saturating_sub(self.pinned_len)
    }

    /// Reserves memory for `len` bytes of entries, as far as the budget allows. Returns whether
    /// that was enough.
    #[inline]
    fn reserve(&mut self, len: usize) -> bool {
        let needed = (len + self.pinned_len) / STEP_LEN * STEP_LEN;
        if let Some(missing @ 1..) = needed.checked_sub(self.memory.bytes()) {
            self.memory.grow(missing.min(self.memory.available()));
        }
        self.memory.bytes() >= needed
    }

    /// What was encoded or copied since the buffer had `offset` bytes.
    #[inline]
    pub(super) fn since(&self, offset: usize) -> &[u8] {
        &self.buffer[offset..]
    }

    /// As [`BatchBuilder::add`], for a `part` of a chunk that is already encoded.
    pub(super) fn add_shared(
        &mut self,
        chunk: &Bytes,
        part: Range<usize>,
        counts: Counts<u64>,
    ) -> bool {
        let (start, len) = (self.buffer.len(), self.counts.bytes as usize + chunk.len());
        // The whole chunk is reserved first, since a borrowed slice cannot be discarded again.
        if part.len() >= BORROWED_LEN_MIN && len <= self.affordable_len() && self.reserve(len) {
            self.pinned_len += chunk.len() - part.len();
            self.borrowed.push((start, chunk.slice(part)));
        } else {
            self.buffer.extend_from_slice(&chunk[part]);
        }
        self.commit(start, counts)
    }

    /// Adds the whole change, or nothing. Returns false if it must be added again after
    /// [`BatchBuilder::wait_for_permit`].
    #[inline]
    pub(super) fn add(
        &mut self,
        encoder: &mut CanalProtobuf,
        change: &Change<'_>,
    ) -> Result<bool, StreamError> {
        if self.expected_len > 0 {
            self.preallocate();
        }
        let start = self.buffer.len();
        let encoded = encode(encoder, change, &mut self.buffer);
        self.commit_encoded(start, encoded)
    }

    #[cold]
    fn preallocate(&mut self) {
        let expected_len = std::mem::take(&mut self.expected_len);
        self.reserve(expected_len);
        let used = self.counts.bytes as usize + self.pinned_len;
        (self.buffer).reserve_exact(with_slack(self.memory.bytes().saturating_sub(used)));
    }

    /// Takes the buffer, to [`encode`] a large change into it. `None` until this has the permit.
    pub(super) fn take_buffer(&mut self) -> Option<Vec<u8>> {
        (self.try_acquire_permit()).then(|| std::mem::take(&mut self.buffer))
    }

    /// As [`BatchBuilder::add`], for what was encoded into the taken buffer from `start` on.
    pub(super) fn return_buffer(
        &mut self,
        buffer: Vec<u8>,
        start: usize,
        encoded: Result<u64, StreamError>,
    ) -> Result<bool, StreamError> {
        self.buffer = buffer;
        self.commit_encoded(start, encoded)
    }

    #[inline]
    fn commit_encoded(
        &mut self,
        start: usize,
        encoded: Result<u64, StreamError>,
    ) -> Result<bool, StreamError> {
        let counts = Counts {
            bytes: encoded.inspect_err(|_| self.discard(start))?,
            ..Counts::default()
        };
        Ok(self.commit(start, counts))
    }

    /// Keeps what was added from `start` on, unless that needs the permit and another batch has it.
    #[inline]
    fn commit(&mut self, start: usize, counts: Counts<u64>) -> bool {
        let len = (self.counts.bytes + counts.bytes) as usize;
        let is_reserved = self.reserve(len);
        if len + self.pinned_len <= self.memory.bytes() + OVERDRAFT_MAX {
            self.permit = None;
        } else if !self.try_acquire_permit() {
            self.discard(start);
            return false;
        }
        self.counts += counts;
        self.is_full = !is_reserved || len > self.requested_len;
        true
    }

    #[cold]
    fn discard(&mut self, start: usize) {
        self.buffer.truncate(start);
        self.buffer.shrink_to_fit();
        self.permit = None;
    }

    fn try_acquire_permit(&mut self) -> bool {
        self.permit = self.permit.take().or_else(|| OVERDRAFT.try_acquire().ok());
        self.permit.is_some()
    }

    pub(super) async fn wait_for_permit(&mut self) {
        self.permit = OVERDRAFT.acquire().await.ok();
    }

    /// If it returns the permit, the packet must be spilled.
    pub(super) fn finish(self, id: i64) -> (BatchPacket, Option<OverdraftPermit>) {
        let (mut buffer, borrowed, memory) = (self.buffer, self.borrowed, self.memory);
        // Growing may have doubled the capacity, and the reservation does not cover that.
        if buffer.capacity() > with_slack(memory.bytes()) + OVERDRAFT_MAX {
            buffer.shrink_to_fit();
        }
        let borrowed_len = borrowed.iter().map(|(_, part)| part.len()).sum();
        let mut from = canal::frame_batch(id, &mut buffer, borrowed_len);
        let (buffer, mut pieces) = (Bytes::from(buffer), Vec::new());
        for (at, part) in borrowed {
            pieces.extend([buffer.slice(from..at), part]);
            from = at;
        }
        pieces.push(buffer.slice(from..));
        (BatchPacket { pieces, memory }, self.permit)
    }
}

/// Whether the change's entry takes too long to encode on a core.
#[inline]
pub(super) fn is_large(change: &Change<'_>) -> bool {
    // An event's own length says nothing if it is compressed.
    LARGE_LEN_MIN
        <= match change.body {
            ChangeBody::Rows(rows) => rows.logged().event_len,
            ChangeBody::Statement(statement) => statement.sql.len(),
            ChangeBody::Begin | ChangeBody::Commit(_) | ChangeBody::Snapshot(_) => 0,
        }
}

/// Appends the change's entry, and returns its length without the framing.
#[inline]
pub(super) fn encode(
    encoder: &mut CanalProtobuf,
    change: &Change<'_>,
    out: &mut Vec<u8>,
) -> Result<u64, StreamError> {
    let rows = match change.body {
        ChangeBody::Rows(rows) => rows.count(),
        _ => 0,
    };
    let entry = Nested::open(out, ENTRY_FIELD, encoder.expected_len(change, rows));
    let contents = out.len();
    (encoder.write(change, 0..rows, out)).map_err(|cause| change.unwritable(cause))?;
    if out.len() > PACKET_LEN_MAX {
        return Err(change.unwritable(DecodeError::Invalid("its entry is larger than 2 GiB")));
    }
    let len = (out.len() - contents) as u64;
    entry.close(out);
    Ok(len)
}

/// Room for `len` bytes of entries with their framing, and for the entry that ends the batch.
fn with_slack(len: usize) -> usize {
    len + len / 32 + OVERDRAFT_MAX
}
