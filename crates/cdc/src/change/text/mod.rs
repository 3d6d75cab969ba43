//! Writes values as text, straight into an output buffer.

pub mod charset;
pub mod escape;
pub mod float;
pub mod json;
mod overrides;
mod simd;
#[cfg(test)]
mod tests;
mod writer;

use std::io::Write;
use std::net::Ipv6Addr;

use base64::Engine;
use binlog::DecodeError;
use binlog::value::decimal::{Decimal, GROUP_DIGITS, ShortDecimal};
use binlog::value::temporal::{Date, Fraction, Time};
use binlog::value::{POWERS_OF_TEN, Value};

use self::escape::Escapes;
pub use self::writer::{Output, Writer};

pub const HEX: &[u8; 16] = b"0123456789abcdef";

const PAIRS: [[u8; 2]; 100] = {
    let mut pairs = [[0; 2]; 100];
    let mut number = 0;
    while number < 100 {
        pairs[number as usize] = [b'0' + number / 10, b'0' + number % 10];
        number += 1;
    }
    pairs
};

#[inline]
fn pair(number: u32) -> [u8; 2] {
    PAIRS[number as usize % 100]
}

/// The eight digits of a number below 10^8, the first in the lowest byte, as values from 0 to 9.
#[inline(always)]
fn eight_digits(number: u64) -> u64 {
    let fours = (number / 10_000) | (number % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let twos = hundreds | (fours - hundreds * 100) << 16;
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (twos - tens * 10) << 8
}

const ZEROS: u64 = 0x3030_3030_3030_3030;
const EIGHT: u64 = 100_000_000;

/// Appends the last `len` of [`eight_digits`], at least one.
#[inline(always)]
fn put_digits(out: &mut Writer<'_>, digits: u64, len: usize) {
    out.put_first(&((digits | ZEROS) >> (64 - 8 * len)).to_le_bytes(), len);
}

#[inline(always)]
fn put_leading(out: &mut Writer<'_>, number: u64) {
    let digits = eight_digits(number);
    put_digits(
        out,
        digits,
        8 - (digits | 1 << 56).trailing_zeros() as usize / 8,
    );
}

#[inline(always)]
pub(crate) fn put_u64(out: &mut impl Output, number: u64) {
    out.writing(
        #[inline(always)]
        |out| match number {
            ..10 => out.push(b'0' + number as u8),
            10..EIGHT => put_leading(out, number),
            _ => out.with_vec(|out| put_long(out, number)),
        },
    );
}

/// The digits of `number`, if it has sixteen.
#[inline]
pub(crate) fn sixteen_digits(number: u64) -> Option<[u8; 16]> {
    (EIGHT * EIGHT / 10..EIGHT * EIGHT)
        .contains(&number)
        .then(|| {
            let half = |number| u128::from(eight_digits(number) | ZEROS);
            (half(number / EIGHT) | half(number % EIGHT) << 64).to_le_bytes()
        })
}

#[inline(never)]
fn put_long(out: &mut Vec<u8>, number: u64) {
    out.writing(|out| {
        if number < EIGHT * EIGHT {
            put_leading(out, number / EIGHT);
        } else {
            put_leading(out, number / EIGHT / EIGHT);
            put_digits(out, eight_digits(number / EIGHT % EIGHT), 8);
        }
        put_digits(out, eight_digits(number % EIGHT), 8);
    });
}

#[inline(always)]
pub(crate) fn put_i64(out: &mut impl Output, number: i64) {
    if number < 0 {
        out.writing(|out| out.push(b'-'));
    }
    put_u64(out, number.unsigned_abs());
}

/// Appends the last `len` digits, from one to nine, with leading zeros.
#[inline(always)]
pub(crate) fn put_padded(out: &mut impl Output, number: u32, len: u8) {
    out.writing(
        #[inline(always)]
        |out| {
            if len == 2 {
                return out.put(&pair(number));
            }
            if len > 8 {
                out.push(pair(number / 100_000_000)[1]);
            }
            let digits = eight_digits((number % 100_000_000).into());
            put_digits(out, digits, len.min(8).into());
        },
    );
}

/// Appends a decimal as SELECT prints it.
#[inline]
pub(crate) fn put_decimal(out: &mut Vec<u8>, decimal: &Decimal) {
    if decimal.negative {
        out.push(b'-');
    }
    let (&first, rest) = decimal.whole().split_first().unwrap_or((&0, &[]));
    put_u64(out, first.into());
    for &group in rest {
        put_padded(out, group, GROUP_DIGITS);
    }
    if decimal.scale > 0 {
        out.push(b'.');
    }
    for (group, digits) in decimal.fraction() {
        put_padded(out, group, digits);
    }
}

#[inline(always)]
pub(crate) fn put_short_decimal(out: &mut Writer<'_>, decimal: ShortDecimal, scale: u8) {
    if decimal.negative {
        out.push(b'-');
    }
    put_u64(out, decimal.whole);
    if scale > 0 {
        out.push(b'.');
        put_padded(out, decimal.fraction, scale);
    }
}

/// Three numbers of two digits, with `mark` between them.
#[inline(always)]
fn triple(numbers: [u32; 3], mark: u8) -> [u8; 8] {
    let digits = |at: usize| u64::from(u16::from_le_bytes(pair(numbers[at]))) << (24 * at);
    let marks = u64::from(mark) << 16 | u64::from(mark) << 40;
    (digits(0) | digits(1) | digits(2) | marks).to_le_bytes()
}

#[inline(always)]
pub fn put_date(out: &mut impl Output, date: Date) {
    out.writing(
        #[inline(always)]
        |out| {
            out.put(&pair(u32::from(date.year) / 100));
            out.put(&triple(
                [date.year.into(), date.month.into(), date.day.into()],
                b'-',
            ));
        },
    );
}

#[inline(always)]
pub(crate) fn put_time(out: &mut impl Output, time: Time) {
    out.writing(
        #[inline(always)]
        |out| {
            if time.negative {
                out.push(b'-');
            }
            if time.hours > 99 {
                put_u64(out, (time.hours / 100).into());
            }
            out.put(&triple(
                [time.hours.into(), time.minute.into(), time.second.into()],
                b':',
            ));
            let Fraction { micros, digits } = time.fraction;
            if digits > 0 {
                let six = (eight_digits((micros % POWERS_OF_TEN[6]).into()) | ZEROS) >> 16;
                let text = six << 8 | u64::from(b'.');
                out.put_first(&text.to_le_bytes(), 1 + usize::from(digits));
            }
        },
    );
}

#[inline(always)]
pub fn put_datetime(out: &mut impl Output, (date, time): (Date, Time), separator: u8) {
    put_date(out, date);
    out.writing(|out| out.push(separator));
    put_time(out, time);
}

/// Appends an ENUM's label or a SET's labels, or its number if the labels are not known.
pub(crate) fn put_labels(
    out: &mut Vec<u8>,
    value: Value<'_>,
    labels: &[String],
    escapes: &Escapes,
) -> Result<(), DecodeError> {
    const UNKNOWN: DecodeError = DecodeError::Invalid(
        "an ENUM or SET has a member that its schema lacks; reload the table's schema",
    );
    let label = |index: usize| labels.get(index).map(String::as_bytes).ok_or(UNKNOWN);
    match value {
        Value::Enum(ordinal) if labels.is_empty() => put_u64(out, ordinal.into()),
        Value::Set(members) if labels.is_empty() => put_u64(out, members),
        Value::Enum(ordinal @ 1..) => escapes.put(out, label(usize::from(ordinal) - 1)?),
        Value::Set(mut members) => {
            while members != 0 {
                escapes.put(out, label(members.trailing_zeros() as usize)?);
                members &= members - 1;
                if members != 0 {
                    out.push(b',');
                }
            }
        }
        _ => {}
    }
    Ok(())
}

pub fn put_hex(out: &mut Vec<u8>, bytes: &[u8]) {
    let digits = |&byte: &u8| [HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]];
    out.extend(bytes.iter().flat_map(digits));
}

pub(crate) fn put_uuid(out: &mut Vec<u8>, uuid: &[u8; 16]) {
    for part in [0..4, 4..6, 6..8, 8..10, 10..16] {
        if part.start > 0 {
            out.push(b'-');
        }
        put_hex(out, &uuid[part]);
    }
}

/// Appends an address as MariaDB prints it, which shortens even a single zero and keeps the old
/// IPv4 form.
pub(crate) fn put_inet6(out: &mut Vec<u8>, address: Ipv6Addr) {
    let words = address.segments();
    let zeros_at = |at: usize| words[at..].iter().take_while(|&&word| word == 0).count();
    let start = (0..8).rev().max_by_key(|&at| zeros_at(at)).unwrap_or(0);
    let gap = start..start + zeros_at(start);
    if let Some(inner) = address.to_ipv4().filter(|_| gap == (0..5) || gap == (0..6)) {
        _ = write!(out, "::{}{inner}", if gap.end == 5 { "ffff:" } else { "" });
        return;
    }
    for (at, word) in words.iter().enumerate() {
        if !gap.contains(&at) {
            let separator = if at == 0 || at == gap.end { "" } else { ":" };
            _ = write!(out, "{separator}{word:x}");
        } else if at == gap.start {
            out.extend_from_slice(b"::");
        }
    }
}

pub fn put_base64(out: &mut Vec<u8>, bytes: &[u8]) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    // It can fail only for lack of room.
    _ = base64::engine::general_purpose::STANDARD.encode_slice(bytes, &mut out[start..]);
}

/// As [`put_base64`], for the last `len` bytes of a big-endian number: from one to six.
#[inline(always)]
pub(crate) fn put_short_base64(out: &mut Writer<'_>, number: u64, len: usize) {
    let alphabet = base64::alphabet::STANDARD.as_str().as_bytes();
    let (bits, used) = (number << (64 - 8 * len), (4 * len).div_ceil(3));
    let letter = |at: usize| u64::from(alphabet[(bits >> (58 - 6 * at)) as usize & 63]) << (8 * at);
    let padding = u64::MAX.checked_shl(8 * used as u32).unwrap_or(0);
    let mut text = (0..4).fold(0, |text, at| text | letter(at));
    if len > 3 {
        text = (4..8).fold(text, |text, at| text | letter(at));
    }
    let text = text & !padding | u64::from_le_bytes([b'='; 8]) & padding;
    out.put_first(&text.to_le_bytes(), used.next_multiple_of(4));
}
