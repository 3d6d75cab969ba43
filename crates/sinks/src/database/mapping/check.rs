//! Checks mappings against the source's columns, for `binrelay check`. No I/O.

use std::collections::{BTreeMap, HashSet};

use binlog::table::TableName;
use cdc::diagnostic::{Diagnostic, abbreviate_list};
use cdc::schema::table::{ColumnSchema, Presence};

use super::{Mapping, TableSelector};
use crate::database::DatabaseSettings;
use crate::{SourceTable, full_name};

/// The limit for each kind of diagnostic, since sharded tables repeat a mistake many times.
const DIAGNOSTICS_MAX: usize = 10;

/// A mapping, applied to the current schema of a source table.
pub struct CheckedMapping<'a, Options = ()> {
    pub table: &'a SourceTable,
    pub mapping: &'a Mapping<Options>,
    /// The columns to write, with their names in the target. Empty if the schema is unknown.
    pub columns: Vec<(&'a ColumnSchema, &'a str)>,
    /// Empty if the table has no key, or a part of it is excluded.
    pub key: Vec<&'a ColumnSchema>,
}

impl SourceTable {
    /// The columns that the subscription receives.
    pub fn delivered(&self) -> impl Iterator<Item = &ColumnSchema> {
        let columns = self.schema.iter().flat_map(|it| &it.columns);
        columns.filter(|it| it.presence != Presence::Internal && !self.hidden.contains(&it.name))
    }

    /// Finds a column, ignoring case. The error completes "the column, which ...".
    pub fn column(&self, name: &str) -> Result<&ColumnSchema, &'static str> {
        let is_it = |other: &String| other.to_lowercase() == name.to_lowercase();
        (self.delivered().find(|it| is_it(&it.name)))
            .or_else(|| (self.delivered()).find(|it| it.former_names.iter().any(is_it)))
            .ok_or(match self.hidden.iter().any(is_it) {
                true => "the subscription excludes",
                false => "the table lacks",
            })
    }
}

/// Applies the mappings to `tables`. Reports unknown columns and unused mappings.
pub(crate) fn plans<'a, Options: Clone>(
    settings: &'a DatabaseSettings<Options>,
    tables: impl IntoIterator<Item = &'a SourceTable>,
    diagnostics: &mut Vec<Diagnostic>,
) -> Vec<CheckedMapping<'a, Options>> {
    let (mut plans, mut problems) = (Vec::new(), Vec::new());
    for table in tables {
        match settings.mapping_of(&table.name) {
            Ok(mapping) => plans.push(plan(table, mapping, &mut problems)),
            Err(cause) => problems.push(Diagnostic::error(format!(
                "{}: {cause}",
                full_name(&table.name)
            ))),
        }
    }
    extend_abbreviated(diagnostics, problems);
    for (number, mapping) in (1..).zip(&settings.mappings) {
        if !plans.is_empty() && !plans.iter().any(|it| std::ptr::eq(it.mapping, mapping)) {
            let name = match &mapping.tables {
                TableSelector::Named(name) => format!("the mapping of {name}"),
                _ => format!("mapping number {number}"),
            };
            diagnostics.push(Diagnostic::warning(format!(
                "{name} is used by none of the tables that the subscription gets now; check its \
                 spelling, the filter and the mappings before it"
            )));
        }
    }
    plans
}

fn plan<'a, Options>(
    table: &'a SourceTable,
    mapping: &'a Mapping<Options>,
    diagnostics: &mut Vec<Diagnostic>,
) -> CheckedMapping<'a, Options> {
    let mut plan = CheckedMapping {
        table,
        mapping,
        columns: Vec::new(),
        key: Vec::new(),
    };
    let Some(schema) = &table.schema else {
        return plan;
    };
    let mut listed = Vec::new();
    for (source, target) in &mapping.columns {
        let found = plan.find("columns", source, Diagnostic::warning, diagnostics);
        listed.extend(found.map(|column| (&column.name, &**target)));
    }
    for column in table.delivered() {
        let target = listed.iter().find(|it| *it.0 == column.name).map(|it| it.1);
        let target = target.or((!mapping.only_listed_columns).then_some(&*column.name));
        plan.columns.extend(target.map(|name| (column, name)));
    }
    let added = || mapping.added.iter().map(|it| &it.schema);
    plan.columns.extend(added().map(|it| (it, &*it.name)));
    let mut names = HashSet::new();
    if let Some((_, twice)) = plan.columns.iter().find(|it| !names.insert(it.1)) {
        diagnostics.push(Diagnostic::error(format!(
            "two columns of {} would be written as `{twice}`; rename one in the mapping's `columns`",
            full_name(&table.name)
        )));
    }
    let key: Vec<_> = match mapping.key.is_empty() {
        true => (schema.primary_key.iter())
            .map(|&index| table.column(&schema.columns[index].name).ok())
            .collect(),
        false => (mapping.key.iter())
            .map(|name| {
                (added().find(|it| it.name.eq_ignore_ascii_case(name)))
                    .or_else(|| plan.find("key", name, Diagnostic::error, diagnostics))
            })
            .collect(),
    };
    plan.key = Option::from_iter(key).unwrap_or_default();
    plan
}

impl<'a, Options> CheckedMapping<'a, Options> {
    /// Finds a column that the mapping's `setting` names, and reports it if it is missing.
    pub fn find(
        &self,
        setting: &str,
        name: &str,
        severity: fn(String) -> Diagnostic,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Option<&'a ColumnSchema> {
        self.table.schema.as_ref()?;
        let report = |why: &&str| {
            diagnostics.push(severity(format!(
                "`{setting}` in the mapping of {} names the column `{name}`, which {why}; name \
                 one that the subscription gets",
                full_name(&self.table.name)
            )));
        };
        self.table.column(name).inspect_err(report).ok()
    }
}

/// Warns about each target that receives the rows of several tables.
pub(crate) fn warn_of_merged_targets<'a>(
    targets: impl IntoIterator<Item = (String, &'a TableName)>,
    diagnostics: &mut Vec<Diagnostic>,
) {
    let mut sources = BTreeMap::<_, Vec<_>>::new();
    for (target, table) in targets {
        sources.entry(target).or_default().push(full_name(table));
    }
    let merged = sources.iter().filter(|(_, tables)| tables.len() > 1);
    let warning = |(target, tables): (&String, &Vec<_>)| merge_warning(target, tables);
    extend_abbreviated(diagnostics, merged.map(warning).map(Diagnostic::warning));
}

pub(crate) fn merge_warning(target: &str, tables: &[String]) -> String {
    format!(
        "{} are merged into {target}, where rows with the same key overwrite and delete each other; \
         make sure that no key occurs in two of them, or give each its own `target`",
        abbreviate_list(tables)
    )
}

/// Adds the first few of `more`, most severe first, and says how many were omitted.
pub(crate) fn extend_abbreviated(
    diagnostics: &mut Vec<Diagnostic>,
    more: impl IntoIterator<Item = Diagnostic>,
) {
    let mut more = Vec::from_iter(more);
    more.sort_by_key(|it| std::cmp::Reverse(it.severity as u8));
    let omitted = more.len().saturating_sub(DIAGNOSTICS_MAX);
    more.truncate(DIAGNOSTICS_MAX);
    if let Some(last) = more.last_mut().filter(|_| omitted > 0) {
        last.details.push(format!("and {omitted} more"));
    }
    diagnostics.extend(more);
}
