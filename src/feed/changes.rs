//! Drives a change stream with events from the log.

use std::rc::Rc;
use std::sync::Arc;

use binlog::position::LogOffset;
use cdc::change::parallel::{EncoderFactory, ParallelStep, ParallelStream};
use cdc::change::{self, Change, ChangeStream, ResumeToken, StreamConfig, StreamError};
use cdc::filter::TableRules;
use cdc::schema::{NOW, SchemaHistory};

use super::snapshot_queue::Upcoming;
use super::snapshot_reader::SnapshotReader;
use super::{BatchCache, CatchUp, LogReader, LogStep, ScanPoint, SnapshotQueue};
use crate::runtime;
use crate::store::{LogFile, StoreError};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ChangeError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Stopped(#[from] StreamError),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ChangeStep {
    /// [`ChangeReader::change`] has the next change.
    Change,
    /// [`ParallelStream::encoded`] has the next changes. Only after [`ChangeReader::set_encoders`].
    Encoded,
    /// A batch or a step of decompression is finished. The caller should flush its output and
    /// yield.
    Pause,
    /// Nothing more until [`ChangeReader::wait`] completes.
    Idle,
}

/// A subscription's changes from a token on. To rewind, or to release the batches that a stalled
/// consumer holds, drop it and open another.
pub(crate) struct ChangeReader {
    log_reader: LogReader,
    state: Box<ReaderState>,
}

/// A [`ChangeReader`] without its batch cache, which can move to another thread.
pub(crate) struct DetachedChangeReader {
    place: (Arc<LogFile>, u64, ScanPoint, Option<CatchUp>),
    state: Box<ReaderState>,
}

/// What an idle reader waits for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum WaitCondition {
    /// A table schema, which was missing at this version of the log's watch.
    Schema(u64),
    EventsBeyond(LogOffset),
    /// The snapshot queue holds the reader's position, for an entry that is being made.
    SnapshotEntry,
}

struct ReaderState {
    file_name: Arc<str>,
    stream: ParallelStream,
    has_paused: bool,
    /// As in [`WaitCondition::Schema`].
    awaited_schema: Option<u64>,
    /// Set until the column rules have been checked against it.
    unchecked: Option<SchemaHistory>,
    snapshots: Option<SnapshotReader>,
    /// Whether it waits at a position for which a snapshot's entry is being made.
    is_held: bool,
}

impl ChangeReader {
    pub(crate) async fn open(
        batch_cache: Rc<BatchCache>,
        setup: StreamConfig,
        start: ResumeToken,
    ) -> Result<Self, StoreError> {
        let file = file_of(&batch_cache, start.at)?;
        let (position, _) = super::read_log(batch_cache.log(), move |log| {
            log.seek_offset(&file, start.at.offset)
        })
        .await?;
        if position.offset != start.at.offset {
            let (name, offset) = (&position.file.name, start.at.offset);
            let cause = format!("no transaction of the log starts at {name}:{offset}");
            return Err(StoreError::Refused(cause));
        }
        let state = Box::new(ReaderState {
            file_name: position.file.name.as_str().into(),
            unchecked: Some(setup.schemas.clone()),
            stream: ParallelStream::new(ChangeStream::new(setup, start, position.executed)),
            has_paused: true,
            awaited_schema: None,
            snapshots: None,
            is_held: false,
        });
        let feed = LogReader::new(batch_cache, position.file, position.offset);
        Ok(Self {
            log_reader: feed,
            state,
        })
    }

    /// A reader that also delivers the entries of `queue`. `rules` are those of its table filter.
    pub(crate) async fn open_with_snapshots(
        batch_cache: Rc<BatchCache>,
        setup: StreamConfig,
        start: ResumeToken,
        (queue, rules): (Arc<SnapshotQueue>, TableRules),
    ) -> Result<Self, StoreError> {
        let (mut snapshots, start) =
            SnapshotReader::new(queue, setup.schemas.clone(), rules, start);
        let mut reader = Self::open(batch_cache, setup, start).await?;
        snapshots.load_plan(reader.state.stream.main())?;
        reader.state.snapshots = Some(snapshots);
        Ok(reader)
    }

    /// Lets other threads encode a backlog, up to `limit`.
    pub(crate) fn set_encoders(&mut self, new_encoder: EncoderFactory, limit: LogOffset) {
        (self.state.stream).set_encoders(super::encoder_threads(), new_encoder, limit);
    }

    pub(crate) fn detach(self) -> DetachedChangeReader {
        // The stream has the batch, and may continue on a core that cannot release it from this one.
        if let Some(catch_up) = &self.log_reader.catch_up {
            catch_up.release_last_batch(&self.log_reader.batch_cache);
        }
        DetachedChangeReader {
            place: (
                self.log_reader.file,
                self.log_reader.offset,
                self.log_reader.scan_point,
                self.log_reader.catch_up,
            ),
            state: self.state,
        }
    }

    /// Never waits for the source, though it may for the disk. Cancel safe.
    pub(crate) async fn advance(&mut self) -> Result<ChangeStep, ChangeError> {
        loop {
            let step = self.state.stream.advance()?;
            let awaited_schema = self.state.awaited_schema.take();
            let step = match step {
                ParallelStep::Encoded => return Ok(ChangeStep::Encoded),
                ParallelStep::Pause => return Ok(ChangeStep::Pause),
                ParallelStep::Stream(step) => step,
            };
            match step {
                change::StreamStep::Change => return Ok(ChangeStep::Change),
                change::StreamStep::Wait => {
                    // Unless the version was the same before this try, the schema may just have
                    // come.
                    let version = Some(self.log_reader.batch_cache.log().watch().version());
                    self.state.awaited_schema = version;
                    if awaited_schema == version {
                        return Ok(ChangeStep::Idle);
                    }
                    continue;
                }
                _ if !std::mem::replace(&mut self.state.has_paused, true) => {
                    return Ok(ChangeStep::Pause);
                }
                change::StreamStep::ReadFrom(at) if at != self.log_reader.position() => {
                    if self.state.stream.drain() {
                        continue;
                    }
                    let file = file_of(&self.log_reader.batch_cache, at)?;
                    self.state.file_name = file.name.as_str().into();
                    self.log_reader =
                        LogReader::new(Rc::clone(&self.log_reader.batch_cache), file, at.offset);
                }
                change::StreamStep::ReadFrom(_) | change::StreamStep::Read => {}
            }
            let has_read = self.read().await;
            // The read is tried again after the changes before it.
            if !matches!(has_read, Ok(true)) && self.state.stream.drain() {
                continue;
            }
            if !has_read? {
                if self
                    .state
                    .unchecked
                    .take_if(|schemas| schemas.is_seeded())
                    .is_some()
                {
                    self.state.stream.check_rules();
                }
                return Ok(ChangeStep::Idle);
            }
        }
    }

    /// Gives the stream the log's next events or a snapshot's next entry, if there is either.
    async fn read(&mut self) -> Result<bool, ChangeError> {
        loop {
            let step = self.log_reader.next().await?;
            let (state, position) = (&mut *self.state, self.log_reader.position());
            if matches!(step, LogStep::NextFile) {
                state.file_name = self.log_reader.file().name.as_str().into();
            }
            let mut limit = NOW;
            if let Some(snapshots) = &mut state.snapshots {
                match snapshots.upcoming(state.stream.main(), position)? {
                    Upcoming::Entry(queued) if queued.entry.at <= position => {
                        let log = self.log_reader.batch_cache.log();
                        Box::pin(snapshots.supply(state.stream.main(), log, queued)).await?;
                        state.has_paused = false;
                        return Ok(true);
                    }
                    Upcoming::Entry(queued) => limit = queued.entry.at,
                    Upcoming::Held(at) => limit = at,
                    Upcoming::Nothing => {}
                }
            }
            state.is_held = limit <= position;
            match step {
                _ if state.is_held => return Ok(false),
                LogStep::AtEnd => return Ok(false),
                LogStep::NextFile => {}
                LogStep::Events(mut run) => {
                    if limit.file == position.file {
                        run.truncate_at(limit.offset);
                    }
                    let (file, name) = (
                        self.log_reader.file().number,
                        Arc::clone(&self.state.file_name),
                    );
                    self.state.stream.main().supply(
                        file,
                        name,
                        Arc::clone(&run.batch),
                        run.range.clone(),
                    );
                    let count = run.range.len();
                    self.log_reader.consume(run, count);
                    self.state.has_paused = false;
                    return Ok(true);
                }
            }
        }
    }

    /// The change that the last [`ChangeStep::Change`] announced.
    pub(crate) fn change(&self) -> Change<'_> {
        self.state.stream.change()
    }

    /// Resumes after the last change, and after whatever has been filtered out since.
    pub(crate) fn token(&self) -> ResumeToken {
        self.state.stream.token()
    }

    pub(crate) fn stream(&self) -> &ParallelStream {
        &self.state.stream
    }

    pub(crate) fn stream_mut(&mut self) -> &mut ParallelStream {
        &mut self.state.stream
    }

    /// Completes when [`ChangeReader::advance`] may have more. Cancel safe.
    pub(crate) async fn wait(&self) {
        let in_log = self.wait_condition().wait(&self.log_reader.batch_cache);
        match &self.state.snapshots {
            Some(it) if self.state.awaited_schema.is_none() => {
                runtime::select(in_log, it.queue.watch().changed_since(it.version)).await;
            }
            _ => in_log.await,
        }
    }

    /// It does not cover the snapshot queue.
    #[inline]
    pub(crate) fn wait_condition(&self) -> WaitCondition {
        match self.state.awaited_schema {
            Some(version) => WaitCondition::Schema(version),
            None if self.state.is_held => WaitCondition::SnapshotEntry,
            None => WaitCondition::EventsBeyond(self.log_reader.position()),
        }
    }
}

impl DetachedChangeReader {
    /// As [`ChangeReader::change`].
    pub(crate) fn change(&self) -> Change<'_> {
        self.state.stream.change()
    }

    pub(crate) fn attach(self, batch_cache: Rc<BatchCache>) -> ChangeReader {
        let (file, offset, scan_point, catch_up) = self.place;
        ChangeReader {
            log_reader: LogReader {
                batch_cache,
                file,
                offset,
                scan_point,
                catch_up,
            },
            state: self.state,
        }
    }
}

impl WaitCondition {
    /// Cancel safe.
    pub(crate) async fn wait(self, batch_cache: &BatchCache) {
        match self {
            Self::Schema(version) => {
                let changed = batch_cache.log().watch().changed_since(version);
                runtime::select(changed, batch_cache.wait_for_wake()).await;
            }
            Self::EventsBeyond(position) => batch_cache.wait_beyond(position).await,
            Self::SnapshotEntry => batch_cache.wait_beyond(NOW).await,
        }
    }
}

fn file_of(batch_cache: &BatchCache, at: LogOffset) -> Result<Arc<LogFile>, StoreError> {
    let removed = || StoreError::Removed("a file that the change stream still needs".into());
    batch_cache.log().file(at.file).ok_or_else(removed)
}
