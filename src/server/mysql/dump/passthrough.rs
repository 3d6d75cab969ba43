//! The two ways in which an unfiltered dump bypasses its session: it sends packet files while it
//! catches up, and lets ingest send while it is at the log's end.

use std::sync::Arc;
use std::time::Instant;

use binlog::position::LogOffset;

use super::DumpError;
use super::direct::DirectSender;
use super::sender::BinlogSender;
use crate::feed::DirectHandle;
use crate::runtime;
use crate::server::timeout_if_some;
use crate::store::packet_file::{EVENTS_LEN_MIN, PACKET_WRITES, PacketFile};
use crate::store::{Cached, Follower};

/// Writing a packet file costs about as much as sending its events to one more reader.
const FOLLOWERS_MIN: usize = 2;
/// How much of the log is sent the plain way after a packet file could not be written or used.
const RETRY_DISTANCE: u64 = 1 << 20;

/// A dump's state for both ways.
#[derive(Default)]
pub(super) struct PassthroughState {
    /// Set while the client catches up, and could take packet files.
    follower: Option<Follower<PacketFile>>,
    /// No packet file is looked for before this position.
    plain_until: LogOffset,
    /// Set while ingest sends.
    direct: Option<DirectHandle>,
}

impl PassthroughState {
    /// The sender should stop at the first transaction boundary at or after this offset of `file`.
    pub(super) fn next_attempt(&self, file: u64) -> Option<u64> {
        let until = self.follower.as_ref().map(|_| self.plain_until)?;
        Some(if until.file == file { until.offset } else { 0 })
    }
}

impl BinlogSender<'_, '_> {
    /// Sends the packet file at the reader's position, if there is or should be one.
    pub(super) async fn try_send_packet_file(&mut self) -> Result<bool, DumpError> {
        let at = self.reader.position();
        if self.writer.socket.is_encrypted()
            || !self.session.takes_padding()
            || self.session.filter().rewrites
        {
            self.passthrough.follower = None;
            return Ok(false);
        }
        let log = &self.connection.source().log;
        let backlog_len = self.reader.readable_end().saturating_sub(at.offset);
        let follower = match &mut self.passthrough.follower {
            Some(follower) => follower,
            None if backlog_len < EVENTS_LEN_MIN => return Ok(false),
            none => none.insert(log.packet_files.cache.follow(at)),
        };
        follower.move_to(at);
        let passthrough = self.session.passthrough(at, self.stream);
        let retry_at = at.offset + RETRY_DISTANCE;
        let passthrough = match passthrough {
            _ if at < self.passthrough.plain_until => return Ok(false),
            Some(passthrough) => passthrough,
            // The sender stops at the end of the transaction.
            None if !self.session.is_between_transactions() => return Ok(false),
            None => {
                self.passthrough.plain_until = LogOffset {
                    offset: retry_at,
                    ..at
                };
                return Ok(false);
            }
        };
        let is_wanted = (follower.nth_behind(FOLLOWERS_MIN))
            .is_some_and(|from| log.is_within(from, at, log.packet_files.limit()));
        if is_wanted && matches!(log.packet_files.cache.find(at), Cached::MissingUntil(_)) {
            Box::pin(self.write_packet_file(backlog_len)).await;
        }
        let offset = match log.packet_files.cache.find(at) {
            Cached::Found(file)
                if file.start == at && !file.is_damaged() && passthrough.accepts(&file.summary) =>
            {
                return Box::pin(self.send_packet_file(&file)).await.map(|()| true);
            }
            Cached::Found(file) => file.end,
            Cached::MissingUntil(next) => next.min(retry_at),
        };
        self.passthrough.plain_until = LogOffset { offset, ..at };
        Ok(false)
    }

    async fn write_packet_file(&mut self, len: u64) {
        let (log, file) = (
            Arc::clone(&self.connection.source().log),
            Arc::clone(self.reader.file()),
        );
        let (start, sequence) = (
            self.reader.position().offset,
            self.stream.packets.sequence(),
        );
        let write = move || log.write_packet_file(&file, (start, start + len), sequence);
        if let Err(error) = PACKET_WRITES.run(write).await {
            tracing::debug!(
                "{}: sending without a packet file: {error}",
                self.connection
            );
        }
    }

    async fn send_packet_file(&mut self, file: &Arc<PacketFile>) -> Result<(), DumpError> {
        self.session
            .pad_to(file.first_sequence, file.start.offset, self.stream);
        self.flush().await?;
        // The client has any part of it if the connection ends.
        self.session.handle_passed(file.end, Instant::now());
        if let Err(error) = self.writer.write_packet_file(file).await {
            if file.is_damaged() {
                self.connection
                    .source()
                    .log
                    .packet_files
                    .cache
                    .remove(file.start);
                tracing::error!(
                    "{}: closing, since a temporary file in the data directory cannot be read: \
                     {error}; the client can reconnect, but check the disk",
                    self.connection
                );
            }
            return Err(error.into());
        }
        let summary = &file.summary;
        self.session.handle_flush(Instant::now());
        self.stream
            .packets
            .add_sent(summary.sequence, summary.event_bytes);
        self.transactions += summary.transactions;
        self.reader.jump(file.end);
        runtime::yield_now().await;
        Ok(())
    }

    /// Waits at the log's end until there is more to send, or a heartbeat may be due.
    pub(super) async fn wait_at_end(&mut self) {
        self.passthrough.follower = None;
        let delay = self.session.heartbeat_delay(Instant::now());
        self.passthrough.direct = self.hand_to_ingest();
        let Some(direct) = &mut self.passthrough.direct else {
            timeout_if_some(delay, self.reader.wait()).await;
            return;
        };
        let woken = self.connection.batch_cache.wait_for_wake();
        timeout_if_some(delay, runtime::select(direct.stopped(), woken)).await;
        self.take_back_from_ingest();
    }

    fn hand_to_ingest(&mut self) -> Option<DirectHandle> {
        let position = self.reader.position();
        let passthrough = self.session.passthrough(position, self.stream)?;
        (self.connection.source().subscriber.direct_readers()).try_add(position, || {
            Some(Box::new(DirectSender {
                socket: self.writer.socket.lend()?,
                passthrough,
                subscription: Arc::clone(&self.subscription.served),
                meter: Arc::clone(self.meter),
                position,
                sequence: self.stream.packets.sequence(),
                event_bytes: 0,
                sent_at: None,
                packets: Vec::new(),
            }))
        })
    }

    /// Continues after what ingest has sent. Also call it if [`BinlogSender::run`] was cancelled.
    pub(super) fn take_back_from_ingest(&mut self) {
        let Some(direct) = self.passthrough.direct.take() else {
            return;
        };
        let sender = direct.take_back::<DirectSender>();
        self.writer.socket.take_back(sender.socket);
        if let Some(sent_at) = sender.sent_at {
            self.session.handle_passed(sender.position.offset, sent_at);
            self.stream
                .packets
                .add_sent(sender.sequence, sender.event_bytes);
            self.reader.jump(sender.position.offset);
            self.metered = (sender.position, self.stream.packets.event_bytes);
        }
    }
}
