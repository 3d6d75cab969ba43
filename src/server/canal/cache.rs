//! Shares encoding work among the clients of one subscription and filter, on all cores.
//!
//! The first client to need the entries at a position claims it, encodes into its own batch, and
//! publishes a copy as a chunk, together with the encoder for the next position. Others wait for
//! that chunk. A claim is never held while a client reads or writes its socket.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use bytes::Bytes;
use cdc::change::ResumeToken;
use cdc::memory::{MEMORY, MemoryUse, Reservation};
use crossbeam::queue::ArrayQueue;

use crate::feed::is_boundary;
use crate::runtime::Watch;
use crate::status::Counts;
use crate::store::lock;

const RETAINED_COUNT_MAX: usize = 4096;

/// Keeps the newest chunks of all caches alive, oldest first. A client that falls further behind
/// the others encodes for itself.
static RETAINED: LazyLock<ArrayQueue<(Arc<EncodedChunk>, Reservation)>> =
    LazyLock::new(|| ArrayQueue::new(RETAINED_COUNT_MAX));

/// All the encoded entries between two tokens. There may be none.
pub(super) struct EncodedChunk {
    pub start: ResumeToken,
    pub end: ResumeToken,
    /// The revision of the schema history that it was encoded with.
    pub revision: u64,
    pub bytes: Bytes,
    pub entries: Vec<EntryEnd>,
}

/// The end of one entry in a chunk.
#[derive(Clone, Copy, Default)]
pub(super) struct EntryEnd {
    pub token: ResumeToken,
    pub offset: usize,
    /// The totals from the start of the chunk. The bytes exclude the entries' framing.
    pub counts: Counts<u64>,
}

impl EncodedChunk {
    /// The end of the first `count` entries.
    pub(super) fn end_of_first(&self, count: usize) -> EntryEnd {
        self.entries[..count].last().copied().unwrap_or_default()
    }

    /// How many entries come before `at`, if a reader can continue from there.
    fn entries_before(&self, at: ResumeToken) -> Option<usize> {
        let count = self.entries.partition_point(|end| end.token <= at);
        let last = self.entries[..count]
            .last()
            .map_or(self.start, |it| it.token);
        // Any other token inside a transaction may come from another filter, which sent its BEGIN.
        (at == last || (at > self.start && is_boundary(at))).then_some(count)
    }

    /// Evicts older chunks until the budget has room for this one.
    fn retain(self: Arc<Self>) {
        let index_size = self.entries.capacity() * size_of::<EntryEnd>();
        let mut memory = MEMORY.reservation(MemoryUse::SharedEntries);
        while !memory.try_grow(size_of::<Self>() + self.bytes.len() + index_size) {
            if RETAINED.pop().is_none() {
                return;
            }
        }
        RETAINED.force_push((self, memory));
    }
}

/// The caches of one subscription, by the text of the clients' filter. `E` is the encoder.
pub(super) struct EncodedCaches<E>(Mutex<HashMap<String, Weak<EncodedCache<E>>>>);

struct EncodedCache<E> {
    /// Locked once or twice for each chunk, and never while encoding or sending.
    index: Mutex<CacheIndex<E>>,
    /// Notified when a claim ends.
    released: Watch,
}

struct CacheIndex<E> {
    /// By their end.
    chunks: BTreeMap<ResumeToken, Weak<EncodedChunk>>,
    /// Idle encoders by position, each with the id of the handle that owns it. `None` is a claim:
    /// that handle is encoding from there.
    encoders: BTreeMap<ResumeToken, (u64, Option<E>)>,
}

/// One reader's access to a cache. It owns at most one claim or idle encoder, and dropping it drops
/// that, so that no encoder keeps log batches alive without a reader.
pub(super) struct CacheHandle<E> {
    cache: Arc<EncodedCache<E>>,
    id: u64,
    owned_at: Option<ResumeToken>,
}

/// The result of [`CacheHandle::lookup`].
pub(super) enum Lookup<E> {
    /// A chunk, and how many of its entries come before the position.
    Hit(Arc<EncodedChunk>, usize),
    /// Another reader is encoding from here. Pass the value to [`CacheHandle::wait_for_release`].
    Busy(u64),
    /// This reader must encode, with the idle encoder if there is one, and then call
    /// [`CacheHandle::publish`].
    Claimed(Option<E>),
}

impl<E> Default for EncodedCaches<E> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<E> EncodedCaches<E> {
    pub(super) fn open(&self, filter: &str) -> CacheHandle<E> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut caches = lock(&self.0);
        let existing = caches.get(filter).and_then(Weak::upgrade);
        let cache = existing.unwrap_or_else(|| {
            let cache = Arc::new(EncodedCache {
                index: Mutex::new(CacheIndex {
                    chunks: BTreeMap::new(),
                    encoders: BTreeMap::new(),
                }),
                released: Watch::default(),
            });
            caches.retain(|_, cache| cache.strong_count() > 0);
            caches.insert(filter.to_owned(), Arc::downgrade(&cache));
            cache
        });
        CacheHandle {
            cache,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            owned_at: None,
        }
    }
}

impl<E> CacheIndex<E> {
    /// Removes the claim or the encoder at `at`, unless another handle has taken it over.
    fn remove_owned(&mut self, id: u64, at: Option<ResumeToken>) -> Option<E> {
        let at = at.filter(|at| self.encoders.get(at).is_some_and(|(owner, _)| *owner == id))?;
        self.encoders.remove(&at)?.1
    }

    fn insert(&mut self, chunk: &Arc<EncodedChunk>) {
        self.chunks.insert(chunk.end, Arc::downgrade(chunk));
        while let Some(first) =
            (self.chunks.first_entry()).filter(|it| it.get().strong_count() == 0)
        {
            first.remove();
        }
        if self.chunks.len() > 2 * RETAINED_COUNT_MAX {
            self.chunks.retain(|_, chunk| chunk.strong_count() > 0);
        }
    }
}

impl<E> CacheHandle<E> {
    pub(super) fn is_only_reader(&self) -> bool {
        Arc::strong_count(&self.cache) == 1
    }

    /// Looks for the entries that follow `at`. This handle must hold no claim.
    pub(super) fn lookup(&mut self, at: ResumeToken, revision: u64) -> Lookup<E> {
        let mut index = lock(&self.cache.index);
        let owned_at = self.owned_at.take();
        let own = (index.remove_owned(self.id, owned_at)).filter(|_| owned_at == Some(at));
        let next = index.chunks.range((Excluded(at), Unbounded)).next();
        if let Some(chunk) = next.and_then(|(_, chunk)| chunk.upgrade())
            && chunk.revision == revision
            && let Some(skipped) = chunk.entries_before(at)
        {
            return Lookup::Hit(chunk, skipped);
        }
        if matches!(index.encoders.get(&at), Some((_, None))) {
            return Lookup::Busy(self.cache.released.version());
        }
        self.owned_at = Some(at);
        let idle = index.encoders.insert(at, (self.id, None));
        Lookup::Claimed(own.or(idle.and_then(|(_, encoder)| encoder)))
    }

    /// Completes when any claim has ended since [`Lookup::Busy`]. Cancel safe.
    pub(super) async fn wait_for_release(&self, version: u64) {
        self.cache.released.changed_since(version).await;
    }

    /// Ends the claim. Leaves `encoder`, whose position is `at`, to whoever gets there next.
    pub(super) fn publish(&mut self, chunks: &[Arc<EncodedChunk>], encoder: E, at: ResumeToken) {
        let mut index = lock(&self.cache.index);
        index.remove_owned(self.id, self.owned_at.replace(at));
        index.encoders.entry(at).or_insert((self.id, Some(encoder)));
        chunks.iter().for_each(|chunk| index.insert(chunk));
        drop(index);
        chunks.iter().cloned().for_each(EncodedChunk::retain);
        self.cache.released.notify();
    }
}

impl<E> Drop for CacheHandle<E> {
    fn drop(&mut self) {
        let _encoder = lock(&self.cache.index).remove_owned(self.id, self.owned_at);
        self.cache.released.notify();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use binlog::position::LogOffset;

    use super::*;

    fn token(offset: u64, event: u64) -> ResumeToken {
        ResumeToken {
            event,
            ..ResumeToken::before(LogOffset { file: 1, offset })
        }
    }

    /// From 100 to 400, with one transaction at 200.
    fn chunk() -> EncodedChunk {
        let end = |token| EntryEnd {
            token,
            ..EntryEnd::default()
        };
        EncodedChunk {
            start: token(100, 0),
            end: token(400, 0),
            revision: 1,
            bytes: Bytes::new(),
            entries: [token(200, 2), token(200, 6), token(300, 0)]
                .map(end)
                .into(),
        }
    }

    fn found(handle: &mut CacheHandle<&'static str>, at: ResumeToken, revision: u64) -> String {
        match handle.lookup(at, revision) {
            Lookup::Hit(_, skipped) => format!("after {skipped}"),
            Lookup::Busy(_) => "busy".into(),
            Lookup::Claimed(encoder) => encoder.unwrap_or("nothing").into(),
        }
    }

    #[test]
    fn one_reader_encodes_and_the_others_read_from_the_tokens_that_it_passed() {
        let caches = EncodedCaches::default();
        let [mut first, mut second, mut apart] = ["", "", "other"].map(|it| caches.open(it));
        assert!(apart.is_only_reader() && !first.is_only_reader());
        assert_eq!(found(&mut first, token(100, 0), 1), "nothing");
        assert_eq!(found(&mut second, token(100, 0), 1), "busy");
        first.publish(&[chunk().into()], "encoder", token(400, 0));
        for (at, expected) in [
            (token(50, 0), "nothing"),
            (token(100, 0), "after 0"),
            (token(200, 0), "after 0"),
            (token(200, 2), "after 1"),
            (token(200, 4), "nothing"),
            (token(350, 0), "after 3"),
            (token(400, 0), "encoder"),
        ] {
            assert_eq!(found(&mut second, at, 1), expected, "{at:?}");
        }
        assert_eq!(found(&mut apart, token(100, 0), 1), "nothing");
        assert_eq!(found(&mut first, token(100, 0), 2), "nothing");
        assert_eq!(found(&mut first, token(400, 0), 1), "busy");
        drop(second);
        assert_eq!(found(&mut first, token(400, 0), 1), "nothing");
    }

    #[test]
    fn a_wait_ends_when_the_encoding_reader_publishes_or_is_dropped() {
        for publishes in [true, false] {
            let caches = EncodedCaches::default();
            let [mut encoding, mut waiting] = ["", ""].map(|it| caches.open(it));
            assert_eq!(found(&mut encoding, token(100, 0), 1), "nothing");
            let Lookup::Busy(version) = waiting.lookup(token(100, 0), 1) else {
                panic!("the position was not claimed");
            };
            let mut wait = pin!(waiting.wait_for_release(version));
            let context = &mut Context::from_waker(Waker::noop());
            assert!(wait.as_mut().poll(context).is_pending());
            match publishes {
                true => encoding.publish(&[], "encoder", token(100, 0)),
                false => drop(encoding),
            }
            assert!(wait.poll(context).is_ready());
        }
    }
}
