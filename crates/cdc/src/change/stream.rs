//! The change stream's state machine: it alternates between prescanning a transaction and
//! delivering it.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use binlog::batch::{Batch, BatchEntry};
use binlog::format::FormatDescription;
use binlog::gtid::{Gtid, GtidSet};
use binlog::gtid_event::gtid_of;
use binlog::plain::PlainTransaction;
use binlog::position::LogOffset;
use binlog::query::QueryEvent;
use binlog::scan::EventScanner;
use bytes::Bytes;

use super::decoder::{ChangeDecoder, DecodeStep};
use super::prescan::{TxnOutcome, TxnPrescan};
use super::rules::{ChangeRules, ConsumerNeeds};
use super::segment::{Segment, SegmentBuilder};
use super::skipper::TxnSkipper;
use super::splitter::{FileBatch, TxnSlice, TxnSplitter};
use super::{Change, ResumeToken, StreamError, TableSelection};
use crate::counter::is_boundary;
use crate::executed::{ExecutedState, TxnTracker};
use crate::filter::Matcher;
use crate::schema::SchemaHistory;
use crate::snapshot::{EntryBody, SnapshotEntry, SnapshotPlan};

/// What a stream delivers, and where it finds schemas.
pub struct StreamConfig {
    pub tables: TableSelection,
    pub rules: Arc<ChangeRules>,
    pub needs: ConsumerNeeds,
    pub schemas: SchemaHistory,
    /// Whether the stream must apply its DDL to `schemas`, because no ingest does.
    pub advances_schemas: bool,
}

/// What the driver of a [`ChangeStream`] must do next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamStep {
    /// [`ChangeStream::change`] has the next change.
    Change,
    /// [`ChangeStream::supply`] the next batch. The stream has released the last one, unless a
    /// transaction continues past it.
    Read,
    /// [`ChangeStream::supply`] a batch that starts at this transaction boundary.
    ReadFrom(LogOffset),
    /// A schema is still being read from the source. Try again when the schema history changes.
    Wait,
}

/// Where a reader wants a stream to end.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StopCondition {
    /// Before the first transaction that does not end by this point.
    Offset(LogOffset),
    /// Before the first transaction that was committed in this second since 1970, or later.
    Time(i64),
    /// After the last of these transactions.
    Executed(GtidSet),
}

enum StreamPhase {
    Prescanning,
    /// Prescanning the first phase, which starts here, of the XA transaction that is being
    /// committed.
    PrescanningPrepared(LogOffset),
    Delivering,
    /// Delivering a transaction that was too large to hold, by reading it again.
    Rereading,
    /// Delivering a snapshot entry that has no rows, at a position in this file.
    Entry(Arc<SnapshotEntry>, Arc<str>, Arc<FormatDescription>),
}

/// Turns batches of events into the committed changes that one consumer receives.
pub struct ChangeStream {
    splitter: TxnSplitter,
    skipper: TxnSkipper,
    prescan: TxnPrescan,
    tracker: TxnTracker,
    decoder: ChangeDecoder,
    history: Option<SchemaHistory>,
    phase: StreamPhase,
    /// Everything before it has been delivered or skipped.
    token: ResumeToken,
    /// The token that follows the current transaction.
    end: ResumeToken,
    /// Its GTID. For the rows of an XA transaction, that of its commit.
    gtid: Option<Gtid>,
    /// The XA COMMIT that follows the transaction being delivered.
    xa_commit: VecDeque<TxnSlice>,
    /// The slice that the decoder is working on.
    slice: Option<TxnSlice>,
    pub(super) segments: SegmentBuilder,
    /// A slice whose DDL must not be applied before the segments are delivered.
    postponed: Option<TxnSlice>,
    /// In a fork, the slices of its segment that are still to come, last first.
    loaded: Vec<TxnSlice>,
    /// Set in a fork while it may take the plain path.
    pauses_between_txns: bool,
    stopped: Option<StreamError>,
    has_warned_of_sources: bool,
}

impl ChangeStream {
    /// `executed` is the log's state at `start.at`, where the first batch must begin.
    pub fn new(config: StreamConfig, start: ResumeToken, executed: ExecutedState) -> Self {
        Self {
            history: config.advances_schemas.then(|| config.schemas.clone()),
            ..Self::with_decoder(ChangeDecoder::new(config), start, executed)
        }
    }

    fn with_decoder(decoder: ChangeDecoder, start: ResumeToken, executed: ExecutedState) -> Self {
        Self {
            splitter: TxnSplitter::default(),
            skipper: TxnSkipper::default(),
            prescan: TxnPrescan::default(),
            tracker: TxnTracker::new(executed),
            history: None,
            decoder,
            phase: StreamPhase::Prescanning,
            token: start,
            end: start,
            gtid: None,
            xa_commit: VecDeque::new(),
            slice: None,
            segments: SegmentBuilder::default(),
            postponed: None,
            loaded: Vec::new(),
            pauses_between_txns: false,
            stopped: None,
            has_warned_of_sources: false,
        }
    }

    /// A stream with the same settings, for [`ChangeStream::load`].
    pub(super) fn fork(&self) -> Self {
        Self::with_decoder(self.decoder.fork(), self.token, ExecutedState::default())
    }

    /// Starts a fork on `segment`, wherever it was. It asks for a batch at the segment's end.
    pub(super) fn load(&mut self, segment: &Segment) {
        self.decoder.reset();
        self.move_to(ResumeToken::before(segment.start));
        (self.splitter, self.slice, self.stopped) = (TxnSplitter::default(), None, None);
        self.tracker = TxnTracker::new(segment.executed.clone());
        self.loaded = segment.slices.iter().rev().cloned().collect();
    }

    /// Resumes after the last change, and after whatever has been skipped since.
    pub fn token(&self) -> ResumeToken {
        self.token
    }

    /// Whether the current transaction, or else the next one, lies beyond `until`.
    #[inline]
    pub fn is_beyond(&self, until: &StopCondition) -> bool {
        let (executed, is_between) = (
            self.tracker.executed(),
            matches!(self.phase, StreamPhase::Prescanning),
        );
        match until {
            StopCondition::Offset(at) if is_between => self.token.at >= *at,
            StopCondition::Offset(at) => self.end.at > *at,
            StopCondition::Time(time) => i64::from(executed.timestamp) >= *time,
            StopCondition::Executed(gtids) => {
                executed.gtids.contains_all(gtids)
                    && (is_between || !self.gtid.is_some_and(|gtid| gtids.contains(&gtid)))
            }
        }
    }

    /// Gives the stream the `entries` of a batch. Files are numbered as in [`LogOffset`].
    pub fn supply(
        &mut self,
        file: u64,
        file_name: Arc<str>,
        batch: Arc<Batch>,
        entries: Range<usize>,
    ) {
        self.skipper.begin_batch(&batch);
        self.splitter.supply(file, file_name, batch, entries);
    }

    /// Gives the stream a snapshot's entry in place of the batch that it has asked for. The stream
    /// must have been given every event before the entry's position, and none after it. `events` are
    /// those of its chunk, and `file` is the file of its position.
    pub fn supply_entry(
        &mut self,
        entry: Arc<SnapshotEntry>,
        events: &Bytes,
        (file_name, format): (Arc<str>, Arc<FormatDescription>),
    ) -> Result<(), StreamError> {
        (self.token, self.end) = (self.token.max(entry.start()), entry.end());
        self.prescan.reset();
        self.decoder.begin(self.token, self.end, Vec::new(), false);
        let EntryBody::Rows(chunk) = &entry.body else {
            self.phase = StreamPhase::Entry(entry, file_name, format);
            return Ok(());
        };
        self.decoder.begin_chunk(&entry, chunk);
        self.phase = StreamPhase::Delivering;
        let batch = EventScanner::for_payload(&format).scan(events);
        let Some(batch) = batch.ok().filter(|it| it.bytes().len() == events.len()) else {
            let error = StreamError {
                file: file_name.to_string(),
                offset: entry.at.offset,
                cause: "a snapshot's chunk is not valid; cancel the snapshot, and request it again"
                    .into(),
            };
            return Err(self.stopped.insert(error).clone());
        };
        let range = 0..batch.entries().len();
        let source = Arc::new(FileBatch::of_snapshot(entry.at, file_name, batch));
        self.slice = Some(TxnSlice { source, range });
        Ok(())
    }

    /// Whether it is delivering a snapshot's entry, and not a transaction of the log.
    pub fn is_in_snapshot(&self) -> bool {
        !matches!(self.phase, StreamPhase::Prescanning) && self.end.snapshot_entry != 0
    }

    pub fn schemas(&self) -> &SchemaHistory {
        self.decoder.schemas()
    }

    /// The tables that are not completely copied.
    pub fn snapshot_plan(&self) -> &SnapshotPlan {
        self.decoder.plan()
    }

    /// `plan` must include exactly the entries before the stream's token.
    pub fn set_snapshot_plan(&mut self, plan: SnapshotPlan) {
        self.decoder.set_plan(plan);
    }

    /// Omits the tables that `filter` does not pass. Call it when the stream asks for a batch
    /// between transactions, or before its first step.
    pub fn set_snapshot_filter(&mut self, filter: Option<Matcher>) {
        self.decoder.set_snapshot_filter(filter);
        self.skipper.clear_verdicts();
    }

    /// Warns about rules that name tables which the log has not shown. Call it once, at the log's
    /// end.
    pub fn check_rules(&self) {
        self.check_rules_with(std::iter::empty());
    }

    pub(super) fn check_rules_with<'a>(&'a self, forks: impl Iterator<Item = &'a Self>) {
        (self.decoder).check_rules(forks.map(|it| &it.decoder), self.token.at);
    }

    /// The change that the last [`StreamStep::Change`] announced.
    #[inline]
    pub fn change(&self) -> Change<'_> {
        self.decoder.change(self.tracker.executed())
    }

    /// Runs until the driver must act. After an error it repeats that error, and a new stream can
    /// retry from [`ChangeStream::token`].
    pub fn advance(&mut self) -> Result<StreamStep, StreamError> {
        loop {
            if let Some(step) = self.advance_or_pause()? {
                return Ok(step);
            }
        }
    }

    /// Like [`ChangeStream::advance`], but returns `None` after a bounded amount of decompression,
    /// so that the thread can do other work in between.
    pub fn advance_or_pause(&mut self) -> Result<Option<StreamStep>, StreamError> {
        if let Some(stopped) = &self.stopped {
            return Err(stopped.clone());
        }
        self.step()
            .inspect_err(|stopped| self.stopped = Some(stopped.clone()))
    }

    /// As [`ChangeStream::advance`] for a fork, but passes the changes to `take` until it declines
    /// one. Moves `taken` past those that it has accepted.
    pub(super) fn run(
        &mut self,
        taken: &mut ResumeToken,
        mut take: impl FnMut(&Change<'_>) -> bool,
    ) -> Result<StreamStep, StreamError> {
        self.pauses_between_txns = self.decoder.has_plain_path();
        let step = loop {
            match self.advance_or_pause() {
                Ok(None)
                    if matches!(self.phase, StreamPhase::Prescanning)
                        && self.pauses_between_txns =>
                {
                    self.run_plain(&mut take);
                }
                Ok(None) => continue,
                Ok(Some(StreamStep::Change)) if take(&self.change()) => {}
                Ok(Some(step)) => break Ok(step),
                Err(error) => break Err(error),
            }
            *taken = self.token;
        };
        self.pauses_between_txns = false;
        step
    }

    fn step(&mut self) -> Result<Option<StreamStep>, StreamError> {
        loop {
            if let Some(slice) = &mut self.slice {
                match self.decoder.advance(slice, self.tracker.executed())? {
                    DecodeStep::Change(token) => {
                        self.token = token;
                        return Ok(Some(StreamStep::Change));
                    }
                    DecodeStep::Wait => return Ok(Some(StreamStep::Wait)),
                    DecodeStep::EndOfSlice => self.slice = None,
                }
            }
            if let StreamPhase::Entry(entry, file_name, format) = &self.phase {
                match self.decoder.advance_entry(entry, (file_name, format))? {
                    DecodeStep::Change(token) => {
                        self.token = token;
                        return Ok(Some(StreamStep::Change));
                    }
                    DecodeStep::Wait => return Ok(Some(StreamStep::Wait)),
                    DecodeStep::EndOfSlice => self.move_to(self.end),
                }
            }
            if matches!(self.phase, StreamPhase::Delivering) {
                self.slice = (self.prescan.held.pop_front()).or_else(|| self.xa_commit.pop_front());
                if self.slice.is_none() {
                    self.move_to(self.end);
                    if self.pauses_between_txns {
                        return Ok(None);
                    }
                }
                continue;
            }
            if self.segments.has_closed() {
                return Ok(None);
            }
            if let Some(slice) = self.postponed.take() {
                self.prescan(slice)?;
                continue;
            }
            if matches!(self.phase, StreamPhase::Prescanning) && self.take_plain()? {
                continue;
            }
            if !self.splitter.decompress_ahead()? {
                return Ok(None);
            }
            let Some(slice) = self.splitter.next_slice()? else {
                if let Some(slice) = self.loaded.pop() {
                    self.skipper.begin_batch(&slice.source.batch);
                    self.splitter.supply_slice(slice);
                    return Ok(None);
                }
                return Ok(Some(
                    self.splitter
                        .seek_target()
                        .map_or(StreamStep::Read, StreamStep::ReadFrom),
                ));
            };
            if matches!(self.phase, StreamPhase::Rereading) {
                if slice.boundary().is_some() {
                    self.phase = StreamPhase::Delivering;
                }
                self.slice = Some(slice);
            } else if self.history.is_some() && self.segments.is_busy() && slice.may_have_ddl() {
                self.postponed = Some(slice);
                return Ok(None);
            } else {
                self.prescan(slice)?;
            }
        }
    }

    /// In a fork, passes the changes of plain transactions to `take`, for as long as it accepts
    /// them. [`ChangeStream::advance`] continues wherever it stops.
    #[inline]
    pub(super) fn run_plain(&mut self, take: &mut impl FnMut(&Change<'_>) -> bool) {
        let Some((source, unread)) = self.splitter.unread() else {
            return;
        };
        let (batch, decoder) = (&*source.batch, &mut self.decoder);
        decoder.begin_plain();
        while let entries @ [first, ..] = &batch.entries()[unread.clone()]
            && self.token == ResumeToken::before(source.at(batch.start_of(first)))
            && let Some(PlainTransaction {
                entries: events @ [.., last],
                ..
            }) = PlainTransaction::find(batch, entries, BatchEntry::is_plain_change)
            && let Ok(gtid) = gtid_of(batch.event(first))
            && decoder.rules().takes_source(gtid.as_ref())
        {
            // The general path may count the transaction again, which is harmless in a fork.
            self.tracker
                .commit_plain(gtid.as_ref(), batch.event(last).timestamp());
            let gtids = (gtid, &self.tracker.executed().gtids);
            match decoder.decode_plain((source, events), gtids, &mut self.token, take) {
                Some(()) => unread.start += events.len(),
                None => break,
            }
        }
        decoder.finish();
    }

    /// The fast path for plain transactions, which need no prescan. Skips those that change only
    /// excluded tables, and starts on the next. Returns false if the next is not plain.
    #[inline]
    fn take_plain(&mut self) -> Result<bool, StreamError> {
        let Some((source, unread)) = self.splitter.unread() else {
            return Ok(false);
        };
        let batch = &*source.batch;
        while let entries @ [first, ..] = &batch.entries()[unread.clone()]
            && self.token.at == source.at(batch.start_of(first))
            && let Some((events @ [.., last], is_excluded)) =
                self.skipper
                    .find_plain(batch, entries, self.decoder.selection())
        {
            let gtid = gtid_of(batch.event(first)).map_err(|cause| source.stop(first, cause))?;
            self.tracker
                .commit_plain(gtid.as_ref(), batch.event(last).timestamp());
            let (start, end) = (unread.start, source.at(batch.end_of(last)));
            unread.start += events.len();
            if (!is_excluded || self.segments.is_busy())
                && !self.decoder.is_copying()
                && (self.segments).admits(self.token, (end, batch.end()), self.tracker.executed())
            {
                self.segments.push(source, start..unread.start);
                self.segments.end_transaction(end);
                self.token = ResumeToken::before(end);
                match self.segments.has_closed() {
                    true => return Ok(true),
                    false => continue,
                }
            }
            // A stream that resumes inside the transaction must still deliver its COMMIT.
            if is_excluded && is_boundary(self.token) {
                #[cfg(any(test, fuzzing))]
                crate::fuzzing::reached(crate::fuzzing::FastPath::SkippedTransaction);
                self.token = ResumeToken::before(end);
                continue;
            }
            #[cfg(any(test, fuzzing))]
            crate::fuzzing::reached(crate::fuzzing::FastPath::PlainTransaction);
            self.prescan.gtid = gtid;
            self.prescan.hold(TxnSlice {
                source: Arc::clone(source),
                range: start..unread.start,
            });
            self.finish_prescan(end, None);
            return Ok(true);
        }
        Ok(false)
    }

    fn prescan(&mut self, slice: TxnSlice) -> Result<(), StreamError> {
        let source = &*slice.source;
        let is_prepared = matches!(self.phase, StreamPhase::PrescanningPrepared(_));
        if slice.starts_at_boundary() && !is_prepared {
            // A transaction that is still open was cut off by a crash, and never committed.
            let at = source.at(source.batch.start_of(&slice.entries()[0]));
            if at != self.token.at {
                self.token = ResumeToken::before(at);
            }
            self.prescan.reset();
        }
        let mut prepared_at = None;
        for entry in slice.entries() {
            if self.tracker.ignores(entry) {
                self.prescan.count();
                continue;
            }
            let event = source.batch.event(entry);
            self.prescan
                .observe(event)
                .map_err(|cause| source.stop(entry, cause))?;
            if is_prepared {
                continue;
            }
            if let TxnOutcome::CommitsXa(xid) = &self.prescan.outcome {
                prepared_at = self.tracker.executed().prepared.get(xid).map(|xa| xa.at);
                if prepared_at.is_none() && self.takes_source() {
                    return Err(source.stop(entry, unknown_prepare(xid)));
                }
            }
            if let Some(schemas) = self.history.as_ref().filter(|_| entry.kind.is_statement()) {
                let (at, format) = (
                    source.at(source.event_info(entry).offset),
                    source.batch.format(),
                );
                QueryEvent::parse(event)
                    .and_then(|query| match query.control() {
                        Some(_) => Ok(()),
                        None => {
                            schemas.apply(at, &source.file_name, &query, format, entry.txn_flags)
                        }
                    })
                    .map_err(|cause| source.stop(entry, cause))?;
            }
            if !source.is_decompressed() {
                (self.tracker.observe(source.file, &source.batch, entry))
                    .map_err(|bad| source.stop(entry, bad.cause))?;
            }
        }
        let (boundary, is_outside) = (slice.boundary(), slice.entries()[0].txn_flags.is_outside());
        self.prescan.hold(slice);
        match (boundary, &self.phase) {
            (None, _) => {}
            (Some(_), &StreamPhase::PrescanningPrepared(start)) => self.deliver(start),
            (Some(end), _) if is_outside => self.move_to(ResumeToken::before(end)),
            (Some(end), _) => {
                if !self.try_add_to_segment(end) {
                    self.finish_prescan(end, prepared_at);
                }
            }
        }
        Ok(())
    }

    /// Leaves the prescanned transaction that ends at `end` to a fork, if it can.
    fn try_add_to_segment(&mut self, end: LogOffset) -> bool {
        let (prescan, executed) = (&self.prescan, self.tracker.executed());
        let is_added = !prescan.is_special
            && prescan.outcome == TxnOutcome::Committed
            && !self.decoder.is_copying()
            && (prescan.held.back()).is_some_and(|last| {
                (self.segments).admits(self.token, (end, last.source.batch.end()), executed)
            });
        if is_added {
            for slice in &prescan.held {
                self.segments.push(&slice.source, slice.range.clone());
            }
            self.segments.end_transaction(end);
            self.move_to(ResumeToken::before(end));
        }
        is_added
    }

    fn finish_prescan(&mut self, end: LogOffset, prepared_at: Option<LogOffset>) {
        let end = ResumeToken::before(end);
        (self.end, self.gtid) = (end, self.prescan.gtid);
        match prepared_at {
            _ if !self.takes_source() => {
                let has_source = matches!(self.prescan.gtid, Some(Gtid::MySql(..)));
                if !has_source && !mem::replace(&mut self.has_warned_of_sources, true) {
                    tracing::warn!(
                        "include_gtid_sources excludes transactions that have no MySQL GTID"
                    );
                }
                self.move_to(end);
            }
            Some(start) => {
                self.xa_commit = mem::take(&mut self.prescan.held);
                self.prescan.reset();
                self.splitter.seek(start);
                self.phase = StreamPhase::PrescanningPrepared(start);
            }
            None if self.prescan.outcome == TxnOutcome::Committed => self.deliver(self.token.at),
            None => self.move_to(end),
        }
    }

    fn takes_source(&self) -> bool {
        self.decoder
            .rules()
            .takes_source(self.prescan.gtid.as_ref())
    }

    /// Starts delivering the prescanned transaction that begins at `start`.
    fn deliver(&mut self, start: LogOffset) {
        let is_two_phase = !self.xa_commit.is_empty();
        let rolled_back = mem::take(&mut self.prescan.rolled_back);
        let resume = ResumeToken {
            snapshot_entry: 0,
            ..self.token
        };
        self.decoder
            .begin(resume, self.end, rolled_back, is_two_phase);
        self.phase = StreamPhase::Delivering;
        if self.prescan.held.is_empty() {
            self.splitter.seek(start);
            self.phase = StreamPhase::Rereading;
        }
    }

    /// Moves on to the transaction at `next`.
    fn move_to(&mut self, next: ResumeToken) {
        if self.decoder.finish() {
            self.splitter.seek(next.at);
        }
        self.token = next;
        self.prescan.reset();
        self.phase = StreamPhase::Prescanning;
    }
}

fn unknown_prepare(xid: &str) -> String {
    format!(
        "XA transaction {xid} commits here, but its changes were logged before this log begins; \
         start at the file that holds its XA PREPARE, or after this commit to continue without them"
    )
}
