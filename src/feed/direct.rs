//! Lets ingest send a small batch to a waiting reader itself, which saves waking that reader's core.

use std::any::Any;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use binlog::batch::Batch;
use binlog::position::LogOffset;
use tokio::sync::oneshot;

use crate::store::lock;

/// Each delays ingest by one system call. The cores serve any further readers.
const READERS_MAX: usize = 2;
/// A larger batch is worth a wake-up.
const BATCH_LEN_MAX: usize = 32 << 10;

/// The part of a reader that ingest's thread can run. It must never block.
pub(crate) trait DirectReader: Any + Send {
    /// Sends whole transactions that follow the last ones, and end at `end`. Returns false if the
    /// reader's own task must continue, whether it has sent them or not.
    fn send(&mut self, batch: &Batch, end: LogOffset, arrived: Instant) -> bool;
}

/// The readers that ingest serves. Only ingest takes the lock for each batch.
#[derive(Default)]
pub(crate) struct DirectReaders(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    /// After the last whole transaction that was published.
    head: LogOffset,
    readers: [Option<Slot>; READERS_MAX],
}

struct Slot {
    reader: Box<dyn DirectReader>,
    /// Dropped when ingest stops serving the reader.
    active: Option<oneshot::Sender<()>>,
}

/// A reader's slot, until it is dropped.
pub(crate) struct DirectHandle {
    readers: Arc<DirectReaders>,
    /// `None` once the reader is taken back.
    index: Option<usize>,
    stopped: oneshot::Receiver<()>,
}

impl DirectReaders {
    /// Hands over a reader that is at `position`, if that is the log's end and a slot is free.
    pub(crate) fn try_add(
        self: &Arc<Self>,
        position: LogOffset,
        reader: impl FnOnce() -> Option<Box<dyn DirectReader>>,
    ) -> Option<DirectHandle> {
        let mut slots = self.0.try_lock().ok().filter(|it| it.head == position)?;
        let index = slots.readers.iter().position(Option::is_none)?;
        let (active, stopped) = oneshot::channel();
        slots.readers[index] = Some(Slot {
            reader: reader()?,
            active: Some(active),
        });
        Some(DirectHandle {
            readers: Arc::clone(self),
            index: Some(index),
            stopped,
        })
    }

    pub(super) fn publish(&self, head: LogOffset, batch: Option<&Batch>, arrived: Instant) {
        let mut slots = lock(&self.0);
        let previous = std::mem::replace(&mut slots.head, head);
        let batch = batch.filter(|it| {
            (previous.file, previous.offset, it.end()) == (head.file, it.start(), head.offset)
                && it.bytes().len() <= BATCH_LEN_MAX
        });
        for Slot { reader, active } in slots.readers.iter_mut().flatten() {
            active.take_if(|_| {
                head != previous && !batch.is_some_and(|it| reader.send(it, head, arrived))
            });
        }
    }
}

impl DirectHandle {
    /// Completes when ingest has stopped serving the reader. Call it once.
    pub(crate) async fn stopped(&mut self) {
        _ = (&mut self.stopped).await;
    }

    /// `R` is the reader's type.
    pub(crate) fn take_back<R: DirectReader>(mut self) -> Box<R> {
        let reader = self
            .remove()
            .and_then(|it| (it.reader as Box<dyn Any>).downcast().ok());
        reader.expect("the slot keeps the reader that it was given")
    }

    fn remove(&mut self) -> Option<Slot> {
        let index = self.index.take()?;
        lock(&self.readers.0).readers[index].take()
    }
}

impl Drop for DirectHandle {
    fn drop(&mut self) {
        self.remove();
    }
}
