//! The history of table schemas.
//!
//! [`SchemaHistory`] keeps every version of every table by log position, so a reader holds no
//! catalog of its own and may start, rewind or seek anywhere. A relay has one for each source,
//! which ingest advances before it publishes a batch. A reader of plain files creates its own with
//! `default`, and calls [`SchemaHistory::apply`] on each statement.

mod apply;
pub mod baseline;
pub mod collation;
mod define;
mod fit;
mod foreign_keys;
mod future;
mod history;
mod indexes;
mod lineage;
mod mapped;
mod packed;
pub mod record;
mod resolve;
mod show_create;
pub mod table;
#[cfg(test)]
pub(crate) mod tests;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use binlog::DecodeError;
use binlog::batch::TxnFlags;
use binlog::charset::Charset;
use binlog::columns::MappedColumns;
use binlog::format::FormatDescription;
use binlog::position::LogOffset;
use binlog::query::QueryEvent;
use binlog::session::SessionVars;
use binlog::table::TableName;

pub(crate) use self::fit::storage_of;
pub use self::future::FutureSchema;
pub use self::history::NOW;
use self::history::SchemaVersions;
pub use self::lineage::Lineage;
use self::record::{SchemaEntry, SchemaRecord, StatementBytes};
use self::table::TableSchema;
use crate::limits;
use crate::sql;

/// A shared handle on a source's schema history. `at` is always where an event starts in its file;
/// for an event inside a compressed transaction, where the payload event starts.
#[derive(Debug, Clone, Default)]
pub struct SchemaHistory(Arc<SharedHistory>);

#[derive(Debug, Default)]
struct SharedHistory {
    inner: RwLock<HistoryState>,
    /// Incremented by each change, under the lock.
    revision: AtomicU64,
}

#[derive(Debug, Default)]
struct HistoryState {
    history: SchemaVersions,
    source: SchemaSource,
    /// The position of the last statement that [`SchemaHistory::apply`] has applied.
    applied: Option<LogOffset>,
}

/// Whether schemas that the log lacks can be fetched from a server.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum SchemaSource {
    #[default]
    None,
    Available,
    /// With the cause and the remedy.
    Unavailable(String),
}

/// The schema that matches a table map.
#[derive(Debug, Clone)]
pub struct ResolvedSchema {
    /// Has one column for each of the map's, in the same order, of a type that fits its storage.
    pub table: Arc<TableSchema>,
    pub basis: SchemaBasis,
    span: Range<LogOffset>,
    revision: u64,
}

/// What a [`ResolvedSchema`] is based on, which decides how much it knows beyond names and types.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SchemaBasis {
    Definition,
    /// Full row metadata, which does not mark generated columns.
    TableMap,
    /// A more complete schema is being fetched from the source.
    Provisional,
}

/// Why no schema matches a table map. The caller adds the table and its position.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum UnresolvedSchema {
    /// Not a failure: try again when the history has changed.
    #[error("its schema is still being read from the source")]
    Pending,
    /// The cause and the remedy.
    #[error("{0}")]
    Unknown(String),
}

/// What a statement did to one table.
#[derive(Debug, Clone)]
pub struct TableChange {
    /// The name after the statement.
    pub name: TableName,
    pub effect: Effect,
    pub renamed_from: Option<TableName>,
    /// The schema after the statement; `None` if the table is gone or not known.
    pub table: Option<Arc<TableSchema>>,
}

/// How a statement has changed a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Created,
    Altered,
    Dropped,
}

/// For readers.
impl SchemaHistory {
    /// Applies a statement from the binlog file called `file`. It is cheap for statements that
    /// change no schema. It does nothing for a position that the history has already passed, or if
    /// the history follows a source.
    pub fn apply(
        &self,
        at: LogOffset,
        file: &str,
        query: &QueryEvent<'_>,
        format: &FormatDescription,
        txn_flags: TxnFlags,
    ) -> Result<(), DecodeError> {
        let is_new =
            |inner: &HistoryState| inner.source == SchemaSource::None && inner.applied < Some(at);
        if let Some(record) = SchemaRecord::of_statement(at, file, query, format, txn_flags)?
            && is_new(&self.read())
        {
            self.write(|inner| {
                inner.history.enter(&record);
                inner.applied = Some(at);
            });
        }
        Ok(())
    }

    /// Finds the schema for the table map at `at`. This takes a lock and allocates, so cache the
    /// result by the map's bytes, and call [`SchemaHistory::is_still_valid`] at each later map.
    pub fn resolve(
        &self,
        at: LogOffset,
        name: &TableName,
        map: &MappedColumns,
    ) -> Result<ResolvedSchema, UnresolvedSchema> {
        let inner = self.read();
        let (table, basis) = inner.history.resolve(at, name, map, &inner.source)?;
        Ok(ResolvedSchema {
            table: table.into(),
            basis,
            span: inner.history.span(name, at),
            revision: self.revision(),
        })
    }

    /// Whether `resolved` is also right for an identical table map at `at`. It costs one atomic
    /// load unless the history has changed since the last call.
    #[inline(always)]
    pub(crate) fn is_still_valid(&self, resolved: &mut ResolvedSchema, at: LogOffset) -> bool {
        match resolved.revision == self.revision() {
            true => resolved.span.contains(&at),
            false => self.revalidate(resolved, at),
        }
    }

    #[cold]
    fn revalidate(&self, resolved: &mut ResolvedSchema, at: LogOffset) -> bool {
        let inner = self.read();
        let span = inner.history.span(&resolved.table.name, at);
        let holds = span.start == resolved.span.start;
        if holds {
            (resolved.span, resolved.revision) = (span, self.revision());
        }
        holds
    }

    /// The positions around `at` where the table is the same, until [`SchemaHistory::revision`]
    /// changes.
    pub fn span(&self, at: LogOffset, name: &TableName) -> Range<LogOffset> {
        self.read().history.span(name, at)
    }

    /// What the statement at `at` did, in the order of its clauses: one change for each pair of a
    /// RENAME and each table of a DROP.
    pub fn changes_at(&self, at: LogOffset) -> Vec<TableChange> {
        let inner = self.read();
        let changes = inner.history.changes.get(&at).into_iter().flatten();
        let unpacked = changes.map(|change| TableChange {
            name: change.name.unpack(),
            effect: change.effect,
            renamed_from: change.renamed_from.as_ref().map(|it| it.unpack()),
            table: (change.table.as_ref()).map(|it| it.unpack(&change.name.unpack()).into()),
        });
        unpacked.collect()
    }

    /// The schema just before the event at `at`, not checked against any table map.
    pub fn table_at(&self, at: LogOffset, name: &TableName) -> Option<Arc<TableSchema>> {
        let inner = self.read();
        let table_history = inner
            .history
            .versions_of(name, at, history::NameLookup::Existing)?;
        table_history
            .version_at(at)?
            .state
            .table(&table_history.name.unpack())
            .map(Arc::new)
    }

    /// The table as column rules need it. Without a schema it has its lineage and no columns.
    pub(crate) fn schema_or_lineage_at(&self, at: LogOffset, name: &TableName) -> Arc<TableSchema> {
        let inner = self.read();
        inner.history.describe(at, name).unwrap_or_else(|_| {
            let mut table = TableSchema::new(name.clone());
            let table_history = inner
                .history
                .versions_of(name, at, history::NameLookup::Existing);
            if let Some(version) =
                table_history.and_then(|table_history| table_history.version_at(at))
            {
                version.state.lineage(name).apply_to(&mut table);
            }
            table.into()
        })
    }

    /// What becomes of the table after `at`, as far as the log goes.
    pub fn future_of(&self, at: LogOffset, name: &TableName) -> FutureSchema {
        self.read().history.future_of(at, name)
    }

    /// Entries that give another relay's history the schemas at `at`, as they are spelled here.
    pub fn entries_at(&self, at: LogOffset) -> Vec<SchemaEntry> {
        self.read().history.entries_at(at)
    }

    /// The table's lineage at the log's end.
    pub fn lineage(&self, name: &TableName) -> Lineage {
        let (name, latest) = self.read().history.latest(name, history::NameLookup::Exact);
        latest.map(|it| it.state.lineage(&name)).unwrap_or_default()
    }

    /// That of each table which has one.
    pub fn lineages(&self) -> Vec<(TableName, Lineage)> {
        let all = self.names_at(NOW).into_iter();
        let all = all.map(|name| (self.lineage(&name), name));
        Vec::from_iter(all.filter(|it| !it.0.is_empty()).map(|it| (it.1, it.0)))
    }

    /// Whether a temporary table of that thread hides the real one at `at`.
    pub fn is_temporary(&self, at: LogOffset, thread: u32, name: &TableName) -> bool {
        self.read().history.is_temporary(at, thread, name)
    }

    /// The tables that exist at `at`, as far as is known.
    pub fn names_at(&self, at: LogOffset) -> Vec<TableName> {
        let inner = self.read();
        let spellings = inner.history.tables.values().flatten();
        let present = spellings.filter(|table_history| table_history.exists_at(at));
        present
            .map(|table_history| table_history.name.unpack())
            .collect()
    }

    /// The tables at `at` that have a foreign key with an action. It looks at every table.
    pub fn tables_with_cascades_at(&self, at: LogOffset) -> Vec<TableSchema> {
        let inner = self.read();
        let table = |table_history: &history::TableVersions| {
            let packed = (table_history.candidates(at).0.iter())
                .rev()
                .find_map(|it| it.state.packed())?;
            (packed.has_cascades).then(|| packed.unpack(&table_history.name.unpack()))
        };
        inner
            .history
            .tables
            .values()
            .flatten()
            .filter_map(table)
            .collect()
    }

    /// The first statement from `at` on that changed a table, as far as the log has been read.
    pub fn next_change_from(&self, at: LogOffset) -> Option<LogOffset> {
        (self.read().history.changes.range(at..).next()).map(|(at, _)| *at)
    }

    pub fn exists_at(&self, at: LogOffset, name: &TableName) -> bool {
        let inner = self.read();
        (inner
            .history
            .versions_of(name, at, history::NameLookup::Existing))
        .is_some_and(|it| it.exists_at(at))
    }

    /// Whether the table's schema must still be fetched from the source.
    pub fn is_wanted(&self, name: &TableName) -> bool {
        self.read().history.wanted.contains(name)
    }

    /// The databases that exist at the log's end, each with its character set if that is known.
    pub fn databases(&self) -> Vec<(String, Option<Charset>)> {
        let inner = self.read();
        let all = inner.history.databases.values().flatten();
        let present = all.filter(|database| !database.is_dropped);
        present.map(|it| (it.name.clone(), it.charset)).collect()
    }

    /// The schema that rows at `at` would be tried against first, or why there is none.
    pub fn describe(&self, at: LogOffset, name: &TableName) -> Result<Arc<TableSchema>, String> {
        self.read().history.describe(at, name)
    }

    /// Changes whenever an answer may have changed, so that a waiting reader knows when to try
    /// again.
    #[inline]
    pub fn revision(&self) -> u64 {
        self.0.revision.load(Ordering::Acquire)
    }

    fn read(&self) -> RwLockReadGuard<'_, HistoryState> {
        self.0.inner.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, change: impl FnOnce(&mut HistoryState)) {
        let mut inner = self.0.inner.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut inner);
        self.0.revision.fetch_add(1, Ordering::Release);
    }
}

/// For the one task that follows a source. Records must come in the order of their positions.
impl SchemaHistory {
    pub fn enter(&self, record: &SchemaRecord) {
        self.write(|inner| inner.history.enter(record));
    }

    /// Drops the entries that say nothing new, or that a statement at `since` or later has
    /// outdated. A table that stays unknown for that reason remains wanted.
    pub fn retain_current(&self, entries: &mut Vec<SchemaEntry>, since: LogOffset) {
        let inner = self.read();
        entries.retain(|fact| !inner.history.is_stale(fact, since));
    }

    /// The entries to record when the log continues, at `place`, from a server that may lack the
    /// statements from `since` on.
    pub fn invalidations(&self, since: LogOffset, place: &str) -> Vec<SchemaEntry> {
        self.read().history.invalidations(since, place)
    }

    /// Gives each table, as it is now, the lineage that it has in `other`.
    pub fn adopt_lineage(&self, other: &Self) {
        let other = other.read();
        self.write(|inner| {
            for table_history in inner.history.tables.values_mut().flatten() {
                let name = table_history.name.unpack();
                if let (Some(own), (_, Some(known))) = (
                    table_history.versions.last_mut(),
                    other.history.latest(&name, history::NameLookup::Exact),
                ) {
                    own.state = own
                        .state
                        .clone()
                        .with_lineage(&name, &known.state.lineage(&name));
                }
            }
        });
    }

    /// Takes over the history of `other`.
    pub fn replace(&self, other: &Self) {
        other.write(|other| {
            self.write(|inner| std::mem::swap(&mut inner.history, &mut other.history))
        });
    }

    pub fn set_source(&self, source: SchemaSource) {
        self.write(|inner| inner.source = source);
    }

    /// Whether the source is yet to list its tables.
    pub(crate) fn awaits_seed(&self) -> bool {
        let inner = self.read();
        inner.source == SchemaSource::Available && !inner.history.is_seeded
    }

    pub fn is_seeded(&self) -> bool {
        self.read().history.is_seeded
    }

    /// Up to `limit` tables whose schemas must be fetched from the source.
    pub fn wanted(&self, limit: usize) -> Vec<TableName> {
        self.read()
            .history
            .wanted
            .iter()
            .take(limit)
            .cloned()
            .collect()
    }

    /// Frees what no event from `start` on needs.
    pub fn forget_before(&self, start: LogOffset) {
        self.write(|inner| inner.history.forget_before(start));
    }
}

impl SchemaRecord {
    /// The record of a logged statement, if it defines a database or a table.
    pub fn of_statement(
        at: LogOffset,
        file: &str,
        query: &QueryEvent<'_>,
        format: &FormatDescription,
        txn_flags: TxnFlags,
    ) -> Result<Option<Self>, DecodeError> {
        if query.control().is_some() {
            return Ok(None);
        }
        let (text, mut session) = (query.text(limits::get())?, SessionVars::of(query, format));
        session.precedes_rows = !txn_flags.ends_transaction();
        let database = String::from_utf8_lossy(query.database);
        if session.is_tentative
            || sql::parse_schema_change(&text, &database, session.dialect()).is_none()
        {
            return Ok(None);
        }
        let fact = SchemaEntry::Statement {
            file: file.to_owned(),
            database: database.into_owned(),
            text: StatementBytes::new(text.into_owned()),
            session,
        };
        Ok(Some(Self { at, entry: fact }))
    }
}

/// A schema from the map alone, with columns called `@1`, `@2`.
pub fn numbered(name: &TableName, map: &MappedColumns) -> Arc<TableSchema> {
    Arc::new(mapped::table_of(name, map))
}
