//! The state machine of a binlog dump: decides what a client is sent for each event of the log.
//!
//! It does no I/O and reads no clock. Its driver passes in events and the time, sends what it adds
//! to the [`EventStream`], and fulfils each [`Need`] that it returns.

mod events;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::FIRST_EVENT;
use binlog::batch::{Batch, BatchEntry};
use binlog::gtid::GtidSet;
use binlog::position::LogOffset;
use cdc::executed::PreparedXa;
use cdc::filter::rewrite::{
    ColumnFilter, EventRewriter, FilteredPayload, ReplicaColumnRules, RewriteError, RewriteOptions,
};
use cdc::filter::{Matcher, TableFilter};
use cdc::protocol::mysql::framing::PacketSummary;

use super::FAILED_OVER;
use super::gtid_skip::GtidSkipper;
use super::stream::{EventStream, FileInfo, Received};
use crate::feed::ResumePoint;

/// How many bytes one client may read or decompress before it yields to the core's other tasks.
pub(super) const WORK_LEN_MAX: u64 = 1 << 20;

/// The properties of a client that affect its stream.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct DumpClient {
    /// Its server id, if it is a replica.
    pub replica_id: Option<u32>,
    pub is_mariadb: bool,
    /// True for a MySQL replica, which computes its position by adding up event lengths.
    pub counts_bytes: bool,
    pub by_gtid: bool,
    pub stops_at_end: bool,
    /// The request flag that means ANNOTATE_ROWS on MariaDB, and heartbeat v2 on MySQL.
    pub wants_extras: bool,
    pub heartbeat_period: Option<Duration>,
}

/// How the start of a dump was chosen.
#[derive(Debug, Clone, Copy)]
pub(super) enum DumpStart {
    /// The client named this offset, which may lie inside a transaction.
    Offset(u64),
    /// By the client's GTIDs. The driver must read from the file's first event.
    Gtids { has_part_of_file: bool },
}

/// What one version of a subscription does to the stream.
#[derive(Default)]
pub(super) struct DumpFilter {
    /// The subscription's index in the matcher that [`DumpSession::handle_events`] is given.
    pub index: usize,
    /// Whether events pass through the rewriter.
    pub rewrites: bool,
    pub columns: Option<ColumnFilter>,
    /// The earlier filter under which the client began its first transaction, until that ends.
    pub first_txn: Option<EarlierFilter>,
    /// The starts of the transactions that `binrelay step` has skipped.
    pub skipped_txns: Vec<LogOffset>,
}

/// A version of the subscription that an edit has replaced. It has index 0 in `matcher`.
pub(super) struct EarlierFilter {
    pub matcher: Matcher,
    pub columns: Option<ColumnFilter>,
}

/// What the driver must do before it passes in the events that were not consumed.
pub(super) enum Need {
    /// Nothing but a flush, if the output is full.
    MoreEvents,
    /// Continue reading at this offset of the same file.
    Jump(u64),
    /// Find out whether the client was sent this prepared XA transaction, and tell
    /// [`DumpSession::handle_xa_lookup`].
    XaLookup(String),
    /// Filter the compressed transaction that comes next, for [`DumpSession::handle_payload`].
    FilteredPayload(PayloadRequest),
    /// Wait a moment, since a table's schema is still being read from the source.
    Schema,
}

/// Everything that a filtered payload depends on.
pub(super) struct PayloadRequest {
    pub at: LogOffset,
    pub filter: Arc<TableFilter>,
    pub index: usize,
    pub columns: Option<ReplicaColumnRules>,
    pub annotations: bool,
}

/// Tells which transactions a client can be sent as they are, without its session.
pub(super) struct Passthrough {
    /// Set if it asks by GTID.
    client_gtids: Option<Arc<GtidSet>>,
    takes_annotations: bool,
}

impl Passthrough {
    pub(super) fn accepts(&self, packets: &PacketSummary) -> bool {
        (self.takes_annotations || !packets.has_annotations)
            && self
                .client_gtids
                .as_ref()
                .is_none_or(|it| packets.is_new_to(it))
    }
}

/// Why the dump cannot continue.
#[derive(Debug)]
pub(super) struct SessionError {
    pub message: String,
    /// The start of the transaction, if `binrelay step` can skip it.
    pub blocked_txn: Option<LogOffset>,
}

impl From<String> for SessionError {
    fn from(message: String) -> Self {
        Self {
            message,
            blocked_txn: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum TxnState {
    Between,
    Sending,
    Skipping,
}

/// One client's dump. After [`DumpSession::start`], call [`DumpSession::set_filter`], and then the
/// `handle_` methods in the order of the log.
pub(super) struct DumpSession {
    client: DumpClient,
    file: FileInfo,
    /// The start of the first transaction to send.
    first: LogOffset,
    /// How much of that transaction the client may have.
    resume: ResumePoint,
    skipper: Option<GtidSkipper>,
    filter: DumpFilter,
    rewriter: EventRewriter,
    txn_state: TxnState,
    txn_start: u64,
    /// Whether transactions have been skipped since the client was last told its position.
    has_skipped: bool,
    sent_until: LogOffset,
    /// How many transactions it has read since [`DumpSession::take_transactions`].
    transactions: u64,
    has_emptied: bool,
    /// The last write, or the last attempt at a heartbeat.
    quiet_since: Instant,
}

impl DumpSession {
    /// Adds the opening events to `stream`. The first transaction to send starts at `first`.
    pub(super) fn start(
        client: DumpClient,
        (file, first): (FileInfo, u64),
        start: DumpStart,
        skipper: Option<GtidSkipper>,
        stream: &mut EventStream<'_>,
        now: Instant,
    ) -> Self {
        match start {
            DumpStart::Gtids { has_part_of_file } => stream.begin_file(&file, has_part_of_file),
            DumpStart::Offset(FIRST_EVENT) => stream.begin_file(&file, false),
            DumpStart::Offset(offset) => stream.continue_file(&file, offset),
        }
        let resume = match start {
            DumpStart::Offset(offset) if offset > first => {
                stream.received = match client.counts_bytes {
                    true => Received::Bytes(offset - first),
                    false => Received::UpTo(offset),
                };
                ResumePoint::Inside
            }
            _ if client.is_mariadb && client.by_gtid => ResumePoint::Unknown,
            _ => ResumePoint::AtStart,
        };
        Self {
            client,
            first: file.at(first),
            sent_until: file.at(first),
            file,
            resume,
            skipper,
            filter: DumpFilter::default(),
            rewriter: EventRewriter::new(RewriteOptions {
                pads_for: (client.replica_id).filter(|_| client.counts_bytes && !client.by_gtid),
                annotations: client.wants_extras,
            }),
            txn_state: TxnState::Between,
            txn_start: first,
            has_skipped: false,
            transactions: 0,
            has_emptied: false,
            quiet_since: now,
        }
    }

    pub(super) fn client(&self) -> &DumpClient {
        &self.client
    }

    pub(super) fn filter(&self) -> &DumpFilter {
        &self.filter
    }

    pub(super) fn is_between_transactions(&self) -> bool {
        self.txn_state == TxnState::Between
    }

    /// The client has been sent nothing of a transaction that starts here or later.
    pub(super) fn sent_until(&self) -> LogOffset {
        self.sent_until
    }

    /// `None` if the transactions from `position` on must go through the session. After sending any
    /// past it, call [`DumpSession::handle_passed`].
    pub(super) fn passthrough(
        &self,
        position: LogOffset,
        stream: &EventStream<'_>,
    ) -> Option<Passthrough> {
        let is_plain = !self.filter.rewrites
            && self.is_between_transactions()
            && position >= self.first
            && !self.has_skipped
            && !stream.has_rotated
            && stream.received == Received::Nothing;
        let client_gtids = match &self.skipper {
            _ if !is_plain => return None,
            Some(skipper) => Some(Arc::clone(skipper.remaining()?)),
            None => None,
        };
        Some(Passthrough {
            client_gtids,
            takes_annotations: self.client.wants_extras,
        })
    }

    /// The transactions up to `offset` were sent past the session, at `time`.
    pub(super) fn handle_passed(&mut self, offset: u64, time: Instant) {
        (self.sent_until, self.quiet_since) = (self.sent_until.max(self.file.at(offset)), time);
    }

    /// Whether the client ignores surplus heartbeats. A client that is not a replica may take one to
    /// mean that it has caught up, or fail on it.
    pub(super) fn takes_padding(&self) -> bool {
        self.client.replica_id.is_some() && self.client.heartbeat_period.is_some()
    }

    /// Adds heartbeats until the next packet has the number `sequence`. The next event is at `offset`.
    pub(super) fn pad_to(&self, sequence: u8, offset: u64, stream: &mut EventStream<'_>) {
        for _ in 0..sequence.wrapping_sub(stream.packets.sequence()) {
            stream.heartbeat(
                &self.file,
                offset,
                self.client.wants_extras && !self.client.is_mariadb,
            );
        }
    }

    /// How many bytes were decompressed since the last call.
    pub(super) fn take_decompressed_len(&mut self) -> u64 {
        std::mem::take(&mut self.rewriter.decompressed_len)
    }

    /// How many transactions it has read since the last call.
    pub(super) fn take_transactions(&mut self) -> u64 {
        std::mem::take(&mut self.transactions)
    }

    /// Whether the row index ruled out whole transactions among the latest events. Such a client is
    /// sent little of the log.
    pub(super) fn has_emptied(&self) -> bool {
        self.has_emptied
    }

    /// Where a new filter takes effect when the driver is at `position`, and how much the client
    /// may have of the transaction there.
    pub(super) fn filter_start(&self, position: LogOffset) -> (LogOffset, ResumePoint) {
        match position > self.first && self.filter.first_txn.is_none() {
            true => (position, ResumePoint::AtStart),
            false => (self.first, self.resume),
        }
    }

    /// `at` comes from [`DumpSession::filter_start`], and `prepared` is the XA state there.
    pub(super) fn set_filter(
        &mut self,
        mut filter: DumpFilter,
        at: LogOffset,
        prepared: &BTreeMap<String, PreparedXa>,
    ) {
        debug_assert!(self.is_between_transactions());
        // An XA COMMIT must be treated as its prepare was.
        for (xid, xa) in prepared {
            if self.filter.rewrites {
                filter.rewrites = true;
            } else if xa.at >= self.first {
                self.rewriter.recall_xa(xid.clone(), true);
            }
        }
        if filter.first_txn.is_some() {
            let offset = at.offset + 1;
            self.sent_until = self.sent_until.max(LogOffset { offset, ..at });
        }
        self.filter = filter;
    }

    pub(super) fn handle_next_file(
        &mut self,
        file: FileInfo,
        stream: &mut EventStream<'_>,
    ) -> Result<(), SessionError> {
        if file.timeline != self.file.timeline && !self.client.by_gtid {
            return Err(FAILED_OVER.to_owned().into());
        }
        stream.begin_file(&file, false);
        (self.file, self.has_skipped) = (file, false);
        Ok(())
    }

    /// The log has no events from `offset` on, for now.
    pub(super) fn handle_log_end(&mut self, offset: u64, stream: &mut EventStream<'_>) {
        self.report_skipped(offset, stream);
    }

    /// The output has been written to the client.
    pub(super) fn handle_flush(&mut self, now: Instant) {
        self.quiet_since = now;
    }

    /// How long until [`DumpSession::handle_timeout`] is due, if the client wants heartbeats.
    pub(super) fn heartbeat_delay(&self, now: Instant) -> Option<Duration> {
        Some((self.client.heartbeat_period?).saturating_sub(now - self.quiet_since))
    }

    /// Adds a heartbeat if one is due, and returns whether it was. The next event is at `offset`.
    pub(super) fn handle_timeout(
        &mut self,
        now: Instant,
        offset: u64,
        stream: &mut EventStream<'_>,
    ) -> bool {
        if self.heartbeat_delay(now) != Some(Duration::ZERO) {
            return false;
        }
        // Even if none may be sent now, so that the next attempt waits a full period.
        self.quiet_since = now;
        // Inside a transaction, a heartbeat that jumps ahead hangs a parallel 5.7 applier.
        let offset = match self.client.counts_bytes && self.txn_state == TxnState::Sending {
            true => stream.counted_offset(),
            false => offset,
        };
        if stream.received == Received::Nothing {
            let supports_v2 = self.client.wants_extras && !self.client.is_mariadb;
            stream.heartbeat(&self.file, offset, supports_v2);
        }
        true
    }

    /// The answer to [`Need::XaLookup`].
    pub(super) fn handle_xa_lookup(&mut self, xid: String, was_sent: bool) {
        self.rewriter.recall_xa(xid, was_sent);
    }

    /// The answer to [`Need::FilteredPayload`], for the event at `entry`.
    pub(super) fn handle_payload(
        &mut self,
        payload: Result<FilteredPayload, RewriteError>,
        batch: &Batch,
        entry: &BatchEntry,
        stream: &mut EventStream<'_>,
    ) -> Result<(), SessionError> {
        let supplied = payload.map(|payload| self.rewriter.supply(payload));
        supplied.map_err(|cause| {
            self.abort_transaction(stream);
            self.blocked_at(batch, entry, cause)
        })
    }

    /// A replica that has none of the transaction can receive all of it under a fixed filter.
    #[cold]
    fn abort_transaction(&mut self, stream: &mut EventStream<'_>) {
        if self.txn_state != TxnState::Sending {
            return;
        }
        // MariaDB by GTID would skip as many events as it has, unless its applier stops too.
        if !stream.packets.roll_back() && self.client.is_mariadb && self.client.by_gtid {
            stream.incident("binrelay stopped inside a transaction; see Last_IO_Error");
        }
        self.sent_until = self.file.at(self.txn_start);
    }

    /// If transactions were skipped by GTID, tells the client that the stream is now at `offset`.
    fn report_skipped(&mut self, offset: u64, stream: &mut EventStream<'_>) {
        match std::mem::take(&mut self.has_skipped) {
            true if self.client.is_mariadb => stream.fake_gtid_list(offset),
            true => stream.heartbeat(&self.file, offset, self.client.wants_extras),
            false => {}
        }
    }

    /// As [`DumpSession::stopped_at`], for an error that skipping the transaction would avoid.
    #[cold]
    fn blocked_at(&self, batch: &Batch, entry: &BatchEntry, cause: RewriteError) -> SessionError {
        let mut error = self.stopped_at(batch, entry, cause);
        if !entry.txn_flags.is_outside() {
            error.message += "; `binrelay step` skips the transaction";
            error.blocked_txn = Some(self.file.at(self.txn_start));
        }
        error
    }

    #[cold]
    fn stopped_at(&self, batch: &Batch, entry: &BatchEntry, cause: impl Display) -> SessionError {
        let (name, start, end) = (&self.file.name, batch.start_of(entry), batch.end_of(entry));
        let mut message = format!("stopped at {name}:{start}: {cause}");
        if entry.txn_flags.ends_transaction() {
            message += &format!(" (the next transaction is at offset {end})");
        }
        message.into()
    }
}
