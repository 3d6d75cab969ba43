//! Drives a [`DumpSession`]: reads the log for it, writes its output, and does what it needs.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::batch::{Batch, BatchEntry};
use binlog::position::LogOffset;
use cdc::filter::rewrite::RewriteError;

use super::passthrough::PassthroughState;
use super::repack::{RepackJob, RepackOutput};
use super::session::{DumpSession, Need, PayloadRequest, SessionError, WORK_LEN_MAX};
use super::stream::EventStream;
use super::subscription::ActiveSubscription;
use super::{DumpError, file_info};
use crate::feed::{BlockedTransaction, EventRange, LogReader, LogStep, read_log};
use crate::runtime;
use crate::server::mysql::MySqlConnection;
use crate::server::mysql::packets::PacketWriter;
use crate::server::spill::SpillReader;
use crate::server::timeout_if_some;
use crate::status::{Counts, Meter};
use crate::store::{Log, LogPosition, StoreError};

/// How long buffered output waits for a payload that is being filtered.
const FLUSH_DELAY: Duration = Duration::from_millis(20);
pub(super) const SCHEMA_POLL: Duration = Duration::from_millis(50);

/// The I/O around one [`DumpSession`].
pub(super) struct BinlogSender<'a, 'c> {
    pub connection: &'c MySqlConnection,
    pub subscription: ActiveSubscription,
    pub reader: LogReader,
    pub session: DumpSession,
    pub stream: &'a mut EventStream<'c>,
    pub writer: &'a mut PacketWriter<'c>,
    pub meter: &'a Arc<Meter>,
    /// The position and the count of event bytes at the meter's last update.
    pub metered: (LogOffset, u64),
    /// The transactions that were read since that update.
    pub transactions: u64,
    pub passthrough: PassthroughState,
}

impl BinlogSender<'_, '_> {
    /// Returns `Ok` only for a client that stops at the end of the log.
    pub(super) async fn run(&mut self) -> Result<(), DumpError> {
        // This core may not have heard yet of an end that the client has already been told.
        let end = self.connection.source().log.end();
        let end = end.map(|end| end.log_offset()).unwrap_or_default();
        let mut work_len = 0;
        loop {
            let is_interrupted = self.is_interrupted();
            if is_interrupted && self.session.is_between_transactions() {
                Box::pin(self.switch_subscription()).await?;
                continue;
            }
            if !is_interrupted && self.try_send_packet_file().await? {
                self.update_meter();
                continue;
            }
            let mut is_idle = false;
            match self.reader.next().await? {
                LogStep::Events(mut range) => {
                    if is_interrupted {
                        range.truncate_at_boundary(0);
                    } else if let Some(end) =
                        self.passthrough.next_attempt(self.reader.file().number)
                    {
                        range.truncate_at_boundary(end);
                    }
                    work_len += self.send_range(range).await?;
                }
                // The source crashed inside a transaction, so that will never end.
                LogStep::NextFile | LogStep::AtEnd if is_interrupted => {
                    return Err(DumpError::Disconnect);
                }
                LogStep::NextFile => {
                    let file = self.reader.file();
                    self.writer.file = Some(Arc::clone(file));
                    let begun = self.session.handle_next_file(file_info(file), self.stream);
                    begun.map_err(|error| self.record_error(error))?;
                }
                LogStep::AtEnd => {
                    let position = self.reader.position();
                    if self.session.client().stops_at_end && position >= end {
                        return Ok(());
                    }
                    self.session.handle_log_end(position.offset, self.stream);
                    is_idle = true;
                }
            }
            if work_len >= WORK_LEN_MAX {
                work_len = 0;
                // A client that is sent little would keep its buffer across many yields. Returning
                // it lets the next client reuse it while it is still in the CPU cache.
                let lends_buffer =
                    self.session.has_emptied() && self.stream.packets.fills_a_write();
                if lends_buffer {
                    self.flush().await?;
                    self.stream.packets.release_pooled_buffer();
                }
                runtime::yield_now().await;
                if lends_buffer {
                    self.stream.packets.take_pooled_buffer();
                }
                // A long stretch that is all filtered out must not look like a dead connection.
                if self.heartbeat_if_due(self.reader.position().offset) {
                    self.flush().await?;
                }
            }
            if self.stream.packets.needs_flush() || (is_idle && self.has_output()) {
                self.flush().await?;
            }
            if self.stream.packets.is_empty() {
                self.update_meter();
            }
            if is_idle && !self.is_interrupted() {
                self.stream.packets.release_pooled_buffer();
                self.wait_at_end().await;
                self.heartbeat_if_due(self.reader.position().offset);
            }
        }
    }

    /// Returns how many bytes it read or decompressed.
    async fn send_range(&mut self, range: EventRange) -> Result<u64, DumpError> {
        let (batch, entries, mut done) = (&range.batch, range.entries(), 0);
        let start = batch.start_of(&entries[0]);
        // Framing a whole batch does not pay for a client that is sent little of it.
        if !self.session.has_emptied() {
            self.stream.packets.begin_range(batch, &entries[0]);
        }
        let need = loop {
            let (count, need) = self.session.handle_events(
                batch,
                &entries[done..],
                &mut self.connection.core.matcher.borrow_mut(),
                self.stream,
            );
            done += count;
            let Ok(Need::FilteredPayload(request)) = need else {
                break need.map_err(|error| self.record_error(error));
            };
            if let Err(error) = Box::pin(self.repack(request, batch, &entries[done])).await {
                break Err(error);
            }
        };
        self.transactions += self.session.take_transactions();
        self.reader.consume(range, done);
        if self.stream.packets.end_range() {
            self.flush().await?;
        }
        let work_len = self.reader.position().offset - start + self.session.take_decompressed_len();
        match need? {
            Need::MoreEvents | Need::FilteredPayload(_) => {}
            Need::Schema => Box::pin(self.wait_for_schema(self.reader.position().offset)).await?,
            Need::Jump(offset) => self.reader.jump(offset),
            Need::XaLookup(xid) => {
                let was_sent = Box::pin(self.was_xa_sent(&xid)).await?;
                self.session.handle_xa_lookup(xid, was_sent);
            }
        }
        Ok(work_len)
    }

    /// The next event is at `offset`.
    async fn wait_for_schema(&mut self, offset: u64) -> Result<(), DumpError> {
        self.heartbeat_if_due(offset);
        if self.has_output() {
            self.flush().await?;
        }
        runtime::sleep(SCHEMA_POLL).await;
        Ok(())
    }

    fn has_output(&self) -> bool {
        !self.stream.packets.is_empty() || self.writer.socket.has_unsent()
    }

    pub(super) async fn flush(&mut self) -> Result<(), DumpError> {
        self.writer.flush(&mut self.stream.packets).await?;
        self.session.handle_flush(Instant::now());
        Ok(())
    }

    fn heartbeat_if_due(&mut self, offset: u64) -> bool {
        (self.session).handle_timeout(Instant::now(), offset, self.stream)
    }

    fn update_meter(&mut self) {
        let (position, event_bytes) = (self.reader.position(), self.stream.packets.event_bytes);
        if position > self.metered.0 {
            let (from, bytes) = std::mem::replace(&mut self.metered, (position, event_bytes));
            let counts = Counts {
                bytes: event_bytes - bytes,
                transactions: std::mem::take(&mut self.transactions),
                rows: 0,
            };
            let latency = self.connection.batch_cache.age_of(from);
            self.meter.advance(position, counts, latency);
        }
    }

    /// Records a blocked transaction, so that `binrelay step` can find it.
    #[cold]
    fn record_error(&self, error: SessionError) -> DumpError {
        if let Some(at) = error.blocked_txn {
            let (cause, replica_id) = (error.message.clone(), self.session.client().replica_id);
            let stored = &self.subscription.served.stored;
            stored.set_blocked_txn(BlockedTransaction { at, cause }, replica_id);
        }
        DumpError::Fatal(error.message)
    }

    fn is_interrupted(&self) -> bool {
        (self.connection.core).must_pause(&self.subscription.served)
    }

    /// Continues under the version of the subscription that a reload has made.
    async fn switch_subscription(&mut self) -> Result<(), DumpError> {
        let connection = self.connection;
        if connection.core.relay_state.is_stopping() {
            return Err(DumpError::Disconnect);
        }
        let latest = connection.latest_version(&self.subscription.served).await;
        let latest = latest.ok_or(DumpError::Disconnect)?;
        let (at, resume) = self.session.filter_start(self.reader.position());
        let (position, client) = (self.seek(at).await?, *self.session.client());
        let (subscription, filter) =
            ActiveSubscription::open(connection, latest, client, &position, resume).await?;
        (self.session).set_filter(filter, at, &position.executed.prepared);
        self.subscription = subscription;
        Ok(())
    }

    /// The last transaction boundary at or before `at`.
    pub(super) async fn seek(&self, at: LogOffset) -> Result<LogPosition, DumpError> {
        let log = &self.connection.source().log;
        let current = Some(Arc::clone(self.reader.file())).filter(|file| file.number == at.file);
        let file = current.or_else(|| log.file(at.file));
        let file = file.ok_or_else(|| StoreError::Removed("the client's first file".into()))?;
        let seek = move |log: &Log| log.seek_offset(&file, at.offset);
        Ok(read_log(log, seek).await?.0)
    }

    /// Has a payload filtered off the core, and keeps the connection alive meanwhile.
    async fn repack(
        &mut self,
        request: PayloadRequest,
        batch: &Arc<Batch>,
        entry: &BatchEntry,
    ) -> Result<(), DumpError> {
        if self.stream.packets.end_range() {
            self.flush().await?;
        }
        let directory = self.connection.source().log.directory().to_owned();
        let job = RepackJob::join(request, (Arc::clone(batch), *entry), directory);
        let (mut running, mut result) = (pin!(job.result()), None);
        let result = loop {
            if result.is_none() {
                let delay = match self.stream.packets.is_empty() {
                    true => self.session.heartbeat_delay(Instant::now()),
                    false => Some(FLUSH_DELAY),
                };
                result = timeout_if_some(delay, &mut running).await;
            }
            if let Some(result) = result {
                break result;
            }
            self.heartbeat_if_due(batch.start_of(entry));
            // A client that stalls here must not keep spill space from the others.
            let too_slow = async {
                match result.insert((&mut running).await) {
                    Ok(RepackOutput {
                        spill: Some(file), ..
                    }) => Err(SpillReader::new(Arc::clone(file)).too_slow().await.into()),
                    _ => std::future::pending().await,
                }
            };
            if !self.stream.packets.is_empty() {
                runtime::select(self.flush(), too_slow).await?;
            }
        };
        if matches!(result, Err(RewriteError::SchemaPending)) {
            return self.wait_for_schema(batch.start_of(entry)).await;
        }
        let payload = result.map(|RepackOutput { payload, spill }| {
            if let Some(file) = spill {
                (self.stream).spilled(SpillReader::new(file), batch.end_of(entry));
            }
            payload
        });
        let handled = (self.session).handle_payload(payload, batch, entry, self.stream);
        handled.map_err(|error| self.record_error(error))
    }
}
