//! Rows as they are compared: a key, and a hash of each column's value. No I/O.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use serde_json::value::RawValue;

/// The hash of a value that a partial row image has not shown. It matches any other.
pub(crate) const UNKNOWN: u64 = 0;
pub(crate) const NULL: u64 = 1;
/// The hash of a value that the target cannot store.
pub(crate) const REFUSED: u64 = 2;
/// Deeper JSON is compared as text.
const JSON_DEPTH_MAX: usize = 128;

/// One row of either side.
#[derive(Default)]
pub(crate) struct ComparedRow {
    /// Text that can be shown. Empty for a table without a key.
    pub key: Vec<u8>,
    /// For each column of the target.
    pub cells: Vec<u64>,
}

pub(crate) fn hash(bytes: &[u8]) -> u64 {
    FixedState::default().hash_one(bytes).max(REFUSED + 1)
}

/// The same for documents that differ only in spacing, the order of keys and the spelling of values.
pub(crate) fn hash_json(text: &[u8]) -> u64 {
    match serde_json::from_slice(text) {
        Ok(document) => hash_json_value(document, JSON_DEPTH_MAX),
        Err(_) => hash(text),
    }
}

fn hash_json_value(value: &RawValue, depth: usize) -> u64 {
    let (text, state) = (value.get(), FixedState::default());
    let inner = |value| hash_json_value(value, depth - 1);
    let hashed = match text.as_bytes().first() {
        Some(b'{') if depth > 0 => (serde_json::from_str::<BTreeMap<String, &RawValue>>(text).ok())
            .map(|it| {
                state.hash_one((
                    '{',
                    Vec::from_iter(it.iter().map(|(key, value)| (key, inner(value)))),
                ))
            }),
        Some(b'[') if depth > 0 => (serde_json::from_str::<Vec<&RawValue>>(text).ok())
            .map(|it| state.hash_one(('[', Vec::from_iter(it.into_iter().map(inner))))),
        Some(b'"') => serde_json::from_str::<String>(text)
            .ok()
            .map(|it| state.hash_one(('"', it))),
        _ => match (text.parse::<i128>(), text.parse::<f64>()) {
            (Ok(whole), _) if whole.unsigned_abs() <= u64::MAX.into() => {
                Some(state.hash_one(whole))
            }
            (_, Ok(number)) if number.fract() == 0.0 && number.abs() < 2e19 => {
                Some(state.hash_one(number as i128))
            }
            (_, number) => number.ok().map(|it| state.hash_one(it.to_bits())),
        },
    };
    hashed.map_or_else(|| hash(text.as_bytes()), |it| it.max(REFUSED + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_compared_by_meaning() {
        let of = |text: &str| hash_json(text.as_bytes());
        assert_eq!(
            of(r#"{"b": [1.0, 1e3, 0.10], "a": "\u00e9"}"#),
            of(r#"{"a":"é","b":[1,1000,0.1]}"#)
        );
        let distinct = [
            "1",
            "\"1\"",
            "[1]",
            "[1,2]",
            "[2,1]",
            "{}",
            "[]",
            "null",
            "\"a\"",
            "\"A\"",
            "9007199254740993",
            "9007199254740992",
        ];
        assert_eq!(
            foldhash::HashSet::from_iter(distinct.map(of)).len(),
            distinct.len()
        );
    }
}
