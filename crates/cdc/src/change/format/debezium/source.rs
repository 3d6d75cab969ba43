//! The `source` block, which says where in the log a record is from.

use std::io::Write;

use binlog::gtid::{Gtid, GtidSource};

use super::avro::{put_bytes, put_long, put_written};
use crate::change::Change;
use crate::change::format::fragment::{Fragment, KeyedFragment};
use crate::change::text::escape::DEBEZIUM;
use crate::change::text::{Writer, put_u64, sixteen_digits};

/// The parts of the `source` block that name a table.
pub(super) struct TableNameFragments {
    /// From the end of the value of `snapshot` to the value of `ts_us`.
    database: Fragment<64>,
    /// From the end of the value of `ts_ns` to the value of `server_id`.
    table: Fragment<48>,
    /// In Avro, `db` and `sequence`, with the branch of `ts_us`, and then `table`.
    avro: [Fragment; 2],
}

impl TableNameFragments {
    pub(super) fn new(database: &str, table: Option<&str>) -> Self {
        Self {
            database: Fragment::build(|out| {
                out.extend_from_slice(br#"","db":"#);
                DEBEZIUM.put_quoted(out, database);
                out.extend_from_slice(br#","sequence":null,"ts_us":"#);
            }),
            table: Fragment::build(|out| {
                out.extend_from_slice(br#","table":"#);
                match table {
                    Some(table) => DEBEZIUM.put_quoted(out, table),
                    None => out.extend_from_slice(b"null"),
                }
                out.extend_from_slice(br#","server_id":"#);
            }),
            avro: [
                Fragment::build(|out| {
                    put_bytes(out, database.as_bytes());
                    out.extend([0, 2]);
                }),
                Fragment::build(|out| {
                    out.push(2);
                    put_bytes(out, table.unwrap_or_default().as_bytes());
                }),
            ],
        }
    }
}

/// Writes the `source` block from the parts that a transaction's records share.
pub(super) struct SourceBlock {
    /// Up to the value of `ts_ms`.
    head: Fragment<96>,
    /// The commit time, and its digits if there are 16, as from 2001 to 2286.
    micros: (u64, Option<[u8; 16]>),
    /// By server id and the GTID's source, the text from the one to the GTID's number.
    origin: KeyedFragment<(u32, Option<GtidSource>), 64>,
    /// The last file's name, and the text from its key to the value of `pos`.
    file: (String, Fragment<48>),
    /// In Avro, what precedes `ts_ms`.
    avro_head: Fragment,
    /// By a MySQL GTID's source, the text before its number.
    gtid_head: KeyedFragment<GtidSource, 48>,
}

/// What the `source` block says of one record, besides its change.
#[derive(Clone, Copy)]
pub(super) struct RecordSource<'a> {
    pub names: &'a TableNameFragments,
    pub micros: u64,
    pub thread: Option<u32>,
    pub row: u32,
    /// For a snapshot's record, the value of `snapshot`.
    pub snapshot: Option<&'static str>,
}

#[inline]
pub(crate) fn commit_micros(change: &Change<'_>) -> u64 {
    match change.transaction.order.micros {
        0 => u64::from(change.event_info.timestamp) * 1_000_000,
        micros => micros,
    }
}

impl SourceBlock {
    pub(super) fn new(name: &str) -> Self {
        let version = env!("CARGO_PKG_VERSION");
        Self {
            head: Fragment::build(|out| {
                _ = write!(
                    out,
                    r#""source":{{"version":"{version}","connector":"mysql","name":"#
                );
                DEBEZIUM.put_quoted(out, name);
                out.extend_from_slice(br#","ts_ms":"#);
            }),
            micros: (0, None),
            origin: KeyedFragment::default(),
            file: file_text(""),
            avro_head: Fragment::build(|out| {
                [version, "mysql", name]
                    .iter()
                    .for_each(|it| put_bytes(out, it.as_bytes()))
            }),
            gtid_head: KeyedFragment::default(),
        }
    }

    /// Appends `"source":{...}`.
    #[inline(always)]
    pub(super) fn put(
        &mut self,
        out: &mut Writer<'_>,
        change: &Change<'_>,
        record: RecordSource<'_>,
    ) {
        let micros = record.micros;
        if self.micros.0 != micros {
            self.micros = (micros, sixteen_digits(micros));
        }
        self.head.put(out);
        match &self.micros.1 {
            Some(digits) => out.put_first(digits, 13),
            None => put_u64(out, micros / 1000),
        }
        out.put(br#","snapshot":""#);
        match record.snapshot {
            None => out.put(b"false"),
            Some(value) => out.put(value.as_bytes()),
        }
        record.names.database.put(out);
        match &self.micros.1 {
            Some(digits) => {
                out.put(digits);
                out.put(br#","ts_ns":"#);
                out.put(digits);
                out.put(b"000");
            }
            None => {
                _ = out.with_vec(|out| {
                    write!(out, r#"{micros},"ts_ns":{}"#, micros.saturating_mul(1000))
                })
            }
        }
        record.names.table.put(out);
        self.put_origin(out, change);
        if self.file.0 != change.file {
            self.file = file_text(change.file);
        }
        self.file.1.put(out);
        put_u64(out, change.event_info.offset);
        out.put(br#","row":"#);
        put_u64(out, record.row.into());
        out.put(br#","thread":"#);
        match record.thread {
            Some(thread) => put_u64(out, thread.into()),
            None => out.put(b"null"),
        }
        out.put(br#","query":null}"#);
    }

    /// The same block in Avro, where an optional field starts with 0 for null and 2 otherwise.
    #[inline(always)]
    pub(super) fn put_avro(
        &mut self,
        out: &mut Writer<'_>,
        change: &Change<'_>,
        record: RecordSource<'_>,
    ) {
        let micros = record.micros as i64;
        self.avro_head.put(out);
        put_long(out, micros / 1000);
        // Its default reverses the union.
        out.push(0);
        match record.snapshot {
            None => put_bytes(out, b"false"),
            Some(value) => put_bytes(out, value.as_bytes()),
        }
        record.names.avro[0].put(out);
        put_long(out, micros);
        out.push(2);
        put_long(out, micros.saturating_mul(1000));
        record.names.avro[1].put(out);
        put_long(out, change.event_info.server_id.into());
        out.push(2 * u8::from(change.transaction.gtid.is_some()));
        match &change.transaction.gtid {
            None => {}
            Some(Gtid::MySql(source, number)) => {
                let head = self
                    .gtid_head
                    .get(*source, |out| _ = write!(out, "{source}:"));
                let len = head.len() + number.checked_ilog10().unwrap_or(0) as usize + 1;
                put_long(out, len as i64);
                head.put(out);
                put_u64(out, *number);
            }
            Some(gtid) => put_written(out, 0, |out| _ = out.with_vec(|out| write!(out, "{gtid}"))),
        }
        put_bytes(out, change.file.as_bytes());
        put_long(out, change.event_info.offset as i64);
        put_long(out, record.row.into());
        out.push(2 * u8::from(record.thread.is_some()));
        if let Some(thread) = record.thread {
            put_long(out, thread.into());
        }
        out.push(0);
    }

    /// Writes the values of `server_id` and `gtid`.
    #[inline(always)]
    fn put_origin(&mut self, out: &mut Writer<'_>, change: &Change<'_>) {
        let (server_id, gtid) = (change.event_info.server_id, &change.transaction.gtid);
        let source = match gtid {
            Some(Gtid::MySql(source, _)) => Some(*source),
            _ => None,
        };
        let write = |out: &mut Vec<u8>| {
            _ = write!(out, r#"{server_id},"gtid":"#);
            source
                .iter()
                .for_each(|source| _ = write!(out, "\"{source}:"));
        };
        self.origin.get((server_id, source), write).put(out);
        match gtid {
            None => return out.put(b"null"),
            Some(Gtid::MySql(_, number)) => put_u64(out, *number),
            Some(Gtid::Maria(gtid)) => {
                for (mark, number) in [
                    (b'"', gtid.domain.into()),
                    (b'-', gtid.server_id.into()),
                    (b'-', gtid.sequence),
                ] {
                    out.push(mark);
                    put_u64(out, number);
                }
            }
        }
        out.push(b'"');
    }
}

#[cold]
fn file_text(file: &str) -> (String, Fragment<48>) {
    let text = Fragment::build(|out| {
        out.extend_from_slice(br#","file":"#);
        DEBEZIUM.put_quoted(out, file);
        out.extend_from_slice(br#","pos":"#);
    });
    (file.to_owned(), text)
}
