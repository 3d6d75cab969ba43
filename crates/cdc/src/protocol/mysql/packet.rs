//! Packets: a three-byte length and a sequence number before each payload.

use bytes::{Buf, BytesMut};

use super::ProtocolError;

pub const HEADER_LEN: usize = 4;
pub const SEQUENCE_AT: usize = 3;
/// The packet header plus the status byte that precedes each event of a binlog stream.
pub const EVENT_HEAD_LEN: usize = HEADER_LEN + 1;
/// A packet of this length is continued by the next, which may be empty.
pub const PAYLOAD_LEN_MAX: usize = 0xff_ffff;

#[inline]
pub fn header(len: usize, sequence: &mut u8) -> [u8; HEADER_LEN] {
    let [low, middle, high, _] = (len as u32).to_le_bytes();
    let header = [low, middle, high, *sequence];
    *sequence = sequence.wrapping_add(1);
    header
}

/// Appends the head of an event that fits in one packet.
#[inline(always)]
pub fn put_event_head(out: &mut Vec<u8>, sequence: &mut u8, event_len: usize) {
    let [low, middle, high, number] = header(event_len + 1, sequence);
    out.extend_from_slice(&[low, middle, high, number, 0]);
}

#[inline(always)]
pub fn put_event(out: &mut Vec<u8>, sequence: &mut u8, event: &[u8]) {
    put_event_head(out, sequence, event.len());
    out.extend_from_slice(event);
}

/// Numbers the packets at `starts` from `sequence` on, and returns the number that follows.
#[inline(always)]
pub fn renumber(packets: &mut [u8], starts: impl Iterator<Item = u32>, mut sequence: u8) -> u8 {
    for start in starts {
        packets[start as usize + SEQUENCE_AT] = sequence;
        sequence = sequence.wrapping_add(1);
    }
    sequence
}

/// The payload length and sequence number at the start of `bytes`, if the header is there.
#[inline]
pub fn peek(bytes: &[u8]) -> Option<(usize, u8)> {
    let &[low, middle, high, sequence] = bytes.first_chunk()?;
    Some((
        u32::from_le_bytes([low, middle, high, 0]) as usize,
        sequence,
    ))
}

/// Appends `payload` in as many packets as it needs.
pub fn put(out: &mut Vec<u8>, sequence: &mut u8, mut payload: &[u8]) {
    loop {
        let (part, rest) = payload.split_at(payload.len().min(PAYLOAD_LEN_MAX));
        out.extend_from_slice(&header(part.len(), sequence));
        out.extend_from_slice(part);
        if part.len() < PAYLOAD_LEN_MAX {
            return;
        }
        payload = rest;
    }
}

/// Takes one payload of at most `len_max` bytes from `input` if it is all there, and sets
/// `sequence` to the number of the packet that follows.
pub fn take(
    input: &mut BytesMut,
    sequence: &mut u8,
    len_max: usize,
) -> Result<Option<Vec<u8>>, ProtocolError> {
    let (mut end, mut total) = (0, 0);
    loop {
        let Some((len, _)) = input.get(end..).and_then(peek) else {
            return Ok(None);
        };
        (end, total) = (end + HEADER_LEN + len, total + len);
        if total > len_max {
            return Err(ProtocolError(format!(
                "a packet is over the limit of {len_max} bytes"
            )));
        }
        if len < PAYLOAD_LEN_MAX {
            break;
        }
    }
    if input.len() < end {
        return Ok(None);
    }
    let mut packets = input.split_to(end);
    let mut payload = Vec::with_capacity(total);
    while let Some((len, number)) = peek(&packets) {
        payload.extend_from_slice(&packets[HEADER_LEN..HEADER_LEN + len]);
        packets.advance(HEADER_LEN + len);
        *sequence = number.wrapping_add(1);
    }
    Ok(Some(payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_round_trip_at_the_packet_limit() {
        for (len, packets) in [(0, 1), (PAYLOAD_LEN_MAX - 1, 1), (PAYLOAD_LEN_MAX, 2)] {
            let (payload, mut bytes, mut sent) = (vec![7; len], Vec::new(), 0);
            put(&mut bytes, &mut sent, &payload);
            let mut input = BytesMut::from(&bytes[..bytes.len() - 1]);
            let mut next = 0;
            assert_eq!(take(&mut input, &mut next, usize::MAX), Ok(None));
            input.extend_from_slice(&bytes[bytes.len() - 1..]);
            assert!(take(&mut input, &mut next, usize::MAX) == Ok(Some(payload)));
            assert_eq!((sent, next, input.len()), (packets, packets, 0));
        }
    }

    #[test]
    fn an_oversized_packet_is_refused_from_its_header() {
        assert!(take(&mut BytesMut::from(&[0, 0, 1, 0][..]), &mut 0, 1000).is_err());
    }
}
