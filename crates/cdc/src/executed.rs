//! The state of a log at a transaction boundary: executed GTIDs and prepared XA transactions.

use std::collections::{BTreeMap, BTreeSet};

use binlog::batch::{Batch, BatchEntry, TxnFlags};
use binlog::compressed::{self, TransactionPayload};
use binlog::event::{Event, EventType};
use binlog::gtid::{Gtid, GtidSet};
use binlog::gtid_event::{self, MariaGtidEvent};
use binlog::position::LogOffset;
use binlog::query::{QueryEvent, TxnControl};
use binlog::table::TableName;
use binlog::{DecodeError, InvalidEvent};
use serde::{Deserialize, Serialize};

use crate::limits;
use crate::sql;

/// An XA transaction that is prepared, and neither committed nor rolled back.
///
/// XA COMMIT names no table, and may come files later.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PreparedXa {
    /// Where the transaction that prepared it starts.
    pub at: LogOffset,
    /// The tables that it changes.
    pub tables: BTreeSet<TableName>,
    /// Whether it also holds a statement whose tables cannot be determined.
    pub has_unknown_tables: bool,
}

/// What a log has executed up to some transaction boundary. It is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExecutedState {
    /// How many transactions the log has received, across files and timelines.
    pub transactions: u64,
    pub gtids: GtidSet,
    /// The latest commit time so far, in seconds since 1970.
    pub timestamp: u32,
    /// By XID, as the server prints it.
    pub prepared: BTreeMap<String, PreparedXa>,
}

/// The transaction that has started and not ended.
#[derive(Debug, Default)]
struct OpenTxn {
    start: u64,
    gtid: Option<Gtid>,
    xa: Option<PreparedXa>,
    xid: String,
    resolves_xa: bool,
}

/// Follows events and maintains their [`ExecutedState`], which changes only when a transaction
/// ends.
#[derive(Debug, Default)]
pub struct TxnTracker {
    progress: ExecutedState,
    open: OpenTxn,
}

impl TxnTracker {
    pub fn new(progress: ExecutedState) -> Self {
        Self {
            progress,
            open: OpenTxn::default(),
        }
    }

    /// Whether [`TxnTracker::observe`] has no use for the event. Only XA needs the tables of rows.
    #[inline(always)]
    pub fn ignores(&self, entry: &BatchEntry) -> bool {
        (entry.is_plain_change() || entry.txn_flags == TxnFlags::COMMON_BEGIN)
            && self.open.xa.is_none()
    }

    pub fn executed(&self) -> &ExecutedState {
        &self.progress
    }

    #[inline(always)]
    pub fn observe(
        &mut self,
        file: u64,
        batch: &Batch,
        entry: &BatchEntry,
    ) -> Result<(), InvalidEvent> {
        match self.ignores(entry) {
            true => Ok(()),
            false => self.observe_closely(file, batch, entry),
        }
    }

    /// Replaces [`TxnTracker::observe`] for all events of a plain transaction.
    #[inline(always)]
    pub(crate) fn commit_plain(&mut self, gtid: Option<&Gtid>, timestamp: u32) {
        let progress = &mut self.progress;
        progress.transactions += 1;
        progress.timestamp = progress.timestamp.max(timestamp);
        if let Some(gtid) = gtid {
            progress.gtids.add(gtid);
        }
    }

    fn observe_closely(
        &mut self,
        file: u64,
        batch: &Batch,
        entry: &BatchEntry,
    ) -> Result<(), InvalidEvent> {
        if entry.txn_flags.starts_transaction() {
            self.open = OpenTxn {
                start: batch.start_of(entry),
                ..OpenTxn::default()
            };
        }
        self.inspect(batch, entry)
            .map_err(|cause| cause.at(batch.start_of(entry)))?;
        if entry.txn_flags.ends_transaction() {
            self.commit(file, batch.event(entry).timestamp());
        }
        Ok(())
    }

    #[inline(always)]
    fn inspect(&mut self, batch: &Batch, entry: &BatchEntry) -> Result<(), DecodeError> {
        let event = batch.event(entry);
        match entry.kind {
            EventType::MARIADB_GTID => {
                let opening = MariaGtidEvent::parse(event)?;
                self.open.gtid = Some(Gtid::Maria(opening.gtid));
                self.open.xa = opening.prepares_xa().then(PreparedXa::default);
            }
            EventType::GTID | EventType::TAGGED_GTID => {
                self.open.gtid = gtid_event::gtid_of(event)?
            }
            EventType::PREVIOUS_GTIDS | EventType::MARIADB_GTID_LIST => {
                self.progress
                    .gtids
                    .add_all(&gtid_event::previous_gtids(event)?.unwrap_or_default());
            }
            kind if kind.is_rows() => {
                if let (Some(xa), Some(table)) = (&mut self.open.xa, entry.table()) {
                    xa.tables.insert(TableName::clone(&batch.tables()[table]));
                }
            }
            EventType::XA_PREPARE if commits_in_one_phase(event) => self.open.xa = None,
            EventType::TRANSACTION_PAYLOAD => self.inspect_payload(batch, event)?,
            kind if kind.is_statement() => {
                self.inspect_statement(batch, QueryEvent::parse(event)?)?
            }
            _ => {}
        }
        Ok(())
    }

    fn inspect_statement(
        &mut self,
        batch: &Batch,
        query: QueryEvent<'_>,
    ) -> Result<(), DecodeError> {
        let open = &mut self.open;
        match (query.control(), &mut open.xa) {
            (Some(TxnControl::XaStart(_)), xa) => *xa = Some(PreparedXa::default()),
            (Some(TxnControl::XaEnd(xid)), _) => open.xid = xid_key(xid),
            (Some(TxnControl::XaCommit(xid) | TxnControl::XaRollback(xid)), _) => {
                open.xid = xid_key(xid);
                open.resolves_xa = true;
            }
            (None, Some(xa)) => {
                let database = String::from_utf8_lossy(query.database);
                let dialect = query.dialect(batch.format());
                let statement = sql::classify(&query.text(limits::get())?, &database, dialect);
                xa.has_unknown_tables |= statement.tables().is_none();
                xa.tables
                    .extend(statement.written().into_iter().map(TableName::from));
            }
            _ => {}
        }
        Ok(())
    }

    /// Decompresses only the transactions that turn out to be XA.
    fn inspect_payload(&mut self, batch: &Batch, event: Event<'_>) -> Result<(), DecodeError> {
        let first = compressed::first_inner_event(event, limits::get())?;
        let first = Event::whole(&first, false)?;
        if first.kind() != EventType::QUERY
            || QueryEvent::parse(first)?.control() == Some(TxnControl::Begin)
        {
            return Ok(());
        }
        let mut payload = TransactionPayload::open(event, batch.format(), limits::get())?;
        while let Some(inner) = payload.next_batch()? {
            for entry in inner.entries() {
                self.inspect(&inner, entry)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn commit(&mut self, file: u64, timestamp: u32) {
        let gtid = self.open.gtid.take();
        self.commit_plain(gtid.as_ref(), timestamp);
        let (progress, open) = (&mut self.progress, &mut self.open);
        if open.resolves_xa {
            progress.prepared.remove(&open.xid);
        } else if let Some(xa) = open.xa.take() {
            let at = LogOffset {
                file,
                offset: open.start,
            };
            progress
                .prepared
                .insert(std::mem::take(&mut open.xid), PreparedXa { at, ..xa });
        }
    }
}

/// Whether an XA_PREPARE event stands for `XA COMMIT ... ONE PHASE`.
pub(crate) fn commits_in_one_phase(event: Event<'_>) -> bool {
    event
        .body()
        .first()
        .is_some_and(|&one_phase| one_phase != 0)
}

/// The key in [`ExecutedState::prepared`] for the id in an XA statement.
pub(crate) fn xid_key(xid: &[u8]) -> String {
    String::from_utf8_lossy(xid).into_owned()
}
