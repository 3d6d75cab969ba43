//! Gathers events into packets, and packets into few large writes.

use std::cell::{Cell, RefCell};
use std::io;

use bytes::Bytes;

use crate::binlog::batch::{Batch, Entry};
use crate::protocol::mysql::packet::{self, PAYLOAD_LEN_MAX};
use crate::runtime::Socket;

/// From this length on, an event is sent from its batch and not copied.
const SHARED_LEN_MIN: usize = 32 << 10;
/// How much is gathered for one write with a buffer from the pool, and without one.
const LARGE_WRITE_LEN: usize = 256 << 10;
const SMALL_WRITE_LEN: usize = 16 << 10;
const POOL_BYTES_MAX: usize = 32 << 20;

/// One core's share of the large buffers. When stalled subscribers hold them all, the others make
/// smaller writes; nobody waits.
pub struct SendBuffers {
    idle: RefCell<Vec<Vec<u8>>>,
    unmade: Cell<usize>,
}

impl SendBuffers {
    pub fn new(cores: usize) -> Self {
        let count = (POOL_BYTES_MAX / LARGE_WRITE_LEN).div_ceil(cores);
        Self {
            idle: RefCell::default(),
            unmade: Cell::new(count),
        }
    }

    fn take(&self) -> Option<Vec<u8>> {
        self.idle.borrow_mut().pop().or_else(|| {
            self.unmade.set(self.unmade.get().checked_sub(1)?);
            Some(Vec::with_capacity(LARGE_WRITE_LEN + SHARED_LEN_MIN))
        })
    }

    fn give_back(&self, mut buffer: Vec<u8>) {
        buffer.clear();
        buffer.shrink_to(LARGE_WRITE_LEN + SHARED_LEN_MIN);
        self.idle.borrow_mut().push(buffer);
    }
}

pub struct Outbox<'a> {
    socket: Socket,
    pool: &'a SendBuffers,
    buffer: Vec<u8>,
    is_pooled: bool,
    /// Large parts, each with the length of `buffer` that precedes it.
    shared: Vec<(usize, Bytes)>,
    sequence: u8,
    /// The length of all events so far.
    pub event_bytes: u64,
    /// The length of `buffer` and the sequence number at [`Outbox::mark`], until a flush.
    mark: Option<(usize, u8)>,
}

impl<'a> Outbox<'a> {
    pub fn new(socket: Socket, sequence: u8, pool: &'a SendBuffers) -> Self {
        let (buffer, shared) = (Vec::new(), Vec::new());
        Self {
            socket,
            pool,
            buffer,
            is_pooled: false,
            shared,
            sequence,
            event_bytes: 0,
            mark: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Whether to flush before adding more. Takes a large buffer instead, if it can.
    #[inline]
    pub fn needs_flush(&mut self) -> bool {
        if self.buffer.len() < SMALL_WRITE_LEN {
            return !self.shared.is_empty();
        }
        if !self.is_pooled
            && let Some(mut large) = self.pool.take()
        {
            large.extend_from_slice(&self.buffer);
            (self.buffer, self.is_pooled) = (large, true);
        }
        !self.is_pooled || self.buffer.len() >= LARGE_WRITE_LEN || !self.shared.is_empty()
    }

    #[inline]
    pub fn mark(&mut self) {
        self.mark = Some((self.buffer.len(), self.sequence));
    }

    /// Takes back what was added since the mark, unless some of it has been sent.
    pub fn take_back(&mut self) {
        if let Some((len, sequence)) = self.mark.take() {
            self.buffer.truncate(len);
            self.shared.retain(|(at, _)| *at <= len);
            self.sequence = sequence;
        }
    }

    /// A packet that is not an event.
    pub fn payload(&mut self, payload: &[u8]) {
        packet::put(&mut self.buffer, &mut self.sequence, payload);
    }

    #[inline]
    pub fn event(&mut self, event: &[u8]) {
        if event.len() >= SHARED_LEN_MIN {
            return self.share(Bytes::copy_from_slice(event));
        }
        self.event_bytes += event.len() as u64;
        let [low, middle, high, sequence] = packet::header(event.len() + 1, &mut self.sequence);
        self.buffer
            .extend_from_slice(&[low, middle, high, sequence, 0]);
        self.buffer.extend_from_slice(event);
    }

    #[inline]
    pub fn stored_event(&mut self, batch: &Batch, entry: &Entry) {
        match batch.event(entry).bytes() {
            event if event.len() < SHARED_LEN_MIN => self.event(event),
            event => self.share(batch.bytes().slice_ref(event)),
        }
    }

    fn share(&mut self, mut event: Bytes) {
        self.event_bytes += event.len() as u64;
        // The byte that marks an event counts towards the first packet.
        let mut marker: &[u8] = &[0];
        loop {
            let len = (marker.len() + event.len()).min(PAYLOAD_LEN_MAX);
            self.buffer
                .extend_from_slice(&packet::header(len, &mut self.sequence));
            self.buffer.extend_from_slice(marker);
            self.shared
                .push((self.buffer.len(), event.split_to(len - marker.len())));
            if len < PAYLOAD_LEN_MAX {
                return;
            }
            marker = &[];
        }
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.mark = None;
        let mut sent = 0;
        for (at, part) in std::mem::take(&mut self.shared) {
            self.socket
                .write(&mut self.buffer[sent..at].to_vec())
                .await?;
            self.socket.write_shared(part).await?;
            sent = at;
        }
        self.buffer.drain(..sent);
        self.socket.write(&mut self.buffer).await
    }

    /// Gives back the large buffer, which must have been flushed.
    pub fn rest(&mut self) {
        if std::mem::take(&mut self.is_pooled) {
            self.pool.give_back(std::mem::take(&mut self.buffer));
        }
    }
}

impl Drop for Outbox<'_> {
    fn drop(&mut self) {
        self.rest();
    }
}
