//! Serves one connection's subscribe, get, ack and rollback requests for one client id.

use std::error::Error;
use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::position::LogOffset;
use cdc::change::ResumeToken;
use cdc::epoch::Epoch;
use cdc::protocol::canal::{self, ErrorAck};

use super::acks::AckTracker;
use super::batch::BatchBuilder;
use super::client::ClientHandle;
use super::entries::{EntryReader, EntryStep};
use super::filter::{self, ClientFilter};
use super::reply::Reply;
use crate::feed::{
    BatchCache, BlockedTransaction, ChangeError, CursorError, boundary_passed, is_boundary,
};
use crate::runtime;
use crate::server::core::StopDelay;
use crate::server::{Core, CursorSnapshots, ServedSubscription, timeout_if_some};
use crate::status::{ClientInfo, ClientKind, Counts, Meter, State};

/// How long a get may keep reading what is already in the log, however short its timeout is.
const READ_TIME_MIN: Duration = Duration::from_millis(500);
/// Keeps a timeout of centuries within the range of the timer.
const WAIT_TIME_MAX: Duration = Duration::from_secs(3600);
/// Delays empty replies while the relay stops, so that clients do not spin.
const STOPPING_DELAY: Duration = Duration::from_millis(50);

/// One connection's reader of one destination, under one client id.
pub(super) struct CanalReader {
    core: Rc<Core>,
    batch_cache: Rc<BatchCache>,
    /// After a reload, it is replaced with the latest version between two transactions.
    subscription: Arc<ServedSubscription>,
    /// The previous version and where it ended, for a rollback into a transaction that it began.
    previous: Option<(Arc<ServedSubscription>, ResumeToken)>,
    client_id: i16,
    peer: SocketAddr,
    /// The batch ids of earlier leaders are at most this.
    batch_id_floor: i64,
    client: ClientHandle,
    /// `None` while the client is not subscribed.
    filter: Option<ClientFilter>,
    acks: AckTracker,
    /// Positioned after the last outstanding batch.
    entries: Option<EntryReader>,
    was_batch_full: bool,
    /// The last error that was logged, until a get succeeds.
    last_error: String,
    /// A position in the transaction that the last get failed on.
    failed_at: Option<LogOffset>,
    meter: Meter,
    /// Held during a get, and while a transaction is not fully acknowledged.
    stop_delay: Option<StopDelay>,
}

/// A get's timeout.
#[derive(Clone, Copy)]
struct Deadline {
    started: Instant,
    timeout: Option<Duration>,
}

impl Deadline {
    /// The time left, if the timeout is taken to be at least `floor`. `None` means no limit.
    fn time_left(self, floor: Duration) -> Option<Duration> {
        let left = (self.timeout?.max(floor)).saturating_sub(self.started.elapsed());
        Some(left.min(WAIT_TIME_MAX))
    }
}

enum FillEnd {
    /// The batch is full or the time is up. It may be empty.
    Ready,
    /// A reload or a stop has ended the batch between two transactions.
    Interrupted,
}

/// The tokens before and after a batch. `None` until it has an entry.
type BatchRange = Option<(ResumeToken, ResumeToken)>;

impl CanalReader {
    pub(super) fn new(
        core: Rc<Core>,
        subscription: Arc<ServedSubscription>,
        client_id: i16,
        peer: SocketAddr,
        epoch: Option<Epoch>,
    ) -> Result<Self, ErrorAck> {
        Ok(Self {
            batch_id_floor: epoch.map_or(0, |it| it.first_count() as i64),
            batch_cache: core.batch_cache(&subscription.source),
            client: ClientHandle::open(&subscription, client_id)?,
            meter: subscription.stored.metrics().open_meter(Some(ClientInfo {
                kind: ClientKind::Canal,
                name: client_id.to_string(),
                address: peer.to_string(),
            })),
            core,
            subscription,
            previous: None,
            client_id,
            peer,
            filter: None,
            acks: AckTracker::default(),
            entries: None,
            was_batch_full: false,
            last_error: String::new(),
            failed_at: None,
            stop_delay: None,
        })
    }

    pub(super) fn is_for(&self, destination: &str, client_id: i16) -> bool {
        self.client_id == client_id && self.subscription.name == destination
    }

    /// False once a reload has revoked the client's access.
    pub(super) async fn is_authorized(&self) -> bool {
        self.core.latest_version(&self.subscription).await.is_some()
    }

    pub(super) fn is_subscribed(&self) -> bool {
        self.filter.is_some()
    }

    /// The filter applies to what follows the outstanding batches.
    pub(super) async fn subscribe(&mut self, filter: ClientFilter) {
        let (cursor, text) = (self.client.cursor(), &filter.text);
        if cursor.filter().as_ref() != Some(text) {
            cursor.set_filter(Some(text.clone()));
            if filter::exceeds_subscription(text, &self.subscription.rules).await {
                tracing::warn!(
                    "{self}: its filter {:?} asks for tables beyond the subscription, which it \
                     will not get; to send them, add them to `include`",
                    &text[..text.floor_char_boundary(200)]
                );
            }
        }
        (self.filter, self.entries) = (Some(filter), None);
        // Placing the cursor makes retention keep its files. The next get reports any error.
        let at = self.cursor_token().await.ok().flatten().map(|it| it.at);
        self.meter.update(|it| it.position = it.position.or(at));
        self.mark_active();
    }

    /// The cursor stays where it is.
    pub(super) fn unsubscribe(&mut self) {
        (self.filter, self.entries, self.stop_delay) = (None, None, None);
        self.client.cursor().set_filter(None);
        self.client.close();
        self.meter.set_state(State::Idle);
    }

    pub(super) fn ack(&mut self, batch_id: i64) -> Result<(), ErrorAck> {
        if self.is_of_earlier_leader(batch_id) {
            return Ok(());
        }
        let before = self.acks.acked();
        self.acks.ack(batch_id)?;
        self.note_progress(before);
        self.mark_active();
        self.allow_stop_if_settled();
        Ok(())
    }

    /// All outstanding batches will be sent again. `batch_id` is the oldest, or zero.
    pub(super) fn roll_back(&mut self, batch_id: i64) -> Result<(), ErrorAck> {
        let batch_id = if self.is_of_earlier_leader(batch_id) {
            0
        } else {
            batch_id
        };
        if self.acks.roll_back(batch_id)? {
            self.entries = None;
        }
        self.mark_active();
        self.allow_stop_if_settled();
        Ok(())
    }

    /// Canal's cluster client repeats a failed ack on its next connection.
    fn is_of_earlier_leader(&self, batch_id: i64) -> bool {
        (1..=self.batch_id_floor).contains(&batch_id)
    }

    /// Call it after the acknowledged position may have moved from `before`.
    fn note_progress(&mut self, before: Option<ResumeToken>) {
        if let Some(acked) = self.acks.acked().filter(|it| before != Some(*it)) {
            self.meter.advance(acked.at, Default::default(), None);
            self.previous.take_if(|(_, until)| *until <= acked);
        }
    }

    fn allow_stop_if_settled(&mut self) {
        self.stop_delay.take_if(|_| self.acks.is_settled());
    }

    fn mark_active(&self) {
        if self.client.note_request(self.acks.acked()) {
            tracing::warn!(
                "{self}: another connection reads with the same client id, so both get every \
                 change and share one cursor; give each consumer its own id or subscription"
            );
        }
    }

    /// Waits up to `timeout` for `kibibytes` of entries. Not cancel safe: if it is dropped, the
    /// connection must be closed.
    pub(super) async fn get(
        &mut self,
        kibibytes: i64,
        timeout: Option<Duration>,
    ) -> Result<Reply, ErrorAck> {
        self.acks.check_room()?;
        self.mark_active();
        self.stop_delay = Some(self.core.delay_stop());
        let started = Instant::now();
        let deadline = Deadline { started, timeout };
        let (batch, range) = loop {
            if self.client.has_pending_seek() {
                self.client.accept_seek();
                self.acks.seek();
                (self.entries, self.previous) = (None, None);
            }
            let (mut batch, mut range) = (BatchBuilder::new(kibibytes, self.was_batch_full), None);
            self.failed_at = None;
            match self.fill(&mut batch, &mut range, deadline).await {
                _ if self.client.has_pending_seek() => {}
                Ok(FillEnd::Interrupted) if batch.is_empty() => {}
                Err(error) if batch.is_empty() => {
                    self.stop_delay = None;
                    return Err(self.report_error(&*error));
                }
                // After an error, the next get tries again from the end of this batch.
                _ => break (batch, range),
            }
        };
        self.was_batch_full = batch.is_full;
        if !std::mem::take(&mut self.last_error).is_empty() {
            self.meter.set_state(State::Streaming);
        }
        let Some((start, end)) = range else {
            self.allow_stop_if_settled();
            if self.core.relay_state.is_stopping() {
                runtime::sleep(STOPPING_DELAY).await;
            }
            return Ok(Reply::Packet(canal::empty_batch()));
        };
        let (id, counts) = (self.client.next_batch_id(self.batch_id_floor), batch.counts);
        let (packet, permit) = batch.finish(id);
        let bytes = packet.len() as u64;
        self.acks.push(id, end);
        let (at, latency) = (
            self.acks.acked().unwrap_or(start).at,
            self.batch_cache.age_of(start.at),
        );
        self.meter.advance(at, Counts { bytes, ..counts }, latency);
        let Some(permit) = permit else {
            return Ok(Reply::Batch(packet));
        };
        let directory = self.subscription.source.log.directory().to_owned();
        Ok(Reply::spill(packet, directory, permit).await)
    }

    /// Adds entries to `batch`, and keeps `range` up to date. After an error, `self.entries` is
    /// `None`.
    async fn fill(
        &mut self,
        batch: &mut BatchBuilder,
        range: &mut BatchRange,
        deadline: Deadline,
    ) -> Result<FillEnd, Box<dyn Error>> {
        let entries = match self.entries.take() {
            None => Box::pin(self.wait_for_start(deadline)).await?,
            entries => entries,
        };
        let Some(mut entries) = entries else {
            return Ok(FillEnd::Ready);
        };
        let mut must_pause = self.core.must_pause(&self.subscription);
        while !batch.is_full {
            let previous = entries.token();
            if must_pause && is_boundary(previous) {
                return Ok(FillEnd::Interrupted);
            }
            let step = entries.advance(batch, must_pause).await;
            let token = entries.token();
            let step = step.inspect_err(|error| {
                self.failed_at = matches!(error, ChangeError::Stopped(_)).then_some(token.at);
            })?;
            if step == EntryStep::Entries {
                if must_pause && let Some(boundary) = boundary_passed(previous, token) {
                    self.skip_to(range, boundary);
                    return Ok(FillEnd::Interrupted);
                }
                while !(entries.add_to(batch).await).inspect_err(|_| {
                    self.failed_at = Some(BlockedTransaction::offset_before(token))
                })? {
                    batch.wait_for_permit().await;
                }
                *range = Some((range.map_or(previous, |(start, _)| start), token));
                continue;
            }
            self.skip_to(range, token);
            let is_interrupted = self.client.has_pending_seek()
                || (self.core.must_pause(&self.subscription) && is_boundary(token));
            let time_left = deadline.time_left(match step {
                EntryStep::Idle => Duration::ZERO,
                _ => READ_TIME_MIN,
            });
            match step {
                _ if is_interrupted => {}
                _ if time_left == Some(Duration::ZERO) => break,
                EntryStep::Pause => runtime::yield_now().await,
                _ => _ = timeout_if_some(time_left, entries.wait()).await,
            }
            if self.client.has_pending_seek() {
                break;
            }
            must_pause = self.core.must_pause(&self.subscription);
        }
        entries.publish(batch);
        self.entries = Some(entries);
        Ok(FillEnd::Ready)
    }

    /// Advances past changes that were filtered out.
    fn skip_to(&mut self, range: &mut BatchRange, token: ResumeToken) {
        let before = self.acks.acked();
        if let Some((_, end)) = range {
            *end = token;
        } else if self.acks.skip_to(token) {
            self.note_progress(before);
            self.client.skip_to(token);
        }
    }

    /// Waits until the log reaches the cursor's start. `None` at the deadline, a stop or a seek, or
    /// if the client's access is revoked.
    async fn wait_for_start(
        &mut self,
        deadline: Deadline,
    ) -> Result<Option<EntryReader>, Box<dyn Error>> {
        let (core, log) = (
            Rc::clone(&self.core),
            Arc::clone(&self.subscription.source.log),
        );
        let relay = &core.relay_state;
        loop {
            let changed = runtime::select(
                log.watch().changed_since(log.watch().version()),
                relay.watch.changed_since(relay.watch.version()),
            );
            let entries = self.open_entries().await?;
            let time_left = deadline.time_left(Duration::ZERO);
            if entries.is_some()
                || time_left == Some(Duration::ZERO)
                || relay.is_stopping()
                || self.client.has_pending_seek()
                || !self.is_authorized().await
            {
                return Ok(entries);
            }
            timeout_if_some(time_left, changed).await;
        }
    }

    /// `None` if the log has not reached the cursor's start, if the relay is stopping, or if the
    /// client's access is revoked.
    async fn open_entries(&mut self) -> Result<Option<EntryReader>, Box<dyn Error>> {
        let before = self.acks.acked();
        if before.is_none()
            && let Some(latest) = self.core.latest_version(&self.subscription).await
        {
            self.subscription = latest;
        }
        let Some(cursor) = self.cursor_token().await? else {
            return Ok(None);
        };
        let is_readable = |at| self.subscription.source.log.can_read_from(at);
        let start = (self.acks).resume(|| self.client.position(), cursor, is_readable);
        self.note_progress(before);
        if before.is_none() {
            self.mark_active();
        }
        if self.last_error.is_empty() {
            self.meter.set_state(State::Streaming);
        }
        if is_boundary(start) && self.core.must_pause(&self.subscription) {
            let latest = self.core.latest_version(&self.subscription).await;
            let Some(latest) = latest.filter(|_| !self.core.relay_state.is_stopping()) else {
                return Ok(None);
            };
            self.previous = Some((std::mem::replace(&mut self.subscription, latest), start));
        } else if let Some((previous, _)) =
            (self.previous).take_if(|(_, until)| start < *until && !is_boundary(start))
        {
            self.subscription = previous;
        }
        let snapshots = self.snapshots();
        snapshots.start_worker().await?;
        let (core, batch_cache) = (Rc::clone(&self.core), Rc::clone(&self.batch_cache));
        Ok(Some(EntryReader::new(core, batch_cache, snapshots, start)))
    }

    async fn cursor_token(&self) -> Result<Option<ResumeToken>, CursorError> {
        let subscription = &self.subscription;
        let own_start = subscription.canal.settings.starts.get(&self.client_id);
        let start = own_start.unwrap_or(&subscription.start);
        self.snapshots().try_resume(start).await
    }

    fn snapshots(&self) -> CursorSnapshots {
        let filter = |it: &ClientFilter| Some((it.text.clone(), it.compiled.clone()?));
        CursorSnapshots {
            subscription: Arc::clone(&self.subscription),
            cursor: Arc::clone(self.client.cursor()),
            client_filter: self.filter.as_ref().and_then(filter),
        }
    }

    /// Records the error in the log, the status and the cursor, and returns the client's reply.
    fn report_error(&mut self, error: &dyn Error) -> ErrorAck {
        let cause = match (self.client.cursor().check_retained(), self.failed_at) {
            (Err(removed), _) => removed.to_string(),
            (Ok(()), None) => error.to_string(),
            (Ok(()), Some(_)) => format!("{error}; `binrelay step` skips the transaction"),
        };
        if let Some(at) = self.failed_at.filter(|_| !self.acks.awaits_ack()) {
            let cause = cause.clone();
            (self.client).set_blocked_txn(BlockedTransaction { at, cause }, self.acks.acked());
        }
        self.meter.fail(State::Stopped, &cause);
        if cause != self.last_error {
            tracing::error!("{self} is stopped: {cause}");
        }
        self.last_error = cause;
        let name = &self.subscription.name;
        ErrorAck::new(format_args!("{name} is stopped: {}", self.last_error))
    }

    /// Releases the log's batches while the client is stalled.
    pub(super) fn release_log_batches(&mut self) {
        self.entries = None;
    }
}

impl fmt::Display for CanalReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, id) = (&self.subscription.name, self.client_id);
        write!(f, "subscription {name}, Canal client {id} ({})", self.peer)
    }
}
