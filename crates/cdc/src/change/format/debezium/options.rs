//! The options of Debezium's connector, converters and transformations that shape its records.

use std::str::FromStr;

use binlog::table::{TableName, full_name};

use super::metadata::MetadataField;
use crate::filter::NamePattern;

/// Debezium's `decimal.handling.mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DecimalMode {
    /// Base64 of the unscaled integer
    #[default]
    Precise,
    /// The nearest floating-point number
    Double,
    /// The digits, as text
    String,
}

/// Debezium's `time.precision.mode`. It does not affect TIMESTAMP.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum TimePrecisionMode {
    /// Microseconds, but milliseconds for a DATETIME with up to three fractional digits
    #[default]
    AdaptiveTimeMicroseconds,
    /// Milliseconds, as Kafka Connect's own types
    Connect,
    /// ISO 8601 text
    Isostring,
    Microseconds,
    Nanoseconds,
}

/// Debezium's `binary.handling.mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum BinaryMode {
    /// Bytes, which JSON holds in base64
    #[default]
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

/// Debezium's `bigint.unsigned.handling.mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum BigintUnsignedMode {
    /// A number
    #[default]
    Long,
    /// As a precise DECIMAL(20)
    Precise,
}

/// ExtractNewRecordState's `delete.tombstone.handling.mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DeleteHandling {
    Drop,
    #[default]
    #[value(alias = "delete-to-tombstone")]
    Tombstone,
    Rewrite,
    RewriteWithTombstone,
}

/// How a record's key or value is serialized.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Converter {
    #[default]
    Json,
    JsonWithSchema,
    /// In Confluent's wire format.
    Avro,
}

/// The defaults give the plainest records.
#[derive(Debug, Clone, Default)]
pub struct DebeziumOptions {
    pub key_converter: Converter,
    pub value_converter: Converter,
    pub decimals: DecimalMode,
    pub time_precision: TimePrecisionMode,
    pub binary: BinaryMode,
    pub bigint_unsigned: BigintUnsignedMode,
    pub column_defaults: bool,
    pub omits_tombstones: bool,
    pub transaction_metadata: bool,
    pub key_change_headers: bool,
    /// Set if records have the context headers.
    pub run_id: Option<String>,
    pub key_columns: Vec<KeyColumns>,
    /// The first that matches a table applies.
    pub routes: Vec<Route>,
    pub unwrap: Option<Unwrap>,
}

/// The options of ExtractNewRecordState.
#[derive(Debug, Clone, Default)]
pub struct Unwrap {
    pub deletes: DeleteHandling,
    pub fields: Vec<MetadataField>,
    pub headers: Vec<MetadataField>,
}

/// One `tables:column,column` of `message.key.columns`. Each part is a pattern.
#[derive(Debug, Clone)]
pub struct KeyColumns {
    tables: NamePattern,
    columns: Vec<(String, NamePattern)>,
}

/// Sends some tables to another topic, as ByLogicalTableRouter does.
#[derive(Debug, Clone)]
pub struct Route {
    pub rule: RouteRule,
    /// The field that tells the tables' keys apart, if they need one.
    pub key_field: Option<String>,
    /// Makes that field's value of the table's own topic.
    pub key_replacement: Option<Replacement>,
}

/// Which tables a route takes, and their topic.
#[derive(Debug, Clone)]
pub enum RouteRule {
    Tables(NamePattern, String),
    /// Applies to the table's own topic.
    Topics(Replacement),
}

/// A regular expression for a whole name, and what replaces that. `$1` is its first group.
#[derive(Debug, Clone)]
pub struct Replacement(fancy_regex::Regex, String);

/// Where a table's records go.
pub struct TableRoute {
    pub topic: String,
    /// What the names of its schemas start with.
    pub(super) namespace: String,
    /// The name and value of a field that is added to its keys.
    pub(super) key_field: Option<(String, String)>,
}

impl FromStr for KeyColumns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = || format!("{text:?} names no columns; write db.table:column,column");
        let (tables, columns) = text.rsplit_once(':').ok_or_else(form)?;
        let column = |it: &str| match it.trim() {
            "" => Err(form()),
            name => Ok((name.to_owned(), NamePattern::parse(name)?)),
        };
        Ok(Self {
            tables: NamePattern::parse(tables.trim())?,
            columns: columns.split(',').map(column).collect::<Result<_, _>>()?,
        })
    }
}

impl Replacement {
    pub fn new(regex: &str, text: &str) -> Result<Self, String> {
        let whole =
            fancy_regex::Regex::new(&format!("^(?:{regex})$")).map_err(|it| it.to_string())?;
        let group = |part: &str| {
            part.chars()
                .next()?
                .to_digit(10)
                .filter(|&it| (it as usize) < whole.captures_len())
        };
        match text.split('$').skip(1).all(|it| group(it).is_some()) {
            true => Ok(Self(whole, text.to_owned())),
            false => Err(format!(
                "{text:?} has a `$` that is not followed by the number of a group of {regex:?}"
            )),
        }
    }

    fn apply(&self, name: &str) -> Result<Option<String>, String> {
        let groups = self.0.captures(name).map_err(|it| it.to_string())?;
        Ok(groups.map(|groups| {
            let mut parts = self.1.split('$');
            let mut text = parts.next().unwrap_or_default().to_owned();
            for (number, rest) in parts.map(|it| it.split_at(1)) {
                text.extend(
                    number
                        .parse()
                        .ok()
                        .and_then(|it| groups.get(it))
                        .map(|it| it.as_str()),
                );
                text += rest;
            }
            text
        }))
    }
}

impl DebeziumOptions {
    pub fn route(&self, prefix: &str, table: &TableName) -> Result<TableRoute, String> {
        let name = full_name(table);
        let namespace = format!("{prefix}.{name}");
        let own = topic(&namespace);
        for route in &self.routes {
            let routed = match &route.rule {
                RouteRule::Tables(pattern, topic) => {
                    (pattern.matches(&name).map_err(|it| it.to_string())?).then(|| topic.clone())
                }
                RouteRule::Topics(replacement) => replacement.apply(&own)?,
            };
            if let Some(topic) = routed {
                let replaced = route.key_replacement.as_ref().map(|it| it.apply(&own));
                let value = replaced.transpose()?.flatten().unwrap_or(own);
                return Ok(TableRoute {
                    namespace: topic.clone(),
                    topic,
                    key_field: route.key_field.clone().map(|it| (it, value)),
                });
            }
        }
        Ok(TableRoute {
            topic: own,
            namespace,
            key_field: None,
        })
    }

    /// The indexes in `columns` of those that `message_key_columns` chooses. Empty if it leaves the
    /// table its primary key.
    pub fn key_of(&self, table: &TableName, columns: &[&str]) -> Result<Vec<usize>, String> {
        let (name, mut key) = (full_name(table), Vec::new());
        let matches =
            |pattern: &NamePattern, name| pattern.matches(name).map_err(|it| it.to_string());
        for rule in &self.key_columns {
            if !matches(&rule.tables, &name)? {
                continue;
            }
            for (text, pattern) in &rule.columns {
                let mut is_found = false;
                for (index, column) in columns.iter().enumerate() {
                    if matches(pattern, column)? {
                        key.extend(Some(index).filter(|it| !key.contains(it)));
                        is_found = true;
                    }
                }
                if !is_found {
                    return Err(format!(
                        "`message_key_columns` names `{text}`, which {name} lacks or the subscription excludes; fix one of them"
                    ));
                }
            }
        }
        Ok(key)
    }

    /// Whether a record of a delete has nothing but its key.
    pub fn needs_tombstones(&self) -> bool {
        (self.unwrap.as_ref()).is_some_and(|it| it.deletes == DeleteHandling::Tombstone)
    }

    pub fn has_headers(&self) -> bool {
        self.key_change_headers
            || self.run_id.is_some()
            || self
                .unwrap
                .as_ref()
                .is_some_and(|it| !it.headers.is_empty())
    }
}

/// Replaces the characters that Kafka does not allow in a topic name.
pub(super) fn topic(name: &str) -> String {
    let allowed =
        |character: &char| character.is_ascii_alphanumeric() || "._-".contains(*character);
    let units = name.encode_utf16().map(|unit| char::from_u32(unit.into()));
    units
        .map(|character| character.filter(allowed).unwrap_or('_'))
        .collect()
}

pub fn transaction_topic(prefix: &str) -> String {
    topic(&format!("{prefix}.transaction"))
}

pub fn heartbeat_topic(prefix: &str) -> String {
    topic(&format!("__debezium-heartbeat.{prefix}"))
}
