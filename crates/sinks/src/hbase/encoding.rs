//! Encodes values as HBase cells: as text, or like Java's `Bytes.toBytes`. No I/O.

use binlog::value::Value;
use binlog::value::temporal::{Date, Time};
use cdc::change::format::plain;
use cdc::schema::table::{DataType, TypeKind};
use jiff::tz::TimeZone;
use num_bigint::BigInt;

use crate::keyed::store::EncodeError;

/// How a column's values are stored in a cell.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CellEncoding {
    #[default]
    #[serde(rename = "string")]
    Text,
    /// Chosen from the others by the value's type, as in Canal's adapter.
    Native,
    Boolean,
    Byte,
    Short,
    Int,
    Long,
    Float,
    Double,
    Decimal,
    /// Milliseconds since 1970, as a long.
    Date,
}

impl CellEncoding {
    /// Returns `None` for an invalid date with the `Date` encoding.
    pub fn write(
        self,
        value: Value<'_>,
        data_type: &DataType,
        zone: &TimeZone,
    ) -> Result<Option<Vec<u8>>, EncodeError> {
        let text = || {
            let mut text = Vec::new();
            plain::put_text(&mut text, value, data_type, zone).map(|()| text)
        };
        let does_not_fit =
            |what| EncodeError::Refused(format!("has a value that does not fit into {what}"));
        let number = || Ok::<_, EncodeError>(String::from_utf8_lossy(&text()?).into_owned());
        let whole = || match value {
            Value::Int(number) => Ok(Some(i128::from(number))),
            Value::UInt(number) | Value::Bit(number) | Value::Set(number) => {
                Ok(Some(number.into()))
            }
            Value::Enum(ordinal) => Ok(Some(ordinal.into())),
            _ => number().map(|text| text.parse().ok()),
        };
        let integer = |len: usize, what| {
            let fits = |number: &i128| matches!(number >> (8 * len - 1), 0 | -1);
            let number = whole()?.filter(fits).ok_or_else(|| does_not_fit(what))?;
            Ok::<_, EncodeError>(number.to_be_bytes()[16 - len..].to_vec())
        };
        Ok(Some(match (self, value) {
            (Self::Native, Value::Bit(number @ 128..) | Value::Set(number @ 128..)) => {
                number.to_string().into_bytes()
            }
            (Self::Native, _) => {
                return native(value, data_type.kind).write(value, data_type, zone);
            }
            (Self::Text, _) => text()?,
            (Self::Boolean, _) => match whole()?.ok_or_else(|| does_not_fit("a boolean"))? {
                0 => vec![0],
                _ => vec![0xff],
            },
            (Self::Byte, _) => integer(1, "a byte")?,
            (Self::Short, _) => integer(2, "a short")?,
            (Self::Int, _) => integer(4, "an int")?,
            (Self::Long, _) => integer(8, "a long")?,
            (Self::Float, Value::Float(number)) => number.to_be_bytes().into(),
            (Self::Double, Value::Double(number)) => number.to_be_bytes().into(),
            (Self::Double, Value::Float(number)) => f64::from(number).to_be_bytes().into(),
            (Self::Float, _) => {
                let parsed = number()?.parse::<f32>().ok().filter(|it| it.is_finite());
                parsed
                    .ok_or_else(|| does_not_fit("a float"))?
                    .to_be_bytes()
                    .into()
            }
            (Self::Double, _) => {
                let parsed = number()?.parse::<f64>().ok().filter(|it| it.is_finite());
                parsed
                    .ok_or_else(|| does_not_fit("a double"))?
                    .to_be_bytes()
                    .into()
            }
            (Self::Decimal, _) => {
                big_decimal(&number()?).ok_or_else(|| does_not_fit("a decimal"))?
            }
            (Self::Date, Value::Date(date)) => return Ok(millis(date, Time::default(), zone)),
            (Self::Date, Value::Datetime(date, time)) => return Ok(millis(date, time, zone)),
            (Self::Date, Value::Timestamp(instant)) => {
                let (date, time) = instant.in_zone(&TimeZone::UTC);
                return Ok(millis(date, time, &TimeZone::UTC));
            }
            (Self::Date, _) => return Err(does_not_fit("a date")),
        }))
    }
}

/// As in Canal, an unsigned value that overflows its signed type gets the next wider one.
fn native(value: Value<'_>, kind: TypeKind) -> CellEncoding {
    let (usual, limit, wider) = match kind {
        TypeKind::TinyInt => (CellEncoding::Byte, i8::MAX as u64, CellEncoding::Short),
        TypeKind::SmallInt => (CellEncoding::Short, i16::MAX as u64, CellEncoding::Int),
        TypeKind::BigInt => (CellEncoding::Long, i64::MAX as u64, CellEncoding::Decimal),
        _ => (CellEncoding::Int, i32::MAX as u64, CellEncoding::Long),
    };
    match value {
        Value::UInt(number) if number > limit => wider,
        Value::Int(_) | Value::UInt(_) => usual,
        Value::Enum(_) => CellEncoding::Int,
        Value::Bit(_) | Value::Set(_) => CellEncoding::Byte,
        Value::Float(_) => CellEncoding::Float,
        Value::Double(_) => CellEncoding::Double,
        Value::Decimal(_) => CellEncoding::Decimal,
        _ => CellEncoding::Text,
    }
}

/// Encodes a `BigDecimal`: the scale as an int, then the unscaled value in two's complement.
fn big_decimal(text: &str) -> Option<Vec<u8>> {
    const TEXT_LEN_MAX: usize = 1000;
    let (digits, exponent) = text.split_once(['E', 'e']).unwrap_or((text, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    if text.len() > TEXT_LEN_MAX || text.contains('_') {
        return None;
    }
    let scale = (fraction.len() as i32).checked_sub(exponent.parse().ok()?)?;
    let unscaled: BigInt = format!("{whole}{fraction}").parse().ok()?;
    Some([&scale.to_be_bytes()[..], &unscaled.to_signed_bytes_be()].concat())
}

fn millis(date: Date, time: Time, zone: &TimeZone) -> Option<Vec<u8>> {
    let local = date.epoch_day()? * 86_400_000 + time.total_micros() / 1000;
    let offset = plain::offset_at(date, time, zone)?;
    Some((local - i64::from(offset) * 1000).to_be_bytes().into())
}
