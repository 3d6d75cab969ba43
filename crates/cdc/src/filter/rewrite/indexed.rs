//! Uses the core's row index to pass over the rows and transactions of which a client gets nothing.

use binlog::batch::{Batch, BatchEntry};

use super::columns::ColumnFilter;
use super::emptied::TABLES_MAX;
use super::rows::{RUN_LEN_MAX, simple_statement};
use super::{EventRewriter, SubscriptionFilter, TableVerdict};
use crate::filter::statement::NameFilter;
use crate::protocol::mysql::framing::{EventPackets, PacketSummary};

/// What [`EventRewriter::emptied_transactions`] has consumed.
#[derive(Debug, Clone, Copy)]
pub struct Consumed {
    pub events: usize,
    pub transactions: usize,
}

impl EventRewriter {
    /// After [`Self::begin_batch`], decides the tables that another client has indexed in this
    /// batch, and that this one has looked up in an earlier one. `next` is the event that comes next.
    #[inline(never)]
    pub fn repeat_lookups(
        &mut self,
        (batch, next): (&Batch, &BatchEntry),
        filter: &mut SubscriptionFilter<'_>,
    ) {
        let Some(columns) = filter.columns.as_mut().filter(|it| it.shares_indexes()) else {
            return;
        };
        columns.at.offset = batch.start_of(next);
        let Some(end) = columns.repeat_lookups(batch, &mut self.candidates) else {
            return;
        };
        (self.verdicts_end, self.keeps_maps) = (self.verdicts_end.min(end), true);
        for (table, name) in batch.tables().iter().enumerate() {
            if self.candidates.covers(table) == Some(true) {
                self.verdicts[table] = Some(TableVerdict::HasRules);
            } else if matches!(filter.passes(&name.database, &name.table), Ok(false)) {
                self.verdicts[table] = Some(TableVerdict::Excluded);
            }
        }
    }

    /// Asks the row index about the event's table, once for each batch.
    #[inline]
    pub(super) fn look_up(
        &mut self,
        (batch, entry): (&Batch, &BatchEntry),
        columns: &mut ColumnFilter,
    ) {
        if let Some(table) = entry.table()
            && columns.shares_indexes()
            && !self.is_in_payload
            && self.candidates.covers(table).is_none()
        {
            let found = columns.look_up((batch, entry, table), &mut self.candidates);
            self.candidates.set_covered(table, found.is_some());
        }
    }

    /// A fast path: passes `send` the packets of the leading transactions without their bodies, as
    /// far as it is known that none of those passes. It reads none of their events.
    ///
    /// `lacks_all` says whether the client wants every transaction of the batch. If not, only the
    /// first is sent.
    #[inline(never)]
    pub fn emptied_transactions(
        &mut self,
        (batch, entries): (&Batch, &[BatchEntry]),
        filter: &SubscriptionFilter<'_>,
        lacks_all: impl FnOnce(&PacketSummary) -> bool,
        send: impl FnOnce(EventPackets<'_>),
    ) -> Option<Consumed> {
        let columns = (filter.columns.as_ref())
            .filter(|it| it.shares_indexes() && self.options.pads_for.is_none())?;
        let (indexes, start) = (
            columns.row_indexes.as_ref()?,
            batch.start_of(entries.first()?),
        );
        let is_decided = |&table: &usize| {
            self.candidates.covers(table) == Some(true)
                || self.verdicts[table] == Some(TableVerdict::Excluded)
        };
        let decided = (0..self.verdicts.len().min(TABLES_MAX))
            .filter(is_decided)
            .fold(0_u64, |mask, it| mask | 1 << it);
        let mut indexes = (decided != 0).then(|| indexes.borrow_mut())?;
        let emptied = indexes.emptied(batch)?;
        let last = match lacks_all(&emptied.summary) {
            true => entries.last()?,
            false => entries.iter().find(|it| it.txn_flags.ends_transaction())?,
        };
        let next_row = self.candidates.next(batch, start).unwrap_or(u64::MAX);
        let end = next_row.min(self.verdicts_end).min(batch.end_of(last));
        let [start, end] = [start, end].map(|it| it.saturating_sub(batch.start()) as u32);
        let run = emptied.run(start..end, decided, RUN_LEN_MAX as u32)?;
        send(run.packets);
        Some(Consumed {
            events: run.entry_count,
            transactions: run.transactions,
        })
    }

    /// Consumes the leading statements of which no row passes. Returns the number of their events.
    #[inline]
    pub(super) fn skip_statements(&self, batch: &Batch, entries: &[BatchEntry]) -> usize {
        let mut count = 0;
        while self.transaction.statement.is_clear()
            && let Some((_, rows, table)) = simple_statement(&entries[count..])
            && batch.end_of(rows) <= self.verdicts_end
            && (self.verdicts[table] == Some(TableVerdict::Excluded)
                || !self.candidates.may_pass(batch, rows))
        {
            count += 2;
        }
        count
    }
}
