//! The batches that one core has in memory: the log's newest, and those last read from disk.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::batch::Batch;
use binlog::position::LogOffset;
use binlog::scan::TableNameCache;
use bytes::Bytes;
use cdc::memory::{MEMORY, MemoryUse, Reservation};
use crossbeam::queue::SegQueue;

use super::ScanPoint;
use super::direct::DirectReaders;
use crate::runtime::{self, BlockingPool, LocalNotify, PanicGuard, Receiver, Sender};
use crate::store::{Cached, LARGE_LEN_MIN, Log, LogFile, StoreError};

/// A core that falls this many batches behind reads the older ones from disk.
const QUEUE_LEN: usize = 64;
/// How often a core without readers drains its queue. In between, ingest does not have to wake it.
const IDLE_DRAIN_INTERVAL: Duration = Duration::from_millis(10);

/// After this long without a reader, a core gets no more batches, so that ingest can reuse their
/// memory. It then drains its queue only this often.
const IDLE_TIME_MAX: Duration = Duration::from_secs(2);

/// A reader that is more batches behind than this is catching up, and gives no latency samples.
const ARRIVALS_MAX: usize = 1024;

/// One thread, so that readers at the same large event share one copy of it.
static LARGE_READS: BlockingPool = BlockingPool::new("disk-large", 1);

/// Runs `read` on a disk thread. If it finds a damaged file, it runs again after the repair.
pub(crate) async fn read_log<T: Send + 'static>(
    log: &Arc<Log>,
    read: impl FnOnce(&Log) -> Result<T, StoreError> + Clone + Send + 'static,
) -> Result<T, StoreError> {
    read_log_on(&runtime::READS, log, read).await
}

async fn read_log_on<T: Send + 'static>(
    pool: &'static BlockingPool,
    log: &Arc<Log>,
    read: impl FnOnce(&Log) -> Result<T, StoreError> + Clone + Send + 'static,
) -> Result<T, StoreError> {
    let mut has_retried = false;
    loop {
        let (shared, read) = (Arc::clone(log), read.clone());
        match pool.run(move || read(&shared)).await {
            // A repair may have ended while this read was under way.
            Err(StoreError::DamagedLog { .. }) if !has_retried => has_retried = true,
            outcome => return outcome,
        }
        log.wait_for_repairs().await;
    }
}

/// What ingest tells the cores.
#[derive(Clone)]
pub(crate) struct LogUpdate {
    /// After the last whole transaction. `batch` lies in the same file, and may reach beyond it.
    head: LogOffset,
    batch: Option<CachedBatch>,
    /// Rises when the log's unfinished end is cut, which invalidates cached batches beyond the
    /// head.
    generation: u64,
    arrived: Instant,
}

/// Ingest's end of the queues to the batch caches. It never waits for a reader.
#[derive(Default)]
pub(crate) struct Publisher {
    queues: Vec<Sender<LogUpdate>>,
    subscriber: Subscriber,
    generation: u64,
}

/// Adds queues to a [`Publisher`] from another thread.
#[derive(Clone, Default)]
pub(crate) struct Subscriber {
    new_queues: Arc<SegQueue<Sender<LogUpdate>>>,
    direct_readers: Arc<DirectReaders>,
}

impl Subscriber {
    /// A new queue, for one [`BatchCache`].
    pub(crate) fn subscribe(&self) -> Receiver<LogUpdate> {
        let (sender, receiver) = runtime::channel(QUEUE_LEN);
        self.new_queues.push(sender);
        receiver
    }

    pub(crate) fn direct_readers(&self) -> &Arc<DirectReaders> {
        &self.direct_readers
    }
}

impl Publisher {
    pub(crate) fn subscriber(&self) -> Subscriber {
        self.subscriber.clone()
    }

    /// The log must have been written first: a queue that joins later finds `head` there.
    pub(crate) fn publish(&mut self, head: LogOffset, batch: Option<Batch>) {
        (self.queues).extend(std::iter::from_fn(|| self.subscriber.new_queues.pop()));
        self.queues.retain(|queue| !queue.is_closed());
        let batch = batch.filter(|batch| batch.bytes().len() < LARGE_LEN_MIN);
        let update = LogUpdate {
            head,
            batch: batch
                .map(|batch| CachedBatch::new(head.file, Arc::new(batch), MemoryUse::LiveBatches)),
            generation: self.generation,
            arrived: Instant::now(),
        };
        for queue in &self.queues {
            let batch = update.batch.as_ref().filter(|_| !queue.is_idle()).cloned();
            queue.send_evicting(LogUpdate { batch, ..update });
        }
        let batch = update.batch.as_ref().map(|it| &*it.batch);
        (self.subscriber.direct_readers).publish(head, batch, update.arrived);
    }

    pub(crate) fn invalidate_unfinished(&mut self) {
        self.generation += 1;
    }
}

/// A batch that counts towards the memory budget once, however many cores keep it.
#[derive(Clone)]
struct CachedBatch {
    file: u64,
    batch: Arc<Batch>,
    reservation: Arc<Reservation>,
}

impl CachedBatch {
    fn new(file: u64, batch: Arc<Batch>, purpose: MemoryUse) -> Self {
        let mut reservation = MEMORY.reservation(purpose);
        reservation.grow(batch.memory_size());
        Self {
            file,
            batch,
            reservation: Arc::new(reservation),
        }
    }

    #[inline]
    fn holds(&self, at: LogOffset) -> bool {
        self.file == at.file && (self.batch.start()..self.batch.end()).contains(&at.offset)
    }
}

/// Batches in the order of their arrival. The oldest are dropped once they take too much memory.
struct BatchQueue {
    batches: VecDeque<CachedBatch>,
    bytes: usize,
    purpose: MemoryUse,
    /// How many queues divide the memory for `purpose` among them.
    shares: usize,
}

impl BatchQueue {
    fn new(purpose: MemoryUse, shares: usize) -> RefCell<Self> {
        RefCell::new(Self {
            batches: VecDeque::new(),
            bytes: 0,
            purpose,
            shares,
        })
    }

    fn push(&mut self, cached: CachedBatch) {
        self.bytes += cached.reservation.bytes();
        let bytes_max = MEMORY.bound(self.purpose, 0) / self.shares;
        while self.bytes > bytes_max
            && let Some(oldest) = self.batches.pop_front()
        {
            self.bytes -= oldest.reservation.bytes();
        }
        self.batches.push_back(cached);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Demand {
    /// A reader has asked for the head since it last moved.
    Wanted,
    Unwanted,
    Sleeping,
}

pub(crate) struct BatchCache {
    log: Arc<Log>,
    updates: Receiver<LogUpdate>,
    generation: Cell<u64>,
    head: Cell<LogOffset>,
    demand: Cell<Demand>,
    /// When the latest batch arrived while there was a reader.
    last_wanted: Cell<Option<Instant>>,
    woken: LocalNotify,
    moved: LocalNotify,
    wake_count: Cell<u64>,
    /// Each recent head, with the time at which the events after it arrived.
    arrivals: RefCell<VecDeque<(LogOffset, Instant)>>,
    live: RefCell<BatchQueue>,
    reread: RefCell<BatchQueue>,
    /// Reads under way, so that readers at the same offset share one read.
    loading: RefCell<Vec<LogOffset>>,
    loaded: LocalNotify,
    known_tables: RefCell<TableNameCache>,
}

impl BatchCache {
    /// As [`BatchCache::new`], and spawns [`BatchCache::follow`] on this core.
    pub(crate) fn open(log: Arc<Log>, updates: Receiver<LogUpdate>, shares: usize) -> Rc<Self> {
        let cache = Self::new(log, updates, shares);
        let following = Rc::clone(&cache);
        runtime::spawn(async move {
            let _guard = PanicGuard;
            following.follow(runtime::sleep).await;
        });
        cache
    }

    /// One of `shares` caches that divide the memory for batches from disk.
    pub(crate) fn new(log: Arc<Log>, updates: Receiver<LogUpdate>, shares: usize) -> Rc<Self> {
        Rc::new(Self {
            head: Cell::new(log.end().map(|end| end.log_offset()).unwrap_or_default()),
            log,
            updates,
            generation: Cell::new(0),
            demand: Cell::new(Demand::Unwanted),
            last_wanted: Cell::new(None),
            woken: LocalNotify::default(),
            moved: LocalNotify::default(),
            wake_count: Cell::new(0),
            arrivals: RefCell::default(),
            live: BatchQueue::new(MemoryUse::LiveBatches, 1),
            reread: BatchQueue::new(MemoryUse::RereadBatches, shares.max(2)),
            loading: RefCell::default(),
            loaded: LocalNotify::default(),
            known_tables: RefCell::default(),
        })
    }

    /// Takes in updates until the publisher is gone. It must run on the readers' thread, whose
    /// runtime gives `sleep`.
    pub(crate) async fn follow(&self, sleep: impl AsyncFn(Duration)) {
        while let Some(first) = self.updates.recv().await {
            let was_wanted = self.demand.replace(Demand::Unwanted) == Demand::Wanted;
            if was_wanted {
                self.last_wanted.set(Some(first.arrived));
            }
            let is_idle = !self.had_readers_before(first.arrived);
            self.updates.set_idle(is_idle);
            self.apply(first);
            self.drain_queue();
            self.moved.notify();
            if !was_wanted {
                self.demand.set(Demand::Sleeping);
                let interval = if is_idle {
                    IDLE_TIME_MAX
                } else {
                    IDLE_DRAIN_INTERVAL
                };
                runtime::select(self.woken.wait(), sleep(interval)).await;
                if self.demand.get() == Demand::Sleeping {
                    self.demand.set(Demand::Unwanted);
                }
            }
        }
    }

    fn drain_queue(&self) {
        let queued = std::iter::from_fn(|| self.updates.try_recv());
        queued.take(QUEUE_LEN).for_each(|update| self.apply(update));
    }

    fn apply(&self, update: LogUpdate) {
        if self.generation.replace(update.generation) != update.generation {
            self.live.swap(&BatchQueue::new(MemoryUse::LiveBatches, 1));
        }
        // Updates from before this cache was created may hold an end that has been cut since.
        if update.head < self.head.get() {
            return;
        }
        let previous = self.head.replace(update.head);
        if previous < update.head {
            let mut arrivals = self.arrivals.borrow_mut();
            if arrivals.len() == ARRIVALS_MAX {
                arrivals.pop_front();
            }
            arrivals.push_back((previous, update.arrived));
        }
        let has_readers =
            self.demand.get() == Demand::Wanted || self.had_readers_before(update.arrived);
        if let Some(batch) = update.batch.filter(|_| has_readers) {
            self.live.borrow_mut().push(batch);
        }
    }

    fn had_readers_before(&self, time: Instant) -> bool {
        let is_recent = |wanted| time.saturating_duration_since(wanted) < IDLE_TIME_MAX;
        self.last_wanted.get().is_some_and(is_recent)
    }

    pub(crate) fn log(&self) -> &Arc<Log> {
        &self.log
    }

    /// After the last whole transaction that this core knows of.
    #[inline]
    pub(crate) fn head(&self) -> LogOffset {
        if self.demand.replace(Demand::Wanted) == Demand::Sleeping {
            self.wake_up();
        }
        self.head.get()
    }

    #[cold]
    fn wake_up(&self) {
        self.updates.set_idle(false);
        self.drain_queue();
        self.woken.notify();
        self.moved.notify();
    }

    /// How long ago the transaction at `position` arrived, unless that is too many batches ago.
    pub(crate) fn age_of(&self, position: LogOffset) -> Option<Duration> {
        let arrivals = self.arrivals.borrow();
        let is_earlier = |(from, _): &(LogOffset, _)| *from <= position;
        let (_, arrived) = match arrivals.back().filter(|last| is_earlier(last)) {
            Some(last) => last,
            None => &arrivals[arrivals.partition_point(is_earlier).checked_sub(1)?],
        };
        (position < self.head.get()).then(|| arrived.elapsed())
    }

    /// Completes when the head is beyond `position`, or at [`BatchCache::wake_readers`]. Cancel
    /// safe.
    pub(crate) async fn wait_beyond(&self, position: LogOffset) {
        let wake_count = self.wake_count.get();
        while self.head() <= position && self.wake_count.get() == wake_count {
            self.moved.wait().await;
        }
    }

    /// Ends at the next [`BatchCache::wake_readers`]. Cancel safe.
    pub(crate) async fn wait_for_wake(&self) {
        let wake_count = self.wake_count.get();
        while self.wake_count.get() == wake_count {
            self.moved.wait().await;
        }
    }

    /// Wakes every waiting reader, so that it notices a reload, a seek or a stop.
    pub(crate) fn wake_readers(&self) {
        self.wake_count.update(|count| count + 1);
        self.moved.notify();
    }

    /// Up to `len` bytes at `offset` of an event that a reader has yielded, and at least one.
    pub(crate) async fn bytes(
        &self,
        (file, opened): (&Arc<LogFile>, &Arc<std::fs::File>),
        offset: u64,
        len: usize,
    ) -> Result<Bytes, StoreError> {
        if let Some(batch) = self.find(file.at(offset)) {
            let rest = batch.bytes().slice((offset - batch.start()) as usize..);
            return Ok(rest.slice(..len.min(rest.len())));
        }
        let (file, opened) = (Arc::clone(file), Arc::clone(opened));
        runtime::spawn_blocking(move || file.read_exact(&opened, offset, len))
            .await
            .map(Bytes::from)
    }

    pub(super) fn find(&self, at: LogOffset) -> Option<Arc<Batch>> {
        self.find_live(at).or_else(|| {
            let reread = self.reread.borrow();
            let found = reread.batches.iter().rfind(|it| it.holds(at));
            found.map(|it| Arc::clone(&it.batch))
        })
    }

    pub(super) fn find_live(&self, at: LogOffset) -> Option<Arc<Batch>> {
        let (live, holds) = (self.live.borrow(), |it: &&CachedBatch| it.holds(at));
        let search = || {
            let is_earlier = |it: &CachedBatch| (it.file, it.batch.end()) <= (at.file, at.offset);
            live.batches
                .get(live.batches.partition_point(is_earlier))
                .filter(holds)
        };
        // A live reader wants the newest, and a search would touch cold memory.
        (live.batches.back().filter(holds))
            .or_else(search)
            .map(|it| Arc::clone(&it.batch))
    }

    /// Drops the batch from disk that holds `at`.
    pub(super) fn release(&self, at: LogOffset) {
        let reread = &mut *self.reread.borrow_mut();
        let index = reread.batches.iter().rposition(|it| it.holds(at));
        if let Some(released) = index.and_then(|it| reread.batches.remove(it)) {
            reread.bytes -= released.reservation.bytes();
        }
    }

    fn keep_reread(&self, file: u64, batch: &Arc<Batch>) {
        let cached = CachedBatch::new(file, Arc::clone(batch), MemoryUse::RereadBatches);
        self.reread.borrow_mut().push(cached);
    }

    fn read_cached(&self, file: &LogFile, scan_point: &ScanPoint, limit: u64) -> Option<Batch> {
        let mut scanner = file
            .scanner(scan_point.offset)
            .resuming(scan_point.open.clone());
        scanner.swap_table_names(&mut self.known_tables.borrow_mut());
        let batch = file.read_cached_batch(&mut scanner, limit);
        scanner.swap_table_names(&mut self.known_tables.borrow_mut());
        batch
    }

    fn save_index(&self, file: &LogFile, batch: &Batch) {
        let (indexes, at) = (&self.log.batch_indexes, file.at(batch.start()));
        let Some(index) = batch.save_index() else {
            return;
        };
        let mut memory = MEMORY.reservation(MemoryUse::BatchIndexes);
        while !memory.try_grow(index.memory_size()) {
            if !indexes.evict_before(at) {
                return;
            }
        }
        indexes.insert((at, batch.end()), Arc::new((index, memory)));
    }

    /// Reads the batch that holds `offset`, or else the one at `scan_point`, up to `limit`. `None` if
    /// another reader has just cached it. With `shares_index`, others need not scan it again.
    pub(super) async fn load(
        &self,
        (file, offset): (&Arc<LogFile>, u64),
        scan_point: &ScanPoint,
        (limit, shares_index): (u64, bool),
    ) -> Result<Option<Arc<Batch>>, StoreError> {
        let at = file.at(scan_point.offset);
        let cached = match self.log.batch_indexes.find(file.at(offset)) {
            Cached::Found(saved) => {
                let (index, _) = &*saved;
                (file.read_cached(index.range())).and_then(|bytes| index.restore(bytes))
            }
            Cached::MissingUntil(next) => {
                let batch = self.read_cached(file, scan_point, limit.min(next));
                if let Some(batch) = batch.as_ref().filter(|_| shares_index) {
                    self.save_index(file, batch);
                }
                batch
            }
        };
        if let Some(batch) = cached.map(Arc::new) {
            self.keep_reread(at.file, &batch);
            return Ok(Some(batch));
        }
        if self.loading.borrow().contains(&at) {
            self.loaded.wait().await;
            return Ok(None);
        }
        self.loading.borrow_mut().push(at);
        let _loading = PendingRead {
            batch_cache: self,
            at,
        };
        let (file, scan_point) = (Arc::clone(file), scan_point.clone());
        let (own, offset) = (Arc::clone(&file), scan_point.offset);
        let read =
            move || own.read_batch(&mut own.scanner(offset).resuming(scan_point.open), limit);
        let (own, read_small) = (Arc::clone(&file), read.clone());
        let unless_large = move |_: &Log| {
            (!own.has_large_event_at(offset))
                .then(read_small)
                .transpose()
        };
        let batch = Arc::new(match read_log(&self.log, unless_large).await? {
            Some(batch) => batch,
            None => {
                let read_large = move |_: &Log| {
                    file.wait_for_memory(offset);
                    read()
                };
                read_log_on(&LARGE_READS, &self.log, read_large).await?
            }
        });
        if batch.bytes().len() < LARGE_LEN_MIN {
            self.keep_reread(at.file, &batch);
        }
        Ok(Some(batch))
    }
}

/// Wakes the readers that wait for a read when it ends or is cancelled.
struct PendingRead<'a> {
    batch_cache: &'a BatchCache,
    at: LogOffset,
}

impl Drop for PendingRead<'_> {
    fn drop(&mut self) {
        self.batch_cache
            .loading
            .borrow_mut()
            .retain(|at| *at != self.at);
        self.batch_cache.loaded.notify();
    }
}
