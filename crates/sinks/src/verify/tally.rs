//! Decides from a key's records whether the target has its row. No I/O.

use std::borrow::Cow;

use foldhash::HashMap;

use super::spool::{Record, RecordKind};
use super::value::UNKNOWN;

/// What became of one key.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct KeyTally<'a> {
    /// The source's row, and how many times the source has it: more than once only without a key.
    pub source: (Cow<'a, [u8]>, u64),
    pub target: (&'a [u8], u64),
    /// Whether the source had the target's row at some moment while the target was read.
    pub had_matched: bool,
}

impl KeyTally<'_> {
    pub(super) fn matches(&self) -> bool {
        self.source.1 == self.target.1
            && (self.source.1 == 0 || self.differing_columns().next().is_none())
    }

    pub(super) fn differing_columns(&self) -> impl Iterator<Item = usize> {
        let pairs = cells(&self.source.0).zip(cells(self.target.0)).enumerate();
        pairs
            .filter(|(_, (own, found))| *own != UNKNOWN && own != found)
            .map(|(column, _)| column)
    }
}

pub(super) fn cells(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it))
}

/// Without a key, a record's key stands for its whole row, and equal rows are counted.
pub(super) fn tally<'a>(
    records: &mut dyn Iterator<Item = Record<'a>>,
    has_key: bool,
) -> HashMap<&'a [u8], KeyTally<'a>> {
    let (mut keys, mut is_scanned) = (HashMap::<_, KeyTally<'_>>::default(), false);
    for Record { kind, key, cells } in records {
        if kind == RecordKind::Scanned {
            is_scanned = true;
            continue;
        }
        let tally = keys.entry(key).or_default();
        tally.had_matched |= is_scanned && tally.matches();
        let (row, count) = &mut tally.source;
        match kind {
            RecordKind::Found => tally.target = (cells, tally.target.1 + 1),
            RecordKind::Delete => *count = count.saturating_sub(1),
            RecordKind::Patch if *count > 0 => {
                let known = row.to_mut();
                known.resize(known.len().max(cells.len()), 0);
                let pairs = known
                    .as_chunks_mut::<8>()
                    .0
                    .iter_mut()
                    .zip(cells.as_chunks().0);
                pairs
                    .filter(|(_, new)| u64::from_le_bytes(**new) != UNKNOWN)
                    .for_each(|(old, new)| *old = *new);
            }
            _ => (*row, *count) = (cells.into(), if has_key { 1 } else { *count + 1 }),
        }
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::RecordKind::*;
    use super::*;

    /// Each record has two columns. Returns whether the last state matches, and whether an earlier did.
    fn outcome(has_key: bool, records: &[(RecordKind, [u64; 2])]) -> (bool, bool) {
        let cells = Vec::from_iter(records.iter().map(|(_, it)| it.map(u64::to_le_bytes)));
        let pairs = records.iter().zip(&cells);
        let mut records = pairs.map(|(&(kind, _), cells)| Record {
            kind,
            key: b"k",
            cells: cells.as_flattened(),
        });
        let found = &tally(&mut records, has_key)[&b"k"[..]];
        (found.matches(), found.had_matched)
    }

    #[test]
    fn only_a_state_from_the_time_of_the_scan_matches() {
        let (old, new, scanned) = ([5, 6], [5, 7], (Scanned, [0; 2]));
        assert_eq!(
            outcome(true, &[(Put, old), (Patch, [0, 7]), (Found, new), scanned]),
            (true, false)
        );
        assert_eq!(
            outcome(true, &[(Put, old), (Patch, [0, 7]), (Found, old), scanned]),
            (false, false)
        );
        assert_eq!(
            outcome(true, &[(Put, old), (Found, old), scanned, (Patch, [0, 7])]),
            (false, true)
        );
        assert_eq!(
            outcome(true, &[(Found, new), scanned, (Put, new), (Delete, new)]),
            (false, true)
        );
        assert_eq!(
            outcome(true, &[(Put, old), (Put, old), (Found, old), scanned]),
            (true, false)
        );
        assert_eq!(
            outcome(false, &[(Put, old), (Put, old), (Found, old), scanned]),
            (false, false)
        );
        assert_eq!(
            outcome(true, &[(Put, old), (Found, old), (Found, old), scanned]),
            (false, false)
        );
    }
}
