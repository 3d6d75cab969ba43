//! One client's column lists, masks and row conditions, and what it has compiled from them.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use binlog::batch::{Batch, BatchEntry};
use binlog::position::LogOffset;
use binlog::rows::RowBlock;
use binlog::table::{RowsHeader, TableName};
use foldhash::HashMap;

use super::RewriteError;
use super::candidates::Candidates;
use super::row_index::{MapId, RowIndexCache};
use crate::change::rules::ChangeRules;
use crate::change::tables::{
    LayoutStatus, MappedTables, awaits_table_list, has_column_rules, may_be_view,
};
use crate::filter::columns::ColumnRules;
use crate::filter::rows::{KeyRanges, RowRules, RowsConsumer, check_ddl};
use crate::filter::statement::AllTables;
use crate::limits;
use crate::schema::SchemaHistory;
use crate::sql::{Action, ObjectKind, ParsedStatement, Statement};

/// Beyond this many tables, it forgets which have rules.
const NAMES_MAX: usize = 4096;

/// The rules and the schemas that they need. Any thread can make a [`ColumnFilter`] of them.
#[derive(Clone)]
pub struct ReplicaColumnRules {
    rules: Arc<ChangeRules>,
    schemas: SchemaHistory,
}

/// Applies [`ReplicaColumnRules`] for an [`EventRewriter`](super::EventRewriter).
pub struct ColumnFilter {
    pub rules: ReplicaColumnRules,
    /// Where the current event starts, or its compressed transaction. The driver sets the file.
    pub at: LogOffset,
    /// Whether each table has rules, and at which positions, as of `revision` of the history.
    names: HashMap<Arc<TableName>, (bool, Range<LogOffset>)>,
    /// The same for the keys that pass, under each table map that it has looked up in a row index.
    lookups: HashMap<MapId, (Arc<KeyRanges>, Range<LogOffset>)>,
    revision: u64,
    tables: MappedTables,
    block: RowBlock,
    pub(super) has_conditions: bool,
    pub(super) row_indexes: Option<Rc<RefCell<RowIndexCache>>>,
}

impl ReplicaColumnRules {
    /// `None` if there are no `columns`. `like` says what to do with unknown tables.
    pub fn new(columns: ColumnRules, like: &ChangeRules, schemas: &SchemaHistory) -> Option<Self> {
        (!columns.is_empty()).then(|| Self {
            rules: Arc::new(ChangeRules {
                columns,
                on_unknown_table: like.on_unknown_table,
                include_credentials: true,
                ..ChangeRules::default()
            }),
            schemas: schemas.clone(),
        })
    }

    pub fn columns(&self) -> &ColumnRules {
        &self.rules.columns
    }
}

/// What becomes of the rows of a table that has rules.
pub(super) enum TableRows<'a> {
    Unchanged,
    Dropped,
    Rewritten(&'a RowRules, &'a mut RowBlock),
}

impl ColumnFilter {
    /// Filters with conditions share `row_indexes`.
    pub fn new(
        rules: ReplicaColumnRules,
        row_indexes: Option<&Rc<RefCell<RowIndexCache>>>,
    ) -> Self {
        let has_conditions = rules.columns().has_conditions();
        Self {
            rules,
            at: LogOffset::default(),
            names: HashMap::default(),
            lookups: HashMap::default(),
            revision: 0,
            tables: MappedTables::for_replica(),
            block: RowBlock::new(limits::get()),
            has_conditions,
            row_indexes: row_indexes.filter(|_| has_conditions).cloned(),
        }
    }

    /// Releases the last batch, so that a stalled client does not hold it.
    pub fn end_batch(&mut self) {
        self.block.close();
    }

    #[inline]
    fn forget_outdated(&mut self) {
        if std::mem::replace(&mut self.revision, self.rules.schemas.revision()) != self.revision
            || self.names.len().max(self.lookups.len()) >= NAMES_MAX
        {
            self.names.clear();
            self.lookups.clear();
        }
    }

    /// Whether the table has rules, and the offset in the current file until which that holds.
    pub(super) fn has_rules(&mut self, name: &Arc<TableName>) -> (bool, u64) {
        self.forget_outdated();
        let (ReplicaColumnRules { rules, schemas }, at) = (&self.rules, self.at);
        let known = self
            .names
            .get(name)
            .filter(|it| it.1.contains(&at))
            .cloned();
        let (has_rules, span) = known.unwrap_or_else(|| {
            let found = (
                has_column_rules(rules, schemas, at, name),
                schemas.span(at, name),
            );
            self.names.insert(Arc::clone(name), found.clone());
            found
        });
        (has_rules, offset_in(at.file, span.end))
    }

    /// Notes the map of a table that has rules. `is_first` if the statement has had no such map.
    #[inline]
    pub(super) fn map(
        &mut self,
        batch: &Batch,
        entry: &BatchEntry,
        is_first: bool,
    ) -> Result<(), RewriteError> {
        if is_first {
            self.tables.end_statement();
        }
        let mapped = self
            .tables
            .map(batch.event(entry), batch.format(), &mut AllTables);
        mapped.map(drop).map_err(RewriteError::Undecidable)
    }

    /// The rules for a rows event whose map was noted.
    #[inline]
    pub(super) fn rules_for(&mut self, header: RowsHeader) -> Result<TableRows<'_>, RewriteError> {
        let ReplicaColumnRules { rules, schemas } = &self.rules;
        let lost = || {
            RewriteError::Undecidable(
                "the rules of a table changed inside its statement; connect again".into(),
            )
        };
        let index = self.tables.find(header.table_id).ok_or_else(lost)?;
        let status = self
            .tables
            .resolve(index, self.at, schemas, rules)
            .map_err(RewriteError::Undecidable)?;
        Ok(
            match (
                status,
                self.tables.get(index).layout().map(|it| &it.row_rules),
            ) {
                (LayoutStatus::Pending, _) => return Err(RewriteError::SchemaPending),
                (_, None) => TableRows::Dropped,
                (_, Some(None)) => TableRows::Unchanged,
                (_, Some(Some(rules))) => TableRows::Rewritten(rules, &mut self.block),
            },
        )
    }

    /// Whether another client of the core has conditions too. For one alone, an index does not pay.
    #[inline]
    pub(super) fn shares_indexes(&self) -> bool {
        // The core itself holds one reference.
        (self.row_indexes.as_ref()).is_some_and(|it| Rc::strong_count(it) > 2)
    }

    /// Adds the rows that may pass of the batch's `table`, whose map was noted. `entry` is one of
    /// its rows events. `None` if every row must be tested.
    pub(super) fn look_up(
        &mut self,
        (batch, entry, table): (&Batch, &BatchEntry, usize),
        candidates: &mut Candidates,
    ) -> Option<()> {
        self.forget_outdated();
        let header = RowsHeader::parse(batch.event(entry), batch.format().table_id_len()).ok()?;
        let TableRows::Rewritten(..) = self.rules_for(header).ok()? else {
            return None;
        };
        let index = self.tables.find(header.table_id)?;
        let rules = self.tables.get(index).layout()?.row_rules.as_ref()?;
        let (mut indexes, (_, map)) = (
            self.row_indexes.as_ref()?.borrow_mut(),
            self.tables.logged_map(index),
        );
        let id = indexes.look_up((batch, table), (map, rules), candidates)?;
        if let Some((_, span)) = self.names.get(&batch.tables()[table])
            && let Some(keys) = rules.key_ranges.as_ref()
            && span.contains(&self.at)
        {
            // Tables mostly share a condition, and one copy of it stays in the CPU cache.
            let any = self.lookups.values().next().map(|it| &it.0);
            let keys = Arc::clone(any.filter(|it| *it == keys).unwrap_or(keys));
            self.lookups.insert(id, (keys, span.clone()));
        }
        Some(())
    }

    /// Does [`Self::look_up`] for the tables that need no new index and no new rules. Returns the
    /// offset until which their rules hold, or `None` if the batch has no indexes.
    #[inline]
    pub(super) fn repeat_lookups(
        &mut self,
        batch: &Batch,
        candidates: &mut Candidates,
    ) -> Option<u64> {
        self.forget_outdated();
        let mut end = u64::MAX;
        let keys_of = |id| {
            let (keys, span) = self.lookups.get(&id).filter(|it| it.1.contains(&self.at))?;
            end = end.min(offset_in(self.at.file, span.end));
            Some(&**keys)
        };
        (self.row_indexes.as_ref()?.borrow()).look_up_known(batch, keys_of, candidates)?;
        Some(end)
    }

    /// Whether SQL that names the table could reveal hidden values.
    pub(crate) fn hides_values_of(&self, name: &TableName) -> bool {
        has_column_rules(&self.rules.rules, &self.rules.schemas, self.at, name)
    }

    #[inline]
    pub(super) fn awaits_table_list(&self, entry: &BatchEntry) -> bool {
        awaits_table_list(&self.rules.rules, &self.rules.schemas, entry)
    }

    pub(super) fn may_be_view(&self, name: &TableName) -> bool {
        may_be_view(&self.rules.rules, &self.rules.schemas, self.at, name)
    }

    /// Fails if a statement that passes the table filter must not be sent. `written` are those of
    /// its tables that pass.
    pub(crate) fn check_statement(
        &self,
        parsed: &ParsedStatement<'_>,
        written: &[TableName],
    ) -> Result<(), String> {
        let statement = &parsed.statement;
        let (action, kind) = match statement {
            Statement::Definition(it) => (Some(it.action), it.kind),
            Statement::List(it) => (Some(it.action), it.kind),
            _ => (None, ObjectKind::Table),
        };
        let copies_rows =
            (action, kind) == (Some(Action::Create), ObjectKind::Table) && parsed.has_select();
        if copies_rows || matches!(statement, Statement::Data { .. }) {
            let mut used = statement.written().into_iter().chain(statement.read());
            let found = (used.find(|&it| self.hides_values_of(&it.into()))).or_else(|| {
                statement
                    .existing()
                    .find(|&it| self.may_be_view(&it.into()))
            });
            return found.map_or(Ok(()), |table| {
                Err(format!(
                    "a change that uses {table} was logged as a statement, which masks, column lists and row \
                     conditions cannot apply to; set binlog_format=ROW on the source"
                ))
            });
        }
        let place = (&self.rules.schemas, self.at);
        let mut changed = written
            .iter()
            .filter(|_| matches!(kind, ObjectKind::Table | ObjectKind::Index));
        changed.try_for_each(|name| {
            check_ddl(self.rules.columns(), place, name, RowsConsumer::Replica)
        })
    }
}

/// Where `end` is in `file`, or beyond all of that.
#[inline]
fn offset_in(file: u64, end: LogOffset) -> u64 {
    if end.file == file {
        end.offset
    } else {
        u64::MAX
    }
}
