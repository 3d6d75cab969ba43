//! Turns the rows of a SELECT into binlog events, so that they are decoded like any others.

use std::collections::BTreeSet;
use std::sync::Arc;

use binlog::build::EventHeader;
use binlog::columns::ColumnType;
use binlog::event::{EventType, HEADER_LEN, LENGTH_AT};
use binlog::format::FormatDescription;
use binlog::reader::{ByteReader, put_packed};
use binlog::rows::{CellSize, NO_FOREIGN_KEY_CHECKS};
use binlog::table::STATEMENT_END;
use binlog::value::{ColumnCodec, little_endian};

use super::key::{self, Key};
use super::{cell, json};
use crate::change::Rows;
use crate::change::layout::declared;
use crate::change::rules::ChangeRules;
use crate::protocol::mysql::reply::next_value;
use crate::schema::baseline::quoted;
use crate::schema::table::{Presence, TableSchema, TypeKind};
use crate::schema::{FutureSchema, storage_of};

/// A rows event ends with the row that takes it past this length.
const EVENT_LEN: usize = 16 << 10;
/// The index of a chunk's first rows event, which follows BEGIN and the table map.
pub(crate) const FIRST_ROWS_EVENT: u64 = 2;
const TABLE_ID: u64 = 1;
/// How many JSON paths a SELECT may ask the type of.
const JSON_PATHS_MAX: usize = 512;

/// A JSON column's index, and a path in its documents.
pub type JsonPath = (usize, String);

/// How one version of a table is selected and encoded.
#[derive(Debug, Clone)]
pub struct ChunkLayout {
    pub table: Arc<TableSchema>,
    pub(super) columns: Vec<(CellSize, ColumnCodec)>,
    /// The indexes of the key's columns. Empty if the table is copied without a key.
    pub key: Vec<usize>,
    /// What precedes each column's name in a SELECT.
    pub(super) qualifier: String,
    /// The indexes of the columns that are selected as NULL.
    pub(super) skipped: Vec<usize>,
    /// The paths whose JSON_TYPE is selected after the columns. Sorted.
    json_paths: Vec<JsonPath>,
    marks_whole_doubles: bool,
    /// The body of the TABLE_MAP event, after the table id.
    map: Vec<u8>,
    table_id_len: usize,
    is_mariadb: bool,
}

/// Row images, one after the other.
#[derive(Debug, Default)]
pub struct RowBuffer {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// The paths at which a JSON value's type was guessed. See [`ChunkLayout::select_json_types`].
    pub guessed_json_paths: BTreeSet<JsonPath>,
}

/// The columns by which a consumer can identify the table's rows. Empty if there are none.
pub fn key_columns(table: &TableSchema, rules: &ChangeRules, later: &FutureSchema) -> Vec<usize> {
    let column_rules = rules.columns.of(table, later);
    let mut key = match table.primary_key.is_empty() {
        true => table.unique_key().unwrap_or_default(),
        false => table.primary_key.clone(),
    };
    // All current rows of a system-versioned table have the same end.
    key.retain(|&it| {
        table.columns[it].period.is_none() && table.columns[it].presence != Presence::Period
    });
    match key
        .iter()
        .all(|&it| column_rules.passes(&table.columns[it]))
    {
        true => key,
        false => Vec::new(),
    }
}

impl ChunkLayout {
    /// `format` is that of the source's binlog.
    pub fn new(table: Arc<TableSchema>, format: &FormatDescription) -> Result<Self, String> {
        let is_mariadb = format.version.is_mariadb();
        let (mut columns, mut codes, mut metadata) = (Vec::new(), Vec::new(), Vec::new());
        let mut nullable = vec![0; table.columns.len().div_ceil(8)];
        for (index, column) in table.columns.iter().enumerate() {
            let ty = &column.data_type;
            let storage = match (ty.kind, ty.length) {
                (TypeKind::Vector, Some(length)) if is_mariadb => Some(ColumnType::Varchar {
                    max_bytes: (length * 4) as u16,
                }),
                (kind, _) if kind.has_charset() && ty.charset.is_none() => None,
                _ => storage_of(ty),
            };
            let unknown = || format!("the character set of `{}` is not known", column.name);
            let storage = storage.ok_or_else(unknown)?;
            columns
                .push((storage.encoding(declared(ty, is_mariadb))).map_err(|it| it.to_string())?);
            codes.push(storage.write(&mut metadata));
            nullable[index / 8] |= u8::from(column.nullable) << (index % 8);
        }
        let mut map = vec![0, 0];
        for name in [&table.name.database, &table.name.table] {
            map.push(name.len() as u8);
            map.extend(name.bytes().chain([0]));
        }
        for part in [codes, metadata] {
            put_packed(&mut map, part.len() as u64);
            map.extend(part);
        }
        map.extend(nullable);
        Ok(Self {
            table,
            columns,
            key: Vec::new(),
            qualifier: String::new(),
            skipped: Vec::new(),
            json_paths: Vec::new(),
            marks_whole_doubles: format.version.number >= 80_000,
            map,
            table_id_len: format.table_id_len(),
            is_mariadb,
        })
    }

    pub fn is_mariadb(&self) -> bool {
        self.is_mariadb
    }

    /// The expression for each of the table's columns.
    pub fn expressions(&self) -> impl Iterator<Item = String> {
        (0..self.columns.len()).map(|index| self.expression(index))
    }

    fn expression(&self, index: usize) -> String {
        let column = self.qualifier.clone() + &quoted(&self.table.columns[index].name);
        match self.skipped.contains(&index) {
            true => "NULL".into(),
            false => cell::select_expression(self.columns[index].1, &column),
        }
    }

    /// What to select for [`RowBuffer::push`].
    pub fn select_list(&self) -> String {
        let types = self.json_paths.iter().map(|(index, path)| {
            let (column, path) = (self.expression(*index), hex::encode(path));
            format!("JSON_TYPE(JSON_EXTRACT({column},_utf8mb4 X'{path}'))")
        });
        Vec::from_iter(self.expressions().chain(types)).join(",")
    }

    /// The number of values in [`ChunkLayout::select_list`].
    pub(super) fn select_len(&self) -> usize {
        self.columns.len() + self.json_paths.len()
    }

    /// What to select for [`ChunkLayout::read_key`].
    pub fn key_list(&self) -> String {
        Vec::from_iter(self.key.iter().map(|&index| self.expression(index))).join(",")
    }

    /// Makes later SELECTs ask for the types at `paths`. False if there is no room for any more.
    pub fn select_json_types(&mut self, paths: &BTreeSet<JsonPath>) -> bool {
        let room = JSON_PATHS_MAX - self.json_paths.len();
        self.json_paths.extend(paths.iter().take(room).cloned());
        self.json_paths.sort();
        room > 0
    }

    /// `result` is a row of [`ChunkLayout::key_list`] in the text protocol.
    pub fn read_key(&self, result: &[u8]) -> Result<Key, String> {
        let mut reader = ByteReader::new(result);
        let part = |&index: &usize| {
            let (text, mut cell) = (reader.packed_bytes().ok()?, Vec::new());
            self.put_value(&mut cell, index, text)?;
            key::literal(self.columns[index].1.decode(&cell).ok()?).ok()
        };
        let key: Option<_> = self.key.iter().map(part).collect();
        key.ok_or_else(|| "the server has sent a key that does not fit its columns".into())
    }

    /// Appends the value without its length. A JSON value is not handled here.
    #[inline]
    pub(super) fn put_value(&self, out: &mut Vec<u8>, index: usize, text: &[u8]) -> Option<()> {
        // Servers log a fixed-length binary value without its trailing zeros.
        let trimmed = |bytes: &[u8]| bytes.iter().rposition(|it| *it != 0).map_or(0, |it| it + 1);
        match self.columns[index] {
            (CellSize::Fixed(len), codec) => cell::put_fixed(out, codec, len, text)?,
            (_, codec @ (ColumnCodec::Uuid | ColumnCodec::Inet4 | ColumnCodec::Inet6)) => {
                let bytes = cell::address(codec, text)?;
                out.extend_from_slice(&bytes[..trimmed(&bytes)]);
            }
            (_, ColumnCodec::Bytes { padded_len: 1.. }) => {
                out.extend_from_slice(&text[..trimmed(text)]);
            }
            _ => out.extend_from_slice(text),
        }
        Some(())
    }

    /// The size of the length before the column's values.
    #[inline]
    pub(super) fn prefix_len(&self, index: usize) -> usize {
        match self.columns[index].0 {
            CellSize::Fixed(_) => 0,
            CellSize::Prefixed(len) | CellSize::Json(len) | CellSize::Compressed(len) => len.into(),
        }
    }

    /// The values of one of a [`RowBuffer`]'s rows. `None` is NULL.
    pub(super) fn cells<'r>(&self, row: &'r [u8]) -> impl Iterator<Item = Option<&'r [u8]>> {
        let (nulls, mut rest) = row.split_at(self.columns.len().div_ceil(8));
        (self.columns.iter().enumerate()).map(move |(index, (size, _))| {
            if nulls[index / 8] >> (index % 8) & 1 != 0 {
                return None;
            }
            let len = match size {
                CellSize::Fixed(len) => usize::from(*len),
                _ => little_endian(rest.split_off(..self.prefix_len(index))?) as usize,
            };
            rest.split_off(..len)
        })
    }

    /// The literals of some columns of one of a [`RowBuffer`]'s rows.
    pub fn literals(&self, row: &[u8], columns: &[usize]) -> Result<Key, String> {
        let part = |&index: &usize| match self.cells(row).nth(index).flatten() {
            Some(bytes) => key::literal(self.columns[index].1.decode(bytes)?),
            None => Ok("NULL".into()),
        };
        (columns.iter().map(part).collect::<Result<_, _>>()).map_err(|it| it.to_string())
    }

    /// The TABLE_MAP event.
    pub(crate) fn table_map(&self, timestamp: u32) -> Vec<u8> {
        table_map(header(timestamp), self.table_id_len, &self.map)
    }

    /// Writes `rows` as one transaction of inserts, and returns their number.
    pub fn write_inserts<'r, E>(
        &self,
        rows: impl Iterator<Item = &'r [u8]>,
        timestamp: u32,
        put: &mut impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<u64, E> {
        let (mut rows, mut count) = (rows.peekable(), 0);
        if rows.peek().is_none() {
            return Ok(0);
        }
        put(&begin_event(timestamp))?;
        put(&self.table_map(timestamp))?;
        let kind = match self.is_mariadb {
            true => EventType::WRITE_ROWS_V1,
            false => EventType::WRITE_ROWS,
        };
        let (width, mut group) = (self.columns.len(), Vec::new());
        let present = vec![0xff; width.div_ceil(8)];
        while rows.peek().is_some() {
            let mut len = 0;
            while let Some(row) = rows.next_if(|_| len < EVENT_LEN) {
                len += row.len();
                group.push(row);
            }
            let end = rows.peek().map_or(STATEMENT_END, |_| 0);
            let shape = (kind, NO_FOREIGN_KEY_CHECKS | end, width, &present[..]);
            put(&rows_head(header(timestamp), self.table_id_len, shape, len))?;
            count += group.len() as u64;
            group.drain(..).try_for_each(&mut *put)?;
        }
        put(&commit_event(timestamp))?;
        Ok(count)
    }
}

/// Writes logged rows again, as one statement between [`begin_event`] and [`commit_event`].
pub fn write_logged<E>(
    rows: Rows<'_>,
    timestamp: u32,
    put: &mut impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let ((format, map), logged) = (rows.table_map(), rows.logged());
    let (header, id_len, present) = (
        header(timestamp),
        format.table_id_len(),
        logged.present.concat(),
    );
    let shape = (
        logged.kind.uncompressed(),
        logged.flags | STATEMENT_END,
        logged.width,
        &present[..],
    );
    put(&table_map(header, id_len, map))?;
    put(&rows_head(header, id_len, shape, logged.rows().len()))?;
    put(logged.rows())
}

pub fn begin_event(timestamp: u32) -> Vec<u8> {
    let mut event = Vec::new();
    header(timestamp).query(&mut event, b"", b"BEGIN");
    event
}

pub fn commit_event(timestamp: u32) -> Vec<u8> {
    let mut event = Vec::new();
    header(timestamp).xid(&mut event, 0);
    event
}

/// The events have no checksums, since the whole chunk has one.
fn header(timestamp: u32) -> EventHeader {
    EventHeader {
        timestamp,
        ..EventHeader::without_position(0, false)
    }
}

fn table_map(header: EventHeader, table_id_len: usize, map: &[u8]) -> Vec<u8> {
    let mut event = Vec::new();
    header.event(&mut event, EventType::TABLE_MAP, 0, |body| {
        body.extend_from_slice(&TABLE_ID.to_le_bytes()[..table_id_len]);
        body.extend_from_slice(map);
    });
    event
}

/// A rows event up to its rows, which take `rows_len` bytes.
fn rows_head(
    header: EventHeader,
    table_id_len: usize,
    (kind, flags, width, present): (EventType, u16, usize, &[u8]),
    rows_len: usize,
) -> Vec<u8> {
    let mut head = Vec::with_capacity(HEADER_LEN + 16 + present.len());
    header.event(&mut head, kind, 0, |body| {
        body.extend_from_slice(&TABLE_ID.to_le_bytes()[..table_id_len]);
        body.extend_from_slice(&flags.to_le_bytes());
        if kind.is_rows_v2() {
            body.extend_from_slice(&2u16.to_le_bytes());
        }
        put_packed(body, width as u64);
        body.extend_from_slice(present);
    });
    let len = (head.len() + rows_len) as u32;
    head[LENGTH_AT..LENGTH_AT + 4].copy_from_slice(&len.to_le_bytes());
    head
}

impl RowBuffer {
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// The length of all its rows.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn row(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |it| self.ends[it]);
        &self.bytes[start..self.ends[index]]
    }

    pub fn rows(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        (0..self.count()).map(|index| self.row(index))
    }

    /// The memory that it holds.
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Removes the rows, and keeps the guessed paths.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    /// Adds `result`, a row of [`ChunkLayout::select_list`] in the text protocol.
    pub fn push(&mut self, layout: &ChunkLayout, result: &[u8]) -> Result<(), String> {
        let (start, mut reader) = (self.bytes.len(), ByteReader::new(result));
        self.bytes.reserve(result.len() + 8 * layout.columns.len());
        (self.bytes).resize(start + layout.columns.len().div_ceil(8), 0);
        for index in 0..layout.columns.len() {
            let converted = next_value(&mut reader).and_then(|text| match text {
                Some(text) => self.put_cell(layout, index, text, result),
                None => {
                    self.bytes[start + index / 8] |= 1 << (index % 8);
                    Some(())
                }
            });
            if converted.is_none() {
                self.bytes.truncate(start);
                let column = &layout.table.columns[index];
                let (name, ty) = (&column.name, column.data_type.mysql_type());
                return Err(format!("a value of `{name}` is not a valid {ty}"));
            }
        }
        self.ends.push(self.bytes.len());
        Ok(())
    }

    #[inline]
    fn put_cell(
        &mut self,
        layout: &ChunkLayout,
        index: usize,
        text: &[u8],
        result: &[u8],
    ) -> Option<()> {
        let (out, prefix_len) = (&mut self.bytes, layout.prefix_len(index));
        let start = out.len() + prefix_len;
        out.resize(start, 0);
        if layout.columns[index].1 == ColumnCodec::Json {
            let guessed = &mut self.guessed_json_paths;
            let mut values = Vec::new();
            json::put_document(out, text, layout.marks_whole_doubles, &mut |path| {
                let compare = |it: &JsonPath| (it.0, &*it.1).cmp(&(index, path));
                let Ok(place) = layout.json_paths.binary_search_by(compare) else {
                    if guessed.len() < JSON_PATHS_MAX {
                        guessed.insert((index, path.to_owned()));
                    }
                    return None;
                };
                if values.is_empty() {
                    let mut reader = ByteReader::new(result);
                    values.extend(std::iter::from_fn(|| next_value(&mut reader)));
                }
                *values.get(layout.columns.len() + place)?
            })?;
        } else {
            layout.put_value(out, index, text)?;
        }
        let len = (out.len() - start) as u64;
        if prefix_len > 0 && len >> (8 * prefix_len) != 0 {
            return None;
        }
        out[start - prefix_len..start].copy_from_slice(&len.to_le_bytes()[..prefix_len]);
        Some(())
    }
}
