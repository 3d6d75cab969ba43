//! The one pass over new bytes: checks each event and builds a [`Batch`]'s index.

use std::sync::Arc;

use bytes::Bytes;

use super::batch::{Batch, Entry};
use super::event::{Event, Kind};
use super::format::Format;
use super::table::{RowsHeader, TableMap, TableName};
use super::transaction::Phase;
use super::{BadEvent, Malformed};

/// Beyond this many, remembered table names are forgotten between batches.
const KNOWN_TABLES_MAX: usize = 16_384;
/// Far more than the tables that one statement and its triggers can write.
const STATEMENT_TABLES_MAX: usize = 4096;
/// Sizes the index so that it rarely grows.
const TYPICAL_EVENT_LEN: usize = 96;

/// The state of a scan that stopped inside a transaction.
#[derive(Debug, Clone)]
pub struct OpenTransaction {
    phase: Phase,
    statement_tables: Vec<(u64, Arc<TableName>)>,
}

struct KnownTable {
    name: Arc<TableName>,
    /// The last batch that lists the table, and where.
    batch_number: u64,
    index: u32,
}

pub struct Scanner {
    format: Arc<Format>,
    offset: u64,
    checks_places: bool,
    open: Option<OpenTransaction>,
    known_tables: foldhash::HashMap<Box<[u8]>, KnownTable>,
    batch_number: u64,
    /// The current statement's table ids, each with its index in the batch's tables.
    mapped: Vec<(u64, u32)>,
}

impl Scanner {
    /// A scanner whose next event is at `offset` of a file in `format`, between transactions.
    pub fn new(format: Arc<Format>, offset: u64) -> Self {
        Self {
            format,
            offset,
            checks_places: true,
            open: None,
            known_tables: foldhash::HashMap::default(),
            batch_number: 0,
            mapped: Vec::new(),
        }
    }

    pub(super) fn for_payload(outer: &Format) -> Self {
        let mut format = outer.clone();
        format.has_checksums = false;
        Self::new(Arc::new(format), 0).ignoring_places()
    }

    /// Goes on inside the transaction that another scan left open.
    pub fn inside(self, open: Option<OpenTransaction>) -> Self {
        Self { open, ..self }
    }

    /// Accepts events whose stated end is not their end in these bytes, as in a filtered stream.
    pub fn ignoring_places(self) -> Self {
        Self {
            checks_places: false,
            ..self
        }
    }

    /// The file offset of the next event.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Indexes the whole, valid events at the start of `bytes`; the caller keeps the rest.
    ///
    /// A bad event is an error only when it comes first, so the events before it are never lost.
    pub fn scan(&mut self, bytes: &Bytes) -> Result<Batch, BadEvent> {
        let (mut phase, mut tables) = self.begin_batch();
        let usable = &bytes[..bytes.len().min(u32::MAX as usize)];
        let mut entries = Vec::with_capacity((usable.len() / TYPICAL_EVENT_LEN).min(1 << 14) + 8);
        let mut at = 0;
        loop {
            match self.scan_event(usable, at, &mut phase, &mut tables) {
                Ok(Some(entry)) => {
                    at += entry.len as usize;
                    entries.push(entry);
                }
                Err(cause) if at == 0 => return Err(cause.at(self.offset)),
                Ok(None) | Err(_) => break,
            }
        }
        self.open = (phase != Phase::Between).then(|| OpenTransaction {
            phase,
            statement_tables: (self.mapped.iter())
                .map(|&(id, index)| (id, Arc::clone(&tables[index as usize])))
                .collect(),
        });
        let start = self.offset;
        self.offset += at as u64;
        Ok(Batch {
            bytes: bytes.slice(..at),
            start,
            format: Arc::clone(&self.format),
            entries,
            tables,
            open: self.open.clone(),
        })
    }

    fn begin_batch(&mut self) -> (Phase, Vec<Arc<TableName>>) {
        self.batch_number += 1;
        if self.known_tables.len() > KNOWN_TABLES_MAX {
            self.known_tables.clear();
        }
        self.mapped.clear();
        let Some(open) = &self.open else {
            return (Phase::Between, Vec::new());
        };
        self.mapped.extend(
            open.statement_tables
                .iter()
                .zip(0..)
                .map(|((id, _), at)| (*id, at)),
        );
        (
            open.phase,
            open.statement_tables
                .iter()
                .map(|(_, name)| Arc::clone(name))
                .collect(),
        )
    }

    #[inline]
    fn scan_event(
        &mut self,
        bytes: &[u8],
        at: usize,
        phase: &mut Phase,
        tables: &mut Vec<Arc<TableName>>,
    ) -> Result<Option<Entry>, Malformed> {
        let Some(event) = Event::first(&bytes[at..], self.format.has_checksums)? else {
            return Ok(None);
        };
        let kind = event.kind();
        if kind == Kind::FORMAT_DESCRIPTION {
            // Its checksum leaves out the in-use flag.
            Format::parse(event.bytes())?;
        } else {
            event.verify_checksum()?;
        }
        // Without checksums this is the only sign of a torn write or a gap.
        let actual = self.offset + (at + event.len()) as u64;
        if self.checks_places && event.log_pos() != actual as u32 && event.log_pos() != 0 {
            return Err(Malformed::Misplaced {
                stated: event.log_pos(),
                actual,
            });
        }

        let mut table = Entry::NO_TABLE;
        let mut ends_statement = false;
        if kind == Kind::TABLE_MAP {
            table = self.map_table(TableMap::parse(event, self.format.table_id_len())?, tables)?;
        } else if kind.is_rows() {
            let rows = RowsHeader::parse(event, self.format.table_id_len())?;
            let mapping = self.mapped.iter().rfind(|(id, _)| *id == rows.table_id);
            table = mapping.map_or(Entry::NO_TABLE, |(_, index)| *index);
            ends_statement = rows.ends_statement();
        }
        let marks = phase.advance(event, ends_statement)?;
        if ends_statement || marks.ends_at_boundary() {
            self.mapped.clear();
        }
        Ok(Some(Entry {
            start: at as u32,
            len: event.len() as u32,
            table,
            kind,
            marks,
        }))
    }

    #[inline]
    fn map_table(
        &mut self,
        map: TableMap<'_>,
        tables: &mut Vec<Arc<TableName>>,
    ) -> Result<u32, Malformed> {
        self.mapped.retain(|(id, _)| *id != map.table_id);
        if self.mapped.len() >= STATEMENT_TABLES_MAX {
            return Err(Malformed::Invalid(
                "one statement maps more than 4096 tables",
            ));
        }
        let known = match self.known_tables.get_mut(map.names) {
            Some(known) => known,
            None => self
                .known_tables
                .entry(map.names.into())
                .or_insert(KnownTable {
                    name: Arc::new(map.name()),
                    batch_number: 0,
                    index: 0,
                }),
        };
        if known.batch_number != self.batch_number {
            known.batch_number = self.batch_number;
            known.index = tables.len() as u32;
            tables.push(Arc::clone(&known.name));
        }
        self.mapped.push((map.table_id, known.index));
        Ok(known.index)
    }
}
