//! Connects a sink to the log, its cursor and the metrics, by implementing [`sinks::host`].

use std::any::Any;
use std::cell::OnceCell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use binlog::format::FormatDescription;
use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::change::parallel::{EncoderFactory, ParallelStream};
use cdc::change::{Checkpoint, ResumeToken, StreamConfig};
use cdc::counter::Counts;
use cdc::schema::NOW;
use cdc::snapshot::SnapshotMode;
use sinks::SinkError;
use sinks::host::{
    ChangeSource, JournalRecord, LocalFuture, ResultRows, SinkCursor, SinkLog, SinkSource,
    SinkState, SinkStatus, SourceServer, SourceStep,
};

use crate::feed::{
    BatchCache, BlockedTransaction, ChangeError, ChangeReader, ChangeStep, Cursor, CursorError,
    Role, SINK_CURSOR, StartPosition, WaitCondition, read_log,
};
use crate::runtime;
use crate::server::{CursorSnapshots, ServedSubscription};
use crate::snapshot::SourceQueries;
use crate::status::{Meter, State};
use crate::store::StoreError;

/// After this long the sink reports that its position is not in the log, and tries again.
const CATCH_UP_TIME_MAX: Duration = Duration::from_secs(5);
const CATCH_UP_POLL: Duration = Duration::from_millis(50);

/// The relay's side of one running sink.
pub(super) struct Host {
    subscription: Arc<ServedSubscription>,
    batch_cache: Rc<BatchCache>,
    cursor: Arc<Cursor>,
    snapshots: CursorSnapshots,
    role: Role,
    meter: Meter,
    /// Started at the first query.
    queries: OnceCell<io::Result<SourceQueries>>,
}

impl Host {
    pub(super) fn new(
        subscription: &Arc<ServedSubscription>,
        batch_cache: &Rc<BatchCache>,
        role: Role,
    ) -> Self {
        let cursor = (subscription.source.cursors).cursor(&subscription.name, SINK_CURSOR);
        Self {
            subscription: Arc::clone(subscription),
            batch_cache: Rc::clone(batch_cache),
            snapshots: CursorSnapshots {
                subscription: Arc::clone(subscription),
                cursor: Arc::clone(&cursor),
                client_filter: None,
            },
            cursor,
            role,
            queries: OnceCell::new(),
            meter: subscription.stored.metrics().open_meter(None),
        }
    }

    /// Where a snapshot of every table starts, if there is one.
    async fn wait_for_full_snapshot(&self) -> Result<Option<ResumeToken>, StoreError> {
        let _waiting = self.meter.waiting_for("the snapshot to start".into());
        self.snapshots.wait_for_full_snapshot().await
    }

    /// The worker does not start yet, since the target may turn out to have a position.
    async fn resume_cursor(&self) -> Result<ResumeToken, CursorError> {
        let ServedSubscription {
            stored,
            start,
            snapshot,
            ..
        } = &*self.subscription;
        self.snapshots.request_initial().await?;
        loop {
            self.snapshots.move_to_full_snapshot();
            match self.cursor.resume(stored, start).await {
                Err(CursorError::Expired { .. })
                    if self.cursor.snapshots().is_full_snapshot_pending() => {}
                Err(lost @ CursorError::Expired { .. })
                    if *snapshot == SnapshotMode::WhenNeeded =>
                {
                    self.snapshots.request_recovery(&lost).await?;
                }
                outcome => return outcome,
            }
            self.wait_for_full_snapshot().await?;
        }
    }

    async fn resume_target(
        &self,
        checkpoint: Checkpoint,
    ) -> Result<(ResumeToken, bool), CursorError> {
        let queue = self.cursor.snapshots();
        let found = match checkpoint.is_copying && queue.is_unused() && !self.cursor.is_overriding()
        {
            true => Err(CursorError::SnapshotLost),
            false => self.cursor.resume_from(checkpoint.clone()).await,
        };
        let is_recovering = self.subscription.snapshot == SnapshotMode::WhenNeeded
            || queue.full_snapshot_start().is_some();
        let found = match found {
            // A log that is behind has not lost it, and a snapshot would skip the changes after it.
            Err(absent @ CursorError::CheckpointNotInLog(_)) if is_recovering => {
                if !self.wait_for_source_end().await {
                    return Err(absent);
                }
                self.cursor.resume_from(checkpoint).await
            }
            found => found,
        };
        match found {
            Ok(found) => return Ok(self.snapshots.withdraw_initial().await.map(|()| found)?),
            Err(lost @ CursorError::SnapshotLost) => self.snapshots.request_recovery(&lost).await?,
            Err(lost @ CursorError::CheckpointNotInLog(_)) if is_recovering => {
                self.snapshots.request_recovery(&lost).await?;
            }
            Err(other) => return Err(other),
        }
        let token = self
            .wait_for_full_snapshot()
            .await?
            .ok_or(CursorError::SeekNotReached)?;
        self.cursor.seek(Ok(token), true);
        Ok((token, true))
    }

    /// False if the source does not answer, or the log does not soon reach where the source is now.
    async fn wait_for_source_end(&self) -> bool {
        let source = Arc::clone(&self.subscription.source);
        let wait = move || {
            let reached = async {
                let state = source.probe.query().await.ok()?;
                let end = (state.timeline, &state.end);
                while let Ok(None) = StartPosition::Latest.find(&source.log, end) {
                    runtime::sleep(CATCH_UP_POLL).await;
                }
                Some(())
            };
            let outcome = runtime::block_on(runtime::timeout(CATCH_UP_TIME_MAX, reached));
            !source.has_server || matches!(outcome, Ok(Some(Some(()))))
        };
        runtime::spawn_blocking(wait).await
    }

    /// Otherwise the next leader would apply an override again, and repeat what followed it.
    async fn share_override(&self) {
        if self.role.wait_until_shared().await.is_err() {
            // The lease has ended, which ends the sink.
            std::future::pending().await
        }
    }
}

impl SinkLog for Host {
    fn open_changes(
        &self,
        config: StreamConfig,
        start: ResumeToken,
        encoders: Option<EncoderFactory>,
    ) -> LocalFuture<'_, Result<Box<dyn ChangeSource>, SinkError>> {
        Box::pin(async move {
            self.snapshots.truncate_adopted(start).await?;
            let start = start.max(self.wait_for_full_snapshot().await?.unwrap_or_default());
            let snapshots = (
                Arc::clone(self.cursor.snapshots()),
                self.subscription.rules.clone(),
            );
            let batch_cache = Rc::clone(&self.batch_cache);
            let mut reader =
                ChangeReader::open_with_snapshots(batch_cache, config, start, snapshots).await?;
            if let Some(encoders) = encoders {
                reader.set_encoders(encoders, NOW);
            }
            Ok(Box::new(PolledReader {
                reader: Some(reader),
                advancing: Box::pin(None),
                advance: |mut reader: ChangeReader| async move {
                    let step = reader.advance().await;
                    (reader, step)
                },
            }) as _)
        })
    }

    fn checkpoint(
        &self,
        token: ResumeToken,
        has_gtids: bool,
    ) -> LocalFuture<'_, Result<Checkpoint, SinkError>> {
        let log = self.batch_cache.log();
        Box::pin(async move {
            let queue = self.cursor.snapshots();
            // If the queue is unused, `resume_target` reads `is_copying` as a lost data directory.
            let has_begun = !queue.is_unused() || queue.is_full_snapshot_pending();
            Ok(Checkpoint {
                is_copying: has_begun && queue.is_copying(token),
                ..read_log(log, move |it| it.checkpoint(token, has_gtids)).await?
            })
        })
    }

    fn file_number(&self, name: &str) -> Option<u64> {
        let files = self.batch_cache.log().files();
        Some(files.iter().rfind(|it| it.name == name)?.number)
    }

    fn latest_format(&self) -> Option<FormatDescription> {
        let file = self.batch_cache.log().files().pop()?;
        Some(FormatDescription::clone(&file.format))
    }

    fn source_server(&self) -> Option<SourceServer> {
        let (_, server) = self.batch_cache.log().server()?;
        Some(SourceServer {
            server_id: server.server_id,
            uuid: server.uuid,
            address: server.address,
        })
    }
}

impl Host {
    async fn query<T>(
        &self,
        ask: impl AsyncFnOnce(&SourceQueries) -> Result<T, String>,
    ) -> Result<T, SinkError> {
        let outcome = match self
            .queries
            .get_or_init(|| self.subscription.source.snapshots.start_queries())
        {
            Ok(queries) => ask(queries).await,
            Err(error) => Err(error.to_string()),
        };
        outcome.map_err(|cause| {
            SinkError::Transient(format!("a lookup cannot read the source: {cause}"))
        })
    }
}

impl SinkSource for Host {
    fn wait_until_visible(&self, at: LogOffset) -> LocalFuture<'_, Result<(), SinkError>> {
        Box::pin(self.query(async move |it| it.wait_until_visible(at).await))
    }

    fn select(
        &self,
        statement: String,
        len_max: usize,
    ) -> LocalFuture<'_, Result<Option<ResultRows>, SinkError>> {
        Box::pin(self.query(async move |it| it.select(statement, len_max).await))
    }
}

/// Makes [`ChangeReader::advance`] callable through a trait object without allocating for each
/// change: the reader moves into the future, and every future is stored in the same box.
struct PolledReader<F> {
    /// `None` while `advancing` owns it.
    reader: Option<ChangeReader>,
    advancing: Pin<Box<Option<F>>>,
    advance: fn(ChangeReader) -> F,
}

const NOT_ADVANCING: &str = "no advance is pending";

impl<F> ChangeSource for PolledReader<F>
where
    F: Future<Output = (ChangeReader, Result<ChangeStep, ChangeError>)>,
{
    fn poll_advance(&mut self, task: &mut Context<'_>) -> Poll<Result<SourceStep, SinkError>> {
        if let Some(reader) = self.reader.take() {
            self.advancing.set(Some((self.advance)(reader)));
        }
        let advancing = self.advancing.as_mut().as_pin_mut();
        let (reader, step) = ready!(advancing.expect("it owns the reader").poll(task));
        let reader = self.reader.insert(reader);
        Poll::Ready(match step {
            Ok(ChangeStep::Change) => Ok(SourceStep::Change),
            Ok(ChangeStep::Encoded) => Ok(SourceStep::Encoded),
            Ok(ChangeStep::Pause) => Ok(SourceStep::Pause),
            Ok(ChangeStep::Idle) => Ok(match reader.wait_condition() {
                WaitCondition::Schema(_) => SourceStep::AwaitingSchema,
                WaitCondition::EventsBeyond(_) | WaitCondition::SnapshotEntry => SourceStep::AtEnd,
            }),
            Err(ChangeError::Store(error)) => Err(error.into()),
            Err(ChangeError::Stopped(error)) => Err(error.into()),
        })
    }

    fn stream(&mut self) -> &mut ParallelStream {
        self.reader.as_mut().expect(NOT_ADVANCING).stream_mut()
    }

    fn wait(&self) -> LocalFuture<'_, ()> {
        Box::pin(self.reader.as_ref().expect(NOT_ADVANCING).wait())
    }
}

/// An operator's seek stops the sink first, so the count of seeks cannot change during a call.
impl SinkCursor for Host {
    fn token(&self) -> Option<ResumeToken> {
        self.cursor.token()
    }

    fn confirm(&self, token: ResumeToken) {
        self.cursor.confirm(token);
    }

    fn move_to(&self, token: ResumeToken) {
        self.cursor.move_to(token, self.cursor.seeks());
    }

    fn resume(&self) -> LocalFuture<'_, Result<ResumeToken, SinkError>> {
        Box::pin(async { Ok(self.resume_cursor().await?) })
    }

    fn resume_from(
        &self,
        checkpoint: Checkpoint,
    ) -> LocalFuture<'_, Result<(ResumeToken, bool), SinkError>> {
        Box::pin(async { Ok(self.resume_target(checkpoint).await?) })
    }

    fn has_override(&self) -> bool {
        self.cursor.is_overriding()
    }

    fn was_moved(&self) -> bool {
        self.cursor.was_moved()
    }

    fn overrides(&self, in_target: Option<ResumeToken>) -> LocalFuture<'_, bool> {
        Box::pin(async move {
            let overrides = self.cursor.overrides(in_target).await;
            self.share_override().await;
            overrides
        })
    }

    fn end_override(&self) -> LocalFuture<'_, ()> {
        Box::pin(async {
            self.cursor.end_override().await;
            self.share_override().await;
        })
    }

    fn has_been_saved(&self) -> bool {
        self.cursor.saved_gtids().is_some()
    }

    fn wait_until_saved(&self) -> LocalFuture<'_, ()> {
        Box::pin(self.cursor.wait_until_saved())
    }

    fn set_blocked_txn(&self, blocked: Option<(LogOffset, &str)>) {
        let blocked = blocked.map(|(at, cause)| BlockedTransaction {
            at,
            cause: cause.into(),
        });
        self.cursor.set_blocked_txn(blocked, self.cursor.seeks());
    }

    fn request_copy(
        &self,
        mut tables: Vec<TableName>,
        at: ResumeToken,
    ) -> LocalFuture<'_, Result<(), SinkError>> {
        Box::pin(async move {
            let queue = self.cursor.snapshots();
            let requested = queue.requested_after(at);
            tables.retain(|it| !requested.contains(it) && self.planned_copy(it, at).is_none());
            if !tables.is_empty() {
                queue.request_tables(tables)?;
            }
            Ok(self.snapshots.start_worker().await?)
        })
    }

    fn planned_copy(&self, table: &TableName, at: ResumeToken) -> Option<bool> {
        let queue = Some(self.cursor.snapshots()).filter(|it| it.is_active())?;
        let schemas = &self.subscription.source.schemas;
        let (mut plan, _) = queue.plan_at(at, schemas);
        plan.follow(schemas, at.at);
        plan.get(table).map(|it| it.has_begun)
    }

    fn load_journal(&self) -> Result<Option<JournalRecord>, SinkError> {
        self.subscription.load_journal().map_err(journal_error)
    }

    fn save_journal(&self, record: &JournalRecord) -> Result<(), SinkError> {
        (self.subscription.save_journal(record)).map_err(journal_error)?;
        self.role.share_state().map_err(SinkError::Transient)
    }
}

/// Transient, since no particular transaction is to blame.
fn journal_error(error: StoreError) -> SinkError {
    SinkError::Transient(error.to_string())
}

impl SinkStatus for Host {
    fn set_state(&self, state: &SinkState) {
        match state {
            SinkState::Delivering => self.meter.set_state(State::Streaming),
            SinkState::Retrying(cause) => self.meter.fail(State::Retrying, cause),
            SinkState::Stopped(cause) => self.meter.fail(State::Stopped, cause),
        }
    }

    fn set_position(&self, position: LogOffset) {
        self.meter.update(|it| it.position = Some(position));
    }

    fn begin_wait(&self, reason: String) -> Box<dyn Any> {
        Box::new(self.meter.waiting_for(reason))
    }

    fn count_confirmed(&self, from: LogOffset, to: LogOffset, counts: Counts<u64>) {
        let latency = self.batch_cache.age_of(from).filter(|_| counts.bytes > 0);
        self.meter.advance(to, counts, latency);
    }

    fn count_skipped_row(&self) {
        self.meter.count_skipped_row();
    }

    fn count_dead_lettered_row(&self) {
        self.meter.count_dead_lettered_row();
    }

    fn mark_drift(&self, table: &str, cause: &str) -> Result<bool, SinkError> {
        Ok(self.subscription.stored.drift().mark(table, cause)?)
    }

    fn clear_drift(&self, table: &str) -> Result<(), SinkError> {
        Ok(self
            .subscription
            .stored
            .drift()
            .clear(|it| it == table)
            .map(drop)?)
    }
}

impl From<StoreError> for SinkError {
    /// Never fatal: a disk can recover, and a damaged file can be fetched again.
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Removed(_) => Self::Blocked(format!(
                "{error}; copy the rows that the target has missed with snapshot = \"when_needed\", or resume with `binrelay seek`"
            )),
            _ => Self::Blocked(error.to_string()),
        }
    }
}

impl From<CursorError> for SinkError {
    fn from(error: CursorError) -> Self {
        match error {
            CursorError::Store(error) => error.into(),
            CursorError::SeekNotReached | CursorError::CheckpointNotInLog(_) => {
                Self::Blocked(error.to_string())
            }
            permanent => Self::Fatal(permanent.to_string()),
        }
    }
}
