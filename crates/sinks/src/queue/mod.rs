//! The sink for message queues, which handles formats, routing and size limits for any broker.

pub mod broker;
mod broker_writer;
mod canal;
pub mod check;
mod debezium;
mod encoder;
mod large_event;
mod packets;
mod partition;
mod position;
pub mod registry;
pub mod routing;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::rows::Cell;
use cdc::change::format::canal::put_value;
use cdc::change::format::{ChangeFormat, FormatOptions};
use cdc::change::parallel::{EncoderFactory, ParallelStream};
use cdc::change::rules::ConsumerNeeds;
use cdc::change::{Change, ChangeBody, ResumeToken, Rows};
use cdc::counter::ChangeCounter;
use tokio::sync::watch;

use self::broker::{Broker, Message, MessageBatch};
use self::broker_writer::{BrokerWriter, PutOutcome};
use self::encoder::{BatchEncoder, EncodeError, EncoderSettings, MessageEncoder, SharedState};
use self::position::CommittedPosition;
use self::registry::{Registry, Subject};
use super::reporter::Reporter;
use super::settings::{OnOversizedRow, QueueFormat, QueueSettings};
use super::{Sink, SinkContext, SinkError};

/// How much of a key's value an error quotes.
const QUOTED_CHARS_MAX: usize = 100;
/// Beyond this many schemas, the sink forgets their ids.
const SCHEMAS_MAX: usize = 1000;

/// Encodes changes as messages, and sends them through a [`Broker`].
pub(super) struct QueueSink<B> {
    settings: EncoderSettings,
    encoder: MessageEncoder,
    /// Whether `encoder` has begun on the current batch, with the current topics.
    has_begun: bool,
    /// The messages of one change, if they cannot be written straight into the batch.
    messages: MessageBatch,
    broker_writer: BrokerWriter<B>,
    position: CommittedPosition,
    registry: Option<Registry>,
    /// The interval, and when the next is due.
    heartbeats: Option<(Duration, Instant)>,
    on_oversized_row: OnOversizedRow,
    reporter: Rc<Reporter>,
    /// Marked as seen when partition counts are refreshed.
    reloads: watch::Receiver<()>,
}

impl<B: Broker> Sink for QueueSink<B> {
    /// The client copies messages into its requests.
    const COPIES: usize = 2;
    const KEEPS_POSITION: bool = false;

    fn needs(&self) -> ConsumerNeeds {
        match self.settings.format.is_debezium() {
            true => ConsumerNeeds {
                counts_transactions: self.settings.options.debezium.transaction_metadata,
                ..ChangeFormat::DebeziumJson.needs()
            },
            false => ChangeFormat::CanalJson.needs(),
        }
    }

    async fn open(&mut self) -> Result<Option<ResumeToken>, SinkError> {
        self.broker_writer.open().await?;
        match self.is_transactional() {
            true => Box::pin(self.position.recover(&mut self.broker_writer)).await,
            false => Ok(None),
        }
    }

    async fn take(&mut self, change: &Change<'_>) -> Result<usize, SinkError> {
        if self.reloads.has_changed().unwrap_or(false) {
            Box::pin(self.broker_writer.refresh_partitions()).await?;
            self.has_begun = false;
            self.reloads.mark_unchanged();
        }
        self.begin_batch();
        if change.event_info.len >= large_event::LEN_MIN {
            return Box::pin(large_event::one_at_a_time(self.put_singly(change))).await;
        }
        if let Some(batch) = self.broker_writer.direct_batch() {
            let (count, len) = (batch.count(), batch.len());
            match self.encoder.encode(Some(change), batch) {
                Ok(true) => return Ok(batch.len().saturating_sub(len)),
                _ => batch.truncate(count),
            }
        }
        self.put_singly(change).await
    }

    fn recount(&mut self, change: &Change<'_>, until: ResumeToken) {
        self.encoder
            .debezium()
            .into_iter()
            .for_each(|it| it.recount(change, until));
    }

    async fn take_heartbeat(&mut self) -> Result<usize, SinkError> {
        let Some((interval, _)) = self.heartbeats.filter(|it| it.1 <= Instant::now()) else {
            return Ok(0);
        };
        self.heartbeats = Some((interval, Instant::now() + interval));
        self.begin_batch();
        Box::pin(self.encode(None)).await?;
        let len = self.messages.len();
        self.broker_writer.put_all(&mut self.messages);
        Ok(len)
    }

    fn encoder_factory(&self) -> Option<EncoderFactory> {
        let settings = self.settings.clone();
        Some(Box::new(move || {
            Box::new(BatchEncoder {
                encoder: MessageEncoder::new(settings.clone()),
                batch: MessageBatch::default(),
                counter: ChangeCounter::default(),
            })
        }))
    }

    fn take_encoded(
        &mut self,
        stream: &mut ParallelStream,
        counter: &mut ChangeCounter,
    ) -> Option<usize> {
        let encoded: &mut BatchEncoder = stream.encoded();
        if !encoded.encoder.is_current() || self.reloads.has_changed().unwrap_or(false) {
            return None;
        }
        let len = encoded.batch.len();
        (self.broker_writer.meta, self.has_begun) = (encoded.encoder.meta(), false);
        self.broker_writer.put_all(&mut encoded.batch);
        self.encoder.continue_after(&mut encoded.encoder);
        counter.append(&mut encoded.counter);
        Some(len)
    }

    async fn send(&mut self, _end: ResumeToken) -> Result<(), SinkError> {
        self.has_begun = false;
        self.broker_writer.send().await
    }

    fn is_transactional(&self) -> bool {
        self.broker_writer.broker.is_transactional()
    }

    async fn commit(&mut self, end: ResumeToken) -> Result<(), SinkError> {
        self.position.commit(&mut self.broker_writer, end).await
    }

    async fn unconfirmed(&mut self) -> Result<usize, SinkError> {
        self.broker_writer.unconfirmed()
    }

    async fn wait(&self) {
        self.broker_writer.wait().await;
    }

    async fn close(&mut self) {
        self.broker_writer.close();
        self.settings.shared.batch_ids.skip_issued();
        self.messages.clear();
        self.has_begun = false;
        self.encoder
            .debezium()
            .into_iter()
            .for_each(|it| it.forget_transaction());
        self.registry.iter_mut().for_each(|it| it.http.close());
    }
}

impl<B: Broker> QueueSink<B> {
    pub(crate) fn new(
        broker: B,
        settings: QueueSettings,
        context: &SinkContext,
        reporter: Rc<Reporter>,
    ) -> Self {
        let encoder_settings = EncoderSettings {
            format: settings.format,
            options: FormatOptions {
                time_zone: context.time_zone.clone(),
                canal_gtids: settings.canal_gtids,
                name: settings.routing.topic.clone(),
                debezium: *settings.debezium,
            },
            routing: Arc::new(settings.routing),
            rules: B::RULES,
            shared: Arc::new(SharedState::new(&context.name)),
        };
        let mut reloads = context.reloads.clone();
        reloads.mark_unchanged();
        Self {
            encoder: MessageEncoder::new(encoder_settings.clone()),
            has_begun: false,
            messages: MessageBatch::default(),
            broker_writer: BrokerWriter::new(
                broker,
                settings.max_message_size,
                settings.format == QueueFormat::CanalProtobuf,
                (Rc::clone(&reporter), Arc::clone(&encoder_settings.shared)),
            ),
            settings: encoder_settings,
            position: CommittedPosition::new(context),
            registry: settings.registry.as_ref().map(Registry::new),
            heartbeats: settings.heartbeat_interval.map(|it| (it, Instant::now())),
            on_oversized_row: settings.on_oversized_row,
            reporter,
            reloads,
        }
    }

    #[inline]
    fn begin_batch(&mut self) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.broker_writer.meta = self.settings.shared.batch_ids.next();
            self.encoder.begin(self.broker_writer.meta);
        }
    }

    /// Fills `messages` with those of the change, or else a heartbeat.
    async fn encode(&mut self, change: Option<&Change<'_>>) -> Result<(), SinkError> {
        self.messages.clear();
        loop {
            match self.encoder.encode(change, &mut self.messages) {
                Ok(_) => return Ok(()),
                Err(EncodeError::UnknownSchema(subject)) => {
                    Box::pin(self.register(subject)).await?
                }
                Err(EncodeError::Failed(error)) => return Err(error),
                Err(EncodeError::UnknownTopic(name)) => {
                    Box::pin(self.broker_writer.fetch_topic(&name)).await?;
                }
            }
        }
    }

    async fn register(&mut self, subject: Subject) -> Result<(), SinkError> {
        let _waiting = self
            .reporter
            .waiting_for(format!("the id of the schema for {}", subject.name));
        let id = self
            .registry
            .as_mut()
            .expect("Avro has a registry")
            .id_of(&subject)
            .await?;
        let ids = &mut self.settings.shared.broker().schema_ids;
        if ids.len() == SCHEMAS_MAX {
            ids.clear();
        }
        ids.insert(subject, id);
        Ok(())
    }

    /// As [`Sink::take`], for a change that may have a new topic or a message that is too large.
    async fn put_singly(&mut self, change: &Change<'_>) -> Result<usize, SinkError> {
        self.encode(Some(change)).await?;
        // A transaction must not commit a part of the change that the sink stops at.
        if self.is_transactional() && self.on_oversized_row == OnOversizedRow::Stop {
            for (index, message) in self.messages.messages().enumerate() {
                if self.broker_writer.is_too_large(message) {
                    self.handle_oversized(message, change, self.messages.row_of(index))?;
                }
            }
        }
        let mut len = 0;
        for (index, message) in self.messages.messages().enumerate() {
            match self.broker_writer.put(message).await? {
                PutOutcome::Accepted => len += message.len(),
                PutOutcome::TooLarge => {
                    self.handle_oversized(message, change, self.messages.row_of(index))?;
                }
            }
        }
        self.messages.clear();
        Ok(len)
    }

    /// The message holds only the given `row` of `change`, or a statement.
    #[cold]
    fn handle_oversized(
        &self,
        message: Message<'_>,
        change: &Change<'_>,
        row: usize,
    ) -> Result<(), SinkError> {
        let subject = match change.body {
            ChangeBody::Rows(rows) => self.describe(rows, row),
            _ => "a statement".to_owned(),
        };
        let (file, offset, topic) = (change.file, change.event_info.offset, &message.topic.name);
        let (place, len) = (format!("{file}, offset {offset}"), message.len());
        match self.on_oversized_row {
            OnOversizedRow::Skip => {
                let what =
                    format!("{subject} at {place}: {len} bytes are too many for topic {topic}");
                self.reporter.skipped(&what);
                Ok(())
            }
            OnOversizedRow::Stop => Err(SinkError::Fatal(format!(
                "{place}: {subject} makes a message of {len} bytes, too large for topic {topic}; \
                 raise the broker's limit and `max_message_size`, exclude the large column, or set \
                 on_oversized_row = \"skip\", then run `binrelay reload`"
            ))),
        }
    }

    fn describe(&self, rows: Rows<'_>, row: usize) -> String {
        let (layout, (before, after)) = (rows.layout, rows.images(row));
        let parts = layout.key.iter().map(|field| {
            let mut text = Vec::new();
            if let Cell::Bytes(bytes) = field.latest(before, after) {
                // This cannot fail, since the value was just encoded into the message.
                _ = (field.codec.decode(bytes)).and_then(|value| {
                    put_value::<false>(&mut text, value, &self.settings.options.time_zone)
                });
            }
            let (name, text) = (&layout.column(field).name, String::from_utf8_lossy(&text));
            format!("{name}={text:.QUOTED_CHARS_MAX$}")
        });
        let key = parts.collect::<Vec<_>>().join(", ");
        let table = crate::full_name(&layout.table.name);
        match key.is_empty() {
            true => format!("row {} of an event of {table}", rows.token_at(row).row + 1),
            false => format!("the row of {table} with {key}"),
        }
    }
}
