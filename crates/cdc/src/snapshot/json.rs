//! Converts a JSON column from its text to MySQL's binary form.
//!
//! The text does not tell a DATETIME from a string, a DECIMAL from a double, or in MySQL 5.7 a double
//! from an integer. Where the two would be spelled differently in some format, the caller is asked for
//! the type.

use std::collections::BTreeMap;
use std::fmt::Write;

use base64::Engine;
use binlog::value::json::tag;
use serde_json::value::RawValue;

use super::cell;

/// The server refuses deeper documents.
const DEPTH_MAX: usize = 1000;

// The column types of opaque values.
const TIME: u8 = 11;
const DATETIME: u8 = 12;
const DECIMAL: u8 = 246;

/// Appends the binary document. `type_at` gives JSON_TYPE at a path, if that is known.
pub(crate) fn put_document<'t>(
    out: &mut Vec<u8>,
    text: &[u8],
    marks_whole_doubles: bool,
    type_at: &mut dyn FnMut(&str) -> Option<&'t [u8]>,
) -> Option<()> {
    let mut converter = Converter {
        path: "$".into(),
        marks_whole_doubles,
        type_at,
    };
    let (tag, bytes) = converter.value(serde_json::from_slice(text).ok()?, 0)?;
    out.push(tag);
    out.extend_from_slice(&bytes);
    Some(())
}

/// A value's tag and bytes.
type Encoded = (u8, Vec<u8>);

struct Converter<'c, 't> {
    /// Of the current value.
    path: String,
    /// Whether the server prints the double 1 as `1.0`.
    marks_whole_doubles: bool,
    type_at: &'c mut dyn FnMut(&str) -> Option<&'t [u8]>,
}

impl Converter<'_, '_> {
    fn value(&mut self, raw: &RawValue, depth: usize) -> Option<Encoded> {
        let (text, parent_len) = (raw.get(), self.path.len());
        let mut member = |leg: std::fmt::Arguments<'_>, raw| {
            self.path.truncate(parent_len);
            _ = self.path.write_fmt(leg);
            (depth < DEPTH_MAX).then(|| self.value(raw, depth + 1))?
        };
        match text.as_bytes().first()? {
            b'{' => {
                let members: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
                let mut members = Vec::from_iter(members);
                members.sort_by_key(|(key, _)| key.len());
                let values = members.iter().map(|(key, raw)| {
                    member(format_args!(".{}", serde_json::to_string(key).ok()?), raw)
                });
                let values: Vec<_> = values.collect::<Option<_>>()?;
                let keys = Vec::from_iter(members.iter().map(|(key, _)| key.as_str()));
                container(tag::SMALL_OBJECT, &keys, &values)
            }
            b'[' => {
                let members: Vec<&RawValue> = serde_json::from_str(text).ok()?;
                let values = (members.into_iter().enumerate())
                    .map(|(index, raw)| member(format_args!("[{index}]"), raw));
                container(tag::SMALL_ARRAY, &[], &values.collect::<Option<Vec<_>>>()?)
            }
            b'"' => Some(self.string(&serde_json::from_str::<String>(text).ok()?)),
            b'n' => Some((tag::LITERAL, vec![0])),
            b't' => Some((tag::LITERAL, vec![1])),
            b'f' => Some((tag::LITERAL, vec![2])),
            _ => self.number(text),
        }
    }

    fn string(&mut self, text: &str) -> Encoded {
        let opaque = base64_value(text).or_else(|| self.temporal(text.as_bytes()));
        opaque.unwrap_or_else(|| (tag::STRING, counted(Vec::new(), text.as_bytes())))
    }

    fn temporal(&mut self, text: &[u8]) -> Option<Encoded> {
        // The server prints all six digits of a fraction.
        if text.len() > 26 || cell::split_point(text).1.len() != 6 {
            return None;
        }
        let (is_negative, unsigned) = cell::split_sign(text);
        let (column_type, (fields, micros)) = match cell::datetime(text) {
            Some(fields) => (DATETIME, fields),
            None => (TIME, cell::time(unsigned)?),
        };
        (self.type_at)(&self.path).filter(|it| *it != b"STRING")?;
        let packed = (fields << 24 | micros) as i64;
        let packed = if is_negative { -packed } else { packed };
        Some(opaque(column_type, &packed.to_le_bytes()))
    }

    fn number(&mut self, text: &str) -> Option<Encoded> {
        let is_whole = !text.contains(['.', 'e', 'E']);
        if is_whole && !self.marks_whole_doubles && (self.type_at)(&self.path) == Some(b"DOUBLE") {
            return Some((tag::DOUBLE, text.parse::<f64>().ok()?.to_le_bytes().into()));
        }
        if let Ok(number) = text.parse::<i64>() {
            let (tag, len) = match (i16::try_from(number), i32::try_from(number)) {
                (Ok(_), _) => (tag::I16, 2),
                (_, Ok(_)) => (tag::I32, 4),
                _ => (tag::I64, 8),
            };
            return Some((tag, number.to_le_bytes()[..len].into()));
        }
        if let Ok(number) = text.parse::<u64>() {
            return Some((tag::U64, number.to_le_bytes().into()));
        }
        let number: f64 = text.parse().ok()?;
        let is_printed_as_double = || {
            let shortest = number.to_string();
            text == shortest && number.fract() != 0.0
                || self.marks_whole_doubles && text.strip_suffix(".0") == Some(&shortest)
        };
        // Formats print a double in this range as they would the DECIMAL.
        let is_spelled_alike = number == 0.0 || (1e-3..1e7).contains(&number.abs());
        let is_decimal = !text.contains(['e', 'E'])
            && (!is_printed_as_double()
                || !is_spelled_alike && (self.type_at)(&self.path) == Some(b"DECIMAL"));
        if !is_decimal {
            return Some((tag::DOUBLE, number.to_le_bytes().into()));
        }
        let (whole, fraction) = cell::split_point(cell::split_sign(text.as_bytes()).1);
        let precision = u8::try_from(whole.len() + fraction.len()).ok()?;
        let mut bytes = vec![precision, fraction.len() as u8];
        cell::put_decimal(&mut bytes, precision, fraction.len() as u8, text.as_bytes())?;
        Some(opaque(DECIMAL, &bytes))
    }
}

/// Reads a binary string, which the server prints as `base64:type15:yv4=`.
fn base64_value(text: &str) -> Option<Encoded> {
    const STRING_TYPES: [u8; 9] = [13, 15, 16, 249, 250, 251, 252, 253, 254];
    let (column_type, encoded) = text.strip_prefix("base64:type")?.split_once(':')?;
    let column_type = (column_type.parse().ok()).filter(|it| STRING_TYPES.contains(it))?;
    let engine = base64::engine::general_purpose::STANDARD;
    let bytes = engine.decode(encoded.replace('\n', "")).ok()?;
    Some(opaque(column_type, &bytes))
}

fn opaque(column_type: u8, bytes: &[u8]) -> Encoded {
    (tag::OPAQUE, counted(vec![column_type], bytes))
}

fn counted(mut out: Vec<u8>, bytes: &[u8]) -> Vec<u8> {
    binlog::value::json::put_counted(&mut out, bytes);
    out
}

/// Takes the small form if that fits, as the server does. The large form has the next tag.
fn container(small_tag: u8, keys: &[&str], values: &[Encoded]) -> Option<Encoded> {
    let write = |width: usize| {
        let is_inline =
            |tag| matches!(tag, tag::LITERAL | tag::I16) || (width == 4 && tag == tag::I32);
        let outside = || values.iter().filter(|(tag, _)| !is_inline(*tag));
        let mut offset = 2 * width + keys.len() * (width + 2) + values.len() * (width + 1);
        let size = offset
            + keys.iter().map(|it| it.len()).sum::<usize>()
            + outside().map(|(_, bytes)| bytes.len()).sum::<usize>();
        let mut out = (size < 1 << (8 * width)).then(|| Vec::with_capacity(size))?;
        let put = |out: &mut Vec<u8>, number: usize| {
            out.extend_from_slice(&number.to_le_bytes()[..width]);
        };
        put(&mut out, values.len());
        put(&mut out, size);
        for key in keys {
            put(&mut out, offset);
            out.extend_from_slice(&u16::try_from(key.len()).ok()?.to_le_bytes());
            offset += key.len();
        }
        for (tag, bytes) in values {
            out.push(*tag);
            if is_inline(*tag) {
                put(&mut out, binlog::value::sign_extended(bytes) as usize);
            } else {
                put(&mut out, offset);
                offset += bytes.len();
            }
        }
        out.extend(keys.iter().flat_map(|it| it.bytes()));
        outside().for_each(|(_, bytes)| out.extend_from_slice(bytes));
        Some((small_tag + u8::from(width == 4), out))
    };
    write(2).or_else(|| write(4))
}
