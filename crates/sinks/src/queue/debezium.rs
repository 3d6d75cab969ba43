//! Encodes changes as Debezium records, and partitions them by key.

use std::sync::Arc;

use cdc::change::format::FormatOptions;
use cdc::change::format::debezium::{Debezium, Records};
use cdc::change::layout::LayoutCache;
use cdc::change::{Change, ChangeBody};

use super::broker::{MessageBatch, MessageEntry, Topic};
use super::encoder::{EncodeContext, EncodeError};
use super::partition::partition_of_key;

/// Writes the `debezium-json` format.
pub(super) struct DebeziumWriter {
    pub encoder: Debezium,
    topics: LayoutCache<Arc<Topic>>,
}

/// Adds the records of one row or statement to a batch. They share a topic.
struct BatchRecords<'a> {
    change: &'a Change<'a>,
    context: &'a EncodeContext,
    batch: &'a mut MessageBatch,
    /// Looked up at the first record, unless it is known before.
    topic: Option<Result<Arc<Topic>, EncodeError>>,
    row: usize,
    /// Where the current record's key and its value start.
    starts: [usize; 2],
}

impl DebeziumWriter {
    pub(super) fn new(options: FormatOptions) -> Self {
        Self {
            encoder: Debezium::new(options),
            topics: LayoutCache::default(),
        }
    }

    pub(super) fn clear_routes(&mut self) {
        self.topics.clear();
    }

    pub(super) fn write(
        &mut self,
        change: &Change<'_>,
        context: &EncodeContext,
        batch: &mut MessageBatch,
    ) -> Result<(), EncodeError> {
        let (count, layout) = match change.body {
            ChangeBody::Begin | ChangeBody::Commit(_) => return Ok(()),
            ChangeBody::Rows(rows) => (rows.count(), Some(rows.layout)),
            ChangeBody::Statement(_) | ChangeBody::Snapshot(_) => (1, None),
        };
        let known = layout.and_then(|it| self.topics.get(it)).cloned();
        let unknown_layout = layout.filter(|_| known.is_none());
        let mut records = BatchRecords {
            change,
            context,
            batch,
            topic: known.map(Ok),
            row: 0,
            starts: [0; 2],
        };
        while records.row < count && !matches!(records.topic, Some(Err(_))) {
            let row = records.row..records.row + 1;
            (self.encoder.write(change, row, context.meta, &mut records))
                .map_err(|cause| change.unwritable(cause))?;
            records.row += 1;
        }
        if let (Some(topic), Some(layout)) = (records.topic.transpose()?, unknown_layout) {
            self.topics.insert(layout, topic);
        }
        Ok(())
    }
}

impl BatchRecords<'_> {
    #[cold]
    fn find_topic(&self, name: &str) -> Result<Arc<Topic>, EncodeError> {
        let rules = &self.context.rules.topics;
        let name = name.replace('.', if rules.has_dots { "." } else { "_" });
        rules.check(&name).map_err(|cause| {
            self.change.stop(format_args!(
                "{cause}; shorten `topic` or exclude the table, then run `binrelay reload`"
            ))
        })?;
        self.context.topic(&name)
    }
}

impl Records for BatchRecords<'_> {
    #[inline]
    fn key(&mut self, topic: &str) -> &mut Vec<u8> {
        if self.topic.is_none() {
            self.topic = Some(self.find_topic(topic));
        }
        self.starts[0] = self.batch.buffer().len();
        self.batch.buffer()
    }

    #[inline]
    fn value(&mut self) -> &mut Vec<u8> {
        self.starts[1] = self.batch.buffer().len();
        self.batch.buffer()
    }

    #[inline]
    fn end(&mut self) {
        let ([start, middle], bytes) = (self.starts, self.batch.buffer());
        let part =
            |range: std::ops::Range<usize>| (bytes[range.clone()] != *b"null").then_some(range);
        let (key, value) = (part(start..middle), part(middle..bytes.len()));
        let Some(Ok(topic)) = &self.topic else { return };
        if value.is_none() && !self.context.rules.takes_tombstones {
            return bytes.truncate(start);
        }
        // Debezium keeps schema changes in order, on the first partition.
        let is_hashed = topic.partitions > 1 && matches!(self.change.body, ChangeBody::Rows(_));
        let hashed = key.clone().filter(|_| is_hashed);
        let partition = hashed.map_or(0, |key| partition_of_key(&bytes[key], topic.partitions));
        self.batch.push_written(MessageEntry {
            topic: Arc::clone(topic),
            partition,
            row: self.row,
            key,
            value,
        });
    }
}
