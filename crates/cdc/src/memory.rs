//! The one memory budget of the process, for the caches and buffers of all readers and sinks.
//!
//! Nothing ever waits for it. A cache that is over its share drops entries, and a buffer that gets
//! no reservation stays small. Each [`MemoryUse`] may take a fixed share of the limit while the
//! budget has room, and a quarter of that share even when it has none, so that no use starves
//! another.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The default of `memory` in `[limits]`.
pub const DEFAULT_LIMIT: usize = 192 << 20;

/// The budget of this process.
pub static MEMORY: MemoryBudget = MemoryBudget::new(DEFAULT_LIMIT);

/// What memory is reserved for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemoryUse {
    /// What filters, decoders and encoders remember about tables.
    TableCaches,
    /// The newest batches of the logs.
    LiveBatches,
    /// Batches that were read from disk.
    RereadBatches,
    /// Output buffers of replicas.
    SendBuffers,
    /// Packets that replicas share while they catch up.
    SharedPackets,
    /// Batches that are being built for Canal clients, or sent to them.
    CanalBatches,
    /// Encoded entries that Canal clients share.
    SharedEntries,
    /// Transactions that other threads encode ahead of their consumer.
    Segments,
    /// The indexes of batches, for the readers that will read them again.
    BatchIndexes,
    /// What sinks have sent and their targets have not confirmed.
    SinkBatches,
}

impl MemoryUse {
    const COUNT: usize = Self::SinkBatches as usize + 1;

    /// The shares add up to more than the whole, since few relays need all of them at once.
    fn twelfths(self) -> usize {
        match self {
            Self::LiveBatches | Self::SharedPackets | Self::SharedEntries => 1,
            Self::RereadBatches | Self::SendBuffers | Self::Segments | Self::BatchIndexes => 2,
            Self::TableCaches | Self::CanalBatches => 3,
            Self::SinkBatches => 4,
        }
    }
}

/// Counts reserved bytes. Threads that reserve at the same moment may each pass a bound once.
#[derive(Debug)]
pub struct MemoryBudget {
    limit: AtomicUsize,
    used: AtomicUsize,
    by_use: [Usage; MemoryUse::COUNT],
}

#[derive(Debug)]
struct Usage {
    bytes: AtomicUsize,
    /// The reservations that are not empty.
    holders: AtomicUsize,
}

impl MemoryBudget {
    pub const fn new(limit: usize) -> Self {
        Self {
            limit: AtomicUsize::new(limit),
            used: AtomicUsize::new(0),
            by_use: [const {
                Usage {
                    bytes: AtomicUsize::new(0),
                    holders: AtomicUsize::new(0),
                }
            }; MemoryUse::COUNT],
        }
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    /// The most that `purpose` may take while the budget has room.
    pub fn share(&self, purpose: MemoryUse) -> usize {
        self.limit.load(Relaxed) / 12 * purpose.twelfths()
    }

    /// An empty reservation.
    pub fn reservation(&'static self, purpose: MemoryUse) -> Reservation {
        Reservation {
            budget: self,
            purpose,
            bytes: 0,
        }
    }

    /// The most that `purpose` may take if `more` bytes are added.
    #[inline]
    pub fn bound(&self, purpose: MemoryUse, more: usize) -> usize {
        match self.used.load(Relaxed) + more > self.limit.load(Relaxed) {
            true => self.share(purpose) / 4,
            false => self.share(purpose),
        }
    }
}

/// Bytes of a [`MemoryBudget`], until it is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: &'static MemoryBudget,
    purpose: MemoryUse,
    bytes: usize,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Moves all its bytes to a new reservation.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, self.budget.reservation(self.purpose))
    }

    /// How many more bytes the budget has room for now.
    pub fn available(&self) -> usize {
        let (budget, taken) = (self.budget, self.usage().bytes.load(Relaxed));
        let (share, limit) = (budget.share(self.purpose), budget.limit.load(Relaxed));
        let unused = limit.saturating_sub(budget.used.load(Relaxed));
        (share.saturating_sub(taken).min(unused)).max((share / 4).saturating_sub(taken))
    }

    /// False, with nothing added, if the budget has no room.
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let fits =
            self.usage().bytes.load(Relaxed) + bytes <= self.budget.bound(self.purpose, bytes);
        if fits {
            self.grow(bytes);
        }
        fits
    }

    /// For memory that is in use already. The holder then asks [`Reservation::is_over_budget`].
    pub fn grow(&mut self, bytes: usize) {
        if self.bytes == 0 && bytes > 0 {
            self.usage().holders.fetch_add(1, Relaxed);
        }
        self.bytes += bytes;
        self.usage().bytes.fetch_add(bytes, Relaxed);
        self.budget.used.fetch_add(bytes, Relaxed);
    }

    pub fn shrink(&mut self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        self.bytes -= bytes;
        if self.bytes == 0 {
            self.usage().holders.fetch_sub(1, Relaxed);
        }
        self.usage().bytes.fetch_sub(bytes, Relaxed);
        self.budget.used.fetch_sub(bytes, Relaxed);
    }

    /// Whether the holder must give memory back: its use is over the bound, and it has more than an
    /// equal part of that.
    #[inline]
    pub(crate) fn is_over_budget(&self) -> bool {
        let (usage, bound) = (self.usage(), self.budget.bound(self.purpose, 0));
        usage.bytes.load(Relaxed) > bound
            && self.bytes.saturating_mul(usage.holders.load(Relaxed)) > bound
    }

    fn usage(&self) -> &'static Usage {
        &self.budget.by_use[self.purpose as usize]
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::MemoryUse::*;
    use super::*;

    #[test]
    fn only_the_larger_holders_must_give_back_and_only_over_the_share() {
        static BUDGET: MemoryBudget = MemoryBudget::new(1200);
        let [mut large, mut small] = [(); 2].map(|()| BUDGET.reservation(LiveBatches));
        large.grow(90);
        small.grow(10);
        assert!(!large.is_over_budget());
        small.grow(10);
        assert!(large.is_over_budget() && !small.is_over_budget());
        drop(large);
        small.grow(80);
        assert!(!small.is_over_budget());
        small.grow(1);
        assert!(small.is_over_budget());
    }

    #[test]
    fn a_full_budget_leaves_each_use_a_quarter_of_its_share() {
        static BUDGET: MemoryBudget = MemoryBudget::new(1200);
        let mut held = [SinkBatches, TableCaches, CanalBatches, SendBuffers].map(|purpose| {
            let mut reservation = BUDGET.reservation(purpose);
            assert!(reservation.try_grow(BUDGET.share(purpose)));
            assert!(!reservation.try_grow(1));
            reservation
        });
        let mut late = BUDGET.reservation(RereadBatches);
        assert_eq!(late.available(), 50);
        assert!(late.try_grow(50) && !late.try_grow(1));
        assert!(held[1].is_over_budget());
        held[1].shrink(300);
        assert_eq!(late.available(), 150);
        assert!(late.try_grow(150));
    }
}
