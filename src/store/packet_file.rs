//! Parts of the log as MySQL packets in unnamed files, which `sendfile` sends without a copy.
//!
//! The events are verified when a file is written. `sendfile` verifies nothing, so it may only send
//! pages that have stayed in the page cache since. Any other page is read and verified first.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use binlog::position::LogOffset;
use cdc::protocol::mysql::framing::{PacketSummary, is_frameable};
use rustix::fs::{Advice, fadvise};

use super::follower_cache::{Cached, FollowerCache};
use super::{Log, LogFile, StoreError, WithPath};
use crate::runtime::BlockingPool;

/// A file ends with the last transaction that fits this much of the log.
const EVENTS_LEN_MAX: u64 = 4 << 20;
/// A shorter file is not worth the heartbeats that a client may need before it.
pub(crate) const EVENTS_LEN_MIN: u64 = 256 << 10;
/// The most that one log's files take. Each counts as at least [`EVENTS_LEN_MAX`] / 2, which bounds
/// the number of descriptors too.
const TOTAL_LEN_MAX: u64 = 512 << 20;
/// [`PacketFile::cached`] takes at most this many bytes.
pub(crate) const STEP_LEN: usize = 512 << 10;
const PAGE_LEN_MIN: usize = 4 << 10;

/// One thread, so that readers at the same position share one file.
pub(crate) static PACKET_WRITES: BlockingPool = BlockingPool::new("disk-packets", 1);

/// The packet files of one log.
#[derive(Default)]
pub(crate) struct PacketFiles {
    pub cache: Arc<FollowerCache<PacketFile>>,
    /// Includes the files that are evicted and still being sent.
    used: Arc<AtomicU64>,
    retain_size: AtomicU64,
    /// The part of `retain_size` that the log leaves free.
    limit: AtomicU64,
}

/// The packets of consecutive whole transactions.
pub(crate) struct PacketFile {
    pub start: LogOffset,
    /// The offset in the binlog file that follows.
    pub end: u64,
    pub first_sequence: u8,
    pub summary: PacketSummary,
    pub len: usize,
    checksum: u32,
    /// `None` only while it is dropped.
    file: Option<MappedFile>,
    /// The reads that may have put pages into the page cache, and have not verified them yet.
    unverified_reads: AtomicUsize,
    is_damaged: AtomicBool,
    _space: DiskSpace,
}

/// A part of [`PacketFiles::used`], until it is dropped.
struct DiskSpace(Arc<AtomicU64>, u64);

/// A file with a mapping that is never read. `mincore` needs one.
struct MappedFile {
    file: File,
    address: usize,
    len: usize,
}

impl PacketFiles {
    /// How much of the log the files may cover.
    pub(crate) fn limit(&self) -> u64 {
        self.limit.load(SeqCst)
    }

    /// Evicts the files before `at` until `len` more bytes fit.
    fn make_room(&self, len: u64, at: LogOffset) -> bool {
        while self.used.load(SeqCst) + len > self.limit() {
            if !self.cache.evict_before(at) {
                return false;
            }
        }
        true
    }
}

impl Log {
    /// Evicts the packet files whose space the log has taken.
    pub(super) fn limit_packet_files(&self) {
        let files = &self.packet_files;
        let free_len = files.retain_size.load(SeqCst).saturating_sub(self.size());
        files.limit.store(free_len.min(TOTAL_LEN_MAX), SeqCst);
        files.make_room(0, cdc::schema::NOW);
    }

    /// Packet files may use what the log leaves of `size`.
    pub(crate) fn set_retain_size(&self, size: u64) {
        self.packet_files.retain_size.store(size, SeqCst);
        self.limit_packet_files();
    }

    /// Writes the transactions of `file` from `start` up to at most `limit`, with packet numbers from
    /// `sequence` on. Does nothing if they are there already, are too few, or have no room. Call it
    /// on [`PACKET_WRITES`].
    pub(crate) fn write_packet_file(
        &self,
        file: &LogFile,
        (start, limit): (u64, u64),
        sequence: u8,
    ) -> Result<(), StoreError> {
        let (files, at) = (&self.packet_files, file.at(start));
        let Cached::MissingUntil(next) = files.cache.find(at) else {
            return Ok(());
        };
        self.limit_packet_files();
        let limit = limit.min(next).min(start + EVENTS_LEN_MAX);
        // Packet headers add at most a quarter.
        if limit < start + EVENTS_LEN_MIN || !files.make_room(EVENTS_LEN_MAX * 5 / 4, at) {
            return Ok(());
        }
        let directory = self.directory();
        let mut output = tempfile::tempfile_in(directory).at(directory)?;
        let (mut summary, mut checksum) = (PacketSummary::new(sequence), crc32fast::Hasher::new());
        let (mut scanner, mut unwritten, mut packets) =
            (file.scanner(start), Vec::new(), Vec::new());
        let (mut end, mut len, mut is_last) = (start, 0, false);
        while !is_last && let Some(batch) = file.try_read_batch(&mut scanner, limit) {
            let count = batch
                .entries()
                .iter()
                .take_while(|it| is_frameable(it))
                .count();
            is_last = count < batch.entries().len();
            let Some(last) =
                (batch.entries()[..count].iter()).rposition(|it| it.txn_flags.ends_transaction())
            else {
                unwritten.push((batch, 0));
                continue;
            };
            for (earlier, from) in unwritten.drain(..) {
                summary.frame(&earlier, &earlier.entries()[from..], &mut packets);
            }
            summary.frame(&batch, &batch.entries()[..=last], &mut packets);
            output.write_all(&packets).at(directory)?;
            checksum.update(&packets);
            (end, len) = (batch.end_of(&batch.entries()[last]), len + packets.len());
            packets.clear();
            unwritten.push((batch, last + 1));
        }
        if end - start >= EVENTS_LEN_MIN {
            let packet_file = PacketFile {
                start: at,
                end,
                first_sequence: sequence,
                summary,
                len,
                checksum: checksum.finalize(),
                file: Some(MappedFile::new(output, len).at(directory)?),
                unverified_reads: AtomicUsize::new(0),
                is_damaged: AtomicBool::new(false),
                _space: DiskSpace::take(&files.used, (len as u64).max(EVENTS_LEN_MAX / 2)),
            };
            files.cache.insert((at, end), Arc::new(packet_file));
        }
        Ok(())
    }
}

impl PacketFile {
    /// The file, if `len` bytes at `offset` are verified and in the page cache.
    pub(crate) fn cached(&self, offset: usize, len: usize) -> Option<&File> {
        // In this order, a page that another thread has just read counts as unverified.
        let mapped = self.file.as_ref().filter(|it| it.is_cached(offset, len))?;
        (self.unverified_reads.load(SeqCst) == 0 && !self.is_damaged()).then_some(&mapped.file)
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.is_damaged.load(SeqCst)
    }

    /// Reads and verifies the whole file, and returns `len` bytes at `offset`. Blocks.
    pub(crate) fn read(&self, offset: usize, len: usize) -> io::Result<Vec<u8>> {
        self.unverified_reads.fetch_add(1, SeqCst);
        let mut bytes = vec![0; self.len];
        let read = (self.file.iter()).try_for_each(|it| it.file.read_exact_at(&mut bytes, 0));
        let read = read.and_then(|()| match crc32fast::hash(&bytes) == self.checksum {
            true => Ok(bytes[offset..][..len].to_vec()),
            false => Err(io::Error::other("its checksum is wrong")),
        });
        self.is_damaged.fetch_or(read.is_err(), SeqCst);
        self.unverified_reads.fetch_sub(1, SeqCst);
        read
    }
}

impl Drop for PacketFile {
    fn drop(&mut self) {
        // Closing deletes the file, which may block.
        let file = self.file.take();
        PACKET_WRITES.try_spawn(move || drop(file));
    }
}

impl DiskSpace {
    fn take(used: &Arc<AtomicU64>, len: u64) -> Self {
        used.fetch_add(len, SeqCst);
        Self(Arc::clone(used), len)
    }
}

impl Drop for DiskSpace {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

impl MappedFile {
    fn new(file: File, len: usize) -> io::Result<Self> {
        // Readahead would put unverified pages into the page cache.
        fadvise(&file, 0, None, Advice::Random)?;
        let (hint, descriptor) = (std::ptr::null_mut(), file.as_raw_fd());
        // SAFETY: this makes a new mapping, and nothing can read or write it.
        match unsafe { libc::mmap(hint, len, libc::PROT_NONE, libc::MAP_SHARED, descriptor, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            address => Ok(Self {
                file,
                address: address.addr(),
                len,
            }),
        }
    }

    fn is_cached(&self, offset: usize, len: usize) -> bool {
        assert!(len <= STEP_LEN && offset + len <= self.len);
        let page_len = rustix::param::page_size();
        let first = offset / page_len * page_len;
        let (len, mut pages) = (offset + len - first, [0; STEP_LEN / PAGE_LEN_MIN + 1]);
        let pages = &mut pages[..len.div_ceil(page_len)];
        let address = std::ptr::without_provenance_mut(self.address + first);
        // SAFETY: the range lies in the mapping, and `pages` has a byte for each of its pages.
        let status = unsafe { libc::mincore(address, len, pages.as_mut_ptr()) };
        status == 0 && pages.iter().all(|it| it & 1 == 1)
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: `new` has made this mapping, and nothing refers to it.
        unsafe { libc::munmap(std::ptr::without_provenance_mut(self.address), self.len) };
    }
}
