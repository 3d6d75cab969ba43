//! Marks tables as drifted after unlogged changes, for targets that are not mirrors.

use std::rc::Rc;
use std::time::{Duration, Instant};

use binlog::table::TableName;
use cdc::change::statement::StatementChange;
use cdc::change::{Change, Rows};
use cdc::filter::ConsumerKind;
use cdc::schema::table::{ColumnSchema, TableSchema};
use foldhash::HashMap;

use super::SqlContext;
use super::add_column::{self, Backfill};
use super::settings::{QualifiedName, SqlDialect};
use super::table::TargetTable;
use super::target::{Target, TargetError};
use crate::SinkError;
use crate::database::drift::{Cascade, Drift, DriftDetector, DriftKind, backfills_rows};
use crate::database::mapping::has_had_name;

/// How long a missing foreign key is cached. It may be added at any time, but the lookup is slow.
const MISSING_KEY_AGE_MAX: Duration = Duration::from_secs(1);
/// A column that was added without its default is wrong in all old rows, so a sample is enough.
const SAMPLE_ROWS: usize = 1000;

/// Decides whether each detected drift affects the target.
pub(super) struct DriftTracker {
    context: Rc<SqlContext>,
    pub detector: DriftDetector,
    /// Keyed by parent, child and whether it is a delete. The value is when the cascade was found
    /// to be missing in the target, or `None` if the target has it.
    cascades: HashMap<(TableName, TableName, bool), Option<Instant>>,
}

impl DriftTracker {
    pub(super) fn new(context: Rc<SqlContext>) -> Self {
        let mut detector = DriftDetector::new(context.schemas.clone(), &context.filter);
        if context.settings.is_postgres_mirror {
            detector.consumer_kind = ConsumerKind::Replica;
        }
        Self {
            detector,
            cascades: HashMap::default(),
            context,
        }
    }

    /// Marks the child tables of the source's cascades, unless the target has equivalent foreign
    /// keys.
    pub(crate) async fn check_cascades(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        cascades: Vec<Cascade>,
    ) -> Result<(), SinkError> {
        for cascade in cascades {
            let key = (
                cascade.path[0].parent.clone(),
                cascade.drift.table.clone(),
                cascade.path[0].is_delete,
            );
            let is_fresh =
                |it: &&Option<Instant>| it.is_none_or(|at| at.elapsed() < MISSING_KEY_AGE_MAX);
            let missing_since = match self.cascades.get(&key).filter(is_fresh) {
                Some(known) => *known,
                None => {
                    let found = (!self.target_cascades(target, &cascade).await?).then(Instant::now);
                    *self.cascades.entry(key).insert_entry(found).get()
                }
            };
            if missing_since.is_some() {
                let cause = cascade.drift.cause(change)
                    + ". To avoid it, give the target the same foreign keys";
                self.context
                    .reporter
                    .drifted(&cascade.drift.table, &cause)?;
            }
        }
        Ok(())
    }

    /// Whether the target reproduces the cascade, or does not have the affected table.
    async fn target_cascades(
        &self,
        target: &mut Target,
        cascade: &Cascade,
    ) -> Result<bool, SinkError> {
        target.clear_foreign_keys();
        if self.describe(target, &cascade.drift.table).await?.is_none() {
            return Ok(true);
        }
        for link in &cascade.path {
            let mapping = self.context.settings.database.mapping_of(&link.parent);
            if link.is_delete && mapping.is_ok_and(|it| it.marks_deleted()) {
                return Ok(false);
            }
            let parent = self.describe(target, &link.parent).await?;
            let child = self.describe(target, &link.child).await?;
            let acts = parent.zip(child).is_some_and(|(parent, child)| {
                parent.children.iter().any(|key| {
                    key.table
                        .to_string()
                        .eq_ignore_ascii_case(&child.name.to_string())
                        && key.action(link.is_delete) == link.action
                })
            });
            if !acts {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The cascades that `rows` may have triggered on the source.
    pub(crate) fn cascades_of(&mut self, change: &Change<'_>, rows: Rows<'_>) -> Vec<Cascade> {
        match self.context.settings.is_mirror {
            true => Vec::new(),
            false => self.detector.of_rows(change, rows),
        }
    }

    /// Marks the tables in which the statement affects rows that the target has. All rows before
    /// the statement must have been applied.
    pub(crate) async fn check_statement(
        &mut self,
        target: &mut Target,
        change: &Change<'_>,
        statement: &StatementChange,
        drifts: Vec<Drift>,
    ) -> Result<(), SinkError> {
        self.cascades.clear();
        for drift in drifts {
            let table = self.describe(target, &drift.table).await?;
            let has_rows = has_rows(target, table.as_ref()).await?;
            let mut advice = String::new();
            let has_drifted = match (&drift.kind, &table) {
                _ if self.target_of(&drift.table).is_none() => false,
                (DriftKind::RenamedTo(other) | DriftKind::RenamedFrom(other), _)
                    if self.detector.passes(other)
                        && self.target_of(other) == self.target_of(&drift.table)
                        && !self
                            .context
                            .settings
                            .database
                            .separates(other, &drift.table) =>
                {
                    false
                }
                (DriftKind::RenamedFrom(old), _) if !has_rows && self.detector.passes(old) => {
                    let old = self.describe(target, old).await?;
                    self::has_rows(target, old.as_ref()).await?
                }
                (DriftKind::RenamedFrom(_) | DriftKind::RowsMoved { may_gain: true }, _) => true,
                (
                    DriftKind::ColumnAdded(column) | DriftKind::ColumnConverted(column),
                    Some(table),
                ) => {
                    match self
                        .written_as(statement, &drift.table, column)
                        .filter(|_| has_rows)
                    {
                        None => false,
                        Some((source, name)) => match table.column(&name) {
                            Some(found) if found.is_generated => false,
                            None if column.generated => false,
                            _ if matches!(drift.kind, DriftKind::ColumnConverted(_)) => true,
                            Some(found) => {
                                let is_shared = self
                                    .context
                                    .other_source_of_target(change, &drift.table)?
                                    .is_some();
                                lacks_default(target, table, &found.name, column, is_shared).await?
                            }
                            None => {
                                let alter = add_column::statement(
                                    target.flavor,
                                    table,
                                    source,
                                    &[(column, &name)],
                                );
                                if add_column::backfill(target.flavor, column) != Backfill::Unknown
                                {
                                    advice = format!(
                                        ". Instead of the copy, it is enough to run: {alter}"
                                    );
                                }
                                backfills_rows(column)
                            }
                        },
                    }
                }
                _ => has_rows,
            };
            if has_drifted {
                self.context
                    .reporter
                    .drifted(&drift.table, &(drift.cause(change) + &advice))?;
            }
        }
        Ok(())
    }

    /// Warns about cascades into `table` that the sink can neither reproduce nor detect.
    pub(crate) fn warn_of_excluded_parents(&mut self, table: &TableSchema) {
        for parent in self.detector.excluded_parents(table) {
            self.context
                .reporter
                .warn(&Cascade::excluded_parent_warning(&table.name, &parent));
        }
    }

    /// The table's schema and the column's name in the target. `None` if the column is not written.
    fn written_as<'s>(
        &self,
        statement: &'s StatementChange,
        name: &TableName,
        column: &ColumnSchema,
    ) -> Option<(&'s TableSchema, String)> {
        let touched = statement.tables.iter().rfind(|it| it.name == *name)?;
        let source =
            (touched.schema.as_deref()).filter(|it| it.position_of(&column.name).is_some())?;
        let mapping = self.context.settings.database.mapping_of(name).ok()?;
        let is_key = || mapping.key.iter().any(|it| has_had_name(column, it));
        let unlisted = (!mapping.only_listed_columns || is_key()).then_some(&column.name);
        Some((source, mapping.listed_name(column).or(unlisted)?.clone()))
    }

    fn target_of(&self, source: &TableName) -> Option<QualifiedName> {
        let settings = &self.context.settings;
        let mapping = settings.database.mapping_of(source).ok()?;
        (!settings.is_ignored(&source.database, &source.table))
            .then(|| settings.target_of(mapping, source))
    }

    /// Also returns `None` for a table that the account cannot see, and so has never written.
    async fn describe(
        &self,
        target: &mut Target,
        source: &TableName,
    ) -> Result<Option<TargetTable>, SinkError> {
        let Some(name) = self.target_of(source) else {
            return Ok(None);
        };
        let _waiting = self.context.waiting_on(&name);
        match target.describe(&name).await {
            Err(TargetError::Transient(cause)) => Err(SinkError::Transient(cause)),
            outcome => Ok(outcome.unwrap_or_default()),
        }
    }
}

pub(crate) async fn has_rows(
    target: &mut Target,
    table: Option<&TargetTable>,
) -> Result<bool, SinkError> {
    let Some(table) = table else {
        return Ok(false);
    };
    let text = format!(
        "SELECT '' FROM {} LIMIT 1",
        target.flavor.quote_table(&table.name)
    );
    returns_rows(target, &text).await
}

/// Whether an existing target column is missing the value that the source's rows were given. If
/// several tables share the target, those that were altered earlier have written other values.
async fn lacks_default(
    target: &mut Target,
    table: &TargetTable,
    name: &str,
    column: &ColumnSchema,
    is_shared: bool,
) -> Result<bool, SinkError> {
    let flavor = target.flavor;
    let condition = match (add_column::backfill(flavor, column), flavor) {
        (Backfill::Unknown, _) => return Ok(true),
        (Backfill::Null, _) if is_shared => return Ok(false),
        (Backfill::Null, _) => "c IS NOT NULL".into(),
        (Backfill::Value(_), _) if is_shared => "c IS NULL".into(),
        (Backfill::Value(value), SqlDialect::MySql) => format!("NOT c <=> {value}"),
        (Backfill::Value(value), SqlDialect::Postgres) => format!("c IS DISTINCT FROM {value}"),
    };
    let (name, table) = (flavor.quote(name), flavor.quote_table(&table.name));
    let sample = format!("SELECT {name} AS c FROM {table} LIMIT {SAMPLE_ROWS}");
    returns_rows(
        target,
        &format!("SELECT '' FROM ({sample}) s WHERE {condition} LIMIT 1"),
    )
    .await
}

/// Also true if the query fails.
async fn returns_rows(target: &mut Target, query: &str) -> Result<bool, SinkError> {
    match target.query_text(query).await {
        Err(TargetError::Transient(cause)) => Err(SinkError::Transient(cause)),
        outcome => Ok(!outcome.is_ok_and(|rows| rows.is_empty())),
    }
}
