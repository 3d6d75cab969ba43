//! A row condition's tests, compiled for one version of a table.

use std::borrow::Cow;
use std::cmp::Ordering;

use binlog::DecodeError;
use binlog::charset::Charset;
use binlog::rows::Cell;
use binlog::value::temporal::Date;
use binlog::value::{ColumnCodec, Value};
use jiff::tz::TimeZone;

use super::collation::{Collation, PatternPart};
use super::constant::{self, ExactNumber};
use super::key_ranges::{IndexColumn, KeyRanges, integer_key, text_key};
use crate::change::text::charset;
use crate::schema::table::{ColumnSchema, TypeKind};
use crate::sql::condition::{ColumnTest, Literal, Operator, TestKind};

/// A double holds any integer of this many digits.
const EXACT_DIGITS_MAX: usize = 15;

/// A test of one cell.
#[derive(Debug)]
pub(super) struct Predicate {
    /// The column's index.
    pub column: usize,
    codec: ColumnCodec,
    kind: PredicateKind,
}

#[derive(Debug)]
enum PredicateKind {
    IsNull,
    /// A comparison with NULL.
    Unknown,
    Compare(Operator, Comparand),
    Like(TextColumn, Vec<PatternPart>),
}

/// A constant in a form that compares with the column's values.
#[derive(Debug)]
enum Comparand {
    /// Also a date or time, as a number that sorts like it.
    Integer(i128),
    /// Stored decimals sort like their bytes.
    Decimal(Vec<u8>),
    /// The constant is beyond the column's range.
    Always(Ordering),
    Double(f64),
    Text(TextColumn, Vec<u32>),
}

/// How a column's cells compare as strings.
#[derive(Debug)]
struct TextColumn {
    collation: Collation,
    /// Of an ENUM, by index.
    labels: Option<Vec<Vec<u8>>>,
    /// Of a BINARY, whose trailing zeros are not logged.
    padded_len: usize,
}

impl Predicate {
    /// The error says why the server's verdict cannot be reproduced, and what to write instead.
    pub(super) fn new(
        test: &ColumnTest,
        (index, column): (usize, &ColumnSchema),
        codec: ColumnCodec,
        zone: &TimeZone,
    ) -> Result<Self, String> {
        let is_date = matches!(codec, ColumnCodec::Date | ColumnCodec::Datetime(_));
        let kind = match &test.kind {
            TestKind::Compare(_, Literal::Null) if matches!(codec, ColumnCodec::Time(_)) => {
                return Err(
                    "with NULL in a list, a server compares times as text; use IS NULL".into(),
                );
            }
            TestKind::Compare(operator, Literal::Null) if !operator.is_null_safe => {
                PredicateKind::Unknown
            }
            TestKind::IsNull | TestKind::Compare(_, Literal::Null)
                if is_date && !column.nullable =>
            {
                return Err("it is a NOT NULL date, which a server sometimes takes for NULL if it is zero; compare it with a date".into());
            }
            TestKind::IsNull | TestKind::Compare(_, Literal::Null) => PredicateKind::IsNull,
            TestKind::Compare(operator, literal) => PredicateKind::Compare(
                *operator,
                Comparand::new(test, literal, column, codec, zone)?,
            ),
            TestKind::Like(pattern, escape) => {
                let text = TextColumn::new(test, column, codec)?;
                let pattern = text.collation.pattern(&text.encode(pattern)?, *escape);
                PredicateKind::Like(text, pattern)
            }
        };
        Ok(Self {
            column: index,
            codec,
            kind,
        })
    }

    /// `None` unless it holds only for some integers or times, or for one string.
    pub(super) fn key_ranges(&self) -> Option<KeyRanges> {
        let PredicateKind::Compare(operator, other) = &self.kind else {
            return None;
        };
        let open_ends = (
            operator.holds(Ordering::Less),
            operator.holds(Ordering::Greater),
        );
        let (collation, range) = match (other, open_ends) {
            (Comparand::Integer(number), (true, false)) => (None, i64::MIN..=integer_key(*number)),
            (Comparand::Integer(number), (false, true)) => (None, integer_key(*number)..=i64::MAX),
            (Comparand::Integer(number), (false, false)) => {
                (None, integer_key(*number)..=integer_key(*number))
            }
            (Comparand::Text(text, weights), (false, false)) if text.labels.is_none() => {
                let key = text_key(text.collation, weights.iter().copied());
                (Some(text.collation), key..=key)
            }
            _ => return None,
        };
        Some(KeyRanges {
            column: IndexColumn {
                column: self.column,
                codec: self.codec,
                collation,
            },
            ranges: vec![range],
        })
    }

    /// `cell` is NULL or a value. `None` is NULL.
    #[inline]
    pub(super) fn test(&self, cell: Cell<'_>) -> Result<Option<bool>, DecodeError> {
        Ok(match (&self.kind, cell) {
            (PredicateKind::Compare(operator, other), Cell::Bytes(bytes)) => {
                Some(operator.holds(other.ordering_of(self.codec, bytes)?))
            }
            (PredicateKind::Compare(operator, _), _) => operator.is_null_safe.then_some(false),
            (PredicateKind::Like(text, pattern), Cell::Bytes(bytes)) => {
                Some(text.collation.matches(&text.string(bytes), pattern))
            }
            (PredicateKind::IsNull, _) => Some(cell == Cell::Null),
            (PredicateKind::Like(..) | PredicateKind::Unknown, _) => None,
        })
    }
}

impl Comparand {
    fn new(
        test: &ColumnTest,
        literal: &Literal,
        column: &ColumnSchema,
        codec: ColumnCodec,
        zone: &TimeZone,
    ) -> Result<Self, String> {
        use ColumnCodec::*;
        let (text, is_quoted) = match literal {
            Literal::Number(text) => (&**text, false),
            Literal::Text(text) => (&**text, true),
            _ => ("", false),
        };
        let is_short = text.len() <= EXACT_DIGITS_MAX && !text.contains('.');
        let number = ExactNumber::parse(text).filter(|_| !is_quoted || (is_short && codec != Bit));
        let digits = text
            .split_once('.')
            .map_or(0, |it| it.1.trim_end_matches('0').len());
        let has_more_digits = match codec {
            Decimal { scale, .. } => digits > scale.into(),
            Datetime(it) | Timestamp(it) | Time(it) => digits > it.digits().into(),
            _ => false,
        };
        let (found, wanted) = match codec {
            _ if test.collation.is_some() => return Self::text(test, literal, column, codec),
            // Servers differ in whether they round such a constant.
            _ if has_more_digits => (
                None,
                "a constant that has no more digits after the point than it has",
            ),
            Int => (
                number.and_then(Self::integer::<i64>),
                "a whole number that a BIGINT holds",
            ),
            UInt | Bit => (
                number.and_then(Self::integer::<u64>),
                "a whole number that a BIGINT UNSIGNED holds",
            ),
            // A server adds a century to some other numbers.
            Year => (
                number
                    .filter(|it| it.whole.len() == 4)
                    .and_then(Self::integer::<u64>),
                "a year of four digits",
            ),
            Decimal { precision, scale } => (
                number
                    .filter(|_| !is_quoted)
                    .map(|it| Self::decimal(it, precision, scale)),
                "a number without quotes or an exponent",
            ),
            Float | Double if column.data_type.scale.is_some() => {
                return Err(
                    "a server compares a FLOAT(M,D) or DOUBLE(M,D) only approximately".into(),
                );
            }
            Float | Double => (
                text.parse()
                    .ok()
                    .filter(|it: &f64| !is_quoted && it.is_finite())
                    .map(Self::Double),
                "a number",
            ),
            Date | Datetime(_) => (
                constant::datetime(text).map(Self::datetime),
                "a date such as '2026-01-31' or '2026-01-31 08:00:00'",
            ),
            Timestamp(_) => (
                constant::datetime(text)
                    .and_then(|it| zone.to_ambiguous_timestamp(it).unambiguous().ok())
                    .map(|it| Self::Integer(it.as_microsecond().into())),
                "a time such as '2026-01-31 08:00:00' that occurs once in the subscription's time zone",
            ),
            Time(_) => (
                constant::duration(text).map(|it| Self::Integer(it.into())),
                "a time such as '08:00:00'",
            ),
            _ => return Self::text(test, literal, column, codec),
        };
        found.ok_or_else(|| format!("compare it with {wanted}"))
    }

    /// `T` is the BIGINT of the column's signedness.
    fn integer<T: TryFrom<i128>>(number: ExactNumber<'_>) -> Option<Self> {
        let magnitude: i128 = format!("0{}", number.whole).parse().ok()?;
        let whole = if number.is_negative {
            -magnitude
        } else {
            magnitude
        };
        (number.fraction.is_empty() && T::try_from(whole).is_ok()).then_some(Self::Integer(whole))
    }

    fn decimal(number: ExactNumber<'_>, precision: u8, scale: u8) -> Self {
        match number.stored(precision, scale) {
            Some(bytes) => Self::Decimal(bytes),
            None if number.is_negative => Self::Always(Ordering::Greater),
            None => Self::Always(Ordering::Less),
        }
    }

    fn datetime(time: jiff::civil::DateTime) -> Self {
        let (year, month, day) = (time.year() as u16, time.month() as u8, time.day() as u8);
        let micros = time
            .time()
            .duration_since(jiff::civil::Time::MIN)
            .as_micros() as i64;
        Self::Integer(constant::sort_key(Date { year, month, day }, micros).into())
    }

    fn text(
        test: &ColumnTest,
        literal: &Literal,
        column: &ColumnSchema,
        codec: ColumnCodec,
    ) -> Result<Self, String> {
        let text = TextColumn::new(test, column, codec)?;
        let bytes = match literal {
            Literal::Text(string) => text.encode(string)?,
            Literal::Bytes(bytes) if text.collation.charset == Charset::Binary => bytes.clone(),
            _ => return Err("compare it with a string in quotes".into()),
        };
        let weights = text.collation.weights(&bytes).collect();
        Ok(Self::Text(text, weights))
    }

    /// How the value compares with it.
    #[inline]
    fn ordering_of(&self, codec: ColumnCodec, bytes: &[u8]) -> Result<Ordering, DecodeError> {
        Ok(match self {
            Self::Integer(other) => integer_of(codec.decode(bytes)?).cmp(other),
            Self::Decimal(other) => bytes.cmp(other),
            Self::Always(ordering) => *ordering,
            Self::Double(other) => match codec.decode(bytes)? {
                Value::Float(number) => f64::from(number).partial_cmp(other),
                Value::Double(number) => number.partial_cmp(other),
                _ => None,
            }
            .ok_or(DecodeError::Invalid("a FLOAT or DOUBLE is not a number"))?,
            Self::Text(text, weights) => text.collation.compare(&text.string(bytes), weights),
        })
    }
}

#[inline]
pub(super) fn integer_of(value: Value<'_>) -> i128 {
    match value {
        Value::Int(number) => number.into(),
        Value::UInt(number) | Value::Bit(number) => number.into(),
        Value::Year(year) => year.into(),
        Value::Date(date) => constant::sort_key(date, 0).into(),
        Value::Datetime(date, time) => constant::sort_key(date, constant::micros_of(time)).into(),
        Value::Time(time) => constant::micros_of(time).into(),
        Value::Timestamp(time) if time.seconds > 0 => {
            i128::from(time.seconds) * 1_000_000 + i128::from(time.fraction.micros)
        }
        // The zero TIMESTAMP.
        _ => i128::MIN,
    }
}

impl TextColumn {
    fn new(test: &ColumnTest, column: &ColumnSchema, codec: ColumnCodec) -> Result<Self, String> {
        let ty = &column.data_type;
        let (own, padded_len) = match codec {
            ColumnCodec::Text(_) | ColumnCodec::Enum | ColumnCodec::TextOrBytes => (ty.charset, 0),
            ColumnCodec::Bytes { padded_len } if constant::capacity(ty).is_some() => {
                (Some(Charset::Binary), padded_len.into())
            }
            _ if test.collation.is_some() || matches!(test.kind, TestKind::Like(..)) => {
                return Err("LIKE, BINARY and COLLATE need a string".into());
            }
            _ => return Err("only IS NULL can test this type".into()),
        };
        let remedy = format!(
            "write BINARY `{}` to compare its bytes, or add COLLATE",
            column.name
        );
        let name = match own {
            Some(Charset::Binary) => test.collation.as_deref().or(Some("binary")),
            _ => test.collation.as_deref().or(column.collation.as_deref()),
        };
        let name = name.ok_or_else(|| {
            format!("its collation is not known; run `binrelay schema reload`, or {remedy}")
        })?;
        let collation = Collation::named(name)
            .ok_or_else(|| format!("binrelay cannot compare in its collation, {name}; {remedy}"))?;
        if collation.charset != Charset::Binary && Some(collation.charset) != own {
            return Err(format!("{name} is not a collation of its character set"));
        }
        let labels = [""].into_iter().chain(ty.labels.iter().map(String::as_str));
        let labels = (ty.kind == TypeKind::Enum)
            .then(|| labels.map(|it| charset::encode(it, own?)).collect());
        let labels = labels.map(|it: Option<_>| {
            it.filter(|_| !ty.labels.is_empty())
                .ok_or("its members are not known")
        });
        Ok(Self {
            collation,
            labels: labels.transpose()?,
            padded_len,
        })
    }

    fn encode(&self, text: &str) -> Result<Vec<u8>, String> {
        let set = self.collation.charset;
        charset::encode(text, set)
            .ok_or_else(|| format!("{text:?} cannot be written in {}", set.name()))
    }

    #[inline]
    fn string<'a>(&'a self, cell: &'a [u8]) -> Cow<'a, [u8]> {
        if let Some(labels) = &self.labels {
            let index = binlog::value::little_endian(cell) as usize;
            return labels.get(index).map_or(&[][..], Vec::as_slice).into();
        }
        let mut bytes = Cow::Borrowed(cell);
        if cell.len() < self.padded_len {
            bytes.to_mut().resize(self.padded_len, 0);
        }
        bytes
    }
}
