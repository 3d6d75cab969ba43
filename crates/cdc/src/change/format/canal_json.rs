//! Canal's FlatMessage.

use std::io::Write;

use binlog::DecodeError;
use binlog::rows::{Cell, Operation};
use binlog::value::ColumnCodec;
use jiff::tz::TimeZone;

use super::fragment::{Fragment, KeyedFragment, close};
use super::{FormatOptions, MessageMeta, canal};
use crate::change::layout::{LayoutCache, LayoutColumn, TableLayout};
use crate::change::statement::StatementChange;
use crate::change::text::escape::CANAL;
use crate::change::text::{Output, Writer, put_i64, put_u64};
use crate::change::{Change, ChangeBody, Rows};

/// Encodes changes as Canal's flat JSON messages.
pub struct CanalJson {
    time_zone: TimeZone,
    tables: LayoutCache<TableEncoder>,
    origin: SourceFields,
    /// From the value of `ts` to the value of `type`.
    written_at: KeyedFragment<u64>,
    /// For a message whose columns are not all [`ColumnUsage::Usual`].
    usages: Vec<ColumnUsage>,
}

/// Writes the part of a message from the value of `es` to the value of `id`.
struct SourceFields {
    with_gtids: bool,
    /// By the event's time and the batch id. It is not used with GTIDs.
    last: KeyedFragment<(u32, u64), 48>,
}

/// How a column appears in a message's `mysqlType` and `sqlType`, which depends on the rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ColumnUsage {
    Absent,
    Usual,
    OtherType,
}

/// The columns to write for each row of a table, and the rest of its messages.
struct TableEncoder {
    columns: Vec<ColumnEncoder>,
    database: Fragment<48>,
    usual: TypeMaps,
    /// For the last message that had other usages.
    unusual: Option<Box<(Vec<ColumnUsage>, TypeMaps)>>,
}

struct ColumnEncoder {
    field: LayoutColumn,
    /// `"name":"`.
    name: Fragment,
}

/// The parts of a message before and after the value of `old`.
#[derive(Default)]
struct TypeMaps {
    before_old: Vec<u8>,
    after_old: Vec<u8>,
}

impl CanalJson {
    pub fn new(options: FormatOptions) -> Self {
        Self {
            time_zone: options.time_zone,
            tables: LayoutCache::default(),
            origin: SourceFields {
                with_gtids: options.canal_gtids,
                last: KeyedFragment::default(),
            },
            written_at: KeyedFragment::default(),
            usages: Vec::new(),
        }
    }

    /// Appends one message with the `picked` rows, or nothing for BEGIN and COMMIT.
    #[inline]
    pub fn write(
        &mut self,
        change: &Change<'_>,
        picked: impl Iterator<Item = usize> + Clone,
        now: MessageMeta,
        out: &mut Vec<u8>,
    ) -> Result<(), DecodeError> {
        match &change.body {
            ChangeBody::Begin | ChangeBody::Commit(_) | ChangeBody::Snapshot(_) => {}
            ChangeBody::Rows(rows) => out.writing(
                #[inline(always)]
                |out| self.rows(change, rows, picked, now, out),
            )?,
            ChangeBody::Statement(statement) => self.statement(change, statement, now, out),
        }
        Ok(())
    }

    #[inline(always)]
    fn rows(
        &mut self,
        change: &Change<'_>,
        rows: &Rows<'_>,
        picked: impl Iterator<Item = usize> + Clone,
        now: MessageMeta,
        out: &mut Writer<'_>,
    ) -> Result<(), DecodeError> {
        let (layout, zone) = (rows.layout, &self.time_zone);
        let table = (self.tables).get_or_insert_with(layout, || TableEncoder::new(layout));
        let (mut is_usual, mut has_rows) = (true, false);
        out.put(br#"{"data":["#);
        for row in picked.clone() {
            let (before, after) = rows.images(row);
            let latest = if rows.operation == Operation::Delete {
                before
            } else {
                after
            };
            out.push(b'{');
            for column in &table.columns {
                let cell = match latest.cell(column.field.index) {
                    Cell::Absent => before.cell(column.field.index),
                    cell => cell,
                };
                is_usual &= cell.is_known() && !canal::has_other_type(&column.field.codec, cell);
                column.put(out, cell, zone)?;
            }
            close(out, b'}');
            out.push(b',');
            has_rows = true;
        }
        close(out, b']');
        table.database.put(out);
        self.origin.put(out, change, now);
        if !(is_usual && has_rows) {
            find_usages(rows, picked.clone(), &mut self.usages);
            table.prepare_unusual(layout, &self.usages);
        }
        let maps = match &table.unusual {
            Some(unusual) if !(is_usual && has_rows) => &unusual.1,
            _ => &table.usual,
        };
        out.put(&maps.before_old);
        if rows.operation == Operation::Update {
            out.push(b'[');
            for row in picked {
                let (before, after) = rows.images(row);
                out.push(b'{');
                for column in &table.columns {
                    let (field, old) = (&column.field, before.cell(column.field.index));
                    if !field.keeps(old, after.cell(field.index)) {
                        column.put(out, old, zone)?;
                    }
                }
                close(out, b'}');
                out.push(b',');
            }
            close(out, b']');
        } else {
            out.put(b"null");
        }
        out.put(&maps.after_old);
        put_written_at(&mut self.written_at, now, out);
        out.put(match rows.operation {
            Operation::Insert => br#"INSERT"}"#,
            Operation::Update => br#"UPDATE"}"#,
            Operation::Delete => br#"DELETE"}"#,
        });
        Ok(())
    }

    #[inline(never)]
    fn statement(
        &mut self,
        change: &Change<'_>,
        statement: &StatementChange,
        now: MessageMeta,
        out: &mut Vec<u8>,
    ) {
        out.extend_from_slice(br#"{"data":null,"database":"#);
        CANAL.put_quoted(out, &statement.database);
        out.extend_from_slice(br#","es":"#);
        self.origin.put(out, change, now);
        _ = write!(out, r#","isDdl":{}"#, statement.is_ddl());
        out.extend_from_slice(br#","mysqlType":null,"old":null,"pkNames":null,"sql":"#);
        CANAL.put_quoted(out, &statement.sql);
        out.extend_from_slice(br#","sqlType":null,"table":"#);
        CANAL.put_quoted(out, &statement.table);
        out.extend_from_slice(br#","ts":"#);
        put_written_at(&mut self.written_at, now, out);
        _ = write!(out, r#"{}"}}"#, statement.event_type.name());
    }
}

#[inline(always)]
fn put_written_at(last: &mut KeyedFragment<u64>, now: MessageMeta, out: &mut impl Output) {
    let write = |out: &mut Vec<u8>| {
        put_u64(out, now.nanos / 1_000_000);
        out.extend_from_slice(br#","type":""#);
    };
    last.get(now.nanos, write).put(out);
}

#[inline(never)]
fn find_usages(
    rows: &Rows<'_>,
    picked: impl Iterator<Item = usize>,
    usages: &mut Vec<ColumnUsage>,
) {
    usages.clear();
    usages.resize(rows.layout.fields.len(), ColumnUsage::Absent);
    for (before, after) in picked.map(|row| rows.images(row)) {
        for (field, usage) in rows.layout.fields.iter().zip(&mut *usages) {
            let cell = field.latest(before, after);
            // One large unsigned value widens the type for all rows.
            let stays_wide =
                *usage == ColumnUsage::OtherType && matches!(field.codec, ColumnCodec::UInt);
            *usage = match stays_wide || canal::has_other_type(&field.codec, cell) {
                _ if !cell.is_known() => *usage,
                true => ColumnUsage::OtherType,
                false => ColumnUsage::Usual,
            };
        }
    }
}

impl SourceFields {
    #[inline(always)]
    fn put(&mut self, out: &mut impl Output, change: &Change<'_>, now: MessageMeta) {
        let (timestamp, with_gtids) = (change.event_info.timestamp, self.with_gtids);
        let write = |out: &mut Vec<u8>| {
            put_u64(out, u64::from(timestamp) * 1000);
            out.extend_from_slice(br#","gtid":""#);
            if with_gtids {
                _ = write!(out, "{}", change.gtids);
            }
            out.extend_from_slice(br#"","id":"#);
            put_u64(out, now.batch);
        };
        match with_gtids {
            true => out.writing(|out| out.with_vec(write)),
            false => self.last.get((timestamp, now.batch), write).put(out),
        }
    }
}

impl ColumnEncoder {
    /// Appends the name, the value and a comma, if the value is known.
    #[inline(always)]
    fn put(
        &self,
        out: &mut Writer<'_>,
        cell: Cell<'_>,
        zone: &TimeZone,
    ) -> Result<(), DecodeError> {
        match cell {
            Cell::Bytes(bytes) => {
                self.name.put(out);
                canal::put_cell::<true>(out, &self.field.codec, bytes, zone)?;
                out.put(b"\",");
            }
            Cell::Null => {
                self.name.put(out);
                out.remove(1);
                out.put(b"null,");
            }
            Cell::Absent | Cell::JsonDiffOnly => {}
        }
        Ok(())
    }
}

impl TableEncoder {
    fn new(layout: &TableLayout) -> Self {
        let column = |field: &LayoutColumn| ColumnEncoder {
            field: *field,
            name: Fragment::build(|out| {
                CANAL.put_quoted(out, &layout.column(field).name);
                out.extend_from_slice(b":\"");
            }),
        };
        let (columns, mut usual) = (
            Vec::from_iter(layout.fields.iter().map(column)),
            TypeMaps::default(),
        );
        let usages = vec![ColumnUsage::Usual; columns.len()];
        usual.write_mysql_types(layout, &columns, &usages);
        usual.write_sql_types(layout, &columns, &usages);
        Self {
            columns,
            database: Fragment::build(|out| {
                out.extend_from_slice(br#","database":"#);
                CANAL.put_quoted(out, &layout.table.name.database);
                out.extend_from_slice(br#","es":"#);
            }),
            usual,
            unusual: None,
        }
    }

    /// `mysqlType` is expensive, and changes only with the set of columns.
    #[inline(never)]
    fn prepare_unusual(&mut self, layout: &TableLayout, usages: &[ColumnUsage]) {
        let (last, maps) = &mut **self.unusual.get_or_insert_default();
        let is_new = maps.before_old.is_empty();
        let is_absent = |usage: &ColumnUsage| *usage == ColumnUsage::Absent;
        if is_new || !last.iter().map(is_absent).eq(usages.iter().map(is_absent)) {
            maps.write_mysql_types(layout, &self.columns, usages);
        }
        if is_new || last != usages {
            maps.write_sql_types(layout, &self.columns, usages);
            usages.clone_into(last);
        }
    }
}

fn shown<'a>(
    columns: &'a [ColumnEncoder],
    usages: &'a [ColumnUsage],
) -> impl Iterator<Item = (&'a ColumnEncoder, &'a ColumnUsage)> {
    (columns.iter().zip(usages)).filter(|(_, usage)| **usage != ColumnUsage::Absent)
}

impl TypeMaps {
    fn write_mysql_types(
        &mut self,
        layout: &TableLayout,
        columns: &[ColumnEncoder],
        usages: &[ColumnUsage],
    ) {
        let out = &mut self.before_old;
        out.clear();
        out.extend_from_slice(br#","isDdl":false,"mysqlType":{"#);
        for (column, _) in shown(columns, usages) {
            column.name.put(out);
            CANAL.put_str(out, &layout.column(&column.field).data_type.mysql_type());
            out.extend_from_slice(b"\",");
        }
        close(out, b'}');
        out.extend_from_slice(br#","old":"#);
    }

    fn write_sql_types(
        &mut self,
        layout: &TableLayout,
        columns: &[ColumnEncoder],
        usages: &[ColumnUsage],
    ) {
        let out = &mut self.after_old;
        out.clear();
        out.extend_from_slice(br#","pkNames":["#);
        for (column, _) in shown(columns, usages).filter(|(it, _)| it.field.is_key) {
            CANAL.put_quoted(out, &layout.column(&column.field).name);
            out.push(b',');
        }
        match out.pop() {
            Some(b',') => out.push(b']'),
            _ => out.extend_from_slice(b"null"),
        }
        out.extend_from_slice(br#","sql":"","sqlType":{"#);
        for (column, usage) in shown(columns, usages) {
            column.name.put(out);
            out.pop();
            let codes = canal::sql_types(layout, &column.field);
            put_i64(
                out,
                codes[usize::from(*usage == ColumnUsage::OtherType)].into(),
            );
            out.push(b',');
        }
        close(out, b'}');
        out.extend_from_slice(br#","table":"#);
        CANAL.put_quoted(out, &layout.table.name.table);
        out.extend_from_slice(br#","ts":"#);
    }
}
