//! Encodes a change stream's entries, one at a time or a segment at once.

use cdc::change::format::FormatOptions;
use cdc::change::format::canal_protobuf::CanalProtobuf;
use cdc::change::parallel::{EncoderFactory, SegmentEncoder};
use cdc::change::{Change, ResumeToken};
use cdc::schema::SchemaHistory;

use super::batch;
use super::cache::{EncodedChunk, EntryEnd};
use crate::feed::ChangeCounter;
use crate::server::ServedSubscription;

/// The encoding state that goes with one change stream.
pub(super) struct EntryEncoder {
    pub format: CanalProtobuf,
    pub counter: ChangeCounter,
}

impl EntryEncoder {
    pub(super) fn new(subscription: &ServedSubscription) -> Self {
        Self::with_options(options_of(subscription))
    }

    fn with_options(options: FormatOptions) -> Self {
        Self {
            format: CanalProtobuf::new(options),
            counter: ChangeCounter::default(),
        }
    }
}

fn options_of(subscription: &ServedSubscription) -> FormatOptions {
    FormatOptions {
        time_zone: subscription.time_zone.clone(),
        canal_gtids: subscription.canal.settings.gtids,
        name: String::new(),
        debezium: Default::default(),
    }
}

/// Encodes a segment as one [`EncodedChunk`].
pub(super) struct ChunkEncoder {
    encoder: EntryEncoder,
    schemas: SchemaHistory,
    /// That of `schemas` when the segment began.
    revision: u64,
    bytes: Vec<u8>,
    entries: Vec<EntryEnd>,
    /// The lengths of those two in the last chunk.
    last_lens: (usize, usize),
}

impl ChunkEncoder {
    pub(super) fn factory(subscription: &ServedSubscription) -> EncoderFactory {
        let (options, schemas) = (
            options_of(subscription),
            subscription.source.schemas.clone(),
        );
        Box::new(move || {
            Box::new(Self {
                encoder: EntryEncoder::with_options(options.clone()),
                schemas: schemas.clone(),
                revision: 0,
                bytes: Vec::new(),
                entries: Vec::new(),
                last_lens: (0, 0),
            })
        })
    }

    /// Takes the output, which lies between two tokens. The stream's own encoder is `main`.
    pub(super) fn take_chunk(
        &mut self,
        (start, end): (ResumeToken, ResumeToken),
        main: &mut EntryEncoder,
    ) -> EncodedChunk {
        main.counter.append(&mut self.encoder.counter);
        self.last_lens = (self.bytes.len(), self.entries.len());
        EncodedChunk {
            start,
            end,
            revision: self.revision,
            bytes: std::mem::take(&mut self.bytes).into(),
            entries: std::mem::take(&mut self.entries),
        }
    }
}

impl SegmentEncoder for ChunkEncoder {
    fn begin(&mut self) {
        self.revision = self.schemas.revision();
        // Growing would copy them.
        self.bytes = Vec::with_capacity(self.last_lens.0 * 9 / 8);
        self.entries = Vec::with_capacity(self.last_lens.1 * 9 / 8);
    }

    fn encode(&mut self, change: &Change<'_>) -> bool {
        let (encoder, start) = (&mut self.encoder, self.bytes.len());
        if batch::is_large(change) {
            return false;
        }
        let Ok(len) = batch::encode(&mut encoder.format, change, &mut self.bytes) else {
            self.bytes.truncate(start);
            return false;
        };
        encoder.counter.add(change, change.token);
        let mut counts = encoder.counter.take(len as usize);
        counts += self.entries.last().map(|it| it.counts).unwrap_or_default();
        self.entries.push(EntryEnd {
            token: change.token,
            offset: self.bytes.len(),
            counts,
        });
        true
    }

    fn output_len(&self) -> usize {
        self.bytes.len()
    }
}
