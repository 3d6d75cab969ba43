//! The records that describe DDL. They go to the topic named by the prefix alone.

use binlog::charset::Charset;
use serde::Serialize;

use super::source::{self, RecordSource, TableNameFragments};
use super::{Debezium, Records};
use crate::change::Change;
use crate::change::format::MessageMeta;
use crate::change::statement::{AffectedTable, StatementChange, StatementRole};
use crate::change::text::escape::DEBEZIUM;
use crate::change::text::{Output, put_u64};
use crate::schema::Effect;
use crate::schema::table::{ColumnSchema, DataType, DefaultValue, TableSchema, TypeKind};

impl Debezium {
    pub(super) fn schema_change(
        &mut self,
        change: &Change<'_>,
        statement: &StatementChange,
        now: MessageMeta,
        records: &mut impl Records,
    ) {
        let Self {
            schema_changes,
            context_headers,
            source,
            last_row,
            ..
        } = self;
        let mut record =
            |database: &str, tables: Option<&str>, affected: Option<&AffectedTable>| {
                let is_snapshot = change.transaction.snapshot.is_some();
                let record = RecordSource {
                    names: &TableNameFragments::new(database, tables),
                    micros: source::commit_micros(change) / 1000 * 1000,
                    thread: change.transaction.thread,
                    row: last_row.filter(|_| !is_snapshot).unwrap_or(0),
                    snapshot: is_snapshot.then_some("true"),
                };
                let key = |out: &mut Vec<u8>| {
                    out.extend_from_slice(br#"{"databaseName":"#);
                    DEBEZIUM.put_quoted(out, database);
                    out.push(b'}');
                };
                let value = |out: &mut Vec<u8>| {
                    out.push(b'{');
                    out.writing(|out| source.put(out, change, record));
                    out.extend_from_slice(br#","ts_ms":"#);
                    put_u64(out, now.nanos / 1_000_000);
                    out.extend_from_slice(br#","databaseName":"#);
                    DEBEZIUM.put_quoted(out, database);
                    out.extend_from_slice(br#","schemaName":null,"ddl":"#);
                    let own_sql = affected.and_then(|affected| affected.sql.as_deref());
                    DEBEZIUM.put_quoted(out, own_sql.unwrap_or(statement.bare_sql()));
                    out.extend_from_slice(br#","tableChanges":"#);
                    let changes: Vec<_> = affected.and_then(TableChange::new).into_iter().collect();
                    // Serializing these types cannot fail.
                    _ = serde_json::to_writer(&mut *out, &changes);
                    out.push(b'}');
                };
                schema_changes.write(records, context_headers, key, value);
            };
        match statement.role {
            StatementRole::Database => record(&statement.database, None, None),
            StatementRole::Index => record(&statement.database, Some(""), None),
            _ => {
                for affected in &statement.tables {
                    let database = &affected.name.database;
                    let siblings = statement
                        .tables
                        .iter()
                        .filter(|it| it.name.database == *database);
                    let names: Vec<_> = siblings.map(|it| &*it.name.table).collect();
                    record(database, Some(&names.join(",")), Some(affected));
                }
            }
        }
    }
}

#[derive(Serialize)]
struct TableChange<'a> {
    r#type: &'static str,
    id: String,
    table: Option<TableJson<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TableJson<'a> {
    default_charset_name: Option<&'static str>,
    primary_key_column_names: Vec<&'a str>,
    columns: Vec<ColumnJson<'a>>,
    /// Debezium omits comments by default.
    comment: (),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ColumnJson<'a> {
    name: &'a str,
    jdbc_type: i32,
    native_type: (),
    type_name: String,
    type_expression: String,
    charset_name: Option<&'static str>,
    length: Option<u32>,
    scale: Option<u32>,
    position: usize,
    optional: bool,
    auto_incremented: bool,
    generated: bool,
    comment: (),
    default_value_expression: Option<&'a str>,
    enum_values: Option<Vec<String>>,
}

impl<'a> TableChange<'a> {
    /// `None` for a table whose schema is not known.
    fn new(affected: &'a AffectedTable) -> Option<Self> {
        let table = || affected.schema.as_deref().map(TableJson::new);
        let (r#type, table) = match affected.effect {
            Effect::Created => ("CREATE", Some(table()?)),
            Effect::Altered => ("ALTER", Some(table()?)),
            Effect::Dropped => ("DROP", None),
        };
        let id = format!(r#""{}"."{}""#, affected.name.database, affected.name.table);
        Some(Self { r#type, id, table })
    }
}

impl<'a> TableJson<'a> {
    fn new(table: &'a TableSchema) -> Self {
        Self {
            default_charset_name: table.charset.map(charset_name),
            primary_key_column_names: table
                .primary_key
                .iter()
                .map(|&it| &*table.columns[it].name)
                .collect(),
            columns: table
                .columns
                .iter()
                .zip(1..)
                .map(|(column, at)| ColumnJson::new(column, at))
                .collect(),
            comment: (),
        }
    }
}

impl<'a> ColumnJson<'a> {
    fn new(column: &'a ColumnSchema, position: usize) -> Self {
        let ty = &column.data_type;
        let mut type_name = ty.spelling.to_uppercase();
        for (applies, word) in [(ty.unsigned, " UNSIGNED"), (ty.zerofill, " ZEROFILL")] {
            type_name.extend(applies.then_some(word));
        }
        let (length, scale) = match ty.kind {
            TypeKind::Enum => (Some(1), None),
            TypeKind::Set => (Some((2 * ty.labels.len() as u32).saturating_sub(1)), None),
            TypeKind::Decimal => (ty.length.or(Some(10)), ty.scale.or(Some(0))),
            _ if ty.is_spelled_boolean() => (None, None),
            _ => (ty.length, ty.scale),
        };
        let quoted = |label: &String| format!("'{}'", label.replace('\'', "''"));
        Self {
            name: &column.name,
            jdbc_type: jdbc_type(ty),
            native_type: (),
            type_expression: type_name.clone(),
            type_name,
            charset_name: ty.charset.map(charset_name),
            length,
            scale,
            position,
            optional: column.nullable,
            auto_incremented: column.auto_increment,
            generated: column.auto_increment,
            comment: (),
            default_value_expression: match &column.default {
                Some(DefaultValue::Literal(text)) => Some(text),
                Some(DefaultValue::Now) => Some("1970-01-01 00:00:00"),
                _ => None,
            },
            enum_values: (!ty.labels.is_empty()).then(|| ty.labels.iter().map(quoted).collect()),
        }
    }
}

fn charset_name(charset: Charset) -> &'static str {
    match charset {
        Charset::Utf8mb3 => "utf8",
        _ => charset.name(),
    }
}

fn jdbc_type(ty: &DataType) -> i32 {
    use TypeKind::*;
    match ty.kind {
        _ if ty.is_spelled_boolean() => 16,
        TinyInt | SmallInt => 5,
        MediumInt | Int | Year => 4,
        BigInt => -5,
        Float => 6,
        Double => 8,
        Decimal => 3,
        Bit => -7,
        Date => 91,
        Time => 92,
        Datetime => 93,
        Timestamp => 2014,
        Char | Enum | Set => 1,
        Varchar | TinyText | Text | MediumText | LongText => 12,
        Binary => -2,
        Varbinary => -3,
        TinyBlob | Blob | MediumBlob | LongBlob => 2004,
        _ => 1111,
    }
}
