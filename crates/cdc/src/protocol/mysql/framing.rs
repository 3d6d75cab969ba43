//! Frames whole transactions as the packets of a binlog dump, for clients that get every event.

use binlog::batch::{Batch, BatchEntry};
use binlog::event::EventType;
use binlog::gtid::GtidSet;
use binlog::gtid_event::gtid_of;

use super::packet::{self, PAYLOAD_LEN_MAX};

/// What a run of packets holds, so that a dump can send it without looking at its events.
#[derive(Debug, Clone, Default)]
pub struct PacketSummary {
    /// The sequence number of the packet that follows.
    pub sequence: u8,
    pub event_bytes: u64,
    pub transactions: u64,
    pub gtids: GtidSet,
    /// Whether a transaction has no GTID.
    pub has_anonymous: bool,
    /// Whether there is an ANNOTATE_ROWS event, which only some clients want.
    pub has_annotations: bool,
}

impl PacketSummary {
    /// For packets that start with the number `sequence`.
    pub fn new(sequence: u8) -> Self {
        Self {
            sequence,
            ..Self::default()
        }
    }

    /// Whether every transaction has a GTID, and none of those is among the MySQL ones in `known`.
    #[inline]
    pub fn is_new_to(&self, known: &GtidSet) -> bool {
        !self.has_anonymous && !self.gtids.overlaps(known)
    }

    /// Appends the packets of `entries`, and counts them.
    pub fn frame(&mut self, batch: &Batch, entries: &[BatchEntry], out: &mut Vec<u8>) {
        let mut sequence = self.sequence;
        for entry in entries {
            let event = batch.event(entry);
            if entry.txn_flags.starts_transaction() {
                match gtid_of(event) {
                    Ok(Some(gtid)) => self.gtids.add(&gtid),
                    Ok(None) | Err(_) => self.has_anonymous = true,
                }
            }
            self.transactions += u64::from(entry.txn_flags.ends_transaction());
            self.has_annotations |= entry.kind == EventType::ANNOTATE_ROWS;
            self.event_bytes += entry.len() as u64;
            packet::put_event(out, &mut sequence, event.bytes());
        }
        self.sequence = sequence;
    }
}

/// Consecutive packets of one event each, with any sequence numbers.
#[derive(Clone, Copy)]
pub struct EventPackets<'a> {
    pub(crate) bytes: &'a [u8],
    /// Where each starts in `bytes`, and where the last one ends.
    pub(crate) bounds: &'a [u32],
}

impl EventPackets<'_> {
    /// Appends them with the numbers from `sequence` on. Returns the length of their events.
    #[inline]
    pub fn put(self, out: &mut Vec<u8>, sequence: &mut u8) -> usize {
        let Some((&end, starts @ [first, ..])) = self.bounds.split_last() else {
            return 0;
        };
        let known = out.len();
        out.extend_from_slice(&self.bytes[*first as usize..end as usize]);
        let copy = &mut out[known..];
        *sequence = packet::renumber(copy, starts.iter().map(|it| it - first), *sequence);
        copy.len() - starts.len() * packet::EVENT_HEAD_LEN
    }
}

/// Whether [`PacketSummary::frame`] can take the event: it fits one packet, and is part of a
/// transaction that the log holds only once.
#[inline]
pub fn is_frameable(entry: &BatchEntry) -> bool {
    !entry.txn_flags.is_outside()
        && !entry.txn_flags.is_duplicate()
        && entry.len() + 1 < PAYLOAD_LEN_MAX
}
