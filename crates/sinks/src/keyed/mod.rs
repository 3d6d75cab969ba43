//! The sink for targets that store rows by key and have no transactions.
//!
//! A batch holds the final state of each key, so the order of its writes does not matter. Its
//! extent is saved before it is sent. After an error, rows before that extent are skipped, and
//! nothing is written until the whole extent has been read again. So no key ever returns to an
//! older state.

pub mod batch;
pub mod check;
mod ddl;
pub(crate) mod journal;
pub mod key;
pub(crate) mod lookup;
mod own_rows;
pub mod position;
mod rows;
mod snapshot;
pub mod store;
pub(crate) mod verify;

use std::rc::Rc;
use std::time::{Duration, Instant};

use binlog::table::TableName;
use cdc::change::layout::LayoutCache;
use cdc::change::rules::ConsumerNeeds;
use cdc::change::{Change, ChangeBody, ResumeToken};
use cdc::schema::SchemaHistory;
use foldhash::{HashMap, HashSet};

use self::batch::KeyedBatch;
pub use self::ddl::OnTruncate;
use self::journal::{BatchExtent, Journal};
use self::lookup::Lookups;
use self::position::{PositionKey, PositionWriter};
use self::store::{Destination, KeyedStore, RefusedRows, WritePlan};
use super::database::DatabaseSettings;
use super::database::dead_letters::DeadLetters;
use super::database::drift::DriftDetector;
use super::database::mapping::PlanCache;
use super::reporter::Reporter;
use super::{Sink, SinkContext, SinkError, driver};

/// A replayed batch outgrows the original only if the filter has been widened since.
const HELD_LEN_MAX: usize = 256 << 20;
/// How long a held batch may wait for more of the log before the sink reports an error.
const HELD_IDLE_MAX: Duration = Duration::from_secs(10);
/// How long saving the final position may take when the sink stops.
const LAST_SAVE_TIME_MAX: Duration = Duration::from_secs(2);

/// The settings that all keyed sinks have.
#[derive(Debug, Clone)]
pub struct KeyedSettings<Options> {
    pub database: DatabaseSettings<Options>,
    pub on_truncate: OnTruncate,
    /// The index or table that stores positions.
    pub position_container: String,
}

/// The state after the target refused some keys of a batch. The sink replays the batch for those
/// keys only, and stops exactly at the first refused row.
struct PartialRetry {
    token: ResumeToken,
    error: SinkError,
    keys: HashSet<(Rc<Destination>, Vec<u8>)>,
}

struct KeyedSink<S: KeyedStore> {
    store: S,
    plans: PlanCache<S::Options>,
    /// Keyed by layout ID.
    write_plans: LayoutCache<Rc<WritePlan<S>>>,
    dead_letters: DeadLetters,
    on_truncate: OnTruncate,
    schemas: SchemaHistory,
    detector: DriftDetector,
    journal: Journal,
    positions: Rc<PositionWriter>,
    /// The first table that was written to each part of a destination. `None` after a merge
    /// warning.
    first_tables: HashMap<String, Option<TableName>>,
    reporter: Rc<Reporter>,
    batch: KeyedBatch,
    lookups: Lookups<S>,
    /// The last batch sent before this connection, until the stream has passed it.
    replay: Option<BatchExtent>,
    /// How many of the driver's batches are waiting for the end of `replay`, and since when.
    held: Option<(usize, Instant)>,
    /// Prevents the driver from confirming a batch that was not written.
    failure: Option<SinkError>,
    partial_retry: Option<PartialRetry>,
}

/// Runs the sink, and keeps a copy of its position in the target. Each of the two jobs gets its own
/// client from `new_store`.
pub(super) async fn run<S: KeyedStore>(
    new_store: impl Fn() -> S,
    settings: &KeyedSettings<S::Options>,
    context: SinkContext,
    reporter: &Rc<Reporter>,
    stop: impl Future<Output = ()>,
) {
    let sink = KeyedSink::new(new_store(), settings.clone(), &context, Rc::clone(reporter));
    let (positions, mut store) = (Rc::clone(&sink.positions), new_store());
    let delivering = Box::pin(driver::run(sink, context, reporter, stop));
    crate::runtime::select(delivering, Box::pin(positions.follow_cursor(&mut store))).await;
    let saving = Box::pin(positions.save_if_moved(&mut store));
    _ = tokio::time::timeout(LAST_SAVE_TIME_MAX, saving).await;
}

impl<S: KeyedStore> KeyedSink<S> {
    fn new(
        store: S,
        settings: KeyedSettings<S::Options>,
        context: &SinkContext,
        reporter: Rc<Reporter>,
    ) -> Self {
        let (choice, zone) = (&settings.database.on_refused_row, &context.time_zone);
        let key = PositionKey::new(&settings, &context.name);
        Self {
            store,
            positions: Rc::new(PositionWriter::new(key, context, Rc::clone(&reporter))),
            first_tables: HashMap::default(),
            dead_letters: DeadLetters::new(choice.clone(), zone.clone(), Rc::clone(&reporter)),
            plans: PlanCache::new(settings.database, Rc::clone(&reporter)),
            write_plans: LayoutCache::default(),
            on_truncate: settings.on_truncate,
            schemas: context.schemas.clone(),
            detector: DriftDetector::new(context.schemas.clone(), &context.filter),
            journal: Journal::of(context, S::HAS_EPOCH_IN_VERSION),
            reporter,
            batch: KeyedBatch::default(),
            lookups: Lookups::new(context),
            replay: None,
            held: None,
            failure: None,
            partial_retry: None,
        }
    }

    /// Returns the position in the target, if a new data directory must resume there.
    async fn open_positions(&mut self) -> Result<Option<ResumeToken>, SinkError> {
        let (positions, is_new) = (&self.positions, self.journal.is_new());
        let stored = positions.read(&mut self.store, is_new).await?;
        let mut restored = None;
        if is_new {
            let version = stored.as_ref().map_or(0, |it| it.version);
            if let Some(stored) = stored {
                restored = positions.restore_cursor(&mut self.store, stored).await?;
            }
            self.replay = self.journal.create(restored, version)?;
        }
        let written = self.replay.map(|it| it.first).unwrap_or_default();
        (positions.open(&mut self.store, written, self.journal.version())).await;
        Ok(restored.map(|token| ResumeToken { row: 0, ..token }))
    }

    /// Writes the current batch.
    async fn flush(&mut self) -> Result<(), SinkError> {
        let outcome = Box::pin(self.write_batch()).await;
        self.failure = outcome.clone().err();
        outcome
    }

    async fn write_batch(&mut self) -> Result<(), SinkError> {
        let mut batch = std::mem::take(&mut self.batch);
        // The journal is about to move past rows that were refused before they entered a batch.
        self.dead_letters.sync()?;
        if let Some(extent) = batch.extent() {
            let wider = self.replay.take().filter(|_| self.partial_retry.is_some());
            let extent = wider.unwrap_or(extent);
            if self.lookups.depends_on_source() {
                Box::pin(self.wait_for_source()).await?;
            }
            self.write_rows(&mut batch, extent).await?;
            Box::pin(self.rewrite_dependents(extent)).await?;
        }
        self.held = None;
        Ok(())
    }

    /// Writes some of the rows for the changes in `extent`, under a new version.
    async fn write_rows(
        &mut self,
        batch: &mut KeyedBatch,
        extent: BatchExtent,
    ) -> Result<(), SinkError> {
        let version = self.journal.begin(extent)?;
        self.positions.reserve(&mut self.store, version).await;
        let mut refused = match self.plans.settings.has_lookups() {
            true => Box::pin(self.write_with_lookups(batch.rows_mut(), version)).await?,
            false => self.store.write(batch.rows(), version).await?,
        };
        refused.sort_by_key(|(index, _)| batch.rows()[*index].token);
        self.refuse(batch, &refused)
    }

    /// `refused` must be in log order.
    fn refuse(&mut self, batch: &KeyedBatch, refused: &RefusedRows) -> Result<(), SinkError> {
        let rows = || {
            refused
                .iter()
                .map(|(index, message)| (&batch.rows()[*index], message))
        };
        for (row, message) in rows() {
            let outcome =
                (row.infos.iter()).try_for_each(|info| self.dead_letters.refuse(info, message));
            if let Err(error @ SinkError::Fatal(_)) = outcome {
                let keys = rows().map(|(row, _)| (Rc::clone(&row.destination), row.key.to_vec()));
                self.partial_retry = Some(PartialRetry {
                    token: row.token,
                    error,
                    keys: keys.collect(),
                });
                return Err(SinkError::Transient(
                    "a row was refused, and the rows before it must be delivered first".into(),
                ));
            }
            outcome?;
        }
        self.dead_letters.sync()
    }

    /// Whether the current batch is still missing replayed rows that the target may already have.
    fn must_hold(&self) -> bool {
        self.replay.is_some() && self.batch.extent().is_some() && self.batch.len() < HELD_LEN_MAX
    }

    async fn apply(&mut self, change: &Change<'_>) -> Result<(), SinkError> {
        match change.body {
            _ if self.replay.is_some_and(|it| change.token <= it.first) => Ok(()),
            ChangeBody::Rows(rows) => self.take_rows(change, rows).await,
            ChangeBody::Statement(statement) => {
                Box::pin(self.take_statement(change, statement)).await
            }
            ChangeBody::Snapshot(event) => Box::pin(self.take_snapshot_event(change, event)).await,
            ChangeBody::Begin | ChangeBody::Commit(_) => Ok(()),
        }
    }
}

impl<S: KeyedStore> Sink for KeyedSink<S> {
    fn needs(&self) -> ConsumerNeeds {
        ConsumerNeeds {
            rows_only: true,
            whole_values: true,
            snapshot_events: true,
            // A link table may have no key.
            keyless_changes: self.plans.settings.has_lookups(),
            ..ConsumerNeeds::default()
        }
    }

    async fn open(&mut self) -> Result<Option<ResumeToken>, SinkError> {
        self.replay = self.journal.load().await?;
        self.store.open().await?;
        if self.plans.settings.has_lookups() {
            Box::pin(self.open_lookups()).await?;
        }
        match self.positions.is_open() {
            true => Ok(None),
            false => Box::pin(self.open_positions()).await,
        }
    }

    async fn take(&mut self, change: &Change<'_>) -> Result<usize, SinkError> {
        if change.token.snapshot_entry == 0 {
            (self.positions.has_gtids).set(change.transaction.gtid.is_some());
        }
        let len_before = if self.must_hold() {
            0
        } else {
            self.batch.len()
        };
        if let Err(error) = self.apply(change).await {
            if self.must_hold() {
                self.failure = Some(error.clone());
            }
            return Err(error);
        }
        self.replay = self.replay.filter(|it| change.token <= it.last);
        Ok(match self.must_hold() {
            true => 0,
            false => self.batch.len().saturating_sub(len_before),
        })
    }

    async fn send(&mut self, end: ResumeToken) -> Result<(), SinkError> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.replay = self.replay.filter(|it| end <= it.last);
        if self.must_hold() {
            self.held = Some((self.held.map_or(1, |(count, _)| count + 1), Instant::now()));
            return Ok(());
        }
        self.flush().await
    }

    async fn unconfirmed(&mut self) -> Result<usize, SinkError> {
        self.failure.clone().map_or(Ok(()), Err)?;
        match self.held {
            Some((_, since)) if since.elapsed() > HELD_IDLE_MAX => Err(SinkError::Transient(
                "the log cannot yet be read to the end of the batch that was last sent".into(),
            )),
            held => Ok(held.map_or(0, |(count, _)| count)),
        }
    }

    async fn close(&mut self) {
        self.store.close();
        self.write_plans.clear();
        self.lookups.close();
        (self.batch, self.held, self.failure) = Default::default();
    }
}
