//! Rows events that one client of a core has split into cells, for the others with row conditions.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use binlog::DecodeError;
use binlog::batch::{Batch, BatchEntry};
use binlog::rows::{CellSize, RowBlock};
use bytes::Bytes;
use foldhash::HashMap;

use crate::limits;
use crate::memory::{MEMORY, MemoryUse, Reservation};

/// A shorter event is split faster than it is found, and a longer one may take several blocks.
const EVENT_LENS: std::ops::Range<usize> = 1 << 10..16 << 10;
const BYTES_MAX: usize = 8 << 20;
/// For each cell, allowing for a vector's spare capacity.
const CELL_BYTES: usize = 12;

/// The oldest events are dropped first.
pub struct SplitCache {
    /// By the event's address, which is not reused while its batch is held.
    events: HashMap<usize, SplitEvent>,
    /// Each address, and the bytes that it accounts for.
    order: VecDeque<(usize, usize)>,
    last_batch: usize,
    memory: Reservation,
}

struct SplitEvent {
    _batch: Bytes,
    sizes: Vec<CellSize>,
    block: RowBlock,
}

impl Default for SplitCache {
    fn default() -> Self {
        Self {
            events: HashMap::default(),
            order: VecDeque::new(),
            last_batch: 0,
            memory: MEMORY.reservation(MemoryUse::SharedPackets),
        }
    }
}

impl SplitCache {
    /// All the event's rows, unless the caller must split them itself.
    pub(super) fn rows(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        sizes: &[CellSize],
    ) -> Result<Option<&RowBlock>, DecodeError> {
        if !EVENT_LENS.contains(&entry.len()) {
            return Ok(None);
        }
        let mut spare = None;
        while self.memory.bytes() > BYTES_MAX.min(MEMORY.bound(MemoryUse::SharedPackets, 0))
            && let Some((address, bytes)) = self.order.pop_front()
        {
            spare = self.events.remove(&address);
            self.memory.shrink(bytes);
        }
        let event = batch.event(entry);
        let address = event.bytes().as_ptr().addr();
        let split = match self.events.entry(address) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let mut block = spare.map_or_else(|| RowBlock::new(limits::get()), |it| it.block);
                block.open(batch.bytes(), event, batch.format(), sizes.len())?;
                block.advance(sizes, usize::MAX)?;
                let (parts, start) = (block.parts(), batch.bytes().as_ptr().addr());
                let is_new_batch = std::mem::replace(&mut self.last_batch, start) != start;
                let bytes = parts.event_len
                    + parts.bounds.len() * sizes.len() * CELL_BYTES
                    + if is_new_batch { batch.bytes().len() } else { 0 };
                self.memory.grow(bytes);
                self.order.push_back((address, bytes));
                place.insert(SplitEvent {
                    _batch: batch.bytes().clone(),
                    sizes: sizes.to_vec(),
                    block,
                })
            }
        };
        Ok(Some(&split.block).filter(|it| split.sizes == sizes && !it.has_more()))
    }
}
