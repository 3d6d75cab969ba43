//! The batches that one core has in memory: the log's newest, and those last read from disk.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::Anchor;
use crate::binlog::batch::Batch;
use crate::binlog::progress::LogOffset;
use crate::binlog::scan::KnownTables;
use crate::runtime::{self, Mailbox, Postbox, Signal};
use crate::store::{LARGE_LEN_MIN, Log, LogFile, StoreError};

/// A core that falls this many batches behind reads the older ones from disk.
const QUEUE_LEN: usize = 128;
/// The cores share these batches, so this is the cost of them all.
const LIVE_BYTES_MAX: usize = 16 << 20;
/// Divided among the cores.
const REREAD_BYTES_MAX: usize = 48 << 20;

/// How often a reader looks whether a damaged file has been fetched again.
const REPAIR_POLL: std::time::Duration = std::time::Duration::from_millis(100);

/// Runs `read` away from the core. If it finds a file damaged, it runs again after the repair.
pub async fn read_log<T: Send + 'static>(
    log: &Arc<Log>,
    read: impl FnOnce(&Log) -> Result<T, StoreError> + Clone + Send + 'static,
) -> Result<T, StoreError> {
    let mut has_retried = false;
    loop {
        let (shared, read) = (Arc::clone(log), read.clone());
        match runtime::offload(move || read(&shared)).await {
            // A repair may have ended while this read was under way.
            Err(StoreError::DamagedLog { .. }) if !has_retried => has_retried = true,
            outcome => return outcome,
        }
        while log.is_repairing() {
            runtime::sleep(REPAIR_POLL).await;
        }
    }
}

/// What ingest tells the cores.
#[derive(Clone)]
pub struct Update {
    /// After the last whole transaction. `batch` lies in the same file, and may reach beyond it.
    head: LogOffset,
    batch: Option<Arc<Batch>>,
    /// Rises when the log's unfinished end is cut, which makes batches beyond the head void.
    generation: u64,
}

/// Ingest's end of the queues to the cores. It never waits for one.
#[derive(Default)]
pub struct Publisher {
    cores: Vec<Postbox<Update>>,
    generation: u64,
}

impl Publisher {
    /// A new queue, for [`Window::open`] on one core.
    pub fn add_core(&mut self) -> io::Result<Mailbox<Update>> {
        let (postbox, mailbox) = runtime::mailbox(QUEUE_LEN)?;
        self.cores.push(postbox);
        Ok(mailbox)
    }

    pub fn publish(&self, head: LogOffset, batch: Option<Batch>) {
        let batch = batch.filter(|batch| batch.bytes().len() < LARGE_LEN_MIN);
        let update = Update {
            head,
            batch: batch.map(Arc::new),
            generation: self.generation,
        };
        self.cores
            .iter()
            .for_each(|core| core.post_evicting(update.clone()));
    }

    pub fn void_unfinished(&mut self) {
        self.generation += 1;
    }
}

/// Batches in the order of their arrival. The oldest go once they weigh too much.
struct Shelf {
    batches: VecDeque<(u64, Arc<Batch>)>,
    weight: usize,
    weight_max: usize,
}

impl Shelf {
    fn new(weight_max: usize) -> RefCell<Self> {
        RefCell::new(Self {
            batches: VecDeque::new(),
            weight: 0,
            weight_max,
        })
    }

    fn push(&mut self, file: u64, batch: Arc<Batch>) {
        self.weight += batch.weight();
        while self.weight > self.weight_max
            && let Some((_, oldest)) = self.batches.pop_front()
        {
            self.weight -= oldest.weight();
        }
        self.batches.push_back((file, batch));
    }
}

pub struct Window {
    log: Arc<Log>,
    head: Cell<LogOffset>,
    moved: Signal,
    live: RefCell<Shelf>,
    reread: RefCell<Shelf>,
    /// Reads under way, so that feeds at one place wait for the same one.
    loading: RefCell<Vec<LogOffset>>,
    loaded: Signal,
    known_tables: RefCell<KnownTables>,
}

impl Window {
    /// Starts following `updates` on this core, one of `cores`.
    pub fn open(log: Arc<Log>, updates: Mailbox<Update>, cores: usize) -> io::Result<Rc<Self>> {
        let mut updates = updates.open()?;
        let window = Rc::new(Self {
            head: Cell::new(log.end().map(|end| end.log_offset()).unwrap_or_default()),
            log,
            moved: Signal::default(),
            live: Shelf::new(LIVE_BYTES_MAX),
            reread: Shelf::new(REREAD_BYTES_MAX / cores.max(2)),
            loading: RefCell::default(),
            loaded: Signal::default(),
            known_tables: RefCell::default(),
        });
        let this = Rc::clone(&window);
        runtime::spawn(async move {
            let mut generation = 0;
            while let Some(first) = updates.receive().await {
                let rest = std::iter::from_fn(|| updates.try_receive());
                for update in std::iter::once(first).chain(rest).take(QUEUE_LEN) {
                    if std::mem::replace(&mut generation, update.generation) != generation {
                        this.live.swap(&Shelf::new(LIVE_BYTES_MAX));
                    }
                    this.take_in(update);
                }
                this.moved.notify();
            }
        });
        Ok(window)
    }

    fn take_in(&self, update: Update) {
        // Updates from before the window opened may hold an end that has been cut since.
        if update.head < self.head.get() {
            return;
        }
        self.head.set(update.head);
        if let Some(batch) = update.batch {
            self.live.borrow_mut().push(update.head.file, batch);
        }
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    /// After the last whole transaction that this core has heard of.
    pub fn head(&self) -> LogOffset {
        self.head.get()
    }

    /// Safe to drop.
    pub async fn wait_beyond(&self, position: LogOffset) {
        while self.head() <= position {
            self.moved.wait().await;
        }
    }

    /// Up to `len` bytes at `offset` of an event that a feed has yielded, and at least one.
    pub async fn bytes(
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
        runtime::offload(move || file.read_exact(&opened, offset, len))
            .await
            .map(Bytes::from)
    }

    pub(super) fn find(&self, at: LogOffset) -> Option<Arc<Batch>> {
        let holds = |(file, batch): &&(u64, Arc<Batch>)| {
            *file == at.file && (batch.start()..batch.end()).contains(&at.offset)
        };
        let (live, reread) = (self.live.borrow(), self.reread.borrow());
        let index = (live.batches)
            .partition_point(|(file, batch)| (*file, batch.end()) <= (at.file, at.offset));
        let found = live.batches.get(index).filter(holds);
        found
            .or_else(|| reread.batches.iter().rfind(holds))
            .map(|(_, batch)| Arc::clone(batch))
    }

    fn read_cached(&self, file: &LogFile, anchor: &Anchor, limit: u64) -> Option<Batch> {
        let mut scanner = file.scanner(anchor.offset).inside(anchor.open.clone());
        scanner.swap_known_tables(&mut self.known_tables.borrow_mut());
        let batch = file.read_cached_batch(&mut scanner, limit);
        scanner.swap_known_tables(&mut self.known_tables.borrow_mut());
        batch
    }

    /// Reads the batch at `anchor`; `None` if another feed just did, so that it is there to find.
    pub(super) async fn load(
        &self,
        file: &Arc<LogFile>,
        anchor: &Anchor,
        limit: u64,
    ) -> Result<Option<Arc<Batch>>, StoreError> {
        let at = file.at(anchor.offset);
        if let Some(batch) = self.read_cached(file, anchor, limit).map(Arc::new) {
            self.reread.borrow_mut().push(at.file, Arc::clone(&batch));
            return Ok(Some(batch));
        }
        if self.loading.borrow().contains(&at) {
            self.loaded.wait().await;
            return Ok(None);
        }
        self.loading.borrow_mut().push(at);
        let _loading = Loading { window: self, at };
        let (file, anchor) = (Arc::clone(file), anchor.clone());
        let read = move |_: &Log| {
            file.read_batch(&mut file.scanner(anchor.offset).inside(anchor.open), limit)
        };
        let batch = Arc::new(read_log(&self.log, read).await?);
        if batch.bytes().len() < LARGE_LEN_MIN {
            self.reread.borrow_mut().push(at.file, Arc::clone(&batch));
        }
        Ok(Some(batch))
    }
}

/// Ends a read for those who wait on it, also when its own feed is dropped.
struct Loading<'a> {
    window: &'a Window,
    at: LogOffset,
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        self.window.loading.borrow_mut().retain(|at| *at != self.at);
        self.window.loaded.notify();
    }
}
