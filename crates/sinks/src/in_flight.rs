//! Flow control for one connection: when to end a batch, when to wait, and what is confirmed.
//! No I/O.

use std::collections::VecDeque;

use cdc::change::ResumeToken;
use cdc::memory::Reservation;

/// Small enough to stay in a core's cache.
const BATCH_LEN: usize = 512 << 10;
/// With [`BATCH_LEN`], this allows 16 MiB to be unconfirmed.
const FULL_BATCHES_MAX: usize = 32;
/// Light traffic makes many small batches.
const BATCHES_MAX: usize = 1024;

/// The batches that were sent but not confirmed, and the one that is being built.
///
/// Lengths are in the units that `Sink::take` returns.
pub(crate) struct InFlight {
    /// The end and the length of each unconfirmed batch, oldest first.
    batches: VecDeque<(ResumeToken, usize)>,
    /// The sum of their lengths.
    len: usize,
    /// The length at which a batch is full.
    batch_len: usize,
    /// The end of the last batch that was sent.
    sent: ResumeToken,
    /// Where the current batch would end. `None` inside a transaction that must not be split.
    end: Option<ResumeToken>,
    /// The length of the current batch.
    unsent_len: usize,
    memory: Reservation,
    /// The bytes of memory that one unit of length takes.
    memory_per_unit: usize,
}

/// Newly confirmed batches.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Confirmed {
    pub end: ResumeToken,
    pub len: usize,
}

impl InFlight {
    pub(crate) fn new(memory: Reservation, memory_per_unit: usize) -> Self {
        Self {
            batches: VecDeque::new(),
            len: 0,
            batch_len: BATCH_LEN,
            sent: ResumeToken::default(),
            end: None,
            unsent_len: 0,
            memory,
            memory_per_unit,
        }
    }

    /// Starts a new connection at `start`.
    ///
    /// With `slow_start`, the first batch has one change, and batches grow as they are confirmed.
    /// A target that keeps rejecting one change then does not get its neighbors at every retry.
    pub(crate) fn restart(&mut self, start: ResumeToken, slow_start: bool) {
        self.batches.clear();
        (self.len, self.unsent_len) = (0, 0);
        (self.sent, self.end) = (start, Some(start));
        self.batch_len = if slow_start { 1 } else { BATCH_LEN };
        self.release_memory();
    }

    /// Call it when the sink has dropped its unconfirmed batches.
    pub(crate) fn release_memory(&mut self) {
        self.memory.shrink(self.memory.bytes());
    }

    /// Adds `len` to the current batch, which could now end at `end`.
    #[inline]
    pub(crate) fn add(&mut self, len: usize, end: Option<ResumeToken>) {
        self.unsent_len += len;
        self.end = end;
    }

    #[inline]
    pub(crate) fn is_batch_full(&self) -> bool {
        self.unsent_len >= self.batch_len
    }

    /// Whether batches are still smaller than usual after a slow start.
    pub(crate) fn is_starting(&self) -> bool {
        self.batch_len < BATCH_LEN
    }

    /// Ends the current batch and returns its end, unless it may not end here or makes no progress.
    pub(crate) fn end_batch(&mut self) -> Option<ResumeToken> {
        let end = (self.end).filter(|end| *end != self.sent || self.unsent_len > 0)?;
        debug_assert!(end >= self.sent, "batches are sent in log order");
        let len = std::mem::take(&mut self.unsent_len);
        self.batches.push_back((end, len));
        self.len += len;
        self.sent = end;
        self.update_reservation();
        Some(end)
    }

    /// Confirms all but the latest `unconfirmed` batches.
    pub(crate) fn confirm(&mut self, unconfirmed: usize) -> Option<Confirmed> {
        let count = self.batches.len().saturating_sub(unconfirmed);
        let (end, len) =
            (self.batches.drain(..count)).reduce(|(_, sum), (end, len)| (end, sum + len))?;
        self.len -= len;
        self.batch_len = BATCH_LEN.min(self.batch_len + len / FULL_BATCHES_MAX);
        self.update_reservation();
        Some(Confirmed { end, len })
    }

    /// Returns whether another batch may be built, and reserves memory for it.
    ///
    /// One batch is allowed whatever the budget says. So a sink only ever waits for its own
    /// target, and a stalled sink cannot stop another.
    pub(crate) fn try_reserve_batch(&mut self) -> bool {
        self.update_reservation();
        self.is_empty()
            || (self.len < self.batch_len * FULL_BATCHES_MAX
                && self.batches.len() < BATCHES_MAX
                && self.memory.try_grow(self.batch_len * self.memory_per_unit))
    }

    /// Sets the reservation to what the unconfirmed batches take.
    fn update_reservation(&mut self) {
        let (held, needed) = (self.memory.bytes(), self.len * self.memory_per_unit);
        match held < needed {
            true => self.memory.grow(needed - held),
            false => self.memory.shrink(held - needed),
        }
    }

    pub(crate) fn has_unsent(&self) -> bool {
        self.unsent_len > 0
    }

    pub(crate) fn batch_count(&self) -> usize {
        self.batches.len()
    }

    /// Whether everything that was sent is confirmed.
    pub(crate) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use cdc::memory::{DEFAULT_LIMIT, MemoryBudget, MemoryUse};

    use super::*;

    fn token(event: u64) -> ResumeToken {
        ResumeToken {
            event,
            ..ResumeToken::default()
        }
    }

    fn budget() -> &'static MemoryBudget {
        Box::leak(MemoryBudget::new(DEFAULT_LIMIT).into())
    }

    /// Like a Kafka sink, it holds two copies of each message.
    fn connect(budget: &'static MemoryBudget, slow_start: bool) -> InFlight {
        let mut in_flight = InFlight::new(budget.reservation(MemoryUse::SinkBatches), 2);
        in_flight.restart(token(0), slow_start);
        in_flight
    }

    /// Sends changes of 1 KiB until there is no room, and returns how many.
    fn fill(in_flight: &mut InFlight) -> u64 {
        let first = in_flight.sent.event;
        let mut event = first;
        while in_flight.try_reserve_batch() {
            while !in_flight.is_batch_full() {
                event += 1;
                in_flight.add(1024, Some(token(event)));
            }
            in_flight.end_batch();
        }
        event - first
    }

    #[test]
    fn only_confirmed_batches_move_the_cursor() {
        let mut in_flight = connect(budget(), false);
        assert_eq!(in_flight.end_batch(), None);
        for (event, len) in [(1, 10), (2, 0), (3, 30)] {
            in_flight.add(len, Some(token(event)));
            assert_eq!(in_flight.end_batch(), Some(token(event)));
        }
        let mut confirm = |unconfirmed| in_flight.confirm(unconfirmed).map(|it| (it.end, it.len));
        assert_eq!(confirm(3), None);
        assert_eq!(confirm(1), Some((token(2), 10)));
        assert_eq!(confirm(0), Some((token(3), 30)));
        assert!(in_flight.is_empty());
    }

    #[test]
    fn a_batch_does_not_end_inside_a_transaction_that_must_not_be_split() {
        let mut in_flight = connect(budget(), false);
        in_flight.add(2 * BATCH_LEN, None);
        assert_eq!(in_flight.end_batch(), None);
        in_flight.add(0, Some(token(9)));
        assert_eq!(in_flight.end_batch(), Some(token(9)));
    }

    #[test]
    fn unconfirmed_data_is_bounded_and_grows_back_after_a_slow_start() {
        assert_eq!(fill(&mut connect(budget(), false)), 16 << 10);
        let mut in_flight = connect(budget(), true);
        let mut round = || {
            let count = fill(&mut in_flight);
            in_flight.confirm(0);
            count
        };
        let rounds: Vec<_> = (0..20).map(|_| round()).collect();
        assert_eq!((rounds[0], rounds[19]), (1, 16 << 10));
    }

    #[test]
    fn sinks_share_the_budget_and_stalled_ones_stop_no_other() {
        let budget = budget();
        let [mut first, mut second, mut third] = [(); 3].map(|()| connect(budget, false));
        assert_eq!([fill(&mut first), fill(&mut second)], [16 << 10; 2]);
        let held = first.memory.bytes() + second.memory.bytes();
        assert_eq!(held, budget.share(MemoryUse::SinkBatches));

        // The first two get no confirmations, and the third continues one batch at a time.
        for _ in 0..3 {
            assert_eq!(fill(&mut third), 512);
            third.confirm(0);
        }
        assert_eq!(third.memory.bytes(), 0);
        first.release_memory();
        assert_eq!(fill(&mut third), 16 << 10);
    }
}
