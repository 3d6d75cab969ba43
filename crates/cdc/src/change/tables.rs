//! Tracks table maps, and caches the layout of each distinct one.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use binlog::batch::{BatchEntry, TxnFlags};
use binlog::columns::MappedColumns;
use binlog::event::Event;
use binlog::format::FormatDescription;
use binlog::position::LogOffset;
use binlog::table::{RowsHeader, TableMap, TableMapCache, TableName};
use binlog::value::ColumnCodec;
use foldhash::HashSet;

use super::layout::{self, TableLayout};
use super::rules::{Booleans, ChangeRules, OnUnknownTable};
use crate::filter::rows::{RowRules, RowsConsumer};
use crate::filter::statement::NameFilter;
use crate::memory::{MEMORY, MemoryUse, Reservation};
use crate::schema::table::TableSchema;
use crate::schema::{
    self, FutureSchema, ResolvedSchema, SchemaBasis, SchemaHistory, UnresolvedSchema,
};

/// Estimates of the memory for a table, besides its map's bytes, and for each column.
const TABLE_BYTES: usize = 512;
const COLUMN_BYTES: usize = 512;

const WARNED_MAX: usize = 16_384;

/// One distinct table map, with its layout once rows have needed that.
pub(crate) struct MappedTable {
    pub name: TableName,
    format: Arc<FormatDescription>,
    /// `None` if the filter excludes the table. A bad map matters only if rows follow it.
    map: Option<Result<MappedColumns, String>>,
    names: ColumnNames,
    layout: Option<TableLayout>,
}

/// The schema history's last answer about a table's columns.
enum ColumnNames {
    NotAsked,
    Labelled(ResolvedSchema),
    /// They are unknown at these positions, as of this revision of the history.
    Unknown(Range<LogOffset>, u64),
}

impl MappedTable {
    #[inline]
    pub(super) fn passes(&self) -> bool {
        self.map.is_some()
    }

    /// Valid after [`MappedTables::resolve`]. `None` if the table's rows are to be skipped.
    #[inline]
    pub(crate) fn layout(&self) -> Option<&TableLayout> {
        self.layout.as_ref()
    }
}

/// Whether a layout is ready, or waits for a schema from the source.
pub(crate) enum LayoutStatus {
    Ready,
    Pending,
}

/// The table maps that a stream has seen, and the table ids of the current statement.
pub(crate) struct MappedTables {
    /// Keyed by the table map after its table id.
    known: TableMapCache<MappedTable>,
    /// When it is over budget, the cache is emptied between statements.
    reservation: Reservation,
    /// The current statement's table ids, with their indexes into `known`.
    mapped: Vec<(u64, usize)>,
    /// The hashes of the warnings that this stream or a fork of it has logged.
    warned: Arc<Mutex<HashSet<u64>>>,
    consumer: RowsConsumer,
}

impl Default for MappedTables {
    fn default() -> Self {
        Self {
            known: TableMapCache::default(),
            reservation: MEMORY.reservation(MemoryUse::TableCaches),
            mapped: Vec::new(),
            warned: Arc::default(),
            consumer: RowsConsumer::Changes,
        }
    }
}

impl MappedTables {
    pub(crate) fn for_replica() -> Self {
        Self {
            consumer: RowsConsumer::Replica,
            ..Self::default()
        }
    }

    /// An empty cache that repeats none of this one's warnings.
    pub(super) fn fork(&self) -> Self {
        Self {
            warned: Arc::clone(&self.warned),
            consumer: self.consumer,
            ..Self::default()
        }
    }

    pub(crate) fn end_statement(&mut self) {
        self.mapped.clear();
    }

    /// Returns the table's index.
    #[inline(always)]
    pub(crate) fn map(
        &mut self,
        event: Event<'_>,
        format: &FormatDescription,
        selection: &mut impl NameFilter,
    ) -> Result<usize, String> {
        let id_len = format.table_id_len();
        // A table map starts like a rows event.
        let table_id = RowsHeader::parse(event, id_len)
            .map_err(|it| it.to_string())?
            .table_id;
        if self.mapped.is_empty() && self.reservation.is_over_budget() {
            self.clear();
        }
        let key = &event.body()[id_len..];
        let index = match self.known.find(table_id, key) {
            Some(index) => index,
            None => self.insert(event, format, selection)?,
        };
        if !self.mapped.is_empty() {
            self.mapped.retain(|(id, _)| *id != table_id);
        }
        self.mapped.push((table_id, index));
        Ok(index)
    }

    #[cold]
    fn clear(&mut self) {
        *self = self.fork();
    }

    #[cold]
    fn insert(
        &mut self,
        event: Event<'_>,
        format: &FormatDescription,
        selection: &mut impl NameFilter,
    ) -> Result<usize, String> {
        let head = TableMap::parse(event, format.table_id_len()).map_err(|it| it.to_string())?;
        let (key, name) = (&event.body()[format.table_id_len()..], head.name());
        let passes = selection.passes(&name.database, &name.table);
        let map = (passes.map_err(|it| it.to_string())?)
            .then(|| MappedColumns::parse(event, format).map_err(|it| it.to_string()));
        let columns: usize = map.iter().flatten().map(|it| it.columns.len()).sum();
        (self.reservation).grow(TABLE_BYTES + key.len() + columns * COLUMN_BYTES);
        let latest = self.known.values().next_back().map(|it| &it.format);
        let format = (latest.filter(|it| ***it == *format).cloned())
            .unwrap_or_else(|| Arc::new(format.clone()));
        let table = MappedTable {
            format,
            name,
            map,
            names: ColumnNames::NotAsked,
            layout: None,
        };
        Ok(self.known.insert(key, table))
    }

    #[inline]
    pub(crate) fn find(&self, table_id: u64) -> Option<usize> {
        let found = self.mapped.iter().find(|(id, _)| *id == table_id);
        found.map(|(_, index)| *index)
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> &MappedTable {
        &self.known[index]
    }

    /// The format of the file where the table's map was first seen, and that map after its table id.
    pub(crate) fn logged_map(&self, index: usize) -> (&FormatDescription, &[u8]) {
        (&self.known[index].format, self.known.key(index))
    }

    /// The tables that the current statement may write, in the order of their maps.
    pub(super) fn of_statement(&self) -> impl Iterator<Item = &MappedTable> {
        self.mapped.iter().map(|(_, index)| &self.known[*index])
    }

    /// Updates the table's layout for rows at `at`.
    #[inline(always)]
    pub(crate) fn resolve(
        &mut self,
        index: usize,
        at: LogOffset,
        schemas: &SchemaHistory,
        rules: &ChangeRules,
    ) -> Result<LayoutStatus, String> {
        let known = &mut self.known[index];
        let holds = match &mut known.names {
            ColumnNames::NotAsked => false,
            ColumnNames::Labelled(resolved) => schemas.is_still_valid(resolved, at),
            ColumnNames::Unknown(span, revision) => {
                span.contains(&at) && *revision == schemas.revision()
            }
        };
        match holds {
            true => Ok(LayoutStatus::Ready),
            false => self.update_layout(index, at, schemas, rules),
        }
    }

    #[cold]
    fn update_layout(
        &mut self,
        index: usize,
        at: LogOffset,
        schemas: &SchemaHistory,
        rules: &ChangeRules,
    ) -> Result<LayoutStatus, String> {
        self.build_layout(index, at, schemas, rules)
            .map_err(|cause| {
                let TableName { database, table } = &self.known[index].name;
                format!("the rows of {database}.{table} cannot be read: {cause}")
            })
    }

    fn build_layout(
        &mut self,
        index: usize,
        at: LogOffset,
        schemas: &SchemaHistory,
        rules: &ChangeRules,
    ) -> Result<LayoutStatus, String> {
        let known = &mut self.known[index];
        let Some(map) = &known.map else {
            return Ok(LayoutStatus::Ready);
        };
        let (map, revision) = (map.as_ref().map_err(String::clone)?, schemas.revision());
        let later = match rules.columns.is_empty() {
            true => FutureSchema::default(),
            false => schemas.future_of(at, &known.name),
        };
        let needs_schema = |table: &TableSchema| {
            rules.booleans.is_some_and(|it| it != Booleans::None)
                || !rules.columns.of(table, &later).is_empty()
        };
        let (table, names) = match schemas.resolve(at, &known.name, map) {
            Ok(resolved)
                if resolved.basis == SchemaBasis::Provisional && needs_schema(&resolved.table) =>
            {
                return Ok(LayoutStatus::Pending);
            }
            Ok(resolved) => (Arc::clone(&resolved.table), ColumnNames::Labelled(resolved)),
            Err(UnresolvedSchema::Pending) => return Ok(LayoutStatus::Pending),
            Err(UnresolvedSchema::Unknown(cause)) => {
                let unknown = ColumnNames::Unknown(schemas.span(at, &known.name), revision);
                match rules.on_unknown_table {
                    OnUnknownTable::Stop => {
                        return Err(format!(
                            "{cause}. To continue without the columns' names, set on_unknown_table \
                             (--on-unknown-table) to `number` or `skip`"
                        ));
                    }
                    OnUnknownTable::Skip => {
                        (known.names, known.layout) = (unknown, None);
                        self.warn(index, format!("its rows are skipped: {cause}"));
                        return Ok(LayoutStatus::Ready);
                    }
                    OnUnknownTable::Number if has_column_rules(rules, schemas, at, &known.name) => {
                        return Err(format!("{cause}. Its column rules need the columns' names"));
                    }
                    OnUnknownTable::Number => (schema::numbered(&known.name, map), unknown),
                }
            }
        };
        let column_rules = rules.columns.of(&table, &later);
        if let Some(cause) = column_rules.misspelling(schemas, at) {
            return Err(cause);
        }
        let mut warnings = column_rules.warnings();
        if matches!(&names, ColumnNames::Labelled(it) if it.basis == SchemaBasis::TableMap)
            && column_rules.excludes_any()
        {
            warnings.push(
                "its schema is not in the log, so a generated column that reads an excluded \
                 one may be delivered; exclude such columns by name"
                    .into(),
            );
        }
        let is_delivered = |index| {
            column_rules.passes(&table.columns[index]) && !rules.hides_secret(&table, index)
        };
        let booleans = rules.booleans.unwrap_or_default();
        let mut layout = TableLayout::new(Arc::clone(&table), map, is_delivered, booleans)
            .map_err(|it| it.to_string())?;
        if !column_rules.is_empty() {
            let encodings = layout::encodings(&table, map).map_err(|it| it.to_string())?;
            layout.row_rules = RowRules::compile(&column_rules, &encodings, self.consumer)?;
        }
        column_rules.check_foreign_keys(schemas, at)?;
        let lacks_charset = (layout.fields.iter()).any(|it| it.codec == ColumnCodec::TextOrBytes);
        if lacks_charset && matches!(names, ColumnNames::Labelled(_)) {
            warnings.push(
                "its character set is not in the log, so text that is not UTF-8 comes as bytes"
                    .into(),
            );
        }
        (known.names, known.layout) = (names, Some(layout));
        for warning in warnings {
            self.warn(index, warning);
        }
        Ok(LayoutStatus::Ready)
    }

    /// The tables of the rows so far.
    pub(super) fn seen(&self) -> impl Iterator<Item = Arc<TableSchema>> {
        self.known.values().map(|known| match &known.layout {
            Some(layout) => Arc::clone(&layout.table),
            None => Arc::new(TableSchema::new(known.name.clone())),
        })
    }

    /// Logs each distinct warning once.
    pub(super) fn warn(&mut self, index: usize, warning: String) {
        let TableName { database, table } = &self.known[index].name;
        let text = format!("{database}.{table}: {warning}");
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        let hash = warned.hasher().hash_one(&text);
        if !warned.contains(&hash) {
            tracing::warn!("{text}");
            if warned.len() == WARNED_MAX {
                warned.clear();
            }
            warned.insert(hash);
        }
    }
}

/// Whether column lists, masks or conditions apply to the table, under this name or another.
pub(crate) fn has_column_rules(
    rules: &ChangeRules,
    schemas: &SchemaHistory,
    at: LogOffset,
    name: &TableName,
) -> bool {
    !rules.columns.is_empty() && {
        let (table, later) = (
            schemas.schema_or_lineage_at(at, name),
            schemas.future_of(at, name),
        );
        let is_masked_elsewhere = || {
            rules
                .columns
                .of(&table, &later)
                .check_foreign_keys(schemas, at)
                .is_err()
        };
        rules.columns.may_apply(&table, &later) || is_masked_elsewhere()
    }
}

/// Whether there are masks or conditions, and `name` is no known table. Any table may be behind it.
pub(crate) fn may_be_view(
    rules: &ChangeRules,
    schemas: &SchemaHistory,
    at: LogOffset,
    name: &TableName,
) -> bool {
    rules.columns.rewrites_rows()
        && !schemas.awaits_seed()
        && !schemas.exists_at(at, name)
        && !schemas.exists_at(schema::NOW, name)
}

/// Whether the event may hold the text of DML, which [`may_be_view`] cannot judge yet.
#[inline]
pub(crate) fn awaits_table_list(
    rules: &ChangeRules,
    schemas: &SchemaHistory,
    entry: &BatchEntry,
) -> bool {
    let (kind, flags) = (entry.kind, entry.txn_flags);
    let is_inside = flags != TxnFlags::COMMON_BEGIN && !flags.ends_transaction();
    (kind.is_statement_text() || (kind.is_statement() && is_inside))
        && rules.columns.rewrites_rows()
        && schemas.awaits_seed()
}
