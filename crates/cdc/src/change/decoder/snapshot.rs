//! Decodes a snapshot's entries, and tells how much of each table the consumer has.

use std::sync::Arc;

use binlog::event::Event;
use binlog::format::FormatDescription;
use binlog::position::LogOffset;
use binlog::session::SessionVars;
use binlog::table::TableName;

use super::{ChangeDecoder, CurrentEvent, DecodeStep, PendingBody, PendingChange, StopCause};
use crate::change::statement::{
    AffectedTable, CanalEventType, ReplayContext, StatementBuilder, StatementChange, StatementRole,
};
use crate::change::tables::{LayoutStatus, MappedTables};
use crate::change::{
    CopyState, EventInfo, SnapshotEvent, SnapshotInfo, SnapshotTable, StreamError,
};
use crate::filter::Matcher;
use crate::filter::statement::NameFilter;
use crate::schema::Effect;
use crate::snapshot::chunk::ChunkLayout;
use crate::snapshot::{
    Chunk, ChunkMarks, Deferral, Definition, DefinitionKind, EntryBody, SnapshotEntry,
    SnapshotPlan, SnapshotReason, SnapshotStart,
};

/// A [`SnapshotEvent`] that owns its parts.
pub(super) enum PendingEvent {
    Start(SnapshotStart),
    Define(Definition, Box<StatementChange>),
    Table {
        /// An index into the decoder's tables.
        table: usize,
        is_end: bool,
        replaces_rows: bool,
        has_key: bool,
    },
}

impl PendingEvent {
    pub(super) fn view<'a>(&'a self, tables: &'a MappedTables) -> SnapshotEvent<'a> {
        match *self {
            Self::Start(ref start) => SnapshotEvent::Start(start),
            Self::Define(ref definition, ref statement) => {
                SnapshotEvent::Define(definition, statement)
            }
            Self::Table {
                table,
                is_end,
                replaces_rows,
                has_key,
            } => {
                let table = SnapshotTable {
                    layout: tables.get(table).layout().expect("the event has a layout"),
                    replaces_rows,
                    has_key,
                };
                match is_end {
                    true => SnapshotEvent::EndTable(table),
                    false => SnapshotEvent::BeginTable(table),
                }
            }
        }
    }
}

impl ChangeDecoder {
    pub(crate) fn plan(&self) -> &SnapshotPlan {
        &self.plan
    }

    pub(crate) fn schemas(&self) -> &crate::schema::SchemaHistory {
        &self.config.schemas
    }

    pub(crate) fn set_plan(&mut self, plan: SnapshotPlan) {
        self.plan = plan;
    }

    /// Call it between transactions.
    pub(crate) fn set_snapshot_filter(&mut self, filter: Option<Matcher>) {
        self.config.tables.set_snapshot_filter(filter);
        self.tables = MappedTables::default();
    }

    /// Whether the rows are omitted because the table's copy will include them. It also notes the
    /// table's [`CopyState`].
    #[inline]
    pub(super) fn is_deferred(&mut self, current: CurrentEvent<'_>, table: usize) -> bool {
        self.delivery.copy_state = CopyState::Complete;
        if self.plan.is_empty() {
            return false;
        }
        // The rows of an XA transaction count where it commits.
        let at = current.at().max(self.delivery.resume.at);
        self.plan.follow(&self.config.schemas, at);
        let Some(planned) = self.plan.get(&self.tables.get(table).name) else {
            return false;
        };
        self.delivery.copy_state = match planned.has_begun {
            true if planned.replaces_rows => CopyState::Replacing,
            false if planned.reason.replaces_rows() => CopyState::Outdated,
            _ => CopyState::Incomplete,
        };
        match planned.deferral {
            Deferral::None => false,
            Deferral::NoKey => !self.config.needs.keyless_changes,
            Deferral::ForeignKey => self.config.needs.parents_first,
        }
    }

    /// Call it after [`ChangeDecoder::begin`], before the chunk's events.
    pub(crate) fn begin_chunk(&mut self, entry: &SnapshotEntry, chunk: &Chunk) {
        self.plan.apply(entry, &self.config.schemas);
        let reason = self.reason(&chunk.table);
        self.transaction.snapshot = chunk.marks.map(|marks| SnapshotInfo { reason, marks });
    }

    fn reason(&self, table: &TableName) -> SnapshotReason {
        (self.plan.get(table)).map_or(SnapshotReason::Requested, |it| it.reason)
    }

    /// Like [`ChangeDecoder::advance`], for an entry that has no rows.
    pub(crate) fn advance_entry(
        &mut self,
        entry: &SnapshotEntry,
        (file_name, format): (&Arc<str>, &FormatDescription),
    ) -> Result<DecodeStep, StreamError> {
        if std::mem::take(&mut self.is_announced) {
            self.ready.pop_front();
            return Ok(DecodeStep::EndOfSlice);
        }
        self.file_name = Arc::clone(file_name);
        self.plan.follow(&self.config.schemas, entry.at);
        let place = EventInfo {
            offset: entry.at.offset,
            timestamp: entry.timestamp,
            ..EventInfo::default()
        };
        let mut event = None;
        if self.config.needs.snapshot_events
            && !(self.find_event(entry, format, &mut event))
                .map_err(|cause| place.stop(file_name, cause.0))?
        {
            return Ok(DecodeStep::Wait);
        }
        self.plan.apply(entry, &self.config.schemas);
        let Some((reason, event)) = event else {
            return Ok(DecodeStep::EndOfSlice);
        };
        let marks = ChunkMarks::default();
        self.transaction.snapshot = Some(SnapshotInfo { reason, marks });
        self.is_announced = true;
        self.ready.push_back(PendingChange {
            content: PendingBody::Snapshot(Box::new(event)),
            place,
            token: entry.end(),
        });
        Ok(DecodeStep::Change(entry.end()))
    }

    /// Returns false if the event has to wait for a schema.
    fn find_event(
        &mut self,
        entry: &SnapshotEntry,
        format: &FormatDescription,
        found: &mut Option<(SnapshotReason, PendingEvent)>,
    ) -> Result<bool, StopCause> {
        let (name, is_end, replaces_rows, has_key) = match &entry.body {
            EntryBody::Start(start) => {
                *found = Some((start.reason, PendingEvent::Start(start.clone())));
                return Ok(true);
            }
            EntryBody::Define(definition) => {
                let event = |it| PendingEvent::Define(definition.clone(), Box::new(it));
                let statement = self.definition(definition, entry.at, format)?;
                *found = statement.map(|it| (definition.reason, event(it)));
                return Ok(true);
            }
            EntryBody::BeginTable {
                table,
                replaces_rows,
                progress,
            } => (table, false, *replaces_rows, progress.is_some()),
            EntryBody::EndTable {
                table,
                is_complete: true,
            } if let Some(planned) = self.plan.get(table) => (
                table,
                true,
                planned.replaces_rows,
                planned.progress.is_some(),
            ),
            EntryBody::EndTable { .. } | EntryBody::Rows(_) => return Ok(true),
        };
        let config = &mut self.config;
        let schema = config.schemas.describe(entry.at, name)?;
        let map = ChunkLayout::new(schema, format)?.table_map(entry.timestamp);
        let table = (self.tables).map(Event::whole(&map, false)?, format, &mut config.tables)?;
        let status = (self.tables).resolve(table, entry.at, &config.schemas, &config.rules)?;
        let event = PendingEvent::Table {
            table,
            is_end,
            replaces_rows,
            has_key,
        };
        *found = (self.tables.get(table).layout()).map(|_| (self.reason(name), event));
        Ok(matches!(status, LayoutStatus::Ready))
    }

    /// The definition as DDL from the log would be delivered. `None` if the rules omit it.
    fn definition(
        &mut self,
        definition: &Definition,
        at: LogOffset,
        format: &FormatDescription,
    ) -> Result<Option<StatementChange>, StopCause> {
        let (Definition { kind, name, .. }, text) = (definition, definition.text.bytes());
        let (role, passes) = match kind {
            DefinitionKind::Database => (
                StatementRole::Database,
                self.config.tables.database_may_pass(&name.database)?,
            ),
            _ => (
                match kind {
                    DefinitionKind::Table => StatementRole::Table,
                    _ => StatementRole::Other,
                },
                self.config.tables.passes(&name.database, &name.table)?,
            ),
        };
        let sql = String::from_utf8_lossy(text).into_owned();
        let mut statement = StatementChange::new(role, CanalEventType::Create, sql);
        (statement.database, statement.table) = (name.database.clone(), name.table.clone());
        if *kind != DefinitionKind::Database {
            statement.default_database.clone_from(&name.database);
        }
        if *kind == DefinitionKind::Table {
            let schema = self.config.schemas.describe(at, name).ok();
            let config = &mut self.config;
            let builder = StatementBuilder { config, at };
            statement.tables.push(AffectedTable {
                name: name.clone(),
                effect: Effect::Created,
                sql: None,
                schema: schema.map(|it| builder.without_excluded_columns(it)),
            });
        }
        statement.replay = self.config.needs.is_mirror.then(|| ReplayContext {
            text: text.to_vec(),
            session: SessionVars {
                server_version: format.version.number,
                mariadb: format.version.is_mariadb(),
                sql_mode: definition.quoting_modes(),
                ..SessionVars::default()
            },
            variables: Vec::new(),
            error_code: 0,
            named_variables: definition.variables.clone(),
        });
        Ok(Some(statement).filter(|it| passes && !it.is_skipped(self.rules())))
    }
}
