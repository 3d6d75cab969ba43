//! One stored binlog file, and reading it in batches.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::manifest::{self, FileRecord, Sealed};
use super::{At, StoreError};
use crate::binlog::batch::Batch;
use crate::binlog::event::{self, EVENT_LEN_MAX};
use crate::binlog::format::Format;
use crate::binlog::progress::{LogOffset, Progress};
use crate::binlog::scan::Scanner;
use crate::binlog::{BadEvent, FIRST_EVENT, Malformed};

/// Small enough to stay in a core's cache between reading, checking and sending.
const READ_LEN: u64 = 256 << 10;

#[derive(Debug)]
pub struct LogFile {
    /// Rises by one from file to file, across timelines.
    pub number: u64,
    pub timeline: u32,
    /// The source's name for it.
    pub name: String,
    pub format: Arc<Format>,
    /// The log's progress before the file's first transaction.
    pub before: Progress,
    pub(super) path: PathBuf,
    pub(super) sealed: OnceLock<Sealed>,
}

impl LogFile {
    pub(super) fn path_in(source_folder: &Path, timeline: u32, name: &str) -> PathBuf {
        source_folder
            .join(format!("timeline-{timeline:06}"))
            .join(name)
    }

    pub(super) fn from_record(source_folder: &Path, record: FileRecord) -> Option<Self> {
        Some(Self {
            number: record.number,
            timeline: record.timeline,
            format: Arc::new(Format::parse(&manifest::from_hex(&record.format)?).ok()?),
            before: record.before,
            path: Self::path_in(source_folder, record.timeline, &record.name),
            name: record.name,
            sealed: record.sealed.map_or_else(OnceLock::new, OnceLock::from),
        })
    }

    pub(super) fn record(&self) -> FileRecord {
        FileRecord {
            number: self.number,
            timeline: self.timeline,
            name: self.name.clone(),
            format: manifest::to_hex(self.format.event().bytes()),
            before: self.before.clone(),
            sealed: self.sealed.get().copied(),
        }
    }

    /// The file's final length, once the next file has begun.
    pub fn sealed_len(&self) -> Option<u64> {
        self.sealed.get().map(|sealed| sealed.len)
    }

    /// The offset after the format description.
    pub fn body_start(&self) -> u64 {
        FIRST_EVENT + self.format.event().bytes().len() as u64
    }

    pub fn at(&self, offset: u64) -> LogOffset {
        LogOffset {
            file: self.number,
            offset,
        }
    }

    /// A scanner for this file, from an offset between transactions.
    pub fn scanner(&self, offset: u64) -> Scanner {
        Scanner::new(Arc::clone(&self.format), offset)
    }

    /// Reads and checks the events at the scanner's offset: at least one, and none beyond `limit`.
    pub fn read_batch(&self, scanner: &mut Scanner, limit: u64) -> Result<Batch, StoreError> {
        let offset = scanner.offset();
        let available = limit.saturating_sub(offset);
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(StoreError::Removed(self.name.clone()));
            }
            outcome => outcome.at(&self.path)?,
        };
        file.seek(SeekFrom::Start(offset)).at(&self.path)?;
        let mut bytes = Vec::new();
        let mut read_up_to = |bytes: &mut Vec<u8>, len: u64| {
            let missing = len.saturating_sub(bytes.len() as u64);
            bytes.reserve_exact(missing as usize);
            (&mut file).take(missing).read_to_end(bytes).at(&self.path)
        };
        read_up_to(&mut bytes, available.min(READ_LEN))?;
        let first_len = event::stated_len(&bytes)
            .filter(|&len| len <= EVENT_LEN_MAX)
            .unwrap_or(0);
        if first_len as u64 <= available {
            read_up_to(&mut bytes, first_len as u64)?;
        }
        let batch = scanner
            .scan(&Bytes::from(bytes))
            .map_err(|bad| self.damaged(bad))?;
        if batch.entries().is_empty() {
            return Err(self.damaged(Malformed::Truncated.at(offset)));
        }
        Ok(batch)
    }

    pub(super) fn damaged(&self, bad: BadEvent) -> StoreError {
        StoreError::DamagedLog {
            path: self.path.clone(),
            bad,
        }
    }
}
