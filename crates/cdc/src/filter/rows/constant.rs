//! Converts a constant that a user has written to a column's own form.

use binlog::charset::Charset;
use binlog::rows::CellSize;
use binlog::value::temporal::{DAY_SECONDS, Date, TemporalEncoding, Time};
use binlog::value::{ColumnCodec, Value};

use crate::change::text::charset;
use crate::schema::table::{DataType, TypeKind};
use crate::snapshot::{cell, json};

/// A number without an exponent.
pub(super) struct ExactNumber<'a> {
    pub is_negative: bool,
    pub whole: &'a str,
    pub fraction: &'a str,
}

impl<'a> ExactNumber<'a> {
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let magnitude = text.strip_prefix('-').unwrap_or(text);
        let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
        let digits = || whole.bytes().chain(fraction.bytes());
        // A server reads a longer one as a double.
        ((1..=65).contains(&digits().count()) && digits().all(|it| it.is_ascii_digit())).then(
            || Self {
                is_negative: text.starts_with('-') && digits().any(|it| it != b'0'),
                whole: whole.trim_start_matches('0'),
                fraction: fraction.trim_end_matches('0'),
            },
        )
    }

    /// As DECIMAL(`precision`, `scale`). `None` if that cannot hold it.
    pub(super) fn stored(&self, precision: u8, scale: u8) -> Option<Vec<u8>> {
        let sign = if self.is_negative { "-" } else { "" };
        let (text, mut bytes) = (
            format!("{sign}{}.{}", self.whole, self.fraction),
            Vec::new(),
        );
        cell::put_decimal(&mut bytes, precision, scale, text.as_bytes()).map(|()| bytes)
    }
}

/// `YYYY-MM-DD`, optionally with a time.
pub(super) fn datetime(text: &str) -> Option<jiff::civil::DateTime> {
    let is_plain = |it: u8| it.is_ascii_digit() || b"-: .T".contains(&it);
    let is_spelled_out = matches!(text.len(), 10 | 16 | 19 | 21..=26) && text.as_bytes()[4] == b'-';
    // jiff takes a leap second and an offset, and servers do not.
    let is_valid = is_spelled_out
        && text.bytes().all(is_plain)
        && text.rfind('-') == Some(7)
        && text.get(17..19) != Some("60");
    text.parse().ok().filter(|_| is_valid)
}

/// `[-]H:MM:SS[.ffffff]` in microseconds.
pub(super) fn duration(text: &str) -> Option<i64> {
    let (is_negative, magnitude) = cell::split_sign(text.as_bytes());
    let (fields, micros) = cell::time(magnitude)?;
    let (hours, minute, second) = (fields >> 12, fields >> 6 & 63, fields & 63);
    let is_valid = hours < 839 && text.split([':', '.']).skip(1).take(2).all(|it| it < "60");
    let micros = (((hours * 60 + minute) * 60 + second) * 1_000_000 + micros) as i64;
    is_valid.then_some(if is_negative { -micros } else { micros })
}

pub(super) fn micros_of(time: Time) -> i64 {
    let seconds =
        (i64::from(time.hours) * 60 + i64::from(time.minute)) * 60 + i64::from(time.second);
    let micros = seconds * 1_000_000 + i64::from(time.fraction.micros);
    if time.negative { -micros } else { micros }
}

/// A number that sorts like the date and time, also if some fields are zero.
pub(super) fn sort_key(date: Date, micros: i64) -> i64 {
    let days = (i64::from(date.year) * 13 + i64::from(date.month)) * 32 + i64::from(date.day);
    days * DAY_SECONDS * 1_000_000 + micros
}

/// The most characters that a text column holds whatever they are, or the bytes of a binary one.
pub(super) fn capacity(ty: &DataType) -> Option<usize> {
    use TypeKind::*;
    match (ty.kind, ty.kind.length_bytes()) {
        (Char | Varchar | Binary | Varbinary, _) => Some(ty.length.unwrap_or(1) as usize),
        (_, Some(len)) => {
            Some((((1 << (8 * len)) - 1) / ty.charset.map_or(1, Charset::width)) as usize)
        }
        _ => None,
    }
}

/// The cell that stands for `text`, without its length. `None` if the column cannot hold it.
pub(crate) fn cell(
    text: &str,
    ty: &DataType,
    (size, codec): (CellSize, ColumnCodec),
) -> Option<Vec<u8>> {
    let (mut bytes, label) = (Vec::new(), |it: &str| {
        ty.labels.iter().position(|label| label == it)
    });
    let plain = match codec {
        ColumnCodec::Text(set) => {
            let text = if ty.kind == TypeKind::Char {
                text.trim_end_matches(' ')
            } else {
                text
            };
            return charset::encode(text, set)
                .filter(|_| Some(text.chars().count()) <= capacity(ty));
        }
        ColumnCodec::Bytes { .. } => return (text.len() <= capacity(ty)?).then(|| text.into()),
        ColumnCodec::Json => {
            return json::put_document(&mut bytes, text.as_bytes(), true, &mut |_| None)
                .map(|()| bytes);
        }
        ColumnCodec::Uuid | ColumnCodec::Inet4 | ColumnCodec::Inet6 => {
            return cell::address(codec, text.as_bytes())
                .filter(|it| it.len() == 16 || codec == ColumnCodec::Inet4);
        }
        ColumnCodec::Decimal { precision, scale } => {
            let number = ExactNumber::parse(text)?;
            return number
                .stored(precision, scale)
                .filter(|_| !(ty.unsigned && number.is_negative));
        }
        ColumnCodec::Enum => (label(text)? + 1).to_string(),
        ColumnCodec::Set => {
            let mut members = text.split(',').filter(|_| !text.is_empty());
            members
                .try_fold(0_u64, |all, it| Some(all | 1 << label(it)?))?
                .to_string()
        }
        ColumnCodec::Date => datetime(text)
            .filter(|_| text.len() == 10)
            .map(|_| text.into())?,
        ColumnCodec::Datetime(TemporalEncoding::Current(_))
        | ColumnCodec::Timestamp(TemporalEncoding::Current(_)) => {
            let time = datetime(text).filter(|it| it.subsec_nanosecond() == 0)?;
            time.strftime("%Y-%m-%d %H:%M:%S").to_string()
        }
        ColumnCodec::Time(TemporalEncoding::Current(_)) => duration(text)
            .filter(|_| !text.contains('.'))
            .map(|_| text.into())?,
        ColumnCodec::Datetime(_) | ColumnCodec::Timestamp(_) | ColumnCodec::Time(_) => return None,
        _ => text.into(),
    };
    let CellSize::Fixed(len) = size else {
        return None;
    };
    cell::put_fixed(&mut bytes, codec, len, plain.as_bytes())?;
    let fits = match codec.decode(&bytes).ok()? {
        Value::Int(number) => text.parse() == Ok(number),
        Value::UInt(number) => text.parse() == Ok(number),
        Value::Year(number) => text.parse() == Ok(number),
        Value::Bit(number) => {
            text.parse() == Ok(number) && number.unbounded_shr(ty.length.unwrap_or(1)) == 0
        }
        Value::Float(number) => number.is_finite(),
        Value::Double(number) => number.is_finite(),
        Value::Timestamp(time) => (1..1 << 31).contains(&time.seconds),
        _ => true,
    };
    fits.then_some(bytes)
}
