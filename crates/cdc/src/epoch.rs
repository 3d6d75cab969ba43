//! The number of a leader's term, by which targets tell it from earlier leaders.

use std::fmt;

use serde::{Deserialize, Serialize};

/// 2020-01-01, so that an epoch fits 31 bits until 2088.
const ORIGIN_SECONDS: i64 = 1_577_836_800;
const COUNTER_BITS: u32 = 31;

/// It rises with each election of a subscription's leader.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(u32);

impl Epoch {
    /// The clock keeps epochs rising even if ZooKeeper's data is lost.
    pub fn next(self, now: jiff::Timestamp) -> Self {
        let by_clock = (now.as_second() - ORIGIN_SECONDS).clamp(0, i32::MAX.into());
        Self(self.0.saturating_add(1).max(by_clock as u32))
    }

    /// Where the leader's counters begin: versions, revisions and batch ids have the epoch in their
    /// high bits.
    pub fn first_count(self) -> u64 {
        u64::from(self.0) << COUNTER_BITS
    }

    pub fn of_count(count: u64) -> Self {
        Self((count >> COUNTER_BITS) as u32)
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rises_whatever_the_clock_says_and_exceeds_versions_in_milliseconds() {
        let now: jiff::Timestamp = "2027-01-01T00:00:00Z".parse().unwrap();
        let first = Epoch::default().next(now);
        let second = first.next(jiff::Timestamp::UNIX_EPOCH);
        assert!(first.first_count() > now.as_millisecond() as u64 * 1000);
        assert!(second.first_count() > first.first_count() + 2_000_000_000);
        assert_eq!(Epoch::of_count(second.first_count() + 7), second);
    }
}
