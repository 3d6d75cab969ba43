//! Turns changes into routed messages. It does no I/O, so any thread can run it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cdc::change::format::debezium::Debezium;
use cdc::change::format::{BatchIds, FormatOptions, MessageMeta};
use cdc::change::parallel::SegmentEncoder;
use cdc::change::{Change, StreamError};
use cdc::counter::ChangeCounter;
use foldhash::{HashMap, HashSet};

use super::broker::{BrokerRules, MessageBatch, Topic};
use super::canal::CanalWriter;
use super::debezium::DebeziumWriter;
use super::registry::Subject;
use super::routing::Routing;
use crate::SinkError;
use crate::settings::QueueFormat;

const WARNED_MAX: usize = 4096;

/// What a sink has learned from its broker, for all its encoders.
#[derive(Default)]
pub(super) struct BrokerState {
    pub topics: HashMap<String, Arc<Topic>>,
    pub schema_ids: HashMap<Subject, u32>,
    /// Longer messages should be split if possible.
    pub soft_len_max: usize,
    /// Rises when topics are forgotten, as they are after the limit has changed.
    generation: u64,
}

impl BrokerState {
    /// Makes every encoder look its topics up again. Returns those that were known.
    pub(super) fn forget_topics(&mut self) -> HashMap<String, Arc<Topic>> {
        self.generation += 1;
        std::mem::take(&mut self.topics)
    }
}

/// The state that a sink shares with its encoders.
pub(super) struct SharedState {
    broker: Mutex<BrokerState>,
    subscription: String,
    /// The warnings about the current routes. Each encoder finds them.
    warned: Mutex<HashSet<String>>,
    pub batch_ids: BatchIds,
}

impl SharedState {
    pub(super) fn new(subscription: &str) -> Self {
        Self {
            broker: Mutex::default(),
            subscription: subscription.to_owned(),
            warned: Mutex::default(),
            batch_ids: BatchIds::default(),
        }
    }

    pub(super) fn broker(&self) -> MutexGuard<'_, BrokerState> {
        self.broker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Logs each distinct warning once.
    pub(super) fn warn(&self, message: String) {
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        if warned.len() == WARNED_MAX {
            warned.clear();
        }
        if warned.insert(message.clone()) {
            tracing::warn!("sink {}: {message}", self.subscription);
        }
    }
}

/// Why a change was not encoded.
pub(super) enum EncodeError {
    /// Ask the broker about the topic with this name, and try again.
    UnknownTopic(String),
    /// Ask the schema registry, and try again.
    UnknownSchema(Subject),
    Failed(SinkError),
}

impl From<StreamError> for EncodeError {
    fn from(error: StreamError) -> Self {
        Self::Failed(error.into())
    }
}

/// What a format writer needs besides the change.
pub(super) struct EncodeContext {
    pub shared: Arc<SharedState>,
    pub rules: BrokerRules,
    pub meta: MessageMeta,
    /// These two are as in the [`BrokerState`] when the batch began.
    pub soft_len_max: usize,
    generation: u64,
}

impl EncodeContext {
    pub(super) fn topic(&self, name: &str) -> Result<Arc<Topic>, EncodeError> {
        let known = self.shared.broker().topics.get(name).cloned();
        known.ok_or_else(|| EncodeError::UnknownTopic(name.to_owned()))
    }
}

/// The settings from which each of a sink's encoders is made.
#[derive(Clone)]
pub(super) struct EncoderSettings {
    pub format: QueueFormat,
    pub routing: Arc<Routing>,
    pub options: FormatOptions,
    pub rules: BrokerRules,
    pub shared: Arc<SharedState>,
}

enum FormatWriter {
    Canal(Box<CanalWriter>),
    Debezium(Box<DebeziumWriter>),
}

/// Encodes changes in one format, and chooses their topics and partitions.
pub(super) struct MessageEncoder {
    writer: FormatWriter,
    context: EncodeContext,
}

impl MessageEncoder {
    pub(super) fn new(settings: EncoderSettings) -> Self {
        let (routing, options) = (settings.routing, settings.options);
        Self {
            writer: match settings.format {
                QueueFormat::DebeziumJson | QueueFormat::DebeziumAvro => {
                    FormatWriter::Debezium(DebeziumWriter::new(options).into())
                }
                format => FormatWriter::Canal(CanalWriter::new(format, routing, options).into()),
            },
            context: EncodeContext {
                shared: settings.shared,
                rules: settings.rules,
                meta: MessageMeta::default(),
                soft_len_max: 0,
                generation: 0,
            },
        }
    }

    /// Starts on a batch, with what is known of the broker now.
    pub(super) fn begin(&mut self, meta: MessageMeta) {
        let broker = self.context.shared.broker();
        (self.context.meta, self.context.soft_len_max) = (meta, broker.soft_len_max);
        if std::mem::replace(&mut self.context.generation, broker.generation) != broker.generation {
            match &mut self.writer {
                FormatWriter::Canal(writer) => writer.clear_routes(),
                FormatWriter::Debezium(writer) => writer.clear_routes(),
            }
        }
    }

    pub(super) fn meta(&self) -> MessageMeta {
        self.context.meta
    }

    /// Whether its messages were routed and split as they would be now.
    pub(super) fn is_current(&self) -> bool {
        self.context.generation == self.context.shared.broker().generation
    }

    /// Adds all messages of the change, or none. Returns whether each is within the soft limit.
    /// Without a change, it adds a heartbeat.
    #[inline]
    pub(super) fn encode(
        &mut self,
        change: Option<&Change<'_>>,
        batch: &mut MessageBatch,
    ) -> Result<bool, EncodeError> {
        let count = batch.count();
        let written = match &mut self.writer {
            FormatWriter::Canal(writer) => {
                change.map_or(Ok(()), |it| writer.write(it, &self.context, batch))
            }
            FormatWriter::Debezium(writer) => writer.write(change, &self.context, batch),
        };
        written.inspect_err(|_| batch.truncate(count))?;
        Ok((count..batch.count()).all(|it| batch.message(it).len() <= self.context.soft_len_max))
    }

    /// Continues as if it had encoded what `other` has since the last call.
    pub(super) fn continue_after(&mut self, other: &mut Self) {
        if let (Some(own), Some(other)) = (self.debezium(), other.debezium()) {
            own.continue_after(other);
        }
    }

    pub(super) fn debezium(&mut self) -> Option<&mut Debezium> {
        match &mut self.writer {
            FormatWriter::Debezium(writer) => Some(&mut writer.encoder),
            FormatWriter::Canal(_) => None,
        }
    }
}

/// Encodes a segment as one batch. It leaves new topics and large messages to the sink.
pub(super) struct BatchEncoder {
    pub encoder: MessageEncoder,
    pub batch: MessageBatch,
    pub counter: ChangeCounter,
}

impl SegmentEncoder for BatchEncoder {
    fn begin(&mut self) {
        (self.encoder).begin(self.encoder.context.shared.batch_ids.issue());
        self.batch.clear();
        self.counter = ChangeCounter::default();
    }

    fn encode(&mut self, change: &Change<'_>) -> bool {
        let count = self.batch.count();
        let fits = matches!(self.encoder.encode(Some(change), &mut self.batch), Ok(true));
        match fits {
            true => self.counter.add(change, change.token),
            false => self.batch.truncate(count),
        }
        fits
    }

    fn announce(&mut self) {
        (self.encoder.context.shared.batch_ids).deliver(self.encoder.meta());
    }

    fn output_len(&self) -> usize {
        self.batch.len()
    }
}
