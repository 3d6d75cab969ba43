//! Keeps a source's schema history in step with its log.
//!
//! DDL is applied when its transaction ends. Schemas that the log does not describe are fetched
//! from the source while ingest waits. The result therefore belongs to a position ahead of the log,
//! and is applied when the log reaches that position.

mod fetch;
mod inherited;
mod session;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use binlog::FIRST_EVENT;
use binlog::batch::{Batch, TxnFlags};
use binlog::position::LogOffset;
use binlog::query::QueryEvent;
use binlog::table::TableName;
use cdc::schema::record::{FetchedSchema, SchemaEntry, SchemaRecord};
use cdc::schema::{Lineage, SchemaSource};
pub(crate) use fetch::read_schemas;
pub(crate) use inherited::SharedSchemas;
pub(super) use session::SchemaConnection;

use self::fetch::{FetchResult, SourcePosition};
use self::inherited::InheritedSchemas;
use super::IngestError;
use crate::client::Connection;
use crate::store::{Log, LogFile, LogPosition, ReloadRequest, SchemaJournal, StoreError};

/// How long ingest waits for one round of fetching. The first round gets longer, since the rows of
/// a table cannot be decoded if DDL changes it before its schema is fetched.
const ROUND_TIME: Duration = Duration::from_secs(1);
const SEED_TIME: Duration = Duration::from_secs(5);
const ROUND_TABLES_MAX: usize = 2000;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_DELAY: Duration = Duration::from_secs(3);

pub(crate) struct SchemaFollower {
    journal: Arc<SchemaJournal>,
    directory: PathBuf,
    /// The last point between transactions, in the log and at the source.
    reached: (LogOffset, SourcePosition),
    /// The statements of the open transaction.
    staged: Vec<SchemaRecord>,
    /// Applied in memory, and not yet handed to the journal.
    entered: Vec<SchemaRecord>,
    pending: Option<PendingSchemas>,
    inherited: Option<InheritedSchemas>,
    /// What another history knows of the time before the log, for the tables that are yet to be
    /// fetched.
    lineages: HashMap<TableName, Lineage>,
    /// The tables that had rows while fetched schemas were pending. They go first in the next
    /// round.
    active: HashSet<Arc<TableName>>,
    /// The reload requests that have been taken up and whose files are still there.
    taken: HashSet<PathBuf>,
    next_poll: Instant,
    /// After a failure.
    not_before: Instant,
    /// The last failure that was logged.
    reported: String,
}

/// Fetched schemas whose position the log has not reached yet.
struct PendingSchemas {
    answer: FetchResult,
    /// Where the log passed the position before it.
    since: Option<LogOffset>,
    requests: Vec<PathBuf>,
}

struct FetchRequest {
    tables: Vec<TableName>,
    lists_all_tables: bool,
    requests: Vec<PathBuf>,
}

impl SchemaFollower {
    /// Loads the history and brings it up to the log's end.
    pub(crate) fn open(log: &Log) -> Result<Self, StoreError> {
        let journal = Arc::new(SchemaJournal::open(log)?);
        journal.schemas().set_source(SchemaSource::Available);
        let through = journal.through();
        let mut follower = Self {
            journal,
            directory: log.directory().to_owned(),
            reached: (through, SourcePosition::default()),
            staged: Vec::new(),
            entered: Vec::new(),
            pending: None,
            inherited: None,
            lineages: HashMap::new(),
            active: HashSet::new(),
            taken: HashSet::new(),
            next_poll: Instant::now(),
            not_before: Instant::now(),
            reported: String::new(),
        };
        for file in log
            .files()
            .iter()
            .filter(|file| file.number >= through.file)
        {
            let start = if file.number == through.file {
                through.offset
            } else {
                0
            };
            let (mut scanner, end) = (
                file.scanner(start.max(file.body_start())),
                log.readable_len(file),
            );
            while scanner.offset() < end {
                follower.observe(file, &file.read_batch(&mut scanner, end)?);
            }
            follower.staged.clear();
            follower.advance_to(file, end);
        }
        Ok(follower)
    }

    pub(crate) fn journal(&self) -> &Arc<SchemaJournal> {
        &self.journal
    }

    /// Applies `shared` when the log reaches their position, unless its `end` has passed that.
    pub(crate) fn inherit(&mut self, mut shared: SharedSchemas, end: Option<LogPosition>) {
        self.inherit_lineages(std::mem::take(&mut shared.lineages));
        let executed = end
            .as_ref()
            .map(|it| it.executed.gtids.clone())
            .unwrap_or_default();
        let mut inherited = InheritedSchemas { shared, executed };
        if !end.is_some_and(|end| inherited.is_reached(&end.file, end.offset)) {
            self.inherited = Some(inherited);
        }
    }

    /// Column rules follow renames and copies, which the source cannot tell of.
    pub(crate) fn inherit_lineages(&mut self, lineages: Vec<(TableName, Lineage)>) {
        self.lineages = lineages.into_iter().collect();
    }

    fn add_lineage(&mut self, fetched: &mut SchemaEntry) {
        if let SchemaEntry::Table {
            name,
            schema,
            lineage,
        } = fetched
            && let Some(inherited) = self.lineages.get(name)
        {
            lineage.merge(inherited);
            lineage.merge(&self.journal.schemas().lineage(name));
            if matches!(
                schema,
                FetchedSchema::Definition { .. } | FetchedSchema::Absent
            ) {
                self.lineages.remove(name);
            }
        }
    }

    /// Must see each batch before any reader can.
    pub(crate) fn observe(&mut self, file: &LogFile, batch: &Batch) {
        if self.pending.is_some() && self.active.len() < ROUND_TABLES_MAX {
            self.active.extend(batch.tables().iter().cloned());
        }
        // With a backlog, the pending schemas lie many batches ahead.
        let nears_answer = (self.pending.as_ref())
            .is_some_and(|it| fetch::position(&file.name, batch.end()) >= it.answer.before);
        let mut boundary = None;
        for entry in batch.entries() {
            if let Some(inherited) = &mut self.inherited {
                inherited.observe(batch, entry);
            }
            if entry.txn_flags.starts_transaction() {
                self.staged.clear();
            }
            if entry.kind.is_statement() && entry.txn_flags != TxnFlags::COMMON_BEGIN {
                let at = file.at(batch.start_of(entry));
                let record = QueryEvent::parse(batch.event(entry))
                    .and_then(|query| {
                        SchemaRecord::of_statement(
                            at,
                            &file.name,
                            &query,
                            batch.format(),
                            entry.txn_flags,
                        )
                    })
                    .unwrap_or_else(|cause| {
                        tracing::error!(
                            "the schema history is missing the statement at {}:{}: {cause}",
                            file.name,
                            at.offset
                        );
                        None
                    });
                // What a crash cut off the log comes a second time.
                self.staged.extend(record.filter(|_| at >= self.reached.0));
            }
            if entry.txn_flags.ends_at_boundary() {
                if !entry.txn_flags.ends_transaction() {
                    self.staged.clear();
                }
                boundary = Some(batch.end_of(entry));
                if !self.staged.is_empty() || nears_answer || self.inherited.is_some() {
                    self.advance_to(file, batch.end_of(entry));
                }
            }
        }
        boundary.inspect(|&offset| self.advance_to(file, offset));
    }

    pub(crate) fn begin_file(&mut self, file: &LogFile) {
        self.staged.clear();
        self.advance_to(file, file.body_start());
    }

    /// Before a failover. If damage has set the log's end back, the next server sends the
    /// statements beyond it again, at other positions.
    pub(crate) fn rewind_to(&mut self, end: LogOffset) -> Result<(), StoreError> {
        if self.reached.0 > end {
            self.entered.retain(|record| record.at < end);
            self.journal.truncate(end)?;
            self.reached = (end, SourcePosition::default());
        }
        Ok(())
    }

    /// Schemas from the previous server belong to a position that the log will never reach.
    pub(crate) fn discard_pending(&mut self) {
        self.pending = None;
        self.taken.clear();
    }

    /// Records that the log is complete up to `offset`.
    fn advance_to(&mut self, file: &LogFile, offset: u64) {
        if let Some(since) = file.lost_from.filter(|_| self.reached.0.file < file.number) {
            let (at, place) = (file.at(0), format!("{}:{FIRST_EVENT}", file.name));
            for fact in self.journal.schemas().invalidations(since, &place) {
                self.enter(SchemaRecord { at, entry: fact });
            }
            self.next_poll = Instant::now();
        }
        self.reached = self
            .reached
            .max((file.at(offset), fetch::position(&file.name, offset)));
        for record in std::mem::take(&mut self.staged) {
            self.enter(record);
            // The sooner a table is asked about, the less likely it is to have changed again.
            self.next_poll = Instant::now();
        }
        let is_seeded = || self.journal.schemas().is_seeded();
        self.inherited
            .take_if(|it| it.precedes(file) || is_seeded());
        if let Some(inherited) = self.inherited.take_if(|it| it.is_reached(file, offset)) {
            let at = self.reached.0;
            // The log has every statement from here on.
            self.lineages.clear();
            (inherited.shared.entries.into_iter())
                .for_each(|entry| self.enter(SchemaRecord { at, entry }));
        }
        self.flush();
    }

    fn enter(&mut self, record: SchemaRecord) {
        self.journal.schemas().enter(&record);
        self.entered.push(record);
    }

    /// Applies the pending schemas if the log has reached them, and hands what is new to the
    /// journal.
    fn flush(&mut self) {
        let (at, position) = self.reached;
        let mut requests = Vec::new();
        if let Some(pending) = self
            .pending
            .as_mut()
            .filter(|it| position >= it.answer.before)
        {
            let since = *pending.since.get_or_insert(at);
            if let Some(mut pending) = self.pending.take_if(|it| position >= it.answer.after) {
                self.journal
                    .schemas()
                    .retain_current(&mut pending.answer.facts, since);
                for mut fact in pending.answer.facts {
                    self.add_lineage(&mut fact);
                    self.enter(SchemaRecord { at, entry: fact });
                }
                requests = pending.requests;
            }
        }
        self.journal.advance(at, &mut self.entered);
        if !requests.is_empty() {
            self.journal.remove_when_saved(&mut requests);
        }
    }

    fn next_request(&mut self) -> Option<FetchRequest> {
        if self.pending.is_some() || Instant::now() < self.next_poll.max(self.not_before) {
            return None;
        }
        let schemas = self.journal.schemas();
        let active = self.active.drain().filter(|name| schemas.is_wanted(name));
        let mut request = FetchRequest {
            tables: active
                .map(Arc::unwrap_or_clone)
                .chain(schemas.wanted(ROUND_TABLES_MAX))
                .collect(),
            lists_all_tables: !schemas.is_seeded(),
            requests: Vec::new(),
        };
        let waiting = ReloadRequest::pending(&self.directory).unwrap_or_else(|error| {
            self.report(format!("cannot read a request to reload schemas: {error}"));
            Vec::new()
        });
        self.taken
            .retain(|taken| waiting.iter().any(|(path, _)| path == taken));
        for (path, reload) in waiting
            .into_iter()
            .filter(|(path, _)| !self.taken.contains(path))
        {
            request.lists_all_tables |= reload.tables.is_empty();
            request.tables.splice(..0, reload.tables);
            request.requests.push(path);
        }
        if request.tables.is_empty() && !request.lists_all_tables {
            self.next_poll = Instant::now() + POLL_INTERVAL;
            return None;
        }
        Some(request)
    }

    async fn fetch(
        &mut self,
        connection: &mut Connection,
        request: FetchRequest,
    ) -> Result<(), IngestError> {
        // The names in the statements before the seed are to be read by this setting too.
        if request.lists_all_tables
            && let Some(setting) = connection.variable("lower_case_table_names").await?
        {
            self.enter(SchemaRecord {
                at: self.reached.0,
                entry: SchemaEntry::FoldsCase(setting != "0"),
            });
        }
        let time = if self.journal.schemas().is_seeded() {
            ROUND_TIME
        } else {
            SEED_TIME
        };
        let answer =
            fetch::fetch(connection, request.tables, request.lists_all_tables, time).await?;
        if answer.hit_lock_timeout {
            self.not_before = Instant::now() + RETRY_DELAY;
        }
        self.journal.schemas().set_source(SchemaSource::Available);
        self.reported.clear();
        self.taken.extend(request.requests.iter().cloned());
        self.pending = Some(PendingSchemas {
            answer,
            since: None,
            requests: request.requests,
        });
        self.flush();
        Ok(())
    }

    fn fail(&mut self, source: &str, error: &IngestError) {
        let cause = format!("the schemas cannot be read from source {source}: {error}");
        if matches!(error, IngestError::Client(error) if fetch::is_denial(error)) {
            self.journal
                .schemas()
                .set_source(SchemaSource::Unavailable(cause.clone()));
        }
        self.not_before = Instant::now() + RETRY_DELAY;
        self.report(cause);
    }

    fn report(&mut self, message: String) {
        if message != self.reported {
            tracing::warn!("{message} (will keep trying)");
            self.reported = message;
        }
    }
}
