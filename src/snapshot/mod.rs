//! Copies the rows that tables already have into a cursor's snapshot queue.
//!
//! Each cursor with something to copy has one worker thread. It reads a chunk with plain SELECTs,
//! patches it from the log, and queues it at the log's end. `docs/snapshots.md` has the reasoning.

mod commit_clock;
mod definitions;
mod keyed;
mod keyless;
mod planner;
mod progress;
mod queries;
mod sample;
mod session;
mod table;
mod window;
mod worker;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use binlog::table::{TableName, full_name};
use cdc::change::StreamError;
use cdc::change::rules::ChangeRules;
use cdc::filter::{ConsumerKind, Matcher, TableFilter, TableRules};
use cdc::schema::SchemaHistory;

pub(crate) use self::planner::is_copyable;
pub(crate) use self::queries::SourceQueries;
pub(crate) use self::table::quoted_name;
use crate::client::ClientError;
use crate::feed::{ChangeError, Role, SnapshotQueue, Subscriber};
use crate::runtime::Worker;
use crate::source::LiveSettings;
use crate::store::{Log, SchemaJournal, StoreError, lock};

/// What a consumer wants besides rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SnapshotConsumer {
    Rows,
    /// Also the definitions of databases and tables.
    Schemas,
    /// The same, with a mirror's filter.
    PostgresMirror,
    /// Also those of views and routines.
    Mirror,
}

impl SnapshotConsumer {
    /// A mirror is filtered like a replica.
    pub(crate) fn filter_kind(self) -> ConsumerKind {
        match self {
            Self::PostgresMirror | Self::Mirror => ConsumerKind::Replica,
            Self::Rows | Self::Schemas => ConsumerKind::Changes,
        }
    }
}

/// What to copy for one cursor.
pub(crate) struct SnapshotJob {
    /// `subscription/cursor`.
    pub label: String,
    /// Differs whenever the fields below do.
    pub version: String,
    pub queue: Arc<SnapshotQueue>,
    /// A table must pass each.
    pub filters: Vec<Arc<TableFilter>>,
    /// What [`SnapshotPlan::rules`](cdc::snapshot::SnapshotPlan::rules) should be.
    pub covered_rules: Option<TableRules>,
    pub rules: Arc<ChangeRules>,
    pub consumer: SnapshotConsumer,
    pub role: Role,
}

/// The workers of one source. Its methods block, and dropping it stops them all.
pub(crate) struct Snapshots {
    source: Arc<SnapshotSource>,
    /// By label. Held while a worker starts or stops.
    workers: Mutex<BTreeMap<String, RunningJob>>,
    /// The version of each job in `workers`. Never held for long.
    versions: Mutex<BTreeMap<String, String>>,
}

/// What the workers of one source share.
struct SnapshotSource {
    settings: LiveSettings,
    log: Arc<Log>,
    journal: Arc<SchemaJournal>,
    schemas: SchemaHistory,
    subscriber: Subscriber,
    /// When the rate limit next allows a read.
    next_read: Mutex<Instant>,
}

struct RunningJob {
    worker: Option<Worker>,
    queue: Arc<SnapshotQueue>,
}

impl Drop for RunningJob {
    fn drop(&mut self) {
        self.worker = None;
        self.queue.set_has_worker(false);
    }
}

/// Why a worker cannot continue now. It tries again.
#[derive(Debug, thiserror::Error)]
enum SnapshotError {
    #[error("{0}{remedy}", remedy = session::remedy(.0))]
    Client(#[from] ClientError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Stream(#[from] StreamError),
    /// The cause and the remedy.
    #[error("{0}")]
    Other(String),
}

impl From<String> for SnapshotError {
    fn from(cause: String) -> Self {
        Self::Other(cause)
    }
}

impl From<ChangeError> for SnapshotError {
    fn from(error: ChangeError) -> Self {
        match error {
            ChangeError::Store(error) => error.into(),
            ChangeError::Stopped(error) => error.into(),
        }
    }
}

type SnapshotResult<T> = Result<T, SnapshotError>;

impl Snapshots {
    pub(crate) fn new(
        settings: LiveSettings,
        log: Arc<Log>,
        journal: Arc<SchemaJournal>,
        subscriber: Subscriber,
    ) -> Self {
        let source = SnapshotSource {
            settings,
            log,
            schemas: journal.schemas().clone(),
            journal,
            subscriber,
            next_read: Mutex::new(Instant::now()),
        };
        Self {
            source: Arc::new(source),
            workers: Mutex::default(),
            versions: Mutex::default(),
        }
    }

    /// Whether the last job that was started under `label` has this version. It does not block.
    pub(crate) fn has_version(&self, label: &str, version: &str) -> bool {
        lock(&self.versions)
            .get(label)
            .is_some_and(|it| it == version)
    }

    /// Starts a worker, in place of any that has another version of the job.
    pub(crate) fn start(&self, job: SnapshotJob) -> io::Result<()> {
        self.start_with(job, worker::run)
    }

    pub(crate) fn start_queries(&self) -> io::Result<SourceQueries> {
        SourceQueries::start(Arc::clone(&self.source))
    }

    /// Starts a worker that generates the rows of the sample source.
    pub(crate) fn start_sample(&self, job: SnapshotJob) -> io::Result<()> {
        self.start_with(job, sample::run)
    }

    fn start_with(
        &self,
        job: SnapshotJob,
        run: impl AsyncFnOnce(SnapshotJob, Arc<SnapshotSource>) + Send + 'static,
    ) -> io::Result<()> {
        let mut workers = lock(&self.workers);
        if job.queue.has_worker() && self.has_version(&job.label, &job.version) {
            return Ok(());
        }
        workers.remove(&job.label);
        lock(&self.versions).insert(job.label.clone(), job.version.clone());
        let (label, source) = (job.label.clone(), Arc::clone(&self.source));
        let mut running = RunningJob {
            worker: None,
            queue: Arc::clone(&job.queue),
        };
        running.queue.set_has_worker(true);
        running.worker = Some(Worker::spawn_async("snapshot", async move || {
            run(job, source).await;
            Ok(())
        })?);
        workers.insert(label, running);
        Ok(())
    }

    /// Runs `act` while the cursor with this label has no worker.
    pub(crate) fn while_stopped<T>(&self, label: &str, act: impl FnOnce() -> T) -> T {
        let mut workers = lock(&self.workers);
        workers.remove(label);
        act()
    }

    /// Stops the workers with the chosen labels. What they have queued stays.
    pub(crate) fn stop(&self, is_chosen: impl Fn(&str) -> bool) {
        lock(&self.workers).retain(|label, _| !is_chosen(label));
        lock(&self.versions).retain(|label, _| !is_chosen(label));
    }
}

/// Tests names against a job's filters.
struct JobFilter {
    matchers: Vec<Matcher>,
    kind: ConsumerKind,
}

impl JobFilter {
    fn new(filters: &[Arc<TableFilter>], consumer: SnapshotConsumer) -> Self {
        Self {
            matchers: filters.iter().cloned().map(Matcher::new).collect(),
            kind: consumer.filter_kind(),
        }
    }

    /// For a name without a table, whether anything in that database may pass.
    fn passes(&mut self, name: &TableName) -> SnapshotResult<bool> {
        let mut verdicts = self.matchers.iter_mut().map(|it| match &*name.table {
            "" => it.database_may_pass(0, &name.database),
            table => it.passes(0, self.kind, &name.database, table),
        });
        let refusal = verdicts.find(|it| !matches!(it, Ok(true)));
        Ok(refusal.unwrap_or(Ok(true)).map_err(|it| it.to_string())?)
    }
}
