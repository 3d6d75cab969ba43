//! Converts column values to parameters, so that the target stores and matches the same values.

use std::borrow::Cow;

use binlog::DecodeError;
use binlog::charset::Charset;
use binlog::rows::{Cell, RowImage};
use binlog::value::temporal::{Date, Time};
use binlog::value::{ColumnCodec, Value};
use bytes::Bytes;
use cdc::change::format::plain;
use cdc::change::layout::LayoutColumn;
use cdc::schema::table::DataType;
use jiff::tz::TimeZone;

use super::binding::BoundColumn;
use super::json;
use super::settings::{OnZeroDate, SqlDialect, SqlSettings};
use super::table::TargetColumn;
use super::text::{Affixes, Operand, Param, SqlPart, share};

/// Converts values according to the sink's settings.
pub(super) struct ValueConverter {
    pub flavor: SqlDialect,
    pub is_mirror: bool,
    pub is_postgres_mirror: bool,
    pub on_zero_date: OnZeroDate,
    /// Used to convert between instants and local date-times.
    pub time_zone: TimeZone,
}

/// How one column's values are encoded and written in SQL.
#[derive(Debug, Clone, Default)]
pub(super) struct ValueSyntax {
    pub encoding: ValueEncoding,
    /// Wraps a value that is stored.
    pub store: Affixes,
    /// Wraps a value in an equality test that can use an index.
    pub equal: Option<Affixes>,
    /// Wraps the column and the value in an exact comparison, where `equal` would match different
    /// values.
    pub exact: Option<(Affixes, Affixes)>,
    pub is_geometry: bool,
    /// Set for MySQL's BINARY, VARBINARY and BLOB.
    is_binary: bool,
    /// For a MySQL UTF-8 column, wraps the hexadecimal form of invalid text, such as a surrogate.
    unchecked: Option<Affixes>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ValueEncoding {
    #[default]
    Plain,
    /// Hexadecimal text in the column's character set, since not every code survives conversion to
    /// UTF-8.
    Hex,
    /// The numeric value of an ENUM or SET.
    Ordinal,
    /// For a column that holds an instant.
    Instant,
    /// For MySQL's TIME.
    Duration,
    /// For a PostgreSQL date or timestamp without a zone.
    Calendar,
    Bytea,
    Bits,
    /// For MySQL's JSON type.
    Document {
        has_old_paths: bool,
    },
}

impl ValueSyntax {
    pub(crate) fn is_instant(&self) -> bool {
        self.encoding == ValueEncoding::Instant
    }
}

impl ValueConverter {
    pub(super) fn new(settings: &SqlSettings, time_zone: TimeZone) -> Self {
        Self {
            flavor: settings.url.flavor,
            is_mirror: settings.is_mirror,
            is_postgres_mirror: settings.is_postgres_mirror,
            on_zero_date: settings.on_zero_date,
            time_zone,
        }
    }

    /// The name under which a mapped column is looked up in the target.
    pub(super) fn column_name<'n>(&self, name: &'n str) -> Cow<'n, str> {
        match self.is_postgres_mirror {
            true => super::postgres::mirror::column_name(name),
            false => name.into(),
        }
    }

    pub(crate) fn syntax(&self, field: &LayoutColumn, target: &TargetColumn) -> ValueSyntax {
        match self.flavor {
            SqlDialect::MySql => self.mysql_syntax(field.codec, target),
            SqlDialect::Postgres => postgres_syntax(target),
        }
    }

    fn mysql_syntax(&self, codec: ColumnCodec, target: &TargetColumn) -> ValueSyntax {
        use Charset::{Latin1, Utf8mb3, Utf8mb4};
        let cast = |to: &str| Affixes::new("CAST(", format!(" AS {to})"));
        let mut syntax = ValueSyntax {
            equal: Some(Affixes::default()),
            ..ValueSyntax::default()
        };
        match (codec, &*target.kind, &target.collation) {
            (ColumnCodec::Enum | ColumnCodec::Set, "enum" | "set", _) if self.is_mirror => {
                (syntax.encoding, syntax.store) = (ValueEncoding::Ordinal, cast("UNSIGNED"));
                // A SET is compared as a signed number.
                syntax.equal = (codec == ColumnCodec::Enum).then(|| cast("UNSIGNED"));
                syntax.exact = Some((cast("UNSIGNED"), cast("UNSIGNED")));
            }
            (ColumnCodec::Text(set), _, Some(collation))
                if target.charset() == Some(set) && !matches!(set, Utf8mb4 | Utf8mb3 | Latin1) =>
            {
                let collation = SqlDialect::MySql.quote(collation);
                let using = format!(") USING {}) COLLATE {collation}", set.name());
                (syntax.encoding, syntax.store) =
                    (ValueEncoding::Hex, Affixes::new("CONVERT(UNHEX(", using));
                syntax.equal = Some(syntax.store.clone());
                syntax.exact = Some((cast("BINARY"), Affixes::new("UNHEX(", ")")));
            }
            (_, "json", _) => {
                syntax.encoding = ValueEncoding::Document {
                    has_old_paths: target.has_old_json_paths,
                };
                syntax.equal = None;
                let value = Affixes::new("CAST(CAST(", " AS JSON) AS BINARY)");
                syntax.exact = Some((cast("BINARY"), value));
            }
            (_, _, Some(collation)) => {
                let set = target
                    .charset()
                    .filter(|it| matches!(it, Utf8mb4 | Utf8mb3));
                syntax.unchecked = set.map(|set| {
                    let collation = SqlDialect::MySql.quote(collation);
                    let using = format!(") USING {}) COLLATE {collation}", set.name());
                    Affixes::new("CONVERT(UNHEX(", using)
                });
                let column = Affixes::new("CAST(CONVERT(", " USING utf8mb4) AS BINARY)");
                syntax.exact = Some((column, cast("BINARY")));
            }
            // Compared with a string, a DECIMAL is converted to a double and a TIME to text, so
            // both need a cast.
            (_, "decimal", _) => {
                let digits = target.full_type.split(' ').next().unwrap_or_default();
                syntax.equal = Some(cast(digits));
            }
            // MySQL assumes without looking that no row matches a value beyond the column's
            // declared digits.
            (_, "float" | "double", _) if target.full_type.contains(',') => {
                (syntax.equal, syntax.exact) =
                    (None, Some((Affixes::new("", "+0e0"), Affixes::default())));
            }
            (_, "time", _) => {
                (syntax.encoding, syntax.equal) = (ValueEncoding::Duration, Some(cast("TIME(6)")))
            }
            (_, "timestamp", _) => syntax.encoding = ValueEncoding::Instant,
            (_, kind, _) if is_spatial_or_vector(kind) => {
                (syntax.store, syntax.equal) = (cast("BINARY"), None);
                syntax.is_geometry = kind != "vector";
                syntax.exact = Some((cast("BINARY"), cast("BINARY")));
            }
            (_, kind, _) => syntax.is_binary = kind.ends_with("binary") || kind.ends_with("blob"),
        }
        syntax
    }

    /// The error says why the target cannot store the value.
    pub(crate) fn operand(
        &self,
        column: &BoundColumn,
        data_type: &DataType,
        image: RowImage<'_>,
        data: &Bytes,
    ) -> Result<Operand, String> {
        let (index, encoding) = (column.field.index, column.syntax.encoding);
        let value = match image.cell(index) {
            Cell::Absent => return Ok(Operand::Absent),
            Cell::Null => return Ok(Operand::Plain(Param::Null)),
            Cell::JsonDiffOnly => {
                let edits = image.json_edits(index).unwrap_or_default();
                let is_binary = matches!(encoding, ValueEncoding::Document { .. });
                return json::edited(self.flavor, &column.name, edits, is_binary);
            }
            Cell::Bytes(bytes) => column.field.codec.decode(bytes),
        };
        let param = match (value.map_err(|it| it.to_string())?, self.flavor) {
            (Value::Json(document), _)
                if let ValueEncoding::Document { has_old_paths } = encoding =>
            {
                return json::document(document, has_old_paths);
            }
            (Value::Text(bytes, Charset::Utf8mb3 | Charset::Utf8mb4), _)
                if str::from_utf8(bytes).is_err() =>
            {
                return invalid_text(bytes, &column.syntax);
            }
            (Value::Enum(0), SqlDialect::MySql) => {
                return Ok(Operand::InvalidEnum(match encoding {
                    ValueEncoding::Ordinal => Param::UInt(0),
                    _ => Param::text(""),
                }));
            }
            (
                Value::Bytes(bytes, 0) | Value::Text(bytes, Charset::Utf8mb3 | Charset::Utf8mb4),
                SqlDialect::MySql,
            ) if encoding == ValueEncoding::Plain
                && let Some(shared) = share(data, bytes) =>
            {
                Ok(Param::Shared(shared))
            }
            (value, SqlDialect::MySql) => self.for_mysql(value, data_type, encoding),
            (value, SqlDialect::Postgres) => self.for_postgres(value, data_type, encoding),
        };
        param.map(Operand::Plain).map_err(|it| it.to_string())
    }

    fn for_mysql(
        &self,
        value: Value<'_>,
        data_type: &DataType,
        encoding: ValueEncoding,
    ) -> Result<Param, DecodeError> {
        Ok(match (value, encoding) {
            (Value::Int(number), _) => Param::Int(number),
            (Value::UInt(number) | Value::Bit(number), _)
            | (Value::Set(number), ValueEncoding::Ordinal) => Param::UInt(number),
            (Value::Year(number), _) | (Value::Enum(number), ValueEncoding::Ordinal) => {
                Param::UInt(number.into())
            }
            (Value::Float(number), _) => Param::Double(f64::from(number).to_bits()),
            (Value::Double(number), _) => Param::Double(number.to_bits()),
            (Value::Time(time), ValueEncoding::Duration) => Param::Time(time.total_micros()),
            (Value::Text(bytes, _), ValueEncoding::Hex) => Param::Bytes(hex("", bytes)),
            _ => Param::Bytes(self.text(value, data_type, encoding)?),
        })
    }

    fn for_postgres(
        &self,
        value: Value<'_>,
        data_type: &DataType,
        encoding: ValueEncoding,
    ) -> Result<Param, DecodeError> {
        let is_zero_date = match value {
            Value::Date(date) | Value::Datetime(date, _) => {
                civil(date, Time::default()).is_none() || date.year == 0
            }
            Value::Timestamp(instant) => instant.is_zero(),
            _ => false,
        };
        Ok(match (value, encoding) {
            (_, ValueEncoding::Instant | ValueEncoding::Calendar)
                if is_zero_date && self.on_zero_date == OnZeroDate::Null =>
            {
                Param::Null
            }
            (Value::Bit(bits), ValueEncoding::Bits) => {
                let width = data_type.length.unwrap_or(1).min(64) as usize;
                Param::text(format!("{bits:0width$b}"))
            }
            (Value::Bit(bits), ValueEncoding::Bytea) => {
                let len = data_type.length.unwrap_or(1).min(64).div_ceil(8) as usize;
                Param::Bytes(hex(r"\x", &bits.to_be_bytes()[8 - len..]))
            }
            (_, ValueEncoding::Bytea) => {
                Param::Bytes(hex(r"\x", &self.text(value, data_type, encoding)?))
            }
            _ => Param::Bytes(self.text(value, data_type, encoding)?),
        })
    }

    /// Formats a value as text. Instants are in UTC, like the sink's sessions.
    fn text(
        &self,
        mut value: Value<'_>,
        data_type: &DataType,
        encoding: ValueEncoding,
    ) -> Result<Vec<u8>, DecodeError> {
        let (utc, mut text) = (TimeZone::UTC, Vec::new());
        let zone = match encoding {
            ValueEncoding::Instant => &utc,
            _ => &self.time_zone,
        };
        if let (Value::Datetime(date, time), ValueEncoding::Instant) = (&mut value, encoding)
            && let Some(instant) =
                civil(*date, *time).and_then(|it| self.time_zone.to_timestamp(it).ok())
        {
            let it = utc.to_datetime(instant);
            (date.year, date.month, date.day) =
                (it.year() as u16, it.month() as u8, it.day() as u8);
            (time.hours, time.minute, time.second) =
                (it.hour() as u16, it.minute() as u8, it.second() as u8);
        }
        plain::put_text(&mut text, value, data_type, zone)?;
        Ok(text)
    }
}

/// MySQL and MariaDB store surrogates, which UTF-8 forbids, so decoding would lose them.
fn invalid_text(bytes: &[u8], syntax: &ValueSyntax) -> Result<Operand, String> {
    match (&syntax.unchecked, syntax.encoding) {
        (Some(Affixes(before, after)), _) => Ok(Operand::Built(vec![
            SqlPart::Text(before.clone()),
            SqlPart::Param(Param::Bytes(hex("", bytes))),
            SqlPart::Text(after.clone()),
        ])),
        (_, ValueEncoding::Bytea) => Ok(Operand::Plain(Param::Bytes(hex(r"\x", bytes)))),
        _ if syntax.is_binary => Ok(Operand::Plain(Param::Bytes(bytes.to_vec()))),
        _ => Err(
            "its text is not valid UTF-8, as with a surrogate; give the target's column a \
                  binary type, or correct the text on the source"
                .into(),
        ),
    }
}

/// A cast to a type with a length would truncate the value, so only `exact` uses one.
fn postgres_syntax(target: &TargetColumn) -> ValueSyntax {
    let store = Affixes::new("(", format!(")::{}", target.kind));
    let full_type = &target.full_type;
    let has_equality = !matches!(&*target.kind, "json" | "xml" | "point" | "polygon" | "path");
    ValueSyntax {
        encoding: match &*target.kind {
            "bytea" => ValueEncoding::Bytea,
            "\"bit\"" | "bit varying" => ValueEncoding::Bits,
            "timestamp with time zone" => ValueEncoding::Instant,
            "timestamp without time zone" | "date" => ValueEncoding::Calendar,
            _ => ValueEncoding::Plain,
        },
        equal: has_equality.then(|| store.clone()),
        exact: Some((
            Affixes::new("", "::text COLLATE \"C\""),
            Affixes::new("(", format!("{}::{full_type}::text", store.1)),
        )),
        store,
        ..ValueSyntax::default()
    }
}

fn is_spatial_or_vector(kind: &str) -> bool {
    let endings = [
        "geometry",
        "point",
        "linestring",
        "polygon",
        "collection",
        "vector",
    ];
    endings.iter().any(|ending| kind.ends_with(ending))
}

/// Drops fractional seconds. `None` for an invalid date.
fn civil(date: Date, time: Time) -> Option<jiff::civil::DateTime> {
    let day = jiff::civil::Date::new(date.year as i16, date.month as i8, date.day as i8).ok()?;
    let time = jiff::civil::Time::new(time.hours as i8, time.minute as i8, time.second as i8, 0);
    Some(day.to_datetime(time.ok()?))
}

fn hex(prefix: &str, bytes: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(prefix.len() + 2 * bytes.len());
    text.extend_from_slice(prefix.as_bytes());
    plain::put_hex(&mut text, bytes);
    text
}
