//! Verifies the checksums of many events with one CRC, because setting up and finishing a CRC costs
//! more than a small event's bytes do.
//!
//! A CRC is linear, and the CRC of any valid event including its checksum is one constant, the
//! residue. The CRC of several valid events therefore depends only on where each ends. One damaged
//! event changes it exactly when it would fail its own check. Several cancel out once in 2^32
//! times, which is also the chance that one goes unnoticed.

use super::DecodeError;
use super::batch::BatchEntry;
use super::event::{Event, EventType};

/// The most bytes that may follow the first event of a group.
const GROUP_LEN: usize = 4 << 10;
const POLYNOMIAL: u32 = 0xedb8_8320;
const CRC_RESIDUE: u32 = 0x2144_df1c;

/// What a valid event contributes to the CRC of a group, by the number of bytes after the event.
static SHIFTED_RESIDUES: [u32; GROUP_LEN] = {
    let mut residues = [0; GROUP_LEN];
    let (mut residue, mut bit) = (CRC_RESIDUE, 0);
    while bit < 8 * GROUP_LEN {
        if bit % 8 == 0 {
            residues[bit / 8] = residue;
        }
        residue = (residue >> 1) ^ ((residue & 1) * POLYNOMIAL);
        bit += 1;
    }
    residues
};

/// The start in `bytes` of the first of the consecutive `entries` whose checksum is wrong.
pub(super) fn first_bad(bytes: &[u8], mut entries: &[BatchEntry]) -> Option<(usize, DecodeError)> {
    let end_of = |entry: &BatchEntry| entry.start as usize + entry.len as usize;
    let mut bad = None;
    // Work backwards, because an event's contribution depends on where its group ends.
    while let Some(last) = entries.last() {
        let (end, mut expected, mut first) = (end_of(last), 0, entries.len());
        while let Some(entry) = entries[..first].last()
            && let Some(residue) = SHIFTED_RESIDUES.get(end - end_of(entry))
        {
            (expected, first) = (expected ^ residue, first - 1);
        }
        let group;
        (entries, group) = entries.split_at(first);
        if crc32fast::hash(&bytes[group[0].start as usize..end]) != expected {
            let check = |entry: &BatchEntry| {
                let start = entry.start as usize;
                let event = Event::scanned(&bytes[start..end_of(entry)], true);
                // The index may be older than the bytes, whose type may be the damaged part.
                let cause = match entry.kind {
                    EventType::FORMAT_DESCRIPTION => verify(event),
                    _ => event.verify_checksum(),
                };
                let cause = cause.err()?;
                Some((start, cause))
            };
            bad = group.iter().find_map(check).or(bad);
        }
    }
    bad
}

pub(super) fn verify(event: Event<'_>) -> Result<(), DecodeError> {
    match event.kind() {
        // Its checksum is computed without the in-use flag, and `FormatDescription::parse` verifies
        // it.
        EventType::FORMAT_DESCRIPTION => Ok(()),
        _ => event.verify_checksum(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::TxnFlags;
    use crate::build::EventHeader;

    fn events(random: &mut fastrand::Rng) -> (Vec<u8>, Vec<BatchEntry>) {
        let (mut bytes, mut entries, mut event) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..random.usize(1..80) {
            let body_max = [2, 200, 200, 2 * GROUP_LEN][random.usize(..4)];
            EventHeader::without_position(1, true).event(
                &mut event,
                EventType::IGNORABLE,
                0,
                |body| {
                    body.extend((0..random.usize(..body_max)).map(|_| random.u8(..)));
                },
            );
            entries.push(BatchEntry {
                start: bytes.len() as u32,
                len: event.len() as u32,
                table: BatchEntry::NO_TABLE,
                kind: EventType::IGNORABLE,
                txn_flags: TxnFlags::OUTSIDE,
            });
            bytes.extend_from_slice(&event);
        }
        (bytes, entries)
    }

    /// Otherwise every group would fall back to single checks, and no other test would notice.
    #[test]
    fn shifted_residues_add_up_to_the_crc_of_valid_events() {
        let (bytes, entries) = events(&mut fastrand::Rng::with_seed(1));
        let ends = entries.iter().map(|it| (it.start + it.len) as usize);
        let ends: Vec<_> = ends.collect();
        for (first, entry) in entries.iter().enumerate() {
            for group in (first..ends.len()).map(|last| &ends[first..=last]) {
                let end = group[group.len() - 1];
                if end - group[0] < GROUP_LEN {
                    let sum = group
                        .iter()
                        .fold(0, |sum, it| sum ^ SHIFTED_RESIDUES[end - it]);
                    assert_eq!(sum, crc32fast::hash(&bytes[entry.start as usize..end]));
                }
            }
        }
    }

    #[test]
    fn a_grouped_check_finds_the_same_event_as_single_checks() {
        let mut random = fastrand::Rng::with_seed(2);
        for round in 0..600 {
            let (mut bytes, entries) = events(&mut random);
            // The same fault in several events, at the same distance from their ends.
            let (back, bit) = (random.u32(1..18), 1 << random.u8(..8));
            for _ in 0..round % 4 {
                let entry = entries[random.usize(..entries.len())];
                bytes[(entry.start + entry.len - back) as usize] ^= bit;
            }
            let expected = entries.iter().find_map(|entry| {
                let event = &bytes[entry.start as usize..][..entry.len as usize];
                let cause = Event::scanned(event, true).verify_checksum().err()?;
                Some((entry.start as usize, cause))
            });
            assert!(expected.is_some() || round % 2 == 0);
            assert_eq!(first_bad(&bytes, &entries), expected);
        }
    }
}
