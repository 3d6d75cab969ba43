//! The Connect schemas of Debezium's records.

use binlog::value::ColumnCodec;
use serde_json::json;

use super::options::{BinaryMode, DecimalMode, TimePrecisionMode};
use super::schema::{ConnectSchema, plain};
use super::value::ValueForm;
use crate::schema::table::{ColumnSchema, TypeKind};

const SNAPSHOT_STATES: &str =
    "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental";

/// The schema of a table's keys or rows. `name` ends with `Key` or `Value`.
pub(super) fn record(
    fields: Vec<(String, ConnectSchema)>,
    name: String,
    is_optional: bool,
) -> ConnectSchema {
    ConnectSchema {
        name: Some(name),
        ..ConnectSchema::structure(fields, is_optional)
    }
}

pub(super) fn envelope(row: ConnectSchema, namespace: &str) -> ConnectSchema {
    let blocks = [row.clone().field("before"), row.field("after")];
    ConnectSchema {
        name: Some(format!("{namespace}.Envelope")),
        version: Some(2),
        ..ConnectSchema::structure(blocks.into_iter().chain(metadata()), false)
    }
}

/// The fields of an envelope that follow the rows.
pub(super) fn metadata() -> impl Iterator<Item = (String, ConnectSchema)> {
    let transaction = plain("id:string total_order:int64 data_collection_order:int64");
    let transaction = ConnectSchema::structure(transaction, true).named("event.block");
    [source(), transaction.field("transaction")]
        .into_iter()
        .chain(plain("op:string ts_ms:int64? ts_us:int64? ts_ns:int64?"))
}

/// A key or value that only has `fields`, as [`plain`] reads them.
pub(super) fn common(name: &str, fields: &'static str) -> ConnectSchema {
    ConnectSchema::structure(plain(fields), false).named(&format!("io.debezium.connector.{name}"))
}

pub(super) fn transaction() -> ConnectSchema {
    let table = ConnectSchema::structure(plain("data_collection:string event_count:int64"), true);
    let tables = ConnectSchema::array(table.named("event.collection"), true);
    let mut value = common(
        "common.TransactionMetadataValue",
        "status:string id:string event_count:int64? ts_ms:int64",
    );
    value.fields.insert(3, tables.field("data_collections"));
    value
}

pub(super) fn schema_change() -> ConnectSchema {
    let strings = |name| ConnectSchema::array(ConnectSchema::of("string", false), true).field(name);
    let column = plain(
        "name:string jdbcType:int32 nativeType:int32? typeName:string typeExpression:string? \
         charsetName:string? length:int32? scale:int32? position:int32 optional:boolean? \
         autoIncremented:boolean? generated:boolean? comment:string? defaultValueExpression:string?",
    );
    let column = ConnectSchema::structure(column.chain([strings("enumValues")]), false);
    let columns = ConnectSchema::array(column.named("io.debezium.connector.schema.Column"), false);
    let table = plain("defaultCharsetName:string?")
        .chain([strings("primaryKeyColumnNames"), columns.field("columns")])
        .chain(plain("comment:string?"));
    let table = ConnectSchema::structure(table, true).named("io.debezium.connector.schema.Table");
    let change = ConnectSchema::structure(
        plain("type:string id:string").chain([table.field("table")]),
        false,
    );
    let changes = ConnectSchema::array(change.named("io.debezium.connector.schema.Change"), false);
    let value = [source()]
        .into_iter()
        .chain(plain(
            "ts_ms:int64 databaseName:string? schemaName:string? ddl:string?",
        ))
        .chain([changes.field("tableChanges")]);
    ConnectSchema::structure(value, false).named("io.debezium.connector.mysql.SchemaChangeValue")
}

fn source() -> (String, ConnectSchema) {
    let snapshot = ConnectSchema::of("string", true).named("io.debezium.data.Enum");
    let snapshot = ConnectSchema {
        default: Some(json!("false")),
        ..snapshot.parameter("allowed", SNAPSHOT_STATES)
    };
    let fields = plain("version:string connector:string name:string ts_ms:int64")
        .chain([snapshot.field("snapshot")])
        .chain(plain(
            "db:string sequence:string? ts_us:int64? ts_ns:int64? table:string? server_id:int64 \
             gtid:string? file:string pos:int64 row:int32 thread:int64? query:string?",
        ));
    ConnectSchema::structure(fields, false)
        .named("io.debezium.connector.mysql.Source")
        .field("source")
}

pub(super) fn column(column: &ColumnSchema, form: ValueForm, codec: ColumnCodec) -> ConnectSchema {
    let ty = &column.data_type;
    let of = |kind| ConnectSchema::of(kind, column.nullable);
    let labelled = |name| {
        let labels = Vec::from_iter(ty.labels.iter().map(|label| label.replace(',', r"\,")));
        of("string")
            .named(name)
            .parameter("allowed", labels.join(","))
    };
    let geometry = |fields, name, doc| {
        let schema = ConnectSchema::structure(plain(fields), column.nullable);
        ConnectSchema {
            doc: Some(doc),
            ..schema.named(&format!("io.debezium.data.geometry.{name}"))
        }
    };
    let decimal = |precision: u8, scale: u8| {
        (of("bytes").named("org.apache.kafka.connect.data.Decimal"))
            .parameter("scale", scale)
            .parameter("connect.decimal.precision", precision)
    };
    match (form, codec) {
        (ValueForm::Boolean, _) => of("boolean"),
        (ValueForm::Widened | ValueForm::Decimal(DecimalMode::Double), _)
        | (_, ColumnCodec::Double) => of("double"),
        (ValueForm::Bits(count), _) => of("bytes")
            .named("io.debezium.data.Bits")
            .parameter("length", count),
        (ValueForm::Decimal(DecimalMode::Precise), ColumnCodec::Decimal { precision, scale }) => {
            decimal(precision, scale)
        }
        (ValueForm::Decimal(DecimalMode::Precise), _) => decimal(20, 0),
        (ValueForm::Point, _) => geometry(
            "x:double y:double wkb:bytes? srid:int32?",
            "Point",
            "Geometry (POINT)",
        ),
        (ValueForm::Geometry, _) => geometry("wkb:bytes srid:int32?", "Geometry", "Geometry"),
        (ValueForm::Temporal(mode), _) => {
            let (kind, name) = temporal(mode, codec);
            let owner = match mode {
                TimePrecisionMode::Connect => "org.apache.kafka.connect.data",
                _ => "io.debezium.time",
            };
            // A zero date is null even in a NOT NULL column.
            let is_optional = column.nullable || !matches!(codec, ColumnCodec::Time(_));
            ConnectSchema::of(kind, is_optional).named(&format!("{owner}.{name}"))
        }
        (ValueForm::Binary(BinaryMode::Bytes), ColumnCodec::Bytes { .. }) => of("bytes"),
        (_, ColumnCodec::Int | ColumnCodec::UInt) => of(match (ty.kind, ty.unsigned) {
            (TypeKind::TinyInt, _) | (TypeKind::SmallInt, false) => "int16",
            (TypeKind::SmallInt | TypeKind::MediumInt, _) | (TypeKind::Int, false) => "int32",
            _ => "int64",
        }),
        (_, ColumnCodec::Float) => of("float"),
        (_, ColumnCodec::Year) => of("int32").named("io.debezium.time.Year"),
        (_, ColumnCodec::Timestamp(_)) => {
            ConnectSchema::of("string", true).named("io.debezium.time.ZonedTimestamp")
        }
        (_, ColumnCodec::Enum) => labelled("io.debezium.data.Enum"),
        (_, ColumnCodec::Set) => labelled("io.debezium.data.EnumSet"),
        (_, ColumnCodec::Json) => of("string").named("io.debezium.data.Json"),
        _ => of("string"),
    }
}

/// The type and the short name of a DATE, TIME or DATETIME.
fn temporal(mode: TimePrecisionMode, codec: ColumnCodec) -> (&'static str, &'static str) {
    use TimePrecisionMode::*;
    match (codec, mode) {
        (ColumnCodec::Date, Isostring) => ("string", "IsoDate"),
        (ColumnCodec::Date, _) => ("int32", "Date"),
        (ColumnCodec::Time(_), Isostring) => ("string", "IsoTime"),
        (ColumnCodec::Time(_), Connect) => ("int32", "Time"),
        (ColumnCodec::Time(_), Nanoseconds) => ("int64", "NanoTime"),
        (ColumnCodec::Time(_), _) => ("int64", "MicroTime"),
        (_, Isostring) => ("string", "IsoTimestamp"),
        (_, Nanoseconds) => ("int64", "NanoTimestamp"),
        (ColumnCodec::Datetime(clock), AdaptiveTimeMicroseconds) if clock.digits() <= 3 => {
            ("int64", "Timestamp")
        }
        (_, Connect) => ("int64", "Timestamp"),
        _ => ("int64", "MicroTimestamp"),
    }
}
