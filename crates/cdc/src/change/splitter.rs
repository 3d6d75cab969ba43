//! Splits batches at transaction boundaries, and decompresses compressed transactions.

use std::ops::Range;
use std::sync::Arc;

use binlog::batch::{Batch, BatchEntry};
use binlog::compressed::TransactionPayload;
use binlog::event::EventType;
use binlog::position::LogOffset;
use binlog::query::QueryEvent;

use super::{EventInfo, StreamError};
use crate::limits;

/// How many bytes are decompressed between two pauses.
const TURN_LEN: usize = 512 << 10;

/// A batch and the file that it is from.
#[derive(Debug)]
pub(super) struct FileBatch {
    pub file: u64,
    pub file_name: Arc<str>,
    pub batch: Arc<Batch>,
    /// For a batch of decompressed events, the payload event that held them.
    payload: Option<EventInfo>,
}

/// One or more consecutive events that belong to one transaction, or to none.
///
/// A compressed transaction yields the slices of its contents, and then its payload event.
#[derive(Debug, Clone)]
pub(super) struct TxnSlice {
    pub source: Arc<FileBatch>,
    pub range: Range<usize>,
}

impl FileBatch {
    /// For a snapshot's events, which all have the position `at`.
    pub(super) fn of_snapshot(at: LogOffset, file_name: Arc<str>, batch: Batch) -> Self {
        Self {
            file: at.file,
            file_name,
            batch: Arc::new(batch),
            payload: Some(EventInfo {
                offset: at.offset,
                ..EventInfo::default()
            }),
        }
    }

    pub(crate) fn is_decompressed(&self) -> bool {
        self.payload.is_some()
    }

    #[inline]
    pub(super) fn event_info(&self, entry: &BatchEntry) -> EventInfo {
        let event = self.batch.event(entry);
        let (offset, len) = match self.payload {
            Some(payload) => (payload.offset, payload.len),
            None => (self.batch.start_of(entry), event.len() as u32),
        };
        EventInfo {
            offset,
            len,
            server_id: event.server_id(),
            timestamp: event.timestamp(),
        }
    }

    pub(super) fn at(&self, offset: u64) -> LogOffset {
        LogOffset {
            file: self.file,
            offset,
        }
    }

    pub(super) fn stop(&self, entry: &BatchEntry, cause: impl std::fmt::Display) -> StreamError {
        self.event_info(entry).stop(&self.file_name, cause)
    }
}

impl TxnSlice {
    #[inline]
    pub(super) fn entries(&self) -> &[BatchEntry] {
        &self.source.batch.entries()[self.range.clone()]
    }

    /// Whether it cannot be the continuation of an earlier transaction.
    pub(crate) fn starts_at_boundary(&self) -> bool {
        let first = self.entries()[0].txn_flags;
        !self.source.is_decompressed() && (first.starts_transaction() || first.is_outside())
    }

    /// Whether it has a statement that does not just begin or end a transaction.
    pub(super) fn may_have_ddl(&self) -> bool {
        let batch = &self.source.batch;
        let mut statements = self.entries().iter().filter(|it| it.kind.is_statement());
        statements
            .any(|it| !QueryEvent::parse(batch.event(it)).is_ok_and(|it| it.control().is_some()))
    }

    /// Where it ends, if no transaction is open there.
    pub(super) fn boundary(&self) -> Option<LogOffset> {
        let (source, last) = (&self.source, self.entries().last()?);
        (!source.is_decompressed() && last.txn_flags.ends_at_boundary())
            .then(|| source.at(source.batch.end_of(last)))
    }
}

/// Turns the supplied batches into [`TxnSlice`]s.
#[derive(Default)]
pub(super) struct TxnSplitter {
    /// The batch being read, and its entries that are still to come.
    current: Option<(Arc<FileBatch>, Range<usize>)>,
    /// Decompresses the next entry, if that is a payload event.
    payload: Option<TransactionPayload<'static>>,
    /// The bytes decompressed since the last pause.
    decompressed_len: usize,
    /// Where the next batch must start, if it is not simply the one that follows.
    jump: Option<LogOffset>,
}

impl TxnSplitter {
    pub(crate) fn seek_target(&self) -> Option<LogOffset> {
        self.jump
    }

    pub(super) fn supply(
        &mut self,
        file: u64,
        file_name: Arc<str>,
        batch: Arc<Batch>,
        entries: Range<usize>,
    ) {
        let source = FileBatch {
            file,
            file_name,
            batch,
            payload: None,
        };
        (self.current, self.jump) = (Some((Arc::new(source), entries)), None);
    }

    /// As [`TxnSplitter::supply`], for events that another splitter has yielded.
    pub(super) fn supply_slice(&mut self, slice: TxnSlice) {
        (self.current, self.jump) = (Some((slice.source, slice.range)), None);
    }

    /// Continues from `to`, which must be a transaction boundary.
    pub(super) fn seek(&mut self, to: LogOffset) {
        self.payload = None;
        if let Some((source, unread)) = &mut self.current
            && source.file == to.file
            && (source.batch.start()..=source.batch.end()).contains(&to.offset)
            && source.batch.index_from(to.offset) <= unread.end
        {
            unread.start = source.batch.index_from(to.offset);
        } else {
            (self.current, self.jump) = (None, Some(to));
        }
    }

    /// The unread events of the current batch, unless one is being decompressed.
    #[inline]
    pub(super) fn unread(&mut self) -> Option<(&Arc<FileBatch>, &mut Range<usize>)> {
        let (source, unread) = self.current.as_mut().filter(|_| self.payload.is_none())?;
        Some((source, unread))
    }

    /// Decompresses what [`TxnSplitter::next_slice`] will need. If it returns false, yield and call
    /// it again.
    #[inline]
    pub(crate) fn decompress_ahead(&mut self) -> Result<bool, StreamError> {
        let Some((source, unread)) = &self.current else {
            return Ok(true);
        };
        let next = source.batch.entries()[unread.clone()].first();
        let Some(entry) = next.filter(|it| it.kind == EventType::TRANSACTION_PAYLOAD) else {
            return Ok(true);
        };
        let payload = open(source, entry, &mut self.payload)?;
        while self.decompressed_len < TURN_LEN {
            match (payload.read_step()).map_err(|cause| source.stop(entry, cause))? {
                0 => return Ok(true),
                len => self.decompressed_len += len,
            }
        }
        self.decompressed_len = 0;
        Ok(false)
    }

    /// Returns `None` when it needs another batch.
    pub(crate) fn next_slice(&mut self) -> Result<Option<TxnSlice>, StreamError> {
        let Some((source, unread)) = &mut self.current else {
            return Ok(None);
        };
        let entries = &source.batch.entries()[unread.clone()];
        let Some(first) = entries.first() else {
            self.current = None;
            return Ok(None);
        };
        if first.kind == EventType::TRANSACTION_PAYLOAD {
            if let Some(slice) = decompress(source, first, &mut self.payload)? {
                return Ok(Some(slice));
            }
            self.payload = None;
        }
        let is_cut = |pair: &[BatchEntry]| {
            let (last, next) = (pair[0].txn_flags, pair[1].txn_flags);
            last.ends_at_boundary()
                || next.starts_transaction()
                || next.is_outside()
                || pair[1].kind == EventType::TRANSACTION_PAYLOAD
        };
        let len = entries
            .windows(2)
            .position(is_cut)
            .map_or(entries.len(), |last| last + 1);
        unread.start += len;
        Ok(Some(TxnSlice {
            source: Arc::clone(source),
            range: unread.start - len..unread.start,
        }))
    }
}

fn open<'a>(
    outer: &FileBatch,
    entry: &BatchEntry,
    payload: &'a mut Option<TransactionPayload<'static>>,
) -> Result<&'a mut TransactionPayload<'static>, StreamError> {
    let bad = |cause| outer.stop(entry, cause);
    Ok(match payload {
        Some(payload) => payload,
        None => payload.insert(
            TransactionPayload::open_shared(&outer.batch, entry, limits::get()).map_err(bad)?,
        ),
    })
}

fn decompress(
    outer: &FileBatch,
    entry: &BatchEntry,
    payload: &mut Option<TransactionPayload<'static>>,
) -> Result<Option<TxnSlice>, StreamError> {
    let bad = |cause| outer.stop(entry, cause);
    let payload = open(outer, entry, payload)?;
    let Some(batch) = payload.next_batch().map_err(bad)? else {
        return Ok(None);
    };
    Ok(Some(TxnSlice {
        range: 0..batch.entries().len(),
        source: Arc::new(FileBatch {
            file: outer.file,
            file_name: Arc::clone(&outer.file_name),
            batch: Arc::new(batch),
            payload: Some(outer.event_info(entry)),
        }),
    }))
}
