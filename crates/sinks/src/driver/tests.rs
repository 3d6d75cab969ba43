//! Tests the driver between an in-memory log and targets that fail at random.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Poll};

use binlog::batch::Batch;
use binlog::format::FormatDescription;
use binlog::scan::EventScanner;
use cdc::change::parallel::{EncoderFactory, ParallelStep};
use cdc::change::rules::ConsumerNeeds;
use cdc::change::{Change, ChangeStream, Checkpoint, ResumeToken, StreamStep};
use cdc::filter::{TableFilter, TableRules};
use cdc::sample::SampleSource;
use fastrand::Rng;

use super::*;
use crate::host::{
    JournalRecord, LocalFuture, ResultRows, SinkCursor, SinkLog, SinkSource, SinkState, SinkStatus,
    SourceServer,
};

/// Every fourth transaction has one rows event, and the others have two.
const TRANSACTIONS: usize = 200;
const ROWS: usize = TRANSACTIONS / 4 * 7;

/// A log of one batch, and a cursor that no operator moves.
struct Relay {
    batch: Arc<Batch>,
    cursor: Cell<ResumeToken>,
    confirmed: Notify,
}

struct Source {
    stream: ParallelStream,
    unread: Option<Arc<Batch>>,
}

impl ChangeSource for Source {
    fn poll_advance(&mut self, _: &mut Context<'_>) -> Poll<Result<SourceStep, SinkError>> {
        if self.stream.advance()? == ParallelStep::Stream(StreamStep::Change) {
            return Poll::Ready(Ok(SourceStep::Change));
        }
        let Some(batch) = self.unread.take() else {
            return Poll::Ready(Ok(SourceStep::AtEnd));
        };
        let entries = batch.index_from(self.stream.token().at.offset)..batch.entries().len();
        if !entries.is_empty() {
            self.stream
                .main()
                .supply(0, "binlog".into(), batch, entries);
        }
        Poll::Ready(Ok(SourceStep::Pause))
    }

    fn stream(&mut self) -> &mut ParallelStream {
        &mut self.stream
    }

    fn wait(&self) -> LocalFuture<'_, ()> {
        Box::pin(std::future::pending())
    }
}

fn ready<T: 'static>(value: T) -> LocalFuture<'static, T> {
    Box::pin(std::future::ready(value))
}

#[rustfmt::skip]
impl SinkLog for Relay {
    fn open_changes(&self, config: StreamConfig, start: ResumeToken, _: Option<EncoderFactory>)
    -> LocalFuture<'_, Result<Box<dyn ChangeSource>, SinkError>> {
        let stream = ParallelStream::new(ChangeStream::new(config, start, Default::default()));
        ready(Ok(Box::new(Source { stream, unread: Some(Arc::clone(&self.batch)) }) as _))
    }
    fn checkpoint(&self, _: ResumeToken, _: bool)
    -> LocalFuture<'_, Result<Checkpoint, SinkError>> { unreachable!("only sinks call it") }
    fn file_number(&self, _: &str) -> Option<u64> { None }
    fn latest_format(&self) -> Option<FormatDescription> { None }
    fn source_server(&self) -> Option<SourceServer> { None }
}

#[rustfmt::skip]
impl SinkSource for Relay {
    fn wait_until_visible(&self, _: LogOffset) -> LocalFuture<'_, Result<(), SinkError>> { unreachable!("only sinks call it") }
    fn select(&self, _: String, _: usize)
    -> LocalFuture<'_, Result<Option<ResultRows>, SinkError>> { unreachable!("only sinks call it") }
}

#[rustfmt::skip]
impl SinkCursor for Relay {
    fn token(&self) -> Option<ResumeToken> { Some(self.cursor.get()) }
    fn confirm(&self, token: ResumeToken) {
        self.cursor.update(|it| it.max(token));
        self.confirmed.notify_one();
    }
    fn move_to(&self, token: ResumeToken) { self.cursor.set(token) }
    fn resume(&self) -> LocalFuture<'_, Result<ResumeToken, SinkError>> { ready(Ok(self.cursor.get())) }
    fn resume_from(&self, _: Checkpoint)
    -> LocalFuture<'_, Result<(ResumeToken, bool), SinkError>> { unreachable!("only sinks call it") }
    fn has_override(&self) -> bool { false }
    fn was_moved(&self) -> bool { false }
    fn overrides(&self, _: Option<ResumeToken>) -> LocalFuture<'_, bool> { ready(false) }
    fn end_override(&self) -> LocalFuture<'_, ()> { ready(()) }
    fn has_been_saved(&self) -> bool { true }
    fn wait_until_saved(&self) -> LocalFuture<'_, ()> { ready(()) }
    fn set_blocked_txn(&self, _: Option<(LogOffset, &str)>) {}
    fn request_copy(&self, _: Vec<binlog::table::TableName>, _: ResumeToken) -> LocalFuture<'_, Result<(), SinkError>> {
        unreachable!("only a mirror asks")
    }

    fn planned_copy(&self, _: &binlog::table::TableName, _: ResumeToken) -> Option<bool> {
        None
    }

    fn load_journal(&self) -> Result<Option<JournalRecord>, SinkError> { Ok(None) }
    fn save_journal(&self, _: &JournalRecord) -> Result<(), SinkError> { Ok(()) }
}

#[rustfmt::skip]
impl SinkStatus for Relay {
    fn clear_drift(&self, _: &str) -> Result<(), SinkError> {
        Ok(())
    }

    fn set_state(&self, state: &SinkState) { assert!(!matches!(state, SinkState::Stopped(_)), "{state:?}") }
    fn set_position(&self, _: LogOffset) {}
    fn begin_wait(&self, _: String) -> Box<dyn Any> { Box::new(()) }
    fn count_confirmed(&self, from: LogOffset, to: LogOffset, _: Counts<u64>) { assert!(from <= to) }
    fn count_skipped_row(&self) {}
    fn count_dead_lettered_row(&self) {}
    fn mark_drift(&self, _: &str, _: &str) -> Result<bool, SinkError> { Ok(false) }
}

/// What the target keeps across connections.
#[derive(Default)]
struct TargetState {
    rows: Vec<ResumeToken>,
    end: Option<ResumeToken>,
    errors: usize,
}

/// Stores batches late, and loses those that wait whenever it fails.
struct Target<'a> {
    stored: &'a RefCell<TargetState>,
    /// Like a database: whole transactions, each batch stored with the cursor.
    is_transactional: bool,
    relay_cursor: Rc<Relay>,
    random: Rng,
    is_in_transaction: bool,
    batch: Vec<ResumeToken>,
    waiting: VecDeque<(Vec<ResumeToken>, ResumeToken)>,
}

impl Target<'_> {
    fn fail_sometimes(&mut self, error: fn(String) -> SinkError) -> Result<(), SinkError> {
        let mut stored = self.stored.borrow_mut();
        if stored.errors < 6 && self.random.u8(..60) == 0 {
            stored.errors += 1;
            return Err(error("injected".into()));
        }
        Ok(())
    }
}

impl Sink for Target<'_> {
    fn needs(&self) -> ConsumerNeeds {
        ConsumerNeeds {
            rows_only: true,
            whole_values: true,
            markers: self.is_transactional,
            ..ConsumerNeeds::default()
        }
    }

    async fn open(&mut self) -> Result<Option<ResumeToken>, SinkError> {
        Ok(self.stored.borrow().end.filter(|_| self.is_transactional))
    }

    async fn take(&mut self, change: &Change<'_>) -> Result<usize, SinkError> {
        self.fail_sometimes(SinkError::Blocked)?;
        match change.body {
            ChangeBody::Rows(rows) => self.batch.push(rows.start),
            body => self.is_in_transaction = matches!(body, ChangeBody::Begin),
        }
        Ok(100_000)
    }

    async fn send(&mut self, end: ResumeToken) -> Result<(), SinkError> {
        assert!(!(self.is_transactional && self.is_in_transaction));
        self.waiting
            .push_back((std::mem::take(&mut self.batch), end));
        Ok(())
    }

    async fn unconfirmed(&mut self) -> Result<usize, SinkError> {
        let mut stored = self.stored.borrow_mut();
        assert!(stored.end.is_none() || self.relay_cursor.token() <= stored.end);
        for (rows, end) in self
            .waiting
            .drain(..self.random.usize(..=self.waiting.len()))
        {
            stored.rows.extend(rows);
            stored.end = stored.end.max(Some(end));
        }
        drop(stored);
        // So the driver may never hear of what was just stored.
        for _ in 0..4 {
            self.fail_sometimes(SinkError::Transient)?;
        }
        Ok(self.waiting.len())
    }

    async fn wait(&self) {
        tokio::task::yield_now().await;
    }

    async fn close(&mut self) {
        self.is_in_transaction = false;
        self.batch.clear();
        self.waiting.clear();
    }
}

/// Where each row that reached the target lies in the log.
async fn deliver(seed: u64, is_transactional: bool) -> Vec<ResumeToken> {
    let mut sample = SampleSource::new(1).unwrap();
    (0..TRANSACTIONS).for_each(|_| sample.add_transaction());
    let first = binlog::MAGIC.len() + sample.format().event().bytes().len();
    let mut scanner = EventScanner::new(sample.format().clone().into(), first as u64);
    let batch = Arc::new(scanner.scan(&sample.take()).unwrap());
    let [start, end] = [batch.start(), batch.end()]
        .map(|offset| ResumeToken::before(LogOffset { file: 0, offset }));
    let relay = Rc::new(Relay {
        batch,
        cursor: Cell::new(start),
        confirmed: Notify::new(),
    });
    let filter = TableFilter::compile(&[TableRules::default()]).unwrap();
    let context = SinkContext {
        epoch: None,
        name: "s".into(),
        schemas: Default::default(),
        filter: (filter.into(), 0),
        rules: Arc::default(),
        time_zone: jiff::tz::TimeZone::UTC,
        start: Some("earliest".into()),
        log: relay.clone(),
        source: relay.clone(),
        cursor: relay.clone(),
        status: relay.clone(),
        reloads: tokio::sync::watch::channel(()).1,
        secrets_have_changed: Box::new(|| Ok(false)),
    };
    let stored = RefCell::default();
    let target = Target {
        stored: &stored,
        is_transactional,
        relay_cursor: Rc::clone(&relay),
        random: Rng::with_seed(seed),
        is_in_transaction: false,
        batch: Vec::new(),
        waiting: VecDeque::new(),
    };
    let caught_up = async {
        while relay.cursor.get() < end {
            relay.confirmed.notified().await;
        }
    };
    let reporter = Reporter::new(&context);
    let running = Box::pin(run(target, context, &reporter, caught_up));
    (timeout(Duration::from_secs(120), running).await).expect("the cursor reaches the end");
    assert!(stored.borrow().errors > 0);
    stored.into_inner().rows
}

#[test]
fn every_row_arrives_and_first_arrivals_are_in_order() {
    for seed in 0..3 {
        let mut rows = crate::block_on(Box::pin(deliver(seed, false))).unwrap();
        let mut latest = None;
        rows.retain(|&row| {
            let is_new = Some(row) > latest;
            latest = latest.max(Some(row));
            is_new
        });
        assert_eq!(rows.len(), ROWS, "seed {seed}");
    }
}

#[test]
fn a_sink_with_its_own_cursor_gets_whole_transactions_exactly_once() {
    for seed in 0..3 {
        let rows = crate::block_on(Box::pin(deliver(seed, true))).unwrap();
        assert!(rows.is_sorted_by(|a, b| a < b), "seed {seed}");
        assert_eq!(rows.len(), ROWS, "seed {seed}");
    }
}
