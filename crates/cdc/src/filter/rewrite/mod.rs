//! Filters binlog events by table, column and row, and repairs what dropping them breaks.
//!
//! Every transaction keeps its GTID, even if it becomes empty. The same transaction and filter
//! always give the same events, because replicas resume by counting them.

mod candidates;
mod columns;
mod emptied;
mod indexed;
mod output;
mod payload;
mod rewritten_rows;
mod row_index;
mod rows;
mod skip;
mod statement;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use binlog::DecodeError;
use binlog::batch::{Batch, BatchEntry};
use binlog::build::EventHeader;
use binlog::event::{EventType, flag};
use binlog::gtid_event::MariaGtidEvent;
use candidates::Candidates;
pub use columns::{ColumnFilter, ReplicaColumnRules};
pub use indexed::Consumed;
pub use output::EventSink;
use output::{HeldEvents, TxnOutput};
pub use payload::{FilteredPayload, repack};
pub use row_index::RowIndexCache;

use super::MatchError;
use super::statement::NameFilter;
pub use super::statement::SubscriptionFilter;
use crate::executed::{PreparedXa, commits_in_one_phase};

/// Beyond this a gap is not padded: a new relay log file costs the replica less.
const PADDING_LEN_MAX: u64 = 1 << 20;

/// What the replica that receives the events needs.
#[derive(Debug, Clone, Copy, Default)]
pub struct RewriteOptions {
    /// For a MySQL replica that follows by file and position, its server id. It adds up event
    /// lengths instead of reading positions, so dropped events must be replaced by padding.
    pub pads_for: Option<u32>,
    /// Whether MariaDB's ANNOTATE_ROWS events are wanted.
    pub annotations: bool,
}

/// What the driver must do after an event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RewriteStep {
    Continue,
    /// The transaction's length differs from that in the file, so a MySQL replica must be told its
    /// position again.
    Realign,
    /// The event ends an XA transaction that was prepared before this stream began. Call
    /// [`EventRewriter::recall_xa`] with this id, and pass the event again.
    RecallXa(String),
    /// The event is a compressed transaction that is slow to filter. Pass the result of [`repack`]
    /// to [`EventRewriter::supply`], and pass the event again.
    Repack,
}

/// Why a subscription cannot continue at an event. The caller adds the position.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RewriteError {
    #[error("{0}")]
    Undecidable(String),
    /// Not a failure: pass the event again later.
    #[error("its table's schema is still being read from the source")]
    SchemaPending,
    #[error(transparent)]
    Match(#[from] MatchError),
    #[error("{0}; read past it with an unfiltered subscription")]
    Malformed(#[from] DecodeError),
}

impl SubscriptionFilter<'_> {
    /// Whether any of a prepared XA transaction was sent, if there are no column rules.
    pub fn keeps(&mut self, xa: &PreparedXa) -> Result<bool, MatchError> {
        let mut kept = xa.has_unknown_tables;
        for name in &xa.tables {
            kept |= self.passes(&name.database, &name.table)?;
        }
        Ok(kept || self.matcher.filter().is_unfiltered(self.subscription))
    }
}

/// Filters the events for one replica connection.
#[derive(Default)]
pub struct EventRewriter {
    options: RewriteOptions,
    output: TxnOutput,
    transaction: RewrittenTxn,
    /// For each table of the current batch. Filled on first use.
    verdicts: Vec<Option<TableVerdict>>,
    /// The offset of the next DDL that may change them.
    verdicts_end: u64,
    candidates: Candidates,
    /// Whether its events were decompressed, so that no other client has their batch.
    is_in_payload: bool,
    /// Whether the filter has row conditions, as of the last verdict.
    keeps_maps: bool,
    /// For each XA transaction that is prepared, whether any of it was sent.
    prepared: HashMap<String, bool>,
    /// The last default database seen, and whether any table of it could pass.
    database: (Vec<u8>, bool),
    /// The result of [`repack`] for the payload that is passed next.
    repacked: Option<FilteredPayload>,
    /// How many bytes it has decompressed. The driver counts them as work, and resets this.
    pub decompressed_len: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TableVerdict {
    Excluded,
    Whole,
    /// It passes, and has column lists, masks or row conditions.
    HasRules,
}

#[derive(Default)]
struct RewrittenTxn {
    /// The file offset of its first event.
    start: u64,
    /// Its opening events, held back until it is known whether anything passes. An XA transaction
    /// without rows stops a replica, and MariaDB's GTID event says whether DDL follows.
    opening: HeldEvents,
    /// Whether a BEGIN, or what stands for one, has been sent.
    begun: bool,
    kept_any: bool,
    /// Whether `opening` was given an ordinary BEGIN.
    has_held_begin: bool,
    xid: String,
    statement: rows::RewrittenStatement,
}

impl EventRewriter {
    pub fn new(options: RewriteOptions) -> Self {
        Self {
            options,
            ..Self::default()
        }
    }

    /// Call this before the events of each batch, and after the filter has changed.
    pub fn begin_batch(&mut self, batch: &Batch) {
        self.verdicts.clear();
        self.verdicts.resize(batch.tables().len(), None);
        self.verdicts_end = u64::MAX;
        self.candidates.begin_batch(batch);
        self.database.0.clear();
    }

    pub fn recall_xa(&mut self, xid: String, kept: bool) {
        self.prepared.insert(xid, kept);
    }

    /// Whether any of a prepared XA transaction was sent, if it has seen the prepare.
    pub fn has_sent_xa(&self, xid: &str) -> Option<bool> {
        self.prepared.get(xid).copied()
    }

    /// Sends what the subscription receives of one event, or holds it back for a later one.
    #[inline]
    pub fn event(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> Result<RewriteStep, RewriteError> {
        if entry.txn_flags.starts_transaction() {
            self.transaction.restart(batch.start_of(entry));
            self.output.sent = 0;
        }
        if let Some(columns) = &mut filter.columns {
            columns.at.offset = batch.start_of(entry);
            if columns.at.offset >= self.verdicts_end {
                self.begin_batch(batch);
            }
        }
        if entry.kind == EventType::TRANSACTION_PAYLOAD {
            if !self.payload(batch, entry, filter, sink)? {
                return Ok(RewriteStep::Repack);
            }
        } else if let Some(xid) = self.plain_event(batch, entry, filter, sink)? {
            return Ok(RewriteStep::RecallXa(xid));
        }
        if !entry.txn_flags.ends_transaction() {
            return Ok(RewriteStep::Continue);
        }
        let original_len = batch.end_of(entry) - self.transaction.start;
        let misaligned = match self.options.pads_for {
            Some(_) => self.output.sent != original_len,
            // With GTIDs, a heartbeat can raise the replica's position, but one below it stops the
            // replica.
            None => self.output.sent > original_len,
        };
        Ok(if misaligned {
            RewriteStep::Realign
        } else {
            RewriteStep::Continue
        })
    }

    /// Returns the id of an XA transaction that must be recalled first.
    #[inline]
    fn plain_event(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        filter: &mut SubscriptionFilter<'_>,
        sink: &mut impl EventSink,
    ) -> Result<Option<String>, RewriteError> {
        let event = batch.event(entry);
        match entry.kind {
            EventType::TABLE_MAP => self.table_map(batch, entry, filter, sink)?,
            kind if kind.is_rows() => self.rows(batch, entry, filter, sink)?,
            _ if (filter.columns.as_ref()).is_some_and(|it| it.awaits_table_list(entry)) => {
                return Err(RewriteError::SchemaPending);
            }
            kind if kind.is_statement() => return self.statement(batch, entry, filter, sink),
            EventType::XID => self.finish(batch, entry, sink)?,
            EventType::XA_PREPARE => {
                if !commits_in_one_phase(event) {
                    let xid = std::mem::take(&mut self.transaction.xid);
                    self.prepared.insert(xid, self.transaction.begun);
                }
                self.finish(batch, entry, sink)?;
            }
            EventType::MARIADB_GTID if !MariaGtidEvent::parse(event)?.is_plain_transaction() => {
                self.transaction.opening.push(event)?;
            }
            EventType::MARIADB_GTID => self.begin(batch, entry, sink),
            kind if kind.is_statement_text() => {
                self.transaction.statement.text(event, self.options)
            }
            kind if kind.is_statement_context() => self.transaction.statement.held.push(event)?,
            EventType::DELETE_FILE => self.drop_statement(batch, entry, sink)?,
            EventType::INCIDENT | EventType::VIEW_CHANGE => {
                // Outside a transaction, whatever is still held back belongs to one that was dropped.
                if !entry.txn_flags.is_outside() {
                    self.open(sink);
                }
                self.output.original(batch, entry, sink);
            }
            kind if kind.is_gtid() || kind.is_file_event() => {
                self.output.original(batch, entry, sink);
            }
            // Its contents could be of any table.
            _ if event.flags() & flag::IGNORABLE != 0 => {
                if entry.txn_flags.is_outside() && self.options.pads_for.is_some() {
                    self.output
                        .synthesized(sink, |out| EventHeader::of(event).padding(out, event.len()));
                }
            }
            EventType(code) => {
                return Err(RewriteError::Undecidable(format!(
                    "the filter cannot tell which tables an event of type {code} touches; upgrade \
                     binrelay, or read past it with an unfiltered subscription"
                )));
            }
        }
        Ok(None)
    }

    fn begin(&mut self, batch: &Batch, entry: &BatchEntry, sink: &mut impl EventSink) {
        self.output.original(batch, entry, sink);
        self.transaction.begun = true;
    }

    /// Sends what was held back, since something of the transaction passes.
    #[inline]
    fn open(&mut self, sink: &mut impl EventSink) {
        self.output.release(&mut self.transaction.opening, sink);
        self.output
            .release(&mut self.transaction.statement.held, sink);
        (self.transaction.begun, self.transaction.kept_any) = (true, true);
    }

    /// Ends the transaction at its commit, rollback or prepare.
    #[inline]
    fn finish(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        sink: &mut impl EventSink,
    ) -> Result<(), RewriteError> {
        if !self.transaction.begun {
            return self.finish_empty(batch, entry, sink);
        }
        self.pad_before(batch, entry, sink);
        self.output.original(batch, entry, sink);
        Ok(())
    }

    /// Pads for what has been dropped so far. Padding must lie between BEGIN and the commit.
    #[inline]
    fn pad_before(&mut self, batch: &Batch, entry: &BatchEntry, sink: &mut impl EventSink) {
        if self.options.pads_for.is_some() {
            let offset = batch.start_of(entry);
            let owed = (offset - self.transaction.start).saturating_sub(self.output.sent);
            self.pad(
                EventHeader::of(batch.event(entry)).ending_at(offset),
                owed,
                sink,
            );
        }
    }

    fn pad(&mut self, header: EventHeader, len: u64, sink: &mut impl EventSink) {
        if (header.overhead() as u64..=PADDING_LEN_MAX).contains(&len) {
            self.output
                .synthesized(sink, |out| header.padding(out, len as usize));
        }
    }

    /// Sends an empty transaction in place of the one that ends at `entry`. At most its MySQL GTID
    /// may have been sent.
    fn finish_empty(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        sink: &mut impl EventSink,
    ) -> Result<(), RewriteError> {
        let last = EventHeader::of(batch.event(entry));
        if let Some(first) = self.transaction.opening.first(last.has_checksum)
            && first.kind() == EventType::MARIADB_GTID
        {
            let gtid = MariaGtidEvent::parse(first)?;
            self.output.synthesized(sink, |out| {
                let write_body = |body: &mut Vec<u8>| gtid.write_as_plain_transaction(body);
                EventHeader::of(first).event(out, first.kind(), first.flags(), write_body);
            });
            self.output
                .synthesized(sink, |out| last.query(out, b"", b"COMMIT"));
            return Ok(());
        }
        let skeleton_len = (last.query_len(b"BEGIN") + last.overhead() + size_of::<u64>()) as u64;
        let original_len = batch.end_of(entry) - self.transaction.start;
        let owed = match self.options.pads_for {
            Some(_) => original_len.saturating_sub(self.output.sent + skeleton_len),
            None => 0,
        };
        // A gap too small for a padding event is filled by a database name that is never used.
        let name_len = if owed < last.overhead() as u64 {
            owed as usize
        } else {
            0
        };
        let begin_end = self.transaction.start + self.output.sent + last.query_len(b"BEGIN") as u64;
        let begin = last.ending_at(begin_end + name_len as u64);
        self.output.synthesized(sink, |out| {
            begin.query(out, &[b'_'; 32][..name_len], b"BEGIN")
        });
        self.pad(last.ending_at(begin_end + owed), owed, sink);
        self.output.synthesized(sink, |out| last.xid(out, 0));
        Ok(())
    }
}

impl RewrittenTxn {
    /// Keeps the buffers, so that filtering allocates nothing.
    #[inline]
    fn restart(&mut self, start: u64) {
        self.start = start;
        self.opening.clear();
        (self.begun, self.kept_any, self.has_held_begin) = Default::default();
        self.statement.clear();
    }
}
