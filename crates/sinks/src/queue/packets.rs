//! Groups Canal protobuf entries into one Message packet per partition and batch. No I/O.

use std::sync::Arc;

use cdc::change::format::MessageMeta;
use cdc::change::format::protobuf::{Nested, put_number};
use foldhash::HashMap;

use super::broker::{Message, MessageBatch, RETAINED_CAPACITY, Topic};

const PACKET_VERSION: u8 = 2;
const PACKET_TYPE: u8 = 3;
const PACKET_BODY: u8 = 5;
const TYPE_MESSAGES: u64 = 7;
const BATCH_ID: u8 = 1;
const ENTRY: u8 = 2;

/// The unfinished packet of each partition.
#[derive(Default)]
pub(super) struct PacketBuilder {
    /// Keyed by the topic's address, which is stable while its `Arc` is held here.
    open: HashMap<(*const Topic, u32), OpenPacket>,
    sealed: Vec<u8>,
}

struct OpenPacket {
    topic: Arc<Topic>,
    partition: u32,
    entries: Vec<u8>,
}

impl PacketBuilder {
    /// Adds `message`'s value as an entry. A packet that would exceed `len_max` is sealed first.
    pub(super) fn add(
        &mut self,
        message: Message<'_>,
        meta: MessageMeta,
        len_max: usize,
        batch: &mut MessageBatch,
    ) {
        let place = (Arc::as_ptr(message.topic), message.partition);
        let packet = self.open.entry(place).or_insert_with(|| OpenPacket {
            topic: Arc::clone(message.topic),
            partition: message.partition,
            entries: Vec::new(),
        });
        if !packet.entries.is_empty() && packet.entries.len() + message.len() > len_max {
            packet.seal(meta, &mut self.sealed, batch);
        }
        let value = message.value.unwrap_or_default();
        let entry = Nested::open(&mut packet.entries, ENTRY, value.len());
        packet.entries.extend_from_slice(value);
        entry.close(&mut packet.entries);
    }

    pub(crate) fn seal_all(&mut self, meta: MessageMeta, batch: &mut MessageBatch) {
        for (_, mut packet) in self.open.drain() {
            packet.seal(meta, &mut self.sealed, batch);
        }
    }
}

impl OpenPacket {
    fn seal(&mut self, meta: MessageMeta, out: &mut Vec<u8>, batch: &mut MessageBatch) {
        put_number(out, PACKET_VERSION, 1);
        put_number(out, PACKET_TYPE, TYPE_MESSAGES);
        let body = Nested::open(out, PACKET_BODY, self.entries.len());
        put_number(out, BATCH_ID, meta.batch);
        out.append(&mut self.entries);
        body.close(out);
        batch.push(Message {
            topic: &self.topic,
            partition: self.partition,
            key: None,
            value: Some(out),
            headers: Default::default(),
        });
        out.clear();
        out.shrink_to(RETAINED_CAPACITY);
    }
}
