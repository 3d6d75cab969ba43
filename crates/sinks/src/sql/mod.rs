//! The sink for MySQL, MariaDB and PostgreSQL.
//!
//! A batch is applied when it is sent, and commits together with its position. So after any error,
//! even a lost reply to COMMIT, the target itself says where to resume.

mod add_column;
mod apply;
mod binding;
mod check;
pub(crate) mod compare;
mod drift;
mod events;
mod fencing;
mod fold;
mod idempotent;
mod json;
mod mirror;
mod mysql;
mod names;
mod nontransactional;
mod own_rows;
mod parallel;
mod position;
mod postgres;
mod session;
pub mod settings;
mod stale_keys;
mod statements;
mod table;
mod target;
mod text;
pub mod undo;
mod value;
mod verify;
mod writer;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use binlog::position::LogOffset;
use cdc::change::Checkpoint;
use cdc::change::rules::{ChangeRules, ConsumerNeeds};
use cdc::change::{Change, ResumeToken};
use cdc::epoch::Epoch;
use cdc::filter::TableFilter;
use cdc::schema::SchemaHistory;

pub(super) use self::check::check;
use self::fencing::SinkLocks;
pub(super) use self::position::read_checkpoint;
use self::session::SqlSession;
use self::settings::{OnConflict, QualifiedName, SqlSettings};
use self::value::ValueConverter;
use super::reporter::Reporter;
use super::{Sink, SinkContext, SinkError};
use crate::host::{SinkCursor, SinkLog};
use crate::reporter::WaitGuard;

/// Lengths are reported to the driver in units of this many bytes, which makes batches larger.
/// Large batches fold better and commit less often, and only one is in memory at a time.
const BATCH_SCALE: usize = 24;

/// The state that all sessions of one sink share.
struct SqlContext {
    name: String,
    epoch: Option<Epoch>,
    settings: SqlSettings,
    converter: ValueConverter,
    log: Rc<dyn SinkLog>,
    cursor: Rc<dyn SinkCursor>,
    schemas: SchemaHistory,
    filter: (Arc<TableFilter>, usize),
    rules: Arc<ChangeRules>,
    reporter: Rc<Reporter>,
    /// The position that the target held before `binrelay seek` moved it back.
    rewound_from: Cell<Option<LogOffset>>,
}

impl SqlContext {
    /// Warns if an operator has moved the position back from `stored`.
    fn record_rewind(&self, stored: &Checkpoint, (start, is_overruled): (ResumeToken, bool)) {
        let end = self.log.file_number(&stored.file).map(|file| LogOffset {
            file,
            offset: stored.offset,
        });
        if is_overruled && end.is_some_and(|end| start.at < end) {
            self.rewound_from.set(end.max(self.rewound_from.get()));
            self.reporter.warn(&format!(
                "`binrelay seek` went back from {stored}, so the changes up to there come again. A \
                 table with a key refuses those that it has, unless on_conflict = \"overwrite\", \
                 and one without gets its rows twice. To add a table, give it a subscription of \
                 its own instead"
            ));
        }
    }

    fn locks(&self) -> SinkLocks {
        SinkLocks::new(&self.settings.position_table, &self.name)
    }

    /// One of this sink's helper tables, which are next to the position table.
    fn helper_table(&self, purpose: &str) -> QualifiedName {
        let positions = &self.settings.position_table;
        let id = position::digest(format!("{positions}\0{}", self.name).as_bytes());
        QualifiedName {
            schema: positions.schema.clone(),
            table: format!("binrelay_{purpose}_{id:x}"),
        }
    }

    fn may_overwrite(&self, name: &QualifiedName) -> Result<(), SinkError> {
        match self.settings.on_conflict {
            OnConflict::Overwrite => Ok(()),
            _ => Err(SinkError::Blocked(format!(
                "the target's table {name} already has rows, and the snapshot does not overwrite \
                 them; empty or drop it there, or set on_conflict = \"overwrite\" to replace it"
            ))),
        }
    }

    /// Shows the wait in the status until the result is dropped.
    fn waiting_on(&self, table: &impl std::fmt::Display) -> WaitGuard {
        (self.reporter).waiting_for(format!(
            "a statement on {table} in the target, where it may be locked"
        ))
    }
}

/// Adapts a [`SqlSession`] to the driver.
pub(super) struct SqlSink {
    context: Rc<SqlContext>,
    /// The open session, or the error that ended it.
    session: Result<Box<SqlSession>, SinkError>,
}

impl SqlSink {
    pub(crate) fn new(
        settings: SqlSettings,
        context: &SinkContext,
        reporter: Rc<Reporter>,
    ) -> Self {
        let context = SqlContext {
            name: context.name.clone(),
            epoch: context.epoch,
            converter: ValueConverter::new(&settings, context.time_zone.clone()),
            settings,
            log: Rc::clone(&context.log),
            cursor: Rc::clone(&context.cursor),
            schemas: context.schemas.clone(),
            filter: context.filter.clone(),
            rules: Arc::clone(&context.rules),
            reporter,
            rewound_from: Cell::new(None),
        };
        Self {
            context: Rc::new(context),
            session: Err(closed()),
        }
    }

    fn session(&mut self) -> Result<&mut SqlSession, SinkError> {
        self.session.as_deref_mut().map_err(|error| error.clone())
    }

    /// Ends the session, which rolls back. The transactions before a blocked change are committed
    /// first.
    async fn fail(&mut self, mut error: SinkError) -> SinkError {
        if let (Ok(session), SinkError::Blocked(_) | SinkError::Fatal(_)) =
            (&mut self.session, &error)
            && let Err(earlier) = Box::pin(session.commit_complete()).await
        {
            error = earlier;
        }
        self.session = Err(error.clone());
        error
    }
}

fn closed() -> SinkError {
    SinkError::Transient("the connection is closed".into())
}

impl Sink for SqlSink {
    const LEN_UNIT: usize = BATCH_SCALE;

    fn needs(&self) -> ConsumerNeeds {
        ConsumerNeeds {
            rows_only: true,
            whole_values: true,
            markers: true,
            no_markers: false,
            counts_transactions: false,
            keyless_changes: false,
            json_edits: true,
            is_mirror: self.context.settings.is_mirror,
            shadow_tables: self.context.settings.is_postgres_mirror,
            snapshot_events: true,
            parents_first: true,
        }
    }

    async fn open(&mut self) -> Result<Option<ResumeToken>, SinkError> {
        let (session, start) = Box::pin(SqlSession::open(Rc::clone(&self.context))).await?;
        self.session = Ok(session);
        Ok(start)
    }

    async fn take(&mut self, change: &Change<'_>) -> Result<usize, SinkError> {
        match self.session()?.take(change).await {
            Ok(len) => Ok(len.div_ceil(BATCH_SCALE)),
            Err(error) => Err(self.fail(error).await),
        }
    }

    async fn send(&mut self, end: ResumeToken) -> Result<(), SinkError> {
        match Box::pin(self.session()?.send(end)).await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.fail(error).await),
        }
    }

    /// `send` commits each batch, so nothing is ever unconfirmed.
    async fn unconfirmed(&mut self) -> Result<usize, SinkError> {
        let session = self.session()?;
        if session.needs_maintenance()
            && let Err(error) = Box::pin(session.maintain()).await
        {
            self.session = Err(error.clone());
            return Err(error);
        }
        Ok(0)
    }

    async fn close(&mut self) {
        // If the stream failed inside a transaction, the driver could not send those before it.
        if let Ok(mut session) = std::mem::replace(&mut self.session, Err(closed()))
            && let Err(error) = session.commit_complete().await
        {
            self.context.reporter.warn(&error.to_string());
        }
    }
}
