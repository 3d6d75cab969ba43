//! A batch's plain transactions without their bodies, for clients that are sent few of its rows.

use std::ops::Range;

use binlog::batch::{Batch, BatchEntry};
use binlog::event::EventType;
use binlog::plain::PlainTransaction;

use crate::protocol::mysql::framing::PacketSummary;

/// A transaction's tables are a bit mask.
pub(super) const TABLES_MAX: usize = u64::BITS as usize;

pub(super) struct EmptiedTransactions {
    transactions: Vec<EmptiedTransaction>,
    /// The default database, each time that it changes.
    databases: Vec<Vec<u8>>,
    /// What is left of each transaction: its GTID, BEGIN and XID.
    packets: Vec<u8>,
    pub summary: PacketSummary,
}

struct EmptiedTransaction {
    /// Where it is in the batch's bytes.
    bytes: Range<u32>,
    tables: u64,
    /// An index into `databases`.
    database: u32,
    /// How many events it has in the log.
    entry_count: u32,
    packets: Range<u32>,
}

/// Consecutive transactions with the same default database.
pub(super) struct EmptiedRun<'a> {
    pub database: &'a [u8],
    pub packets: &'a [u8],
    pub transactions: usize,
    /// How many events they have in the log.
    pub entry_count: usize,
}

impl EmptiedTransactions {
    pub(super) fn of(batch: &Batch) -> Self {
        let mut emptied = Self {
            transactions: Vec::new(),
            databases: Vec::new(),
            packets: Vec::new(),
            summary: PacketSummary::default(),
        };
        let mut rest = batch.entries();
        while !rest.is_empty() {
            let mut tables = 0;
            let is_body = |entry: &BatchEntry| {
                let table = entry
                    .table()
                    .filter(|&it| it < TABLES_MAX && entry.is_plain_change());
                table.inspect(|it| tables |= 1 << it).is_some()
            };
            let found = PlainTransaction::find(batch, rest, is_body);
            rest = &rest[found.as_ref().map_or(1, |it| it.entries.len())..];
            if let Some(transaction) = found {
                emptied.push(batch, transaction, tables);
            }
        }
        emptied
    }

    fn push(&mut self, batch: &Batch, transaction: PlainTransaction<'_>, tables: u64) {
        let PlainTransaction { entries, database } = transaction;
        let (last, packets_start) = (entries.len() - 1, self.packets.len() as u32);
        let opening = &entries[..1 + usize::from(entries[1].kind == EventType::QUERY)];
        self.summary.frame(batch, opening, &mut self.packets);
        (self.summary).frame(batch, &entries[last..], &mut self.packets);
        if self.databases.last().is_none_or(|it| it != database) {
            self.databases.push(database.to_vec());
        }
        let [start, end] = [batch.start_of(&entries[0]), batch.end_of(&entries[last])]
            .map(|offset| (offset - batch.start()) as u32);
        self.transactions.push(EmptiedTransaction {
            bytes: start..end,
            tables,
            database: self.databases.len() as u32 - 1,
            entry_count: entries.len() as u32,
            packets: packets_start..self.packets.len() as u32,
        });
    }

    pub(super) fn memory_size(&self) -> usize {
        let databases = (self.databases.iter()).map(|it| size_of_val(it) + it.len());
        self.transactions.capacity() * size_of::<EmptiedTransaction>()
            + self.packets.capacity()
            + databases.sum::<usize>()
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
        let first = self.transactions.get(from)?;
        let (mut end, mut transactions, mut entry_count) = (bytes.start, 0, 0);
        for it in &self.transactions[from..] {
            if it.bytes.start != end
                || it.bytes.end > bytes.end
                || it.tables & !tables != 0
                || it.database != first.database
                || it.packets.end - first.packets.start > len_max
            {
                break;
            }
            end = it.bytes.end;
            transactions += 1;
            entry_count += it.entry_count as usize;
        }
        let last = self.transactions[from..][..transactions].last()?;
        Some(EmptiedRun {
            database: &self.databases[first.database as usize],
            packets: &self.packets[first.packets.start as usize..last.packets.end as usize],
            transactions,
            entry_count,
        })
    }
}
