//! Canal's Entry, byte for byte as its Java code writes it, including some default values.

use std::io::Write;

use binlog::DecodeError;
use binlog::rows::{Cell, Operation};
use jiff::tz::TimeZone;

use super::fragment::{Fragment, KeyedFragment};
use super::protobuf::{Nested, put_number, put_str};
use super::{FormatOptions, canal};
use crate::change::layout::{LayoutCache, LayoutColumn, TableLayout};
use crate::change::statement::{StatementChange, StatementRole};
use crate::change::text::{Output, Writer, put_u64};
use crate::change::{Change, ChangeBody, Rows};

mod entry {
    pub(super) const HEADER: u8 = 1;
    pub(super) const TYPE: u8 = 2;
    pub(crate) const STORE_VALUE: u8 = 3;
}

mod header {
    pub(super) const VERSION: u8 = 1;
    pub(super) const FILE: u8 = 2;
    pub(super) const OFFSET: u8 = 3;
    pub(super) const SERVER_ID: u8 = 4;
    pub(crate) const ENCODING: u8 = 5;
    pub(crate) const EXECUTE_TIME: u8 = 6;
    pub(crate) const SOURCE_TYPE: u8 = 7;
    pub(super) const SCHEMA: u8 = 8;
    pub(super) const TABLE: u8 = 9;
    pub(crate) const EVENT_LENGTH: u8 = 10;
    pub(crate) const EVENT_TYPE: u8 = 11;
    pub(crate) const PROPS: u8 = 12;
    pub(super) const GTID: u8 = 13;
}

mod marker {
    pub(crate) const TRANSACTION_ID: u8 = 2;
    pub(crate) const PROPS: u8 = 3;
    pub(crate) const THREAD_ID: u8 = 4;
}

mod row_change {
    pub(super) const TABLE_ID: u8 = 1;
    pub(crate) const EVENT_TYPE: u8 = 2;
    pub(crate) const IS_DDL: u8 = 10;
    pub(super) const SQL: u8 = 11;
    pub(super) const ROW: u8 = 12;
    pub(crate) const PROPS: u8 = 13;
    pub(crate) const DDL_SCHEMA: u8 = 14;
}

mod row {
    pub(crate) const BEFORE: u8 = 1;
    pub(crate) const AFTER: u8 = 2;
}

mod column {
    pub(super) const INDEX: u8 = 1;
    pub(crate) const SQL_TYPE: u8 = 2;
    pub(super) const NAME: u8 = 3;
    pub(crate) const IS_KEY: u8 = 4;
    pub(crate) const UPDATED: u8 = 5;
    pub(crate) const IS_NULL: u8 = 6;
    pub(super) const VALUE: u8 = 8;
    pub(crate) const MYSQL_TYPE: u8 = 10;
}

const SOURCE_MYSQL: u64 = 2;
const ROW_DATA: u64 = 2;

/// Encodes changes as Canal's protobuf entries.
pub struct CanalProtobuf {
    options: FormatOptions,
    tables: LayoutCache<TableEncoder>,
    /// A file's name, and the header's fields up to that name.
    file: (String, Fragment),
    /// By server id and time, the header's fields from the one to the source type.
    origin: KeyedFragment<(u32, u32)>,
}

struct TableEncoder {
    /// The header's schema and table.
    names: Fragment<48>,
    columns: Vec<ColumnEncoder>,
    /// The length of an encoded row for each operation, as in the last entry.
    row_lens: [usize; 3],
}

/// The encoded fields of a column that are the same in every row.
struct ColumnEncoder {
    field: LayoutColumn,
    /// For each of [`canal::sql_types`], the fields before the flags.
    heads: [Fragment; 2],
    tail: Fragment,
    /// The length of the column's message without its value.
    framing_len: usize,
}

impl CanalProtobuf {
    pub fn new(options: FormatOptions) -> Self {
        Self {
            options,
            tables: LayoutCache::default(),
            file: file_fields(""),
            origin: KeyedFragment::default(),
        }
    }

    /// About how long the entry with `row_count` rows of the change will be.
    #[inline]
    pub fn expected_len(&self, change: &Change<'_>, row_count: usize) -> usize {
        const HEADER_LEN: usize = 80;
        let ChangeBody::Rows(rows) = &change.body else {
            return HEADER_LEN + if self.options.canal_gtids { 128 } else { 0 };
        };
        let table = self.tables.get(rows.layout);
        HEADER_LEN + row_count * table.map_or(128, |it| it.row_lens[rows.operation as usize])
    }

    /// Appends one entry with the `picked` rows, without a length before it.
    #[inline]
    pub fn write(
        &mut self,
        change: &Change<'_>,
        picked: impl Iterator<Item = usize> + Clone,
        out: &mut Vec<u8>,
    ) -> Result<(), DecodeError> {
        match &change.body {
            ChangeBody::Rows(rows) => out.writing(
                #[inline(always)]
                |out| self.rows(change, rows, picked, out),
            )?,
            ChangeBody::Statement(statement) => self.statement(change, statement, out),
            ChangeBody::Snapshot(_) | ChangeBody::Begin | ChangeBody::Commit(_) => {
                self.marker(change, out)
            }
        }
        Ok(())
    }

    /// Writes the header's fields up to the source type.
    #[inline(always)]
    fn open_header(&mut self, change: &Change<'_>, out: &mut Writer<'_>) -> Nested {
        let info = change.event_info;
        let nested = Nested::open(
            out,
            entry::HEADER,
            if self.options.canal_gtids { 200 } else { 0 },
        );
        if self.file.0 != change.file {
            self.file = file_fields(change.file);
        }
        self.file.1.put(out);
        put_number(out, header::OFFSET, info.offset);
        let write = |out: &mut Vec<u8>| {
            put_number(out, header::SERVER_ID, info.server_id.into());
            put_str(out, header::ENCODING, "UTF-8");
            put_number(out, header::EXECUTE_TIME, u64::from(info.timestamp) * 1000);
            put_number(out, header::SOURCE_TYPE, SOURCE_MYSQL);
        };
        self.origin
            .get((info.server_id, info.timestamp), write)
            .put(out);
        nested
    }

    /// Writes BEGIN or COMMIT.
    fn marker(&mut self, change: &Change<'_>, out: &mut Vec<u8>) {
        out.writing(|out| {
            let nested = self.open_header(change, out);
            out.put(&[header::SCHEMA << 3 | 2, 0, header::TABLE << 3 | 2, 0]);
            put_number(out, header::EVENT_LENGTH, change.event_info.len.into());
            put_header_end(out, change, self.options.canal_gtids, None);
            nested.close(out);
            let value = match change.body {
                ChangeBody::Begin => {
                    put_number(out, entry::TYPE, 1);
                    let value = Nested::open(out, entry::STORE_VALUE, 0);
                    put_xa(out, marker::PROPS, "XA START", change);
                    put_number(
                        out,
                        marker::THREAD_ID,
                        change.transaction.thread.unwrap_or(0).into(),
                    );
                    value
                }
                ChangeBody::Commit(xid) => {
                    put_number(out, entry::TYPE, 3);
                    let value = Nested::open(out, entry::STORE_VALUE, 0);
                    let id = Nested::open(out, marker::TRANSACTION_ID, 0);
                    put_u64(out, xid);
                    id.close(out);
                    put_xa(out, marker::PROPS, "XA END", change);
                    value
                }
                _ => return,
            };
            value.close(out);
        });
    }

    #[inline(never)]
    fn statement(&mut self, change: &Change<'_>, statement: &StatementChange, out: &mut Vec<u8>) {
        let nested = out.writing(|out| self.open_header(change, out));
        put_str(out, header::SCHEMA, &statement.database);
        if !statement.table.is_empty() || !statement.is_ddl() {
            put_str(out, header::TABLE, &statement.table);
        }
        put_number(out, header::EVENT_LENGTH, change.event_info.len.into());
        put_number(out, header::EVENT_TYPE, statement.event_type as u64);
        out.writing(|out| put_header_end(out, change, self.options.canal_gtids, None));
        nested.close(out);
        put_number(out, entry::TYPE, ROW_DATA);
        let value = Nested::open(out, entry::STORE_VALUE, statement.sql.len());
        put_statement(out, change, statement);
        value.close(out);
    }

    #[inline(always)]
    fn rows(
        &mut self,
        change: &Change<'_>,
        rows: &Rows<'_>,
        picked: impl Iterator<Item = usize> + Clone,
        out: &mut Writer<'_>,
    ) -> Result<(), DecodeError> {
        let (layout, count, event_type) =
            (rows.layout, picked.clone().count(), rows.event_type() as u8);
        let nested = self.open_header(change, out);
        let table = (self.tables).get_or_insert_with(layout, || TableEncoder::new(layout));
        table.names.put(out);
        put_number(out, header::EVENT_LENGTH, change.event_info.len.into());
        out.put(&[header::EVENT_TYPE << 3, event_type]);
        put_header_end(out, change, self.options.canal_gtids, Some(count));
        nested.close(out);
        put_number(out, entry::TYPE, ROW_DATA);

        let (zone, mut row_len) = (
            &self.options.time_zone,
            table.row_lens[rows.operation as usize],
        );
        let value = Nested::open(out, entry::STORE_VALUE, count * (row_len + 3) + 7);
        put_number(out, row_change::TABLE_ID, rows.table_id);
        out.put(&[
            row_change::EVENT_TYPE << 3,
            event_type,
            row_change::IS_DDL << 3,
            0,
        ]);
        for row in picked {
            let (before, after) = rows.images(row);
            let nested = Nested::open(out, row_change::ROW, row_len);
            if rows.operation != Operation::Insert {
                for column in &table.columns {
                    column.put(
                        out,
                        (row::BEFORE, false),
                        before.cell(column.field.index),
                        zone,
                    )?;
                }
            }
            if rows.operation != Operation::Delete {
                for column in &table.columns {
                    let (field, cell) = (&column.field, after.cell(column.field.index));
                    let is_updated = rows.operation == Operation::Insert
                        || !field.keeps(before.cell(field.index), cell);
                    column.put(out, (row::AFTER, is_updated), cell, zone)?;
                }
            }
            row_len = nested.close(out);
        }
        table.row_lens[rows.operation as usize] = row_len;
        value.close(out);
        Ok(())
    }
}

fn file_fields(file: &str) -> (String, Fragment) {
    let fields = Fragment::build(|out| {
        put_number(out, header::VERSION, 1);
        put_str(out, header::FILE, file);
    });
    (file.to_owned(), fields)
}

/// Writes the header's fields after the event type.
#[inline(always)]
fn put_header_end(
    out: &mut Writer<'_>,
    change: &Change<'_>,
    with_gtids: bool,
    row_count: Option<usize>,
) {
    if with_gtids {
        out.with_vec(|out| put_own_gtid(out, change));
    }
    if let Some(count) = row_count {
        let pair = Nested::open(out, header::PROPS, 0);
        // The key, and the tag of the value.
        out.put(b"\x0a\x09rowsCount\x12\0");
        let value = Nested::at(out.len());
        put_u64(out, count as u64);
        value.close(out);
        pair.close(out);
    }
    if with_gtids {
        let gtids = Nested::open(out, header::GTID, 0);
        _ = out.with_vec(|out| write!(out, "{}", change.gtids));
        gtids.close(out);
    }
}

fn put_own_gtid(out: &mut Vec<u8>, change: &Change<'_>) {
    let (Some(gtid), order) = (change.transaction.gtid, change.transaction.order) else {
        return;
    };
    put_pair(out, header::PROPS, "curtGtid", |out| {
        _ = write!(out, "{gtid}")
    });
    put_pair(out, header::PROPS, "curtGtidSn", |out| {
        put_u64(out, order.sequence)
    });
    put_pair(out, header::PROPS, "curtGtidLct", |out| {
        put_u64(out, order.last_committed)
    });
}

impl TableEncoder {
    fn new(layout: &TableLayout) -> Self {
        let column = |field| ColumnEncoder::new(layout, field);
        Self {
            names: Fragment::build(|out| {
                put_str(out, header::SCHEMA, &layout.table.name.database);
                put_str(out, header::TABLE, &layout.table.name.table);
            }),
            columns: layout.fields.iter().map(column).collect(),
            row_lens: [128; 3],
        }
    }
}

impl ColumnEncoder {
    fn new(layout: &TableLayout, field: &LayoutColumn) -> Self {
        let definition = layout.column(field);
        let head = |sql_type: i32| {
            Fragment::build(|out| {
                put_number(out, column::INDEX, field.index as u64);
                put_number(out, column::SQL_TYPE, i64::from(sql_type) as u64);
                put_str(out, column::NAME, &definition.name);
                put_number(out, column::IS_KEY, field.is_key.into());
            })
        };
        let (heads, mysql_type) = (
            canal::sql_types(layout, field).map(head),
            definition.data_type.mysql_type(),
        );
        let tail = Fragment::build(|out| put_str(out, column::MYSQL_TYPE, &mysql_type));
        Self {
            field: *field,
            framing_len: heads[0].len() + 6 + tail.len(),
            heads,
            tail,
        }
    }

    #[inline(always)]
    fn put(
        &self,
        out: &mut Writer<'_>,
        (side, is_updated): (u8, bool),
        cell: Cell<'_>,
        zone: &TimeZone,
    ) -> Result<(), DecodeError> {
        let (codec, is_updated) = (&self.field.codec, u8::from(is_updated));
        let value_len = match cell {
            Cell::Bytes(bytes) => bytes.len(),
            Cell::Null => 0,
            Cell::Absent | Cell::JsonDiffOnly => return Ok(()),
        };
        // Separate calls let the usual one have a constant width.
        let nested = match self.framing_len + value_len {
            ..0x80 => Nested::open(out, side, 0),
            len => Nested::open(out, side, len),
        };
        self.heads[usize::from(canal::has_other_type(codec, cell))].put(out);
        if let Cell::Bytes(bytes) = cell {
            out.put(&[column::UPDATED << 3, is_updated, column::IS_NULL << 3, 0]);
            let value = match value_len {
                ..0x80 => Nested::open(out, column::VALUE, 0),
                len => Nested::open(out, column::VALUE, len),
            };
            canal::put_cell::<false>(out, codec, bytes, zone)?;
            value.close(out);
        } else {
            out.put(&[column::UPDATED << 3, is_updated, column::IS_NULL << 3, 1]);
        }
        self.tail.put(out);
        nested.close(out);
        Ok(())
    }
}

fn put_statement(out: &mut Vec<u8>, change: &Change<'_>, statement: &StatementChange) {
    put_number(out, row_change::EVENT_TYPE, statement.event_type as u64);
    if !matches!(
        statement.role,
        StatementRole::Comment | StatementRole::XaCommit
    ) {
        put_number(out, row_change::IS_DDL, statement.is_ddl().into());
    }
    put_str(out, row_change::SQL, &statement.sql);
    if statement.role == StatementRole::XaCommit {
        put_xa(out, row_change::PROPS, "XA COMMIT", change);
    }
    if !statement.default_database.is_empty() {
        put_str(out, row_change::DDL_SCHEMA, &statement.default_database);
    }
}

#[inline(always)]
fn put_xa(out: &mut impl Output, field: u8, verb: &str, change: &Change<'_>) {
    if let Some(xid) = &change.transaction.xa {
        let put = |out: &mut Vec<u8>| {
            put_pair(out, field, "XA_TYPE", |out| {
                out.extend_from_slice(verb.as_bytes())
            });
            put_pair(out, field, "XA_XID", |out| _ = write!(out, " {xid}"));
        };
        out.writing(|out| out.with_vec(put));
    }
}

#[inline]
fn put_pair(out: &mut Vec<u8>, field: u8, key: &str, put_value: impl FnOnce(&mut Vec<u8>)) {
    let pair = Nested::open(out, field, 0);
    put_str(out, 1, key);
    let value = Nested::open(out, 2, 0);
    put_value(out);
    value.close(out);
    pair.close(out);
}
