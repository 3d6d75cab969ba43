//! Avro's binary encoding, and the Avro schema that Confluent's converter makes of a Connect schema.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value as Json, json};

use super::schema::{ConnectSchema, put_members};
use crate::change::text::{Output, Writer};

/// The bytes of a zigzag varint, and their number.
#[inline(always)]
fn varint(number: i64) -> ([u8; 10], usize) {
    let (mut rest, mut bytes, mut len) = (((number << 1) ^ (number >> 63)) as u64, [0; 10], 0);
    while rest >= 0x80 {
        (bytes[len], rest, len) = (rest as u8 | 0x80, rest >> 7, len + 1);
    }
    bytes[len] = rest as u8;
    (bytes, len + 1)
}

/// Appends an `int` or a `long`.
#[inline(always)]
pub(super) fn put_long(out: &mut impl Output, number: i64) {
    out.writing(
        #[inline(always)]
        |out| {
            let zigzag = ((number << 1) ^ (number >> 63)) as u64;
            if zigzag < 0x80 {
                return out.push(zigzag as u8);
            }
            if zigzag >> 56 != 0 {
                let (bytes, len) = varint(number);
                return out.put_first(&bytes, len);
            }
            // Spreads eight groups of seven bits over as many bytes.
            let halves = zigzag & 0x0fff_ffff | (zigzag >> 28) << 32;
            let quarters = halves & 0x0000_3fff_0000_3fff | (halves & 0x0fff_c000_0fff_c000) << 2;
            let groups = quarters & 0x007f_007f_007f_007f | (quarters & 0x3f80_3f80_3f80_3f80) << 1;
            let len = 8 - groups.leading_zeros() as usize / 8;
            let marks = 0x8080_8080_8080_8080 >> (72 - 8 * len);
            out.put_first(&(groups | marks).to_le_bytes(), len);
        },
    );
}

/// Appends `bytes` or a `string`.
#[inline(always)]
pub(super) fn put_bytes(out: &mut impl Output, bytes: &[u8]) {
    put_long(out, bytes.len() as i64);
    out.writing(|out| out.put(bytes));
}

/// The same for what `write` appends, which is fastest if that is about `guess` bytes.
#[inline(always)]
pub(super) fn put_written<T>(
    out: &mut Writer<'_>,
    guess: usize,
    write: impl FnOnce(&mut Writer<'_>) -> T,
) -> T {
    let start = out.len();
    put_long(out, guess as i64);
    let content = out.len();
    let outcome = write(out);
    let len = out.len() - content;
    if len != guess {
        out.with_vec(|out| replace_len(out, start..content, len));
    }
    outcome
}

#[inline(never)]
fn replace_len(out: &mut Vec<u8>, place: std::ops::Range<usize>, len: usize) {
    let (bytes, count) = varint(len as i64);
    match count == place.len() {
        true => out[place].copy_from_slice(&bytes[..count]),
        false => drop(out.splice(place, bytes[..count].iter().copied())),
    }
}

/// The bytes that select null and a value in the schema's union, if it is one. A default must be of
/// a union's first type.
pub(super) fn branches(schema: &ConnectSchema) -> Option<(u8, u8)> {
    schema.is_optional.then_some(if schema.default.is_some() {
        (2, 0)
    } else {
        (0, 2)
    })
}

/// Appends a payload that has no bytes and no floats.
pub(super) fn put_json(out: &mut Vec<u8>, schema: &ConnectSchema, payload: &Json) {
    match (branches(schema), payload) {
        (Some((null, _)), Json::Null) => return out.push(null),
        (Some((_, value)), _) => out.push(value),
        (None, _) => {}
    }
    match payload {
        Json::Null => {}
        Json::Bool(flag) => out.push((*flag).into()),
        Json::Number(number) => put_long(out, number.as_i64().unwrap_or(i64::MAX)),
        Json::String(text) => put_bytes(out, text.as_bytes()),
        Json::Array(items) => {
            if !items.is_empty() {
                put_long(out, items.len() as i64);
            }
            items
                .iter()
                .for_each(|it| put_json(out, &schema.fields[0].1, it));
            out.push(0);
        }
        Json::Object(_) => {
            (schema.fields.iter()).for_each(|(name, it)| put_json(out, it, &payload[name]))
        }
    }
}

/// A name as Debezium's `avro` adjustment mode changes it.
pub(super) fn name(text: &str) -> String {
    let is_valid = |it: &char| it.is_ascii_alphanumeric();
    let units = text
        .encode_utf16()
        .map(|unit| char::from_u32(unit.into()).filter(is_valid).unwrap_or('_'));
    let needs_prefix = text.chars().next().is_none_or(|it| it.is_ascii_digit());
    needs_prefix
        .then_some('_')
        .into_iter()
        .chain(units)
        .collect()
}

pub(super) fn schema_text(schema: &ConnectSchema) -> String {
    type_text(schema, "", &mut Vec::new())
}

/// Without the union of an optional type. `defined` has the records so far.
fn type_text(schema: &ConnectSchema, namespace: &str, defined: &mut Vec<String>) -> String {
    let full_name =
        (schema.name.as_ref()).map(|it| Vec::from_iter(it.split('.').map(name)).join("."));
    let kind = match schema.kind {
        "int16" | "int32" => "int",
        "int64" => "long",
        "struct" => "record",
        same => same,
    };
    let mut out = format!(r#"{{"type":"{kind}""#);
    if let (Some(full_name), "record") = (&full_name, kind) {
        let (own, short) = full_name.rsplit_once('.').unwrap_or(("", full_name));
        if defined.contains(full_name) {
            return Json::from(if own == namespace { short } else { full_name }).to_string();
        }
        defined.push(full_name.clone());
        let fields = Vec::from_iter(schema.fields.iter().map(|it| field_text(it, own, defined)));
        put_members(
            &mut out,
            [
                ("name", Some(Json::from(short).to_string())),
                (
                    "namespace",
                    (own != namespace).then(|| Json::from(own).to_string()),
                ),
                ("fields", Some(format!("[{}]", fields.join(",")))),
            ],
        );
    }
    let parameter =
        |name| (schema.parameters.iter().find(|it| it.0 == name)).map(|it| it.1.clone());
    let logical = match schema
        .name
        .as_deref()
        .and_then(|it| it.strip_prefix("org.apache.kafka.connect.data."))
    {
        Some("Decimal") => Some(r#""decimal""#),
        Some("Date") => Some(r#""date""#),
        Some("Time") => Some(r#""time-millis""#),
        Some("Timestamp") => Some(r#""timestamp-millis""#),
        _ => None,
    };
    put_members(
        &mut out,
        [
            (
                "items",
                (kind == "array").then(|| union_text(&schema.fields[0].1, namespace, defined)),
            ),
            ("scale", parameter("scale")),
            ("precision", parameter("connect.decimal.precision")),
            (
                "connect.doc",
                schema.doc.map(|it| Json::from(it).to_string()),
            ),
            ("connect.version", schema.version.map(|it| it.to_string())),
            (
                "connect.parameters",
                (!schema.parameters.is_empty()).then(|| schema.parameters_json()),
            ),
            (
                "connect.default",
                schema
                    .default
                    .as_ref()
                    .map(|it| default_of(schema, it).to_string()),
            ),
            (
                "connect.name",
                full_name.map(|it| Json::from(it).to_string()),
            ),
            (
                "connect.type",
                (schema.kind == "int16").then(|| r#""int16""#.into()),
            ),
            ("logicalType", logical.map(String::from)),
        ],
    );
    match out.contains(',') {
        true => out + "}",
        false => format!(r#""{kind}""#),
    }
}

/// The type, in a union with null if it is optional. See [`branches`].
fn union_text(schema: &ConnectSchema, namespace: &str, defined: &mut Vec<String>) -> String {
    let own = type_text(schema, namespace, defined);
    match (schema.is_optional, &schema.default) {
        (true, None) => format!(r#"["null",{own}]"#),
        (true, Some(_)) => format!(r#"[{own},"null"]"#),
        (false, _) => own,
    }
}

fn field_text(
    (field, schema): &(String, ConnectSchema),
    namespace: &str,
    defined: &mut Vec<String>,
) -> String {
    let kind = union_text(schema, namespace, defined);
    let default = schema.default.as_ref().or(match schema.is_optional {
        true => Some(&Json::Null),
        false => schema.avro_default.as_ref(),
    });
    let mut out = format!(r#"{{"name":"{}","type":{kind}"#, name(field));
    put_members(
        &mut out,
        [(
            "default",
            default.map(|it| default_of(schema, it).to_string()),
        )],
    );
    out + "}"
}

/// Avro writes bytes as the characters U+0000 to U+00FF, and Connect in base64.
fn default_of(schema: &ConnectSchema, value: &Json) -> Json {
    match (schema.kind, value) {
        ("bytes", Json::String(text)) => String::from_iter(
            STANDARD
                .decode(text)
                .unwrap_or_default()
                .into_iter()
                .map(char::from),
        )
        .into(),
        _ => value.clone(),
    }
}

/// The value that stands for a required field in records from before it was added.
pub(super) fn zero(schema: &ConnectSchema) -> Json {
    match schema.kind {
        _ if schema.is_optional => Json::Null,
        "boolean" => json!(false),
        // A decimal needs one byte.
        "bytes" if !schema.parameters.is_empty() => json!("AA=="),
        "bytes" | "string" => json!(""),
        "struct" => schema
            .fields
            .iter()
            .map(|(name, it)| (name.clone(), zero(it)))
            .collect(),
        _ => json!(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_long(bytes: &mut &[u8]) -> i64 {
        let len = 1 + bytes.iter().position(|it| *it < 0x80).unwrap();
        let groups = bytes.split_off(..len).unwrap().iter().rev();
        let zigzag = groups.fold(0_u64, |all, it| all << 7 | u64::from(it & 0x7f));
        (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)
    }

    #[test]
    fn numbers_and_lengths_read_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (number, len) = (random.i64(..) >> random.u32(..64), random.usize(..200));
            let mut out = Vec::new();
            put_long(&mut out, number);
            assert_eq!(out.len(), varint(number).1);
            out.writing(|out| {
                put_written(out, random.usize(..10_000) >> random.u32(..9), |it| {
                    it.put(&vec![7; len])
                })
            });
            let mut rest = &out[..];
            assert_eq!(
                [read_long(&mut rest), read_long(&mut rest)],
                [number, len as i64]
            );
            assert_eq!(rest, vec![7; len]);
        }
    }

    #[test]
    fn names_become_valid() {
        assert_eq!(
            ["a b", "1st", "é😀", "", "a_1"].map(name),
            ["a_b", "_1st", "___", "_", "a_1"]
        );
    }
}
