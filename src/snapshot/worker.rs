//! The loop of a worker: it plans, copies one table after another, and retries after errors.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::format::FormatDescription;
use binlog::position::LogOffset;
use cdc::change::ResumeToken;
use cdc::schema::NOW;
use cdc::snapshot::{EntryBody, SnapshotPlan, SnapshotReason};

use super::keyed::KeyedCopy;
use super::progress::ProgressTracker;
use super::session::{SessionContext, SourceSession};
use super::table::SourceTable;
use super::{JobFilter, SnapshotJob, SnapshotResult, SnapshotSource, full_name, keyless, planner};
use crate::feed::{BatchCache, QueueHold, SnapshotRequest};
use crate::runtime;
use crate::status::{SnapshotState, Waiting};
use crate::store::lock;
use crate::store::spool::SpoolWriter;

/// The worker reads little of the log, so its cache gets only a small share.
const CACHE_SHARES: usize = 32;
const BACKOFF_MIN: Duration = Duration::from_millis(25);
const BACKOFF_MAX: Duration = Duration::from_secs(5);
/// DDL that the log does not have yet can fail a query, so this many errors in a row are not shown.
const QUIET_FAILURES: u32 = 3;
/// After waiting this long for the consumer, the worker closes its connections.
const IDLE_TIME_MAX: Duration = Duration::from_secs(5);

/// What the steps of a worker share.
pub(super) struct Context {
    pub job: SnapshotJob,
    pub source: Arc<SnapshotSource>,
    pub batch_cache: Rc<BatchCache>,
    pub filter: JobFilter,
    /// It includes every entry of the queue.
    pub plan: SnapshotPlan,
    pub progress: ProgressTracker,
}

/// What a worker has open.
#[derive(Default)]
struct Resources {
    session: Option<SourceSession>,
    copy: Option<KeyedCopy>,
}

pub(super) async fn run(job: SnapshotJob, source: Arc<SnapshotSource>) {
    let mut context = Context::new(job, source);
    let (mut resources, mut failures) = (Resources::default(), 0);
    if context.job.queue.request().is_none() || !context.plan.is_empty() {
        context.progress.update(&context.plan);
    }
    while !context.job.queue.finish_if_idle() {
        let source = Arc::clone(&context.source);
        let failover = source.failover();
        let Err(error) = runtime::select(Box::pin(context.step(&mut resources)), failover).await
        else {
            failures = 0;
            continue;
        };
        (resources, failures) = (Resources::default(), failures + 1);
        let table = context
            .plan
            .next()
            .filter(|_| context.next_request().is_none());
        let cause = match table {
            Some(table) => format!("cannot copy {}: {error}", full_name(&table.name)),
            None => format!("cannot start a snapshot: {error}"),
        };
        match failures > QUIET_FAILURES {
            true => context.progress.fail(cause),
            false => tracing::debug!("snapshot {}: {cause}", context.job.label),
        }
        runtime::sleep(BACKOFF_MAX.min(BACKOFF_MIN * (1 << failures.min(8)))).await;
    }
    context.progress.finish();
}

impl Context {
    pub(super) fn new(job: SnapshotJob, source: Arc<SnapshotSource>) -> Self {
        let updates = source.subscriber.subscribe();
        let (plan, _) = job.queue.plan_at(ResumeToken::before(NOW), &source.schemas);
        Self {
            batch_cache: BatchCache::open(Arc::clone(&source.log), updates, CACHE_SHARES),
            filter: JobFilter::new(&job.filters, job.consumer),
            progress: ProgressTracker::new(&job),
            plan,
            job,
            source,
        }
    }

    /// Does a little work, or waits for some.
    async fn step(&mut self, resources: &mut Resources) -> SnapshotResult<()> {
        let queue = Arc::clone(&self.job.queue);
        let version = queue.watch().version();
        queue.remove_confirmed(&self.source.schemas)?;
        if let Some(request) = self.next_request() {
            resources.copy = None;
            self.progress.expect_start(request.reason);
            return planner::start(self, &mut resources.session, request).await;
        }
        let state = match self.plan.next() {
            None => SnapshotState::Confirming,
            Some(_) if queue.is_paused() => SnapshotState::Paused,
            Some(table) if queue.has_room() => return self.copy(table.id, resources).await,
            Some(_) => SnapshotState::Copying,
        };
        if state == SnapshotState::Confirming {
            queue.set_finished();
            if queue.is_idle() {
                return Ok(());
            }
        }
        self.progress.set_state(state);
        let _waiting = (state != SnapshotState::Paused).then(|| self.waiting_for("the consumer"));
        let idle_time = match state {
            SnapshotState::Copying => IDLE_TIME_MAX,
            _ => Duration::ZERO,
        };
        if (runtime::timeout(idle_time, queue.watch().changed_since(version)).await).is_none() {
            resources.copy = None;
            if let Some(session) = resources.session.take() {
                session.close().await;
            }
            queue.watch().changed_since(version).await;
        }
        Ok(())
    }

    fn next_request(&self) -> Option<SnapshotRequest> {
        let request = self.job.queue.request();
        let added = SnapshotRequest {
            reason: SnapshotReason::Added,
            tables: Vec::new(),
        };
        match request {
            Some(request) if request.reason.is_full() => Some(request),
            _ if self.job.covered_rules != self.plan.rules => Some(added),
            request => request,
        }
    }

    /// Copies one chunk of the table, or all of it if it has no key.
    async fn copy(&mut self, id: u64, resources: &mut Resources) -> SnapshotResult<()> {
        let session = SourceSession::reuse(self, &mut resources.session).await?;
        self.progress.fetch_estimates(session, &self.plan).await?;
        resources.copy = match resources.copy.take().filter(|it| it.table_id() == id) {
            Some(copy) => copy.copy_chunk(self, session).await?,
            None => self.open_table(id, session).await?,
        };
        Ok(())
    }

    async fn open_table(
        &mut self,
        id: u64,
        session: &mut SourceSession,
    ) -> SnapshotResult<Option<KeyedCopy>> {
        let at = session.sync_point(self).await?;
        let progress = self.plan.with_id(id).and_then(|it| it.progress.clone());
        let progress = KeyedCopy::follow_keys(self, progress, at).await?;
        self.plan.follow(&self.source.schemas, at);
        let Some(planned) = self.plan.with_id(id).cloned() else {
            self.progress.update(&self.plan);
            return Ok(None);
        };
        if !self.source.schemas.exists_at(at, &planned.name)
            || !self.filter.passes(&planned.name)?
        {
            let hold = self.hold();
            let is_unchanged = self
                .plan
                .with_id(id)
                .is_some_and(|it| it.name == planned.name);
            let end = EntryBody::EndTable {
                table: planned.name,
                is_complete: false,
            };
            if is_unchanged {
                self.publish((hold, self.job.queue.spool()?), vec![end], None)?;
            }
            return Ok(None);
        }
        let table = SourceTable::describe(self, session, &planned, at).await?;
        match table.layout.key.is_empty() {
            true => keyless::copy(self, session, table).await.map(|()| None),
            false => {
                let progress = progress.filter(|_| planned.progress.is_some());
                KeyedCopy::open(self, session, table, progress).await
            }
        }
    }

    /// Holds the log's end, and follows the plan to there. Live changes wait until it is dropped.
    pub(super) fn hold(&mut self) -> QueueHold {
        let hold = self.job.queue.hold();
        self.plan.follow(&self.source.schemas, hold.at);
        hold
    }

    pub(super) fn publish(
        &mut self,
        place: (QueueHold, SpoolWriter),
        bodies: Vec<EntryBody>,
        fulfilled: Option<&SnapshotRequest>,
    ) -> SnapshotResult<()> {
        // An entry is useless after a crash without the log and the schemas before it.
        self.source.journal.save(self.source.log.sync()?)?;
        let report = self.progress.prepare(&bodies, &self.plan);
        let plan = (&mut self.plan, &self.source.schemas);
        self.job.queue.publish(place, bodies, plan, fulfilled)?;
        // Readers wait until the entries are shared. The cluster's thread repeats a failed attempt.
        _ = self.job.role.share_state();
        self.progress.record(report, &self.plan);
        Ok(())
    }

    /// Waits until the rate limit allows more, now that `rows` have been read.
    pub(super) async fn limit_rate(&self, rows: usize) {
        let Some(rate) = self.source.settings.get().snapshot_rate else {
            return;
        };
        let cost = Duration::from_secs_f64(rows as f64 / f64::from(rate));
        let until = {
            let (mut next, now) = (lock(&self.source.next_read), Instant::now());
            *next = (*next + cost).max(now);
            *next
        };
        // The wait can take minutes at a low rate, so a reload that changes the rate ends it.
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            runtime::sleep(left.min(Duration::from_secs(1))).await;
            if self.source.settings.get().snapshot_rate != Some(rate) {
                *lock(&self.source.next_read) = Instant::now();
                return;
            }
        }
    }

    pub(super) fn format_at(&self, at: LogOffset) -> SnapshotResult<Arc<FormatDescription>> {
        let format = self.source.log.file(at.file).map(|it| it.format.clone());
        Ok(format.ok_or_else(|| "retention has overtaken the snapshot".to_owned())?)
    }

    /// Whether the log can still be read from `at`.
    pub(super) fn has_log_from(&self, at: LogOffset) -> bool {
        self.source.log.can_read_from(at)
    }
}

impl SessionContext for Context {
    fn source(&self) -> &SnapshotSource {
        &self.source
    }

    fn waiting_for(&self, reason: &str) -> Box<dyn std::any::Any> {
        struct Guard(Arc<crate::feed::SnapshotQueue>);
        impl Drop for Guard {
            fn drop(&mut self) {
                self.0.edit_status(|it| it.waiting = None);
            }
        }
        let waiting = Waiting {
            reason: reason.to_owned(),
            since: crate::status::now(),
        };
        self.job.queue.edit_status(|it| it.waiting = Some(waiting));
        Box::new(Guard(Arc::clone(&self.job.queue)))
    }
}
