//! Encodes changes as Canal messages, and routes them to the topics and partitions that Canal would
//! choose.

use std::sync::Arc;

use binlog::DecodeError;
use binlog::rows::Cell;
use cdc::change::format::FormatOptions;
use cdc::change::format::canal::put_value;
use cdc::change::format::canal_json::CanalJson;
use cdc::change::format::canal_protobuf::CanalProtobuf;
use cdc::change::layout::{LayoutCache, TableLayout};
use cdc::change::{Change, ChangeBody, Rows};
use jiff::tz::TimeZone;

use super::broker::{
    Message, MessageBatch, MessageEntry, RETAINED_CAPACITY, Topic, missing_partition,
};
use super::encoder::{EncodeContext, EncodeError};
use super::partition::{Partitioner, RoutedTable, java_hash};
use super::routing::{PartitionCount, Routing};
use crate::SinkError;
use crate::settings::QueueFormat;

/// Writes the `canal-json` and `canal-protobuf` formats.
pub(super) struct CanalWriter {
    format: QueueFormat,
    routing: Arc<Routing>,
    encoder: CanalEncoder,
    time_zone: TimeZone,
    routes: LayoutCache<Arc<TableRoute>>,
    /// The partition and index of each row of the current change.
    row_partitions: Vec<(u32, usize)>,
    text: Vec<u8>,
}

enum CanalEncoder {
    Flat(CanalJson),
    Entries(CanalProtobuf),
}

struct TableRoute {
    topic: Arc<Topic>,
    partitioner: Partitioner,
}

impl CanalWriter {
    pub(super) fn new(format: QueueFormat, routing: Arc<Routing>, options: FormatOptions) -> Self {
        Self {
            format,
            routing,
            time_zone: options.time_zone.clone(),
            encoder: match format {
                QueueFormat::CanalProtobuf => CanalEncoder::Entries(CanalProtobuf::new(options)),
                _ => CanalEncoder::Flat(CanalJson::new(options)),
            },
            routes: LayoutCache::default(),
            row_partitions: Vec::new(),
            text: Vec::new(),
        }
    }

    pub(crate) fn clear_routes(&mut self) {
        self.routes.clear();
    }

    pub(super) fn write(
        &mut self,
        change: &Change<'_>,
        context: &EncodeContext,
        batch: &mut MessageBatch,
    ) -> Result<(), EncodeError> {
        let keeps_markers =
            self.format == QueueFormat::CanalProtobuf && self.routing.is_unpartitioned();
        let (database, table) = match change.body {
            ChangeBody::Rows(rows) => return self.write_rows(change, rows, context, batch),
            ChangeBody::Statement(statement) => (&*statement.database, &*statement.table),
            ChangeBody::Begin | ChangeBody::Commit(_) if keeps_markers => ("", ""),
            ChangeBody::Begin | ChangeBody::Commit(_) | ChangeBody::Snapshot(_) => return Ok(()),
        };
        let topic = self.topic(change, database, table, context)?;
        let partition = self.routing.fixed_partition();
        check_partition(context, &topic, partition)?;
        self.encode(change, (&topic, partition), &[], context, batch)
            .map(drop)
    }

    fn write_rows(
        &mut self,
        change: &Change<'_>,
        rows: Rows<'_>,
        context: &EncodeContext,
        batch: &mut MessageBatch,
    ) -> Result<(), EncodeError> {
        let route = match self.routes.get(rows.layout) {
            Some(route) => Arc::clone(route),
            None => self.route(change, rows.layout, context)?,
        };
        let mut row_partitions = std::mem::take(&mut self.row_partitions);
        row_partitions.clear();
        for row in 0..rows.count() {
            let partition = route
                .partitioner
                .partition(|column| self.hash(rows, row, column));
            row_partitions.push((partition.map_err(|cause| change.unwritable(cause))?, row));
        }
        row_partitions.sort_unstable();
        for mut rest in row_partitions.chunk_by(|a, b| a.0 == b.0) {
            let mut count = rest.len();
            while let [(partition, _), ..] = *rest {
                let place = (&route.topic, partition);
                let len = self.encode(change, place, &rest[..count], context, batch)?;
                if len > context.soft_len_max && count > 1 {
                    batch.truncate(batch.count() - 1);
                    count = (count * context.soft_len_max / len).max(1);
                    continue;
                }
                rest = &rest[count..];
                count = rest.len().min(count * 2);
            }
        }
        self.row_partitions = row_partitions;
        self.text.clear();
        self.text.shrink_to(RETAINED_CAPACITY);
        Ok(())
    }

    #[inline]
    fn hash(&mut self, rows: Rows<'_>, row: usize, column: usize) -> Result<i32, DecodeError> {
        let (field, (before, after)) = (&rows.layout.fields[column], rows.images(row));
        self.text.clear();
        if let Cell::Bytes(bytes) = field.latest(before, after) {
            put_value::<false>(&mut self.text, field.codec.decode(bytes)?, &self.time_zone)?;
        }
        Ok(java_hash(&self.text))
    }

    /// Adds one message with the rows in `row_partitions`, and returns its length.
    #[inline]
    fn encode(
        &mut self,
        change: &Change<'_>,
        (topic, partition): (&Arc<Topic>, u32),
        row_partitions: &[(u32, usize)],
        context: &EncodeContext,
        batch: &mut MessageBatch,
    ) -> Result<usize, EncodeError> {
        let (picked, out) = (row_partitions.iter().map(|&(_, row)| row), batch.buffer());
        let start = out.len();
        let written = match &mut self.encoder {
            CanalEncoder::Flat(encoder) => encoder.write(change, picked, context.meta, out),
            CanalEncoder::Entries(encoder) => encoder.write(change, picked, out),
        };
        written.map_err(|cause| change.unwritable(cause))?;
        let value = start..out.len();
        batch.push_written(MessageEntry {
            topic: Arc::clone(topic),
            partition,
            row: row_partitions.first().map_or(0, |&(_, row)| row),
            key: None,
            value: Some(value.clone()),
            headers: value.end..value.end,
        });
        Ok(value.len() + Message::OVERHEAD)
    }

    fn topic(
        &self,
        change: &Change<'_>,
        database: &str,
        table: &str,
        context: &EncodeContext,
    ) -> Result<Arc<Topic>, EncodeError> {
        let name = (self.routing.topic_of(database, table)).map_err(|cause| change.stop(cause))?;
        context.rules.topics.check(&name).map_err(|cause| {
            change.stop(format_args!(
                "{cause}; give {database}.{table} another topic with a rule topic:pattern in \
                 `dynamic_topic`, then run `binrelay reload`"
            ))
        })?;
        context.topic(&name)
    }

    fn route(
        &mut self,
        change: &Change<'_>,
        layout: &TableLayout,
        context: &EncodeContext,
    ) -> Result<Arc<TableRoute>, EncodeError> {
        let (database, table) = (&*layout.table.name.database, &*layout.table.name.table);
        let topic = self.topic(change, database, table, context)?;
        let count =
            match (self.routing.count_of(&topic.name)).map_err(|cause| change.stop(cause))? {
                PartitionCount::Given(count) => count,
                PartitionCount::Auto => topic.partitions,
            };
        let columns = (layout.fields.iter()).map(|it| (&*layout.column(it).name, it.is_key));
        let routed = RoutedTable {
            database,
            table,
            columns: columns.collect(),
        };
        let (partitioner, unknown) = Partitioner::new(&self.routing, self.format, &routed, count)
            .map_err(|cause| change.stop(cause))?;
        check_partition(context, &topic, partitioner.last_partition())?;
        for name in unknown {
            context.shared.warn(format!(
                "`partition_hash` names the column {name:?}, which {database}.{table} does not \
                 deliver in that spelling, so it counts as empty"
            ));
        }
        let route = Arc::new(TableRoute { topic, partitioner });
        self.routes.insert(layout, Arc::clone(&route));
        Ok(route)
    }
}

fn check_partition(
    context: &EncodeContext,
    topic: &Topic,
    partition: u32,
) -> Result<(), EncodeError> {
    if context.rules.wraps_partitions || partition < topic.partitions {
        return Ok(());
    }
    let cause = missing_partition(&topic.name, partition, topic.partitions);
    Err(EncodeError::Failed(SinkError::Blocked(cause)))
}
