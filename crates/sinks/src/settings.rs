//! The validated settings of each kind of sink.

use std::time::Duration;

use cdc::change::format::debezium::options::DebeziumOptions;
use cdc::url::Secret;

use super::elasticsearch::ElasticsearchSettings;
use super::hbase::HbaseSettings;
use super::queue::registry::RegistrySettings;
use super::queue::routing::Routing;
use super::webhook::WebhookSettings;

/// A subscription's sink and its settings.
#[derive(Debug, Clone)]
pub enum SinkSettings {
    #[cfg(feature = "kafka")]
    Kafka(KafkaSettings, QueueSettings),
    RocketMq(RocketMqSettings, QueueSettings),
    #[cfg(feature = "rabbitmq")]
    RabbitMq(super::rabbitmq::RabbitMqSettings, QueueSettings),
    #[cfg(feature = "pulsar")]
    Pulsar(super::pulsar::PulsarSettings, QueueSettings),
    Webhook(WebhookSettings, QueueSettings),
    #[cfg(feature = "redis")]
    Redis(super::redis::RedisSettings),
    Elasticsearch(ElasticsearchSettings),
    Hbase(HbaseSettings),
    #[cfg(feature = "sql")]
    Sql(Box<super::sql::settings::SqlSettings>),
}

impl SinkSettings {
    pub(crate) fn queue(&self) -> Option<&QueueSettings> {
        match self {
            #[cfg(feature = "kafka")]
            Self::Kafka(_, queue) => Some(queue),
            #[cfg(feature = "rabbitmq")]
            Self::RabbitMq(_, queue) => Some(queue),
            #[cfg(feature = "pulsar")]
            Self::Pulsar(_, queue) => Some(queue),
            Self::RocketMq(_, queue) | Self::Webhook(_, queue) => Some(queue),
            _ => None,
        }
    }

    /// Whether the sink runs the source's DDL.
    pub fn is_mirror(&self) -> bool {
        match self {
            #[cfg(feature = "sql")]
            Self::Sql(settings) => settings.is_mirror,
            _ => false,
        }
    }

    /// Whether the sink creates and alters tables in PostgreSQL.
    pub fn is_postgres_mirror(&self) -> bool {
        match self {
            #[cfg(feature = "sql")]
            Self::Sql(settings) => settings.is_postgres_mirror,
            _ => false,
        }
    }
}

/// How to connect to Kafka.
#[cfg(feature = "kafka")]
#[derive(Debug, Clone)]
pub struct KafkaSettings {
    /// Each is `host:port`.
    pub brokers: Vec<String>,
    /// Passed to librdkafka. Any value may be a password.
    pub properties: Vec<(String, Secret)>,
    /// `None`: only in a cluster, where the transactional id also fences earlier leaders.
    pub exactly_once: Option<bool>,
    /// Holds the position of an exactly-once sink, and names its default transactional id.
    pub position_topic: String,
}

/// How to connect to RocketMQ.
#[derive(Debug, Clone)]
pub struct RocketMqSettings {
    pub name_servers: Vec<String>,
    pub producer_group: String,
    pub namespace: Option<String>,
    pub tag: Option<String>,
    /// The access key and the secret key.
    pub credentials: Option<(String, Secret)>,
    pub on_unreplicated: OnUnreplicated,
}

/// What to do when a master has stored messages, but has not flushed or replicated them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnUnreplicated {
    #[default]
    Retry,
    Accept,
}

/// The settings that all queue sinks have.
#[derive(Debug, Clone)]
pub struct QueueSettings {
    pub format: QueueFormat,
    /// For Debezium's format, its `topic` is the topic prefix.
    pub routing: Routing,
    pub max_message_size: Option<usize>,
    pub on_oversized_row: OnOversizedRow,
    pub canal_gtids: bool,
    pub debezium: Box<DebeziumOptions>,
    pub heartbeat_interval: Option<Duration>,
    /// Set for `debezium-avro`.
    pub registry: Option<RegistrySettings>,
}

/// A queue sink's `format` setting.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum QueueFormat {
    #[default]
    CanalJson,
    CanalProtobuf,
    DebeziumJson,
    DebeziumAvro,
}

impl QueueFormat {
    pub fn is_debezium(self) -> bool {
        matches!(self, Self::DebeziumJson | Self::DebeziumAvro)
    }
}

/// What to do with a row whose message exceeds the broker's size limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnOversizedRow {
    #[default]
    Stop,
    Skip,
}
