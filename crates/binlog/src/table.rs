//! Table names, and the headers of table maps and rows events.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::DecodeError;
use super::event::Event;
use super::reader::ByteReader;

/// The rows-event flag on a statement's last event.
pub const STATEMENT_END: u16 = 1;

/// A table's qualified name, in the case that the server logged.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    /// The database, which MySQL also calls the schema.
    pub database: String,
    /// The table's own name.
    pub table: String,
}

/// Formats a table's name as `database.table`.
pub fn full_name(name: &TableName) -> String {
    format!("{}.{}", name.database, name.table)
}

/// The start of a TABLE_MAP event. [`MappedColumns`](crate::columns::MappedColumns) reads the rest.
#[derive(Debug, Clone, Copy)]
pub struct TableMap<'a> {
    /// The id by which the statement's rows events refer to the table.
    pub table_id: u64,
    /// Both names with their lengths and terminators. It can serve as a key without being copied.
    pub names: &'a [u8],
    database: &'a [u8],
    table: &'a [u8],
}

impl<'a> TableMap<'a> {
    /// Reads a TABLE_MAP event. The file's format gives `table_id_len`.
    #[inline]
    pub fn parse(event: Event<'a>, table_id_len: usize) -> Result<Self, DecodeError> {
        let mut body = ByteReader::new(event.body());
        let (table_id, _flags) = table_id_and_flags(&mut body, table_id_len)?;
        let from_names = body.rest();
        let database = body.short_bytes()?;
        body.take(1)?;
        let table = body.short_bytes()?;
        body.take(1)?;
        let names = &from_names[..from_names.len() - body.rest().len()];
        Ok(Self {
            table_id,
            names,
            database,
            table,
        })
    }

    /// Copies the names.
    pub fn name(&self) -> TableName {
        TableName {
            database: String::from_utf8_lossy(self.database).into_owned(),
            table: String::from_utf8_lossy(self.table).into_owned(),
        }
    }
}

/// The start of a rows event.
#[derive(Debug, Clone, Copy)]
pub struct RowsHeader {
    /// The id in the table's [`TableMap`].
    pub table_id: u64,
    /// The flags in the event's post-header.
    pub flags: u16,
}

impl RowsHeader {
    /// Reads a rows event. The file's format gives `table_id_len`.
    #[inline]
    pub fn parse(event: Event<'_>, table_id_len: usize) -> Result<Self, DecodeError> {
        let (table_id, flags) =
            table_id_and_flags(&mut ByteReader::new(event.body()), table_id_len)?;
        Ok(Self { table_id, flags })
    }

    /// Whether it is the last rows event of its statement.
    #[inline]
    pub fn ends_statement(&self) -> bool {
        self.flags & STATEMENT_END != 0
    }

    /// Whether the event has no rows and only ends a statement. Its id is all ones, in a width
    /// that depends on the server's version.
    pub fn is_placeholder(&self) -> bool {
        matches!(self.table_id, 0xff_ffff | 0xffff_ffff | 0xffff_ffff_ffff)
    }
}

#[inline]
fn table_id_and_flags(
    body: &mut ByteReader<'_>,
    table_id_len: usize,
) -> Result<(u64, u16), DecodeError> {
    if table_id_len == 4 {
        return Ok((body.u32()?.into(), body.u16()?));
    }
    let both = body.u64()?;
    Ok((both & 0xffff_ffff_ffff, (both >> 48) as u16))
}

/// Stores a value for each distinct table map, under a key that is cut from the map's bytes.
///
/// A server maps the same table under the same id again and again, so a lookup first tries the entry
/// that the id last led to, and hashes the key only if that is another.
#[derive(Debug)]
pub struct TableMapCache<T> {
    entries: Vec<(Arc<[u8]>, T)>,
    by_key: foldhash::HashMap<Arc<[u8]>, u32>,
    /// By the low bits of a table id, the index that it last led to.
    by_id: Vec<u32>,
}

impl<T> Default for TableMapCache<T> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            by_key: foldhash::HashMap::default(),
            by_id: Vec::new(),
        }
    }
}

impl<T> TableMapCache<T> {
    const ID_SLOTS: usize = 256;

    /// The index of the entry for `key`, if there is one.
    #[inline(always)]
    pub fn find(&mut self, table_id: u64, key: &[u8]) -> Option<usize> {
        let hint = self.by_id.get_mut(table_id as usize % Self::ID_SLOTS)?;
        if !bytes_eq(&self.entries[*hint as usize].0, key) {
            *hint = *self.by_key.get(key)?;
        }
        Some(*hint as usize)
    }

    /// Adds an entry for a key that [`find`](Self::find) did not find, and returns its index.
    #[cold]
    pub fn insert(&mut self, key: &[u8], value: T) -> usize {
        let (key, index) = (Arc::<[u8]>::from(key), self.entries.len());
        self.by_id.resize(Self::ID_SLOTS, 0);
        self.by_key.insert(Arc::clone(&key), index as u32);
        self.entries.push((key, value));
        index
    }

    /// The key of the entry at `index`.
    #[inline]
    pub fn key(&self, index: usize) -> &[u8] {
        &self.entries[index].0
    }

    /// The values, oldest first.
    pub fn values(&self) -> impl ExactSizeIterator<Item = &T> + DoubleEndedIterator {
        self.entries.iter().map(|(_, value)| value)
    }
}

impl<T> std::ops::Index<usize> for TableMapCache<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.entries[index].1
    }
}

impl<T> std::ops::IndexMut<usize> for TableMapCache<T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.entries[index].1
    }
}

/// `left == right`. Most names are short enough to compare by their ends, without a call to `memcmp`.
#[inline(always)]
pub(crate) fn bytes_eq(left: &[u8], right: &[u8]) -> bool {
    #[inline(always)]
    fn by_ends<const N: usize>(left: &[u8], right: &[u8]) -> bool {
        (left.first_chunk::<N>() == right.first_chunk())
            & (left.last_chunk::<N>() == right.last_chunk())
    }
    match left.len() {
        len if len != right.len() => false,
        4..8 => by_ends::<4>(left, right),
        8..16 => by_ends::<8>(left, right),
        16..=32 => by_ends::<16>(left, right),
        33..=64 => by_ends::<32>(left, right),
        _ => left == right,
    }
}
