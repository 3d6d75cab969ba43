//! Dates and times, in the encodings of MySQL before and since 5.6.4 and of MariaDB 5.3.

use super::{POWERS_OF_TEN, big_endian, little_endian, sign_extended};

/// The most digits in a fraction of a second.
pub const FRACTION_DIGITS_MAX: u8 = 6;
const MICROS: u64 = 1_000_000;
/// The seconds in a day.
pub const DAY_SECONDS: i64 = 86_400;

/// A date. Any field may be zero, and the day need not exist in its month.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Date {
    /// 0 to 9999.
    pub year: u16,
    /// 0 to 12.
    pub month: u8,
    /// 0 to 31.
    pub day: u8,
}

/// A time of day or a duration.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Time {
    /// Only a TIME can be negative.
    pub negative: bool,
    /// Up to 838 in a TIME.
    pub hours: u16,
    /// 0 to 59.
    pub minute: u8,
    /// 0 to 59.
    pub second: u8,
    /// The fraction of a second.
    pub fraction: Fraction,
}

/// A fraction of a second.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fraction {
    /// Its value in microseconds.
    pub micros: u32,
    /// How many digits the column declares.
    pub digits: u8,
}

/// A TIMESTAMP. Zero stands for `0000-00-00 00:00:00`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timestamp {
    /// Seconds since 1970 in UTC.
    pub seconds: u32,
    /// The fraction of a second.
    pub fraction: Fraction,
}

/// An encoding of temporal values, with the number of fractional digits: at most
/// [`FRACTION_DIGITS_MAX`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TemporalEncoding {
    /// Before MySQL 5.6.4: decimal digits in a little-endian integer.
    Old,
    /// Since MySQL 5.6.4: big-endian bit fields.
    Current(u8),
    /// MariaDB 5.3: a big-endian count of the smallest unit.
    MariaDb53(u8),
}

impl TemporalEncoding {
    /// The number of digits in the fraction of a second.
    #[inline]
    pub fn digits(self) -> u8 {
        match self {
            Self::Old => 0,
            Self::Current(digits) | Self::MariaDb53(digits) => digits,
        }
    }

    /// The bytes that a TIME takes.
    pub fn time_len(self) -> u8 {
        match self {
            Self::MariaDb53(digits) => [3, 4, 4, 5, 5, 5, 6][usize::from(digits)],
            _ => 3 + self.digits().div_ceil(2),
        }
    }

    /// The bytes that a DATETIME takes.
    pub fn datetime_len(self) -> u8 {
        match self {
            Self::Old => 8,
            Self::Current(digits) => 5 + digits.div_ceil(2),
            Self::MariaDb53(digits) => [5, 6, 6, 7, 7, 7, 8][usize::from(digits)],
        }
    }

    /// The bytes that a TIMESTAMP takes.
    pub fn timestamp_len(self) -> u8 {
        4 + self.digits().div_ceil(2)
    }

    /// Decodes a TIME.
    #[inline]
    pub fn time(self, bytes: &[u8]) -> Time {
        let (negative, time) = match self {
            Self::Old => {
                let digits = sign_extended(bytes);
                (digits < 0, Time::from_digits(digits.unsigned_abs()))
            }
            Self::Current(_) => {
                let signed = big_endian(bytes) as i64 - (1 << (self.time_len() * 8 - 1));
                let (fields, fraction) = self.split(signed.unsigned_abs());
                (signed < 0, Time::from_fields(fields, fraction))
            }
            Self::MariaDb53(digits) => {
                let zero = 839 * 3600 * i64::from(POWERS_OF_TEN[usize::from(digits)]);
                let signed = big_endian(bytes) as i64 - zero;
                let (seconds, fraction) = self.split(signed.unsigned_abs());
                (signed < 0, Time::from_seconds(seconds, fraction))
            }
        };
        Time { negative, ..time }
    }

    /// Decodes a DATETIME.
    #[inline(always)]
    pub fn datetime(self, bytes: &[u8]) -> (Date, Time) {
        match self {
            Self::Old => {
                let digits = little_endian(bytes);
                let date = Date {
                    year: (digits / 10_000_000_000) as u16,
                    month: (digits / 100_000_000 % 100) as u8,
                    day: (digits / 1_000_000 % 100) as u8,
                };
                (date, Time::from_digits(digits % 1_000_000))
            }
            Self::Current(_) => {
                let (fields, fraction) = self.split(big_endian(bytes));
                datetime_from_fields(fields & !(1 << 39), fraction)
            }
            Self::MariaDb53(_) => {
                let (seconds, fraction) = self.split(big_endian(bytes));
                let time = Time::from_seconds(seconds % DAY_SECONDS as u64, fraction);
                (Date::from_fields(seconds / DAY_SECONDS as u64), time)
            }
        }
    }

    /// Decodes a TIMESTAMP.
    #[inline]
    pub fn timestamp(self, bytes: &[u8]) -> Timestamp {
        let (seconds, fraction) = match self {
            Self::Old => (little_endian(bytes), Fraction::default()),
            Self::Current(_) => self.split(big_endian(bytes)),
            Self::MariaDb53(_) => {
                let (seconds, units) = bytes.split_at(bytes.len().min(4));
                (big_endian(seconds), self.split(big_endian(units)).1)
            }
        };
        Timestamp {
            seconds: seconds as u32,
            fraction,
        }
    }

    /// Splits the fraction of a second off the low end.
    #[inline(always)]
    fn split(self, stored: u64) -> (u64, Fraction) {
        let digits = self.digits();
        let (whole, units, unit_digits) = match self {
            Self::MariaDb53(_) => {
                let second = u64::from(POWERS_OF_TEN[usize::from(digits)]);
                (stored / second, stored % second, digits)
            }
            _ => {
                let len = digits.div_ceil(2);
                (
                    stored >> (len * 8),
                    stored & ((1 << (len * 8)) - 1),
                    len * 2,
                )
            }
        };
        let micros = units as u32 * POWERS_OF_TEN[usize::from(FRACTION_DIGITS_MAX - unit_digits)];
        (whole, Fraction { micros, digits })
    }
}

#[inline]
fn datetime_from_fields(fields: u64, fraction: Fraction) -> (Date, Time) {
    let time = Time::from_fields(fields & 0x1_ffff, fraction);
    (Date::from_fields(fields >> 17), time)
}

fn split_packed(packed: i64) -> (u64, Fraction) {
    let fraction = Fraction {
        micros: packed.unsigned_abs() as u32 & 0xff_ffff,
        digits: FRACTION_DIGITS_MAX,
    };
    (packed.unsigned_abs() >> 24, fraction)
}

/// Decodes a date or datetime inside a JSON document.
pub fn unpack_datetime(packed: i64) -> (Date, Time) {
    let (fields, fraction) = split_packed(packed);
    datetime_from_fields(fields, fraction)
}

/// Decodes a time inside a JSON document.
pub fn unpack_time(packed: i64) -> Time {
    let (fields, fraction) = split_packed(packed);
    Time {
        negative: packed < 0,
        ..Time::from_fields(fields, fraction)
    }
}

impl Date {
    #[inline]
    pub(super) fn decode(bytes: &[u8]) -> Self {
        let fields = little_endian(bytes);
        Self {
            year: (fields >> 9) as u16,
            month: (fields >> 5 & 15) as u8,
            day: (fields & 31) as u8,
        }
    }

    #[inline]
    fn from_fields(fields: u64) -> Self {
        let months = fields >> 5;
        Self {
            year: (months / 13) as u16,
            month: (months % 13) as u8,
            day: (fields & 31) as u8,
        }
    }

    /// Days since 1970, unless the calendar has no such date.
    #[inline]
    pub fn epoch_day(self) -> Option<i64> {
        if !(1..=12).contains(&self.month) || !(1..=28).contains(&self.day) || self.year > 9999 {
            jiff::civil::Date::new(self.year as i16, self.month as i8, self.day as i8).ok()?;
        }
        // Counts from March of the year -400, so that a leap day comes last. This is several times
        // as fast as jiff's difference of two dates.
        let year = u32::from(self.year) + 400 - u32::from(self.month <= 2);
        let days_before_month = (153 * ((u32::from(self.month) + 9) % 12) + 2) / 5;
        let days = year * 365 + year / 4 - year / 100 + year / 400 + days_before_month;
        Some(i64::from(days + u32::from(self.day)) - 865_566)
    }
}

impl Time {
    fn from_digits(digits: u64) -> Self {
        Self {
            hours: (digits / 10_000) as u16,
            minute: (digits / 100 % 100) as u8,
            second: (digits % 100) as u8,
            ..Self::default()
        }
    }

    #[inline]
    fn from_fields(fields: u64, fraction: Fraction) -> Self {
        Self {
            negative: false,
            hours: (fields >> 12 & 0x3ff) as u16,
            minute: (fields >> 6 & 63) as u8,
            second: (fields & 63) as u8,
            fraction,
        }
    }

    fn from_seconds(seconds: u64, fraction: Fraction) -> Self {
        Self {
            negative: false,
            hours: (seconds / 3600) as u16,
            minute: (seconds / 60 % 60) as u8,
            second: (seconds % 60) as u8,
            fraction,
        }
    }

    /// The signed length in microseconds.
    #[inline]
    pub fn total_micros(self) -> i64 {
        let minutes = u64::from(self.hours) * 60 + u64::from(self.minute);
        let seconds = minutes * 60 + u64::from(self.second);
        let micros = (seconds * MICROS + u64::from(self.fraction.micros)) as i64;
        if self.negative { -micros } else { micros }
    }
}

impl Timestamp {
    /// The local date and time in `zone`.
    #[inline]
    pub fn in_zone(self, zone: &jiff::tz::TimeZone) -> (Date, Time) {
        let mut time = Time {
            fraction: self.fraction,
            ..Time::default()
        };
        let instant = jiff::Timestamp::from_second(self.seconds.into());
        let (Ok(instant), false) = (instant, self.is_zero()) else {
            return (Date::default(), time);
        };
        let civil = zone.to_datetime(instant);
        time.hours = civil.hour() as u16;
        time.minute = civil.minute() as u8;
        time.second = civil.second() as u8;
        let date = Date {
            year: civil.year() as u16,
            month: civil.month() as u8,
            day: civil.day() as u8,
        };
        (date, time)
    }

    /// Whether it is `0000-00-00 00:00:00`.
    #[inline]
    pub fn is_zero(self) -> bool {
        self.seconds == 0 && self.fraction.micros == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn epoch_days_agree_with_jiff() {
        let years = (0..=9999).filter(|it| it % 100 < 5 || (1960..2040).contains(it));
        for year in years.chain([10_000, u16::MAX / 4]) {
            for (month, day) in
                (0..=13).flat_map(|it| [0, 1, 28, 29, 30, 31, 32].map(|day| (it, day)))
            {
                let date = jiff::civil::Date::new(year as i16, month as i8, day as i8).ok();
                let since = date.map(|it| it.duration_since(jiff::civil::date(1970, 1, 1)));
                let expected = since.map(|it| it.as_secs() / 86_400);
                assert_eq!(Date { year, month, day }.epoch_day(), expected, "{date:?}");
            }
        }
    }
}
