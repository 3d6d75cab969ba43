//! The sections of the `elasticsearch` and `hbase` sinks.

use binlog::table::TableName;
use serde::Deserialize;
use sinks::database::mapping::TargetName;
use sinks::elasticsearch::{ElasticsearchSettings, IndexOptions, Relation, check_index_name};
use sinks::hbase::encoding::CellEncoding;
use sinks::hbase::{HbaseSettings, TableOptions, check_table_name};
use sinks::keyed::KeyedSettings;
use sinks::keyed::OnTruncate;

use super::de::{NonEmpty, parsed};
use super::document::Entry;
use super::keys::{Keys, keys_of};
use super::{ConfigError, database, http};

const POSITION_INDEX: &str = "binrelay-positions";
const POSITION_TABLE: &str = "binrelay_positions";
const KEY_WIDTH_MAX: usize = 100;

parsed! {
    IndexName(String) = |text| check_index_name(text).map(|()| text.to_lowercase());
    HbaseTableName(String) = |text| check_table_name(text).map(|()| text.to_owned());
    ApiKey(String) = api_key;
    Family(String) = family;
    KeyWidth(usize) = key_width;
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CommonKeys {
    on_truncate: OnTruncate,
}

#[derive(Deserialize)]
struct ElasticsearchKeys {
    api_key: Option<ApiKey>,
    add_fields: Option<bool>,
    position_index: Option<IndexName>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IndexKeys {
    json_columns: Vec<NonEmpty>,
    routing: Vec<NonEmpty>,
}

#[derive(Deserialize)]
struct JoinKeys {
    field: NonEmpty,
    name: NonEmpty,
    #[serde(default)]
    parent: Vec<NonEmpty>,
}

/// The sink's section sets these for all tables, and a mapping for its own.
#[derive(Deserialize)]
struct TableKeys {
    family: Option<Family>,
    upper_case: Option<bool>,
    key_width: Option<KeyWidth>,
}

const TABLE_DEFAULT_KEYS: Keys = &["family", "encoding", "upper_case"];

#[derive(Deserialize)]
struct HbaseKeys {
    position_table: Option<HbaseTableName>,
}

pub(super) fn elasticsearch(section: &Entry<'_>) -> Result<ElasticsearchSettings, ConfigError> {
    section.check_keys(&[
        http::KEYS,
        keys_of::<CommonKeys>(),
        keys_of::<ElasticsearchKeys>(),
        database::SINK_KEYS,
    ])?;
    check_target(section, check_index_name)?;
    let (keys, common): (ElasticsearchKeys, CommonKeys) = (section.read()?, section.read()?);
    let index_options = |mapping: &Entry<'_>| {
        check_target(mapping, check_index_name)?;
        let keys: IndexKeys = mapping.read()?;
        let names = |list: Vec<NonEmpty>| list.into_iter().map(|it| it.0).collect();
        let join = mapping
            .get("join")
            .map(|it| it.read_section::<JoinKeys>())
            .transpose()?;
        Ok(IndexOptions {
            json_columns: names(keys.json_columns),
            routing: names(keys.routing),
            relation: join.map(|it| Relation {
                field: it.field.0,
                name: it.name.0,
                parent: names(it.parent),
            }),
        })
    };
    Ok(ElasticsearchSettings {
        keyed: KeyedSettings {
            database: database::settings(
                section,
                &["json_columns", "routing", "join", "lookup"],
                IndexOptions::default(),
                index_options,
            )?,
            position_container: keys.position_index.map_or(POSITION_INDEX.into(), |it| it.0),
            on_truncate: common.on_truncate,
        },
        http: http::settings(
            section,
            keys.api_key.map(|it| it.0),
            "http://localhost:9200",
        )?,
        adds_fields: keys.add_fields.unwrap_or(true),
    })
}

pub(super) fn hbase(section: &Entry<'_>) -> Result<HbaseSettings, ConfigError> {
    section.check_keys(&[
        http::KEYS,
        keys_of::<CommonKeys>(),
        TABLE_DEFAULT_KEYS,
        keys_of::<HbaseKeys>(),
        database::SINK_KEYS,
    ])?;
    let (keys, common): (HbaseKeys, CommonKeys) = (section.read()?, section.read()?);
    let built_in = TableOptions {
        family: "cf".into(),
        encoding: CellEncoding::Text,
        types: Vec::new(),
        upper_case: false,
        key_width: None,
    };
    let default = table_options(section, &built_in)?;
    let mapping_keys = &["family", "encoding", "upper_case", "types", "key_width"];
    Ok(HbaseSettings {
        keyed: KeyedSettings {
            database: database::settings(section, mapping_keys, default.clone(), |mapping| {
                table_options(mapping, &default)
            })?,
            position_container: keys.position_table.map_or(POSITION_TABLE.into(), |it| it.0),
            on_truncate: common.on_truncate,
        },
        http: http::settings(section, None, "http://localhost:8080")?,
    })
}

fn check_target(
    section: &Entry<'_>,
    check: fn(&str) -> Result<(), String>,
) -> Result<(), ConfigError> {
    let (database, table) = ("database".into(), "table".into());
    let example = TableName { database, table };
    let check = |text: &str| check(&TargetName::parse(text)?.of(&example));
    section.get("target").map_or(Ok(()), |it| it.parse(check))
}

fn table_options(section: &Entry<'_>, default: &TableOptions) -> Result<TableOptions, ConfigError> {
    check_target(section, check_table_name)?;
    if let Some(columns) = section.get("columns").filter(|it| it.is_table()) {
        for column in columns.children()? {
            column.parse(|name| match name.split_once(':') {
                Some((_, "")) => Err("the qualifier is missing; write family:qualifier".into()),
                Some((name, _)) => family(name).map(drop),
                None => Ok(()),
            })?;
        }
    }
    // The other encodings are for single columns, in `types`.
    let encoding = |entry: Entry<'_>| match entry.read() {
        Ok(encoding @ (CellEncoding::Text | CellEncoding::Native)) => Ok(encoding),
        _ => entry.parse(|text| {
            Err(format!(
                "{text:?} is not known; use \"string\" or \"native\""
            ))
        }),
    };
    let typed = |entry: Entry<'_>| Ok((entry.key.to_owned(), entry.read()?));
    let keys: TableKeys = section.read()?;
    Ok(TableOptions {
        family: keys.family.map_or(default.family.clone(), |it| it.0),
        encoding: section
            .get("encoding")
            .map_or(Ok(default.encoding), encoding)?,
        types: (section.table("types")?.into_iter().map(typed))
            .collect::<Result<_, ConfigError>>()?,
        upper_case: keys.upper_case.unwrap_or(default.upper_case),
        key_width: keys.key_width.map(|it| it.0),
    })
}

fn key_width(text: &str) -> Result<usize, String> {
    let width = text
        .parse()
        .ok()
        .filter(|it| (1..=KEY_WIDTH_MAX).contains(it));
    width.ok_or_else(|| format!("{text:?} is not a width; give from 1 to {KEY_WIDTH_MAX} digits"))
}

fn api_key(text: &str) -> Result<String, String> {
    match !text.is_empty() && text.bytes().all(|it| it.is_ascii_graphic()) {
        true => Ok(format!("ApiKey {text}")),
        false => Err("give the key in base64, as the `encoded` that came with it".to_owned()),
    }
}

fn family(name: &str) -> Result<String, String> {
    let is_odd = |it: char| it.is_control() || ":/\\".contains(it);
    match name.is_empty() || name.starts_with('.') || name.contains(is_odd) {
        true => Err(format!(
            "{name:?} cannot be a column family; give a name such as \"cf\""
        )),
        false => Ok(name.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::super::document::Document;
    use super::super::sections;

    /// The warnings, or the error.
    fn load(text: &str) -> Result<usize, String> {
        let variables = |_: &str| Ok("hunter2".to_owned());
        let document = Document::new(Path::new("a.toml"), text.as_bytes(), &variables).unwrap();
        sections::settings(&document).map_err(|error| error.to_string())?;
        Ok(document.into_warnings().len())
    }

    #[test]
    fn the_examples_load_without_warnings() {
        assert_eq!(load(include_str!("../../conf/elasticsearch.toml")), Ok(0));
        assert_eq!(load(include_str!("../../conf/hbase.toml")), Ok(0));
    }

    #[test]
    fn mistakes_are_explained_without_passwords() {
        const INDEX: &str = "type = 'elasticsearch'\n";
        const TABLE: &str = "type = 'hbase'\nurl = 'http://h'\n";
        let mapping = |keys: &str| format!("mapping = [{{ table = 'a.b', {keys} }}]");
        let cases = [
            (INDEX, "".into(), "`url` is missing"),
            (INDEX, "url = 'u:hunter2@h:9200'".into(), "give one URL"),
            (INDEX, "url = 'http://u:hunter2'".into(), "give one URL"),
            (
                INDEX,
                "url = 'http://u:hunter2@a,http://u:hunter2@b'".into(),
                "give one URL",
            ),
            (
                INDEX,
                "url = 'http://u:hunter2@h'\napi_key = 'hunter2'".into(),
                "more than one login",
            ),
            (
                INDEX,
                "url = 'http://h'\napi_key = 'id hunter2'".into(),
                "in base64",
            ),
            (
                INDEX,
                "url = 'http://h'\ntarget = 'logs-*'".into(),
                "cannot be an index's name",
            ),
            (
                TABLE,
                "password = 'hunter2'".into(),
                "both `user` and `password`",
            ),
            (TABLE, "target = '{tabel}'".into(), "not a target's name"),
            (
                TABLE,
                "encoding = 'long'".into(),
                "\"string\" or \"native\"",
            ),
            (
                TABLE,
                "on_refused_row = 'dead-letter'".into(),
                "it needs a file",
            ),
            (
                TABLE,
                "mapping = [{ key = 'id' }]".into(),
                "either `table` or `pattern`",
            ),
            (TABLE, mapping("colums = ['a']"), "did you mean `columns`"),
            (
                TABLE,
                mapping("columns = { a = 'x', b = 'x' }"),
                "listed twice",
            ),
            (
                TABLE,
                mapping("columns = { a = ':x' }"),
                "cannot be a column family",
            ),
            (
                TABLE,
                mapping("types = { a = 'lung' }"),
                "did you mean `long`",
            ),
            (
                TABLE,
                mapping("only_listed_columns = true"),
                "leaves no column",
            ),
        ];
        for (kind, keys, words) in cases {
            let head = "[source.main]\nurl = 'mysql://u@db'\n[subscription.s.sink]\n";
            let error = load(&format!("{head}{kind}{keys}")).unwrap_err();
            assert!(
                error.contains(words) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
