//! A source's log as every thread sees it: its files, its end, syncing and retention.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use binlog::batch::SavedIndex;
use binlog::position::LogOffset;
use cdc::memory::Reservation;

use super::damage::{DamagedTail, FileHealth};
use super::disk::{self, DiskFile};
use super::index::{self, IndexEntry};
use super::manifest::{
    self, Manifest, ManifestEdit, ManifestWriter, ServerIdentity, Synced, Timeline,
};
use super::packet_file::PacketFiles;
use super::read_only::Follower;
use super::{FollowerCache, LogFile, LogPosition, StoreError, WithPath, lock};
use crate::runtime::Watch;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Retention {
    pub size: u64,
    pub age: Duration,
    /// The age limit removes neither this file nor a later one. The size limit does.
    pub first_wanted: Option<u64>,
}

/// A source's log. Readers use it to start and to change files; batches reach them without a lock.
pub(crate) struct Log {
    pub(super) directory: PathBuf,
    /// Never held during I/O.
    pub(super) state: Mutex<LogState>,
    /// Held while the set of files changes on disk.
    pub(super) file_set_lock: Mutex<()>,
    manifest: Mutex<ManifestWriter>,
    /// Only for a log that another process writes.
    pub(super) follower: Mutex<Follower>,
    /// Whether the last file's name no longer leads to the file that is being written.
    pub(super) is_tail_unlinked: AtomicBool,
    /// Held while syncing: how far the log had been written when a sync last failed.
    failed_sync_end: Mutex<LogOffset>,
    pub(super) has_repairer: AtomicBool,
    is_temporary: AtomicBool,
    is_closed: AtomicBool,
    watch: Watch,
    /// Notified when a file may be due for repair.
    pub(super) damage: Watch,
    pub packet_files: PacketFiles,
    pub batch_indexes: Arc<FollowerCache<(SavedIndex, Reservation)>>,
}

#[derive(Default)]
pub(super) struct LogState {
    pub timelines: Vec<Timeline>,
    pub files: Vec<Arc<LogFile>>,
    /// After the last whole transaction of the last file.
    pub end: IndexEntry,
    /// Of the last file.
    pub entries: Vec<IndexEntry>,
    pub handle: Option<Arc<DiskFile>>,
    /// How far this process has synced. Never beyond `end`.
    pub synced: LogOffset,
    /// The synced offset in the manifest. It lies beyond the end while the last file is damaged.
    pub recorded: Option<Synced>,
    pub damaged_tail: Option<DamagedTail>,
}

impl LogState {
    fn size(&self) -> u64 {
        let len = |file: &Arc<LogFile>| file.sealed_len().unwrap_or(self.end.offset);
        self.files.iter().map(len).sum()
    }

    fn manifest(&self) -> Manifest {
        let files = self.files.iter().map(|file| file.record()).collect();
        Manifest {
            timelines: self.timelines.clone(),
            files,
            synced: self.recorded.clone(),
        }
    }
}

impl Log {
    /// Reads the manifest. [`super::LogWriter::open`] then finds the end.
    pub(super) fn load(directory: &Path) -> Result<Self, StoreError> {
        let path = directory.join(manifest::FILE_NAME);
        let damaged = |cause: &str| StoreError::DamagedState {
            path: path.clone(),
            cause: cause.into(),
        };
        let manifest = match Manifest::load(directory)? {
            Some(manifest) => manifest,
            None if LogFile::path_in(directory, 1, "").exists() => {
                return Err(damaged("it is missing, though there are log files"));
            }
            None => Manifest::default(),
        };
        let mut files: Vec<_> = (manifest.files.into_iter())
            .map(|record| {
                LogFile::from_record(directory, record, &manifest.timelines).map(Arc::new)
            })
            .collect::<Option<_>>()
            .ok_or_else(|| damaged("a format description in it is not valid"))?;
        // Retention removes a file first and its record afterwards.
        let is_gone = |file: &&Arc<LogFile>| {
            file.sealed_len().is_some() && file.path.try_exists().is_ok_and(|exists| !exists)
        };
        files.drain(..files.iter().take_while(is_gone).count());
        let state = LogState {
            timelines: manifest.timelines,
            files,
            recorded: manifest.synced,
            ..LogState::default()
        };
        Ok(Self {
            directory: directory.to_owned(),
            state: Mutex::new(state),
            file_set_lock: Mutex::new(()),
            manifest: Mutex::new(ManifestWriter::new(directory)),
            follower: Mutex::default(),
            is_tail_unlinked: AtomicBool::new(false),
            failed_sync_end: Mutex::default(),
            has_repairer: AtomicBool::new(false),
            is_temporary: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            watch: Watch::default(),
            damage: Watch::default(),
            packet_files: PacketFiles::default(),
            batch_indexes: Arc::default(),
        })
    }

    /// Saves `edit`, and then calls `apply` to make the same change in memory.
    pub(super) fn edit(
        &self,
        edit: ManifestEdit,
        apply: impl FnOnce(&mut LogState),
    ) -> Result<(), StoreError> {
        let mut manifest = lock(&self.manifest);
        self.check_directory()?;
        manifest.write(edit, || lock(&self.state).manifest())?;
        apply(&mut lock(&self.state));
        Ok(())
    }

    /// Fails if the directory was deleted. Writes to open files would still succeed, and be lost at
    /// the next start.
    pub(super) fn check_directory(&self) -> Result<(), StoreError> {
        let path = match lock(&self.state).timelines.is_empty() {
            true => self.directory.clone(),
            false => self.directory.join(manifest::FILE_NAME),
        };
        match path.try_exists().at(&path)? {
            true => Ok(()),
            false => Err(StoreError::Deleted(path)),
        }
    }

    /// For a log that no later process will open: its files are never synced.
    pub(crate) fn make_temporary(&self) {
        self.is_temporary.store(true, Ordering::Relaxed);
    }

    /// Readers may finish, but nothing is saved from now on, since another [`Log`] may take over.
    pub(crate) fn close(&self) {
        let _syncing = lock(&self.failed_sync_end);
        self.is_closed.store(true, Ordering::Relaxed);
    }

    /// Notified when the end moves, a repair ends, the schema history learns something from the
    /// source, or a subscription's `latest` becomes known.
    pub(crate) fn watch(&self) -> &Watch {
        &self.watch
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    /// The current timeline's number and server, once a source has been reached.
    pub(crate) fn server(&self) -> Option<(u32, ServerIdentity)> {
        lock(&self.state)
            .timelines
            .last()
            .map(|last| (last.number, last.server.clone()))
    }

    /// The number of the timeline that a file belongs to, or belonged to.
    pub(crate) fn timeline_of(&self, file: u64) -> u32 {
        let state = lock(&self.state);
        state
            .timelines
            .iter()
            .rfind(|it| it.first_file <= file)
            .map_or(1, |it| it.number)
    }

    pub(crate) fn first_file(&self) -> Option<Arc<LogFile>> {
        lock(&self.state).files.first().cloned()
    }

    /// Oldest first.
    pub(crate) fn files(&self) -> Vec<Arc<LogFile>> {
        lock(&self.state).files.clone()
    }

    pub(crate) fn file(&self, number: u64) -> Option<Arc<LogFile>> {
        let state = lock(&self.state);
        let index = state
            .files
            .binary_search_by_key(&number, |file| file.number)
            .ok()?;
        Some(Arc::clone(&state.files[index]))
    }

    /// After the last whole transaction; `None` until the first file has begun.
    pub(crate) fn end(&self) -> Option<LogPosition> {
        let state = lock(&self.state);
        let IndexEntry { offset, progress } = state.end.clone();
        Some(LogPosition {
            file: Arc::clone(state.files.last()?),
            offset,
            executed: progress,
        })
    }

    /// How much of `file` may be read.
    pub(crate) fn readable_len(&self, file: &LogFile) -> u64 {
        let state = lock(&self.state);
        file.sealed_len().unwrap_or(state.end.offset)
    }

    /// Whether `to` follows `from` by at most `len` bytes.
    pub(crate) fn is_within(&self, from: LogOffset, to: LogOffset, len: u64) -> bool {
        /// Bounds the search.
        const FILES_MAX: u64 = 64;
        let sealed_len = |number| self.file(number)?.sealed_len();
        to.file - from.file <= FILES_MAX
            && ((from.file..to.file).map(sealed_len).sum::<Option<u64>>())
                .is_some_and(|between| between + to.offset <= from.offset + len)
    }

    /// False beyond the end of a file, where damage can leave a cursor. Also true for a file that
    /// retention has removed.
    pub(crate) fn reaches(&self, at: LogOffset) -> bool {
        (self.file(at.file)).is_none_or(|file| at.offset <= self.readable_len(&file))
    }

    /// As [`Log::reaches`], but false for a file that retention has removed.
    pub(crate) fn can_read_from(&self, at: LogOffset) -> bool {
        self.file(at.file).is_some() && self.reaches(at)
    }

    /// Makes everything up to the end durable, and returns that end. State that refers to the log
    /// may be saved only up to there.
    pub(crate) fn sync(&self) -> Result<LogOffset, StoreError> {
        self.sync_with(true)
    }

    /// Makes the committed events durable, and returns their end. It saves the second sync that
    /// records that end: recovery keeps every intact transaction beyond the recorded one.
    pub(crate) fn sync_events(&self) -> Result<Option<(Arc<LogFile>, u64)>, StoreError> {
        let end = self.sync_with(false)?;
        Ok(self.file(end.file).map(|file| (file, end.offset)))
    }

    fn sync_with(&self, records_end: bool) -> Result<LogOffset, StoreError> {
        let mut doubtful_until = lock(&self.failed_sync_end);
        if self.is_closed.load(Ordering::Relaxed) {
            return Err(StoreError::Refused(
                "a reload has removed the source".into(),
            ));
        }
        let state = lock(&self.state);
        let (Some(file), Some(handle)) = (state.files.last().cloned(), state.handle.clone()) else {
            return Ok(state.synced);
        };
        let end = file.at(state.end.offset);
        debug_assert!(state.synced <= end, "the log ends before its synced offset");
        if state.synced >= end {
            return Ok(end);
        }
        let synced = state.synced.max(file.at(0)).offset;
        let is_news = state.damaged_tail.is_none()
            && (state.recorded.as_ref()).is_none_or(|recorded| recorded.at < end);
        let gtids = is_news.then(|| state.end.progress.gtids.clone());
        drop(state);
        if file.at(synced) < *doubtful_until {
            write_again(&file, &handle, synced, end.offset)?;
        }
        if !self.is_temporary.load(Ordering::Relaxed) {
            if let Err(error) = handle.sync() {
                // That includes whatever has been written beyond the end.
                *doubtful_until = file.at(handle.file().metadata().map_or(u64::MAX, |it| it.len()));
                return Err(error);
            }
            if !records_end {
                return Ok(end);
            }
            if let Some(synced) = gtids.map(|gtids| Synced { at: end, gtids }) {
                self.edit(ManifestEdit::Synced(synced.clone()), |state| {
                    state.recorded = Some(synced)
                })?;
            }
        }
        let mut state = lock(&self.state);
        state.synced = state.synced.max(end);
        Ok(end)
    }

    /// Removes the oldest files while the log is over a limit, and returns them. The last file
    /// stays, and so does the prepare of an XA transaction that is not resolved.
    pub(crate) fn retain(&self, limits: Retention) -> Result<Vec<Arc<LogFile>>, StoreError> {
        let _changing = lock(&self.file_set_lock);
        let removed = self.remove(self.expired(limits));
        self.set_retain_size(limits.size);
        removed
    }

    /// The bytes in all files.
    pub(super) fn size(&self) -> u64 {
        lock(&self.state).size()
    }

    /// Removes the files that a log's only reader no longer needs once it is in file `number`.
    pub(crate) fn release_before(&self, number: u64) -> Result<(), StoreError> {
        let _changing = lock(&self.file_set_lock);
        let Some(file) = self.file(number) else {
            return Ok(());
        };
        let prepares = file.before.prepared.values().map(|xa| xa.at.file);
        let first_needed = prepares.min().unwrap_or(number);
        let mut files = self.files();
        files.retain(|file| file.number < first_needed);
        self.remove(files).map(drop)
    }

    /// `expired` are the oldest files.
    fn remove(&self, expired: Vec<Arc<LogFile>>) -> Result<Vec<Arc<LogFile>>, StoreError> {
        let Some(last) = expired.last() else {
            return Ok(expired);
        };
        for file in &expired {
            *lock(&file.health) = FileHealth::Removed;
            disk::remove(&index::path(file))?;
            disk::remove(&file.path)?;
            lock(&self.state).files.remove(0);
            disk::sync_parent(&file.path)?;
        }
        self.edit(ManifestEdit::FirstFile(last.number + 1), |_| {})?;
        Ok(expired)
    }

    fn expired(&self, limits: Retention) -> Vec<Arc<LogFile>> {
        let state = lock(&self.state);
        let first_needed = state
            .end
            .progress
            .prepared
            .values()
            .map(|xa| xa.at.file)
            .min();
        let mut size = state.size();
        let now = seconds_now();
        let is_expired = |file: &&Arc<LogFile>| {
            let Some(sealed) = file.sealed.get() else {
                return false;
            };
            let too_old = now.saturating_sub(sealed.time) > limits.age.as_secs()
                && limits.first_wanted.is_none_or(|first| file.number < first);
            let too_large = size > limits.size;
            size -= sealed.len;
            (too_old || too_large) && first_needed.is_none_or(|needed| file.number < needed)
        };
        state.files.iter().take_while(is_expired).cloned().collect()
    }
}

/// Writes the bytes between two offsets again, after verifying them. A failed sync makes the kernel
/// mark its pages clean, so the next sync would skip them.
fn write_again(file: &LogFile, handle: &DiskFile, from: u64, to: u64) -> Result<(), StoreError> {
    handle.write_at(&file.head(), 0)?;
    let mut scanner = file.scanner(from.max(file.body_start()));
    while scanner.offset() < to {
        let batch = file.read_batch(&mut scanner, to)?;
        handle.write_at(batch.bytes(), batch.start())?;
    }
    Ok(())
}

pub(super) fn seconds_now() -> u64 {
    SystemTime::now()
        .duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, |time| time.as_secs())
}
