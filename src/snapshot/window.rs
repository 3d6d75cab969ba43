//! Reads what the log has about some tables, between two positions.

use std::fmt::Write;
use std::rc::Rc;
use std::sync::Arc;

use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::change::rules::{ChangeRules, ConsumerNeeds, OnUnknownTable, Skip};
use cdc::change::statement::{CanalEventType, StatementChange, StatementRole};
use cdc::change::{ChangeBody, ResumeToken, Rows, StopCondition, StreamConfig};
use cdc::filter::{Matcher, TableFilter, TableRules};
use cdc::schema::SchemaHistory;

use super::SnapshotResult;
use super::worker::Context;
use crate::feed::{ChangeReader, ChangeStep, WaitCondition, is_boundary};
use crate::runtime;

/// The tables that a [`LogWindow`] reads.
#[derive(Clone)]
pub(super) struct WatchedTables {
    /// The table that is copied, and then those that cascade to it. Empty to watch for any DDL.
    names: Vec<TableName>,
    filters: Vec<Arc<TableFilter>>,
}

impl WatchedTables {
    pub(super) fn new(names: Vec<TableName>) -> SnapshotResult<Self> {
        let pattern = |name: &TableName| {
            (super::full_name(name).chars()).fold(String::new(), |mut pattern, it| {
                _ = write!(pattern, "\\x{{{:x}}}", u32::from(it));
                pattern
            })
        };
        let rules = TableRules {
            include: names.iter().map(pattern).collect(),
            ..TableRules::default()
        };
        let filter = TableFilter::compile(&[rules]).map_err(|it| it.to_string())?;
        let filters = vec![Arc::new(filter)];
        Ok(Self { names, filters })
    }

    /// Watches for DDL on whatever the job's filters pass, and ignores rows.
    pub(super) fn all_ddl(context: &Context) -> Self {
        Self {
            names: Vec::new(),
            filters: context.job.filters.clone(),
        }
    }
}

/// What a [`LogWindow`] has found.
pub(super) enum WindowItem {
    /// [`LogWindow::rows`] has them.
    Rows,
    Ddl(Ddl),
}

/// A statement that may have changed a watched table's columns, name or rows.
#[derive(Clone, Copy)]
pub(super) struct Ddl {
    pub at: LogOffset,
    /// Where its transaction ends.
    pub end: LogOffset,
    /// Whether it is on the copied table. It has then waited for every earlier change to that table.
    pub is_own: bool,
}

/// Where a read of a [`LogWindow`] stops.
#[derive(Clone, Copy)]
pub(super) enum Until {
    /// At this position or somewhat later. The window can be read further.
    AtLeast(LogOffset),
    /// The window cannot be read further.
    Exactly(LogOffset),
}

pub(super) struct LogWindow {
    reader: ChangeReader,
    names: Vec<TableName>,
    schemas: SchemaHistory,
    /// DDL whose transaction has not ended, as in CREATE TABLE ... SELECT.
    open_ddl: Option<Ddl>,
}

impl LogWindow {
    pub(super) async fn open(
        context: &Context,
        tables: &WatchedTables,
        from: LogOffset,
    ) -> SnapshotResult<Self> {
        let rules = ChangeRules {
            skip: match tables.names.is_empty() {
                true => vec![
                    Skip::StatementText,
                    Skip::Insert,
                    Skip::Update,
                    Skip::Delete,
                ],
                false => vec![Skip::StatementText],
            },
            include_credentials: true,
            on_unknown_table: OnUnknownTable::Number,
            ..ChangeRules::default()
        };
        let schemas = context.source.schemas.clone();
        let config = StreamConfig {
            tables: (tables
                .filters
                .iter()
                .map(|it| (Matcher::new(Arc::clone(it)), 0)))
            .collect(),
            rules: Arc::new(rules),
            needs: ConsumerNeeds {
                markers: true,
                json_edits: true,
                ..ConsumerNeeds::default()
            },
            schemas: schemas.clone(),
            advances_schemas: false,
        };
        let batch_cache = Rc::clone(&context.batch_cache);
        Ok(Self {
            reader: ChangeReader::open(batch_cache, config, ResumeToken::before(from)).await?,
            names: tables.names.clone(),
            schemas,
            open_ddl: None,
        })
    }

    /// The log must have reached `until`.
    pub(super) async fn next(&mut self, until: Until) -> SnapshotResult<Option<WindowItem>> {
        let (Until::AtLeast(end) | Until::Exactly(end)) = until;
        while self.reader.token().at < end {
            let step = self.reader.advance().await;
            let is_beyond = || self.reader.stream().is_beyond(&StopCondition::Offset(end));
            if matches!(until, Until::Exactly(_)) && is_beyond() {
                break;
            }
            match step? {
                ChangeStep::Change => {
                    if let Some(item) = self.item() {
                        return Ok(Some(item));
                    }
                }
                ChangeStep::Pause | ChangeStep::Encoded => runtime::yield_now().await,
                ChangeStep::Idle => match self.reader.wait_condition() {
                    WaitCondition::EventsBeyond(at) if at >= end => break,
                    _ => self.reader.wait().await,
                },
            }
        }
        Ok(None)
    }

    pub(super) async fn finds_ddl(&mut self, until: Until) -> SnapshotResult<bool> {
        while let Some(item) = self.next(until).await? {
            if matches!(item, WindowItem::Ddl(_)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Those of the last [`WindowItem::Rows`]. They may be of a table whose name differs from a
    /// watched one in case.
    pub(super) fn rows(&self) -> Rows<'_> {
        match self.reader.change().body {
            ChangeBody::Rows(rows) => rows,
            _ => unreachable!("the last item was rows"),
        }
    }

    fn item(&mut self) -> Option<WindowItem> {
        let change = self.reader.change();
        let (end, offset) = (change.token.at, change.event_info.offset);
        match change.body {
            ChangeBody::Rows(_) if self.open_ddl.is_none() => return Some(WindowItem::Rows),
            ChangeBody::Statement(statement) if self.open_ddl.is_none_or(|it| !it.is_own) => {
                let at = LogOffset { offset, ..end };
                let found = match self.names.is_empty() {
                    true => statement.is_ddl().then_some(0),
                    false => (self.names.iter()).position(|it| self.changes(statement, at, it)),
                };
                let is_own = found == Some(0);
                self.open_ddl = found.map(|_| Ddl { at, end, is_own }).or(self.open_ddl);
            }
            _ => {}
        }
        let ddl = self.open_ddl.take_if(|_| is_boundary(change.token))?;
        Some(WindowItem::Ddl(Ddl { end, ..ddl }))
    }

    fn changes(&self, statement: &StatementChange, at: LogOffset, name: &TableName) -> bool {
        let after = at.just_after();
        let is_named = || {
            let (database, table) = (statement.database.clone(), statement.table.clone());
            let written = TableName { database, table };
            self.schemas
                .describe(at, &written)
                .is_ok_and(|it| it.name == *name)
        };
        let may_change_rows = statement.event_type == CanalEventType::Truncate
            || matches!(statement.role, StatementRole::Table | StatementRole::Index | StatementRole::Data)
                // CREATE TABLE IF NOT EXISTS waits for nothing.
                && statement.event_type != CanalEventType::Create;
        self.schemas.span(after, name).start == after || (may_change_rows && is_named())
    }
}
