//! A column's values in Debezium's types.

use std::io::Write;

use binlog::DecodeError;
use binlog::reader::ByteReader;
use binlog::rows::Cell;
use binlog::value::decimal::{Decimal, ShortDecimal};
use binlog::value::temporal::{DAY_SECONDS, Date, TemporalEncoding, Time};
use binlog::value::{ColumnCodec, Value, little_endian, sign_extended};
use jiff::tz::TimeZone;

use super::DecimalMode;
use crate::change::format::FormatOptions;
use crate::change::format::fragment::Fragment;
use crate::change::layout::{LayoutColumn, TableLayout};
use crate::change::text::escape::DEBEZIUM;
use crate::change::text::json::{self, JsonStyle};
use crate::change::text::{self, Output, Writer, charset, float};
use crate::schema::table::TypeKind;

/// How a column is written, where that depends on its declaration and not only on its binlog type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ValueForm {
    Plain,
    Boolean,
    /// A FLOAT with a scale is written as a double.
    Widened,
    Bits(u32),
    Decimal(DecimalMode),
    Point,
    Geometry,
}

impl ValueForm {
    pub(super) fn of(layout: &TableLayout, field: &LayoutColumn, options: &FormatOptions) -> Self {
        use TypeKind::*;
        let (ty, codec) = (&layout.column(field).data_type, field.codec);
        match ty.kind {
            // A BOOLEAN can hold 5, which a schema of that type cannot.
            TinyInt if layout.booleans.covers(ty) && !options.schemas => Self::Boolean,
            Float if ty.scale.is_some() => Self::Widened,
            Bit if ty.length.unwrap_or(1) <= 1 => Self::Boolean,
            Bit => Self::Bits(ty.length.unwrap_or(1).min(64)),
            _ if matches!(codec, ColumnCodec::Decimal { .. }) => Self::Decimal(options.decimals),
            Point => Self::Point,
            Geometry | LineString | Polygon | MultiPoint | MultiLineString | MultiPolygon
            | GeometryCollection => Self::Geometry,
            _ => Self::Plain,
        }
    }
}

/// Writes a column as a member of a JSON object.
pub(super) struct FieldEncoder {
    pub field: LayoutColumn,
    name: Fragment,
    form: ValueForm,
    labels: Vec<String>,
}

impl FieldEncoder {
    pub(super) fn new(layout: &TableLayout, field: &LayoutColumn, options: &FormatOptions) -> Self {
        let column = layout.column(field);
        Self {
            field: *field,
            name: Fragment::build(|out| {
                DEBEZIUM.put_quoted(out, &column.name);
                out.push(b':');
            }),
            form: ValueForm::of(layout, field, options),
            labels: column.data_type.labels.clone(),
        }
    }

    /// Appends the name, the value and a comma, if the value is known.
    #[inline(always)]
    pub(super) fn put(&self, out: &mut Writer<'_>, cell: Cell<'_>) -> Result<(), DecodeError> {
        match cell {
            Cell::Bytes(bytes) => {
                self.name.put(out);
                self.put_cell(out, bytes)?;
                out.push(b',');
            }
            Cell::Null => {
                self.name.put(out);
                out.put(b"null,");
            }
            Cell::Absent | Cell::JsonDiffOnly => {}
        }
        Ok(())
    }

    /// Has a fast path for the most common types.
    #[inline(always)]
    fn put_cell(&self, out: &mut Writer<'_>, bytes: &[u8]) -> Result<(), DecodeError> {
        match self.field.codec {
            ColumnCodec::Int if self.form == ValueForm::Plain => {
                text::put_i64(out, sign_extended(bytes))
            }
            ColumnCodec::UInt => text::put_u64(out, little_endian(bytes)),
            ColumnCodec::Text(set) => {
                out.push(b'"');
                charset::put_text(out, bytes, set, &DEBEZIUM);
                out.push(b'"');
            }
            ColumnCodec::Decimal { precision, scale }
                if self.form == ValueForm::Decimal(DecimalMode::Precise)
                    && let Some(decimal) = ShortDecimal::decode(bytes, precision, scale)
                    && let (number, len @ ..=6) = decimal.unscaled_number(scale) =>
            {
                out.push(b'"');
                text::put_short_base64(out, number as u64, len);
                out.push(b'"');
            }
            ColumnCodec::Enum
                if let Some(label) = self
                    .labels
                    .get((little_endian(bytes) as usize).wrapping_sub(1)) =>
            {
                out.push(b'"');
                DEBEZIUM.put(out, label.as_bytes());
                out.push(b'"');
            }
            ColumnCodec::Datetime(encoding @ TemporalEncoding::Current(_)) => {
                put_or_null(out, epoch_time(encoding.datetime(bytes)));
            }
            ColumnCodec::Json => {
                out.push(b'"');
                json::put_document::<true>(out, bytes, JsonStyle::Debezium)?;
                out.push(b'"');
            }
            _ => out.with_vec(|out| self.put_value(out, bytes))?,
        }
        Ok(())
    }

    #[inline(never)]
    fn put_value(&self, out: &mut Vec<u8>, bytes: &[u8]) -> Result<(), DecodeError> {
        let value = self.field.codec.decode(bytes)?;
        let is_boolean = self.form == ValueForm::Boolean;
        match value {
            Value::Int(0) | Value::Bit(0) if is_boolean => out.extend_from_slice(b"false"),
            Value::Int(1) | Value::Bit(1) if is_boolean => out.extend_from_slice(b"true"),
            Value::Int(number) => text::put_i64(out, number),
            Value::UInt(number) => text::put_u64(out, number),
            Value::Year(year) => text::put_u64(out, year.into()),
            Value::Float(number) if number.is_finite() && self.form == ValueForm::Plain => {
                float::put_f32(out, number)
            }
            Value::Float(number) => put_double(out, number.into()),
            Value::Double(number) => put_double(out, number),
            Value::Decimal(decimal) => self.put_decimal(out, &decimal),
            Value::Bit(bits) => {
                let len = if let ValueForm::Bits(count) = self.form {
                    count.div_ceil(8)
                } else {
                    8
                };
                quoted(out, |out| {
                    text::put_base64(out, &bits.to_le_bytes()[..len as usize])
                });
            }
            Value::Date(date) => put_or_null(out, date.epoch_day()),
            Value::Time(time) => text::put_i64(out, time.total_micros()),
            Value::Datetime(date, time) => put_or_null(out, epoch_time((date, time))),
            Value::Timestamp(instant) if instant.is_zero() => out.extend_from_slice(b"null"),
            Value::Timestamp(instant) => quoted(out, |out| {
                text::put_datetime(out, instant.in_zone(&TimeZone::UTC), b'T');
                out.push(b'Z');
            }),
            Value::Enum(_) | Value::Set(_) => {
                quoted(out, |out| {
                    text::put_labels(out, value, &self.labels, &DEBEZIUM)
                })?;
            }
            Value::Text(bytes, set) => {
                quoted(out, |out| charset::put_text(out, bytes, set, &DEBEZIUM))
            }
            Value::Bytes(bytes, _) if self.form != ValueForm::Plain => {
                self.put_geometry(out, bytes)?
            }
            Value::Bytes(bytes, 0) => quoted(out, |out| text::put_base64(out, bytes)),
            Value::Bytes(bytes, zeros) => {
                let mut padded = [0; 256];
                padded[..bytes.len()].copy_from_slice(bytes);
                quoted(out, |out| {
                    text::put_base64(out, &padded[..bytes.len() + usize::from(zeros)])
                });
            }
            Value::Json(document) => {
                quoted(out, |out| {
                    json::put_document::<true>(out, document, JsonStyle::Debezium)
                })?;
            }
            Value::Uuid(uuid) => quoted(out, |out| text::put_uuid(out, &uuid)),
            Value::Inet4(address) => _ = write!(out, "\"{address}\""),
            Value::Inet6(address) => quoted(out, |out| text::put_inet6(out, address)),
        }
        Ok(())
    }

    fn put_decimal(&self, out: &mut Vec<u8>, decimal: &Decimal) {
        match self.form {
            ValueForm::Decimal(DecimalMode::String) => {
                quoted(out, |out| text::put_decimal(out, decimal))
            }
            ValueForm::Decimal(DecimalMode::Double) => {
                let start = out.len();
                text::put_decimal(out, decimal);
                let number = str::from_utf8(&out[start..])
                    .ok()
                    .and_then(|it| it.parse().ok());
                if let Some(number) = number {
                    out.truncate(start);
                    float::put_f64(out, number);
                }
            }
            _ => quoted(out, |out| {
                text::put_base64(out, decimal.unscaled(&mut [0; 40]))
            }),
        }
    }

    fn put_geometry(&self, out: &mut Vec<u8>, bytes: &[u8]) -> Result<(), DecodeError> {
        // A NOT NULL column that was added to existing rows holds no geometry at all.
        let Some((srid, wkb)) = bytes.split_first_chunk() else {
            out.extend_from_slice(b"null");
            return Ok(());
        };
        out.push(b'{');
        if self.form == ValueForm::Point {
            let mut point = ByteReader::new(wkb);
            let is_big_endian = point.array::<5>()?[0] == 0;
            for name in [br#""x":"#, br#""y":"#] {
                let bits = point.u64()?;
                out.extend_from_slice(name);
                put_double(
                    out,
                    f64::from_bits(if is_big_endian {
                        bits.swap_bytes()
                    } else {
                        bits
                    }),
                );
                out.push(b',');
            }
        }
        out.extend_from_slice(br#""wkb":"#);
        quoted(out, |out| text::put_base64(out, wkb));
        out.extend_from_slice(br#","srid":"#);
        put_or_null(
            out,
            Some(u32::from_le_bytes(*srid).into()).filter(|srid| *srid != 0),
        );
        out.push(b'}');
        Ok(())
    }
}

#[inline(always)]
fn quoted<T>(out: &mut Vec<u8>, put: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    out.push(b'"');
    let result = put(out);
    out.push(b'"');
    result
}

/// Since 1970, in milliseconds or, for more than three digits of a second, in microseconds.
#[inline(always)]
fn epoch_time((date, time): (Date, Time)) -> Option<i64> {
    let micros = date.epoch_day()? * DAY_SECONDS * 1_000_000 + time.total_micros();
    Some(if time.fraction.digits > 3 {
        micros
    } else {
        micros / 1000
    })
}

#[inline(always)]
fn put_or_null(out: &mut impl Output, number: Option<i64>) {
    match number {
        Some(number) => text::put_i64(out, number),
        None => out.writing(|out| out.put(b"null")),
    }
}

/// JSON has no NaN or infinity, so Jackson quotes them.
fn put_double(out: &mut Vec<u8>, number: f64) {
    match number.is_finite() {
        true => float::put_f64(out, number),
        false => quoted(out, |out| float::put_f64(out, number)),
    }
}
