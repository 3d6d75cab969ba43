//! A column's values in Avro.

use binlog::DecodeError;
use binlog::rows::Cell;
use binlog::value::decimal::ShortDecimal;
use binlog::value::{ColumnCodec, Value, little_endian, sign_extended};

use super::avro::{put_bytes, put_long, put_written};
use super::options::{BinaryMode, DecimalMode, TimePrecisionMode};
use super::temporal::{self, Temporal};
use super::value::{self, FieldEncoder, Geometry, ValueForm};
use crate::change::text::escape::VERBATIM;
use crate::change::text::json::{self, JsonStyle};
use crate::change::text::{self, Output, Writer, charset};

const NOT_LOGGED: DecodeError = DecodeError::Invalid(
    "it was logged without some columns, which Avro cannot leave out; set binlog_row_image=FULL on the source",
);
const UNEXPECTED_NULL: DecodeError = DecodeError::Invalid(
    "a NOT NULL column has no value, which its Avro schema cannot say; exclude the column, or use debezium-json",
);
const BEYOND_LONG: DecodeError = DecodeError::Invalid(
    "a BIGINT UNSIGNED is above 2^63 - 1, which Avro's long cannot hold; set bigint_unsigned_handling_mode = \"precise\"",
);

impl FieldEncoder {
    /// Has a fast path for the most common types.
    #[inline(always)]
    pub(super) fn put_avro(&self, out: &mut Writer<'_>, cell: Cell<'_>) -> Result<(), DecodeError> {
        let bytes = match cell {
            Cell::Bytes(bytes) => bytes,
            Cell::Null => return self.put_avro_null(out),
            Cell::Absent | Cell::JsonDiffOnly => return Err(NOT_LOGGED),
        };
        if let Some((_, value)) = self.branches {
            out.push(value);
        }
        match (self.field.codec, self.form) {
            (ColumnCodec::Int, ValueForm::Plain) => put_long(out, sign_extended(bytes)),
            (ColumnCodec::UInt, ValueForm::Plain) => {
                put_long(out, little_endian(bytes).try_into().or(Err(BEYOND_LONG))?)
            }
            (ColumnCodec::Text(set), _) => put_written(
                out,
                bytes.len(),
                #[inline(always)]
                |out| charset::put_text(out, bytes, set, &VERBATIM),
            ),
            (
                ColumnCodec::Decimal { precision, scale },
                ValueForm::Decimal(DecimalMode::Precise),
            ) if let Some(decimal) = ShortDecimal::decode(bytes, precision, scale)
                && let (number, len @ ..=8) = decimal.unscaled_number(scale) =>
            {
                put_long(out, len as i64);
                out.put_first(&(number << (64 - 8 * len)).to_be_bytes(), len);
            }
            (ColumnCodec::Enum, _) if let Some(label) = self.label(bytes) => {
                put_bytes(out, label.as_bytes())
            }
            (
                ColumnCodec::Datetime(encoding),
                ValueForm::Temporal(TimePrecisionMode::AdaptiveTimeMicroseconds),
            ) if let Some(number) = temporal::adaptive(encoding.datetime(bytes)) => {
                put_long(out, number);
            }
            (ColumnCodec::Json, _) => put_written(out, bytes.len(), |out| {
                json::put_document::<false>(out, bytes, JsonStyle::Debezium)
            })?,
            _ => {
                if !out.with_vec(|out| self.put_avro_value(out, bytes))? {
                    out.remove(self.branches.is_some().into());
                    self.put_avro_null(out)?;
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn put_avro_null(&self, out: &mut Writer<'_>) -> Result<(), DecodeError> {
        out.push(self.branches.ok_or(UNEXPECTED_NULL)?.0);
        Ok(())
    }

    /// Returns false if the value is written as null.
    #[inline(never)]
    fn put_avro_value(&self, out: &mut Vec<u8>, bytes: &[u8]) -> Result<bool, DecodeError> {
        let value = self.field.codec.decode(bytes)?;
        match (value, self.form) {
            (_, ValueForm::Temporal(mode)) => match temporal::convert(value, mode)? {
                Temporal::Null => return Ok(false),
                Temporal::Number(number) => put_long(out, number),
                Temporal::Text(text) => put_bytes(out, &text),
            },
            (Value::Bit(bit), ValueForm::Boolean) => out.push((bit != 0).into()),
            (Value::Bit(bits), _) => put_bytes(out, &bits.to_le_bytes()[..self.bits_len()]),
            (Value::UInt(number), _) => put_bytes(out, value::unscaled(number, &mut [0; 9])),
            (Value::Year(year), _) => put_long(out, year.into()),
            (Value::Float(number), ValueForm::Plain) => out.extend(number.to_le_bytes()),
            (Value::Float(number), _) => out.extend(f64::from(number).to_le_bytes()),
            (Value::Double(number), _) => out.extend(number.to_le_bytes()),
            (Value::Decimal(decimal), ValueForm::Decimal(DecimalMode::Precise)) => {
                put_bytes(out, decimal.unscaled(&mut [0; 40]))
            }
            (Value::Decimal(decimal), ValueForm::Decimal(DecimalMode::Double)) => {
                out.extend(value::nearest(&decimal).to_le_bytes())
            }
            (Value::Timestamp(instant), _) if instant.is_zero() => return Ok(false),
            (Value::Bytes(bytes, _), ValueForm::Point | ValueForm::Geometry) => {
                let Some(Geometry { point, wkb, srid }) = self.geometry(bytes)? else {
                    return Ok(false);
                };
                if let Some(coordinates) = point {
                    out.extend(
                        coordinates
                            .into_iter()
                            .flat_map(f64::to_le_bytes)
                            .chain([2]),
                    );
                }
                put_bytes(out, wkb);
                out.push(2 * u8::from(srid != 0));
                if srid != 0 {
                    put_long(out, srid.cast_signed().into());
                }
            }
            (Value::Bytes(bytes, zeros), ValueForm::Binary(BinaryMode::Bytes)) => {
                put_long(out, (bytes.len() + usize::from(zeros)) as i64);
                out.extend_from_slice(bytes);
                out.resize(out.len() + usize::from(zeros), 0);
            }
            (Value::Decimal(decimal), _) => out.writing(|out| {
                put_written(out, 0, |out| {
                    out.with_vec(|out| text::put_decimal(out, &decimal))
                })
            }),
            _ => out.writing(|out| {
                put_written(out, 0, |out| {
                    out.with_vec(|out| self.put_string(out, value, &VERBATIM))
                })
            })?,
        }
        Ok(true)
    }
}
