//! One stored binlog file, and reading it in batches.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use binlog::batch::Batch;
use binlog::event::{self, EVENT_LEN_MAX};
use binlog::format::FormatDescription;
use binlog::gtid::GtidSet;
use binlog::position::LogOffset;
use binlog::scan::EventScanner;
use binlog::{DecodeError, FIRST_EVENT, InvalidEvent, MAGIC};
use bytes::Bytes;
use cdc::executed::ExecutedState;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::damage::FileHealth;
use super::disk;
use super::manifest::{FileRecord, Sealed, Timeline};
use super::{LARGE_LEN_MIN, StoreError, WithPath, large, lock};

/// Small enough to stay in a core's cache between reading, checking and sending.
const READ_LEN: u64 = 256 << 10;

#[derive(Debug)]
pub(crate) struct LogFile {
    /// Rises by one from file to file, across timelines.
    pub number: u64,
    pub timeline: u32,
    /// The source's name for it.
    pub name: String,
    pub format: Arc<FormatDescription>,
    /// What was executed before the file's first transaction.
    pub before: ExecutedState,
    /// If it begins a timeline whose server was missing transactions of the log, where those begin.
    pub lost_from: Option<LogOffset>,
    pub(super) path: PathBuf,
    pub(super) sealed: OnceLock<Sealed>,
    /// The transactions that earlier timelines hold.
    pub(super) held: Option<Arc<GtidSet>>,
    pub(super) health: Mutex<FileHealth>,
}

impl LogFile {
    pub(super) fn path_in(source_directory: &Path, timeline: u32, name: &str) -> PathBuf {
        source_directory
            .join(format!("timeline-{timeline:06}"))
            .join(name)
    }

    pub(super) fn from_record(
        source_directory: &Path,
        record: FileRecord,
        timelines: &[Timeline],
    ) -> Option<Self> {
        let timeline = timelines
            .iter()
            .find(|timeline| timeline.number == record.timeline);
        Some(Self {
            held: timeline.and_then(|timeline| timeline.held.clone()),
            lost_from: timeline.and_then(|timeline| timeline.lost_before(record.number)),
            health: Mutex::default(),
            number: record.number,
            timeline: record.timeline,
            format: Arc::new(FormatDescription::parse(&hex::decode(&record.format).ok()?).ok()?),
            before: record.before,
            path: Self::path_in(source_directory, record.timeline, &record.name),
            name: record.name,
            sealed: record.sealed.map_or_else(OnceLock::new, OnceLock::from),
        })
    }

    pub(super) fn record(&self) -> FileRecord {
        FileRecord {
            number: self.number,
            timeline: self.timeline,
            name: self.name.clone(),
            format: hex::encode(self.format.event().bytes()),
            before: self.before.clone(),
            sealed: self.sealed.get().copied(),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The file's final length, once the next file has begun.
    pub(crate) fn sealed_len(&self) -> Option<u64> {
        self.sealed.get().map(|sealed| sealed.len)
    }

    /// Whether it may hold transactions that an earlier timeline does too.
    pub(crate) fn may_repeat(&self) -> bool {
        self.held.is_some()
    }

    /// What the file starts with, up to [`LogFile::body_start`].
    pub(super) fn head(&self) -> Vec<u8> {
        [&MAGIC, self.format.event().bytes()].concat()
    }

    /// The offset after the format description.
    pub(crate) fn body_start(&self) -> u64 {
        FIRST_EVENT + self.format.event().bytes().len() as u64
    }

    pub(crate) fn at(&self, offset: u64) -> LogOffset {
        LogOffset {
            file: self.number,
            offset,
        }
    }

    /// A scanner for this file, from an offset between transactions.
    pub(crate) fn scanner(&self, offset: u64) -> EventScanner {
        EventScanner::new(Arc::clone(&self.format), offset).marking_duplicates(self.held.clone())
    }

    /// Reads and checks the events at the scanner's offset: at least one, and none beyond `limit`.
    pub(crate) fn read_batch(
        &self,
        scanner: &mut EventScanner,
        limit: u64,
    ) -> Result<Batch, StoreError> {
        let offset = scanner.offset();
        let available = limit.saturating_sub(offset);
        let mut bytes = Vec::new();
        self.read_into(&mut bytes, offset, available.min(READ_LEN))?;
        let first_len = event::stated_len(&bytes)
            .filter(|&len| len <= EVENT_LEN_MAX && len as u64 <= available)
            .unwrap_or(0);
        let mut read_rest = move || {
            let missing = first_len.saturating_sub(bytes.len()) as u64;
            let end = offset + bytes.len() as u64;
            self.read_into(&mut bytes, end, missing)
                .map(|()| std::mem::take(&mut bytes))
        };
        let bytes = match first_len {
            LARGE_LEN_MIN.. => large::event(&self.path, offset, read_rest)?,
            _ => Bytes::from(read_rest()?),
        };
        let batch = scanner.scan(&bytes).map_err(|bad| self.damaged(bad))?;
        if batch.entries().is_empty() {
            return Err(self.damaged(DecodeError::Truncated.at(offset)));
        }
        Ok(batch)
    }

    /// Whether the event at `offset` is one of [`LARGE_LEN_MIN`] or more.
    pub(crate) fn has_large_event_at(&self, offset: u64) -> bool {
        let mut header = Vec::new();
        _ = self.read_into(&mut header, offset, event::HEADER_LEN as u64);
        event::stated_len(&header).is_some_and(|len| len >= LARGE_LEN_MIN)
    }

    /// Call it before reading a large event, on the one thread that reads those.
    pub(crate) fn wait_for_memory(&self, offset: u64) {
        large::wait_for_memory(&self.path, offset);
    }

    /// Like [`LogFile::read_batch`], but only from the page cache, so that a core may call it: a
    /// trip to a disk thread costs more than the read. `None` for a cache miss, an error or an
    /// oversized event.
    pub(crate) fn read_cached_batch(
        &self,
        scanner: &mut EventScanner,
        limit: u64,
    ) -> Option<Batch> {
        let offset = scanner.offset();
        let len = limit.saturating_sub(offset).min(READ_LEN);
        let batch = scanner.scan(&self.read_cached(offset..offset + len)?).ok();
        batch.filter(|batch| !batch.entries().is_empty())
    }

    /// The bytes in `range`, as far as the page cache has them. They are not verified.
    pub(crate) fn read_cached(&self, range: Range<u64>) -> Option<Bytes> {
        let len = (range.end - range.start) as usize;
        read_without_waiting(&self.open_cached()?, range.start, len).map(Bytes::from)
    }

    /// Like [`LogFile::read_batch`], for a `limit` that may lie inside an event. `None` there, at an
    /// oversized event, and at an error, which is left for a reader to report.
    pub(super) fn try_read_batch(&self, scanner: &mut EventScanner, limit: u64) -> Option<Batch> {
        let (offset, mut bytes) = (scanner.offset(), Vec::new());
        let len = limit.saturating_sub(offset).min(READ_LEN);
        self.read_into(&mut bytes, offset, len).ok()?;
        let batch = scanner.scan(&bytes.into()).ok();
        batch.filter(|batch| !batch.entries().is_empty())
    }

    /// Opens the file if that needs no disk access.
    pub(crate) fn open_cached(&self) -> Option<File> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        openat2(CWD, &self.path, flags, Mode::empty(), ResolveFlags::CACHED)
            .ok()
            .map(File::from)
    }

    pub(crate) fn open(&self) -> Result<File, StoreError> {
        match File::open(&self.path) {
            Err(_) if *lock(&self.health) == FileHealth::Removed => {
                Err(StoreError::Removed(self.name.clone()))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                match self.path.ancestors().nth(2).filter(|log| !log.exists()) {
                    Some(directory) => Err(StoreError::Deleted(directory.to_owned())),
                    None => Err(self.damaged(DecodeError::Invalid("the file is missing").at(0))),
                }
            }
            outcome => outcome.at(&self.path),
        }
    }

    /// Reads part of an event that has just been checked, also after retention.
    pub(crate) fn read_exact(
        &self,
        opened: &File,
        offset: u64,
        len: usize,
    ) -> Result<Vec<u8>, StoreError> {
        let mut bytes = vec![0; len];
        (opened.read_exact_at(&mut bytes, offset))
            .map_err(|error| self.unreadable(error, offset))?;
        Ok(bytes)
    }

    /// Appends `len` bytes from `offset`, or as many as there are.
    fn read_into(&self, bytes: &mut Vec<u8>, offset: u64, len: u64) -> Result<(), StoreError> {
        if len == 0 {
            return Ok(());
        }
        let mut file = self.open()?;
        file.seek(SeekFrom::Start(offset)).at(&self.path)?;
        bytes.reserve_exact(len as usize);
        let start = bytes.len();
        match disk::read(|| file.take(len).read_to_end(bytes).map(drop)) {
            // What precedes a bad block is intact, and the next read starts closer to it.
            Err(_) if event::stated_len(bytes).is_some_and(|first| first <= bytes.len()) => Ok(()),
            Err(error) => Err(self.unreadable(error, offset - start as u64)),
            Ok(()) => Ok(()),
        }
    }

    /// A bad block is damage too: writing it again repairs it.
    fn unreadable(&self, source: io::Error, offset: u64) -> StoreError {
        match source.raw_os_error() {
            Some(libc::EIO | libc::EBADMSG) => {
                self.damaged(DecodeError::Invalid("the disk reports an I/O error").at(offset))
            }
            _ => StoreError::Io {
                path: self.path.clone(),
                source,
            },
        }
    }

    /// The offset of the first byte of [`LogFile::head`] that the file does not have.
    pub(super) fn find_damage_in_head(&self) -> Option<usize> {
        let (head, mut found) = (self.head(), Vec::new());
        _ = self.read_into(&mut found, 0, head.len() as u64);
        (0..head.len()).find(|&index| found.get(index) != Some(&head[index]))
    }

    /// Also asks for the file to be fetched again.
    pub(super) fn damaged(&self, bad: InvalidEvent) -> StoreError {
        self.report_damage(bad.clone());
        StoreError::DamagedLog {
            path: self.path.clone(),
            bad,
        }
    }
}

/// Up to `len` bytes. The safe form of this call needs a buffer that is filled with zeros first,
/// which a narrow subscriber in `perf/run canal-port` pays for.
fn read_without_waiting(file: &File, offset: u64, len: usize) -> Option<Vec<u8>> {
    let (mut bytes, offset) = (Vec::<u8>::with_capacity(len), offset.try_into().ok()?);
    let room = libc::iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: len,
    };
    // SAFETY: the kernel writes at most `len` bytes, for which there is room, and says how many.
    unsafe {
        let read = libc::preadv2(file.as_raw_fd(), &room, 1, offset, libc::RWF_NOWAIT);
        bytes.set_len(read.try_into().ok()?);
    }
    Some(bytes)
}
