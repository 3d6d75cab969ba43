//! What the row index has found for one client in its current batch.

use std::ops::{Range, RangeInclusive};

use binlog::batch::{Batch, BatchEntry};

use super::row_index::TableIndex;
use crate::filter::rows::KeyRanges;

/// The rows of the current batch that may pass one client's conditions.
#[derive(Default)]
pub(super) struct Candidates {
    /// For each table of the batch, whether `rows` covers it, once that was asked.
    tables: Vec<Option<bool>>,
    /// Where they are in the batch's bytes, ascending.
    rows: Vec<Range<u32>>,
}

impl Candidates {
    pub(super) fn begin_batch(&mut self, batch: &Batch) {
        self.tables.clear();
        self.tables.resize(batch.tables().len(), None);
        self.rows.clear();
    }

    /// Leaves them unsorted. `None` if the index has no rows, or rules out too few to pay.
    #[inline]
    pub(super) fn add(&mut self, index: &TableIndex, wanted: &KeyRanges) -> Option<()> {
        let (rows, known) = (index.rows.as_ref()?, self.rows.len());
        let overlaps = |it: &&RangeInclusive<i64>| {
            it.start() <= index.keys.end() && it.end() >= index.keys.start()
        };
        for keys in wanted.ranges.iter().filter(overlaps) {
            let from = &rows[rows.partition_point(|it| it.0 < *keys.start())..];
            let matching = from.iter().take_while(|it| it.0 <= *keys.end());
            self.rows.extend(matching.map(|it| it.1.clone()));
            if self.rows.len() - known > rows.len().div_ceil(2) {
                self.rows.truncate(known);
                return None;
            }
        }
        Some(())
    }

    pub(super) fn sort(&mut self) {
        self.rows.sort_unstable_by_key(|it| it.start);
        self.rows.dedup();
    }

    /// Whether the table is indexed, if that was asked.
    #[inline]
    pub(super) fn covers(&self, table: usize) -> Option<bool> {
        self.tables[table]
    }

    pub(super) fn set_covered(&mut self, table: usize, is_covered: bool) {
        self.tables[table] = Some(is_covered);
    }

    /// False if it is known that no row of the event passes.
    #[inline]
    pub(super) fn may_pass(&self, batch: &Batch, entry: &BatchEntry) -> bool {
        entry.table().and_then(|it| self.covers(it)) != Some(true)
            || !self.within(batch, entry, entry).is_empty()
    }

    /// The file offset of the first one at or after `offset`.
    pub(super) fn next(&self, batch: &Batch, offset: u64) -> Option<u64> {
        let offset_of = |it: &Range<u32>| batch.start() + u64::from(it.start);
        self.rows
            .get(self.rows.partition_point(|it| offset_of(it) < offset))
            .map(offset_of)
    }

    /// Those in the events from `first` to `last`, of the tables that it covers.
    #[inline]
    pub(super) fn within(
        &self,
        batch: &Batch,
        first: &BatchEntry,
        last: &BatchEntry,
    ) -> &[Range<u32>] {
        let is_before =
            |offset: u64| move |it: &Range<u32>| batch.start() + u64::from(it.start) < offset;
        let from = &self.rows[self.rows.partition_point(is_before(batch.start_of(first)))..];
        let is_inside = is_before(batch.end_of(last));
        &from[..from.iter().take_while(|it| is_inside(it)).count()]
    }
}
