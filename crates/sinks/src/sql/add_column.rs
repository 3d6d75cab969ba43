//! Suggests the ALTER TABLE that adds missing columns to a target table. No I/O.

use binlog::charset::Charset;
use cdc::schema::table::{ColumnSchema, DataType, DefaultValue, TableSchema, TypeKind};

use super::settings::SqlDialect;
use super::table::TargetTable;

/// The value that existing rows get when a column is added on the source.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Backfill {
    Null,
    /// A literal in the target's syntax.
    Value(String),
    /// The current time, an AUTO_INCREMENT number, or the value of an expression.
    Unknown,
}

/// Says which columns `target` is missing, and how to add them. Each has its name in the target.
pub(crate) fn advice(
    flavor: SqlDialect,
    target: &TargetTable,
    source: &TableSchema,
    missing: &[(&ColumnSchema, &str)],
) -> String {
    let names = Vec::from_iter(missing.iter().map(|(_, name)| format!("`{name}`"))).join(", ");
    let is_unknown = |(column, _): &(&ColumnSchema, &str)| {
        former_name(target, source, column).is_none()
            && backfill(flavor, column) == Backfill::Unknown
    };
    let caveat = match missing.iter().any(is_unknown) {
        true => " The values of the existing rows are not logged, so copy those from the source.",
        false => "",
    };
    format!(
        "the target's table {} has no column {names}; add it there, or exclude it with \
         exclude_columns or a mapping.{caveat} To add it, run: {}",
        target.name,
        statement(flavor, target, source, missing)
    )
}

pub(super) fn statement(
    flavor: SqlDialect,
    target: &TargetTable,
    source: &TableSchema,
    missing: &[(&ColumnSchema, &str)],
) -> String {
    let alter = format!("ALTER TABLE {}", flavor.quote_table(&target.name));
    let (mut statements, mut clauses) = (Vec::new(), Vec::new());
    for &(column, name) in missing {
        let (name, definition) = (flavor.quote(name), definition(flavor, column));
        match (
            former_name(target, source, column).map(|it| flavor.quote(it)),
            flavor,
        ) {
            (None, _) => clauses.push(format!("ADD COLUMN {name} {definition}")),
            (Some(old), SqlDialect::MySql) => {
                clauses.push(format!("CHANGE COLUMN {old} {name} {definition}"))
            }
            (Some(old), SqlDialect::Postgres) => {
                statements.push(format!("{alter} RENAME COLUMN {old} TO {name}"))
            }
        }
    }
    statements.extend((!clauses.is_empty()).then(|| format!("{alter} {}", clauses.join(", "))));
    statements.join("; ")
}

/// The target column that still has the old name of a renamed source column.
fn former_name<'t>(
    target: &'t TargetTable,
    source: &TableSchema,
    column: &ColumnSchema,
) -> Option<&'t str> {
    let unused = column
        .former_names
        .iter()
        .rev()
        .filter(|it| source.position_of(it).is_none());
    unused
        .into_iter()
        .find_map(|name| Some(target.column(name)?.name.as_str()))
}

fn definition(flavor: SqlDialect, column: &ColumnSchema) -> String {
    let data_type = &column.data_type;
    let mut text = match (flavor, data_type.charset) {
        (SqlDialect::Postgres, _) => postgres_type(data_type),
        (SqlDialect::MySql, charset) => {
            let charset = charset.map(|it| format!(" CHARACTER SET {}", it.name()));
            data_type.server_type().replace('\\', r"\\") + &charset.unwrap_or_default()
        }
    };
    match backfill(flavor, column) {
        Backfill::Value(value) => {
            text += if column.nullable {
                " NULL"
            } else {
                " NOT NULL"
            };
            // MySQL applies the implicit default itself, and allows no DEFAULT for some types.
            if flavor == SqlDialect::Postgres || column.default.is_some() {
                text = format!("{text} DEFAULT {value}");
            }
        }
        Backfill::Null | Backfill::Unknown => text += " NULL",
    }
    text
}

/// A PostgreSQL type that can hold every value of `data_type`.
pub(super) fn postgres_type(data_type: &DataType) -> String {
    use TypeKind::*;
    let unsigned = data_type.unsigned;
    match data_type.kind {
        _ if is_binary(data_type) => "bytea",
        TinyInt | Year => "smallint",
        SmallInt if !unsigned => "smallint",
        SmallInt | MediumInt => "integer",
        Int if !unsigned => "integer",
        BigInt if unsigned => "numeric(20)",
        Int | BigInt => "bigint",
        Decimal => {
            return format!(
                "numeric({},{})",
                data_type.length.unwrap_or(10),
                data_type.scale.unwrap_or(0)
            );
        }
        Float => "real",
        Double => "double precision",
        Bit => return format!("bit({})", data_type.length.unwrap_or(1)),
        Date => "date",
        Time => "interval",
        Datetime => "timestamp",
        Timestamp => "timestamptz",
        Json => "jsonb",
        Uuid => "uuid",
        _ => "text",
    }
    .into()
}

fn is_binary(data_type: &DataType) -> bool {
    let kind = data_type.kind;
    matches!(
        kind,
        TypeKind::Binary | TypeKind::Varbinary | TypeKind::Vector
    ) || TypeKind::BLOBS.contains(&kind)
        || TypeKind::GEOMETRIES.contains(&kind)
        || (data_type.charset == Some(Charset::Binary) && data_type.labels.is_empty())
}

pub(crate) fn backfill(flavor: SqlDialect, column: &ColumnSchema) -> Backfill {
    use TypeKind::*;
    let (data_type, kind) = (&column.data_type, column.data_type.kind);
    let is_number = matches!(
        kind,
        TinyInt | SmallInt | MediumInt | Int | BigInt | Decimal | Float | Double | Year | Bit
    );
    let bytes = match &column.default {
        _ if column.generated || column.auto_increment => return Backfill::Unknown,
        Some(DefaultValue::Now | DefaultValue::Expression) => return Backfill::Unknown,
        Some(DefaultValue::Literal(text)) => text.clone().into_bytes(),
        Some(DefaultValue::Bytes(bytes)) if is_number => {
            let number = (bytes.iter()).fold(0, |all, &byte| all << 8 | u64::from(byte));
            number.to_string().into_bytes()
        }
        Some(DefaultValue::Bytes(bytes)) => bytes.clone(),
        None | Some(DefaultValue::Null) if column.nullable => return Backfill::Null,
        _ => match kind {
            _ if is_number => "0".into(),
            Time => "00:00:00".into(),
            Date | Datetime | Timestamp => "0000-00-00".into(),
            Enum => data_type.labels.first().cloned().unwrap_or_default().into(),
            Json | Uuid | Inet4 | Inet6 | Vector => return Backfill::Unknown,
            _ => Vec::new(),
        },
    };
    literal(flavor, data_type, bytes).map_or(Backfill::Unknown, Backfill::Value)
}

fn literal(flavor: SqlDialect, data_type: &DataType, mut bytes: Vec<u8>) -> Option<String> {
    if is_binary(data_type) {
        if data_type.kind == TypeKind::Binary {
            bytes.resize(bytes.len().max(data_type.length.unwrap_or(1) as usize), 0);
        }
        return Some(match flavor {
            SqlDialect::MySql => format!("X'{}'", hex::encode(&bytes)),
            SqlDialect::Postgres => format!("decode('{}', 'hex')", hex::encode(&bytes)),
        });
    }
    let mut text = String::from_utf8(bytes).ok()?;
    match data_type.kind {
        TypeKind::Bit => {
            let width = data_type.length.unwrap_or(1) as usize;
            return Some(format!("B'{:0width$b}'", text.parse::<u64>().ok()?));
        }
        TypeKind::Date | TypeKind::Datetime | TypeKind::Timestamp
            if flavor == SqlDialect::Postgres
                && (text.starts_with('0') || text.contains("-00")) =>
        {
            return None;
        }
        // The server stores the label as it was declared.
        TypeKind::Enum => {
            let is_it = |label: &&String| label.to_lowercase() == text.trim_end().to_lowercase();
            let label = data_type.labels.iter().find(|it| **it == text);
            text = label
                .or_else(|| data_type.labels.iter().find(is_it))?
                .clone();
        }
        _ => {}
    }
    let escaped = text
        .replace('\\', r"\\")
        .replace('\'', "''")
        .replace('\n', r"\n")
        .replace('\r', r"\r");
    let prefix = if flavor == SqlDialect::Postgres && escaped.contains('\\') {
        "E"
    } else {
        ""
    };
    Some(format!("{prefix}'{escaped}'"))
}
