//! A batch's plain transactions without their bodies, for clients that are sent few of its rows.

use binlog::batch::{Batch, BatchEntry};
use binlog::event::EventType;
use binlog::gtid::Gtid;
use binlog::gtid_event::gtid_of;
use binlog::plain::PlainTransaction;

use crate::protocol::mysql::framing::FramedEvents;
use crate::protocol::mysql::packet;

/// A transaction's tables are a bit mask.
pub(super) const TABLES_MAX: usize = u64::BITS as usize;

pub(super) struct EmptiedTransactions {
    transactions: Vec<EmptiedTransaction>,
    /// What is left of each: the packets of its GTID, BEGIN and XID.
    packets: Vec<u8>,
    /// Where each packet starts, and where the last one ends.
    starts: Vec<u32>,
}

pub(super) struct EmptiedTransaction {
    /// Whether it directly follows the one before it, and has the same default database.
    continues: bool,
    /// The file offset after it.
    pub end: u64,
    pub tables: u64,
    pub gtid: Option<Gtid>,
    /// How many events it has in the log.
    entry_count: usize,
    /// The index of the packet after it.
    packets_end: usize,
}

/// The events before the body of a plain transaction.
pub(super) fn opening(entries: &[BatchEntry]) -> &[BatchEntry] {
    &entries[..1 + usize::from(entries[1].kind == EventType::QUERY)]
}

impl EmptiedTransactions {
    pub(super) fn of(batch: &Batch) -> Self {
        let (mut transactions, mut packets, mut starts) = (Vec::new(), Vec::new(), vec![0]);
        let (mut rest, mut previous_database) = (batch.entries(), None);
        while let Some(first) = rest.first() {
            let mut tables = 0;
            let is_body = |entry: &BatchEntry| {
                let table = entry
                    .table()
                    .filter(|&it| it < TABLES_MAX && entry.is_plain_change());
                table.inspect(|it| tables |= 1 << it).is_some()
            };
            let found = PlainTransaction::find(batch, rest, is_body);
            let (
                Some(PlainTransaction {
                    entries: all @ [.., xid],
                    database,
                }),
                Ok(gtid),
            ) = (found, gtid_of(batch.event(first)))
            else {
                (rest, previous_database) = (&rest[1..], None);
                continue;
            };
            for entry in opening(all).iter().chain([xid]) {
                packet::put_event(&mut packets, &mut 0, batch.event(entry).bytes());
                starts.push(packets.len() as u32);
            }
            transactions.push(EmptiedTransaction {
                continues: previous_database.replace(database) == Some(database),
                end: batch.end_of(xid),
                tables,
                gtid,
                entry_count: all.len(),
                packets_end: starts.len() - 1,
            });
            rest = &rest[all.len()..];
        }
        Self {
            transactions,
            packets,
            starts,
        }
    }

    pub(super) fn memory_size(&self) -> usize {
        self.transactions.capacity() * size_of::<EmptiedTransaction>()
            + self.packets.capacity()
            + self.starts.capacity() * size_of::<u32>()
    }

    /// The events of the accepted transactions that follow the one which ends at `end`, up to
    /// `len_max` bytes, and how many events those have in the log.
    pub(super) fn after(
        &self,
        end: u64,
        len_max: usize,
        accepts: impl Fn(&EmptiedTransaction) -> bool,
    ) -> Option<(FramedEvents<'_>, usize)> {
        let index = (self.transactions.binary_search_by_key(&end, |it| it.end)).ok()?;
        let first = self.transactions[index].packets_end;
        let end_max = self.starts[first] as usize + len_max;
        let run = self.transactions[index + 1..].iter().take_while(|it| {
            it.continues && self.starts[it.packets_end] as usize <= end_max && accepts(it)
        });
        let (end, count) = run.fold((first, 0), |(_, count), it| {
            (it.packets_end, count + it.entry_count)
        });
        let (bytes, starts) = (&self.packets[..], &self.starts[first..=end]);
        Some((FramedEvents { bytes, starts }, count))
    }
}
