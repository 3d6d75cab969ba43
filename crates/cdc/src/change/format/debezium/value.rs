//! A column's values in Debezium's types, as JSON.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use binlog::DecodeError;
use binlog::reader::ByteReader;
use binlog::rows::Cell;
use binlog::value::decimal::{Decimal, ShortDecimal};
use binlog::value::temporal::TemporalEncoding;
use binlog::value::{ColumnCodec, Value, little_endian, sign_extended};
use jiff::tz::TimeZone;

use super::options::{
    BigintUnsignedMode, BinaryMode, Converter, DebeziumOptions, DecimalMode, TimePrecisionMode,
};
use super::temporal::{self, Temporal};
use crate::change::format::fragment::Fragment;
use crate::change::layout::{LayoutColumn, TableLayout};
use crate::change::text::escape::{DEBEZIUM, Escapes};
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
    /// Also a precise BIGINT UNSIGNED.
    Decimal(DecimalMode),
    Temporal(TimePrecisionMode),
    Binary(BinaryMode),
    Point,
    Geometry,
}

impl ValueForm {
    fn of(
        layout: &TableLayout,
        field: &LayoutColumn,
        options: &DebeziumOptions,
        converter: Converter,
    ) -> Self {
        use TypeKind::*;
        let ty = &layout.column(field).data_type;
        match (ty.kind, field.codec) {
            // A BOOLEAN can hold 5, which a schema of that type cannot.
            (TinyInt, _) if layout.booleans.covers(ty) && converter == Converter::Json => {
                Self::Boolean
            }
            (BigInt, ColumnCodec::UInt)
                if options.bigint_unsigned == BigintUnsignedMode::Precise =>
            {
                Self::Decimal(DecimalMode::Precise)
            }
            (Float, _) if ty.scale.is_some() => Self::Widened,
            (Bit, _) if ty.length.unwrap_or(1) <= 1 => Self::Boolean,
            (Bit, _) => Self::Bits(ty.length.unwrap_or(1).min(64)),
            (_, ColumnCodec::Decimal { .. }) => Self::Decimal(options.decimals),
            (_, ColumnCodec::Date | ColumnCodec::Time(_) | ColumnCodec::Datetime(_)) => {
                Self::Temporal(options.time_precision)
            }
            (Point, _) => Self::Point,
            (
                Geometry | LineString | Polygon | MultiPoint | MultiLineString | MultiPolygon
                | GeometryCollection,
                _,
            ) => Self::Geometry,
            (_, ColumnCodec::Bytes { .. }) => Self::Binary(options.binary),
            _ => Self::Plain,
        }
    }
}

/// Writes a column as a member of a JSON object, or as a field of an Avro record.
#[derive(Clone)]
pub(super) struct FieldEncoder {
    pub field: LayoutColumn,
    pub form: ValueForm,
    /// See [`avro::branches`](super::avro::branches).
    pub branches: Option<(u8, u8)>,
    name: Fragment,
    labels: Vec<String>,
}

/// The parts of a spatial value.
pub(super) struct Geometry<'a> {
    pub point: Option<[f64; 2]>,
    pub wkb: &'a [u8],
    pub srid: u32,
}

impl FieldEncoder {
    pub(super) fn new(
        layout: &TableLayout,
        field: &LayoutColumn,
        options: &DebeziumOptions,
        converter: Converter,
    ) -> Self {
        let column = layout.column(field);
        Self {
            field: *field,
            name: Fragment::build(|out| {
                DEBEZIUM.put_quoted(out, &column.name);
                out.push(b':');
            }),
            form: ValueForm::of(layout, field, options, converter),
            branches: None,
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

    /// The same in a header, where Connect writes its own decimals and times as bare text.
    pub(super) fn put_in_header(
        &self,
        out: &mut Vec<u8>,
        cell: Cell<'_>,
    ) -> Result<(), DecodeError> {
        let (
            Cell::Bytes(bytes),
            ValueForm::Decimal(DecimalMode::Precise)
            | ValueForm::Temporal(TimePrecisionMode::Connect),
        ) = (cell, self.form)
        else {
            return out.writing(|out| self.put(out, cell));
        };
        self.name.put(out);
        match self.field.codec.decode(bytes)? {
            Value::Decimal(decimal) => text::put_decimal(out, &decimal),
            Value::UInt(number) => text::put_u64(out, number),
            other => temporal::put_in_header(out, other),
        }
        out.push(b',');
        Ok(())
    }

    #[inline(always)]
    pub(super) fn label(&self, ordinal: &[u8]) -> Option<&String> {
        self.labels
            .get((little_endian(ordinal) as usize).wrapping_sub(1))
    }

    /// Has a fast path for the most common types.
    #[inline(always)]
    fn put_cell(&self, out: &mut Writer<'_>, bytes: &[u8]) -> Result<(), DecodeError> {
        match self.field.codec {
            ColumnCodec::Int if self.form == ValueForm::Plain => {
                text::put_i64(out, sign_extended(bytes))
            }
            ColumnCodec::UInt if self.form == ValueForm::Plain => {
                text::put_u64(out, little_endian(bytes))
            }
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
            ColumnCodec::Enum if let Some(label) = self.label(bytes) => {
                out.push(b'"');
                DEBEZIUM.put(out, label.as_bytes());
                out.push(b'"');
            }
            ColumnCodec::Datetime(encoding @ TemporalEncoding::Current(_))
                if self.form
                    == ValueForm::Temporal(TimePrecisionMode::AdaptiveTimeMicroseconds) =>
            {
                put_or_null(out, temporal::adaptive(encoding.datetime(bytes)));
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
    pub(super) fn put_value(&self, out: &mut Vec<u8>, bytes: &[u8]) -> Result<(), DecodeError> {
        let value = self.field.codec.decode(bytes)?;
        match (value, self.form) {
            (_, ValueForm::Temporal(mode)) => match temporal::convert(value, mode)? {
                Temporal::Null => out.extend_from_slice(b"null"),
                Temporal::Number(number) => text::put_i64(out, number),
                Temporal::Text(text) => quoted(out, |out| out.extend(text)),
            },
            (Value::Int(0) | Value::Bit(0), ValueForm::Boolean) => out.extend_from_slice(b"false"),
            (Value::Int(1) | Value::Bit(1), ValueForm::Boolean) => out.extend_from_slice(b"true"),
            (Value::Int(number), _) => text::put_i64(out, number),
            (Value::UInt(number), ValueForm::Decimal(_)) => quoted(out, |out| {
                text::put_base64(out, unscaled(number, &mut [0; 9]))
            }),
            (Value::UInt(number), _) => text::put_u64(out, number),
            (Value::Year(year), _) => text::put_u64(out, year.into()),
            (Value::Float(number), ValueForm::Plain) if number.is_finite() => {
                float::put_f32(out, number)
            }
            (Value::Float(number), _) => put_double(out, number.into()),
            (Value::Double(number), _) => put_double(out, number),
            (Value::Decimal(decimal), ValueForm::Decimal(DecimalMode::String)) => {
                quoted(out, |out| text::put_decimal(out, &decimal))
            }
            (Value::Decimal(decimal), ValueForm::Decimal(DecimalMode::Double)) => {
                float::put_f64(out, nearest(&decimal))
            }
            (Value::Decimal(decimal), _) => quoted(out, |out| {
                text::put_base64(out, decimal.unscaled(&mut [0; 40]))
            }),
            (Value::Bit(bits), _) => quoted(out, |out| {
                text::put_base64(out, &bits.to_le_bytes()[..self.bits_len()])
            }),
            (Value::Timestamp(instant), _) if instant.is_zero() => out.extend_from_slice(b"null"),
            (Value::Bytes(bytes, _), ValueForm::Point | ValueForm::Geometry) => {
                self.put_geometry(out, bytes)?
            }
            (Value::Json(document), _) => quoted(out, |out| {
                json::put_document::<true>(out, document, JsonStyle::Debezium)
            })?,
            _ => quoted(out, |out| self.put_string(out, value, &DEBEZIUM))?,
        }
        Ok(())
    }

    /// Appends a value that is a string, without its quotes.
    #[inline]
    pub(super) fn put_string(
        &self,
        out: &mut Vec<u8>,
        value: Value<'_>,
        escapes: &Escapes,
    ) -> Result<(), DecodeError> {
        let mut binary = |bytes: &[u8]| match self.form {
            ValueForm::Binary(BinaryMode::Hex) => text::put_hex(out, bytes),
            ValueForm::Binary(BinaryMode::Base64UrlSafe) => {
                out.extend(URL_SAFE.encode(bytes).bytes())
            }
            _ => text::put_base64(out, bytes),
        };
        match value {
            Value::Bytes(bytes, 0) => binary(bytes),
            Value::Bytes(bytes, zeros) => {
                let mut padded = [0; 256];
                padded[..bytes.len()].copy_from_slice(bytes);
                binary(&padded[..bytes.len() + usize::from(zeros)]);
            }
            Value::Timestamp(instant) => {
                text::put_datetime(out, instant.in_zone(&TimeZone::UTC), b'T');
                out.push(b'Z');
            }
            Value::Text(bytes, set) => charset::put_text(out, bytes, set, escapes),
            Value::Uuid(uuid) => text::put_uuid(out, &uuid),
            Value::Inet4(address) => _ = write!(out, "{address}"),
            Value::Inet6(address) => text::put_inet6(out, address),
            _ => text::put_labels(out, value, &self.labels, escapes)?,
        }
        Ok(())
    }

    pub(super) fn bits_len(&self) -> usize {
        match self.form {
            ValueForm::Bits(count) => count.div_ceil(8) as usize,
            _ => 8,
        }
    }

    /// `None` in a NOT NULL column that was added to existing rows, which holds no geometry at all.
    pub(super) fn geometry<'a>(
        &self,
        bytes: &'a [u8],
    ) -> Result<Option<Geometry<'a>>, DecodeError> {
        let Some((srid, wkb)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let mut point = None;
        if self.form == ValueForm::Point {
            let mut reader = ByteReader::new(wkb);
            let is_big_endian = reader.array::<5>()?[0] == 0;
            let number = |bits: u64| {
                f64::from_bits(if is_big_endian {
                    bits.swap_bytes()
                } else {
                    bits
                })
            };
            point = Some([reader.u64()?, reader.u64()?].map(number));
        }
        let srid = u32::from_le_bytes(*srid);
        Ok(Some(Geometry { point, wkb, srid }))
    }

    fn put_geometry(&self, out: &mut Vec<u8>, bytes: &[u8]) -> Result<(), DecodeError> {
        let Some(Geometry { point, wkb, srid }) = self.geometry(bytes)? else {
            out.extend_from_slice(b"null");
            return Ok(());
        };
        out.push(b'{');
        for (name, number) in [br#""x":"#, br#""y":"#]
            .into_iter()
            .zip(point.into_iter().flatten())
        {
            out.extend_from_slice(name);
            put_double(out, number);
            out.push(b',');
        }
        out.extend_from_slice(br#""wkb":"#);
        quoted(out, |out| text::put_base64(out, wkb));
        out.extend_from_slice(br#","srid":"#);
        put_or_null(out, (srid != 0).then_some(srid.into()));
        out.push(b'}');
        Ok(())
    }
}

/// The shortest big-endian two's complement of `number`.
pub(super) fn unscaled(number: u64, buffer: &mut [u8; 9]) -> &[u8] {
    buffer[1..].copy_from_slice(&number.to_be_bytes());
    &buffer[(number.leading_zeros() as usize).div_ceil(8)..]
}

pub(super) fn nearest(decimal: &Decimal) -> f64 {
    let mut digits = Vec::new();
    text::put_decimal(&mut digits, decimal);
    String::from_utf8_lossy(&digits).parse().unwrap_or(f64::NAN)
}

#[inline(always)]
fn quoted<T>(out: &mut Vec<u8>, put: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    out.push(b'"');
    let result = put(out);
    out.push(b'"');
    result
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
