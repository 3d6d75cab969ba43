//! Detects operations that change a source's rows without logging them, which make a copy drift.
//!
//! This module reports what happened to which table. Each sink decides whether its target is
//! affected, and then calls `Reporter::drifted` with [`Drift::cause`].

mod cascade;
mod columns;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::sync::Arc;

use binlog::position::LogOffset;
use binlog::table::TableName;
use cdc::change::Change;
use cdc::change::statement::StatementChange;
use cdc::filter::{ConsumerKind, Matcher, TableFilter, base_tables};
use cdc::schema::SchemaHistory;
use cdc::schema::table::{ColumnSchema, TableSchema};
use cdc::sql::lexer::{Lexer, Token};
use cdc::sql::{self, Action, ObjectKind, ObjectName};

#[cfg(feature = "sql")]
pub(crate) use self::cascade::positions;
pub use self::cascade::{Cascade, CascadeLink, declared_parent};
use crate::full_name;

/// Ends the message of a drift mark.
pub(crate) const DRIFT_REMEDY: &str = "run `binrelay snapshot` to copy the table again";

/// An unlogged change to the rows of a subscribed table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Drift {
    pub table: TableName,
    pub kind: DriftKind,
}

/// What happened to a table's rows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DriftKind {
    Truncated,
    /// Includes DROP DATABASE and CREATE OR REPLACE.
    Dropped,
    /// Its rows moved to the given table, which may be outside the subscription.
    RenamedTo(TableName),
    /// It now has the rows of the given table, which may be outside the subscription.
    RenamedFrom(TableName),
    /// A partition operation, a tablespace operation or ALTER IGNORE removed rows, and may also
    /// have added some if `may_gain` is set.
    RowsMoved {
        may_gain: bool,
    },
    /// Existing rows got this new column. It is NULL unless [`backfills_rows`] says otherwise.
    ColumnAdded(Box<ColumnSchema>),
    /// The values of this column may have changed.
    ColumnConverted(Box<ColumnSchema>),
    /// An ALTER whose effect the schema history does not know.
    Unknown,
    /// A foreign key action was triggered by a change to the given parent table.
    Cascaded(TableName),
}

/// Finds the [`Drift`] that statements and row changes cause in one subscription's tables.
pub struct DriftDetector {
    schemas: SchemaHistory,
    filter: (Matcher, usize),
    pub(crate) consumer_kind: ConsumerKind,
    cascades: cascade::CascadeCache,
}

impl Drift {
    /// The message for `Reporter::drifted`, with the position, the cause and the remedy.
    pub fn cause(&self, change: &Change<'_>) -> String {
        let (table, kind) = (full_name(&self.table), &self.kind);
        (change.stop(format_args!("{table} {kind}; {DRIFT_REMEDY}"))).to_string()
    }
}

/// Completes a sentence that starts with the table's name.
impl Display for DriftKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated => write!(f, "was truncated, and the target keeps its rows"),
            Self::Dropped => write!(f, "was dropped, and the target keeps its rows"),
            Self::RenamedTo(new) => {
                write!(
                    f,
                    "was renamed to {}, and RENAME is not applied to the target",
                    full_name(new)
                )
            }
            Self::RenamedFrom(old) => {
                write!(
                    f,
                    "now has the rows of {}, and RENAME is not applied to the target",
                    full_name(old)
                )
            }
            Self::RowsMoved { .. } => write!(
                f,
                "lost or gained rows by an ALTER that logs none, such as one on a partition"
            ),
            Self::ColumnAdded(column) => write!(
                f,
                "has the new column `{}`, whose values in the existing rows are not logged",
                column.name
            ),
            Self::ColumnConverted(column) => write!(
                f,
                "had an ALTER that may have changed the values of `{}` without logging rows",
                column.name
            ),
            Self::Unknown => write!(f, "had an ALTER whose effect on its rows is not known"),
            Self::Cascaded(parent) => write!(
                f,
                "has a foreign key that cascades from {}, and the source does not log the rows \
                 that it changes",
                full_name(parent)
            ),
        }
    }
}

/// The offset of the change's own event.
pub(crate) fn offset_of(change: &Change<'_>) -> LogOffset {
    LogOffset {
        file: change.token.at.file,
        offset: change.event_info.offset,
    }
}

/// Whether adding the column gives existing rows a value other than NULL.
pub(crate) fn backfills_rows(column: &ColumnSchema) -> bool {
    use cdc::schema::table::DefaultValue;
    let has_default = (column.default.as_ref()).is_some_and(|it| *it != DefaultValue::Null);
    has_default || !column.nullable || column.generated || column.auto_increment
}

impl DriftDetector {
    /// `filter` includes the subscription's index in it.
    pub fn new(schemas: SchemaHistory, filter: &(Arc<TableFilter>, usize)) -> Self {
        Self {
            schemas,
            filter: (Matcher::new(Arc::clone(&filter.0)), filter.1),
            consumer_kind: ConsumerKind::Changes,
            cascades: cascade::CascadeCache::default(),
        }
    }

    /// Whether the subscription receives the table. A name that makes the filter fail has already
    /// stopped the stream.
    pub fn passes(&mut self, name: &TableName) -> bool {
        let (matcher, index) = &mut self.filter;
        (matcher.passes(*index, self.consumer_kind, &name.database, &name.table)).unwrap_or(true)
    }

    /// Returns nothing for harmless DDL. `seen` lists tables whose rows the sink has received,
    /// since the schema history may not know them. Excluded columns are reported too.
    pub fn of_statement<'a>(
        &mut self,
        change: &Change<'_>,
        statement: &StatementChange,
        seen: impl Iterator<Item = &'a TableName>,
    ) -> Vec<Drift> {
        let at = offset_of(change);
        let text = (statement.sql.as_str(), statement.default_database.as_str());
        let found = classify(&self.schemas, at, text, statement.dialect, seen);
        found
            .into_iter()
            .filter(|it| self.passes(&it.table))
            .collect()
    }
}

fn classify<'a>(
    schemas: &SchemaHistory,
    at: LogOffset,
    (text, database): (&str, &str),
    dialect: sql::Dialect,
    seen: impl Iterator<Item = &'a TableName>,
) -> Vec<Drift> {
    let text = text.as_bytes();
    let after = at.just_after();
    let tokens: Vec<_> = Lexer::new(text, dialect).collect();
    let has_sequence = |firsts: &[&str], second: &str| {
        (tokens.windows(2)).any(|it| it[0].is_any(firsts) && it[1].is(second))
    };
    // Modifiers come between the verb and the object type.
    let has_modifier = |word: &str| {
        let is_modifier = |it: &&Token<'_>| !it.is_any(&["TABLE", "TABLES", "DATABASE", "SCHEMA"]);
        tokens.iter().take_while(is_modifier).any(|it| it.is(word))
    };
    let name = |it: &ObjectName| stored_name(schemas, at, it);
    let versions = |old: &TableName, new: &TableName| {
        (schemas.describe(at, old).ok()).zip(schemas.describe(after, new).ok())
    };
    let mut found = Vec::new();
    let mut record = |table: &TableName, kind| {
        let table = table.clone();
        found.push(Drift { table, kind });
    };
    let statement = sql::classify(text, database, dialect);
    let moves = moves_of(&statement, name);
    match statement {
        _ if has_modifier("TEMPORARY") => {}
        sql::Statement::Database { action, name }
            if action == Action::Drop || has_modifier("REPLACE") =>
        {
            let is_gone = |it: &TableName| {
                it.database == name
                    || (it.database.to_lowercase() == name.to_lowercase()
                        && !schemas.exists_at(after, it))
            };
            let tables = schemas.names_at(at).into_iter().chain(seen.cloned());
            for table in tables.filter(is_gone).collect::<BTreeSet<_>>() {
                record(&table, DriftKind::Dropped);
            }
        }
        sql::Statement::List(list)
            if (list.kind, list.action) == (ObjectKind::Table, Action::Drop) =>
        {
            (list.items.iter()).for_each(|it| record(&name(&it.name), DriftKind::Dropped));
        }
        sql::Statement::Definition(it) if it.kind == ObjectKind::Table => {
            let table = name(&it.name);
            match it.action {
                Action::Truncate => record(&table, DriftKind::Truncated),
                Action::Create if has_modifier("REPLACE") => record(&table, DriftKind::Dropped),
                Action::Create => {}
                _ => {
                    let may_gain = it.partner.is_some()
                        || has_sequence(&["IMPORT"], "PARTITION")
                        || has_sequence(&["IMPORT"], "TABLESPACE");
                    let may_lose = has_sequence(&["DROP", "TRUNCATE", "DISCARD"], "PARTITION")
                        || has_sequence(&["DISCARD"], "TABLESPACE")
                        || (has_modifier("IGNORE")
                            && tokens.iter().any(|it| {
                                it.is_any(&[
                                    "UNIQUE",
                                    "PRIMARY",
                                    "CHECK",
                                    "PARTITION",
                                    "MODIFY",
                                    "CHANGE",
                                    "CONVERT",
                                ])
                            }));
                    if may_gain || may_lose {
                        for table in [table.clone()]
                            .into_iter()
                            .chain(it.partner.iter().map(name))
                        {
                            record(&table, DriftKind::RowsMoved { may_gain });
                        }
                    }
                    let new_name = it.renamed_to.as_ref().map_or_else(|| table.clone(), name);
                    let is_strict = columns::is_strict(dialect) && !has_modifier("IGNORE");
                    let clauses = columns::clauses(text, database, dialect);
                    let tables = versions(&table, &new_name);
                    for kind in columns::of_alter(clauses, tables, is_strict) {
                        record(&new_name, kind);
                    }
                }
            }
        }
        _ => {}
    }
    let shadows = |shadow: &TableName, base: &TableName| {
        shadow.database == base.database && base_tables(&shadow.table).contains(&&*base.table)
    };
    for (from, to) in &moves {
        let is_replaced =
            (moves.iter()).any(|(shadow, base)| base == from && shadows(shadow, base));
        if shadows(from, to) && moves.iter().any(|(other, _)| other == to) {
            // This is the final swap of an online schema change: same rows, new schema.
            let kinds = versions(to, to)
                .map(|(old, new): (Arc<TableSchema>, _)| columns::of_swap(&old, &new));
            for kind in kinds.unwrap_or_else(|| vec![DriftKind::Unknown]) {
                record(to, kind);
            }
        } else if !is_replaced {
            record(from, DriftKind::RenamedTo(to.clone()));
            record(to, DriftKind::RenamedFrom(from.clone()));
        }
    }
    found
}

/// Row events use the name as the server stores it, but a statement may use another case.
fn stored_name(schemas: &SchemaHistory, at: LogOffset, name: &ObjectName) -> TableName {
    let (name, after) = (TableName::from(name), at.just_after());
    let known = (schemas.table_at(at, &name)).or_else(|| schemas.table_at(after, &name));
    known.map_or(name, |known| known.name.clone())
}

/// The old and the new name of each table that the statement at `at` renames.
pub(crate) fn renames(
    schemas: &SchemaHistory,
    at: LogOffset,
    statement: &StatementChange,
) -> Vec<(TableName, TableName)> {
    let parsed = sql::classify(
        statement.sql.as_bytes(),
        &statement.default_database,
        statement.dialect,
    );
    moves_of(&parsed, |it| stored_name(schemas, at, it))
}

/// A chain of renames is one move.
fn moves_of(
    statement: &sql::Statement,
    name: impl Fn(&ObjectName) -> TableName,
) -> Vec<(TableName, TableName)> {
    let renames = match statement {
        sql::Statement::List(it) if it.kind == ObjectKind::Table => it
            .items
            .iter()
            .map(|it| (&it.name, &it.renamed_to))
            .collect(),
        sql::Statement::Definition(it) if it.kind == ObjectKind::Table => {
            vec![(&it.name, &it.renamed_to)]
        }
        _ => Vec::new(),
    };
    let mut moves = Vec::<(TableName, TableName)>::new();
    for (from, to) in renames
        .iter()
        .filter_map(|(from, to)| Some((name(from), name(to.as_ref()?))))
    {
        match moves.iter_mut().find(|(_, latest)| *latest == from) {
            Some((_, latest)) => *latest = to,
            None => moves.push((from, to)),
        }
    }
    moves.retain(|(from, to)| from != to);
    moves
}

/// For each column of `new`: its index in `old` and whether it keeps its values, unless it is new.
/// `None` for a statement other than an ALTER TABLE whose clauses are understood.
pub(crate) fn column_origins(
    statement: &StatementChange,
    (old, new): (&TableSchema, &TableSchema),
) -> Option<Vec<Option<(usize, bool)>>> {
    let (text, dialect) = (statement.sql.as_bytes(), statement.dialect);
    let clauses = columns::clauses(text, &statement.default_database, dialect)?;
    let is_strict =
        columns::is_strict(dialect) && !Lexer::new(text, dialect).take(3).any(|it| it.is("IGNORE"));
    Some(
        new.columns
            .iter()
            .map(|it| columns::origin(&clauses, old, it, is_strict))
            .collect(),
    )
}
