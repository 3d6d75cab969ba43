//! The tables that are still to be copied, followed through entries and DDL.
//!
//! The thread that copies and each stream that delivers keep their own plan. They agree, since a
//! plan depends only on the entries and the schema history.

use binlog::position::LogOffset;
use binlog::table::TableName;
use serde::{Deserialize, Serialize};

use super::{CopyProgress, EntryBody, SnapshotEntry, SnapshotReason};
use crate::filter::TableRules;
use crate::schema::table::TableSchema;
use crate::schema::{Effect, SchemaHistory, TableChange};
use crate::sql::definition::ForeignKey;

/// The state of a cursor's snapshots at one position of the log. It is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SnapshotPlan {
    at: LogOffset,
    /// Sorted by name.
    tables: Vec<PlannedTable>,
    next_id: u64,
    /// The filter whose tables are copied or planned. A stream omits other tables until an entry
    /// adds them. `None` if tables are copied only on request.
    pub rules: Option<TableRules>,
    /// Whether any row has been copied since the plan was last empty.
    pub has_rows: bool,
}

/// A table whose copy is not complete.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PlannedTable {
    /// It survives renames. The table with the lowest is copied first.
    pub id: u64,
    pub name: TableName,
    pub reason: SnapshotReason,
    pub deferral: Deferral,
    pub has_begun: bool,
    /// As in [`EntryBody::BeginTable`].
    pub replaces_rows: bool,
    pub row_count: u64,
    pub progress: Option<CopyProgress>,
}

/// Why a table's changes are omitted until its copy begins. The copy includes their effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Deferral {
    None,
    /// Without a key, a consumer could not tell that it receives a row twice.
    NoKey,
    /// Only for targets with foreign keys, which need the parent's rows first.
    ForeignKey,
}

impl SnapshotPlan {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    /// The DDL before this has been followed.
    pub fn position(&self) -> LogOffset {
        self.at
    }

    pub fn tables(&self) -> &[PlannedTable] {
        &self.tables
    }

    pub fn get(&self, name: &TableName) -> Option<&PlannedTable> {
        Some(&self.tables[self.find(name).ok()?])
    }

    pub fn with_id(&self, id: u64) -> Option<&PlannedTable> {
        self.tables.iter().find(|it| it.id == id)
    }

    /// The table to copy now.
    pub fn next(&self) -> Option<&PlannedTable> {
        self.tables.iter().min_by_key(|it| it.id)
    }

    /// Calls `visit` with each position in it, for translating them to another relay's log.
    pub fn visit_offsets(&mut self, visit: &mut dyn FnMut(&mut LogOffset)) {
        visit(&mut self.at);
        (self.tables.iter_mut().flat_map(|it| &mut it.progress))
            .for_each(|it| it.visit_offsets(visit));
    }

    /// Forgets every table.
    pub fn clear(&mut self) {
        self.tables.clear();
    }

    /// Plans a table ahead of the entry that will. A sink then gets past the changes that it cannot
    /// apply, which is often why the copy was requested.
    pub fn expect(&mut self, name: &TableName) {
        if self.get(name).is_none() {
            self.add(name.clone(), SnapshotReason::Requested, Deferral::None);
        }
    }

    pub fn apply(&mut self, entry: &SnapshotEntry, schemas: &SchemaHistory) {
        self.follow(schemas, entry.at);
        match &entry.body {
            EntryBody::Start(start) => {
                if start.reason.is_full() {
                    self.clear();
                }
                self.has_rows &= !self.is_empty();
                self.rules.clone_from(&start.rules);
                for (name, deferral) in &start.tables {
                    self.add(name.clone(), start.reason, *deferral);
                }
            }
            EntryBody::Define(_) => {}
            EntryBody::BeginTable {
                table,
                replaces_rows,
                progress,
            } => {
                if let Some(table) = self.get_mut(table) {
                    (table.has_begun, table.deferral) = (true, Deferral::None);
                    (table.replaces_rows, table.row_count) = (*replaces_rows, 0);
                    table.progress.clone_from(progress);
                }
            }
            EntryBody::Rows(chunk) => {
                let copied = chunk.marks.map_or(0, |_| chunk.row_count);
                self.has_rows |= copied > 0;
                if let Some(table) = self.get_mut(&chunk.table) {
                    table.row_count += copied;
                    table.progress.clone_from(&chunk.progress);
                }
            }
            EntryBody::EndTable { table, .. } => _ = self.remove(table),
        }
    }

    /// Applies the renames, drops and exchanged partitions before `to`.
    pub fn follow(&mut self, schemas: &SchemaHistory, to: LogOffset) {
        while !self.is_empty()
            && let Some(at) = schemas.next_change_from(self.at).filter(|at| *at < to)
        {
            self.follow_statement(schemas, at);
            self.at = at.just_after();
        }
        self.at = self.at.max(to);
    }

    fn follow_statement(&mut self, schemas: &SchemaHistory, at: LogOffset) {
        let changes = schemas.changes_at(at);
        let exists = |name: &TableName| schemas.exists_at(at.just_after(), name);
        let mut vacated = Vec::new();
        for change in &changes {
            let name = &change.name;
            match (&change.renamed_from, change.effect) {
                (Some(from), _) => {
                    if let Some(table) = self.remove(from) {
                        vacated.push((from, table.reason));
                        let name = name.clone();
                        self.insert(PlannedTable { name, ..table });
                    }
                }
                (None, Effect::Dropped) if !exists(name) => _ = self.remove(name),
                // The name's earlier table went with its database, and all new rows are logged.
                (None, Effect::Created) if !schemas.exists_at(at, name) => _ = self.remove(name),
                _ => {}
            }
        }
        // After an online schema change, the consumer expects the rows under the old name.
        for (name, reason) in vacated {
            if exists(name) && self.get(name).is_none() {
                self.add(name.clone(), reason, Deferral::None);
            }
        }
        let partners = exchange_partners(schemas, at, &changes);
        if let Some(reason) = partners.iter().find_map(|it| Some(self.get(it)?.reason)) {
            for name in partners.into_iter().filter(exists) {
                self.add(name, reason, Deferral::None);
            }
        }
    }

    /// A table that is already planned starts over, and keeps its place in the order.
    fn add(&mut self, name: TableName, reason: SnapshotReason, deferral: Deferral) {
        let table = match self.remove(&name) {
            Some(known) => PlannedTable {
                reason: Some(reason)
                    .filter(|it| it.replaces_rows())
                    .unwrap_or(known.reason),
                progress: None,
                ..known
            },
            None => PlannedTable {
                id: self.next_id,
                name,
                reason,
                deferral,
                has_begun: false,
                replaces_rows: false,
                row_count: 0,
                progress: None,
            },
        };
        self.next_id += 1;
        self.insert(table);
    }

    fn find(&self, name: &TableName) -> Result<usize, usize> {
        self.tables.binary_search_by(|it| it.name.cmp(name))
    }

    fn get_mut(&mut self, name: &TableName) -> Option<&mut PlannedTable> {
        self.find(name).ok().map(|index| &mut self.tables[index])
    }

    fn insert(&mut self, table: PlannedTable) {
        match self.find(&table.name) {
            Ok(index) => self.tables[index] = table,
            Err(index) => self.tables.insert(index, table),
        }
    }

    fn remove(&mut self, name: &TableName) -> Option<PlannedTable> {
        self.find(name).ok().map(|index| self.tables.remove(index))
    }
}

/// The tables between which the statement at `at` has moved a partition's rows, if it has.
fn exchange_partners(
    schemas: &SchemaHistory,
    at: LogOffset,
    changes: &[TableChange],
) -> Vec<TableName> {
    let is_alter = |it: &&TableChange| it.effect == Effect::Altered && it.renamed_from.is_none();
    let Some(altered) = changes.iter().find(is_alter) else {
        return Vec::new();
    };
    let related = altered.table.iter().flat_map(|it| &it.former_names);
    let exchanged = related.filter(|it| schemas.span(at.just_after(), it).start == at.just_after());
    let mut names = Vec::from_iter(changes.iter().map(|it| &it.name).chain(exchanged).cloned());
    names.sort();
    names.dedup();
    match names.len() {
        1 => Vec::new(),
        _ => names,
    }
}

/// What the table `name` is called after the statement at `at`.
pub fn name_after(schemas: &SchemaHistory, at: LogOffset, name: TableName) -> TableName {
    (schemas.changes_at(at).into_iter()).fold(name, |name, change| {
        match change.renamed_from.as_ref() == Some(&name) {
            true => change.name,
            false => name,
        }
    })
}

/// The tables that `table`'s foreign keys refer to at `at`, each with its key.
pub fn parents_of<'t>(
    schemas: &SchemaHistory,
    at: LogOffset,
    table: &'t TableSchema,
) -> Vec<(TableName, &'t ForeignKey)> {
    let parent = |key: &'t ForeignKey| {
        let database = key.parent_database.as_ref();
        let name = TableName {
            database: database.unwrap_or(&table.name.database).clone(),
            table: key.parent_table.clone(),
        };
        let renamed = || {
            let all = schemas.names_at(at).into_iter();
            (all.filter_map(|it| schemas.describe(at, &it).ok()))
                .find(|it| it.former_names.contains(&name))
        };
        let found = schemas.describe(at, &name).ok().or_else(renamed)?;
        Some((found.name.clone(), key))
    };
    table.foreign_keys.iter().filter_map(parent).collect()
}
