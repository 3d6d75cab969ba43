//! Debezium's records, as Kafka Connect's JSON converter or Confluent's Avro converter writes them.

mod avro;
mod avro_value;
mod connect;
mod default;
mod metadata;
pub mod options;
mod records;
mod schema;
mod schema_change;
mod snapshot;
mod source;
mod table;
mod temporal;
mod transaction;
mod value;

use std::io::Write;

use binlog::DecodeError;
use binlog::rows::Operation;

pub use self::metadata::MetadataField;
use self::metadata::MetadataSource;
use self::options::{DeleteHandling, Unwrap};
use self::records::{FixedTopic, Framing, put_header};
pub use self::records::{Headers, Lines, Records};
use self::schema::ConnectSchema;
use self::source::{RecordSource, SourceBlock};
use self::table::{Envelope, TableEncoder};
use self::transaction::{RecordOrder, TransactionCounts};
use super::fragment::{Fragment, KeyedFragment};
use super::{FormatOptions, MessageMeta};
use crate::change::layout::LayoutCache;
use crate::change::text::Output;
use crate::change::text::escape::DEBEZIUM;
use crate::change::{Change, ChangeBody, ResumeToken, Rows, StreamError};

/// Encodes changes as Debezium's records.
pub struct Debezium {
    options: FormatOptions,
    tables: LayoutCache<Result<TableEncoder, String>>,
    source: SourceBlock,
    /// By time, the end of an envelope.
    clock: KeyedFragment<u64, 80>,
    /// A schema change repeats the `source.row` of the record before it.
    last_row: Option<u32>,
    transaction: TransactionCounts,
    schema_changes: FixedTopic,
    transactions: FixedTopic,
    heartbeats: FixedTopic,
    context_headers: Vec<u8>,
}

impl Debezium {
    pub fn new(options: FormatOptions) -> Self {
        let (prefix, own) = (&options.name, &options.debezium);
        let topic = |name, key: [&'static str; 2], value: fn() -> ConnectSchema| FixedTopic {
            name,
            key: Framing::new(own.key_converter, || connect::common(key[0], key[1])),
            value: Framing::new(own.value_converter, value),
        };
        let mut context_headers = Vec::new();
        if let Some(run_id) = &own.run_id {
            let context = [
                ("connectorLogicalName", &**prefix),
                ("taskId", "0"),
                ("connectorName", "mysql"),
                ("runId", run_id),
            ];
            for (name, value) in context {
                put_header(
                    &mut context_headers,
                    &format!("__debezium.context.{name}"),
                    Some(value.as_bytes()),
                );
            }
        }
        Self {
            source: SourceBlock::new(prefix),
            tables: LayoutCache::default(),
            clock: KeyedFragment::default(),
            last_row: None,
            transaction: TransactionCounts::default(),
            schema_changes: topic(
                options::topic(prefix),
                ["mysql.SchemaChangeKey", "databaseName:string"],
                connect::schema_change,
            ),
            transactions: topic(
                options::transaction_topic(prefix),
                ["common.TransactionMetadataKey", "id:string"],
                connect::transaction,
            ),
            heartbeats: topic(
                options::heartbeat_topic(prefix),
                ["common.ServerNameKey", "serverName:string"],
                || connect::common("common.Heartbeat", "ts_ms:int64"),
            ),
            context_headers,
            options,
        }
    }

    /// Continues as if it had written the records that `other` has written since the last call.
    pub fn continue_after(&mut self, other: &mut Self) {
        self.last_row = other.last_row.take().or(self.last_row);
        self.transaction = std::mem::take(&mut other.transaction);
    }

    /// Call it before the stream goes back.
    pub fn forget_transaction(&mut self) {
        self.transaction = TransactionCounts::default();
    }

    /// Counts the change's rows before `until`, whose records were sent before the stream resumed.
    pub fn recount(&mut self, change: &Change<'_>, until: ResumeToken) {
        if let ChangeBody::Rows(rows) = &change.body
            && let Ok(table) = (self.tables).get_or_insert_with(rows.layout, || {
                TableEncoder::new(rows.layout, &self.options)
            })
            && let count @ 1.. = (0..rows.count())
                .take_while(|&it| rows.token_at(it) < until)
                .count()
        {
            (self.transaction).add(
                change,
                (rows.start, &table.name),
                record_count(table, rows, count),
            );
        }
    }

    /// Writes the change's records. It may be called again for the same change.
    pub fn write(
        &mut self,
        change: &Change<'_>,
        now: MessageMeta,
        records: &mut impl Records,
    ) -> Result<(), StreamError> {
        match change.body {
            ChangeBody::Rows(ref rows) => return self.rows(change, rows, now, records),
            ChangeBody::Commit(_) if !self.transaction.is_empty() => {
                (self.transaction).write(change, true, &self.transactions, records);
            }
            ChangeBody::Begin => self.forget_transaction(),
            ChangeBody::Commit(_) => {}
            ChangeBody::Statement(statement) => self.schema_change(change, statement, now, records),
            ChangeBody::Snapshot(event) => self.snapshot_schemas(change, event, now, records),
        }
        Ok(())
    }

    pub fn heartbeat(&self, now: MessageMeta, records: &mut impl Records) {
        let key = |out: &mut Vec<u8>| {
            out.extend_from_slice(br#"{"serverName":"#);
            DEBEZIUM.put_quoted(out, &self.options.name);
            out.push(b'}');
        };
        let value = |out: &mut Vec<u8>| _ = write!(out, r#"{{"ts_ms":{}}}"#, now.nanos / 1_000_000);
        self.heartbeats.write(records, &[], key, value);
    }

    #[inline]
    fn rows(
        &mut self,
        change: &Change<'_>,
        rows: &Rows<'_>,
        now: MessageMeta,
        records: &mut impl Records,
    ) -> Result<(), StreamError> {
        let (layout, transaction, options) = (rows.layout, change.transaction, &self.options);
        let table = (self
            .tables
            .get_or_insert_with(layout, || TableEncoder::new(layout, options))
            .as_ref())
        .map_err(|cause| {
            change.stop(format_args!(
                "{}: {cause}",
                binlog::table::full_name(&layout.table.name)
            ))
        })?;
        if !(table.key_framing.is_ready(&table.topic, "key", records)
            && table.value_framing.is_ready(&table.topic, "value", records))
        {
            return Ok(());
        }
        let mut order = None;
        if options.debezium.transaction_metadata && change.token.snapshot_entry == 0 {
            let count = record_count(table, rows, rows.count());
            let (in_transaction, in_table) =
                self.transaction
                    .add(change, (rows.start, &table.name), count);
            if in_transaction == 0 {
                (self.transaction).write(change, false, &self.transactions, records);
            }
            order = Some(RecordOrder {
                id: &self.transaction.id,
                in_transaction,
                in_table,
            });
        }
        let is_avro = table.value_framing.is_avro();
        let mut writer = RowWriter {
            change,
            table,
            options,
            source: &mut self.source,
            clock: self
                .clock
                .get(now.nanos, |out| table::put_clock(out, now.nanos, is_avro)),
            context_headers: &self.context_headers,
            records,
        };
        for row in 0..rows.count() {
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
            let (table, operation, nanos) = (&layout.table.name, rows.operation, now.nanos);
            let mut envelope = Envelope {
                table,
                before,
                after,
                operation,
                source,
                order,
                nanos,
            };
            writer
                .write(&mut envelope, row)
                .map_err(|cause| change.unwritable(cause))?;
            order = envelope.order;
        }
        Ok(())
    }
}

/// How many records the first `count` rows give, apart from tombstones.
fn record_count(table: &TableEncoder, rows: &Rows<'_>, count: usize) -> u64 {
    let updates = (0..count)
        .filter(|_| rows.operation == Operation::Update)
        .map(|it| rows.images(it));
    (count
        + updates
            .filter(|(before, after)| table.changes_key(*before, *after))
            .count()) as u64
}

/// Writes the records of one change's rows.
struct RowWriter<'a, R> {
    change: &'a Change<'a>,
    table: &'a TableEncoder,
    options: &'a FormatOptions,
    source: &'a mut SourceBlock,
    clock: &'a Fragment<80>,
    context_headers: &'a [u8],
    records: &'a mut R,
}

impl<R: Records> RowWriter<'_, R> {
    /// A changed key gives a delete, and then an insert. It advances the envelope's order.
    #[inline(always)]
    fn write(&mut self, envelope: &mut Envelope<'_>, row: usize) -> Result<(), DecodeError> {
        let (before, after, options) = (envelope.before, envelope.after, &self.options.debezium);
        let changes_key =
            envelope.operation == Operation::Update && self.table.changes_key(before, after);
        if changes_key {
            (envelope.after, envelope.operation) = (after.emptied(), Operation::Delete);
        }
        loop {
            if let Some(order) = &mut envelope.order {
                (order.in_transaction, order.in_table) =
                    (order.in_transaction + 1, order.in_table + 1);
            }
            let (is_delete, mut own_headers) =
                (envelope.operation == Operation::Delete, Vec::new());
            let mut headers = self.context_headers;
            if changes_key && options.key_change_headers {
                let (name, other) = if is_delete {
                    ("__debezium.newkey", after)
                } else {
                    ("__debezium.oldkey", before)
                };
                put_header(
                    &mut own_headers,
                    name,
                    Some(&self.table.key_text(other, before)?),
                );
                own_headers.extend_from_slice(headers);
                headers = &own_headers;
            }
            match &options.unwrap {
                Some(unwrap) => self.write_unwrapped(unwrap, envelope, row, headers)?,
                None => {
                    self.table
                        .put_key(self.records.key(&self.table.topic, row), envelope)?;
                    let (out, source) = (self.records.value(), (self.change, &mut *self.source));
                    match self.table.value_framing.is_avro() {
                        true => self
                            .table
                            .put_avro_envelope(out, envelope, source, self.clock)?,
                        false => out.writing(
                            #[inline(always)]
                            |out| self.table.put_envelope(out, envelope, source, self.clock),
                        )?,
                    }
                    self.records.end(Headers(headers));
                    if is_delete && !options.omits_tombstones {
                        self.write_tombstone(envelope, row, headers)?;
                    }
                }
            }
            if !(changes_key && is_delete) {
                return Ok(());
            }
            (envelope.after, envelope.operation) = (after, Operation::Insert);
        }
    }

    fn write_tombstone(
        &mut self,
        envelope: &Envelope<'_>,
        row: usize,
        headers: &[u8],
    ) -> Result<(), DecodeError> {
        self.table
            .put_key(self.records.key(&self.table.topic, row), envelope)?;
        self.records.value().extend_from_slice(b"null");
        self.records.end(Headers(headers));
        Ok(())
    }

    #[inline(never)]
    fn write_unwrapped(
        &mut self,
        unwrap: &Unwrap,
        envelope: &Envelope<'_>,
        row: usize,
        own_headers: &[u8],
    ) -> Result<(), DecodeError> {
        let source = MetadataSource {
            change: self.change,
            envelope,
            prefix: &self.options.name,
        };
        let add_headers = |headers: &mut Vec<u8>, is_wanted: fn(&MetadataField) -> bool| {
            for field in unwrap.headers.iter().filter(|it| is_wanted(it)) {
                let text = match field.value(&source) {
                    serde_json::Value::String(text) => Some(text),
                    other => (!other.is_null()).then(|| other.to_string()),
                };
                put_header(headers, &field.name, text.as_deref().map(str::as_bytes));
            }
        };
        let mut headers = own_headers.to_vec();
        add_headers(&mut headers, |_| true);
        let deletes = (envelope.operation == Operation::Delete).then_some(unwrap.deletes);
        match deletes {
            Some(DeleteHandling::Drop) => return Ok(()),
            Some(DeleteHandling::Tombstone) => {
                return self.write_tombstone(envelope, row, &headers);
            }
            _ => {}
        }
        self.table
            .put_key(self.records.key(&self.table.topic, row), envelope)?;
        self.table
            .put_unwrapped(self.records.value(), unwrap, &source)?;
        self.records.end(Headers(&headers));
        if deletes == Some(DeleteHandling::RewriteWithTombstone)
            && !self.options.debezium.omits_tombstones
        {
            // Debezium's tombstone has the delete's headers, and then the operation once more.
            add_headers(&mut headers, MetadataField::is_operation);
            self.write_tombstone(envelope, row, &headers)?;
        }
        Ok(())
    }
}
