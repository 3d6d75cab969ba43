//! The keys of a sink of type `sql`.

use std::collections::BTreeMap;

use cdc::schema::table::TypeKind;
use serde::Deserialize;
use sinks::settings::SinkSettings;
use sinks::sql::settings::{
    DEFAULT_POSITION_DATABASE, QualifiedName, SqlDialect, SqlSettings, TargetUrl,
};
use sinks::sql::settings::{OnConflict, OnZeroDate};

use super::de::Parsed;
use super::document::Entry;
use super::keys::keys_of;
use super::source::Threads;
use super::{ConfigError, database};

const POSITION_TABLE: &str = "binrelay_positions";
const SNAPSHOT_THREADS: usize = 4;

#[derive(Default, Deserialize)]
#[serde(default)]
struct SqlKeys {
    url: Option<Parsed<TargetUrl>>,
    mirror: bool,
    on_conflict: OnConflict,
    on_zero_date: OnZeroDate,
    snapshot_threads: Option<Threads>,
}

pub(super) fn sink(section: &Entry<'_>) -> Result<SinkSettings, ConfigError> {
    section.check_keys(&[
        keys_of::<SqlKeys>(),
        &["position_table", "types"],
        database::SINK_KEYS,
    ])?;
    let keys: SqlKeys = section.read()?;
    let Parsed(url) = keys.url.ok_or_else(|| {
        section.error("`url` is missing; add url = \"mysql://user:password@host:3306\"")
    })?;
    if keys.mirror {
        check_mirror(section, &url)?;
    }
    if let Some(unused) = (section.get("on_zero_date")).filter(|_| url.flavor == SqlDialect::MySql)
    {
        unused.warn("it has no effect, since MySQL keeps such dates; remove it");
    }
    let is_postgres_mirror = keys.mirror && url.flavor == SqlDialect::Postgres;
    if let Some(types) = section.get("types").filter(|_| !is_postgres_mirror) {
        return Err(
            types.error("only a PostgreSQL mirror chooses types; remove it, or add mirror = true")
        );
    }
    let position_table = match section.get("position_table") {
        Some(entry) => entry.parse(|text| position_table(text, &url))?,
        None => QualifiedName {
            schema: url.default_schema(DEFAULT_POSITION_DATABASE),
            table: POSITION_TABLE.into(),
        },
    };
    Ok(SinkSettings::Sql(Box::new(SqlSettings {
        is_mirror: keys.mirror && url.flavor == SqlDialect::MySql,
        is_postgres_mirror,
        types: section
            .get("types")
            .map_or(Ok(BTreeMap::new()), |it| types(&it))?,
        database: database::settings(section, &[], (), |_| Ok(()))?,
        position_table,
        on_conflict: keys.on_conflict,
        on_zero_date: keys.on_zero_date,
        snapshot_threads: keys.snapshot_threads.map_or(SNAPSHOT_THREADS, |it| it.0),
        url,
    })))
}

fn check_mirror(section: &Entry<'_>, url: &TargetUrl) -> Result<(), ConfigError> {
    if let Some(other) = section.get("mapping").or(section.get("target")) {
        return Err(other.error("a mirror keeps the source's names; remove this, or `mirror`"));
    }
    if url.flavor == SqlDialect::Postgres {
        return Ok(());
    }
    if let Some(other) = section.get("add_columns").or(section.get("on_delete")) {
        return Err(other
            .error("a MySQL mirror has exactly the source's columns; remove this, or `mirror`"));
    }
    match section.get("url").filter(|_| url.database.is_some()) {
        Some(url) => Err(url.error(
            "a mirror keeps the names of the source's databases; remove the database from the \
             URL, and choose tables with `include`",
        )),
        None => Ok(()),
    }
}

fn types(table: &Entry<'_>) -> Result<BTreeMap<String, String>, ConfigError> {
    // It becomes a part of statements.
    let checked = |text: &str| {
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || "_ .()[],".contains(it);
        let (name, sizes) = text.split_once('(').unwrap_or((text, ")"));
        let is_sizes = |(sizes, rest): (&str, &str)| {
            sizes
                .chars()
                .all(|it| it.is_ascii_digit() || ", ".contains(it))
                && !rest.contains(['(', ')', ','])
        };
        let is_valid = text.chars().all(is_allowed)
            && !name.trim().is_empty()
            && !name.contains([')', ','])
            && sizes.split_once(')').is_some_and(is_sizes);
        (is_valid.then(|| text.trim().to_lowercase())).ok_or_else(|| {
            format!("{text:?} is not a PostgreSQL type; write one such as \"numeric(12,2)\"")
        })
    };
    let pair = |item: Entry<'_>| {
        let key = Vec::from_iter(
            item.key
                .to_lowercase()
                .split(' ')
                .filter(|it| !it.is_empty()),
        )
        .join(" ");
        let ty = key
            .strip_suffix(" unsigned")
            .or(key.strip_suffix(" signed"))
            .unwrap_or(&key);
        if key.matches('.').count() < 2 && !TypeKind::is_name(ty) {
            return Err(item.error("this is neither a MySQL type nor a column; write it as datetime, \"bigint unsigned\" or \"database.table.column\""));
        }
        Ok((key, item.parse(checked)?))
    };
    table.children()?.into_iter().map(pair).collect()
}

fn position_table(text: &str, url: &TargetUrl) -> Result<QualifiedName, String> {
    let (schema, table) = match text.split_once('.') {
        Some((schema, table)) => (Some(schema.to_owned()), table),
        None => (url.default_schema(DEFAULT_POSITION_DATABASE), text),
    };
    if table.is_empty() || schema.as_deref() == Some("") || text.contains(char::is_control) {
        return Err(format!(
            "{text:?} is not a table's name; write it as table or database.table"
        ));
    }
    let table = table.to_owned();
    Ok(QualifiedName { schema, table })
}
