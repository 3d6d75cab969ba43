//! The data directory: log files, their indexes, recovery and retention.
//!
//! Everything here blocks, so cores call it through `runtime::spawn_blocking`.

mod checkpoint;
mod damage;
mod directory;
mod disk;
mod file;
mod follower_cache;
mod index;
pub(crate) mod inspect;
mod large;
mod log;
mod loss;
mod manifest;
pub(crate) mod packet_file;
mod read_only;
mod reload;
mod schema;
mod seek;
pub(crate) mod spool;
pub(crate) mod state_file;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

use binlog::InvalidEvent;
pub(crate) use directory::{DataDir, RelayIdentity, source_directory};
#[cfg(test)]
pub(crate) use disk::faulty;
pub(crate) use file::LogFile;
pub(crate) use follower_cache::{Cached, Follower, FollowerCache};
pub(crate) use large::LARGE_LEN_MIN;
pub(crate) use log::{Log, Retention};
pub(crate) use loss::Loss;
pub(crate) use manifest::{ServerIdentity, TimelineSwitch};
pub(crate) use reload::ReloadRequest;
pub(crate) use schema::SchemaJournal;
pub(crate) use seek::LogPosition;
pub(crate) use writer::LogWriter;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot use {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error(
        "{} is damaged at {bad}; unless the source still has that file, restore it from a backup \
         and restart, or start after it",
        path.display()
    )]
    DamagedLog { path: PathBuf, bad: InvalidEvent },
    #[error(
        "{} is damaged at {bad}. Its bytes are kept, and readers beyond that offset wait, until \
         the source or a standby has sent those transactions again; if none can, restore the file \
         from a backup and restart",
        path.display()
    )]
    DamagedTail { path: PathBuf, bad: InvalidEvent },
    #[error(
        "{} was deleted while the relay ran; restore the data directory, or remove what is left of \
         it to start a new log, and restart the relay",
        .0.display()
    )]
    Deleted(PathBuf),
    #[error("{} is damaged: {cause}; restore it from a backup", path.display())]
    DamagedState { path: PathBuf, cause: String },
    #[error(
        "{} is damaged: {cause}; restore it from a backup, or remove it to rebuild it from the \
         log and the source",
        path.display()
    )]
    DamagedHistory { path: PathBuf, cause: String },
    #[error(
        "{} has format version {found}, and this binrelay knows only up to {known}; run the \
         newer binrelay that wrote it",
        path.display()
    )]
    NewerFormat {
        path: PathBuf,
        found: u32,
        known: u32,
    },
    #[error("another binrelay is using {}; stop it, or set another `data_dir`", .0.display())]
    InUse(PathBuf),
    #[error("retention has removed {0}")]
    Removed(String),
    /// What the source sent cannot be stored.
    #[error("{0}")]
    Refused(String),
}

/// Names the path in an I/O error.
trait WithPath<T> {
    fn at(self, path: &Path) -> Result<T, StoreError>;
}

impl<T> WithPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T, StoreError> {
        self.map_err(|source| StoreError::Io {
            path: path.to_owned(),
            source,
        })
    }
}

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
