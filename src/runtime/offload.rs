//! Keeps a core responsive: blocking work goes to other threads, and long work takes turns.

use std::cell::RefCell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::OnceLock;

use crossbeam::channel::{self, Sender, TrySendError};

use super::{Postbox, Signal, mailbox};

const WORKERS: usize = 4;
/// A task has one job at a time, so this is reached only with thousands of connections.
const JOBS_MAX: usize = 4096;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
struct Bell {
    button: Postbox<()>,
    rung: Rc<Signal>,
}

thread_local! {
    static BELL: RefCell<Option<Bell>> = const { RefCell::new(None) };
}

pub(super) fn attach() -> io::Result<()> {
    let (button, bell) = mailbox(1)?;
    let mut bell = bell.open()?;
    bell.expect_ring();
    let rung = Rc::new(Signal::default());
    BELL.set(Some(Bell {
        button,
        rung: Rc::clone(&rung),
    }));
    super::spawn(async move {
        while bell.wait_for_ring().await {
            rung.notify();
        }
    });
    Ok(())
}

fn this_thread() -> Bell {
    BELL.with_borrow(Clone::clone)
        .expect("called from a task of runtime::block_on")
}

/// Lets the thread's other tasks, sockets and timers have a turn.
///
/// monoio polls for I/O only when no task is ready, so waking oneself would not do.
pub async fn yield_now() {
    let bell = this_thread();
    let turn = bell.rung.wait();
    bell.button.post_evicting(());
    turn.await;
}

/// Runs `work`, which may block, on a worker thread.
pub async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let bell = this_thread();
    let button = bell.button.clone();
    let (answer, answered) = channel::bounded(1);
    let mut job: Job = Box::new(move || {
        _ = answer.send(catch_unwind(AssertUnwindSafe(work)));
        button.post_evicting(());
    });
    while let Err(TrySendError::Full(refused)) = workers().try_send(job) {
        job = refused;
        super::sleep(std::time::Duration::from_millis(1)).await;
    }
    loop {
        match answered.try_recv() {
            Ok(outcome) => return outcome.unwrap_or_else(|panic| resume_unwind(panic)),
            Err(_) => bell.rung.wait().await,
        }
    }
}

fn workers() -> &'static Sender<Job> {
    static JOBS: OnceLock<Sender<Job>> = OnceLock::new();
    JOBS.get_or_init(|| {
        let (jobs, queue) = channel::bounded::<Job>(JOBS_MAX);
        for number in 0..WORKERS {
            let queue = queue.clone();
            std::thread::Builder::new()
                .name(format!("disk-{number}"))
                .spawn(move || queue.iter().for_each(|job| job()))
                .expect("the system allows a few more threads");
        }
        jobs
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use super::super::{block_on, sleep, spawn};
    use super::*;

    #[test]
    fn a_yielding_task_lets_timers_fire_and_a_panic_ends_only_its_task() {
        let answer = block_on(async {
            let fired = Rc::new(Cell::new(false));
            let flag = Rc::clone(&fired);
            spawn(async { offload(|| panic!("on purpose")).await });
            spawn(async move {
                sleep(Duration::from_millis(5)).await;
                flag.set(true);
            });
            while !fired.get() {
                yield_now().await;
            }
            offload(|| 6 * 7).await
        });
        assert_eq!(answer.unwrap(), 42);
    }
}
