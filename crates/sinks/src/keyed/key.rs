//! Builds the text form of a row's key.

use cdc::change::format::plain;
use jiff::tz::TimeZone;

use super::store::{EncodeError, KeyPart};

/// Separates a row's id from its routing. UTF-8 never has this byte.
const ROUTING_MARK: u8 = 0xFF;

/// The id and the routing in a key that is otherwise text.
pub(crate) fn split_routing(key: &[u8]) -> (&[u8], Option<&[u8]>) {
    memchr::memchr(ROUTING_MARK, key).map_or((key, None), |at| (&key[..at], Some(&key[at + 1..])))
}

pub(crate) fn with_routing(mut id: Vec<u8>, routing: Option<&[u8]>) -> Vec<u8> {
    id.extend(
        routing
            .into_iter()
            .flat_map(|it| [ROUTING_MARK].iter().chain(it)),
    );
    id
}

/// Formats one part. A TIMESTAMP is in UTC, since local times can be ambiguous.
pub fn text(part: &KeyPart<'_>) -> Result<Vec<u8>, EncodeError> {
    let mut text = Vec::new();
    plain::put_text(&mut text, part.value, part.data_type, &TimeZone::UTC)?;
    Ok(text)
}

/// Returns a single part unchanged. Joins several with `|`, escaping `|` and `\` in them with `\`.
pub fn joined(mut parts: Vec<Vec<u8>>, len_max: usize) -> Result<Vec<u8>, EncodeError> {
    let key = match parts.len() {
        1 => parts.swap_remove(0),
        _ => (parts.iter().map(|it| escaped(it)).collect::<Vec<_>>()).join(&b'|'),
    };
    match key.len() {
        len if (1..=len_max).contains(&len) => Ok(key),
        len => Err(EncodeError::Refused(format!(
            "its key has {len} bytes, and the target allows from 1 to {len_max}"
        ))),
    }
}

fn escaped(part: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(part.len());
    for &byte in part {
        if matches!(byte, b'|' | b'\\') {
            text.push(b'\\');
        }
        text.push(byte);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn different_parts_give_different_keys() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut seen = std::collections::HashMap::new();
        for _ in 0..20_000 {
            let mut part = |_| -> Vec<u8> {
                let len = random.usize(..4);
                (0..len).map(|_| b"a|\\"[random.usize(..3)]).collect()
            };
            let parts: Vec<_> = (0..3).map(&mut part).collect();
            let key = joined(parts.clone(), 100).unwrap();
            assert_eq!(*seen.entry(key).or_insert(parts.clone()), parts);
        }
    }
}
