//! Events that hold a statement: transaction control, DDL, and changes in statement format.

use binlog::DecodeError;
use binlog::batch::{Batch, BatchEntry};
use binlog::event::Event;
use binlog::query::{self, QueryEvent, TxnControl};

use super::{EventRewriter, EventSink, RewriteError, SubscriptionFilter};
use crate::executed::xid_key;
use crate::filter::statement::{NameFilter, StatementVerdict};
use crate::limits;

impl EventRewriter {
    /// Returns the id of an XA transaction that must be recalled first.
    #[inline]
    pub(super) fn statement(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> Result<Option<String>, RewriteError> {
        let event = batch.event(entry);
        let query = QueryEvent::parse(event)?;
        match query.control() {
            Some(TxnControl::Begin) if self.holds_begin(filter) => {
                let mut blanked = Vec::new();
                let begin = match self.shows_database(query, filter)? {
                    true => event,
                    false => {
                        blank_database(&mut blanked, event, query)?;
                        Event::whole(&blanked, event.has_checksum())?
                    }
                };
                self.transaction.opening.push(begin)?;
                self.transaction.has_held_begin = true;
            }
            Some(TxnControl::Begin) => {
                self.control(batch, entry, query, filter, sink)?;
                self.transaction.begun = true;
            }
            Some(TxnControl::Commit | TxnControl::Rollback) if self.transaction.begun => {
                self.pad_before(batch, entry, sink);
                self.control(batch, entry, query, filter, sink)?;
            }
            Some(TxnControl::Commit | TxnControl::Rollback) => {
                self.finish_empty(batch, entry, sink)?
            }
            Some(TxnControl::XaStart(_)) => self.transaction.opening.push(event)?,
            Some(TxnControl::XaEnd(xid)) => {
                self.transaction.xid = xid_key(xid);
                if self.transaction.begun {
                    self.finish(batch, entry, sink)?;
                }
            }
            Some(TxnControl::XaCommit(xid) | TxnControl::XaRollback(xid)) => {
                match self.prepared.remove(&xid_key(xid)) {
                    Some(true) => self.keep_statement(batch, entry, sink),
                    Some(false) => self.drop_statement(batch, entry, sink)?,
                    None => return Ok(Some(xid_key(xid))),
                }
            }
            None => self.filter_statement(batch, entry, query, filter, sink)?,
        }
        Ok(None)
    }

    /// Sends a BEGIN, COMMIT or savepoint. Its default database is blanked if the filter excludes
    /// that.
    #[inline]
    fn control(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        query: QueryEvent<'_>,
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> Result<(), RewriteError> {
        if self.shows_database(query, filter)? {
            self.output.original(batch, entry, sink);
            return Ok(());
        }
        let event = batch.event(entry);
        Ok((self.output).synthesized(sink, |out| blank_database(out, event, query))?)
    }

    #[inline]
    fn shows_database(
        &mut self,
        query: QueryEvent<'_>,
        filter: &mut SubscriptionFilter<'_>,
    ) -> Result<bool, RewriteError> {
        Ok(query.database.is_empty() || self.database_may_pass(query.database, filter)?)
    }

    /// Row conditions can empty nearly every transaction, and an empty one gets a shorter BEGIN.
    #[inline]
    fn holds_begin(&self, filter: &SubscriptionFilter<'_>) -> bool {
        filter.columns.as_ref().is_some_and(|it| it.has_conditions)
            && !self.is_in_payload
            && !self.transaction.begun
            && self.transaction.opening.is_empty()
    }

    /// Whether a BEGIN with this default database can be sent as it is, without asking the filter.
    #[inline]
    pub(super) fn is_known_to_pass(&self, database: &[u8]) -> bool {
        database.is_empty() || (self.database.1 && database == self.database.0)
    }

    #[inline]
    fn database_may_pass(
        &mut self,
        database: &[u8],
        filter: &mut SubscriptionFilter<'_>,
    ) -> Result<bool, RewriteError> {
        if self.database.0 != database {
            let name = String::from_utf8_lossy(database);
            self.database.1 = filter.database_may_pass(&name)?;
            database.clone_into(&mut self.database.0);
        }
        Ok(self.database.1)
    }

    fn filter_statement(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        query: QueryEvent<'_>,
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> Result<(), RewriteError> {
        let (event, text) = (batch.event(entry), query.text(limits::get())?);
        if text.starts_with(b"SAVEPOINT ") || text.starts_with(b"ROLLBACK TO ") {
            // Holding them too would limit their number.
            if self.transaction.has_held_begin {
                self.output.release(&mut self.transaction.opening, sink);
                self.transaction.begun = true;
            }
            // These alone are no reason to send an XA transaction.
            return match self.transaction.opening.is_empty() {
                true => self.control(batch, entry, query, filter, sink),
                false => self.transaction.opening.push(event),
            };
        }
        let database = String::from_utf8_lossy(query.database);
        let dialect = query.dialect(batch.format());
        match filter.statement_verdict(&text, &database, dialect) {
            StatementVerdict::Keep => self.keep_statement(batch, entry, sink),
            StatementVerdict::Drop => self.drop_statement(batch, entry, sink)?,
            StatementVerdict::Rewrite(text) => {
                self.open(sink);
                self.output.synthesized(sink, |out| {
                    query::rewrite(out, event, query.database, &text)
                })?;
            }
            StatementVerdict::Stop(reason) => return Err(RewriteError::Undecidable(reason)),
        }
        Ok(())
    }

    fn keep_statement(&mut self, batch: &Batch, entry: &BatchEntry, sink: &mut impl EventSink) {
        self.open(sink);
        self.output.original(batch, entry, sink);
    }

    pub(super) fn drop_statement(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        sink: &mut impl EventSink,
    ) -> Result<(), RewriteError> {
        self.transaction.statement.clear();
        if entry.txn_flags.ends_transaction() {
            self.finish_empty(batch, entry, sink)?;
        }
        Ok(())
    }
}

fn blank_database(
    out: &mut Vec<u8>,
    event: Event<'_>,
    query: QueryEvent<'_>,
) -> Result<(), DecodeError> {
    let blank = &[b'_'; 255][..query.database.len()];
    query::rewrite(out, event, blank, query.raw_text)
}
