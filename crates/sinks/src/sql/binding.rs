//! Binds one version of a source table to a target table. No I/O.

use std::cell::Cell as Flag;
use std::rc::Rc;
use std::sync::Arc;

use binlog::rows::{Cell, Operation, RowImage};
use cdc::change::layout::{LayoutColumn, TableLayout};
use cdc::change::{CopyState, Rows, TxnInfo};
use cdc::schema::table::{Presence, TableSchema, TypeKind};

use super::add_column;
use super::events::{self, EventTable, LoggedRow};
use super::settings::{QualifiedName, SqlDialect};
use super::table::{ChildKey, Dependencies, TargetTable};
use super::text::Operand;
use super::value::{ValueConverter, ValueSyntax};
use crate::database::added::AddedColumn;
use crate::database::mapping::{MappedColumn, MappingPlan};

/// Everything needed to turn one table's row changes into statements.
#[derive(Debug, Clone)]
pub(super) struct TableBinding {
    pub flavor: SqlDialect,
    pub name: QualifiedName,
    /// The quoted name.
    pub table: String,
    pub source: Arc<TableSchema>,
    /// The columns to write, followed by the stored generated columns that a mirror verifies.
    pub columns: Vec<BoundColumn>,
    /// The columns that identify a row: the key, or all columns if there is none.
    pub lookup_columns: Vec<BoundColumn>,
    pub has_key: bool,
    /// Whether the target enforces the key.
    pub is_key_unique: bool,
    /// Whether an upsert of `columns` can replace an update. See `statements::upsert`.
    pub can_upsert: bool,
    pub has_other_unique_keys: bool,
    /// The target's unique keys whose columns are all written, as indexes into `columns`.
    pub unique_keys: Vec<Vec<usize>>,
    /// Whether an update of `columns` has the same result as a delete followed by an insert.
    pub covers_target: bool,
    pub dependencies: Dependencies,
    /// The source has already checked a mirror's foreign keys, so only their cascades need to run.
    pub is_mirror: bool,
    pub is_transactional: bool,
    pub is_sequence: bool,
    /// Whether the target has exactly the source's columns, and all of them are delivered.
    pub has_same_columns: bool,
    /// Whether the target has a required column that gets no value.
    pub omits_required: bool,
    /// Whether the target's AUTO_INCREMENT counter must follow the source's.
    pub has_counter: bool,
    /// Whether this is a mirror's table with a generated column.
    pub has_generated: bool,
    /// Whether generated values are read back and verified. Cleared once one cannot be made to
    /// match.
    pub checks_generated: Flag<bool>,
    /// Set if a mirror can receive the rows as binlog events.
    pub events: Option<EventTable>,
    /// Set once the target has refused an event because its schema differs.
    pub refuses_events: Flag<bool>,
    /// In PostgreSQL, the foreign keys that refer to the table, and the columns that they refer to.
    pub children: Vec<ChildKey>,
    pub referenced: Vec<LayoutColumn>,
    /// Unless it is complete, changes are applied as `idempotent` describes.
    pub copy_state: CopyState,
    /// Set while a snapshot replaces the table's rows. See `stale_keys`.
    pub stale_keys: Option<Rc<Self>>,
    pub is_postgres_mirror: bool,
    /// The quoted column that marks deleted rows, if they stay.
    pub deletion_mark: Option<String>,
}

/// A source column, bound to a target column.
#[derive(Debug, Clone)]
pub(super) struct BoundColumn {
    /// The quoted name in the target.
    pub name: String,
    pub field: LayoutColumn,
    pub syntax: ValueSyntax,
    /// Whether the target computes it, so that it is not written.
    pub is_generated: bool,
    /// Whether an update that omits it would change it, as with ON UPDATE CURRENT_TIMESTAMP.
    pub updates_itself: bool,
}

/// One row change, converted for the target.
#[derive(Debug, Clone)]
pub(super) struct RowChange {
    pub operation: Operation,
    /// One value for each of the binding's `lookup_columns`. Empty for an insert without a key.
    pub key: Vec<Operand>,
    /// One value for each of the binding's `columns`. Empty for a delete.
    pub values: Vec<Operand>,
    /// Whether an update may change the key.
    pub moves: bool,
    pub checks_foreign_keys: bool,
    pub skips_check_constraints: bool,
    /// For a mirror's table with generated columns, the `time_zone` to compute them in.
    pub time_zone: Option<Rc<str>>,
    /// Set if the binding has `events`.
    pub logged: Option<LoggedRow>,
    /// Whether to try `logged` before SQL.
    pub prefers_event: bool,
    /// Set if SQL cannot express the change. `values` is then empty, and so is `key` unless a
    /// snapshot needs it.
    pub needs_event: Option<NeedsEvent>,
}

/// Why a row can be applied only as a binlog event.
#[derive(Debug, Clone)]
pub(super) enum NeedsEvent {
    Value(Box<str>),
    /// An old version of a row in a system-versioned table.
    History,
}

impl TableBinding {
    pub(super) fn new(
        plan: &MappingPlan,
        layout: &TableLayout,
        target: &TargetTable,
        converter: &ValueConverter,
        copy_state: CopyState,
    ) -> Result<Self, String> {
        let (flavor, name, layout) = (converter.flavor, &target.name, plan.layout(layout));
        if let Some(engine) = target
            .nontransactional_engine
            .as_ref()
            .filter(|_| !converter.is_mirror)
        {
            return Err(format!(
                "the target's table {name} uses the engine {engine}, which cannot roll back, so \
                 a change could apply twice; run ALTER TABLE ... ENGINE=InnoDB there"
            ));
        }
        // Each server maintains the period columns of a system-versioned table itself.
        let is_data = |mapped: &&MappedColumn| {
            let column = layout.column(&mapped.field);
            column.presence != Presence::Period && column.period.is_none()
        };
        let mut key: Vec<_> = plan.key.iter().filter(is_data).collect();
        let needs_key = converter.is_mirror
            || converter.is_postgres_mirror
            || (key.is_empty() && copy_state != CopyState::Complete);
        if needs_key && layout.table.primary_key.is_empty() {
            key = unique_key(plan, &layout.table).unwrap_or_default();
        }
        let unlisted = |it: &&MappedColumn| !plan.columns.iter().any(|c| c.field == it.field);
        let (mut columns, mut written, mut found) = (Vec::new(), Vec::new(), Vec::new());
        let (mut generated, mut missing, mut referenced) = (Vec::new(), Vec::new(), Vec::new());
        for mapped in
            (plan.columns.iter().filter(is_data)).chain(key.iter().copied().filter(unlisted))
        {
            let source = layout.column(&mapped.field);
            let Some(column) = target.column(&converter.column_name(&mapped.name)) else {
                if source.generated && !key.iter().any(|it| it.field == mapped.field) {
                    continue;
                }
                missing.push((source, mapped.name.as_str()));
                continue;
            };
            if written.contains(&&column.name) {
                return Err(same_column(target, &column.name));
            }
            if (target.children.iter()).any(|key| key.parent_columns.contains(&column.name)) {
                referenced.push(mapped.field);
            }
            let bound = BoundColumn {
                name: flavor.quote(&column.name),
                field: mapped.field,
                syntax: converter.syntax(&mapped.field, column),
                is_generated: column.is_generated,
                updates_itself: column.updates_itself,
            };
            if let Some(place) = key.iter().position(|it| it.field == mapped.field) {
                found.push((place, bound.clone(), &column.name));
            }
            if !column.is_generated {
                columns.push(bound);
                written.push(&column.name);
            } else if column.is_stored && source.generated {
                generated.push(bound);
            }
        }
        if !missing.is_empty() {
            return Err(add_column::advice(flavor, target, &layout.table, &missing));
        }
        if columns.is_empty() {
            return Err(format!(
                "no column is left to write to the target's table {name}; exclude the table"
            ));
        }
        found.sort_by_key(|(place, ..)| *place);
        let is_key = |index: &Vec<String>| {
            index.len() == found.len() && found.iter().all(|(.., name)| index.contains(name))
        };
        let is_key_unique = target.unique_keys.iter().any(is_key);
        let has_other_unique_keys = !target.unique_keys.iter().all(is_key);
        let place = |name: &String| written.iter().position(|it| *it == name);
        let unique_keys =
            (target.unique_keys.iter()).filter_map(|key| key.iter().map(place).collect());
        let unique_keys = unique_keys.collect();
        let unwritten = || {
            (target.columns.iter()).filter(|it| !it.is_generated && !written.contains(&&it.name))
        };
        let mut dependencies = target.dependencies;
        if converter.is_mirror && !dependencies.may_cascade {
            (dependencies.is_child, dependencies.is_parent) = (false, false);
        }
        let has_key = !found.is_empty();
        let lookup_columns = match has_key {
            true => found.into_iter().map(|(_, bound, _)| bound).collect(),
            false => {
                let is_known = |it: &&BoundColumn| {
                    !plan.added(&it.field).is_some_and(AddedColumn::is_volatile)
                };
                columns.iter().filter(is_known).cloned().collect()
            }
        };
        let mark = (columns.iter()).find(|it| {
            plan.added(&it.field)
                .is_some_and(AddedColumn::is_deletion_mark)
        });
        let deletion_mark = mark.map(|it| it.name.clone());
        let has_same_columns = events::has_same_columns(layout, target);
        let sources = || layout.table.columns.iter();
        // Without a key each check scans the table, so check only for the likeliest cause, a time
        // zone.
        let checks_generated = converter.is_mirror
            && !generated.is_empty()
            && unwritten().next().is_none()
            && (has_key || sources().any(|it| it.data_type.kind == TypeKind::Timestamp));
        if checks_generated {
            columns.extend(generated);
        }
        Ok(Self {
            flavor,
            name: name.clone(),
            table: flavor.quote_table(name),
            source: Arc::clone(&layout.table),
            has_key,
            is_key_unique,
            can_upsert: is_key_unique && !unwritten().any(|it| it.is_required),
            has_other_unique_keys,
            unique_keys,
            covers_target: unwritten().next().is_none(),
            lookup_columns,
            columns,
            dependencies,
            is_mirror: converter.is_mirror,
            is_transactional: target.nontransactional_engine.is_none(),
            is_sequence: target.is_sequence,
            has_same_columns,
            omits_required: unwritten().any(|it| it.lacks_default),
            has_counter: converter.is_mirror && sources().any(|it| it.auto_increment),
            has_generated: converter.is_mirror && sources().any(|it| it.generated),
            checks_generated: Flag::new(checks_generated),
            events: None,
            refuses_events: Flag::new(false),
            children: match flavor {
                SqlDialect::MySql => Vec::new(),
                SqlDialect::Postgres => target.children.clone(),
            },
            referenced,
            copy_state,
            stale_keys: None,
            is_postgres_mirror: converter.is_postgres_mirror,
            deletion_mark,
        })
    }

    pub(crate) fn is_idempotent(&self) -> bool {
        self.copy_state != CopyState::Complete
    }

    /// Whether an update that keeps the key has no column to set.
    pub(crate) fn writes_only_key(&self) -> bool {
        self.columns.iter().filter(|it| !it.is_generated).count() <= self.lookup_columns.len()
    }

    /// Whether the before images have the columns needed to find their rows.
    pub(crate) fn can_find(&self, rows: Rows<'_>) -> bool {
        let (before, _) = rows.images(0);
        let is_logged = |field: &LayoutColumn| before.cell(field.index) != Cell::Absent;
        let is_mapped =
            |field: &LayoutColumn| self.lookup_columns.iter().any(|it| it.field == *field);
        match rows.operation {
            Operation::Insert => true,
            _ if self.lookup_columns.iter().all(|it| is_logged(&it.field)) => true,
            _ if self.has_key => false,
            // A partial image has one of the source's unique keys, and all its columns are needed.
            _ => (0..self.source.columns.len())
                .filter(|&index| before.cell(index) != Cell::Absent)
                .filter(|&index| !self.source.columns[index].generated)
                .all(|index| {
                    rows.layout
                        .fields
                        .iter()
                        .any(|it| it.index == index && is_mapped(it))
                }),
        }
    }

    /// Converts one row. The error says which value the target cannot store. `logged` is the same
    /// row in its binlog event.
    pub(super) fn change(
        &self,
        rows: Rows<'_>,
        row: usize,
        converter: &ValueConverter,
        logged: Option<LoggedRow>,
    ) -> Result<RowChange, String> {
        let (before, after) = rows.images(row);
        let data = rows.logged().data;
        let operands = |columns: &[BoundColumn], image: RowImage<'_>| {
            let mut operands = Vec::with_capacity(columns.len());
            for column in columns {
                let source = &self.source.columns[column.field.index];
                let operand = converter.operand(column, &source.data_type, image, data);
                operands
                    .push(operand.map_err(|cause| format!("column `{}`: {cause}", source.name))?);
            }
            Ok::<_, String>(operands)
        };
        let operation = rows.operation;
        let key = || match operation {
            Operation::Insert if !self.has_key => Ok(Vec::new()),
            Operation::Insert => operands(&self.lookup_columns, after),
            _ => operands(&self.lookup_columns, before),
        };
        let values = || match operation {
            Operation::Delete => Ok(Vec::new()),
            _ => operands(&self.columns, after),
        };
        let (key, values, needs_event) = match key().and_then(|key| Ok((key, values()?))) {
            _ if rows.is_history() => (Vec::new(), Vec::new(), Some(NeedsEvent::History)),
            Ok((key, values)) => (key, values, None),
            Err(cause) if logged.is_none() => return Err(cause),
            Err(cause) => {
                // A snapshot needs the key to replace the row.
                let key = (self.is_idempotent().then(key).transpose()?).unwrap_or_default();
                (key, Vec::new(), Some(NeedsEvent::Value(cause.into())))
            }
        };
        let is_changed = |it: &LayoutColumn| !it.keeps(before.cell(it.index), after.cell(it.index));
        let checks_foreign_keys = match self.flavor {
            SqlDialect::MySql => {
                rows.checks_foreign_keys()
                    && (!self.is_mirror
                        || (self.dependencies.is_parent && operation != Operation::Insert))
            }
            // Its triggers do what the source's foreign keys did.
            SqlDialect::Postgres if self.is_postgres_mirror && self.children.is_empty() => {
                !self.dependencies.is_parent || rows.checks_foreign_keys()
            }
            // False only if one of the target's foreign keys could act.
            SqlDialect::Postgres => {
                self.children.is_empty()
                    || !events::skips_foreign_key_checks(rows)
                    || operation == Operation::Insert
                    || (operation == Operation::Update && !self.referenced.iter().any(is_changed))
            }
        };
        let prefers_event = self.events.as_ref().is_some_and(|events| {
            let is_more_exact = events.is_preferred
                || !rows.logged().is_full
                || !key.iter().chain(&values).all(Operand::is_simple);
            // An event fails if its row is missing.
            needs_event.is_some()
                || (is_more_exact && (operation == Operation::Insert || !self.is_idempotent()))
        });
        Ok(RowChange {
            operation,
            key,
            values,
            moves: operation == Operation::Update
                && self.lookup_columns.iter().any(|it| is_changed(&it.field)),
            checks_foreign_keys,
            skips_check_constraints: self.is_mirror && events::skips_check_constraints(rows),
            time_zone: None,
            logged,
            prefers_event,
            needs_event,
        })
    }

    /// The value of [`RowChange::time_zone`] for the changes of `transaction`.
    pub(super) fn time_zone(&self, transaction: &TxnInfo) -> Option<Rc<str>> {
        self.has_generated
            .then(|| match &transaction.time_zone[..] {
                [] => "DEFAULT".into(),
                name => format!("_ascii X'{}'", hex::encode(name)).into(),
            })
    }

    /// Whether a partial image omits a stored generated column, which the target must then compute.
    /// The source recomputes all of them at each update, but logs only those whose inputs were set.
    pub(crate) fn lacks_generated<'v>(&self, values: impl Iterator<Item = &'v Operand>) -> bool {
        self.checks_generated.get()
            && (self.columns.iter().zip(values))
                .any(|(column, value)| column.is_generated && value.is_absent())
    }

    /// The row in its binlog event, if it should be applied that way.
    pub(crate) fn event_of<'r>(&self, change: &'r RowChange) -> Option<&'r LoggedRow> {
        (change.logged.as_ref()).filter(|_| change.prefers_event && !self.refuses_events.get())
    }
}

/// The columns of [`TableSchema::unique_key`], if all of them are written.
fn unique_key<'p>(plan: &'p MappingPlan, table: &TableSchema) -> Option<Vec<&'p MappedColumn>> {
    let mapped = |at| plan.columns.iter().find(|it| it.field.index == at);
    table.unique_key()?.into_iter().map(mapped).collect()
}

/// The error for two names that differ only in case, or only beyond the target's length limit.
pub(crate) fn same_column(target: &TargetTable, column: &str) -> String {
    format!(
        "two columns would be written to `{column}` of the target's table {}; rename one in a \
         mapping's `columns`",
        target.name
    )
}

impl RowChange {
    pub(super) fn size(&self) -> usize {
        let operands = self.key.iter().chain(&self.values);
        let len: usize = operands.map(|it| size_of::<Operand>() + it.size()).sum();
        len + self.logged.as_ref().map_or(0, LoggedRow::size)
    }
}
