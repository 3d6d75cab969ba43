//! Gives a value the same bytes whether the sink is about to write it or the target returns it.

use std::borrow::Cow;

use crate::sql::settings::SqlDialect;
use crate::sql::table::TargetColumn;
use crate::sql::text::{Operand, Param, SqlPart};
use crate::sql::value::ValueEncoding;
use crate::verify::value::{hash, hash_json};

/// How the values of one target column are compared.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ValueForm {
    Bytes,
    /// The column drops or adds this byte at the end.
    Padded(u8),
    /// With the column's decimal places, unless it keeps any.
    Number(Option<usize>),
    Float,
    Double,
    Date,
    /// With the digits of a second's fraction, and whether the server rounds the others.
    Datetime(usize, bool),
    Duration(usize, bool),
    Json,
}

impl ValueForm {
    /// Also returns the expression that selects the column, whose quoted name is `name`.
    pub(super) fn of(
        (flavor, rounds): (SqlDialect, bool),
        (column, name): (&TargetColumn, &str),
        encoding: ValueEncoding,
    ) -> (Self, String) {
        let sizes = column
            .full_type
            .split(['(', ')'])
            .nth(1)
            .unwrap_or_default();
        let last_size = sizes.rsplit(',').next().and_then(|it| it.parse().ok());
        let digits = last_size.unwrap_or(if flavor == SqlDialect::MySql { 0 } else { 6 });
        let (form, template) = match (&*column.kind, encoding, flavor) {
            (_, ValueEncoding::Hex, _) => (Self::Bytes, "LOWER(HEX({}))"),
            (_, ValueEncoding::Ordinal, _) | ("bit" | "year", _, SqlDialect::MySql) => {
                (Self::Number(Some(0)), "CAST({} AS UNSIGNED)")
            }
            ("boolean", ..) => (Self::Number(Some(0)), "{}::int"),
            ("tinyint" | "smallint" | "mediumint" | "int" | "integer" | "bigint", ..) => {
                (Self::Number(Some(0)), "{}")
            }
            ("decimal" | "numeric", ..) => (Self::Number(last_size), "{}"),
            // MySQL prints a FLOAT with only six digits.
            ("float", ..) => (Self::Float, "{}+0e0"),
            ("double", ..) => (Self::Double, "{}+0e0"),
            ("real", ..) => (Self::Float, "{}"),
            ("double precision", ..) => (Self::Double, "{}"),
            ("date", ..) => (Self::Date, "{}"),
            (kind, ..) if kind == "datetime" || kind.starts_with("timestamp") => {
                (Self::Datetime(digits, rounds), "{}")
            }
            ("time" | "time without time zone" | "interval", ..) => {
                (Self::Duration(digits, rounds), "{}")
            }
            ("json" | "jsonb", ..) => (Self::Json, "{}"),
            ("char" | "bpchar" | "character", ..) => (Self::Padded(b' '), "{}"),
            ("binary", ..) => (Self::Padded(0), "{}"),
            ("inet", _, SqlDialect::Postgres) => (Self::Bytes, "abbrev({})"),
            _ => (Self::Bytes, "{}"),
        };
        let selected = template.replace("{}", name);
        (
            form,
            if flavor == SqlDialect::MySql {
                selected
            } else {
                format!("({selected})::text")
            },
        )
    }

    pub(super) fn hash(self, canonical: &[u8]) -> u64 {
        match self {
            Self::Json => hash_json(canonical),
            _ => hash(canonical),
        }
    }

    /// Text that it cannot read stays as it is.
    pub(super) fn canonical(self, bytes: &[u8]) -> Cow<'_, [u8]> {
        let converted = |convert: &dyn Fn(&str) -> Option<String>| {
            (str::from_utf8(bytes).ok().and_then(convert))
                .map_or(bytes.into(), |it| it.into_bytes().into())
        };
        match self {
            Self::Bytes | Self::Json => bytes.into(),
            Self::Padded(pad) => bytes[..bytes
                .iter()
                .rposition(|it| *it != pad)
                .map_or(0, |it| it + 1)]
                .into(),
            Self::Number(_)
                if bytes.first() != Some(&b'0') && bytes.iter().all(u8::is_ascii_digit) =>
            {
                bytes.into()
            }
            Self::Number(scale) => converted(&|text| decimal(text, scale, true)),
            // Adding zero removes the sign of a zero.
            Self::Float => {
                converted(&|text| Some((text.parse::<f64>().ok()? as f32 + 0.0).to_string()))
            }
            Self::Double => converted(&|text| Some((text.parse::<f64>().ok()? + 0.0).to_string())),
            Self::Date => bytes.get(..10).unwrap_or(bytes).into(),
            Self::Datetime(digits, rounds) => converted(&|text| datetime(text, digits, rounds)),
            Self::Duration(digits, rounds) => {
                converted(&|text| decimal(&seconds(text)?, Some(digits), rounds))
            }
        }
    }
}

/// The text that the target gets. The outer `None` is for a value that is not known.
pub(super) fn text_of(operand: &Operand) -> Option<Option<Cow<'_, [u8]>>> {
    let param = match operand {
        Operand::Absent | Operand::Edited(_) => return None,
        Operand::Plain(param) | Operand::InvalidEnum(param) => param,
        Operand::Built(parts) => match &parts[..] {
            // Text that is not valid UTF-8.
            [_, SqlPart::Param(Param::Bytes(hex)), _] => {
                return Some(Some(hex::decode(hex).ok()?.into()));
            }
            // A document, before the values whose types are patched.
            [_, SqlPart::Param(text), ..] => text,
            _ => return None,
        },
    };
    let text = match param {
        Param::Null => return Some(None),
        Param::Bytes(bytes) => return Some(Some(bytes.into())),
        Param::Shared(bytes) => return Some(Some(bytes[..].into())),
        Param::Int(number) => number.to_string(),
        Param::UInt(number) => number.to_string(),
        Param::Double(bits) => f64::from_bits(*bits).to_string(),
        Param::Time(micros) => {
            let (sign, size) = (if *micros < 0 { "-" } else { "" }, micros.unsigned_abs());
            format!("{sign}0:0:{}.{:06}", size / 1_000_000, size % 1_000_000)
        }
    };
    Some(Some(text.into_bytes().into()))
}

/// With at most `scale` decimal places, and no zeros at either end.
fn decimal(text: &str, scale: Option<usize>, rounds: bool) -> Option<String> {
    let (sign, size) = text.strip_prefix('-').map_or(("", text), |it| ("-", it));
    let (whole, fraction) = size.split_once('.').unwrap_or((size, ""));
    let (kept, cut) = fraction
        .split_at_checked(scale.unwrap_or(usize::MAX))
        .unwrap_or((fraction, ""));
    let number = num_bigint::BigUint::parse_bytes([whole, kept].concat().as_bytes(), 10)?;
    let digits = format!(
        "{:0>1$}",
        number + u8::from(rounds && cut >= "5"),
        kept.len() + 1
    );
    let (whole, fraction) = digits.split_at(digits.len() - kept.len());
    Some(match (whole, fraction.trim_end_matches('0')) {
        ("0", "") => "0".into(),
        (_, "") => format!("{sign}{whole}"),
        (_, fraction) => format!("{sign}{whole}.{fraction}"),
    })
}

/// `hours:minutes:seconds` as a number of seconds.
fn seconds(text: &str) -> Option<String> {
    let (sign, size) = text.strip_prefix('-').map_or(("", text), |it| ("-", it));
    let (clock, fraction) = size.split_once('.').unwrap_or((size, "0"));
    let add = |sum: u64, part: &str| sum.checked_mul(60)?.checked_add(part.parse().ok()?);
    Some(format!(
        "{sign}{}.{fraction}",
        clock.split(':').try_fold(0, add)?
    ))
}

/// Sessions are in UTC, so an offset is always zero.
fn datetime(text: &str, digits: usize, rounds: bool) -> Option<String> {
    let text = text.strip_suffix("+00").unwrap_or(text);
    let (clock, fraction) = text.split_once('.').unwrap_or((text, ""));
    let clock = if clock.len() == 10 {
        format!("{clock} 00:00:00")
    } else {
        clock.to_owned()
    };
    match decimal(&format!("0.{fraction}"), Some(digits), rounds)?.split_at(1) {
        ("0", fraction) => Some(clock + fraction),
        _ => {
            let next = clock
                .parse::<jiff::civil::DateTime>()
                .ok()?
                .checked_add(jiff::SignedDuration::from_secs(1));
            Some(next.ok()?.strftime("%F %T").to_string())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ValueForm::*;

    #[test]
    fn a_value_equals_what_the_target_makes_of_it_and_nothing_else() {
        for (form, written, returned, other) in [
            (Number(Some(2)), "-9.995", "-10.00", "10.00"),
            (Number(Some(0)), "7", "0007", "70"),
            (Number(None), "0.50", "0.5", "0.05"),
            (Number(Some(1)), "-0.04", "0.0", "0.1"),
            (Float, "0.1", "0.10000000149011612", "0.1000001"),
            (
                Datetime(0, true),
                "2024-12-31 23:59:59.5",
                "2025-01-01 00:00:00",
                "2024-12-31 23:59:59",
            ),
            (
                Datetime(0, false),
                "2024-12-31 23:59:59.5",
                "2024-12-31 23:59:59",
                "2025-01-01 00:00:00",
            ),
            (
                Datetime(6, true),
                "2024-01-02 03:04:05.600",
                "2024-01-02 03:04:05.6+00",
                "2024-01-02 03:04:05.06",
            ),
            (
                Duration(6, true),
                "-0:0:3020399.500000",
                "-838:59:59.5",
                "838:59:59.5",
            ),
            (Padded(b' '), "a ", "a", "A"),
            (Bytes, "a", "a", "a "),
        ] {
            let [written, returned, other] =
                [written, returned, other].map(|it| form.canonical(it.as_bytes()));
            assert!(
                written == returned && written != other,
                "{form:?}: {written:?}, {returned:?}"
            );
        }
    }
}
