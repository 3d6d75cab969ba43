//! Consecutive events in a shared buffer, with an index.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::checksums;
use super::event::{Event, EventType};
use super::format::FormatDescription;
use super::scan::OpenTransaction;
use super::table::TableName;

/// Where an event stands in its transaction and statement.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TxnFlags(u8);

impl TxnFlags {
    const STARTS: u8 = 1;
    const ENDS: u8 = 2;
    const ENDS_STATEMENT: u8 = 4;
    /// The event is not part of any transaction.
    pub const OUTSIDE: Self = Self(8);
    const DUPLICATE: u8 = 16;
    /// A BEGIN that follows a GTID and has the same default database as the first such BEGIN in its
    /// batch. Most readers then need not parse it.
    pub const COMMON_BEGIN: Self = Self(32);

    /// The flags of the same event in a duplicate transaction.
    pub(super) fn as_duplicate(self) -> Self {
        Self(
            Self::DUPLICATE
                | if self.ends_at_boundary() {
                    Self::OUTSIDE.0
                } else {
                    0
                },
        )
    }

    /// Whether the scanner was told that the event's transaction is a duplicate. Its entry then has
    /// no type and no table, and neither starts nor ends a transaction.
    #[inline]
    pub fn is_duplicate(self) -> bool {
        self.0 & Self::DUPLICATE != 0
    }

    #[inline]
    pub(super) fn within(starts: bool, ends: bool, ends_statement: bool) -> Self {
        Self(
            (u8::from(starts) * Self::STARTS)
                | (u8::from(ends) * Self::ENDS)
                | (u8::from(ends_statement) * Self::ENDS_STATEMENT),
        )
    }

    /// Whether it is the first event of a transaction.
    #[inline]
    pub fn starts_transaction(self) -> bool {
        self.0 & Self::STARTS != 0
    }

    /// Whether it is the last event of a transaction.
    #[inline]
    pub fn ends_transaction(self) -> bool {
        self.0 & Self::ENDS != 0
    }

    /// Set on the last rows event of a statement.
    #[inline]
    pub fn ends_statement(self) -> bool {
        self.0 & Self::ENDS_STATEMENT != 0
    }

    /// Whether the event belongs to no transaction.
    #[inline]
    pub fn is_outside(self) -> bool {
        self == Self::OUTSIDE
    }

    /// Whether no transaction is open after the event.
    #[inline]
    pub fn ends_at_boundary(self) -> bool {
        self.0 & (Self::ENDS | Self::OUTSIDE.0) != 0
    }
}

/// One event's entry in the index of a [`Batch`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchEntry {
    pub(super) start: u32,
    pub(super) len: u32,
    pub(super) table: u32,
    /// The event's type.
    pub kind: EventType,
    /// Where the event stands in its transaction.
    pub txn_flags: TxnFlags,
}

impl BatchEntry {
    pub(super) const NO_TABLE: u32 = u32::MAX;

    /// The event's length in bytes.
    #[inline]
    #[expect(
        clippy::len_without_is_empty,
        reason = "an event has at least its header"
    )]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether it is a table map or an uncompressed rows event that neither starts nor ends its
    /// transaction.
    #[inline]
    pub fn is_plain_change(&self) -> bool {
        matches!(self.kind.0, 19 | 23..=25 | 30..=32)
            && self.txn_flags.0 & !TxnFlags::ENDS_STATEMENT == 0
    }

    /// For table maps and rows events, the index into [`Batch::tables`]. A rows event has none if
    /// it is a placeholder or its statement did not map its table.
    #[inline]
    pub fn table(&self) -> Option<usize> {
        (self.table != Self::NO_TABLE).then_some(self.table as usize)
    }
}

/// A [`Batch`] without its bytes, so that they need not be scanned when they are read again.
#[derive(Debug)]
pub struct SavedIndex {
    batch: Batch,
    len: usize,
}

impl SavedIndex {
    /// The file offsets of the batch.
    pub fn range(&self) -> Range<u64> {
        self.batch.start..self.batch.start + self.len as u64
    }

    /// An estimate of the bytes of memory that it takes.
    pub fn memory_size(&self) -> usize {
        self.batch.memory_size()
    }

    /// The batch with the bytes of [`SavedIndex::range`]. `None` if they are damaged.
    pub fn restore(&self, bytes: Bytes) -> Option<Batch> {
        let is_intact =
            bytes.len() == self.len && checksums::first_bad(&bytes, &self.batch.entries).is_none();
        is_intact.then(|| self.batch.with_bytes(bytes))
    }
}

/// Consecutive events of one file. A batch may start and end inside a transaction.
#[derive(Debug)]
pub struct Batch {
    pub(super) bytes: Bytes,
    pub(super) start: u64,
    pub(super) format: Arc<FormatDescription>,
    pub(super) entries: Vec<BatchEntry>,
    pub(super) tables: Vec<Arc<TableName>>,
    pub(super) common_database: Range<usize>,
    pub(super) open: Option<OpenTransaction>,
}

impl Batch {
    /// The events as they are in the file.
    #[inline]
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The file offset of the first event.
    #[inline]
    pub fn start(&self) -> u64 {
        self.start
    }

    /// The file offset after the last event.
    #[inline]
    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// The format of the events' file.
    #[inline]
    pub fn format(&self) -> &Arc<FormatDescription> {
        &self.format
    }

    /// One entry for each event, in order.
    #[inline]
    pub fn entries(&self) -> &[BatchEntry] {
        &self.entries
    }

    /// The tables that the batch's table maps and rows events refer to.
    #[inline]
    pub fn tables(&self) -> &[Arc<TableName>] {
        &self.tables
    }

    /// The default database of every BEGIN that the scanner has flagged as the common one.
    #[inline]
    pub(crate) fn common_database(&self) -> &[u8] {
        &self.bytes[self.common_database.clone()]
    }

    /// What a scanner needs to resume at the batch's end, if that is inside a transaction.
    pub fn open_transaction(&self) -> Option<&OpenTransaction> {
        self.open.as_ref()
    }

    /// The event of one of this batch's entries.
    #[inline]
    pub fn event(&self, entry: &BatchEntry) -> Event<'_> {
        let bytes = &self.bytes[entry.start as usize..][..entry.len as usize];
        Event::scanned(bytes, self.format.has_checksums)
    }

    /// The file offset at which the event starts.
    #[inline]
    pub fn start_of(&self, entry: &BatchEntry) -> u64 {
        self.start + u64::from(entry.start)
    }

    /// The file offset at which the event ends.
    #[inline]
    pub fn end_of(&self, entry: &BatchEntry) -> u64 {
        self.start_of(entry) + u64::from(entry.len)
    }

    /// The index of the first event that starts at or after the file offset `offset`.
    pub fn index_from(&self, offset: u64) -> usize {
        // Readers mostly ask for the ends, and a search would touch cold memory.
        match offset {
            _ if offset <= self.start => 0,
            _ if offset >= self.end() => self.entries.len(),
            _ => (self.entries).partition_point(|entry| self.start_of(entry) < offset),
        }
    }

    /// `None` if the events have no checksums, since then only a scan can find damage.
    pub fn save_index(&self) -> Option<SavedIndex> {
        self.format.has_checksums.then(|| SavedIndex {
            batch: self.with_bytes(Bytes::new()),
            len: self.bytes.len(),
        })
    }

    fn with_bytes(&self, bytes: Bytes) -> Self {
        Self {
            bytes,
            start: self.start,
            format: Arc::clone(&self.format),
            entries: self.entries.clone(),
            tables: self.tables.clone(),
            common_database: self.common_database.clone(),
            open: self.open.clone(),
        }
    }

    /// An estimate of the bytes of memory that the batch keeps alive.
    pub fn memory_size(&self) -> usize {
        size_of::<Self>() + self.bytes.len() + self.entries.capacity() * size_of::<BatchEntry>()
    }
}
