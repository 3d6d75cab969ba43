//! A connector's converters, transformations and record options, as a Kafka sink.

use toml::{Table, Value};

use crate::config::import::Section;
use crate::config::import::file::File;
use crate::config::import::queue::{kafka_properties, required};

const BROKER_KEYS: [&str; 3] = [
    "producer.override.bootstrap.servers",
    "schema.history.internal.kafka.bootstrap.servers",
    "database.history.kafka.bootstrap.servers",
];

/// Debezium's name for each of these has dots in place of the underscores.
const MODES: [&str; 4] = [
    "decimal_handling_mode",
    "time_precision_mode",
    "binary_handling_mode",
    "bigint_unsigned_handling_mode",
];
const ROUTE_KEYS: [&str; 5] = [
    "topic_regex",
    "topic_replacement",
    "key_field_name",
    "key_field_regex",
    "key_field_replacement",
];
const UNWRAP_KEYS: [&str; 4] = [
    "add_fields",
    "add_fields_prefix",
    "add_headers",
    "add_headers_prefix",
];

fn dotted(key: &str) -> String {
    key.replace('_', ".")
}

pub(super) fn section(file: &File<'_>, prefix: String) -> Section {
    let mut sink = Section::default();
    sink.set("type", "kafka");
    required(&mut sink, "brokers", file, &BROKER_KEYS);
    let properties = ["producer.override.", "schema.history.internal.producer."]
        .iter()
        .find_map(|it| kafka_properties(file, it));
    sink.maybe("properties", properties);
    sink.set("topic", prefix);
    add_converters(file, &mut sink);
    for key in MODES {
        sink.maybe(key, file.text(&dotted(key)).map(|it| it.to_lowercase()));
    }
    for key in ["tombstones_on_delete", "provide_transaction_metadata"] {
        sink.maybe(key, file.flag(&dotted(key)));
    }
    let heartbeat = file
        .number::<u64>("heartbeat.interval.ms")
        .filter(|&it| it > 0);
    sink.maybe("heartbeat_interval", heartbeat.map(|it| format!("{it} ms")));
    sink.maybe("message_key_columns", file.text("message.key.columns"));
    sink.set("column_defaults", true);
    sink.set("key_change_headers", true);
    sink.set(
        "extended_headers_enabled",
        file.flag("extended.headers.enabled").unwrap_or(true),
    );
    sink.maybe(
        "exactly_once",
        (file.text("exactly.once.support").as_deref() == Some("required")).then_some(true),
    );
    add_transformations(file, &mut sink);
    sink
}

fn add_converters(file: &File<'_>, sink: &mut Section) {
    let [key, value] = ["key", "value"].map(|part| file.text(&format!("{part}.converter")));
    if value.is_none() || key.is_none() {
        file.warn("the worker's converters are not known, so JSON is assumed for them; check `format`, `schemas` and `key_schemas`");
    }
    let is_avro = value
        .as_ref()
        .is_some_and(|it| it.ends_with("AvroConverter"));
    let expected = if is_avro {
        "AvroConverter"
    } else {
        "JsonConverter"
    };
    for (part, class) in [("keys", &key), ("values", &value)] {
        if let Some(class) = class.as_ref().filter(|it| !it.ends_with(expected)) {
            file.warn(format!(
                "{part} are written as {expected} does it, not as {class}"
            ));
        }
    }
    sink.set(
        "format",
        if is_avro {
            "debezium-avro"
        } else {
            "debezium-json"
        },
    );
    let either = |name: &str| {
        file.text(&format!("key.converter.{name}"))
            .into_iter()
            .chain(file.text(&format!("value.converter.{name}")))
            .next_back()
    };
    let keeps_null = match is_avro {
        true => either("ignore.default.for.nullables").is_some_and(|it| it == "true"),
        false => either("replace.null.with.default").is_some_and(|it| it == "false"),
    };
    if !keeps_null {
        file.warn("NULL stays null, where Connect's converter writes the column's default");
    }
    if !is_avro {
        sink.set(
            "schemas",
            file.flag("value.converter.schemas.enable").unwrap_or(true),
        );
        return sink.set(
            "key_schemas",
            file.flag("key.converter.schemas.enable").unwrap_or(true),
        );
    }
    // Names in Avro schemas are always adjusted.
    for key in ["schema.name.adjustment.mode", "field.name.adjustment.mode"] {
        if file.text(key).is_some_and(|it| it == "avro_unicode") {
            file.warn(format!("{key} becomes `avro`"));
        }
    }
    let mut registry = Table::new();
    match either("schema.registry.url") {
        Some(urls) => _ = registry.insert("url".into(), Vec::from_iter(urls.split(',').map(str::trim)).into()),
        None => file.warn("value.converter.schema.registry.url is missing; the relay will not start without a registry's `url`"),
    }
    either("basic.auth.credentials.source");
    match either("basic.auth.user.info").as_deref().map(|it| it.split_once(':')) {
        Some(Some((user, password))) => registry.extend([
            ("user".into(), user.into()),
            ("password".into(), password.into()),
        ]),
        Some(None) => file.warn("basic.auth.user.info is not written as USER:PASSWORD; set the registry's `user` and `password`"),
        None => {}
    }
    if either("auto.register.schemas").is_some_and(|it| it.eq_ignore_ascii_case("false")) {
        registry.insert("auto_register".into(), false.into());
    }
    sink.set("schema_registry", registry);
}

fn add_transformations(file: &File<'_>, sink: &mut Section) {
    let mut routes = Vec::new();
    for name in file.texts("transforms") {
        let prefix = format!("transforms.{name}.");
        let text = |key: &str| file.text(&format!("{prefix}{key}"));
        let copied = |keys: &[&str]| {
            Table::from_iter(
                keys.iter()
                    .filter_map(|&key| Some((key.to_owned(), Value::from(text(&dotted(key))?)))),
            )
        };
        let class = text("type").unwrap_or_default();
        match class.rsplit('.').next().unwrap_or_default() {
            _ if text("predicate").is_some() => {
                file.pass_over(&prefix);
                file.warn(format!(
                    "the transformation {name:?} is left out, since binrelay has no predicates"
                ));
            }
            "ByLogicalTableRouter" | "ToLogicalTopicRouter" => {
                let mut route = copied(&ROUTE_KEYS);
                let is_unique = file.flag(&format!("{prefix}key.enforce.uniqueness"));
                route.extend(is_unique.map(|it| ("key_enforce_uniqueness".into(), it.into())));
                routes.push(route);
            }
            "RegexRouter" => {
                file.warn(format!("{name:?} becomes a `route`, which takes only tables' topics, and renames their schemas too"));
                let mut route = Table::from_iter([("key_enforce_uniqueness".into(), false.into())]);
                route.extend(
                    ["regex", "replacement"]
                        .iter()
                        .filter_map(|it| Some((format!("topic_{it}"), text(it)?.into()))),
                );
                routes.push(route);
            }
            "ExtractNewRecordState" => {
                let mut unwrap = copied(&UNWRAP_KEYS);
                // The warning about the converter covers it.
                text("replace.null.with.default");
                // `exact` takes an empty prefix for a missing one.
                for key in ["add_fields_prefix", "add_headers_prefix"] {
                    if !file
                        .keys_from(&format!("{prefix}{}", dotted(key)))
                        .is_empty()
                    {
                        unwrap.entry(key).or_insert("".into());
                    }
                }
                unwrap.extend(
                    delete_handling(file, &prefix)
                        .map(|it| ("delete_tombstone_handling_mode".into(), it.into())),
                );
                sink.set("unwrap", unwrap);
            }
            _ => {
                file.pass_over(&prefix);
                file.warn(format!("the transformation {name:?} is left out, since binrelay has nothing like {class}"));
            }
        }
    }
    if routes.len() > 1 {
        file.warn("only the first `route` that matches a table applies, where transformations follow each other");
    }
    sink.maybe("route", Some(routes).filter(|it| !it.is_empty()));
}

/// Before version 2.5 it had two settings.
fn delete_handling(file: &File<'_>, prefix: &str) -> Option<String> {
    let older = (
        file.text(&format!("{prefix}delete.handling.mode")),
        file.flag(&format!("{prefix}drop.tombstones")),
    );
    let older = match (older.0.as_deref(), older.1) {
        (None, None) => None,
        (Some("rewrite"), Some(false)) => Some("rewrite-with-tombstone"),
        (Some("rewrite"), _) => Some("rewrite"),
        (Some("none"), _) | (_, Some(false)) => Some("tombstone"),
        _ => Some("drop"),
    };
    file.text(&format!("{prefix}delete.tombstone.handling.mode"))
        .or(older.map(str::to_owned))
}
