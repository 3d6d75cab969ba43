//! Batches messages for a broker, and discovers the broker's size limit.
//!
//! A producer cannot query that limit. Messages are kept below `soft_len_max`, which is halved
//! whenever the broker rejects one. A message that cannot be split that small is sent alone, so
//! that a rejection refers to exactly that message.

use std::rc::Rc;
use std::sync::Arc;

use cdc::change::format::MessageMeta;
use foldhash::HashMap;

use super::broker::{Broker, Message, MessageBatch, SendError, Topic};
use super::encoder::SharedState;
use super::packets::PacketBuilder;
use crate::SinkError;
use crate::reporter::Reporter;

/// Below the default limits of Kafka and RocketMQ.
const SOFT_LEN_MAX: usize = 1_000_000;
const TOPICS_MAX: usize = 100_000;

/// Wraps a [`Broker`] with the current batch and a cache of topics.
pub(super) struct BrokerWriter<B> {
    pub broker: B,
    reporter: Rc<Reporter>,
    shared: Arc<SharedState>,
    /// The topics cached before the last reload that have not been used since.
    stale_topics: HashMap<String, Arc<Topic>>,
    batch: MessageBatch,
    /// Set for `canal-protobuf`, where several entries share one packet.
    packets: Option<PacketBuilder>,
    soft_len_max: usize,
    message_len_max: usize,
    /// The current batch's ID and time.
    pub meta: MessageMeta,
}

/// Whether a message fits the broker's size limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(super) enum PutOutcome {
    Accepted,
    TooLarge,
}

impl<B: Broker> BrokerWriter<B> {
    pub(super) fn new(
        broker: B,
        message_len_max: Option<usize>,
        uses_packets: bool,
        (reporter, shared): (Rc<Reporter>, Arc<SharedState>),
    ) -> Self {
        let message_len_max = message_len_max.unwrap_or(B::MESSAGE_LEN_MAX);
        Self {
            broker,
            reporter,
            shared,
            stale_topics: HashMap::default(),
            batch: MessageBatch::default(),
            packets: uses_packets.then(PacketBuilder::default),
            soft_len_max: SOFT_LEN_MAX.min(message_len_max),
            message_len_max,
            meta: MessageMeta::default(),
        }
    }

    pub(super) async fn open(&mut self) -> Result<(), SinkError> {
        self.shared.broker().soft_len_max = self.soft_len_max;
        self.broker.open(self.soft_len_max).await
    }

    pub(super) fn close(&mut self) {
        self.broker.close();
        self.shared.broker().forget_topics();
        self.batch = MessageBatch::default();
        self.packets
            .iter_mut()
            .for_each(|it| *it = PacketBuilder::default());
    }

    /// Asks the broker about a topic, and tells the encoders.
    pub(super) async fn fetch_topic(&mut self, name: &str) -> Result<(), SinkError> {
        let _waiting = (self.reporter).waiting_for(format!("the partitions of topic {name}"));
        let partitions = self.broker.partitions(name).await?;
        let former = self.stale_topics.remove(name).map(|it| it.partitions);
        if let Some(former) = former.filter(|it| *it != partitions) {
            self.reporter.warn(&format!(
                "topic {name} has {partitions} partitions, and had {former}; a key that moves has \
                 its earlier changes in its old partition"
            ));
        }
        let topic = Arc::new(Topic {
            partitions,
            name: name.to_owned(),
        });
        let topics = &mut self.shared.broker().topics;
        if topics.len() >= TOPICS_MAX {
            topics.clear();
        }
        topics.insert(name.to_owned(), topic);
        Ok(())
    }

    /// Discards the cached partition counts. It first waits for all confirmations, so that no
    /// change reaches a key's new partition before an earlier change has reached the old one.
    pub(crate) async fn refresh_partitions(&mut self) -> Result<(), SinkError> {
        let _waiting =
            (self.reporter).waiting_for("confirmations, before it refreshes partition counts");
        if let Err(error) = self.flush_and_wait().await {
            return Err(self.handle_send_error(error));
        }
        let topics = self.shared.broker().forget_topics();
        if !topics.is_empty() {
            self.stale_topics = topics;
        }
        self.broker.refresh_partitions();
        Ok(())
    }

    /// The batch, if messages within the soft limit can be written straight into it.
    #[inline]
    pub(super) fn direct_batch(&mut self) -> Option<&mut MessageBatch> {
        self.packets.is_none().then_some(&mut self.batch)
    }

    /// Adds messages that are within the soft limit. It may take their buffer.
    pub(super) fn put_all(&mut self, messages: &mut MessageBatch) {
        match self.direct_batch().filter(|it| it.count() == 0) {
            Some(batch) => *batch = std::mem::replace(messages, messages.with_similar_capacity()),
            None => messages.messages().for_each(|it| self.append(it)),
        }
    }

    #[inline]
    pub(super) async fn put(&mut self, message: Message<'_>) -> Result<PutOutcome, SinkError> {
        if message.len() <= self.soft_len_max {
            self.append(message);
            return Ok(PutOutcome::Accepted);
        }
        if self.is_too_large(message) {
            return Ok(PutOutcome::TooLarge);
        }
        Box::pin(self.send_alone(message)).await
    }

    /// Whether the broker is known to reject it.
    pub(super) fn is_too_large(&self, message: Message<'_>) -> bool {
        message.len() > self.message_len_max
    }

    #[inline]
    fn append(&mut self, message: Message<'_>) {
        match &mut self.packets {
            Some(packets) => packets.add(message, self.meta, self.soft_len_max, &mut self.batch),
            None => self.batch.push(message),
        }
    }

    async fn send_alone(&mut self, message: Message<'_>) -> Result<PutOutcome, SinkError> {
        if let Err(error) = self.flush_and_wait().await {
            return Err(self.handle_send_error(error));
        }
        self.append(message);
        match self.flush_and_wait().await {
            Ok(()) => Ok(PutOutcome::Accepted),
            // The rejection has aborted the transaction, with the messages before this one.
            Err(SendError::TooLarge(_)) if self.broker.is_transactional() => {
                self.message_len_max = message.len() - 1;
                Err(SinkError::Transient(format!(
                    "the broker has rejected a message of {} bytes",
                    message.len()
                )))
            }
            Err(SendError::TooLarge(_)) => match self.open().await {
                Ok(()) => Ok(PutOutcome::TooLarge),
                Err(error) => Err(SinkError::Transient(error.to_string())),
            },
            Err(other) => Err(self.handle_send_error(other)),
        }
    }

    async fn flush_and_wait(&mut self) -> Result<(), SendError> {
        self.flush().await?;
        while self.broker.unconfirmed()? > 0 {
            self.broker.wait().await;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), SendError> {
        if let Some(packets) = &mut self.packets {
            packets.seal_all(self.meta, &mut self.batch);
        }
        let next = self.batch.with_similar_capacity();
        let batch = Rc::new(std::mem::replace(&mut self.batch, next));
        self.broker.send(&batch).await
    }

    pub(super) async fn send(&mut self) -> Result<(), SinkError> {
        let sent = self.flush().await;
        sent.map_err(|error| self.handle_send_error(error))
    }

    pub(crate) fn unconfirmed(&mut self) -> Result<usize, SinkError> {
        let count = self.broker.unconfirmed();
        count.map_err(|error| self.handle_send_error(error))
    }

    pub(super) async fn wait(&self) {
        self.broker.wait().await;
    }

    pub(super) fn handle_send_error(&mut self, error: SendError) -> SinkError {
        SinkError::Transient(match error {
            SendError::Other(cause) => cause,
            SendError::TooLarge(len) => {
                self.soft_len_max = (self.soft_len_max.min(len) / 2).max(1);
                format!(
                    "the broker's size limit is lower than assumed, so messages are now split at \
                     {} bytes; set `max_message_size` to that limit to save these attempts",
                    self.soft_len_max
                )
            }
        })
    }
}
