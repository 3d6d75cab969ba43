//! Thread pools for blocking work, which a task on any runtime can wait for.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam::channel::{self, Receiver, Sender};
use tokio::sync::{Semaphore, oneshot};

/// A task has one job at a time, so this is reached only with thousands of connections.
const JOBS_MAX: usize = 4096;

type Job = Box<dyn FnOnce() + Send>;

/// For reads and short computations.
pub(crate) static READS: BlockingPool = BlockingPool::new("disk", 4);

/// Runs `work`, which may block for a read or some computing, on a worker thread.
pub(crate) async fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    READS.run(work).await
}

/// Threads for one kind of blocking work. Work that can wait long has a pool of its own, so that it
/// does not delay reads.
pub(crate) struct BlockingPool {
    name: &'static str,
    threads_max: usize,
    /// Threads start when they are needed.
    threads: AtomicUsize,
    unfinished_jobs: AtomicUsize,
    /// Bounds the queue.
    permits: Semaphore,
    queue: OnceLock<(Sender<Job>, Receiver<Job>)>,
}

impl BlockingPool {
    pub(crate) const fn new(name: &'static str, threads_max: usize) -> Self {
        Self {
            name,
            threads_max,
            threads: AtomicUsize::new(0),
            unfinished_jobs: AtomicUsize::new(0),
            permits: Semaphore::const_new(JOBS_MAX),
            queue: OnceLock::new(),
        }
    }

    pub(crate) async fn run<T: Send + 'static>(
        &'static self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = self.permits.acquire().await;
        let (answer, answered) = oneshot::channel();
        self.submit(Box::new(move || {
            _ = answer.send(catch_unwind(AssertUnwindSafe(work)));
            drop(permit);
        }));
        let outcome = answered.await.expect("the pool runs every job");
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Runs `work` without waiting for it. If the queue is full, it drops `work` instead.
    pub(crate) fn try_spawn(&'static self, work: impl FnOnce() + Send + 'static) {
        if let Ok(permit) = self.permits.try_acquire() {
            self.submit(Box::new(move || {
                _ = catch_unwind(AssertUnwindSafe(work));
                drop(permit);
            }));
        }
    }

    fn submit(&'static self, job: Job) {
        let (jobs, queue) = self.queue.get_or_init(channel::unbounded);
        let busy = self.unfinished_jobs.fetch_add(1, Ordering::SeqCst);
        let one_more = |count| (count <= busy && count < self.threads_max).then_some(count + 1);
        if let Ok(number) =
            (self.threads).fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more)
        {
            let work = move || {
                for job in queue {
                    job();
                    self.unfinished_jobs.fetch_sub(1, Ordering::SeqCst);
                }
                Ok(())
            };
            super::spawn_thread(format!("{}-{number}", self.name), work)
                .expect("the system allows a few more threads");
        }
        _ = jobs.send(job);
    }
}

#[cfg(test)]
mod tests {
    use super::super::{block_on, spawn, yield_now};
    use super::*;

    #[test]
    fn a_pool_whose_threads_are_all_blocked_holds_up_no_other() {
        static SLOW: BlockingPool = BlockingPool::new("slow", 2);
        let (release, released) = channel::bounded::<()>(0);
        let answer = block_on(async {
            for _ in 0..8 {
                let released = released.clone();
                spawn(SLOW.run(move || _ = released.recv()));
            }
            yield_now().await;
            let answer = spawn_blocking(|| 6 * 7).await;
            (answer, SLOW.unfinished_jobs.load(Ordering::SeqCst))
        });
        assert_eq!(answer.unwrap(), (42, 8));
        assert_eq!(SLOW.threads.load(Ordering::SeqCst), 2);
        drop(release);
    }
}
