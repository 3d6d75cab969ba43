//! One connection's way through a destination: what it was sent, and what it has acknowledged.

use std::collections::VecDeque;
use std::error::Error;
use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::client::Seat;
use super::gather::{Gathering, Lease};
use super::narrow::{self, Narrowing};
use crate::change::format::canal_protobuf::CanalProtobuf;
use crate::change::format::debezium::DecimalMode;
use crate::change::format::{Format, FormatOptions};
use crate::change::{Setup, Token};
use crate::feed::{Advance, ChangeFeed, CursorError};
use crate::filter::Matcher;
use crate::protocol::canal::{self, Refusal};
use crate::runtime;
use crate::serve::{Core, ServedSubscription};

const OUTSTANDING_MAX: usize = 4096;
/// How long a get may go on reading what is in the log already, however short its timeout.
const READING_TIME: Duration = Duration::from_millis(500);
/// Keeps a timeout of centuries within the range of the timer.
const WAIT_STEP: Duration = Duration::from_secs(3600);
const START_POLL: Duration = Duration::from_millis(50);

pub struct Reader {
    core: Rc<Core>,
    subscription: Arc<ServedSubscription>,
    client_id: i16,
    peer: SocketAddr,
    seat: Seat,
    /// `None` while the client is not subscribed.
    narrowing: Option<Narrowing>,
    /// After what is acknowledged. `None` until the first get takes it from the cursor.
    confirmed: Option<Token>,
    /// Each batch's id and end, oldest first. A batch that must come again is read again.
    outstanding: VecDeque<(i64, Token)>,
    /// Stands after the last outstanding batch.
    feed: Option<ChangeFeed>,
    encoder: CanalProtobuf,
    /// For the batch that is being sent.
    lease: Option<Lease>,
    /// The last error that was logged.
    reported: String,
}

impl Reader {
    pub fn new(
        core: Rc<Core>,
        subscription: Arc<ServedSubscription>,
        client_id: i16,
        peer: SocketAddr,
    ) -> Result<Self, Refusal> {
        let cursors = &core.catalog.sources[subscription.source].cursors;
        Ok(Self {
            seat: Seat::take(&subscription, cursors, client_id)?,
            encoder: CanalProtobuf::new(FormatOptions {
                time_zone: subscription.time_zone.clone(),
                canal_gtids: subscription.canal.settings.gtids,
                name: String::new(),
                schemas: false,
                decimals: DecimalMode::default(),
            }),
            core,
            subscription,
            client_id,
            peer,
            narrowing: None,
            confirmed: None,
            outstanding: VecDeque::new(),
            feed: None,
            lease: None,
            reported: String::new(),
        })
    }

    pub fn is(&self, destination: &str, client_id: i16) -> bool {
        self.client_id == client_id && self.subscription.name == destination
    }

    pub fn is_subscribed(&self) -> bool {
        self.narrowing.is_some()
    }

    /// The filter holds from the end of the outstanding batches on.
    pub async fn subscribe(&mut self, narrowing: Narrowing) {
        let (cursor, text) = (self.seat.cursor(), &narrowing.text);
        if cursor.filter().as_ref() != Some(text) {
            cursor.set_filter(Some(text.clone()));
            if narrow::reaches_beyond(text, &self.subscription.rules).await {
                tracing::warn!(
                    "{self}: its filter {:?} asks for tables beyond the subscription, which it \
                     will not get; to send them, add them to `include`",
                    &text[..text.floor_char_boundary(200)]
                );
            }
        }
        (self.narrowing, self.feed) = (Some(narrowing), None);
        // From now on retention keeps its files. A get will report an error.
        _ = self.cursor_token().await;
    }

    /// The cursor stays where it is.
    pub fn unsubscribe(&mut self) {
        (self.narrowing, self.feed) = (None, None);
        self.seat.cursor().set_filter(None);
        self.seat.leave();
    }

    pub fn ack(&mut self, batch: i64) -> Result<(), Refusal> {
        self.check_oldest(batch)?;
        self.confirmed = self.outstanding.pop_front().map(|(_, end)| end);
        self.show_life();
        Ok(())
    }

    /// All outstanding batches come again. `batch` is the oldest, or zero.
    pub fn roll_back(&mut self, batch: i64) -> Result<(), Refusal> {
        if batch != 0 {
            self.check_oldest(batch)?;
        }
        if !self.outstanding.is_empty() {
            self.outstanding.clear();
            self.feed = None;
        }
        self.show_life();
        Ok(())
    }

    fn check_oldest(&self, batch: i64) -> Result<(), Refusal> {
        match self.outstanding.iter().position(|(id, _)| *id == batch) {
            Some(0) => Ok(()),
            Some(_) => Err(Refusal::new(format_args!(
                "batch {batch} is not the oldest; acknowledge batch {} first",
                self.outstanding[0].0
            ))),
            None => Err(Refusal::new(format_args!(
                "batch {batch} is not outstanding on this connection; unless it was acknowledged, \
                 its entries come again"
            ))),
        }
    }

    fn show_life(&mut self) {
        if self.confirmed.is_some_and(|token| self.seat.hear(token)) {
            tracing::warn!(
                "{self}: another connection reads with the same client id, so both get every \
                 change and share one cursor; give each consumer its own id or subscription"
            );
        }
    }

    /// Waits up to `patience` for `kibibytes` of entries. Dropping it must end the connection.
    pub async fn get(
        &mut self,
        kibibytes: i64,
        patience: Option<Duration>,
    ) -> Result<Vec<u8>, Refusal> {
        if self.outstanding.len() == OUTSTANDING_MAX {
            return Err(Refusal::new(format_args!(
                "{OUTSTANDING_MAX} batches are outstanding; acknowledge them, or roll back"
            )));
        }
        self.show_life();
        let mut batch = Gathering::new(kibibytes, &self.core.batch_budget);
        let mut end = None;
        if let Err(error) = self.gather(&mut batch, &mut end, patience).await {
            // The next get tries again from the end of this batch, so that an error can pass.
            self.feed = None;
            if batch.is_empty() {
                return Err(self.explain(&*error));
            }
        }
        let Some(end) = end else {
            return Ok(canal::empty_batch());
        };
        let (id, (buffer, lease)) = (self.seat.next_batch_id(), batch.finish());
        self.outstanding.push_back((id, end));
        self.lease = Some(lease);
        Ok(canal::batch(id, buffer))
    }

    /// Keeps `end` after the batch, once that has an entry.
    async fn gather(
        &mut self,
        batch: &mut Gathering,
        end: &mut Option<Token>,
        patience: Option<Duration>,
    ) -> Result<(), Box<dyn Error>> {
        let started = Instant::now();
        let time_left = || patience.map(|patience| patience.saturating_sub(started.elapsed()));
        let is_late = || time_left() == Some(Duration::ZERO);
        let mut feed = loop {
            match self.take_feed().await? {
                Some(feed) => break feed,
                None if is_late() => return Ok(()),
                None => runtime::sleep(START_POLL).await,
            }
        };
        while !batch.is_full {
            let advance = feed.advance().await?;
            if advance == Advance::Change {
                batch.add(&mut self.encoder, &feed.change())?;
            }
            match batch.is_empty() {
                true => self.pass_to(feed.token()),
                false => *end = Some(feed.token()),
            }
            match advance {
                Advance::Change => {}
                Advance::Pause if is_late() && started.elapsed() > READING_TIME => break,
                Advance::Pause => runtime::yield_now().await,
                Advance::Idle => match time_left() {
                    Some(Duration::ZERO) => break,
                    Some(left) => _ = runtime::timeout(left.min(WAIT_STEP), feed.wait()).await,
                    None => feed.wait().await,
                },
            }
        }
        self.feed = Some(feed);
        Ok(())
    }

    /// Moves over what the filters left out.
    fn pass_to(&mut self, token: Token) {
        match self.outstanding.back_mut() {
            Some((_, end)) => *end = token,
            None => {
                self.confirmed = Some(token);
                self.seat.drift(token);
            }
        }
    }

    /// `None` while the log has not reached the cursor's start.
    async fn take_feed(&mut self) -> Result<Option<ChangeFeed>, Box<dyn Error>> {
        if let Some(feed) = self.feed.take() {
            return Ok(Some(feed));
        }
        let Some(cursor) = self.cursor_token().await? else {
            return Ok(None);
        };
        // The cursor passes the end of a file that holds nothing more, so that the file can go.
        let log = &self.core.catalog.sources[self.subscription.source].log;
        let kept = |token: Token| log.file(token.at.file).map_or(token.max(cursor), |_| token);
        let confirmed = self.confirmed.map_or(cursor, kept);
        let start = (self.outstanding.back()).map_or(confirmed, |(_, end)| kept(*end));
        if self.confirmed.replace(confirmed).is_none() {
            self.show_life();
        }
        let window = Rc::clone(&self.core.windows[self.subscription.source]);
        Ok(Some(ChangeFeed::open(window, self.setup(), start).await?))
    }

    async fn cursor_token(&self) -> Result<Option<Token>, CursorError> {
        let subscription = &self.subscription;
        let own_start = subscription.canal.settings.starts.get(&self.client_id);
        let start = own_start.unwrap_or(&subscription.start);
        (self.seat.cursor().try_resume(&subscription.stored, start)).await
    }

    fn setup(&self) -> Setup {
        let subscription = &self.subscription;
        let own = Arc::clone(self.core.matcher.borrow().filter());
        let narrower = self.narrowing.as_ref().and_then(|it| it.filter.clone());
        let filters = [(own, subscription.index)].into_iter();
        Setup {
            tables: (filters.chain(narrower.map(|filter| (filter, 0))))
                .map(|(filter, index)| (Matcher::new(filter), index))
                .collect(),
            rules: Arc::clone(&subscription.changes),
            needs: Format::CanalProtobuf.needs(),
            schemas: self.core.catalog.sources[subscription.source]
                .schemas
                .clone(),
            advances_schemas: false,
        }
    }

    fn explain(&mut self, error: &dyn Error) -> Refusal {
        let overtaken = self.seat.cursor().check_retained().err();
        let cause = overtaken.map_or_else(|| error.to_string(), |it| it.to_string());
        if cause != self.reported {
            tracing::error!("{self} is stopped: {cause}");
        }
        self.reported = cause;
        let name = &self.subscription.name;
        Refusal::new(format_args!("{name} is stopped: {}", self.reported))
    }

    /// Call it once a reply has been sent.
    pub fn release_buffer(&mut self) {
        self.lease = None;
    }

    /// Lets go of the log's batches.
    pub fn rest(&mut self) {
        self.feed = None;
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, id) = (&self.subscription.name, self.client_id);
        write!(f, "subscription {name}, Canal client {id} ({})", self.peer)
    }
}
