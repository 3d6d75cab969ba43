//! DATE, TIME and DATETIME under each `time_precision_mode`.

use binlog::DecodeError;
use binlog::value::Value;
use binlog::value::temporal::{DAY_SECONDS, Date, Fraction, Time};

use super::options::TimePrecisionMode::{self, *};
use crate::change::text;

const DAY_MICROS: i64 = DAY_SECONDS * 1_000_000;
const NOT_IN_A_DAY: DecodeError = DecodeError::Invalid(
    "a TIME is not a time of day, which this `time_precision_mode` needs; choose another, such as \"microseconds\"",
);
const BEYOND_NANOSECONDS: DecodeError = DecodeError::Invalid(
    "a DATETIME is outside the years 1678 to 2262 that nanoseconds reach; choose another `time_precision_mode`",
);

/// What stands for a value.
pub(super) enum Temporal {
    /// For a zero or invalid date.
    Null,
    Number(i64),
    Text(Vec<u8>),
}

/// Since 1970, in milliseconds or, for more than three digits of a second, in microseconds.
#[inline(always)]
pub(super) fn adaptive((date, time): (Date, Time)) -> Option<i64> {
    let micros = date.epoch_day()? * DAY_MICROS + time.total_micros();
    Some(if time.fraction.digits > 3 {
        micros
    } else {
        micros / 1000
    })
}

fn parts(value: Value<'_>) -> (Option<Date>, Option<Time>) {
    match value {
        Value::Date(date) => (Some(date), None),
        Value::Time(time) => (None, Some(time)),
        Value::Datetime(date, time) => (Some(date), Some(time)),
        _ => (None, None),
    }
}

/// As Connect prints its own types in a header: in milliseconds, and midnight as only the date.
pub(super) fn put_in_header(out: &mut Vec<u8>, value: Value<'_>) {
    let (date, time) = parts(value);
    if date.is_some_and(|it| it.epoch_day().is_none()) {
        return out.extend_from_slice(b"null");
    }
    date.inspect(|&it| text::put_date(out, it));
    if let Some(mut time) = time.filter(|it| date.is_none() || it.total_micros() >= 1000) {
        out.extend(date.map(|_| b'T'));
        time.fraction.digits = 3;
        text::put_time(out, time);
        out.push(b'Z');
    }
}

pub(super) fn convert(value: Value<'_>, mode: TimePrecisionMode) -> Result<Temporal, DecodeError> {
    let (date, time) = parts(value);
    let Some(day) = date.map_or(Some(0), Date::epoch_day) else {
        return Ok(Temporal::Null);
    };
    let micros = day * DAY_MICROS + time.map_or(0, Time::total_micros);
    Ok(Temporal::Number(match (date, time, mode) {
        (None, _, Connect | Isostring) if !(0..DAY_MICROS).contains(&micros) => {
            return Err(NOT_IN_A_DAY);
        }
        (_, _, Isostring) => return Ok(Temporal::Text(iso(date, time))),
        (_, None, _) => day,
        (Some(date), Some(time), AdaptiveTimeMicroseconds) => {
            adaptive((date, time)).unwrap_or_default()
        }
        (_, _, Connect) => micros.div_euclid(1000),
        (_, _, Nanoseconds) => micros.checked_mul(1000).ok_or(BEYOND_NANOSECONDS)?,
        (_, _, AdaptiveTimeMicroseconds | Microseconds) => micros,
    }))
}

/// As Java prints it, without the zeros at the end of a fraction.
fn iso(date: Option<Date>, time: Option<Time>) -> Vec<u8> {
    let mut out = Vec::new();
    date.inspect(|&it| text::put_date(&mut out, it));
    if let Some(time) = time {
        out.extend(date.map(|_| b'T'));
        let micros = time.fraction.micros;
        let digits = (0..6)
            .find(|&it| micros % 10_u32.pow(6 - it) == 0)
            .unwrap_or(6) as u8;
        text::put_time(
            &mut out,
            Time {
                fraction: Fraction { micros, digits },
                ..time
            },
        );
    }
    out.push(b'Z');
    out
}
