//! A batch's plain transactions without their bodies, for clients that are sent few of its rows.

use binlog::batch::{Batch, BatchEntry};
use binlog::event::EventType;
use binlog::gtid::Gtid;
use binlog::gtid_event::gtid_of;
use binlog::plain::PlainTransaction;

/// A transaction's tables are a bit mask.
pub(super) const TABLES_MAX: usize = u64::BITS as usize;

pub(super) struct EmptiedTransactions {
    transactions: Vec<EmptiedTransaction>,
    /// What is left of each: its GTID, BEGIN and XID.
    events: Vec<u8>,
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
    /// Where it ends in `events`.
    events_end: usize,
}

/// The events before the body of a plain transaction.
pub(super) fn opening(entries: &[BatchEntry]) -> &[BatchEntry] {
    &entries[..1 + usize::from(entries[1].kind == EventType::QUERY)]
}

impl EmptiedTransactions {
    pub(super) fn of(batch: &Batch) -> Self {
        let (mut transactions, mut events) = (Vec::new(), Vec::new());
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
                events.extend_from_slice(batch.event(entry).bytes());
            }
            transactions.push(EmptiedTransaction {
                continues: previous_database.replace(database) == Some(database),
                end: batch.end_of(xid),
                tables,
                gtid,
                entry_count: all.len(),
                events_end: events.len(),
            });
            rest = &rest[all.len()..];
        }
        Self {
            transactions,
            events,
        }
    }

    pub(super) fn memory_size(&self) -> usize {
        self.transactions.capacity() * size_of::<EmptiedTransaction>() + self.events.capacity()
    }

    /// The events of the accepted transactions that follow the one which ends at `end`, up to
    /// `len_max` bytes, and how many events those have in the log.
    pub(super) fn after(
        &self,
        end: u64,
        len_max: usize,
        accepts: impl Fn(&EmptiedTransaction) -> bool,
    ) -> (&[u8], usize) {
        let Ok(index) = self.transactions.binary_search_by_key(&end, |it| it.end) else {
            return (&[], 0);
        };
        let start = self.transactions[index].events_end;
        let run = self.transactions[index + 1..]
            .iter()
            .take_while(|it| it.continues && it.events_end - start <= len_max && accepts(it));
        let (end, count) = run.fold((start, 0), |(_, count), it| {
            (it.events_end, count + it.entry_count)
        });
        (&self.events[start..end], count)
    }
}
