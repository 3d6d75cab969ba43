//! The `[subscription.NAME.sink]` section.

use cdc::change::format::debezium::DecimalMode;
use cdc::url::Secret;
use serde::Deserialize;
use sinks::queue::broker::{ROCKETMQ_TOPICS, TopicNameRules};
use sinks::queue::routing::{PartitionCount, Routing, RoutingRule, parse_rules};
use sinks::settings::{OnOversizedRow, OnUnreplicated};
use sinks::settings::{QueueFormat, QueueSettings, RocketMqSettings, SinkSettings};

use super::de::{FlagValue, NonEmpty, Parsed, parsed};
use super::document::Entry;
use super::keys::{self, Keys, keys_of};
use super::values::Size;
use super::{ConfigError, keyed};

const TYPES: [&str; 5] = ["kafka", "rocketmq", "sql", "elasticsearch", "hbase"];

/// The keys of a queue sink that are read by hand, for their warnings or their topic's rules.
const ROUTING_KEYS: Keys = &[
    "topic",
    "dynamic_topic",
    "partition_hash",
    "topic_partitions",
];

parsed! {
    Partition(u32) = partition;
    Tag(String) = tag;
    RocketMqName(String) = |text| ROCKETMQ_TOPICS.check(text).map(|()| text.to_owned());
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
    schemas: bool,
    decimal_handling_mode: Option<FlagValue<DecimalMode>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RocketMqKeys {
    producer_group: Option<RocketMqName>,
    namespace: Option<RocketMqName>,
    tag: Option<Tag>,
    access_key: Option<NonEmpty>,
    secret_key: Option<NonEmpty>,
    on_unreplicated: OnUnreplicated,
}

const CANAL_ONLY: &[&str] = &[
    "dynamic_topic",
    "partition",
    "partition_hash",
    "database_hash",
    "partitions",
    "topic_partitions",
    "canal_gtids",
];
const DEBEZIUM_ONLY: &[&str] = &["schemas", "decimal_handling_mode"];

const LOGIN_KEYS: [&str; 4] = ["password", "password_hash", "canal_user", "client_starts"];

pub(super) fn of(subscription: &Entry<'_>) -> Result<Option<SinkSettings>, ConfigError> {
    let section = subscription.get("sink");
    let Some(sink) = section.map(|it| sink(&it, subscription.key)).transpose()? else {
        return Ok(None);
    };
    if let Some(login) = LOGIN_KEYS.iter().find_map(|key| subscription.get(key)) {
        return Err(login.error(
            "a subscription with a sink accepts no login; give clients a subscription of their own",
        ));
    }
    match subscription.get("canal_gtids") {
        Some(misplaced) => Err(misplaced.error("here it is for clients; move it into the sink")),
        None => Ok(Some(sink)),
    }
}

fn sink(entry: &Entry<'_>, subscription: &str) -> Result<SinkSettings, ConfigError> {
    let kind = (entry
        .children()?
        .into_iter()
        .find(|child| child.key == "type"))
    .ok_or_else(|| {
        entry.error(format!(
            "`type` is missing; use one of: {}",
            TYPES.join(", ")
        ))
    })?;
    match kind.text()?.to_lowercase().as_str() {
        "kafka" => kafka(entry, subscription),
        "rocketmq" => rocketmq(entry),
        #[cfg(feature = "sql")]
        "sql" => super::sql::sink(entry),
        #[cfg(not(feature = "sql"))]
        "sql" => {
            Err(entry.error("this build has no SQL sink; build binrelay with `--features sql`"))
        }
        "elasticsearch" | "opensearch" => {
            keyed::elasticsearch(entry).map(SinkSettings::Elasticsearch)
        }
        "hbase" => keyed::hbase(entry).map(SinkSettings::Hbase),
        other => Err(kind.error(format!(
            "there is no sink of type {other:?}; {}",
            keys::suggest(other, &TYPES)
        ))),
    }
}

#[cfg(not(feature = "kafka"))]
fn kafka(entry: &Entry<'_>, _: &str) -> Result<SinkSettings, ConfigError> {
    Err(entry.error("this build has no Kafka sink; build binrelay with `--features kafka`"))
}

#[cfg(feature = "kafka")]
fn kafka(entry: &Entry<'_>, subscription: &str) -> Result<SinkSettings, ConfigError> {
    use sinks::queue::broker::KAFKA_TOPICS;
    entry.check_keys(&[
        &[
            "type",
            "brokers",
            "properties",
            "exactly_once",
            "position_topic",
        ],
        ROUTING_KEYS,
        keys_of::<QueueKeys>(),
    ])?;
    let mut properties = Vec::new();
    if let Some(table) = entry.get("properties") {
        gather_properties(&table, "", &mut properties)?;
    }
    let (brokers, queue) = (
        addresses(entry, "brokers", 9092)?,
        queue(entry, &KAFKA_TOPICS)?,
    );
    let exactly_once = entry.get("exactly_once").map(|it| it.read()).transpose()?;
    let has_id = (properties.iter()).any(|(name, _)| name == sinks::kafka::TRANSACTIONAL_ID);
    if has_id && exactly_once != Some(true) {
        return Err((entry.at("properties")).error("`transactional.id` needs exactly_once = true"));
    }
    let settings = sinks::settings::KafkaSettings {
        brokers,
        properties,
        exactly_once,
        position_topic: match entry.get("position_topic") {
            Some(it) => it.parse(|text| KAFKA_TOPICS.check(text).map(|()| text.to_owned()))?,
            None => format!("binrelay-position.{}.{subscription}", queue.routing.topic),
        },
    };
    Ok(SinkSettings::Kafka(settings, queue))
}

/// TOML reads a dotted name without quotes as nested tables.
#[cfg(feature = "kafka")]
fn gather_properties(
    table: &Entry<'_>,
    prefix: &str,
    found: &mut Vec<(String, Secret)>,
) -> Result<(), ConfigError> {
    for entry in table.children()? {
        let name = format!("{prefix}{}", entry.key);
        if entry.is_table() {
            gather_properties(&entry, &format!("{name}."), found)?;
        } else {
            let check = |value: &str| {
                sinks::kafka::check_property(&name, value).map(|()| Secret::new(value))
            };
            let value = entry.parse(check)?;
            found.push((name, value));
        }
    }
    Ok(())
}

fn rocketmq(entry: &Entry<'_>) -> Result<SinkSettings, ConfigError> {
    entry.check_keys(&[
        &["type", "name_servers"],
        keys_of::<RocketMqKeys>(),
        ROUTING_KEYS,
        keys_of::<QueueKeys>(),
    ])?;
    let keys: RocketMqKeys = entry.read()?;
    let login = match (keys.access_key, keys.secret_key) {
        (Some(access), Some(secret)) => Some((access.0, Secret::new(secret.0))),
        (None, None) => None,
        _ => return Err(entry.error("give both `access_key` and `secret_key`, or neither")),
    };
    let settings = RocketMqSettings {
        name_servers: addresses(entry, "name_servers", 9876)?,
        producer_group: keys.producer_group.map_or("binrelay".into(), |it| it.0),
        namespace: keys.namespace.map(|it| it.0),
        tag: keys.tag.map(|it| it.0),
        credentials: login,
        on_unreplicated: keys.on_unreplicated,
    };
    let queue = queue(entry, &ROCKETMQ_TOPICS)?;
    Ok(SinkSettings::RocketMq(settings, queue))
}

fn tag(text: &str) -> Result<String, String> {
    let is_plain = (1..=127).contains(&text.len()) && !text.contains(char::is_control);
    (is_plain.then(|| text.to_owned()))
        .ok_or_else(|| "give a tag of 1 to 127 bytes, without control characters".to_owned())
}

/// An array, or one string with commas or semicolons between.
fn addresses(sink: &Entry<'_>, key: &str, usual_port: u16) -> Result<Vec<String>, ConfigError> {
    let example = format!("{key} = \"host1:{usual_port},host2:{usual_port}\"");
    let mut found = Vec::new();
    for item in sink.get(key).iter().flat_map(Entry::items) {
        for address in item.text()?.split([',', ';']).map(str::trim) {
            let is_host = |host: &str| !host.is_empty() && !host.contains(['/', '@', ' ']);
            match address.rsplit_once(':') {
                _ if address.is_empty() => {}
                Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok() => {
                    found.push(address.to_owned());
                }
                // Not quoted, since a URL here could hold a password.
                _ => return Err(item.error(format!("give hosts with ports, as in {example}"))),
            }
        }
    }
    match found.is_empty() {
        true => Err(sink.error(format!("`{key}` is missing; add {example}"))),
        false => Ok(found),
    }
}

fn queue(section: &Entry<'_>, names: &TopicNameRules) -> Result<QueueSettings, ConfigError> {
    let keys: QueueKeys = section.read()?;
    let unused_keys = match keys.format {
        QueueFormat::DebeziumJson => CANAL_ONLY,
        QueueFormat::CanalJson | QueueFormat::CanalProtobuf => DEBEZIUM_ONLY,
    };
    for unused in unused_keys.iter().filter_map(|key| section.get(key)) {
        unused.warn("it has no effect in this `format`; remove it");
    }
    let topic = section.get("topic").ok_or_else(|| {
        section.error("`topic` is missing; name the topic, or for debezium-json their prefix")
    })?;
    let routing = Routing {
        topic: topic.parse(|text| names.check(text).map(|()| text.to_owned()))?,
        topic_rules: rules(section, "dynamic_topic")?,
        partition: keys.partition.map_or(0, |it| it.0),
        hash_rules: rules(section, "partition_hash")?,
        hashes_database: keys.database_hash.unwrap_or(true),
        count: keys.partitions.map_or(PartitionCount::Given(1), |it| it.0),
        count_rules: rules(section, "topic_partitions")?,
    };
    let given = |key| section.get(key).filter(|_| unused_keys != CANAL_ONLY);
    if let Some(hash) = given("partition_hash")
        && given("partitions").or(given("topic_partitions")).is_none()
    {
        hash.warn(
            "without `partitions` every row goes to partition 0, as in Canal; set it to a number, \
             or to \"auto\" for as many as each topic has",
        );
    }
    Ok(QueueSettings {
        format: keys.format,
        routing,
        max_message_size: keys.max_message_size.map(|it| it.0 as usize),
        on_oversized_row: keys.on_oversized_row,
        canal_gtids: keys.canal_gtids,
        schemas: keys.schemas,
        decimals: keys
            .decimal_handling_mode
            .map(|it| it.0)
            .unwrap_or_default(),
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
