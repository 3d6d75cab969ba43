//! Statements in row format: their text, their table maps and their rows.

use std::sync::Arc;

use binlog::batch::{Batch, BatchEntry};
use binlog::build::EventHeader;
use binlog::event::{Event, EventType};
use binlog::plain::PlainTransaction;
use binlog::query::{default_dialect, statement_text};
use binlog::table::{RowsHeader, TableName};

use super::columns::TableRows;
use super::output::{HELD_LEN_MAX, HeldEvents};
use super::{
    EventRewriter, EventSink, RewriteError, RewriteOptions, SubscriptionFilter, TableVerdict,
};
use crate::filter::statement::{NameFilter, UNQUALIFIED, mixes_bare_names, rows_query_passes};

/// The most bytes that are passed to [`EventSink::originals`] at once.
pub(super) const RUN_LEN_MAX: u64 = 16 << 10;

/// The statement that starts `entries`, if it is one table map and one rows event, with their table.
#[inline(always)]
pub(super) fn simple_statement(
    entries: &[BatchEntry],
) -> Option<(&BatchEntry, &BatchEntry, usize)> {
    let [map, rows, ..] = entries else {
        return None;
    };
    let is_simple = (map.kind == EventType::TABLE_MAP && map.is_plain_change())
        && (rows.is_plain_change() && rows.txn_flags.ends_statement());
    let table = map
        .table()
        .filter(|&it| is_simple && rows.table() == Some(it))?;
    Some((map, rows, table))
}

/// The rewriter's state for the current statement.
#[derive(Default)]
pub(super) struct RewrittenStatement {
    /// Events held back until the statement is known to pass: its text and table maps, or its
    /// context events.
    pub held: HeldEvents,
    /// Whether `held` starts with its text.
    holds_text: bool,
    /// The tables that it maps, while `holds_text`.
    tables: Vec<Arc<TableName>>,
    /// Whether the replica has received a table map of it, and so must receive its end.
    pub mapped_any: bool,
    pub has_sent_rows: bool,
    /// Whether it maps a table that has rules.
    has_rules: bool,
    /// With row conditions, its table maps that pass.
    maps: HeldEvents,
}

impl RewrittenStatement {
    #[inline]
    pub(super) fn clear(&mut self) {
        self.held.clear();
        self.tables.clear();
        self.maps.clear();
        (
            self.holds_text,
            self.mapped_any,
            self.has_sent_rows,
            self.has_rules,
        ) = Default::default();
    }

    /// Whether nothing is kept for its next events.
    #[inline]
    fn holds_nothing(&self) -> bool {
        self.held.is_empty() && self.tables.is_empty() && self.maps.is_empty() && !self.has_rules
    }

    /// Whether none of its events has been held or sent.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.holds_nothing() && !self.mapped_any
    }

    /// The replica has been sent its end, so further rows need the table maps again.
    pub(super) fn begin_again(&mut self) {
        self.held.copy_from(&self.maps);
        (self.mapped_any, self.has_sent_rows) = (false, false);
    }

    /// Holds the statement's SQL. It is only informational, so it is dropped if it is too long to
    /// hold.
    pub(super) fn text(&mut self, event: Event<'_>, options: RewriteOptions) {
        let wanted = options.annotations || event.kind() == EventType::ROWS_QUERY;
        if wanted && self.held.is_empty() && event.len() < HELD_LEN_MAX / 2 {
            self.holds_text = self.held.push(event).is_ok();
        }
    }

    fn drop_text(&mut self) {
        if std::mem::take(&mut self.holds_text) {
            self.held.drop_first();
        }
    }

    /// Whether the held text names only tables that pass. It comes with no default database, so
    /// an unqualified name counts only if the statement maps such a table.
    fn text_passes(
        &self,
        batch: &Batch,
        filter: &mut SubscriptionFilter<'_>,
    ) -> Result<bool, RewriteError> {
        let Some(event) = self.held.first(batch.format().has_checksums) else {
            return Ok(false);
        };
        let (text, dialect) = (statement_text(event), default_dialect(batch.format()));
        if filter.columns.is_some() && mixes_bare_names(text, dialect) {
            return Ok(false);
        }
        Ok(rows_query_passes(
            text,
            UNQUALIFIED,
            dialect,
            |name| match &*name.database {
                UNQUALIFIED => {
                    Ok((self.tables.iter()).any(|it| it.table.eq_ignore_ascii_case(&name.name)))
                }
                _ if (filter.columns.as_ref()).is_some_and(|it| {
                    it.hides_values_of(&name.into()) || it.may_be_view(&name.into())
                }) =>
                {
                    Ok(false)
                }
                database => filter.passes(database, &name.name),
            },
        )?)
    }
}

impl EventRewriter {
    /// A fast path: sends the transaction that starts `entries` if it is known to pass unchanged.
    /// Returns the number of events consumed, which may be zero.
    #[inline]
    pub fn whole_transaction(
        &mut self,
        batch: &Batch,
        entries: &[BatchEntry],
        sink: &mut impl EventSink,
    ) -> usize {
        let limit = (entries.first().map_or(0, |it| batch.start_of(it)) + RUN_LEN_MAX)
            .min(self.verdicts_end);
        let passes = |entry: &BatchEntry| {
            entry
                .table()
                .is_some_and(|it| self.verdicts[it] == Some(TableVerdict::Whole))
        };
        match PlainTransaction::find(batch, entries, passes) {
            Some(PlainTransaction {
                entries: entries @ [.., rows, last],
                database,
            }) if rows.kind.is_rows()
                && batch.end_of(last) <= limit
                && self.is_known_to_pass(database) =>
            {
                sink.originals(batch, entries);
                entries.len()
            }
            _ => 0,
        }
    }

    /// A fast path: sends or drops the table maps and rows at the start of `entries` that need no
    /// rewriting. Returns the number of events consumed. The next one goes to
    /// [`EventRewriter::event`].
    #[inline]
    pub fn plain_rows(
        &mut self,
        batch: &Batch,
        entries: &[BatchEntry],
        sink: &mut impl EventSink,
    ) -> usize {
        let Some(first) = entries.first().filter(|_| self.holds_nothing()) else {
            return 0;
        };
        let transaction = &mut self.transaction;
        let statement = &mut transaction.statement;
        let limit = (batch.start_of(first) + RUN_LEN_MAX).min(self.verdicts_end);
        let (mut count, mut unsent, mut mapped_any) = (0, 0, statement.mapped_any);
        for entry in entries {
            let passes = match entry.table().and_then(|table| self.verdicts[table]) {
                Some(TableVerdict::Whole) => true,
                Some(TableVerdict::Excluded) => false,
                Some(TableVerdict::HasRules) | None => break,
            };
            // The maps of a statement on several tables may have to be sent again.
            let is_only_map = || entries.get(count + 1).is_some_and(|it| it.kind.is_rows());
            if self.keeps_maps && entry.kind == EventType::TABLE_MAP && !is_only_map() {
                break;
            }
            let txn_flags = entry.txn_flags;
            if txn_flags.starts_transaction()
                || txn_flags.ends_transaction()
                || batch.end_of(entry) > limit
            {
                break;
            }
            if passes {
                transaction.kept_any |= entry.kind != EventType::TABLE_MAP;
                mapped_any = !txn_flags.ends_statement();
            } else if mapped_any && txn_flags.ends_statement() {
                break;
            } else {
                self.output.originals(batch, &entries[unsent..count], sink);
                unsent = count + 1;
            }
            count += 1;
        }
        self.output.originals(batch, &entries[unsent..count], sink);
        statement.mapped_any = mapped_any;
        count
    }

    /// Whether the transaction has begun, and nothing is kept for its next events.
    #[inline]
    pub(super) fn holds_nothing(&self) -> bool {
        let transaction = &self.transaction;
        transaction.begun && transaction.opening.is_empty() && transaction.statement.holds_nothing()
    }

    #[inline]
    pub(super) fn table_verdict(
        &mut self,
        batch: &Batch,
        table: usize,
        filter: &mut SubscriptionFilter<'_>,
    ) -> Result<TableVerdict, RewriteError> {
        if let Some(verdict) = self.verdicts[table] {
            return Ok(verdict);
        }
        let name = &batch.tables()[table];
        let verdict = match (
            filter.passes(&name.database, &name.table)?,
            &mut filter.columns,
        ) {
            (false, _) => TableVerdict::Excluded,
            (true, None) => TableVerdict::Whole,
            (true, Some(columns)) => {
                let (has_rules, end) = columns.has_rules(name);
                (self.verdicts_end, self.keeps_maps) =
                    (self.verdicts_end.min(end), columns.has_conditions);
                if has_rules {
                    TableVerdict::HasRules
                } else {
                    TableVerdict::Whole
                }
            }
        };
        Ok(*self.verdicts[table].insert(verdict))
    }

    #[inline]
    pub(super) fn table_map(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> Result<(), RewriteError> {
        let Some(table) = entry.table() else {
            return Ok(());
        };
        let verdict = self.table_verdict(batch, table, filter)?;
        let transaction = &mut self.transaction;
        let statement = &mut transaction.statement;
        if verdict != TableVerdict::Whole {
            statement.drop_text();
        }
        if verdict != TableVerdict::Excluded && self.keeps_maps {
            statement.maps.push(batch.event(entry))?;
        }
        if let (TableVerdict::HasRules, Some(columns)) = (verdict, &mut filter.columns) {
            columns.map(
                batch,
                entry,
                !std::mem::replace(&mut statement.has_rules, true),
            )?;
            // None of its rows may pass.
            return statement.held.push(batch.event(entry));
        }
        if verdict == TableVerdict::Excluded {
            return Ok(());
        }
        if transaction.begun && statement.held.is_empty() {
            statement.mapped_any = true;
            self.output.original(batch, entry, sink);
        } else {
            statement.tables.push(Arc::clone(&batch.tables()[table]));
            statement.held.push(batch.event(entry))?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn rows(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> Result<(), RewriteError> {
        let (event, table_id_len) = (batch.event(entry), batch.format().table_id_len());
        let verdict = match entry.table() {
            Some(table) => self.table_verdict(batch, table, filter)?,
            None if RowsHeader::parse(event, table_id_len)?.is_placeholder() => {
                TableVerdict::Excluded
            }
            None => {
                return Err(RewriteError::Undecidable(
                    "a rows event has no table map, so its table is unknown; read past it with \
                     an unfiltered subscription"
                        .into(),
                ));
            }
        };
        if let (TableVerdict::HasRules, Some(columns)) = (verdict, &mut filter.columns) {
            self.look_up((batch, entry), columns);
        }
        let statement = &mut self.transaction.statement;
        if verdict == TableVerdict::Whole
            && statement.holds_text
            && !statement.text_passes(batch, filter)?
        {
            statement.drop_text();
        }
        let rows = match (verdict, &mut filter.columns) {
            (TableVerdict::Whole, _) => TableRows::Unchanged,
            (TableVerdict::HasRules, Some(columns)) if self.candidates.may_pass(batch, entry) => {
                columns.rules_for(RowsHeader::parse(event, table_id_len)?)?
            }
            _ => TableRows::Dropped,
        };
        if let TableRows::Unchanged = rows {
            (
                statement.holds_text,
                statement.mapped_any,
                statement.has_sent_rows,
            ) = (false, true, true);
            self.open(sink);
            self.output.original(batch, entry, sink);
        } else if !self.rewritten_rows((batch, entry), rows, sink)? {
            // Without its end, a replica silently loses the next statement's rows.
            if entry.txn_flags.ends_statement() && self.transaction.statement.mapped_any {
                let header = EventHeader::of(event);
                self.output.synthesized(sink, |out| {
                    header.statement_end(out, entry.kind, table_id_len)
                });
            }
        }
        if entry.txn_flags.ends_statement() {
            self.transaction.statement.clear();
        }
        if entry.txn_flags.ends_transaction() && !self.transaction.begun {
            self.finish_empty(batch, entry, sink)?;
        }
        Ok(())
    }
}
