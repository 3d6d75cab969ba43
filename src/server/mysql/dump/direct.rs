//! The part of an unfiltered dump that ingest runs, while the client is at the log's end.

use std::sync::Arc;
use std::time::Instant;

use binlog::batch::Batch;
use binlog::position::LogOffset;
use cdc::protocol::mysql::framing::{PacketSummary, is_frameable};

use super::session::Passthrough;
use crate::feed::DirectReader;
use crate::runtime::LentSocket;
use crate::server::ServedSubscription;
use crate::status::{Counts, Meter};

/// Sends transactions as they arrive, until one needs the dump's own task.
pub(super) struct DirectSender {
    pub socket: LentSocket,
    pub passthrough: Passthrough,
    pub subscription: Arc<ServedSubscription>,
    pub meter: Arc<Meter>,
    /// After what the socket has taken.
    pub position: LogOffset,
    /// The number of the next packet.
    pub sequence: u8,
    pub event_bytes: u64,
    pub sent_at: Option<Instant>,
    pub packets: Vec<u8>,
}

impl DirectReader for DirectSender {
    fn send(&mut self, batch: &Batch, end: LogOffset, arrived: Instant) -> bool {
        if self.subscription.is_retired() || !batch.entries().iter().all(is_frameable) {
            return false;
        }
        let mut summary = PacketSummary::new(self.sequence);
        self.packets.clear();
        summary.frame(batch, batch.entries(), &mut self.packets);
        if !self.passthrough.accepts(&summary) {
            return false;
        }
        let (is_sent, now) = (self.socket.send(&self.packets), Instant::now());
        (self.position, self.sequence, self.sent_at) = (end, summary.sequence, Some(now));
        self.event_bytes += summary.event_bytes;
        let counts = Counts {
            bytes: summary.event_bytes,
            transactions: summary.transactions,
            rows: 0,
        };
        self.meter.advance(end, counts, Some(now - arrived));
        is_sent
    }
}
