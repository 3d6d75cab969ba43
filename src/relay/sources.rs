//! Opens, starts and stops one source: its log, ingest, log maintenance and own MySQL port.

use std::collections::HashSet;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cdc::change::Checkpoint;
use sinks::settings::SinkSettings;

use super::accept::{self, CoreHandle, Port};
use super::maintenance::LogMaintenance;
use super::settings::Settings;
use super::{StartError, cluster};
use crate::feed::{Cursors, Publisher};
use crate::runtime::Worker;
use crate::runtime::{self, BlockingPool};
use crate::server::ServedSource;
use crate::snapshot::Snapshots;
use crate::source::{self, Ingest, LiveSettings, LogAppender, SchemaFollower, SinkCheckpoints};
use crate::source::{ReadClusterStart, SourceProbe, SourceSettings};
use crate::store::{DataDir, Log, LogWriter, StoreError};

/// How long a new log waits for a sink's target. Any longer would delay all other readers.
const TARGET_TIME_MAX: Duration = Duration::from_secs(10);
const TARGET_RETRY_DELAY: Duration = Duration::from_millis(250);

/// A source whose log can be served, and that nothing follows yet.
pub(super) struct OpenSource {
    pub served: Arc<ServedSource>,
    writer: LogWriter,
    schema: SchemaFollower,
    publisher: Publisher,
    listener: Option<TcpListener>,
    sinks: Vec<(String, SinkSettings)>,
    cluster_start: Option<ReadClusterStart>,
}

/// Dropping it stops ingest, and saves the cursors and the log for the last time.
pub(super) struct RunningSource {
    pub served: Arc<ServedSource>,
    pub acceptor: Option<Worker>,
    ingest: Option<Worker>,
    maintenance: Option<LogMaintenance>,
}

impl OpenSource {
    /// Opens `settings.sources[index]`. Its URL is used only if `has_server`.
    pub(super) fn open(
        data_dir: &DataDir,
        settings: &Settings,
        index: usize,
        has_server: bool,
    ) -> Result<Self, StartError> {
        let source = &settings.sources[index];
        let listener = source.listen.map(accept::listen).transpose()?;
        let writer = LogWriter::open(&data_dir.source_directory(&source.name))?;
        let log = Arc::clone(writer.log());
        let schema = open_schema_history(source, &log)?;
        let subscriptions = (settings.subscriptions.iter()).filter(|it| it.source == index);
        let names = Vec::from_iter(subscriptions.clone().map(|it| it.name.as_str()));
        let (live_settings, publisher) = (LiveSettings::new(source.clone()), Publisher::default());
        let served = ServedSource {
            snapshots: Snapshots::new(
                live_settings.clone(),
                Arc::clone(&log),
                Arc::clone(schema.journal()),
                publisher.subscriber(),
            ),
            name: source.name.clone(),
            probe: Arc::new(SourceProbe::new(live_settings.clone(), Arc::clone(&log))),
            settings: live_settings,
            has_server,
            subscriber: publisher.subscriber(),
            pending_latest: Arc::default(),
            schemas: schema.journal().schemas().clone(),
            cursors: Arc::new(Cursors::open(Arc::clone(&log), &names)?),
            log,
            metrics: Arc::default(),
            maintenance_error: Arc::default(),
        };
        Ok(Self {
            served: Arc::new(served),
            writer,
            schema,
            publisher,
            listener,
            cluster_start: (settings.cluster.as_ref())
                .map(|it| cluster::start_reader(&it.zookeeper, &source.name, &names)),
            sinks: (subscriptions.filter_map(|it| Some((it.name.clone(), it.sink.clone()?))))
                .collect(),
        })
    }

    /// `fill` writes the log, on a thread of its own.
    pub(super) fn start<F: Future<Output = ()>>(
        self,
        (index, server_id): (usize, u32),
        core_handles: &[CoreHandle],
        fill: impl FnOnce(Ingest) -> F + Send + 'static,
    ) -> io::Result<RunningSource> {
        let served = self.served;
        let maintenance = LogMaintenance::start(
            served.settings.clone(),
            Arc::clone(&served.log),
            Arc::clone(self.schema.journal()),
            Arc::clone(&served.cursors),
            Arc::clone(&served.maintenance_error),
        )?;
        let appender = LogAppender::new(
            self.writer,
            self.publisher,
            self.schema,
            maintenance.trigger(),
        );
        let ingest = Ingest {
            settings: served.settings.get(),
            live_settings: served.settings.clone(),
            server_id,
            appender: appender.reporting_to(&served.metrics),
            pending_latest: Arc::clone(&served.pending_latest),
            probe: Arc::clone(&served.probe),
            cluster_start: self.cluster_start,
            sink_checkpoints: Some(sink_checkpoints(self.sinks)),
        };
        let ingest = Worker::spawn_async(format!("source-{index}"), async move || {
            fill(ingest).await;
            Err(io::Error::other("ingest has ended"))
        })?;
        let port = Port::MySql(Some(Arc::clone(&served)));
        let acceptor =
            (self.listener).map(|listener| accept::start(listener, port, core_handles.to_vec()));
        Ok(RunningSource {
            acceptor: acceptor.transpose()?,
            served,
            ingest: Some(ingest),
            maintenance: Some(maintenance),
        })
    }
}

impl RunningSource {
    pub(super) fn stop_ingest(&mut self) {
        self.ingest = None;
    }
}

impl Drop for RunningSource {
    fn drop(&mut self) {
        self.served.snapshots.stop(|_| true);
        (self.acceptor, self.ingest) = (None, None);
        self.maintenance = None;
        self.served.log.close();
    }
}

/// The history reads the log from where it was last saved, so damage there is repaired first.
fn open_schema_history(source: &SourceSettings, log: &Log) -> Result<SchemaFollower, StartError> {
    loop {
        match SchemaFollower::open(log) {
            Err(StoreError::DamagedLog { .. })
                if runtime::block_on(source::repair_next(source, log, &mut HashSet::new()))? => {}
            outcome => return Ok(outcome?),
        }
    }
}

fn sink_checkpoints(sinks: Vec<(String, SinkSettings)>) -> SinkCheckpoints {
    Arc::new(move || {
        let sinks = sinks.clone();
        Box::pin(async move {
            let (deadline, mut found) = (Instant::now() + TARGET_TIME_MAX, Vec::new());
            for (name, settings) in sinks {
                match read_checkpoint(&settings, &name, deadline).await {
                    Ok(checkpoint) => found.extend(checkpoint.map(|it| (name, it))),
                    Err(cause) => tracing::warn!(
                        "sink {name}: the new log begins without regard to its target's position, \
                         which cannot be read: {cause}. If that position is older, the sink will \
                         say so and wait"
                    ),
                }
            }
            found
        })
    })
}

/// Tries at least once, and again until `deadline`.
async fn read_checkpoint(
    settings: &SinkSettings,
    subscription: &str,
    deadline: Instant,
) -> Result<Option<Checkpoint>, String> {
    static POOL: BlockingPool = BlockingPool::new("sink-read", 16);
    loop {
        let (settings, subscription) = (settings.clone(), subscription.to_owned());
        let read = move || sinks::read_checkpoint(&settings, &subscription, TARGET_TIME_MAX);
        match POOL.run(read).await {
            Err(_) if Instant::now() < deadline => runtime::sleep(TARGET_RETRY_DELAY).await,
            outcome => return outcome,
        }
    }
}
