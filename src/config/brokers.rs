//! The sections of the sinks for message brokers.

use cdc::url::Secret;
use serde::Deserialize;
use sinks::queue::broker::ROCKETMQ_TOPICS;
use sinks::settings::{OnUnreplicated, QueueSettings, RocketMqSettings, SinkSettings};

use super::de::{NonEmpty, parsed};
use super::document::Entry;
use super::keys::keys_of;
use super::{ConfigError, queue};

parsed! {
    Tag(String) = tag;
    RocketMqName(String) = |text| ROCKETMQ_TOPICS.check(text).map(|()| text.to_owned());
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

#[cfg(feature = "kafka")]
pub(super) fn kafka(entry: &Entry<'_>, subscription: &str) -> Result<SinkSettings, ConfigError> {
    use sinks::queue::broker::KAFKA_TOPICS;
    queue::check_keys(
        entry,
        &[&["brokers", "properties", "exactly_once", "position_topic"]],
    )?;
    let mut properties = Vec::new();
    if let Some(table) = entry.get("properties") {
        gather_properties(&table, "", &mut properties)?;
    }
    let (brokers, queue) = (
        addresses(entry, "brokers", 9092)?,
        queue::settings(entry, &KAFKA_TOPICS, None)?,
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

pub(super) fn rocketmq(entry: &Entry<'_>) -> Result<SinkSettings, ConfigError> {
    queue::check_keys(entry, &[&["name_servers"], keys_of::<RocketMqKeys>()])?;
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
    let queue = queue::settings(entry, &ROCKETMQ_TOPICS, None)?;
    refuse_tombstones(entry, &queue)?;
    if queue.debezium.has_headers() {
        return Err(entry.error(
            "this sink sends no headers; remove `key_change_headers`, `extended_headers_enabled` and `add_headers`",
        ));
    }
    Ok(SinkSettings::RocketMq(settings, queue))
}

#[cfg(feature = "rabbitmq")]
pub(super) fn rabbitmq(entry: &Entry<'_>) -> Result<SinkSettings, ConfigError> {
    parsed! {
        ShortString(String) = |text| match text.len() <= 255 {
            true => Ok(text.to_owned()),
            false => Err("it is too long; give at most 255 bytes".into()),
        };
    }
    #[derive(Deserialize)]
    struct Keys {
        exchange: Option<ShortString>,
        exchange_type: Option<ShortString>,
        queue: Option<ShortString>,
        binding_key: Option<ShortString>,
    }

    queue::check_keys(entry, &[&["url", "ca_file"], keys_of::<Keys>()])?;
    let keys: Keys = entry.read()?;
    let queue = queue::settings(entry, &sinks::queue::broker::ANY_TOPICS, None)?;
    refuse_tombstones(entry, &queue)?;
    if let Some(unused) = entry.get("binding_key").filter(|_| keys.queue.is_none()) {
        unused.warn("it has no effect without `queue`");
    }
    let exchange_type = keys.exchange_type.map(|it| it.0.trim().to_lowercase());
    let binding_key = match (keys.binding_key, exchange_type.as_deref()) {
        (Some(given), _) => given.0,
        (None, Some("topic")) => "#".into(),
        (None, _) => queue.routing.topic.clone(),
    };
    let settings = sinks::rabbitmq::RabbitMqSettings {
        urls: super::sink::urls(entry, sinks::rabbitmq::parse_url)?,
        ca_file: super::sink::ca_file(entry, "amqps:")?,
        exchange: keys.exchange.map(|it| it.0).unwrap_or_default(),
        exchange_type,
        queue: keys.queue.map(|it| (it.0, binding_key)),
    };
    Ok(SinkSettings::RabbitMq(settings, queue))
}

#[cfg(feature = "pulsar")]
pub(super) fn pulsar(entry: &Entry<'_>) -> Result<SinkSettings, ConfigError> {
    use sinks::queue::broker::KAFKA_TOPICS;
    parsed! {
        Url(String) = |text| match text.trim().split_once("://") {
            Some(("pulsar" | "pulsar+ssl", place)) if !place.is_empty() && !place.contains(['@', ',']) => Ok(text.trim().to_owned()),
            _ => Err("give one URL such as \"pulsar://host:6650\", or pulsar+ssl:// for TLS".into()),
        };
        Namespace(String) = |text| match text.split_once('/') {
            Some((tenant, name)) => KAFKA_TOPICS.check(tenant).and(KAFKA_TOPICS.check(name)).map(|()| text.to_owned()),
            None => Err(format!("{text:?} has no tenant; write it as in \"public/default\"")),
        };
    }
    #[derive(Deserialize)]
    struct Keys {
        url: Option<Url>,
        namespace: Option<Namespace>,
        token: Option<NonEmpty>,
    }

    queue::check_keys(entry, &[&["ca_file"], keys_of::<Keys>()])?;
    let keys: Keys = entry.read()?;
    let url = keys
        .url
        .ok_or_else(|| entry.error("`url` is missing; add url = \"pulsar://host:6650\""))?;
    let settings = sinks::pulsar::PulsarSettings {
        url: url.0,
        namespace: keys.namespace.map_or("public/default".into(), |it| it.0),
        token: keys.token.map(|it| Secret::new(it.0.trim())),
        ca_file: super::sink::ca_file(entry, "pulsar+ssl:")?,
    };
    Ok(SinkSettings::Pulsar(
        settings,
        queue::settings(entry, &KAFKA_TOPICS, None)?,
    ))
}

/// For a broker whose messages cannot be without a value.
fn refuse_tombstones(entry: &Entry<'_>, queue: &QueueSettings) -> Result<(), ConfigError> {
    match queue.debezium.needs_tombstones() {
        true => Err(entry.at("unwrap").error(
            "a delete would be a tombstone, which this broker does not have; set \
             unwrap = { delete_tombstone_handling_mode = \"rewrite\" }",
        )),
        false => Ok(()),
    }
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
