//! The `[subscription.NAME.sink]` section.

use std::path::PathBuf;

use sinks::settings::SinkSettings;

use super::document::Entry;
use super::{ConfigError, brokers, keyed, keys, webhook};

const TYPES: [&str; 9] = [
    "kafka",
    "rocketmq",
    "rabbitmq",
    "pulsar",
    "webhook",
    "redis",
    "sql",
    "elasticsearch",
    "hbase",
];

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
        #[cfg(feature = "kafka")]
        "kafka" => brokers::kafka(entry, subscription),
        "rocketmq" => brokers::rocketmq(entry),
        #[cfg(feature = "rabbitmq")]
        "rabbitmq" => brokers::rabbitmq(entry),
        #[cfg(feature = "pulsar")]
        "pulsar" => brokers::pulsar(entry),
        "webhook" => webhook::sink(entry, subscription),
        #[cfg(feature = "redis")]
        "redis" => super::redis::sink(entry).map(SinkSettings::Redis),
        #[cfg(feature = "sql")]
        "sql" => super::sql::sink(entry),
        "elasticsearch" | "opensearch" => {
            keyed::elasticsearch(entry).map(SinkSettings::Elasticsearch)
        }
        "hbase" => keyed::hbase(entry).map(SinkSettings::Hbase),
        absent if TYPES.contains(&absent) => Err(entry.error(format!(
            "this build has no {absent} sink; build binrelay with `--features {absent}`"
        ))),
        other => Err(kind.error(format!(
            "there is no sink of type {other:?}; {}",
            keys::suggest(other, &TYPES)
        ))),
    }
}

/// The `url` key, which may be a list.
#[cfg(any(feature = "rabbitmq", feature = "redis"))]
pub(super) fn urls<T>(
    sink: &Entry<'_>,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Vec<cdc::url::Secret>, ConfigError> {
    let urls = sink.read_list("url", |item| {
        let url = item.url()?;
        parse(url.trim()).map_err(|it| item.error(it))?;
        Ok(cdc::url::Secret::new(url.trim()))
    })?;
    match parse("") {
        Err(form) if urls.is_empty() => Err(sink.error(format!("`url` is missing; {form}"))),
        _ => Ok(urls),
    }
}

/// The `ca_file` key, with a warning if no `url` starts with `tls_scheme`.
pub(super) fn ca_file(sink: &Entry<'_>, tls_scheme: &str) -> Result<Option<PathBuf>, ConfigError> {
    let Some(entry) = sink.get("ca_file") else {
        return Ok(None);
    };
    let urls = sink.read_list("url", Entry::url)?;
    if !urls
        .iter()
        .any(|url| url.trim().to_lowercase().starts_with(tls_scheme))
    {
        entry.warn(format!(
            "it has no effect, since the `url` does not start with {tls_scheme}//"
        ));
    }
    entry.file_path().map(Some)
}
