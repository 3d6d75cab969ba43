//! The `es6`, `es7` and `es8` adapters, as an `elasticsearch` sink.

use sinks::elasticsearch::check_index_name;

use super::select::{LeftJoin, Select};
use super::{CONF, Converted, Jdbc, Outer, required};
use crate::config::import::Section;
use crate::config::import::file::File;

pub(super) fn sink(outer: &Outer<'_>) -> Result<Section, String> {
    let hosts = outer.text("hosts").ok_or("it has no `hosts`")?;
    let ca_file = outer.text("properties.security.ca.path");
    let is_transport = (outer.text("properties.mode")).map_or(outer.name != "es8", |mode| {
        !mode.eq_ignore_ascii_case("rest")
    }) && !hosts.contains("://");
    if is_transport {
        outer.warn("uses the transport protocol; its `url` assumes that HTTP is on port 9200");
    }
    if outer.name == "es6" {
        outer.warn("is for Elasticsearch 6, and the sink needs version 7 or later");
    }
    let scheme = if ca_file.is_some() { "https" } else { "http" };
    let url = |host: &str| match host.rsplit_once(':') {
        _ if host.contains("://") => host.to_owned(),
        Some((host, _)) if is_transport => format!("{scheme}://{host}:9200"),
        _ => format!("{scheme}://{host}"),
    };
    let mut sink = Section::default();
    sink.set("type", "elasticsearch");
    let hosts = hosts.split(',').map(str::trim).filter(|it| !it.is_empty());
    sink.list("url", hosts.map(url).collect());
    let login = outer.text("properties.security.auth");
    if let Some((user, password)) = login.as_deref().and_then(|it| it.split_once(':')) {
        sink.set("user", user);
        sink.set("password", password);
    }
    sink.maybe("ca_file", ca_file);
    Ok(sink)
}

/// A mapping with a part that has no equivalent is left out whole: the sink replaces documents, so
/// it would erase the fields that it cannot make.
pub(super) fn mapping(application: &File<'_>, file: &File<'_>) -> Result<Converted, String> {
    let either = |key: &str| {
        (file.text(&format!("esMapping._{key}"))).or(file.text(&format!("esMapping.{key}")))
    };
    let index = either("index").ok_or("esMapping._index is missing")?;
    check_index_name(&index)?;
    let Select {
        database,
        table,
        mut fields,
        has_star,
        joins,
    } = Select::parse(&required(file, "esMapping.sql")?)?;
    let source = file.text("dataSourceKey").unwrap_or_default();
    let url = format!("{CONF}.srcDataSources.{source}.url");
    let database =
        (database.or_else(|| Jdbc::read(application, &url)?.database)).ok_or_else(|| {
            format!("its database is not known: application.yml has no {url} with one")
        })?;
    let (id, pk) = (either("id"), file.text("esMapping.pk"));
    let key_field = id
        .as_ref()
        .or(pk.as_ref())
        .ok_or("it has neither `_id` nor `pk`")?;
    let column_of = |name: &String| {
        let listed = fields
            .iter()
            .find(|(_, field)| field == name)
            .map(|it| &it.0);
        (listed.or(has_star.then_some(name)).cloned())
            .ok_or_else(|| format!("its `sql` selects no {name:?}"))
    };
    let mut keys = Section::default();
    keys.set("target", index);
    keys.list("key", vec![column_of(key_field)?]);
    if id.is_none() {
        file.warn(
            "its documents have generated ids, and the sink uses `pk` as the id; rebuild \
             the index",
        );
    }
    let (mut json_columns, mut arrays) = (Vec::new(), Vec::new());
    for (field, kind) in file.entries("esMapping.objFields") {
        match kind.is_some_and(|it| it.starts_with("object")) {
            true => json_columns.push(column_of(&field)?),
            false
                if joins
                    .iter()
                    .any(|it| it.lists.iter().any(|list| list.1 == field)) =>
            {
                arrays.push(field)
            }
            false => file.warn(format!(
                "{field:?} is written as text, since the sink splits no arrays"
            )),
        }
    }
    keys.list("json_columns", json_columns);
    let mut relation = toml::Table::new();
    for (key, value) in file.entries("esMapping.relations") {
        let (field, part) = key.rsplit_once('.').unwrap_or_default();
        if relation
            .insert("field".into(), field.into())
            .is_some_and(|it| it.as_str() != Some(field))
        {
            return Err("it has several `relations`, and an index has one join field".into());
        }
        match (part, value) {
            ("name", Some(name)) => _ = relation.insert("name".into(), name.into()),
            ("parent", Some(parent)) => {
                _ = relation.insert("parent".into(), column_of(&parent)?.into())
            }
            _ => {}
        }
    }
    keys.maybe("join", Some(relation).filter(|it| !it.is_empty()));
    let skips = file.texts("esMapping.skips");
    let is_written = |field: &String| Some(field) != id.as_ref() && !skips.contains(field);
    let mut lookups = Vec::new();
    for mut join in joins {
        join.fields.retain(|(_, field)| is_written(field));
        join.lists.retain(|(_, field)| is_written(field));
        if let Some((_, field)) = join.lists.iter().find(|it| !arrays.contains(&it.1)) {
            file.warn(format!(
                "{field:?} becomes a list, where GROUP_CONCAT gave one string"
            ));
        }
        lookups.extend(lookups_of(join, &database));
    }
    fields.retain(|(_, field)| is_written(field));
    // The sink always writes a document that is missing, and has no types.
    _ = (
        file.text("esMapping.upsert"),
        either("type"),
        file.text("esVersion"),
    );
    let mut converted = Converted {
        database,
        table: Some(table),
        keys,
        excluded_columns: if has_star { skips } else { Vec::new() },
        lookups,
    };
    converted.set_columns(fields, !has_star).map(|()| converted)
}

/// One for the join's plain columns, and one for each list.
fn lookups_of(join: LeftJoin, database: &str) -> Vec<(String, Section)> {
    let table = format!(
        "{}.{}",
        join.database.as_deref().unwrap_or(database),
        join.table
    );
    let pairs = |pairs: Vec<(String, String)>| {
        toml::Table::from_iter(pairs.into_iter().map(|it| (it.0, it.1.into())))
    };
    let mut shared = Section::default();
    shared.set("table", table.as_str());
    shared.set("on", pairs(join.on));
    let mut lookups = Vec::new();
    if !join.fields.is_empty() {
        let mut lookup = shared.clone();
        lookup.set("columns", pairs(join.fields));
        lookups.push((table.clone(), lookup));
    }
    for (column, field) in join.lists {
        let mut lookup = shared.clone();
        lookup.set("field", field);
        lookup.set("list", true);
        lookup.set("value", column);
        lookups.push((table.clone(), lookup));
    }
    lookups
}
