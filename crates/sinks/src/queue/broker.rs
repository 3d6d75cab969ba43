//! The interface of a message queue client, and the messages that it sends.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use cdc::change::Checkpoint;
use cdc::change::format::debezium::Headers;

use crate::{SinkError, TICK};

/// A message queue's producer. It must store each partition's messages in the order given.
pub(crate) trait Broker {
    const RULES: BrokerRules;
    /// Above this size, a broker with default settings closes the connection instead of responding.
    const MESSAGE_LEN_MAX: usize;

    /// Connects again. Messages may be grouped into requests of about `soft_len_max` bytes.
    async fn open(&mut self, soft_len_max: usize) -> Result<(), SinkError>;

    /// Whether messages become visible only at [`Broker::commit`].
    fn is_transactional(&self) -> bool {
        false
    }

    /// Called after `open` if it is transactional. Returns the position of the last commit.
    async fn recover(&mut self) -> Result<Option<Checkpoint>, SinkError> {
        Ok(None)
    }

    fn has_uncommitted(&self) -> bool {
        false
    }

    /// Commits what was sent and confirmed, together with `end`.
    async fn commit(&mut self, _end: &Checkpoint) -> Result<(), SendError> {
        Ok(())
    }

    /// The topic's partition count, which is at least one.
    async fn partitions(&mut self, topic: &str) -> Result<u32, SinkError>;

    /// Called after a reload, so that `partitions` no longer answers from a cache.
    fn refresh_partitions(&mut self) {}

    /// Sends one batch, which may be empty. It may keep the batch until that is confirmed.
    async fn send(&mut self, batch: &Rc<MessageBatch>) -> Result<(), SendError>;

    /// How many of the latest batches are unconfirmed.
    fn unconfirmed(&mut self) -> Result<usize, SendError>;

    /// Completes when `unconfirmed` should be called again, after [`TICK`] at most. Cancel safe.
    async fn wait(&self) {
        tokio::time::sleep(TICK).await;
    }

    fn close(&mut self);
}

/// What a broker accepts.
#[derive(Clone, Copy)]
pub(crate) struct BrokerRules {
    pub topics: TopicNameRules,
    /// Whether a partition number beyond the topic's count wraps around.
    pub wraps_partitions: bool,
    /// Whether a message may have no value.
    pub takes_tombstones: bool,
}

/// Why a batch was not stored. The producer must be opened again afterwards.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SendError {
    /// A request of at most this many bytes was rejected as too large.
    TooLarge(usize),
    Other(String),
}

/// A broker's rules for topic names. Letters, digits, `_` and `-` are always allowed.
#[derive(Clone, Copy)]
pub struct TopicNameRules {
    len_max: usize,
    pub has_dots: bool,
    allows_any_character: bool,
}

pub const KAFKA_TOPICS: TopicNameRules = TopicNameRules {
    len_max: 249,
    has_dots: true,
    allows_any_character: false,
};

/// As for AMQP's routing keys.
pub const ANY_TOPICS: TopicNameRules = TopicNameRules {
    len_max: 255,
    has_dots: true,
    allows_any_character: true,
};

/// RocketMQ also allows `%` and `|`, but `%` selects a namespace or a consumer group's topic.
pub const ROCKETMQ_TOPICS: TopicNameRules = TopicNameRules {
    len_max: 127,
    has_dots: false,
    allows_any_character: false,
};

impl TopicNameRules {
    /// Debezium's name for a topic, as the broker can have it.
    pub(super) fn adjust(&self, name: &str) -> Result<String, String> {
        let name = name.replace('.', if self.has_dots { "." } else { "_" });
        self.check(&name).map(|()| name)
    }

    pub fn check(&self, name: &str) -> Result<(), String> {
        let is_allowed = |byte: u8| {
            byte.is_ascii_alphanumeric() || b"_-".contains(&byte) || self.has_dots && byte == b'.'
        };
        let fits = (1..=self.len_max).contains(&name.len()) && !matches!(name, "." | "..");
        (fits && (self.allows_any_character || name.bytes().all(is_allowed)))
            .then_some(())
            .ok_or_else(|| {
                let (len, dots) = (self.len_max, if self.has_dots { "`.`, " } else { "" });
                format!(
                    "the broker does not allow the name {name:?}; it allows only up to {len} \
                     ASCII letters, digits, {dots}`_` and `-`"
                )
            })
    }
}

/// A topic's name and partition count.
#[derive(Debug)]
pub struct Topic {
    pub name: String,
    pub partitions: u32,
}

pub(crate) fn missing_partition(topic: &str, partition: u32, count: u32) -> String {
    format!(
        "topic {topic} has no partition {partition}, as it has only {count}; add partitions to it, \
         or lower `partition`, `partitions` or `topic_partitions`"
    )
}

/// A message and its destination.
#[derive(Debug, Clone, Copy)]
pub struct Message<'a> {
    pub topic: &'a Arc<Topic>,
    pub partition: u32,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
}

impl Message<'_> {
    /// An upper bound on the framing that a broker adds to a message.
    pub(crate) const OVERHEAD: usize = 100;

    pub(crate) fn len(&self) -> usize {
        let len = |part: Option<&[u8]>| part.map_or(0, <[u8]>::len);
        len(self.key) + len(self.value) + self.headers.0.len() + Self::OVERHEAD
    }
}

/// Messages in stream order, stored in one buffer.
#[derive(Default)]
pub struct MessageBatch {
    bytes: Vec<u8>,
    entries: Vec<MessageEntry>,
}

/// A message whose key and value are in a batch's buffer.
pub(super) struct MessageEntry {
    pub topic: Arc<Topic>,
    pub partition: u32,
    /// The first row of its change that it holds.
    pub row: usize,
    pub key: Option<Range<usize>>,
    pub value: Option<Range<usize>>,
    /// They end the message, even if there are none.
    pub headers: Range<usize>,
}

/// The capacity that a reused buffer may keep after a large message.
pub(crate) const RETAINED_CAPACITY: usize = 2 << 20;

impl MessageBatch {
    #[inline]
    pub fn push(&mut self, message: Message<'_>) {
        let mut store = |part: &[u8]| {
            self.bytes.extend_from_slice(part);
            self.bytes.len() - part.len()..self.bytes.len()
        };
        let entry = MessageEntry {
            topic: Arc::clone(message.topic),
            partition: message.partition,
            row: 0,
            key: message.key.map(&mut store),
            value: message.value.map(&mut store),
            headers: store(message.headers.0),
        };
        self.entries.push(entry);
    }

    /// For writing a message in place, before [`MessageBatch::push_written`].
    #[inline]
    pub(super) fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    #[inline]
    pub(super) fn push_written(&mut self, entry: MessageEntry) {
        self.entries.push(entry);
    }

    #[inline]
    pub(super) fn count(&self) -> usize {
        self.entries.len()
    }

    /// About the sum of [`Message::len`].
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.bytes.len() + self.entries.len() * Message::OVERHEAD
    }

    /// Keeps the first `count` messages, and frees the memory of large ones after them.
    pub(super) fn truncate(&mut self, count: usize) {
        self.entries.truncate(count);
        self.bytes
            .truncate(self.entries.last().map_or(0, |it| it.headers.end));
        self.bytes.shrink_to(RETAINED_CAPACITY);
    }

    pub(super) fn clear(&mut self) {
        self.truncate(0);
    }

    /// As [`MessageEntry::row`].
    pub(super) fn row_of(&self, index: usize) -> usize {
        self.entries[index].row
    }

    /// An empty batch with room for slightly more than this one holds.
    pub(crate) fn with_similar_capacity(&self) -> Self {
        Self {
            bytes: Vec::with_capacity((self.bytes.len() * 9 / 8).min(RETAINED_CAPACITY)),
            entries: Vec::with_capacity(self.entries.len() * 9 / 8),
        }
    }

    #[inline]
    pub fn message(&self, index: usize) -> Message<'_> {
        let entry = &self.entries[index];
        Message {
            topic: &entry.topic,
            partition: entry.partition,
            key: entry.key.clone().map(|range| &self.bytes[range]),
            value: entry.value.clone().map(|range| &self.bytes[range]),
            headers: Headers(&self.bytes[entry.headers.clone()]),
        }
    }

    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        (0..self.entries.len()).map(|index| self.message(index))
    }
}
