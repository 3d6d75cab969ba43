//! A `[[subscription.NAME.sink.mapping.lookup]]` section.

use serde::Deserialize;
use sinks::database::lookup::{Join, Lookup, LookupShape};
use sinks::database::mapping::TargetName;

use super::de::NonEmpty;
use super::document::Entry;
use super::keys::keys_of;
use super::{ConfigError, database};

#[derive(Deserialize)]
struct LookupKeys {
    field: Option<NonEmpty>,
    list: Option<bool>,
    value: Option<NonEmpty>,
}

pub(super) fn read(section: &Entry<'_>) -> Result<Lookup, ConfigError> {
    section.check_keys(&[
        keys_of::<LookupKeys>(),
        &["table", "on", "through", "through_on", "columns"],
    ])?;
    let keys: LookupKeys = section.read()?;
    let has_link = section
        .get("through")
        .or(section.get("through_on"))
        .is_some();
    let joins = match has_link {
        true => vec![
            join(section, "through", "on")?,
            join(section, "table", "through_on")?,
        ],
        false => vec![join(section, "table", "on")?],
    };
    let columns = match (section.get("columns"), &keys.value) {
        (Some(columns), Some(_)) => {
            return Err(columns.error("`value` names the only column; remove one of them"));
        }
        (Some(columns), None) => database::columns(&columns)?,
        (None, value) => Vec::from_iter(value.iter().map(|it| (it.0.to_lowercase(), it.0.clone()))),
    };
    let (is_list, is_value) = (keys.list.unwrap_or(has_link), keys.value.is_some());
    let shape = match keys.field {
        Some(name) => LookupShape::Field {
            name: name.0,
            is_list,
            is_value,
        },
        None if !is_list && !is_value && !columns.is_empty() => LookupShape::Flat,
        None => {
            return Err(section.error(
                "`field` is missing; name the document's field, or list `columns` of one row to add to the document itself",
            ));
        }
    };
    Ok(Lookup {
        joins,
        shape,
        columns,
    })
}

fn join(section: &Entry<'_>, table_key: &str, on_key: &str) -> Result<Join, ConfigError> {
    let missing = |key, example| {
        section.error(format!(
            "`{key}` is missing; add it, as in {key} = {example}"
        ))
    };
    let table = section
        .get(table_key)
        .ok_or_else(|| missing(table_key, r#""shop.categories""#))?;
    let table = table.parse(|text| {
        match text.contains('.') && !text.contains("{table}") && !text.contains(['\\', '*']) {
            true => TargetName::parse(text.trim()),
            false => Err(format!(
                "{text:?} is not a table's name; write it as db.table, or as {{database}}.table"
            )),
        }
    })?;
    let pair = |it: Entry<'_>| Ok((it.key.to_owned(), it.read::<NonEmpty>()?.0));
    let on: Vec<_> = section
        .table(on_key)?
        .into_iter()
        .map(pair)
        .collect::<Result<_, ConfigError>>()?;
    match on.is_empty() {
        true => Err(missing(on_key, r#"{ category_id = "id" }"#)),
        false => Ok(Join { table, on }),
    }
}
