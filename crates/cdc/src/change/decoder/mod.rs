//! Turns the events of a committed transaction into the changes that a subscription wants.

mod plain;
mod rewritten;
mod rows;
mod snapshot;
mod statements;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use binlog::batch::BatchEntry;
use binlog::event::EventType;
use binlog::gtid_event::{self, CommitOrder, MariaGtidEvent};
use binlog::position::LogOffset;
use binlog::reader::ByteReader;
use binlog::rows::{Operation, RowBlock};

pub(crate) use self::rewritten::RewrittenRows;
pub(super) use self::rows::visible_operation;
use super::rules::{ChangeRules, Skip};
use super::splitter::{FileBatch, TxnSlice};
use super::statement::{CanalEventType, StatementChange};
use super::tables::{MappedTables, awaits_table_list};
use super::{
    Change, ChangeBody, CopyState, EventInfo, ResumeToken, Rows, StreamConfig, StreamError,
    TableSelection, TxnInfo,
};
use crate::counter::is_boundary;
use crate::executed::ExecutedState;
use crate::filter::ConsumerKind;
use crate::filter::expression::EntryHeader;
use crate::limits;
use crate::snapshot::{ChunkMarks, SnapshotPlan};

/// Why [`ChangeDecoder::advance`] has returned.
pub(super) enum DecodeStep {
    Change(ResumeToken),
    Wait,
    /// The slice has no more events.
    EndOfSlice,
}

enum PendingBody {
    Begin,
    Commit(u64),
    /// The rows are in the decoder's `block`.
    Rows {
        table: usize,
        table_id: u64,
        operation: Operation,
        start: ResumeToken,
        marks: ChunkMarks,
    },
    Statement(Box<StatementChange>),
    Snapshot(Box<snapshot::PendingEvent>),
}

struct PendingChange {
    content: PendingBody,
    place: EventInfo,
    token: ResumeToken,
}

/// The decoder's state for one transaction.
#[derive(Default)]
struct TxnDelivery {
    /// The changes up to here were delivered before the stream resumed.
    resume: ResumeToken,
    /// The token that follows the transaction.
    end: ResumeToken,
    /// The index of the current event in the transaction.
    event: u64,
    /// The ranges of events that were rolled back, last first.
    rolled_back: Vec<Range<u64>>,
    is_two_phase: bool,
    /// Between BEGIN and COMMIT.
    is_open: bool,
    /// BEGIN is held back until the first change that passes.
    begin: Option<PendingChange>,
    has_delivered: bool,
    /// The SQL of the rows that follow. It is held back until their tables are known.
    text: Option<statements::RowsQuery>,
    /// The variables of the statement that follows.
    context: Vec<PendingChange>,
    /// Whether `block` has more rows of the current event.
    in_rows: bool,
    /// Of the current event's table.
    copy_state: CopyState,
}

/// Decodes and filters one prescanned transaction at a time.
pub(super) struct ChangeDecoder {
    config: StreamConfig,
    tables: MappedTables,
    plan: SnapshotPlan,
    block: RowBlock,
    /// Fills `block` for a table with masks or conditions.
    rewritten: RewrittenRows,
    delivery: TxnDelivery,
    transaction: TxnInfo,
    /// BEGIN's default database, if statement text has to be filtered.
    database: Vec<u8>,
    file_name: Arc<str>,
    ready: VecDeque<PendingChange>,
    /// Whether `advance` has already returned the first of `ready`.
    is_announced: bool,
}

impl ChangeDecoder {
    pub(super) fn new(mut config: StreamConfig) -> Self {
        if config.needs.is_mirror || config.needs.shadow_tables {
            config.tables.consumer_kind = ConsumerKind::Replica;
        }
        Self {
            config,
            tables: MappedTables::default(),
            plan: SnapshotPlan::default(),
            block: RowBlock::new(limits::get()),
            rewritten: RewrittenRows::new(),
            delivery: TxnDelivery::default(),
            transaction: TxnInfo::default(),
            database: Vec::new(),
            file_name: Arc::default(),
            ready: VecDeque::new(),
            is_announced: false,
        }
    }

    pub(super) fn rules(&self) -> &ChangeRules {
        &self.config.rules
    }

    pub(super) fn selection(&mut self) -> &mut TableSelection {
        &mut self.config.tables
    }

    /// A decoder with the same settings, for transactions that no snapshot affects.
    pub(super) fn fork(&self) -> Self {
        let config = StreamConfig {
            tables: self.config.tables.fork(),
            rules: Arc::clone(&self.config.rules),
            needs: self.config.needs,
            schemas: self.config.schemas.clone(),
            advances_schemas: false,
        };
        Self {
            tables: self.tables.fork(),
            ..Self::new(config)
        }
    }

    /// Whether a snapshot affects the transactions that follow.
    #[inline]
    pub(super) fn is_copying(&self) -> bool {
        !self.plan.is_empty() || self.config.tables.has_snapshot_filter()
    }

    /// Warns about column rules that match nothing at `at`, nor in the rows that this decoder and
    /// its `forks` have seen.
    pub(super) fn check_rules<'a>(&'a self, forks: impl Iterator<Item = &'a Self>, at: LogOffset) {
        let seen = forks.chain([self]).flat_map(|it| it.tables.seen());
        for warning in (self.rules().columns).unmatched_besides(seen, &self.config.schemas, at) {
            tracing::warn!("{warning}");
        }
    }

    /// Discards the changes of an unfinished transaction.
    pub(super) fn reset(&mut self) {
        self.finish();
        self.ready.clear();
        self.is_announced = false;
    }

    /// Starts on the transaction from `resume.at` to `end`. With `is_two_phase` that is an XA
    /// COMMIT, and the events of its prepare come first.
    pub(super) fn begin(
        &mut self,
        resume: ResumeToken,
        end: ResumeToken,
        mut rolled_back: Vec<Range<u64>>,
        is_two_phase: bool,
    ) {
        rolled_back.reverse();
        self.delivery = TxnDelivery {
            resume,
            end,
            rolled_back,
            is_two_phase,
            has_delivered: !is_boundary(resume),
            ..TxnDelivery::default()
        };
        self.transaction = TxnInfo {
            time_zone: std::mem::take(&mut self.transaction.time_zone),
            ..TxnInfo::default()
        };
        self.database.clear();
        self.tables.end_statement();
    }

    /// Releases the transaction, and returns whether it had two phases.
    pub(super) fn finish(&mut self) -> bool {
        self.block.close();
        self.rewritten.close();
        std::mem::take(&mut self.delivery).is_two_phase
    }

    #[inline]
    pub(super) fn change<'a>(&'a self, executed: &'a ExecutedState) -> Change<'a> {
        let current = &self.ready[0];
        let body = match current.content {
            PendingBody::Begin => ChangeBody::Begin,
            PendingBody::Commit(xid) => ChangeBody::Commit(xid),
            PendingBody::Statement(ref statement) => ChangeBody::Statement(statement),
            PendingBody::Snapshot(ref event) => ChangeBody::Snapshot(event.view(&self.tables)),
            PendingBody::Rows {
                table,
                table_id,
                operation,
                start,
                marks,
            } => ChangeBody::Rows(Rows {
                layout: self
                    .tables
                    .get(table)
                    .layout()
                    .expect("rows are cut by a layout"),
                operation,
                table_id,
                start,
                copy_state: self.delivery.copy_state,
                marks,
                block: &self.block,
                numbers: &self.rewritten.numbers,
                tables: &self.tables,
                table,
            }),
        };
        Change {
            body,
            file: &self.file_name,
            event_info: current.place,
            transaction: &self.transaction,
            gtids: &executed.gtids,
            commit_time: match current.token.snapshot_entry {
                0 => executed.timestamp,
                _ => current.place.timestamp,
            },
            token: current.token,
        }
    }

    /// Consumes events from the start of `slice` until there is a change.
    pub(super) fn advance(
        &mut self,
        slice: &mut TxnSlice,
        executed: &ExecutedState,
    ) -> Result<DecodeStep, StreamError> {
        let source = &*slice.source;
        if !Arc::ptr_eq(&self.file_name, &source.file_name) {
            self.file_name = Arc::clone(&source.file_name);
        }
        if std::mem::take(&mut self.is_announced) {
            self.ready.pop_front();
        }
        loop {
            if let Some(item) = self.ready.front() {
                self.is_announced = true;
                return Ok(DecodeStep::Change(item.token));
            }
            let Some(entry) = source.batch.entries()[slice.range.clone()].first() else {
                return Ok(DecodeStep::EndOfSlice);
            };
            let current = CurrentEvent {
                source,
                entry,
                executed,
            };
            if !self
                .event(current)
                .map_err(|cause| source.stop(entry, cause.0))?
            {
                return Ok(DecodeStep::Wait);
            }
            if self.delivery.in_rows {
                continue;
            }
            if entry.txn_flags.ends_statement() {
                self.tables.end_statement();
                self.delivery.text = None;
            }
            if self.delivery.is_open
                && entry.txn_flags.ends_transaction()
                && !source.is_decompressed()
            {
                self.commit(current, 0)
                    .map_err(|cause| source.stop(entry, cause.0))?;
            }
            self.delivery.event += 1;
            slice.range.start += 1;
        }
    }

    /// Returns false if the event has to wait for a schema.
    #[inline]
    fn event(&mut self, current: CurrentEvent<'_>) -> Result<bool, StopCause> {
        let (batch, kind) = (&current.source.batch, current.entry.kind);
        let event = batch.event(current.entry);
        match kind {
            EventType::TABLE_MAP => {
                // MySQL 5.1 logged a lone statement on a MyISAM table without BEGIN.
                self.open(current)?;
                self.tables
                    .map(event, batch.format(), &mut self.config.tables)?;
            }
            EventType::XID => self.commit(current, ByteReader::new(event.body()).u64()?)?,
            _ if kind.is_rows() => return self.rows(current),
            _ if kind.is_gtid() => {
                self.transaction.gtid = gtid_event::gtid_of(event)?;
                self.transaction.order = CommitOrder::of(event);
                if kind == EventType::MARIADB_GTID {
                    let opening = MariaGtidEvent::parse(event)?;
                    if !opening.is_standalone() {
                        self.transaction.xa = opening.xa_id();
                        self.open(current)?;
                    }
                }
            }
            _ if !self.config.needs.rows_only
                && awaits_table_list(&self.config.rules, &self.config.schemas, current.entry) =>
            {
                return Ok(false);
            }
            _ if kind.is_statement() => self.statement(current)?,
            _ if kind.is_statement_text() => self.keep_rows_query(current),
            _ if kind.is_statement_context() => self.keep_context(current)?,
            _ => {}
        }
        Ok(true)
    }

    #[inline]
    fn open(&mut self, current: CurrentEvent<'_>) -> Result<(), StopCause> {
        if !std::mem::replace(&mut self.delivery.is_open, true)
            && !self.delivery.has_delivered
            && self.takes_marker(current, "TRANSACTIONBEGIN")?
        {
            self.delivery.begin = Some(self.item(current, PendingBody::Begin));
        }
        Ok(())
    }

    fn commit(&mut self, current: CurrentEvent<'_>, xid: u64) -> Result<(), StopCause> {
        self.delivery.is_open = false;
        if self.delivery.has_delivered
            && !self.is_already_delivered()
            && self.takes_marker(current, "TRANSACTIONEND")?
        {
            let mut item = self.item(current, PendingBody::Commit(xid));
            if !self.delivery.is_two_phase {
                item.token = self.delivery.end;
            }
            self.ready.push_back(item);
        }
        Ok(())
    }

    /// Queues a change, after the BEGIN if that is still held back.
    #[inline]
    fn deliver(&mut self, item: PendingChange) {
        if let Some(begin) = self.delivery.begin.take() {
            self.ready.push_back(begin);
        }
        self.ready.push_back(item);
        self.delivery.has_delivered = true;
    }

    /// A change that covers the whole current event.
    #[inline]
    fn item(&self, current: CurrentEvent<'_>, content: PendingBody) -> PendingChange {
        PendingChange {
            content,
            place: current.source.event_info(current.entry),
            token: self.token(self.delivery.event + 1, 0),
        }
    }

    #[inline]
    fn token(&self, event: u64, row: u32) -> ResumeToken {
        let resume = self.delivery.resume;
        ResumeToken {
            event,
            row,
            ..resume
        }
    }

    /// Whether the current event was delivered before the stream resumed.
    #[inline]
    fn is_already_delivered(&self) -> bool {
        self.delivery.event < self.delivery.resume.event
    }

    #[inline]
    fn is_rolled_back(&mut self) -> bool {
        let TxnDelivery {
            rolled_back, event, ..
        } = &mut self.delivery;
        while rolled_back.pop_if(|range| range.end <= *event).is_some() {}
        rolled_back
            .last()
            .is_some_and(|range| range.contains(event))
    }

    #[inline]
    fn takes_marker(&self, current: CurrentEvent<'_>, entry_type: &str) -> Result<bool, StopCause> {
        // The header of BEGIN or END has no event type, which protobuf reads as this default.
        let facts = || {
            current.facts(
                current.source.event_info(current.entry),
                entry_type,
                CanalEventType::Update,
                "",
                "",
            )
        };
        Ok(self.config.needs.markers
            || self.config.needs.counts_transactions
            || (!self.config.needs.no_markers
                && !self.rules().skips(Skip::Transaction)
                && self.meets_conditions(current, facts)?))
    }

    /// Whether an entry passes every `where` expression. `facts` is called only if there is one.
    #[inline(always)]
    fn meets_conditions<'a>(
        &self,
        current: CurrentEvent<'_>,
        facts: impl FnOnce() -> EntryHeader<'a>,
    ) -> Result<bool, StopCause> {
        Ok(self.rules().conditions.is_empty() || self.evaluate_conditions(current, facts())?)
    }

    fn evaluate_conditions(
        &self,
        current: CurrentEvent<'_>,
        facts: EntryHeader<'_>,
    ) -> Result<bool, StopCause> {
        let mut conditions = self.rules().conditions.iter();
        let reads_gtid = conditions.clone().any(|it| it.reads_gtid());
        let gtids = reads_gtid.then(|| current.executed.gtids.to_string());
        let gtid = gtids.as_deref().unwrap_or_default();
        let facts = EntryHeader { gtid, ..facts };
        Ok(conditions.try_fold(true, |all, it| it.passes(&facts).map(|one| all && one))?)
    }
}

/// The event that is being decoded, and its context.
#[derive(Clone, Copy)]
struct CurrentEvent<'a> {
    source: &'a FileBatch,
    entry: &'a BatchEntry,
    executed: &'a ExecutedState,
}

impl<'a> CurrentEvent<'a> {
    /// What `where` expressions see of an entry, except its GTIDs.
    fn facts(
        &self,
        place: EventInfo,
        entry_type: &'a str,
        event_type: CanalEventType,
        database: &'a str,
        table: &'a str,
    ) -> EntryHeader<'a> {
        EntryHeader {
            entry_type,
            event_type: event_type.name(),
            database,
            table,
            file: &self.source.file_name,
            offset: place.offset,
            server_id: place.server_id,
            execute_time_ms: u64::from(place.timestamp) * 1000,
            event_length: place.len.into(),
            gtid: "",
        }
    }

    fn at(&self) -> LogOffset {
        self.source.at(self.source.event_info(self.entry).offset)
    }
}

/// Why the stream stops at the current event.
struct StopCause(String);

impl<T: std::fmt::Display> From<T> for StopCause {
    #[cold]
    fn from(cause: T) -> Self {
        Self(cause.to_string())
    }
}
