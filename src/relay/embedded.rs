//! One source's ingest and log, for a single reader in the same process. It opens no port.

use std::path::Path;
use std::sync::Arc;

use cdc::schema::SchemaHistory;

use super::StartError;
use super::maintenance::LogMaintenance;
use crate::feed::{Cursors, LogUpdate, Publisher};
use crate::runtime::Receiver;
use crate::runtime::Worker;
use crate::snapshot::Snapshots;
use crate::source::{
    Ingest, LiveSettings, LogAppender, SchemaFollower, SourceProbe, SourceSettings,
};
use crate::store::{DataDir, Log, LogWriter};

/// Dropping it stops ingest.
pub(crate) struct EmbeddedRelay {
    pub log: Arc<Log>,
    pub schemas: SchemaHistory,
    // The parts stop in the order of these fields.
    pub snapshots: Snapshots,
    ingest: Worker,
    _maintenance: LogMaintenance,
    _data_dir: DataDir,
}

impl EmbeddedRelay {
    /// Also gives the queue for the reader's [`BatchCache`](crate::feed::BatchCache).
    pub(crate) fn start(
        source: &SourceSettings,
        directory: &Path,
    ) -> Result<(Self, Receiver<LogUpdate>), StartError> {
        let data_dir = DataDir::open(directory)?;
        let writer = LogWriter::open(&data_dir.source_directory(&source.name))?;
        let log = Arc::clone(writer.log());
        log.make_temporary();
        let schema = SchemaFollower::open(&log)?;
        let schemas = schema.journal().schemas().clone();
        let cursors = Arc::new(Cursors::open(Arc::clone(&log), &[])?);
        let settings = LiveSettings::new(source.for_temporary_log());
        let maintenance = LogMaintenance::start(
            settings.clone(),
            Arc::clone(&log),
            Arc::clone(schema.journal()),
            cursors,
            Arc::default(),
        )?;
        let publisher = Publisher::default();
        let updates = publisher.subscriber().subscribe();
        let snapshots = Snapshots::new(
            settings.clone(),
            Arc::clone(&log),
            Arc::clone(schema.journal()),
            publisher.subscriber(),
        );
        let ingest = Ingest {
            settings: settings.get(),
            probe: Arc::new(SourceProbe::new(settings.clone(), Arc::clone(&log))),
            sink_checkpoints: None,
            cluster_start: None,
            live_settings: settings,
            server_id: data_dir.identity().server_id,
            appender: LogAppender::new(writer, publisher, schema, maintenance.trigger()),
            pending_latest: Arc::default(),
        };
        let embedded = Self {
            log,
            schemas,
            snapshots,
            ingest: Worker::spawn_async("source", async move || {
                ingest.run().await;
                Ok(())
            })?,
            _maintenance: maintenance,
            _data_dir: data_dir,
        };
        Ok((embedded, updates))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.ingest.has_ended()
    }
}
