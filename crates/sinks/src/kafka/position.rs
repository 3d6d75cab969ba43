//! The topic in which an exactly-once sink commits its checkpoint together with its messages.

use std::time::{Duration, Instant};

use cdc::change::Checkpoint;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset, TopicPartitionList};

use super::delivery_reports::DeliveryReports;
use super::properties;
use crate::SinkError;
use crate::settings::KafkaSettings;

/// The key of every record, so that compaction keeps only the last.
pub(super) const KEY: &[u8] = b"position";
const REQUEST_TIME_MAX: Duration = Duration::from_secs(3);
const READ_TIME_MAX: Duration = Duration::from_secs(10);
/// How many offsets before the end the first attempt reads. Each transaction takes two.
const FIRST_WINDOW: i64 = 64;

type PositionConsumer = BaseConsumer<DeliveryReports>;

impl ConsumerContext for DeliveryReports {}

/// The last committed checkpoint. It changes nothing.
pub(crate) async fn read(settings: &KafkaSettings) -> Result<Option<Checkpoint>, SinkError> {
    let topic = &settings.position_topic;
    let found = last_value(settings).await.map_err(|error| {
        SinkError::Transient(format!(
            "cannot read the position from topic {topic}: {error}; check the brokers, and grant the \
             user Read and Describe on it"
        ))
    })?;
    let parsed = found.map(|json| serde_json::from_slice(&json)).transpose();
    parsed.map_err(|error| {
        SinkError::Blocked(format!(
            "the last record of topic {topic} is not a position ({error}); set another \
             `position_topic`, and choose where to resume with `binrelay seek`"
        ))
    })
}

async fn last_value(settings: &KafkaSettings) -> Result<Option<Vec<u8>>, KafkaError> {
    let topic = &settings.position_topic;
    let consumer: PositionConsumer =
        properties::consumer_config(settings).create_with_context(DeliveryReports::default())?;
    let metadata = consumer.fetch_metadata(Some(topic), REQUEST_TIME_MAX)?;
    match (metadata.topics().first().and_then(|it| it.error())).map(Code::from) {
        Some(Code::UnknownTopicOrPartition) => return Ok(None),
        Some(code) => return Err(KafkaError::MetadataFetch(code)),
        None => {}
    }
    let (first, end) = consumer.fetch_watermarks(topic, 0, REQUEST_TIME_MAX)?;
    let (mut window, mut from) = (FIRST_WINDOW, end);
    // Aborted transactions may fill a window.
    while from > first {
        (from, window) = (first.max(end - window), window.saturating_mul(16));
        if let Some(value) = last_value_from(&consumer, topic, from).await? {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

async fn last_value_from(
    consumer: &PositionConsumer,
    topic: &str,
    offset: i64,
) -> Result<Option<Vec<u8>>, KafkaError> {
    let mut assignment = TopicPartitionList::new();
    assignment.add_partition_offset(topic, 0, Offset::Offset(offset))?;
    consumer.assign(&assignment)?;
    let (since, mut last) = (Instant::now(), None);
    while since.elapsed() < READ_TIME_MAX {
        match consumer.poll(Duration::from_millis(100)) {
            Some(Ok(record)) => last = record.payload().map(<[u8]>::to_vec),
            Some(Err(KafkaError::PartitionEOF(_))) => return Ok(last),
            // It joins no group and commits no offset.
            Some(Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed))) | None => {
                tokio::task::yield_now().await;
            }
            Some(Err(error)) => return Err(error),
        }
    }
    Err(KafkaError::MessageConsumption(Code::OperationTimedOut))
}

/// Creates the topic as a compacted one, unless it exists.
pub(super) async fn create_topic(settings: &KafkaSettings) -> Result<(), SinkError> {
    let name = &settings.position_topic;
    let created = async {
        let admin: AdminClient<_> =
            properties::base_config(settings).create_with_context(DeliveryReports::default())?;
        let topic = NewTopic::new(name, 1, TopicReplication::Fixed(-1))
            .set("cleanup.policy", "compact")
            .set("segment.bytes", "16777216");
        let options = AdminOptions::new().request_timeout(Some(READ_TIME_MAX));
        match admin.create_topics([&topic], &options).await?.pop() {
            // An administrator may have created it. The first commit shows whether that is so.
            Some(Err((_, Code::TopicAlreadyExists | Code::TopicAuthorizationFailed))) => Ok(()),
            Some(Err((_, code))) => Err(KafkaError::AdminOp(code)),
            _ => Ok(()),
        }
    };
    created.await.map_err(|error| {
        SinkError::Transient(format!(
            "cannot create topic {name} for the position: {error}; create it with one partition and \
             cleanup.policy=compact"
        ))
    })
}
