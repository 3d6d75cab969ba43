//! Finds what the SQL of an undo cannot take back, or would overwrite.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use binlog::rows::{Cell, Operation, RowImage};
use binlog::table::{TableName, full_name};
use cdc::change::statement::StatementChange;
use cdc::change::{Change, Rows};
use cdc::filter::{TableFilter, TableRules};
use cdc::schema::SchemaHistory;
use foldhash::HashSet;
use foldhash::quality::FixedState;
use sinks::database::drift::DriftDetector;
use sinks::sql::undo::UndoTable;

use crate::cli::units;

/// With more rows than this, any later change to their tables counts. The set then has 72 MiB.
const ROWS_MAX: usize = 7_000_000;

/// Collects the warnings.
pub(super) struct Hazards {
    detector: DriftDetector,
    /// A hash of the table and the key of each row that is taken back.
    rows: HashSet<u64>,
    tables: BTreeSet<TableName>,
    /// The tables whose rows the undo's DELETEs may cascade to, each with the table deleted from.
    cascade_targets: BTreeMap<TableName, TableName>,
    /// For each table, how many later changes affect those rows, and where the first is.
    later: BTreeMap<TableName, (u64, String)>,
    /// By subject, the first of each kind.
    warnings: BTreeMap<(&'static str, TableName), String>,
}

impl Hazards {
    pub(super) fn new(schemas: &SchemaHistory) -> Self {
        let everything = TableFilter::compile(&[TableRules::default()]);
        let everything = (Arc::new(everything.expect("it has no pattern")), 0);
        Self {
            detector: DriftDetector::new(schemas.clone(), &everything),
            rows: HashSet::default(),
            tables: BTreeSet::new(),
            cascade_targets: BTreeMap::new(),
            later: BTreeMap::new(),
            warnings: BTreeMap::new(),
        }
    }

    pub(super) fn add_undone(&mut self, change: &Change<'_>, rows: Rows<'_>, table: &UndoTable) {
        let name = &rows.layout.table.name;
        if !self.tables.contains(name) {
            self.tables.insert(name.clone());
        }
        if self.rows.len() < ROWS_MAX {
            (self.rows).extend(
                (0..rows.count())
                    .flat_map(|row| keys(rows, row, table))
                    .flatten(),
            );
        }
        for child in self
            .detector
            .of_rows(change, rows)
            .iter()
            .map(|it| &it.drift.table)
        {
            let cause = format_args!(
                "a foreign key cascades from {} to {}, and the rows that it changed are not logged; \
                 those that it deleted or set to NULL are not restored",
                full_name(name),
                full_name(child)
            );
            self.warn("cascade", child, change, cause);
        }
        if rows.operation == Operation::Insert {
            for cascade in self.detector.of_deletes(change, rows) {
                (self.cascade_targets).insert(cascade.drift.table, name.clone());
            }
        }
    }

    pub(super) fn add_later(&mut self, change: &Change<'_>, rows: Rows<'_>, table: &UndoTable) {
        let name = &rows.layout.table.name;
        if let Some(parent) = self.cascade_targets.remove(name) {
            let cause = format_args!(
                "{} was changed later, and the rows that the SQL deletes from {} may cascade to it",
                full_name(name),
                full_name(&parent)
            );
            self.warn("later cascade", name, change, cause);
        }
        if !self.tables.contains(name) {
            return;
        }
        let is_undone = |key: u64| self.rows.len() >= ROWS_MAX || self.rows.contains(&key);
        let affects = |row: &usize| keys(rows, *row, table).into_iter().flatten().any(is_undone);
        if let count @ 1.. = (0..rows.count()).filter(affects).count() {
            let place = || (0, format!("{}:{}", change.file, change.event_info.offset));
            self.later.entry(name.clone()).or_insert_with(place).0 += count as u64;
        }
    }

    /// For DDL, and for changes that were logged as statements.
    pub(super) fn add_later_statement(&mut self, change: &Change<'_>, statement: &StatementChange) {
        let drifts = (self.detector).of_statement(change, statement, self.tables.iter());
        let named = statement.table_name();
        for name in drifts.iter().map(|it| &it.table).chain([&named]) {
            if self.tables.contains(name) {
                let (table, sql) = (full_name(name), statement.bare_sql());
                let cause = format_args!("{table} was changed later by `{sql:.100}`");
                self.warn("statement", name, change, cause);
            }
        }
    }

    pub(super) fn warn(
        &mut self,
        kind: &'static str,
        table: &TableName,
        change: &Change<'_>,
        cause: std::fmt::Arguments<'_>,
    ) {
        (self.warnings.entry((kind, table.clone())))
            .or_insert_with(|| change.stop(cause).to_string());
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let how = if self.rows.len() >= ROWS_MAX {
            "may affect"
        } else {
            "affected"
        };
        let later = self.later.iter().map(move |(table, (count, first))| {
            format!(
                "{} {how} the same rows of {}, first at {first}; the SQL overwrites such a row, or \
                 does not find it",
                units::counted(*count, "later change"),
                full_name(table)
            )
        });
        self.warnings.values().cloned().chain(later)
    }
}

/// Identifies the row before and after its change. `None` for an image that lacks a part of the key.
fn keys(rows: Rows<'_>, row: usize, table: &UndoTable) -> [Option<u64>; 2] {
    let key = |image: RowImage<'_>| {
        let mut hasher = FixedState::default().build_hasher();
        rows.layout.table.name.hash(&mut hasher);
        for field in table.lookup_columns() {
            match image.cell(field.index) {
                Cell::Bytes(bytes) => Some(bytes).hash(&mut hasher),
                Cell::Null => None::<&[u8]>.hash(&mut hasher),
                Cell::Absent | Cell::JsonDiffOnly => return None,
            }
        }
        Some(hasher.finish())
    };
    <[_; 2]>::from(rows.images(row)).map(key)
}
