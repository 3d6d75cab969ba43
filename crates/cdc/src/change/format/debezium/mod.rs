//! Debezium's records, as Kafka Connect's JSON converter writes them.

mod connect;
mod schema_change;
mod snapshot;
mod source;
mod value;

use binlog::DecodeError;
use binlog::rows::{Operation, RowImage};

use self::source::{RecordSource, SourceBlock};
use self::value::FieldEncoder;
use super::fragment::{Fragment, KeyedFragment, close};
use super::{FormatOptions, MessageMeta};
use crate::change::layout::{LayoutCache, LayoutColumn, TableLayout};
use crate::change::text::{Output, Writer, put_u64};
use crate::change::{Change, ChangeBody, Rows};

/// Debezium's `decimal.handling.mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DecimalMode {
    /// Base64 of the unscaled integer
    #[default]
    Precise,
    /// The nearest floating-point number
    Double,
    /// The digits, as text
    String,
}

/// Receives records part by part. A key or value of `null` means that there is none.
pub trait Records {
    /// Starts a record, and returns the buffer to append its key to.
    fn key(&mut self, topic: &str) -> &mut Vec<u8>;
    /// Ends the key, and returns the buffer to append the value to.
    fn value(&mut self) -> &mut Vec<u8>;
    fn end(&mut self);
}

/// Writes one `{"topic","key","value"}` object per line.
pub struct Lines<'a>(pub &'a mut Vec<u8>);

impl Records for Lines<'_> {
    #[inline]
    fn key(&mut self, topic: &str) -> &mut Vec<u8> {
        self.0.writing(|out| {
            out.put(br#"{"topic":""#);
            out.put(topic.as_bytes());
            out.put(br#"","key":"#);
        });
        self.0
    }

    #[inline]
    fn value(&mut self) -> &mut Vec<u8> {
        self.0.extend_from_slice(br#","value":"#);
        self.0
    }

    #[inline]
    fn end(&mut self) {
        self.0.extend_from_slice(b"}\n");
    }
}

/// Encodes changes as Debezium's JSON records.
pub struct Debezium {
    options: FormatOptions,
    tables: LayoutCache<TableEncoder>,
    source: SourceBlock,
    /// By time, the end of an envelope.
    clock: KeyedFragment<u64, 80>,
    /// A schema change repeats the `source.row` of the record before it.
    last_row: Option<u32>,
}

struct TableEncoder {
    topic: String,
    members: Vec<FieldEncoder>,
    key: Vec<FieldEncoder>,
    /// With schemas, the text that precedes the payload of a key and of a value.
    wrappers: Option<[Fragment; 2]>,
    source: source::TableNameFragments,
}

/// The contents of one record's value.
#[derive(Clone, Copy)]
struct Envelope<'a> {
    before: RowImage<'a>,
    after: RowImage<'a>,
    operation: Operation,
    source: RecordSource<'a>,
}

impl Debezium {
    pub fn new(options: FormatOptions) -> Self {
        Self {
            source: SourceBlock::new(&options.name),
            options,
            tables: LayoutCache::default(),
            clock: KeyedFragment::default(),
            last_row: None,
        }
    }

    /// Continues as if it had written the records that `other` has written since the last call.
    pub fn continue_after(&mut self, other: &mut Self) {
        self.last_row = other.last_row.take().or(self.last_row);
    }

    /// Writes the records for the `picked` rows, or for a schema change.
    pub fn write(
        &mut self,
        change: &Change<'_>,
        picked: impl Iterator<Item = usize>,
        now: MessageMeta,
        records: &mut impl Records,
    ) -> Result<(), DecodeError> {
        match change.body {
            ChangeBody::Begin | ChangeBody::Commit(_) => {}
            ChangeBody::Rows(ref rows) => self.rows(change, rows, picked, now, records)?,
            ChangeBody::Statement(statement) => self.schema_change(change, statement, now, records),
            ChangeBody::Snapshot(event) => self.snapshot_schemas(change, event, now, records),
        }
        Ok(())
    }

    #[inline]
    fn rows(
        &mut self,
        change: &Change<'_>,
        rows: &Rows<'_>,
        picked: impl Iterator<Item = usize>,
        now: MessageMeta,
        records: &mut impl Records,
    ) -> Result<(), DecodeError> {
        let (layout, transaction) = (rows.layout, change.transaction);
        let clock = self.clock.get(now.nanos, |out| put_clock(out, now.nanos));
        let table =
            &*(self.tables).get_or_insert_with(layout, || TableEncoder::new(layout, &self.options));
        for row in picked {
            let (before, after) = rows.images(row);
            let mut source = RecordSource {
                names: &table.source,
                micros: source::commit_micros(change),
                // Debezium learns the thread from BEGIN only.
                thread: transaction.thread.filter(|_| transaction.xa.is_none()),
                row: rows.token_at(row).row,
                snapshot: None,
            };
            if let Some(info) = transaction.snapshot {
                (source.row, source.snapshot) =
                    (0, Some(snapshot::mark(info.reason, rows.marks(row))));
            }
            self.last_row = Some(source.row);
            let moves = |field: &LayoutColumn| {
                let old = before.cell(field.index);
                old.is_known() && !field.keeps(old, after.cell(field.index))
            };
            // A changed key gives a delete, and then an insert.
            let mut is_moving = rows.operation == Operation::Update && layout.key.iter().any(moves);
            let mut envelope = Envelope {
                before,
                after: if is_moving { after.emptied() } else { after },
                operation: if is_moving {
                    Operation::Delete
                } else {
                    rows.operation
                },
                source,
            };
            loop {
                table.put_key(records.key(&table.topic), &envelope)?;
                records.value().writing(
                    #[inline(always)]
                    |out| table.put_value(out, &envelope, (change, &mut self.source), clock),
                )?;
                records.end();
                if envelope.operation == Operation::Delete {
                    table.put_key(records.key(&table.topic), &envelope)?;
                    records.value().extend_from_slice(b"null");
                    records.end();
                }
                if !std::mem::take(&mut is_moving) {
                    break;
                }
                (envelope.after, envelope.operation) = (after, Operation::Insert);
            }
        }
        Ok(())
    }
}

impl TableEncoder {
    fn new(layout: &TableLayout, options: &FormatOptions) -> Self {
        let name = &layout.table.name;
        let full_name = format!("{}.{}.{}", options.name, name.database, name.table);
        let members = |fields: &[LayoutColumn]| {
            fields
                .iter()
                .map(|field| FieldEncoder::new(layout, field, options))
                .collect()
        };
        Self {
            topic: topic(&full_name),
            members: members(&layout.fields),
            key: members(&layout.key),
            wrappers: options
                .schemas
                .then(|| connect::table_wrappers(layout, &full_name, options)),
            source: source::TableNameFragments::new(&name.database, Some(&name.table)),
        }
    }

    #[inline(never)]
    fn put_key(&self, out: &mut Vec<u8>, envelope: &Envelope<'_>) -> Result<(), DecodeError> {
        out.writing(|out| {
            if self.key.is_empty() {
                out.put(b"null");
                return Ok(());
            }
            if let Some([wrapper, _]) = &self.wrappers {
                wrapper.put(out);
            }
            put_object(out, &self.key, envelope.after, envelope.before)?;
            if self.wrappers.is_some() {
                out.push(b'}');
            }
            Ok(())
        })
    }

    #[inline(always)]
    fn put_value(
        &self,
        out: &mut Writer<'_>,
        envelope: &Envelope<'_>,
        (change, source): (&Change<'_>, &mut SourceBlock),
        clock: &Fragment<80>,
    ) -> Result<(), DecodeError> {
        let (before, after, operation) = (envelope.before, envelope.after, envelope.operation);
        if let Some([_, wrapper]) = &self.wrappers {
            wrapper.put(out);
        }
        out.put(br#"{"before":"#);
        match operation {
            Operation::Insert => out.put(b"null"),
            _ => put_object(out, &self.members, before, before)?,
        }
        out.put(br#","after":"#);
        match operation {
            Operation::Delete => out.put(b"null"),
            _ => put_object(out, &self.members, after, before)?,
        }
        out.push(b',');
        source.put(out, change, envelope.source);
        out.put(br#","transaction":null,"op":""#);
        out.push(match operation {
            _ if envelope.source.snapshot.is_some() => b'r',
            Operation::Insert => b'c',
            Operation::Update => b'u',
            Operation::Delete => b'd',
        });
        clock.put(out);
        if self.wrappers.is_some() {
            out.push(b'}');
        }
        Ok(())
    }
}

/// The columns that `image` lacks are taken from `fallback`.
#[inline(always)]
fn put_object(
    out: &mut Writer<'_>,
    members: &[FieldEncoder],
    image: RowImage<'_>,
    fallback: RowImage<'_>,
) -> Result<(), DecodeError> {
    out.push(b'{');
    for member in members {
        member.put(out, member.field.latest(fallback, image))?;
    }
    close(out, b'}');
    Ok(())
}

fn put_clock(out: &mut Vec<u8>, nanos: u64) {
    out.extend_from_slice(br#"","ts_ms":"#);
    put_u64(out, nanos / 1_000_000);
    out.extend_from_slice(br#","ts_us":"#);
    put_u64(out, nanos / 1000);
    out.extend_from_slice(br#","ts_ns":"#);
    put_u64(out, nanos);
    out.push(b'}');
}

/// Replaces the characters that Kafka does not allow in a topic name.
pub fn topic(name: &str) -> String {
    let allowed =
        |character: &char| character.is_ascii_alphanumeric() || "._-".contains(*character);
    let units = name.encode_utf16().map(|unit| char::from_u32(unit.into()));
    units
        .map(|character| character.filter(allowed).unwrap_or('_'))
        .collect()
}
