//! What a sink needs from the relay that hosts it: changes, a cursor, and a place to report.
//!
//! These are trait objects, so that all sink code is compiled in this crate. Only
//! [`ChangeSource`] is called for each change, and its calls do not allocate.

use std::any::Any;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use binlog::format::FormatDescription;
use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::change::parallel::{EncoderFactory, ParallelStream};
use cdc::change::rules::ChangeRules;
use cdc::change::{Checkpoint, ResumeToken, StreamConfig};
use cdc::counter::Counts;
use cdc::epoch::Epoch;
use cdc::filter::TableFilter;
use cdc::schema::SchemaHistory;
use jiff::tz::TimeZone;
use tokio::sync::watch;

use crate::SinkError;
pub use crate::keyed::journal::JournalRecord;

/// A boxed future that stays on its thread.
pub type LocalFuture<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// The subscription that a sink delivers, and its links to the relay.
pub struct SinkContext {
    /// The subscription's name.
    pub name: String,
    pub schemas: SchemaHistory,
    /// The shared filter, and the subscription's index in it.
    pub filter: (Arc<TableFilter>, usize),
    pub rules: Arc<ChangeRules>,
    pub time_zone: TimeZone,
    /// That of the leader, in a cluster.
    pub epoch: Option<Epoch>,
    /// The subscription's `start` setting, for messages. `None` if it starts with a snapshot.
    pub start: Option<String>,
    pub log: Rc<dyn SinkLog>,
    pub source: Rc<dyn SinkSource>,
    pub cursor: Rc<dyn SinkCursor>,
    pub status: Rc<dyn SinkStatus>,
    /// Changes at each reload. The sink then refreshes what it has cached about its target.
    pub reloads: watch::Receiver<()>,
    /// Called before each connection. If it returns true, the sink returns so that the relay can
    /// restart it with the new secrets.
    pub secrets_have_changed: Box<dyn Fn() -> Result<bool, String>>,
}

/// An open stream of the subscription's changes.
pub trait ChangeSource {
    /// Moves to the next change. It may wait for the disk, but never for the source server. After
    /// `Pending`, no other method may be called until it has returned `Ready`.
    fn poll_advance(&mut self, task: &mut Context<'_>) -> Poll<Result<SourceStep, SinkError>>;

    /// Has the current change and its resume token.
    fn stream(&mut self) -> &mut ParallelStream;

    /// Completes when there may be more to read. Cancel safe.
    fn wait(&self) -> LocalFuture<'_, ()>;
}

/// The result of [`ChangeSource::poll_advance`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceStep {
    /// The stream has a new change.
    Change,
    /// The stream has changes that one of the sink's encoders has encoded.
    Encoded,
    /// A batch of the log is finished. The caller should yield to other tasks.
    Pause,
    /// The end of the log is reached.
    AtEnd,
    /// A table's schema is still being fetched from the source server.
    AwaitingSchema,
}

/// The binlog that the relay has stored for the subscription's source.
pub trait SinkLog {
    /// The stream starts later than `start` if a snapshot of every table does.
    fn open_changes(
        &self,
        config: StreamConfig,
        start: ResumeToken,
        encoders: Option<EncoderFactory>,
    ) -> LocalFuture<'_, Result<Box<dyn ChangeSource>, SinkError>>;

    /// Converts `token` for storage in a target. `has_gtids` says whether the latest transaction
    /// had a GTID.
    fn checkpoint(
        &self,
        token: ResumeToken,
        has_gtids: bool,
    ) -> LocalFuture<'_, Result<Checkpoint, SinkError>>;

    /// The number of the newest file with this name.
    fn file_number(&self, name: &str) -> Option<u64>;

    /// The format of the newest file.
    fn latest_format(&self) -> Option<FormatDescription>;

    /// `None` until the relay has connected to the source.
    fn source_server(&self) -> Option<SourceServer>;
}

/// Queries on the source server.
pub trait SinkSource {
    /// Returns once later queries see every transaction before `at`, and the schema history has
    /// every DDL that they see.
    fn wait_until_visible(&self, at: LogOffset) -> LocalFuture<'_, Result<(), SinkError>>;

    /// The rows in the text protocol, with stored bytes and times in UTC. `None` if they take more
    /// than `len_max` bytes.
    fn select(
        &self,
        statement: String,
        len_max: usize,
    ) -> LocalFuture<'_, Result<Option<ResultRows>, SinkError>>;
}

pub type ResultRows = Vec<Vec<u8>>;

/// Identifies the source server, so that a sink can tell whether its target is the same server.
pub struct SourceServer {
    pub server_id: u32,
    /// `None` for MariaDB.
    pub uuid: Option<String>,
    /// `host:port`.
    pub address: String,
}

/// The sink's position in the relay's data directory. All futures are cancel safe.
///
/// A position in the target normally takes precedence. After `binrelay seek` or `binrelay step`,
/// the cursor overrides it until the target has stored a new one.
pub trait SinkCursor {
    /// The end of what is confirmed. `None` until [`SinkCursor::resume`] has found the start.
    fn token(&self) -> Option<ResumeToken>;

    /// Confirms everything before `token`. Never moves the cursor back.
    fn confirm(&self, token: ResumeToken);

    /// Moves the cursor in either direction.
    fn move_to(&self, token: ResumeToken);

    /// Waits until the log has reached the cursor, or the `start` of a new cursor, and returns it.
    fn resume(&self) -> LocalFuture<'_, Result<ResumeToken, SinkError>>;

    /// Where to resume given the target's `checkpoint`, and whether the cursor overrides it.
    fn resume_from(
        &self,
        checkpoint: Checkpoint,
    ) -> LocalFuture<'_, Result<(ResumeToken, bool), SinkError>>;

    /// Whether an operator has moved the cursor, and the target has stored nothing since.
    fn has_override(&self) -> bool;

    /// Whether an operator has moved the cursor, and the sink has not connected since.
    fn was_moved(&self) -> bool;

    /// Whether the cursor overrides the position that the target holds.
    fn overrides(&self, in_target: Option<ResumeToken>) -> LocalFuture<'_, bool>;

    /// Call it once the target has stored a position after an override.
    fn end_override(&self) -> LocalFuture<'_, ()>;

    /// Whether any position of this cursor is on disk.
    fn has_been_saved(&self) -> bool;

    /// Completes once the current position is on disk.
    fn wait_until_saved(&self) -> LocalFuture<'_, ()>;

    /// Records the transaction that `binrelay step` would skip: an offset in it, and the error.
    fn set_blocked_txn(&self, blocked: Option<(LogOffset, &str)>);

    /// Has a snapshot copy these tables again, except those that one will copy after `at` anyway.
    fn request_copy(
        &self,
        tables: Vec<TableName>,
        at: ResumeToken,
    ) -> LocalFuture<'_, Result<(), SinkError>>;

    /// Whether a snapshot has yet to finish the table at `at`, and if so, whether it has begun.
    fn planned_copy(&self, table: &TableName, at: ResumeToken) -> Option<bool>;

    /// `None` if no record was ever saved. Blocks.
    fn load_journal(&self) -> Result<Option<JournalRecord>, SinkError>;

    /// Blocks until the record is on disk, and in a cluster also in ZooKeeper.
    fn save_journal(&self, record: &JournalRecord) -> Result<(), SinkError>;
}

/// What `binrelay status` and the metrics show about a sink.
pub trait SinkStatus {
    fn set_state(&self, state: &SinkState);

    fn set_position(&self, position: LogOffset);

    /// Shows `reason` until the result is dropped.
    fn begin_wait(&self, reason: String) -> Box<dyn Any>;

    /// Counts the confirmed changes between two offsets.
    fn count_confirmed(&self, from: LogOffset, to: LogOffset, counts: Counts<u64>);

    fn count_skipped_row(&self);

    fn count_dead_lettered_row(&self);

    /// Marks `table` as drifted, and returns whether the mark is new. Blocks to save a new mark.
    fn mark_drift(&self, table: &str, cause: &str) -> Result<bool, SinkError>;

    /// Removes the table's mark, if it has one. Blocks then.
    fn clear_drift(&self, table: &str) -> Result<(), SinkError>;
}

/// Whether a sink is working, and if not, why.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SinkState {
    Delivering,
    Retrying(String),
    Stopped(String),
}
