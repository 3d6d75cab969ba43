//! Reads a client's entries: from the cache if another client has just encoded them, and otherwise
//! by encoding them and publishing them to the others.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use cdc::change::format::ChangeFormat;
use cdc::change::{ResumeToken, StreamConfig, StreamError};
use cdc::filter::Matcher;
use cdc::memory::Reservation;
use cdc::schema::NOW;

use super::batch::{self, BatchBuilder};
use super::cache::{CacheHandle, EncodedCaches, EncodedChunk, EntryEnd, Lookup};
use super::encoder::{ChunkEncoder, EntryEncoder};
use crate::feed::{
    BatchCache, ChangeError, ChangeReader, ChangeStep, DetachedChangeReader, WaitCondition,
};
use crate::runtime::{self, BlockingPool};
use crate::server::{Core, CursorSnapshots};
use crate::store::StoreError;

/// A chunk ends with the entry that takes it over this length.
const CHUNK_LEN: usize = 1 << 20;
/// A longer chunk is not published, since it would evict too many others.
const CHUNK_LEN_MAX: usize = 4 << 20;

/// One thread is enough, since only the batch with the overdraft permit encodes a large entry.
static LARGE_ENTRIES: BlockingPool = BlockingPool::new("canal-large", 1);

/// A change stream and its encoder, which a reader on any core can continue with.
pub(super) type IdleEncoder = (DetachedChangeReader, Box<EntryEncoder>);

/// The result of [`EntryReader::advance`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum EntryStep {
    /// Call [`EntryReader::add_to`], or drop the reader.
    Entries,
    /// The moment to yield to other tasks.
    Pause,
    /// Another client is encoding the next entries. Call [`EntryReader::wait`].
    Busy,
    /// There is nothing more for now. Call [`EntryReader::wait`].
    Idle,
}

/// One client's encoded entries, from a token on.
pub(super) struct EntryReader {
    core: Rc<Core>,
    batch_cache: Rc<BatchCache>,
    /// The subscription, the cursor and the client's filter.
    client: CursorSnapshots,
    cache: CacheHandle<IdleEncoder>,
    /// Whether it delivers a snapshot, and so shares nothing with other clients.
    has_snapshots: bool,
    /// That of the snapshot queue's watch, before the last step.
    queue_version: u64,
    token: ResumeToken,
    source: EntrySource,
    /// Set while `source` is a chunk of this reader's own stream, which it keeps between batches.
    chunk_memory: Option<Reservation>,
    awaited: Awaited,
}

#[expect(clippy::large_enum_variant, reason = "each reader has one")]
enum EntrySource {
    /// The next step looks in the cache.
    Unknown,
    /// With the entries that the last [`EntryStep::Entries`] announced.
    Cached(Arc<EncodedChunk>, Range<usize>),
    Encoding(Encoding),
}

struct Encoding {
    changes: ChangeReader,
    encoder: Box<EntryEncoder>,
    /// Its bytes are still in the batch. `None` if there is no other client to share it with.
    chunk: Option<EncodedChunk>,
    /// Where the chunk starts in the batch.
    offset: usize,
}

enum Awaited {
    Log(WaitCondition),
    /// The value of [`Lookup::Busy`].
    OtherClient(u64),
}

impl EntryReader {
    pub(super) fn new(
        core: Rc<Core>,
        batch_cache: Rc<BatchCache>,
        client: CursorSnapshots,
        start: ResumeToken,
    ) -> Self {
        let has_snapshots = client.cursor.snapshots().is_active() || start.snapshot_entry != 0;
        let filter = client.client_filter.as_ref().map_or("", |(text, _)| text);
        Self {
            cache: match has_snapshots {
                true => EncodedCaches::default().open(filter),
                false => client.subscription.canal.caches.open(filter),
            },
            has_snapshots,
            queue_version: 0,
            core,
            batch_cache,
            client,
            token: start,
            source: EntrySource::Unknown,
            chunk_memory: None,
            awaited: Awaited::OtherClient(0),
        }
    }

    /// Resumes after the last entry, and after whatever was filtered out since.
    pub(super) fn token(&self) -> ResumeToken {
        self.token
    }

    /// Advances by one entry if `singly`, and otherwise by up to as many as fill `batch`.
    #[inline]
    pub(super) async fn advance(
        &mut self,
        batch: &BatchBuilder,
        singly: bool,
    ) -> Result<EntryStep, ChangeError> {
        let before = self.token;
        self.queue_version = self.client.cursor.snapshots().watch().version();
        let step = self.step(batch, singly).await?;
        // This comes after the step, which may have passed the position of a snapshot's first entry.
        let restart = match (
            self.client.cursor.snapshots().is_active(),
            self.has_snapshots,
        ) {
            (true, false) => before,
            (false, true) if step != EntryStep::Entries && self.token.snapshot_entry == 0 => {
                self.token
            }
            (true, true) if step == EntryStep::Idle => {
                Box::pin(self.client.start_worker()).await?;
                return Ok(step);
            }
            _ => return Ok(step),
        };
        let (core, batch_cache) = (Rc::clone(&self.core), Rc::clone(&self.batch_cache));
        *self = Self::new(core, batch_cache, self.client.clone(), restart);
        Box::pin(self.client.start_worker()).await?;
        Ok(EntryStep::Pause)
    }

    #[inline]
    async fn step(&mut self, batch: &BatchBuilder, singly: bool) -> Result<EntryStep, ChangeError> {
        if matches!(self.source, EntrySource::Unknown) {
            Box::pin(self.find_source(batch)).await?;
        }
        let step = match &mut self.source {
            EntrySource::Unknown => EntryStep::Busy,
            EntrySource::Cached(chunk, taken) if taken.end == chunk.entries.len() => {
                (self.token, self.chunk_memory) = (chunk.end, None);
                EntryStep::Pause
            }
            EntrySource::Cached(chunk, taken) => {
                let room = if singly { 0 } else { batch.room() as u64 };
                let limit = chunk.end_of_first(taken.end).counts.bytes + room;
                let fitting = chunk.entries.partition_point(|it| it.counts.bytes <= limit);
                *taken = taken.end..chunk.entries.len().min(fitting + 1);
                self.token = chunk.end_of_first(taken.end).token;
                EntryStep::Entries
            }
            EntrySource::Encoding(it) if batch.since(it.offset).len() > CHUNK_LEN => {
                EntryStep::Pause
            }
            EntrySource::Encoding(Encoding { changes, .. }) => {
                let step = changes.advance().await;
                let start = std::mem::replace(&mut self.token, changes.token());
                match step? {
                    ChangeStep::Encoded => {
                        self.take_encoded(batch, start);
                        return Ok(EntryStep::Pause);
                    }
                    ChangeStep::Change => EntryStep::Entries,
                    ChangeStep::Pause => EntryStep::Pause,
                    ChangeStep::Idle => {
                        self.awaited = Awaited::Log(changes.wait_condition());
                        EntryStep::Idle
                    }
                }
            }
        };
        if step != EntryStep::Entries {
            self.publish(batch);
        }
        Ok(step)
    }

    /// As [`BatchBuilder::add`], for what the last [`EntryStep::Entries`] announced.
    #[inline]
    pub(super) async fn add_to(&mut self, batch: &mut BatchBuilder) -> Result<bool, StreamError> {
        let before = batch.counts;
        let is_added = match &mut self.source {
            EntrySource::Unknown => true,
            EntrySource::Cached(chunk, taken) => {
                let [from, to] = [taken.start, taken.end].map(|count| chunk.end_of_first(count));
                batch.add_shared(
                    &chunk.bytes,
                    from.offset..to.offset,
                    to.counts - from.counts,
                )
            }
            EntrySource::Encoding(encoding) => {
                let change = encoding.changes.change();
                match batch::is_large(&change) {
                    false => batch.add(&mut encoding.encoder.format, &change)?,
                    true => Box::pin(self.add_large(batch)).await?,
                }
            }
        };
        if is_added && let EntrySource::Encoding(encoding) = &mut self.source {
            let counter = &mut encoding.encoder.counter;
            counter.add(&encoding.changes.change(), self.token);
            batch.counts += counter.take(0);
            if let Some(chunk) = &mut encoding.chunk {
                let mut counts = chunk.end_of_first(chunk.entries.len()).counts;
                counts += batch.counts - before;
                chunk.entries.push(EntryEnd {
                    token: self.token,
                    offset: batch.since(encoding.offset).len(),
                    counts,
                });
            }
        }
        Ok(is_added)
    }

    /// Encodes the change off the core.
    async fn add_large(&mut self, batch: &mut BatchBuilder) -> Result<bool, StreamError> {
        let Some(mut buffer) = batch.take_buffer() else {
            return Ok(false);
        };
        let EntrySource::Encoding(encoding) =
            std::mem::replace(&mut self.source, EntrySource::Unknown)
        else {
            unreachable!("only an encoding reader has a change");
        };
        let (changes, mut encoder, start) =
            (encoding.changes.detach(), encoding.encoder, buffer.len());
        let encode = move || {
            let encoded = batch::encode(&mut encoder.format, &changes.change(), &mut buffer);
            (changes, encoder, buffer, encoded)
        };
        let (changes, encoder, buffer, encoded) = LARGE_ENTRIES.run(encode).await;
        self.source = EntrySource::Encoding(Encoding {
            changes: changes.attach(Rc::clone(&self.batch_cache)),
            encoder,
            ..encoding
        });
        batch.return_buffer(buffer, start, encoded)
    }

    /// Shares what it has encoded into `batch`, and lets other clients continue from here. Call it
    /// before passing in another batch.
    pub(super) fn publish(&mut self, batch: &BatchBuilder) {
        if self.chunk_memory.is_none()
            && let EntrySource::Encoding(encoding) =
                std::mem::replace(&mut self.source, EntrySource::Unknown)
        {
            encoding.publish(&mut self.cache, batch, self.token, None);
        }
    }

    /// Continues with the chunk that another thread has encoded, from `start` to the reader's token.
    fn take_encoded(&mut self, batch: &BatchBuilder, start: ResumeToken) {
        let EntrySource::Encoding(mut encoding) =
            std::mem::replace(&mut self.source, EntrySource::Unknown)
        else {
            unreachable!("only an encoding reader has a stream");
        };
        let (stream, end) = (encoding.changes.stream_mut(), self.token);
        let encoded: &mut ChunkEncoder = stream.encoded();
        let chunk = Arc::new(encoded.take_chunk((start, end), &mut encoding.encoder));
        (self.token, self.chunk_memory) = (start, Some(stream.take_memory()));
        encoding.publish(&mut self.cache, batch, start, Some(&chunk));
        self.source = EntrySource::Cached(chunk, 0..0);
    }

    /// Completes when [`EntryReader::advance`] may have more, and at a reload, a seek or a stop.
    /// Cancel safe.
    pub(super) async fn wait(&self) {
        match self.awaited {
            Awaited::Log(condition) => {
                let queued = self
                    .client
                    .cursor
                    .snapshots()
                    .watch()
                    .changed_since(self.queue_version);
                runtime::select(condition.wait(&self.batch_cache), queued).await;
            }
            Awaited::OtherClient(version) => {
                let released = self.cache.wait_for_release(version);
                runtime::select(released, self.batch_cache.wait_for_wake()).await;
            }
        }
    }

    /// Leaves the source unknown if another client is encoding what comes next.
    async fn find_source(&mut self, batch: &BatchBuilder) -> Result<(), ChangeError> {
        let revision = self.client.subscription.source.schemas.revision();
        match self.cache.lookup(self.token, revision) {
            Lookup::Hit(chunk, count) => self.source = EntrySource::Cached(chunk, count..count),
            Lookup::Busy(version) => self.awaited = Awaited::OtherClient(version),
            Lookup::Claimed(idle) => {
                let (mut changes, encoder) = match idle {
                    Some((changes, encoder)) => {
                        (changes.attach(Rc::clone(&self.batch_cache)), encoder)
                    }
                    None => {
                        let mut changes = self.open_changes().await?;
                        let subscription = &self.client.subscription;
                        changes.set_encoders(ChunkEncoder::factory(subscription), NOW);
                        (changes, Box::new(EntryEncoder::new(subscription)))
                    }
                };
                // With more threads, the first client would outrun the others and the shared chunks.
                let is_shared = !self.cache.is_only_reader();
                changes.stream_mut().set_suspended(is_shared);
                let chunk = is_shared.then(|| EncodedChunk {
                    start: self.token,
                    end: self.token,
                    revision,
                    bytes: Bytes::new(),
                    entries: Vec::new(),
                });
                self.source = EntrySource::Encoding(Encoding {
                    changes,
                    encoder,
                    chunk,
                    offset: batch.since(0).len(),
                });
            }
        }
        Ok(())
    }

    async fn open_changes(&self) -> Result<ChangeReader, StoreError> {
        let (batch_cache, config) = (Rc::clone(&self.batch_cache), self.stream_config());
        if !self.has_snapshots {
            return ChangeReader::open(batch_cache, config, self.token).await;
        }
        let snapshots = (
            Arc::clone(self.client.cursor.snapshots()),
            self.client.subscription.rules.clone(),
        );
        ChangeReader::open_with_snapshots(batch_cache, config, self.token, snapshots).await
    }

    fn stream_config(&self) -> StreamConfig {
        let shared = Arc::clone(self.core.matcher.borrow().filter());
        let filters = [(shared, self.client.subscription.index)].into_iter();
        StreamConfig {
            tables: (filters.chain(
                self.client
                    .client_filter
                    .clone()
                    .map(|(_, filter)| (filter, 0)),
            ))
            .map(|(filter, index)| (Matcher::new(filter), index))
            .collect(),
            rules: Arc::clone(&self.client.subscription.changes),
            needs: ChangeFormat::CanalProtobuf.needs(),
            schemas: self.client.subscription.source.schemas.clone(),
            advances_schemas: false,
        }
    }
}

impl Encoding {
    /// Ends the claim. Its entries in `batch` end at `end`, and `next` follows them.
    fn publish(
        self,
        cache: &mut CacheHandle<IdleEncoder>,
        batch: &BatchBuilder,
        end: ResumeToken,
        next: Option<&Arc<EncodedChunk>>,
    ) {
        let (bytes, is_shared) = (batch.since(self.offset), self.chunk.is_some());
        let own = (self.chunk).filter(|it| end > it.start && bytes.len() <= CHUNK_LEN_MAX);
        let own = own.map(|it| EncodedChunk {
            end,
            bytes: Bytes::copy_from_slice(bytes),
            ..it
        });
        let shared = next.filter(|it| is_shared && it.end > end).cloned();
        let chunks = Vec::from_iter(own.map(Arc::new).into_iter().chain(shared));
        let at = next.map_or(end, |it| it.end);
        cache.publish(&chunks, (self.changes.detach(), self.encoder), at);
    }
}
