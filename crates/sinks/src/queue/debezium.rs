//! Encodes changes as Debezium records, and partitions them by key.

use std::sync::Arc;

use cdc::change::format::FormatOptions;
use cdc::change::format::debezium::{Debezium, Headers, Records};
use cdc::change::{Change, ChangeBody};
use foldhash::HashMap;

use super::broker::{MessageBatch, MessageEntry, Topic};
use super::encoder::{EncodeContext, EncodeError};
use super::partition::partition_of_key;
use super::registry::Subject;
use crate::SinkError;

/// Beyond this many topics, a writer forgets them.
const TOPICS_MAX: usize = 10_000;

/// Writes the `debezium-json` and `debezium-avro` formats.
pub(super) struct DebeziumWriter {
    pub encoder: Debezium,
    /// By Debezium's name, which the broker's may differ from.
    topics: HashMap<String, Arc<Topic>>,
}

/// Adds the records of one change, or a heartbeat, to a batch.
struct BatchRecords<'a> {
    change: Option<&'a Change<'a>>,
    context: &'a EncodeContext,
    batch: &'a mut MessageBatch,
    topics: &'a mut HashMap<String, Arc<Topic>>,
    /// The current record's, unless there is an error.
    topic: Option<Arc<Topic>>,
    error: Option<EncodeError>,
    row: usize,
    /// Where the current record's key and its value start.
    starts: [usize; 2],
}

impl DebeziumWriter {
    pub(super) fn new(options: FormatOptions) -> Self {
        Self {
            encoder: Debezium::new(options),
            topics: HashMap::default(),
        }
    }

    pub(super) fn clear_routes(&mut self) {
        self.topics.clear();
    }

    /// Without a change, it writes a heartbeat.
    pub(super) fn write(
        &mut self,
        change: Option<&Change<'_>>,
        context: &EncodeContext,
        batch: &mut MessageBatch,
    ) -> Result<(), EncodeError> {
        let mut records = BatchRecords {
            change,
            context,
            batch,
            topics: &mut self.topics,
            topic: None,
            error: None,
            row: 0,
            starts: [0; 2],
        };
        match change {
            Some(change) => self.encoder.write(change, context.meta, &mut records)?,
            None => self.encoder.heartbeat(context.meta, &mut records),
        }
        records.error.map_or(Ok(()), Err)
    }
}

impl BatchRecords<'_> {
    #[inline]
    fn topic(&mut self, name: &str) -> Option<Arc<Topic>> {
        match self.topics.get(name) {
            Some(known) => Some(Arc::clone(known)),
            None if self.error.is_some() => None,
            None => self
                .find_topic(name)
                .map_err(|it| self.error = Some(it))
                .ok(),
        }
    }

    #[cold]
    fn find_topic(&mut self, name: &str) -> Result<Arc<Topic>, EncodeError> {
        let adjusted = self.context.rules.topics.adjust(name).map_err(|cause| {
            let cause = format!("{cause}; change `topic` or `route`, or exclude the table, then run `binrelay reload`");
            EncodeError::Failed(self.change.map_or(SinkError::Fatal(cause.clone()), |it| it.stop(&cause).into()))
        })?;
        let topic = self.context.topic(&adjusted)?;
        if self.topics.len() == TOPICS_MAX {
            self.topics.clear();
        }
        self.topics.insert(name.to_owned(), Arc::clone(&topic));
        Ok(topic)
    }
}

impl Records for BatchRecords<'_> {
    #[inline]
    fn key(&mut self, topic: &str, row: usize) -> &mut Vec<u8> {
        (self.topic, self.row) = (self.topic(topic), row);
        self.starts[0] = self.batch.buffer().len();
        self.batch.buffer()
    }

    #[inline]
    fn value(&mut self) -> &mut Vec<u8> {
        self.starts[1] = self.batch.buffer().len();
        self.batch.buffer()
    }

    #[inline]
    fn end(&mut self, headers: Headers<'_>) {
        let ([start, middle], bytes) = (self.starts, self.batch.buffer());
        let end = bytes.len();
        let part =
            |range: std::ops::Range<usize>| (bytes[range.clone()] != *b"null").then_some(range);
        let (key, value) = (part(start..middle), part(middle..end));
        let Some(topic) = self
            .topic
            .take()
            .filter(|_| value.is_some() || self.context.rules.takes_tombstones)
        else {
            return bytes.truncate(start);
        };
        // Debezium keeps schema changes and heartbeats in order, on the first partition.
        let is_hashed = matches!(
            self.change.map(|it| &it.body),
            Some(ChangeBody::Rows(_) | ChangeBody::Commit(_))
        );
        let hashed = key.clone().filter(|_| topic.partitions > 1 && is_hashed);
        let partition = hashed.map_or(0, |key| partition_of_key(&bytes[key], topic.partitions));
        bytes.extend_from_slice(headers.0);
        self.batch.push_written(MessageEntry {
            topic,
            partition,
            row: self.row,
            key,
            value,
            headers: end..end + headers.0.len(),
        });
    }

    fn schema_id(&mut self, topic: &str, part: &str, schema: &str) -> Option<u32> {
        let subject = Subject {
            name: format!("{}-{part}", self.topic(topic)?.name),
            schema: schema.to_owned(),
        };
        let id = self
            .context
            .shared
            .broker()
            .schema_ids
            .get(&subject)
            .copied();
        if id.is_none() {
            self.error
                .get_or_insert(EncodeError::UnknownSchema(subject));
        }
        id
    }
}
