//! Filters large compressed transactions off the cores, once for all clients that wait for one.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use binlog::batch::{Batch, BatchEntry};
use binlog::compressed;
use cdc::filter::Matcher;
use cdc::filter::rewrite::{
    ColumnFilter, FilteredPayload, RewriteError, RewriteOptions, SubscriptionFilter, repack,
};

use super::session::PayloadRequest;
use crate::runtime::{self, BlockingPool, Watch};
use crate::server::spill::{SpillFile, SpillSpace};
use crate::store::{LARGE_LEN_MIN, lock};

/// A running job holds its result and zstd's tables, so the number of threads bounds the memory.
/// Small jobs have their own threads, so that they never wait for a large one.
static SMALL_JOBS: BlockingPool = BlockingPool::new("repack", 2);
static LARGE_JOBS: BlockingPool = BlockingPool::new("repack-large", 1);

/// A result of at least this length goes to a file, so that a stalled client does not hold it.
const SPILL_LEN_MIN: usize = 128 << 10;

static JOBS: Mutex<Vec<Weak<RepackJob>>> = Mutex::new(Vec::new());

/// A filtered payload, in memory or in a file.
#[derive(Clone)]
pub(super) struct RepackOutput {
    pub payload: FilteredPayload,
    /// Holds the rebuilt event, if `payload` does not.
    pub spill: Option<Arc<SpillFile>>,
}

/// The filtering of one payload, shared by the clients that make the same request.
pub(super) struct RepackJob {
    request: PayloadRequest,
    event: (Arc<Batch>, BatchEntry),
    spill_directory: PathBuf,
    result: OnceLock<Result<RepackOutput, RewriteError>>,
    finished: Watch,
}

impl RepackJob {
    /// Returns another client's job for the same request, or else a new one.
    pub(super) fn join(
        request: PayloadRequest,
        event: (Arc<Batch>, BatchEntry),
        spill_directory: PathBuf,
    ) -> Arc<Self> {
        let key = |it: &PayloadRequest| (Arc::as_ptr(&it.filter), it.at, it.index, it.annotations);
        let mut jobs = lock(&JOBS);
        jobs.retain(|job| job.strong_count() > 0);
        let same =
            (jobs.iter().filter_map(Weak::upgrade)).find(|it| key(&it.request) == key(&request));
        same.unwrap_or_else(|| {
            let job = Arc::new(Self {
                request,
                event,
                spill_directory,
                result: OnceLock::new(),
                finished: Watch::default(),
            });
            jobs.push(Arc::downgrade(&job));
            job
        })
    }

    /// Cancel safe. A job that nobody waits for any more is not started.
    pub(super) async fn result(self: &Arc<Self>) -> Result<RepackOutput, RewriteError> {
        let (batch, entry) = &self.event;
        let pool = match compressed::uncompressed_size(batch.event(entry)) {
            Some(len) if len < LARGE_LEN_MIN as u64 => &SMALL_JOBS,
            _ => &LARGE_JOBS,
        };
        let job = Arc::downgrade(self);
        let work = move || {
            if let Some(job) = job.upgrade() {
                job.result.get_or_init(|| job.run());
                job.finished.notify();
            }
        };
        // Each client queues the work, and the first to reach a thread does it for all.
        let finished = self.finished.until(|| self.result.get().is_some());
        runtime::select(finished, pool.run(work)).await;
        self.result.get().expect("the job has run").clone()
    }

    fn run(&self) -> Result<RepackOutput, RewriteError> {
        let (request, (batch, entry)) = (&self.request, &self.event);
        let mut columns = request
            .columns
            .clone()
            .map(|it| ColumnFilter::new(it, None));
        columns.iter_mut().for_each(|it| it.at = request.at);
        let mut filter = SubscriptionFilter {
            columns: columns.as_mut(),
            matcher: &mut Matcher::new(Arc::clone(&request.filter)),
            subscription: request.index,
        };
        let options = RewriteOptions {
            pads_for: None,
            annotations: request.annotations,
        };
        let mut payload = repack(batch, entry, &mut filter, options)?;
        let large = payload.event().filter(|it| it.len() >= SPILL_LEN_MIN);
        let spill = large.and_then(|event| {
            SpillSpace::reserve_blocking(event.len())?.write(&self.spill_directory, &[event])
        });
        if spill.is_some() {
            payload.leave_event_to_driver();
        }
        Ok(RepackOutput { payload, spill })
    }
}
