//! The snapshot of `tail --snapshot`, whose queue is in the temporary directory.

use std::error::Error;
use std::sync::Arc;

use cdc::change::ResumeToken;
use cdc::snapshot::SnapshotReason;

use super::Job;
use crate::cli::progress::{self, Progress};
use crate::feed::SnapshotQueue;
use crate::relay::EmbeddedRelay;
use crate::runtime::Worker;
use crate::snapshot::{SnapshotConsumer, SnapshotJob};

pub(super) struct TailSnapshot {
    pub queue: Arc<SnapshotQueue>,
    _bar: Option<Worker>,
}

impl TailSnapshot {
    pub(super) fn start(relay: &EmbeddedRelay, job: &Job) -> Result<Self, Box<dyn Error>> {
        let directory = relay.log.directory().join("snapshot");
        let queue = Arc::new(SnapshotQueue::new(directory, Arc::clone(&relay.log)));
        queue.reset(Some(SnapshotReason::Initial))?;
        relay.snapshots.start(SnapshotJob {
            role: Default::default(),
            label: "of tail".into(),
            version: String::new(),
            queue: Arc::clone(&queue),
            filters: job.selection.filters.clone(),
            covered_rules: None,
            rules: Arc::clone(&job.selection.rules),
            consumer: match job.selection.needs.snapshot_events {
                true => SnapshotConsumer::Schemas,
                false => SnapshotConsumer::Rows,
            },
        })?;
        let shown = Arc::clone(&queue);
        let read = move || Progress::of_snapshot("copying", &shown.status()?);
        let _bar = job.shows_progress.then(|| progress::show(read)).flatten();
        Ok(Self { queue, _bar })
    }

    /// Where the stream starts.
    pub(super) async fn wait_for_start(&self) -> ResumeToken {
        self.queue
            .watch()
            .until(|| !self.queue.is_full_snapshot_pending())
            .await;
        self.queue.full_snapshot_start().unwrap_or_default()
    }

    /// Why it cannot continue. A relay would keep trying, but a command should end.
    pub(super) fn error(&self) -> Option<String> {
        Some(self.queue.status()?.error?.message)
    }
}
