//! The section of the `redis` sink.

use cdc::filter::NamePattern;
use serde::Deserialize;
use sinks::keyed::OnTruncate;
use sinks::redis::{KeyRule, RedisSettings, parse_url};

use super::document::Entry;
use super::keys::keys_of;
use super::values::Period;
use super::{ConfigError, sink};

#[derive(Default, Deserialize)]
#[serde(default)]
struct RedisKeys {
    ttl: Option<Period>,
    on_truncate: OnTruncate,
}

pub(super) fn sink(entry: &Entry<'_>) -> Result<RedisSettings, ConfigError> {
    const FORM: &str = r#"delete = { "shop.products" = "product:{id}" }"#;
    entry.check_keys(&[
        &["type", "url", "ca_file", "delete", "set"],
        keys_of::<RedisKeys>(),
    ])?;
    let keys: RedisKeys = entry.read()?;
    let mut rules = Vec::new();
    for (key, is_set) in [("delete", false), ("set", true)] {
        for table in entry.table(key)? {
            if table.is_table() {
                return Err(table.error(format!("put the table's name in quotes, as in {FORM}")));
            }
            let tables = NamePattern::parse(table.key).map_err(|it| table.error(it))?;
            for item in table.items() {
                rules.push(KeyRule {
                    tables: tables.clone(),
                    template: item.parse(str::parse)?,
                    is_set,
                });
            }
        }
    }
    if rules.is_empty() {
        return Err(entry.error(format!(
            "it names no key; add `delete` or `set`, as in {FORM}"
        )));
    }
    if let Some(ttl) = entry.get("ttl")
        && !rules.iter().any(|it| it.is_set)
    {
        ttl.warn("it has no effect without `set`");
    }
    Ok(RedisSettings {
        urls: sink::urls(entry, parse_url)?,
        ca_file: sink::ca_file(entry, "rediss:")?,
        rules,
        expiry: keys.ttl.map(|it| it.0),
        on_truncate: keys.on_truncate,
    })
}
