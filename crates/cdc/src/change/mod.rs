//! The change stream that `tail`, Canal clients and sinks share, and its formats.
//!
//! A driver calls [`ChangeStream::advance`] and does what each [`StreamStep`] asks. Each
//! transaction is first prescanned to its end, and then its committed part is decoded and
//! delivered.

mod checkpoint;
mod decoder;
pub mod format;
pub mod layout;
pub mod parallel;
mod prescan;
pub mod rules;
mod segment;
mod selection;
mod skipper;
mod splitter;
pub mod statement;
mod stream;
pub(crate) mod tables;
#[cfg(test)]
mod tests;
pub mod text;

use std::cmp::Ordering;
use std::fmt::Display;

use binlog::format::FormatDescription;
use binlog::gtid::{Gtid, GtidSet};
use binlog::gtid_event::CommitOrder;
use binlog::position::LogOffset;
use binlog::rows::{Cell, Operation, RowBlock, RowImage, RowsEventParts};
use serde::{Deserialize, Serialize};

pub use self::checkpoint::{Checkpoint, file_id};
pub(crate) use self::decoder::RewrittenRows;
use self::layout::TableLayout;
pub use self::selection::TableSelection;
use self::statement::{CanalEventType, StatementChange};
pub use self::stream::{ChangeStream, StopCondition, StreamConfig, StreamStep};
use crate::counter::is_boundary;
use crate::snapshot::{ChunkMarks, Definition, SnapshotReason, SnapshotStart};

/// The position at which a stream resumes. It counts the log's events and rows, so no filter
/// affects it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResumeToken {
    /// Where the transaction starts. For the rows of an XA transaction, where its commit does.
    pub at: LogOffset,
    /// Snapshot entries at `at` come before that transaction. If this is not zero, those with lower
    /// numbers are delivered, and the next two fields count in the entry with this number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshot_entry: u64,
    /// How many of its events are already delivered, including those inside a compressed
    /// transaction.
    pub event: u64,
    /// How many rows of the next event are already delivered.
    pub row: u32,
}

impl ResumeToken {
    /// The token between transactions at `at`.
    pub fn before(at: LogOffset) -> Self {
        Self {
            at,
            ..Self::default()
        }
    }

    #[inline]
    fn sort_key(&self) -> (LogOffset, u64, u64, u32) {
        let entry = match (self.snapshot_entry, is_boundary(*self)) {
            (0, false) => u64::MAX,
            (entry, _) => entry,
        };
        (self.at, entry, self.event, self.row)
    }
}

impl Ord for ResumeToken {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.sort_key().cmp(&other.sort_key())
    }
}

impl PartialOrd for ResumeToken {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Why a stream cannot continue, and where.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{file}, offset {offset}: {cause}")]
pub struct StreamError {
    pub file: String,
    pub offset: u64,
    pub cause: String,
}

/// An event's position and header. Inside a compressed transaction, `offset` and `len` are those of
/// the payload event.
#[derive(Debug, Clone, Copy, Default)]
pub struct EventInfo {
    pub offset: u64,
    pub len: u32,
    pub server_id: u32,
    /// Seconds since 1970.
    pub timestamp: u32,
}

impl EventInfo {
    fn stop(&self, file: &str, cause: impl Display) -> StreamError {
        StreamError {
            file: file.to_owned(),
            offset: self.offset,
            cause: cause.to_string(),
        }
    }
}

/// What a transaction's GTID and BEGIN events say about it.
#[derive(Debug, Clone, Default)]
pub struct TxnInfo {
    pub gtid: Option<Gtid>,
    pub order: CommitOrder,
    pub thread: Option<u32>,
    /// The id of an XA transaction, as the server prints it.
    pub xa: Option<String>,
    /// Only for a mirror: the last time zone that was logged. A replica computes generated columns
    /// in it.
    pub time_zone: Vec<u8>,
    /// Set if the changes are read by a snapshot, and not from the log.
    pub snapshot: Option<SnapshotInfo>,
}

/// Where a change stands in a snapshot.
#[derive(Debug, Clone, Copy)]
pub struct SnapshotInfo {
    pub reason: SnapshotReason,
    /// Of the whole chunk. [`Rows::marks`] has those of one row.
    marks: ChunkMarks,
}

/// One entry of the stream.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub body: ChangeBody<'a>,
    pub file: &'a str,
    pub event_info: EventInfo,
    pub transaction: &'a TxnInfo,
    /// The executed GTID set, including this transaction.
    pub gtids: &'a GtidSet,
    /// When the transaction committed, or a snapshot read the rows, in seconds since 1970.
    pub commit_time: u32,
    /// Resumes after this change.
    pub token: ResumeToken,
}

/// What a [`Change`] holds.
#[derive(Clone, Copy)]
pub enum ChangeBody<'a> {
    Begin,
    /// With the server's XID, or zero.
    Commit(u64),
    Rows(Rows<'a>),
    Statement(&'a StatementChange),
    /// Only for a consumer that asks for [`snapshot_events`](rules::ConsumerNeeds::snapshot_events).
    Snapshot(SnapshotEvent<'a>),
}

/// A part of a snapshot other than its rows.
#[derive(Clone, Copy)]
pub enum SnapshotEvent<'a> {
    Start(&'a SnapshotStart),
    Define(&'a Definition, &'a StatementChange),
    BeginTable(SnapshotTable<'a>),
    /// The consumer has received every row of the table.
    EndTable(SnapshotTable<'a>),
}

/// A table whose copy begins or ends.
#[derive(Clone, Copy)]
pub struct SnapshotTable<'a> {
    pub layout: &'a TableLayout,
    /// Whether the consumer should delete the rows that it does not receive between the two.
    pub replaces_rows: bool,
    /// False if all rows come at once, right after the beginning.
    pub has_key: bool,
}

/// How much of a table the consumer has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CopyState {
    #[default]
    Complete,
    /// A snapshot has not finished. The consumer may lack a changed row, or have an inserted one.
    Incomplete,
    /// The same, and a snapshot that replaces all its rows has yet to begin.
    Outdated,
    /// The same, after a [`SnapshotEvent::BeginTable`] that replaces rows.
    Replacing,
}

/// The rows of one event, or a few megabytes of them. There is at least one.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub layout: &'a TableLayout,
    pub operation: Operation,
    pub table_id: u64,
    /// Resumes at the first of these rows.
    pub start: ResumeToken,
    pub copy_state: CopyState,
    /// For rows of a snapshot, whether the first and the last of them are special.
    marks: ChunkMarks,
    block: &'a RowBlock,
    /// Each row's index in the logged event, if a condition may have left rows out.
    numbers: &'a [u32],
    tables: &'a tables::MappedTables,
    /// An index into `tables`.
    table: usize,
}

impl<'a> Rows<'a> {
    #[inline]
    pub fn count(&self) -> usize {
        self.block.row_count
    }

    /// The row before and after the change. An insert's or delete's other image is all absent.
    #[inline(always)]
    pub fn images(&self, row: usize) -> (RowImage<'a>, RowImage<'a>) {
        let (before, after) = self.block.row(row);
        match self.operation {
            Operation::Delete => (before, after.emptied()),
            _ => (before, after),
        }
    }

    /// The same rows for an [extended](TableLayout::extended) `layout`, with the cells to add to
    /// each before and after image. With `keeps_deleted`, a delete becomes an update of those cells.
    pub fn extended(
        self,
        layout: &'a TableLayout,
        added: [&[Cell<'_>]; 2],
        keeps_deleted: bool,
        block: &'a mut RowBlock,
    ) -> Self {
        let is_kept = keeps_deleted && self.operation == Operation::Delete;
        let operation = if is_kept {
            Operation::Update
        } else {
            self.operation
        };
        block.extend_from(self.block, (operation, is_kept), added);
        Self {
            layout,
            operation,
            block,
            ..self
        }
    }

    /// Resumes at `row`. Its `row` is that row's index in the event.
    #[inline]
    pub fn token_at(&self, row: usize) -> ResumeToken {
        ResumeToken {
            row: (self.numbers.get(row).copied()).unwrap_or(self.start.row + row as u32),
            ..self.start
        }
    }

    /// Whether the row is a snapshot's first or last.
    pub fn marks(&self, row: usize) -> ChunkMarks {
        self.marks.limited(row == 0, row + 1 == self.count())
    }

    /// Whether a server that applies the rows must check foreign keys and run their cascades.
    pub fn checks_foreign_keys(&self) -> bool {
        self.block.checks_foreign_keys
    }

    /// The rows as an event holds them: masked, but with the excluded columns.
    pub fn logged(&self) -> RowsEventParts<'a> {
        self.block.parts()
    }

    /// The format of the file where the table's map was first seen, and that map after its id.
    pub fn table_map(&self) -> (&'a FormatDescription, &'a [u8]) {
        self.tables.logged_map(self.table)
    }

    /// Whether they are old versions in a system-versioned table, which only a mirror gets.
    pub fn is_history(&self) -> bool {
        decoder::visible_operation(self.layout, self.block).is_none()
    }

    #[inline]
    pub fn event_type(&self) -> CanalEventType {
        self.operation.into()
    }
}

impl Change<'_> {
    /// An error at this change's position.
    pub fn stop(&self, cause: impl Display) -> StreamError {
        self.event_info.stop(self.file, cause)
    }
}
