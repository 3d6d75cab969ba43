//! Sends the rows of a table that has column lists, masks or row conditions.

use binlog::batch::{Batch, BatchEntry};
use binlog::build::EventHeader;
use binlog::event::EventType;
use binlog::gtid::Gtid;
use binlog::plain::PlainTransaction;
use binlog::rows::{NO_FOREIGN_KEY_CHECKS, RowBlock};
use binlog::table::{RowsHeader, full_name};

use super::columns::{ColumnFilter, TableRows};
use super::rows::RUN_LEN_MAX;
use super::{EventRewriter, EventSink, RewriteError, SubscriptionFilter, TableVerdict, emptied};
use crate::filter::rows::{EventShape, RowError, RowRules};

impl EventRewriter {
    /// A fast path: sends the transaction that starts `entries` without its body, if the row index
    /// says that none of that passes. Returns the number of events consumed, which may be zero.
    #[inline]
    pub fn emptied_transaction(
        &mut self,
        (batch, entries): (&Batch, &[BatchEntry]),
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> usize {
        match (&mut filter.columns, entries.first()) {
            (Some(columns), Some(first))
                if columns.shares_indexes()
                    && self.options.pads_for.is_none()
                    && batch.start_of(first) < self.verdicts_end =>
            {
                columns.at.offset = batch.start_of(first);
            }
            _ => return 0,
        }
        let is_decided = |entry: &BatchEntry| match entry.table() {
            Some(table) if self.candidates.covers(table) == Some(true) => true,
            Some(table) => self.is_excluded_or_indexed((batch, entry, table), filter),
            None => false,
        };
        let Some(PlainTransaction {
            entries: all @ [first, .., xid],
            database,
        }) = PlainTransaction::find(batch, entries, is_decided)
        else {
            return 0;
        };
        if batch.end_of(xid) > self.verdicts_end
            || !self.is_known_to_pass(database)
            || !self.candidates.within(batch, first, xid).is_empty()
        {
            return 0;
        }
        sink.originals(batch, emptied::opening(all));
        sink.original(batch, xid);
        all.len()
    }

    /// After [`Self::emptied_transaction`], does the same for the transactions that start `entries`,
    /// while `is_wanted` holds for their GTIDs. It reads none of their events.
    #[inline]
    pub fn more_emptied_transactions(
        &mut self,
        (batch, entries): (&Batch, &[BatchEntry]),
        filter: &SubscriptionFilter<'_>,
        is_wanted: impl Fn(Option<&Gtid>) -> bool,
        sink: &mut impl EventSink,
    ) -> usize {
        let indexes = filter
            .columns
            .as_ref()
            .and_then(|it| it.row_indexes.as_ref());
        let (Some(indexes), Some(first), Some(last)) = (indexes, entries.first(), entries.last())
        else {
            return 0;
        };
        let (start, mut indexes) = (batch.start_of(first), indexes.borrow_mut());
        let next_row = self.candidates.next(batch, start).unwrap_or(u64::MAX);
        let limit = next_row.min(self.verdicts_end).min(batch.end_of(last));
        let is_decided = |&table: &usize| {
            self.candidates.covers(table) == Some(true)
                || self.verdicts[table] == Some(TableVerdict::Excluded)
        };
        let decided = (0..self.verdicts.len().min(emptied::TABLES_MAX))
            .filter(is_decided)
            .fold(0_u64, |mask, it| mask | 1 << it);
        let Some(emptied) = indexes.emptied(batch) else {
            return 0;
        };
        let (events, count) = emptied.after(start, RUN_LEN_MAX as usize, |it| {
            it.end <= limit && it.tables & !decided == 0 && is_wanted(it.gtid.as_ref())
        });
        sink.copied_originals(events);
        count
    }

    /// An error is left for [`EventRewriter::event`] to report.
    fn is_excluded_or_indexed(
        &mut self,
        (batch, entry, table): (&Batch, &BatchEntry, usize),
        filter: &mut SubscriptionFilter<'_>,
    ) -> bool {
        match (
            self.table_verdict(batch, table, filter),
            &mut filter.columns,
        ) {
            (Ok(TableVerdict::Excluded), _) => entry.is_plain_change(),
            (Ok(TableVerdict::HasRules), Some(columns))
                if self.candidates.covers(table).is_none() =>
            {
                entry.kind == EventType::TABLE_MAP
                    && columns.map(batch, entry, true).is_ok()
                    && self.look_up((batch, entry), columns)
            }
            _ => false,
        }
    }

    /// Asks the row index about the event's table, once for each batch. Returns whether it was
    /// answered now.
    #[inline]
    pub(super) fn look_up(
        &mut self,
        (batch, entry): (&Batch, &BatchEntry),
        columns: &mut ColumnFilter,
    ) -> bool {
        let is_open = |&table: &usize| {
            columns.shares_indexes()
                && !self.is_in_payload
                && self.candidates.covers(table).is_none()
        };
        entry.table().filter(is_open).is_some_and(|table| {
            let found = columns.look_up((batch, entry, table), &mut self.candidates);
            self.candidates.set_covered(table, found.is_some());
            found.is_some()
        })
    }

    /// A fast path for a filter without row conditions: sends the leading statements that are one
    /// table map and one rows event of a table with rules. Returns the number of events consumed.
    #[inline]
    pub fn masked_statements(
        &mut self,
        (batch, entries): (&Batch, &[BatchEntry]),
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> usize {
        let columns = filter.columns.as_mut().filter(|it| !it.has_conditions);
        let Some(columns) = columns.filter(|_| self.holds_nothing()) else {
            return 0;
        };
        let (sent_max, mut count) = (self.output.sent + RUN_LEN_MAX, 0);
        while let [map, rows, ..] = &entries[count..]
            && (map.kind == EventType::TABLE_MAP && map.is_plain_change())
            && (rows.is_plain_change() && rows.txn_flags.ends_statement())
            && let Some(table) = map.table().filter(|&it| rows.table() == Some(it))
            && self.verdicts[table] == Some(TableVerdict::HasRules)
            && batch.end_of(rows) <= self.verdicts_end
            && self.output.sent < sent_max
            && (self.masked_statement((batch, map, rows), columns, sink)).is_some()
        {
            self.transaction.statement.clear();
            (self.transaction.kept_any, count) = (true, count + 2);
        }
        count
    }

    /// Sends nothing if the statement is unusual or has an error, which [`EventRewriter::event`]
    /// then finds again.
    #[inline(always)]
    fn masked_statement(
        &mut self,
        (batch, map, rows): (&Batch, &BatchEntry, &BatchEntry),
        columns: &mut ColumnFilter,
        sink: &mut impl EventSink,
    ) -> Option<()> {
        let (event, id_len) = (batch.event(rows), batch.format().table_id_len());
        columns.at.offset = batch.start_of(rows);
        columns.map(batch, map, true).ok()?;
        let header = RowsHeader::parse(event, id_len).ok()?;
        let TableRows::Rewritten(rules, block) = columns.rules_for(header).ok()? else {
            return None;
        };
        (block.open(batch.bytes(), event, batch.format(), rules.sizes.len())).ok()?;
        block.advance(&rules.sizes, usize::MAX).ok()?;
        let first = (rules.find_passing(block, 0).ok()?).filter(|_| !block.has_more())?;
        let shape = EventShape {
            header: EventHeader::of(event),
            table_id: &event.body()[..id_len],
            ends_statement: (true, false),
        };
        let write = |out: &mut Vec<u8>| {
            matches!(
                rules.write_event(out, (block, first), shape, drop),
                Ok(None)
            )
        };
        (self.output).synthesized_after(batch.event(map).bytes(), sink, write)
    }

    /// Returns whether it has sent the statement's end, if the event has that.
    #[inline]
    pub(super) fn rewritten_rows(
        &mut self,
        (batch, entry): (&Batch, &BatchEntry),
        rows: TableRows<'_>,
        sink: &mut impl EventSink,
    ) -> Result<bool, RewriteError> {
        let TableRows::Rewritten(rules, block) = rows else {
            return Ok(false);
        };
        let mut send_all = || {
            block.open(
                batch.bytes(),
                batch.event(entry),
                batch.format(),
                rules.sizes.len(),
            )?;
            if entry.table().and_then(|it| self.candidates.covers(it)) == Some(true) {
                block.keep_rows(self.candidates.within(batch, entry, entry));
            }
            let mut has_ended = false;
            while block.has_more() {
                block.advance(&rules.sizes, usize::MAX)?;
                has_ended = self.send_block((batch, entry), rules, block, sink)?;
            }
            Ok(has_ended)
        };
        send_all().map_err(|cause: RowError| {
            let name = entry.table().map(|it| full_name(&batch.tables()[it]));
            RewriteError::Undecidable(format!("{}: {cause}", name.unwrap_or_default()))
        })
    }

    /// A replica takes its foreign key checks from a statement's first event. So the inserts and
    /// deletes that stand for updates are sent as statements of their own.
    #[inline]
    fn send_block(
        &mut self,
        (batch, entry): (&Batch, &BatchEntry),
        rules: &RowRules,
        block: &RowBlock,
        sink: &mut impl EventSink,
    ) -> Result<bool, RowError> {
        let (event, id_len) = (batch.event(entry), batch.format().table_id_len());
        let (mut next, mut has_ended) = (rules.find_passing(block, 0)?, false);
        while let Some(first) = next {
            let is_apart =
                first.1 != block.operation && block.parts().flags & NO_FOREIGN_KEY_CHECKS == 0;
            let header = EventHeader::of(event);
            if is_apart && self.transaction.statement.has_sent_rows {
                (self.output)
                    .synthesized(sink, |out| header.statement_end(out, entry.kind, id_len));
                self.transaction.statement.begin_again();
            }
            self.open(sink);
            let is_last = entry.txn_flags.ends_statement() && !block.has_more();
            let shape = EventShape {
                header,
                table_id: &event.body()[..id_len],
                ends_statement: (is_apart || is_last, is_apart),
            };
            next = (self.output).synthesized(sink, |out| {
                rules.write_event(out, (block, first), shape, drop)
            })?;
            let statement = &mut self.transaction.statement;
            (statement.mapped_any, statement.has_sent_rows) = (true, true);
            has_ended = is_last && next.is_none();
            if is_apart {
                statement.begin_again();
            }
        }
        Ok(has_ended)
    }
}
