//! Moves events from a feed to a client.

use std::sync::Arc;
use std::time::Instant;

use super::{DumpError, Reader, earlier_filter};
use crate::binlog::batch::{Batch, Entry};
use crate::binlog::event::Kind;
use crate::binlog::gtid_event::gtid_of;
use crate::binlog::progress::LogOffset;
use crate::feed::{Feed, ReplicaVisit, Run, Step, read_log};
use crate::filter::Matcher;
use crate::filter::rewrite::{EventSink, Judge, Next, Rewriter};
use crate::runtime;
use crate::serve::mysql::Session;
use crate::serve::mysql::locate::FAILED_OVER;
use crate::serve::mysql::skip::Skipper;
use crate::serve::mysql::stream::{Received, Stream};

/// How much of the log one client goes through before the core's others have a turn.
const TURN_LEN: u64 = 1 << 20;

pub struct Pump<'a> {
    session: &'a Session,
    reader: Reader,
    feed: Feed,
    /// Where the first transaction to send starts.
    first: LogOffset,
    pub skipper: Option<Skipper>,
    pub visit: Option<ReplicaVisit>,
    pub rewriter: Rewriter,
    pub filters: bool,
    /// The earlier filter that began the first transaction, until that has ended.
    pub first_filter: Option<Matcher>,
    /// The client has been sent nothing of a transaction that starts here or later.
    pub sent_until: LogOffset,
    place: Place,
    transaction_start: u64,
    /// Whether transactions have been skipped since the client was last told its position.
    has_skipped: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    Between,
    Sending,
    Skipping,
}

/// Why a run was left before its end.
enum Pause {
    /// The outbox is full, or the filter has changed.
    Resume,
    JumpToFirst,
    RecallXa(String),
}

impl<'a> Pump<'a> {
    pub(super) fn new(session: &'a Session, reader: Reader, feed: Feed, first: LogOffset) -> Self {
        Self {
            session,
            reader,
            feed,
            first,
            skipper: None,
            visit: None,
            rewriter: Rewriter::default(),
            filters: false,
            first_filter: None,
            sent_until: first,
            place: Place::Between,
            transaction_start: first.offset,
            has_skipped: false,
        }
    }

    /// Ends without an error only for a client that stops at the log's end.
    pub async fn run(&mut self, stream: &mut Stream<'_>) -> Result<(), DumpError> {
        if self.first_filter.is_some() {
            self.sent_until.offset += 1;
        }
        // The core may not have heard yet of an end that the client was just told of.
        let last = self
            .session
            .source()
            .log
            .end()
            .map(|end| end.log_offset())
            .unwrap_or_default();
        let (mut last_write, mut turn_len) = (Instant::now(), 0);
        loop {
            let (mut is_idle, timeline) = (false, self.feed.file().timeline);
            match self.feed.next().await? {
                Step::Events(run) => turn_len += self.send_run(run, stream).await?,
                Step::NextFile if self.feed.file().timeline != timeline && !self.reader.by_gtid => {
                    return Err(DumpError::Fatal(FAILED_OVER.into()));
                }
                Step::NextFile => {
                    stream.begin_file(self.feed.file(), false);
                    self.has_skipped = false;
                }
                Step::AtEnd if self.reader.stops_at_end && self.feed.position() >= last => {
                    return Ok(());
                }
                Step::AtEnd => {
                    self.end_skipping(self.feed.position().offset, stream);
                    is_idle = true;
                }
            }
            if turn_len >= TURN_LEN {
                turn_len = 0;
                runtime::yield_now().await;
                // A long stretch that is all filtered must not look like a dead connection.
                if self
                    .reader
                    .heartbeat
                    .is_some_and(|period| last_write.elapsed() >= period)
                {
                    self.heartbeat(stream);
                    stream.outbox.flush().await?;
                    last_write = Instant::now();
                }
            }
            if stream.outbox.needs_flush() || (is_idle && !stream.outbox.is_empty()) {
                stream.outbox.flush().await?;
                last_write = Instant::now();
            }
            if is_idle {
                stream.outbox.rest();
                let Some(period) = self.reader.heartbeat else {
                    self.feed.wait().await;
                    continue;
                };
                let patience = period.saturating_sub(last_write.elapsed());
                if runtime::timeout(patience, self.feed.wait()).await.is_none() {
                    self.heartbeat(stream);
                    last_write = Instant::now();
                }
            }
        }
    }

    fn heartbeat(&mut self, stream: &mut Stream<'_>) {
        // Inside a transaction, one that jumps ahead hangs a parallel 5.7 applier.
        let offset = match self.reader.counts_bytes && self.place == Place::Sending {
            true => stream.counted_offset(),
            false => self.feed.position().offset,
        };
        if stream.received == Received::Nothing {
            stream.heartbeat(offset, self.reader.wants_extras && !self.reader.is_mariadb);
        }
    }

    /// Tells a client that reads by GTID that the stream has moved on to `offset` without it.
    fn end_skipping(&mut self, offset: u64, stream: &mut Stream<'_>) {
        if !std::mem::take(&mut self.has_skipped) {
            return;
        }
        if self.reader.is_mariadb {
            stream.skipped_to(offset);
        } else {
            stream.heartbeat(offset, self.reader.wants_extras);
        }
    }

    /// Returns how many bytes of the log it went through.
    async fn send_run(&mut self, run: Run, stream: &mut Stream<'_>) -> Result<u64, DumpError> {
        let (from, mut count) = (run.batch.start_of(&run.entries()[0]), 0);
        let outcome = self.send_events(&run, &mut count, stream);
        self.feed.consume(run, count);
        self.sent_until = self.sent_until.max(self.feed.position());
        if outcome.is_err() && self.place == Place::Sending {
            // A replica that has none of the transaction can take it whole under a mended filter.
            // MariaDB forgets its part of one when it stops.
            stream.outbox.take_back();
            self.sent_until = self.feed.file().at(self.transaction_start);
        }
        let len = self.feed.position().offset - from;
        match outcome? {
            Pause::Resume => {}
            Pause::JumpToFirst => {
                self.feed.jump(self.first.offset);
                self.has_skipped = true;
            }
            Pause::RecallXa(xid) => {
                let kept = self.was_sent(&xid).await?;
                self.rewriter.recall_xa(xid, kept);
            }
        }
        Ok(len)
    }

    /// Counts in `done` the events that it has dealt with.
    fn send_events(
        &mut self,
        run: &Run,
        done: &mut usize,
        stream: &mut Stream<'_>,
    ) -> Result<Pause, DumpError> {
        let batch = &*run.batch;
        let (session, mut first_filter) = (self.session, self.first_filter.take());
        let is_first = first_filter.is_some();
        let mut shared = session.core.matcher.borrow_mut();
        let mut judge = match &mut first_filter {
            Some(matcher) => Judge {
                matcher,
                subscription: 0,
            },
            None => Judge {
                matcher: &mut shared,
                subscription: session.subscription.index,
            },
        };
        let filters = self.filters && !(is_first && judge.matcher.filter().is_unfiltered(0));
        self.rewriter.begin_batch(batch);
        let mut pause = Pause::Resume;
        while let Some(entry) = run.entries().get(*done) {
            let is_plain = !self.filters && self.skipper.is_none();
            if is_plain && self.send_plain(batch, &run.entries()[*done..], done, stream) {
                match stream.outbox.needs_flush() {
                    true => break,
                    false => continue,
                }
            }
            if self.place == Place::Between || entry.marks.starts_transaction() {
                if self.feed.file().at(batch.start_of(entry)) < self.first && !is_head(entry) {
                    pause = Pause::JumpToFirst;
                    break;
                }
                self.place = self.begin(batch, entry, stream)?;
                self.transaction_start = batch.start_of(entry);
                stream.outbox.mark();
            }
            if self.place == Place::Sending {
                if !filters {
                    self.send_whole(batch, entry, stream);
                } else if let Some(xid) = self.send_filtered(batch, entry, &mut judge, stream)? {
                    pause = Pause::RecallXa(xid);
                    break;
                }
            }
            *done += 1;
            if entry.marks.ends_at_boundary() {
                self.end(entry, stream)?;
                if is_first && entry.marks.ends_transaction() {
                    return Ok(Pause::Resume);
                }
            }
            if !entry.marks.starts_transaction() && stream.outbox.needs_flush() {
                break;
            }
        }
        self.first_filter = first_filter;
        Ok(pause)
    }

    /// Sends as many events as need no decision; false if there are none.
    fn send_plain(
        &mut self,
        batch: &Batch,
        entries: &[Entry],
        done: &mut usize,
        stream: &mut Stream<'_>,
    ) -> bool {
        if stream.received != Received::Nothing {
            return false;
        }
        let count = stream.outbox.stored_events(batch, entries);
        let Some(last) = entries[..count].last() else {
            return false;
        };
        self.place = if last.marks.ends_at_boundary() {
            Place::Between
        } else {
            Place::Sending
        };
        *done += count;
        true
    }

    /// Decides whether the client gets the transaction, or lone event, that starts at `entry`.
    #[inline]
    fn begin(
        &mut self,
        batch: &Batch,
        entry: &Entry,
        stream: &mut Stream<'_>,
    ) -> Result<Place, DumpError> {
        let Some(skipper) = &mut self.skipper else {
            return Ok(Place::Sending);
        };
        if entry.marks.starts_transaction() {
            let gtid = gtid_of(batch.event(entry));
            match gtid.map(|gtid| gtid.map(|gtid| skipper.skips(&gtid))) {
                Ok(Some(true)) => {
                    self.has_skipped = true;
                    return Ok(Place::Skipping);
                }
                Ok(Some(false)) => {}
                Ok(None) => {
                    let cause = "the transaction has no GTID; follow by file and position";
                    return Err(self.stopped(batch, entry, cause));
                }
                Err(cause) => return Err(self.stopped(batch, entry, cause)),
            }
        }
        self.end_skipping(batch.start_of(entry), stream);
        Ok(Place::Sending)
    }

    #[inline]
    fn send_whole(&self, batch: &Batch, entry: &Entry, stream: &mut Stream<'_>) {
        if entry.kind != Kind::ANNOTATE_ROWS || self.reader.wants_extras {
            stream.original(batch, entry);
        }
    }

    /// Returns the id of an XA transaction to recall before the event is tried again.
    #[inline]
    fn send_filtered(
        &mut self,
        batch: &Batch,
        entry: &Entry,
        judge: &mut Judge<'_>,
        stream: &mut Stream<'_>,
    ) -> Result<Option<String>, DumpError> {
        match self.rewriter.event(batch, entry, judge, stream) {
            Ok(Next::RecallXa(xid)) => return Ok(Some(xid)),
            Ok(Next::Realign)
                if self.reader.counts_bytes && stream.received == Received::Nothing =>
            {
                stream.continue_file(self.feed.file(), batch.end_of(entry));
            }
            Ok(_) => {}
            Err(stop) => return Err(self.stopped(batch, entry, stop)),
        }
        Ok(None)
    }

    #[inline]
    fn end(&mut self, entry: &Entry, stream: &mut Stream<'_>) -> Result<(), DumpError> {
        self.place = Place::Between;
        stream.has_rotated = entry.kind == Kind::ROTATE;
        match std::mem::replace(&mut stream.received, Received::Nothing) {
            Received::Nothing | Received::UpTo(_) => Ok(()),
            Received::Bytes(_) | Received::Mismatch => Err(DumpError::Fatal(format!(
                "the replica asks for an offset inside the transaction at {}:{}, where no event \
                 of this subscription starts; point it at the position that it has executed",
                self.feed.file().name,
                self.first.offset
            ))),
        }
    }

    #[cold]
    fn stopped(&self, batch: &Batch, entry: &Entry, cause: impl std::fmt::Display) -> DumpError {
        let (name, offset) = (&self.feed.file().name, batch.start_of(entry));
        let next = match entry.marks.ends_transaction() {
            true => format!(
                " (the next transaction is at offset {})",
                batch.end_of(entry)
            ),
            false => String::new(),
        };
        DumpError::Fatal(format!("stopped at {name}:{offset}: {cause}{next}"))
    }

    /// Whether the client was sent the XA transaction that the next event resolves.
    async fn was_sent(&self, xid: &str) -> Result<bool, DumpError> {
        let (file, offset) = (Arc::clone(self.feed.file()), self.feed.position().offset);
        let seek = move |log: &crate::store::Log| log.seek_offset(&file, offset);
        let (position, _) = read_log(&self.session.source().log, seek).await?;
        // Prepared before the log began: the client has it from elsewhere, or will say so.
        let Some(xa) = position.progress.prepared.get(xid) else {
            return Ok(true);
        };
        let earlier = match self.visit {
            Some(visit) => earlier_filter(self.session, visit, xa.at).await?,
            None => None,
        };
        let kept = match earlier {
            Some(mut matcher) => Judge {
                matcher: &mut matcher,
                subscription: 0,
            }
            .keeps(xa),
            None => {
                let matcher = &mut self.session.core.matcher.borrow_mut();
                Judge {
                    matcher,
                    subscription: self.session.subscription.index,
                }
                .keeps(xa)
            }
        };
        kept.map_err(|error| DumpError::Fatal(format!("stopped at {position}: {error}")))
    }
}

/// Whether the event is one of those that open a file, which every client by GTID gets.
fn is_head(entry: &Entry) -> bool {
    matches!(
        entry.kind,
        Kind::PREVIOUS_GTIDS | Kind::MARIADB_GTID_LIST | Kind::START_ENCRYPTION
    )
}
