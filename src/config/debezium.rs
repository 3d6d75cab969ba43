//! The keys of a queue sink that shape Debezium's records.

use std::sync::LazyLock;
use std::time::Duration;

use binlog::gtid::Uuid;
use cdc::change::format::debezium::MetadataField;
use cdc::change::format::debezium::options::{
    BigintUnsignedMode, BinaryMode, Converter, DebeziumOptions, DecimalMode, DeleteHandling,
    Replacement, Route, RouteRule, TimePrecisionMode, Unwrap,
};
use serde::Deserialize;
use sinks::queue::broker::KAFKA_TOPICS;
use sinks::queue::registry::RegistrySettings;
use sinks::settings::QueueFormat;

use super::database::Pattern;
use super::de::{FlagValue, NonEmpty, parsed};
use super::document::Entry;
use super::keys::{Keys, keys_of};
use super::values::Period;
use super::{ConfigError, http};

const KEY_FIELD: &str = "__dbz__physicalTableIdentifier";
const METADATA_PREFIX: &str = "__";

/// A random UUID for this run of the program.
static RUN_ID: LazyLock<String> = LazyLock::new(|| {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    Uuid(bytes).to_string()
});

parsed! {
    Topic(String) = |text| KAFKA_TOPICS.check(text).map(|()| text.to_owned());
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RecordKeys {
    decimal_handling_mode: Option<FlagValue<DecimalMode>>,
    time_precision_mode: Option<FlagValue<TimePrecisionMode>>,
    binary_handling_mode: Option<FlagValue<BinaryMode>>,
    bigint_unsigned_handling_mode: Option<FlagValue<BigintUnsignedMode>>,
    tombstones_on_delete: Option<bool>,
    provide_transaction_metadata: bool,
    heartbeat_interval: Option<Period>,
    column_defaults: bool,
    key_change_headers: bool,
    extended_headers_enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SchemaKeys {
    schemas: bool,
    key_schemas: Option<bool>,
}

#[derive(Deserialize)]
struct RouteKeys {
    pattern: Option<Pattern>,
    topic: Option<Topic>,
    topic_regex: Option<NonEmpty>,
    topic_replacement: Option<NonEmpty>,
    key_enforce_uniqueness: Option<bool>,
    key_field_name: Option<NonEmpty>,
    key_field_regex: Option<NonEmpty>,
    key_field_replacement: Option<NonEmpty>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UnwrapKeys {
    delete_tombstone_handling_mode: Option<FlagValue<DeleteHandling>>,
    add_fields_prefix: Option<String>,
    add_headers_prefix: Option<String>,
}

/// The keys that both of Debezium's formats have.
pub(super) fn keys() -> [Keys; 2] {
    [
        keys_of::<RecordKeys>(),
        &["message_key_columns", "route", "unwrap"],
    ]
}

fn or_default<T: Default>(choice: Option<FlagValue<T>>) -> T {
    choice.map(|it| it.0).unwrap_or_default()
}

/// The options, and the time between heartbeats.
pub(super) fn options(
    sink: &Entry<'_>,
    format: QueueFormat,
) -> Result<(DebeziumOptions, Option<Duration>), ConfigError> {
    let (keys, schemas): (RecordKeys, SchemaKeys) = (sink.read()?, sink.read()?);
    let converter = |has_schema| match format {
        QueueFormat::DebeziumAvro => Converter::Avro,
        _ if has_schema => Converter::JsonWithSchema,
        _ => Converter::Json,
    };
    let options = DebeziumOptions {
        key_converter: converter(schemas.key_schemas.unwrap_or(schemas.schemas)),
        value_converter: converter(schemas.schemas),
        decimals: or_default(keys.decimal_handling_mode),
        time_precision: or_default(keys.time_precision_mode),
        binary: or_default(keys.binary_handling_mode),
        bigint_unsigned: or_default(keys.bigint_unsigned_handling_mode),
        column_defaults: keys.column_defaults,
        omits_tombstones: keys.tombstones_on_delete == Some(false),
        transaction_metadata: keys.provide_transaction_metadata,
        key_change_headers: keys.key_change_headers,
        run_id: keys.extended_headers_enabled.then(|| RUN_ID.clone()),
        key_columns: separated(sink, "message_key_columns", ';', str::parse)?,
        routes: sink.read_list("route", route)?,
        unwrap: sink
            .get("unwrap")
            .map(|it| unwrap(&it))
            .transpose()?
            .flatten(),
    };
    Ok((
        options,
        keys.heartbeat_interval
            .map(|it| it.0)
            .filter(|it| !it.is_zero()),
    ))
}

/// A list, whose items may also be in one string with `separator` between.
fn separated<T>(
    section: &Entry<'_>,
    key: &str,
    separator: char,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, ConfigError> {
    let items = |text: &str| {
        text.split(separator)
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .map(&parse)
            .collect()
    };
    let lists: Vec<Vec<T>> = section.read_list(key, |item| item.parse(items))?;
    Ok(lists.into_iter().flatten().collect())
}

fn route(entry: &Entry<'_>) -> Result<Route, ConfigError> {
    let keys: RouteKeys = entry.read_section()?;
    let replacement = |regex: NonEmpty, text: NonEmpty| {
        Replacement::new(&regex.0, &text.0).map_err(|it| entry.error(it))
    };
    let rule = match (
        keys.pattern,
        keys.topic,
        keys.topic_regex,
        keys.topic_replacement,
    ) {
        (Some(pattern), Some(topic), None, None) => RouteRule::Tables(pattern.0, topic.0),
        (None, None, Some(regex), Some(text)) => RouteRule::Topics(replacement(regex, text)?),
        _ => {
            return Err(entry.error(
                "give either `pattern` and `topic`, or `topic_regex` and `topic_replacement`",
            ));
        }
    };
    let key_field = keys.key_field_name.map_or(KEY_FIELD.into(), |it| it.0);
    Ok(Route {
        rule,
        key_field: Some(key_field).filter(|_| keys.key_enforce_uniqueness != Some(false)),
        key_replacement: match (keys.key_field_regex, keys.key_field_replacement) {
            (Some(regex), Some(text)) => Some(replacement(regex, text)?),
            (None, None) => None,
            _ => {
                return Err(entry
                    .error("give both `key_field_regex` and `key_field_replacement`, or neither"));
            }
        },
    })
}

fn unwrap(entry: &Entry<'_>) -> Result<Option<Unwrap>, ConfigError> {
    if !entry.is_table() {
        return Ok(entry.read::<bool>()?.then(Unwrap::default));
    }
    entry.check_keys(&[keys_of::<UnwrapKeys>(), &["add_fields", "add_headers"]])?;
    let keys: UnwrapKeys = entry.read()?;
    let fields = |key, prefix: Option<String>| {
        separated(entry, key, ',', |text| {
            MetadataField::parse(text, prefix.as_deref().unwrap_or(METADATA_PREFIX))
        })
    };
    Ok(Some(Unwrap {
        deletes: or_default(keys.delete_tombstone_handling_mode),
        fields: fields("add_fields", keys.add_fields_prefix)?,
        headers: fields("add_headers", keys.add_headers_prefix)?,
    }))
}

pub(super) fn registry(sink: &Entry<'_>) -> Result<RegistrySettings, ConfigError> {
    const EXAMPLE: &str = "http://localhost:8081";
    let missing = || {
        sink.at("format").error(format!(
            "it needs a registry; add schema_registry = {EXAMPLE:?}"
        ))
    };
    let entry = sink.get("schema_registry").ok_or_else(missing)?;
    if entry.is_table() {
        entry.check_keys(&[http::KEYS, &["auto_register"]])?;
    }
    Ok(RegistrySettings {
        http: http::settings(&entry, None, EXAMPLE)?,
        registers: entry
            .get("auto_register")
            .map_or(Ok(true), |it| it.read())?,
    })
}
