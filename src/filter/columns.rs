//! Decides which columns of a table a subscription receives.

use std::collections::HashSet;
use std::str::FromStr;

use super::tables::base_tables;
use crate::binlog::table::TableName;
use crate::schema::table::{Column, Table};

/// A table that has an `include` list ignores its `exclude` list, as in Canal.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ColumnRules {
    pub include: ColumnLists,
    pub exclude: ColumnLists,
}

/// Column names by `db.table`, all in lower case.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ColumnLists(Vec<(String, Vec<String>)>);

impl ColumnLists {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add<'a>(
        &mut self,
        table: &str,
        columns: impl IntoIterator<Item = &'a str>,
    ) -> Result<(), String> {
        let table = table.trim().to_lowercase();
        let columns: Vec<_> = (columns.into_iter().map(str::to_lowercase)).collect();
        if !table.contains('.') || table.contains(['\\', '*']) {
            return Err(format!(
                "{table:?} is not an exact name; write it as db.table"
            ));
        }
        if columns.is_empty() || columns.iter().any(String::is_empty) {
            return Err(format!("the list for {table} lacks a column's name"));
        }
        self.merge(table, columns);
        Ok(())
    }

    fn merge(&mut self, table: String, columns: Vec<String>) {
        match self.0.iter_mut().find(|(known, _)| *known == table) {
            Some((_, known)) => known.extend(columns),
            None => self.0.push((table, columns)),
        }
    }

    fn get(&self, table: &str) -> Option<&[String]> {
        let found = self.0.iter().find(|(known, _)| known == table);
        found.map(|(_, columns)| &columns[..])
    }
}

impl FromIterator<Self> for ColumnLists {
    fn from_iter<T: IntoIterator<Item = Self>>(parts: T) -> Self {
        let mut lists = Self::default();
        for (table, columns) in parts.into_iter().flat_map(|part| part.0) {
            lists.merge(table, columns);
        }
        lists
    }
}

/// Canal's spelling: `db.table:a/b,db.other:c`.
impl FromStr for ColumnLists {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut lists = Self::default();
        for rule in text.split(',').filter(|rule| !rule.trim().is_empty()) {
            let (table, columns) = (rule.split_once(':'))
                .ok_or_else(|| format!("{rule:?} names no columns; write it as db.table:a/b"))?;
            lists.add(table, columns.split('/').map(str::trim))?;
        }
        Ok(lists)
    }
}

/// The lists that bear on one table.
pub struct TableColumnRules<'a>(Vec<Rule<'a>>);

struct Rule<'a> {
    includes: bool,
    columns: &'a [String],
}

impl ColumnRules {
    pub fn is_empty(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty()
    }

    /// The tables that have lists and are not among `names`.
    pub fn tables_besides(&self, names: &[TableName]) -> impl Iterator<Item = &String> {
        let keys: HashSet<_> = names
            .iter()
            .map(|name| key(&name.database, &name.table))
            .collect();
        let listed = self
            .include
            .0
            .iter()
            .chain(&self.exclude.0)
            .map(|(table, _)| table);
        listed.filter(move |table| !keys.contains(*table))
    }

    /// A warning about the first table that has both kinds of list.
    pub fn overlap(&self) -> Option<String> {
        let mut tables = self.exclude.0.iter().map(|(table, _)| table);
        let table = tables.find(|table| self.include.get(table).is_some())?;
        Some(format!(
            "{table} has a list of columns to include, so its list to exclude is ignored"
        ))
    }

    /// The rules of a table under each name that it has had, and of the tables that it shadows.
    pub fn of<'n>(&self, names: impl IntoIterator<Item = &'n TableName>) -> TableColumnRules<'_> {
        let mut rules = Vec::new();
        for name in names {
            for table in std::iter::once(&*name.table).chain(base_tables(&name.table)) {
                let key = key(&name.database, table);
                let included = self.include.get(&key).map(|columns| (true, columns));
                let found = included.or(self.exclude.get(&key).map(|columns| (false, columns)));
                rules.extend(found.map(|(includes, columns)| Rule { includes, columns }));
            }
        }
        TableColumnRules(rules)
    }

    pub fn of_table(&self, table: &Table) -> TableColumnRules<'_> {
        self.of(std::iter::once(&table.name).chain(&table.former_names))
    }
}

fn key(database: &str, table: &str) -> String {
    format!("{database}.{table}").to_lowercase()
}

impl TableColumnRules<'_> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// No rename brings a column out: one that was renamed is included by an earlier name only.
    pub fn passes(&self, column: &Column) -> bool {
        self.0.iter().all(|rule| {
            let lists = |name: &String| rule.columns.contains(&name.to_lowercase());
            let by_former_name = column.former_names.iter().any(lists);
            match rule.includes {
                true if column.former_names.is_empty() => lists(&column.name),
                true => by_former_name,
                false => !by_former_name && !lists(&column.name),
            }
        })
    }

    /// Says which listed names do not do what their author will expect.
    pub fn warnings(&self, table: &Table) -> Vec<String> {
        let mut warnings = Vec::new();
        for rule in &self.0 {
            let key = if rule.includes {
                "include_columns"
            } else {
                "exclude_columns"
            };
            for listed in rule.columns {
                let is_listed = |name: &String| name.to_lowercase() == *listed;
                let found = (table.columns.iter())
                    .find(|it| is_listed(&it.name) || it.former_names.iter().any(is_listed));
                match found.map(|column| (self.passes(column), column.former_names.first())) {
                    None => {
                        warnings.push(format!("{key} names `{listed}`, which it does not have"))
                    }
                    Some((false, Some(former))) if rule.includes => warnings.push(format!(
                        "`{listed}` stays excluded, as it was when it was called `{former}`; \
                         add that name to {key} to receive it"
                    )),
                    Some(_) => {}
                }
            }
        }
        warnings
    }
}
