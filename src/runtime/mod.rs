//! The async runtime: a thin layer over monoio and io_uring, which no other module names.

mod blocking;
mod channel;
mod notify;
mod socket;
mod task;
mod thread;
pub(crate) mod tls;
mod watch;

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

pub(crate) use blocking::{BlockingPool, READS, spawn_blocking};
pub(crate) use channel::{Receiver, Sender, channel};
pub(crate) use notify::LocalNotify;
pub(crate) use socket::{LentSocket, Socket};
pub(crate) use task::{spawn, yield_now};
pub(crate) use thread::{PanicGuard, Worker, dead_threads, spawn_thread};
pub(crate) use watch::Watch;

/// Runs `future` on a new runtime on this thread, with io_uring if the kernel allows it.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> io::Result<T> {
    let builder = || monoio::RuntimeBuilder::<monoio::FusionDriver>::new().enable_timer();
    let mut runtime = builder().build().or_else(|error| {
        // The probe's tiny ring may fit a locked-memory limit that a real one does not.
        tracing::warn!("this thread uses the epoll driver, since io_uring failed: {error}");
        monoio::RuntimeBuilder::<monoio::LegacyDriver>::new()
            .enable_timer()
            .build()
            .map(Into::into)
    })?;
    runtime.block_on(task::run_main(pin!(future)))
}

pub(crate) async fn sleep(duration: Duration) {
    monoio::time::sleep(duration).await;
}

/// `None` if `future` takes too long. A socket that it was reading or writing has then lost an
/// unknown number of bytes, and must be dropped.
pub(crate) async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    monoio::time::timeout(limit, future).await.ok()
}

/// Runs both futures, and returns the result of the one that finishes first. The other is dropped,
/// as by [`timeout`].
pub(crate) async fn select<T>(
    first: impl Future<Output = T>,
    second: impl Future<Output = T>,
) -> T {
    let (mut first, mut second) = (pin!(first), pin!(second));
    poll_fn(|context| match first.as_mut().poll(context) {
        Poll::Pending => second.as_mut().poll(context),
        ready => ready,
    })
    .await
}

/// Why runtimes fall back to epoll here, or `None` if they use io_uring.
pub(crate) fn io_uring_refusal() -> Option<String> {
    if monoio::utils::detect_uring() {
        return None;
    }
    // monoio discards the reason, so ask the kernel again.
    Some(match io_uring::IoUring::new(2) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => format!(
            "io_uring was refused: {error}; a seccomp profile, such as Docker's default, or \
             kernel.io_uring_disabled forbids it"
        ),
        Err(error) => format!("io_uring is not available: {error}"),
        Ok(_) if std::env::var_os("MONOIO_FORCE_LEGACY_DRIVER").is_some() => {
            "MONOIO_FORCE_LEGACY_DRIVER is set".into()
        }
        Ok(_) => "this kernel's io_uring lacks operations that are needed".into(),
    })
}
