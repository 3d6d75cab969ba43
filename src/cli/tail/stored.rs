//! Reads a relay's own log and schema history, running or not. It writes and locks nothing.

use std::error::Error;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::change::ResumeToken;
use cdc::change::rules::ChangeRules;
use cdc::schema::{Lineage, SchemaHistory, SchemaSource};

use super::bounds::{self, End};
use super::file_progress::FileProgress;
use super::follow::{self, PrintOutcome};
use super::{Fallible, Job, POLL};
use crate::cli::run::stop_requests;
use crate::client::BinlogStatus;
use crate::feed::{BatchCache, ChangeError, ChangeReader, Publisher, StartPosition, WaitCondition};
use crate::relay::control::{self, ControlError};
use crate::runtime;
use crate::source::SchemaFollower;
use crate::store::{self, Log, LogFile, SchemaJournal};

/// How long a run that does not follow waits for the relay to read a schema from the source.
const SCHEMA_TIME_MAX: Duration = Duration::from_secs(30);

pub(crate) struct StoredLog {
    data_dir: PathBuf,
    log: Arc<Log>,
}

impl StoredLog {
    /// `None` if the source has no log yet.
    pub(crate) fn open(data_dir: &Path, source: &str) -> Fallible<Option<Self>> {
        let directory = store::source_directory(data_dir, source);
        let unreadable = |error| {
            let path = directory.display();
            format!("cannot read {path}: {error}; run this as the relay's user")
        };
        if !directory.try_exists().map_err(unreadable)? {
            return Ok(None);
        }
        let log = Arc::new(Log::open_read_only(&directory)?);
        let data_dir = data_dir.to_owned();
        Ok(log.end().map(|_| Self { data_dir, log }))
    }

    /// The renames and copies in the stored log of `source`, if `rules` need them.
    pub(crate) fn lineages(
        data_dir: &Path,
        source: &str,
        rules: &ChangeRules,
    ) -> Vec<(TableName, Lineage)> {
        if rules.columns.is_empty() {
            return Vec::new();
        }
        let read = || -> Fallible<_> {
            let absent = || format!("{} has no log of source {source}", data_dir.display());
            let stored = Self::open(data_dir, source)?.ok_or_else(absent)?;
            Ok(SchemaFollower::open(&stored.log)?
                .journal()
                .schemas()
                .lineages())
        };
        read().unwrap_or_else(|cause| {
            tracing::warn!(
                "masks, row conditions and column rules do not follow the renames and copies that a \
                 relay has seen: {cause}"
            );
            Vec::new()
        })
    }

    /// The parts of the log that `paths` are, unless one of them is no file of it.
    pub(crate) fn ranges_of(&self, paths: &[PathBuf]) -> Option<Vec<Range<LogOffset>>> {
        let (files, mut ranges) = (self.log.files(), Vec::<Range<LogOffset>>::new());
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        for path in paths {
            let (wanted, real) = (identity(path)?, path.canonicalize().ok()?);
            let mut namesakes = files.iter().filter(|file| real.ends_with(&file.name));
            let file = namesakes.find(|file| identity(file.path()) == Some(wanted))?;
            let end = file.at(self.log.readable_len(file));
            match ranges.last_mut() {
                Some(last) if last.end.file + 1 == file.number => last.end = end,
                _ => ranges.push(file.at(file.body_start())..end),
            }
        }
        Some(ranges)
    }

    /// The start of the newest file whose earlier GTIDs are accepted.
    #[cfg(feature = "sql")]
    pub(crate) fn last_file_start(
        &self,
        accepts: impl Fn(&binlog::gtid::GtidSet) -> bool,
    ) -> Option<StartPosition> {
        let files = self.log.files();
        let file = files.iter().rfind(|it| accepts(&it.before.gtids))?;
        Some(match file.before.gtids.is_empty() {
            true => StartPosition::Earliest,
            false => StartPosition::After(file.before.gtids.clone()),
        })
    }

    /// Prints `ranges`, or else the log from the job's start on.
    pub(crate) fn print(&self, ranges: Option<Vec<Range<LogOffset>>>, job: &mut Job) -> Fallible {
        let start = job.start.as_ref().map(|it| self.find(it)).transpose()?;
        let log_end = self.end()?;
        let parts: Vec<_> = match ranges {
            Some(ranges) => {
                if start
                    .is_some_and(|at| !ranges.iter().any(|it| (it.start..=it.end).contains(&at)))
                    && job.start != Some(StartPosition::Earliest)
                {
                    return Err("--start lies outside the files that are given".into());
                }
                let from = start.unwrap_or_default();
                let later = ranges.into_iter().filter(|it| it.end >= from);
                later.map(|it| (it.start.max(from), Some(it.end))).collect()
            }
            None => {
                job.has_default_start = start.is_none();
                vec![(start.unwrap_or(log_end), (!job.follows).then_some(log_end))]
            }
        };
        let stop = match parts[..] {
            [(_, None)] => {
                if !job.end.is_given() && !self.is_running() {
                    tracing::warn!(
                        "no relay is running, so the log will not grow; --no-follow ends at its end"
                    );
                }
                stop_requests()?
            }
            _ => Arc::default(),
        };
        let watch = async {
            while !stop.load(Ordering::Relaxed) {
                runtime::sleep(POLL).await;
            }
            Ok(())
        };
        let read = async {
            let mut reader = StoredLogReader::open(self)?;
            for (start, end) in parts {
                job.end.input = end;
                reader.print(start, job).await?;
            }
            Ok(())
        };
        runtime::block_on(runtime::select(watch, read))?
    }

    fn end(&self) -> Fallible<LogOffset> {
        let end = self.log.end().ok_or("the relay's log has been emptied")?;
        Ok(end.log_offset())
    }

    fn find(&self, start: &StartPosition) -> Fallible<LogOffset> {
        let (files, end) = (self.log.files(), self.log.end().ok_or("the log is empty")?);
        let refusal = |cause: &str| {
            let oldest = files.first().map_or("", |file| &file.name);
            format!("--start {start} {cause}; the relay's log holds {oldest}:4 to {end}")
        };
        let mut timeline = end.file.timeline;
        match start {
            StartPosition::Position { file: name, offset }
            | StartPosition::AfterEvent { file: name, offset } => {
                let mut namesakes = files.iter().rev().filter(|file| file.name == *name);
                let file = (namesakes.next())
                    .ok_or_else(|| refusal("names a file that is not in the log"))?;
                if *offset > self.log.readable_len(file) {
                    return Err(refusal("lies beyond the end of that file").into());
                }
                if namesakes.next().is_some() {
                    tracing::warn!(
                        "the log has a {name} from more than one server, and --start takes the \
                         newest; for another, give its stored file, a GTID set or a time"
                    );
                }
                timeline = file.timeline;
            }
            StartPosition::After(gtids) if !end.executed.gtids.contains_all(gtids) => {
                return Err(refusal("names transactions that the log does not have").into());
            }
            StartPosition::After(gtids) if self.log.seek_gtids(gtids)?.is_none() => {
                return Err(refusal("is followed by transactions that are not in the log").into());
            }
            _ => bounds::check_held(start, &self.log, "the relay's log")?,
        }
        let latest = BinlogStatus {
            file: end.file.name.clone(),
            offset: end.offset,
            gtids: end.executed.gtids.clone(),
        };
        let found = start.find(&self.log, (timeline, &latest))?;
        Ok(found.unwrap_or(end.log_offset()))
    }

    fn is_running(&self) -> bool {
        let status = control::fetch_status(&self.data_dir);
        !matches!(status, Err(ControlError::NotRunning(_)))
    }
}

struct StoredLogReader<'a> {
    stored: &'a StoredLog,
    history: History,
    publisher: Publisher,
    batch_cache: Rc<BatchCache>,
}

impl<'a> StoredLogReader<'a> {
    fn open(stored: &'a StoredLog) -> Fallible<Self> {
        let publisher = Publisher::default();
        Ok(Self {
            stored,
            history: History::load(stored)?,
            batch_cache: BatchCache::open(
                Arc::clone(&stored.log),
                publisher.subscriber().subscribe(),
                1,
            ),
            publisher,
        })
    }

    async fn print(&mut self, start: LogOffset, job: &mut Job) -> Fallible {
        let log = &self.stored.log;
        let mut changes = self.open_reader(ResumeToken::before(start), job).await?;
        job.end.locate_in(log, start.file)?;
        if job.has_default_start {
            job.end.check_ahead(changes.stream())?;
        }
        let last = job.end.input.map_or(u64::MAX, |end| end.file);
        let files = log
            .files()
            .into_iter()
            .filter(|it| (start.file..=last).contains(&it.number));
        let is_shown = job.shows_progress && !job.has_default_start;
        let progress = FileProgress::start(files.map(|it| log.readable_len(&it)), is_shown);
        let mut waiting_since = None;
        loop {
            let reach = |ResumeToken { at, .. }| {
                progress.reach(at.file.saturating_sub(start.file) as usize, at.offset);
                Ok(())
            };
            let outcome =
                follow::print(&mut changes, log, &mut job.end, reach, &mut *job.printer).await;
            let outcome = outcome.map_err(|error| match error.is::<ChangeError>() {
                true => self.explain(error, changes.token().at),
                false => error,
            })?;
            let awaits_schema = matches!(changes.wait_condition(), WaitCondition::Schema(_));
            if outcome == PrintOutcome::End || (!awaits_schema && ends_with_log(&job.end)) {
                job.end.warn_if_short(changes.stream());
                return Ok(());
            }
            match awaits_schema {
                true => self.await_schema(&mut waiting_since, &job.end),
                false => waiting_since = None,
            }
            runtime::timeout(POLL, changes.wait()).await;
            let at = changes.token().at;
            if self.refresh().map_err(|error| self.explain(error, at))? {
                let feed = self.open_reader(changes.token(), job).await;
                changes = feed.map_err(|error| self.explain(error, at))?;
            }
        }
    }

    async fn open_reader(&self, start: ResumeToken, job: &Job) -> Fallible<ChangeReader> {
        let setup = job.selection.setup(Some(self.history.schemas().clone()));
        let mut changes = ChangeReader::open(Rc::clone(&self.batch_cache), setup, start).await?;
        if let Some(encoders) = job.printer.encoder_factory() {
            changes.set_encoders(encoders, job.end.known_limit());
        }
        Ok(changes)
    }

    /// Reads what the relay has stored since the last call. True if the schema history was loaded
    /// again.
    fn refresh(&mut self) -> Fallible<bool> {
        let stored = self.stored;
        stored.log.refresh()?;
        let is_outdated = SchemaJournal::modified(stored.log.directory()) != self.history.modified;
        match is_outdated {
            true => self.history = History::load(stored)?,
            false => self.history.catch_up(&stored.log)?,
        }
        self.publisher.publish(stored.end()?, None);
        Ok(is_outdated)
    }

    /// Only the relay asks the source, so a run that does not follow must not wait for it forever.
    fn await_schema(&self, waiting_since: &mut Option<Instant>, end: &End) {
        let is_new = waiting_since.is_none();
        let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
        let is_stopped = is_new && !self.stored.is_running();
        let cause = "the relay has not yet read the table's schema from the source; run the relay \
             until it has caught up";
        if !ends_with_log(end) {
            if is_stopped {
                tracing::warn!("waiting, since {cause}");
            }
        } else if is_stopped || waited > SCHEMA_TIME_MAX {
            (self.history.schemas()).set_source(SchemaSource::Unavailable(cause.into()));
        }
    }

    /// A file that retention removes while it is being read looks like a damaged one.
    fn explain(&self, error: Box<dyn Error>, at: LogOffset) -> Box<dyn Error> {
        let log = &self.stored.log;
        _ = log.refresh();
        match log.files().first() {
            Some(oldest) if oldest.number > at.file => format!(
                "retention has removed changes that were not printed yet; the log now begins at \
                 {}. Read the output faster, or raise `retain_size` or `retain_age`",
                oldest.name
            )
            .into(),
            _ => error,
        }
    }
}

/// Whether the run ends once it has printed what the log holds.
fn ends_with_log(end: &End) -> bool {
    end.input.is_some() || end.is_overdue()
}

/// The saved schema history, which lags behind the log, and the DDL that follows it there.
struct History {
    follower: SchemaFollower,
    /// The state of its file before it was read.
    modified: Option<(u64, SystemTime)>,
    /// How much of the log it has been shown.
    reached: LogOffset,
}

impl History {
    fn load(stored: &StoredLog) -> Fallible<Self> {
        Ok(Self {
            modified: SchemaJournal::modified(stored.log.directory()),
            follower: SchemaFollower::open(&stored.log)?,
            reached: stored.end()?,
        })
    }

    fn schemas(&self) -> &SchemaHistory {
        self.follower.journal().schemas()
    }

    fn catch_up(&mut self, log: &Log) -> Fallible {
        let mut next = Some(
            log.file(self.reached.file)
                .ok_or("the log has lost a file")?,
        );
        while let Some(file) = next {
            if file.number > self.reached.file {
                self.follower.begin_file(&file);
                self.reached = file.at(file.body_start());
            }
            self.read_to(&file, log.readable_len(&file))?;
            next = log.file(file.number + 1);
        }
        Ok(())
    }

    fn read_to(&mut self, file: &LogFile, len: u64) -> Fallible {
        let mut scanner = file.scanner(self.reached.offset);
        while scanner.offset() < len {
            self.follower
                .observe(file, &file.read_batch(&mut scanner, len)?);
        }
        self.reached = file.at(scanner.offset());
        Ok(())
    }
}
