//! Passes the events of a batch through a dump's session.

use std::sync::Arc;

use binlog::batch::{Batch, BatchEntry};
use binlog::event::EventType;
use binlog::gtid_event::gtid_of;
use cdc::filter::Matcher;
use cdc::filter::rewrite::{
    ColumnFilter, EventSink, RewriteError, RewriteStep, SubscriptionFilter,
};

use super::{DumpSession, Need, PayloadRequest, SessionError, TxnState, WORK_LEN_MAX};
use crate::server::mysql::dump::stream::{EventStream, Received};

impl DumpSession {
    /// Consumes the leading events of `entries`, which must not be empty, and returns their number.
    /// It stops early if the output is full, or for a [`Need`].
    pub(in crate::server::mysql::dump) fn handle_events(
        &mut self,
        batch: &Batch,
        entries: &[BatchEntry],
        matcher: &mut Matcher,
        stream: &mut EventStream<'_>,
    ) -> (usize, Result<Need, SessionError>) {
        let mut count = 0;
        let (mut earlier, mut columns) = (self.filter.first_txn.take(), self.filter.columns.take());
        let uses_earlier = earlier.is_some();
        let (matcher, subscription, mut in_use) = match &mut earlier {
            Some(it) => (&mut it.matcher, 0, it.columns.as_mut()),
            None => (matcher, self.filter.index, columns.as_mut()),
        };
        if let Some(columns) = &mut in_use {
            columns.at.file = self.file.number;
            if self.client.replica_id.is_some() {
                stream.allow_overrun(self.client.is_mariadb);
            }
        }
        let mut filter = SubscriptionFilter {
            matcher,
            subscription,
            columns: in_use,
        };
        let need = self.send_events(
            (batch, entries),
            &mut count,
            (&mut filter, uses_earlier),
            stream,
        );
        filter.columns.into_iter().for_each(ColumnFilter::end_batch);
        let has_ended_txn = entries[..count]
            .last()
            .is_some_and(|it| it.txn_flags.ends_transaction());
        (self.filter.first_txn, self.filter.columns) =
            (earlier.filter(|_| !has_ended_txn), columns);
        let end = match entries.get(count) {
            Some(next) => batch.start_of(next),
            None => batch.end_of(&entries[count - 1]),
        };
        self.sent_until = self.sent_until.max(self.file.at(end));
        (count, need.inspect_err(|_| self.abort_transaction(stream)))
    }

    /// Counts the events that it consumes in `done`.
    fn send_events(
        &mut self,
        (batch, entries): (&Batch, &[BatchEntry]),
        done: &mut usize,
        (filter, uses_earlier): (&mut SubscriptionFilter<'_>, bool),
        stream: &mut EventStream<'_>,
    ) -> Result<Need, SessionError> {
        let was_unfiltered =
            uses_earlier && filter.matcher.filter().is_unfiltered(0) && filter.columns.is_none();
        let rewrites = self.filter.rewrites && !was_unfiltered;
        let sends_everything = !self.filter.rewrites && self.skipper.is_none();
        self.has_emptied = false;
        self.rewriter.begin_batch(batch);
        (self.rewriter).repeat_lookups((batch, &entries[*done]), filter);
        let mut need = Need::MoreEvents;
        while let Some(mut entry) = entries.get(*done) {
            if sends_everything && self.send_plain(batch, &entries[*done..], done, stream) {
                match stream.packets.needs_flush() {
                    true => break,
                    false => continue,
                }
            }
            if self.txn_state == TxnState::Between || entry.txn_flags.starts_transaction() {
                if self.file.at(batch.start_of(entry)) < self.first && !is_file_header(entry) {
                    (need, self.has_skipped) = (Need::Jump(self.first.offset), true);
                    break;
                }
                self.txn_state = self.begin_transaction(batch, entry, stream)?;
                self.txn_start = batch.start_of(entry);
                stream.packets.set_savepoint();
            }
            if self.txn_state == TxnState::Sending {
                if let count @ 1.. = self.send_in_bulk(
                    (batch, &entries[*done..]),
                    rewrites,
                    (filter, uses_earlier),
                    stream,
                ) {
                    *done += count - 1;
                    entry = &entries[*done];
                } else if !rewrites {
                    if entry.kind != EventType::ANNOTATE_ROWS || self.client.wants_extras {
                        stream.original(batch, entry);
                    }
                } else if let Some(first) = self.rewrite(batch, entry, filter, stream)? {
                    need = first;
                    break;
                }
            }
            *done += 1;
            if entry.txn_flags.ends_at_boundary() {
                self.end_transaction(entry, stream)?;
                if uses_earlier && entry.txn_flags.ends_transaction() {
                    return Ok(Need::MoreEvents);
                }
            }
            if !entry.txn_flags.starts_transaction()
                && (stream.packets.needs_flush() || self.rewriter.decompressed_len >= WORK_LEN_MAX)
            {
                break;
            }
        }
        Ok(need)
    }

    /// The fast path for a client that gets every event. Returns false if it sent none.
    fn send_plain(
        &mut self,
        batch: &Batch,
        entries: &[BatchEntry],
        done: &mut usize,
        stream: &mut EventStream<'_>,
    ) -> bool {
        if stream.received != Received::Nothing {
            return false;
        }
        let count = stream.packets.push_plain(batch, entries);
        let Some(last) = entries[..count].last() else {
            return false;
        };
        self.txn_state = match last.txn_flags.ends_at_boundary() {
            true => TxnState::Between,
            false => TxnState::Sending,
        };
        let commits = (entries[..count].iter()).filter(|it| it.txn_flags.ends_transaction());
        self.transactions += commits.count() as u64;
        *done += count;
        true
    }

    /// The fast path for the events of one transaction whose contents need not be read. Returns how
    /// many it consumed.
    #[inline]
    fn send_in_bulk(
        &mut self,
        (batch, entries): (&Batch, &[BatchEntry]),
        rewrites: bool,
        (filter, uses_earlier): (&mut SubscriptionFilter<'_>, bool),
        stream: &mut EventStream<'_>,
    ) -> usize {
        match (entries.first()).is_some_and(|it| it.txn_flags.starts_transaction()) {
            _ if !rewrites => stream.leading_rows(batch, entries),
            true if !self.filter.skipped_txns.is_empty() => 0,
            true => match self.rewriter.whole_transaction(batch, entries, stream) {
                0 => self.send_emptied((batch, entries), (filter, uses_earlier), stream),
                count => count,
            },
            false => match self.rewriter.plain_rows(batch, entries, stream) {
                0 => (self.rewriter).statements_with_rules((batch, entries), filter, stream),
                count => count,
            },
        }
    }

    /// Sends the leading transactions of which the row index lets nothing pass.
    #[inline]
    fn send_emptied(
        &mut self,
        (batch, entries): (&Batch, &[BatchEntry]),
        (filter, uses_earlier): (&mut SubscriptionFilter<'_>, bool),
        stream: &mut EventStream<'_>,
    ) -> usize {
        if stream.received != Received::Nothing || uses_earlier {
            return 0;
        }
        let consumed = self.rewriter.emptied_transactions(
            (batch, entries),
            filter,
            |packets| self.skipper.as_ref().is_none_or(|it| it.lacks_all(packets)),
            |packets| stream.packets.push_packets(packets),
        );
        consumed.map_or(0, |it| {
            // The caller ends the last one.
            self.transactions += it.transactions as u64 - 1;
            self.has_emptied = true;
            it.events
        })
    }

    /// Filters one event. If it returns a need, the event must be passed in again.
    #[inline]
    fn rewrite(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        filter: &mut SubscriptionFilter<'_>,
        stream: &mut EventStream<'_>,
    ) -> Result<Option<Need>, SessionError> {
        let step = match (self.filter.skipped_txns).contains(&self.file.at(self.txn_start)) {
            true => self.rewriter.skipped_event(batch, entry, stream),
            false => self.rewriter.event(batch, entry, filter, stream),
        };
        if matches!(step, Err(RewriteError::SchemaPending)) {
            return Ok(Some(Need::Schema));
        }
        match step.map_err(|cause| self.blocked_at(batch, entry, cause))? {
            RewriteStep::RecallXa(xid) => return Ok(Some(Need::XaLookup(xid))),
            RewriteStep::Repack => {
                return Ok(Some(Need::FilteredPayload(PayloadRequest {
                    at: self.file.at(batch.start_of(entry)),
                    filter: Arc::clone(filter.matcher.filter()),
                    index: filter.subscription,
                    columns: filter.columns.as_ref().map(|it| it.rules.clone()),
                    annotations: self.client.wants_extras,
                })));
            }
            RewriteStep::Realign
                if self.client.counts_bytes
                    && stream.received == Received::Nothing
                    && stream.needs_realignment(batch.end_of(entry)) =>
            {
                stream.continue_file(&self.file, batch.end_of(entry));
            }
            RewriteStep::Realign | RewriteStep::Continue => {}
        }
        Ok(None)
    }

    /// Decides whether the client gets the transaction, or the standalone event, at `entry`.
    #[inline]
    fn begin_transaction(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        stream: &mut EventStream<'_>,
    ) -> Result<TxnState, SessionError> {
        let Some(skipper) = &mut self.skipper else {
            return Ok(TxnState::Sending);
        };
        if entry.txn_flags.starts_transaction() {
            match gtid_of(batch.event(entry)).map(|gtid| gtid.map(|gtid| skipper.skips(&gtid))) {
                Ok(Some(true)) => {
                    self.has_skipped = true;
                    return Ok(TxnState::Skipping);
                }
                Ok(Some(false)) => {}
                Ok(None) => {
                    let cause = "the transaction has no GTID; replicate by file and position";
                    return Err(self.stopped_at(batch, entry, cause));
                }
                Err(cause) => return Err(self.stopped_at(batch, entry, cause)),
            }
        }
        self.report_skipped(batch.start_of(entry), stream);
        Ok(TxnState::Sending)
    }

    #[inline]
    fn end_transaction(
        &mut self,
        entry: &BatchEntry,
        stream: &mut EventStream<'_>,
    ) -> Result<(), SessionError> {
        self.txn_state = TxnState::Between;
        self.transactions += u64::from(entry.txn_flags.ends_transaction());
        stream.has_rotated = entry.kind == EventType::ROTATE;
        match std::mem::replace(&mut stream.received, Received::Nothing) {
            Received::Nothing | Received::UpTo(_) => Ok(()),
            Received::Bytes(_) | Received::Mismatch => Err(SessionError::from(format!(
                "the replica asks for an offset inside the transaction at {}:{}, where no event \
                 of this subscription starts; point it at the position that it has executed",
                self.file.name, self.first.offset
            ))),
        }
    }
}

/// Whether the event is one of those at the start of a file that every GTID client receives.
fn is_file_header(entry: &BatchEntry) -> bool {
    matches!(
        entry.kind,
        EventType::PREVIOUS_GTIDS | EventType::MARIADB_GTID_LIST | EventType::START_ENCRYPTION
    )
}
