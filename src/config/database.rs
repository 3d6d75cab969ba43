//! The keys that the sinks for databases share: mappings, and what happens to a refused row.
//!
//! ```toml
//! [subscription.NAME.sink]
//! target = "{database}_{table}"      # for tables whose mapping gives none
//! on_refused_row = "dead-letter"     # or "stop"
//! dead_letter_file = "refused.jsonl"
//!
//! [[subscription.NAME.sink.mapping]]
//! table = "shop.orders"              # or: pattern = 'shop\.orders_\d+'
//! target = "orders"
//! key = ["region", "id"]
//! columns = { total = "amount" }
//! only_listed_columns = false
//! add_columns = { _shard = "{database}.{table}" }   # these three may also be the sink's
//! on_delete = "mark"
//! deleted_column = "_deleted"
//! ```

use cdc::filter::NamePattern;
use serde::Deserialize;
use sinks::database::DatabaseSettings;
use sinks::database::added::AddedColumn;
use sinks::database::dead_letters::OnRefusedRow;
use sinks::database::mapping::{Mapping, TableSelector, TargetName};

use super::de::{NonEmpty, parsed};
use super::document::Entry;
use super::keys::{Keys, keys_of};
use super::{ConfigError, lookup};

/// The keys that every sink for a database has.
pub(super) const SINK_KEYS: Keys = &[
    "type",
    "target",
    "mapping",
    "on_refused_row",
    "dead_letter_file",
    "add_columns",
    "on_delete",
    "deleted_column",
];
const DELETED_COLUMN: &str = "_deleted";

parsed! {
    Target(TargetName) = TargetName::parse;
    Pattern(NamePattern) = NamePattern::parse;
    ExactName(String) = exact_name;
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SinkKeys {
    target: Option<Target>,
    on_refused_row: RefusedRowChoice,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum RefusedRowChoice {
    #[default]
    Stop,
    DeadLetter,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeleteKeys {
    on_delete: Option<OnDelete>,
    deleted_column: Option<NonEmpty>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum OnDelete {
    Delete,
    Mark,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MappingKeys {
    table: Option<ExactName>,
    pattern: Option<Pattern>,
    target: Option<Target>,
    key: Option<Vec<NonEmpty>>,
    only_listed_columns: bool,
}

/// Reads the [`SINK_KEYS`] of a sink's section.
///
/// `own` reads the `own_keys` that this type of sink adds to a mapping, and `fallback` is their value
/// for tables without a mapping.
pub(super) fn settings<Own>(
    sink: &Entry<'_>,
    own_keys: Keys,
    fallback: Own,
    own: impl Fn(&Entry<'_>) -> Result<Own, ConfigError>,
) -> Result<DatabaseSettings<Own>, ConfigError> {
    let sink_keys: SinkKeys = sink.read()?;
    let fallback = Mapping {
        tables: TableSelector::All,
        target: sink_keys.target.map(|it| it.0),
        key: Vec::new(),
        columns: Vec::new(),
        only_listed_columns: false,
        added: added_columns(sink, sink)?,
        lookups: Vec::new(),
        options: fallback,
    };
    let mut mappings: Vec<Mapping<Own>> = Vec::new();
    for section in sink.get("mapping").iter().flat_map(Entry::items) {
        section.check_keys(&[
            keys_of::<MappingKeys>(),
            keys_of::<DeleteKeys>(),
            &["columns", "add_columns"],
            own_keys,
        ])?;
        let keys: MappingKeys = section.read()?;
        let tables = match (keys.table, keys.pattern) {
            (Some(table), None) => TableSelector::Named(table.0),
            (None, Some(pattern)) => TableSelector::Matching(pattern.0),
            _ => {
                return Err(section
                    .error("give either `table` or `pattern`, as in table = \"shop.orders\""));
            }
        };
        let is_repeated = |earlier: &Mapping<Own>| matches!((&earlier.tables, &tables), (TableSelector::Named(a), TableSelector::Named(b)) if a == b);
        if mappings.iter().any(is_repeated) {
            return Err(section.error(
                "this table has a mapping already; give a second target a subscription of its own",
            ));
        }
        if keys.key.as_ref().is_some_and(Vec::is_empty) {
            return Err(
                (section.at("key")).error("name a column, or remove `key` to use the primary key")
            );
        }
        let mapping = Mapping {
            tables,
            target: keys.target.map(|it| it.0).or(fallback.target.clone()),
            key: keys.key.into_iter().flatten().map(|it| it.0).collect(),
            columns: (section.get("columns")).map_or(Ok(Vec::new()), |it| columns(&it))?,
            only_listed_columns: keys.only_listed_columns,
            added: added_columns(&section, sink)?,
            lookups: section.read_list("lookup", lookup::read)?,
            options: own(&section)?,
        };
        let is_key = |it: &&AddedColumn| {
            mapping
                .key
                .iter()
                .any(|key| key.eq_ignore_ascii_case(&it.schema.name))
        };
        if let Some(column) = mapping
            .added
            .iter()
            .filter(is_key)
            .find(|it| !it.is_constant())
        {
            return Err(section.at("key").error(format!(
                "`{}` changes with its row, so a later change could not find the row by it; use \
                 only columns with {{database}} and {{table}} in the key",
                column.schema.name
            )));
        }
        if mapping.only_listed_columns && mapping.columns.is_empty() {
            return Err(section.error("`only_listed_columns` leaves no column; add `columns`"));
        }
        mappings.push(mapping);
    }
    Ok(DatabaseSettings {
        mappings,
        fallback,
        on_refused_row: on_refused_row(sink, sink_keys.on_refused_row)?,
    })
}

/// A key that the mapping's `section` lacks is the sink's.
fn added_columns(section: &Entry<'_>, sink: &Entry<'_>) -> Result<Vec<AddedColumn>, ConfigError> {
    let mut columns = Vec::new();
    if let Some(table) = section.get("add_columns").or(sink.get("add_columns")) {
        for item in table.children()? {
            columns.push(item.parse(|template| AddedColumn::parse(item.key, template))?);
        }
    }
    let (own, default): (DeleteKeys, DeleteKeys) = (section.read()?, sink.read()?);
    if own.on_delete.or(default.on_delete) == Some(OnDelete::Mark) {
        let name = own.deleted_column.or(default.deleted_column);
        columns.push(AddedColumn::deletion_mark(
            name.as_ref().map_or(DELETED_COLUMN, |it| &it.0),
        ));
    }
    Ok(columns)
}

fn exact_name(text: &str) -> Result<String, String> {
    match text.contains('.') && !text.contains(['\\', '*']) {
        true => Ok(text.trim().to_lowercase()),
        false => Err(format!(
            "{text:?} is not an exact name; write it as db.table, or use `pattern`"
        )),
    }
}

/// A table of source names and target names, or a list of names that stay.
pub(super) fn columns(entry: &Entry<'_>) -> Result<Vec<(String, String)>, ConfigError> {
    let is_table = entry.is_table();
    let items = if is_table {
        entry.children()?
    } else {
        entry.items()
    };
    let mut pairs: Vec<(String, String)> = Vec::new();
    for item in items {
        let NonEmpty(target) = item.read()?;
        let source = if is_table { item.key } else { &target }.to_lowercase();
        if pairs.iter().any(|it| it.0 == source || it.1 == target) {
            return Err(item.error("this name is listed twice; give each column one of its own"));
        }
        pairs.push((source, target));
    }
    Ok(pairs)
}

fn on_refused_row(sink: &Entry<'_>, choice: RefusedRowChoice) -> Result<OnRefusedRow, ConfigError> {
    let chosen = (sink.get("on_refused_row")).filter(|_| choice == RefusedRowChoice::DeadLetter);
    match (chosen, sink.get("dead_letter_file")) {
        (Some(_), Some(file)) => file.file_path().map(OnRefusedRow::DeadLetter),
        (Some(chosen), None) => {
            Err(chosen.error("it needs a file; add dead_letter_file = \"refused.jsonl\""))
        }
        (None, Some(file)) => {
            file.warn("it has no effect without on_refused_row = \"dead-letter\"");
            Ok(OnRefusedRow::Stop)
        }
        (None, None) => Ok(OnRefusedRow::Stop),
    }
}
