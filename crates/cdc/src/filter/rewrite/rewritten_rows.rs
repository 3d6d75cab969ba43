//! Sends the rows of a table that has column lists, masks or row conditions.

use binlog::batch::{Batch, BatchEntry};
use binlog::build::EventHeader;
use binlog::rows::{NO_FOREIGN_KEY_CHECKS, RowBlock};
use binlog::table::{RowsHeader, full_name};

use super::columns::{ColumnFilter, TableRows};
use super::rows::{RUN_LEN_MAX, simple_statement};
use super::{EventRewriter, EventSink, RewriteError, SubscriptionFilter, TableVerdict};
use crate::filter::rows::{EventShape, RowError, RowRules};

impl EventRewriter {
    /// A fast path for the leading [simple statements](simple_statement) on tables with rules.
    /// Returns the number of events consumed.
    #[inline]
    pub fn statements_with_rules(
        &mut self,
        (batch, entries): (&Batch, &[BatchEntry]),
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> usize {
        match &mut filter.columns {
            Some(columns) if columns.has_conditions => self.skip_statements(batch, entries),
            Some(columns) if self.holds_nothing() => {
                self.send_masked_statements((batch, entries), columns, sink)
            }
            _ => 0,
        }
    }

    #[inline(always)]
    fn send_masked_statements(
        &mut self,
        (batch, entries): (&Batch, &[BatchEntry]),
        columns: &mut ColumnFilter,
        sink: &mut impl EventSink,
    ) -> usize {
        let (sent_max, mut count) = (self.output.sent + RUN_LEN_MAX, 0);
        while let Some((map, rows, table)) = simple_statement(&entries[count..])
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
