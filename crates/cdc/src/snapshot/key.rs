//! Keys of rows, and the conditions that select by them.
//!
//! Only the server orders keys, since only it knows the collations. The relay tests them for
//! equality of their stored values.

use std::io::Write;

use binlog::DecodeError;
use binlog::value::Value;
use jiff::tz::TimeZone;

use crate::change::text;
use crate::schema::baseline::quoted;
use crate::schema::table::{ColumnSchema, TypeKind};

/// An SQL literal for each column of a key. A stored value has exactly one.
pub type Key = Vec<String>;

/// Beyond this many members, an ENUM is compared as a number, which its index cannot serve.
const LISTED_MEMBERS_MAX: usize = 1024;

/// The literal for `value`, in a session whose time zone is UTC.
pub fn literal(value: Value<'_>) -> Result<String, DecodeError> {
    let mut out = Vec::new();
    let mut in_quotes = |put: &dyn Fn(&mut Vec<u8>)| {
        out.push(b'\'');
        put(&mut out);
        out.push(b'\'');
    };
    match value {
        Value::Int(number) => text::put_i64(&mut out, number),
        Value::UInt(number) | Value::Bit(number) | Value::Set(number) => {
            text::put_u64(&mut out, number);
        }
        Value::Year(number) | Value::Enum(number) => text::put_u64(&mut out, number.into()),
        Value::Float(number) => _ = write!(out, "{:e}", f64::from(number)),
        Value::Double(number) => _ = write!(out, "{number:e}"),
        Value::Decimal(number) => text::put_decimal(&mut out, &number),
        Value::Date(date) => in_quotes(&|out| text::put_date(out, date)),
        Value::Time(time) => in_quotes(&|out| text::put_time(out, time)),
        Value::Datetime(date, time) => {
            in_quotes(&|out| text::put_datetime(out, (date, time), b' '))
        }
        Value::Timestamp(instant) => {
            in_quotes(&|out| text::put_datetime(out, instant.in_zone(&TimeZone::UTC), b' '));
        }
        Value::Uuid(uuid) => in_quotes(&|out| text::put_uuid(out, &uuid)),
        Value::Inet4(address) => in_quotes(&|out| _ = write!(out, "{address}")),
        Value::Inet6(address) => in_quotes(&|out| text::put_inet6(out, address)),
        Value::Text(bytes, charset) => {
            return Ok(format!("_{} X'{}'", charset.name(), hex::encode(bytes)));
        }
        Value::Bytes(bytes, padding) => {
            let zeros = "00".repeat(padding.into());
            return Ok(format!("X'{}{zeros}'", hex::encode(bytes)));
        }
        Value::Json(_) => return Err(DecodeError::Invalid("a key has a JSON column")),
    }
    Ok(String::from_utf8_lossy(&out).into_owned())
}

/// The order of a unique index.
#[derive(Debug, Clone, Default)]
pub struct KeyOrder(Vec<KeyPart>);

#[derive(Debug, Clone)]
struct KeyPart {
    /// The quoted name.
    column: String,
    is_descending: bool,
    /// For an ENUM, its number of members.
    member_count: Option<usize>,
}

impl KeyOrder {
    pub fn push(&mut self, column: &ColumnSchema, is_descending: bool) {
        let (ty, count) = (&column.data_type, column.data_type.labels.len());
        self.0.push(KeyPart {
            column: quoted(&column.name),
            is_descending,
            member_count: (ty.kind == TypeKind::Enum && count <= LISTED_MEMBERS_MAX)
                .then_some(count),
        });
    }

    /// What follows ORDER BY.
    pub fn order_by(&self) -> String {
        let part = |it: &KeyPart| match it.is_descending {
            true => format!("{} DESC", it.column),
            false => it.column.clone(),
        };
        Vec::from_iter(self.0.iter().map(part)).join(",")
    }

    /// Selects the rows that follow `after`, up to and including `until`.
    pub fn range(&self, after: Option<&Key>, until: Option<&Key>) -> String {
        let lower = after.map(|key| self.beyond(key, true));
        let upper = until.map(|key| format!("{} OR {}", self.beyond(key, false), self.equal(key)));
        let bounds = [lower, upper].map(|it| it.unwrap_or_else(|| "TRUE".into()));
        format!("({})", bounds.join(") AND ("))
    }

    /// Selects the rows with these keys, and any that a collation takes for the same.
    pub fn any_of<'k>(&self, keys: impl IntoIterator<Item = &'k Key>) -> String {
        Vec::from_iter(keys.into_iter().map(|key| self.equal(key))).join(" OR ")
    }

    fn equal(&self, key: &[String]) -> String {
        let parts = self.0.iter().zip(key);
        Vec::from_iter(parts.map(|(part, value)| format!("{}={value}", part.column))).join(" AND ")
    }

    /// A row comparison, `(a,b)>(1,2)`, would scan the index from its start.
    fn beyond(&self, key: &Key, is_forwards: bool) -> String {
        let alternative = |(index, (part, value)): (usize, (&KeyPart, &String))| {
            let differs = part.compare(value, is_forwards != part.is_descending);
            match index {
                0 => differs,
                _ => format!("{} AND {differs}", self.equal(&key[..index])),
            }
        };
        Vec::from_iter(self.0.iter().zip(key).enumerate().map(alternative)).join(" OR ")
    }
}

impl KeyPart {
    fn compare(&self, value: &str, is_greater: bool) -> String {
        let column = &self.column;
        let Some((count, ordinal)) = self.member_count.zip(value.parse::<usize>().ok()) else {
            return format!("{column}{}{value}", if is_greater { '>' } else { '<' });
        };
        // The index of an ENUM serves only equality.
        let ordinals = match is_greater {
            true => ordinal + 1..count + 1,
            false => 0..ordinal,
        };
        match Vec::from_iter(ordinals.map(|it| it.to_string())).join(",") {
            list if list.is_empty() => "FALSE".into(),
            list => format!("{column} IN ({list})"),
        }
    }
}
