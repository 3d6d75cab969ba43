//! A batch's plain transactions without their bodies, for clients that are sent few of its rows.

use std::ops::Range;

use binlog::batch::{Batch, BatchEntry};
use binlog::build::EventHeader;
use binlog::event::EventType;
use binlog::plain::PlainTransaction;

use crate::protocol::mysql::framing::{EventPackets, PacketSummary};
use crate::protocol::mysql::packet;

/// A transaction's tables are a bit mask.
pub(super) const TABLES_MAX: usize = u64::BITS as usize;
const USUAL_PACKETS_LEN: usize = 176;

pub(super) struct EmptiedTransactions {
    transactions: Vec<EmptiedTransaction>,
    /// What the rewriter leaves of each transaction: its GTID, a BEGIN and an XID.
    packets: Vec<u8>,
    /// Where each packet starts, and where the last one ends.
    starts: Vec<u32>,
    /// Only its GTIDs are complete.
    pub summary: PacketSummary,
}

struct EmptiedTransaction {
    /// Where it is in the batch's bytes.
    bytes: Range<u32>,
    tables: u64,
    /// How many events it has in the log.
    entry_count: u32,
    /// An index into `starts`.
    first_packet: u32,
}

/// Consecutive emptied transactions.
pub(super) struct EmptiedRun<'a> {
    pub packets: EventPackets<'a>,
    pub transactions: usize,
    /// How many events they have in the log.
    pub entry_count: usize,
}

impl EmptiedTransactions {
    pub(super) fn of(batch: &Batch) -> Self {
        let (mut rest, mut scratch) = (batch.entries(), Vec::new());
        let count = rest.iter().filter(|it| it.kind == EventType::XID).count();
        let mut emptied = Self {
            transactions: Vec::with_capacity(count),
            packets: Vec::with_capacity(count * USUAL_PACKETS_LEN),
            starts: Vec::with_capacity(count * 3 + 1),
            summary: PacketSummary::default(),
        };
        emptied.starts.push(0);
        while !rest.is_empty() {
            let mut tables = 0;
            let is_body = |entry: &BatchEntry| {
                let table = entry
                    .table()
                    .filter(|&it| it < TABLES_MAX && entry.is_plain_change());
                table.inspect(|it| tables |= 1 << it).is_some()
            };
            let found = PlainTransaction::find(batch, rest, is_body).map(|it| it.entries);
            rest = &rest[found.map_or(1, <[_]>::len)..];
            if let Some(entries @ [first, .., xid]) = found {
                let [start, end] = [batch.start_of(first), batch.end_of(xid)]
                    .map(|offset| (offset - batch.start()) as u32);
                emptied.transactions.push(EmptiedTransaction {
                    bytes: start..end,
                    tables,
                    entry_count: entries.len() as u32,
                    first_packet: emptied.starts.len() as u32 - 1,
                });
                emptied.push_packets(batch, (first, xid), &mut scratch);
            }
        }
        emptied
    }

    /// These must equal the events of [`EventRewriter::event`](super::EventRewriter::event).
    fn push_packets(
        &mut self,
        batch: &Batch,
        (first, xid): (&BatchEntry, &BatchEntry),
        scratch: &mut Vec<u8>,
    ) {
        let mut begin_start = batch.start_of(first);
        if first.kind == EventType::QUERY {
            self.summary.has_anonymous = true;
        } else {
            (self.summary).frame(batch, std::slice::from_ref(first), &mut self.packets);
            self.starts.push(self.packets.len() as u32);
            begin_start = batch.end_of(first);
        }
        if first.kind == EventType::MARIADB_GTID {
            return self.push_event(batch.event(xid).bytes());
        }
        let last = EventHeader::of(batch.event(xid));
        let begin = last.ending_at(begin_start + last.query_len(b"BEGIN") as u64);
        begin.query(scratch, b"", b"BEGIN");
        self.push_event(scratch);
        last.xid(scratch, 0);
        self.push_event(scratch);
    }

    fn push_event(&mut self, event: &[u8]) {
        packet::put_event(&mut self.packets, &mut 0, event);
        self.starts.push(self.packets.len() as u32);
    }

    pub(super) fn memory_size(&self) -> usize {
        self.transactions.capacity() * size_of::<EmptiedTransaction>()
            + self.packets.capacity()
            + self.starts.capacity() * size_of::<u32>()
    }

    /// The longest run from the start of `bytes` that stays within them, changes only `tables`, and
    /// has at most `len_max` bytes of packets.
    #[inline]
    pub(super) fn run(
        &self,
        bytes: Range<u32>,
        tables: u64,
        len_max: u32,
    ) -> Option<EmptiedRun<'_>> {
        let from = (self.transactions).partition_point(|it| it.bytes.start < bytes.start);
        let packet_of = |transaction: usize| {
            (self.transactions.get(transaction))
                .map_or(self.starts.len() - 1, |it| it.first_packet as usize)
        };
        let end_max = self.starts[packet_of(from)] + len_max;
        let (mut end, mut to, mut entry_count) = (bytes.start, from, 0);
        while let Some(it) = self.transactions.get(to)
            && (it.bytes.start == end && it.bytes.end <= bytes.end)
            && it.tables & !tables == 0
            && self.starts[packet_of(to + 1)] <= end_max
        {
            (end, to) = (it.bytes.end, to + 1);
            entry_count += it.entry_count as usize;
        }
        (to > from).then(|| EmptiedRun {
            packets: EventPackets {
                bytes: &self.packets,
                bounds: &self.starts[packet_of(from)..=packet_of(to)],
            },
            transactions: to - from,
            entry_count,
        })
    }
}
