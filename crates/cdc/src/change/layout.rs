//! How one version of a table is decoded, and which of its columns are delivered.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use binlog::DecodeError;
use binlog::charset::Charset;
use binlog::columns::{DeclaredType, MappedColumns};
use binlog::rows::{Cell, CellSize, RowImage};
use binlog::table::TableName;
use binlog::value::temporal::{FRACTION_DIGITS_MAX, TemporalEncoding};
use binlog::value::{ColumnCodec, Value, json, little_endian};
use foldhash::HashMap;

use super::rules::Booleans;
use crate::filter::rows::RowRules;
use crate::limits;
use crate::memory::{MEMORY, MemoryUse, Reservation};
use crate::schema::table::{ColumnSchema, DataType, Presence, TableSchema, TypeKind};
use crate::sql::definition::PeriodEdge;

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// A table map combined with its schema and a subscription's column rules.
#[derive(Debug)]
pub struct TableLayout {
    /// Unique in the process. [`LayoutCache`] uses it as its key.
    pub id: u64,
    /// The schema with all its columns, including those that must not be delivered.
    pub table: Arc<TableSchema>,
    /// The columns to deliver, in the table's order.
    pub fields: Vec<LayoutColumn>,
    /// The primary key in its own order. Empty if there is none or a part of it is excluded.
    pub key: Vec<LayoutColumn>,
    pub booleans: Booleans,
    pub(crate) cell_sizes: Vec<CellSize>,
    /// Set if its rows must be rewritten first.
    pub(crate) row_rules: Option<RowRules>,
    /// In a system-versioned table, the column that distinguishes history from current rows.
    row_end: Option<LayoutColumn>,
}

/// A column to deliver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LayoutColumn {
    /// The index in the table's columns and in a row's cells.
    pub index: usize,
    pub codec: ColumnCodec,
    pub is_key: bool,
}

impl TableLayout {
    /// `table` has one column for each of `map`'s, and `is_delivered` takes their indexes.
    pub(super) fn new(
        table: Arc<TableSchema>,
        map: &MappedColumns,
        is_delivered: impl Fn(usize) -> bool,
        booleans: Booleans,
    ) -> Result<Self, DecodeError> {
        let (mut fields, mut extents, mut row_end) = (Vec::new(), Vec::new(), None);
        for (index, (column, (size, codec))) in table
            .columns
            .iter()
            .zip(encodings(&table, map)?)
            .enumerate()
        {
            let is_key = table.primary_key.contains(&index);
            let field = LayoutColumn {
                index,
                codec,
                is_key,
            };
            extents.push(size);
            if column.presence == Presence::Period || column.period == Some(PeriodEdge::End) {
                row_end = Some(field);
            }
            if column.presence != Presence::Internal && is_delivered(index) {
                fields.push(field);
            }
        }
        let part = |&index| fields.iter().find(|field| field.index == index).copied();
        let key: Option<_> = table.primary_key.iter().map(part).collect();
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            key: key.unwrap_or_default(),
            table,
            fields,
            booleans,
            cell_sizes: extents,
            row_rules: None,
            row_end,
        })
    }

    /// A base for [`TableLayout::extended`].
    pub fn without_columns(name: &TableName) -> Self {
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            table: Arc::new(TableSchema::new(name.clone())),
            fields: Vec::new(),
            key: Vec::new(),
            booleans: Booleans::Declared,
            cell_sizes: Vec::new(),
            row_rules: None,
            row_end: None,
        }
    }

    /// With more columns after its own, for [`Rows::extended`](super::Rows::extended).
    pub fn extended(&self, added: impl Iterator<Item = (ColumnSchema, ColumnCodec)>) -> Self {
        let (mut table, mut fields) = (TableSchema::clone(&self.table), self.fields.clone());
        for (column, codec) in added {
            let (index, is_key) = (table.columns.len(), false);
            fields.push(LayoutColumn {
                index,
                codec,
                is_key,
            });
            table.columns.push(column);
        }
        Self {
            fields,
            key: self.key.clone(),
            table: Arc::new(table),
            booleans: self.booleans,
            ..Self::without_columns(&self.table.name)
        }
    }

    pub fn column(&self, field: &LayoutColumn) -> &ColumnSchema {
        &self.table.columns[field.index]
    }

    pub fn is_masked(&self, field: &LayoutColumn) -> bool {
        self.row_rules
            .as_ref()
            .is_some_and(|it| it.masked.contains(&field.index))
    }

    #[inline]
    pub(super) fn is_versioned(&self) -> bool {
        self.row_end.is_some()
    }

    /// Whether the image is of a row that a plain SELECT no longer shows.
    pub(super) fn is_history(&self, image: RowImage<'_>) -> bool {
        let Some((field, Cell::Bytes(bytes))) = self.row_end.map(|it| (it, image.cell(it.index)))
        else {
            return false;
        };
        match field.codec.decode(bytes) {
            // A current row ends at the last instant, which MariaDB 11.5 moved from 2038 to 2106.
            Ok(Value::Timestamp(end)) => end.seconds | 1 << 31 != u32::MAX,
            Ok(Value::UInt(end)) => end != u64::MAX,
            _ => false,
        }
    }
}

impl LayoutColumn {
    /// The value after the change. A partial image may log it on one side only.
    #[inline(always)]
    pub fn latest<'a>(&self, before: RowImage<'a>, after: RowImage<'a>) -> Cell<'a> {
        match after.cell(self.index) {
            Cell::Absent => before.cell(self.index),
            cell => cell,
        }
    }

    /// Whether an update is known to keep the value.
    #[inline(always)]
    pub fn keeps(&self, before: Cell<'_>, after: Cell<'_>) -> bool {
        match (before, after) {
            (Cell::Bytes(before), Cell::Bytes(after)) => match self.codec {
                ColumnCodec::Json => json::same_document(before, after, limits::get()),
                // Avoids a call to `memcmp`.
                _ if before.len() <= 8 => {
                    before.len() == after.len() && little_endian(before) == little_endian(after)
                }
                _ => before.first_chunk::<8>() == after.first_chunk() && before == after,
            },
            (Cell::Null, Cell::Null) | (_, Cell::Absent) => true,
            _ => false,
        }
    }
}

/// How to split and decode each column.
pub(super) fn encodings(
    table: &TableSchema,
    map: &MappedColumns,
) -> Result<Vec<(CellSize, ColumnCodec)>, DecodeError> {
    let columns = table.columns.iter().zip(&map.columns);
    (columns.map(|(column, mapped)| {
        mapped
            .column_type
            .encoding(declared(&column.data_type, map.mariadb))
    }))
    .collect()
}

/// What the schema adds to a table map's description of a column.
pub(crate) fn declared(ty: &DataType, mariadb: bool) -> DeclaredType {
    DeclaredType {
        is_unsigned: ty.unsigned,
        old_temporal: match ty.length {
            Some(digits @ 1..) if mariadb => {
                TemporalEncoding::MariaDb53(digits.min(FRACTION_DIGITS_MAX.into()) as u8)
            }
            _ => TemporalEncoding::Old,
        },
        string: match (ty.kind, ty.charset) {
            (TypeKind::Uuid, _) => ColumnCodec::Uuid,
            (TypeKind::Inet4, _) => ColumnCodec::Inet4,
            (TypeKind::Inet6, _) => ColumnCodec::Inet6,
            (kind, None) if kind.has_charset() => ColumnCodec::TextOrBytes,
            (_, None | Some(Charset::Binary)) => ColumnCodec::Bytes { padded_len: 0 },
            (_, Some(charset)) => ColumnCodec::Text(charset),
        },
    }
}

/// What a consumer has derived from each [`TableLayout`]. It empties itself when it has taken more
/// than its share of the memory budget.
pub struct LayoutCache<T> {
    entries: Vec<(u64, T)>,
    by_id: HashMap<u64, u32>,
    /// By the low bits of a layout's id, the index that it last led to. This saves hashing.
    hints: [u32; HINTS],
    reservation: Reservation,
}

const HINTS: usize = 64;

impl<T> Default for LayoutCache<T> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            by_id: HashMap::default(),
            hints: [0; HINTS],
            reservation: MEMORY.reservation(MemoryUse::TableCaches),
        }
    }
}

impl<T> LayoutCache<T> {
    #[inline(always)]
    fn hinted(&self, layout: &TableLayout) -> Option<usize> {
        let index = self.hints[layout.id as usize % HINTS] as usize;
        (self.entries.get(index)?.0 == layout.id).then_some(index)
    }

    #[inline]
    pub fn get(&self, layout: &TableLayout) -> Option<&T> {
        let hashed = || self.by_id.get(&layout.id).map(|it| *it as usize);
        Some(&self.entries[self.hinted(layout).or_else(hashed)?].1)
    }

    /// For values that are built asynchronously or may fail. Keeps a value that is already there.
    pub fn insert(&mut self, layout: &TableLayout, value: T) -> &mut T {
        self.get_or_insert_with(layout, || value)
    }

    #[inline(always)]
    pub fn get_or_insert_with(
        &mut self,
        layout: &TableLayout,
        build: impl FnOnce() -> T,
    ) -> &mut T {
        let index = match self.hinted(layout) {
            Some(index) => index,
            None => self.find_or_insert(layout, build),
        };
        &mut self.entries[index].1
    }

    #[inline(never)]
    fn find_or_insert(&mut self, layout: &TableLayout, build: impl FnOnce() -> T) -> usize {
        /// An estimate for each column. A table costs as much as a few more.
        const COLUMN_BYTES: usize = 320;
        if self.reservation.is_over_budget() {
            self.clear();
        }
        let index = *self.by_id.entry(layout.id).or_insert_with(|| {
            (self.reservation).grow((layout.fields.len() + 4) * COLUMN_BYTES);
            self.entries.push((layout.id, build()));
            self.entries.len() as u32 - 1
        });
        self.hints[layout.id as usize % HINTS] = index;
        index as usize
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|(_, value)| value)
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}
