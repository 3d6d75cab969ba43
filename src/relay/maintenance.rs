//! Syncs a log, its schema history and its cursors, and applies retention, on a thread of its own.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam::channel::{self, Sender};

use crate::feed::Cursors;
use crate::runtime::Worker;
use crate::source::{LiveSettings, SourceSettings};
use crate::status::LastError;
use crate::store::{Log, Retention, SchemaJournal, StoreError, lock};

const INTERVAL: Duration = Duration::from_secs(1);
/// The minimum time between rounds. Each looks at every file, so one round per rotation would be
/// quadratic.
const PAUSE: Duration = Duration::from_millis(50);

enum Request {
    Now,
    Last,
}

/// A source's maintenance thread. Dropping it runs one last round.
pub(super) struct LogMaintenance {
    calls: Sender<Request>,
    _worker: Worker,
}

impl LogMaintenance {
    pub(super) fn start(
        source: LiveSettings,
        log: Arc<Log>,
        schema: Arc<SchemaJournal>,
        cursors: Arc<Cursors>,
        shown_error: Arc<Mutex<Option<LastError>>>,
    ) -> io::Result<Self> {
        log.set_retain_size(source.get().retain_size);
        let (calls, called) = channel::bounded(1);
        let last = calls.clone();
        let stop = move || _ = last.send(Request::Last);
        let worker = Worker::spawn("maintenance", stop, move || {
            let mut reported = None;
            loop {
                let call = called.recv_timeout(INTERVAL);
                let settings = source.get();
                let (name, limits) = (&settings.name, retention(&settings));
                let kept = run_round(name, &log, &schema, &cursors, limits);
                // A missing directory or a damaged file explains any other failure.
                let failure = log.check_health().and(kept).err();
                let failure = failure.map(|error| error.to_string());
                if let Some(message) = failure.as_ref().filter(|_| failure != reported) {
                    tracing::error!("source {name}: {message}");
                }
                *lock(&shown_error) = failure.as_deref().map(LastError::now);
                reported = failure;
                if matches!(call, Ok(Request::Last)) {
                    return Ok(());
                }
                std::thread::sleep(PAUSE);
            }
        })?;
        Ok(Self {
            calls,
            _worker: worker,
        })
    }

    /// Returns a function that requests a round at once.
    pub(super) fn trigger(&self) -> impl Fn() + Send + use<> {
        let calls = self.calls.clone();
        move || _ = calls.try_send(Request::Now)
    }
}

fn retention(source: &SourceSettings) -> Retention {
    Retention {
        size: source.retain_size,
        age: source.retain_age,
        first_wanted: None,
    }
}

pub(super) fn run_round(
    source: &str,
    log: &Log,
    schema: &SchemaJournal,
    cursors: &Cursors,
    mut limits: Retention,
) -> Result<(), StoreError> {
    // A file's DDL is saved before the file goes. Retention runs even if that fails, since it may
    // be what makes room on a full disk.
    let saved = log.sync().and_then(|synced| schema.save(synced));
    let saved = saved.and_then(|()| cursors.save());
    limits.first_wanted = cursors.first_needed_file(limits.size);
    for file in log.retain(limits)? {
        tracing::info!("source {source}: retention removed {}", file.name);
    }
    saved?;
    (log.first_file()).map_or(Ok(()), |first| schema.compact(first.number))
}
