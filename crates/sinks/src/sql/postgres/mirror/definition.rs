//! The PostgreSQL table that mirrors one version of a source table. No I/O.

use std::borrow::Cow;

use binlog::charset::Charset;
use binlog::position::LogOffset;
use cdc::schema::table::{ColumnSchema, DefaultValue, TableSchema, TypeKind};
use cdc::sql::definition::{IndexKind, IndexPart};

use crate::database::drift::positions;
use crate::full_name;
use crate::sql::SqlContext;
use crate::sql::add_column::{self, Backfill};
use crate::sql::position::digest;
use crate::sql::settings::{QualifiedName, SqlDialect, SqlSettings};

const SYSTEM_COLUMNS: [&str; 6] = ["cmax", "cmin", "ctid", "tableoid", "xmax", "xmin"];
/// Leaves room for `_` and eight digits in 63 bytes.
const STEM_LEN_MAX: usize = 54;

pub(super) struct MirrorTable {
    pub name: QualifiedName,
    pub columns: Vec<MirrorColumn>,
    pub indexes: Vec<MirrorIndex>,
}

pub(super) struct MirrorColumn {
    pub name: String,
    /// Its index in the source table. `None` for an added column.
    pub source: Option<usize>,
    pub ty: String,
    /// Also the value of the rows that exist when it is added.
    pub default: Backfill,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum MirrorIndex {
    Primary(Vec<String>),
    Unique(Vec<String>),
    /// Finds the rows that a cascade changes. It has the SQL of each part.
    Referring(Vec<String>),
}

/// The name of a table, or of a column that PostgreSQL does not reserve.
pub(in crate::sql) fn table_name(name: &str) -> Cow<'_, str> {
    match SqlDialect::Postgres.truncated(name) == name {
        true => name.into(),
        false => with_digest("", name).into(),
    }
}

pub(in crate::sql) fn schema_name(database: &str) -> Cow<'_, str> {
    match database.starts_with("pg_") {
        true => with_digest("_", database).into(),
        false => table_name(database),
    }
}

pub(in crate::sql) fn column_name(name: &str) -> Cow<'_, str> {
    match SYSTEM_COLUMNS.contains(&name) {
        true => with_digest("", name).into(),
        false => table_name(name),
    }
}

/// Stored tables have these names, so the form must not change.
fn with_digest(prefix: &str, name: &str) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
    let stem = format!("{prefix}{name}");
    let stem = &stem[..stem.floor_char_boundary(STEM_LEN_MAX)];
    format!("{stem}_{}", hex::encode(&hash.as_ref()[..4]))
}

pub(super) fn quote(name: &str) -> String {
    SqlDialect::Postgres.quote(name)
}

pub(super) fn quote_table(name: &QualifiedName) -> String {
    SqlDialect::Postgres.quote_table(name)
}

pub(super) fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}

/// Whether the source compares the column's values under a collation.
pub(super) fn is_collated(column: &ColumnSchema) -> bool {
    column.data_type.kind.has_charset() && column.data_type.charset != Some(Charset::Binary)
}

/// An expression that is equal for texts that differ only in case, accents or trailing spaces.
pub(super) fn folded(text: &str) -> String {
    format!(
        r"regexp_replace(normalize(lower(rtrim({text}::text)), NFKD), '[\u0300-\u036f]', '', 'g')"
    )
}

impl MirrorTable {
    /// `at` follows the statement that made this version.
    pub(super) fn of(context: &SqlContext, table: &TableSchema, at: LogOffset) -> Self {
        let (settings, later) = (
            &context.settings,
            context.schemas.future_of(at, &table.name),
        );
        let (mapping, rules) = (
            &settings.database.fallback,
            context.rules.columns.of(table, &later),
        );
        let mut columns = Vec::new();
        for (index, column) in table.columns.iter().enumerate() {
            if column.holds_data() && rules.passes(column) {
                columns.push(MirrorColumn {
                    name: column_name(&column.name).into(),
                    source: Some(index),
                    ty: (type_override(settings, table, column).cloned())
                        .unwrap_or_else(|| add_column::postgres_type(&column.data_type)),
                    default: default_of(settings, table, column),
                });
            }
        }
        columns.extend(mapping.added.iter().map(|it| MirrorColumn {
            name: column_name(&it.schema.name).into(),
            source: None,
            ty: match it.is_deletion_mark() {
                true => "boolean".into(),
                false => add_column::postgres_type(&it.schema.data_type),
            },
            default: Backfill::Null,
        }));
        let names = |indexes: &[usize]| -> Option<Vec<String>> {
            let name = |&index| {
                Some(
                    columns
                        .iter()
                        .find(|it| it.source == Some(index))?
                        .name
                        .clone(),
                )
            };
            let data = indexes.iter().filter(|&&it| table.columns[it].holds_data());
            data.map(name)
                .collect::<Option<Vec<_>>>()
                .filter(|it| !it.is_empty())
        };
        let mut indexes = Vec::from_iter(match table.primary_key.is_empty() {
            true => (table.unique_key().and_then(|it| names(&it))).map(MirrorIndex::Unique),
            false => names(&table.primary_key).map(MirrorIndex::Primary),
        });
        // Rows that are marked as deleted would conflict with others, and are never cascaded to.
        if !mapping.marks_deleted() {
            // An index on a prefix is for values that may be too long for PostgreSQL's.
            let position = |it: &IndexPart| {
                table.position_of(it.column.as_ref().filter(|_| it.prefix.is_none())?)
            };
            let unique =
                (table.indexes.iter()).filter(|it| it.kind == IndexKind::Unique && !it.using_hash);
            let unique = unique.filter_map(|it| {
                names(&it.parts.iter().map(position).collect::<Option<Vec<_>>>()?)
            });
            let referring = table
                .foreign_keys
                .iter()
                .filter(|it| it.has_action())
                .filter_map(|key| {
                    let own = positions(table, &key.columns);
                    let part =
                        |(name, &index): (String, &usize)| match is_collated(&table.columns[index])
                        {
                            true => format!("({})", folded(&quote(&name))),
                            false => quote(&name),
                        };
                    Some(MirrorIndex::Referring(
                        names(&own)?.into_iter().zip(&own).map(part).collect(),
                    ))
                });
            for index in unique.map(MirrorIndex::Unique).chain(referring) {
                if !indexes.contains(&index) {
                    indexes.push(index);
                }
            }
        }
        Self {
            name: settings.target_of(mapping, &table.name),
            columns,
            indexes,
        }
    }
}

impl MirrorIndex {
    /// Every index of the mirror's has a name that starts with this.
    pub(super) const PREFIX: &str = "binrelay_";

    /// The start of its name, by which an index on expressions is recognised.
    pub(super) fn name_prefix(&self) -> String {
        match self {
            Self::Primary(_) | Self::Unique(_) => format!("{}key_", Self::PREFIX),
            Self::Referring(parts) => {
                format!("{}{:x}_", Self::PREFIX, digest(parts.join(",").as_bytes()))
            }
        }
    }

    /// `number` must be unique, since an index keeps its name when its table moves to another schema.
    pub(super) fn creation(&self, table: &str, number: u64) -> String {
        let name = format!("{}{number:x}", self.name_prefix());
        let list = |names: &[String]| Vec::from_iter(names.iter().map(|it| quote(it))).join(",");
        match self {
            Self::Primary(key) => format!(
                "ALTER TABLE {table} ADD CONSTRAINT {name} PRIMARY KEY ({})",
                list(key)
            ),
            Self::Unique(key) => format!("CREATE UNIQUE INDEX {name} ON {table} ({})", list(key)),
            Self::Referring(parts) => {
                format!("CREATE INDEX {name} ON {table} ({})", parts.join(","))
            }
        }
    }
}

fn type_override<'s>(
    settings: &'s SqlSettings,
    table: &TableSchema,
    column: &ColumnSchema,
) -> Option<&'s String> {
    let ty = &column.data_type;
    let keys = [
        format!("{}.{}", full_name(&table.name), column.name),
        format!(
            "{} {}",
            ty.kind.name(),
            if ty.unsigned { "unsigned" } else { "signed" }
        ),
        ty.kind.name().to_owned(),
    ];
    keys.iter()
        .find_map(|it| settings.types.get(&it.to_lowercase()))
}

/// Known only if PostgreSQL certainly reads the declared default as the source does.
pub(super) fn default_of(
    settings: &SqlSettings,
    table: &TableSchema,
    column: &ColumnSchema,
) -> Backfill {
    let is_exact = match &column.default {
        Some(DefaultValue::Literal(text)) => is_canonical(column, text),
        Some(DefaultValue::Bytes(_)) => !is_collated(column),
        _ => true,
    };
    match add_column::backfill(SqlDialect::Postgres, column) {
        Backfill::Value(_) if !is_exact || type_override(settings, table, column).is_some() => {
            Backfill::Unknown
        }
        default => default,
    }
}

/// Whether the source stores `text` without rounding or reformatting it.
fn is_canonical(column: &ColumnSchema, text: &str) -> bool {
    use TypeKind::*;
    let ty = &column.data_type;
    let is_digits = |it: &str| it.bytes().all(|it| it.is_ascii_digit());
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let has_digits = |max: Option<u32>| {
        is_digits(fraction) && fraction.trim_end_matches('0').len() <= max.unwrap_or(0) as usize
    };
    match ty.kind {
        TinyInt | SmallInt | MediumInt | Int | BigInt | Bit => text.parse::<i128>().is_ok(),
        Decimal => is_digits(whole.trim_start_matches('-')) && has_digits(ty.scale),
        Float | Double => ty.scale.is_none() && text.parse::<f64>().is_ok(),
        Year => text.len() == 4 && is_digits(text),
        Date => text.len() == 10 && text.parse::<jiff::civil::Date>().is_ok(),
        Datetime => {
            whole.len() == 19
                && whole.parse::<jiff::civil::DateTime>().is_ok()
                && has_digits(ty.length)
        }
        Time => {
            whole.len() == 8 && whole.parse::<jiff::civil::Time>().is_ok() && has_digits(ty.length)
        }
        Enum => ty.labels.iter().any(|it| it == text),
        Set => {
            let members = ty
                .labels
                .iter()
                .filter(|it| text.split(',').any(|member| member == *it));
            Vec::from_iter(members.map(|it| &**it)).join(",") == text
        }
        // It is in the time zone of the session that declared it.
        Timestamp | Json | Uuid | Inet4 | Inet6 => false,
        // The source may have read it as a number.
        _ if text.parse::<f64>().is_ok_and(|it| it.to_string() != text) => false,
        _ => {
            !text.contains('\0')
                && !text.ends_with(' ')
                && (text.is_ascii() || ty.charset == Some(Charset::Utf8mb4))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_postgres_cannot_hold_get_a_stable_form() {
        let long = "é".repeat(40);
        assert_eq!(table_name("Orders"), "Orders");
        assert_eq!(table_name("xmin"), "xmin");
        assert_eq!(column_name("xmin"), with_digest("", "xmin"));
        assert!(schema_name("pg_x").starts_with("_pg_x_"));
        assert_eq!(table_name(&long).len(), 63);
        assert_ne!(table_name(&long), table_name(&(long.clone() + "a")));
        // The first four bytes of the SHA-256 of "abc".
        assert_eq!(with_digest("", "abc"), "abc_ba7816bf");
    }
}
