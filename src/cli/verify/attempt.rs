//! One attempt of `verify`: a snapshot through a log in a temporary directory, as for `tail`.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::change::rules::{ChangeRules, OnUnknownTable};
use cdc::change::{ResumeToken, StreamConfig};
use cdc::filter::{Matcher, TableFilter};
use sinks::SinkError;
use sinks::settings::SinkSettings;
use sinks::verify::{Verifier, VerifyHost, VerifyState};

use crate::cli::progress::{self, Progress};
use crate::cli::run::stop_requests;
use crate::cli::tail::{Fallible, POLL, StoredLog, position_of, reach};
use crate::cli::units;
use crate::client::Connection;
use crate::feed::{
    BatchCache, ChangeReader, ChangeStep, SnapshotQueue, StartPosition, WaitCondition, is_boundary,
    precedes,
};
use crate::relay::EmbeddedRelay;
use crate::relay::control::{self, ControlError};
use crate::relay::settings::SubscriptionSettings;
use crate::runtime;
use crate::snapshot::{SnapshotConsumer, SnapshotJob};
use crate::source::{self, SourceSettings};
use crate::status::State;
use crate::store::Log;

/// It gives up on a sink whose position has not moved for this long.
const SINK_STALL_MAX: Duration = Duration::from_secs(60);
const SINK_POLL: Duration = Duration::from_millis(5);

/// What is compared.
pub(super) struct Subject<'a> {
    pub data_dir: &'a Path,
    pub source: &'a SourceSettings,
    pub subscription: &'a SubscriptionSettings,
    pub sink: &'a SinkSettings,
}

struct Host<'a> {
    subject: &'a Subject<'a>,
    log: Arc<Log>,
    /// The sink is known to be here.
    passed: Cell<LogOffset>,
    target_rows: Arc<AtomicU64>,
    /// When the rate limit allows the next rows.
    next_read: Cell<Instant>,
}

impl Subject<'_> {
    /// Compares `tables`, or all if there are none.
    pub(super) fn compare(&self, tables: Vec<TableName>, state: &mut VerifyState) -> Fallible {
        let (mut source, subscription) = (self.source.clone(), self.subscription);
        source.lineages = StoredLog::lineages(self.data_dir, &source.name, &subscription.changes);
        source.start = StartPosition::Latest;
        let latest = runtime::block_on(source::verify_start(&source))?
            .map_err(|it| format!("{}: {it}", source.url))?;
        (source.start, source.retain_size, source.retain_age) =
            (position_of(&latest), u64::MAX, Duration::MAX);
        let (stop, directory) = (
            stop_requests()?,
            tempfile::Builder::new()
                .prefix("binrelay-verify-")
                .tempdir()?,
        );
        let (relay, updates) = EmbeddedRelay::start(&source, directory.path())?;
        let start = runtime::block_on(reach(&relay.log, &source.start, &latest))??;
        let filter = Arc::new(TableFilter::compile(std::slice::from_ref(
            &subscription.rules,
        ))?);
        let queue = Arc::new(SnapshotQueue::new(
            directory.path().join("snapshot"),
            Arc::clone(&relay.log),
        ));
        queue.request_tables(tables)?;
        relay.snapshots.start(SnapshotJob {
            role: Default::default(),
            label: "of verify".into(),
            version: String::new(),
            queue: Arc::clone(&queue),
            filters: vec![Arc::clone(&filter)],
            covered_rules: None,
            rules: Arc::clone(&subscription.changes),
            consumer: SnapshotConsumer::Rows,
        })?;
        let host = Host {
            subject: self,
            log: Arc::clone(&relay.log),
            passed: Cell::default(),
            target_rows: Arc::default(),
            next_read: Cell::new(Instant::now()),
        };
        let (shown, target_rows) = (Arc::clone(&queue), Arc::clone(&host.target_rows));
        let _bar = progress::is_enabled().then(|| {
            progress::show(move || {
                let counts = shown.status()?.counts;
                Some(Progress {
                    label: "reading both sides".into(),
                    unit: |rows| units::counted(rows, "row"),
                    done: counts.rows + target_rows.load(Relaxed),
                    total: Some(2 * counts.estimated_rows.max(counts.rows)),
                })
            })
        });
        let zone = subscription
            .time_zone
            .clone()
            .unwrap_or(jiff::tz::TimeZone::UTC);
        let stream = (relay.schemas.clone(), Arc::clone(&filter));
        let mut verifier =
            Verifier::new((&subscription.name, self.sink, zone), stream, &host, state)?;
        let config = StreamConfig {
            tables: [(Matcher::new(filter), 0)].into_iter().collect(),
            // This log has no history, so DDL at its start may leave earlier rows without columns.
            // The snapshot reads such a table only once they are known.
            rules: Arc::new(ChangeRules {
                on_unknown_table: OnUnknownTable::Skip,
                ..ChangeRules::clone(&subscription.changes)
            }),
            needs: Verifier::NEEDS,
            schemas: relay.schemas.clone(),
            advances_schemas: false,
        };
        let batch_cache = BatchCache::new(Arc::clone(&relay.log), updates, 1);
        let following = async {
            batch_cache.follow(tokio::time::sleep).await;
            Err("the connection to the source has ended; see above".into())
        };
        let comparing = async {
            let (start, snapshots) = (
                ResumeToken::before(start),
                (Arc::clone(&queue), Default::default()),
            );
            let mut changes = ChangeReader::open_with_snapshots(
                Rc::clone(&batch_cache),
                config,
                start,
                snapshots,
            )
            .await?;
            while !verifier.is_done() {
                if stop.load(Relaxed) {
                    return Err("interrupted".into());
                }
                step(&mut changes, &queue, &mut verifier).await?;
            }
            Ok(())
        };
        sinks::block_on(runtime::select(following, comparing))?
    }
}

async fn step(
    changes: &mut ChangeReader,
    queue: &SnapshotQueue,
    verifier: &mut Verifier<'_>,
) -> Fallible {
    let step = changes.advance().await?;
    let token = changes.token();
    let mut reached = token.at;
    match step {
        ChangeStep::Change => return Ok(verifier.take(&changes.change()).await?),
        ChangeStep::Encoded | ChangeStep::Pause => tokio::task::yield_now().await,
        ChangeStep::Idle => {
            if let Some(error) = queue.status().and_then(|it| it.error) {
                return Err(error.message.into());
            }
            if !queue.is_copying(token) {
                verifier.end_snapshot();
            }
            if let WaitCondition::EventsBeyond(end) = changes.wait_condition() {
                reached = reached.max(end);
            }
        }
    }
    if is_boundary(token) {
        queue.confirm(token);
        if verifier.is_due(reached) {
            return Ok(verifier.reach(reached).await?);
        }
    }
    if step == ChangeStep::Idle {
        _ = tokio::time::timeout(POLL, changes.wait()).await;
    }
    Ok(())
}

impl Host<'_> {
    /// The position that the target has confirmed, and why it will not move, if that is known.
    fn sink_position(&self) -> Result<(Option<String>, Option<String>), String> {
        let Subject {
            data_dir,
            subscription,
            sink,
            ..
        } = self.subject;
        match control::fetch_status(data_dir) {
            Err(ControlError::NotRunning(_)) => {
                // It starts a runtime, and this thread has one.
                let read = || sinks::read_checkpoint(sink, &subscription.name, SINK_STALL_MAX);
                let stored = std::thread::scope(|scope| scope.spawn(read).join());
                let stored = stored.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                Ok((
                    stored.map(|it| it.to_string()),
                    Some("the relay is not running".into()),
                ))
            }
            status => {
                let mut all = status
                    .map_err(|it| it.to_string())?
                    .subscriptions
                    .into_iter();
                let found = all
                    .find(|it| it.name == subscription.name)
                    .and_then(|it| it.sink);
                let flow = found
                    .ok_or("the running relay does not have this sink; run `binrelay reload`")?
                    .flow;
                let error = flow.last_error.filter(|_| flow.state == State::Stopped);
                Ok((
                    flow.position,
                    error.map(|it| format!("it has stopped: {}", it.message)),
                ))
            }
        }
    }
}

impl VerifyHost for Host<'_> {
    fn wait_for_sink(&self, at: LogOffset) -> Result<(), SinkError> {
        let wanted = self
            .log
            .file(at.file)
            .map(|it| it.name.clone())
            .unwrap_or_default();
        let is_far_enough = |position: &str| {
            (position.rsplit_once(':')).is_some_and(|(file, offset)| {
                precedes(&wanted, file)
                    || (file == wanted && offset.parse().is_ok_and(|it: u64| it >= at.offset))
            })
        };
        let (mut last, mut moved_at) = (None, Instant::now());
        while self.passed.get() < at {
            let (position, obstacle) = self.sink_position().map_err(SinkError::Fatal)?;
            if position.as_deref().is_some_and(is_far_enough) {
                self.passed.set(at);
                break;
            }
            if position != last {
                (last, moved_at) = (position, Instant::now());
            }
            let stall = (moved_at.elapsed() > SINK_STALL_MAX)
                .then(|| "it does not move; see `binrelay status`".into());
            if let Some(cause) = obstacle.or(stall) {
                let (position, wanted) = (last.unwrap_or("no position".into()), self.describe(at));
                return Err(SinkError::Fatal(format!(
                    "the sink is at {position} and must reach {wanted} for a comparison, but {cause}"
                )));
            }
            std::thread::sleep(SINK_POLL);
        }
        Ok(())
    }

    fn source_end(&self) -> Result<LogOffset, SinkError> {
        let url = &self.subject.source.url;
        let asking = async {
            let end = Connection::open(url).await?.binlog_end().await?;
            reach(&self.log, &StartPosition::Latest, &end).await
        };
        let end = runtime::block_on(asking).map_err(Into::into).flatten();
        end.map_err(|error| SinkError::Fatal(format!("{url}: {error}")))
    }

    fn describe(&self, at: LogOffset) -> String {
        format!(
            "{}:{}",
            self.log
                .file(at.file)
                .map(|it| it.name.clone())
                .unwrap_or_default(),
            at.offset
        )
    }

    fn count_target_row(&self) {
        self.target_rows
            .store(self.target_rows.load(Relaxed) + 1, Relaxed);
        if let Some(rate) = self.subject.source.snapshot_rate {
            // A sleep takes longer than was asked for, which the next rows may make up for.
            let earliest = Instant::now() - POLL;
            self.next_read
                .set(self.next_read.get().max(earliest) + Duration::from_secs(1) / rate);
            std::thread::sleep(
                self.next_read
                    .get()
                    .saturating_duration_since(Instant::now()),
            );
        }
    }
}
