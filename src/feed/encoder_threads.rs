//! The threads that all change streams of the process share to encode their backlogs.

use std::sync::{LazyLock, OnceLock};

use cdc::change::parallel::EncoderThreads;

use crate::runtime::BlockingPool;

/// One thread reads the log for a stream, and cannot feed more than these.
const PER_STREAM_MAX: usize = 4;

static THREAD_COUNT: OnceLock<usize> = OnceLock::new();
static POOL: LazyLock<BlockingPool> = LazyLock::new(|| BlockingPool::new("encode", helpers()));

/// How many threads may work for one consumer, including its own. The default is one for each core.
pub(crate) fn set_thread_count(count: usize) {
    _ = THREAD_COUNT.set(count);
}

fn helpers() -> usize {
    THREAD_COUNT.get_or_init(|| std::thread::available_parallelism().map_or(1, Into::into)) - 1
}

pub(crate) fn encoder_threads() -> EncoderThreads {
    EncoderThreads {
        count: helpers().min(PER_STREAM_MAX),
        spawn: |job| POOL.try_spawn(job),
    }
}
