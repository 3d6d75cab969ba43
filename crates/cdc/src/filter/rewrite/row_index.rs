//! An index of a batch's rows by one column, which the clients of a core with row conditions share.
//!
//! Each client then reads only the rows that may pass its condition. It is sent the same events as
//! without the index.

use std::cell::Cell;
use std::collections::VecDeque;
use std::iter::successors;
use std::ops::{Range, RangeInclusive};

use binlog::batch::{Batch, BatchEntry};
use binlog::event::EventType;
use binlog::rows::RowBlock;
use bytes::Bytes;
use foldhash::HashMap;

use super::candidates::Candidates;
use super::emptied::EmptiedTransactions;
use crate::filter::rows::{IndexColumn, KeyRanges, RowRules};
use crate::limits;
use crate::memory::{MEMORY, MemoryUse, Reservation};

const BYTES_MAX: usize = 16 << 20;
const BATCHES_MAX: usize = 64;
/// A longer batch holds a large event, which is not worth keeping alive.
const BATCH_LEN_MAX: usize = 1 << 20;
const UNSORTED_ROWS_KEPT: usize = 4096;
/// Beyond this many bytes of table maps, it forgets their ids.
const MAPS_LEN_MAX: usize = 512 << 10;

/// Stands for the bytes of a table map after its table id. It is never reused for others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct MapId(u64);

#[derive(Default)]
struct MapIds {
    ids: HashMap<Vec<u8>, MapId>,
    maps_len: usize,
    issued: u64,
}

impl MapIds {
    fn of(&mut self, map: &[u8]) -> MapId {
        if let Some(&id) = self.ids.get(map) {
            return id;
        }
        if self.maps_len > MAPS_LEN_MAX {
            (self.ids, self.maps_len) = Default::default();
        }
        self.maps_len += map.len();
        self.issued += 1;
        *self.ids.entry(map.to_vec()).or_insert(MapId(self.issued))
    }
}

/// The indexes of a core's latest batches. The oldest are dropped first.
pub struct RowIndexCache {
    batches: VecDeque<IndexedBatch>,
    /// Where the last search ended. A client asks about its batch many times in a row.
    latest: Cell<usize>,
    maps: MapIds,
    block: RowBlock,
    unsorted: Vec<KeyedRow>,
    memory: Reservation,
}

struct IndexedBatch {
    /// Its address identifies the batch, and is not reused while it is held.
    bytes: Bytes,
    events: EventsByTable,
    indexes: Vec<TableIndex>,
    emptied: Option<EmptiedTransactions>,
    memory_size: usize,
}

/// Links the table maps and rows events of each table of a batch.
struct EventsByTable {
    /// For each table, the index of its first event.
    first: Vec<u32>,
    /// For each event, that of the same table's next. The last has one beyond the batch.
    next: Vec<u32>,
}

impl EventsByTable {
    fn of(batch: &Batch) -> Self {
        let mut first = vec![u32::MAX; batch.tables().len()];
        let mut next = vec![u32::MAX; batch.entries().len()];
        for (index, entry) in batch.entries().iter().enumerate().rev() {
            if let Some(table) = entry.table() {
                next[index] = std::mem::replace(&mut first[table], index as u32);
            }
        }
        Self { first, next }
    }

    fn get<'a>(&'a self, batch: &'a Batch, table: usize) -> impl Iterator<Item = &'a BatchEntry> {
        let next = |&it: &u32| self.next.get(it as usize).copied();
        successors(self.first.get(table).copied(), next)
            .map_while(|it| batch.entries().get(it as usize))
    }
}

pub(super) struct TableIndex {
    table: usize,
    map: MapId,
    /// False if the table's first rows have their map in an earlier batch.
    starts_with_map: bool,
    column: IndexColumn,
    /// Each row with the key of each of its images, ascending. `None` if some event of the table has
    /// another map, or anything but full images.
    pub rows: Option<Box<[KeyedRow]>>,
    /// The least and the greatest key, which often save a search.
    pub keys: RangeInclusive<i64>,
}

/// A key, and where its row is in the batch's bytes.
type KeyedRow = (i64, Range<u32>);

impl Default for RowIndexCache {
    fn default() -> Self {
        Self {
            batches: VecDeque::new(),
            latest: Cell::new(0),
            maps: MapIds::default(),
            block: RowBlock::new(limits::get()),
            unsorted: Vec::new(),
            memory: MEMORY.reservation(MemoryUse::SharedPackets),
        }
    }
}

impl RowIndexCache {
    /// Adds the rows of the batch's `table` that may pass `rules`, which were compiled for `map`.
    /// `None` if the client must test every row.
    pub(super) fn look_up(
        &mut self,
        (batch, table): (&Batch, usize),
        (map, rules): (&[u8], &RowRules),
        candidates: &mut Candidates,
    ) -> Option<MapId> {
        let wanted = rules.key_ranges.as_ref()?;
        let (place, id, column) = (self.place_of(batch)?, self.maps.of(map), wanted.column);
        let indexed = &mut self.batches[place];
        let events = || indexed.events.get(batch, table);
        let is_wanted = |it: &TableIndex| (it.table, it.map, it.column) == (table, id, column);
        let found = (indexed.indexes.iter().position(is_wanted)).unwrap_or_else(|| {
            let buffers = (&mut self.block, &mut self.unsorted);
            let rows = index_rows(buffers, (batch, events()), (map, rules), column);
            self.block.close();
            self.unsorted.clear();
            self.unsorted.shrink_to(UNSORTED_ROWS_KEPT);
            let ends = rows.as_ref().and_then(|it| it.first().zip(it.last()));
            let bytes = size_of::<TableIndex>() + rows.as_deref().map_or(0, size_of_val);
            self.memory.grow(bytes);
            indexed.memory_size += bytes;
            let first = events().next();
            indexed.indexes.push(TableIndex {
                table,
                map: id,
                starts_with_map: first.is_some_and(|it| it.kind == EventType::TABLE_MAP),
                column,
                keys: ends.map_or(0..=0, |(first, last)| first.0..=last.0),
                rows,
            });
            indexed.indexes.len() - 1
        });
        candidates.add(&indexed.indexes[found], wanted)?;
        candidates.sort();
        Some(id)
    }

    /// Covers each table that has an index already, if `keys_of` knows the keys that pass under its
    /// map. `None` if the batch has no indexes.
    #[inline]
    pub(super) fn look_up_known<'k>(
        &self,
        batch: &Batch,
        mut keys_of: impl FnMut(MapId) -> Option<&'k KeyRanges>,
        candidates: &mut Candidates,
    ) -> Option<()> {
        for index in &self.batches[self.find(batch)?].indexes {
            if index.starts_with_map
                && candidates.covers(index.table).is_none()
                && let Some(wanted) = keys_of(index.map).filter(|it| it.column == index.column)
                && candidates.add(index, wanted).is_some()
            {
                candidates.set_covered(index.table, true);
            }
        }
        candidates.sort();
        Some(())
    }

    pub(super) fn emptied(&mut self, batch: &Batch) -> Option<&EmptiedTransactions> {
        let place = self.place_of(batch)?;
        let indexed = &mut self.batches[place];
        Some(indexed.emptied.get_or_insert_with(|| {
            let emptied = EmptiedTransactions::of(batch);
            self.memory.grow(emptied.memory_size());
            indexed.memory_size += emptied.memory_size();
            emptied
        }))
    }

    #[inline]
    fn find(&self, batch: &Batch) -> Option<usize> {
        let is_it = |it: &IndexedBatch| std::ptr::eq(&it.bytes[..], &batch.bytes()[..]);
        let latest = self.latest.get();
        if self.batches.get(latest).is_some_and(is_it) {
            return Some(latest);
        }
        (self.batches.iter().rposition(is_it)).inspect(|&it| self.latest.set(it))
    }

    fn place_of(&mut self, batch: &Batch) -> Option<usize> {
        if let Some(place) = self.find(batch) {
            return Some(place);
        }
        let bytes = Some(batch.bytes()).filter(|it| it.len() <= BATCH_LEN_MAX)?;
        let bytes_max = BYTES_MAX.min(MEMORY.bound(MemoryUse::SharedPackets, 0));
        while (self.memory.bytes() > bytes_max || self.batches.len() == BATCHES_MAX)
            && let Some(oldest) = self.batches.pop_front()
        {
            self.memory.shrink(oldest.memory_size);
        }
        let events = EventsByTable::of(batch);
        let memory_size = bytes.len() + size_of_val(&events.next[..]);
        self.memory.grow(memory_size);
        self.batches.push_back(IndexedBatch {
            bytes: bytes.clone(),
            events,
            indexes: Vec::new(),
            emptied: None,
            memory_size,
        });
        Some(self.batches.len() - 1)
    }
}

/// Leaves bad rows to the client's own pass, which reports them.
fn index_rows<'a>(
    (block, rows): (&mut RowBlock, &mut Vec<KeyedRow>),
    (batch, entries): (&Batch, impl Iterator<Item = &'a BatchEntry>),
    (map, rules): (&[u8], &RowRules),
    column: IndexColumn,
) -> Option<Box<[KeyedRow]>> {
    for entry in entries {
        let event = Some(batch.event(entry)).filter(|_| entry.is_plain_change())?;
        if entry.kind == EventType::TABLE_MAP {
            (event.body().get(batch.format().table_id_len()..)).filter(|it| *it == map)?;
            continue;
        }
        let width = rules.sizes.len();
        block
            .open(batch.bytes(), event, batch.format(), width)
            .ok()?;
        block.advance(&rules.sizes, usize::MAX).ok()?;
        let parts = Some(block.parts()).filter(|it| it.is_full && !block.has_more())?;
        let images = parts.present.len();
        for row in 0..block.row_count {
            let place = parts.bounds[row * images]..parts.bounds[(row + 1) * images];
            let (before, after) = block.row(row);
            let (old, new) = (column.key(before).ok()?, column.key(after).ok()?);
            let keys = old.into_iter().chain(new.filter(|_| new != old));
            rows.extend(keys.map(|key| (key, place.clone())));
        }
    }
    rows.sort_unstable_by_key(|it| it.0);
    Some(rows[..].into())
}
