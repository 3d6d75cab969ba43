//! The keys that all queue sinks share: the format, and each message's topic and partition.

use serde::Deserialize;
use sinks::queue::broker::TopicNameRules;
use sinks::queue::routing::{PartitionCount, Routing, RoutingRule, parse_rules};
use sinks::settings::{OnOversizedRow, QueueFormat, QueueSettings};

use super::de::{Parsed, parsed};
use super::document::Entry;
use super::keys::{Keys, keys_of};
use super::values::Size;
use super::{ConfigError, debezium};

parsed! {
    Partition(u32) = partition;
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct QueueKeys {
    format: QueueFormat,
    partition: Option<Partition>,
    database_hash: Option<bool>,
    partitions: Option<Parsed<PartitionCount>>,
    max_message_size: Option<Size>,
    on_oversized_row: OnOversizedRow,
    canal_gtids: bool,
}

const CANAL_ONLY: Keys = &[
    "dynamic_topic",
    "partition",
    "partition_hash",
    "database_hash",
    "partitions",
    "topic_partitions",
    "canal_gtids",
];
const JSON_ONLY: Keys = &["schemas", "key_schemas"];
const AVRO_ONLY: Keys = &["schema_registry"];

/// `own` are the keys that this type of sink adds.
pub(super) fn check_keys(section: &Entry<'_>, own: &[Keys]) -> Result<(), ConfigError> {
    let shared = [
        &["type", "topic"][..],
        keys_of::<QueueKeys>(),
        CANAL_ONLY,
        JSON_ONLY,
        AVRO_ONLY,
    ];
    section.check_keys(&[own, &shared, &debezium::keys()].concat())
}

/// `topic` is the default of that key.
pub(super) fn settings(
    section: &Entry<'_>,
    names: &TopicNameRules,
    topic: Option<&str>,
) -> Result<QueueSettings, ConfigError> {
    let keys: QueueKeys = section.read()?;
    let is_debezium = keys.format.is_debezium();
    let unused_keys = match keys.format {
        QueueFormat::CanalJson | QueueFormat::CanalProtobuf => {
            [&debezium::keys()[..], &[JSON_ONLY, AVRO_ONLY]].concat()
        }
        QueueFormat::DebeziumJson => vec![CANAL_ONLY, AVRO_ONLY],
        QueueFormat::DebeziumAvro => vec![CANAL_ONLY, JSON_ONLY],
    };
    let is_unused = |entry: &Entry<'_>| unused_keys.iter().any(|it| it.contains(&entry.key));
    for unused in section.children()?.into_iter().filter(is_unused) {
        unused.warn("it has no effect in this `format`; remove it");
    }
    let topic = match (section.get("topic"), topic) {
        (Some(entry), _) => entry.parse(|text| names.check(text).map(|()| text.to_owned()))?,
        (None, Some(default)) => default.to_owned(),
        (None, None) => {
            return Err(section
                .error("`topic` is missing; name the topic, or for debezium-json their prefix"));
        }
    };
    let routing = Routing {
        topic,
        topic_rules: rules(section, "dynamic_topic")?,
        partition: keys.partition.map_or(0, |it| it.0),
        hash_rules: rules(section, "partition_hash")?,
        hashes_database: keys.database_hash.unwrap_or(true),
        count: keys.partitions.map_or(PartitionCount::Given(1), |it| it.0),
        count_rules: rules(section, "topic_partitions")?,
    };
    let given = |key| section.get(key).filter(|_| !is_debezium);
    if let Some(hash) = given("partition_hash")
        && given("partitions").or(given("topic_partitions")).is_none()
    {
        hash.warn(
            "without `partitions` every row goes to partition 0, as in Canal; set it to a number, \
             or to \"auto\" for as many as each topic has",
        );
    }
    let (options, heartbeat_interval) = debezium::options(section, keys.format)?;
    Ok(QueueSettings {
        format: keys.format,
        routing,
        max_message_size: keys.max_message_size.map(|it| it.0 as usize),
        on_oversized_row: keys.on_oversized_row,
        canal_gtids: keys.canal_gtids,
        debezium: if is_debezium {
            options.into()
        } else {
            Box::default()
        },
        heartbeat_interval: heartbeat_interval.filter(|_| is_debezium),
        registry: (keys.format == QueueFormat::DebeziumAvro)
            .then(|| debezium::registry(section))
            .transpose()?,
    })
}

fn rules<R: RoutingRule>(section: &Entry<'_>, key: &str) -> Result<Vec<R>, ConfigError> {
    let read = |item: &Entry<'_>| item.parse(|text| parse_rules(text, &mut |hint| item.warn(hint)));
    Ok(section
        .read_list(key, read)?
        .into_iter()
        .flatten()
        .collect())
}

fn partition(text: &str) -> Result<u32, String> {
    let number = text.trim().parse::<i32>().ok();
    (number.and_then(|number| number.try_into().ok()))
        .ok_or_else(|| format!("{text:?} is not a partition; give a number from 0"))
}
