//! A bounded lock-free queue from one thread to one task. A full queue drops its oldest item.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use atomic_waker::AtomicWaker;
use crossbeam::queue::ArrayQueue;

struct Shared<T> {
    queue: ArrayQueue<T>,
    /// Set only while the receiver waits, so that a busy one costs the sender no system call.
    waker: AtomicWaker,
    is_closed: AtomicBool,
    is_idle: AtomicBool,
}

/// The sending end of a [`channel`]. It never waits.
pub(crate) struct Sender<T>(Arc<Shared<T>>);

/// The receiving end of a [`channel`], for any runtime.
pub(crate) struct Receiver<T>(Arc<Shared<T>>);

pub(crate) fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let shared = Arc::new(Shared {
        queue: ArrayQueue::new(capacity),
        waker: AtomicWaker::new(),
        is_closed: AtomicBool::new(false),
        is_idle: AtomicBool::new(false),
    });
    (Sender(Arc::clone(&shared)), Receiver(shared))
}

impl<T> Sender<T> {
    pub(crate) fn send_evicting(&self, item: T) {
        self.0.queue.force_push(item);
        self.0.waker.wake();
    }

    /// As the receiver has last said.
    pub(crate) fn is_idle(&self) -> bool {
        self.0.is_idle.load(Ordering::Relaxed)
    }

    /// Whether the receiver has been dropped.
    pub(crate) fn is_closed(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Ordering::Release);
        self.0.waker.wake();
    }
}

impl<T> Receiver<T> {
    /// Tells the sender that items may stay in the queue for long, so should be small.
    pub(crate) fn set_idle(&self, is_idle: bool) {
        self.0.is_idle.store(is_idle, Ordering::Relaxed);
    }

    pub(crate) fn try_recv(&self) -> Option<T> {
        self.0.queue.pop()
    }

    /// The next item, or `None` once the sender is gone. Only one task may wait. Cancel safe.
    pub(crate) async fn recv(&self) -> Option<T> {
        poll_fn(|context| {
            if let Some(item) = self.try_recv() {
                return Poll::Ready(Some(item));
            }
            self.0.waker.register(context.waker());
            let is_closed = self.0.is_closed.load(Ordering::Acquire);
            match self.try_recv() {
                None if !is_closed => Poll::Pending,
                item => Poll::Ready(item),
            }
        })
        .await
    }
}
