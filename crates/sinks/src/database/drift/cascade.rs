//! Detects rows changed by foreign key actions, which servers before MySQL 9.6 do not log.

use std::ops::RangeInclusive;
use std::rc::Rc;

use binlog::position::LogOffset;
use binlog::rows::Operation;
use binlog::table::TableName;
use cdc::change::layout::LayoutCache;
use cdc::change::{Change, Rows};
use cdc::schema::NOW;
use cdc::schema::table::TableSchema;
use cdc::sql::definition::{ForeignKey, ReferentialAction};
use foldhash::HashSet;

use super::{Drift, DriftDetector, DriftKind};

/// A table that foreign key actions change after a change to another table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cascade {
    pub drift: Drift,
    /// The foreign keys that lead from the changed table to the drifting one.
    pub path: Vec<CascadeLink>,
}

/// One foreign key's action.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CascadeLink {
    pub parent: TableName,
    pub child: TableName,
    /// Each of the parent's columns, with the child's that refers to it.
    pub columns: Vec<(String, String)>,
    /// True if the parent's rows are deleted, and false if they are updated.
    pub is_delete: bool,
    pub action: ReferentialAction,
}

/// The cascades that changes to one table trigger.
#[derive(Default)]
struct CascadeTargets {
    on_delete: Vec<Cascade>,
    /// Each cascade comes with the index of the column that triggers it.
    on_update: Vec<(usize, Cascade)>,
}

/// The foreign keys at the current position, and the cascades derived from them.
#[derive(Default)]
pub(super) struct CascadeCache {
    /// The schema history's revision and the range of positions for which the cache is valid.
    valid: Option<(u64, RangeInclusive<LogOffset>)>,
    children: Vec<TableSchema>,
    by_layout: LayoutCache<Rc<CascadeTargets>>,
}

impl Cascade {
    /// The warning for one of [`DriftDetector::excluded_parents`].
    pub(crate) fn excluded_parent_warning(child: &TableName, parent: &TableName) -> String {
        format!(
            "{} has a foreign key that cascades from {}, which the subscription excludes; before \
             MySQL 9.6 the rows that it changes are not logged, so the target misses them \
             unnoticed. Include that table too",
            crate::full_name(child),
            crate::full_name(parent)
        )
    }
}

impl DriftDetector {
    /// The subscribed tables that these rows may have changed through unlogged cascades. It is
    /// cheap, and allocates only if it finds some.
    pub fn of_rows(&mut self, change: &Change<'_>, rows: Rows<'_>) -> Vec<Cascade> {
        let can_cascade = rows.operation != Operation::Insert && rows.checks_foreign_keys();
        let Some(targets) = can_cascade.then(|| self.targets_of(change, rows)).flatten() else {
            return Vec::new();
        };
        if rows.operation == Operation::Delete {
            return targets.on_delete.clone();
        }
        let changes = |&column: &usize| {
            (0..rows.count())
                .map(|row| rows.images(row))
                .any(|(before, after)| {
                    after.cell(column).is_known() && after.cell(column) != before.cell(column)
                })
        };
        let reached = targets
            .on_update
            .iter()
            .filter(|(column, _)| changes(column));
        reached.map(|(_, cascade)| cascade.clone()).collect()
    }

    /// The subscribed tables that deleting these rows could change.
    pub fn of_deletes(&mut self, change: &Change<'_>, rows: Rows<'_>) -> Vec<Cascade> {
        (self.targets_of(change, rows)).map_or(Vec::new(), |it| it.on_delete.clone())
    }

    /// `None` if no table has a foreign key with an action.
    fn targets_of(&mut self, change: &Change<'_>, rows: Rows<'_>) -> Option<Rc<CascadeTargets>> {
        self.refresh(change.token.at);
        if self.cascades.children.is_empty() {
            return None;
        }
        if self.cascades.by_layout.get(rows.layout).is_none() {
            let targets = Rc::new(self.targets(&rows.layout.table));
            self.cascades.by_layout.insert(rows.layout, targets);
        }
        self.cascades.by_layout.get(rows.layout).cloned()
    }

    /// The parents of `child`'s cascading keys that the subscription excludes, and whose changes
    /// therefore cannot be detected.
    pub(crate) fn excluded_parents(&mut self, child: &TableSchema) -> Vec<TableName> {
        let keys = child.foreign_keys.iter().filter(|key| key.has_action());
        let parents = keys.map(|key| declared_parent(child, key));
        parents.filter(|it| !self.passes(it)).collect()
    }

    fn refresh(&mut self, at: LogOffset) {
        let (cache, revision) = (&mut self.cascades, self.schemas.revision());
        let holds = (cache.valid.as_ref()).is_some_and(|it| it.0 == revision && it.1.contains(&at));
        if !holds {
            cache.valid = Some((
                revision,
                at..=self.schemas.next_change_from(at).unwrap_or(NOW),
            ));
            let children = self.schemas.tables_with_cascades_at(at);
            if children != cache.children {
                cache.children = children;
                cache.by_layout.clear();
            }
        }
    }

    fn targets(&mut self, table: &TableSchema) -> CascadeTargets {
        let children = &self.cascades.children;
        let mut targets = CascadeTargets {
            on_delete: trace(children, table, None),
            on_update: Vec::new(),
        };
        for column in 0..table.columns.len() {
            let cascades = trace(children, table, Some(vec![column]));
            targets
                .on_update
                .extend(cascades.into_iter().map(|it| (column, it)));
        }
        targets.on_delete.retain(|it| self.passes(&it.drift.table));
        targets
            .on_update
            .retain(|(_, it)| self.passes(&it.drift.table));
        targets
    }
}

/// Follows the foreign key actions that a change to `table` triggers. `set` has the columns of an
/// update, or is `None` for a delete.
pub(super) fn trace(
    children: &[TableSchema],
    table: &TableSchema,
    set: Option<Vec<usize>>,
) -> Vec<Cascade> {
    let (mut found, mut followed) = (Vec::new(), HashSet::default());
    let mut left = vec![(table, set, Vec::new())];
    while let Some((parent, set, path)) = left.pop() {
        let keys =
            (children.iter()).flat_map(|it| it.foreign_keys.iter().map(move |key| (it, key)));
        for (child, key) in keys.filter(|(child, key)| refers_to(child, key, parent)) {
            let is_referenced = |it| positions(parent, &key.parent_columns).contains(it);
            let action = match &set {
                None => key.on_delete,
                Some(set) if set.iter().any(is_referenced) => key.on_update,
                Some(_) => ReferentialAction::Restrict,
            };
            let is_delete = set.is_none();
            if action == ReferentialAction::Restrict
                || !followed.insert((&child.name, &key.name, is_delete))
            {
                continue;
            }
            let referenced = positions(parent, &key.parent_columns).into_iter();
            let referenced = referenced.map(|it| parent.columns[it].name.clone());
            let mut path: Vec<CascadeLink> = path.clone();
            path.push(CascadeLink {
                parent: parent.name.clone(),
                child: child.name.clone(),
                columns: referenced.zip(key.columns.iter().cloned()).collect(),
                is_delete,
                action,
            });
            found.push(Cascade {
                drift: Drift {
                    table: child.name.clone(),
                    kind: DriftKind::Cascaded(table.name.clone()),
                },
                path: path.clone(),
            });
            let deletes = is_delete && action == ReferentialAction::Cascade;
            left.push((
                child,
                (!deletes).then(|| positions(child, &key.columns)),
                path,
            ));
        }
    }
    found
}

/// A key still refers to a renamed parent, although the child's schema has the old name.
fn refers_to(child: &TableSchema, key: &ForeignKey, parent: &TableSchema) -> bool {
    let database = key.parent_database.as_ref().unwrap_or(&child.name.database);
    let mut names = [&parent.name].into_iter().chain(&parent.former_names);
    names.any(|it| {
        it.table.eq_ignore_ascii_case(&key.parent_table)
            && it.database.eq_ignore_ascii_case(database)
    })
}

/// The parent table as `child`'s schema names it.
pub fn declared_parent(child: &TableSchema, key: &ForeignKey) -> TableName {
    TableName {
        database: (key.parent_database.as_ref().unwrap_or(&child.name.database)).clone(),
        table: key.parent_table.clone(),
    }
}

/// The indexes of the named columns, or of the primary key if `names` is empty.
pub(crate) fn positions(table: &TableSchema, names: &[String]) -> Vec<usize> {
    let renamed = |name: &String| {
        let was_called = |former: &String| former.to_lowercase() == name.to_lowercase();
        (table.columns.iter()).position(|it| it.former_names.iter().any(was_called))
    };
    match names {
        [] => table.primary_key.clone(),
        _ => (names
            .iter()
            .filter_map(|it| table.position_of(it).or_else(|| renamed(it))))
        .collect(),
    }
}
