//! Finds column rules that are probably mistakes.

use std::sync::Arc;

use binlog::position::LogOffset;
use binlog::table::TableName;

use super::{ColumnList, ColumnRule, ColumnRules, RuleAction, TableColumnRules, keys_of, names_of};
use crate::schema::table::{ColumnSchema, TableSchema};
use crate::schema::{NOW, SchemaHistory};

impl ColumnRules {
    /// A message for each rule that names a table or column which does not exist at `at`. If there
    /// is such a rule this unpacks every schema, so cache the result by
    /// [`SchemaHistory::revision`].
    pub fn unmatched(&self, schemas: &SchemaHistory, at: LogOffset) -> Vec<String> {
        self.unmatched_besides([], schemas, at)
    }

    /// The same, counting `seen` as tables that exist.
    pub(crate) fn unmatched_besides(
        &self,
        seen: impl IntoIterator<Item = Arc<TableSchema>>,
        schemas: &SchemaHistory,
        at: LogOffset,
    ) -> Vec<String> {
        if self.is_empty() {
            return Vec::new();
        }
        let names = schemas.names_at(at);
        let mut searches: Vec<_> = self.rules.iter().map(RuleSearch::new).collect();
        for table in seen {
            searches.iter_mut().for_each(|search| search.visit(&table));
        }
        // The current names resolve nearly every rule, without unpacking other schemas.
        for by_lineage in [false, true] {
            for name in &names {
                searches.retain(|search| !search.missing.is_empty());
                let is_wanted = |search: &RuleSearch<'_>| by_lineage || search.rule.names(name);
                if searches.iter().any(is_wanted) {
                    let table = schemas.schema_or_lineage_at(at, name);
                    searches.iter_mut().for_each(|search| search.visit(&table));
                }
            }
        }
        searches.retain(|search| !search.missing.is_empty());
        let messages = searches.iter().flat_map(|search| search.messages(&names));
        messages.collect()
    }

    /// The tables with a list of their own for which `is_delivered` says no.
    pub fn undelivered<'n>(
        &self,
        names: &'n [TableName],
        is_delivered: impl Fn(&TableName) -> bool,
    ) -> impl Iterator<Item = &'n TableName> {
        let has_list = |name: &TableName| {
            self.rules
                .iter()
                .any(|it| it.list.pattern.is_none() && it.names(name))
        };
        (names.iter()).filter(move |name| has_list(name) && !is_delivered(name))
    }
}

/// The names in one rule that have not been found yet.
struct RuleSearch<'a> {
    rule: &'a ColumnRule,
    missing: Vec<&'a String>,
    has_table: bool,
    /// A missing name, and a column with a similar name.
    near: Vec<(&'a String, String)>,
}

impl<'a> RuleSearch<'a> {
    fn new(rule: &'a ColumnRule) -> Self {
        Self {
            rule,
            missing: rule.list.columns.iter().collect(),
            has_table: false,
            near: Vec::new(),
        }
    }

    fn visit(&mut self, table: &TableSchema) {
        let list = &self.rule.list;
        if !keys_of(table).iter().any(|key| list.matches(key)) {
            return;
        }
        self.has_table = true;
        // A table whose schema is not known may have any column.
        (self.missing).retain(|listed| !table.columns.is_empty() && find(table, listed).is_none());
        for &listed in &self.missing {
            if self.near.iter().all(|(known, _)| *known != listed)
                && let Some(column) = unlisted(list, table).find(|it| is_near(listed, &it.name))
            {
                self.near.push((listed, column.name.clone()));
            }
        }
    }

    fn messages(&self, names: &[TableName]) -> Vec<String> {
        let (key, ColumnList { tables, name, .. }) = (self.rule.key(), &self.rule.list);
        if !self.has_table {
            let mut names = names
                .iter()
                .map(|it| format!("{}.{}", it.database, it.table));
            let remedy = match names.find(|it| is_near(name, it)) {
                Some(near) => format!("did you mean {near}?"),
                None => "correct or remove it".into(),
            };
            return vec![format!(
                "{key}: a column rule names {tables}, and no such table is known; {remedy}"
            )];
        }
        let message = |&listed: &&String| {
            let remedy = match self.near.iter().find(|(known, _)| *known == listed) {
                Some((_, near)) => {
                    format!("did you mean `{near}`? The stream stops before its rows")
                }
                None if matches!(self.rule.action, RuleAction::Mask(_) | RuleAction::Rows(..)) => {
                    "correct or remove it. The stream stops before its rows".into()
                }
                None => "correct or remove it".into(),
            };
            format!("{key} names `{listed}`, and {tables} has no such column; {remedy}")
        };
        self.missing.iter().map(message).collect()
    }
}

impl TableColumnRules<'_> {
    /// Why the table's rows at `at` must not be delivered: a rule seems to misspell a column.
    pub fn misspelling(&self, schemas: &SchemaHistory, at: LogOffset) -> Option<String> {
        for (rule, listed) in self.missing() {
            let mut near = unlisted(&rule.list, self.table).filter(|column| {
                is_near(listed, &column.name) && (rule.includes() || self.passes(column))
            });
            // A name that another table has is not a typo, unless it differs only in punctuation.
            let is_suspect = |column: &&ColumnSchema| {
                letters(listed) == letters(&column.name) || !exists(rule, listed, schemas, at)
            };
            if let Some(column) = near.find(is_suspect) {
                let (key, name) = (rule.key(), &column.name);
                return Some(format!(
                    "{key} names `{listed}`, and the table has no such column but has `{name}`; \
                     correct the rule, or remove that name from it"
                ));
            }
            if matches!(rule.action, RuleAction::Mask(_)) && !exists(rule, listed, schemas, at) {
                return Some(format!(
                    "masks names `{listed}`, and {} has no such column; correct the rule",
                    rule.list.tables
                ));
            }
        }
        None
    }

    /// Reports listed names that are missing, and columns that are excluded without being listed.
    pub fn warnings(&self) -> Vec<String> {
        let is_own =
            |rule: &ColumnRule| rule.list.pattern.is_none() && rule.names(&self.table.name);
        let missing = self.missing().filter(|(rule, _)| is_own(rule));
        let mut warnings: Vec<_> = missing
            .map(|(rule, listed)| {
                format!("{} names `{listed}`, which it does not have", rule.key())
            })
            .collect();
        warnings.extend(self.unlisted_exclusions());
        warnings
    }

    /// Explains each column, value and row that is hidden though the rules, as written, would let
    /// it through.
    pub fn unlisted_exclusions(&self) -> impl Iterator<Item = String> {
        let hidden = self.table.columns.iter().filter(|it| !self.passes(it));
        let presumed = self.rules[self.presumed_from..].iter();
        (hidden.filter_map(|column| self.explain(column)))
            .chain(presumed.filter_map(|rule| self.explain_presumed(rule)))
    }

    fn explain_presumed(&self, rule: &ColumnRule) -> Option<String> {
        let effect = match &rule.action {
            RuleAction::Rows(_, text) => format!("only rows that pass `{text}` are delivered"),
            RuleAction::Mask(_) => {
                let own = &self.rules[..self.presumed_from];
                let listed = (rule.list.columns.iter()).filter_map(|it| find(self.table, it));
                let masked = listed.filter(|it| self.mask_among(own, it) == Ok(None));
                let names = Vec::from_iter(masked.map(|it| format!("`{}`", it.name)));
                (!names.is_empty()).then(|| format!("a mask applies to {}", names.join(", ")))?
            }
            RuleAction::Include | RuleAction::Exclude => return None,
        };
        Some(format!(
            "{effect}, since CREATE TABLE ... SELECT may have copied it from {}; to change that, \
             name this table in `{}`",
            rule.list.tables,
            rule.key()
        ))
    }

    fn explain(&self, column: &ColumnSchema) -> Option<String> {
        let (name, keys) = (&column.name, keys_of(self.table));
        self.rules.iter().find_map(|rule| match (rule.includes(), column.former_names.first()) {
            (true, Some(former)) if rule.list.has(name) => Some(format!(
                "`{name}` stays excluded, as it was when it was called `{former}`; \
                 add that name to include_columns to receive it"
            )),
            _ if !rule.hides() => None,
            _ if matches!(rule.action, RuleAction::Mask(_)) => (self.reads_excluded(&rule.list, column))
                .then(|| format!("`{name}` is excluded, since it may be computed from a masked column; give it a mask to receive it")),
            _ if !self.excludes(&rule.list, column) => (self.reads_excluded(&rule.list, column))
                .then(|| format!("`{name}` is excluded, since it may be computed from an excluded column")),
            _ if self.table.is_from_query && !keys.iter().any(|it| rule.list.matches(it)) => Some(format!(
                "`{name}` is excluded, since CREATE TABLE ... SELECT may have copied it from {}; \
                 give this table a list of its own, by name, to receive it",
                rule.list.tables
            )),
            _ => None,
        })
    }

    /// The listed names that the table neither has nor will get.
    fn missing(&self) -> impl Iterator<Item = (&ColumnRule, &String)> {
        // Compiling a condition reports what it lacks.
        let listed = (self.rules.iter())
            .filter(|rule| !matches!(rule.action, RuleAction::Rows(..)))
            .flat_map(|&rule| rule.list.columns.iter().map(move |it| (rule, it)));
        listed.filter(|(_, listed)| {
            let mut versions = [self.table].into_iter().chain(&self.later.table);
            versions.all(|table| find(table, listed).is_none())
        })
    }
}

/// Whether any table that the rule names has the column, at `at` or at the log's end.
fn exists(rule: &ColumnRule, listed: &str, schemas: &SchemaHistory, at: LogOffset) -> bool {
    [at, NOW].into_iter().any(|at| {
        let names = schemas
            .names_at(at)
            .into_iter()
            .filter(|name| rule.names(name));
        let mut tables = names.map(|name| schemas.schema_or_lineage_at(at, &name));
        tables.any(|table: Arc<TableSchema>| find(&table, listed).is_some())
    })
}

fn find<'t>(table: &'t TableSchema, listed: &str) -> Option<&'t ColumnSchema> {
    let is_listed = |name: &String| name.to_lowercase() == listed;
    (table.columns.iter()).find(|column| names_of(column).any(is_listed))
}

fn unlisted<'t>(
    list: &ColumnList,
    table: &'t TableSchema,
) -> impl Iterator<Item = &'t ColumnSchema> {
    (table.columns.iter()).filter(|column| !names_of(column).any(|name| list.has(name)))
}

/// Whether the names differ only in punctuation and a typing error, or two in a long name.
fn is_near(listed: &str, name: &str) -> bool {
    let (listed, name) = (letters(listed), letters(name));
    let errors_max = match listed.chars().count().max(name.chars().count()) {
        0..=2 => 0,
        3..=7 => 1,
        _ => 2,
    };
    strsim::damerau_levenshtein(&listed, &name) <= errors_max
}

fn letters(name: &str) -> String {
    let letters = name.chars().filter(|it| it.is_alphanumeric());
    letters.flat_map(char::to_lowercase).collect()
}
