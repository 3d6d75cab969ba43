//! Feeds changes to a sink, and handles batching, back-pressure, the cursor and retries.

#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::position::LogOffset;
use cdc::change::parallel::ParallelStream;
use cdc::change::{ChangeBody, ResumeToken, StreamConfig};
use cdc::counter::{ChangeCounter, Counts, boundary_passed, is_boundary, offset_in_transaction};
use cdc::filter::Matcher;
use cdc::memory::{MEMORY, MemoryUse};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::host::{ChangeSource, SourceStep};
use crate::in_flight::{Confirmed, InFlight};
use crate::reporter::{Reporter, WaitGuard};
use crate::runtime::select;
use crate::{DRAIN_STALL_MAX, DRAIN_TIME_MAX, Sink, SinkContext, SinkError};

const BACKOFF_MIN: Duration = Duration::from_millis(100);
const BACKOFF_MAX: Duration = Duration::from_secs(5);
/// How long a batch may stay unsent while the source reads through filtered-out changes.
const BATCH_AGE_MAX: Duration = Duration::from_millis(100);
/// How long a transactional sink writes a backlog before it commits between two transactions, and
/// before it commits anywhere.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
const COMMIT_INTERVAL_MAX: Duration = Duration::from_secs(15);

/// Coordinates a graceful stop.
#[derive(Default)]
struct Shutdown {
    is_requested: Cell<bool>,
    requested: Notify,
    /// Notified whenever the sink makes progress, which extends the drain deadline.
    progress: Notify,
}

struct Driver<'a, S> {
    sink: S,
    context: SinkContext,
    reporter: &'a Reporter,
    shutdown: &'a Shutdown,
    in_flight: InFlight,
    backoff: Duration,
    attempt: Attempt,
}

/// The state of one connection to the target.
#[derive(Default)]
struct Attempt {
    /// Counts the changes of the current batch.
    counter: ChangeCounter,
    /// The counts of each batch in flight.
    counts: VecDeque<Counts<u64>>,
    /// The end of the last confirmed batch.
    confirmed: LogOffset,
    /// Until the target confirms something, it gets one change or transaction at a time, so that
    /// an error can be attributed to `first_txn`.
    is_probing: bool,
    /// An offset in the first transaction that the sink was given.
    first_txn: Option<LogOffset>,
    /// An offset in the transaction whose change could not be read or taken.
    failed_txn: Option<LogOffset>,
    /// Whether the last change was a snapshot's, which is no transaction of the log.
    is_in_snapshot: bool,
    /// Whether the target still holds a position that an operator has overridden.
    overrides_target: bool,
    /// Set while batches are unconfirmed, and renewed at each confirmation.
    waiting: Option<WaitGuard>,
    /// What a transactional sink has confirmed since its last commit.
    uncommitted: Option<Confirmed>,
    /// When it sent the first batch after that commit.
    began_at: Option<Instant>,
}

/// Runs `sink` until `stop` completes and the sink has drained, or until its secrets change.
pub(crate) async fn run<S: Sink>(
    sink: S,
    context: SinkContext,
    reporter: &Reporter,
    stop: impl Future<Output = ()>,
) {
    let shutdown = Shutdown::default();
    let memory = MEMORY.reservation(MemoryUse::SinkBatches);
    let mut driver = Driver {
        sink,
        context,
        reporter,
        shutdown: &shutdown,
        in_flight: InFlight::new(memory, S::LEN_UNIT * S::COPIES),
        backoff: BACKOFF_MIN,
        attempt: Attempt::default(),
    };
    let deadline = async {
        stop.await;
        shutdown.is_requested.set(true);
        shutdown.requested.notify_waiters();
        let stalled = async {
            while (timeout(DRAIN_STALL_MAX, shutdown.progress.notified()).await).is_ok() {}
        };
        _ = timeout(DRAIN_TIME_MAX, stalled).await;
    };
    // Boxed here and below, since a debug build copies a future onto the stack at each level.
    select(deadline, Box::pin(driver.run())).await;
}

impl Shutdown {
    async fn wait(&self) {
        if !self.is_requested.get() {
            self.requested.notified().await;
        }
    }

    /// Returns `None` if a stop is requested before `work` completes.
    async fn unless_requested<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let stopped = async {
            self.wait().await;
            None
        };
        select(stopped, async { Some(work.await) }).await
    }
}

impl<S: Sink> Driver<'_, S> {
    async fn run(&mut self) {
        let mut is_retry = false;
        while let Err(error) = self.connect_and_deliver(is_retry).await {
            self.attempt.waiting = None;
            Box::pin(self.sink.close()).await;
            self.in_flight.release_memory();
            match error {
                SinkError::Transient(cause) => self.reporter.retrying(&cause),
                SinkError::Blocked(cause) => {
                    self.record_blocked_txn(&cause);
                    self.reporter.retrying(&cause);
                }
                // The changes before the failed one must still be delivered.
                SinkError::Fatal(_)
                    if self.blocked_txn().is_none() && self.attempt.first_txn.is_some() => {}
                SinkError::Fatal(mut cause) => {
                    if self.blocked_txn().is_some() && !self.attempt.is_in_snapshot {
                        cause += "; `binrelay step` skips the transaction";
                    }
                    self.record_blocked_txn(&cause);
                    self.reporter.stopped(&cause);
                    return self.shutdown.wait().await;
                }
            }
            self.shutdown.unless_requested(sleep(self.backoff)).await;
            self.backoff = BACKOFF_MAX.min(self.backoff * 2);
            is_retry = true;
        }
    }

    /// The transaction that the attempt failed on, if everything before it is confirmed.
    fn blocked_txn(&self) -> Option<LogOffset> {
        let attempt = &self.attempt;
        let is_all_confirmed = self.in_flight.is_empty() && !self.in_flight.has_unsent();
        (attempt.failed_txn.filter(|_| is_all_confirmed))
            .or(attempt.first_txn.filter(|_| attempt.is_probing))
    }

    fn record_blocked_txn(&self, cause: &str) {
        // A failure to connect says nothing about any transaction.
        if self.attempt.first_txn.or(self.attempt.failed_txn).is_some() {
            let blocked = self.blocked_txn().filter(|_| !self.attempt.is_in_snapshot);
            (self.context.cursor).set_blocked_txn(blocked.map(|at| (at, cause)));
        }
    }

    fn record_success(&self) {
        self.context.cursor.set_blocked_txn(None);
        self.reporter.delivering();
    }

    /// Returns `Ok` only if a stop was requested or the secrets have changed.
    async fn connect_and_deliver(&mut self, is_retry: bool) -> Result<(), SinkError> {
        self.attempt = Attempt::default();
        if (self.context.secrets_have_changed)().map_err(SinkError::Transient)? {
            return Ok(());
        }
        let Some(source) = (self.shutdown.unless_requested(Box::pin(self.connect()))).await else {
            return Ok(());
        };
        let mut source = source?;
        let start = source.stream().token();
        self.attempt.is_probing = is_retry || self.attempt.overrides_target;
        self.attempt.confirmed = start.at;
        self.in_flight.restart(start, self.attempt.is_probing);
        self.context.status.set_position(start.at);
        let outcome = Box::pin(self.deliver(&mut *source)).await;
        drop(source);
        if !matches!(outcome, Err(SinkError::Transient(_))) {
            self.send().await?;
            self.confirm_all().await?;
        }
        outcome
    }

    async fn connect(&mut self) -> Result<Box<dyn ChangeSource>, SinkError> {
        let (context, cursor) = (&self.context, &self.context.cursor);
        let is_new = cursor.token().is_none() && !cursor.has_override();
        // This comes first, so that a new cursor retains the log while the target is unreachable.
        let waiting = (self.reporter).waiting_for("the log to reach the sink's position");
        let in_relay = cursor.resume().await;
        drop(waiting);
        if is_new
            && in_relay.is_ok()
            && !(S::KEEPS_POSITION || self.sink.is_transactional())
            && let Some(start) = &context.start
        {
            self.reporter.warn(&format!(
                "it has no cursor, so it starts over at its `start`, {start}; if it has run before, \
                 use `binrelay seek` to send what it has missed since"
            ));
        }
        let waiting = self.reporter.waiting_for("a connection to the target");
        let in_target = self.sink.open().await?;
        drop(waiting);
        self.attempt.overrides_target = cursor.overrides(in_target).await;
        let start = match in_target.filter(|_| !self.attempt.overrides_target) {
            Some(in_target) => {
                // After a crash the cursor may be behind, and no later batch may come to move it.
                cursor.confirm(in_target);
                in_target
            }
            None => in_relay?,
        };
        if self.sink.needs().counts_transactions && start.snapshot_entry == 0 && !is_boundary(start)
        {
            Box::pin(self.recount(start)).await?;
        }
        (self
            .context
            .log
            .open_changes(self.stream_config(), start, self.sink.encoder_factory()))
        .await
    }

    fn stream_config(&self) -> StreamConfig {
        let (filter, index) = &self.context.filter;
        StreamConfig {
            tables: std::iter::once((Matcher::new(Arc::clone(filter)), *index)).collect(),
            rules: Arc::clone(&self.context.rules),
            needs: self.sink.needs(),
            schemas: self.context.schemas.clone(),
            advances_schemas: false,
        }
    }

    /// Shows the sink what was delivered of the transaction in which it resumes at `until`.
    async fn recount(&mut self, until: ResumeToken) -> Result<(), SinkError> {
        // The first event holds no rows, and a boundary would bring a snapshot's entries again.
        let first = ResumeToken {
            event: 1,
            row: 0,
            ..until
        };
        let mut source =
            (self
                .context
                .log
                .open_changes(self.stream_config(), first.min(until), None))
            .await?;
        while source.stream().token() < until {
            match poll_fn(|task| source.poll_advance(task)).await? {
                SourceStep::Change => self.sink.recount(&source.stream().change(), until),
                SourceStep::Pause | SourceStep::Encoded => tokio::task::yield_now().await,
                SourceStep::AtEnd | SourceStep::AwaitingSchema => source.wait().await,
            }
        }
        Ok(())
    }

    async fn deliver(&mut self, source: &mut dyn ChangeSource) -> Result<(), SinkError> {
        let (shutdown, keeps_transactions) = (self.shutdown, self.sink.needs().markers);
        let (mut token, mut may_end, mut last_send) =
            (source.stream().token(), true, Instant::now());
        let mut awaiting_schema = None;
        while !(shutdown.is_requested.get() && may_end && is_boundary(token)) {
            let step = poll_fn(|task| source.poll_advance(task)).await;
            let previous = std::mem::replace(&mut token, source.stream().token());
            let step = step.inspect_err(|error| {
                self.attempt.failed_txn = matches!(error, SinkError::Fatal(_)).then_some(token.at);
                self.attempt.is_in_snapshot = source.stream().current().is_in_snapshot();
            })?;
            if step == SourceStep::AwaitingSchema {
                let reason = "a table's schema, which is being read from the source";
                awaiting_schema.get_or_insert_with(|| self.reporter.waiting_for(reason));
            } else {
                awaiting_schema = None;
            }
            let mut len = 0;
            if step == SourceStep::Change {
                if shutdown.is_requested.get()
                    && let Some(end) = boundary_passed(previous, token).filter(|_| may_end)
                {
                    self.in_flight.add(0, Some(end));
                    break;
                }
                let (change, attempt) = (source.stream().change(), &mut self.attempt);
                attempt.is_in_snapshot = token.snapshot_entry != 0;
                len = (self.sink.take(&change).await)
                    .inspect_err(|_| attempt.failed_txn = Some(offset_in_transaction(token)))?;
                if attempt.first_txn.is_none() && len > 0 {
                    attempt.first_txn = Some(offset_in_transaction(token));
                }
                attempt.counter.add(&change, token);
                match change.body {
                    ChangeBody::Begin => may_end = !keeps_transactions,
                    ChangeBody::Commit(_) => may_end = true,
                    ChangeBody::Rows(_) | ChangeBody::Statement(_) | ChangeBody::Snapshot(_) => {}
                }
            }
            if step == SourceStep::Encoded {
                let Some(taken) = self.take_encoded(source.stream(), previous) else {
                    source.stream().reject_encoded();
                    token = source.stream().token();
                    continue;
                };
                len = taken;
            }
            self.in_flight.add(len, may_end.then_some(token));
            let is_due = match step {
                SourceStep::Change | SourceStep::Encoded => self.in_flight.is_batch_full(),
                SourceStep::Pause => last_send.elapsed() >= BATCH_AGE_MAX,
                SourceStep::AtEnd | SourceStep::AwaitingSchema => true,
            };
            // While it probes, a heartbeat's confirmation would pass for that of a change.
            if is_due && (step == SourceStep::AtEnd || !self.attempt.is_probing) {
                let len = self.sink.take_heartbeat().await?;
                self.in_flight.add(len, may_end.then_some(token));
            }
            let is_probing = self.attempt.is_probing && self.attempt.first_txn.is_some();
            let commits = self.sink.is_transactional() && self.is_commit_due(step, token, is_due);
            if is_due || commits {
                self.send().await?;
                match is_probing || commits {
                    true => self.confirm_all().await?,
                    false => self.confirm_until(InFlight::try_reserve_batch).await?,
                }
                last_send = Instant::now();
            }
            match step {
                SourceStep::Change => {}
                SourceStep::Pause | SourceStep::Encoded => {
                    shutdown.progress.notify_one();
                    tokio::task::yield_now().await;
                }
                // A stop must not cut a transaction short, even one that waits for a schema.
                _ if shutdown.is_requested.get() && !(may_end && is_boundary(token)) => {
                    source.wait().await;
                }
                SourceStep::AtEnd | SourceStep::AwaitingSchema => {
                    if self.in_flight.is_empty() {
                        self.record_success();
                    }
                    (shutdown.unless_requested(select(source.wait(), self.sink.wait()))).await;
                }
            }
        }
        Ok(())
    }

    fn is_commit_due(&self, step: SourceStep, token: ResumeToken, ends_batch: bool) -> bool {
        let age = || (self.attempt.began_at).map_or(Duration::ZERO, |it| it.elapsed());
        match step {
            SourceStep::AtEnd | SourceStep::AwaitingSchema => true,
            _ if is_boundary(token) => age() >= COMMIT_INTERVAL,
            _ => ends_batch && age() >= COMMIT_INTERVAL_MAX,
        }
    }

    /// Gives the sink the encoded changes after `start`, unless it must get them one at a time.
    fn take_encoded(&mut self, stream: &mut ParallelStream, start: ResumeToken) -> Option<usize> {
        if self.in_flight.is_starting() {
            return None;
        }
        let attempt = &mut self.attempt;
        let len = self.sink.take_encoded(stream, &mut attempt.counter)?;
        attempt.is_in_snapshot = false;
        attempt.first_txn = attempt.first_txn.or((len > 0).then_some(start.at));
        Some(len)
    }

    async fn send(&mut self) -> Result<(), SinkError> {
        let Some(end) = self.in_flight.end_batch() else {
            return Ok(());
        };
        self.attempt.began_at.get_or_insert_with(Instant::now);
        self.attempt.counts.push_back(self.attempt.counter.take(0));
        let _waiting = self.reporter.waiting_for("the target to accept a batch");
        self.sink.send(end).await
    }

    /// Processes confirmations at least once, and then until `is_done`.
    async fn confirm_until(&mut self, is_done: fn(&mut InFlight) -> bool) -> Result<(), SinkError> {
        loop {
            if let Some(confirmed) = self.in_flight.confirm(self.sink.unconfirmed().await?) {
                self.attempt.waiting = None;
                self.count(&confirmed);
                if self.sink.is_transactional() {
                    let earlier = self.attempt.uncommitted.as_ref().map_or(0, |it| it.len);
                    let len = earlier + confirmed.len;
                    self.attempt.uncommitted = Some(Confirmed { len, ..confirmed });
                } else {
                    self.move_cursor(confirmed).await;
                }
            }
            if !self.in_flight.is_empty() && self.attempt.waiting.is_none() {
                let waiting = self.reporter.waiting_for("the target to confirm a batch");
                self.attempt.waiting = Some(waiting);
            }
            if is_done(&mut self.in_flight) {
                return Ok(());
            }
            self.sink.wait().await;
        }
    }

    /// Waits for every confirmation, and commits if the sink is transactional.
    async fn confirm_all(&mut self) -> Result<(), SinkError> {
        self.confirm_until(|it| it.is_empty()).await?;
        self.attempt.began_at = None;
        if let Some(confirmed) = self.attempt.uncommitted.take() {
            let _waiting = self.reporter.waiting_for("the target to commit");
            Box::pin(self.sink.commit(confirmed.end)).await?;
            self.move_cursor(confirmed).await;
        }
        Ok(())
    }

    async fn move_cursor(&mut self, confirmed: Confirmed) {
        self.context.cursor.confirm(confirmed.end);
        if confirmed.len > 0 {
            self.record_success();
            (self.backoff, self.attempt.is_probing) = (BACKOFF_MIN, false);
            if std::mem::take(&mut self.attempt.overrides_target) {
                self.context.cursor.end_override().await;
            }
        }
    }

    fn count(&mut self, confirmed: &Confirmed) {
        let attempt = &mut self.attempt;
        let mut counts = Counts {
            bytes: (confirmed.len * S::LEN_UNIT) as u64,
            ..Counts::default()
        };
        let batches = attempt.counts.len() - self.in_flight.batch_count();
        attempt.counts.drain(..batches).for_each(|it| counts += it);
        let from = std::mem::replace(&mut attempt.confirmed, confirmed.end.at);
        (self.context.status).count_confirmed(from, confirmed.end.at, counts);
        self.shutdown.progress.notify_one();
    }
}
