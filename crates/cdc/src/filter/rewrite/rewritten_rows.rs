//! Sends the rows of a table that has column lists, masks or row conditions.

use binlog::batch::{Batch, BatchEntry};
use binlog::build::EventHeader;
use binlog::rows::{NO_FOREIGN_KEY_CHECKS, RowBlock};
use binlog::table::full_name;

use super::columns::TableRows;
use super::{EventRewriter, EventSink, RewriteError};
use crate::filter::rows::{EventShape, RowError, RowRules};

impl EventRewriter {
    /// Returns whether it has sent the statement's end, if the event has that.
    #[inline]
    pub(super) fn rewritten_rows(
        &mut self,
        (batch, entry): (&Batch, &BatchEntry),
        rows: TableRows<'_>,
        sink: &mut impl EventSink,
    ) -> Result<bool, RewriteError> {
        let TableRows::Rewritten(rules, block, cache) = rows else {
            return Ok(false);
        };
        let mut send_all = || {
            if let Some(cache) = cache
                && let Some(block) = cache.borrow_mut().rows(batch, entry, &rules.sizes)?
            {
                return self.send_block((batch, entry), rules, block, sink);
            }
            block.open(
                batch.bytes(),
                batch.event(entry),
                batch.format(),
                rules.sizes.len(),
            )?;
            let mut has_ended = false;
            while block.has_more() {
                block.advance(&rules.sizes, usize::MAX)?;
                has_ended = self.send_block((batch, entry), rules, block, sink)?;
            }
            Ok(has_ended)
        };
        send_all().map_err(|cause| {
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
