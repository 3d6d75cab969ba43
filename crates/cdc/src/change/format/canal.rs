//! What Canal's two formats share: a value's text and its JDBC type.

use std::io::Write;

use binlog::DecodeError;
use binlog::rows::Cell;
use binlog::value::decimal::{GROUP_DIGITS, ShortDecimal};
use binlog::value::temporal::TemporalEncoding;
use binlog::value::{ColumnCodec, Value, little_endian, sign_extended};
use jiff::tz::TimeZone;

use crate::change::layout::{LayoutColumn, TableLayout};
use crate::change::text::escape::Escapes;
use crate::change::text::json::{self, JsonStyle};
use crate::change::text::{self, Writer, charset, escape, float};
use crate::schema::table::TypeKind;

/// Like [`put_value`], with a fast path for the most common types.
#[inline(always)]
pub(crate) fn put_cell<const QUOTED: bool>(
    out: &mut Writer<'_>,
    codec: &ColumnCodec,
    bytes: &[u8],
    zone: &TimeZone,
) -> Result<(), DecodeError> {
    match *codec {
        ColumnCodec::Int => text::put_i64(out, sign_extended(bytes)),
        ColumnCodec::UInt | ColumnCodec::Enum => text::put_u64(out, little_endian(bytes)),
        ColumnCodec::Text(set) => charset::put_text(out, bytes, set, escapes(QUOTED)),
        ColumnCodec::Decimal { precision, scale }
            if let Some(decimal) = ShortDecimal::decode(bytes, precision, scale) =>
        {
            text::put_short_decimal(out, decimal, scale);
            // As `drop_zeros`. All digits after the point are one group here.
            if decimal.fraction == 0 && (1..GROUP_DIGITS).contains(&scale) {
                out.remove(usize::from(scale) - 1);
            }
        }
        ColumnCodec::Datetime(clock @ TemporalEncoding::Current(_)) => {
            text::put_datetime(out, clock.datetime(bytes), b' ')
        }
        ColumnCodec::Json => json::put_document::<QUOTED>(out, bytes, JsonStyle::Canal)?,
        _ => out.with_vec(|out| put_general::<QUOTED>(out, codec, bytes, zone))?,
    }
    Ok(())
}

#[inline(never)]
fn put_general<const QUOTED: bool>(
    out: &mut Vec<u8>,
    codec: &ColumnCodec,
    bytes: &[u8],
    zone: &TimeZone,
) -> Result<(), DecodeError> {
    put_value::<QUOTED>(out, codec.decode(bytes)?, zone)
}

#[inline(always)]
fn escapes(is_quoted: bool) -> &'static Escapes {
    match is_quoted {
        true => &escape::CANAL,
        false => &escape::VERBATIM,
    }
}

/// Canal drops a decimal's last group of digits if that is short and all zeros.
#[inline(always)]
fn drop_zeros(out: &mut Vec<u8>, scale: u8) {
    let short = usize::from(scale % GROUP_DIGITS);
    if short > 0
        && out[out.len() - short..]
            .iter()
            .rev()
            .all(|&digit| digit == b'0')
    {
        out.truncate(out.len() - short + usize::from(scale < GROUP_DIGITS));
    }
}

/// Appends a value as Canal spells it. With `QUOTED`, it is escaped to stand in a JSON string.
#[inline(always)]
pub fn put_value<const QUOTED: bool>(
    out: &mut Vec<u8>,
    value: Value<'_>,
    zone: &TimeZone,
) -> Result<(), DecodeError> {
    let escapes = escapes(QUOTED);

    match value {
        Value::Int(number) => text::put_i64(out, number),
        Value::UInt(number) | Value::Bit(number) | Value::Set(number) => text::put_u64(out, number),
        Value::Enum(ordinal) => text::put_u64(out, ordinal.into()),
        Value::Float(number) => float::put_f32(out, number),
        Value::Double(number) => float::put_f64(out, number),
        Value::Decimal(decimal) => {
            text::put_decimal(out, &decimal);
            drop_zeros(out, decimal.scale);
        }

        Value::Year(year) => text::put_padded(out, year.into(), 4),
        Value::Date(date) => text::put_date(out, date),
        Value::Time(time) => text::put_time(out, time),
        Value::Datetime(date, time) => text::put_datetime(out, (date, time), b' '),
        Value::Timestamp(instant) => text::put_datetime(out, instant.in_zone(zone), b' '),
        Value::Text(bytes, set) => charset::put_text(out, bytes, set, escapes),
        Value::Bytes(bytes, zeros) => {
            charset::put_bytes_as_text(out, bytes, escapes);
            (0..zeros).for_each(|_| escapes.put_char(out, '\0'));
        }
        Value::Json(document) => json::put_document::<QUOTED>(out, document, JsonStyle::Canal)?,
        Value::Uuid(uuid) => text::put_uuid(out, &uuid),
        Value::Inet4(address) => _ = write!(out, "{address}"),
        Value::Inet6(address) => text::put_inet6(out, address),
    }
    Ok(())
}

/// A column's `java.sql.Types` code, and its code for values where [`has_other_type`] is true.
pub(crate) fn sql_types(layout: &TableLayout, field: &LayoutColumn) -> [i32; 2] {
    use TypeKind::*;
    let always = |code| [code; 2];
    match (layout.column(field).data_type.kind, field.codec) {
        (_, ColumnCodec::Bytes { .. }) => always(2004),
        (TinyInt, _) => [-6, 5],
        (SmallInt, _) => [5, 4],
        (MediumInt | Enum, _) => always(4),
        (Int, _) => [4, -5],
        (BigInt, _) => [-5, 3],
        (Float, _) => always(7),
        (Double, _) => always(8),
        (Decimal, _) => always(3),
        (Bit, _) => always(-7),
        (Set, _) => [-7, 2004],
        (Json, _) => [12, 1111],
        (Date, _) => always(91),
        (Time, _) => always(92),
        (Datetime | Timestamp, _) => always(93),
        (Char | Uuid | Inet4 | Inet6, _) => always(1),
        (TinyText | Text | MediumText | LongText, _) => always(2005),
        _ => always(12),
    }
}

/// True for an unsigned value that the signed type cannot hold, and for a NULL SET or JSON.
#[inline(always)]
pub(crate) fn has_other_type(codec: &ColumnCodec, cell: Cell<'_>) -> bool {
    matches!(
        (codec, cell),
        (ColumnCodec::UInt, Cell::Bytes([.., 0x80..=0xff]))
            | (ColumnCodec::Set | ColumnCodec::Json, Cell::Null)
    )
}
