//! Feeds a sink: batches, back-pressure, the cursor and retries.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::tz::TimeZone;

use super::ledger::Ledger;
use super::report::Report;
use super::{Fault, Sink};
use crate::change::rules::ChangeRules;
use crate::change::{Body, Setup, Token};
use crate::feed::{Advance, ChangeError, ChangeFeed, Cursor, CursorError, Start};
use crate::feed::{Subscription, Window};
use crate::filter::{Matcher, TableFilter};
use crate::runtime::{self, Signal};
use crate::schema::Schemas;
use crate::store::StoreError;

const BACK_OFF_MIN: Duration = Duration::from_millis(100);
const BACK_OFF_MAX: Duration = Duration::from_secs(5);
/// How long a batch may gather while the feed catches up through changes that are left out.
const BATCH_AGE_MAX: Duration = Duration::from_millis(100);
const CONFIRMATION_POLL_MIN: Duration = Duration::from_millis(2);
const CONFIRMATION_POLL_MAX: Duration = Duration::from_millis(100);
/// A client library queues its reports until it is asked, also while there is nothing to send.
const IDLE_POLL: Duration = Duration::from_secs(1);
/// How long a relay that stops waits for confirmations.
const GRACE: Duration = Duration::from_secs(3);

/// Where a sink's changes come from.
pub struct Origin {
    /// The subscription's.
    pub name: String,
    pub window: Rc<Window>,
    pub schemas: Schemas,
    /// With the subscription's place in it.
    pub filter: (Arc<TableFilter>, usize),
    pub rules: Arc<ChangeRules>,
    pub time_zone: TimeZone,
    pub stored: Arc<Subscription>,
    pub start: Start,
    pub cursor: Arc<Cursor>,
}

#[derive(Default)]
struct StopRequest {
    is_made: Cell<bool>,
    made: Signal,
}

struct Driver<'a, S> {
    sink: S,
    origin: Origin,
    report: &'a Report,
    stop: &'a StopRequest,
    ledger: Ledger,
    back_off: Duration,
    /// Grows while nothing is confirmed.
    poll: Duration,
}

pub async fn run(sink: impl Sink, origin: Origin, report: &Report, stop: impl Future<Output = ()>) {
    let request = StopRequest::default();
    let mut driver = Driver {
        sink,
        origin,
        report,
        stop: &request,
        ledger: Ledger::new(Token::default(), false),
        back_off: BACK_OFF_MIN,
        poll: CONFIRMATION_POLL_MIN,
    };
    let deadline = async {
        stop.await;
        request.is_made.set(true);
        request.made.notify();
        runtime::sleep(GRACE).await;
    };
    // Boxed here and below, since each level of a debug build copies a future on the stack.
    runtime::race(deadline, Box::pin(driver.run())).await;
}

impl StopRequest {
    async fn wait(&self) {
        if !self.is_made.get() {
            self.made.wait().await;
        }
    }

    /// `None` if the relay stops first.
    async fn unless_made<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let stopped = async {
            self.wait().await;
            None
        };
        runtime::race(stopped, async { Some(work.await) }).await
    }
}

impl<S: Sink> Driver<'_, S> {
    async fn run(&mut self) {
        let mut follows_fault = false;
        while let Err(fault) = self.connect_and_deliver(follows_fault).await {
            self.sink.close();
            match fault {
                Fault::Away(cause) | Fault::Blocked(cause) => self.report.retrying(&cause),
                Fault::Stop(cause) => {
                    self.report.stopped(&cause);
                    return self.stop.wait().await;
                }
            }
            self.stop.unless_made(runtime::sleep(self.back_off)).await;
            self.back_off = BACK_OFF_MAX.min(self.back_off * 2);
            follows_fault = true;
        }
    }

    /// Ends well only when the relay stops.
    async fn connect_and_deliver(&mut self, follows_fault: bool) -> Result<(), Fault> {
        let Some(feed) = self.stop.unless_made(Box::pin(self.connect())).await else {
            return Ok(());
        };
        let feed = feed?;
        self.ledger = Ledger::new(feed.token(), follows_fault);
        let outcome = Box::pin(self.deliver(feed)).await;
        if !matches!(outcome, Err(Fault::Away(_))) {
            self.send().await?;
            self.wait_until(Ledger::is_settled).await?;
        }
        outcome
    }

    async fn connect(&mut self) -> Result<ChangeFeed, Fault> {
        let origin = &self.origin;
        // Asked first, so that a new cursor holds its place in the log while the target is away.
        let stored = origin.cursor.resume(&origin.stored, &origin.start).await;
        let start = match self.sink.open().await? {
            Some(own) => own,
            None => stored?,
        };
        let (filter, index) = &origin.filter;
        let setup = Setup {
            tables: std::iter::once((Matcher::new(Arc::clone(filter)), *index)).collect(),
            rules: Arc::clone(&origin.rules),
            needs: self.sink.needs(),
            schemas: origin.schemas.clone(),
            advances_schemas: false,
        };
        Ok(ChangeFeed::open(Rc::clone(&origin.window), setup, start).await?)
    }

    async fn deliver(&mut self, mut feed: ChangeFeed) -> Result<(), Fault> {
        let keeps_transactions = self.sink.needs().markers;
        let (mut may_end, mut last_send) = (true, Instant::now());
        while !(self.stop.is_made.get() && may_end) {
            let advance = feed.advance().await?;
            let mut len = 0;
            if advance == Advance::Change {
                let change = feed.change();
                len = self.sink.take(&change).await?;
                match change.body {
                    Body::Begin => may_end = !keeps_transactions,
                    Body::Commit(_) => may_end = true,
                    Body::Rows(_) | Body::Statement(_) => {}
                }
            }
            self.ledger.gather(len, may_end.then(|| feed.token()));
            let is_due = match advance {
                Advance::Change => self.ledger.is_batch_full(),
                Advance::Pause => last_send.elapsed() >= BATCH_AGE_MAX,
                Advance::Idle => true,
            };
            if is_due {
                self.send().await?;
                self.wait_until(Ledger::has_room).await?;
                last_send = Instant::now();
            }
            match advance {
                Advance::Change => {}
                Advance::Pause => runtime::yield_now().await,
                Advance::Idle if self.ledger.is_settled() => {
                    self.report.delivering();
                    runtime::timeout(IDLE_POLL, self.stop.unless_made(feed.wait())).await;
                }
                Advance::Idle => _ = runtime::timeout(self.next_poll(), feed.wait()).await,
            }
        }
        Ok(())
    }

    async fn send(&mut self) -> Result<(), Fault> {
        match self.ledger.end_batch() {
            Some(end) => self.sink.send(end).await,
            None => Ok(()),
        }
    }

    /// Takes in confirmations, at least once.
    async fn wait_until(&mut self, is_over: fn(&Ledger) -> bool) -> Result<(), Fault> {
        loop {
            if let Some(confirmed) = self.ledger.confirm(self.sink.unconfirmed()?) {
                self.origin.cursor.confirm(confirmed.end);
                self.poll = CONFIRMATION_POLL_MIN;
                if confirmed.len > 0 {
                    self.report.delivering();
                    self.back_off = BACK_OFF_MIN;
                }
            }
            if is_over(&self.ledger) {
                return Ok(());
            }
            runtime::sleep(self.next_poll()).await;
        }
    }

    fn next_poll(&mut self) -> Duration {
        let next = CONFIRMATION_POLL_MAX.min(self.poll * 5 / 4);
        std::mem::replace(&mut self.poll, next)
    }
}

impl From<StoreError> for Fault {
    /// A disk can recover, and a damaged file can be fetched again.
    fn from(error: StoreError) -> Self {
        Self::Blocked(error.to_string())
    }
}

impl From<ChangeError> for Fault {
    fn from(error: ChangeError) -> Self {
        match error {
            ChangeError::Store(error) => error.into(),
            ChangeError::Stopped(stopped) => Self::Stop(stopped.to_string()),
        }
    }
}

impl From<CursorError> for Fault {
    fn from(error: CursorError) -> Self {
        match error {
            CursorError::Store(error) => error.into(),
            lasting => Self::Stop(lasting.to_string()),
        }
    }
}
