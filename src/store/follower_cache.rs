//! What a reader that is catching up has made of the log, kept for the readers behind it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use binlog::position::LogOffset;

use super::lock;

/// Values for disjoint ranges of a log. Each is dropped once every reader has passed it.
pub(crate) struct FollowerCache<T>(Mutex<CacheState<T>>);

struct CacheState<T> {
    /// The position and the id of each reader.
    readers: BTreeSet<(LogOffset, u64)>,
    last_id: u64,
    /// By the start of their range, with the offset of its end.
    values: BTreeMap<LogOffset, (u64, Arc<T>)>,
}

/// One reader's position in a [`FollowerCache`], until it is dropped.
pub(crate) struct Follower<T> {
    cache: Arc<FollowerCache<T>>,
    key: (LogOffset, u64),
}

/// What a [`FollowerCache`] has at a position.
pub(crate) enum Cached<T> {
    /// A value whose range holds the position.
    Found(Arc<T>),
    /// Nothing, up to this offset of the same file.
    MissingUntil(u64),
}

impl<T> Default for FollowerCache<T> {
    fn default() -> Self {
        Self(Mutex::new(CacheState {
            readers: BTreeSet::new(),
            last_id: 0,
            values: BTreeMap::new(),
        }))
    }
}

impl<T> FollowerCache<T> {
    pub(crate) fn follow(self: &Arc<Self>, at: LogOffset) -> Follower<T> {
        let mut state = lock(&self.0);
        state.last_id += 1;
        let key = (at, state.last_id);
        state.readers.insert(key);
        let cache = Arc::clone(self);
        Follower { cache, key }
    }

    pub(crate) fn find(&self, at: LogOffset) -> Cached<T> {
        lock(&self.0).find(at)
    }

    /// Keeps `value`, unless another one overlaps its range.
    pub(crate) fn insert(&self, (start, end): (LogOffset, u64), value: Arc<T>) {
        let mut state = lock(&self.0);
        if matches!(state.find(start), Cached::MissingUntil(next) if next >= end) {
            state.values.insert(start, (end, value));
            state.drop_passed();
        }
    }

    pub(crate) fn remove(&self, start: LogOffset) {
        lock(&self.0).values.remove(&start);
    }

    /// Drops the first value, which the fewest readers still need, if it starts before `at`.
    pub(crate) fn evict_before(&self, at: LogOffset) -> bool {
        let mut state = lock(&self.0);
        let first = state.values.first_entry().filter(|it| *it.key() < at);
        first.map(|it| it.remove()).is_some()
    }
}

impl<T> CacheState<T> {
    fn find(&self, at: LogOffset) -> Cached<T> {
        if let Some((start, (end, value))) = self.values.range(..=at).next_back()
            && start.file == at.file
            && *end > at.offset
        {
            return Cached::Found(Arc::clone(value));
        }
        let next = self.values.range(at..).next().map(|(start, _)| start);
        Cached::MissingUntil(
            next.filter(|it| it.file == at.file)
                .map_or(u64::MAX, |it| it.offset),
        )
    }

    fn drop_passed(&mut self) {
        let last = self.readers.first().map(|(at, _)| *at);
        while let Some(first) = self.values.first_entry() {
            let (offset, _) = *first.get();
            if last.is_some_and(|last| {
                last < LogOffset {
                    offset,
                    ..*first.key()
                }
            }) {
                return;
            }
            first.remove();
        }
    }
}

impl<T> Follower<T> {
    pub(crate) fn move_to(&mut self, at: LogOffset) {
        if at != self.key.0 {
            let mut state = lock(&self.cache.0);
            state.readers.remove(&self.key);
            self.key.0 = at;
            state.readers.insert(self.key);
            state.drop_passed();
        }
    }

    /// The position of the `count`th nearest other reader that has not passed this one.
    pub(crate) fn nth_behind(&self, count: usize) -> Option<LogOffset> {
        let state = lock(&self.cache.0);
        let behind = state.readers.range(..=(self.key.0, u64::MAX)).rev();
        let mut others = behind.filter(|it| **it != self.key);
        others.nth(count - 1).map(|(at, _)| *at)
    }
}

impl<T> Drop for Follower<T> {
    fn drop(&mut self) {
        let mut state = lock(&self.cache.0);
        state.readers.remove(&self.key);
        state.drop_passed();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u64) -> LogOffset {
        LogOffset { file: 1, offset }
    }

    #[test]
    fn a_value_stays_until_the_last_reader_has_passed_it() {
        let cache = Arc::new(FollowerCache::default());
        let found = |offset| match cache.find(at(offset)) {
            Cached::Found(value) => Ok(*value),
            Cached::MissingUntil(next) => Err(next),
        };
        let [mut last, middle, first] = [0, 150, 300].map(|it| cache.follow(at(it)));
        assert_eq!(
            [1, 2, 3].map(|it| first.nth_behind(it)),
            [Some(at(150)), Some(at(0)), None]
        );
        for (start, end, value) in [
            (100, 200, 'a'),
            (200, 300, 'b'),
            (50, 101, 'x'),
            (299, 400, 'y'),
        ] {
            cache.insert((at(start), end), Arc::new(value));
        }
        assert_eq!(
            [50, 100, 199, 200, 300].map(found),
            [Err(100), Ok('a'), Ok('a'), Ok('b'), Err(u64::MAX)]
        );
        last.move_to(at(200));
        assert_eq!(found(100), Ok('a'));
        drop(middle);
        assert_eq!([100, 200].map(found), [Err(200), Ok('b')]);
        assert!(!cache.evict_before(at(200)) && cache.evict_before(at(201)));
        assert_eq!(found(200), Err(u64::MAX));
    }
}
