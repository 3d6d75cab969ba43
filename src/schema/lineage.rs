//! The names that a table and its columns have had, which are kept even while its definition is not.

use serde::{Deserialize, Serialize};

use super::table::{Column, Table, same_name};
use crate::binlog::table::TableName;
use crate::sql::definition::{Clauses, Touch};

/// Past this, the names in the middle go: rules use the first ones or the latest.
const FORMER_NAMES_MAX: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<TableName>,
    /// Each renamed column, and its former names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    columns: Vec<(String, Vec<String>)>,
}

impl Lineage {
    pub fn of(table: &Table) -> Self {
        let renamed = table
            .columns
            .iter()
            .filter(|column| !column.former_names.is_empty());
        Self {
            tables: table.former_names.clone(),
            columns: renamed
                .map(|it| (it.name.clone(), it.former_names.clone()))
                .collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty() && self.columns.is_empty()
    }

    pub fn bestow(&self, table: &mut Table) {
        table.former_names.clone_from(&self.tables);
        for (name, former_names) in &self.columns {
            if let Some(column) = table.position_of(name) {
                table.columns[column].former_names.clone_from(former_names);
            }
        }
    }

    /// Follows the renames in a statement on a table whose columns are not known.
    pub fn follow(&mut self, clauses: &Clauses) {
        let changed = clauses
            .columns
            .iter()
            .filter_map(|it| Some((&it.replaces.as_ref()?.name, &it.name)));
        let renamed = clauses
            .touched_columns
            .iter()
            .filter_map(|(target, touch)| match touch {
                Touch::Rename(name) => Some((&target.name, name)),
                _ => None,
            });
        let mut followed = Vec::new();
        for (from, to) in changed
            .chain(renamed)
            .filter(|(from, to)| !same_name(from, to))
        {
            let known = self
                .columns
                .iter()
                .position(|(name, _)| same_name(name, from));
            let mut former_names = known
                .map(|at| self.columns.remove(at).1)
                .unwrap_or_default();
            remember(&mut former_names, from.clone());
            followed.push((to.clone(), former_names));
        }
        self.columns
            .retain(|(name, _)| !followed.iter().any(|(to, _)| same_name(name, to)));
        self.columns.extend(followed);
    }
}

impl Column {
    pub(super) fn inherit_names(&mut self, old: &Self) {
        self.former_names.clone_from(&old.former_names);
        if !same_name(&self.name, &old.name) {
            remember(&mut self.former_names, old.name.clone());
        }
    }
}

pub fn remember<T: PartialEq>(former_names: &mut Vec<T>, name: T) {
    if !former_names.contains(&name) {
        if former_names.len() >= FORMER_NAMES_MAX {
            former_names.remove(FORMER_NAMES_MAX / 2);
        }
        former_names.push(name);
    }
}
