//! Converts a value from the text of a query result to the bytes that the binlog has for it.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use binlog::value::decimal::{Decimal, GROUP_DIGITS};
use binlog::value::temporal::{DAY_SECONDS, Date, FRACTION_DIGITS_MAX};
use binlog::value::{ColumnCodec, POWERS_OF_TEN};

/// The expression that selects `column`, a quoted name, in the form that [`put_fixed`] reads.
pub(super) fn select_expression(codec: ColumnCodec, column: &str) -> String {
    match codec {
        // The server prints a FLOAT, and a DOUBLE(M,D), with too few digits.
        ColumnCodec::Float | ColumnCodec::Double => format!("{column}*1e0"),
        ColumnCodec::Enum | ColumnCodec::Set | ColumnCodec::Bit => {
            format!("CAST({column} AS UNSIGNED)")
        }
        _ => column.to_owned(),
    }
}

/// Appends a value of a type whose values all take `len` bytes. `None` if `text` is not one.
#[inline]
pub(crate) fn put_fixed(out: &mut Vec<u8>, codec: ColumnCodec, len: u8, text: &[u8]) -> Option<()> {
    let len = usize::from(len);
    let mut little_endian = |number: u64| out.extend_from_slice(&number.to_le_bytes()[..len]);
    match codec {
        ColumnCodec::Int | ColumnCodec::UInt | ColumnCodec::Enum | ColumnCodec::Set => {
            little_endian(integer(text)?);
        }
        ColumnCodec::Float => little_endian((parse::<f64>(text)? as f32).to_bits().into()),
        ColumnCodec::Double => little_endian(parse::<f64>(text)?.to_bits()),
        ColumnCodec::Year => little_endian(match digits(text)? {
            // A YEAR(2) is printed without its century.
            year @ ..70 if text.len() == 2 => year + 100,
            year @ ..100 => year,
            year => year.checked_sub(1900)?,
        }),
        ColumnCodec::Date => {
            let Date { year, month, day } = date(text)?;
            little_endian(u64::from(year) << 9 | u64::from(month) << 5 | u64::from(day));
        }
        ColumnCodec::Bit => put_big_endian(out, integer(text)?, len),
        ColumnCodec::Decimal { precision, scale } => put_decimal(out, precision, scale, text)?,
        ColumnCodec::Time(encoding) => {
            let (is_negative, text) = split_sign(text);
            let (fields, micros) = time(text)?;
            let magnitude = with_fraction(fields, micros, encoding.digits());
            let zero = 1u64 << (len * 8 - 1);
            let stored = match is_negative {
                true => zero.checked_sub(magnitude)?,
                false => zero + magnitude,
            };
            put_big_endian(out, stored, len);
        }
        ColumnCodec::Datetime(encoding) => {
            let (fields, micros) = datetime(text)?;
            let stored = with_fraction(fields | 1 << 39, micros, encoding.digits());
            put_big_endian(out, stored, len);
        }
        ColumnCodec::Timestamp(encoding) => {
            let (day, (fields, micros)) = (date(text.get(..10)?)?, time(text.get(11..)?)?);
            let in_day = (fields >> 12) * 3600 + (fields >> 6 & 63) * 60 + (fields & 63);
            let days = match day == Date::default() {
                true => 0,
                false => day.epoch_day()?,
            };
            let seconds = u32::try_from(days * DAY_SECONDS + in_day as i64).ok()?;
            let stored = with_fraction(seconds.into(), micros, encoding.digits());
            put_big_endian(out, stored, len);
        }
        _ => return None,
    }
    Some(())
}

/// The bytes of one of MariaDB's UUID and INET types. `None` if `text` is not one.
pub(crate) fn address(codec: ColumnCodec, text: &[u8]) -> Option<Vec<u8>> {
    match codec {
        ColumnCodec::Inet4 => Some(parse::<Ipv4Addr>(text)?.octets().into()),
        ColumnCodec::Inet6 => Some(parse::<Ipv6Addr>(text)?.octets().into()),
        _ => hex::decode(str::from_utf8(text).ok()?.replace('-', "")).ok(),
    }
}

pub(crate) fn put_decimal(out: &mut Vec<u8>, precision: u8, scale: u8, text: &[u8]) -> Option<()> {
    const DIGITS_MAX: usize = 81;
    Decimal::stored_len(precision, scale).ok()?;
    let (is_negative, text) = split_sign(text);
    let (whole, fraction) = split_point(text);
    let whole = &whole[whole.iter().take_while(|it| **it == b'0').count()..];
    let (point, mut padded) = (usize::from(precision - scale), [b'0'; DIGITS_MAX]);
    let padded = &mut padded[..precision.into()];
    padded[point.checked_sub(whole.len())?..point].copy_from_slice(whole);
    (padded[point..].get_mut(..fraction.len())?).copy_from_slice(fraction);
    let (start, (whole, fraction)) = (out.len(), padded.split_at(point));
    let size = usize::from(GROUP_DIGITS);
    for group in whole.rchunks(size).rev().chain(fraction.chunks(size)) {
        let len = Decimal::stored_len(group.len() as u8, 0).ok()?;
        put_big_endian(out, digits(group)?, len.into());
    }
    if is_negative {
        out[start..].iter_mut().for_each(|byte| *byte = !*byte);
    }
    out[start] ^= 0x80;
    Some(())
}

/// The bit fields of a DATETIME, and its microseconds.
pub(super) fn datetime(text: &[u8]) -> Option<(u64, u64)> {
    let Date { year, month, day } = date(text.get(..10)?)?;
    let (fields, micros) = time(text.get(11..)?)?;
    let days = (u64::from(year) * 13 + u64::from(month)) << 5 | u64::from(day);
    Some((days << 17 | fields, micros))
}

/// The bit fields of a time without a sign, and its microseconds.
pub(crate) fn time(text: &[u8]) -> Option<(u64, u64)> {
    let (whole, fraction) = split_point(text);
    let (hours, &[b':', a, b, b':', c, d]) = whole.split_last_chunk()? else {
        return None;
    };
    let missing = usize::from(FRACTION_DIGITS_MAX).checked_sub(fraction.len())?;
    let micros = match fraction {
        [] => 0,
        _ => digits(fraction)? * u64::from(POWERS_OF_TEN[missing]),
    };
    let hours = digits(hours).filter(|it| *it < 1 << 10)?;
    Some((
        hours << 12 | digits(&[a, b])? << 6 | digits(&[c, d])?,
        micros,
    ))
}

fn date(text: &[u8]) -> Option<Date> {
    let &[a, b, c, d, b'-', e, f, b'-', g, h] = text else {
        return None;
    };
    Some(Date {
        year: digits(&[a, b, c, d])? as u16,
        month: digits(&[e, f])? as u8,
        day: digits(&[g, h])? as u8,
    })
}

/// A fraction takes one byte for every two digits.
fn with_fraction(whole: u64, micros: u64, digits: u8) -> u64 {
    let len = digits.div_ceil(2);
    let unit = POWERS_OF_TEN[usize::from(FRACTION_DIGITS_MAX - 2 * len)];
    whole << (8 * len) | (micros / u64::from(unit))
}

fn put_big_endian(out: &mut Vec<u8>, number: u64, len: usize) {
    out.extend_from_slice(&number.to_be_bytes()[8 - len..]);
}

pub(crate) fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    let magnitude = text.strip_prefix(b"-");
    (magnitude.is_some(), magnitude.unwrap_or(text))
}

pub(super) fn split_point(text: &[u8]) -> (&[u8], &[u8]) {
    match text.iter().position(|it| *it == b'.') {
        Some(point) => (&text[..point], &text[point + 1..]),
        None => (text, &[]),
    }
}

/// In two's complement.
#[inline]
fn integer(text: &[u8]) -> Option<u64> {
    match split_sign(text) {
        (true, magnitude) => Some(digits(magnitude)?.wrapping_neg()),
        (false, magnitude) => digits(magnitude),
    }
}

#[inline]
fn digits(text: &[u8]) -> Option<u64> {
    let add = |sum: u64, byte: &u8| {
        let digit = char::from(*byte).to_digit(10)?;
        sum.checked_mul(10)?.checked_add(digit.into())
    };
    text.first().and(text.iter().try_fold(0, add))
}

fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}
